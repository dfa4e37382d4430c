"""Which rows are data: not titles, headers, units, comments or footnotes.

`find_layout` looks at the first rows, and `select_data` at all rows.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, zip_longest
from statistics import median, median_high

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import (
    COMMENT,
    DITTOS,
    Kind,
    RawTable,
    among,
    holds,
    kinds_of,
    matches,
    spaced,
)
from kernwerk._tables.context import Context, ReadOptions, Record, listing

_COMMENT = re.compile(COMMENT)
_UNIT = re.compile(
    r"[(\[].*[)\]]|(?=.*[%°/²³µ€$])(?s:.*)|[kcm]?[mgslWV]|[hKC]|kWh|[hk]?Pa|pp[mb]|EUR|USD|years|days"
)
_ROW_LABEL = re.compile(r"(?i).*:|units?|transform|factors")
_INDEX_NAME = re.compile(r"(?i)date|time|datetime|timestamp|year|month|index")
_REMARK = re.compile(r"(?i)(sources?|notes?|quelle|copyright|generated|exported|end of)\b|[#*©(`]|.*:( |$)")
_MAX_TITLE_ROWS, _MAX_FOOTER_ROWS, _EXCERPT_LENGTH = 100, 60, 50


class Row:
    """A row's cells and their kinds. `before` is the number of lines above it."""

    def __init__(self, cells: list[str], before: int = 0, codes: Collection[str] = ()) -> None:
        self.cells, self.before, self._codes = cells, before, codes
        text, self.width = "".join(cells), len(cells)
        bare = [cell.strip(",;") for cell in cells] if "," in text or ";" in text else cells
        self.filled = len(bare) - bare.count("")
        while self.width and not bare[self.width - 1]:
            self.width -= 1
        self.is_comment = bool(cells and _COMMENT.match(cells[0]))

    @cached_property
    def kinds(self) -> list[Kind]:
        return kinds_of(self.cells, self._codes)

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
    codes = DITTOS.union((code for _, code in context.codes), *(c.missing for c in record.columns.values()))
    every = [Row(cells, before, codes) for before, cells in sample]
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
    if at:
        report_skip(context, above, "above the table", rows[0].cells, "skip")
    else:
        report_skip(context, above, "blank")
    if header is None and (not named or "number" in first.kinds):
        taken = "the header, though it holds numbers" if named else "data, under column_1, column_2 and so on"
        advice = f"If that is wrong, set data.header={'false' if named else 'true'}."
        context.notes.append(f"Line {first.before + 1} is taken as {taken}. {advice}")
    if not named:
        return Layout(None, [], first.before, rows[at:], value_columns)
    names, end = _read_header(rows, at, value_columns, context)
    start = next(row.before for row in every if row.before > rows[end - 1].before)
    return Layout(names, [row.cells for row in rows[at:end]], start, rows[end:], value_columns)


def _value_columns(rows: list[Row]) -> set[int]:
    """A few rows will do, unless some column is sparse in them, or mixed."""
    for part in (spaced(rows), rows):
        columns = zip_longest(*(row.kinds for row in part))
        counts = [(kinds.count("number") + kinds.count("date"), kinds.count("word")) for kinds in columns]
        if all(min(each) == 0 and 4 * max(each) > len(part) for each in counts):
            break
    return {i for i, (values, words) in enumerate(counts) if 2 * values > words}


def _find_recorded_header(rows: list[Row], options: ReadOptions, record: Record) -> int | None:
    """The first row that consists mostly of the training file's names."""
    for index, row in enumerate(rows[: 1 if options.skip is not None else _MAX_TITLE_ROWS]):
        known = sum(record.get(cell) is not None for cell in set(row.cells)) if record.columns else 0
        if not row.is_comment and 2 * known > max(row.filled, 1):
            return index
    return None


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


def _repeats(names: list[str]) -> bool:
    return any(name and count > 1 for name, count in Counter(names).items())


