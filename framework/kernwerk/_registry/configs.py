"""Components' configs as data: their defaults, their dotted keys, and the form in which they are stored."""

import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.catalogue import Setting, is_required
from kernwerk._registry.discovery import lookup

NAME = "_name_"
#: The key of an object's import path. Unlike a `_target_`, it is never imported.
OBJECT = "_object_"


def complete(kind: str, config: Any, path: str) -> Any:
    """A registered component's config with all its defaults. A `_target_` or an object stays as it is."""
    if is_object(kind, config):
        return config
    given = dict(config) if isinstance(config, Mapping) else {NAME: config}
    if is_target(given) and NAME in given:
        raise KernwerkError(
            f"{path} has both the {kind} {given[NAME]!r} and a {TARGET}. In a YAML file, drop the "
            f"first with `- override /{kind}: null` under defaults."
        )
    if is_target(given) or OBJECT in given:
        return given
    if NAME not in given:
        raise KernwerkError(f"{path} needs the name of a {kind}, as in {{{NAME}:NAME,...}}.")
    entry = lookup(kind, given.pop(NAME))
    known = entry.settings
    for key in given.keys() - known.keys():
        raise KernwerkError(f"The {kind} {entry.name!r} has no setting {key!r}. {suggestion(key, known)}")
    return {NAME: entry.name, **fill_defaults(known, given, path)}


def fill_defaults(known: Mapping[str, Setting], given: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The given values with the known defaults, and with those of each component among them."""
    values = {key: setting.default for key, setting in known.items()} | dict(given)
    for key, setting in known.items():
        value, where = values[key], join(path, key)
        if setting.kind is None or value is None or is_required(value):
            continue
        if setting.many:
            items = value if isinstance(value, list | tuple) else [value]
            values[key] = [complete(setting.kind, item, f"{where}.{i}") for i, item in enumerate(items)]
        else:
            values[key] = complete(setting.kind, value, where)
    return values


def is_object(kind: str, config: Any) -> bool:
    if isinstance(config, list | tuple):  # A list of samples is a data set, as it is to a DataLoader.
        return kind == "data"
    return not isinstance(config, Mapping | str | int | float | None)


def expand(kind: str, config: Any, path: str) -> dict[str, Any]:
    """Write out a config with every default, so that it means the same in later releases.

    The result holds only primitives. No `_target_` is imported. A Python object is recorded by its name, and
    cannot be rebuilt from the result.
    """
    return to_primitives(complete(kind, config, path))


def name_of(config: Mapping[str, Any]) -> str:
    """The short name of an expanded config's component, for titles."""
    return str(config[TARGET]).rpartition(".")[2] if is_target(config) else config[NAME]


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def flatten(config: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Dotted keys, as on the command line: a component's name stands under its own key."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, join(path, key)))
        elif key == NAME:
            flat[path or "task"] = value
        else:
            flat[join(path, key)] = value
    return flat


def to_primitives(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {to_primitives(key): to_primitives(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_primitives(item) for item in value]
    return _describe_object(value)


def _describe_object(value: Any) -> Any:
    import numpy as np

    from kernwerk._interfaces.model import ModelFactory

    if isinstance(value, np.generic | np.ndarray):
        return to_primitives(value.tolist())
    if isinstance(value, Enum):
        return to_primitives(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, partial):
        return {**to_primitives(value.keywords), **to_primitives(value.func)}
    if isinstance(value, ModelFactory):
        return to_primitives(value.cls)
    named = value if hasattr(value, "__qualname__") and hasattr(value, "__name__") else type(value)
    return {"_name_": named.__name__, OBJECT: f"{getattr(named, '__module__', '')}.{named.__qualname__}"}


def objects_in(config: Any) -> Iterator[str]:
    """The import path of every object that a config describes, at any depth."""
    if isinstance(config, Mapping) and OBJECT in config:
        yield str(config[OBJECT])
    elif isinstance(config, Mapping | list | tuple):
        for part in config.values() if isinstance(config, Mapping) else config:
            yield from objects_in(part)


def escaped(config: Any) -> Any:
    """Escape each `${`, which Hydra would resolve in a rerun. Backslashes before it are doubled."""
    return _substitute(config, r"(\\*)\$\{", r"\1\1\\${")


def unescaped(config: Any) -> Any:
    return _substitute(config, r"(?<!\\)(\\*)\1\\\$\{", r"\1${")


def _substitute(value: Any, pattern: str, replacement: str) -> Any:
    if isinstance(value, dict):
        return {key: _substitute(item, pattern, replacement) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_substitute(item, pattern, replacement) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value
