"""The scikit-learn regressor and classifier. Their `fit` is that of `MatrixKernelEstimator`, in _base.py."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from kernwerk import (
    Calibration,
    IntervalCalibration,
    KernwerkError,
    Ranks,
)
from kernwerk_plugins.matrix_kernel._base import (
    FittedModel,
    HeldOut,
    MatrixKernelEstimator,
    PredictiveDistribution,
)
from kernwerk_plugins.matrix_kernel._inputs import (
    check_labels,
    check_weights,
    pair_scored_rows,
)
from kernwerk_plugins.matrix_kernel._problem import (
    FEW_OUTPUTS,
    memory_budgets,
    require_memory_for_outputs,
)
from kernwerk_plugins.matrix_kernel._targets import interpolation

# More classes are taken for an ID, if most have a single row.
_MANY_CLASSES = 1000


class MatrixKernelRegressor(MultiOutputMixin, RegressorMixin, PredictiveDistribution, MatrixKernelEstimator):
    """Multi-output kernel ridge regression that learns its input kernel and its output kernel.

    With l samples and K = Σ ηⱼKⱼ, it minimises |KCL − Y|²/l + λ·tr(CᵀKCL) + λ·ω(η) over the coefficients C,
    the kernel weights η and the output kernel L. ω is the penalty that `p` or `elastic_net` sets. By
    default, that fit is then averaged with three others by their held-out errors; see `average`.

    Args:
        kernels: Kernels or their names, "precomputed", or None for a default dictionary of linear and RBF
            kernels.
        by: What each kernel is applied to: one or several of "input", "column" and "group". "auto" applies
            given kernels to each group, or without groups to the whole input. The default dictionary gets the
            whole input, and also each group or else each column.
        groups: Named groups of columns, each a list of names, positions or patterns such as `"v0_*"`.
        bandwidths: Multiples of each kernel's own bandwidth. Each gives a base kernel.
        rank: The maximum number of Nyström features for each kernel. By default up to 512, and 4,096 in all.
        standardize: Whether to standardise the columns, numeric targets and kernels, and fit an intercept.
        device: The torch device to fit and predict on. "auto" takes a GPU, if one works, from 2,000 rows on.
        random_state: Seeds the shuffled folds.
        fix_typos: Whether to replace a numeric target that is plainly mistyped.
        lam: The penalty λ: a number, a list to cross-validate, or "auto" to lower λ until the held-out error
            stops falling.
        cv: The folds that choose λ: a number of shuffled folds, a scikit-learn splitter, or (train, test)
            pairs of row indices. By default up to five folds, of whole blocks if the rows are found to be
            in clusters or in time order.
        p: The l_p norm on the components, from 1 (sparse kernel weights) to 2 (equal weights).
        elastic_net: μ of an elastic-net penalty, from 0 to 1, which replaces the l_p norm.
        learn_weights: False keeps all kernel weights equal.
        output_kernel: "learn" under a bound on the trace, "frobenius" to learn it under a penalty on |L|²,
            "identity", or a fixed (outputs, outputs) matrix.
        output_graph: (outputs, outputs) edge weights. They fix L at the inverse of the graph's Laplacian with
            self-loops.
        tau: The bound on the trace of a learned L. By default the number of outputs.
        rho: The weight of |L|² under output_kernel="frobenius", as a multiple of λ.
        route: "exact" for whole Gram matrices, or "low_rank" for Nyström features. "auto" is low-rank for
            the default average, if `rank` is set, or if an exact fit needs more than 1.5 GB or `memory_gb`.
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
        average: Whether to average the fit with kernel ridge regressions that learn a metric, and to give
            each output its own noise level. Those find thresholds and oblique directions, and fit a skewed
            target's logarithm if that predicts better. "auto" averages unless you set `lam`, or the form of
            the model.
        robust: Whether to limit the pull of numeric targets that lie far from what the other rows predict.
        output_coordinates: (outputs,) or (outputs, k), where on a curve each numeric target lies. The output
            kernel is then smooth in these.
        transforms: For outputs that are one function of shifted, scaled or mirrored inputs, the kernel
            Lᵢⱼ·k(Tᵢx, Tⱼz). Give a function Tᵢ for each output, which takes and returns (n, columns) arrays
            in the inputs' own units; or "shift" to learn Tᵢx = x − `shifts_`ᵢ. A learned L is then the
            likeliest under a Gaussian process, and the average is one with the fit without transforms.

    Attributes:
        kernel_names_: (kernels,), the names of the base kernels.
        kernel_weights_: (kernels,), their weights η.
        output_kernel_: (outputs, outputs), the matrix L.
        output_correlation_: L as a DataFrame of correlations. Near ±1, two outputs are the same function of
            the inputs. It says nothing of their noise. An output that the inputs do not explain has 0.
        shares_: A DataFrame with each candidate's share in each output of the average.
        shifts_: (outputs, columns), under transforms="shift", in the columns' units and for dates in days. A
            later output has a greater one. Of outputs that repeat each other the first has 0, as has an
            output that repeats none.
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

    def predict(self, X: Any, at: Any = None) -> np.ndarray:
        """Predict the targets.

        Args:
            X: (n, d); or (kernels, n, training samples) Gram blocks if they are precomputed.
            at: (points,) or (points, k), coordinates at which to predict in place of `output_coordinates`.

        Returns:
            (n, outputs), or (n,) if y was a vector in `fit`. With `at`, (n, points).
        """
        if at is None:
            return self._shape_like_y(self._predict_scores(X))

        def interpolate(model: FittedModel, _: FittedModel, x: Tensor) -> Tensor:
            if model.curves is None:
                raise KernwerkError(
                    "at= works only for a model that was fitted to curves. Give the estimator "
                    "output_coordinates."
                )
            return self._predict_with(model, x) @ interpolation(*model.curves.extension(), at)

        curves = self._dispatch(X, interpolate)
        return self._target_scaler.undo(curves).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the mean of the outputs' R², ignoring missing targets."""
        X, y, sample_weight = pair_scored_rows(self, X, y, sample_weight)
        predictions, y = self._predict_scores(X), _check_numeric_targets(y)
        y = y.reshape(len(y), -1)
        if y.shape != predictions.shape:
            raise KernwerkError(f"y has shape {y.shape}, but the predictions have {predictions.shape}.")
        given = check_weights(sample_weight, len(y))
        weights = np.ones(len(y)) if given is None else given.numpy()
        scores = [
            r2_score(true[seen], predicted[seen], sample_weight=weights[seen])
            for true, predicted, seen in zip(y.T, predictions.T, ~np.isnan(y.T), strict=True)
            if seen.sum() > 1 or seen.all()
        ]
        return float(np.mean(scores))

    def _encode_targets(self, y: Any) -> tuple[np.ndarray, Any, None]:
        names = getattr(y, "columns", None if getattr(y, "name", None) is None else [y.name])
        y = _check_numeric_targets(y)
        self._one_dimensional = y.ndim == 1
        return np.ascontiguousarray(y.reshape(len(y), -1)), names, None

    def _make_calibration(self, held_out: HeldOut) -> IntervalCalibration | str:
        unseen = held_out.residuals.isnan().all(0).nonzero()
        if len(unseen):
            name = self._output_names[int(unseen[0])]
            return f"No fold holds out a target of the output {name!r}. Give other folds in cv."
        return IntervalCalibration.of(
            held_out.residuals * held_out.inflation * self._target_scaler.scale,
            held_out.inputs,
            held_out.training_inputs,
            held_out.folds,
            predictions=self._target_scaler.undo(held_out.targets - held_out.residuals),
            training_targets=held_out.training_targets,
            held_out_groups=held_out.own_folds,
        )

    def _query_calibration(self, X: Any, method: Callable[..., Tensor], *arguments: Any) -> np.ndarray:
        def query(model: FittedModel, calibrating: FittedModel, x: Tensor) -> Tensor:
            outputs = self._predict_with(model, x)
            if calibrating is not model:  # The row may be of either kind.
                outputs = (outputs + self._predict_with(calibrating, x)) / 2
            predictions, inputs = self._target_scaler.undo(outputs), None if self._precomputed else x
            return method(self._get_calibration(calibrating), predictions, inputs, *arguments)

        return self._shape_like_y(self._dispatch(X, query).numpy())

    def _shape_like_y(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self._one_dimensional else values


class MatrixKernelClassifier(ClassifierMixin, MatrixKernelEstimator):
    """`MatrixKernelRegressor` on one-hot targets. The output kernel shows how the classes relate.

    It has the regressor's settings and fitted attributes, with an output for each class, and takes the same
    X. `robust`, `output_coordinates` and `transforms` are for numeric targets, and are refused.

    Attributes:
        classes_: (classes,), the sorted labels, in the order of the outputs.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(60, 2))
        >>> model = MatrixKernelClassifier().fit(X, np.where(X[:, 0] > 0, "east", "west"))
        >>> model.predict([[1.0, 0.0], [-1.0, 0.0]]).tolist()
        ['east', 'west']
    """

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute (n, classes) scores, not probabilities; for two classes, the second's less the first's."""
        scores = self._predict_scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class with the highest score."""
        best = self._predict_scores(X).argmax(1)
        return self.classes_[best]

    @available_if(lambda self: self._may_calibrate())
    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict (n, classes) probabilities, calibrated on held-out rows. The likeliest is `predict`'s."""

        def logits(model: FittedModel, _: FittedModel, x: Tensor) -> Tensor:
            return self._get_calibration(model).logits(self._predict_with(model, x))

        return self._dispatch(X, logits).softmax(1).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy."""
        X, y, sample_weight = pair_scored_rows(self, X, y, sample_weight)
        check_labels("y", y)
        return super().score(X, y, sample_weight)

    def _encode_targets(self, y: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        check_labels("y", y)
        y = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        count = len(self.classes_)
        if count < 2:
            raise KernwerkError("y has only one class, so there is nothing to tell apart. Give at least two.")
        if count > max(_MANY_CLASSES, len(y) / 2):
            raise KernwerkError(
                f"y has {count:,} classes in {len(y):,} rows, as an ID would. Give the classes, or for "
                "numbers use MatrixKernelRegressor."
            )
        if count > FEW_OUTPUTS:  # Before the one-hot targets are made.
            allowed, _ = memory_budgets(self.memory_gb, torch.device("cpu"), Ranks())
            require_memory_for_outputs(len(y), count, allowed)
        return (labels[:, None] == np.arange(count)).astype(float), self.classes_, labels

    def _make_calibration(self, held_out: HeldOut) -> Calibration | None:
        is_known = ~held_out.residuals.isnan().any(1)
        targets, residuals = held_out.targets[is_known], held_out.residuals[is_known]
        return Calibration.of(targets - residuals, targets.argmax(1), False) if len(targets) else None


def _check_numeric_targets(y: Any) -> np.ndarray:
    return check_array(y, dtype=np.float64, ensure_2d=False, ensure_all_finite="allow-nan", input_name="y")


# `help` describes the settings and attributes for the classifier too. Under `python -OO` both are None.
if MatrixKernelRegressor.__doc__ and MatrixKernelClassifier.__doc__:
    _shared = MatrixKernelRegressor.__doc__.partition("Args:")[2].partition("Examples:")[0].rstrip()
    MatrixKernelClassifier.__doc__ = MatrixKernelClassifier.__doc__.replace("Attributes:", f"Args:{_shared}")
