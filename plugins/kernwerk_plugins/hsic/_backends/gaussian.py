"""Rows under a Gaussian kernel, and the precision that they need."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError

#: Rows are scaled by this, because exp2 costs half of what exp does.
BASE_TWO = math.sqrt(math.log2(math.e))
# The largest squared norms of centred and scaled rows for which float32 is accurate. Below this range every
# entry rounds to nearly 1; above it the exponent loses its digits to cancellation.
_FLOAT32_NORMS = (0.3, 1500.0)
#: A larger squared norm means that an outlier has shifted the mean, so the median is the better centre.
MAX_NORM = 1e6
#: Exponentials that underflow cost twenty times more, and so do products of two tiny entries.
LOWEST_EXPONENT = {torch.float32: -60.0, torch.float64: -500.0}


class GaussianInput(NamedTuple):
    """k = exp(−|uᵢ − uⱼ|² / 2σ²) on the rows u of `source`."""

    source: Tensor
    sigma: float

    @property
    def needs_gradient(self) -> bool:
        return self.source.requires_grad and torch.is_grad_enabled()


def as_gaussian(kernel: Kernel, x: Tensor) -> GaussianInput | None:
    if (sigma := kernel.gaussian_bandwidth()) is not None:
        return GaussianInput(x if x.dtype in LOWEST_EXPONENT else x.double(), sigma)
    features = kernel.gaussian_features(x.double())
    return None if features is None else GaussianInput(features, 1.0)


def suits_float32(largest_norm: float) -> bool:
    return _FLOAT32_NORMS[0] < largest_norm < _FLOAT32_NORMS[1]


NOT_FINITE_GRAM = "A kernel gave NaN or infinity. Standardise the data, or check its formula."


def not_finite_error(name: str) -> KernwerkError:
    return KernwerkError(f"HSIC found NaN or infinity in {name}. Remove or fill those values.")
