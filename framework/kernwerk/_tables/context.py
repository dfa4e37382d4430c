"""What each step of the reader may know of the table, and where it leaves what it finds."""

from dataclasses import dataclass, field

from kernwerk._tables.messages import ReadMessages
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.record import Record


@dataclass
class Context:
    options: CheckedOptions
    #: How the training table was read. It has no columns if there is none.
    record: Record
    #: The "decimal" mark and the order of "dates": a related table's at first, and in the end this one's.
    habits: dict[str, str]
    sep: str = ","
    messages: ReadMessages = field(default_factory=ReadMessages)
    #: The decimal marks and date orders that the table's own cells show.
    decimals: set[str] = field(default_factory=set)
    orders: set[str] = field(default_factory=set)

    @property
    def is_format_3(self) -> bool:
        """Whether this is the table of a resumed run, which must get the rows that it began with."""
        return self.habits.get("rules") == "format_3" and not self.record.columns

    def codes_of(self, name: str) -> set[str]:
        """The column's codes for missing values: the user's, and training's."""
        known = self.record.get(name)
        return {*self.options.codes_of(name), *(known.missing if known else ())}

    def warn(self, name: str, what: str) -> None:
        self.messages.warnings.append(f"Column {name!r} {what}")
