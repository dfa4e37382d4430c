"""What a solver implements, and the problem that it is given."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split, concatenate
from kernwerk._interfaces.loss import Loss, fit_loss, for_loss, loss_on, reads_features
from kernwerk._interfaces.model import Model, rows_in_a_chunk, take_features, tap_features
from kernwerk.report import Block
from kernwerk.utils import is_outdated

_CHUNK_ROWS = 256


@dataclass(frozen=True)
class Problem:
    """What a solver fits. The data is standardised, classes are one-hot, and all is on one device.

    Attributes:
        model: The model, which is trained in place.
        loss: The loss to minimise.
        train: All training samples. If they are read on demand and the solver takes batches, a subsample of
            bounded size.
        seed: The run's seed.
        ranks: The job's processes. Each holds all samples and makes the same calls. A solver may divide its
            work among them.
        steps_per_epoch: The optimiser steps in an epoch. It is given where gradient accumulation, batch
            limits or data read on demand keep it from following from `train` and the batch size.
    """

    model: Model
    loss: Loss
    train: Split
    seed: int
    ranks: Ranks = field(default_factory=Ranks)
    steps_per_epoch: int | None = None

    def objective(self, batch: Split) -> Tensor:
        """Run the model on a batch, and evaluate the loss as a differentiable scalar."""
        return loss_on(self.loss, *self.forward(batch))

    def forward(self, batch: Split) -> tuple[Tensor, Split]:
        """The (n, outputs) predictions, and the batch as the loss takes it, with any `features`."""
        if not reads_features(self.loss):
            return self.model(batch.inputs), for_loss(self.loss, batch, None)
        tap_features(self.model)
        outputs, features = self.model(batch.inputs), take_features(self.model)
        if len(features) < len(outputs):  # The ranks have shared the forward pass.
            features = self.ranks.gather(features)
        return outputs, for_loss(self.loss, batch, features)

    @torch.no_grad()
    def forward_in_chunks(self, rows: Split) -> tuple[Tensor, Split]:
        """`forward` without gradients, for more samples than memory may hold in one pass."""
        count = math.ceil(len(rows) / min(rows_in_a_chunk(rows.inputs), _CHUNK_ROWS))
        parts = (self.forward(rows[part]) for part in torch.arange(len(rows)).tensor_split(count))
        outputs, batches = zip(*parts, strict=True)
        return torch.cat(outputs), concatenate(batches)

    def fit_loss(self, prediction: Tensor, rows: Split) -> None:
        """Call `Loss.fit` on the results of `forward`."""
        fit_loss(self.loss, prediction, rows)


@dataclass(frozen=True)
class Step:
    """The result of one solver step.

    Attributes:
        objective: The objective, a scalar. It must be differentiable if the solver has an optimiser.
        figures: Further metrics to log, by name.
        done: Whether training should stop after this step.
    """

    objective: Tensor
    figures: dict[str, float] = field(default_factory=dict)
    done: bool = False


class Solver(ABC):
    """Base class of solvers, which fit a model step by step. Lightning runs the loop.

    A solver with an optimiser returns a differentiable objective from `step`, and Lightning does the backward
    pass and the update. A solver without one updates the model itself. A subclass defines `epochs` and
    `step`, and sets the attributes that apply to it.

    Attributes:
        default_loss: The name of the loss to use if the user names none.
        masks_missing_targets: The solver can fit samples in which some targets are NaN.
        needs_groups: The solver needs each sample's group.
        takes_weights: The solver weighs each sample by `Split.weights`, which have mean 1. It must take all
            samples at once.
        scales_targets_together: All targets are standardised by one mean and scale, as suits a curve.
        holds_out_groups: If the samples have groups, `held_out_residuals` come from holding out whole ones.
        holds_out_blocks: If the samples have `Split.blocks`, `held_out_residuals` come from holding out whole
            ones. Otherwise the framework finds such residuals by fitting again without some blocks.
        has_own_folds: The user gave the solver its folds. The framework then takes its residuals as they are.
        batch_size: The samples in a step. With None, each step sees all of them and is an epoch.
        validation_fraction: The fraction of the training samples that the framework holds out for validation.
        patience: Stop after this many epochs without a better validation metric, and keep the best model.
            None disables early stopping.
        monitored: The logged metric that early stopping follows, or None for the loss's default.
        monitor_mode: Whether "min" or "max" of that metric is best, or None to infer it from the metric.
        scheduler_interval: Whether the scheduler advances with each "step" or each "epoch".
        warm_start_epochs: The epoch after which a warm start on another objective ends at the latest, or None
            if none is under way. The framework then restores the best model so far, and calls
            `end_warm_start` in place of `Loss.fit`.
        warm_start_tolerance: A later model is kept only if its validation error exceeds the warm start's by
            at most this fraction. None sets no such limit.
        problem: What is being fitted. `start` sets it.
    """

    default_loss: ClassVar[str | None] = None
    masks_missing_targets: bool = False
    needs_groups: bool = False
    takes_weights: bool = False
    scales_targets_together: bool = False
    holds_out_groups: bool = False
    holds_out_blocks: bool = False
    has_own_folds: bool = False
    batch_size: int | None = None
    validation_fraction: float = 0.0
    patience: int | None = None
    monitored: str | None = None
    monitor_mode: str | None = None
    scheduler_interval: str = "step"
    warm_start_epochs: int | None = None
    warm_start_tolerance: float | None = None

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        """Override to say why this solver cannot fit a model's class under a loss. None accepts them."""
        return None

    def adapt_to_size(self, rows: int, model: Model, loss: Loss) -> None:
        """Override to choose `batch_size` and `patience` for `rows` training samples, before `start`."""
        return None

    @abstractmethod
    def epochs(self, steps_per_epoch: int) -> int:
        """The most epochs of a run for which the user has set no limit."""

    def start(self, problem: Problem) -> None:
        """Keep `self.problem`, and set up before the first step. `load_state_dict` comes after this."""
        self.problem = problem

    def optimizer(self, total_steps: int) -> tuple[Optimizer, LRScheduler] | None:
        """Override to train by gradient descent: make an optimiser, and a scheduler for so many steps.

        None means that `step` updates the model itself.
        """
        return None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_outdated(cls, "stack", "step", "adjust_gradients"):
            cls.stack = vars(Solver)["stack"]  # type: ignore[method-assign]

    @abstractmethod
    def step(self, batch: Split) -> Step:
        """Take one step on `batch_size` training samples, or on all of them if that is None."""

    def adjust_gradients(self, optimizer: Optimizer) -> None:
        """Override to change the gradients between the backward pass and the optimiser's step.

        It is not called under FSDP, whose parameters are flat shards.
        """
        return None

    @classmethod
    def stack(cls, solvers: Sequence[Self]) -> Callable[[list[Tensor], list[Tensor]], None] | None:
        """Override to let `fit_many` take the steps of many fits at once.

        A stack calls neither `step` nor `adjust_gradients`. It differentiates each fit's loss, or in a warm
        start the squared error. The optimiser must be torch's AdamW, Adam or SGD, under a `LambdaLR` that
        advances with each step.

        Args:
            solvers: One for each of f fits. The call is repeated whenever one ends its warm start or leaves.

        Returns:
            A function of the models' parameters and their gradients, each as (f, ...), which changes the
                gradients in place as those two methods would. Or None if these settings allow none.
        """
        return None

    def warm_start_ceiling(self, validation_error: float, train_error: float) -> tuple[float, float] | None:
        """Override to fall back on the warm start's model if later ones are clearly worse.

        Args:
            validation_error: The squared error of the warm start's best model on the validation samples.
            train_error: That of its last model on a subsample of the training samples.

        Returns:
            The largest such errors at which a later model is still kept, or None for no limits. By default
                `warm_start_tolerance` sets the first.
        """
        if self.warm_start_tolerance is None:
            return None
        return (1 + self.warm_start_tolerance) * validation_error, math.inf

    def end_warm_start(self, sample: Split) -> None:
        """Fit the loss on this subsample of the training set, and set `warm_start_epochs` to None."""
        raise NotImplementedError(f"{type(self).__name__} has a warm start, but no end_warm_start(sample)")

    def finish(self) -> dict[str, float]:
        """Override to finish up after the last step, and to return metrics for `solver/NAME`."""
        return {}

    def chosen_settings(self) -> dict[str, Any]:
        """Override to give the value that each setting left at "auto" took, for the report and the loggers.

        A setting that is an attribute of the same name, or one of the metrics of `finish`, needs no entry.
        """
        return {}

    def held_out_residuals(self) -> tuple[Tensor, Tensor] | None:
        """Override to calibrate prediction intervals without validation rows, such as by cross-validation.

        A regression with fewer than 100 validation rows calls it on every rank, after `finish`. Only rank 0's
        result counts. The model must stay as it is.

        Returns:
            (n,) indices into `problem.train`, and those rows' (n, outputs) residuals: the standardised
                targets less the outputs of a fit without the row, with NaN where missing. Or None.
        """
        return None

    def report(self) -> list[Block]:
        """Override to show the fit's progress in the run's report."""
        return []

    def state_dict(self) -> dict[str, Any]:
        """Override to save what a resumed run needs beside model and optimiser, as tensors and primitives."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Override to restore what `state_dict` returned, in a resumed run."""
        return None


def check_held_out_residuals(solver: Solver, found: Any, train: Split) -> None:
    if isinstance(found, tuple | list) and [isinstance(part, Tensor) for part in found] == [True, True]:
        rows, residuals = found
        if (
            rows.dtype in (torch.int32, torch.int64)
            and rows.ndim == 1
            and ((rows >= 0) & (rows < len(train))).all()
            and residuals.shape == (len(rows), train.targets.shape[1])
            and not residuals.isinf().any()
        ):
            return
    raise KernwerkError(
        f"{type(solver).__name__}.held_out_residuals must return None, or (n,) indices into problem.train "
        f"and (n, {train.targets.shape[1]}) residuals that are finite or NaN."
    )
