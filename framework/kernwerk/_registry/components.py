"""From a component's config to the component.

`_build` has the three steps: resolve the class and its settings, validate the settings, and construct.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import StrictBool
from torch import nn

from kernwerk._data.batches import BATCH_SETTINGS
from kernwerk._data.dataset import DataAdapter
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._instantiate import (
    TARGET,
    check_keywords,
    instantiate,
    is_target,
    keywords,
    locate,
    missing_arguments,
    parameters_of,
    targets_in,
)
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import ModelFactory, ModuleAdapter
from kernwerk._registry.catalogue import KINDS, REQUIRED, Setting, is_required
from kernwerk._registry.configs import (
    NAME,
    complete,
    fill_defaults,
    is_object,
    join,
    objects_in,
)
from kernwerk._registry.discovery import lookup
from kernwerk._registry.hooks import INTERFACES, annotations, settings
from kernwerk._registry.objects import DeferredFactory, ModuleFactory, adapt_object, call_module_maker
from kernwerk.utils import parse_setting


def build(kind: str, config: Any) -> Any:
    """Build a component from its config.

    Args:
        kind: "kernel", "loss", "model", "solver", "data" or "task".
        config: A registered name; `{"_name_": name, setting: value, ...}`; `{"_target_": "module.Class",
            argument: value, ...}`; or an object. A model may be any `nn.Module`, a loss any module or
            function of (prediction, target), and data a torch `Dataset`, `DataLoader` or
            `LightningDataModule`. A setting that is itself a component takes the same forms.

    Returns:
        The component. A model is returned as a `ModelFactory`.

    Raises:
        KernwerkError: If a name or setting is unknown, or a value is missing or invalid.

    Examples:
        >>> build("kernel", {"_name_": "rbf", "sigma": 2})
        RBF(sigma=2)
    """
    check_choice("kind of component", kind, KINDS)
    path = "" if kind == "task" else kind
    return _build(kind, complete(kind, config, path), path)


def _build(kind: str, config: Any, path: str) -> Any:
    """Build from a config that `complete` has returned. `path` is its dotted key, for messages."""
    if is_object(kind, config) and not _implements(kind, config):
        return adapt_object(kind, config, path)

    # Resolve the class, and a value for each of its settings.
    cls, name, values = _resolve(kind, config, path)
    if is_target(config) and ("_args_" in config or not _implements(kind, cls)):
        return _build_with_hydra(kind, cls, config, path)
    values = fill_defaults(settings(cls), values, path)
    recursive = is_target(config) and config.get("_recursive_", True)

    # Validate the values, and build those that are components themselves.
    missing = [f"{join(path, key)}=..." for key, value in values.items() if is_required(value)]
    if missing:
        raise KernwerkError(f"The {kind} {name!r} needs {' and '.join(missing)}")
    if kind == "model":  # It is constructed once the data's shape is known.
        return _model_factory(cls, values, path, recursive)
    arguments = validate_arguments(cls, values, path, recursive)

    # Construct.
    try:
        return cls(**arguments)
    except ValueError as error:
        raise KernwerkError(f"{path}={name}: {error}" if path else str(error)) from error


# Resolving


def _resolve(kind: str, config: Any, path: str) -> tuple[Any, str, dict[str, Any]]:
    """The class or function that a config stands for, its name in messages, and the given settings."""
    if isinstance(config, type):
        return config, config.__name__, {}
    for name in objects_in(config):
        raise KernwerkError(
            f"{path or kind} was the object {name}, which cannot be rebuilt from a config. Pass it again."
        )
    if not is_target(config):
        entry = lookup(kind, config[NAME])
        return entry.cls, entry.name, {key: config[key] for key in entry.settings}
    target, given = locate(config, path), keywords(config)
    # What the constructor does not take of these, the adapter does.
    adapted: dict[str, tuple[str, ...]] = {"model": ("feature_layer", "own_steps"), "data": BATCH_SETTINGS}
    if _implements(kind, target):
        adapted = {"model": ("feature_layer",)}
    check_keywords(target, [key for key in given if key not in adapted.get(kind, ())], path)
    return target, config[TARGET], given


def _implements(kind: str, cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, INTERFACES[kind])


# Validating


def validate_arguments(
    cls: type, values: Mapping[str, Any], path: str, recursive: bool = False
) -> dict[str, Any]:
    """The constructor's arguments: each value converted to its annotated type, or built as a component."""
    return {
        key: _validate_argument(cls, key, value, join(path, key), recursive) for key, value in values.items()
    }


