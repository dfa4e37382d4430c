"""Kernwerk's Lightning module and data module, for a `Trainer` of your own. Runs train on them too."""

from kernwerk.lightning._data import KernwerkDataModule
from kernwerk.lightning._module import KernwerkModule

__all__ = ["KernwerkDataModule", "KernwerkModule"]
