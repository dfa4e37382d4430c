"""The `trainer` keys, as far as they can be checked before Lightning is imported."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch

from kernwerk._distributed.devices import Devices
from kernwerk._errors import KernwerkError, check_choice

_PRECISIONS = ("32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed")
_DEVICE_KEYS = {"accelerator", "devices", "num_nodes"}
_COUNTS = ("max_epochs", "max_steps", "min_epochs", "min_steps", "accumulate_grad_batches")
_BATCH_LIMITS = ("limit_train_batches", "limit_val_batches", "overfit_batches")
_INTERVALS = ("val_check_interval", "check_val_every_n_epoch")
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
        keys = dict(given)
        devices = Devices.of({key: keys.pop(key) for key in _DEVICE_KEYS & keys.keys()})
        # Null is a setting of its own for this key: count batches across epochs.
        keys = {key: v for key, v in keys.items() if v is not None or key == "check_val_every_n_epoch"}
        for key in keys.keys() & _WITHOUT_EFFECT.keys():
            if repr(keys.pop(key)) != repr(_WITHOUT_EFFECT[key][0]):  # To Lightning, 1 is not 1.0.
                raise KernwerkError(
                    f"trainer.{key} is refused, since {_WITHOUT_EFFECT[key][1]}. Leave it out."
                )
        _check_counts(keys)
        _check_clipping(keys)
        precision = _precision(str(keys.pop("precision", 32)), devices)
        compiled = keys.pop("compile", False)
        arguments = dict(compiled) if isinstance(compiled, Mapping) else None
        if arguments is None and _checked_bool("compile", compiled):
            arguments = {}
        return cls(
            devices,
            precision,
            arguments,
            _checked_bool("sync_batchnorm", keys.pop("sync_batchnorm", True)),
            keys,
        )

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "64-true" else torch.float32


def _checked_bool(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise KernwerkError(f"trainer.{key} is {value!r}, but must be true or false.")
    return value


def _precision(given: str, devices: Devices) -> str:
    check_choice("trainer.precision", given, _PRECISIONS)
    if "16" not in given:
        return f"{given[:2]}-true"
    # A CPU has no fast float16.
    return "16-mixed" if given.startswith("16") and devices.kind == "cuda" else "bf16-mixed"


def _check_counts(keys: dict[str, Any]) -> None:
    for key in keys.keys() & _COUNTS:
        value, unset = keys[key], 0 if key.startswith("min") else -1
        if value == unset and key != "accumulate_grad_batches":
            del keys[key]
        elif type(value) is not int or value < 1:
            raise KernwerkError(f"trainer.{key} is {value!r}, but must be a whole number from 1 up, or null.")
    for key in keys.keys() & _BATCH_LIMITS:
        value = keys[key]
        if not ((type(value) is int and value >= 0) or (type(value) is float and 0 <= value <= 1)):
            raise KernwerkError(
                f"trainer.{key} is {value!r}, but must be a count, or a share from 0.0 to 1.0."
            )
    for key in keys.keys() & _INTERVALS:
        if isinstance(keys[key], int | float) and keys[key] <= 0:
            raise KernwerkError(f"trainer.{key} is {keys[key]!r}, but must be positive.")
    if not isinstance(value := keys.get("max_time", ""), str | Mapping | timedelta):
        raise KernwerkError(f"trainer.max_time is {value!r}, but must be DD:HH:MM:SS, as in 00:00:10:00.")
    if not isinstance(value := keys.get("fast_dev_run", 0), int) or value < 0:
        raise KernwerkError(f"trainer.fast_dev_run is {value!r}, but must be true, false or a count.")


def _check_clipping(keys: dict[str, Any]) -> None:
    clip = keys.get("gradient_clip_val", 0)
    check_choice(
        "trainer.gradient_clip_algorithm", keys.get("gradient_clip_algorithm", "norm"), ["norm", "value"]
    )
    if not (isinstance(clip, int | float) and clip >= 0):
        raise KernwerkError(f"trainer.gradient_clip_val is {clip!r}, but must be a positive number or null.")
