"""What is settled and checked before Lightning is imported: keys, components, device, length and memory."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StrictBool
from torch import Tensor, nn, optim
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from kernwerk._data.lazy import Samples
from kernwerk._distributed.devices import Devices
from kernwerk._distributed.memory import free_memory, local_ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Solver
from kernwerk._registry.discovery import components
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
_CPU = torch.device("cpu")
# The weights, and their gradients or the copy of the best ones. Hardly any training takes less.
_LEAST_COPIES = 2
# Asking for the free memory takes longer than building a model of this size.
_BYTES_THAT_FIT = 2**16
# The multiply-adds of a forward pass. With the backward pass, a CPU core takes about a millisecond for so
# many, as long as a GPU takes to launch the hundred or so operations of any step.
_MAX_CPU_WORK = 10**7
_TO_INSIST = "trainer.accelerator=gpu takes the GPU."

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
    #: `devices` is a GPU that no key has asked for, so `choose_device` may still take the CPU.
    is_device_open: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        if not isinstance(given, Mapping):
            raise KernwerkError("trainer must hold the Trainer's arguments, as in trainer={'max_epochs': 5}.")
        keys: dict[str, Any] = {
            key: v.tolist() if isinstance(v, np.generic | np.ndarray | Tensor) else v
            for key, v in given.items()
        }
        asked = {key: keys.pop(key) for key in _DEVICE_KEYS & keys.keys()}
        devices = Devices.parse(asked)
        # Null is a setting of its own for this key: count batches across epochs.
        keys = {key: v for key, v in keys.items() if v is not None or key == "check_val_every_n_epoch"}
        for key in keys.keys() & _WITHOUT_EFFECT.keys():
            accepted, reason = _WITHOUT_EFFECT[key]
            if repr(keys.pop(key)) != repr(accepted):  # To Lightning, 1 is not 1.0.
                raise KernwerkError(f"trainer.{key} is refused, since {reason}. Leave it out.")
        keys = {key: value for key, value in keys.items() if (key, value) not in _UNLIMITED.items()}
        keys["precision"] = str(keys.get("precision", 32))
        for key, value in keys.items():
            try:
                check_settings(_AllowedValues, {key: value})
            except KernwerkError as error:
                raise KernwerkError(f"trainer.{error} {_ADVICE.get(key, '')}".rstrip()) from None
        precision = _lightning_precision(keys.pop("precision"), devices)
        arguments = _compile_arguments(keys.pop("compile", False))
        sync_batchnorm = keys.pop("sync_batchnorm", True)
        is_open = (
            devices.kind == "cuda"
            and all(value in ("auto", 1) for value in asked.values())
            and devices.processes == 1
            and precision.endswith("true")
            and arguments is None
        )
        return cls(devices, precision, arguments, sync_batchnorm, keys, is_open)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "64-true" else torch.float32


def _lightning_precision(given: str, devices: Devices) -> str:
    if "16" not in given:
        return f"{given[:2]}-true"
    # A CPU has no fast float16.
    return "16-mixed" if given.startswith("16") and devices.kind == "cuda" else "bf16-mixed"


def _compile_arguments(given: bool | Mapping[str, Any]) -> dict[str, Any] | None:
    if isinstance(given, Mapping):
        return dict(given)
    return {} if given else None


def choose_device(
    options: TrainerOptions,
    model: Model,
    loss: Loss,
    solver: Solver,
    samples: Samples,
    resume_from: dict[str, Any] | None,
) -> TrainerOptions:
    """Settle accelerator=auto: steps that are too small to gain from the GPU stay on the CPU."""
    if not options.is_device_open:
        return options
    work, say = _work_of_step(model, loss, solver, samples), logging.getLogger("kernwerk").info
    was_on_gpu = resume_from is not None and resume_from["training"].get("cuda_random") is not None
    is_on_gpu = any(each.is_cuda for each in (*model.parameters(), samples._resident().inputs))
    if was_on_gpu or is_on_gpu or work > _MAX_CPU_WORK:
        say("Training on the GPU.")
        return replace(options, is_device_open=False)
    say(f"Training on the CPU, as a step has only {work:,} multiply-adds. {_TO_INSIST}")
    return replace(options, devices=Devices(), is_device_open=False)


def _work_of_step(model: Model, loss: Loss, solver: Solver, samples: Samples) -> float:
    """The multiply-adds of the model and the loss on a batch, or infinity if the weights do not tell them."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    tensors, matrices = [*model.parameters(), *model.buffers()], {id(layer.weight) for layer in layers}
    if not layers or any(
        is_lazy(each) or not each.numel() or (each.ndim > 1 and id(each) not in matrices) for each in tensors
    ):
        return math.inf
    (adapted := copy(solver)).adapt_to_size(len(samples), model, loss)
    size = adapted.batch_size and (samples._sampler.batch_size if samples._sampler else adapted.batch_size)
    rows, shape = min(size or len(samples), len(samples)), model.shape
    # A first layer that is narrower than a sample is applied to each of its parts, such as tokens or patches.
    of_model = math.ceil(shape.n_features / layers[0].in_features) * sum(each.numel() for each in tensors)
    return rows * (of_model + loss.spans_batch * rows * (shape.n_features + shape.n_outputs))


