"""From the given targets to those that block descent fits, and from its fit back to the outputs."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel._averaging.average import Average, candidate_rank, is_affordable
from kernwerk_plugins.matrix_kernel._averaging.fitting import CandidateProblem
from kernwerk_plugins.matrix_kernel._outliers import screened
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._selection.folds import Validation
from kernwerk_plugins.matrix_kernel._settings import FitSettings
from kernwerk_plugins.matrix_kernel._targets.curves import CurveBasis
from kernwerk_plugins.matrix_kernel._training_data import TrainingData


class Targets:
    """Wild targets are drawn in, curves go into a smooth basis, and outputs are divided by their noise.

    The noise levels come from the candidates of the average, which are therefore fitted here.
    """

    def __init__(
        self, settings: FitSettings, data: TrainingData, allowed: float, state: dict[str, Any] | None
    ) -> None:
        """`state` is None for a new fit, and empty for one that was stored without any of this."""
        _check(settings, data)
        self._data, self._weights = data, RowWeights.of(data.weights, data.y.double())
        y, given, stored = data.y.double(), settings._given_penalties(), state or {}
        if data.labels is None and data.terms and (settings.robust or (given is None and state is None)):
            y = screened(data, bool(settings.robust))
        #: (outputs,), once wild targets are drawn in.
        self.variances = self._weights.variance(y)
        self._is_robust = bool(settings.robust) and data.standardize
        self.curves = None
        if "curves" in stored:
            self.curves = CurveBasis.restored(stored["curves"])
        elif settings.output_coordinates is not None:
            self.curves = CurveBasis.of(settings.output_coordinates, y)
        self._y = y = y if self.curves is None else self.curves.coefficients(y)
        self._to_outputs = None if self.curves is None else self.curves.vectors.T.to(y)
        #: None where nothing is left to choose.
        self.validation: Validation | None = None
        self._average: Average | None = None
        #: The share of the variance that the candidates leave.
        self.unexplained: float | None = None
        #: What each column of y is divided by, and the (1 + candidates, columns) shares of the average.
        self._noise: Tensor | None
        self.shares: Tensor | None
        #: Held-out rows, and their residuals in the given targets.
        self.rows: Tensor | None
        self.residuals: Tensor | None
        self._noise, self.shares, self.rows, self.residuals = (
            stored[name].to(y.device) if stored.get(name) is not None else None
            for name in ("noise", "shares", "rows", "residuals")
        )
        if state is None:
            self._begin(settings, allowed)
        #: What block descent fits.
        self.values = y if self._noise is None else y / self._noise

    def _begin(self, settings: FitSettings, allowed: float) -> None:
        data, y, given = self._data, self._y, settings._given_penalties()
        averages = _is_left_to_us(settings, data) if settings.average == "auto" else bool(settings.average)
        averages = averages and is_affordable(y)
        if averages or given is None or len(given) > 1:
            self.validation = Validation.of(settings.cv, data, y, averages)
        if averages and self.validation:
            rank = candidate_rank(settings, len(y), data.rank, allowed)
            problem = CandidateProblem(data.x, y, self._weights, self.validation, rank, data.seed)
            self._average = Average(data.candidates, problem)
        variances = self._weights.variance(y)
        # Classes, and the coefficients of curves, are in one unit. A given L relates standardised targets.
        has_units = data.labels is None and not self.curves and data.standardize
        if has_units and settings.robust:
            self._noise = torch.where(variances > 1e-20, variances, 1).sqrt()
        # A classifier may end with block descent alone, so that must take no short cut to its λ.
        if self._average and data.labels is None:
            noise = self._average.noise(variances)
            if has_units and settings._learns_outputs():
                self._noise = noise * (variances / noise.square()).mean().clamp_min(1e-12).sqrt()
            units = 1 if self._noise is None else self._noise.square()
            self.unexplained = (
                ((noise.square().minimum(variances) / units).sum() / (variances / units).sum())
                .nan_to_num(1)
                .item()
            )

    @property
    def is_averaged(self) -> bool:
        return self._average is not None or self.shares is not None

    def finish(self, residuals: Tensor) -> None:
        """Complete the average, given block descent's weighted residuals on the rows of `validation`."""
        assert self.validation is not None
        rows = self.rows = self.validation.rows
        residuals = residuals * (1 if self._noise is None else self._noise) / self._weights.roots[rows]
        if self._average is not None:
            classifies = self._data.labels is not None
            self.shares, residuals = self._average.finish(residuals, classifies, self._to_outputs)
        predictions = self._y[rows] - residuals
        predictions = predictions if self._to_outputs is None else predictions @ self._to_outputs
        self.residuals = self._data.y[rows] - predictions
        self._average = None

    def in_outputs(self, v: Tensor) -> Tensor:
        """Block descent's coefficients, or its intercept, as its part of the prediction."""
        for factor in (self._noise, None if self.shares is None else self.shares[0]):
            v = v if factor is None else v * factor
        return v if self._to_outputs is None else v.double() @ self._to_outputs

    def output_kernel(self, learned: Tensor) -> Tensor:
        """Of the given targets, with the same trace."""
        found = learned
        if self._noise is not None:
            # The given targets were standardised with the wild ones among them.
            scales = self._noise / self.variances.sqrt().where(self.variances > 1e-20, 1) ** self._is_robust
            found = scales * found * scales[:, None]
            found = found * learned.trace() / found.trace().clamp_min(1e-300)
        return found if self._to_outputs is None else self._to_outputs.T @ found.double() @ self._to_outputs

    def output_shares(self) -> Tensor | None:
        """(1 + candidates, outputs). A point of a curve has the mean of its directions' shares."""
        if self.shares is None or self._to_outputs is None:
            return self.shares
        sizes = self._y.nan_to_num().var(0)[:, None] * self._to_outputs.square() + 1e-300
        return self.shares @ sizes / sizes.sum(0)

    def state(self) -> dict[str, Any]:
        state = {"noise": self._noise, "shares": self.shares, "rows": self.rows, "residuals": self.residuals}
        return state | ({} if self.curves is None else {"curves": asdict(self.curves)})


def _is_left_to_us(settings: FitSettings, data: TrainingData) -> bool:
    """Whether the user has said nothing about the form of the model."""
    is_free = settings.learn_weights and settings._learns_outputs() and settings._given_penalties() is None
    return is_free and data.is_default and data.standardize


def _check(settings: FitSettings, data: TrainingData) -> None:
    insists = settings.average not in ("auto", False)
    if data.terms is None and (settings.robust or insists):
        raise KernwerkError(
            "robust and average need the columns. Give those in place of precomputed kernels."
        )
    if insists and not data.standardize:
        raise KernwerkError("average needs standardize=True. Leave one of them out.")
    if data.labels is not None and (settings.robust or settings.output_coordinates is not None):
        raise KernwerkError("robust and output_coordinates are for numeric targets. Leave them out.")
