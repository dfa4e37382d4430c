"""The messages that the reader gives about a file."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from kernwerk._errors import KernwerkWarning

_MAX_LISTED = 4
_MAX_EXCERPT_LENGTH = 50


@dataclass
class ReadMessages:
    """What was inferred: `info` is logged, and `warnings` are issued as warnings."""

    info: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: Notes that hold for several columns or cells, with those to list in place of {}.
    shared: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def publish(self, file: str) -> list[str]:
        self.info += [what.format(listing(sorted(items))) for what, items in self.shared.items()]
        for sentence in self.info:
            logging.getLogger("kernwerk").info("%s: %s", file, sentence)
        for sentence in self.warnings:
            warnings.warn(f"{file}: {sentence}", KernwerkWarning, stacklevel=5)
        return self.info + self.warnings

    def skipped(self, lines: Collection[int], what: str, advice: str = "", warn: bool = True) -> None:
        """Rows are skipped without a warning only if they are blank, or the user asked for it."""
        if len(lines):
            where = f"{'line' if len(lines) == 1 else 'lines'} {listing([int(n) for n in lines])}"
            rows = "1 row" if len(lines) == 1 else f"{len(lines):,} rows"
            (self.warnings if warn else self.info).append(
                f"Skipped {rows} ({where}): {what}. {advice}".strip()
            )


def listing(items: Sequence[object]) -> str:
    more = f" and {len(items) - _MAX_LISTED:,} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(map(repr, items[:_MAX_LISTED])) + more


def excerpt(cells: Sequence[str]) -> str:
    text = " ".join(cell for cell in cells if cell)
    return repr(text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}…")
