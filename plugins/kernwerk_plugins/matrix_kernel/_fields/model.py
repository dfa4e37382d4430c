"""The vector field in a run: its `Model` and its `Solver`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk import (
    Kernel,
    KernwerkError,
    Loss,
    Model,
    Problem,
    Scaler,
    Shape,
    Solver,
    Split,
    Step,
    as_plain,
    as_tensor,
)
from kernwerk.report import Block, Lines, Note, Table
from kernwerk_plugins.matrix_kernel._fields.kernels import KernelField, Kind, ScaledKernel
from kernwerk_plugins.matrix_kernel._fields.learner import FieldSettings, FieldSummary, fit_field
from kernwerk_plugins.matrix_kernel._fields.routes import FieldSamples, patches_of_tracks
from kernwerk_plugins.matrix_kernel._problem import copy_settings
from kernwerk_plugins.matrix_kernel._selection import block_folds


class VectorFieldModel(Model):
    """A curl-free or divergence-free vector field, their sum, or a sum of other matrix-valued kernels.

    It maps (n, d) inputs to (n, outputs), and `VectorFieldSolver` fits it. The kernels work in the data's own
    units, so a run's standardisation of each column does not change the divergence or the curl.

    Args:
        shape: The data's shape. Target i is the component along input column i.
        kind: "curl_free", "divergence_free", their sum "helmholtz", or "auto" for the best of the three.
        kernels: `MatrixValuedKernel`s, in place of `kind`. Their sum is fitted, or one alone if that is as
            good.
        weights: A weight for each kernel, curl-free first. By default they are learned.
        bandwidths: One bandwidth, or one for each kernel, in the inputs' units. By default they are learned.
    """

    has_linear_terms = True  # A trend that was taken out would not be free of curl or divergence.

    example_settings: ClassVar = [{"kind": "helmholtz", "weights": [1, 1], "bandwidths": 3}]
    holds_rows = True

    input_mean: Tensor
    input_scale: Tensor
    target_mean: Tensor
    target_scale: Tensor

    def __init__(
        self,
        shape: Shape,
        kind: Kind = "auto",
        kernels: Sequence[Kernel] | None = None,
        weights: Sequence[float] | None = None,
        bandwidths: float | Sequence[float] | None = None,
    ) -> None:
        super().__init__(shape)
        if shape.classification or len(shape.inputs) != 1:
            raise KernwerkError("model=vector_field needs a table with numeric targets.")
        self.field = KernelField(shape.n_features, shape.n_outputs, kind, kernels, weights, bandwidths)
        for name, size in (("input", shape.n_features), ("target", shape.n_outputs)):
            self.register_buffer(f"{name}_mean", torch.zeros(size, dtype=torch.float64))
            self.register_buffer(f"{name}_scale", torch.ones(size, dtype=torch.float64))
        self._traced_terms: list[ScaledKernel] | None = None

    def set_scaling(
        self, input_mean: Tensor, input_scale: Tensor, target_mean: Tensor, target_scale: Tensor
    ) -> None:
        self.input_mean.copy_(input_mean)
        self.input_scale.copy_(input_scale.nan_to_num(posinf=1))  # A constant column has the scale ∞.
        self.target_mean.copy_(target_mean)
        self.target_scale.copy_(target_scale)

    def prepare(self, train: Split) -> None:
        raise KernwerkError("model=vector_field is not trained by gradient steps. Add solver=vector_field.")

    def forward(self, inputs: Tensor) -> Tensor:
        x, field = Scaler(self.input_mean, self.input_scale).undo(inputs), self.field
        if self._traced_terms is None:
            values = field(x)
        else:  # All rows at once, and no branch on a tensor.
            parts = (term.product(x, field.centres, field.coefficients) for term in self._traced_terms)
            values = sum(parts, field.intercept)
        return ((values - self.target_mean) / self.target_scale).to(inputs.dtype)

    def for_export(self) -> nn.Module:
        self._traced_terms = list(self.field.terms().values())
        return self

    @torch.no_grad()
    def predict_parts(self, points: Any) -> dict[str, np.ndarray]:
        """Split the field into its kernels' parts and a constant, in the data's own units.

        Args:
            points: (n, d) positions, not standardised. An array has the order of `shape.columns`.

        Returns:
            (n, outputs) arrays that sum to the prediction, as `VectorFieldRegressor.predict_parts` gives.
        """
        x = as_tensor(as_plain(points, self.shape.columns), "points").to(self.input_mean.device).double()
        if x.shape[1:] != (self.shape.n_features,):
            raise KernwerkError(f"points has shape {tuple(x.shape)}, not (rows, {self.shape.n_features}).")
        if not x.isfinite().all():
            raise KernwerkError("points holds NaN or infinity, or masked cells. Leave such rows out.")
        return {name: part.cpu().numpy() for name, part in self.field.parts(x).items()}

    def chosen_settings(self) -> dict[str, Any]:
        return {"kind": self.field.kind}

    def report(self) -> list[Block]:
        field = self.field
        found = zip(field.names, field.weights.tolist(), field.bandwidths.tolist(), strict=True)
        rows = [[name, weight, bandwidth] for name, weight, bandwidth in found if weight]
        constant = zip(self.shape.outputs, field.intercept.tolist(), strict=True)
        note = f"The field's intercept is {', '.join(f'{name} = {value:.3g}' for name, value in constant)}."
        if self.shape.columns and self.shape.n_features == self.shape.n_outputs:
            pairs = zip(self.shape.outputs, self.shape.columns, strict=True)
            note += f" The components are {', '.join(f'{output} along {axis}' for output, axis in pairs)}."
        return [Table(f"The field: {field.kind}", ["kernel", "weight", "bandwidth"], rows), Note(note)]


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
        copy_settings(FieldSettings, self)  # Refuses bad ones before the data is read.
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
            groups = patches_of_tracks(x, y) if train.blocks is None else block_folds(train)
        weights = torch.ones_like(x[:, 0]) if train.weights is None else train.weights
        data = FieldSamples.from_rows(x, y, weights, self.cv, groups, self.problem.seed)
        summary = fit_field(model.field, data, copy_settings(FieldSettings, self))
        return summary, {name: value.cpu() for name, value in model.field.named_buffers()}

    def held_out_residuals(self) -> tuple[Tensor, Tensor] | None:
        return self._summary.rows, self._summary.residuals / self._model.target_scale.cpu()

    def chosen_settings(self) -> dict[str, Any]:
        return {"route": self._summary.route}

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
