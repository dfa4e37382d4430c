"""What the conversion of one column may know of its table."""

from collections import defaultdict
from collections.abc import Mapping

import pandas as pd

from kernwerk._tables.messages import ReadMessages
from kernwerk._tables.options import CheckedOptions
from kernwerk._tables.record import ColumnFormat, record_in

#: A converted column, and how it was read.
Typed = tuple[pd.Series, ColumnFormat]


class Context:
    def __init__(
        self, options: CheckedOptions, like: Mapping[str, str], sep: str, messages: ReadMessages
    ) -> None:
        self.options, self.record, self.sep, self.messages = options, record_in(like), sep, messages
        #: The "decimal" mark and the order of "dates": a related table's at first, and in the end this one's.
        self.habits = {key: value for key, value in like.items() if key != "record"}
        #: The decimal marks and date orders that the table's own cells show.
        self.decimals, self.orders = set[str](), set[str]()
        #: Notes that hold for several columns or cells, with those to list in place of {}.
        self.told: dict[str, list[str]] = defaultdict(list)

    def warn(self, name: str, what: str) -> None:
        self.messages.warnings.append(f"Column {name!r} {what}")
