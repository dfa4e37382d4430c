"""Converts overrides as users type them to Hydra's override grammar."""

import re
from dataclasses import is_dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep

from kernwerk._config.values import AcceptedTypes, parse, quote_as_needed
from kernwerk._errors import KernwerkError
from kernwerk._registry.components import flatten
from kernwerk._registry.discovery import components
from kernwerk._registry.hooks import KINDS
from kernwerk._registry.signatures import Setting, settings

_ANYTHING = [Any, type(None)]


def to_hydra_override(word: str, sweeping: bool, untyped: bool = False) -> str:
    """Quote and check one override. With `untyped`, ignore annotations: the key belongs to a `_target_`."""
    key, equals, value = word.partition("=")
    if not equals and not key.startswith("~"):
        raise KernwerkError(f"{word!r} is not an override. Write KEY=VALUE, with no spaces around the =.")
    if value == "null" and key in (*KINDS, "logger", "trainer"):
        raise KernwerkError(f"{key} cannot be null. `kernwerk --help` lists its choices.")
    kind = None if untyped else component_kind(key)
    if kind and not value.startswith("{"):
        key = f"{kind}@{key}"
    if equals and not key.startswith("~"):
        name = key.lstrip("+")
        # Elsewhere, as in solver.optimizer=adam,sgd, a comma is more likely a sweep that lacks its -m.
        keeps_commas = name != "out" and (name.startswith("data.") or "." not in name)
        accepts = AcceptedTypes.from_annotations(_ANYTHING if untyped else _annotations(name))
        value = quote_as_needed(value, accepts, sweeping, keeps_commas)
    parsed = parse(key + equals + value)
    if parsed is None:
        raise KernwerkError(f"{key!r} is not a key. Write KEY=VALUE, as in solver.lr=0.01.")
    if parsed.is_sweep_override() and not sweeping:
        if parsed.is_interval_sweep():
            raise KernwerkError(f"{word} is a range to search. Add -m hydra/sweeper=optuna.")
        raise KernwerkError(
            f"{word} gives several values. Add -m to sweep, or write a list: {key}=[{value}]."
        )
    return key + equals + value


def first_job_overrides(overrides: list[str]) -> list[str]:
    """The overrides with each sweep replaced by its first value."""
    return [choices_of(text)[0] for text in overrides]


def is_sweep(override: str) -> bool:
    return choices_of(override) != [override]


def choices_of(override: str) -> list[str]:
    """An override for each value of a sweep. An interval is represented by its lower end."""
    parsed, key = parse(override), override.partition("=")[0]
    if parsed is None or not parsed.is_sweep_override():
        return [override]
    sweep = parsed.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{key}={sweep.start}"]
    choices = [f"{key}={value}" for value in parsed.sweep_string_iterator()]
    if not choices:
        raise KernwerkError(f"{override} gives no value to sweep over. Widen it.")
    return choices


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def path_of(override: str) -> str:
    """The place in the config that it sets: loss.input_kernel for kernel@loss.input_kernel=rbf."""
    return key_of(override).rpartition("@")[2]


def parse_value(override: str) -> Any:
    parsed = parse(override)
    return parsed.value() if parsed else None


def value_of(override: str) -> str | float | None:
    """A number, or else the text without Hydra's quotes."""
    value = parse_value(override)
    return value if type(value) in (str, int, float) else override.partition("=")[2]


def keys_set_by(override: str) -> list[str]:
    """Its path, and for a mapping each path below."""
    path, value = path_of(override), parse_value(override)
    return [path, *flatten(value, path)] if isinstance(value, dict) else [path]


def _settings_named(kind: str, name: str) -> list[Setting]:
    """That setting, in each component of this kind that has it."""
    owners = [settings(entry.cls) for entry in components(kind).values()] if kind in KINDS else []
    return [owner[name] for owner in owners if name in owner]


def _annotations(key: str) -> list[Any]:
    """The key's annotation, in each component or task that has it."""
    parent, _, name = key.rpartition(".")
    if key == "out":
        return [str]
    if not parent:
        return [] if key in KINDS else [setting.annotation for setting in _settings_named("task", key)]
    if parent.partition(".")[0] in ("trainer", "logger"):  # Their keys are Lightning's and wandb's.
        return _ANYTHING
    found = _settings_named(component_kind(parent) or parent, name)
    # A task describes the keys of a plain mapping with a dataclass, as in Annotated[dict, Keys].
    for setting in _settings_named("task", parent):
        for keys in getattr(setting.annotation, "__metadata__", ()):
            if isinstance(keys, type) and is_dataclass(keys) and name in settings(keys):
                found.append(settings(keys)[name])
    return [setting.annotation for setting in found]


def component_kind(key: str) -> str | None:
    """The kind of component that a key such as loss.input_kernel holds, if it always holds one."""
    if not re.fullmatch(r"\w+(\.\w+)+", key):
        return None
    kind, *names = key.split(".")
    for name in names:
        kinds = {None if setting.many else setting.kind for setting in _settings_named(kind, name)}
        if len(kinds) != 1 or None in kinds:
            return None
        kind = str(kinds.pop())
    return kind
