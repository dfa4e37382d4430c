"""The weights and bandwidths under which a small field is likeliest as a Gaussian process.

A step costs one Cholesky factor of the whole Gram matrix, and moves all parameters and the noise at once.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._blocks import inner
from kernwerk_plugins.matrix_kernel._fields.kernels import MatrixValuedKernel, Mixture, ScaledKernel
from kernwerk_plugins.matrix_kernel._fields.routes import FieldSamples

# A kernel's variance over the noise's: its starts, and its limits. Rounding would outweigh less noise.
_FIRST_SIGNALS, _SIGNALS = (3.0, 100.0), (1e-4, 1e11)
# In a sum, one kernel starts as it was alone, and the others with this share of its variance.
_FIRST_SHARE = 0.1
# Starts share their Gram matrices, so some are kept.
_KEPT_GRAMS = 16
# The longest steps in the logarithms of a variance and of a bandwidth, and that of a difference quotient.
_MAX_SIGNAL_STEP, _MAX_BANDWIDTH_STEP, _DIFFERENCE = 3.0, 0.5, 1e-5
# The descent ends when a step promises to lower the deviance by less than this.
_MIN_GAIN, _MAX_STEPS = 0.1, 25
# Added to the curvature, which is 0 for a kernel without variance. A failed step multiplies it.
_LEAST_DAMPING, _DAMPING_FACTOR = 0.1, 10


class Likelihood(NamedTuple):
    """For one setting of some kernels."""

    names: Sequence[str]
    #: (2, kernels), on the CPU: the logarithms of their variances over the noise's, and of their bandwidths.
    logs: Tensor
    #: −2 times the logarithm of the likelihood, up to a constant.
    deviance: float
    #: The Cholesky factor of the weighted covariance.
    lower: Tensor


class LikelihoodSearch:
    """Restricted maximum likelihood, with a free intercept, by scoring with the average information."""

    def __init__(
        self, kernels: Mapping[str, MatrixValuedKernel], data: FieldSamples, bandwidths: tuple[float, float]
    ) -> None:
        """`bandwidths` has the least and the greatest."""
        self._kernels, self._x, self._outputs = kernels, data.x, data.y.shape[1]
        roots = data.weights.sqrt().repeat_interleave(self._outputs)[:, None]
        constants = torch.eye(self._outputs).to(roots).repeat(len(data), 1)
        self._gram = lru_cache(_KEPT_GRAMS)(partial(_weighted_gram, kernels, data.x, roots * roots.T))
        #: The intercept's columns, and then the targets.
        self._columns = roots * torch.cat([constants, (data.y - data.y.mean(0)).reshape(-1, 1)], 1)
        self._freedom = len(roots) - self._outputs
        self._limits = torch.tensor([_SIGNALS, bandwidths], dtype=torch.float64).log().split(1, 1)

    def run(self, names: Sequence[str], spread: float, select: bool) -> Likelihood:
        """Of the sum of these kernels. With `select`, one alone may beat it by Schwarz's criterion."""
        used = {name: self._kernels[name] for name in names}
        Mixture.from_kernels(used, [1.0] * len(used), [spread] * len(used), self._x, self._outputs)  # Checks.
        widths = self._first_bandwidths(spread)
        starts = [[[math.log(signal)], [width]] for width, signal in product(widths, _FIRST_SIGNALS)]
        alone = [self._descend([name], starts) for name in names]
        best = min(alone, key=_deviance)
        if len(names) == 1:
            return best
        starts = []
        for (j, first), width in product(enumerate(alone), widths):
            logs = first.logs.new_tensor([[first.logs[0].item() + math.log(_FIRST_SHARE)], [width]]).repeat(
                1, len(names)
            )
            logs[:, j : j + 1] = first.logs
            starts.append(logs.tolist())
        mixed = self._descend(names, starts)
        is_worse = mixed.deviance + 2 * (len(names) - 1) * math.log(self._freedom) >= best.deviance
        return best if select and is_worse else mixed

    def _first_bandwidths(self, spread: float) -> list[float]:
        """Their logarithms, by halving from the spread to the usual distance between neighbours."""
        distances = torch.cdist(self._x, self._x, compute_mode="donot_use_mm_for_euclid_dist").cpu()
        nearest = distances.where(distances > 0, spread).amin(1).median().clamp(self._limits[0][1].exp())
        halvings = int((spread / nearest).log2().clamp_min(0))
        return [math.log(spread / 2**step) for step in range(halvings + 1)]

    def _descend(self, names: Sequence[str], starts: Iterable[list[list[float]]]) -> Likelihood:
        """From the likeliest start, since there may be an optimum for each scale of the field."""
        tried = (self._evaluate(names, torch.tensor(logs, dtype=torch.float64)) for logs in starts)
        best = min(tried, key=_deviance)
        longest = best.logs.new_tensor([[_MAX_SIGNAL_STEP], [_MAX_BANDWIDTH_STEP]])
        damping, derivatives = _LEAST_DAMPING, None
        for _ in range(_MAX_STEPS if math.isfinite(best.deviance) else 0):
            gradient, curvature = derivatives = derivatives or self._differentiate(best)
            step = torch.linalg.solve(curvature + damping * torch.eye(len(gradient)), -gradient).view(2, -1)
            logs = (best.logs + step / (step / longest).abs().max().clamp_min(1)).clamp(*self._limits)
            if not gradient @ (best.logs - logs).flatten() > 2 * _MIN_GAIN:
                break
            found = self._evaluate(best.names, logs)
            if found.deviance < best.deviance:
                best, derivatives, damping = found, None, max(damping / _DAMPING_FACTOR, _LEAST_DAMPING)
            else:
                damping = max(damping * _DAMPING_FACTOR, curvature.diagonal().min().item())
        return best

    def _evaluate(self, names: Sequence[str], logs: Tensor) -> Likelihood:
        covariance = torch.eye(len(self._columns), dtype=self._x.dtype, device=self._x.device)
        for name, signal, width in zip(names, *logs.tolist(), strict=True):
            covariance.add_(self._gram(name, width), alpha=math.exp(signal))
        lower, failed = torch.linalg.cholesky_ex(covariance)
        whitened = torch.linalg.solve_triangular(lower, self._columns, upper=False)
        sizes = torch.linalg.qr(whitened, mode="r").R.diagonal().abs().log()
        deviance = 2 * (lower.diagonal().log().sum() + sizes[:-1].sum() + self._freedom * sizes[-1]).item()
        return Likelihood(names, logs, math.inf if failed or not math.isfinite(deviance) else deviance, lower)

    def _differentiate(self, at: Likelihood) -> tuple[Tensor, Tensor]:
        """The deviance's gradient in the flattened `logs`, and its average information."""
        constants, y = self._columns[:, :-1], self._columns[:, -1]
        precision = torch.cholesky_inverse(at.lower).T
        images = precision @ constants
        precision.addmm_(images, torch.linalg.solve(constants.T @ images, images.T), alpha=-1)
        coefficients, terms = precision @ y, list(zip(at.names, at.logs[1].tolist(), strict=True))
        grams = (self._gram(name, width + shift) for shift in (0, _DIFFERENCE) for name, width in terms)
        # Each derivative of the covariance is multiplied by the coefficients, and by the precision.
        products = torch.stack(
            [torch.cat([gram @ coefficients, inner(gram, precision)[None]]) for gram in grams]
        )
        own, wider = products.chunk(2)
        products = torch.cat([own, (wider - own) / _DIFFERENCE]) * at.logs[0].exp().repeat(2)[:, None].to(y)
        pulls, traces, size = products[:, :-1], products[:, -1], y @ coefficients
        gains = pulls @ coefficients / size
        curvature = pulls @ precision @ pulls.T / size - gains.outer(gains)
        return (traces - self._freedom * gains).cpu(), self._freedom * curvature.cpu()


def _weighted_gram(
    kernels: Mapping[str, MatrixValuedKernel], x: Tensor, weights: Tensor, name: str, log_bandwidth: float
) -> Tensor:
    """(values, values): the kernel with a mean diagonal of 1, times the `weights`."""
    block = ScaledKernel(kernels[name], 1.0, math.exp(log_bandwidth)).block(x, x)
    gram = block.transpose(1, 2).reshape_as(weights)
    return (gram * weights).div_(gram.diagonal().mean().item() or 1.0)


def _deviance(each: Likelihood) -> float:
    return each.deviance
