"""From a component's config to the component."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from kernwerk._config.signatures import REQUIRED, Setting, settings
from kernwerk._config.targets import TARGET, is_target
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._interfaces.model import ModelFactory
from kernwerk._registry import lookup

NAME = "_name_"


def build(kind: str, config: str | Mapping[str, Any]) -> Any:
    """A registered component, from its name or from {"_name_": name, setting: value, ...}.

    The kind is "kernel", "loss", "model", "solver", "data" or "task". A model comes as a `ModelFactory`.

    >>> build("kernel", {"_name_": "rbf", "sigma": 2})
    RBF(sigma=2)
    """
    path = "" if kind == "task" else kind
    return _construct(kind, expand(kind, config, path), path)


def expand(kind: str, config: Any, path: str) -> dict[str, Any]:
    """The config with every default written out, so that it means the same in later releases."""
    given = dict(config) if isinstance(config, Mapping) else {NAME: config}
    if is_target(given):
        if NAME in given:
            raise KernwerkError(
                f"{path} has both the {kind} {given[NAME]!r} and a {TARGET}. In a YAML file, drop the "
                f"first with `- override /{kind}: null` under defaults."
            )
        return given
    if NAME not in given:
        raise KernwerkError(f"{path} needs the name of a {kind}, as in {{{NAME}:NAME,...}}.")
    entry = lookup(kind, given.pop(NAME))
    known = settings(entry.cls)
    for key in given.keys() - known.keys():
        raise KernwerkError(f"The {kind} {entry.name!r} has no setting {key!r}. {suggestion(key, known)}")
    expanded: dict[str, Any] = {NAME: entry.name}
    for key, setting in known.items():
        value, where = given.get(key, setting.default), join(path, key)
        if setting.kind is None or value is None or value == REQUIRED:
            expanded[key] = value
        elif setting.many:
            items = value if isinstance(value, list | tuple) else [value]
            expanded[key] = [expand(setting.kind, item, f"{where}.{i}") for i, item in enumerate(items)]
        else:
            expanded[key] = expand(setting.kind, value, where)
    return expanded


def packages(kind: str, config: Mapping[str, Any]) -> set[str]:
    """The distributions that an expanded config's components come from."""
    entry = lookup(kind, config[NAME])
    found = {entry.package}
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


def _construct(kind: str, config: dict[str, Any], path: str) -> Any:
    entry = lookup(kind, config[NAME])
    known = settings(entry.cls)
    missing = [f"{join(path, key)}=..." for key in known if config[key] == REQUIRED]
    if missing:
        raise KernwerkError(f"The {kind} {entry.name!r} needs {' and '.join(missing)}")
    arguments = {key: _argument(setting, config[key], join(path, key)) for key, setting in known.items()}
    if kind == "model":
        return ModelFactory(entry.cls, arguments)
    try:
        return entry.cls(**arguments)
    except ValueError as error:
        raise KernwerkError(f"{path}={entry.name}: {error}" if path else str(error)) from error


def _argument(setting: Setting, value: Any, path: str) -> Any:
    if value is None and setting.default is None:
        return None
    if setting.kind is None:
        return _converted(setting.annotation, value, path)
    if value is None:
        raise KernwerkError(f"{path} cannot be null. Name a {setting.kind}.")
    if setting.many:
        return [_construct(setting.kind, item, f"{path}.{i}") for i, item in enumerate(value)]
    return _construct(setting.kind, value, path)


def _converted(annotation: Any, value: Any, path: str) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    rules = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        # Inside a list, because pydantic takes no rules for a bare dataclass or model.
        return TypeAdapter(list[annotation], config=rules).validate_python([value])[0]
    except ValidationError as error:
        words = list(_literals(annotation))
        reasons = dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in error.errors())
        near = suggestion(value, words) if words and isinstance(value, str) else ""
        hint = f" {near}" if near.startswith("Did") else ""
        raise KernwerkError(f"{path} is {value!r}, but must be {' or '.join(reasons)}.{hint}") from error


def _literals(annotation: Any) -> Iterator[object]:
    for part in get_args(annotation):
        yield from [part] if get_origin(annotation) is Literal else _literals(part)
