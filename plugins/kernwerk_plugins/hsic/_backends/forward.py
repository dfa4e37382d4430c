"""A kernel of which only `forward` is known: its blocks, their gradients, and whether float32 will do.

Nothing is known about how its formula cancels. So float32 is used only where a block shows it to be accurate.
"""

import math

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.hsic._backends.common import (
    ENTRY_RANGE,
    KernelInput,
    block_with,
    float32_products_are_exact,
)

# On fewer rows, float64 costs less than finding out whether it is needed.
_MIN_FLOAT32_ROWS = 224
# The size of the block that is tried in both types, and the error allowed there, over its contrast.
_TRIED_COLUMNS, _COLUMNS_FOR_A_ROW, _MAX_ERROR = 48, 6, 1e-4
_MAX_NORM_RATIO = 30


class ForwardKernel:
    """The kernel with its rows and state in one dtype, cut off from the caller's graph."""

    def __init__(self, side: KernelInput, dtype: torch.dtype) -> None:
        self._kernel, rows = side.kernel, side.sources[0]
        self.points = side.points(rows.detach().to(dtype, copy=rows.is_inference()))
        #: Whether each source needs a gradient.
        self.wanted = [each.requires_grad and torch.is_grad_enabled() for each in side.sources]
        # Replacing the state takes long. A number in float64 serves either dtype as it is.
        self._state = {
            name: each.detach().to(dtype).requires_grad_(is_wanted)
            for name, each, is_wanted in zip(side.names, side.sources[1:], self.wanted[1:], strict=True)
            if is_wanted or each.dtype != (dtype if each.ndim else torch.float64)
        }
        self.learned = [each for each in self._state.values() if each.requires_grad]

    def block(self, x: Tensor, z: Tensor) -> Tensor:
        return block_with(self._kernel, self._state, x, z).to(x.dtype)

    def graph(self, x: Tensor, z: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """A block, and the leaves of its gradient: its arguments if that is wanted, and then what is learned.

        Without `z` it is x's own block. By symmetry, x's gradient is then twice that in the first argument.
        """
        ends = [x] if z is None else [x, z]
        if not self.wanted[0]:
            return self.block(x, ends[-1]), self.learned
        ends = [each.detach().requires_grad_() for each in ends]
        return self.block(ends[0], x if z is None else ends[1]), [*ends, *self.learned]

    def check(self, gradients: list[Tensor], name: str) -> None:
        if not all(math.isfinite(gradient.sum()) for gradient in gradients):
            raise KernwerkError(
                f"The gradient of {type(self._kernel).__name__} on {name} is not finite. If it takes the "
                "square root of a distance, which is 0 between equal rows, use torch.cdist instead."
            )

    def for_sources(self, gradients: list[Tensor]) -> list[Tensor | None]:
        """The gradients that are wanted, with None in the places of the others."""
        found = iter(gradients)
        return [next(found) if is_wanted else None for is_wanted in self.wanted]


def backward(block: Tensor, leaves: list[Tensor], weight: Tensor) -> list[Tensor]:
    """The gradient of Σ weight∘block in each leaf."""
    if not (leaves and block.requires_grad):
        return [*map(torch.zeros_like, leaves)]
    return [*torch.autograd.grad(block, leaves, weight.to(block.dtype), materialize_grads=True)]


def may_try_float32(side: KernelInput) -> bool:
    return side.sources[0].shape[0] >= _MIN_FLOAT32_ROWS and float32_products_are_exact()


@torch.no_grad()
def is_accurate(side: KernelInput, gram: Tensor | None = None) -> bool:
    """Whether a block agrees in float32 and float64. The former is part of `gram`, if that is known."""
    wide = ForwardKernel(side, torch.float64)
    norms = torch.linalg.vector_norm(wide.points, dim=1).numpy(force=True)
    if not norms.max() < _MAX_NORM_RATIO * _median(norms):  # Too few of an outlier's entries would be tried.
        return False
    # The block has entries of the diagonal, where distances cancel most, and those of the farthest row.
    farthest, step = int(norms.argmax()), len(norms) // _TRIED_COLUMNS
    rows, columns = (slice(farthest % each, None, each) for each in (step * _COLUMNS_FOR_A_ROW, step))
    if gram is None:
        narrow = ForwardKernel(side, torch.float32)
        block = narrow.block(narrow.points[rows], narrow.points[columns])
    else:
        block = gram[rows, columns]
    exact = wide.block(wide.points[rows], wide.points[columns]).numpy(force=True)
    if not 1 / ENTRY_RANGE < abs(exact).max() < ENTRY_RANGE:
        return False
    contrast = _median(abs(np.diff(exact[1:] - exact[:-1])))  # About what centring leaves of an entry.
    return abs(block.numpy(force=True) - exact).max() <= _MAX_ERROR * contrast


def _median(values: np.ndarray) -> float:
    return np.sort(values, None)[values.size // 2]  # On so few, `np.median` takes five times as long.
