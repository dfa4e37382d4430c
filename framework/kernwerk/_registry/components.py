"""From a component's config to the component."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._instantiate import TARGET, check_keywords, is_target, keywords, locate, targets_in
from kernwerk._interfaces.model import ModelFactory
from kernwerk._registry.adapting import DeferredFactory, adapt_object, from_target
from kernwerk._registry.discovery import lookup
from kernwerk._registry.hooks import KINDS
from kernwerk._registry.objects import OBJECT, objects_in, to_primitives
from kernwerk._registry.setting_values import plain_value
from kernwerk._registry.signatures import REQUIRED, Setting, settings

NAME = "_name_"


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
    return _construct(kind, _completed(kind, config, path), path)


def expand(kind: str, config: Any, path: str) -> dict[str, Any]:
    """Write out a config with every default, so that it means the same in later releases.

    The result holds only primitives. No `_target_` is imported. A Python object is recorded by its name, and
    cannot be rebuilt from the result.
    """
    if kind == "data" and _is_object(kind, config):  # Its class, even if it is a list of samples.
        return to_primitives(type(config))
    return to_primitives(_completed(kind, config, path))


def for_resuming(kind: str, stored: Any, given: Any) -> Any:
    """Apply each component's `resumed_settings` to an expanded config, for a resumed run."""
    is_registered = isinstance(given, Mapping) and not (is_target(given) or OBJECT in given)
    if not (is_registered and isinstance(stored, Mapping) and stored.get(NAME) == given[NAME]):
        return given
    cls = lookup(kind, given[NAME]).cls
    found = cls.resumed_settings(stored, dict(given)) if hasattr(cls, "resumed_settings") else dict(given)
    for key, setting in settings(cls).items():
        before, now = stored.get(key), found[key]
        if setting.kind and setting.many and before and now and len(before) == len(now):
            found[key] = [for_resuming(setting.kind, *pair) for pair in zip(before, now, strict=True)]
        elif setting.kind:
            found[key] = for_resuming(setting.kind, before, now)
    return found


def name_of(config: Mapping[str, Any]) -> str:
    """The short name of an expanded config's component, for titles."""
    return str(config[TARGET]).rpartition(".")[2] if is_target(config) else config[NAME]


def packages(kind: str, config: Mapping[str, Any]) -> set[str]:
    """The distributions that an expanded config's components come from; for an import path, its package."""
    found = {name.partition(".")[0] for name in (*targets_in(config), *objects_in(config))} - {"__main__"}
    if is_target(config) or OBJECT in config:
        return found
    entry = lookup(kind, config[NAME])
    found.add(entry.package)
    for key, setting in settings(entry.cls).items():
        if setting.kind and config[key]:
            for part in config[key] if setting.many else [config[key]]:
                found |= packages(setting.kind, part)
    return found


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def flatten(config: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """Dotted keys, as on the command line: a component's name stands under its own key."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, join(path, key)))
        else:
            flat[(path or "task") if key == NAME else join(path, key)] = value
    return flat


def _completed(kind: str, config: Any, path: str) -> Any:
    """A registered component's config with its defaults. A `_target_` or an object stays as it is."""
    if _is_object(kind, config):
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
    known = settings(entry.cls)
    for key in given.keys() - known.keys():
        raise KernwerkError(f"The {kind} {entry.name!r} has no setting {key!r}. {suggestion(key, known)}")
    return {NAME: entry.name, **_with_defaults(entry.cls, given, path)}


def _with_defaults(cls: type, given: Mapping[str, Any], path: str) -> dict[str, Any]:
    completed = {}
    for key, setting in settings(cls).items():
        value, where = given.get(key, setting.default), join(path, key)
        if setting.kind is None or value is None or _is_missing(value):
            completed[key] = value
        elif setting.many:
            items = value if isinstance(value, list | tuple) else [value]
            completed[key] = [_completed(setting.kind, item, f"{where}.{i}") for i, item in enumerate(items)]
        else:
            completed[key] = _completed(setting.kind, value, where)
    return completed


def _is_object(kind: str, config: Any) -> bool:
    if isinstance(config, list | tuple):  # A list of samples is a data set, as it is to a DataLoader.
        return kind == "data"
    return not isinstance(config, Mapping | str | int | float | None)


def _is_missing(value: Any) -> bool:
    return isinstance(value, str) and value == REQUIRED


def _construct(kind: str, config: Any, path: str) -> Any:
    if isinstance(config, type) and issubclass(config, KINDS[kind][1]):
        return _from_class(kind, config, _with_defaults(config, {}, path), config.__name__, path)
    if _is_object(kind, config):
        return adapt_object(kind, config, path)
    for name in objects_in(config):
        raise KernwerkError(
            f"{path or kind} held the object {name}, which no config rebuilds. Pass it again."
        )
    if not is_target(config):
        entry = lookup(kind, config[NAME])
        return _from_class(
            kind, entry.cls, {key: config[key] for key in settings(entry.cls)}, entry.name, path
        )
    target, given = locate(config, path), keywords(config)
    if not (isinstance(target, type) and issubclass(target, KINDS[kind][1])) or "_args_" in config:
        return from_target(kind, target, config, path)
    # A subclass of the interface: its settings are read as if it were registered, so they may be names.
    layer = {"feature_layer"} if kind == "model" else set()
    check_keywords(target, {key: given[key] for key in given.keys() - layer}, path)
    values = given | _with_defaults(target, given, path)
    return _from_class(kind, target, values, config[TARGET], path, config.get("_recursive_", True))


def _from_class(
    kind: str, cls: type, values: dict[str, Any], name: str, path: str, recursive: bool = False
) -> Any:
    missing = [f"{join(path, key)}=..." for key, value in values.items() if _is_missing(value)]
    if missing:
        raise KernwerkError(f"The {kind} {name!r} needs {' and '.join(missing)}")
    if kind == "model":
        return _factory(cls, values, path, recursive)
    arguments = _arguments(cls, values, path, recursive)
    try:
        return cls(**arguments)
    except ValueError as error:
        raise KernwerkError(f"{path}={name}: {error}" if path else str(error)) from error


def _factory(cls: type, values: dict[str, Any], path: str, recursive: bool) -> ModelFactory:
    layer = None if "feature_layer" in settings(cls) else values.pop("feature_layer", None)
    # A layer among the settings draws its weights when it is instantiated, which must follow the seeding.
    deferred = {key: value for key, value in values.items() if any(targets_in(value))}
    arguments = _arguments(cls, {key: value for key, value in values.items() if key not in deferred}, path)
    if layer is None and not deferred:
        return ModelFactory(cls, arguments)
    return DeferredFactory(cls, arguments, partial(_arguments, cls, deferred, path, recursive), layer)


def _arguments(cls: type, values: Mapping[str, Any], path: str, recursive: bool = False) -> dict[str, Any]:
    known, other = settings(cls), Setting(Any, REQUIRED)
    return {
        key: _argument(known.get(key, other), value, join(path, key), recursive)
        for key, value in values.items()
    }


def _argument(setting: Setting, value: Any, path: str, recursive: bool = False) -> Any:
    if value is None and setting.default is None:
        return None
    if setting.kind is None:
        return plain_value(setting.annotation, value, path, recursive)
    if value is None:
        raise KernwerkError(f"{path} cannot be null. Name a {setting.kind}.")
    if setting.many:
        return [_construct(setting.kind, item, f"{path}.{i}") for i, item in enumerate(value)]
    return _construct(setting.kind, value, path)
