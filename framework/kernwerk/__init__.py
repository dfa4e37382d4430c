"""Kernwerk's core: the interfaces that plugins implement, and `fit` and `load` for use from Python."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernwerk._api import *  # noqa: F403
    from kernwerk._api import __all__ as __all__
else:
    # The names load torch, which the command line's help and errors do without. So they arrive at first use.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            api = import_module("kernwerk._api")
            globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'kernwerk' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
