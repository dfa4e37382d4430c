"""Learns a metric: a weight for each column in a kernel's distance (automatic relevance determination).

It climbs the marginal likelihood of a Gaussian process. Each step sees one block of rows, so its cost does
not grow with the number of rows.
"""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from kernwerk_plugins.linalg import centre_gram
from kernwerk_plugins.matrix_kernel._dictionary import two_valued
from kernwerk_plugins.matrix_kernel._expansion import MANY_COLUMNS, Kind, decay, matern_profile
from kernwerk_plugins.matrix_kernel._problem import RowWeights, thin

# The rows of each step's block. Many rows can pay for a finer metric. Powers of 2 would be slow to factor.
_COARSE_METRIC, _FINE_METRIC, _MANY_ROWS = [250] * 14, [250] * 16 + [500] * 16, 2000
# On a GPU, the gradient of a block's distances holds a number for each pair of rows and column.
_MAX_DIFFERENCES = 1e8
# Adam's step in the logarithms of the weights, and its two decay rates, which suit so few steps.
_ADAM_RATE, _ADAM_DECAYS = 0.45, (0.5, 0.9)
# A gradient below this, in nats, is no evidence, and moves a weight less than a whole step.
_MIN_GRADIENT = 0.1
# The logarithms have a normal prior about their mean, with this standard deviation.
_PRIOR_SPREAD = 2.0
# Each output's ratio of noise to signal: its start and its limits. A lower one would need float64.
_FIRST_METRIC_RIDGE, _METRIC_RIDGES = 0.3, (1e-4, 100.0)
# Outputs share a factorisation if their ratios lie within this factor.
_SHARED_RIDGES = 20.0


def learn_scales(kind: Kind, x: Tensor, y: Tensor, weights: RowWeights, seed: int) -> Tensor:
    """(columns,): what to multiply x by, for a kernel of bandwidth 1. y may hold NaN."""
    sizes = _FINE_METRIC if len(x) > _MANY_ROWS else _COARSE_METRIC
    most = max(math.isqrt(int(_MAX_DIFFERENCES / x.shape[1])), 32)
    generator = torch.Generator().manual_seed(seed)
    y = (y - weights.mean(y)).nan_to_num()
    y = y / y.std(0).clamp_min(1e-12)
    # Outputs that repeat each other must not count as independent evidence.
    sample = thin(y, 1000)
    repeats = (torch.linalg.multi_dot([sample, sample.T, sample]) * sample).sum(0) / len(sample) ** 2
    counts = 1 / repeats.clamp_min(1).float()

    def draw(size: int) -> _MetricBlock:
        rows = torch.randperm(len(x), generator=generator)[: min(size, most)].to(x.device)
        return _MetricBlock(kind, x[rows].float(), y[rows].float(), RowWeights(weights.values[rows].float()))

    block, ridges = draw(sizes[0]), torch.full_like(counts, _FIRST_METRIC_RIDGE)
    logs = x.new_full(x.shape[1:], -math.log(2 * block.mean_distance() or 1), dtype=torch.float32)
    mean, square = torch.zeros_like(logs), torch.zeros_like(logs)
    for step, size in enumerate(sizes, 1):
        block = draw(size) if step > 1 and len(x) > min(size, most) else block
        gradient, ridges = block.gradient(logs.exp(), ridges, counts)
        gradient = gradient - (logs - logs.mean()) / _PRIOR_SPREAD**2
        mean, square = gradient.lerp(mean, _ADAM_DECAYS[0]), gradient.square().lerp(square, _ADAM_DECAYS[1])
        spread = (square / (1 - _ADAM_DECAYS[1] ** step)).sqrt() + _MIN_GRADIENT
        # The last steps are shorter, so that the noise of the blocks averages out.
        rate = _ADAM_RATE * min(1, 3 * (1 - (step - 1) / len(sizes)))
        logs = logs.addcdiv(mean, spread, value=rate / (1 - _ADAM_DECAYS[0] ** step))
    return (logs.double() / (1 if kind == "laplacian" else 2)).exp()


