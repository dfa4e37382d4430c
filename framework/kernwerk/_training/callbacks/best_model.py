"""Early stopping, and the best model so far."""

import math
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import WeightAveraging
from torch import Tensor

from kernwerk._errors import KernwerkError, check_choice
from kernwerk._training.module import SolverModule, ValidationResult
from kernwerk.lightning._distributed import fsdp_root

ERROR, LOSS = "validation_error", "validation_loss"
# Epochs are counted in fractions, which round.
_EPOCH_ATOL = 1e-9
# These attribute names are checkpoint keys.
_STORED = ("monitor", "best", "improved_at", "least_squared_error", "ceiling", "holds_warm_start")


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
    def out_of_patience(self) -> bool:
        module = self._module
        if module.solver.patience is None or not module.plan.validates:
            return False
        return self._last_validated_epoch - self.improved_at >= module.solver.patience - _EPOCH_ATOL

    @property
    def _last_validated_epoch(self) -> float:
        """The epoch of the last validation. Patience does not run between validations."""
        checks = (epoch["epoch"] for epoch in reversed(self._module.history) if ERROR in epoch)
        is_fresh = self._observed is not None and self._observed is self._module.latest_validation
        return self._module.epochs_done if is_fresh else next(checks, 0.0)

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        mode = "max" if self._sign < 0 and module.plan.validates else "min"
        for config in trainer.lr_scheduler_configs:
            if getattr(config.scheduler, "mode", mode) != mode and config.reduce_on_plateau:
                raise KernwerkError(
                    f"The scheduler follows {module.monitor}. Add solver.scheduler.mode={mode}."
                )

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module.plan.validates and module.history and ERROR not in module.history[-1]:
            self.observe(module.validate())  # Or the steps since the last validation would be lost.
        # Averaged weights have been validated in each epoch, so the best of them is known.
        averages = any(isinstance(each, WeightAveraging) for each in trainer.callbacks)  # type: ignore[attr-defined]
        if self.best is not None and not averages and fsdp_root(module) is None:
            self._last = module.weights()

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        """Weights that a callback has set at the end, as in pruning or SWA, are kept."""
        if self._last is not None and not _are_equal(self._last, module.model.state_dict()):
            self.best, self.holds_warm_start = None, False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop |= self._module.solved or (self.out_of_patience and not module.in_warm_start)

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self.observe(module.validation())
            trainer.should_stop |= self.out_of_patience and not module.in_warm_start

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
        is_error = loss.is_squared_error and not module.model.shape.classification
        name = loss.monitored or (ERROR if loss.spans_batch or is_error else LOSS)
    metrics = {f"validation_{key}": metric for key, metric in module.metrics.items()}
    check_choice("solver.monitor", name, [LOSS, ERROR, *metrics])
    if mode is None:
        higher_is_better = getattr(metrics[name], "higher_is_better", None) if name in metrics else False
        if higher_is_better is None:
            raise KernwerkError(f"Say whether less or more {name} is better: solver.mode=min or max.")
        mode = "max" if higher_is_better else "min"
    return name, -1 if mode == "max" else 1
