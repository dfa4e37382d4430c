"""From held-out residuals to a predictive distribution: its intervals, quantiles and draws."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kernwerk._arrays import pair_rows, paired_tensors
from kernwerk._data.pilot import as_labels, check_matrix
from kernwerk._errors import KernwerkError, KernwerkWarning, check_count, check_number
from kernwerk._prediction.centroids import MIN_STORED_ROWS
from kernwerk._prediction.limits import natural_limits
from kernwerk._prediction.neighbours import DistanceScale, Neighbours
from kernwerk._prediction.noise import GRID, Copula, Noise, blurred, widened
from kernwerk._prediction.smoothing import FeatureBasis, Folds, RowFeatures, degrees_of_freedom

# For each output. With this many, the coverage of a 90% interval has a standard error below 0.005.
MAX_RESIDUALS = 4096
# The ranks of the scores that are kept, with 1 for the largest: all up to 100, and then 1% apart.
_RANKS = torch.tensor(sorted({int(1.01**k) for k in range(int(math.log(MAX_RESIDUALS, 1.01)) + 1)}))
# In float64, (1 − 0.9) · 10 falls just short of 1.
_RANK_ATOL = 1e-9
# With fewer residuals, their scale, location and shape are taken to be the same everywhere.
_ROWS_TO_SMOOTH = 40
# With fewer labelled rows, a new site keeps the scale and the correlation of the training rows.
_ROWS_TO_RENEW = 100
# Keeps each float64 intermediate at about 8 MB.
_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class _Parts:
    """What a checkpoint stores. Format 3 has the first four."""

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


_KINDS = {
    "neighbours": Neighbours,
    "scale": DistanceScale,
    "basis": FeatureBasis,
    "noise": Noise,
    "copula": Copula,
}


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

    def __init__(self, _parts: _Parts) -> None:
        self._parts = _parts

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

        Returns:
            The calibration.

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
        residuals = check_matrix("residuals", residuals, None, None, allow_nan=True).to("cpu", torch.float64)
        count, outputs = residuals.shape
        if not outputs or residuals.isnan().all(0).any():
            raise KernwerkError("An output has no held-out residual to calibrate on. Hold out more rows.")
        rows, residuals = subsample(residuals)
        own = None
        if held_out_groups is not None:
            own = as_labels(held_out_groups, "held_out_groups", count).cpu()[rows]
        parts, distances = _Parts(*_ranked(residuals)), None
        if inputs is not None:
            inputs = check_matrix("inputs", inputs, count, None)
            training = inputs if training_inputs is None else training_inputs
            training, inputs = check_matrix("training_inputs", training, None, inputs.shape[1]), inputs[rows]
            groups = None if groups is None else as_labels(groups, "groups", len(training)).cpu()
            if training.numel() and len(training) >= MIN_STORED_ROWS:
                neighbours, distances, found = Neighbours.of(training, inputs, groups)
                scale = DistanceScale.of(distances, residuals.abs())
                scale = scale if groups is None else replace(scale, nearest=scale.typical)
                parts, own = replace(parts, neighbours=neighbours, scale=scale), found if own is None else own
        if predictions is not None:
            predictions = check_matrix("predictions", predictions, count, outputs, allow_nan=True).to(
                residuals
            )[rows]
            if (predictions.isnan() & ~residuals.isnan()).any():
                raise KernwerkError("predictions holds NaN where there is a residual. Give each its own.")
        if training_targets is not None:
            if predictions is None:
                raise KernwerkError("Natural limits need the held-out predictions. Pass predictions too.")
            targets = check_matrix("training_targets", training_targets, None, outputs, allow_nan=True).cpu()
            parts = replace(parts, limits=natural_limits(targets, predictions, residuals))
        return cls(_fitted(parts, residuals, predictions, inputs, distances, own))

    def _renewed(self, residuals: Tensor, targets: Tensor, inputs: Tensor | None) -> Self:
        """For a new site's rows. What they are too few to estimate is kept."""
        parts = self._parts
        if parts.limits is not None:
            crossed = torch.stack([(targets < parts.limits[0]).any(0), (targets > parts.limits[1]).any(0)])
            none = targets.new_tensor([[-torch.inf], [torch.inf]])
            parts = replace(parts, limits=parts.limits.where(~crossed, none))
        rows, residuals = subsample(residuals)
        predictions, inputs = targets[rows] - residuals, None if inputs is None else inputs[rows]
        distances = _distances(parts, inputs)
        if parts.scale is not None and distances is not None:
            residuals = residuals / parts.scale.beyond(distances)
        if (~residuals.isnan()).sum(0).min() >= _ROWS_TO_RENEW:
            return type(self)(_fitted(parts, residuals, predictions, inputs, distances, None))
        errors = residuals / _stretch(parts, distances)
        if parts.noise is not None:
            errors = errors / parts.noise.scales(_features(parts, predictions, inputs))
            parts = replace(parts, noise=parts.noise.only_scale())
        scores, counts = _ranked(errors)
        return type(self)(replace(parts, scores=scores, counts=counts))

    def _moved(self, shift: Tensor) -> Self:
        """For predictions that have all moved by the (outputs,) shift, and whose residuals stay the same."""
        if (basis := self._parts.basis) is None:
            return self
        return type(self)(replace(self._parts, basis=replace(basis, knots=basis.knots + shift[:, None])))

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

    def bounds(self, predictions: Tensor, inputs: Tensor | None, level: float = 0.9) -> tuple[Tensor, Tensor]:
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
        check_level("level", level)
        found = self.quantiles(predictions, inputs, [(1 - float(level)) / 2, (1 + float(level)) / 2])
        return found[:, 0], found[:, 1]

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
        levels = checked_levels("levels", levels)
        self._warn_unless_rows_for(widest(levels))
        wanted, order = torch.tensor(levels, dtype=torch.float64).sort()
        found = self._at(predictions, inputs, len(levels), lambda *_: wanted[None, :, None])
        # Rounding alone could make two of them cross.
        return found.cummax(1).values[:, order.argsort()]

    def sample(
        self,
        predictions: Tensor,
        inputs: Tensor | None,
        draws: int,
        random_state: Any = None,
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
        check_count("draws", draws)
        copula, random = self._parts.copula, generator_of(random_state)
        if copula is None and len(self._parts.counts) > 1:
            raise KernwerkError(
                "This checkpoint does not hold how the outputs' errors go together. To draw from it, repeat "
                "its train command with resume=true, or call calibrate."
            )

        def levels(rows: int, features: RowFeatures | None) -> Tensor:
            width = 1 if copula is None else sum(copula.loadings.shape)
            normal = torch.from_numpy(random.standard_normal((rows, draws, width)))
            if copula is not None:
                normal = copula.draw(normal[:, 0, :0] if features is None else features.shared, normal)
            return torch.special.ndtr(normal.clamp(-6, 6))

        return self._at(predictions, inputs, draws, levels)

    def _at(
        self,
        predictions: Tensor,
        inputs: Tensor | None,
        width: int,
        levels: Callable[[int, RowFeatures | None], Tensor],
    ) -> Tensor:
        """(n, width, outputs): the quantile function, at the levels that are given for each chunk of rows."""
        parts, outputs = self._parts, len(self._parts.counts)
        predictions, inputs = paired_tensors(
            predictions=predictions, inputs=None if parts.neighbours is None else inputs
        )
        given = check_matrix("predictions", predictions, None, outputs)
        if parts.neighbours is not None and inputs is not None:
            inputs = check_matrix("inputs", inputs, len(given), parts.neighbours.columns)
        elif parts.neighbours is not None:
            raise KernwerkError("These intervals depend on the inputs. Pass the rows' inputs too.")
        result = torch.empty(
            len(given), width, outputs, dtype=torch.promote_types(given.dtype, torch.float32)
        )
        size = max(_CHUNK_VALUES // max(outputs * (width + len(GRID)), 256), 1)
        for start in range(0, len(given), size):
            rows = slice(start, start + size)
            centres = given[rows].to("cpu", torch.float64)
            own = None if parts.neighbours is None or inputs is None else inputs[rows]
            features = None if parts.basis is None else _features(parts, centres, own)
            found = self._residuals(levels(len(centres), features), features, _distances(parts, own))
            found = centres[:, None] + found
            if not found.isfinite().all():
                raise KernwerkError("An interval is infinitely wide. Check the rows for extreme values.")
            result[rows] = found if parts.limits is None else found.clamp(*parts.limits)
        return result.to(given.device)

    def _residuals(self, levels: Tensor, features: RowFeatures | None, distances: Tensor | None) -> Tensor:
        parts = self._parts
        levels = torch.cat([torch.full_like(levels[:, :1], 0.5), levels], 1)
        found = (levels - 0.5).sign() * self._sizes((2 * levels - 1).abs().round(decimals=14))
        if parts.noise is not None and features is not None:
            found = parts.noise.quantiles(features, torch.special.ndtri(levels), found)
        median, found = found[:, :1], found[:, 1:]
        if parts.scale is None or distances is None:
            return found
        # Far away, only the width goes on growing: the median stays where the held-out rows put it.
        found = median + (found - median) * parts.scale.beyond(distances)[:, None]
        return found * parts.scale.within(distances)[:, None]

    def _sizes(self, shares: Tensor) -> Tensor:
        """The ⌈(n + 1)·share⌉-th smallest size of each output's n errors."""
        scores, counts = self._parts.scores, self._parts.counts.double()
        ranks = ((counts + 1) * (1 - shares) + _RANK_ATOL).floor().minimum(counts).long()
        # A rank that was not kept takes the next larger score.
        kept = torch.searchsorted(_RANKS, ranks.clamp_min(1).contiguous(), right=True) - 1
        sizes = scores[kept, torch.arange(len(counts))]
        return torch.where(ranks > 0, sizes, sizes * -(-shares).log1p() / counts.log1p())

    def _has_rows_for(self, level: float) -> bool:
        return bool((int(self._parts.counts.min()) + 1) * (1 - level) + _RANK_ATOL >= 1)

    def _warn_unless_rows_for(self, level: float) -> None:
        if self._has_rows_for(level):
            return
        fewest, needed = int(self._parts.counts.min()), math.ceil((1 - _RANK_ATOL) / (1 - level)) - 1
        advice = "Lower the level" + ", or hold out more rows" * (needed <= MAX_RESIDUALS)
        message = (
            f"{100 * level:.10g}% intervals need {needed:,} held-out rows, and these were calibrated on "
            f"{fewest:,}. They are extrapolated, and may cover as little as "
            f"{math.floor(100 * fewest / (fewest + 1))}%. {advice}."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=4)

    def state_dict(self) -> dict[str, Any]:
        """Convert to tensors and primitives, for a checkpoint.

        Returns:
            Under 1 MB, and 13 kB for each output. It holds means of five or more rows, but no single row.
        """
        return {name: part for name, part in asdict(self._parts).items() if part is not None}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild a calibration.

        Args:
            state: What `state_dict` returned.

        Returns:
            The calibration.
        """
        found = {name: kind(**state[name]) for name, kind in _KINDS.items() if name in state}
        return cls(_Parts(state["scores"], state["counts"], limits=state.get("limits"), **found))


def _fitted(
    parts: _Parts,
    residuals: Tensor,
    predictions: Tensor | None,
    inputs: Tensor | None,
    distances: Tensor | None,
    groups: Tensor | None,
) -> _Parts:
    """With all that depends on the residuals, but for the distance's exponents and the limits."""
    folds, stretch = Folds.of(residuals, groups), _stretch(parts, distances)
    errors, shared, noise = residuals / stretch, residuals[:, :0], None
    if predictions is not None and len(residuals) >= _ROWS_TO_SMOOTH:
        predictions = blurred(predictions, residuals)
        parts = replace(
            parts, basis=FeatureBasis.of(predictions, _coordinates(parts, inputs, len(residuals)))
        )
        features = _features(parts, predictions, inputs)
        (noise, errors), shared = Noise.of(features, residuals, stretch, folds), features.shared
    scores, counts = _ranked(errors)
    if groups is not None:
        freedom = degrees_of_freedom(errors, folds.groups)
        tails = (_RANKS[: len(scores), None].double() / (counts + 1)).clamp_max(0.99) / 2
        scores = scores * _student_over_normal(tails, freedom)
        if noise is not None:
            tails = torch.special.ndtr(-GRID.abs()).clamp_max(0.495)
            factors = _student_over_normal(tails, freedom[:, None, None])
            noise = replace(noise, tables=widened(noise.tables, factors))
    copula = Copula.of(errors, shared, folds) if errors.shape[1] > 1 else None
    return replace(parts, scores=scores, counts=counts, noise=noise, copula=copula)


def _student_over_normal(tails: Tensor, freedom: Tensor) -> Tensor:
    """How much wider a quantile must be if its scale was estimated from few groups."""
    from scipy.special import stdtrit

    return torch.from_numpy(stdtrit(freedom.numpy(), tails.numpy())) / torch.special.ndtri(tails)


def _ranked(errors: Tensor) -> tuple[Tensor, Tensor]:
    counts = (~errors.isnan()).sum(0)
    descending = errors.abs().nan_to_num().sort(0, descending=True).values
    return descending[_RANKS[counts.max() >= _RANKS] - 1], counts


def _distances(parts: _Parts, inputs: Tensor | None) -> Tensor | None:
    return None if parts.neighbours is None or inputs is None else parts.neighbours.distances(inputs)


def _stretch(parts: _Parts, distances: Tensor | None) -> Tensor:
    return torch.ones(()) if parts.scale is None or distances is None else parts.scale.within(distances)


def _coordinates(parts: _Parts, inputs: Tensor | None, rows: int) -> Tensor:
    if parts.neighbours is None or inputs is None:
        return torch.zeros(rows, 0, dtype=torch.float64)
    return parts.neighbours.coordinates(inputs)


def _features(parts: _Parts, predictions: Tensor, inputs: Tensor | None) -> RowFeatures:
    assert parts.basis is not None
    return parts.basis(predictions, _coordinates(parts, inputs, len(predictions)))


def set_calibration(probabilities: Tensor, labels: Tensor) -> IntervalCalibration:
    return IntervalCalibration.of(1 - probabilities.double().gather(1, labels[:, None]))


def check_level(name: str, level: Any) -> None:
    check_number(name, level, lambda value: 0 < value < 1, "between 0 and 1, such as 0.9")


def checked_levels(name: str, levels: Any) -> list[float]:
    """Of a number, or of any sequence of them."""
    found = levels.tolist() if hasattr(levels, "tolist") else levels
    found = [*found] if isinstance(found, Iterable) and not isinstance(found, str) else [found]
    if not found:
        raise KernwerkError(f"{name} is empty. Give numbers between 0 and 1, such as [0.1,0.5,0.9].")
    for level in found:
        check_level(f"One of the {name}", level)
    return [float(level) for level in found]


def widest(levels: list[float]) -> float:
    """The level of the interval that ends at the most extreme of these quantiles."""
    return max(abs(2 * level - 1) for level in levels)


def generator_of(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise KernwerkError(f"random_state is {random_state!r}. Give a whole number from 0 up.") from error


def subsample(values: Tensor) -> tuple[Tensor, Tensor]:
    """Random rows, and their (rows, outputs) values with NaN beyond `MAX_RESIDUALS` for each output."""
    if len(values) <= MAX_RESIDUALS:
        return torch.arange(len(values)), values
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
    known = ~values.isnan()[order]
    known &= known.cumsum(0, dtype=torch.int32) <= MAX_RESIDUALS
    used = known.any(1)
    return order[used], values[order[used]].masked_fill(~known[used], torch.nan)
