"""Centred kernel alignment that accumulates over batches."""

from copy import deepcopy
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from kernwerk import Kernel, KernwerkError, as_plain, check_memory
from kernwerk.utils import warn
from kernwerk_plugins.hsic._autograd import MIN_ROWS
from kernwerk_plugins.hsic._backends.common import check_finite
from kernwerk_plugins.hsic._cka import cka
from kernwerk_plugins.hsic._statistic import DELTA, check_paired, pair_samples, resolve_kernels

_SERIAL_NUMBERS = count()
# `compute` joins the batches, and makes three copies in float64.
_BYTES_FOR_A_VALUE = 28


class CKA(Metric):
    """The unbiased `cka` of all samples so far, as a torchmetrics metric.

    It keeps the samples, so the result does not depend on how they fall into batches or among ranks. They
    take as much memory as the batches did, and `compute` up to seven times as much again.

    Args:
        x_kernel: The kernel on x. By default linear, or `Delta` for integers. A median bandwidth is fitted
            to all the samples, at each `compute`.
        y_kernel: The kernel on y, with the same default.
        **kwargs: Arguments of `torchmetrics.Metric`, such as `compute_on_cpu`.

    Examples:
        >>> metric = CKA()
        >>> for batch in torch.randn(300, 8).split(50):
        ...     metric.update(batch, batch.flip(1))
        >>> round(metric.compute().item(), 4)
        1.0
    """

    is_differentiable = True
    higher_is_better = True
    full_state_update = False
    _x: list[Tensor]
    _y: list[Tensor]
    _are_tensors = True, True

    def __init__(self, x_kernel: Kernel | None = None, y_kernel: Kernel | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        resolve_kernels(x_kernel, y_kernel)  # Validates them before the first batch.
        self.x_kernel, self.y_kernel = x_kernel, y_kernel
        # A MetricCollection would take two metrics for one if their states were close after the first batch.
        # torchmetrics 1.6 compares only the first state.
        self.add_state("_serial_number", torch.tensor(next(_SERIAL_NUMBERS)), dist_reduce_fx="max")
        self.add_state("_x", [], dist_reduce_fx="cat")
        self.add_state("_y", [], dist_reduce_fx="cat")

    def update(self, x: Any, y: Any) -> None:
        """Add a batch.

        Args:
            x: (n, ...), a tensor, array or frame.
            y: (n, ...), paired with `x`.

        Raises:
            KernwerkError: If the samples are unpaired or not finite, or too many for the free memory.
        """
        # As if there were kernels, since only all the batches show whether integers are codes.
        self._are_tensors = isinstance(x, Tensor), isinstance(y, Tensor)
        x, y = pair_samples(x, y, DELTA, DELTA)
        check_paired(len(x), len(y))
        check_finite(x, "x")
        check_finite(y, "y")
        # Copies, since the caller may write the next batch into the same memory.
        self._x.append(x.clone())
        self._y.append(y.clone())
        self._check_growth()

    def forward(self, x: Any, y: Any) -> Tensor:
        """Add a batch, as `update` does, and return the CKA of this batch alone, which has a gradient."""
        # torchmetrics would copy all the kept samples at each call.
        kept_x, kept_y, self._x, self._y = self._x, self._y, [], []
        try:
            value = super().forward(x, y)
            kept_x.append(self._x[0].detach())
            kept_y.append(self._y[0].detach())
        finally:
            self._x, self._y = kept_x, kept_y
        self._check_growth()
        return value

    def _check_growth(self) -> None:
        """Only when the number of batches has doubled, so that the cost stays linear."""
        if len(self._x).bit_count() == 1:
            _check_memory(self._x, self._y)

    def compute(self) -> Tensor:
        """Compare all samples so far.

        Returns:
            A float32 scalar from −1 to 1. It is 0 if either argument's own HSIC is not positive, and with a
                warning if there are fewer than 4 samples.
        """
        # After a sync among ranks, a state is one tensor.
        batches = [[kept] if isinstance(kept, Tensor) else kept for kept in (self._x, self._y)]
        rows = sum(map(len, batches[0]))
        if rows < MIN_ROWS["unbiased"]:
            message = f"CKA needs at least {MIN_ROWS['unbiased']} rows, and is 0 for these {rows}."
            warn(message)
            return torch.zeros((), device=self.device)
        if any(len({batch.shape[1] for batch in each}) > 1 for each in batches):
            raise KernwerkError(
                "The batches differ in their number of columns. Pad or pool them to one width."
            )
        _check_memory(*batches)
        x, y = map(dim_zero_cat, batches)
        # Copies are fitted, so that no batch or epoch sets the bandwidth of the next.
        x_kernel, y_kernel = (
            deepcopy(kernel).to(x.device) if kernel is not None and kernel.needs_fit() else kernel
            for kernel in (self.x_kernel, self.y_kernel)
        )
        # The integers of arrays may be amounts, which `cka` finds out if it gets them as arrays again.
        x = x if self._are_tensors[0] or x.is_floating_point() else as_plain(x)
        y = y if self._are_tensors[1] or y.is_floating_point() else as_plain(y)
        return cka(x, y, x_kernel, y_kernel).float()


def _check_memory(x: list[Tensor], y: list[Tensor]) -> None:
    needed = _BYTES_FOR_A_VALUE * sum(batch.numel() for batch in (*x, *y))
    what = f"The CKA of {sum(map(len, x)):,} rows"
    check_memory(needed, x[0].device, what, "Give it a random sample of the rows, or pool their columns.")
