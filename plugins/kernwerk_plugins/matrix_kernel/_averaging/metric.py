"""Learns a weight for each column in a kernel's distance."""

import math

import torch
from torch import Tensor

from kernwerk_plugins.linalg import RidgeSpectrum
from kernwerk_plugins.matrix_kernel._dictionary.candidates import Kind
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights

# The rows of a block, and the steps. Many rows can pay for a finer metric.
_FEW, _MANY, _MANY_ROWS = (256, 14), (512, 40), 2000
# Bounds a block's differences, one for each pair of rows and column, to 200 MB.
_MAX_DIFFERENCES = 5e7
# Adam's step in the logarithms of the weights, and its two decay rates, which suit so few steps.
_RATE, _DECAYS = 0.45, (0.5, 0.9)
# A gradient below this, in nats, is no evidence, and moves a weight less than a whole step.
_MIN_GRADIENT = 0.1
# The logarithms have a normal prior about their mean, with this standard deviation.
_PRIOR_SPREAD = 2.0
# The ratios of noise to signal from which each output takes its likeliest. Lower ones would need float64.
_RIDGES = torch.logspace(-4, 3, 22)


def learn_scales(kind: Kind, x: Tensor, y: Tensor, weights: RowWeights, seed: int) -> Tensor:
    """(columns,): what to multiply x by, for a kernel of bandwidth 1. y may hold NaN."""
    size, steps = _MANY if len(x) > _MANY_ROWS else _FEW
    size = min(size, max(math.isqrt(int(2 * _MAX_DIFFERENCES / x.shape[1])), 32))
    generator = torch.Generator().manual_seed(seed)
    y = (y - weights.mean(y)).nan_to_num()
    y = y / y.std(0).clamp_min(1e-12)
    # Outputs that repeat each other must not count as independent evidence.
    sample = y[:: math.ceil(len(y) / 1000)]
    counts = 1 / (sample.T @ sample / len(sample)).square().sum(1).clamp_min(1).float()

    def draw() -> _Block:
        rows = torch.randperm(len(x), generator=generator)[:size].to(x.device)
        return _Block(kind, x[rows].float(), y[rows].float(), RowWeights(weights.values[rows].float()))

    block = draw()
    logs = x.new_full(x.shape[1:], -math.log(2 * block.mean_distance() or 1), dtype=torch.float32)
    mean, square = torch.zeros_like(logs), torch.zeros_like(logs)
    for step in range(1, steps + 1):
        block = draw() if step > 1 and len(x) > size else block
        gradient = block.gradient(logs.exp(), counts) - (logs - logs.mean()) / _PRIOR_SPREAD**2
        mean, square = gradient.lerp(mean, _DECAYS[0]), gradient.square().lerp(square, _DECAYS[1])
        spread = (square / (1 - _DECAYS[1] ** step)).sqrt() + _MIN_GRADIENT
        # The last steps are shorter, so that the noise of the blocks averages out.
        logs = logs + _RATE * min(1, 3 * (1 - (step - 1) / steps)) * mean / (1 - _DECAYS[0] ** step) / spread
    return (logs.double() / (1 if kind == "laplacian" else 2)).exp()


class _Block:
    """The distance is Σ wⱼ·|xⱼ − zⱼ| for the Laplacian kernel, and Σ wⱼ·(xⱼ − zⱼ)² for Matérn's."""

    def __init__(self, kind: Kind, x: Tensor, y: Tensor, weights: RowWeights) -> None:
        self._x, self._y, self._weights = x - x.mean(0), y, weights
        self._differences = None
        if kind == "laplacian":
            first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
            self._pairs = first * len(x) + second
            self._differences = x.index_select(0, first).sub_(x.index_select(0, second)).abs_()

    def mean_distance(self) -> float:
        return self._distances(torch.ones_like(self._x[0])).mean().item()

    def _distances(self, w: Tensor) -> Tensor:
        x = self._x
        if self._differences is None:
            products = (x * w) @ x.T
            return (products.diagonal() + products.diagonal()[:, None] - 2 * products).clamp_min(0)
        upper = x.new_zeros(len(x) ** 2).index_copy_(0, self._pairs, self._differences @ w).view(len(x), -1)
        return upper + upper.T

    def gradient(self, w: Tensor, counts: Tensor) -> Tensor:
        """Of the log likelihood in log w, with each output's noise and signal at their likeliest."""
        distances = self._distances(w)
        if self._differences is None:
            root = (5 * distances).sqrt().clamp_max(30)
            decay = (-root).exp()
            gram, slope = (1 + root + root.square() / 3) * decay, 5 / 6 * (1 + root) * decay
        else:
            gram = slope = (-distances.clamp_max(30)).exp()
        fit = RidgeSpectrum.from_gram(gram, self._y, self._weights.values[:, 0], normalize=True)
        ridges, weights = _RIDGES.to(gram), self._weights.values
        inverses = fit.inverses(ridges)
        # Kish's effective number, or rows of little weight would pass for rows that are fitted well.
        rows = (weights.sum().square() / weights.square().sum() - 1).clamp_min(1)
        signals = (inverses.T @ fit.loadings.square() / rows).clamp_min(1e-12)
        evidence = (inverses * ridges).log().sum(0)[:, None] - rows * (signals * ridges[:, None]).log()
        best = evidence.argmax(0, keepdim=True)
        inverses, counts = inverses[:, best[0]], counts * fit.loadings.any(0)
        fitted = fit.axes @ (fit.loadings * inverses * (counts / signals.gather(0, best)).sqrt())
        pulls = ((fit.axes * (inverses @ counts)) @ fit.axes.T - fitted @ fitted.T) * slope / fit.variance
        if self._differences is None:
            return w * (pulls.sum(0) @ self._x.square() - (self._x * (pulls @ self._x)).sum(0))
        return w * (pulls.flatten()[self._pairs] @ self._differences)
