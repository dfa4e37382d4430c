"""The `trainer` keys, as far as they can be checked before Lightning is imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictBool

from kernwerk._distributed.devices import Devices
from kernwerk._errors import KernwerkError
from kernwerk.utils import check_settings

_DEVICE_KEYS = {"accelerator", "devices", "num_nodes"}
#: Lightning's values for no limit.
_UNLIMITED = {"max_epochs": -1, "max_steps": -1, "min_epochs": 0, "min_steps": 0}
_ADVICE = {
    "max_time": "Write DD:HH:MM:SS, as in 00:00:10:00.",
    **dict.fromkeys(["max_epochs", "max_steps"], "Give a whole number from 1 up, or null."),
    **dict.fromkeys(
        ["limit_train_batches", "limit_val_batches", "overfit_batches"],
        "Give a count, or a fraction from 0.0 to 1.0.",
    ),
}
_NO_TEST_LIMIT = "a run's results are always measured on all source and target rows"
#: Keys that have no effect in a run: the one accepted value of each, and the reason.
_WITHOUT_EFFECT: dict[str, tuple[Any, str]] = {
    "limit_test_batches": (1.0, _NO_TEST_LIMIT),
    "limit_predict_batches": (1.0, _NO_TEST_LIMIT),
    "reload_dataloaders_every_n_epochs": (0, "a run loads its data once"),
    "model_registry": (None, "a run stores its model in its folder"),
    "inference_mode": (True, "it applies to Trainer.test and Trainer.predict, which a run does not call"),
    "use_distributed_sampler": (True, "a run shares each batch among the ranks itself"),
}


_BatchLimit = NonNegativeInt | Annotated[float, Field(ge=0, le=1)]
_Duration = Annotated[str, Field(strict=True)] | Mapping[str, Any] | timedelta


@dataclass
class _AllowedValues:
    """The keys that a run reads itself, or whose mistakes Lightning finds late or never."""

    max_epochs: PositiveInt
    max_steps: PositiveInt
    min_epochs: NonNegativeInt
    min_steps: NonNegativeInt
    max_time: _Duration
    accumulate_grad_batches: PositiveInt
    limit_train_batches: _BatchLimit
    limit_val_batches: _BatchLimit
    overfit_batches: _BatchLimit
    fast_dev_run: StrictBool | NonNegativeInt
    val_check_interval: PositiveFloat | _Duration
    check_val_every_n_epoch: PositiveInt | None
    gradient_clip_val: NonNegativeFloat
    gradient_clip_algorithm: Literal["norm", "value"]
    precision: Literal["32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed"]
    compile: StrictBool | Mapping[str, Any]
    sync_batchnorm: StrictBool


@dataclass(frozen=True)
class TrainerOptions:
    devices: Devices
    #: Lightning's name, such as "32-true".
    precision: str
    #: The arguments of `torch.compile`, or None to leave the model as it is.
    compile: dict[str, Any] | None
    sync_batchnorm: bool
    #: Lightning's other arguments, without those that are null.
    keys: dict[str, Any]

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        if not isinstance(given, Mapping):
            raise KernwerkError("trainer must hold the Trainer's arguments, as in trainer={'max_epochs': 5}.")
        keys = {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
        devices = Devices.of({key: keys.pop(key) for key in _DEVICE_KEYS & keys.keys()})
        # Null is a setting of its own for this key: count batches across epochs.
        keys = {key: v for key, v in keys.items() if v is not None or key == "check_val_every_n_epoch"}
        for key in keys.keys() & _WITHOUT_EFFECT.keys():
            accepted, reason = _WITHOUT_EFFECT[key]
            if repr(keys.pop(key)) != repr(accepted):  # To Lightning, 1 is not 1.0.
                raise KernwerkError(f"trainer.{key} is refused, since {reason}. Leave it out.")
        keys = {key: value for key, value in keys.items() if (key, value) not in _UNLIMITED.items()}
        keys["precision"] = str(keys.get("precision", 32))
        _check_values(keys)
        precision = _lightning_precision(keys.pop("precision"), devices)
        arguments = _compile_arguments(keys.pop("compile", False))
        sync_batchnorm = keys.pop("sync_batchnorm", True)
        return cls(devices, precision, arguments, sync_batchnorm, keys)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "64-true" else torch.float32


def _check_values(keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        try:
            check_settings(_AllowedValues, {key: value})
        except KernwerkError as error:
            raise KernwerkError(f"trainer.{error} {_ADVICE.get(key, '')}".rstrip()) from None


def _lightning_precision(given: str, devices: Devices) -> str:
    if "16" not in given:
        return f"{given[:2]}-true"
    # A CPU has no fast float16.
    return "16-mixed" if given.startswith("16") and devices.kind == "cuda" else "bf16-mixed"


def _compile_arguments(given: bool | Mapping[str, Any]) -> dict[str, Any] | None:
    if isinstance(given, Mapping):
        return dict(given)
    return {} if given else None
