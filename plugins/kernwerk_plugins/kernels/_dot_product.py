"""Kernels of the inner product of two rows."""

import math

from torch import Tensor

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins.kernels._distances import check_block


class Linear(Kernel):
    """The inner product x·z.

    It has no parameters, and maps samples of shapes (a, d) and (b, d) to an (a, b) Gram block.
    """

    shift_free = True

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        check_block(x, z)
        return x @ z.T


class Polynomial(Kernel):
    """The polynomial kernel (γ x·z + coef0)^degree.

    It maps samples of shapes (a, d) and (b, d) to an (a, b) Gram block.

    Args:
        degree: The exponent, a whole number from 1 up.
        gamma: The positive scale γ. By default 1/d, as in scikit-learn.
        coef0: The non-negative constant term.
    """

    def __init__(self, degree: int = 3, gamma: float | None = None, coef0: float = 1.0) -> None:
        super().__init__()
        if not (degree >= 1 and float(degree).is_integer()):
            raise KernwerkError(f"degree must be a whole number from 1 up, not {degree}.")
        if not (0 <= coef0 < math.inf and (gamma is None or 0 < gamma < math.inf)):
            raise KernwerkError("gamma must be positive and coef0 not negative, or this is no kernel.")
        self.degree, self.gamma, self.coef0 = int(degree), gamma, coef0

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        check_block(x, z)
        return ((self.gamma or 1 / x.shape[1]) * (x @ z.T) + self.coef0) ** self.degree

    def extra_repr(self) -> str:
        return f"degree={self.degree}, gamma={self.gamma}, coef0={self.coef0}"
