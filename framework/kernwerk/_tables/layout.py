"""Where the header and the data begin, judged from a file's first rows."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from statistics import median_high

from kernwerk._errors import KernwerkError
from kernwerk._tables.context import Context, excerpt
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.patterns import COMMENT, DITTOS, Kind, kind_of
from kernwerk._tables.record import Record

_UNIT = re.compile(
    r"[(\[].*[)\]]|(?=.*[%°/²³µ€$])(?s:.*)|[kcm]?[mgslWV]|[hKC]|kWh|[hk]?Pa|pp[mb]|EUR|USD|years|days"
)
_ROW_LABEL = re.compile(r"(?i).*:|units?|transform|factors")
_INDEX_NAME = re.compile(r"(?i)date|time|datetime|timestamp|year|month|index")
_MAX_TITLE_ROWS = 100


@dataclass
class Row:
    before: int
    cells: list[str]
    kinds: list[Kind]

    def __post_init__(self) -> None:
        self.filled = len(self.kinds) - self.kinds.count("empty")
        self.width = max((i + 1 for i, kind in enumerate(self.kinds) if kind != "empty"), default=0)
        self.is_comment = bool(self.cells and re.match(COMMENT, self.cells[0]))

    def numerals(self) -> list[str]:
        return [cell for cell, kind in zip(self.cells, self.kinds, strict=True) if kind == "number"]

    def count(self, columns: Collection[int]) -> tuple[int, int]:
        """The values and the words in these columns."""
        kinds = Counter(kind for i, kind in enumerate(self.kinds) if i in columns)
        return kinds["number"] + kinds["date"], kinds["word"]


@dataclass
class Layout:
    #: The header's cells, or None if there is no header.
    names: list[str] | None
    #: The header and the rows of units as written, which come again where files were joined.
    heads: list[list[str]]
    #: The number of lines before the data.
    start: int
    body: list[Row]
    #: The columns that hold numbers or dates.
    value_columns: set[int]


def find_layout(sample: list[tuple[int, list[str]]], context: Context) -> Layout:
    """Find the columns of values, then the first row and whether it is a header, and then any units."""
    options, record = context.options, context.record
    codes = DITTOS.union(*context.codes.values(), *(column.missing for column in record.columns.values()))
    every = [Row(before, cells, [kind_of(cell, codes) for cell in cells]) for before, cells in sample]
    rows = [row for row in every if row.filled]
    if not rows:
        raise KernwerkError("has no rows." + (" Check data.skip." if options.skip else ""))
    plain = [row for row in rows if not row.is_comment] or rows
    usual = median_high(row.filled for row in plain[len(plain) // 4 :])
    typical = [row for row in plain if 2 * row.filled >= usual]
    value_columns = _value_columns(typical[max(1, len(typical) // 4) :] or typical)
    header = False if options.header is None and not record.header else options.header
    at = None if header is False else _find_recorded_header(rows, options, record)
    if at is None:
        at, named = _find_first_row(rows, usual, value_columns, replace(options, header=header))
    else:
        kinds = {i: known.kind for i, cell in enumerate(rows[at].cells) if (known := record.get(cell))}
        value_columns = value_columns - kinds.keys() | {i for i, kind in kinds.items() if kind != "text"}
        header = named = True
    first = rows[at]
    above = [row.before + 1 for row in every if row.before < first.before]
    what = f"above the table, starting {excerpt(rows[0].cells)}" if at else "blank"
    context.report_skip(above, what, "data.skip sets their number." if at else "", at > 0)
    if header is None and not named:
        context.notes.append(
            f"Line {first.before + 1} looks like data, so the columns are named column_1, column_2 and "
            "so on. If it is the header, set data.header=true."
        )
    elif header is None and "number" in first.kinds:
        context.notes.append(
            f"Line {first.before + 1} is taken as the header, though it holds numbers. "
            "If it is data, set data.header=false."
        )
    if not named:
        return Layout(None, [], first.before, rows[at:], value_columns)
    names, end = _read_header(rows, at, value_columns, context)
    start = next(row.before for row in every if row.before > rows[end - 1].before)
    return Layout(names, [row.cells for row in rows[at:end]], start, rows[end:], value_columns)


def _read_header(
    rows: list[Row], at: int, value_columns: set[int], context: Context
) -> tuple[list[str], int]:
    """The columns' names, and the index of the first row after the header and its units."""
    options, record = context.options, context.record
    end = at + 1 + (options.units or 0)
    while options.units is None and end < len(rows) - 1:
        if not _is_units(rows[end], rows[end + 1 :], value_columns, bool(record.columns)):
            break
        end += 1
    if end >= len(rows):
        raise KernwerkError("has a header but no rows.")
    names, units = _column_names(rows[at], rows[end:], context), rows[at + 1 : end]
    if context.is_format_3 and names[0].startswith("# of "):
        names[0] = names[0].removeprefix("# ")
    if units and _repeats(names):
        names = _join_header_rows(names, units)
        context.notes.append(f"The header has {len(units) + 1} rows, whose names are joined.")
    elif units:
        what = f"units or remarks under the header, starting {excerpt(units[0].cells)}"
        lines = [row.before + 1 for row in units]
        context.report_skip(lines, what, "To keep them, set data.units=0.", options.units is None)
    return names, end


