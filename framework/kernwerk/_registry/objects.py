"""Python objects as components: adapted to Kernwerk's interfaces, and described in a stored config."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from kernwerk._data.dataset import as_dataset
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import missing_arguments
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.loss import LossAdapter
from kernwerk._interfaces.model import Model, ModelFactory, ModuleAdapter, as_model
from kernwerk._registry.hooks import KINDS

_ALTERNATIVES = {"model": " or any torch.nn.Module", "loss": " or a function of (prediction, target)"}

#: The key of an object's import path. Unlike a `_target_`, it is never imported.
OBJECT = "_object_"


@dataclass(frozen=True)
class DeferredFactory(ModelFactory):
    """A `Model` with further arguments that are instantiated anew for each call."""

    further: Callable[[], dict[str, Any]]
    feature_layer: str | None

    def __call__(self, shape: Shape) -> Model:
        return as_model(shape, self.cls(shape, **self.arguments, **self.further()), self.feature_layer)

    def for_restoring(self, shape: Shape) -> Model:
        model = self.cls.for_restoring(shape, **self.arguments, **self.further())
        return as_model(shape, model, self.feature_layer)


@dataclass(frozen=True)
class ModuleFactory(ModelFactory):
    """Any module, from a function of the shape."""

    make: Callable[[Shape], object]
    feature_layer: str | None = None

    def __call__(self, shape: Shape) -> Model:
        return as_model(shape, self.make(shape), self.feature_layer)

    def for_restoring(self, shape: Shape) -> Model:
        return self(shape)


def adapt_object(kind: str, given: Any, path: str) -> Any:
    """Adapt an object to the kind's interface. A model becomes a `ModelFactory`."""
    interface = KINDS[kind][1]
    if kind == "model" and isinstance(given, nn.Module):
        cls = type(given) if isinstance(given, Model) else ModuleAdapter
        return ModuleFactory(cls, {}, partial(_constant, given))
    if isinstance(given, ModelFactory if kind == "model" else interface):
        return given
    if kind == "model" and callable(given):
        return ModuleFactory(ModuleAdapter, {}, partial(call_module_maker, given, path))
    if isinstance(given, type):
        raise KernwerkError(f"{path or kind} is the class {given.__name__}. Give an instance of it.")
    if kind == "loss" and callable(given):
        return LossAdapter(given)
    if kind == "data":
        return as_dataset(given)
    raise KernwerkError(
        f"{path or kind} must be a kernwerk.{interface.__name__}{_ALTERNATIVES.get(kind, '')}, "
        f"not {type(given).__name__}."
    )


def _constant(module: nn.Module, shape: Shape) -> nn.Module:
    return module


def call_module_maker(make: Callable[..., object], path: str, shape: Shape) -> object:
    """Call a user's class or function, with the data's shape if it requires one."""
    try:
        return make(shape=shape) if "shape" in missing_arguments(make, {}) else make()
    except KernwerkError:
        raise
    except Exception as error:  # The user's constructor may raise anything, as under Hydra.
        reason = " ".join(str(error).split()).removesuffix(".")
        raise KernwerkError(f"{path} cannot be built: {type(error).__name__}: {reason}.") from error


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
