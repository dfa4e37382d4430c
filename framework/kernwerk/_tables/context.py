"""What each step of the reader may know of the table, and where it leaves what it finds and has to say."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from kernwerk._distributed.memory import free_memory
from kernwerk._errors import KernwerkError
from kernwerk._storage.upgrade import FORMAT_2, FORMAT_3
from kernwerk._tables.options import ReadOptions, parse_codes
from kernwerk._tables.patterns import fold_name
from kernwerk._tables.record import record_in
from kernwerk.utils import list_some, warn

_MAX_EXCERPT_LENGTH = 50


@dataclass
class Context:
    options: ReadOptions
    #: The "record", "decimal" mark and order of "dates": a related table's, and in the end this one's.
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

    def __post_init__(self) -> None:
        #: How the training table was read. It has no columns if there is none.
        self.record = record_in(self.habits)
        self._input_names = set(map(fold_name, self.inputs or ()))
        self.codes = parse_codes(self.options.missing)
        self.zone = None if self.options.timezone == FORMAT_2 else self.options.timezone
        #: Whether this is the table of a resumed run, which must get the rows that it began with.
        self.is_format_3 = self.habits.get("rules") == FORMAT_3 and not self.record.columns
        #: Whether the other rows may change what a cell means. In a later file, they must not.
        self.is_first = self.inputs is None and not self.record.columns and not self.is_format_3

    @cached_property
    def max_size(self) -> int:
        """The most bytes that a table may have. Reading holds it up to four times."""
        return int(free_memory(torch.device("cpu")) / 4)

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise KernwerkError(
                f"holds more than {self.max_size / 1e9:.1f} GB, a quarter of the memory that is free for "
                "this process. Save fewer rows or columns, or allow more memory."
            )

    def is_used(self, name: str) -> bool:
        return self.inputs is None or fold_name(name) in self._input_names

    def codes_of(self, name: str) -> set[str]:
        """The column's codes for missing values: the user's, and training's."""
        known = self.record.get(name)
        given = (codes for column, codes in self.codes.items() if fold_name(column) in ("*", fold_name(name)))
        return set(known.missing if known else ()).union(*given)

    def warn(self, name: str, what: str) -> None:
        self.warnings.append(f"Column {name!r} {what}")

    def report_skip(self, lines: Collection[int], what: str, advice: str = "", warn: bool = True) -> None:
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
            warn(f"{file}: {sentence}")
        return self.notes + self.warnings


def listing(items: Iterable[object]) -> str:
    return list_some(map(repr, items), limit=4)


def excerpt(cells: Sequence[str]) -> str:
    text = " ".join(cell for cell in cells if cell)
    return repr(text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}…")
