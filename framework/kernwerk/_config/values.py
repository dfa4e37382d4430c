"""Quotes a command-line value for Hydra, according to the types that its setting accepts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

_CLOSING = {"(": ")", "[": "]", "{": "}"}
# A quoted text at the start of an item, an escaped comma, or any one character.
_TOKEN = re.compile(r"""(?<![^\[{(,:\s])(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*")|\\,|.""", re.DOTALL)


@dataclass(frozen=True)
class AcceptedTypes:
    """The union of the types that all settings of one name accept."""

    types: frozenset[Any]
    #: Text for one component and something else for another, as data.features is.
    mixed: bool = False

    @classmethod
    def from_annotations(cls, annotations: Sequence[Any]) -> "AcceptedTypes":
        each = [cls(frozenset(_types(annotation))) for annotation in annotations]
        texts = [one for one in each if one.text]
        return cls(frozenset().union(*(one.types for one in texts or each)), 0 < len(texts) < len(each))

    @property
    def text(self) -> bool:
        """Whether the value is free text, such as a path, a column name or a missing-value code."""
        return str in self.types and self.types <= {str, float, list, dict, type(None)}

    @property
    def null(self) -> bool:
        return type(None) in self.types


def _types(annotation: Any) -> Iterator[Any]:
    """The plain types in an annotation, such as list and str for Sequence[Path]."""
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        yield from _types(parts[0])
    elif origin in (Union, UnionType, list, tuple, Sequence) and parts:
        if origin in (list, tuple, Sequence):
            yield list
        for part in parts:
            if part is not ...:
                yield from _types(part)
    elif origin is Literal:
        yield from (type(None) if part is None else Literal for part in parts)
    else:
        yield {Mapping: dict, Path: str}.get(origin, origin)


def quote_as_needed(value: str, accepts: AcceptedTypes, sweeping: bool, keeps_commas: bool) -> str:
    """Quote what Hydra would misread. With `keeps_commas`, commas in text split it only in a sweep."""
    choices = _split(value)
    commas_are_text = accepts.text and keeps_commas and not (sweeping or accepts.mixed)
    if len(choices) == 1 or not all(choices) or commas_are_text:
        return _quote_one(value, accepts, sweeping)
    quoted = [_quote_one(choice, accepts, sweeping) for choice in choices]
    return value if quoted == choices else ",".join(quoted)


def _quote_one(value: str, accepts: AcceptedTypes, sweeping: bool) -> str:
    parsed = parse(f"key={value}")
    if parsed and parsed.is_sweep_override():
        is_call = len(_split(value)) == 1  # As range(5) is.
        return value if is_call and (sweeping or not accepts.text) else quote(value)
    is_list = value.startswith("[") and _split(value, ends=True) == [value]
    if is_list and (list in accepts.types or not accepts.text):
        return _quote_list(value, accepts, parses=parsed is not None)
    if parsed is None:
        return quote(value) if _interpolates(value) else _quote_literally(value)
    if accepts.text:
        return _quote_text(value, parsed.value(), accepts)
    return "null" if value == "None" and accepts.null else value  # `wandb agent` writes null as None.


def _quote_list(value: str, accepts: AcceptedTypes, parses: bool) -> str:
    if parses and not accepts.text:
        return value
    items = _split(value[1:-1]) if value[1:-1].strip() else []
    quoted = [_quote_one(item, AcceptedTypes(accepts.types - {type(None)}), False) for item in items]
    return value if parses and quoted == items else f"[{','.join(quoted)}]"


def _quote_text(value: str, parsed: Any, accepts: AcceptedTypes) -> str:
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
        is_wanted = dict in accepts.types and list not in accepts.types
    else:
        # As a number, 2024_01 would become 202401, and 1.50 would become 1.5.
        is_number = type(parsed) in (int, float) and not value.isalpha()
        is_wanted = is_number and (float in accepts.types or accepts.mixed)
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


def parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        return None
