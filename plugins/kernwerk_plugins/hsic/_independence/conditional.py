"""The test of conditional independence: whether kernel features of x and y covary once `given` is removed.

With f and g for the features' residuals, the statistic is |Σ fᵢ⊗gᵢ|². Its null is that of random signs on the
rows, which allows for any variance that changes with `given`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, as_plain
from kernwerk.utils import permutation, warn
from kernwerk_plugins.hsic._backends.low_rank import BoundKernel
from kernwerk_plugins.hsic._independence.gamma import gamma_tail, simes
from kernwerk_plugins.hsic._independence.order import residuals_are_series
from kernwerk_plugins.hsic._independence.regression import ROUNDING, Basis, kernel_part
from kernwerk_plugins.hsic._independence.resampling import Features
from kernwerk_plugins.hsic._independence.sides import Side, scale_side
from kernwerk_plugins.hsic._statistic import resolve_kernels
from kernwerk_plugins.kernels import RBF

_MIN_ROWS = 20
# The features of one kernel, the products of features in one statistic, and the functions of `given` in them.
_RANK, _PRODUCTS, _PLACES = 32, 128, 12
# The leading features of each side, which tell the regression how more than the mean changes.
_REGRESSED = 3
# A column with so few values has no noise that adds to its mean.
_FEW_VALUES = 10
# A share of the mean size of the residuals. It keeps their logarithms from being wild near 0.
_LEAST_SCALE = 0.3
# The rows for a median bandwidth.
_MEDIAN_ROWS = 400
# What the regression leaves shifts the statistic by at most about so many standard errors, even if x and y
# follow the same function. From the second number on, the level is in doubt.
_BIAS, _HARMFUL_BIAS = 0.1, 1.0


class _View(NamedTuple):
    """A Gaussian kernel on one side."""

    #: On the median bandwidth.
    factor: float
    #: Whether it is on the values less their fitted mean. Given z, those tell what the values tell.
    of_residuals: bool = True


_WIDE, _MEDIAN, _NARROW, _RAW = _View(math.sqrt(6)), _View(1.0), _View(0.5), _View(0.4, of_residuals=False)
# The views of x and y, whether the dependence may change its sign with `given`, and the share of the level.
_SHARES = {
    (_MEDIAN, _MEDIAN, False): 0.1,
    (_WIDE, _WIDE, False): 0.5,
    (_NARROW, _WIDE, False): 0.075,
    (_WIDE, _NARROW, False): 0.075,
    (_RAW, _WIDE, False): 0.075,
    (_WIDE, _RAW, False): 0.075,
    (_WIDE, _WIDE, True): 0.1,
}


@torch.inference_mode(False)  # The regression takes a gradient.
@torch.no_grad()
def conditional_test(
    x: Side,
    y: Side,
    given: Side,
    kernels: Sequence[Kernel | None],
    rank: int | None,
    checks_order: bool,
    may_trim: bool = True,
) -> tuple[float, float, tuple[str, str]]:
    """The statistic, the p-value, and the scalings of x and y.

    With `may_trim`, the rows along a jump that the regression cannot follow are left out.
    """
    if (n := len(x.codes)) < _MIN_ROWS:
        raise KernwerkError(f"A test with given needs at least {_MIN_ROWS} rows, not {n}.")
    resolve_kernels(*kernels)  # Validates them.
    rank = rank or _RANK
    z, _, z_scaling = scale_side(given, None, regressed=True)
    if is_ranked := "ranks" in z_scaling:
        given = _with_sums(given, x, y)
        z = scale_side(given, None, regressed=True, ranked=True)[0]
    z = z.cpu().double()
    # On the ranks of heavy tails, values that follow them would rise too steeply to be fitted.
    x_rows, x_scaling = _rows_of(x, kernels[0], "x", rank, is_ranked)
    y_rows, y_scaling = _rows_of(y, kernels[1], "y", rank, is_ranked)

    basis = Basis.of(z, given.amounts.shape[1], (x_rows, y_rows))
    means = basis.fit((x_rows, y_rows))
    if may_trim and (at_edge := basis.near_an_edge(means)) is not None:
        kept = np.flatnonzero(~at_edge.numpy())
        x, y, given = (Side(side.amounts[kept], side.codes[kept]) for side in (x, y, given))
        return conditional_test(x, y, given, kernels, rank, checks_order, may_trim=False)
    if misses := basis.misses(means.residuals):
        basis = basis.finer()
        means = basis.fit((x_rows, y_rows))
        misses = basis.misses(means.residuals)
    f, g = map(_views_of, (x, y), kernels, (x_rows, y_rows), _evened(basis, means.residuals), [rank] * 2)
    if not (f[_MEDIAN].numel() and g[_MEDIAN].numel()):
        return 0.0, 1.0, (x_scaling, y_scaling)

    shapes = basis.fit([each[_MEDIAN][:, :_REGRESSED] for each in (f, g)])
    explained, left = basis.leading(means.variances + shapes.variances, _BIAS * math.sqrt(n), n // 2)
    f, g = ({view: _residuals(own, explained) for view, own in each.items()} for each in (f, g))
    if checks_order and residuals_are_series(
        x, y, _refilled(f[_WIDE], explained, 1), _refilled(g[_WIDE], explained, 2)
    ):
        raise KernwerkError(
            "Beyond what given explains, neighbouring rows are alike in both x and y, so the test would be "
            "wrong. Add the earlier values of a series, or each row's cluster, to given. If the rows are "
            "independent samples that are only sorted, set time_series=False."
        )
    if misses or left > _HARMFUL_BIAS * math.sqrt(n):
        warn(
            f"x and y depend on given in more detail than the test can follow with {n:,} rows, so the "
            "p-value may be too small."
        )

    places = _principal(kernel_part(z, torch.eye(z.shape[1], dtype=z.dtype), _RANK).values(z))[:, :_PLACES]
    p_values = [_p_value(f[a], g[b], places if local else None, explained) for a, b, local in _SHARES]
    statistic = (f[_MEDIAN].T @ g[_MEDIAN]).square().sum().item() / (n - 1) ** 2
    return (
        statistic,
        simes(np.array([p_values]), np.array([*_SHARES.values()])).item(),
        (x_scaling, y_scaling),
    )


def _rows_of(side: Side, kernel: Kernel | None, name: str, rank: int, ranked: bool) -> tuple[Tensor, str]:
    """The centred columns to regress, or a given kernel's features; and the name of the scaling."""
    rows, _, scaling = scale_side(side, kernel, regressed=True, ranked=ranked)
    if kernel is not None:
        return _features(kernel.ensure_fitted(rows), rows, name, rank), scaling
    return _centred(rows.cpu().double()), scaling


