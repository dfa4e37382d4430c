"""The precision that rows under a Gaussian kernel need."""

import math

import torch
from torch import Tensor

from kernwerk import KernwerkError

#: Rows are scaled by this, because exp2 costs half of what exp does.
BASE_TWO = math.sqrt(math.log2(math.e))
# The largest squared norms of centred and scaled rows for which float32 is accurate. Below this range every
# entry rounds to nearly 1; above it the exponent loses its digits to cancellation.
_FLOAT32_NORMS = (0.3, 1500.0)
# In bandwidths: the kernel is then below the lowest exponent.
_WIDEST_GAP = 30
#: A larger squared norm means an outlier, and a call of `close_gaps`.
MAX_NORM = 1e6
#: Exponentials that underflow cost twenty times more, and so do products of two tiny entries.
LOWEST_EXPONENT = {torch.float32: -60.0, torch.float64: -500.0}
#: A test's three Gram matrices are these powers of the widest, which cost less than more exponentials.
POWERS = (1, 6, 24)


def close_gaps(rows: Tensor, sigma: float) -> Tensor:
    """Centred float64 rows with the same Gram matrix, in which no outlier is far enough to cost digits.

    In each column, a gap between neighbouring values shrinks to where the kernel is already zero.
    """
    values, order = rows.double().sort(0)
    gaps = values.diff(dim=0, prepend=values[:1])
    # The product keeps infinity from passing as a wide gap.
    places = (gaps.clamp_max(_WIDEST_GAP * sigma) + 0 * values).cumsum(0)
    return torch.empty_like(places).scatter(0, order, places - places[len(places) // 2])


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
    return KernwerkError(f"HSIC found NaN or infinity in {name}. Remove or fill the missing or masked cells.")