def _is_numeric_header(row: Row, below: list[Row]) -> bool:
    """Whether the numbers in this row name columns: years, dates, 0 1 2, or a long rising series."""
    kinds = Counter(pair for other in below for pair in zip(row.kinds, other.kinds, strict=False))
    if kinds["date", "number"] > kinds["date", "date"]:
        return True
    numbers = _numbers(row)
    may_name = len(set(numbers)) == len(numbers) and (numbers == sorted(numbers) or _are_years(numbers))
    others = list(filter(None, map(_numbers, below))) if may_name else []
    if not numbers or not others:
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
        lines = [row.before + 1 for row in units]
        report_skip(context, lines, "units or remarks under the header", units[0].cells, "units")
    return names, end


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


def _has_units(row: Row, value_columns: set[int]) -> bool:
    cells = [cell for i, cell in enumerate(row.cells) if i in value_columns and row.kinds[i] == "word"]
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) > len(cells)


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


def _join_header_rows(names: list[str], rows: list[Row]) -> list[str]:
    """A header of several rows. pandas gives the index's name a row of its own."""
    parts = zip_longest(names, *(row.cells[: len(names)] for row in rows), fillvalue="")
    joined = [" ".join(filter(None, dict.fromkeys(each))) for each in parts]
    return [rows[-1].cells[0], *joined[1:]] if rows[-1].width == 1 else joined


def select_data(columns: list[pa.Array], layout: Layout, context: Context) -> RawTable:
    """The columns without the rows that are no data, and without empty unnamed columns at either side."""
    columns += [pa.repeat("", len(columns[0]))] * (len(layout.names or ()) - len(columns))
    lines = np.arange(len(columns[0])) + layout.start + 1

    def filled(rows: np.ndarray, indices: Iterable[int]) -> np.ndarray:
        """Those of these rows that have something in one of these columns."""
        empty = rows.copy()
        for index in indices:
            if not empty.any():
                break
            cells = columns[index]
            if index in (0, len(columns) - 1) and holds(cells, ",;"):
                cells = pc.ascii_trim(cells, ",;")  # A spreadsheet pads rows with its own separator.
            empty &= pc.binary_length(cells).to_numpy() == 0
        return rows & ~empty

    blank = ~filled(np.ones(len(lines), bool), range(len(columns)))
    keep = _find_data_rows(columns, lines, blank, layout, context)
    width = len(layout.names or ()) or round(median(len(row.cells) for row in layout.body))
    surplus = filled(keep, range(width, len(columns)))
    if surplus.any():
        raise KernwerkError(
            f"has more cells than {'its header' if layout.names else 'usual'} in line {lines[surplus][0]}. "
            "Name every column, and quote cells that hold the separator, or set data.sep or data.skip."
        )
    names = layout.names or [f"column_{index + 1}" for index in range(width)]
    used = [i for i in range(width) if (layout.names and names[i]) or filled(keep, [i]).any()]
    span = slice(used[0], used[-1] + 1)
    lines = lines[keep]
    is_prefix = keep[: len(lines)].all()  # A slice needs no copy.
    cells = [each[: len(lines)] if is_prefix else each.filter(keep) for each in columns[span]]
    if context.sep != " ":
        _report_odd_rows(cells, lines, layout, context)
    return RawTable(names[span], cells, lines, layout.names is not None)