def check_compatible(model: type[Model], loss: Loss, solver: Solver) -> None:
    objection = solver.objection(model, loss)
    if objection is not None:
        raise KernwerkError(
            f"{_override_for('solver', type(solver))} cannot fit {_override_for('model', model)} under "
            f"{_override_for('loss', type(loss))}: {objection}. Change one of the three."
        )


def _override_for(kind: str, cls: type) -> str:
    name = next((name for name, entry in components(kind).items() if entry.cls is cls), cls.__name__)
    return f"{kind}={name}"


@dataclass(frozen=True)
class TrainingPlan:
    #: The batches of an epoch, after Lightning's limits.
    batches: int
    #: Optimiser steps, in an epoch and at most in all.
    steps_per_epoch: int
    steps: int
    #: There is a validation set, and the limits leave some of it.
    validates: bool

    @classmethod
    def from_limits(cls, keys: Mapping[str, Any], solver: Solver, batches: int, has_validation: bool) -> Self:
        """`keys` are those of the Trainer, and `batches` those of an epoch without limits."""
        dev_batches = int(keys.get("fast_dev_run", 0))
        shared_limit = dev_batches or keys.get("overfit_batches")
        used = apply_limit(batches, shared_limit or keys.get("limit_train_batches", 1.0))
        if used == 0:
            raise KernwerkError(
                "The trainer's settings allowed no step of training. Raise max_epochs, max_steps or "
                "limit_train_batches."
            )
        per_epoch = math.ceil(used / keys.get("accumulate_grad_batches", 1))
        if keys.keys() & {"max_epochs", "max_steps"}:
            steps = min(keys.get("max_epochs", math.inf) * per_epoch, keys.get("max_steps", math.inf))
        else:
            epochs = max(solver.epochs(batches), keys.get("min_epochs", 0))
            steps = max(epochs * per_epoch, keys.get("min_steps", 0))
        validates = has_validation and bool(shared_limit or keys.get("limit_val_batches", 1.0))
        return cls(used, per_epoch, per_epoch if dev_batches else int(steps), validates)


def apply_limit(batches: int, limit: int | float) -> int:
    """Apply a batch limit as Lightning does: an integer is a count, and a float a fraction."""
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


@contextmanager
def bounded_parameters() -> Iterator[None]:
    """Stop a model's constructor at the layer that is too much, before that layer is filled with values."""
    free, seen, total = cache(partial(free_memory, _CPU, local_ranks())), set[int](), 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if not is_lazy(parameter) and parameter.is_cpu and id(parameter) not in seen:  # Or it is tied.
            seen.add(id(parameter))
            total += parameter.nbytes
            if total > _BYTES_THAT_FIT:
                _require(_LEAST_COPIES * total, free(), _CPU)

    with register_module_parameter_registration_hook(count):
        yield


def check_trainable(
    model: nn.Module, optimizer: optim.Optimizer, device: torch.device, *, keeps_best: bool, saves: bool
) -> None:
    """Check that the copies which gradient descent makes of the weights fit beside them."""
    weights, trained = _bytes(model.parameters()), _bytes(p for p in model.parameters() if p.requires_grad)
    state, best = _states_per_weight(optimizer) * trained, keeps_best * weights
    # Lightning assembles a checkpoint's file in memory, on one of the ranks.
    needed = {_CPU: saves * (weights + state + best) // local_ranks()}
    needed[device] = needed.get(device, 0) + trained + state + best
    for place, size in needed.items():
        _require(size, free_memory(place, local_ranks()), place)


def _states_per_weight(optimizer: optim.Optimizer) -> int:
    """A lower bound, since an optimiser makes its state only in its first step."""
    if isinstance(optimizer, optim.Adam | optim.AdamW):
        return 2
    return int(bool(optimizer.defaults.get("momentum")))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(each.nbytes for each in tensors if not is_lazy(each))


def _require(needed: int, free: float, device: torch.device) -> None:
    if needed > free:
        raise KernwerkError(
            f"Training this model needs at least {needed / 1e9:.3g} GB more {device.type.upper()} memory, "
            f"but only {free / 1e9:.3g} are free. Use a smaller model, as with a lower model.width."
        )
