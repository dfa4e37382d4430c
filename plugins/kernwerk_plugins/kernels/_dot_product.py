"""Kernels of an inner product: of two rows, or of their categories' indicators."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from kernwerk import ClosedForm, Kernel
from kernwerk.utils import Positive, validate_settings
from kernwerk_plugins.kernels._stationary import NonNegative, check_block


class Linear(Kernel):
    """The inner product x·z.

    It has no parameters, and maps samples of shapes (a, d) and (b, d) to an (a, b) Gram block.
    """

    shift_free = True

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        check_block(x, z)
        return x @ z.T

    def closed_form(self, x: Tensor) -> ClosedForm:
        return ClosedForm("dot", x, polynomial=(0.0, 1.0))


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

    def closed_form(self, x: Tensor) -> ClosedForm:
        terms = (math.comb(self.degree, n) * self.coef0 ** (self.degree - n) for n in range(self.degree + 1))
        return ClosedForm("dot", x, (self.gamma or 1 / x.shape[1]) ** -0.5, tuple(terms))

    def extra_repr(self) -> str:
        return f"degree={self.degree}, gamma={self.gamma}, coef0={self.coef0}"


class Delta(Kernel):
    """The share of the columns in which two rows are equal, for codes of groups or tokens.

    On one column it is 1 for equal codes and 0 for others. It maps samples of shapes (a, d) and (b, d) to an
    (a, b) Gram block, which has no gradient.

    Examples:
        >>> Delta()(torch.tensor([[7, 1]]), torch.tensor([[7, 1], [7, 2], [8, 2]]))
        tensor([[1.0000, 0.5000, 0.0000]])
    """

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        check_block(x, z, takes_codes=True)
        matches = torch.zeros(x.shape[0], z.shape[0], device=x.device)
        # By column, since all at once would take a number for each pair and column.
        for own, other in zip(x.T, z.T, strict=True):
            matches = matches + (own[:, None] == other)
        return (matches.to(x.dtype) if x.is_floating_point() else matches) / x.shape[1]

    def closed_form(self, x: Tensor) -> ClosedForm:
        return ClosedForm("mismatches", x, polynomial=(1.0, -1 / x.shape[1]))
