"""Python objects as components, adapted to Kernwerk's interfaces."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from kernwerk._data.batches import ONE_TENSOR, Forward
from kernwerk._data.dataset import Data, Dataset, as_dataset, open_data
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import missing_arguments
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.loss import LossAdapter
from kernwerk._interfaces.model import Model, ModelFactory, ModuleAdapter, as_model
from kernwerk._interfaces.task import Run
from kernwerk._registry.hooks import INTERFACES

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
    #: The module, its class, or the function that makes it.
    source: Any = None
    #: Whether `kernwerk train` keeps a LightningModule's `training_step`. With None it does if there is one.
    own_steps: bool | None = False

    @property
    def module_class(self) -> type | None:
        made = self.source.func if isinstance(self.source, partial) else self.source
        made = type(made) if isinstance(made, nn.Module) else made
        return made if isinstance(made, type) and issubclass(made, nn.Module) else None

    def __call__(self, shape: Shape) -> Model:
        return as_model(shape, self.make(shape), self.feature_layer)

    def for_restoring(self, shape: Shape) -> Model:
        return self(shape)


def forward_of(factory: ModelFactory) -> Forward:
    """What the model will take of a batch."""
    is_own = factory.cls is ModuleAdapter and not issubclass(factory.module_class or nn.Module, Model)
    return Forward.of(factory.module_class) if is_own else ONE_TENSOR


def open_dataset(data: Dataset, model: ModelFactory, run: Run) -> AbstractContextManager[Data]:
    """Load a task's data set as `train` does, in a `with` block. All ranks make this call.

    Unlike `Dataset.load`, it gives the inputs that this model takes, and a data module stays set up until
    the block ends.
    """
    return open_data(data, run.seed, run.ranks, forward_of(model))


def adapt_object(kind: str, given: Any, path: str) -> Any:
    """Adapt an object to the kind's interface. A model becomes a `ModelFactory`."""
    interface = INTERFACES[kind]
    if kind == "model" and isinstance(given, nn.Module):
        cls = type(given) if isinstance(given, Model) else ModuleAdapter
        return ModuleFactory(cls, {}, partial(_constant, given), source=given)
    if isinstance(given, ModelFactory if kind == "model" else interface):
        return given
    if kind == "model" and callable(given):
        return ModuleFactory(ModuleAdapter, {}, partial(call_module_maker, given, path), source=given)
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
