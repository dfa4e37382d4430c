"""What an analysis tells the user: its progress, its notes and its warnings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kernwerk.utils import list_some

_MAX_NAMES = 8


@dataclass
class Messages:
    #: Called with a short description at each stage.
    progress: Callable[[str], None] = lambda _: None
    #: What was done to the data.
    notes: list[str] = field(default_factory=list)
    #: What may make the graph wrong.
    warnings: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str], quoted: bool = True) -> str:
    return list_some([repr(str(name)) for name in names] if quoted else names, _MAX_NAMES)
