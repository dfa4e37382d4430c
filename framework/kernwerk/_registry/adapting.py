"""Makes a component of an object, or of a `_target_`, that need not subclass Kernwerk's interfaces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from kernwerk._data.adapters import DataAdapter, as_dataset
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, check_keywords, instantiate, keywords, parameters_of
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.loss_adapter import LossAdapter
from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._interfaces.model_adapter import ModuleAdapter, as_model
from kernwerk._registry.hooks import KINDS

_ALTERNATIVES = {"model": " or any torch.nn.Module", "loss": " or a function of (prediction, target)"}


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
        return ModuleFactory(ModuleAdapter, {}, partial(_call_factory, given, path))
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


def from_target(kind: str, target: Callable[..., Any], config: Mapping[str, Any], path: str) -> Any:
    """The component that Hydra makes of `config`, whose `_target_` is `target`."""
    config = dict(config)
    own_layer = kind != "model" or "feature_layer" in (parameters_of(target) or ())
    layer = None if own_layer else config.pop("feature_layer", None)
    check_keywords(target, keywords(config), path)
    if kind == "model":
        if isinstance(target, type) and not issubclass(target, nn.Module):
            raise KernwerkError(f"{path}.{TARGET}={config[TARGET]} must be a torch.nn.Module, or make one.")
        return ModuleFactory(ModuleAdapter, {}, partial(_instantiated, config, path), layer)
    if kind == "data":  # Instantiated later, under the run's seed.
        return DataAdapter(partial(instantiate, config, path))
    # A loss function still lacks the prediction and the target, while a function that makes a loss does not.
    is_partial = (
        kind == "loss" and not isinstance(target, type) and len(_missing_arguments(target, config)) >= 2
    )
    return adapt_object(
        kind, instantiate(config, path, _partial_=is_partial), f"{path}.{TARGET}={config[TARGET]}"
    )


def _missing_arguments(target: Callable[..., Any], given: Mapping[str, Any]) -> list[str]:
    """The required parameters that `given` has no value for."""
    known = parameters_of(target)
    if known is None:
        return ["prediction", "target"]
    named = [each for each in known.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    unfilled = named[len(given.get("_args_", ())) :]
    return [each.name for each in unfilled if each.default is each.empty and each.name not in given]


def _constant(module: nn.Module, shape: Shape) -> nn.Module:
    return module


def _instantiated(config: Mapping[str, Any], path: str, shape: Shape) -> object:
    return _call_factory(
        instantiate({**config, "_partial_": True}, path), f"{path}.{TARGET}={config[TARGET]}", shape
    )


def _call_factory(make: Callable[..., object], path: str, shape: Shape) -> object:
    try:
        return make(shape=shape) if "shape" in _missing_arguments(make, {}) else make()
    except KernwerkError:
        raise
    except Exception as error:  # The user's constructor may raise anything, as under Hydra.
        reason = " ".join(str(error).split()).removesuffix(".")
        raise KernwerkError(f"{path} cannot be built: {type(error).__name__}: {reason}.") from error
