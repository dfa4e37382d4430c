"""From held-out residuals to a predictive distribution: intervals, quantiles, draws and limits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from kernwerk._arrays import as_labels, check_matrix, pair_rows, paired_tensors
from kernwerk._data.pilot import CLEAR_SKEW, skew_score
from kernwerk._errors import KernwerkError
from kernwerk._prediction.centroids import MIN_STORED_ROWS, DistanceScale, Neighbours
from kernwerk._prediction.noise import (
    GRID,
    Copula,
    FeatureBasis,
    Folds,
    Noise,
    RowFeatures,
    degrees_of_freedom,
    jitter,
    widen,
)
from kernwerk.utils import as_list, permutation, validate_settings, warn

#: The level of an interval or a quantile.
Level = Annotated[float, Field(gt=0, lt=1)]
# For each output. With this many, the coverage of a 90% interval has a standard error below 0.005.
_MAX_RESIDUALS = 4096
# The ranks of the scores that are kept, with 1 for the largest: all up to 100, and then 1% apart.
_RANKS = torch.tensor(sorted({int(1.01**k) for k in range(int(math.log(_MAX_RESIDUALS, 1.01)) + 1)}))
# In float64, (1 − 0.9) · 10 falls just short of 1.
_RANK_ATOL = 1e-9
# With fewer residuals, their scale, location and shape are taken to be the same everywhere.
_ROWS_TO_SMOOTH = 40
# With fewer labelled rows, a new site keeps the scale and the correlation of the training rows.
_ROWS_TO_REFIT = 100
# Keeps each float64 intermediate at about 8 MB.
_CHUNK_VALUES = 2**20

# For natural limits: so many rows at an extreme can be a pile-up; and an unlimited target would have crossed
# a limit so often.
_LEAST_PILE, _LEAST_CROSSINGS = 5, 3
# Targets crowd up to 100 if the gap to it is within the span of so many of the greatest, and within this.
_TOP_ROWS, _NEAR_100 = 10, 5.0


class IntervalCalibration:
    """The predictive distribution of any regression model, from its held-out residuals.

    A target is its prediction plus s(x)·(m(x) + e), within its natural limits. The scale s grows with the
    distance from x to the training rows. Beyond that, s, the location m and the quantiles of the error e
    follow the inputs and the prediction as far as cross-validation supports it. Where it supports nothing,
    this is normalised split conformal prediction. Intervals cover about `level` of new rows that are
    distributed like the held-out ones, for each output apart.

    Make one with `of` or `from_state_dict`.

    Examples:
        >>> calibration = IntervalCalibration.of(torch.arange(1.0, 20.0)[:, None])
        >>> calibration.bounds(torch.tensor([[100.0]]), None, level=0.9)
        (tensor([[82.]]), tensor([[118.]]))
    """

    def __init__(self, _errors: "ErrorModel") -> None:
        self._errors = _errors

    @classmethod
    def of(
        cls,
        residuals: Tensor,
        inputs: Tensor | None = None,
        training_inputs: Tensor | None = None,
        groups: Tensor | None = None,
        *,
        predictions: Tensor | None = None,
        training_targets: Tensor | None = None,
        held_out_groups: Tensor | None = None,
    ) -> Self:
        """Calibrate on held-out rows. Each output uses at most 4,096 of its residuals, chosen at random.

        Args:
            residuals: Held-out targets less their predictions, (n, outputs), with NaN where one is missing.
            inputs: Those rows' standardised inputs, (n, d). With None, nothing depends on the inputs.
            training_inputs: The standardised training rows, (l, d); by default `inputs`. If they include all
                of `inputs`, as under cross-validation, no row counts as its own neighbour.
            groups: The training rows' groups, as (l,) integers, if cross-validation held out whole groups.
                Then no row of a group counts as its neighbour, since a new group will have none so near.
            predictions: The held-out predictions, (n, outputs). Without them the distribution is symmetric,
                has no limits, and changes only with the distance.
            training_targets: (l, outputs) with NaN, from which natural limits are inferred. They need
                `predictions`, and all of these in the targets' own units. With None there are no limits.
            held_out_groups: The held-out rows' groups, as (n,) integers, whose residuals may depend on each
                other. By default those of `groups`, if the rows are among the training rows.

        Raises:
            KernwerkError: If the shapes do not match, a value is infinite, or an output has no residual.
        """
        # Without training rows of their own, `groups` describes the held-out rows.
        residuals, inputs, predictions, held_out_groups, own_groups = pair_rows(
            residuals=residuals,
            inputs=inputs,
            predictions=predictions,
            held_out_groups=held_out_groups,
            groups=groups if training_inputs is None else None,
        )
        training_inputs, groups, training_targets = pair_rows(
            training_inputs=training_inputs,
            groups=groups if own_groups is None else own_groups,
            training_targets=training_targets,
        )
        residuals, inputs, predictions = paired_tensors(
            residuals=residuals, inputs=inputs, predictions=predictions
        )
        training_inputs, training_targets = paired_tensors(
            training_inputs=training_inputs, training_targets=training_targets
        )
        residuals = check_matrix("residuals", residuals, allow_nan=True).to("cpu", torch.float64)
        count, outputs = residuals.shape
        if not outputs or residuals.isnan().all(0).any():
            raise KernwerkError("An output has no held-out residual to calibrate on. Hold out more rows.")
        if held_out_groups is not None:
            held_out_groups = as_labels(held_out_groups, "held_out_groups", count).cpu()
        if inputs is not None:
            inputs = check_matrix("inputs", inputs, count)
            training_inputs = inputs if training_inputs is None else training_inputs
            training_inputs = check_matrix("training_inputs", training_inputs, columns=inputs.shape[1])
            groups = None if groups is None else as_labels(groups, "groups", len(training_inputs)).cpu()
        if predictions is not None:
            predictions = check_matrix("predictions", predictions, count, outputs, allow_nan=True)
            predictions = predictions.to(residuals)
            if (predictions.isnan() & ~residuals.isnan()).any():
                raise KernwerkError(
                    "predictions holds NaN where there is a residual. Give a prediction for each residual."
                )
        if training_targets is not None:
            if predictions is None:
                raise KernwerkError("training_targets needs the held-out predictions. Pass predictions too.")
            training_targets = check_matrix(
                "training_targets", training_targets, None, outputs, allow_nan=True
            )
        held_out = residuals, predictions, inputs, held_out_groups
        return cls(ErrorModel.fit(*held_out, training_inputs, training_targets, groups))

    @validate_settings
    def bounds(self, predictions: Tensor, inputs: Tensor | None, level: Level = 0.9) -> tuple[Tensor, Tensor]:
        """Compute an interval for each prediction: its `quantiles` at (1 ∓ level) / 2.

        Args:
            predictions: (n, outputs), in the units of the residuals.
            inputs: The rows' standardised inputs, (n, d). Ignored if the calibration was made without inputs.
            level: The fraction of the targets that the intervals should cover, between 0 and 1.

        Returns:
            The lower and the upper bounds, both (n, outputs), on the device of `predictions`.

        Raises:
            KernwerkError: If the level or a shape is wrong, or a value is not finite.
        """
        quantiles = self.quantiles(predictions, inputs, interval_ends(level))
        return quantiles[:, 0], quantiles[:, 1]

    def quantiles(self, predictions: Tensor, inputs: Tensor | None, levels: Any) -> Tensor:
        """Compute quantiles of each row's targets. They never cross, and do not depend on the other rows.

        The levels 0.05 and 0.95 need 9 residuals, and 0.005 and 0.995 need 99. With fewer, this warns, and
        extrapolates as if the tails were exponential.

        Args:
            predictions: (n, outputs), in the units of the residuals.
            inputs: The rows' standardised inputs, (n, d). Ignored if the calibration was made without inputs.
            levels: Numbers between 0 and 1, in any order.

        Returns:
            (n, levels, outputs), on the device of `predictions`.

        Raises:
            KernwerkError: If a level or a shape is wrong, or a value is not finite.
        """
        levels = as_levels(levels)
        self._errors.warn_unless_rows_for(widest_interval(levels))
        ascending, order = torch.tensor(levels, dtype=torch.float64).sort()
        quantiles = self._evaluate(predictions, inputs, len(levels), lambda *_: ascending[None, :, None])
        # Rounding alone could make two of them cross.
        return quantiles.cummax(1).values[:, order.argsort()]

    @validate_settings
    def sample(
        self, predictions: Tensor, inputs: Tensor | None, draws: PositiveInt, random_state: Any = None
    ) -> Tensor:
        """Draw targets for each row, jointly over the outputs. Different rows' draws are independent.

        Args:
            predictions: (n, outputs), in the units of the residuals.
            inputs: The rows' standardised inputs, (n, d). Ignored if the calibration was made without inputs.
            draws: How many to draw for each row.
            random_state: A seed, or a NumPy `Generator` or `RandomState`. With None, each call differs.

        Returns:
            (n, draws, outputs), on the device of `predictions`.

        Raises:
            KernwerkError: If a shape is wrong, or a value is not finite.
        """
        copula, generator = self._errors.copula, as_generator(random_state)
        if copula is None and len(self._errors.counts) > 1:
            raise KernwerkError(
                "This checkpoint does not hold the correlation of the outputs' errors. To draw from it, "
                "repeat its train command with resume=true, or call calibrate."
            )

        def draw_levels(rows: int, features: RowFeatures | None) -> Tensor:
            width = 1 if copula is None else sum(copula.loadings.shape)
            normal = torch.from_numpy(generator.standard_normal((rows, draws, width)))
            if copula is not None:
                normal = copula.draw(normal[:, 0, :0] if features is None else features.shared, normal)
            return torch.special.ndtr(normal.clamp(-6, 6))

        return self._evaluate(predictions, inputs, draws, draw_levels)

    def sets(self, probabilities: Tensor, level: float = 0.9) -> Tensor:
        """Compute a classifier's prediction sets, if this was calibrated on 1 − the true class's probability.

        Args:
            probabilities: (n, classes).
            level: The fraction of the rows whose set should hold their class.

        Returns:
            (n, classes), true for the classes that are probable enough, and always for the most probable.
        """
        (probabilities,) = paired_tensors(probabilities=probabilities)
        limit = self.bounds(probabilities.new_zeros(1, 1, dtype=torch.float64), None, level)[1]
        return (1 - probabilities.double() <= limit) | (probabilities == probabilities.amax(1, keepdim=True))

    def state_dict(self) -> dict[str, Any]:
        """Convert to tensors and primitives: under 1 MB, and 13 kB for each output, with no single row."""
        return self._errors.state_dict()

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild a calibration from its `state_dict`."""
        return cls(ErrorModel.from_state_dict(state))

    def _evaluate(
        self,
        predictions: Tensor,
        inputs: Tensor | None,
        width: int,
        levels: Callable[[int, RowFeatures | None], Tensor],
    ) -> Tensor:
        """(n, width, outputs): the quantile function, at the levels that are given for each chunk of rows."""
        errors, outputs = self._errors, len(self._errors.counts)
        predictions, inputs = paired_tensors(
            predictions=predictions, inputs=None if errors.neighbours is None else inputs
        )
        predictions = check_matrix("predictions", predictions, columns=outputs)
        if errors.neighbours is not None:
            if inputs is None:
                raise KernwerkError("These intervals depend on the inputs. Pass the rows' inputs too.")
            inputs = check_matrix("inputs", inputs, len(predictions), errors.neighbours.columns)
        dtype = torch.promote_types(predictions.dtype, torch.float32)
        result = torch.empty(len(predictions), width, outputs, dtype=dtype)
        size = max(_CHUNK_VALUES // max(outputs * (width + len(GRID)), 256), 1)
        for start in range(0, len(predictions), size):
            rows = slice(start, start + size)
            centres, x = predictions[rows].to("cpu", torch.float64), None if inputs is None else inputs[rows]
            features = None if errors.basis is None else errors.features(centres, x)
            residuals = errors.quantiles(levels(len(centres), features), features, errors.distances(x))
            targets = centres[:, None] + residuals
            if not targets.isfinite().all():
                raise KernwerkError("An interval is infinitely wide. Check the rows for extreme values.")
            result[rows] = targets if errors.limits is None else targets.clamp(*errors.limits)
        return result.to(predictions.device)


@dataclass(frozen=True)
class ErrorModel:
    """The distribution of a model's residuals. `IntervalCalibration` checks a user's arguments for it.

    The fields are a checkpoint's keys. Format 3 has the first four.
    """

    #: (ranks, outputs): the sizes of the held-out errors at `_RANKS`. And (outputs,), their number.
    scores: Tensor
    counts: Tensor
    neighbours: Neighbours | None = None
    scale: DistanceScale | None = None
    basis: FeatureBasis | None = None
    noise: Noise | None = None
    copula: Copula | None = None
    #: (2, outputs).
    limits: Tensor | None = None

    @classmethod
    def fit(
        cls,
        residuals: Tensor,
        predictions: Tensor | None,
        inputs: Tensor | None,
        groups: Tensor | None,
        training_inputs: Tensor | None,
        training_targets: Tensor | None,
        training_groups: Tensor | None,
    ) -> Self:
        """Fit to the checked arguments of `IntervalCalibration.of`. The first four are the held-out rows'."""
        rows, residuals = subsample(residuals)
        predictions, inputs, groups = (None if v is None else v[rows] for v in (predictions, inputs, groups))
        model, distances = cls(*_rank_sizes(residuals)), None
        has_centroids = training_inputs is not None and len(training_inputs) >= MIN_STORED_ROWS
        if has_centroids and inputs is not None and inputs.shape[1]:
            assert training_inputs is not None
            neighbours, distances, found_groups = Neighbours.fit(training_inputs, inputs, training_groups)
            scale = DistanceScale.fit(distances, residuals.abs())
            if training_groups is not None:
                scale = replace(scale, nearest=scale.typical)
            model = replace(model, neighbours=neighbours, scale=scale)
            groups = found_groups if groups is None else groups
        if training_targets is not None and predictions is not None:
            model = replace(model, limits=_natural_limits(training_targets.cpu(), predictions, residuals))
        return model._fit_noise(residuals, predictions, inputs, distances, groups)

    def _fit_noise(
        self,
        residuals: Tensor,
        predictions: Tensor | None,
        inputs: Tensor | None,
        distances: Tensor | None,
        groups: Tensor | None,
    ) -> Self:
        """Fit all that depends on the residuals, but for the distance's exponents and the limits."""
        model, folds, distance_scale = self, Folds.deal(residuals, groups), self._distance_scale(distances)
        errors, input_features, noise = residuals / distance_scale, residuals[:, :0], None
        if predictions is not None and len(residuals) >= _ROWS_TO_SMOOTH:
            predictions = jitter(predictions, residuals)
            basis = FeatureBasis.fit(predictions, self._coordinates(inputs, len(residuals)))
            model = replace(model, basis=basis)
            features = model.features(predictions, inputs)
            noise, errors = Noise.fit(features, residuals, distance_scale, folds)
            input_features = features.shared
        scores, counts = _rank_sizes(errors)
        if groups is not None:  # Few groups give an uncertain scale, so the quantiles become Student's.
            freedom = degrees_of_freedom(errors, folds.groups)
            tails = (_RANKS[: len(scores), None].double() / (counts + 1)).clamp_max(0.99) / 2
            scores = scores * _student_over_normal(tails, freedom)
            if noise is not None:
                tails = torch.special.ndtr(-GRID.abs()).clamp_max(0.495)
                factors = _student_over_normal(tails, freedom[:, None, None])
                noise = replace(noise, tables=widen(noise.tables, factors))
        copula = Copula.fit(errors, input_features, folds) if errors.shape[1] > 1 else None
        return replace(model, scores=scores, counts=counts, noise=noise, copula=copula)

    def refit(self, residuals: Tensor, targets: Tensor, inputs: Tensor | None) -> Self:
        """Fit to a new site's rows. What they are too few to estimate is kept."""
        model = self
        if self.limits is not None:
            crossed = torch.stack([(targets < self.limits[0]).any(0), (targets > self.limits[1]).any(0)])
            unlimited = targets.new_tensor([[-torch.inf], [torch.inf]])
            model = replace(model, limits=self.limits.where(~crossed, unlimited))
        rows, residuals = subsample(residuals)
        predictions, inputs = targets[rows] - residuals, None if inputs is None else inputs[rows]
        distances = self.distances(inputs)
        if self.scale is not None and distances is not None:
            residuals = residuals / self.scale.beyond(distances)
        if fewest_known(residuals) >= _ROWS_TO_REFIT:
            return model._fit_noise(residuals, predictions, inputs, distances, None)
        errors = residuals / self._distance_scale(distances)
        if self.noise is not None:
            errors = errors / self.noise.scales(self.features(predictions, inputs))
            model = replace(model, noise=self.noise.only_scale())
        scores, counts = _rank_sizes(errors)
        return replace(model, scores=scores, counts=counts)

    def shift(self, change: Tensor) -> Self:
        """Follow predictions that have all moved by the (outputs,) change, with the same residuals."""
        if self.basis is None:
            return self
        return replace(self, basis=replace(self.basis, knots=self.basis.knots + change[:, None]))

    def quantiles(self, levels: Tensor, features: RowFeatures | None, distances: Tensor | None) -> Tensor:
        """The residuals' quantiles at levels that broadcast to (n, m, outputs)."""
        levels = torch.cat([torch.full_like(levels[:, :1], 0.5), levels], 1)
        quantiles = (levels - 0.5).sign() * self._conformal_sizes((2 * levels - 1).abs().round(decimals=14))
        if self.noise is not None and features is not None:
            quantiles = self.noise.quantiles(features, torch.special.ndtri(levels), quantiles)
        median, quantiles = quantiles[:, :1], quantiles[:, 1:]
        if self.scale is None or distances is None:
            return quantiles
        # Far away, only the width goes on growing: the median stays where the held-out rows put it.
        quantiles = median + (quantiles - median) * self.scale.beyond(distances)[:, None]
        return quantiles * self.scale.within(distances)[:, None]

    def _conformal_sizes(self, shares: Tensor) -> Tensor:
        """The ⌈(n + 1)·share⌉-th smallest size of each output's n errors."""
        counts = self.counts.double()
        ranks = ((counts + 1) * (1 - shares) + _RANK_ATOL).floor().minimum(counts).long()
        # A rank that was not kept takes the next larger score.
        kept = torch.searchsorted(_RANKS, ranks.clamp_min(1).contiguous(), right=True) - 1
        sizes = self.scores[kept, torch.arange(len(counts))]
        return torch.where(ranks > 0, sizes, sizes * -(-shares).log1p() / counts.log1p())

    def distances(self, inputs: Tensor | None) -> Tensor | None:
        return None if self.neighbours is None or inputs is None else self.neighbours.distances(inputs)

    def _distance_scale(self, distances: Tensor | None) -> Tensor:
        return torch.ones(()) if self.scale is None or distances is None else self.scale.within(distances)

    def features(self, predictions: Tensor, inputs: Tensor | None) -> RowFeatures:
        assert self.basis is not None
        return self.basis(predictions, self._coordinates(inputs, len(predictions)))

    def _coordinates(self, inputs: Tensor | None, rows: int) -> Tensor:
        if self.neighbours is None or inputs is None:
            return torch.zeros(rows, 0, dtype=torch.float64)
        return self.neighbours.coordinates(inputs)

    def has_rows_for(self, level: float) -> bool:
        return bool((int(self.counts.min()) + 1) * (1 - level) + _RANK_ATOL >= 1)

    def warn_unless_rows_for(self, level: float) -> None:
        if self.has_rows_for(level):
            return
        fewest, needed = int(self.counts.min()), math.ceil((1 - _RANK_ATOL) / (1 - level)) - 1
        advice = "Lower the level, or hold out more rows." if needed <= _MAX_RESIDUALS else "Lower the level."
        warn(
            f"{100 * level:.10g}% intervals need {needed:,} held-out rows, and these were calibrated on "
            f"{fewest:,}. They are extrapolated, and may cover as little as "
            f"{math.floor(100 * fewest / (fewest + 1))}%. {advice}"
        )

    def state_dict(self) -> dict[str, Any]:
        return {name: part for name, part in asdict(self).items() if part is not None}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        kinds = {
            "neighbours": Neighbours,
            "scale": DistanceScale,
            "basis": FeatureBasis,
            "noise": Noise,
            "copula": Copula,
        }
        parts = {name: kind(**state[name]) for name, kind in kinds.items() if name in state}
        return cls(state["scores"], state["counts"], limits=state.get("limits"), **parts)


def _rank_sizes(errors: Tensor) -> tuple[Tensor, Tensor]:
    """The `scores` and `counts` of an `ErrorModel`."""
    counts = (~errors.isnan()).sum(0)
    descending = errors.abs().nan_to_num().sort(0, descending=True).values
    return descending[_RANKS[counts.max() >= _RANKS] - 1], counts


def _student_over_normal(tails: Tensor, freedom: Tensor) -> Tensor:
    """How much wider a quantile must be if its scale was estimated from few groups."""
    from scipy.special import stdtrit

    return torch.from_numpy(stdtrit(freedom.numpy(), tails.numpy())) / torch.special.ndtri(tails)


def _natural_limits(targets: Tensor, predictions: Tensor, residuals: Tensor) -> Tensor:
    """(2, outputs): the lower and the upper limits, or ∓∞. All three are (rows, outputs) with NaN."""
    columns = zip(targets.T, predictions.T, residuals.T, strict=True)
    found = [_limits_of_output(y[~y.isnan()].double(), p[~r.isnan()], r[~r.isnan()]) for y, p, r in columns]
    return torch.tensor(found, dtype=torch.float64).T


def _limits_of_output(targets: Tensor, predictions: Tensor, residuals: Tensor) -> tuple[float, float]:
    values, counts = targets.unique(return_counts=True)
    lower, upper = -torch.inf, torch.inf
    if len(values) < 2:
        return lower, upper
    least, greatest, whole = values[0].item(), values[-1].item(), bool((values == values.round()).all())
    skew = skew_score(targets)
    if least >= 0:
        if whole or skew > CLEAR_SKEW or _would_cross(predictions, residuals):
            lower = 0.0
        if 0.5 < greatest <= 1:  # Shares or percentages reach the upper half of their range.
            is_bounded = lower == 0 or greatest - least > 0.8 or skew < -CLEAR_SKEW
            if is_bounded or _would_cross(1 - predictions, residuals):
                lower, upper = 0.0, 1.0
        elif 50 < greatest <= 100:
            # A skew to the left says that the targets stop somewhere, so they must also crowd up to 100.
            top_span = greatest - targets.topk(min(_TOP_ROWS, len(targets))).values[-1].item()
            is_near = 100 - greatest <= min(top_span, _NEAR_100)
            if is_near if skew < -CLEAR_SKEW else _would_cross(100 - predictions, residuals):
                lower, upper = 0.0, 100.0
    if _piles_up(values, counts):
        lower = least
    if _piles_up(-values.flip(0), counts.flip(0)):
        upper = greatest
    return lower, upper


def _would_cross(margins: Tensor, residuals: Tensor) -> bool:
    """Whether errors of the usual sizes, with either sign, would exceed the rows' margins to a limit."""
    sizes = residuals.abs().sort().values
    larger = len(sizes) - torch.searchsorted(sizes, margins.contiguous(), right=True)
    return bool(larger.sum() / (2 * len(sizes)) >= _LEAST_CROSSINGS)


def _piles_up(values: Tensor, counts: Tensor) -> bool:
    """Whether the least value is far more frequent than the next ones, or ends a scale of whole steps."""
    if len(values) > 2 and values[0] == values[0].round() and (values[:3].diff() == 1).all():
        # How many rows a normal tail through the last three steps would put on the next one.
        beyond = (counts[0] / counts[1]) ** 3 * counts[2]
        return bool(counts[0] >= 2 * _LEAST_PILE and beyond >= _LEAST_CROSSINGS)
    return bool(counts[0] >= (3 * counts[1:4].max()).clamp_min(_LEAST_PILE))


def subsample(values: Tensor) -> tuple[Tensor, Tensor]:
    """Random rows, and their (rows, outputs) values with NaN beyond `_MAX_RESIDUALS` for each output."""
    if len(values) <= _MAX_RESIDUALS:
        return torch.arange(len(values)), values
    order = permutation(len(values))
    known = ~values.isnan()[order]
    known &= known.cumsum(0, dtype=torch.int32) <= _MAX_RESIDUALS
    used = known.any(1)
    return order[used], values[order[used]].masked_fill(~known[used], torch.nan)


def fewest_known(values: Tensor) -> int:
    """The least number of values other than NaN that any column of a (rows, outputs) tensor has."""
    return int((~values.isnan()).sum(0).min())


def calibrate_sets(probabilities: Tensor, labels: Tensor) -> IntervalCalibration:
    """Calibrate a classifier's prediction sets on held-out rows."""
    return IntervalCalibration.of(1 - probabilities.double().gather(1, labels[:, None]))


def intervals_entry(calibration: IntervalCalibration | ErrorModel, rows: str) -> dict[str, Any]:
    """A checkpoint's entry. `rows` is the kind of rows that it was calibrated on."""
    return {**calibration.state_dict(), "rows": rows, "standardised": False}


def as_levels(levels: Any) -> list[float]:
    """A user's level of a quantile, or any sequence of them, as a checked list."""
    levels = as_list(levels.tolist() if hasattr(levels, "tolist") else levels)
    if not levels:
        raise KernwerkError("levels is empty. Give numbers between 0 and 1, such as [0.1,0.5,0.9].")
    return _as_floats(levels)


@validate_settings
def _as_floats(levels: list[Level]) -> list[float]:
    return [float(level) for level in levels]


def interval_ends(level: float) -> list[float]:
    """The levels of the two quantiles that bound an interval."""
    return [(1 - float(level)) / 2, (1 + float(level)) / 2]


def widest_interval(levels: list[float]) -> float:
    """The level of the interval that ends at the most extreme of these quantiles."""
    return max(abs(2 * level - 1) for level in levels)


def as_generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise KernwerkError(f"random_state is {random_state!r}. Give a whole number from 0 up.") from error
