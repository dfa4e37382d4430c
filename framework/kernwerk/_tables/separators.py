"""Which character separates the cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from kernwerk._errors import KernwerkError
from kernwerk._tables.patterns import COMMENT, kind_of
from kernwerk._tables.record import Record

SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "pipes", ",": "commas", " ": "spaces"}
#: The separator of a file with one column.
NO_SEPARATOR = "\x1f"
#: Excel's first line, which names the separator.
DECLARED_SEPARATOR = re.compile(r'(?i)"?sep=(.?)"?[,;\s]*')

_ROWS, _CELLS = 200, 12


def split(lines: Iterable[str], sep: str, whole: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the number of lines before it. A space stands for any run of blanks."""
    if sep == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader, before = csv.reader(lines, delimiter=sep, skipinitialspace=True), 0
    try:
        for row in reader:
            yield before, [cell.strip().strip("\0\x1a\ufeff") for cell in row]
            before = reader.line_num
    except csv.Error as error:  # For a sample, the rows so far will do.
        if whole:
            raise KernwerkError(
                "has a cell of over 131,072 characters. Is a quotation mark never closed?"
            ) from error


def find_separator(lines: list[str], record: Record) -> str:
    if (declared := DECLARED_SEPARATOR.fullmatch(lines[0])) and declared[1]:
        return declared[1]
    lines = [line for line in lines if line.strip()]
    lines = ([line for line in lines if line[0] != "#" or not re.match(COMMENT, line)] or lines)[:_ROWS]
    for sep in (
        (NO_SEPARATOR, *SEPARATOR_NAMES) if record.columns else ()
    ):  # The one that lays bare a header of known names.
        cells = [cell for _, row in split(lines[:1], sep) for cell in row if cell]
        if cells and all(map(record.get, cells)) and (sep == NO_SEPARATOR) == (len(cells) == 1):
            return sep
    # One column of numbers or dates, whose commas and spaces separate nothing.
    if kind_of(lines[0].strip()) == "word" and not re.search("[,;\t|]", lines[0]):
        kinds = Counter(kind_of(line.strip()) for line in lines[1:])
        if kinds["date"] + kinds["number"] > 4 * kinds["word"] and not (
            " " in lines[0].strip() and all(len(line.split()) == len(lines[0].split()) for line in lines)
        ):
            return NO_SEPARATOR
    fits = {sep: fit for sep in SEPARATOR_NAMES if (fit := _score_separator(lines, sep))}
    if " " in fits and fits[" "][1] <= max((fit[1] for sep, fit in fits.items() if sep != " "), default=0):
        del fits[" "]  # Spaces occur in any text, so they must give more numbers than other separators.
    return max(fits, key=lambda sep: fits[sep][0], default=NO_SEPARATOR)


def _score_separator(lines: list[str], sep: str) -> tuple[float, float] | None:
    """How much the lines look like a table with this separator, and the share of cells that are values."""
    rows = [row for _, row in split(lines, sep)]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or (widths.total() < len(rows) / 3 and len(rows[0]) == 1):
        return None
    width = max(widths, key=lambda w: (widths[w], w))
    kinds = [[kind_of(cell) for cell in row[:_CELLS]] for row in rows if len(row) == width]
    cells = Counter(kind for row in kinds for kind in row)
    values = (cells["number"] + cells["date"]) / max(1, cells.total() - cells["empty"])
    first = next(row for row in rows if len(row) == width)
    is_short_header = len(rows[0]) == width - 1 > 1 and kind_of(rows[0][-1]) == "word"
    named = ("number" not in kinds[0] or is_short_header) and not re.search("[;\t|]", "".join(first))
    return widths[width] / len(rows) + values / 2 + named / 2, values
