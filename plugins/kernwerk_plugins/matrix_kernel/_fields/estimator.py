"""The scikit-learn estimator of vector fields."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor

from kernwerk import IntervalCalibration, KernwerkError, Scaler, Split, check_device
from kernwerk_plugins.matrix_kernel._base import KEPT_ROWS, NotConverged, PredictiveDistribution
from kernwerk_plugins.matrix_kernel._fields.kernels import KernelField, Kind
from kernwerk_plugins.matrix_kernel._fields.learner import (
    FieldSettings,
    FieldSummary,
    fit_field,
    measure_spread,
)
from kernwerk_plugins.matrix_kernel._fields.routes import FieldSamples, patches_of_tracks
from kernwerk_plugins.matrix_kernel._inputs import (
    check_weights,
    find_dependence,
    make_seed,
    order_columns,
    pair_scored_rows,
    pair_training_rows,
)
from kernwerk_plugins.matrix_kernel._problem import copy_settings
from kernwerk_plugins.matrix_kernel._selection import block_folds


@dataclass(eq=False, repr=False)
class VectorFieldRegressor(
    MultiOutputMixin, RegressorMixin, PredictiveDistribution, FieldSettings, BaseEstimator
):
    """Kernel ridge regression of a vector field that is curl-free, divergence-free, or the sum of both.

    For sample weights w and K = Σ ηⱼKⱼ(x/σⱼ, z/σⱼ), it minimises Σ wᵢ|f(xᵢ) + b − yᵢ|² / Σ wᵢ + λ|f|² over f
    and the constant b. Each Kⱼ is scaled to a mean diagonal of 1. The weights η, the bandwidths σ and λ are
    those with the least held-out error; but on up to 600 independent values, η and σ are the likeliest.
    Column i of y is the component along column i of X. No column is standardised, so give all of X in one
    unit, and all of y in one unit.

    Args:
        kind: "curl_free", "divergence_free", their sum "helmholtz", or "auto" for the best of the three.
        kernels: `MatrixValuedKernel`s or their names, in place of `kind`. Their sum is fitted, or one alone
            if that is as good.
        weights: η, a weight for each kernel, curl-free first. By default they are learned.
        bandwidths: σ, one number or one for each kernel, in the units of X. By default they are learned.
        device: The torch device to fit and predict on.
        random_state: Seeds the shuffled folds and the subsamples.
        lam: The penalty λ: a number, a list to choose from, or "auto".
        cv: The folds: a number, a scikit-learn splitter, or (train, test) pairs of row indices. By default
            each row is left out in turn, or with `cv_groups` there are five folds of whole groups. Without
            those, rows that lie on tracks are held out in blocks of time or patches of space.
        route: "exact" for conjugate gradients on all rows, or "low_rank" for landmarks. "auto" is exact up to
            10,000 target values, unless `rank` is set.
        rank: The maximum number of landmark features. By default 1,024.
        memory_gb: The memory that a fit may allocate. By default 80% of what is free.
        tol: The relative residual at which conjugate gradients stop.
        max_iter: The maximum number of their steps.

    Attributes:
        kind_: "curl_free", "divergence_free" or "helmholtz"; or the names of the given kernels in use.
        kernel_names_: (kernels,), by default "curl_free" and "divergence_free".
        kernel_weights_: (kernels,), η, which sums to 1.
        bandwidths_: (kernels,), σ. That of a kernel without weight means nothing.
        intercept_: (outputs,), the constant flow b.
        lam_: The penalty λ that was used.
        path_: The arrays "lam" and "mse": each λ, and its held-out error under the chosen kernel.
        route_: "exact" or "low_rank".
        converged_: Whether conjugate gradients reached `tol`. True on the low-rank route.
        n_features_in_: The number of columns of X.
        feature_names_in_: The names of those columns, if X had names.

    Examples:
        >>> X, noise = np.random.default_rng(0).normal(size=(2, 40, 2))
        >>> vortex = np.c_[-X[:, 1], X[:, 0]] * np.exp(-(X**2).sum(1, keepdims=True))
        >>> VectorFieldRegressor().fit(X, vortex + 0.02 * noise).kind_
        'divergence_free'
    """

    kind: Kind = "auto"
    _: KW_ONLY
    kernels: Any = None
    weights: Any = None
    bandwidths: Any = None
    device: Any = "cpu"
    random_state: Any = 0

    def fit(self, X: Any, y: Any, cv_groups: Any = None, sample_weight: Any = None) -> Self:
        """Choose the kernels' weights, their bandwidths and λ, and fit the field.

        Args:
            X: Positions, (n, d).
            y: Vectors, (n, d); or (n, outputs) for other `kernels`.
            cv_groups: (n,), such as each row's track. Groups are held out whole, or passed to the splitter.
            sample_weight: (n,), each row's weight in the fit and in the held-out error. Only ratios matter.
        """
        settings = copy_settings(FieldSettings, self)
        X, y, cv_groups, sample_weight = pair_training_rows(self, X, y, cv_groups, sample_weight)
        x, y, weights = self._validate_rows(X, y, sample_weight)
        field = KernelField(x.shape[1], y.shape[1], self.kind, self.kernels, self.weights, self.bandwidths)
        device = check_device(self.device, torch.float64)
        if self.cv is None and cv_groups is None:
            dependence = find_dependence(self, Split(x, y), None)
            cv_groups = (
                block_folds(Split(x, y, blocks=dependence.blocks)) if dependence else patches_of_tracks(x, y)
            )

        tensors = x.to(device), y.to(device), weights.to(device)
        data = FieldSamples.from_rows(*tensors, self.cv, cv_groups, make_seed(self.random_state))
        summary = fit_field(field.to(device), data, settings, NotConverged)
        self._calibrate(x, y, cv_groups, data.index.cpu(), summary)
        self._store(field.cpu().requires_grad_(False), summary)
        return self

    def _validate_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Tensor, Tensor, Tensor]:
        x = self._check_positions(X, fitting=True)
        y = check_array(y, dtype=np.float64, ensure_2d=False, ensure_all_finite=False, input_name="y")
        y = _check_finite("y", y.reshape(len(y), -1))
        if len(x) != len(y):
            raise KernwerkError(f"X has {len(x)} samples but y has {len(y)}. Give a target for each row.")
        weights = check_weights(sample_weight, len(x))
        return x, y, x.new_ones(len(x)) if weights is None else weights

    def _calibrate(self, x: Tensor, y: Tensor, groups: Any, used: Tensor, summary: FieldSummary) -> None:
        """`used` has the rows with a positive weight. A small fit waits until it is asked for intervals."""
        self._scaler = Scaler(x[used].mean(0), x.new_tensor(measure_spread(x[used])))
        positions = self._scaler.apply(x, torch.float64)
        self._calibration: IntervalCalibration | partial[IntervalCalibration] = partial(
            IntervalCalibration.of,
            summary.residuals,
            positions[summary.rows],
            positions[used],
            None if groups is None else torch.tensor(np.unique(groups, return_inverse=True)[1])[used],
            predictions=y[summary.rows] - summary.residuals,
            training_targets=y,
        )
        if len(x) > KEPT_ROWS:
            self._get_calibration()

    def _get_calibration(self) -> IntervalCalibration:
        if isinstance(self._calibration, partial):
            self._calibration = self._calibration()
        return self._calibration

    def _store(self, field: KernelField, summary: FieldSummary) -> None:
        self._field = field
        self.kind_, self.kernel_names_ = field.kind, np.array(field.names, dtype=object)
        self.kernel_weights_, self.bandwidths_ = field.weights.numpy(), field.bandwidths.numpy()
        self.intercept_ = field.intercept.numpy()
        self.lam_, self.route_, self.converged_ = summary.lam, summary.route, summary.converged
        self.path_ = {"lam": np.array(summary.lams), "mse": np.array(summary.errors)}

    def predict(self, X: Any) -> np.ndarray:
        """Predict the (n, outputs) vectors at (n, d) positions."""
        return np.sum(list(self.predict_parts(X).values()), axis=0)

    def predict_parts(self, X: Any) -> dict[str, np.ndarray]:
        """Split the field at (n, d) positions into its kernels' parts and a constant.

        A constant flow has neither curl nor divergence, so it is given to neither kernel.

        Returns:
            (n, outputs) arrays that sum to the prediction: one for each of `kernel_names_`, which is zero if
                the kernel has no weight, and "constant", whose rows are `intercept_`.
        """
        check_is_fitted(self, "kind_")
        x, device = self._check_positions(X, fitting=False), check_device(self.device, torch.float64)
        try:
            parts = {name: part.cpu() for name, part in self._field.to(device).parts(x.to(device)).items()}
        finally:
            self._field.cpu()  # So that a pickle opens on a machine without that device.
        if not all(part.isfinite().all() for part in parts.values()):
            raise KernwerkError("The predictions are not finite. Check X for extreme values.")
        return {name: part.numpy() for name, part in parts.items()}

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the mean of the components' R²."""
        return super().score(*pair_scored_rows(self, X, y, sample_weight))

    def _query_calibration(self, X: Any, method: Callable[..., Tensor], *arguments: Any) -> np.ndarray:
        predictions = torch.from_numpy(self.predict(X))
        positions = self._scaler.apply(self._check_positions(X, fitting=False), torch.float64)
        return method(self._get_calibration(), predictions, positions, *arguments).numpy()

    def _check_positions(self, X: Any, fitting: bool) -> Tensor:
        X = order_columns(self, "X", X)
        x = validate_data(self, X, reset=fitting, dtype=np.float64, ensure_all_finite=False)
        return _check_finite("X", x)


def _check_finite(name: str, values: np.ndarray) -> Tensor:
    bad = np.argwhere(~np.isfinite(values))
    if len(bad):
        raise KernwerkError(
            f"{name} holds NaN or infinity in row {bad[0, 0]}, or is masked there. Leave such rows out."
        )
    return torch.tensor(np.ascontiguousarray(values))
