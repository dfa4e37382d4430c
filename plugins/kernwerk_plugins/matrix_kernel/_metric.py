"""Learns the candidates' metrics, by climbing the marginal likelihood of a Gaussian process.

Each has a weight for each column (automatic relevance determination). The Laplacian kernel's also has one for
each stretch of a column, and the Matérn kernel's has a few directions. Each step sees one block of rows, so
its cost does not grow with the number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk_plugins.linalg import centre_gram
from kernwerk_plugins.matrix_kernel._candidates import (
    MANY_COLUMNS,
    Candidate,
    Kind,
    decay,
    interpolate,
    locate,
    matern_profile,
)
from kernwerk_plugins.matrix_kernel._dictionary import landmark_centroids, two_valued
from kernwerk_plugins.matrix_kernel._problem import RowWeights, thin
from kernwerk_plugins.matrix_kernel._targets import column_medians

# Each metric takes so many steps on blocks of so many rows. Powers of 2 would be slow to factor.
_STEPS, _BLOCK_ROWS = 10, 250
# Many rows pay for a step on a block of twice the size for every so many, up to so many steps.
_MANY_ROWS, _ROWS_PER_FINE_STEP, _MAX_FINE_STEPS = 1000, 400, 16
# On a GPU, the gradient of a block's distances holds a number for each pair of rows and column.
_MAX_DIFFERENCES = 1e8
# Adam's two decay rates, which suit so few steps.
_ADAM_DECAYS = (0.5, 0.9)
# The stretches of a column, and the rows that place their knots.
_STRETCHES, _KNOT_ROWS = 12, 2000
# The directions, and the standard deviation of their first entries.
_DIRECTIONS, _FIRST_DIRECTIONS = 2, 0.1
# A step in every column at once turns a direction the further the more columns there are, from so many on.
_FEW_COLUMNS = 4
# Each output's ratio of noise to signal: its start and its limits. A lower one would need float64.
_FIRST_METRIC_RIDGE, _METRIC_RIDGES = 0.3, (1e-4, 100.0)
# Outputs share a factorisation if their ratios lie within this factor.
_SHARED_RIDGES = 20.0


class _Pace(NamedTuple):
    """How one kind of parameter is learned. The values were chosen on simulations and on public tables."""

    #: Adam's step.
    rate: float
    #: A gradient below this, in nats, is little evidence, and moves a parameter less than a whole step.
    evidence: float
    #: The standard deviation of its prior.
    spread: float


# The Laplacian metric's log weights of the columns and of their stretches.
_WEIGHTS, _BUMPS = _Pace(0.6, 0.1, 3.0), _Pace(0.8, 1.0, 0.7)
# The Matérn metric's log weights, which are of squares, and its directions.
_SQUARES, _TURNS = _Pace(1.0, 0.1, 3.0), _Pace(0.3, 2.0, 0.5)


def prepare_metrics(candidates: Sequence[Candidate], x: Tensor) -> None:
    """Set what the standardised columns decide alone, and give each column a weight of 1."""
    _, laplacian, matern = candidates
    for candidate in candidates:
        candidate.scales = torch.ones_like(x[0], dtype=torch.float64)
    sample = thin(x, _KNOT_ROWS).double()
    # The spread is the mean distance from the median, which ties allow.
    matern.centres = column_medians(sample)
    spreads = (sample - matern.centres).abs().mean(0)
    matern.spreads = spreads.where(spreads > 0, 1)
    if laplacian.on_centroids:  # The knots would give away the values of single rows.
        x = sample = landmark_centroids(sample)
    laplacian.knots = x.amax(0).double().repeat(_STRETCHES + 1, 1)
    is_graded = ~two_valued(sample)
    laplacian.knots[0], laplacian.knots[1:-1, is_graded] = x.amin(0), _inner_knots(sample[:, is_graded])


def _inner_knots(x: Tensor) -> Tensor:
    """(knots, columns): quantiles, in which k equal values count as √k so that rare ones get knots too."""
    values = x.cpu().T.contiguous().sort().values  # CUDA has no deterministic cumulative sum.
    ties = torch.searchsorted(values, values, right=True) - torch.searchsorted(values, values)
    totals = ties.double().rsqrt().cumsum(1)
    places = torch.searchsorted(totals, totals[:, -1:] * torch.arange(1, _STRETCHES) / _STRETCHES)
    return values.gather(1, places).T.to(x.device)


def learn_metrics(
    candidates: Sequence[Candidate], x: Tensor, y: Tensor, logs: Tensor, weights: RowWeights, seed: int
) -> None:
    """Learn them in place, after `prepare_metrics`. y may hold NaN.

    The Laplacian metric follows `logs`, which is y with any skewed outputs as their logarithms. The Matérn
    metric does not, since a logarithm can give a smooth function a cusp.
    """
    _, laplacian, matern = candidates
    generator = torch.Generator().manual_seed(seed)
    cuts = _Cuts(x, laplacian.knots)
    point = _Likelihood(logs, weights, generator).climb(cuts, cuts.start())
    laplacian.scales, laplacian.heights = point[0].double().exp(), _sums(cuts.rises(point).double())
    # Among many idle columns, Matérn's kernel finds the others more surely from where Laplace's ended.
    axes, spreads = _Axes(matern.warp(x).float()), cuts.view(point, slice(_KNOT_ROWS)).std(0)
    point = _Likelihood(y, weights, generator).climb(axes, axes.start(spreads, generator))
    matern.scales, matern.directions = (point[0].double() / 2).exp(), point[1:].T.double()


def average_metrics(candidate: Candidate, learned: Sequence[Candidate]) -> None:
    """Give it the geometric mean of their weights, and the mean of the squared distances along directions."""

    def mean(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts).log().mean(0).exp()

    candidate.scales = mean([each.scales for each in learned])
    if candidate.kind == "laplacian":
        candidate.heights = _sums(mean([each.heights.diff(dim=0).clamp_min(0) for each in learned]))
    elif candidate.kind == "matern":
        parts = [each.directions * (each.scales / candidate.scales)[:, None] for each in learned]
        candidate.directions = torch.cat(parts, 1) / len(parts) ** 0.5


def _sums(rises: Tensor) -> Tensor:
    """The sums of the first 0, 1, ... rows. CUDA has no deterministic `cumsum`."""
    return rises.new_ones(len(rises) + 1, len(rises)).tril_(-1) @ rises


class _Cuts:
    """The Laplacian metric. A point has the columns' log weights, and below them their stretches'."""

    kind: Kind = "laplacian"

    def __init__(self, x: Tensor, knots: Tensor) -> None:
        self._below, shares = locate(x.double(), knots)
        self._shares, self.paces = shares.float(), [_WEIGHTS] + [_BUMPS] * _STRETCHES
        # At first, a column's function lies halfway between its values and their ranks.
        rises = knots.diff(dim=0).clamp_max(1).sqrt().float()
        spreads = interpolate(_sums(rises), self._below, self._shares).std(0)
        self._rises = rises / spreads.where(spreads > 0, 1)

    def start(self) -> Tensor:
        """Equal weights, under which the mean distance is 1/2."""
        point = self._rises.new_zeros(1 + _STRETCHES, self._rises.shape[1])
        some = self.view(point, slice(None, None, math.ceil(len(self._below) / 100)))
        point[0] = -math.log(2 * torch.pdist(some, 1).mean().item() or 1)
        return point

    def rises(self, point: Tensor) -> Tensor:
        return self._rises * point[1:].exp()

    def view(self, point: Tensor, rows: Tensor | slice) -> Tensor:
        return interpolate(_sums(self.rises(point) * point[0].exp()), self._below[rows], self._shares[rows])

    def gradient(self, point: Tensor, rows: Tensor, u: Tensor, slopes: Tensor) -> Tensor:
        """From the `slopes` in the rows' view u. A stretch lifts the rows above it, and in part its own."""
        below, rises = self._below[rows], self.rises(point) * point[0].exp()
        sums = _sums(torch.zeros_like(rises).scatter_add_(0, below, slopes))
        own = (sums[-1] - sums[1:]).scatter_add_(0, below, slopes * self._shares[rows]) * rises
        # The prior has long tails, since a few stretches hold a threshold. It is shared among a few blocks.
        prior = point[1:] / (_BUMPS.spread**2 + point[1:].square()) * max(len(rows) / len(self._below), 1 / 4)
        return torch.cat([own.sum(0, keepdim=True), own - prior])


