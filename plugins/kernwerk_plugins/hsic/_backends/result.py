"""What the HSIC back ends return."""

from typing import NamedTuple

from torch import Tensor


class GramSummary(NamedTuple):
    """Statistics of a Gram block that show whether it is nearly constant or nearly the identity."""

    rows: int
    off_diagonal_mean: float
    off_diagonal_magnitude: float
    min_diagonal: float = 1.0
    max_diagonal: float = 1.0


class BackendResult(NamedTuple):
    """The value and its gradient, both before they are divided by the estimator's normaliser."""

    #: Σ K̃∘L, with K̃ the centred K.
    total: float
    #: The autograd tensors that the total depends on, and its gradient in each.
    sources: list[Tensor]
    gradients: list[Tensor | None]
    #: One for x and one for y.
    summaries: list[GramSummary]
