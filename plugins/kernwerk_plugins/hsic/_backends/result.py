"""What either way of computing HSIC hands back."""

from typing import NamedTuple

from torch import Tensor


class Contrast(NamedTuple):
    """A Gram block in brief: enough to tell whether its kernel sees any structure."""

    rows: int
    off_diagonal_mean: float
    off_diagonal_magnitude: float
    least_diagonal: float = 1.0
    greatest_diagonal: float = 1.0


class Outcome(NamedTuple):
    #: Σ K̃∘L, with K̃ the centred K.
    total: float
    #: The tensors that the total depends on, as autograd knows them, and its gradient in each.
    sources: list[Tensor]
    gradients: list[Tensor | None]
    contrasts: list[Contrast]
