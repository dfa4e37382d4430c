"""The scikit-learn estimators."""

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

from kernwerk import KernwerkError, KernwerkWarning, Scaler, check_count, check_device
from kernwerk_plugins.matrix_kernel._dictionary.terms import make_terms
from kernwerk_plugins.matrix_kernel._expansion import Expansion
from kernwerk_plugins.matrix_kernel._learner import Learner, TrainingData
from kernwerk_plugins.matrix_kernel._settings import FitSettings


class _NotConverged(KernwerkWarning, ConvergenceWarning):
    """A warning that the filters for Kernwerk's and for scikit-learn's both catch."""


@dataclass(kw_only=True, eq=False, repr=False)
class _MatrixKernel(FitSettings, BaseEstimator):
    kernels: Any = None
    by: Any = "auto"
    groups: Any = None
    bandwidths: Any = None
    rank: int | None = None
    standardize: bool = True
    device: Any = "cpu"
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
        device, expansion = check_device(self.device, torch.float64), Expansion(terms or [])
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
            device = check_device(self.device, torch.float64)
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

    With l samples and K = Σ ηⱼKⱼ, it minimises |KCL − Y|²/l + λ·tr(CᵀKCL) + λ·ω(η) over the coefficients C,
    the kernel weights η and the output kernel L. ω is the penalty that `p` or `elastic_net` sets.

    Args:
        kernels: Kernels or their names, "precomputed", or None for a default dictionary of linear and RBF
            kernels.
        by: What each kernel is applied to: one or several of "input", "column" and "group". "auto" applies
            given kernels to each group, or without groups to the whole input. The default dictionary gets the
            whole input, and also each group or else each column.
        groups: Named groups of columns, each a list of names, positions or patterns such as `"v0_*"`.
        bandwidths: Multiples of each kernel's own bandwidth. Each gives a base kernel.
        rank: The maximum number of Nyström features for each kernel. By default 512, and 4,096 in all.
        standardize: Whether to standardise the columns, numeric targets and kernels, and fit an intercept.
        device: The torch device to fit and predict on.
        random_state: Seeds the shuffled folds.
        lam: The penalty λ: a number, a list to cross-validate, or "auto" to lower λ until the held-out error
            stops falling.
        cv: The folds that choose λ: a number of shuffled folds, a scikit-learn splitter, or (train, test)
            pairs of row indices. By default up to five shuffled folds. For rows in time order, pass a
            splitter.
        p: The l_p norm on the components, from 1 (sparse kernel weights) to 2 (equal weights).
        elastic_net: μ of an elastic-net penalty, from 0 to 1, which replaces the l_p norm.
        learn_weights: False keeps all kernel weights equal.
        output_kernel: "learn" under a bound on the trace, "frobenius" to learn it under a penalty on |L|²,
            "identity", or a fixed (outputs, outputs) matrix.
        output_graph: (outputs, outputs) edge weights. They fix L at the inverse of the graph's Laplacian with
            self-loops.
        tau: The bound on the trace of a learned L. By default the number of outputs.
        rho: The weight of |L|² under output_kernel="frobenius", as a multiple of λ.
        route: "exact" for whole Gram matrices, or "low_rank" for Nyström features. "auto" is exact unless
            `rank` is set or the fit needs more than 1.5 GB or `memory_gb`.
        memory_gb: The memory that a fit may allocate. By default 80% of what is free.
        ridge_step: The solver for C: "eigen", "cg" or "preconditioned_cg". "auto" is "eigen" on small
            problems.
        output_step: The solver for L: "closed_form" or "hazan". "auto" is "hazan" beyond 2,000 outputs.
        hazan_steps: The steps of Hazan's method in each outer iteration.
        accelerate: Whether to use momentum on η and L.
        prune: Whether to set negligible kernel weights to 0. A pruned kernel can return.
        tol: The relative duality gap below which every block must fall.
        max_iter: The maximum number of outer iterations.
        dtype: The precision of the fit, "float32" or "float64".

    Attributes:
        kernel_names_: (kernels,), the names of the base kernels.
        kernel_weights_: (kernels,), their weights η.
        output_kernel_: (outputs, outputs), the matrix L.
        lam_: The penalty λ that was used.
        path_: The arrays "lam" and "mse": each λ that was cross-validated, and its held-out error.
        route_: "exact" or "low_rank".
        dictionary_: The part of the dictionary that was fitted: "all", "whole input" or "linear".
        objective_: The final value of the objective.
        gaps_: The final relative duality gap of each block, by name.
        converged_: Whether all gaps fell below `tol`.
        n_iter_: The number of outer iterations.
        history_: The arrays "seconds", "objective" and "gap/BLOCK", with an entry for each iteration.
        n_features_in_: The number of columns of X, unless the kernels were precomputed.
        feature_names_in_: The names of those columns, if X had names.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(80, 3))
        >>> model = MatrixKernelRegressor().fit(X, np.c_[np.sin(2 * X[:, 1]), X[:, 1] ** 2])
        >>> model.kernel_names_[model.kernel_weights_.argmax()].split(":")[0]
        'x1'
    """

    def fit(self, X: Any, y: Any, cv_groups: Any = None) -> Self:
        """Choose λ, and fit the coefficients, the kernel weights and the output kernel.

        Args:
            X: (n, d), without NaN; or (kernels, n, n) Gram matrices if they are precomputed.
            y: (n,) or (n, outputs). NaN marks a missing target.
            cv_groups: (n,), passed to the splitter in `cv` as its `groups`.

        Returns:
            The fitted estimator.
        """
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
        """Predict the targets.

        Args:
            X: (n, d); or (kernels, n, training samples) Gram blocks if they are precomputed.

        Returns:
            (n, outputs), or (n,) if y was a vector in `fit`.
        """
        scores = self._scores(X)
        return scores[:, 0] if self._one_dimensional else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute R², ignoring missing targets.

        Args:
            X: (n, d); or (kernels, n, training samples) Gram blocks if they are precomputed.
            y: (n,) or (n, outputs). NaN marks a missing target.
            sample_weight: (n,), a weight for each sample.

        Returns:
            The mean of the outputs' R².
        """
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
    """`MatrixKernelRegressor` on one-hot targets. The output kernel shows how the classes relate.

    Args:
        kernels: Kernels or their names, "precomputed", or None for a default dictionary of linear and RBF
            kernels.
        by: What each kernel is applied to: one or several of "input", "column" and "group". "auto" applies
            given kernels to each group, or without groups to the whole input. The default dictionary gets the
            whole input, and also each group or else each column.
        groups: Named groups of columns, each a list of names, positions or patterns such as `"v0_*"`.
        bandwidths: Multiples of each kernel's own bandwidth. Each gives a base kernel.
        rank: The maximum number of Nyström features for each kernel. By default 512, and 4,096 in all.
        standardize: Whether to standardise the columns, numeric targets and kernels, and fit an intercept.
        device: The torch device to fit and predict on.
        random_state: Seeds the shuffled folds.
        lam: The penalty λ: a number, a list to cross-validate, or "auto" to lower λ until the held-out error
            stops falling.
        cv: The folds that choose λ: a number of shuffled folds, a scikit-learn splitter, or (train, test)
            pairs of row indices. By default up to five shuffled folds. For rows in time order, pass a
            splitter.
        p: The l_p norm on the components, from 1 (sparse kernel weights) to 2 (equal weights).
        elastic_net: μ of an elastic-net penalty, from 0 to 1, which replaces the l_p norm.
        learn_weights: False keeps all kernel weights equal.
        output_kernel: "learn" under a bound on the trace, "frobenius" to learn it under a penalty on |L|²,
            "identity", or a fixed (outputs, outputs) matrix.
        output_graph: (outputs, outputs) edge weights. They fix L at the inverse of the graph's Laplacian with
            self-loops.
        tau: The bound on the trace of a learned L. By default the number of outputs.
        rho: The weight of |L|² under output_kernel="frobenius", as a multiple of λ.
        route: "exact" for whole Gram matrices, or "low_rank" for Nyström features. "auto" is exact unless
            `rank` is set or the fit needs more than 1.5 GB or `memory_gb`.
        memory_gb: The memory that a fit may allocate. By default 80% of what is free.
        ridge_step: The solver for C: "eigen", "cg" or "preconditioned_cg". "auto" is "eigen" on small
            problems.
        output_step: The solver for L: "closed_form" or "hazan". "auto" is "hazan" beyond 2,000 outputs.
        hazan_steps: The steps of Hazan's method in each outer iteration.
        accelerate: Whether to use momentum on η and L.
        prune: Whether to set negligible kernel weights to 0. A pruned kernel can return.
        tol: The relative duality gap below which every block must fall.
        max_iter: The maximum number of outer iterations.
        dtype: The precision of the fit, "float32" or "float64".

    Attributes:
        kernel_names_: (kernels,), the names of the base kernels.
        kernel_weights_: (kernels,), their weights η.
        output_kernel_: (outputs, outputs), the matrix L.
        lam_: The penalty λ that was used.
        path_: The arrays "lam" and "mse": each λ that was cross-validated, and its held-out error.
        route_: "exact" or "low_rank".
        dictionary_: The part of the dictionary that was fitted: "all", "whole input" or "linear".
        objective_: The final value of the objective.
        gaps_: The final relative duality gap of each block, by name.
        converged_: Whether all gaps fell below `tol`.
        n_iter_: The number of outer iterations.
        history_: The arrays "seconds", "objective" and "gap/BLOCK", with an entry for each iteration.
        n_features_in_: The number of columns of X, unless the kernels were precomputed.
        feature_names_in_: The names of those columns, if X had names.
        classes_: (classes,), the sorted labels, in the order of the outputs.
    """

    def fit(self, X: Any, y: Any, cv_groups: Any = None) -> Self:
        """Choose λ, and fit the coefficients, the kernel weights and the output kernel.

        Args:
            X: (n, d), without NaN; or (kernels, n, n) Gram matrices if they are precomputed.
            y: (n,), labels of at least two classes.
            cv_groups: (n,), passed to the splitter in `cv` as its `groups`.

        Returns:
            The fitted estimator.
        """
        _require_targets(self, y)
        y = column_or_1d(check_array(_to_numpy(y), dtype=None, ensure_2d=False, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise KernwerkError("y has only one class, so there is nothing to tell apart. Give at least two.")
        return self._fit(X, np.eye(len(self.classes_))[labels], self.classes_, labels, cv_groups)

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the class scores, which are not probabilities.

        Args:
            X: (n, d); or (kernels, n, training samples) Gram blocks if they are precomputed.

        Returns:
            (n, classes). With two classes it is (n,), the second's score minus the first's.
        """
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class with the highest score.

        Args:
            X: (n, d); or (kernels, n, training samples) Gram blocks if they are precomputed.

        Returns:
            (n,), labels from `classes_`.
        """
        best = self._scores(X).argmax(1)
        return self.classes_[best]


def _align_to_outputs(matrix: Any, outputs: Any) -> Any:
    """Reorder a labelled DataFrame to match the outputs, if those have labels too."""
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
