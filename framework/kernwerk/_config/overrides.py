"""Turns overrides as people type them into overrides as Hydra reads them."""

import re
from pathlib import Path
from typing import Any, get_args

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from kernwerk._config.components import flatten
from kernwerk._config.signatures import Setting, settings
from kernwerk._errors import KernwerkError
from kernwerk._registry import KINDS, components


def as_hydra_reads(typed: str, sweeping: bool) -> str:
    key, equals, value = typed.partition("=")
    if not equals and not key.startswith("~"):
        raise KernwerkError(f"{typed!r} is not an override. Write KEY=VALUE, with no spaces around the =.")
    if value == "null" and key in (*KINDS, "logger", "trainer"):
        raise KernwerkError(f"{key} cannot be null. `kernwerk --help` lists its choices.")
    if kind := _slot_kind(key):
        key = f"{kind}@{key}" if not value.startswith("{") else key
    parsed = _parse(key + equals + value)
    if parsed is None:
        is_list = value.startswith("[") and value.endswith("]")
        value = f"[{','.join(quote(v.strip()) for v in value[1:-1].split(','))}]" if is_list else quote(value)
        parsed = _parse(f"{key}={value}")
    if parsed is None:
        raise KernwerkError(f"{key!r} is not a key. Write KEY=VALUE, as in solver.lr=0.01.")
    if not parsed.is_sweep_override() and isinstance(parsed.value(), int | float) and _takes_text(key):
        return f"{key}={quote(value)}"  # As a number, 2024_01 would become 202401, and 1.50 would become 1.5.
    if parsed.is_sweep_override() and not sweeping:
        raise KernwerkError(
            f"{typed} gives several values. Add -m to sweep, or write a list: {key}=[{value}]."
        )
    return key + equals + value


def first_job(overrides: list[str]) -> list[str]:
    """The overrides with each sweep replaced by its first value."""
    return [
        f"{text.partition('=')[0]}={next(iter(parsed.sweep_string_iterator()))}"
        if (parsed := _parse(text)) and parsed.is_discrete_sweep()
        else text
        for text in overrides
    ]


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def value_of(override: str) -> str | float | None:
    """A number, or else the text without Hydra's quotes."""
    parsed = _parse(override)
    value = parsed.value() if parsed else None
    return value if type(value) in (str, int, float) else override.partition("=")[2]  # type: ignore[return-value]


def keys_set_by(override: str) -> list[str]:
    parsed = _parse(override)
    value = parsed.value() if parsed else None
    return [key_of(override), *(flatten(value, key_of(override)) if isinstance(value, dict) else ())]


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        return None


def _settings_named(kind: str, name: str) -> list[Setting]:
    """That setting, in each component of this kind that has it."""
    owners = [settings(entry.cls) for entry in components(kind).values()] if kind in KINDS else []
    return [owner[name] for owner in owners if name in owner]


def _takes_text(key: str) -> bool:
    def is_text(annotation: Any) -> bool:
        parts = get_args(annotation)
        return all(map(is_text, parts)) if parts else annotation in (str, Path, type(None))

    kind, _, name = key.partition(".")
    found = [is_text(setting.annotation) for setting in _settings_named(kind, name)]
    return key == "out" or (bool(found) and all(found))


def _slot_kind(key: str) -> str | None:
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
