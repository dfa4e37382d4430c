"""The processes of a distributed job, and their collective operations."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed

from kernwerk._distributed import memory
from kernwerk._errors import KernwerkError

T = TypeVar("T")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    """This process's rank in a distributed job, with collectives. `Ranks()` is a single process.

    Every method except `current` and `share` is a collective: all ranks must call them in the same order.

    Attributes:
        index: This process's rank, from 0.
        count: The number of ranks (the world size).
        group: A `torch.distributed` process group, or None for the default one.

    Examples:
        >>> [Ranks(index, 3).share(8) for index in range(3)]
        [slice(0, 2, None), slice(2, 5, None), slice(5, 8, None)]
    """

    index: int = 0
    count: int = 1
    group: Any = None

    @classmethod
    def current(cls, group: Any = None) -> Self:
        """This process's rank in a group that is already initialised, or with None in the default group."""
        if not (distributed.is_available() and distributed.is_initialized()):
            raise KernwerkError("There is no process group. Call torch.distributed.init_process_group first.")
        return cls(distributed.get_rank(group), distributed.get_world_size(group), group)

    def share(self, total: int) -> slice:
        """This rank's slice of `total` items. Slices are contiguous, in rank order, and may be empty."""
        return slice(total * self.index // self.count, total * (self.index + 1) // self.count)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum tensors of one shape over the ranks. The sum is detached, and bit-identical on every rank."""
        if self.count == 1:
            return tensor.detach()
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=self.group)
        return total

    def gather(self, rows: Tensor) -> Tensor:
        """Concatenate the ranks' tensors along the first axis (all-gather), differentiably.

        The backward pass sums over the ranks. So if each rank computes the same loss from the result, and
        parameter gradients are averaged as in DDP, they equal those of a single process.

        Args:
            rows: This rank's tensor, (n, ...). Only n may differ between ranks.

        Returns:
            All ranks' rows, in rank order.
        """
        return rows if self.count == 1 else _AllGather.apply(rows, self)

    def collect(self, value: T) -> list[T]:
        """Every rank's object, in rank order. They are pickled, so keep them small and on the CPU."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, group=self.group)
        return values

    def first(self, value: Any) -> Any:
        """Rank 0's object, on every rank. It is pickled, so keep it on the CPU."""
        values = [value]
        if self.count > 1:
            source = 0 if self.group is None else distributed.get_global_rank(self.group, 0)
            distributed.broadcast_object_list(values, source, group=self.group)
        return values[0]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """When the block ends, raise any rank's `KernwerkError` on all of them, so that none hangs."""
        failure = None
        try:
            yield
        except KernwerkError as error:
            failure = error
        for each in self.collect(failure):
            if each is not None:
                raise failure or each

    def map(self, function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """Apply a function to each item, sharded over the ranks, and return all results in order.

        The items must be the same on every rank. The results are pickled. A `KernwerkError` is raised on all.
        """
        with self.failing_together():
            own = [function(item) for item in items[self.share(len(items))]]
        return [result for part in self.collect(own) for result in part]

    def on_first(self, function: Callable[[], T]) -> T:
        """Call a function on rank 0 only, and broadcast its pickled result or its `KernwerkError`.

        Use it for values that the code branches on, since machines that round differently could disagree.
        """
        outcome: Any = None
        try:
            outcome = None if self.index else function()
        except KernwerkError as error:
            outcome = error
        outcome = self.first(outcome)
        if isinstance(outcome, KernwerkError):
            raise outcome
        return outcome

    def coordinate(
        self, work: Callable[[], Sequence[Any] | None], local: Any, device: torch.device
    ) -> Sequence[Any]:
        """Run an algorithm on the first rank, while the others serve its calls of `dispatch`.

        Args:
            work: Called on the first rank. It returns a sequence of tensors and picklable values, or None.
            local: This rank's own state, which is the first argument of each dispatched job.
            device: Where this rank receives tensors.

        Returns:
            What `work` returned, on every rank. Its `KernwerkError` is raised on every rank too.
        """
        if self.index == 0:
            try:
                result = work() or ()
            except KernwerkError as error:
                self._send(error)
                raise
            self._send(None, *result)
            return list(result)
        while True:
            job, *values = self._receive(device)
            if job is None:
                return values
            if isinstance(job, KernwerkError):
                raise job
            with suppress(KernwerkError):  # Rank 0 has the same error, and handles it.
                job(local, *values)

    def dispatch(self, job: Callable[..., T], local: Any, *arguments: Any) -> T:
        """From the `work` of `coordinate`, call `job(local, *arguments)` on every rank.

        Args:
            job: A function at the top level of a module. It may use collectives, and must raise on all
                ranks or on none.
            local: The first rank's own state.
            *arguments: Tensors, which go from device to device, and picklable values.

        Returns:
            The first rank's result.
        """
        self._send(job, *arguments)
        return job(local, *arguments)

    def free_memory(self, device: torch.device) -> tuple[float, float]:
        """The bytes that one rank can allocate on its device alone, and that each can if all do so at once.

        Both are minima over the ranks. They differ for CPU ranks that share a machine.
        """
        host = socket.gethostname()
        sharers = self.collect(host).count(host)
        alone = memory.free_memory(device)
        sizes = self.collect((alone, alone if sharers == 1 else memory.free_memory(device, sharers)))
        return min(alone for alone, _ in sizes), min(each for _, each in sizes)

    def _send(self, *values: Any) -> None:
        if self.count > 1:
            self.first([value.to("meta") if isinstance(value, Tensor) else value for value in values])
            self._broadcast_tensors(values)

    def _receive(self, device: torch.device) -> list[Any]:
        values = [
            torch.empty(each.shape, dtype=each.dtype, device=device) if isinstance(each, Tensor) else each
            for each in self.first(None)
        ]
        self._broadcast_tensors(values)
        return values

    def _broadcast_tensors(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor) and value.numel():
                distributed.broadcast(value.detach().contiguous(), group=self.group, group_src=0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # A process group cannot be copied, and a copied module belongs to the same job.


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks) -> Tensor:
        layouts = torch.zeros(ranks.count, 2, dtype=torch.long, device=rows.device)
        layouts[ranks.index, 0] = len(rows)
        layouts[ranks.index, 1] = rows.shape[1:].numel() * rows.element_size()
        counts, widths = ranks.sum(layouts).T.tolist()
        if len(set(widths)) > 1:  # The backends would abort, or read the bytes as something else.
            raise KernwerkError(
                "The ranks' tensors differ in shape or dtype. Only the first axis may differ."
            )
        start = sum(counts[: ranks.index])
        ctx.ranks, ctx.own = ranks, slice(start, start + len(rows))
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded, group=ranks.group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum(grad_outputs[0])[ctx.own], None