def _with_sums(given: Side, x: Side, y: Side) -> Side:
    """Ranks would hide a sum of heavy-tailed columns, so the sums that x and y follow become columns too."""
    columns = as_plain(given.amounts.double())
    targets = [column for side in (x, y) for column in as_plain(side.amounts.double()).T[:_REGRESSED]]
    sums = [_median_fit(columns, target) for target in targets if columns.shape[1] > 1]
    return Side(torch.from_numpy(np.column_stack([*sums, columns])), given.codes)


def _median_fit(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The linear fit with the least absolute error, by reweighted least squares."""
    columns, target = columns - np.median(columns, 0), target - np.median(target)
    design = np.c_[np.ones(len(target)), columns / np.abs(columns).mean(0).clip(1e-300)]
    fitted = np.zeros(len(target))
    for _ in range(10):
        errors = np.abs(target - fitted)
        roots = (errors + np.median(errors) / 10 + ROUNDING * errors.mean() + 1e-300) ** -0.5
        fitted = design @ np.linalg.lstsq(design * roots[:, None], target * roots, rcond=None)[0]
    return fitted


def _evened(basis: Basis, residuals: Sequence[Tensor]) -> list[Tensor]:
    """The residuals over their fitted scale, so that the noisiest rows do not drown the others."""
    logs = [_centred((each.abs() + _LEAST_SCALE * each.abs().mean(0) + 1e-100).log()) for each in residuals]
    rests = basis.fit(logs).residuals
    return [each * (rest - log).exp() for each, log, rest in zip(residuals, logs, rests, strict=True)]


def _views_of(
    side: Side, kernel: Kernel | None, rows: Tensor, residuals: Tensor, rank: int
) -> dict[_View, Tensor]:
    """Each view's (n, r) features. There are none if `given` determines the side."""
    views = {view for view, _, _ in _SHARES}
    varies = residuals.square().sum(0) > 100 * ROUNDING * rows.square().sum(0)
    if kernel is not None or not varies.any():
        return dict.fromkeys(views, rows[:, varies])
    # At the scale of the noise, a kernel sees more of it, and its features depend less on `given`.
    is_amount = torch.arange(rows.shape[1]) < side.amounts.shape[1]
    has_many = (torch.from_numpy(np.sort(rows.numpy(), 0)).diff(dim=0) != 0).sum(0) >= _FEW_VALUES
    noise = torch.where(is_amount & has_many, residuals / residuals.std(0), rows)
    points = {True: noise[:, varies], False: rows[:, varies]}
    step = math.ceil(len(rows) / _MEDIAN_ROWS)
    sigmas = {key: RBF().fit(own[::step]).sigma.item() for key, own in points.items()}
    return {
        view: _features(
            RBF(view.factor * sigmas[view.of_residuals]), points[view.of_residuals], "x or y", rank
        )
        for view in views
    }


def _features(kernel: Kernel, rows: Tensor, name: str, rank: int) -> Tensor:
    return _principal(torch.cat([*Features(BoundKernel(kernel, rows, name), rank)]).cpu())


def _centred(values: Tensor) -> Tensor:
    values = values - values[0]  # Makes constant columns exactly zero.
    return values - values.mean(0)


def _principal(features: Tensor) -> Tensor:
    """The principal components that carry any weight, the largest first."""
    features = _centred(features)
    sizes, axes = torch.linalg.eigh(features.T @ features)
    return features @ axes[:, sizes > 1e-6 * sizes.sum()].flip(1)


def _residuals(features: Tensor, explained: Tensor) -> Tensor:
    return _principal(features - explained @ (explained.T @ features))


def _refilled(residuals: Tensor, explained: Tensor, seed: int) -> Tensor:
    """The leading residuals, with noise in the directions removed. Their lack would look like a series."""
    leading = residuals[:, :_REGRESSED]
    shuffled = leading[permutation(len(leading), seed)] / math.sqrt(1 - explained.shape[1] / len(leading))
    return leading + explained @ (explained.T @ shuffled)


def _products(f: Tensor, g: Tensor) -> Tensor:
    """The columns of fᵢ⊗gᵢ that would be largest under independence. How the rows are paired has no say."""
    sizes = torch.outer(f.square().sum(0), g.square().sum(0)).flatten()
    largest = sizes.argsort(descending=True, stable=True)[:_PRODUCTS]
    largest = largest[sizes[largest] > 1e-4 * sizes.sum()]
    return f[:, largest // g.shape[1]] * g[:, largest % g.shape[1]]


def _p_value(f: Tensor, g: Tensor, places: Tensor | None, explained: Tensor) -> float:
    """The p-value of |Σ fᵢ⊗gᵢ⊗placesᵢ|², from three moments under random signs."""
    terms = _products(f, g) if places is None else _products(_products(f, g), places)
    if not terms.numel():
        return 1.0
    total = terms.sum(0).square().sum().item()
    # The share of each row's variance that the regression leaves.
    room = (1 - 1 / len(f) - explained.square().sum(1, keepdim=True)).clamp_min(1e-3)
    terms = terms / room.sqrt()
    # Rare events that happen not to coincide look less variable than they are. Fitted variances show that.
    seen = torch.stack([f.square().sum(1), g.square().sum(1)], 1) / room
    fitted = (seen.mean(0) + explained @ (explained.T @ seen)).clamp_min(0)
    weights = room[:, 0] if places is None else room[:, 0] * places.square().sum(1)
    total /= max((weights @ fitted.prod(1) / (weights @ seen.prod(1))).item(), 1)

    # Sums over distinct rows of products of hᵢⱼ = termsᵢ·termsⱼ, around a pair and around a triangle.
    moments, own = terms.T @ terms, terms.square().sum(1)
    pairs = (moments.square().sum() - own.square().sum()).item()
    paths = own @ torch.linalg.vecdot(terms @ moments, terms)
    triangles = ((moments @ moments * moments).sum() - 3 * paths + 2 * (own**3).sum()).item()
    mean = own.sum().item()
    if pairs <= ROUNDING * mean**2:
        return 1.0
    return float(gamma_tail(total, mean, 2 * pairs, 8 * triangles / (2 * pairs) ** 1.5))