def _find_recorded_header(rows: list[Row], options: ReadOptions, record: Record) -> int | None:
    """The first row that consists mostly of the training file's names."""
    for index, row in enumerate(rows[: 1 if options.skip is not None else _MAX_TITLE_ROWS]):
        known = sum(record.get(cell) is not None for cell in set(row.cells)) if record.columns else 0
        if not row.is_comment and 2 * known > max(row.filled, 1):
            return index
    return None


def _repeats(names: list[str]) -> bool:
    return any(name and count > 1 for name, count in Counter(names).items())


def _join_header_rows(names: list[str], rows: list[Row]) -> list[str]:
    """A header of several rows. pandas gives the index's name a row of its own."""
    parts = zip_longest(names, *(row.cells[: len(names)] for row in rows), fillvalue="")
    joined = [" ".join(filter(None, dict.fromkeys(each))) for each in parts]
    return [rows[-1].cells[0], *joined[1:]] if rows[-1].width == 1 else joined


def _value_columns(rows: list[Row]) -> set[int]:
    balance: Counter[int] = Counter()
    for row in rows:
        for index, kind in enumerate(row.kinds):
            balance[index] += {"number": 2, "date": 2, "word": -1}.get(kind, 0)
    return {index for index, lead in balance.items() if lead > 0}


def _find_first_row(
    rows: list[Row], usual: int, value_columns: set[int], options: ReadOptions
) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    wide = [i for i, row in enumerate(rows) if not row.is_comment and _is_wide(row, usual)]
    if options.skip is not None or not wide:
        wide = [0]
    best = None if options.header is False else _find_best_header(rows, wide, usual, value_columns)
    if best is not None:
        return best, True
    at = wide[0]
    # What stands directly above is data with empty cells, or a header that is short or commented out.
    while at and (above := rows[at - 1]).before == rows[at].before - 1:
        if above.count(value_columns)[0] and not above.is_comment and not above.count(value_columns)[1]:
            at -= 1
        elif options.header is not False and (
            _uncomment(above, rows[at]) if above.is_comment else above.filled > 1
        ):
            return at - 1, True
        else:
            break
    return at, bool(options.header)


def _is_wide(row: Row, usual: int) -> bool:
    """Whether the row fills too many cells to be a title. With two columns, the first may be empty."""
    return 2 * row.filled > usual or row.width == usual == 2


def _uncomment(comment: Row, data: Row) -> bool:
    """Takes the # off a header, if this comment is one."""
    cells = comment.cells[1:] if comment.cells[0] == "#" and comment.width > data.width else comment.cells
    if len(cells) != len(data.cells) or "number" in comment.kinds:
        return False
    comment.cells = [cells[0].removeprefix("# "), *cells[1:]]
    return True


def _find_best_header(rows: list[Row], wide: list[int], usual: int, value_columns: set[int]) -> int | None:
    """Among the rows before the data, the one with the most names."""
    best, most, data_rows = None, 0, 0
    for index in wide:
        row = rows[index]
        values, words = row.count(value_columns)
        is_numeric_header = values and not data_rows and _is_numeric_header(row, rows[index + 1 : index + 21])
        if value_columns and not words and not is_numeric_header:
            data_rows += row.filled >= usual
            if data_rows > 2:
                break
            continue
        score = min(len({*row.cells} - {"", *(() if is_numeric_header else row.numerals())}), usual)
        after_gap = index > 0 and row.before > rows[index - 1].before + 1
        # Pairs such as "Station,123" look like data. A header after them is set off, and has no values.
        if data_rows and not (after_gap and not values and row.filled >= usual and score > most):
            continue
        if best is not None and not is_numeric_header:
            continues = not after_gap and (_is_whole(rows[best], usual) or _repeats(row.cells))
            is_beneath = values or _has_units(row, value_columns) or continues
            if is_beneath and rows[best].filled >= row.filled - 1:
                continue
        wins_tie = best is not None and after_gap and words > 1 and row.cells != rows[best].cells
        if best is None or score > most or (score == most and wins_tie):
            best, most = index, score
        if not value_columns:
            break
    return best


