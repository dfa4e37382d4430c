"""Every installed component by kind and name, collected from entry points."""

import inspect
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points

import pluggy

from kernwerk import _hooks
from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice
from kernwerk._interfaces.data import Dataset
from kernwerk._interfaces.kernel import Kernel
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Task

# A kind is also the name of its Hydra config group.
KINDS: dict[str, tuple[str, type]] = {
    "task": ("register_tasks", Task),
    "data": ("register_datasets", Dataset),
    "model": ("register_models", Model),
    "loss": ("register_losses", Loss),
    "kernel": ("register_kernels", Kernel),
    "solver": ("register_solvers", Solver),
}


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    cls: type
    package: str

    @property
    def description(self) -> str:
        return inspect.cleandoc(self.cls.__doc__ or "").partition("\n")[0]


def components(kind: str) -> dict[str, Entry]:
    return _installed()[kind]


def lookup(kind: str, name: object) -> Entry:
    check_choice("kind of component", kind, KINDS)
    check_choice("data set" if kind == "data" else kind, name, components(kind))
    return components(kind)[str(name)]


@cache
def _installed() -> dict[str, dict[str, Entry]]:
    found: dict[str, dict[str, Entry]] = {kind: {} for kind in KINDS}
    # Our own entry points go first, so that installing a package never changes what a built-in name means.
    points = sorted(entry_points(group=_hooks.PROJECT), key=lambda p: (_package(p) != _hooks.PROJECT, p.name))
    for point in points:
        try:
            entries = _entries_of(point)
        except Exception as error:  # One broken plugin must not take the others with it.
            _warn(f"Skipped the plugin {point.name!r} of {_package(point)}: {type(error).__name__}: {error}")
            continue
        for entry in entries:
            first = found[entry.kind].setdefault(entry.name, entry)
            if first.cls is not entry.cls:
                _warn(
                    f"Both {first.package} and {entry.package} register the {entry.kind} {entry.name!r}. "
                    f"That of {first.package} is used; rename the other to reach it."
                )
    return {kind: dict(sorted(entries.items())) for kind, entries in found.items()}


def _entries_of(point: EntryPoint) -> list[Entry]:
    manager = pluggy.PluginManager(_hooks.PROJECT)
    manager.add_hookspecs(_hooks)
    manager.register(point.load())
    manager.check_pending()
    entries = []
    for kind, (hook, interface) in KINDS.items():
        for offered in getattr(manager.hook, hook)():
            for name, cls in offered.items():
                if not (isinstance(cls, type) and issubclass(cls, interface)):
                    raise KernwerkError(f"{name!r} is not a subclass of kernwerk.{interface.__name__}")
                entries.append(Entry(kind, name, cls, _package(point)))
    return entries


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _warn(message: str) -> None:
    warnings.warn(message, KernwerkWarning, stacklevel=2)
