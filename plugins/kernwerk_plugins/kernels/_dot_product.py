"""Kernels of the inner product of two rows."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from kernwerk import Kernel
from kernwerk.utils import validate_settings
from kernwerk_plugins.kernels._distances import check_block
from kernwerk_plugins.kernels._stationary import NonNegative, Positive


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

    @validate_settings
    def __init__(
        self,
        degree: Annotated[float, Field(ge=1, multiple_of=1, allow_inf_nan=False)] = 3,
        gamma: Positive | None = None,
        coef0: NonNegative = 1.0,
    ) -> None:
        super().__init__()
        self.degree, self.gamma, self.coef0 = int(degree), gamma, coef0

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        check_block(x, z)
        return ((self.gamma or 1 / x.shape[1]) * (x @ z.T) + self.coef0) ** self.degree

    def extra_repr(self) -> str:
        return f"degree={self.degree}, gamma={self.gamma}, coef0={self.coef0}"
