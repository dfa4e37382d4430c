"""What the scikit-learn estimators share. `MatrixKernelEstimator.fit` has the steps of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from pydantic import PositiveInt
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from kernwerk import (
    Dependence,
    IntervalCalibration,
    KernwerkError,
    KernwerkWarning,
    KnownRows,
    Ranks,
    Scaler,
    Split,
    Trend,
    check_device,
    clip_mistyped,
)
from kernwerk.utils import check_settings, permutation
from kernwerk_plugins.matrix_kernel._dictionary import is_default, make_terms, twin
from kernwerk_plugins.matrix_kernel._expansion import Expansion, column_importances, correlation, subsample
from kernwerk_plugins.matrix_kernel._grams import Shard
from kernwerk_plugins.matrix_kernel._inputs import (
    align_to_outputs,
    check_grams,
    check_weights,
    find_dependence,
    fit_columns,
    make_seed,
    pair_training_rows,
)
from kernwerk_plugins.matrix_kernel._learner import Learner
from kernwerk_plugins.matrix_kernel._problem import (
    GPU_ROWS,
    FitSettings,
    TrainingData,
    thin,
)
from kernwerk_plugins.matrix_kernel._selection import block_folds, drop_rows
from kernwerk_plugins.matrix_kernel._targets import CurveBasis
from kernwerk_plugins.matrix_kernel._transforms import (
    TransformedExpansion,
    Transforms,
    make_learner,
)

# Of the mean weight. Where a row cannot be left out, this stands for a weight of 0.
_LEAST_WEIGHT = 1e-12
# What a fit with one λ keeps, in case it is asked for intervals or probabilities.
KEPT_ROWS = 4000
_MEDIAN_ROWS = 100_000
# Fewer rows are predicted on the CPU, since copying the model to a GPU takes hundreds of syncs.
_GPU_PREDICTIONS = 256


class NotConverged(KernwerkWarning, ConvergenceWarning):
    """A warning that the filters for Kernwerk's and for scikit-learn's both catch."""


@dataclass
class FittedModel:
    """A fitted function, with the calibration of its intervals or probabilities."""

    expansion: Expansion
    curves: CurveBasis | None
    lam: float
    #: Or a sentence that says why there is none.
    calibration: Any = None
    #: What a small fit makes that from, when it is first asked.
    held_out: "HeldOut | None" = None
    #: A fit with one λ holds out no rows. It keeps these, and is cross-validated when it is first asked.
    postponed: tuple[FitSettings, TrainingData] | None = None


class HeldOut(NamedTuple):
    """What a calibration is made from: standardised, on the CPU. Precomputed kernels have no inputs."""

    targets: Tensor
    residuals: Tensor
    inputs: Tensor | None
    training_inputs: Tensor | None
    #: Each training row's fold, if the user chose the folds. Rows of one fold were no help to each other.
    folds: Tensor | None
    #: Likewise each held-out row's.
    own_folds: Tensor | None
    #: In their own units, since rounding would move a natural limit.
    training_targets: Tensor | None
    #: The factor by which intervals allow for the optimism of few blocks.
    inflation: Tensor | float


@dataclass(kw_only=True, eq=False, repr=False)
class MatrixKernelEstimator(FitSettings, BaseEstimator):
    """The regressor and the classifier, which differ in `_encode_targets` and `_make_calibration`."""

    kernels: Any = None
    by: Any = "auto"
    groups: Any = None
    bandwidths: Any = None
    rank: PositiveInt | None = None
    standardize: bool = True
    device: Any = "cpu"
    random_state: Any = 0
    fix_typos: bool = True
    transforms: Any = None

    def fit(self, X: Any, y: Any, cv_groups: Any = None, sample_weight: Any = None) -> Self:
        """Choose λ, and fit the coefficients, the kernel weights and the output kernel.

        Args:
            X: (n, d), or (kernels, n, n) precomputed Gram matrices. A DataFrame may hold text, dates and
                empty cells.
            y: For the regressor, (n,) or (n, outputs), where NaN marks a missing target. For the classifier,
                (n,) labels of at least two classes.
            cv_groups: (n,). Groups are held out whole, or passed to the splitter in `cv`.
            sample_weight: (n,), weights on the squared errors. Only their ratios count.
        """
        settings, raw = self._validate(X, y, cv_groups, sample_weight)
        dependence = self._find_dependence(settings, raw)
        data = _hold_out_blocks(self._standardize(raw), dependence)
        model, learner = self._learn(settings, data)
        self._calibrate(model, learner, data)
        self._store(model, learner, data)
        self._add_models_for_known_rows(settings, data, raw)
        return self

    def _encode_targets(self, y: Any) -> tuple[np.ndarray, Any, np.ndarray | None]:
        """The (n, outputs) numbers to fit, the outputs' names if they have any, and each row's class."""
        raise NotImplementedError

    def _make_calibration(self, held_out: HeldOut) -> Any:
        """The value of `FittedModel.calibration`."""
        raise NotImplementedError

    @property
    def _precomputed(self) -> bool:
        return isinstance(self.kernels, str) and self.kernels == "precomputed"

    def _validate(
        self, X: Any, y: Any, cv_groups: Any, sample_weight: Any
    ) -> tuple[FitSettings, TrainingData]:
        """Check the settings and the data. Drop the rows without weight, and mend mistyped targets."""
        settings = self._validate_settings()
        check_settings(MatrixKernelEstimator, {"rank": self.rank})
        X, y, cv_groups, sample_weight = pair_training_rows(self, X, y, cv_groups, sample_weight)
        y, outputs, labels = self._encode_targets(y)
        self._output_names = list(range(y.shape[1]) if outputs is None else outputs)
        settings.output_kernel = align_to_outputs(self.output_kernel, outputs)
        settings.output_graph = align_to_outputs(self.output_graph, outputs)
        if self._precomputed and self.transforms is not None:
            raise KernwerkError("transforms need the columns. Give those in place of precomputed kernels.")
        if self._precomputed:
            x = check_grams(X)
        else:
            self._columns, x = fit_columns(self, X)
        rows = x.shape[-2]
        if rows != len(y):
            raise KernwerkError(f"X has {rows} samples but y has {len(y)}. Give a target for each row.")

        data = TrainingData(
            terms=None,
            x=x,
            y=torch.tensor(y, dtype=torch.float64),
            standardize=self.standardize,
            rank=self.rank,
            seed=make_seed(self.random_state),
            labels=labels,
            cv_groups=cv_groups,
            weights=check_weights(sample_weight, rows),
            output_names=[str(name) for name in self._output_names],
            row_numbers=torch.arange(rows),
        )
        if data.weights is not None and not self._precomputed and not data.weights.all():
            settings.cv, data = drop_rows(settings.cv, data, data.weights == 0)
        empty = data.y.isnan().all(0).nonzero()
        if len(empty):
            raise KernwerkError(
                f"Column {int(empty[0])} of y is NaN in every row with a positive weight. Leave it out."
            )
        if self.fix_typos and labels is None and not (self._precomputed or self.robust):
            data = replace(data, y=clip_mistyped(data.x, data.y, data.output_names))
        return settings, data

    def _find_dependence(self, settings: FitSettings, raw: TrainingData) -> Dependence | None:
        """The clusters or the time order of the rows. Given folds, or a few named groups, need neither."""
        if self._precomputed or settings.cv is not None:
            return None
        rows = _as_split(raw)
        if raw.cv_groups is None:
            return find_dependence(self, rows, self._columns)
        codes = np.unique(raw.cv_groups, return_inverse=True)[1]
        if codes.shape != (len(rows),) or codes.max() < Dependence.MANY_GROUPS - 1:
            return None
        return Dependence.of(replace(rows, groups=torch.from_numpy(codes)))

    def _standardize(self, raw: TrainingData) -> TrainingData:
        """Fit the scalers and any trend in the inputs, and scale the data."""
        x, y, weights, is_numeric = raw.x, raw.y, raw.weights, raw.labels is None
        if weights is not None:
            is_even = bool((weights == weights[0]).all())
            weights = None if is_even else (weights / weights.mean()).clamp_min(_LEAST_WEIGHT)
        if not (self.standardize and is_numeric):
            self._target_scaler = Scaler.identity()
        elif self.output_coordinates is None:
            self._target_scaler = Scaler.of(y, weights)
        else:  # A scale for each point would put its own sampling error into a smooth curve.
            self._target_scaler = Scaler.of(y.reshape(-1, 1))
        y, self._trend = self._target_scaler.apply(y, torch.float64), None
        if not self._precomputed:
            self._input_scaler = Scaler.of(x, weights) if self.standardize else Scaler.identity()
            self._medians = torch.from_numpy(np.median(thin(x, _MEDIAN_ROWS).numpy(), 0))
            x = self._input_scaler.apply(x, torch.float64)
            self._sample = subsample(x)
            if is_numeric:
                self._trend = Trend.of(x, y, self._columns.times, raw.x)
            else:
                self._trend = Trend.of(x, torch.zeros_like(y), self._columns.times, None)
        return replace(raw, x=x, y=y, weights=weights, target_scaler=self._target_scaler, unscaled_y=raw.y)

    def _learn(
        self, settings: FitSettings, data: TrainingData, expansion: Expansion | None = None
    ) -> tuple[FittedModel, Learner]:
        device, expansion = self._choose_device(len(data.y)), expansion or self._make_expansion(data)
        if device.type != "cpu":  # Even without a move, visiting the kernels of a wide table takes time.
            expansion.to(device)
        on_device = replace(
            data,
            terms=None if self._precomputed else expansion.terms,
            x=data.x.to(device),
            y=data.y.to(device),
            candidates=expansion.candidates,
            is_default=is_default(self.kernels, self.by, self.bandwidths),
        )
        shard = Shard(Ranks(), expansion.terms, on_device.x)
        learner = make_learner(settings, on_device, shard, expansion)
        learner.fit()
        learner.warn_unless_converged(NotConverged)
        expansion.assign(learner.solution(), data.x.new_empty(0) if self._precomputed else shard.x)
        (expansion if device.type == "cpu" else expansion.cpu()).requires_grad_(False)
        return FittedModel(expansion, learner.targets.curves, learner.lam), learner

    def _make_expansion(self, data: TrainingData) -> Expansion:
        if self._precomputed:
            return Expansion([])
        names, groups = self._columns.input_names, self._columns.encode_groups(self.groups)
        dictionary = self.kernels, self.by, groups, self.bandwidths
        if self.transforms is None:
            return Expansion(make_terms(names, *dictionary))
        transforms = Transforms(self.transforms, names, data.y.shape[1])
        transforms.set_scaling(self._input_scaler)
        if transforms.functions and names != self._columns.names:
            raise KernwerkError(
                "Functions in transforms take X as an array, but some of its columns are text, dates, "
                "incomplete or left out. Give X as an array of numbers, or use transforms='shift'."
            )
        return TransformedExpansion(transforms, transforms.name_results(data.x), *dictionary)

    def _choose_device(self, rows: int) -> torch.device:
        return check_device(
            "cpu" if self.device == "auto" and rows < GPU_ROWS else self.device, torch.float64
        )

    def _calibrate(self, model: FittedModel, learner: Learner, data: TrainingData) -> None:
        if learner.held_out is not None:
            model.held_out, model.postponed = _collect_held_out(learner, data), None
            if data.labels is not None or len(data.y) > KEPT_ROWS:
                model.calibration, model.held_out = self._make_calibration(model.held_out), None
        elif not self._precomputed:
            model.postponed = _postpone_calibration(learner.settings, data, model.lam)

    def _store(self, model: FittedModel, learner: Learner, data: TrainingData) -> None:
        self._models, self._recognisers = [model], list[KnownRows]()
        iterate, history, terms = learner.iterate, learner.history, model.expansion.terms
        names = [term.name for term in terms] or [f"kernel {j}" for j in range(len(iterate.weights))]
        self.kernel_names_ = np.array(names, dtype=object)
        self.kernel_weights_ = iterate.weights.cpu().numpy()
        self._output_kernel = learner.output_kernel().cpu()
        self.lam_, self.route_, self.dictionary_ = learner.lam, learner.route.name, learner.part
        self.objective_, self.gaps_ = iterate.objective, iterate.gaps
        self.converged_, self.n_iter_ = learner.converged, len(history)
        self.history_ = {key: np.array([step[key] for step in history]) for key in history[0]}
        self.path_ = {
            "lam": np.array([lam for lam, _ in learner.path]),
            "mse": np.array([error for _, error in learner.path]),
        }
        shares = learner.targets.output_shares()
        self._shares = np.ones((1, data.y.shape[1])) if shares is None else shares.cpu().numpy()
        self._variances = learner.targets.variances.cpu()
        sample = data.x if self._precomputed else self._sample
        self._has_signal = learner.find_outputs_with_signal(lambda: self._predict_with(model, sample))

    def _add_models_for_known_rows(
        self, settings: FitSettings, data: TrainingData, raw: TrainingData
    ) -> None:
        """Further rows of a training block are easier than new blocks, so they get a model of their own.

        The rows within the blocks may in turn depend on each other, as in a series for each cluster.
        """
        while data.dependence is not None:
            recogniser = KnownRows.of(data.x, data.dependence, least_rows=1)
            if not recogniser:
                return
            within = data.dependence.within(_as_split(raw), self._columns.times)
            data, model = _hold_out_blocks(replace(data, cv_groups=None), within), self._models[-1]
            if model.postponed is None or within is not None:
                model, learner = self._learn(settings, data, self._kernels_in_use(data))
                self._calibrate(model, learner, data)
            else:  # The folds chose nothing, so only the calibration differs.
                model = replace(model, postponed=_postpone_calibration(settings, data, model.lam))
            self._recognisers.append(recogniser)
            self._models.append(model)

    def _kernels_in_use(self, data: TrainingData) -> Expansion | None:
        """On a wide table, a further average leaves out the single columns' kernels that have no weight.

        They would take most of its time, and its other fits see every column. None stands for all kernels.
        """
        terms, is_averaged = self._models[0].expansion.terms, len(self._shares) > 1
        if len(terms) < len(data.y) or not is_averaged or self.transforms is not None:
            return None
        pairs = zip(terms, self.kernel_weights_, strict=True)
        return Expansion([twin(term) for term, weight in pairs if weight or len(term.columns) > 1])

    def _may_calibrate(self) -> bool:
        if hasattr(self, "kernel_weights_"):
            return self._models[0].calibration is not None or self._models[0].postponed is not None
        return not self._precomputed or isinstance(self.lam, str) or np.size(self.lam) > 1

    def _get_calibration(self, model: FittedModel) -> Any:
        if model.postponed is not None:
            settings, data = model.postponed
            self._calibrate(model, self._learn(settings, data)[1], data)
        if model.held_out is not None:
            model.calibration, model.held_out = self._make_calibration(model.held_out), None
        if model.calibration is None:
            raise KernwerkError("This fit has no held-out rows to calibrate on. Fit again with lam='auto'.")
        if isinstance(model.calibration, str):
            raise KernwerkError(model.calibration)
        return model.calibration

    def _transform(self, X: Any) -> Tensor:
        """New rows as standardised inputs, or as precomputed kernels."""
        check_is_fitted(self, "kernel_weights_")
        if self._precomputed:
            return check_grams(X, (len(self.kernel_weights_), len(self._models[0].expansion.coefficients)))
        return self._input_scaler.apply(self._columns.transform(self, X, self._medians), torch.float64)

    def _dispatch(self, X: Any, function: Callable[[FittedModel, FittedModel, Tensor], Tensor]) -> Tensor:
        """Apply a function of the model that predicts some rows, that which calibrates them, and the rows."""
        x = self._transform(X)
        return KnownRows.route(function, self._models, self._recognisers, x)

    def _predict_scores(self, X: Any) -> np.ndarray:
        """(n, outputs), in the targets' units."""
        outputs = self._dispatch(X, lambda model, _, x: self._predict_with(model, x))
        return self._target_scaler.undo(outputs).numpy()

    def _predict_with(self, model: FittedModel, x: Tensor) -> Tensor:
        """(n, outputs), standardised."""

        def evaluate(x: Tensor) -> Tensor:
            expansion = model.expansion
            if self._precomputed:
                outputs = torch.tensordot(expansion.weights, x.double(), 1) @ expansion.coefficients
                outputs += expansion.intercept
            elif len(x) < _GPU_PREDICTIONS or (device := self._choose_device(len(x))).type == "cpu":
                outputs = expansion(x)
            else:
                outputs = expansion.to(device)(x.to(device)).cpu()
                expansion.cpu()  # So that a pickle opens on a machine without that device.
            if not outputs.isfinite().all():
                raise KernwerkError("The predictions are not finite. Check X for NaN and extreme values.")
            return outputs

        return self._trend(evaluate, x) if self._trend else evaluate(x)

    def column_importances(self) -> pd.DataFrame:
        """Compute how much each output's prediction depends on each column.

        It is the variance of the prediction in which the column takes part (Sobol's total effect), on up to
        512 training rows. Columns that repeat each other share it.

        Returns:
            (columns, outputs), as shares of each target's variance.

        Raises:
            KernwerkError: If the kernels were precomputed.
        """
        check_is_fitted(self, "kernel_weights_")
        if self._precomputed:
            raise KernwerkError("This fit keeps no rows. Fit again, on columns and not precomputed kernels.")
        spans, expansion = self._columns.spans, self._models[0].expansion
        found = column_importances(expansion, self._sample, list(spans.values()), self._variances)
        return pd.DataFrame(found.numpy(), list(spans), self._output_names)

    @property
    def output_kernel_(self) -> np.ndarray:
        return self._output_kernel.matrix().numpy()

    @property
    def output_correlation_(self) -> pd.DataFrame:
        values = correlation(torch.tensor(self.output_kernel_, dtype=torch.float64), self._has_signal)
        return pd.DataFrame(values.numpy(), self._output_names, self._output_names)

    @property
    def shares_(self) -> pd.DataFrame:
        names = self._models[0].expansion.member_names
        return pd.DataFrame(self._shares, names[: len(self._shares)], self._output_names)

    @property
    def shifts_(self) -> np.ndarray:
        check_is_fitted(self, "kernel_weights_")
        expansion = self._models[0].expansion
        shifts = expansion.transforms.raw_shifts() if isinstance(expansion, TransformedExpansion) else None
        if shifts is None:
            raise AttributeError("Only a fit with transforms='shift' has shifts_.")
        return np.stack([shifts[:, inputs].sum(1).numpy() for inputs in self._columns.spans.values()], 1)


