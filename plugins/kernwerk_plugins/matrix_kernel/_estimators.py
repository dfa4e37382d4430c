"""The scikit-learn front door."""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from kernwerk import KernwerkError, KernwerkWarning, Scaler, check_count
from kernwerk_plugins.matrix_kernel._dictionary.terms import make_terms
from kernwerk_plugins.matrix_kernel._expansion import Expansion
from kernwerk_plugins.matrix_kernel._learner import Learner, TrainingData
from kernwerk_plugins.matrix_kernel._settings import FitSettings


class _NotConverged(KernwerkWarning, ConvergenceWarning):
    """Either library's filter catches it."""


@dataclass(kw_only=True, eq=False, repr=False)
class _MatrixKernel(FitSettings, BaseEstimator):
    #: Kernels or their names, "precomputed", or None for the default dictionary.
    kernels: Any = None
    #: What each kernel is applied to: one or several of "input", "column" and "group".
    by: Any = "auto"
    #: Named groups of columns, each a list of names, positions or patterns such as "v0_*".
    groups: Any = None
    #: Multiples of each kernel's own bandwidth.
    bandwidths: Any = None
    #: The most features for each kernel on the low-rank route.
    rank: int | None = None
    #: Standardise columns, targets and kernels, and fit an intercept. False uses all as given.
    standardize: bool = True
    device: Any = "cpu"
    #: Seeds the default folds.
    random_state: Any = 0

    @property
    def _precomputed(self) -> bool:
        return isinstance(self.kernels, str) and self.kernels == "precomputed"

    def _fit(self, X: Any, y: np.ndarray, outputs: Any, labels: np.ndarray | None, cv_groups: Any) -> Self:
        x, targets = self._inputs(X, fitting=True), torch.tensor(y, dtype=torch.float64)
        rows = x.shape[1] if self._precomputed else len(x)
        if rows != len(y):
            raise KernwerkError(f"X has {rows} samples but y has {len(y)}. Give a target for each row.")
        if self.rank is not None:
            check_count("rank", self.rank)
        terms = None
        if not self._precomputed:
            names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(x.shape[1])])
            terms = make_terms(list(names), self.kernels, self.by, self.groups, self.bandwidths)
            self._input_scaler = Scaler.of(x) if self.standardize else Scaler.identity()
            x = self._input_scaler.apply(x, torch.float64)
        self._target_scaler = Scaler.of(targets) if self.standardize and labels is None else Scaler.identity()
        device, expansion = _device(self.device), Expansion(terms or [])
        expansion.to(device)
        seed = self.random_state
        seed = int(
            seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31 - 1)
        )
        targets = self._target_scaler.apply(targets, torch.float64).to(device)
        data = TrainingData(
            terms, x.to(device), targets, self.standardize, self.rank, seed, labels, cv_groups
        )
        settings = copy(self)
        settings.output_kernel = _align_to_outputs(self.output_kernel, outputs)
        settings.output_graph = _align_to_outputs(self.output_graph, outputs)
        learner = Learner(settings, data)
        while not learner.converged and len(learner.history) < self.max_iter:
            learner.step()
        learner.warn_unless_converged(_NotConverged)
        expansion.assign(learner.solution(), x.new_empty(0) if self._precomputed else x)
        self._expansion = expansion.cpu().requires_grad_(False)
        self._set_fitted_attributes(
            learner, [term.name for term in terms] if terms else [f"kernel {j}" for j in range(len(x))]
        )
        return self

    def _set_fitted_attributes(self, learner: Learner, names: list[str]) -> None:
        self.kernel_names_ = np.array(names, dtype=object)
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

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "kernel_weights_")
        x, expansion = self._inputs(X, fitting=False), self._expansion
        if self._precomputed:
            outputs = torch.tensordot(expansion.weights, x.double(), 1) @ expansion.coefficients
            outputs += expansion.intercept
        else:
            device = _device(self.device)
            outputs = expansion.to(device)(self._input_scaler.apply(x, torch.float64).to(device)).cpu()
            expansion.cpu()  # So that a pickle opens on a machine without that device.
        if not outputs.isfinite().all():
            raise KernwerkError("The predictions are not finite. Check X for NaN and extreme values.")
        return self._target_scaler.undo(outputs).numpy()

    def _inputs(self, X: Any, fitting: bool) -> Tensor:
        if not self._precomputed:
            x = validate_data(self, _to_numpy(X), reset=fitting, dtype=np.float64, ensure_all_finite=False)
            if len(bad := np.argwhere(~np.isfinite(x))):
                column = getattr(self, "feature_names_in_", range(x.shape[1]))[bad[0, 1]]
                raise KernwerkError(
                    f"X holds NaN or infinity in row {bad[0, 0]}, column {column!r}. Fill such values, for "
                    "instance with sklearn.impute.SimpleImputer. Only targets may be missing."
                )
            return torch.tensor(np.ascontiguousarray(x))
        try:
            grams = np.asarray(
                [_to_numpy(gram) for gram in X] if isinstance(X, list | tuple) else _to_numpy(X)
            )
            grams = np.require(grams, np.float32 if grams.dtype == np.float32 else np.float64, ["C", "W"])
        except (TypeError, ValueError) as error:
            raise KernwerkError("Precomputed kernels must be numbers, and all of one shape.") from error
        if fitting and (grams.ndim != 3 or grams.shape[1] != grams.shape[2] or grams.size == 0):
            raise KernwerkError(
                f"Precomputed kernels must have shape (kernels, rows, rows), not {grams.shape}."
            )
        if not fitting:
            count, rows = len(self.kernel_weights_), len(self._expansion.coefficients)
            if grams.ndim != 3 or grams.shape[::2] != (count, rows):
                raise KernwerkError(
                    f"To predict, give kernels of shape ({count}, rows, {rows}), not {grams.shape}."
                )
        return torch.from_numpy(grams)


