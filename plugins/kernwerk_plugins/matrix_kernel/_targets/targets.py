"""From the given targets to those that block descent fits, and from its fit back to the outputs."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from kernwerk_plugins.matrix_kernel._outliers import screen_outliers
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._settings import FitSettings
from kernwerk_plugins.matrix_kernel._targets.curves import CurveBasis
from kernwerk_plugins.matrix_kernel._training_data import TrainingData


@dataclass
class Targets:
    """The targets that are fitted, and the way from block descent's results back to the given outputs."""

    #: (rows, columns). A column is an output, or for curves a coefficient in their basis.
    y: Tensor
    #: (outputs,), after any outliers were clipped.
    variances: Tensor
    curves: CurveBasis | None
    #: Whether the targets were standardised before their outliers were clipped.
    is_clipped: bool
    #: (columns,), what block descent divides y by.
    noise: Tensor | None = None
    #: (1 + candidates, columns), the shares in the average, with block descent's first.
    shares: Tensor | None = None

    @cached_property
    def curve_basis(self) -> Tensor | None:
        """(columns, outputs), if the outputs are curves."""
        return None if self.curves is None else self.curves.vectors.T.to(self.y)

    def to_outputs(self, v: Tensor) -> Tensor:
        """From the columns of y to the given outputs."""
        return v if self.curve_basis is None else v.double() @ self.curve_basis

    def to_prediction(self, v: Tensor) -> Tensor:
        """Block descent's coefficients, or its intercept, as its part of the prediction."""
        if self.noise is not None:
            v = v * self.noise
        if self.shares is not None:
            v = v * self.shares[0]
        return self.to_outputs(v)

    def to_output_kernel(self, learned: Tensor) -> Tensor:
        """Block descent's L as that of the given targets, with the same trace."""
        found = learned
        if self.noise is not None:
            scales = self.noise
            if self.is_clipped:
                scales = scales / self.variances.sqrt().where(self.variances > 1e-20, 1)
            found = scales * found * scales[:, None]
            found = found * learned.trace() / found.trace().clamp_min(1e-300)
        return found if self.curve_basis is None else self.curve_basis.T @ found.double() @ self.curve_basis

    def output_shares(self) -> Tensor | None:
        """(1 + candidates, outputs). A point of a curve has the mean of its directions' shares."""
        if self.shares is None or self.curve_basis is None:
            return self.shares
        sizes = self.y.nan_to_num().var(0)[:, None] * self.curve_basis.square() + 1e-300
        return self.shares @ sizes / sizes.sum(0)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"noise": self.noise, "shares": self.shares}
        if self.curves is not None:
            state["curves"] = asdict(self.curves)
        return state


def prepare_targets(
    settings: FitSettings, data: TrainingData, state: dict[str, Any] | None = None
) -> Targets:
    """Clip outliers or warn of them, and put curves into their basis. A resumed fit gives its `state`."""
    y, stored = data.y.double(), state or {}
    chooses_penalty = state is None and settings._given_penalties() is None
    if data.labels is None and data.terms and (settings.robust or chooses_penalty):
        y = screen_outliers(data, bool(settings.robust))
    variances = RowWeights.from_given(data.weights, y).variance(y)

    curves = None
    if "curves" in stored:
        curves = CurveBasis.from_state(stored["curves"])
    elif settings.output_coordinates is not None:
        curves = CurveBasis.fit(settings.output_coordinates, y)
    if curves is not None:
        y = curves.coefficients(y)

    fitted = {name: stored[name].to(y.device) for name in ("noise", "shares") if stored.get(name) is not None}
    return Targets(y, variances, curves, bool(settings.robust) and data.standardize, **fitted)
