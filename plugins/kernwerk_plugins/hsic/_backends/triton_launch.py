"""Prepare the inputs of the Triton kernels, launch them and reduce their results, with one host sync."""

import math
from typing import Any

import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.hsic._backends.common import BackendResult, GramSummary, centring_shifts
from kernwerk_plugins.hsic._backends.triton_kernels import (
    BLOCK,
    COLUMN,
    LOG2_E,
    NARROW,
    SCALE,
    WIDE,
    sum_products,
    sum_rows,
)

_BLOCK = BLOCK.value
_COLUMN, _NARROW, _WIDE = COLUMN.value, NARROW.value, WIDE.value
# Few blocks of rows would leave a large GPU idle, so the columns are cut into spans too.
_PROGRAMS = 512
# The range of the largest squared norm of centred features in which tiles are accurate. Below it every
# entry rounds to nearly 1. Above it products cancel, and much later differences do.
_MIN_NORM = 0.1
_MAX_NORMS = {_COLUMN: 1e14, _NARROW: 250.0, _WIDE: 250.0}


class _SplitFeatures:
    """Gaussian features as the kernels read them: centred, padded, and split into two parts."""

    def __init__(self, features: Tensor) -> None:
        self.needs_gradient = features.requires_grad and torch.is_grad_enabled()
        features = features.detach()
        m, self.width = features.shape
        self.chunk = _COLUMN if self.width == 1 else _NARROW if self.width <= _NARROW else _WIDE
        self.centred = features.new_zeros(m + -m % _BLOCK, self.width + -self.width % self.chunk)
        torch.sub(features, features.mean(0), out=self.centred[:m, : self.width])
        norms = torch.linalg.vecdot(self.centred, self.centred)
        self.largest_norm = norms.max()
        scaled = self.centred if self.chunk == _COLUMN else self.centred * SCALE.value
        high = scaled.to(torch.float32 if self.chunk == _COLUMN else torch.float16)
        low = (scaled - high).to(high.dtype)
        half_norms = norms.mul_(LOG2_E.value / 2).float()
        self.arguments = high, low, half_norms, self.centred.shape[1]


class _Grid:
    """This rank's blocks of rows, each with all spans of columns."""

    def __init__(self, m: int, ranks: Ranks, device: torch.device) -> None:
        blocks = math.ceil(m / _BLOCK)
        share = ranks.share(blocks)
        own = share.stop - share.start
        span = math.ceil(blocks / math.ceil(_PROGRAMS / max(own, 1)))
        self._shape, self._sizes = (own, math.ceil(blocks / span)), (m, share.start, span)
        self._ranks, self._device, self._padded = ranks, device, blocks * _BLOCK
        self.rows = slice(share.start * _BLOCK, share.stop * _BLOCK)
        # A third stage loads a whole tile ahead, but takes more shared memory than smaller GPUs have.
        hopper = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9
        self._options = {"num_warps": 4, "num_stages": 3 if hopper else 2}

    def zeros(self, *width: int) -> Tensor:
        """Allocate the output of each program."""
        own, spans = self._shape
        return torch.zeros(spans, own * _BLOCK, *width, dtype=torch.float64, device=self._device)

    def launch(
        self, kernel: Any, first: _SplitFeatures, second: _SplitFeatures, *arrays: Tensor, **flags: bool
    ) -> None:
        if self._shape[0]:
            arguments = *first.arguments, *second.arguments, *arrays, *self._sizes
            chunks = {"K_CHUNK": first.chunk, "L_CHUNK": second.chunk}
            kernel[self._shape](*arguments, **chunks, **flags, **self._options)

    def gather(self, own: Tensor) -> Tensor:
        """Assemble all ranks' rows."""
        if self._ranks.count == 1:
            return own
        whole = own.new_zeros(self._padded, *own.shape[1:])
        whole[self.rows] = own
        return self._ranks.sum(whole)


def run_kernels(u: Tensor, v: Tensor, unbiased: bool, ranks: Ranks) -> BackendResult | None:
    """Return None if float32 is too coarse for the features. Checking that first would add a host sync."""
    m, sides, grid = len(u), (_SplitFeatures(u), _SplitFeatures(v)), _Grid(len(u), ranks, u.device)
    # Where the order is free the wider side goes first, which leaves fewer variants to compile.
    wider, narrower = (0, 1) if sides[0].chunk >= sides[1].chunk else (1, 0)
    parts = grid.zeros(), grid.zeros()
    grid.launch(sum_rows, sides[wider], sides[narrower], parts[wider], parts[narrower])
    sums = grid.gather(torch.stack(parts, 2).sum(0)).T.contiguous()
    off_diagonal = sums[:, :m].sum(1, keepdim=True)
    diagonal = 0 if unbiased else 1
    shifts = centring_shifts(sums + diagonal, off_diagonal + m * diagonal, m, unbiased)
    rounded = shifts.float()

    gradients: list[Tensor | None] = [None, None]
    for i in [i for i in (0, 1) if sides[i].needs_gradient] or [narrower]:
        totals, gradient = _second_pass(grid, sides[1 - i], sides[i], rounded[1 - i], rounded[i])
        gradients[i] = None if gradient is None else grid.gather(gradient)[:m]
    total = grid.gather(totals)[:m].sum()
    if not unbiased:
        total += torch.dot(*(1 - 2 * shifts[:, :m]))

    scalars = torch.stack([total, *off_diagonal[:, 0], *(side.largest_norm for side in sides)]).tolist()
    for side, norm in zip(sides, scalars[3:], strict=True):
        if not _MIN_NORM < norm < _MAX_NORMS[side.chunk]:
            return None
    means = [each / (m * (m - 1)) for each in scalars[1:3]]
    return BackendResult(scalars[0], [u, v], gradients, [GramSummary(m, mean, mean) for mean in means])


def _second_pass(
    grid: _Grid, other: _SplitFeatures, side: _SplitFeatures, *shifts: Tensor
) -> tuple[Tensor, Tensor | None]:
    """For this rank's rows: their parts of the total, and its gradient in `side` if that is wanted."""
    totals = weight_sums = grad_sums = grid.zeros()
    if side.needs_gradient:
        weight_sums, grad_sums = grid.zeros(), grid.zeros(side.centred.shape[1])
    grid.launch(
        sum_products,
        other,
        side,
        *shifts,
        totals,
        weight_sums,
        grad_sums,
        BACKWARD=side.needs_gradient,
    )
    if not side.needs_gradient:
        return totals.sum(0), None
    half = grad_sums.sum(0)
    if side.chunk != _COLUMN:
        half.addcmul_(weight_sums.sum(0)[:, None], side.centred[grid.rows], value=-1)
    return totals.sum(0), half[:, : side.width] * 2
