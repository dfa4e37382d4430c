"""Converts overrides as users type them to Hydra's grammar, and quotes each value as its setting needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from kernwerk._errors import KernwerkError
from kernwerk._registry.catalogue import KINDS, Setting
from kernwerk._registry.configs import flatten
from kernwerk._registry.discovery import components

_ANYTHING = [["other"], ["None"]]
_CLOSING = {"(": ")", "[": "]", "{": "}"}
# A quoted text at the start of an item, an escaped comma, or any one character.
_TOKEN = re.compile(r"""(?<![^\[{(,:\s])(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*")|\\,|.""", re.DOTALL)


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
        accepts = _AcceptedTypes.union(_ANYTHING if untyped else _types_of(name))
        value = _quote_as_needed(value, accepts, sweeping, keeps_commas)
    parsed = _parse(key + equals + value)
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
    parsed, key = _parse(override), override.partition("=")[0]
    if parsed is None or not parsed.is_sweep_override():
        return [override]
    sweep = parsed.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{key}={sweep.start}"]
    choices = [f"{key}={value}" for value in parsed.sweep_string_iterator()]
    if not choices:
        raise KernwerkError(f"{override} is an empty range. Widen it.")
    return choices


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def path_of(override: str) -> str:
    """The place in the config that it sets: loss.input_kernel for kernel@loss.input_kernel=rbf."""
    return key_of(override).rpartition("@")[2]


def parse_value(override: str) -> Any:
    parsed = _parse(override)
    return parsed.value() if parsed else None


def value_of(override: str) -> str | float | None:
    """A number, or else the text without Hydra's quotes."""
    value = parse_value(override)
    return value if type(value) in (str, int, float) else override.partition("=")[2]


def keys_set_by(override: str) -> list[str]:
    """Its path, and for a mapping each path below."""
    path, value = path_of(override), parse_value(override)
    return [path, *flatten(value, path)] if isinstance(value, dict) else [path]


def component_keys(overrides: list[str]) -> set[str]:
    """The keys that set a component's setting. In a sweep, each applies to the jobs that have it."""
    plain = (text for text in overrides if text[0] not in "+~" and "." in path_of(text))
    return {key_of(text) for text in plain if path_of(text).partition(".")[0] in KINDS}


def has_place(override: str, config: DictConfig) -> bool:
    """Whether the config has the key that this override sets, whatever its value."""
    node: Any = OmegaConf.to_container(config)
    for key in path_of(override).split("."):
        if isinstance(node, list):  # Hydra has checked the index.
            return True
        if not isinstance(node, dict) or key not in node:
            return False
        node = node[key]
    return True


def skipped_by(job: DictConfig, overrides: list[str]) -> list[str]:
    """The overrides of a sweep that are meant for the components of other jobs."""
    optional = component_keys(overrides)
    return [text for text in overrides if key_of(text) in optional and not has_place(text, job)]


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        return None


# What a key's annotations accept


def _settings_named(kind: str, name: str) -> list[Setting]:
    """That setting, in each component of this kind that has it."""
    owners = [entry.settings for entry in components(kind).values()] if kind in KINDS else []
    return [owner[name] for owner in owners if name in owner]


def _types_of(key: str) -> list[list[str]]:
    """The types that the key accepts, in each component or task that has it."""
    parent, _, name = key.rpartition(".")
    if key == "out":
        return [["str"]]
    if not parent:
        return [] if key in KINDS else [setting.types for setting in _settings_named("task", key)]
    if parent.partition(".")[0] in ("trainer", "logger"):  # Their keys are Lightning's and wandb's.
        return _ANYTHING
    found = [setting.types for setting in _settings_named(component_kind(parent) or parent, name)]
    mappings = [setting.types_by_key for setting in _settings_named("task", parent)]
    return found + [types[name] for types in mappings if name in types]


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


@dataclass(frozen=True)
class _AcceptedTypes:
    """The union of the types that all settings of one name accept."""

    types: frozenset[str]
    #: Text for one component and something else for another, as data.features is.
    mixed: bool = False

    @classmethod
    def union(cls, types: Sequence[Sequence[str]]) -> "_AcceptedTypes":
        each = [cls(frozenset(own)) for own in types]
        texts = [one for one in each if one.text]
        return cls(frozenset().union(*(one.types for one in texts or each)), 0 < len(texts) < len(each))

    @property
    def text(self) -> bool:
        """Whether the value is free text, such as a path, a column name or a missing-value code."""
        return "str" in self.types and "other" not in self.types

    @property
    def null(self) -> bool:
        return "None" in self.types


# Quoting


def _quote_as_needed(value: str, accepts: _AcceptedTypes, sweeping: bool, keeps_commas: bool) -> str:
    """Quote what Hydra would misread. With `keeps_commas`, commas in text split it only in a sweep."""
    choices = _split(value)
    commas_are_text = accepts.text and keeps_commas and not (sweeping or accepts.mixed)
    if len(choices) == 1 or not all(choices) or commas_are_text:
        return _quote_one(value, accepts, sweeping)
    quoted = [_quote_one(choice, accepts, sweeping) for choice in choices]
    return value if quoted == choices else ",".join(quoted)


def _quote_one(value: str, accepts: _AcceptedTypes, sweeping: bool) -> str:
    parsed = _parse(f"key={value}")
    if parsed and parsed.is_sweep_override():
        is_call = len(_split(value)) == 1  # As range(5) is.
        return value if is_call and (sweeping or not accepts.text) else quote(value)
    is_list = value.startswith("[") and _split(value, ends=True) == [value]
    if is_list and ("list" in accepts.types or not accepts.text):
        return _quote_list(value, accepts, parses=parsed is not None)
    if parsed is None:
        return quote(value) if _interpolates(value) else _quote_literally(value)
    if accepts.text:
        return _quote_text(value, parsed.value(), accepts)
    return "null" if value == "None" and accepts.null else value  # `wandb agent` writes null as None.


def _quote_list(value: str, accepts: _AcceptedTypes, parses: bool) -> str:
    if parses and not accepts.text:
        return value
    items = _split(value[1:-1]) if value[1:-1].strip() else []
    quoted = [_quote_one(item, _AcceptedTypes(accepts.types - {"None"}), False) for item in items]
    return value if parses and quoted == items else f"[{','.join(quoted)}]"


def _quote_text(value: str, parsed: Any, accepts: _AcceptedTypes) -> str:
    """Quote free text, unless Hydra's reading of it, `parsed`, is what the setting wants."""
    if isinstance(parsed, str):
        if not _interpolates(parsed):
            return value if value[0] in "'\"" else _quote_literally(value)
        is_lossy = value.startswith("\\\\") or value.isspace() or re.match(r"(sort|shuffle)\s*\(", value)
        return quote(value) if is_lossy else value
    if parsed is None:
        is_wanted = accepts.null and value == "null"
    elif isinstance(parsed, dict):
        # Hydra cannot put a mapping in the place of a list, so a setting that takes both reads it from text.
        is_wanted = "dict" in accepts.types and "list" not in accepts.types
    else:
        # As a number, 2024_01 would become 202401, and 1.50 would become 1.5.
        is_number = type(parsed) in (int, float) and not value.isalpha()
        is_wanted = is_number and ("float" in accepts.types or accepts.mixed)
    return value if is_wanted else quote(value)


def _split(value: str, ends: bool = False) -> list[str]:
    """Cut at the commas outside brackets and quotes, or with `ends` after each outermost bracket."""
    parts = [""]
    open_brackets: list[str] = []
    for token in _TOKEN.findall(value):
        if token == "," and not open_brackets and not ends:
            parts.append("")
            continue
        parts[-1] += token
        if token in _CLOSING:
            open_brackets.append(_CLOSING[token])
        elif token in open_brackets:
            while open_brackets.pop() != token:  # It also closes the brackets that are open inside it.
                pass
            if ends and not open_brackets:
                parts.append("")
    return [part for part in parts if part] if ends else [part.strip() for part in parts]


def _interpolates(text: str) -> bool:
    """Whether each ${ in the text, if there is any, starts an interpolation."""
    try:
        OmegaConf.create({"key": text})
    except OmegaConfBaseException:
        return False
    return True


def _quote_literally(text: str) -> str:
    return quote(text.replace("${", "\\${"))


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
