"""The callbacks that every run has: the best model, the warm start, checkpoints, resuming and progress.

They come before users' own, and so see averaged weights in place.
"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import WeightAveraging
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._storage.checkpoint import is_plain, write_checkpoint
from kernwerk._storage.writing import FileInUseError
from kernwerk._training.module import SolverModule, ValidationResult, broadcast_state
from kernwerk._training.resuming import replace_checkpoint
from kernwerk.lightning._module import fsdp_root, with_full_params
from kernwerk.lightning._packages import either
from kernwerk.utils import warn

ERROR, LOSS = "validation_error", "validation_loss"
# Epochs are counted in fractions, which round.
_EPOCH_ATOL = 1e-9
# These attribute names are checkpoint keys.
_STORED = ("monitor", "best", "improved_at", "least_squared_error", "ceiling", "holds_warm_start")

# An interrupted run loses little, and a short run writes only a few times.
_SECONDS_BETWEEN_CHECKPOINTS = 2.0
# A large model is saved less often, so that saving takes at most this fraction of the time.
_SHARE_FOR_CHECKPOINTS = 0.03
# Ranks must agree that a checkpoint is due. That costs a broadcast, so it is not done in every step.
_DISTRIBUTED_CHECK_INTERVAL = 8

# The entries of a checkpoint that stay of use without some of their items.
_DIVISIBLE = ("state_dict", "callbacks", "hyper_parameters", "datamodule_hyper_parameters")
_COUNTERS = ("ready", "started", "processed", "completed")


class BestModel(Callback):
    """Early stopping: keeps the weights with the best validation metric, and stops when patience ends."""

    def __init__(self, module: SolverModule) -> None:
        self._module = module
        self.monitor, self._sign = _choose_monitor(module)
        module.monitor = self.monitor if module.plan.validates else "objective"
        #: `model`, `offset` and `mean_output` as in a checkpoint, with their `errors` and `epoch`.
        self.best: dict[str, Any] | None = None
        #: In epochs, so that patience does not depend on how often validation runs.
        self.improved_at = 0.0
        self.least_squared_error = math.inf
        #: Limits on the validation and training squared errors. A model above either is clearly worse than
        #: the warm start, and is not kept.
        self.ceiling: tuple[float, float] | None = None
        #: `best` is still the model of a warm start that has ended.
        self.holds_warm_start = False
        self._observed: ValidationResult | None = None
        self._last: dict[str, Any] | None = None

    @property
    def mode(self) -> str:
        return "max" if self._sign < 0 else "min"

    @property
    def out_of_patience(self) -> bool:
        module = self._module
        if module.solver.patience is None or not module.plan.validates:
            return False
        return self._last_validated_epoch - self.improved_at >= module.solver.patience - _EPOCH_ATOL

    @property
    def should_stop(self) -> bool:
        """In a warm start, the end of patience ends only that."""
        return self.out_of_patience and not self._module.in_warm_start

    @property
    def _last_validated_epoch(self) -> float:
        """The epoch of the last validation. Patience does not run between validations."""
        checks = (epoch["epoch"] for epoch in reversed(self._module.history) if ERROR in epoch)
        is_fresh = self._observed is not None and self._observed is self._module.latest_validation
        return self._module.epochs_done if is_fresh else next(checks, 0.0)

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        mode = self.mode if module.plan.validates else "min"
        for config in trainer.lr_scheduler_configs:
            if getattr(config.scheduler, "mode", mode) != mode and config.reduce_on_plateau:
                raise KernwerkError(
                    f"The scheduler follows {module.monitor}. Add solver.scheduler.mode={mode}."
                )

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module.plan.validates and module.history and ERROR not in module.history[-1]:
            self.observe(module.validate())  # Or the steps since the last validation would be lost.
        # Averaged weights have been validated in each epoch, so the best of them is known.
        averages = any(isinstance(each, either(WeightAveraging)) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if self.best is not None and not averages and fsdp_root(module) is None:
            self._last = module.weights()

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        """Weights that a callback has set at the end, as in pruning or SWA, are kept."""
        if self._last is not None and not _are_equal(self._last, module.model.state_dict()):
            self.best, self.holds_warm_start = None, False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop |= self._module.solved or self.should_stop

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self.observe(module.validation())
            trainer.should_stop |= self.should_stop

    def observe(self, validation: ValidationResult) -> None:
        """Update the best model. Without patience, the latest model under the ceiling is kept."""
        patience = self._module.solver.patience
        if validation is self._observed:
            return
        self._observed = validation
        if patience is None and self.ceiling is None:
            return
        errors = self._errors(validation)
        allowed = self.ceiling is None or (
            errors[1] <= self.ceiling[0] and validation.subsample.squared_error <= self.ceiling[1]
        )
        is_best = allowed and (
            self.best is None or self.holds_warm_start or patience is None or errors < self.best["errors"]
        )
        # An error rate on few samples stays flat, or rises by chance, while the model improves.
        if is_best or (self._active_metric() == ERROR and errors[1] < self.least_squared_error):
            self.improved_at = self._module.epochs_done
        self.least_squared_error = min(self.least_squared_error, errors[1])
        if is_best:
            self.best, self.holds_warm_start = self._snapshot(validation), False

    def end_warm_start(self) -> None:
        """Restore the best model, and reset early stopping. With a ceiling, that model is the fallback."""
        module = self._module
        self.improved_at = module.epochs_done
        if not module.plan.validates:
            self.best, self.least_squared_error = None, math.inf
            return
        latest = module.validate()
        self.observe(latest)
        start = self.best or self._snapshot(latest)
        module.load_weights(start["model"])
        self.least_squared_error = math.inf
        self.ceiling = module.solver.warm_start_ceiling(start["errors"][1], latest.subsample.squared_error)
        self.holds_warm_start = self.ceiling is not None
        self.best = start if self.holds_warm_start else None

    def _active_metric(self) -> str:
        return ERROR if self.monitor == LOSS and self._module.in_warm_start else self.monitor

    def _errors(self, validation: ValidationResult) -> tuple[float, float]:
        """The pair that ranks models: the monitored metric, lower being better, then the squared error."""
        name = self._active_metric()
        if name not in validation.metrics:
            raise KernwerkError(
                f"The validation rows are too few for {name}. Raise solver.validation_fraction."
            )
        value = validation.metrics[name] * (self._sign if name == self.monitor else 1)
        return math.inf if math.isnan(value) else value, validation.squared_error

    def _snapshot(self, validation: ValidationResult) -> dict[str, Any]:
        return {
            "errors": self._errors(validation),
            "epoch": math.ceil(self._module.epochs_done),
            "model": self._module.weights(),
            "offset": self._module.offset.cpu().clone(),
            "mean_output": validation.subsample.mean_output,
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _STORED}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in _STORED if name in state_dict})


def _are_equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(
        value.cpu().nan_to_num().equal(second[name].cpu().nan_to_num())
        for name, value in first.items()
        if isinstance(value, Tensor)
    )


def _choose_monitor(module: SolverModule) -> tuple[str, int]:
    """The metric to follow, and -1 if more of it is better."""
    loss, name, mode = module.loss, module.solver.monitored, module.solver.monitor_mode
    if name is None:
        # HSIC can be small for a model that is far off. The squared error is itself the error, gaps and all.
        is_error = loss.is_squared_error and not module.model.shape.has_probabilities
        name = loss.monitored or (ERROR if loss.spans_batch or is_error else LOSS)
    metrics = {f"validation_{key}": metric for key, metric in module.metrics.items()}
    check_choice("solver.monitor", name, [LOSS, ERROR, *metrics])
    if mode is None:
        higher_is_better = getattr(metrics[name], "higher_is_better", None) if name in metrics else False
        if higher_is_better is None:
            raise KernwerkError(
                f"It is not known whether a lower or a higher {name} is better. Set solver.mode=min or max."
            )
        mode = "max" if higher_is_better else "min"
    return name, -1 if mode == "max" else 1


class WarmStart(Callback):
    """Switches to the loss after the warm start's epochs, or once the warm start stops improving."""

    def __init__(self, best: BestModel) -> None:
        self._best = best

    def on_train_start(self, trainer: Trainer | None, module: Any) -> None:
        if module.solver.warm_start_epochs == 0:
            self._end(module)

    def on_train_epoch_end(self, trainer: Trainer | None, module: Any) -> None:
        epochs = module.solver.warm_start_epochs
        if epochs is not None and (module.epochs_done >= epochs or self._best.out_of_patience):
            self._end(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module.in_warm_start:
            warn(
                "Training was stopped during the warm start, so this model was never trained on the chosen "
                "loss. Train for longer, or set solver.warm_start=false."
            )

    def _end(self, module: SolverModule) -> None:
        if not module.plan.validates:
            module.evaluate_subsample()  # Raises if the model has diverged, before the loss is fitted to it.
        self._best.end_warm_start()
        with_full_params(module, partial(module.solver.end_warm_start, module.subsample))
        broadcast_state(module if fsdp_root(module) is None else module.loss, module.problem.ranks)


class PeriodicCheckpoint(Callback):
    """Saves before a step, not after one, when validation and other callbacks have yet to run."""

    def __init__(self, file: Path, ranks: Ranks) -> None:
        self._file, self._ranks = file, ranks
        self._is_saving = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._save_if_due(trainer)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        steps = 1 if self._ranks.count == 1 else _DISTRIBUTED_CHECK_INTERVAL
        if batch_idx and batch_idx % (steps * trainer.accumulate_grad_batches) == 0:
            self._save_if_due(trainer)

    def save(self, trainer: Trainer, is_interim: bool = False) -> None:
        self._is_saving, writer = True, _DirectIO(self._content, is_interim)
        given, trainer.strategy.checkpoint_io = trainer.strategy.checkpoint_io, writer
        trainer.save_checkpoint(self._file, weights_only=False)
        trainer.strategy.checkpoint_io, self._is_saving = given, False

    def _save_if_due(self, trainer: Trainer) -> None:
        if trainer.global_step and self._ranks.first(self._is_due()):
            started = time.monotonic()
            self.save(trainer, is_interim=True)
            pause = max(_SECONDS_BETWEEN_CHECKPOINTS, (time.monotonic() - started) / _SHARE_FOR_CHECKPOINTS)
            self._due = time.monotonic() + pause

    def _is_due(self) -> bool:
        return time.monotonic() >= self._due

    def _content(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """What is written of Lightning's checkpoint."""
        return checkpoint


class RunCheckpoint(PeriodicCheckpoint):
    """Saves the best model together with the state to resume from.

    After training, `finish_checkpoint` adds the calibration to the last checkpoint.
    """

    def __init__(self, file: Path, best: BestModel, ranks: Ranks) -> None:
        super().__init__(file, ranks)
        self._best = best

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["callbacks"] = keep_plain(checkpoint["callbacks"], "callbacks.")
        if self._is_saving:  # The files of a `ModelCheckpoint` keep their own weights.
            checkpoint["finished"] = False
            if self._best.best is not None:
                checkpoint |= {key: self._best.best[key] for key in ("model", "offset", "mean_output")}


class _DirectIO(TorchCheckpointIO):
    """Lightning's own writer goes through the system's temporary folder, which may be on a smaller disk."""

    def __init__(self, content: Callable[[dict[str, Any]], dict[str, Any]], is_interim: bool) -> None:
        self._content, self._is_interim = content, is_interim

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            replace_checkpoint(Path(path), self._content(checkpoint))
        except FileInUseError:  # Caught here, since the other ranks wait for this one in the caller.
            if not self._is_interim:
                raise
            warn(f"A checkpoint was skipped, because another program had {path} open.")


def keep_plain(entries: Mapping[str, Any], parent: str = "") -> dict[str, Any]:
    """The entries of a checkpoint that load without running code."""
    kept = {}
    for key, value in entries.items():
        if is_plain(value := _as_builtin(value)):
            kept[key] = value
        elif key in _DIVISIBLE and not parent:
            kept[key] = keep_plain(value, f"{key}.")
        else:
            advice = (
                "Pass it to load_from_checkpoint." if "hyper" in parent else "A resumed run starts it anew."
            )
            warn(f"A checkpoint holds only tensors and primitives, so it lacks {parent}{key}. {advice}")
    return kept


def _as_builtin(value: Any) -> Any:
    """With NumPy's scalars, such as a scheduler may compute, and special mappings as Python's own."""
    if is_plain(value):
        return value
    if isinstance(value, Mapping):
        return {key: _as_builtin(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_builtin, value))
    return value.item() if isinstance(value, np.generic) else value


class Resume(Callback):
    """Lightning restores weights, optimiser and callbacks. This adds the position and the random numbers."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = checkpoint

    @contextmanager
    def ckpt_path(self, module: Any) -> Iterator[Path]:
        """A file for `Trainer.fit`, on this rank's own machine."""
        # trainer.max_time applies to each attempt, or a run that has used it up could never resume.
        callbacks = {name: state for name, state in self._checkpoint["callbacks"].items() if name != "Timer"}
        loops = {"fit_loop": self._fit_loop(module)}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "last.ckpt")
            write_checkpoint(path, self._checkpoint | {"loops": loops, "callbacks": callbacks})
            yield path

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        state = self._checkpoint["training"]
        torch.set_rng_state(state["random"])
        if module.device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"], module.device)
        # A loop that is still restarting would skip the step of a scheduler at the end of this epoch.
        trainer.fit_loop.on_iteration_done()
        if module.position[1] == 0:
            trainer.fit_loop.epoch_loop.on_iteration_done()

    def _fit_loop(self, module: Any) -> dict[str, Any]:
        """Lightning's loop counters, as they are between two steps.

        The stored ones depend on the hook in which they were saved, and would repeat or skip a batch.
        """
        (epoch, done), steps = module.position, self._checkpoint["global_step"]
        stepped = loop_progress(steps, 0, ("ready", "completed"))
        zeroed = loop_progress(steps, 0, ("ready", "started", "completed"))
        return {
            "epoch_progress": loop_progress(epoch, epoch),
            "epoch_loop.state_dict": {"_batches_that_stepped": steps},
            "epoch_loop.batch_progress": loop_progress(epoch * module.plan.batches + done, done)
            | {"is_last_batch": False},
            "epoch_loop.automatic_optimization.optim_progress": {
                "optimizer": {"step": stepped, "zero_grad": zeroed}
            },
            "epoch_loop.manual_optimization.optim_step_progress": stepped,
        }


def loop_progress(total: int, current: int, counters: tuple[str, ...] = _COUNTERS) -> dict[str, Any]:
    return {"total": dict.fromkeys(counters, total), "current": dict.fromkeys(counters, current)}


class Progress(Callback):
    def __init__(self, show: Callable[[int, int | None, str], None]) -> None:
        self._show = show

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._show(trainer.global_step, module.plan.steps, _status_text(module.history))

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._show(trainer.global_step, trainer.global_step, _status_text(module.history))


def _status_text(history: list[dict[str, float]]) -> str:
    last = history[-1] if history else {}
    shown = ("epoch", ERROR if ERROR in last else "objective")
    return ", ".join(f"{name.replace('_', ' ')} {last[name]:.4g}" for name in shown if name in last)
