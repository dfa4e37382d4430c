"""A component's settings, read from its constructor."""

import inspect
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._registry.hooks import KINDS

REQUIRED = "???"  # OmegaConf's mark for a value that the user must give

_KIND_OF = {interface: kind for kind, (_, interface) in KINDS.items() if kind not in ("task", "model")}
_KIND_OF[ModelFactory] = "model"


@dataclass(frozen=True)
class Setting:
    """A parameter of a component's constructor."""

    annotation: Any
    default: Any
    #: Set where the value is itself a component, or with `many` a list of them.
    kind: str | None = None
    many: bool = False


def is_required(value: Any) -> bool:
    return isinstance(value, str) and value == REQUIRED


@cache
def settings(cls: type) -> dict[str, Setting]:
    """A component's settings, read from its constructor."""
    constructor = inspect.getattr_static(cls, "__init__")
    try:
        hints = typing.get_type_hints(constructor, include_extras=True)
    except NameError:  # Names imported only for type checking; the constructor is left to check its values.
        hints = {}
    first = 2 if issubclass(cls, Model) else 1  # After self, and after a model's shape.
    found = {}
    for parameter in list(inspect.signature(constructor).parameters.values())[first:]:
        default = REQUIRED if parameter.default is parameter.empty else parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY and default is REQUIRED:
            raise TypeError(
                f"{cls.__name__} takes {parameter.name} by position only, but settings go by name"
            )
        if _is_plain(default):  # Other defaults cannot be written in YAML, so they are not settings.
            found[parameter.name] = _read_setting(hints.get(parameter.name, Any), default)
    return found


def _read_setting(annotation: Any, default: Any) -> Setting:
    default = list(default) if isinstance(default, tuple) else default
    inner, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    if get_origin(inner) in (Union, UnionType):
        options = [option for option in get_args(inner) if option is not type(None)]
        inner = options[0] if len(options) == 1 else inner
    many = get_origin(inner) in (list, tuple, Sequence) and bool(get_args(inner))
    kind = _KIND_OF.get(get_args(inner)[0] if many else inner)
    if kind is None:
        return Setting(annotation, default)
    names = [mark for mark in marks if isinstance(mark, str | dict)]  # As in Annotated[Kernel, "rbf"].
    if names:
        default = names if many else names[0]
    return Setting(annotation, default, kind, many)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return value is None or type(value) in (bool, int, float, str)