def _as_split(data: TrainingData) -> Split:
    return Split(data.x, data.y if data.labels is None else torch.as_tensor(data.labels))


def _hold_out_blocks(data: TrainingData, dependence: Dependence | None) -> TrainingData:
    """The data with folds that keep each block of dependent rows whole, unless the user named groups."""
    if dependence is not None and data.cv_groups is None:
        data = replace(data, cv_groups=block_folds(Split(data.x, data.y, blocks=dependence.blocks)))
    return replace(data, dependence=dependence)


def _postpone_calibration(
    settings: FitSettings, data: TrainingData, lam: float
) -> tuple[FitSettings, TrainingData] | None:
    """What a later cross-validation needs. Folds that do not work are no fault of this fit."""
    settings = replace(settings, lam=[lam, lam])  # A list is cross-validated.
    if len(data.y) > KEPT_ROWS:
        try:
            settings.cv, data = drop_rows(settings.cv, data, permutation(len(data.y)) >= KEPT_ROWS)
        except ValueError:
            return None
    return settings, data


def _collect_held_out(learner: Learner, data: TrainingData) -> HeldOut:
    assert learner.held_out is not None
    rows, residuals = learner.held_out.rows.cpu(), learner.held_out.residuals.cpu()
    if data.weights is not None:
        counts = data.weights[rows] > _LEAST_WEIGHT
        rows, residuals = rows[counts], residuals[counts]

    folds = None
    inflation: Tensor | float = 1.0
    if data.dependence is not None:
        folds = data.dependence.blocks
        inflation = replace(data.dependence, blocks=folds[rows]).optimism(residuals)
    elif learner.validation and learner.validation.is_given:
        folds = torch.full((len(data.y),), -1)
        for index, (train, _) in enumerate(learner.validation.pairs):
            folds[~torch.isin(torch.arange(len(folds)), train.cpu())] = index

    x = data.x if data.x.ndim == 2 else None
    return HeldOut(
        targets=data.y[rows],
        residuals=residuals,
        inputs=None if x is None else x[rows],
        training_inputs=x,
        folds=folds,
        own_folds=None if folds is None else folds[rows],
        training_targets=data.unscaled_y,
        inflation=inflation,
    )


