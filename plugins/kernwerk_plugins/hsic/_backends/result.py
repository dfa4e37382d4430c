"""What either way of computing HSIC hands back."""

from typing import NamedTuple

from torch import Tensor


class GramSummary(NamedTuple):
    """A Gram block in brief: enough to tell whether its kernel sees any structure."""

    rows: int
    off_diagonal_mean: float
    off_diagonal_magnitude: float
    min_diagonal: float = 1.0
    max_diagonal: float = 1.0


class BackendResult(NamedTuple):
    #: Σ K̃∘L, with K̃ the centred K.
    total: float
    #: The tensors that the total depends on, as autograd knows them, and its gradient in each.
    sources: list[Tensor]
    gradients: list[Tensor | None]
    summaries: list[GramSummary]
