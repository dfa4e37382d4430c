"""The `trainer` keys: checked before Lightning is imported, and then handed to it."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from kernwerk._devices import Devices
from kernwerk._errors import KernwerkError, check_choice

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_PRECISIONS = ("32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed")
_PLACE = {"accelerator", "devices", "num_nodes"}
# The run folder, the logger, the progress bar and validation are Kernwerk's own.
_FIXED: dict[str, Any] = {
    "logger": False,
    "callbacks": None,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accumulate_grad_batches": 1,
}


@dataclass(frozen=True)
class TrainerOptions:
    max_epochs: int | None
    max_steps: int | None
    dtype: torch.dtype
    #: What a network computes in under mixed precision.
    mixed: torch.dtype | None
    #: The bound on the gradient, and whether on its "norm" or each "value".
    clip: float | None
    clip_by: str
    devices: Devices
    rest: dict[str, Any]

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "TrainerOptions":
        rest = dict(given)
        limits = [_limit(key, rest.pop(key, None)) for key in ("max_epochs", "max_steps")]
        precision = str(rest.pop("precision", 32))
        check_choice("trainer.precision", precision, _PRECISIONS)
        devices = Devices.of({key: rest.pop(key) for key in _PLACE & rest.keys()})
        strategy = rest.pop("strategy", "auto")
        if not str(strategy).startswith(("auto", "ddp")):
            raise KernwerkError(f"Kernwerk has no trainer.strategy={strategy}. Give only trainer.devices.")
        for key in rest.keys() & _FIXED.keys():
            if rest.pop(key) != _FIXED[key]:
                raise KernwerkError(f"trainer.{key} is set by Kernwerk. Leave it out.")
        dtype = torch.float64 if precision.startswith("64") else torch.float32
        mixed = None
        if "16" in precision:  # A CPU has no fast float16.
            mixed = torch.float16 if precision.startswith("16") and devices.kind == "cuda" else torch.bfloat16
        clip, clip_by = (
            rest.pop("gradient_clip_val", None),
            rest.pop("gradient_clip_algorithm", None) or "norm",
        )
        check_choice("trainer.gradient_clip_algorithm", clip_by, ["norm", "value"])
        if not (clip is None or (isinstance(clip, int | float) and clip >= 0)):
            raise KernwerkError(
                f"trainer.gradient_clip_val is {clip!r}, but must be a positive number or null."
            )
        return cls(limits[0], limits[1], dtype, mixed, clip, clip_by, devices, rest)

    @property
    def counts_batches(self) -> bool:
        """Lightning has been asked to limit the batches, so each of them must be one step."""
        return bool(self.rest.keys() & {"limit_train_batches", "overfit_batches", "fast_dev_run"})

    def trainer(self, max_epochs: int) -> "Trainer":
        """One for each rank, on its device. The ranks are Kernwerk's, so it must detect no cluster."""
        from pytorch_lightning import Trainer
        from pytorch_lightning.plugins.environments import LightningEnvironment
        from pytorch_lightning.utilities.exceptions import MisconfigurationException

        for key in self.rest:
            check_choice("trainer key", key, inspect.signature(Trainer).parameters)
        device = self.devices.own
        try:
            return Trainer(
                accelerator=device.type,
                devices=1 if device.type == "cpu" else [device.index],
                plugins=[LightningEnvironment()],
                max_epochs=max_epochs,
                precision="64-true" if self.dtype == torch.float64 else "32-true",
                **self.rest,
                **_FIXED,
            )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise KernwerkError(f"Lightning refused the trainer keys: {error}") from error


def _limit(key: str, value: Any) -> int | None:
    if value is None or value == -1:  # Lightning's spelling of "not set"
        return None
    if type(value) is not int or value < 1:
        raise KernwerkError(f"trainer.{key} is {value!r}, but must be a whole number from 1 up, or null.")
    return value
