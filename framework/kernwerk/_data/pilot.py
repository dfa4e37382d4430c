"""A rough ridge regression that looks at the data before a model does, and the mistyped targets it finds."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkWarning

# A pilot is fitted to no more rows and columns, and applied to chunks of so many values.
_MAX_ROWS, _MAX_COLUMNS, _CHUNK_VALUES = 1000, 256, 2**18
_RIDGES_PER_ROW = torch.logspace(-8, 2, 21, dtype=torch.float64)
_LANDMARKS, _MAX_OUTPUTS = 32, 16
# A pilot with a larger share of the degrees of freedom would learn a dependence among the rows by heart.
_PILOT_SHARE = 0.1
#: Residuals that depend on each other correlate this much, and by so many standard errors. Less hardly
#: flatters a random split.
MIN_CORRELATION, MIN_Z = 0.25, 4.0

# Fewer rows cannot show what a usual error is.
_MIN_ROWS = 20
# A typical error is that of a normal distribution with the same 80% quantile.
_QUANTILE, _NORMAL_QUANTILE = 0.8, 1.28
# A mistake lies so many typical errors off. Up to so many together hold over half the squared error.
_MISTAKE, _MAX_MISTAKES = 15.0, 3
# The next errors show how long the tail is. It must make the gap up to the mistakes less likely than this.
_TAIL_ROWS, _MAX_CHANCE = 15, 0.003
# In standard deviations: a row with an input so far out may well have such a target.
_FAR_INPUT = 6.0
# A true value lies within so many typical errors of its prediction.
_NEAR = 4.0
# Where no slip explains a value, it is taken for a true event up to so many typical errors.
_EVENT = 30.0
# Amounts are erratic if their errors are skewed, and typically this share of their mean.
_ERRATIC = 0.4
# Float32 keeps the last digit of a value of fewer steps.
_EXACT_STEPS = 1e6
# In standard errors of a normal sample's skewness.
CLEAR_SKEW = 3.0


@dataclass(frozen=True)
class Pilot:
    """Ridge regression on a sample of the rows. It sees a missing target as the mean."""

    rows: Tensor
    #: The sample's standardised features are left·diag(values)·right.
    left: Tensor
    values: Tensor
    right: Tensor
    inputs: Tensor
    features: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, inputs: Tensor, extra: Callable[[Tensor], Tensor] | None = None) -> Self:
        """`extra` makes further features from standardised rows."""
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(len(inputs), generator=generator)[:_MAX_ROWS]
        scaler, width = Scaler.of(inputs[rows]), inputs.shape[1]
        sketch = torch.randn(width * (width > _MAX_COLUMNS), _MAX_COLUMNS, generator=generator).double()

        def raw(x: Tensor) -> Tensor:
            linear = scaler.apply(x, torch.float64)
            linear = linear @ sketch / width**0.5 if len(sketch) else linear
            return linear if extra is None else torch.cat([linear, extra(x)], 1)

        mean = (sample := raw(inputs[rows])).mean(0)
        squares, axes = torch.linalg.eigh((sample - mean).T @ (sample - mean))
        kept = squares > 1e-10 * squares[-1]
        values, axes = squares[kept].sqrt(), axes[:, kept]
        return cls(rows, (sample - mean) @ axes / values, values, axes.T, inputs, lambda x: raw(x) - mean)

    def held_out(self, targets: Tensor, share: float = 1.0) -> tuple[Tensor, Tensor]:
        """The sampled rows' leave-one-out predictions of their (rows, outputs) targets, and the coefficients.

        The fit may use `share` of the sample's degrees of freedom.
        """
        mean, count = targets.nanmean(0).nan_to_num(), len(targets)
        y = (targets - mean).nan_to_num()
        gains = 1 / (1 + count * _RIDGES_PER_ROW[:, None] / self.values.square())
        gains = gains[(gains.sum(1) <= share * count) | (_RIDGES_PER_ROW[-1] == _RIDGES_PER_ROW)]
        loadings, slack = self.left.T @ y, (1 - 1 / count - gains @ self.left.square().T).clamp_min(1e-9)

        def left_out(place: int) -> Tensor:
            return (y - self.left @ (gains[place, :, None] * loadings)) / slack[place, :, None]

        best = min(range(len(gains)), key=lambda k: left_out(k).abs().mean(0).clamp_min(1e-30).log().sum())
        return mean + y - left_out(best), self.right.T @ (loadings * (gains[best] / self.values)[:, None])

    def residuals(self, targets: Tensor, fitted_to: Tensor | None = None, share: float = 1.0) -> Tensor:
        """(n, outputs), of all rows. `fitted_to` replaces the sampled rows' targets in the fit."""
        y = targets[self.rows].double() if fitted_to is None else fitted_to
        own, weights = self.held_out(y, share)
        predictions = torch.empty_like(targets, dtype=torch.float64)
        if len(y) < len(targets):
            parts = self.inputs.split(max(_CHUNK_VALUES // (self.inputs.shape[1] + _LANDMARKS), 1))
            predictions = (
                torch.cat([self.features(part) @ weights for part in parts]) + y.nanmean(0).nan_to_num()
            )
        return targets - predictions.index_copy_(0, self.rows, own)


def _hinges(values: Tensor, knots: int) -> Callable[[Tensor], Tensor]:
    """A basis for piecewise linear functions of each of the (n, k) columns, with knots at quantiles."""
    sample = values[:: math.ceil(len(values) / _MAX_ROWS)].double()
    places = sample.quantile(torch.linspace(0, 1, knots + 2, dtype=torch.float64)[1:-1], 0)
    scales = Scaler.of(sample).scale
    return lambda x: ((x.double()[:, None] - places) / scales).clamp_min(0).flatten(1)


def as_numbers(targets: Tensor) -> Tensor:
    """Up to a few standardised outputs, with long tails drawn in. Classes are one-hot."""
    y = functional.one_hot(targets) if targets.ndim == 1 else targets
    y = y[:, :: math.ceil(y.shape[1] / _MAX_OUTPUTS)].double()
    y = y - y.nanmean(0)
    return (y / y.square().nanmean(0).sqrt().clamp_min(1e-300)).clamp(-10, 10)


def plain_residuals(x: Tensor, y: Tensor, curved: Sequence[int] = (), knots: int = 0) -> Tensor:
    basis = _hinges(x[:, curved], knots) if curved and knots else None
    pilot = Pilot.of(x, basis and (lambda rows: basis(rows[:, curved])))
    return pilot.residuals(y, share=_PILOT_SHARE + len(curved) * knots / len(pilot.rows)).nan_to_num()


def unit_scores(residuals: Tensor, groups: Tensor | None) -> Tensor:
    """Centred within a few named groups, which new rows will share, and of unit size without outliers."""
    for _ in range(2):
        residuals = residuals - (
            residuals.mean(0) if groups is None else label_means(residuals, groups)[groups]
        )
        residuals = (residuals / residuals.square().mean(0).sqrt().clamp_min(1e-6)).clamp(-3, 3)
    return residuals


def label_sums(values: Tensor, labels: Tensor) -> Tensor:
    return values.new_zeros(len(labels.bincount()), values.shape[1]).index_add_(0, labels, values)


def label_means(values: Tensor, labels: Tensor) -> Tensor:
    return label_sums(values, labels) / labels.bincount()[:, None]


def clip_mistyped(inputs: Tensor, targets: Tensor, names: Sequence[str]) -> Tensor:
    """Replace the few targets that would ruin a fit, such as one with a misplaced decimal point, and warn.

    Such a value lies far from what the other rows predict, holds most of the squared error, and is far beyond
    where the tail of the other errors ends. A true long tail fails the last test, and is left alone. So is a
    value that no slip explains, and that may be a rare event.

    Args:
        inputs: (n, d), on the CPU.
        targets: (n, outputs), in their own units, with NaN where one is missing.
        names: The outputs' names, for the warning.

    Returns:
        The targets, with each mistake replaced by what the other rows predict. Without any, the same tensor.
    """
    if len(targets) < _MIN_ROWS or not inputs.shape[1]:
        return targets
    y, pilot = targets.double(), Pilot.of(inputs, _bumps(inputs))
    # The fit must not see a mistake at its full size, or its neighbours would look wrong too.
    sample = y[pilot.rows]
    residuals = deviations = sample - sample.nanmedian(0).values
    for is_last in (False, True):
        limit = _largest(residuals, _MAX_MISTAKES + 1)[0][-1]
        tamed = sample - residuals + residuals.clamp(-limit, limit)
        residuals = pilot.residuals(y, fitted_to=tamed) if is_last else sample - pilot.held_out(tamed)[0]
    sizes, rows = _largest(residuals, _MAX_MISTAKES + _TAIL_ROWS + 1)
    typical = residuals[pilot.rows].abs().nanquantile(_QUANTILE, 0) / _NORMAL_QUANTILE
    # Where most targets are equal, the others are events and no errors.
    varies = deviations.abs().nanquantile(_QUANTILE, 0) > 0
    total, is_wrong = residuals.square().nansum(0), torch.zeros_like(y, dtype=torch.bool)
    for count in range(1, _MAX_MISTAKES + 1):
        tail = sizes[count : count + _TAIL_ROWS + 1].log()
        # Hill's estimate of the tail's index, under which the logarithm of the gap is exponential.
        gap = count * (sizes[count - 1] / sizes[count]).log() / (tail[:-1].mean(0) - tail[-1])
        found = varies & ((1 + gap / _TAIL_ROWS) ** -_TAIL_ROWS < _MAX_CHANCE)
        found &= sizes[count - 1] > (_MISTAKE * typical).maximum(1e-6 * sample.abs().nanmedian(0).values)
        found &= 2 * sizes[:count].square().sum(0) > total
        if count > 1 and found.any():  # Several such values bear each other out, unless each is a slip.
            given, off = y.gather(0, rows[:count]), residuals.gather(0, rows[:count])
            found &= _is_slip(given, given - off, typical, sample).all(0)
        is_wrong[rows[:count, found], found.nonzero().T] = True
    if not is_wrong.any():
        return targets
    copies = row_keys(torch.cat([inputs, y.nan_to_num()], 1)).unique(return_inverse=True)[1]
    if copies.max() < len(y) - 1:
        # A row's copy foretells it exactly, which would make any ordinary error look huge.
        first = one_of_each(copies)
        return clip_mistyped(inputs[first], targets[first], names)[copies]
    suspects = is_wrong.any(1).nonzero()[:, 0]
    is_far, is_edge = _lie_outside(inputs, suspects)
    is_wrong[suspects] &= ~is_far[:, None]
    is_slip = _is_slip(y[suspects], (y - residuals)[suspects], typical, sample)
    # At the edge of the inputs, a value may be where a step or a steep rise begins.
    is_event = _may_be_event(y, residuals, is_wrong, typical)[suspects] | is_edge[:, None]
    is_kept = torch.zeros_like(is_wrong).index_copy_(0, suspects, is_wrong[suspects] & is_event & ~is_slip)
    is_wrong &= ~is_kept
    _warn_of(
        y,
        is_kept,
        names,
        "Kept as a rare event: {}. No other target lies nearly so far from what the other rows predict, so "
        "it weighs heavily in the fit. If it is a mistake, correct it.",
    )
    _warn_of(
        y,
        is_wrong,
        names,
        "Taken for a typing mistake: {}. No other target lies nearly so far from what the other rows "
        "predict, so the fit uses that prediction in its place. If it is right, switch off fix_typos (on the "
        "command line, data.fix_typos=false).",
    )
    if not is_wrong.any():
        return targets
    return torch.where(is_wrong, y - residuals, y).to(targets.dtype if targets.is_floating_point() else y)


def _warn_of(targets: Tensor, chosen: Tensor, names: Sequence[str], message: str) -> None:
    if cells := [f"{targets[row, k]:.6g} in {names[k]!r}" for row, k in chosen.nonzero().tolist()]:
        more = f" and {len(cells) - _MAX_MISTAKES} more" * (len(cells) > _MAX_MISTAKES)
        warnings.warn(message.format(", ".join(cells[:_MAX_MISTAKES]) + more), KernwerkWarning, stacklevel=3)


def skew_score(values: Tensor) -> Tensor:
    """The skewness down the rows, in standard errors of a normal sample's. NaN is left out."""
    centred, count = values - values.nanmean(0), (~values.isnan()).sum(0)
    return centred.pow(3).nanmean(0) / centred.square().nanmean(0) ** 1.5 * (count / 6) ** 0.5


def _may_be_event(targets: Tensor, residuals: Tensor, is_suspect: Tensor, typical: Tensor) -> Tensor:
    """Erratic amounts, such as claims, have events up to the size of all the others together."""
    others = targets.masked_fill(is_suspect, torch.nan)
    is_skewed = skew_score(residuals.masked_fill(is_suspect, torch.nan)) > CLEAR_SKEW
    is_amount = is_skewed & ~(others < 0).any(0) & (typical > _ERRATIC * others.nanmean(0))
    return (residuals.abs() < _EVENT * typical) | (is_amount & (residuals > 0) & (targets < others.nansum(0)))


def row_keys(rows: Tensor) -> Tensor:
    """A 64-bit hash of each row, which is the same for rows that are equal in float32."""
    factors = torch.randint(2**62, rows.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 + 1
    parts = rows.split(max(_CHUNK_VALUES // rows.shape[1], 1))
    # Adding 0 turns −0 into 0.
    bits = ((part.to("cpu", torch.float32) + 0.0).view(torch.int32) for part in parts)
    return torch.cat([(part * factors).sum(1) for part in bits])


def one_of_each(labels: Tensor) -> Tensor:
    """The first row with each of the labels from 0 up."""
    first = labels.new_full((int(labels.max()) + 1,), len(labels))
    return first.scatter_reduce_(0, labels, torch.arange(len(labels)), "amin")


def _largest(residuals: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return tuple(residuals.abs().nan_to_num().topk(count, 0))  # type: ignore[return-value]


def _bumps(inputs: Tensor) -> Callable[[Tensor], Tensor]:
    """Gaussian kernel features, so that a curve in the data is not taken for noise."""
    sample = inputs[:: math.ceil(len(inputs) / _MAX_ROWS)]
    scaler, width = Scaler.of(sample), inputs.shape[1]
    landmarks = scaler.apply(sample[:: math.ceil(len(sample) / _LANDMARKS)], torch.float64)
    return lambda x: (torch.cdist(scaler.apply(x, torch.float64), landmarks).square() / -width).exp()


def _is_slip(given: Tensor, predicted: Tensor, typical: Tensor, sample: Tensor) -> Tensor:
    """Whether the digits are all nines, or moving the decimal point gives a usual value beyond chance.

    Near 0, some place of the point suits any digits. There the value must end in more zeros than the others.
    """
    factors = 10.0 ** torch.arange(-6, 7, dtype=torch.float64)
    moved = given[..., None] * factors
    is_usual = (moved - predicted[..., None]).abs() < _NEAR * typical[:, None]
    is_sharp = predicted.abs() > _MAX_MISTAKES * typical
    # Each output's last digit: the largest power of ten of which nearly all its values are multiples.
    is_on_grid = torch.stack(
        [_is_multiple(sample.nan_to_num(), f).double().mean(0) > 0.95 for f in factors], 1
    )
    last = (factors * is_on_grid).amax(1)[:, None]
    least = sample.abs().where(sample != 0, torch.nan).nanquantile(0.05, 0)[:, None]
    has_zeros = _is_multiple(moved, last) & (factors < 1) & (least <= moved.abs())
    # A round sum is as likely to be true.
    has_zeros &= ~_is_multiple(moved, 100 * last) & (moved.abs() < _EXACT_STEPS * last)
    return (is_usual & (is_sharp[..., None] | has_zeros)).any(-1) | torch.isin(given.abs() + 1, factors[-5:])


def _is_multiple(values: Tensor, unit: Tensor) -> Tensor:
    """As far as float32 tells."""
    return (values - (values / unit).round() * unit).abs() <= 1e-7 * values.abs()


def _lie_outside(inputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a row has an input far beyond those of the others, and whether one is beyond them at all."""
    others = inputs[torch.ones(len(inputs), dtype=torch.bool).index_fill_(0, rows, False)].double()
    (low, high), own = others.aminmax(dim=0), inputs[rows].double()
    beyond = (own < low) | (own > high)
    return (beyond & ((own - others.mean(0)).abs() > _FAR_INPUT * others.std(0))).any(1), beyond.any(1)
