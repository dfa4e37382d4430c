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


@dataclass(frozen=True)
class AcceptedTypes:
    """The union of the types that all settings of one name accept."""

    types: frozenset[Any]
    #: Text for one component and something else for another, as data.features is.
    mixed: bool = False

    @classmethod
    def of(cls, annotations: Sequence[Any]) -> "AcceptedTypes":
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
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated, list, tuple, Sequence):
        yield from [list] if origin in (list, tuple, Sequence) else []
        for part in parts[:1] if origin is Annotated else parts:
            yield from () if part is ... else _types(part)
    elif origin is Literal:
        yield from (type(None) if part is None else Literal for part in parts)
    else:
        yield dict if origin in (dict, Mapping) else str if annotation is Path else origin or annotation


def quote_as_needed(value: str, accepts: AcceptedTypes, sweeping: bool, keeps_commas: bool) -> str:
    """Quote what Hydra would misread. With `keeps_commas`, commas in text split it only in a sweep."""
    choices = _split(value)
    if (
        len(choices) > 1
        and all(choices)
        and (sweeping or accepts.mixed or not (accepts.text and keeps_commas))
    ):
        quoted = [_quote_one(choice, accepts, sweeping) for choice in choices]
        return value if quoted == choices else ",".join(quoted)
    return _quote_one(value, accepts, sweeping)


def _quote_one(value: str, accepts: AcceptedTypes, sweeping: bool) -> str:
    parsed = parse(f"key={value}")
    if parsed and parsed.is_sweep_override():
        is_call = len(_split(value)) == 1  # As range(5) is.
        return value if is_call and (sweeping or not accepts.text) else quote(value)
    if (
        value.startswith("[")
        and _split(value, ends=True) == [value]
        and (list in accepts.types or not accepts.text)
    ):
        inner = AcceptedTypes(accepts.types - {type(None)})
        items = _split(value[1:-1]) if value[1:-1].strip() else []
        if parsed and not accepts.text:
            return value
        quoted = [_quote_one(item, inner, False) for item in items]
        return value if parsed and quoted == items else f"[{','.join(quoted)}]"
    if parsed is None:
        return quote(value) if _interpolates(value) else _literal(value)
    if not accepts.text:
        return "null" if value == "None" and accepts.null else value  # `wandb agent` writes null as None.
    parsed_value = parsed.value()
    if isinstance(parsed_value, str):
        if not _interpolates(parsed_value):
            return value if value[0] in "'\"" else _literal(value)
        is_lossy = value.startswith("\\\\") or value.isspace() or re.match(r"(sort|shuffle)\s*\(", value)
        return quote(value) if is_lossy else value
    # Hydra cannot put a mapping in the place of a list, so a setting that takes both reads it from text.
    takes_mapping = dict in accepts.types and list not in accepts.types
    is_accepted = {type(None): accepts.null and value == "null", dict: takes_mapping}
    is_number = (
        type(parsed_value) in (int, float)
        and (float in accepts.types or accepts.mixed)
        and not value.isalpha()
    )
    # As a number, 2024_01 would become 202401, and 1.50 would become 1.5.
    return value if is_number or is_accepted.get(type(parsed_value)) else quote(value)


def _split(value: str, ends: bool = False) -> list[str]:
    """Cut at the commas outside brackets and quotes, or with `ends` after each outermost bracket."""
    parts = [""]
    open_brackets: list[str] = []
    for token in re.findall(
        r"""(?<![^\[{(,:\s])(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*")|\\,|.""", value, re.DOTALL
    ):
        if token == "," and not open_brackets and not ends:
            parts.append("")
            continue
        parts[-1] += token
        if token in _CLOSING:
            open_brackets.append(_CLOSING[token])
        elif token in open_brackets:
            del open_brackets[len(open_brackets) - 1 - open_brackets[::-1].index(token) :]
            parts += [""] if ends and not open_brackets else []
    return [part for part in parts if part] if ends else [part.strip() for part in parts]


def _interpolates(text: str) -> bool:
    """Whether each ${ in the text, if there is any, starts an interpolation."""
    try:
        OmegaConf.create({"key": text})
    except OmegaConfBaseException:
        return False
    return True


def _literal(text: str) -> str:
    return quote(text.replace("${", "\\${"))


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        return None
