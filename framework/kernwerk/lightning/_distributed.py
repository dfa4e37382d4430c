"""Runs a module's model under FSDP."""

from collections.abc import Callable
from typing import TypeVar

from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import FSDPStrategy
from torch import nn

T = TypeVar("T")


def fsdp_root(module: LightningModule) -> nn.Module | None:
    """The FSDP wrapper that gathers the module's sharded parameters, or None without FSDP."""
    strategy = module._trainer and module._trainer.strategy
    return strategy.model if isinstance(strategy, FSDPStrategy) and strategy.model is not module else None


def with_full_params(module: LightningModule, function: Callable[[], T]) -> T:
    """Call a function that runs the model outside a step, with FSDP's parameters gathered."""
    root = fsdp_root(module)
    if root is None:
        return function()
    # FSDP gathers parameters around `forward` alone. Lightning routes its own steps in this way too.
    vars(module)["forward"] = lambda _: function()
    try:
        return root(None)
    finally:
        del module.forward
