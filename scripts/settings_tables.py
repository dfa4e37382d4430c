"""Writes the manual's tables of settings from the docstrings:  python scripts/settings_tables.py

A table stands between `<!-- settings: SOURCE [NAME ...] -->` and `<!-- /settings -->`. SOURCE is a registered
component, as in `solver=gradient`, or the import path of a class or function. NAMEs choose the rows.
"""

import inspect
import json
import re
from ast import literal_eval
from pkgutil import resolve_name
from typing import Any

import griffe

from kernwerk._registry.catalogue import is_required
from kernwerk._registry.discovery import lookup
from pages import DOCS

_BLOCK = re.compile(r"(<!-- settings: (.*?) -->\n).*?(<!-- /settings -->)", re.DOTALL)


def descriptions(source: Any) -> dict[str, str]:
    """What the docstring of a function, or of a class and its bases, says of each parameter or field."""
    found = {}
    for owner in reversed(getattr(source, "__mro__", [source])):
        sections = griffe.Docstring(owner.__doc__ or "").parse("google", warnings=False)
        for kind in ("attributes", "parameters"):
            for item in (item for section in sections if section.kind == kind for item in section.value):
                found[item.name] = " ".join(item.description.split())
    return found


def settings_table(source: str, *names: str) -> str:
    kind, _, component = source.rpartition("=")
    if kind:
        entry = lookup(kind, component)
        owner, prefix = entry.cls, "" if kind in ("task", "kernel") else f"{kind}."
        defaults = {name: _as_override(setting.default) for name, setting in entry.settings.items()}
    else:
        owner, prefix = resolve_name(source), ""
        parameters = inspect.signature(owner).parameters.values()
        defaults = {
            each.name: "" if each.default is each.empty else _code(each.default) for each in parameters
        }
    meanings = descriptions(owner)
    names = names or tuple(name for name in defaults if name in meanings)
    rows = [(f"`{prefix}{name}`", defaults[name], _as_cell(meanings[name], bool(kind))) for name in names]
    return "".join(
        f"| {' | '.join(row)} |\n" for row in [("Setting", "Default", "Meaning"), ["---"] * 3, *rows]
    )


def _as_cell(text: str, is_override: bool) -> str:
    """Quoted values become code, which on the command line has no quotes and spells None as null."""
    if is_override:
        text = re.sub(r"\b(None|True|False)\b", lambda word: _as_override(literal_eval(word[1])), text)
    quoted = r"`\1`" if is_override else r'`"\1"`'
    parts = re.split(r"(`.*?`)", text.replace("|", "\\|"))
    return "".join(part if part.startswith("`") else re.sub(r'"([^"]+)"', quoted, part) for part in parts)


def _as_override(value: Any) -> str:
    """A default as it is typed on the command line."""
    if isinstance(value, dict):
        value = value.get("_name_", value)
    if is_required(value):
        return "required"
    return f"`{json.dumps(value, separators=(',', ':'))}`".replace('"', "")


def _code(value: Any) -> str:
    return f"`{value!r}`".replace("'", '"')


def with_tables(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{settings_table(*block[2].split())}\n{block[3]}", page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(with_tables(path.read_text("utf-8")), "utf-8")
