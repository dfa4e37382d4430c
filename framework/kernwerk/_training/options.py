"""The `trainer` keys: checked before Lightning is imported, and then handed to it."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from kernwerk._errors import KernwerkError, check_choice

if TYPE_CHECKING:
    from pytorch_lightning import Trainer

_PRECISIONS = ("32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed")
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
    rest: dict[str, Any]

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "TrainerOptions":
        rest = dict(given)
        limits = [_limit(key, rest.pop(key, None)) for key in ("max_epochs", "max_steps")]
        precision = str(rest.setdefault("precision", 32))
        check_choice("trainer.precision", precision, _PRECISIONS)
        accelerator = rest.get("accelerator", "auto")
        check_choice("trainer.accelerator", accelerator, ["auto", "cpu", "gpu", "cuda"])
        if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
            raise KernwerkError("torch finds no CUDA device. Use trainer.accelerator=cpu.")
        if accelerator == "auto":  # Lightning would also pick Apple's GPU, which has no float64.
            rest["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
        devices = rest.setdefault("devices", 1)
        one_device = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
        if devices == "auto":
            rest["devices"] = 1
        elif not one_device or rest.get("num_nodes", 1) != 1:
            raise KernwerkError("Kernwerk trains on one device. Use trainer.devices=1 trainer.num_nodes=1.")
        for key in rest.keys() & _FIXED.keys():
            if rest.pop(key) != _FIXED[key]:
                raise KernwerkError(f"trainer.{key} is set by Kernwerk. Leave it out.")
        return cls(limits[0], limits[1], torch.float64 if precision.startswith("64") else torch.float32, rest)

    def trainer(self, max_epochs: int, max_steps: int) -> "Trainer":
        from pytorch_lightning import Trainer
        from pytorch_lightning.utilities.exceptions import MisconfigurationException

        for key in self.rest:
            check_choice("trainer key", key, inspect.signature(Trainer).parameters)
        try:
            return Trainer(max_epochs=max_epochs, max_steps=max_steps, **self.rest, **_FIXED)
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise KernwerkError(f"Lightning refused the trainer keys: {error}") from error


def _limit(key: str, value: Any) -> int | None:
    if value is None or value == -1:  # Lightning's spelling of "not set"
        return None
    if type(value) is not int or value < 1:
        raise KernwerkError(f"trainer.{key} is {value!r}, but must be a whole number from 1 up, or null.")
    return value
