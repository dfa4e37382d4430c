"""The processes that share one job, and the few ways in which they talk."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed

from kernwerk._errors import KernwerkError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """One process's place among those of its job. `Ranks()` is a process on its own.

    Every method but `share` waits for the others, so all ranks must call them in the same order.

    >>> [Ranks(index, 3).share(8) for index in range(3)]
    [slice(0, 2, None), slice(2, 5, None), slice(5, 8, None)]
    """

    index: int = 0
    count: int = 1
    #: A process group of torch.distributed, or None for the default one.
    group: Any = None

    @classmethod
    def current(cls, group: Any = None) -> Self:
        """The ranks of a process group that has been started already."""
        if not (distributed.is_available() and distributed.is_initialized()):
            raise KernwerkError("There is no process group. Call torch.distributed.init_process_group first.")
        return cls(distributed.get_rank(group), distributed.get_world_size(group), group)

    def share(self, total: int) -> slice:
        """This rank's part of so many items. The parts are in order, and may be empty."""
        return slice(total * self.index // self.count, total * (self.index + 1) // self.count)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, the same to the last bit on each. It carries no gradient."""
        if self.count == 1:
            return tensor.detach()
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=self.group)
        return total

    def gather(self, rows: Tensor) -> Tensor:
        """Every rank's rows, in order; their numbers may differ.

        Backward sums over the ranks. So if each computes the same loss from the result, and the
        parameters' gradients are averaged as DDP does, they equal those of one process.
        """
        return rows if self.count == 1 else _Gather.apply(rows, self)

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in order. It travels as a pickle, so keep it small and on the CPU."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=self.group)
        return values

    def first(self, value: Any) -> Any:
        """The first rank's value. It travels as a pickle, so keep it on the CPU."""
        values = [value]
        if self.count > 1:
            source = 0 if self.group is None else distributed.get_global_rank(self.group, 0)
            distributed.broadcast_object_list(values, source, group=self.group)
        return values[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A process group cannot be copied, and a copied module belongs to the same job.


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks) -> Tensor:
        layouts = torch.zeros(ranks.count, 2, dtype=torch.long, device=rows.device)
        layouts[ranks.index, 0] = len(rows)
        layouts[ranks.index, 1] = rows.shape[1:].numel() * rows.element_size()
        counts, widths = ranks.sum(layouts).T.tolist()
        if len(set(widths)) > 1:  # The backends would abort, or read the bytes as something else.
            raise KernwerkError("The ranks' rows differ in width or dtype. Give them one layout.")
        start = sum(counts[: ranks.index])
        ctx.ranks, ctx.own = ranks, slice(start, start + len(rows))
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded, group=ranks.group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum(outer[0])[ctx.own], None
