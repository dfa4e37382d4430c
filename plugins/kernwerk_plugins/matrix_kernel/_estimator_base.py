"""What the regressor and the classifier share: the fit, the scores, and the labelled results."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from kernwerk import (
    Dependence,
    KernwerkError,
    KernwerkWarning,
    KnownRows,
    Scaler,
    Split,
    Trend,
    as_plain,
    check_count,
    check_device,
    clip_mistyped,
)
from kernwerk_plugins.matrix_kernel import _inputs as inputs
from kernwerk_plugins.matrix_kernel._averaging.average import CANDIDATE_NAMES
from kernwerk_plugins.matrix_kernel._dictionary.terms import is_default, make_terms
from kernwerk_plugins.matrix_kernel._expansion import Expansion
from kernwerk_plugins.matrix_kernel._importance import (
    column_importances,
    correlation,
    outputs_with_signal,
    sample_of,
)
from kernwerk_plugins.matrix_kernel._learner import Learner
from kernwerk_plugins.matrix_kernel._selection.folds import block_folds, without_rows
from kernwerk_plugins.matrix_kernel._settings import FitSettings
from kernwerk_plugins.matrix_kernel._training_data import TrainingData

if TYPE_CHECKING:
    import pandas as pd

# Of the mean weight. Where a row cannot be left out, this stands for a weight of 0.
_LEAST_WEIGHT = 1e-12
# What a fit with one λ keeps, in case it is asked for intervals or probabilities.
_KEPT_ROWS = 4000
_MEDIAN_ROWS = 100_000


class NotConverged(KernwerkWarning, ConvergenceWarning):
    """A warning that the filters for Kernwerk's and for scikit-learn's both catch."""


class HeldOut(NamedTuple):
    """Standardised, on the CPU. The inputs are None for precomputed kernels."""

    targets: Tensor
    residuals: Tensor
    inputs: Tensor | None
    training_inputs: Tensor | None
    #: Each training row's fold, if the user chose the folds. Rows of one fold were no help to each other.
    folds: Tensor | None
    #: Likewise each held-out row's.
    own_folds: Tensor | None
    #: In their own units, since rounding would move a natural limit.
    training_targets: Tensor
    #: What intervals allow for the optimism of few blocks.
    wider: Tensor | float


@dataclass(kw_only=True, eq=False, repr=False)
class MatrixKernelEstimator(FitSettings, BaseEstimator):
    kernels: Any = None
    by: Any = "auto"
    groups: Any = None
    bandwidths: Any = None
    rank: int | None = None
    standardize: bool = True
    device: Any = "cpu"
    random_state: Any = 0
    fix_typos: bool = True

    @property
    def _precomputed(self) -> bool:
        return isinstance(self.kernels, str) and self.kernels == "precomputed"

    def _fit(
        self,
        X: Any,
        y: np.ndarray,
        outputs: Any,
        labels: np.ndarray | None,
        cv_groups: Any,
        sample_weight: Any,
    ) -> Self:
        if self._precomputed:
            x = inputs.check_grams(X)
        else:
            self._columns, x = inputs.fit_columns(self, X)
        rows = x.shape[1] if self._precomputed else len(x)
        if rows != len(y):
            raise KernwerkError(f"X has {rows} samples but y has {len(y)}. Give a target for each row.")
        if self.rank is not None:
            check_count("rank", self.rank)
        settings = FitSettings(**{name: getattr(self, name) for name in FitSettings.__dataclass_fields__})
        settings.output_kernel = _align_to_outputs(self.output_kernel, outputs)
        settings.output_graph = _align_to_outputs(self.output_graph, outputs)
        self._output_names = [*(range(y.shape[1]) if outputs is None else outputs)]
        data = TrainingData(
            None,
            x,
            torch.tensor(y, dtype=torch.float64),
            self.standardize,
            self.rank,
            inputs.make_seed(self.random_state),
            labels,
            cv_groups,
            inputs.check_weights(sample_weight, rows),
            output_names=[*map(str, self._output_names)],
            row_numbers=torch.arange(rows),
        )
        if data.weights is not None and not self._precomputed and not data.weights.all():
            settings.cv, data = without_rows(settings.cv, data, data.weights == 0)
        if len(empty := data.y.isnan().all(0).nonzero()):
            raise KernwerkError(f"Column {int(empty[0])} of y is NaN in every row that counts. Leave it out.")
        if self.fix_typos and labels is None and not (self._precomputed or self.robust):
            data = replace(data, y=clip_mistyped(data.x, data.y, data.output_names))
        dependence = None if self._precomputed or settings.cv is not None else self._dependence_in(data)
        raw, data = data, self._standardised(data)
        self._trend = None
        if not self._precomputed:
            dates, has_numbers = self._columns.times, labels is None
            self._trend = Trend.of(data.x, data.y * has_numbers, dates, raw.x if has_numbers else None)

        return self._fit_in_blocks(settings, data, raw, dependence)

    def _fit_in_blocks(
        self, settings: FitSettings, data: TrainingData, raw: TrainingData, dependence: Dependence | None
    ) -> Self:
        #: What recognises further rows of the training blocks, and the estimator that predicts them.
        self._known: tuple[KnownRows, Self] | None = None
        if dependence is None:
            return self._fit_standardised(settings, data, raw.y)
        folds = block_folds(Split(data.x, data.y, blocks=dependence.blocks))
        groups = folds if data.cv_groups is None else data.cv_groups
        self._fit_standardised(
            replace(settings), replace(data, cv_groups=groups, dependence=dependence), raw.y
        )
        if recogniser := KnownRows.of(data.x, dependence, least_rows=1):
            twin, data = copy(self), replace(data, cv_groups=None)
            drift = dependence.within(_rows_of(raw), self._columns.times)
            if self._pending is None or drift:
                twin._fit_in_blocks(settings, data, raw, drift)
            else:  # The folds chose nothing, so only the calibration differs.
                twin._pending = self._postponed(settings, data, raw.y)
            self._known = recogniser, twin
        return self

    def _dependence_in(self, data: TrainingData) -> Dependence | None:
        """A few named groups are held out as the user asked, and need no more."""
        rows = _rows_of(data)
        if data.cv_groups is not None:
            codes = np.unique(data.cv_groups, return_inverse=True)[1]
            is_usable = codes.shape == (len(rows),) and codes.max() >= Dependence.MANY_GROUPS - 1
            return Dependence.of(replace(rows, groups=torch.from_numpy(codes))) if is_usable else None
        return inputs.find_dependence(self, rows, self._columns)

    def _fit_standardised(self, settings: FitSettings, data: TrainingData, targets: Tensor) -> Self:
        """`targets` are in their own units."""
        learner, self._expansion = self._learned(settings, data)
        self._set_fitted_attributes(learner)
        sample = data.x if self._precomputed else self._sample
        self._has_signal = outputs_with_signal(learner.targets, data.y, lambda: self._outputs(sample))
        #: Or the reason why there is none.
        self._calibration: Any = None
        self._pending: tuple[FitSettings, TrainingData, Tensor] | None = None
        if learner.targets.rows is not None:
            self._calibrate(_held_out(learner, data, targets))
        elif not self._precomputed:
            self._pending = self._postponed(settings, data, targets)
        return self

    def _postponed(
        self, settings: FitSettings, data: TrainingData, targets: Tensor
    ) -> tuple[FitSettings, TrainingData, Tensor] | None:
        """What a later cross-validation needs. Folds that do not work are no fault of this fit."""
        settings.lam = [self.lam_] * 2  # A list is cross-validated.
        unused = torch.randperm(len(data.y), generator=torch.Generator().manual_seed(0)) >= _KEPT_ROWS
        if unused.any():
            try:
                settings.cv, data = without_rows(settings.cv, data, unused)
            except (KernwerkError, ValueError):
                return None
        return settings, data, targets[~unused]

    def _standardised(self, data: TrainingData) -> TrainingData:
        x, y, weights = data.x, data.y, data.weights
        if weights is not None:
            is_even = bool((weights == weights[0]).all())
            weights = None if is_even else (weights / weights.mean()).clamp_min(_LEAST_WEIGHT)
        if not self._precomputed:
            self._input_scaler = Scaler.of(x, weights) if self.standardize else Scaler.identity()
            self._medians = torch.from_numpy(np.median(x[:: -(-len(x) // _MEDIAN_ROWS)].numpy(), 0))
            x = self._input_scaler.apply(x, torch.float64)
            self._sample = sample_of(x)
        self._target_scaler = Scaler.identity()
        if self.standardize and data.labels is None:
            # A scale for each point would put its own sampling error into a smooth curve.
            is_curve = self.output_coordinates is not None
            self._target_scaler = Scaler.of(y.reshape(-1, 1)) if is_curve else Scaler.of(y, weights)
        y = self._target_scaler.apply(y, torch.float64)
        return replace(data, x=x, y=y, weights=weights, target_scaler=self._target_scaler)

    def _learned(self, settings: FitSettings, data: TrainingData) -> tuple[Learner, Expansion]:
        terms, device = None, check_device(self.device, torch.float64)
        if not self._precomputed:
            names = self._columns.input_names
            groups = self._columns.encode_groups(self.groups)
            terms = make_terms(names, self.kernels, self.by, groups, self.bandwidths)
        expansion = Expansion(terms or []).to(device)
        placed = replace(
            data,
            terms=terms,
            x=data.x.to(device),
            y=data.y.to(device),
            candidates=expansion.candidates,
            is_default=is_default(self.kernels, self.by, self.bandwidths),
        )
        learner = Learner(settings, placed)
        while not learner.converged and len(learner.history) < self.max_iter:
            learner.step()
        learner.warn_unless_converged(NotConverged)
        expansion.assign(learner.solution(), data.x.new_empty(0) if self._precomputed else data.x)
        self.kernel_names_ = np.array(
            [term.name for term in terms] if terms else [f"kernel {j}" for j in range(len(data.x))],
            dtype=object,
        )
        return learner, expansion.cpu().requires_grad_(False)

    def _set_fitted_attributes(self, learner: Learner) -> None:
        self.kernel_weights_ = learner.iterate.weights.cpu().numpy()
        self.output_kernel_ = learner.output_kernel().cpu().numpy()
        self.lam_, self.route_, self.dictionary_ = learner.lam, learner.route.name, learner.part
        self.objective_, self.gaps_ = learner.iterate.objective, learner.iterate.gaps
        self.converged_, self.n_iter_ = learner.converged, len(learner.history)
        self.history_ = {key: np.array([each[key] for each in learner.history]) for key in learner.history[0]}
        self.path_ = {
            "lam": np.array([p[0] for p in learner.path]),
            "mse": np.array([p[1] for p in learner.path]),
        }
        self._variances = learner.targets.variances.cpu()
        shares = learner.targets.output_shares()
        self._shares, self._curves = None if shares is None else shares.cpu().numpy(), learner.targets.curves

    def _calibrate(self, held_out: HeldOut) -> None:
        raise NotImplementedError

    def _may_calibrate(self) -> bool:
        if hasattr(self, "kernel_weights_"):
            return self._calibration is not None or self._pending is not None
        return not self._precomputed or isinstance(self.lam, str) or np.size(self.lam) > 1

    def _calibrated(self) -> Any:
        """A fit with one λ has held out no rows, and is cross-validated when it is first asked."""
        check_is_fitted(self, "kernel_weights_")
        if self._pending is not None:
            settings, data, targets = self._pending
            self._calibrate(_held_out(self._learned(settings, data)[0], data, targets))
            self._pending = None
        if self._calibration is None:
            raise KernwerkError("This fit has no held-out rows to calibrate on. Fit again with lam='auto'.")
        if isinstance(self._calibration, str):
            raise KernwerkError(self._calibration)
        return self._calibration

    def _inputs(self, X: Any) -> Tensor:
        """Standardised rows, or precomputed kernels."""
        check_is_fitted(self, "kernel_weights_")
        if self._precomputed:
            return inputs.check_grams(X, (len(self.kernel_weights_), len(self._expansion.coefficients)))
        return self._input_scaler.apply(self._columns.transform(self, X, self._medians), torch.float64)

    def _routed(self, x: Tensor, function: Callable[[Self, Self, Tensor], Tensor]) -> Tensor:
        """Apply a function of the estimator that predicts a row, that which calibrates it, and the rows."""
        models, recognisers = [self], []
        while known := models[-1]._known:
            recognisers.append(known[0])
            models.append(known[1])
        return KnownRows.route(function, models, recognisers, x)

    def _outputs(self, x: Tensor) -> Tensor:
        """In standardised units."""
        return self._routed(x, lambda model, _, rows: model._own_outputs(rows))

    def _own_outputs(self, x: Tensor) -> Tensor:
        return self._trend(self._expanded, x) if self._trend else self._expanded(x)

    def _expanded(self, x: Tensor) -> Tensor:
        expansion = self._expansion
        if self._precomputed:
            outputs = torch.tensordot(expansion.weights, x.double(), 1) @ expansion.coefficients
            outputs += expansion.intercept
        else:
            device = check_device(self.device, torch.float64)
            outputs = expansion.to(device)(x.to(device)).cpu()
            expansion.cpu()  # So that a pickle opens on a machine without that device.
        if not outputs.isfinite().all():
            raise KernwerkError("The predictions are not finite. Check X for NaN and extreme values.")
        return outputs

    def _scores(self, X: Any) -> np.ndarray:
        outputs = self._outputs(self._inputs(X))
        return self._target_scaler.undo(outputs).numpy()

    def column_importances(self) -> pd.DataFrame:
        """Compute how much each output's prediction depends on each column.

        It is the variance of the prediction in which the column takes part (Sobol's total effect), on up to
        512 training rows. Columns that repeat each other share it.

        Returns:
            (columns, outputs), as shares of each target's variance.

        Raises:
            KernwerkError: If the kernels were precomputed.
        """
        import pandas as pd

        check_is_fitted(self, "kernel_weights_")
        if self._precomputed or self._sample is None:
            raise KernwerkError("This fit keeps no rows. Fit again, on columns and not precomputed kernels.")
        spans = self._columns.spans
        found = column_importances(self._expansion, self._sample, [*spans.values()], self._variances)
        return pd.DataFrame(found.numpy(), [*spans], self._output_names)

    @property
    def output_correlation_(self) -> pd.DataFrame:
        import pandas as pd

        values = correlation(torch.tensor(self.output_kernel_, dtype=torch.float64), self._has_signal).numpy()
        return pd.DataFrame(values, self._output_names, self._output_names)

    @property
    def shares_(self) -> pd.DataFrame:
        import pandas as pd

        shares = np.ones((1, len(self.output_kernel_))) if self._shares is None else self._shares
        return pd.DataFrame(shares, CANDIDATE_NAMES[: len(shares)], self._output_names)


def _rows_of(data: TrainingData) -> Split:
    return Split(data.x, data.y if data.labels is None else torch.as_tensor(data.labels))


def _held_out(learner: Learner, data: TrainingData, targets: Tensor) -> HeldOut:
    assert learner.targets.rows is not None
    assert learner.targets.residuals is not None
    rows, x = learner.targets.rows.cpu(), data.x if data.x.ndim == 2 else None
    validation, folds = learner.targets.validation, None
    if data.dependence is not None:
        folds = data.dependence.blocks
    elif validation and validation.is_given:
        folds = torch.full((len(data.y),), -1)
        for index, (train, _) in enumerate(validation.pairs):
            folds[torch.ones_like(folds, dtype=torch.bool).index_fill_(0, train.cpu(), False)] = index
    residuals = learner.targets.residuals.cpu()
    if data.weights is not None:
        rows, residuals = (each[data.weights[rows] > _LEAST_WEIGHT] for each in (rows, residuals))
    own_folds = None if folds is None else folds[rows]
    wider = (
        1.0
        if data.dependence is None
        else replace(data.dependence, blocks=data.dependence.blocks[rows]).optimism(residuals)
    )
    return HeldOut(
        data.y[rows], residuals, None if x is None else x[rows], x, folds, own_folds, targets, wider
    )


def _align_to_outputs(matrix: Any, outputs: Any) -> Any:
    """Reorder a labelled DataFrame to match the outputs, if those have labels too."""
    matrix = as_plain(matrix)
    if not hasattr(matrix, "loc") or outputs is None or list(matrix.columns) == list(range(len(matrix))):
        return matrix
    if list(matrix.index) == list(range(matrix.shape[1])) and set(matrix.index) != set(outputs):
        matrix = matrix.set_axis(matrix.columns)  # Only pandas has labels for rows.
    if not set(matrix.index) == set(matrix.columns) == set(outputs):
        raise KernwerkError(f"Label the output matrix's rows and columns {list(outputs)}, or give an array.")
    return matrix.loc[list(outputs), list(outputs)]
