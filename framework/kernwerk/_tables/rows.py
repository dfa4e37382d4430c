"""Which rows are data: not the blank ones, comments, repeated headers or footnotes."""

import re
from itertools import filterfalse
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import RawTable, is_bare
from kernwerk._tables.context import Context, excerpt
from kernwerk._tables.layout import Layout
from kernwerk._tables.numbers import among, matches
from kernwerk._tables.patterns import kind_of

_MAX_FOOTER_ROWS = 60
_REMARK = re.compile(r"(?i)(sources?|notes?|quelle|copyright|generated|exported|end of)\b|[#*©(`]|.*:( |$)")


def select_data(columns: list[pa.Array], layout: Layout, context: Context) -> RawTable:
    """The columns without the rows that are no data, and without empty unnamed columns at either side."""
    columns += [pa.repeat("", len(columns[0]))] * (len(layout.names or ()) - len(columns))
    lines = np.arange(len(columns[0])) + layout.start + 1
    empty = np.stack([pc.binary_length(cells).to_numpy() == 0 for cells in columns])
    for index in (0, -1):  # A spreadsheet pads rows with its own separator.
        empty[index] |= among(pc.ascii_trim(columns[index], ",;"), [""])
    keep = _find_data_rows(columns, lines, np.asarray(empty.all(axis=0)), layout, context)
    width = len(layout.names or ()) or round(median(len(row.cells) for row in layout.body))
    surplus = (~empty[width:]).any(axis=0) & keep
    if surplus.any():
        raise KernwerkError(
            f"has more cells than {'its header' if layout.names else 'usual'} in line {lines[surplus][0]}. "
            "Name every column, and quote cells that hold the separator, or set data.sep or data.skip."
        )
    names = layout.names or [f"column_{index + 1}" for index in range(width)]
    used = np.flatnonzero([bool(layout.names and names[i]) or (~empty[i] & keep).any() for i in range(width)])
    span = slice(used[0], used[-1] + 1)
    is_prefix = keep[: keep.sum()].all()  # A slice needs no copy.
    cells = [each[: keep.sum()] if is_prefix else each.filter(keep) for each in columns[span]]
    if context.sep != " ":
        _report_odd_rows(cells, lines[keep], layout, context)
    return RawTable(names[span], cells, lines[keep], layout.names is not None)


def _find_data_rows(
    columns: list[pa.Array], lines: np.ndarray, blank: np.ndarray, layout: Layout, context: Context
) -> np.ndarray:
    keep = ~blank
    end = len(keep) - keep[::-1].argmax()
    if blank[:end].any() or len(keep) - end > 3:  # A few blank lines at the very end are not worth a word.
        context.report_skip(lines[blank], "blank", warn=False)
    repeated = np.zeros_like(keep)
    for head in layout.heads if len(columns) > 1 or layout.value_columns else ():
        again = keep.copy()
        for name, cells in zip(head, columns, strict=False):
            again &= among(cells, [name]) if name and again.any() else True
        repeated |= again
    context.report_skip(lines[repeated], "the header again")
    keep &= ~repeated
    if layout.value_columns:
        pattern = "(?s)#(?:[ a-z#].*)?" if 0 in layout.value_columns else "#(?: .*)?"
        marked = np.flatnonzero(keep & matches(columns[0], pattern)).tolist()
        comments = [row for row in marked if not _has_values(_row(columns, row), layout)]
        context.report_skip(lines[comments], "comments")
        keep[comments] = False
    kept, footer = np.flatnonzero(keep), context.options.footer
    count = _count_footer(columns, kept, blank, layout) if footer is None else footer
    if count >= len(kept):
        raise KernwerkError("has a header but no rows.")
    if count:
        what = f"remarks below the table, starting {excerpt(_row(columns, kept[-count]))}"
        context.report_skip(lines[kept[-count:]], what, "To keep them, set data.footer=0.", footer is None)
        keep[kept[-count:]] = False
    return keep


def _row(columns: list[pa.Array], position: int) -> list[str]:
    return [cells[position].as_py() for cells in columns]


def _has_values(cells: list[str], layout: Layout) -> bool:
    return any(
        kind_of(cell) in ("number", "date") for i, cell in enumerate(cells) if i in layout.value_columns
    )


def _count_footer(columns: list[pa.Array], kept: np.ndarray, blank: np.ndarray, layout: Layout) -> int:
    """The number of remarks at the end. A row without values is one if a remark or a gap comes before it."""
    count = 0
    for number, position in enumerate(kept[:0:-1][:_MAX_FOOTER_ROWS], 1):
        cells = _row(columns, position)
        column, label = next((i, cell) for i, cell in enumerate([*cells, "?"]) if cell.strip(",;"))
        if kind_of(label) != "word" or among(columns[column], [label]).sum() > 1:
            break
        if _has_values(cells, layout):
            if not label.endswith(":"):
                break
            count = number
        alone, among_values = sum(map(bool, cells)) == 1 < len(cells), column in layout.value_columns
        is_prose = among_values and (len(label.split()) > 2 or (alone and not label[0].isdigit()))
        is_set_off = blank[position - 1] and (among_values or len(label.split()) > 1)
        if (layout.value_columns or alone) and (_REMARK.match(label) or is_set_off or is_prose):
            count = number
    return count


def _report_odd_rows(columns: list[pa.Array], lines: np.ndarray, layout: Layout, context: Context) -> None:
    """Rows with fewer cells than usual, and cells that hold several lines and a row's worth of separators."""
    usual = max(row.width for row in layout.body[:1] + layout.body[1:-1])
    short = lines[np.isin(lines, [row.before + 1 for row in layout.body if len(row.cells) < usual])]
    if len(short):
        context.notes.append(f"Some rows, as in line {short[0]}, have fewer cells, and lack their last ones.")
    for cells in filterfalse(is_bare, columns):
        broken = np.flatnonzero(pc.match_substring(cells, "\n").to_numpy(zero_copy_only=False))
        swallowed = broken[pc.count_substring(cells.take(broken), context.sep).to_numpy() > max(1, usual - 2)]
        if len(swallowed):
            context.warnings.append(
                f"A quoted cell in line {lines[swallowed[0]]} runs over several lines that look like "
                "rows. If its quotation mark is a slip, remove it."
            )
