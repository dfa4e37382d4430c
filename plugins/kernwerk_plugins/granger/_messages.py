"""The notes and warnings of an analysis."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernwerk import KernwerkWarning

_MAX_NAMES = 8


@dataclass
class Messages:
    #: What was done to the data.
    notes: list[str] = field(default_factory=list)
    #: What may make the graph wrong.
    warnings: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def extend(self, other: "Messages") -> None:
        self.notes += other.notes
        self.warnings += other.warnings

    def issue_warnings(self) -> None:
        for text in self.warnings:
            warnings.warn(text, KernwerkWarning, stacklevel=3)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str], quoted: bool = True) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(repr(str(name)) if quoted else name for name in names[:_MAX_NAMES]) + more