class MatrixKernelRegressor(MultiOutputMixin, RegressorMixin, _MatrixKernel):
    """Multi-output kernel ridge regression that learns its input kernel and its output kernel.

    With K = Σ ηⱼKⱼ it minimises |KCL − Y|²/l + λ·tr(CᵀKCL) + λ·ω(η) over C, the kernel weights η and the
    output kernel L. NaN targets are masked. The manual's page on matrix kernels lists the arguments.

    >>> X = np.random.default_rng(0).normal(size=(80, 3))
    >>> model = MatrixKernelRegressor().fit(X, np.c_[np.sin(2 * X[:, 1]), X[:, 1] ** 2])
    >>> model.kernel_names_[model.kernel_weights_.argmax()].split(":")[0]
    'x1'
    """

    def fit(self, X: Any, y: Any, cv_groups: Any = None) -> Self:
        """`cv_groups` goes to the splitter in `cv`, as its `groups`."""
        _require_targets(self, y)
        outputs = getattr(y, "columns", None)
        y = check_array(
            _to_numpy(y), dtype=np.float64, ensure_2d=False, ensure_all_finite="allow-nan", input_name="y"
        )
        self._one_dimensional = y.ndim == 1
        y = np.ascontiguousarray(y.reshape(len(y), -1))
        if len(empty := np.flatnonzero(np.isnan(y).all(0))):
            raise KernwerkError(f"Column {empty[0]} of y is NaN in every row. Leave it out.")
        return self._fit(X, y, outputs, None, cv_groups)

    def predict(self, X: Any) -> np.ndarray:
        scores = self._scores(X)
        return scores[:, 0] if self._one_dimensional else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the outputs, each on the rows in which it is not NaN."""
        predictions = self._scores(X)
        y = np.asarray(_to_numpy(y), dtype=float).reshape(len(predictions), -1)
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight)
        scores = [
            r2_score(true[seen], predicted[seen], sample_weight=weights[seen])
            for true, predicted, seen in zip(y.T, predictions.T, ~np.isnan(y.T), strict=True)
            if seen.sum() > 1 or seen.all()
        ]
        return float(np.mean(scores))


class MatrixKernelClassifier(ClassifierMixin, _MatrixKernel):
    """`MatrixKernelRegressor` on one-hot targets. The output kernel then says how the classes relate."""

    def fit(self, X: Any, y: Any, cv_groups: Any = None) -> Self:
        """`cv_groups` goes to the splitter in `cv`, as its `groups`."""
        _require_targets(self, y)
        y = column_or_1d(check_array(_to_numpy(y), dtype=None, ensure_2d=False, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise KernwerkError("y has only one class, so there is nothing to tell apart. Give at least two.")
        return self._fit(X, np.eye(len(self.classes_))[labels], self.classes_, labels, cv_groups)

    def decision_function(self, X: Any) -> np.ndarray:
        """A score for each class, which is no probability; with two classes, their difference."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        best = self._scores(X).argmax(1)
        return self.classes_[best]


def _align_to_outputs(matrix: Any, outputs: Any) -> Any:
    """A DataFrame is read by its labels, where it and the outputs both have some."""
    if not hasattr(matrix, "loc") or outputs is None or list(matrix.columns) == list(range(len(matrix))):
        return matrix
    if not set(matrix.index) == set(matrix.columns) == set(outputs):
        raise KernwerkError(f"Label the output matrix's rows and columns {list(outputs)}, or give an array.")
    return matrix.loc[list(outputs), list(outputs)]


def _require_targets(estimator: BaseEstimator, y: Any) -> None:
    if y is None:
        raise KernwerkError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")


def _to_numpy(values: Any) -> Any:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


def _device(name: Any) -> torch.device:
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise KernwerkError(
            f"device={name!r} is not available, or has no float64. Use device='cpu'."
        ) from error
