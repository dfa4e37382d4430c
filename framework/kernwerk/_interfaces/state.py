"""Loads a `state_dict` into a module whose tensors get their sizes from the data."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def restore(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, also for a module that learns the size of some tensors from the data."""
    resize_empty(module, state)
    module.load_state_dict(state)


def resize_empty(module: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> None:
    """Give each empty parameter or buffer the stored size and dtype."""
    for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
        if name in state and isinstance(tensor, Tensor) and tensor.numel() == 0:
            tensor.data = torch.empty_like(state[name], device=tensor.device)
