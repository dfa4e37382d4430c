"""One rank's part of a fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.matrix_kernel._dictionary.candidates import Candidate
from kernwerk_plugins.matrix_kernel._dictionary.terms import Term
from kernwerk_plugins.matrix_kernel._grams.stack import CombinedGram, GramStack

T = TypeVar("T")


@dataclass
class Shard:
    """What one rank holds. Rank 0 runs the descent, and dispatches the large products to all ranks.

    The descent branches on rounded numbers. If every rank ran it, machines that round differently would take
    different branches and deadlock.
    """

    ranks: Ranks
    terms: Sequence[Term]
    x: Tensor
    candidates: Sequence[Candidate] = ()
    #: On the exact route: this rank's part of the kernels, and its last weighted sum with those weights.
    stack: GramStack | None = None
    combined: tuple[Tensor, CombinedGram] | None = None

    @torch.no_grad()
    def coordinate(self, work: Callable[[], Sequence[Any] | None]) -> Sequence[Any]:
        return self.ranks.coordinate(work, self, self.x.device)

    def dispatch(self, job: Callable[..., T], *arguments: Any) -> T:
        return self.ranks.dispatch(job, self, *arguments)

    def broadcast_terms(self) -> None:
        """Within `coordinate`, give all ranks the first one's bandwidths, landmarks and candidates."""
        if self.ranks.count > 1:
            self.dispatch(_take_terms, [tensor.detach().cpu() for tensor in _tensors(self)])


def _take_terms(shard: Shard, values: list[Tensor]) -> None:
    if shard.ranks.index:
        for tensor, value in zip(_tensors(shard), values, strict=True):
            tensor.data = value.to(shard.x.device)


def _tensors(shard: Shard) -> list[Tensor]:
    whole = torch.nn.ModuleList([*shard.terms, *shard.candidates])
    return [*whole.parameters(), *whole.buffers()]
