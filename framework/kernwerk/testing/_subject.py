"""The class under test, and how to instantiate it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from kernwerk._registry.components import fill_defaults, validate_arguments
from kernwerk._registry.discovery import components
from kernwerk._registry.hooks import PROJECT
from kernwerk._registry.signatures import Setting, is_required, settings
from kernwerk.testing._assertions import ContractViolation
from kernwerk_conf import EXAMPLE_COMPONENTS

# What a required setting gets when no example gives it.
_EXAMPLE_VALUES: dict[Any, Any] = {bool: False, int: 2, float: 0.5, str: "example", Path: "example"}


@dataclass(frozen=True, eq=False)
class Subject:
    kind: str
    cls: type
    given: Any

    def make(self, *shape: Any) -> Any:
        """A new instance, with its settings converted as in a run. A model takes its shape."""
        return self.cls(*shape, **self.arguments())

    def arguments(self) -> dict[str, Any]:
        if not isinstance(self.given, Mapping):
            raise ContractViolation("example_settings must be a list of dictionaries.")
        values = deepcopy(dict(self.given))
        for key, setting in settings(self.cls).items():
            if is_required(values.get(key, setting.default)):
                values[key] = _example_value(key, setting)
        return validate_arguments(self.cls, fill_defaults(self.cls, values, ""), "")

    def partners(self, kind: str) -> dict[str, "Subject"]:
        """Components to try this one with: those of its own package, and then the built-in ones."""
        home = self.cls.__module__.partition(".")[0]
        entries = components(kind).values()
        own = [entry for entry in entries if entry.cls.__module__.partition(".")[0] == home]
        chosen = [*own, *(entry for entry in entries if entry.package == PROJECT)]
        return {entry.name: Subject(kind, entry.cls, [*examples_of(entry.cls), {}][0]) for entry in chosen}


def examples_of(cls: type) -> list[Any]:
    examples = getattr(cls, "example_settings", [])
    return list(examples) if isinstance(examples, list | tuple) else [examples]


def _example_value(key: str, setting: Setting) -> Any:
    if setting.kind:
        return EXAMPLE_COMPONENTS[setting.kind] if setting.many else EXAMPLE_COMPONENTS[setting.kind][0]
    value = _value_of(setting.annotation)
    if value is None:
        raise ContractViolation(f"{key} is required, and its annotation suggests no value.")
    return value


def _value_of(annotation: Any) -> Any:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return parts[0]
    if origin in (Annotated, Union, UnionType):
        return _value_of(parts[0])
    if origin in (list, tuple, Sequence) and parts:
        item = _value_of(parts[0])
        return None if item is None else [item]
    return _EXAMPLE_VALUES.get(annotation)
