"""Several ranks on one fit. The first runs the descent, and calls on all for the work that is large.

The descent branches on rounded numbers at every turn. Were each rank to run it, two machines that round
differently would part ways and wait for each other for ever.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from kernwerk import KernwerkError, Ranks
from kernwerk_plugins.matrix_kernel._dictionary.terms import Term
from kernwerk_plugins.matrix_kernel._grams.stack import Combined, Stack

T = TypeVar("T")


@dataclass
class Team:
    """What one rank holds."""

    ranks: Ranks
    terms: Sequence[Term]
    x: Tensor
    #: On the exact route, its portion of the kernels; and its last weighted sum of them, with the weights.
    portion: Stack | None = None
    combined: tuple[Tensor, Combined] | None = None

    @torch.no_grad()
    def lead(self, work: Callable[[], Sequence[Any] | None]) -> Sequence[Any]:
        """The first rank works, and the others do what it asks. All get its result, or its refusal."""
        if self.ranks.index == 0:
            try:
                result = work() or ()
            except KernwerkError as error:
                self._broadcast(error)
                raise
            return self._broadcast(None, *result)[1:]
        while True:
            job, *values = self._broadcast()
            if job is None:
                return values
            if isinstance(job, KernwerkError):
                raise job
            with suppress(KernwerkError):  # The first rank has the same error, and decides what follows.
                job(self, *values)

    def ask(self, job: Callable[..., T], *arguments: Any) -> T:
        """Within `lead`, run job(team, *arguments) on every rank. A job refuses on all ranks or on none."""
        self._broadcast(job, *arguments)
        return job(self, *arguments)

    def align_terms(self) -> None:
        """Within `lead`, give all ranks the first one's bandwidths and landmarks."""
        if self.ranks.count > 1:
            self.ask(_take_terms, [tensor.detach().cpu() for tensor in _tensors(self.terms)])

    def _broadcast(self, *values: Any) -> list[Any]:
        """The first rank's values. Tensors go from device to device, and the rest as a pickle."""
        if self.ranks.count == 1:
            return list(values)
        outline = self.ranks.first([v.to("meta") if isinstance(v, Tensor) else v for v in values])
        found = list(values) or [
            torch.empty(v.shape, dtype=v.dtype, device=self.x.device) if isinstance(v, Tensor) else v
            for v in outline
        ]
        for value in found:
            if isinstance(value, Tensor) and value.numel():
                distributed.broadcast(value.detach().contiguous(), group=self.ranks.group, group_src=0)
        return found


def _take_terms(team: Team, values: list[Tensor]) -> None:
    if team.ranks.index:
        for tensor, value in zip(_tensors(team.terms), values, strict=True):
            tensor.data = value.to(team.x.device)


def _tensors(terms: Sequence[Term]) -> list[Tensor]:
    whole = torch.nn.ModuleList(terms)
    return [*whole.parameters(), *whole.buffers()]
