"""Describes Python objects in a config by primitives, so that the config can be stored."""

import os
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from kernwerk._interfaces.model import ModelFactory

#: The key of an object's import path. Unlike a `_target_`, it is never imported.
OBJECT = "_object_"


def to_primitives(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {to_primitives(key): to_primitives(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_primitives(item) for item in value]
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