class _MetricBlock:
    """The distance is Σ wⱼ·|xⱼ − zⱼ| for the Laplacian kernel, and Σ wⱼ·(xⱼ − zⱼ)² for Matérn's."""

    def __init__(self, kind: Kind, x: Tensor, y: Tensor, weights: RowWeights) -> None:
        self._kind, self._x, roots = kind, x - x.mean(0), weights.roots
        self._y, self._unit, self._total = (
            roots * (y - weights.mean(y)),
            roots / roots.norm(),
            roots.square().sum(),
        )
        self._products = roots * roots.T
        #: Between two values, |x − z| is (x − z)² over their gap. Such columns need only a matrix product.
        self._gaps = None
        if kind == "laplacian" and (is_binary := two_valued(x)).sum() >= MANY_COLUMNS:
            is_binary[0] = False  # pdist needs a column.
            self._binary, self._others = is_binary.nonzero()[:, 0], (~is_binary).nonzero()[:, 0]
            self._gaps = (x.amax(0) - x.amin(0))[self._binary].clamp_min(1e-6)
        # Kish's effective number, or rows of little weight would pass for rows that are fitted well.
        self._rows = (self._total.square() / weights.values.square().sum() - 1).clamp_min(1)

    def mean_distance(self) -> float:
        x = self._x
        pairs = torch.pdist(x, 1) if self._kind == "laplacian" else torch.pdist(x).square()
        return 2 * pairs.sum().item() / len(x) ** 2

    def gradient(self, w: Tensor, ridges: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Of the log likelihood in log w, under these ridges. Also return likelier ones."""
        if self._kind == "laplacian":
            return self._laplacian_gradient(w, ridges, counts)
        x = self._x * (5 * w).sqrt()
        gram, slope = matern_profile(_squared_distances(x))
        pulls, ridges = self._pulls(gram, ridges, counts)
        return _pull_on_squares(pulls.mul_(slope), x) / 6, ridges

    def _laplacian_gradient(self, w: Tensor, ridges: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            x = self._x * w
            x = (x if self._gaps is None else x[:, self._others]).requires_grad_()
            distances, pairs = torch.pdist(x, 1), _upper_places(len(x), x.device)
        upper = w.new_zeros(len(x) ** 2).index_copy_(0, pairs, decay(distances.detach())).view(len(x), -1)
        gram = (upper + upper.T).fill_diagonal_(1)
        if self._gaps is not None:
            levels = self._x[:, self._binary] * (w[self._binary] / self._gaps).sqrt()
            gram *= decay(_squared_distances(levels))
        pulls, ridges = self._pulls(gram, ridges, counts)
        (slopes,) = torch.autograd.grad(distances, x, pulls.mul_(gram).flatten().index_select(0, pairs))
        gradient = (slopes * x.detach()).sum(0)
        if self._gaps is not None:
            gradient = torch.zeros_like(w).index_copy_(0, self._others, gradient)
            gradient[self._binary] = _pull_on_squares(pulls, levels)
        return gradient, ridges

    def _pulls(self, gram: Tensor, ridges: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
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

        counts = counts * (sizes > 0)
        fitted = solved * (counts * self._rows / sizes.clamp_min(1e-12)).sqrt()
        pulls = torch.tensordot(members @ counts, inverses, 1).addmm_(fitted, fitted.T, alpha=-1)
        return pulls.mul_(self._products).div_(variance), ridges


def _squared_distances(x: Tensor) -> Tensor:
    squares = x.square().sum(1)
    return torch.addmm(squares + squares[:, None], x, x.T, alpha=-2).clamp_min_(0)


def _pull_on_squares(pulls: Tensor, x: Tensor) -> Tensor:
    """(columns,): the sum over the pairs of rows of their pull times (xᵢ − xⱼ)²."""
    return pulls.sum(0) @ x.square() - (x * (pulls @ x)).sum(0)


@lru_cache(maxsize=4)
def _upper_places(size: int, device: torch.device) -> Tensor:
    """Where the results of `pdist` lie in a flattened square."""
    first, second = torch.triu_indices(size, size, 1, device=device)
    return first * size + second