def _find_data_rows(
    columns: list[pa.Array], lines: np.ndarray, blank: np.ndarray, layout: Layout, context: Context
) -> np.ndarray:
    keep = ~blank
    end = len(keep) - keep[::-1].argmax()
    if blank[:end].any() or len(keep) - end > 3:  # A few blank lines at the very end are not worth a word.
        report_skip(context, lines[blank], "blank")
    repeated = np.zeros_like(keep)
    for head in layout.heads if len(columns) > 1 or layout.value_columns else ():
        again = keep.copy()
        for name, cells in zip(head, columns, strict=False):
            again &= pc.equal(cells, name).to_numpy(False) if name and again.any() else True
        repeated |= again
    report_skip(context, lines[repeated], "the header again")
    keep &= ~repeated
    if layout.value_columns and holds(columns[0], "#"):
        pattern = "(?s)#(?:[ a-z#].*)?" if 0 in layout.value_columns else "#(?: .*)?"
        marked = np.flatnonzero(keep & matches(columns[0], pattern)).tolist()
        comments = [row for row in marked if not _row(columns, row).count(layout.value_columns)[0]]
        report_skip(context, lines[comments], "comments")
        keep[comments] = False
    kept, footer = np.flatnonzero(keep), context.options.footer
    count = _count_footer(columns, kept, blank, layout) if footer is None else footer
    if count >= len(kept):
        raise KernwerkError("has a header but no rows.")
    if count:
        first = _row(columns, kept[-count]).cells
        report_skip(context, lines[kept[-count:]], "remarks below the table", first, "footer")
        keep[kept[-count:]] = False
    return keep


def _count_footer(columns: list[pa.Array], kept: np.ndarray, blank: np.ndarray, layout: Layout) -> int:
    """The number of remarks at the end. A row without values is one if a remark or a gap comes before it."""
    count = 0
    for number, position in enumerate(kept[:0:-1][:_MAX_FOOTER_ROWS], 1):
        row = _row(columns, position)
        column = next((i for i, kind in enumerate(row.kinds) if kind != "empty"), 0)
        label = row.cells[column]
        if row.kinds[column] != "word" or among(columns[column], [label]).sum() > 1:
            break
        if row.count(layout.value_columns)[0]:
            if not label.endswith(":"):
                break
            count = number
        alone, among_values = row.filled == 1 < len(columns), column in layout.value_columns
        is_prose = among_values and (len(label.split()) > 2 or (alone and not label[0].isdigit()))
        is_set_off = blank[position - 1] and (among_values or len(label.split()) > 1)
        if (layout.value_columns or alone) and (_REMARK.match(label) or is_set_off or is_prose):
            count = number
    return count


def _row(columns: list[pa.Array], position: int) -> Row:
    return Row([cells[position].as_py() for cells in columns])


def report_skip(
    context: Context, lines: Collection[int], what: str, first: Sequence[str] = (), option: str = ""
) -> None:
    """Rows are skipped without a warning only if they are blank, or the user has set the option for them."""
    if len(lines):
        rows = "1 row (line" if len(lines) == 1 else f"{len(lines):,} rows (lines"
        sentence = f"Skipped {rows} {listing(map(int, lines))}): {what}"
        if option:
            start = " ".join(filter(None, first))[:_EXCERPT_LENGTH]
            advice = "data.skip sets their number" if option == "skip" else f"data.{option}=0 keeps them"
            sentence += f", starting {start!r}. {advice}"
        is_expected = what == "blank" or getattr(context.options, option, None) is not None
        (context.notes if is_expected else context.warnings).append(f"{sentence}.")


def _report_odd_rows(columns: list[pa.Array], lines: np.ndarray, layout: Layout, context: Context) -> None:
    """Rows with fewer cells than usual, and cells that hold several lines and a row's worth of separators."""
    usual = max(row.width for row in layout.body[:1] + layout.body[1:-1])
    short = lines[np.isin(lines, [row.before + 1 for row in layout.body if len(row.cells) < usual])]
    if len(short):
        context.notes.append(
            f"Some rows, as in line {short[0]}, have fewer cells, so their last columns are read as missing."
        )
    for cells in (cells for cells in columns if holds(cells, "\n")):
        broken = np.flatnonzero(pc.match_substring(cells, "\n").to_numpy(zero_copy_only=False))
        swallowed = broken[pc.count_substring(cells.take(broken), context.sep).to_numpy() > max(1, usual - 2)]
        if len(swallowed):
            context.warnings.append(
                f"A quoted cell in line {lines[swallowed[0]]} runs over several lines that look like rows. "
                "If its quotation mark is a mistake, remove it."
            )
