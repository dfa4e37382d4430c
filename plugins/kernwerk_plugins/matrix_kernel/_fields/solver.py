"""The fit of a vector field as a `Solver`."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from kernwerk import Loss, Model, Problem, Scaler, Solver, Split, Step
from kernwerk.report import Block, Lines
from kernwerk_plugins.matrix_kernel._fields.learner import FieldSettings, FieldSummary, fit_field
from kernwerk_plugins.matrix_kernel._fields.model import VectorFieldModel
from kernwerk_plugins.matrix_kernel._fields.samples import FieldSamples
from kernwerk_plugins.matrix_kernel._selection.folds import block_folds


@dataclass(kw_only=True, eq=False, repr=False)
class VectorFieldSolver(FieldSettings, Solver):
    """Ridge regression with matrix-valued kernels, which learns their mix, bandwidths and penalty.

    It fits a `VectorFieldModel` in one step, as `VectorFieldRegressor` does, and has that estimator's
    settings from `lam` to `max_iter`. If the rows have groups, as from `data.group=track`, the folds hold out
    whole groups.

    Args:
        validation_fraction: The fraction of the training samples that is held out for validation.
    """

    default_loss = "mse"
    holds_out_groups = holds_out_blocks = takes_weights = True

    validation_fraction: float = 0.0

    def __post_init__(self) -> None:
        self._validate_settings()
        self.has_own_folds = self.cv is not None

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if not issubclass(model, VectorFieldModel):
            return "it fits vector fields only"
        return None if loss.is_squared_error else "it minimises the squared error only"

    def epochs(self, steps_per_epoch: int) -> int:
        return 1

    def start(self, problem: Problem) -> None:
        super().start(problem)
        self._model = cast(VectorFieldModel, problem.model)

    @torch.no_grad()
    def step(self, batch: Split) -> Step:
        field, device = self._model.field, batch.inputs.device
        # Ranks that round differently could choose different kernels.
        self._summary, state = self.problem.ranks.on_first(self._fit)
        for name, value in state.items():
            owner, _, key = name.rpartition(".")
            setattr(field.get_submodule(owner), key, value.to(device))
        return Step(self.problem.objective(batch), {"lam": self._summary.lam}, done=True)

    def _fit(self) -> tuple[FieldSummary, dict[str, Tensor]]:
        model, train = self._model, self.problem.train
        x = Scaler(model.input_mean, model.input_scale).undo(train.inputs)
        y = Scaler(model.target_mean, model.target_scale).undo(train.targets)
        groups = None if train.groups is None else train.groups.cpu().numpy()
        if self.cv is None and groups is None:
            groups = block_folds(train)
        weights = torch.ones_like(x[:, 0]) if train.weights is None else train.weights
        data = FieldSamples.from_rows(x, y, weights, self.cv, groups, self.problem.seed)
        summary = fit_field(model.field, data, self._validate_settings())
        return summary, {name: value.cpu() for name, value in model.field.named_buffers()}

    def held_out_residuals(self) -> tuple[Tensor, Tensor] | None:
        return self._summary.rows, self._summary.residuals / self._model.target_scale.cpu()

    def finish(self) -> dict[str, float]:
        summary, field = self._summary, self._model.field
        metrics = {
            "lam": summary.lam,
            "held_out_mse": summary.errors[summary.lams.index(summary.lam)],
            "converged": int(summary.converged),
            "low_rank": int(summary.route == "low_rank"),
        }
        for name, weight, width in zip(field.names, field.weights, field.bandwidths, strict=True):
            metrics |= {f"weight/{name}": weight.item(), f"bandwidth/{name}": width.item()}
        return metrics

    def report(self) -> list[Block]:
        summary = self._summary
        # Far from the best, the error grows by orders of magnitude and would flatten the rest.
        ceiling = 10 * min(summary.errors)
        path = [pair for pair in zip(summary.lams, summary.errors, strict=True) if pair[1] < ceiling]
        if len(path) < 2:
            return []
        errors = {"error": ([lam for lam, _ in path], [error for _, error in path])}
        title = f"Choice of the penalty: λ = {summary.lam:.3g}"
        return [Lines(title, "λ", "held-out squared error", errors, log_x=True)]

    def state_dict(self) -> dict[str, Any]:
        return self._summary._asdict() if hasattr(self, "_summary") else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._summary = FieldSummary(**state)
