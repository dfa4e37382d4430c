"""Prediction error during training, and the best model so far."""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from kernwerk._interfaces.data import Split
from kernwerk._interfaces.solver import Problem
from kernwerk._offset import Offset
from kernwerk._outputs import shared_outputs

_SAMPLE_ROWS = 2048


def sample_of(split: Split, seed: int) -> Split:
    return split[torch.randperm(len(split), generator=torch.Generator().manual_seed(seed))[:_SAMPLE_ROWS]]


def offset_for(problem: Problem, outputs: Tensor, targets: Tensor) -> Offset:
    """The mean residual where the loss leaves the offset free, and otherwise zero."""
    offset = Offset(outputs.shape[1]).to(outputs.device)
    return offset.fit(outputs, targets) if problem.loss.offset_free else offset


class Monitor:
    """It watches prediction error and never the loss: HSIC can be small for a model that is far off."""

    def __init__(self, problem: Problem, validation: Split | None, patience: int | None) -> None:
        self._problem, self._validation = problem, validation
        self._patience = patience if validation is not None else None
        self.sample = sample_of(problem.train, problem.seed)
        self.best: dict[str, Any] | None = None
        self.stale_epochs = 0
        self.least_smooth_error = float("inf")
        #: Beyond these smooth errors, on validation and training rows, a model is clearly worse than the
        #: warm start, and is not kept.
        self.ceiling: tuple[float, float] | None = None
        #: `best` is still the model of a warm start that has ended.
        self.holds_warm_start = False
        self._latest: dict[str, Any] | None = None
        self._on_sample = math.inf

    @property
    def out_of_patience(self) -> bool:
        return self._patience is not None and self.stale_epochs >= self._patience

    def observe(self, epoch: int) -> dict[str, float]:
        model, ranks = self._problem.model, self._problem.ranks
        outputs = shared_outputs(model, self.sample.inputs, ranks)
        if not outputs.isfinite().all():
            return {"train_error": float("nan")}
        offset = offset_for(self._problem, outputs, self.sample.targets)
        errors = {"train_error": self._error(offset(outputs), self.sample)}
        if self._validation is not None:
            on_sample = self._smooth_error(offset(outputs), self.sample)
            outputs = offset(shared_outputs(model, self._validation.inputs, ranks))
            # All ranks must stop at one epoch, also where their sums round differently.
            both = self._error(outputs, self._validation), self._smooth_error(outputs, self._validation)
            both, self._on_sample = ranks.first((both, on_sample))
            errors["validation_error"] = both[0]
            self._latest = {"errors": both, "epoch": epoch}
            if self._patience is not None or self.ceiling is not None:
                self._keep_if_best(both, epoch)
        return errors

    def end_warm_start(self, tolerance: float | None) -> None:
        """Begin a new search. With a `tolerance`, the present model stays as the one to fall back on."""
        start = self.best or self._latest
        self.best, self.stale_epochs, self.least_smooth_error = None, 0, float("inf")
        if start is not None and tolerance is not None:
            self._keep(start["errors"], start["epoch"])
            # A few validation rows can miss a rare, large target. Where no early stopping is needed, the
            # training rows are a fair witness too, once allowed for what the warm start has overfitted.
            overfit = self._problem.model.shape.n_features / len(self._problem.train)
            on_sample = (1 + tolerance + overfit) * self._on_sample if self._patience is None else math.inf
            self.ceiling, self.holds_warm_start = ((1 + tolerance) * start["errors"][1], on_sample), True

    def _error(self, outputs: Tensor, rows: Split) -> float:
        if self._problem.model.shape.classification:
            return self._mean((outputs.argmax(1) != rows.targets.argmax(1)).double(), rows)
        return self._mean((outputs - rows.targets).double().square(), rows)

    def _mean(self, errors: Tensor, rows: Split) -> float:
        """That of the worst group for a loss that cares about groups, or stopping would undo its work."""
        if rows.groups is None or not self._problem.loss.needs_groups:
            return errors.nanmean().item()
        return max(errors[rows.groups == group].nanmean().item() for group in rows.groups.unique())

    def _smooth_error(self, outputs: Tensor, rows: Split) -> float:
        """An error rate on a few rows stays flat for long while the model improves. This does not."""
        if self._problem.loss.needs_classes:  # Its outputs are logits, which do not approach the targets.
            outputs = outputs.softmax(1)
        return self._mean((outputs - rows.targets).double().square(), rows)

    def _keep_if_best(self, errors: tuple[float, float], epoch: int) -> None:
        """Without patience there is no search for the best, and the latest model under the ceiling stays."""
        allowed = self.ceiling is None or (
            errors[1] <= self.ceiling[0] and self._on_sample <= self.ceiling[1]
        )
        is_best = allowed and (
            self.best is None
            or self.holds_warm_start
            or self._patience is None
            or errors < self.best["errors"]
        )
        self.stale_epochs = 0 if is_best or errors[1] < self.least_smooth_error else self.stale_epochs + 1
        self.least_smooth_error = min(self.least_smooth_error, errors[1])
        if is_best:
            self._keep(errors, epoch)

    def _keep(self, errors: tuple[float, float], epoch: int) -> None:
        self.best = {"errors": errors, "epoch": epoch, "model": deepcopy(self._problem.model.state_dict())}
        self.holds_warm_start = False

    def state(self) -> dict[str, Any]:
        names = ("best", "stale_epochs", "least_smooth_error", "ceiling", "holds_warm_start")
        return {name: getattr(self, name) for name in names}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.state() if name in state})
