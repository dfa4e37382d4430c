"""What each step of the reader may know of the table, and where it leaves what it finds and has to say."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kernwerk._errors import KernwerkWarning
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.record import Record

_MAX_LISTED = 4
_MAX_EXCERPT_LENGTH = 50


@dataclass
class Context:
    options: CheckedOptions
    #: How the training table was read. It has no columns if there is none.
    record: Record
    #: The "decimal" mark and the order of "dates": a related table's at first, and in the end this one's.
    habits: dict[str, str]
    #: For a prediction, the model's columns with their categories.
    inputs: Mapping[str, Collection[str]] | None = None
    sep: str = ","
    #: The decimal marks and date orders that the table's own cells show.
    decimals: set[str] = field(default_factory=set)
    orders: set[str] = field(default_factory=set)
    #: What was inferred: `notes` are logged, and `warnings` are issued as warnings.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: Notes that hold for several columns or cells, with those to list in place of {}.
    shared: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    @property
    def is_format_3(self) -> bool:
        """Whether this is the table of a resumed run, which must get the rows that it began with."""
        return self.habits.get("rules") == "format_3" and not self.record.columns

    @property
    def is_first(self) -> bool:
        """Whether the other rows may change what a cell means. In a later file, they must not."""
        return self.inputs is None and not self.record.columns and not self.is_format_3

    def codes_of(self, name: str) -> set[str]:
        """The column's codes for missing values: the user's, and training's."""
        known = self.record.get(name)
        return {*self.options.codes_of(name), *(known.missing if known else ())}

    def warn(self, name: str, what: str) -> None:
        self.warnings.append(f"Column {name!r} {what}")

    def skipped(self, lines: Collection[int], what: str, advice: str = "", warn: bool = True) -> None:
        """Rows are skipped without a warning only if they are blank, or the user asked for it."""
        if len(lines):
            rows = "1 row (line" if len(lines) == 1 else f"{len(lines):,} rows (lines"
            sentence = f"Skipped {rows} {listing([int(n) for n in lines])}): {what}. {advice}"
            (self.warnings if warn else self.notes).append(sentence.strip())

    def publish(self, file: str) -> list[str]:
        self.notes += [what.format(listing(sorted(items))) for what, items in self.shared.items()]
        for sentence in self.notes:
            logging.getLogger("kernwerk").info("%s: %s", file, sentence)
        for sentence in self.warnings:
            warnings.warn(f"{file}: {sentence}", KernwerkWarning, stacklevel=5)
        return self.notes + self.warnings


def listing(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(repr, items[:_MAX_LISTED])) + more


def excerpt(cells: Sequence[str]) -> str:
    text = " ".join(cell for cell in cells if cell)
    return repr(text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}…")
