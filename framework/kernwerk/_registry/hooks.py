"""The hooks through which every component arrives, built in or not, and the settings of its class."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import pluggy

from kernwerk._data.dataset import Dataset
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.kernel import Kernel
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Task
from kernwerk._registry.catalogue import PROJECT, REQUIRED, Entry, Setting

INTERFACES: dict[str, type] = {
    "task": Task,
    "data": Dataset,
    "model": Model,
    "loss": Loss,
    "kernel": Kernel,
    "solver": Solver,
}
_HOOKS = {
    "task": "register_tasks",
    "data": "register_datasets",
    "model": "register_models",
    "loss": "register_losses",
    "kernel": "register_kernels",
    "solver": "register_solvers",
}
# The annotations that make a setting a component. A model arrives as a factory, and a task is no setting.
_KIND_OF = {ModelFactory: "model", Dataset: "data", Loss: "loss", Kernel: "kernel", Solver: "solver"}
_TYPE_NAMES = {str: "str", Path: "str", float: "float", dict: "dict", Mapping: "dict", type(None): "None"}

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


def call_hooks(plugin: object, package: str) -> list[Entry] | None:
    """The components that the plugin's hooks offer, or None if it has no hook."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(plugin)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        return None
    entries = []
    for kind, hook in _HOOKS.items():
        interface = INTERFACES[kind]
        for offered in getattr(manager.hook, hook)():
            if not (isinstance(offered, Mapping) and all(isinstance(name, str) for name in offered)):
                raise KernwerkError(f"{hook} must return {{name: class}}, not {offered!r}")
            for name, cls in offered.items():
                if not (isinstance(cls, type) and issubclass(cls, interface)):
                    raise KernwerkError(f"{name!r} is not a subclass of kernwerk.{interface.__name__}")
                entries.append(_describe(kind, name, cls, package))
    return entries


def _describe(kind: str, name: str, cls: type, package: str) -> Entry:
    description = inspect.cleandoc(cls.__doc__ or "").partition("\n")[0]
    return Entry(kind, name, package, description, settings(cls), getattr(cls, "default_loss", None), cls)


@cache
def annotations(cls: type) -> dict[str, Any]:
    """Those of a component's constructor."""
    try:
        return get_type_hints(inspect.getattr_static(cls, "__init__"), include_extras=True)
    except NameError:  # Names imported only for type checking; the constructor is left to check its values.
        return {}


@cache
def settings(cls: type) -> dict[str, Setting]:
    """A component's settings, read from its constructor."""
    constructor = inspect.getattr_static(cls, "__init__")
    first = 2 if issubclass(cls, Model) else 1  # After self, and after a model's shape.
    found = {}
    for parameter in list(inspect.signature(constructor).parameters.values())[first:]:
        default = REQUIRED if parameter.default is parameter.empty else parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY and default is REQUIRED:
            raise TypeError(
                f"{cls.__name__} takes {parameter.name} by position only, but settings are passed by name"
            )
        if _is_plain(default):  # Other defaults cannot be written in YAML, so they are not settings.
            found[parameter.name] = _read_setting(annotations(cls).get(parameter.name, Any), default)
    return found


def _read_setting(annotation: Any, default: Any) -> Setting:
    default = list(default) if isinstance(default, tuple) else default
    inner, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    keys = next((settings(mark) for mark in marks if isinstance(mark, type) and is_dataclass(mark)), {})
    by_key = {key: setting.types for key, setting in keys.items()}
    plain = Setting(default, types=sorted({*_type_names(annotation)}), types_by_key=by_key)
    if get_origin(inner) in (Union, UnionType):
        options = [option for option in get_args(inner) if option is not type(None)]
        inner = options[0] if len(options) == 1 else inner
    many = get_origin(inner) in (list, tuple, Sequence) and bool(get_args(inner))
    kind = _KIND_OF.get(get_args(inner)[0] if many else inner)
    if kind is None:
        return plain
    names = [mark for mark in marks if isinstance(mark, str | dict)]  # As in Annotated[Kernel, "rbf"].
    if names:
        default = names if many else names[0]
    return replace(plain, default=default, kind=kind, many=many)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return value is None or type(value) in (bool, int, float, str)


def _type_names(annotation: Any) -> Iterator[str]:
    """The plain types in an annotation, such as list and str for Sequence[Path]."""
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        yield from _type_names(parts[0])
    elif origin is Literal:
        yield from ("None" if part is None else "other" for part in parts)
    elif origin is list or (origin in (Union, UnionType, tuple, Sequence) and parts):
        if origin not in (Union, UnionType):
            yield "list"
        yield from (name for part in parts if part is not ... for name in _type_names(part))
    else:
        yield _TYPE_NAMES.get(origin, "other")