class PredictiveDistribution:
    """Intervals, quantiles and draws, which all come from one `IntervalCalibration`."""

    def _query_calibration(self, X: Any, method: Callable[..., Tensor], *arguments: Any) -> np.ndarray:
        """What this method of the calibration gives for the rows: (n, m, outputs), or (n, m) for a vector."""
        raise NotImplementedError

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Predict intervals: the quantiles at (1 ∓ level) / 2. They widen away from the training rows.

        They are calibrated on the held-out residuals, so they hold for new rows or for new groups, whichever
        were held out.

        Args:
            X: The n rows, as in `predict`.
            level: The share of each output's new targets that they should cover.

        Returns:
            The lower and the upper bounds, each shaped as the result of `predict`.
        """
        found = self._query_calibration(X, _stack_bounds, level)
        return found[:, 0], found[:, 1]

    def predict_quantiles(self, X: Any, levels: Any) -> np.ndarray:
        """Predict quantiles of each row's targets. They never cross.

        Args:
            X: The n rows, as in `predict`.
            levels: Numbers between 0 and 1, such as [0.1, 0.5, 0.9].

        Returns:
            (n, levels, outputs), or (n, levels) where `predict` gives a vector.
        """
        return self._query_calibration(X, IntervalCalibration.quantiles, levels)

    def sample(self, X: Any, draws: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw from the distribution of each row's targets, jointly over the outputs.

        Args:
            X: The n rows, as in `predict`.
            draws: How many to draw for each row.
            random_state: A seed, or a NumPy `Generator` or `RandomState`. With None, each call differs.

        Returns:
            (n, draws, outputs), or (n, draws) where `predict` gives a vector.
        """
        return self._query_calibration(X, IntervalCalibration.sample, draws, random_state)


def _stack_bounds(calibration: IntervalCalibration, *arguments: Any) -> Tensor:
    return torch.stack(calibration.bounds(*arguments), 1)