class _Axes:
    """The Matérn metric. A point has the columns' log weights on their squares, and below them directions."""

    kind: Kind = "matern"

    def __init__(self, x: Tensor) -> None:
        self._x = x - x.mean(0)
        turns = _TURNS._replace(rate=_TURNS.rate * min(_FEW_COLUMNS / x.shape[1], 1) ** 0.5)
        self.paces = [_SQUARES] + [turns] * _DIRECTIONS

    def start(self, spreads: Tensor, generator: torch.Generator) -> Tensor:
        """A mean squared distance of 1, of which the columns share half evenly, and half by these `spreads`.

        From a smaller weight, a column with a curved effect could pass for noise, and never recover.
        """
        variances = self._x.var(0)
        parts = spreads.clamp_min(1e-6) * (variances > 0)
        logs = ((parts / parts.sum() + 1 / variances.count_nonzero()) / (4 * variances)).log()
        logs = logs.where(variances > 0, torch.nan)
        directions = _FIRST_DIRECTIONS * torch.randn(_DIRECTIONS, len(parts), generator=generator)
        return torch.cat([logs.where(~logs.isnan(), logs.nanmean()).nan_to_num()[None], directions.to(logs)])

    def view(self, point: Tensor, rows: Tensor) -> Tensor:
        u = self._x[rows] * (point[0] / 2).exp()
        return torch.cat([u, u @ point[1:].T], 1)

    def gradient(self, point: Tensor, rows: Tensor, u: Tensor, slopes: Tensor) -> Tensor:
        """From the `slopes` in the rows' view u."""
        width = point.shape[1]
        u, own, along = u[:, :width], slopes[:, :width], slopes[:, width:]
        weights = (u * own.addmm(along, point[1:])).sum(0, keepdim=True) / 2
        return torch.cat([weights, along.T @ u - point[1:] / _TURNS.spread**2])


