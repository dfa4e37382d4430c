from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kernwerk._distributed.ranks import Ranks
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.features import take_features, tap_features
from kernwerk._interfaces.loss import Loss, fit_loss, loss_on
from kernwerk._interfaces.model import Model
from kernwerk.report import Block


@dataclass(frozen=True)
class Problem:
    """What a solver fits. The rows are standardised, classes are one-hot, and all is on one device."""

    model: Model
    loss: Loss
    #: All training rows; or a bounded sample, where they are read on demand and the solver takes batches.
    train: Split
    seed: int
    #: Every rank holds all rows and makes the same calls. A solver may divide its work among them.
    ranks: Ranks = field(default_factory=Ranks)
    #: The optimiser steps in an epoch. Accumulation, limits and lazy data make it differ from rows / batch.
    steps_per_epoch: int | None = None

    def objective(self, batch: Split) -> Tensor:
        """The model's loss on these rows."""
        return loss_on(self.loss, *self.forward(batch))

    def forward(self, batch: Split) -> tuple[Tensor, Split]:
        """The model's (rows, outputs), and the batch: with the model's `features`, if the loss needs them."""
        if not self.loss.needs_features:
            return self.model(batch.inputs), batch
        tap_features(self.model)
        outputs, features = self.model(batch.inputs), take_features(self.model)
        if len(features) < len(outputs):  # The ranks have shared the forward pass.
            features = self.ranks.gather(features)
        return outputs, replace(batch, features=features)

    def fit_loss(self, prediction: Tensor, rows: Split) -> None:
        """`Loss.fit`, on what `forward` has returned."""
        fit_loss(self.loss, prediction, rows)


@dataclass(frozen=True)
class Step:
    """What one step of a solver came to."""

    objective: Tensor
    #: Further figures to log.
    figures: dict[str, float] = field(default_factory=dict)
    #: No further step is needed.
    done: bool = False


class Solver(ABC):
    """How a model is fitted, one step at a time. Lightning owns the loop, the logs and the checkpoints.

    A solver with an optimiser returns a differentiable objective from `step`, and Lightning descends it.
    A solver without one updates the model itself, under manual optimisation.
    """

    #: The loss of a run in which the user names none.
    default_loss: ClassVar[str | None] = None
    #: The solver fits rows in which some targets are NaN.
    masks_missing_targets: bool = False
    #: The solver needs to know the group of each row.
    needs_groups: bool = False
    #: Rows a step; with None, each step sees them all and is an epoch.
    batch_size: int | None = None
    #: The share of the training rows that the host keeps back to measure prediction error.
    validation_fraction: float = 0.0
    #: Stop after this many epochs without a better validation metric, and keep the best model.
    patience: int | None = None
    #: The logged metric that `patience` follows, or None for the one that suits the loss.
    monitored: str | None = None
    #: Whether "min" or "max" of that metric is best, or None where the metric says so itself.
    monitor_mode: str | None = None
    #: Whether the schedule of `optimizer` advances with each "step" or each "epoch".
    scheduler_interval: str = "step"
    #: A warm start on another objective ends after this epoch at the latest; None where none is under way.
    #: The host then goes back to the best model so far, and calls `end_warm_start` in place of `Loss.fit`.
    warm_start_epochs: int | None = None
    #: A later model is kept only if its validation error is within this share above the warm start's.
    warm_start_tolerance: float | None = None

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        """Why this solver cannot fit that model under that loss, or None if it can."""
        return None

    def adapt_to_size(self, rows: int, model: Model, loss: Loss) -> None:
        """Override to set `batch_size` and `patience` from the training rows' count. Called first."""
        return None

    @abstractmethod
    def epochs(self, steps_per_epoch: int) -> int:
        """The most epochs to run when the user sets no limit."""

    def start(self, problem: Problem) -> None:
        """Called before the first step, and again before `load_state_dict` when a run is resumed."""
        self.problem = problem

    def optimizer(self, total_steps: int) -> tuple[Optimizer, LRScheduler] | None:
        """An optimiser and its schedule, for a run of so many steps."""
        return None

    @abstractmethod
    def step(self, batch: Split) -> Step:
        """One step on these rows."""

    def end_warm_start(self, sample: Split) -> None:
        """Fit the loss to these training rows, and set `warm_start_epochs` to None."""
        raise NotImplementedError(f"{type(self).__name__} has a warm start, but no end_warm_start(sample)")

    def finish(self) -> dict[str, float]:
        """Called after the last step. The figures join the run's metrics as solver/NAME."""
        return {}

    def report(self) -> list[Block]:
        """Override to show the course of the fit in the run's report."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """Tensors and primitives that a resumed run needs, beyond the model and the optimiser."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The reverse of `state_dict`."""
        return None
