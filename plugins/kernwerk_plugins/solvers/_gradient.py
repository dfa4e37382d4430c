"""Mini-batch gradient descent, with a warm start for losses that saturate.

All data is standardised. The numbers are empirical, and `scripts/benchmark.py accuracy.hsic` measures them.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, Self, TypeVar, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from kernwerk import KernwerkError, Loss, Model, Problem, Solver, Split, Step, align
from kernwerk.utils import Positive, check_settings, warn
from kernwerk_plugins.linalg import fit_ridge

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
# An offset-free loss leaves only rounding error in the output bias's gradient, which Adam would amplify.
_BIAS_GRADIENT_NOISE = 1e-4
# With more samples and more columns than this, ridge regression takes longer than the steps that it saves.
_MAX_RIDGE_SIZE = 4096
# The defaults of runs that were stored before there was a `warm_start`.
_LEGACY_DEFAULTS = {
    "lr": 0.001,
    "weight_decay": 0.0,
    "schedule": "constant",
    "batch_size": 32,
    "patience": 15,
}
_LEGACY_BEHAVIOUR = {"warm_start": False, "length": "long"}

# The largest fraction of a network's run that the warm start may take.
_WARM_START_FRACTION = 0.6
# A run of fewer steps is taken as a quick test: it follows the start of the usual schedule, and a network
# gets no warm start.
_TRIAL_STEPS = 500
# Small data sets get a fixed budget of steps, since their epochs are short.
_MIN_STEPS = 1500
# A model that starts from ridge regression is already close to its optimum.
_RIDGE_STEP_FRACTION = 0.4
# Divided by √fan-in, this gives about Adam's usual 1e-3 to 3e-3 for layers of usual width.
_BASE_LR = 0.05
# The median of χ² with one degree of freedom. It turns a median square into a variance.
_MEDIAN_GAUSSIAN_SQUARE = 0.455
# Where ridge regression has already minimised the loss, steps mostly add noise.
_SOLVED_LR_SCALE = 0.1

T = TypeVar("T")
Auto = Literal["auto"]
_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass
class _Stage:
    """The values that are set when the warm start ends. The field names are checkpoint keys."""

    first_step: int = 0
    #: The factor on the loss.
    weight: float = 1.0
    #: The factor on the learning rate.
    pace: float = 1.0
    #: The factor on the squared weights of a linear model.
    penalty: float = 0.0


class Gradient(Solver):
    """Mini-batch gradient descent, with early stopping on a validation set.

    Args:
        optimizer: "adamw", "adam" or "sgd"; or a function of the parameters, such as a `partial` or a
            `_target_`.
        lr: The learning rate. "auto" is the model's `default_lr`, or else 0.05 over the square root of the
            largest fan-in, and is lowered after a warm start.
        weight_decay: Decoupled under AdamW, and an l₂ penalty otherwise. "auto" keeps the ridge penalty of a
            linear model that starts from ridge regression, and is otherwise 0, or a custom optimiser's
            default.
        momentum: The momentum of "sgd".
        schedule: How the learning rate decays. "auto" is a cosine decay that restarts after a warm start.
        batch_size: The samples per step. "auto" is the power of two nearest to √n, from 32 to 512. None
            is all of them.
        patience: Stop after this many epochs without a better `monitor`; None never stops early. "auto" is
            25% of the planned epochs, and at least 3. A linear model that keeps its ridge penalty does not
            stop early. Any patience lasts at least twice a loss's `anneal_steps`.
        validation_fraction: The fraction of the training samples that is held out for validation.
        warm_start: Whether a saturating loss, such as HSIC, continues from a fit under the squared error, and
            a linear model starts from ridge regression.
        length: The planned length of the run. "auto" is the larger of 1,500 and 8√n steps, or 40% of that
            after a start from ridge. "long" is the larger of 100 epochs and 5,000 steps.
        scheduler: A function from the optimiser to a torch scheduler. It replaces `schedule`.
        interval: Whether `scheduler` advances with each "step" or "epoch". "auto" is each step for
            `OneCycleLR` and `CyclicLR`, and otherwise each epoch.
        monitor: The logged metric that early stopping follows. "auto" is the one that suits the loss.
        mode: Whether the "min" or the "max" of `monitor` is best. "auto" infers it from the metric.
    """

    warm_start_tolerance: float | None = 0.05

    def __init__(
        self,
        optimizer: Literal["adamw", "adam", "sgd"] | Callable[..., optim.Optimizer] = "adamw",
        lr: Positive | Auto = "auto",
        weight_decay: _NonNegative | Auto = "auto",
        momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9,
        schedule: Literal["auto", "constant", "linear", "cosine"] = "auto",
        batch_size: PositiveInt | Auto | None = "auto",
        patience: PositiveInt | Auto | None = "auto",
        validation_fraction: float = 0.1,
        warm_start: bool = True,
        length: Literal["auto", "long"] = "auto",
        scheduler: Callable[..., LRScheduler] | None = None,
        interval: Literal["auto", "step", "epoch"] = "auto",
        monitor: str = "auto",
        mode: Literal["auto", "min", "max"] = "auto",
    ) -> None:
        if isinstance(optimizer, optim.Optimizer):
            raise KernwerkError("optimizer must make an optimiser, as partial(torch.optim.SGD, lr=0.1) does.")
        if scheduler is not None and schedule != "auto":
            raise KernwerkError("schedule and scheduler both set the learning rate. Leave one of them out.")
        if scheduler is None and interval != "auto":
            raise KernwerkError("interval applies to a scheduler. Name one, or leave interval out.")
        for name, value in {"lr": lr, "weight_decay": weight_decay}.items():
            if name in _partial_keywords(optimizer) and value != "auto":
                raise KernwerkError(f"Both {name} and optimizer.{name} are set. Leave one of them out.")
        lr = _partial_keywords(optimizer).get("lr", lr)
        weight_decay = _partial_keywords(optimizer).get("weight_decay", weight_decay)
        given = {"weight_decay": weight_decay, "batch_size": batch_size, "patience": patience}
        choices = {"schedule": schedule, "length": length, "interval": interval, "mode": mode}
        check_settings(Gradient, {"optimizer": optimizer, "lr": lr, "momentum": momentum} | given | choices)
        self._make_scheduler, self._interval = scheduler, interval
        self.monitored, self.monitor_mode = (None if each == "auto" else each for each in (monitor, mode))
        self._weight_decay = 0.0 if weight_decay == "auto" else weight_decay
        self._auto = {name for name, value in given.items() if value == "auto"}
        self._optimizer, self._lr, self._momentum, self._schedule = optimizer, lr, momentum, schedule
        self._warm_start, self._length, self.validation_fraction = warm_start, length, validation_fraction
        # Values for a small data set, until `adapt_to_size` is called.
        self.batch_size = 32 if batch_size == "auto" else batch_size
        self.patience = 15 if patience == "auto" else patience
        self._rows: int | None = None
        self._from_ridge, self._stage = False, _Stage()

    @classmethod
    def resumed_settings(cls, stored: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Restore the defaults with which an earlier release started a run, so that it can be resumed."""
        # A migrated run stores the keys that it lacked, and is known by their values when resumed again.
        if any(stored.get(key, value) != value for key, value in _LEGACY_BEHAVIOUR.items()):
            return given
        fixed = {key: value for key, value in _LEGACY_DEFAULTS.items() if given[key] == "auto" != stored[key]}
        return given | _LEGACY_BEHAVIOUR | fixed

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if "batch_size" not in self._auto and (self.batch_size or math.inf) < loss.min_batch_size:
            return f"the loss needs a batch_size of at least {loss.min_batch_size}"
        return None

    def adapt_to_size(self, rows: int, model: Model, loss: Loss) -> None:
        self._rows = rows
        self._from_ridge = (
            self._warm_start
            and hasattr(model, "set_coefficients")
            and (loss.saturates or loss.is_squared_error)
            and not loss.needs_classes
            and min(rows, model.shape.n_features) <= _MAX_RIDGE_SIZE
        )
        if "batch_size" in self._auto:
            self.batch_size = max(_auto_batch_size(rows), loss.min_batch_size)
        if "patience" in self._auto:
            # The ridge penalty regularises better than early stopping on a few validation samples would.
            penalised = self._from_ridge and "weight_decay" in self._auto
            planned = self.epochs(self._per_epoch(rows))
            self.patience = None if penalised else max(3, math.ceil(planned / 4))
        if self.patience is not None:  # The validation loss may well be lowest while a penalty is weak.
            self.patience = max(self.patience, math.ceil(2 * _anneal_steps(loss) / self._per_epoch(rows)))

    def epochs(self, steps_per_epoch: int) -> int:
        if self._length == "long":
            return max(100, math.ceil(5000 / steps_per_epoch))
        rows = self._rows or steps_per_epoch * (self.batch_size or 1)
        steps = max(_MIN_STEPS, 8 * math.sqrt(rows)) * (_RIDGE_STEP_FRACTION if self._from_ridge else 1)
        return max(2, math.ceil(steps / math.ceil(rows / _auto_batch_size(rows))))

    def start(self, problem: Problem) -> None:
        super().start(problem)
        problem.model.prepare(problem.train)
        if self._from_ridge:
            inputs, targets = problem.train.inputs.flatten(1), problem.train.targets
            weight, intercept, alpha = fit_ridge(inputs, targets, "auto")
            cast(Any, problem.model).set_coefficients(weight, intercept)
            if "weight_decay" in self._auto:
                self._stage.penalty = alpha / (self._n_samples * targets.shape[1])

    def optimizer(self, total_steps: int) -> tuple[optim.Optimizer, LRScheduler]:
        model, loss = self.problem.model, self.problem.loss
        rounding = self._rounding  # For `adjust_gradients`.
        groups: list[dict[str, Any]] = [
            {"params": list(model.parameters()), "weight_decay": self._weight_decay, "rounding": rounding},
            {"params": list(loss.parameters()), "weight_decay": 0.0},
        ]
        lr = _auto_lr(model) if self._lr == "auto" else self._lr
        if callable(self._optimizer):
            if "weight_decay" in self._auto:
                del groups[0]["weight_decay"]  # The optimiser's own default holds.
            groups = [group for group in groups if group["params"]]  # L-BFGS takes one group only.
            optimizer = _build("optimizer", optim.Optimizer, self._optimizer, groups, lr=lr)
        elif self._optimizer == "sgd":
            optimizer = optim.SGD(groups, lr=lr, momentum=self._momentum)
        else:
            optimizer = (optim.AdamW if self._optimizer == "adamw" else optim.Adam)(groups, lr=lr, fused=True)
        self._plan_schedule(total_steps)
        if total_steps <= _anneal_steps(loss):
            warn(
                f"Training ends before the loss's penalty gets its full weight, after {_anneal_steps(loss)} "
                "steps. Train for longer, or lower the loss's anneal_steps."
            )
        if self._make_scheduler is not None:
            length = (
                {} if "epochs" in _partial_keywords(self._make_scheduler) else {"total_steps": total_steps}
            )
            scheduler = _build("scheduler", LRScheduler, self._make_scheduler, optimizer, **length)
            self.scheduler_interval = _choose_interval(scheduler, self._interval)
            return optimizer, scheduler
        # A lambda, because LambdaLR would put a bound method into its state.
        self._scheduler = LambdaLR(optimizer, lambda step: self._lr_factor(step))
        return optimizer, self._scheduler

    def _plan_schedule(self, total_steps: int) -> None:
        per_epoch = self._steps_per_epoch
        is_short = total_steps < _TRIAL_STEPS
        usual = is_short and self._schedule == "auto"
        self._last_step = max(total_steps, self.epochs(per_epoch) * per_epoch) if usual else total_steps
        warm = int(_WARM_START_FRACTION * total_steps / per_epoch)
        loss = self.problem.loss
        if self._from_ridge:
            self.warm_start_epochs = 0
        elif self._warm_start and loss.saturates and not loss.needs_classes and warm and not is_short:
            self.warm_start_epochs = warm

    @property
    def _rounding(self) -> float:
        """Without a warm start, as in the pinned reproductions, the gradients are kept as they are."""
        return _BIAS_GRADIENT_NOISE if self._warm_start and self.problem.loss.offset_free else 0.0

    @property
    def _n_samples(self) -> int:
        return self._rows or len(self.problem.train)  # Of lazy data, `train` is a subsample.

    @property
    def _steps_per_epoch(self) -> int:
        return self.problem.steps_per_epoch or self._per_epoch(self._n_samples)

    def _per_epoch(self, rows: int) -> int:
        return math.ceil(rows / (self.batch_size or rows))

    def _lr_factor(self, step: int) -> float:
        if self._schedule != "auto":
            return self._stage.pace * _SCHEDULES[self._schedule](min(step / self._last_step, 1.0))
        first, last = self._stage.first_step, self._last_step
        if self.warm_start_epochs:
            last = self.warm_start_epochs * self._steps_per_epoch
        return self._stage.pace * _SCHEDULES["cosine"](min((step - first) / max(last - first, 1), 1.0))

    def step(self, batch: Split) -> Step:
        """The squared error in a warm start, and then the loss. Lightning steps the optimiser."""
        model = self.problem.model
        if self.warm_start_epochs:
            return Step(functional.mse_loss(*align(model(batch.inputs), batch.targets)))
        value = self.problem.objective(batch)
        if self._stage.weight == 1 and not self._stage.penalty:
            return Step(value)
        objective: Tensor = self._stage.weight * value
        if self._stage.penalty:
            squares = sum(p.square().sum() for p in model.parameters() if p.ndim > 1)
            objective = objective + self._stage.penalty * squares
        # The gradient is that of the weighted and penalised loss, while the logs show the loss itself.
        return Step(value.detach() + (objective - objective.detach()))

    def adjust_gradients(self, optimizer: optim.Optimizer) -> None:
        """Soft-threshold bias gradients at a fraction of their largest entry, to remove rounding noise.

        Under an offset-free loss, the bias of an always active unit has no gradient. Adam would scale its
        rounding error up to whole steps, and runs on different devices would drift apart.
        """
        for group in optimizer.param_groups:
            if not group.get("rounding"):
                continue
            for bias in group["params"]:
                if bias.ndim == 1 and len(bias) > 1 and bias.grad is not None:
                    _soft_threshold(bias.grad, group["rounding"])

    @classmethod
    def stack(cls, solvers: Sequence[Self]) -> Callable[[list[Tensor], list[Tensor]], None] | None:
        if cls is not Gradient or any(callable(each._optimizer) or each._make_scheduler for each in solvers):
            return None
        values = [(each._stage.weight, 2 * each._stage.penalty, each._rounding) for each in solvers]
        weight, slope, rounding = solvers[0].problem.train.targets.new_tensor(values).T[:, :, None]
        is_weighted, is_penalised, is_rounded = (
            (weight != 1).any().item(),
            slope.any().item(),
            rounding.any().item(),
        )

        def adjust(parameters: list[Tensor], gradients: list[Tensor]) -> None:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                is_bias, gradient = gradient.ndim == 2, gradient.flatten(1)
                if is_weighted:
                    gradient *= weight
                if is_penalised and not is_bias:
                    gradient += slope * parameter.flatten(1)
                if is_rounded and is_bias and gradient.shape[1] > 1:
                    _soft_threshold(gradient, rounding)

        return adjust

    def warm_start_ceiling(self, validation_error: float, train_error: float) -> tuple[float, float] | None:
        if "patience" not in self._auto or self.warm_start_tolerance is None:
            return None
        factor = 1 + self.warm_start_tolerance
        if self.patience is not None:
            return factor * validation_error, math.inf
        # A small validation set can miss a rare, large target. So without early stopping the training error
        # is limited too, with an allowance of features / samples for the warm start's overfitting.
        overfitting = self.problem.model.shape.n_features / self._n_samples
        return factor * validation_error, (factor + overfitting) * train_error

    @torch.no_grad()
    def end_warm_start(self, sample: Split) -> None:
        loss = self.problem.loss
        # In training mode, since the residuals that the loss will see include the noise of dropout.
        outputs, sample = self.problem.forward_in_chunks(sample)
        residuals = sample.targets - outputs
        # Bandwidths are fitted to these residuals. After ridge they are halved, since a narrower kernel gains
        # more there. A network needs the wider one to see the errors that it has yet to remove.
        closer = outputs + residuals / 2 if self._from_ridge else outputs
        self.problem.fit_loss(closer, sample)
        stage = _Stage(0 if self._make_scheduler else self._scheduler.last_epoch, penalty=self._stage.penalty)
        if loss.saturates:
            stage.penalty *= _robust_variance_ratio(residuals)
            stage.weight = loss.matching_weight(outputs, sample, self.batch_size or len(sample))
        if self._lr == "auto":  # At the full rate, the first steps would undo a close fit.
            stage.pace = min(residuals.square().mean().sqrt().item(), 1.0)
            if self._from_ridge and not loss.saturates:
                stage.pace *= _SOLVED_LR_SCALE
        self._stage, self.warm_start_epochs = self.problem.ranks.first(stage), None
        if self._make_scheduler is None:  # The user's scheduler alone sets the rate.
            for group in self._scheduler.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * self._lr_factor(stage.first_step)

    def chosen_settings(self) -> dict[str, Any]:
        model, is_own = self.problem.model, self._make_scheduler is not None
        chosen: dict[str, Any] = {
            "lr": _auto_lr(model),
            "length": f"{self.epochs(self._steps_per_epoch):,} epochs, unless the trainer has a limit",
        }
        chosen |= {"interval": self.scheduler_interval} if is_own else {"schedule": "cosine"}
        if self._stage.penalty:
            return chosen | {"weight_decay": f"a ridge penalty of {self._stage.penalty:.3g}"}
        return chosen if callable(self._optimizer) else chosen | {"weight_decay": 0.0}

    def state_dict(self) -> dict[str, Any]:
        return {"warm_start_epochs": self.warm_start_epochs, "stage": asdict(self._stage)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.warm_start_epochs, self._stage = state.get("warm_start_epochs"), _Stage(**state.get("stage", {}))


def _soft_threshold(gradient: Tensor, fraction: Tensor | float) -> None:
    limit = gradient.abs().amax(-1, keepdim=True) * fraction
    gradient.sub_(gradient.clamp(-limit, limit))


def _anneal_steps(loss: Loss) -> int:
    return max(part.anneal_steps for part in loss.modules() if isinstance(part, Loss))


def _auto_batch_size(rows: int) -> int:
    """The power of two nearest to √rows, from 32 to 512."""
    return min(max(2 ** round(math.log2(rows) / 2), 32), 512)


def _auto_lr(model: nn.Module) -> float:
    """Scale by 1/√fan-in: Adam moves every weight equally, so a unit with more inputs moves further."""
    own = getattr(model, "default_lr", None)
    if own is not None:
        return own
    inputs = [p[0].numel() for p in model.parameters() if p.ndim > 1 and len(p)]
    return _BASE_LR / math.sqrt(max([4, *inputs]))


def _robust_variance_ratio(residuals: Tensor) -> float:
    """The residuals' median-based variance over their plain one. A saturating loss ignores the tails."""
    squares = (residuals - residuals.quantile(0.5, 0)).square()
    robust = squares.quantile(0.5, 0).sum() / _MEDIAN_GAUSSIAN_SQUARE
    return min((robust / residuals.var(0).sum().clamp_min(1e-30)).item(), 1.0)


def _choose_interval(scheduler: LRScheduler, given: str) -> str:
    """Lightning's default is each epoch, but torch defines these two schedules in steps."""
    if given == "step" and isinstance(scheduler, ReduceLROnPlateau):
        raise KernwerkError("ReduceLROnPlateau always steps once per epoch. Leave out solver.interval.")
    by_default = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
    return by_default if given == "auto" else given


def _partial_keywords(make: object) -> dict[str, Any]:
    """The arguments that a `partial` has been given."""
    return getattr(make, "keywords", {})


def _build(setting: str, kind: type[T], make: Callable[..., T], first: Any, **offered: Any) -> T:
    """Call `make(first)`, adding those `offered` arguments that it accepts and has not been given."""
    open_parameters = inspect.signature(make).parameters.keys() - _partial_keywords(make).keys()
    try:
        built = make(first, **{name: value for name, value in offered.items() if name in open_parameters})
    except (TypeError, ValueError) as error:
        raise KernwerkError(f"solver.{setting} cannot be built: {' '.join(str(error).split())}") from error
    if not isinstance(built, kind):
        raise KernwerkError(
            f"solver.{setting} must make a torch {kind.__name__}, not a {type(built).__name__}."
        )
    return built