class _Likelihood:
    """That of all rows' targets, which Adam sees in random blocks."""

    def __init__(self, y: Tensor, weights: RowWeights, generator: torch.Generator) -> None:
        y, self._generator = (y - weights.mean(y)).nan_to_num(), generator
        self._y, self._weights = (y / y.std(0).clamp_min(1e-12)).float(), RowWeights(weights.values.float())
        # Outputs that repeat each other must not count as independent evidence.
        sample = thin(self._y, 1000)
        repeats = (torch.linalg.multi_dot([sample, sample.T, sample]) * sample).sum(0) / len(sample) ** 2
        self._counts = 1 / repeats.clamp_min(1)

    def climb(self, metric: _Cuts | _Axes, point: Tensor) -> Tensor:
        """Go on from this point of the metric, whose first row has the columns' log weights."""
        count, most = len(self._y), max(math.isqrt(int(_MAX_DIFFERENCES / point.shape[1])), 32)
        fine = min(count // _ROWS_PER_FINE_STEP, _MAX_FINE_STEPS) if count > _MANY_ROWS else 0
        sizes = [min(_BLOCK_ROWS, most)] * _STEPS + [min(2 * _BLOCK_ROWS, most)] * fine
        rates, evidence, spreads = point.new_tensor(metric.paces).split(1, 1)
        ridges = torch.full_like(self._counts, _FIRST_METRIC_RIDGE)
        mean, square, rows = torch.zeros_like(point), torch.zeros_like(point), point[:0]
        for step, size in enumerate(sizes, 1):
            if len(rows) < count:
                rows = torch.randperm(count, generator=self._generator)[:size].to(point.device)
                block = _MetricBlock(self._y[rows], self._weights[rows], self._counts)
            u = metric.view(point, rows)
            slopes, ridges = block.gradient(metric.kind, u, ridges)
            gradient = metric.gradient(point, rows, u, slopes)
            gradient[0] -= (point[0] - point[0].mean()) / spreads[0] ** 2
            mean, square = (
                gradient.lerp(mean, _ADAM_DECAYS[0]),
                gradient.square().lerp(square, _ADAM_DECAYS[1]),
            )
            spread = (square / (1 - _ADAM_DECAYS[1] ** step)).sqrt() + evidence
            # The last steps are shorter, so that the noise of the blocks averages out.
            rate = min(1, 3 * (1 - (step - 1) / len(sizes))) / (1 - _ADAM_DECAYS[0] ** step)
            point = point.addcdiv(mean * rates, spread, value=rate)
        return point


class _MetricBlock:
    """The likelihood of a few rows' targets, each of which counts as much as its entry of `counts`."""

    def __init__(self, y: Tensor, weights: RowWeights, counts: Tensor) -> None:
        roots, self._total, self._counts = weights.roots, weights.values.sum(), counts
        self._y, self._unit, self._products = (
            roots * (y - weights.mean(y)),
            roots / roots.norm(),
            roots * roots.T,
        )
        # Kish's effective number, or rows of little weight would pass for rows that are fitted well.
        self._rows = (self._total.square() / weights.values.square().sum() - 1).clamp_min(1)

    def gradient(self, kind: Kind, u: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """Of the log likelihood in the rows u, at a bandwidth of 1 and these ridges; and likelier ridges."""
        if kind == "laplacian":
            return self._laplacian_gradient(u, ridges)
        gram, slope = matern_profile(_squared_distances(u * 5**0.5))
        pulls, ridges = self._pulls(gram, ridges)
        return _pull_on_squares(pulls.mul_(slope), u) * (5 / 3), ridges

    def _laplacian_gradient(self, u: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor]:
        # Between two values, |x − z| is (x − z)² over their gap. Such columns need only a matrix product.
        is_binary = None
        if u.shape[1] > MANY_COLUMNS and (found := two_valued(u)).sum() >= MANY_COLUMNS:
            is_binary, found[0] = found, False  # pdist needs a column.
        with torch.inference_mode(False), torch.enable_grad():
            x = (u if is_binary is None else u[:, ~is_binary]).clone().requires_grad_()
            distances, pairs = torch.pdist(x, 1), _upper_places(len(x), x.device)
        upper = u.new_zeros(len(x) ** 2).index_copy_(0, pairs, decay(distances.detach())).view(len(x), -1)
        gram = (upper + upper.T).fill_diagonal_(1)
        if is_binary is not None:
            levels = u[:, is_binary]
            roots = (levels.amax(0) - levels.amin(0)).clamp_min(1e-12).sqrt()
            levels = (levels - levels.mean(0)) / roots
            gram *= decay(_squared_distances(levels))
        pulls, ridges = self._pulls(gram, ridges)
        (slopes,) = torch.autograd.grad(distances, x, pulls.mul_(gram).flatten().index_select(0, pairs))
        if is_binary is None:
            return slopes, ridges
        every = torch.empty_like(u)
        every[:, ~is_binary], every[:, is_binary] = slopes, _pull_on_squares(pulls, levels) / roots
        return every, ridges

    def _pulls(self, gram: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """−2 times the gradient in the Gram matrix, with each output's likeliest signal; and the ridges.

        A Cholesky factor costs a fifth of the eigenvectors, but serves one ridge. So outputs with like
        ridges share theirs, and MacKay's update moves each towards its likeliest.
        """
        unit, y = self._unit, self._y
        gram = centre_gram(gram * self._products, unit, 0)
        variance = gram.trace() / self._total
        variance = variance.where(variance > 1e3 * torch.finfo(variance.dtype).eps, 2)
        logs = ridges.log()
        groups = ((logs - logs.min()) / math.log(_SHARED_RIDGES)).floor()
        members = (groups == groups.unique()[:, None]).to(y)
        shared = (members @ logs / members.sum(1)).exp()
        # An eigenvalue of 1 more keeps the intercept's direction from costing precision.
        matrices = torch.addmm(gram / variance, unit, unit.T).repeat(len(shared), 1, 1)
        matrices.diagonal(0, 1, 2).add_(shared[:, None])
        lower, failed = torch.linalg.cholesky_ex(matrices)
        if failed.any():  # Rounding has outweighed a ridge.
            return torch.zeros_like(gram), (10 * ridges).clamp_max(_METRIC_RIDGES[1])
        inverses = torch.cholesky_inverse(lower).mT.sub_(unit @ unit.T / (1 + shared[:, None, None]))

        solved, own = (inverses @ y * members[:, None]).sum(0), shared @ members
        sizes, noise = (solved * y).sum(0), own * solved.square().sum(0)
        used = (len(y) - 1 - shared * inverses.diagonal(0, 1, 2).sum(1)) @ members
        ratios = noise / (sizes - noise).clamp_min(0) * used / (self._rows - used).clamp_min(1e-3)
        # An output keeps half of its distance from the shared ridge, so that it can leave.
        ridges = ((own * ridges).sqrt() * ratios).nan_to_num(math.inf).clamp(*_METRIC_RIDGES)

        counts = self._counts * (sizes > 0)
        fitted = solved * (counts * self._rows / sizes.clamp_min(1e-12)).sqrt()
        pulls = torch.tensordot(members @ counts, inverses, 1).addmm_(fitted, fitted.T, alpha=-1)
        return pulls.mul_(self._products).div_(variance), ridges


def _squared_distances(x: Tensor) -> Tensor:
    squares = x.square().sum(1)
    return torch.addmm(squares + squares[:, None], x, x.T, alpha=-2).clamp_min_(0)


def _pull_on_squares(pulls: Tensor, x: Tensor) -> Tensor:
    """For each entry of x, the sum over the other rows z of their pull times x − z."""
    return pulls.sum(1, keepdim=True) * x - pulls @ x


@lru_cache(maxsize=4)
def _upper_places(size: int, device: torch.device) -> Tensor:
    """Where the results of `pdist` lie in a flattened square."""
    first, second = torch.triu_indices(size, size, 1, device=device)
    return first * size + second
