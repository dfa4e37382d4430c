"""Centred kernel alignment that accumulates over batches."""

import warnings
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from kernwerk import Kernel, KernwerkWarning
from kernwerk_plugins.hsic._cka import alignment, hsic_terms
from kernwerk_plugins.hsic._options import MIN_ROWS
from kernwerk_plugins.hsic._statistic import resolve_kernels
from kernwerk_plugins.kernels import Linear

_SERIAL_NUMBERS = count()


class CKA(Metric):
    """Minibatch CKA (Nguyen, Raghu and Kornblith), as a torchmetrics metric.

    `update(x, y)` adds a batch's three unbiased HSICs, weighted by its rows, and `compute()` takes their
    ratio as `cka` does, over all ranks. For shuffled batches of any size, that estimates the CKA of the whole
    data. A batch of fewer than 4 rows is left out, with a warning.

    Args:
        x_kernel: The kernel on x. By default linear. A median bandwidth is fitted to this process's first
            batch and outlasts `reset`, so give a bandwidth where there are several ranks.
        y_kernel: The kernel on y. By default linear.
        **kwargs: Arguments of `torchmetrics.Metric`.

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
    #: The weighted sums of HSIC(x, y), HSIC(x, x) and HSIC(y, y).
    _sums: Tensor
    _left_out: Tensor

    def __init__(self, x_kernel: Kernel | None = None, y_kernel: Kernel | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.x_kernel, self.y_kernel = resolve_kernels(
            *(Linear() if k is None else k for k in (x_kernel, y_kernel))
        )
        # A MetricCollection would take two metrics for one if their states were close after the first batch.
        # torchmetrics 1.6 compares only the first state.
        self.add_state("_serial_number", torch.tensor(next(_SERIAL_NUMBERS)), dist_reduce_fx="max")
        self.add_state("_sums", torch.zeros(3, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("_left_out", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, x: Tensor, y: Tensor) -> None:
        """Add a batch.

        Args:
            x: (n, ...).
            y: (n, ...), paired with `x`.
        """
        if len(x) == len(y) < MIN_ROWS["unbiased"]:
            self._left_out = self._left_out + len(x)
            return
        self._sums = self._sums + len(x) * hsic_terms(x, y, (self.x_kernel, self.y_kernel), "unbiased")

    def compute(self) -> Tensor:
        """Combine the batches so far.

        Returns:
            A float32 scalar from −1 to 1. It is 0 if either argument's own HSIC is not positive.
        """
        if left_out := int(self._left_out):
            message = f"CKA left out {left_out} rows, because a batch needs at least {MIN_ROWS['unbiased']}."
            warnings.warn(message, KernwerkWarning, stacklevel=3)
        return alignment(self._sums).float()