def _is_whole(row: Row, usual: int) -> bool:
    """Whether the row names each column except the index, and none twice as a row of groups would."""
    return len(set(row.cells[1:usual]) - {""}) >= usual - 1 and "number" not in row.kinds


def _has_units(row: Row, value_columns: set[int]) -> bool:
    cells = [cell for i, cell in enumerate(row.cells) if i in value_columns and row.kinds[i] == "word"]
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)


def _is_numeric_header(row: Row, below: list[Row]) -> bool:
    """Whether the numbers in this row name columns: years, dates, 0 1 2, or a long rising series."""
    kinds = Counter(pair for other in below for pair in zip(row.kinds, other.kinds, strict=False))
    if kinds["date", "number"] > kinds["date", "date"]:
        return True
    numbers, others = _numbers(row), list(filter(None, map(_numbers, below)))
    if not numbers or not others or len(set(numbers)) < len(numbers):
        return False
    if _are_years(numbers):
        return 2 * sum(map(_are_years, others)) < len(others)
    if all(map(str.isdigit, row.numerals())):
        counts_up = numbers[0] in (0, 1) and all(b == a + 1 for a, b in pairwise(numbers))
        fractions = any(number % 1 for other in others for number in other)
        if counts_up and len(numbers) - numbers[0] + 2 * fractions > 3:
            return True
    return len(numbers) > 7 and numbers == sorted(numbers) and not any(o == sorted(o) for o in others)


def _numbers(row: Row) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in row.cells if re.fullmatch(r"-?(\d*[.,])?\d+", cell)]


def _are_years(numbers: list[float]) -> bool:
    return all(number % 1 == 0 and 1800 <= number <= 2200 for number in numbers)


def _is_units(row: Row, below: list[Row], value_columns: set[int], has_record: bool) -> bool:
    """Whether the row holds units. A data row with a typo also has values, or a label that recurs."""
    values, words = row.count(value_columns)
    if not "".join(row.cells).strip("-=:"):  # A rule, or dashes for "no unit", unless they mark gaps.
        return not any(cell and not cell.strip("-") for other in below for cell in other.cells)
    if 0 in value_columns and row.kinds[0] == "word" and _ROW_LABEL.fullmatch(row.cells[0]):
        return True
    if 0 in value_columns and row.width == 1 < len(row.cells) and _INDEX_NAME.fullmatch(row.cells[0]):
        return True
    if len(row.cells) > 1 and all(re.fullmatch(r"\d+[sdn]", cell) for cell in row.cells) and value_columns:
        return words > 1  # The column types of an RDB file.
    labels = [
        (i, cell) for i, cell in enumerate(row.cells) if i not in value_columns and row.kinds[i] == "word"
    ]
    if words <= values or any(other.cells[i : i + 1] == [cell] for other in below for i, cell in labels):
        return False
    if _has_units(row, value_columns):
        return words > 1 or not (has_record and labels)
    typos = sum(
        bool(re.match(r"[-+<>≤≥~]? ?\d|: ", cell)) for i, cell in enumerate(row.cells) if i in value_columns
    )
    return words > 1 and 2 * typos < words


def _column_names(header: Row, body: list[Row], context: Context) -> list[str]:
    names = [cell if cell.strip(",;") else "" for cell in header.cells]
    if median_high(row.width for row in body) != len(names) + 1:
        return names
    labels = [row.cells[0] for row in body]
    numbered = labels[0] in ("0", "1") and labels[1:2] == [str(int(labels[0]) + 1)]
    if len(set(labels)) == len(labels) and (numbered or all(row.kinds[0] != "number" for row in body)):
        context.notes.append("The header is one cell short, as R writes it, so the first column has no name.")
        return ["", *names]
    return names
