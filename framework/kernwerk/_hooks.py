"""The hooks through which every component arrives, built in or not. Each returns {name: class}."""

import pluggy

PROJECT = "kernwerk"

hookimpl = pluggy.HookimplMarker(PROJECT)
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
