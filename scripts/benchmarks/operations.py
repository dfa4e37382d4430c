"""The floor of a whole fit: the least time that its matrix products and exponentials could take here."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.timing import rates
from pages import table

_PRODUCTS = {"mm", "bmm", "mv", "addmm", "addmm_", "baddbmm"}
_EXPONENTIALS = {"exp", "exp_", "exp2", "exp2_"}


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops, self.exponentials, self.calls = Counter[torch.dtype](), Counter[torch.dtype](), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # In inference mode, such an operation as matmul arrives whole.
                return func.decompose(*args, **kwargs or {})
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        self.calls += 1
        if name in _PRODUCTS:
            self.flops[result.dtype] += 2 * result.numel() * args[-2].shape[-1]
        elif name in _EXPONENTIALS:
            self.exponentials[result.dtype] += result.numel()
        return result


def floor_table(work: Mapping[str, Callable[[], object]]) -> str:
    """Each is run twice: once to be counted, and once to be timed."""
    rows: list[list[Any]] = []
    for name, call in work.items():
        with _Counting() as counted:
            call()
        started = time.perf_counter()
        call()
        seconds = time.perf_counter() - started
        floor = sum(count / rates(dtype).flops for dtype, count in counted.flops.items())
        floor += sum(count / rates(dtype).exponentials for dtype, count in counted.exponentials.items())
        sizes = counted.flops.total() / 1e9, counted.exponentials.total() / 1e6, counted.calls
        rows.append([name, *sizes, floor, seconds, seconds / floor])
    return table(
        ["Work", "GFLOP", "Million exponentials", "Calls of torch", "Floor, s", "Seconds", "Times the floor"],
        rows,
    )
