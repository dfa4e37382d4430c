"""The base class of modules that keep their state in float64."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class Float64Module(nn.Module):
    """A module that stays on the CPU when it is moved to Apple's MPS, which has no float64."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self if fn(torch.empty(0, dtype=torch.float32)).is_mps else super()._apply(fn, recurse)