def _validate_argument(cls: type, key: str, value: Any, path: str, recursive: bool) -> Any:
    setting = settings(cls).get(key, Setting(REQUIRED))
    annotation = annotations(cls).get(key, Any) if key in settings(cls) else Any
    if value is None and setting.default is None:
        return None
    if setting.kind is None:
        value = _instantiate_targets(annotation, value, path, recursive)
        if isinstance(value, partial):
            check_keywords(value.func, value.keywords, path)
        return parse_setting(annotation, value, path)
    if value is None:
        raise KernwerkError(f"{path} cannot be null. Name a {setting.kind}.")
    if setting.many:
        return [_build(setting.kind, item, f"{path}.{i}") for i, item in enumerate(value)]
    return _build(setting.kind, value, path)


def _instantiate_targets(annotation: Any, value: Any, path: str, recursive: bool) -> Any:
    """Instantiate each `_target_` in a value. For a `Callable`, it becomes a partial.

    A setting annotated `dict[str, Any]` gets the config itself. So does an untyped one, unless `recursive`.
    """
    if not any(targets_in(value)):
        return value
    types = list(_union_members(annotation))
    if any(map(_is_untyped_mapping, types)) or (Any in types and not recursive):
        return value
    if is_target(value):
        is_partial = any((get_origin(each) or each) is Callable for each in types)
        return instantiate(value, path, _partial_=is_partial)
    item_types = next(filter(None, map(get_args, types)), (Any,))
    if isinstance(value, Mapping):
        return {
            key: _instantiate_targets(item_types[-1], item, f"{path}.{key}", recursive)
            for key, item in value.items()
        }
    return [
        _instantiate_targets(item_types[0], item, f"{path}.{i}", recursive) for i, item in enumerate(value)
    ]


def _union_members(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _union_members(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _union_members(member)
    else:
        yield annotation


def _is_untyped_mapping(annotation: Any) -> bool:
    is_mapping = (get_origin(annotation) or annotation) in (dict, Mapping)
    return is_mapping and get_args(annotation)[1:] in ((), (Any,))


# Constructing models, and what does not subclass Kernwerk's interfaces


def _model_factory(cls: type, values: dict[str, Any], path: str, recursive: bool) -> ModelFactory:
    layer = None if "feature_layer" in settings(cls) else values.pop("feature_layer", None)
    # A layer among the settings draws its weights when it is instantiated, which must follow the seeding.
    deferred = {key: value for key, value in values.items() if any(targets_in(value))}
    arguments = validate_arguments(cls, {key: values[key] for key in values if key not in deferred}, path)
    if layer is None and not deferred:
        return ModelFactory(cls, arguments)
    return DeferredFactory(cls, arguments, partial(validate_arguments, cls, deferred, path, recursive), layer)


def _build_with_hydra(kind: str, target: Callable[..., Any], config: Mapping[str, Any], path: str) -> Any:
    """Let Hydra call any class or function, and adapt the result to the kind's interface."""
    config, name = dict(config), f"{path}.{TARGET}={config[TARGET]}"
    if kind == "model":
        if isinstance(target, type) and not issubclass(target, nn.Module):
            raise KernwerkError(f"{name} must be a torch.nn.Module, or make one.")
        takes_layer = "feature_layer" in (parameters_of(target) or ())
        layer = None if takes_layer else config.pop("feature_layer", None)
        own_steps = parse_setting(StrictBool | None, config.pop("own_steps", None), join(path, "own_steps"))
        make = partial(_instantiate_module, config, path, name)
        return ModuleFactory(ModuleAdapter, {}, make, layer, target, own_steps)
    if kind == "data":  # Instantiated later, under the run's seed.
        batch = {
            key: config.pop(key)
            for key in BATCH_SETTINGS
            if key in config and key not in (parameters_of(target) or ())
        }
        return DataAdapter(partial(instantiate, config, path), batch)
    is_partial = kind == "loss" and _is_loss_function(target, config)
    return adapt_object(kind, instantiate(config, path, _partial_=is_partial), name)


def _instantiate_module(config: Mapping[str, Any], path: str, name: str, shape: Shape) -> object:
    return call_module_maker(instantiate({**config, "_partial_": True}, path), name, shape)


def _is_loss_function(target: Callable[..., Any], config: Mapping[str, Any]) -> bool:
    """A loss function still lacks the prediction and the target. A function that makes a loss does not."""
    if isinstance(target, type):
        return False
    return parameters_of(target) is None or len(missing_arguments(target, config)) >= 2
