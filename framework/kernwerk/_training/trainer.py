"""From the `trainer` keys to Lightning's `Trainer`."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    Checkpoint,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
)
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from kernwerk._errors import KernwerkError, check_choice
from kernwerk._instantiate import instantiate, is_target
from kernwerk._interfaces.task import Run
from kernwerk._storage.folder import CHECKPOINTS
from kernwerk._training.callbacks.progress import Progress
from kernwerk._training.module import SolverModule
from kernwerk._training.options import TrainerOptions
from kernwerk._training.strategy import placement
from kernwerk.utils import as_list, warn

_DEFAULTS: dict[str, Any] = {"num_sanity_val_steps": 0, "enable_model_summary": False}
_OWN_KEYS = ("compile",)
_UNSUPPORTED_CALLBACKS = {
    BatchSizeFinder: "its length is planned before the first step. Sweep solver.batch_size",
    LearningRateFinder: "its schedule is planned before the first step. Sweep solver.lr",
    BackboneFinetuning: "its module has no backbone. Use model.freeze, or a KernwerkModule of your own",
}


def make_trainer(options: TrainerOptions, module: SolverModule, builtin: list[Callback], run: Run) -> Trainer:
    """Build the Trainer. The `builtin` callbacks, which every run has, come before the user's."""
    for key in options.keys:
        check_choice("trainer key", key, [*inspect.signature(Trainer).parameters, *_OWN_KEYS])
    keys = {
        key: _instantiate_targets(value, f"trainer.{key}")
        for key, value in options.keys.items()
        if key != "callbacks"
    }
    keys["precision"] = options.precision
    if not module.automatic_optimization:
        keys = _drop_gradient_keys(keys)
    place = placement(options, keys.pop("strategy", "auto"), module)
    place["plugins"] += as_list(keys.pop("plugins", []))
    loggers = _make_loggers(keys.pop("logger", []), run)
    callbacks = _make_callbacks(options.keys.get("callbacks", []), run, bool(loggers), module.plan.validates)
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if not has_bar and "enable_progress_bar" not in keys:
        builtin = [*builtin, Progress(run.progress)]
    implied: dict[str, Any] = {
        "enable_progress_bar": has_bar,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "default_root_dir": run.folder,
    }
    plan = module.plan
    module.is_observed = bool(loggers or callbacks or keys.get("enable_progress_bar"))
    # Lightning refuses to resume beyond its last epoch, and a run that is past its limit is simply done.
    epochs = max(math.ceil(plan.steps / plan.steps_per_epoch), module.position[0])
    fixed: dict[str, Any] = {
        "max_steps": plan.steps,
        "max_epochs": epochs,
        "logger": loggers or False,
        "callbacks": builtin + callbacks,
    }
    try:
        return Trainer(**(_DEFAULTS | implied | keys | place | fixed))
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise KernwerkError(f"Invalid Trainer setting: {' '.join(str(error).split())}") from error


def _instantiate_targets(value: Any, path: str) -> Any:
    if isinstance(value, list | tuple):
        return [_instantiate_targets(item, f"{path}.{index}") for index, item in enumerate(value)]
    return instantiate(value, path) if is_target(value) else value


def _drop_gradient_keys(keys: dict[str, Any]) -> dict[str, Any]:
    if keys.get("accumulate_grad_batches", 1) > 1:
        raise KernwerkError("This solver takes no gradient steps. Leave out trainer.accumulate_grad_batches.")
    reason = "has no effect, since this solver takes no gradient steps."
    if keys.get("gradient_clip_val"):
        warn(f"trainer.gradient_clip_val={keys['gradient_clip_val']} {reason}")
    keys = {key: value for key, value in keys.items() if not key.startswith("gradient_clip")}
    if "mixed" in keys["precision"]:
        warn(f"trainer.precision={keys['precision']} {reason}")
        keys["precision"] = "32-true"
    return keys


def _make_loggers(given: Any, run: Run) -> list[Logger]:
    extra = [] if given is False else as_list(given)
    if not all(isinstance(logger, Logger) for logger in extra):
        raise KernwerkError(f"trainer.logger={given} names no logger. Use logger=csv, tensorboard or wandb.")
    loggers = [*run.loggers, *extra]
    # Callbacks check whether there is a logger, and all ranks must agree.
    first_has_any = run.ranks.first(bool(loggers))
    return [DummyLogger()] if first_has_any and not loggers else loggers


def _make_callbacks(given: Any, run: Run, has_logger: bool, validates: bool) -> list[Callback]:
    """From a list, or from a mapping in which a null switches one off."""
    is_named = isinstance(given, Mapping) and not is_target(given)
    callbacks = []
    for name, config in given.items() if is_named else enumerate(as_list(given)):
        if config is None:
            continue
        callback = _instantiate_targets(config, f"callbacks.{name}")
        if not isinstance(callback, Callback):
            raise KernwerkError(
                f"callbacks.{name} must be a pytorch_lightning.Callback, or name one by _target_. "
                f"It is a {type(callback).__module__}.{type(callback).__name__}."
            )
        if isinstance(callback, LearningRateMonitor) and not has_logger:
            raise KernwerkError("The learning-rate monitor needs a logger. Add logger=csv, for example.")
        for kind, reason in _UNSUPPORTED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise KernwerkError(f"{type(callback).__name__} does not work in a run, since {reason}.")
        monitor = str(getattr(callback, "monitor", ""))
        if not validates and monitor.startswith("validation_"):
            raise KernwerkError(
                f"callbacks.{name} follows {monitor}, but this run does not validate. Set "
                f"solver.validation_fraction=0.1, or callbacks.{name}.monitor=objective."
            )
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str((run.folder / CHECKPOINTS).resolve())
        callbacks.append(callback)
    return callbacks
