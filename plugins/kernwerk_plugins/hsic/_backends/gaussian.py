"""The precision that rows under a Gaussian kernel need."""

import math

import torch

from kernwerk import KernwerkError

#: Rows are scaled by this, because exp2 costs half of what exp does.
BASE_TWO = math.sqrt(math.log2(math.e))
# The largest squared norms of centred and scaled rows for which float32 is accurate. Below this range every
# entry rounds to nearly 1; above it the exponent loses its digits to cancellation.
_FLOAT32_NORMS = (0.3, 1500.0)
#: A larger squared norm means that an outlier has shifted the mean, so the median is the better centre.
MAX_NORM = 1e6
#: Exponentials that underflow cost twenty times more, and so do products of two tiny entries.
LOWEST_EXPONENT = {torch.float32: -60.0, torch.float64: -500.0}


def suits_float32(largest_norm: float) -> bool:
    return _FLOAT32_NORMS[0] < largest_norm < _FLOAT32_NORMS[1]


def float32_products_are_exact() -> bool:
    """False where the user lets torch multiply float32 matrices in TF32 or bfloat16."""
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # Raised when a backend was given a precision of its own.
        return False


NOT_FINITE_GRAM = "A kernel gave NaN or infinity. Standardise the data, or check its formula."


def not_finite_error(name: str) -> KernwerkError:
    return KernwerkError(f"HSIC found NaN or infinity in {name}. Remove or fill those values.")
