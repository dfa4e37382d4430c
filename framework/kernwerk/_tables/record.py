"""The record of how a table was read. A model stores it, and later files are read by it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

from kernwerk._tables.patterns import fold_name


@dataclass(frozen=True)
class ColumnFormat:
    kind: Literal["number", "boolean", "date", "duration", "text"]
    missing: tuple[str, ...] = ()
    #: The marks and the unit sign that the numbers had, and whether 80% was "whole" or a "fraction".
    decimal: str | None = None
    thousands: str | None = None
    sign: str | None = None
    percent: str | None = None
    #: "dmy", "mdy" or "ymd", followed by the mark between the parts.
    order: str | None = None
    #: The time zone whose clock the times followed.
    zone: str | None = None

    def contradicts(self, other: "ColumnFormat") -> bool:
        """Whether the same text means another date or number under the other format."""
        if self.order and other.order:
            return self.order != other.order and self.order[-1] == other.order[-1]
        return self.thousands is not None and self.thousands == other.decimal


@dataclass(frozen=True)
class Record:
    columns: dict[str, ColumnFormat] = field(default_factory=dict)
    sep: str = ","
    header: bool = True
    encoding: str | None = None

    @cached_property
    def _loose(self) -> dict[str, ColumnFormat]:
        return {fold_name(name): column for name, column in self.columns.items()}

    def get(self, name: str) -> ColumnFormat | None:
        return self.columns.get(name) or self._loose.get(fold_name(name))

    def to_json(self) -> str:
        """As one string, because pandas makes a deep copy of a frame's `attrs` in every operation."""
        columns = {
            name: {k: v for k, v in vars(column).items() if v} for name, column in self.columns.items()
        }
        return json.dumps([columns, self.sep, self.header, self.encoding])


def record_in(habits: Mapping[str, str]) -> Record:
    """It is empty for a run of format 1 or 2."""
    return _from_json(habits.get("record", "[{}]"))


@lru_cache(4)
def _from_json(text: str) -> Record:
    columns, *rest = json.loads(text)
    return Record({name: ColumnFormat(**column) for name, column in columns.items()}, *rest)
