"""The processes that share one job, and the few ways in which they talk."""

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

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """A block in which a `KernwerkError` on one rank is raised on all, so that none is left waiting."""
        failure = None
        try:
            yield
        except KernwerkError as error:
            failure = error
        for each in self.collect(failure):
            if each is not None:
                raise failure or each

    def map(self, function: Callable[[Item], T], items: Sequence[Item]) -> list[T]:
        """Apply a function to each item, on one rank each. A `KernwerkError` is raised on all.

        Args:
            function: Its results travel as pickles.
            items: The same on every rank.

        Returns:
            The results for all items, in order.
        """
        with self.failing_together():
            own = [function(item) for item in items[self.share(len(items))]]
        return [result for part in self.collect(own) for result in part]

    def on_first(self, function: Callable[[], T]) -> T:
        """Call a function on the first rank alone. All get its result, or its `KernwerkError`.

        Use it for whatever the code branches on: machines that round differently would else part ways.

        Args:
            function: Its result travels as a pickle.
        """
        outcome: Any = None
        try:
            outcome = None if self.index else function()
        except KernwerkError as error:
            outcome = error
        if isinstance(outcome := self.first(outcome), KernwerkError):
            raise outcome
        return outcome

    def coordinate(
        self, work: Callable[[], Sequence[Any] | None], local: Any, device: torch.device
    ) -> Sequence[Any]:
        """Run an algorithm on the first rank, while the others serve its calls of `dispatch`.

        Args:
            work: Called on the first rank. It returns a sequence of tensors and picklable values, or None.
            local: This rank's own state, which each dispatched job gets first.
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
            with suppress(KernwerkError):  # The first rank has the same error, and decides what follows.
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
        """The bytes that are free on the rank with the least.

        Args:
            device: This rank's device.

        Returns:
            What one rank may take, and what each may take if all do: CPU ranks share their machine's memory.
        """
        hosts, sizes = zip(*self.collect((socket.gethostname(), memory.free_memory(device))), strict=True)
        sharers = [hosts.count(host) if device.type == "cpu" else 1 for host in hosts]
        return min(sizes), min(size / count for size, count in zip(sizes, sharers, strict=True))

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
