"""The hooks through which every component arrives, built in or not. Each returns {name: class}."""

import pluggy

from kernwerk._data.dataset import Dataset
from kernwerk._interfaces.kernel import Kernel
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Task

PROJECT = "kernwerk"

# A kind is also the name of its Hydra config group.
KINDS: dict[str, tuple[str, type]] = {
    "task": ("register_tasks", Task),
    "data": ("register_datasets", Dataset),
    "model": ("register_models", Model),
    "loss": ("register_losses", Loss),
    "kernel": ("register_kernels", Kernel),
    "solver": ("register_solvers", Solver),
}

hookimpl = pluggy.HookimplMarker(PROJECT)
"""Marks a plugin's hook, such as `register_kernels`, which takes no arguments and returns `{name: class}`."""
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def register_kernels() -> dict[str, type] | None:
    """Subclasses of `Kernel`."""


@_hookspec
def register_losses() -> dict[str, type] | None:
    """Subclasses of `Loss`."""


@_hookspec
def register_models() -> dict[str, type] | None:
    """Subclasses of `Model`."""


@_hookspec
def register_solvers() -> dict[str, type] | None:
    """Subclasses of `Solver`."""


@_hookspec
def register_datasets() -> dict[str, type] | None:
    """Subclasses of `Dataset`."""


@_hookspec
def register_tasks() -> dict[str, type] | None:
    """Subclasses of `Task`."""
