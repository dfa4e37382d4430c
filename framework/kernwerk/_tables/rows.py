"""Which rows are data: not the blank ones, comments, repeated headers, totals or footnotes."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._tables.layout import Layout
from kernwerk._tables.messages import ReadMessages, excerpt
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.patterns import kind_of

_MAX_FOOTER_ROWS = 60
_TOTAL = re.compile(r"(?i)((grand )?totals?|totale|sum|summe|gesamt|insgesamt|mean|average|mittelwert):?")
_FOOTNOTE = re.compile(r"(?i)(sources?|notes?|quelle|copyright|generated|exported|end of)\b|[#*©(`]|.*:( |$)")


def data_rows(
    frame: pd.DataFrame,
    layout: Layout,
    options: ReadOptions,
    sep: str,
    messages: ReadMessages,
    written: Callable[[np.ndarray], np.ndarray] | None,
) -> pd.DataFrame:
    """The frame, whose index holds line numbers, less what is no data and less empty outer columns.

    `written` tells which of the rows that seem blank hold marks for missing values.
    """
    empty = np.stack([_is_empty(cells) for _, cells in frame.items()])
    blank = np.asarray(empty.all(axis=0))
    if written and blank.any():
        blank &= ~written(blank)
    keep = ~blank
    ends = len(keep) - keep[::-1].argmax()
    # A few blank lines at the very end are not reported.
    messages.skipped(frame.index[blank] if blank[:ends].any() or len(keep) - ends > 3 else [], "blank")
    if _is_text(frame[0]):
        if len(empty) > 1 or layout.value_columns:
            repeated = _repeated_heads(frame, layout)
            messages.skipped(frame.index[repeated], "the header again")
            keep &= ~repeated
        if layout.value_columns:
            comments = keep & frame[0].str.match(
                "# |#$" if 0 not in layout.value_columns else "#[ a-z#]|#$"
            ).to_numpy(bool, na_value=False)
            comments[comments] = [
                not _values(_cells(frame, int(i)), layout) for i in np.flatnonzero(comments)
            ]
            messages.skipped(frame.index[comments], "comments")
            keep &= ~comments
    if footer := _footer(frame, keep, blank, layout, options, messages):
        what = f"totals or remarks below the table, starting {excerpt(_cells(frame, footer[0]))}"
        messages.skipped(frame.index[footer], what, "To keep them, set data.footer=0.")
        keep[footer] = False
    if not keep.any():
        raise KernwerkError("has a header but no rows.")
    used = (~empty & keep).any(axis=1)
    names = layout.names
    width = len(names) if names else int(np.median([len(row.cells) for row in layout.body]).round())
    if used[width:].any():
        line = frame.index[((~empty[width:]).any(axis=0) & keep).argmax()]
        raise KernwerkError(
            f"has more cells than {'its header' if names else 'usual'} in line {line}. Name every column, "
            "and quote cells that hold the separator, or set data.sep or data.skip."
        )
    used[: len(names or ())] |= np.array([bool(name) for name in names or ()], bool)
    _report_odd_rows(frame, keep, layout, sep, messages)
    frame = frame.iloc[:, used.argmax() : len(used) - used[::-1].argmax()]
    return frame.iloc[: keep.sum()] if keep[: keep.sum()].all() else frame[keep]


def _is_text(cells: pd.Series) -> bool:
    return cells.dtype.kind not in "iuf"


def _is_empty(cells: pd.Series) -> np.ndarray:
    if not _is_text(cells):
        return np.isnan(cells.to_numpy())
    return (cells.isna() | (cells.str.strip(" \t\u00a0,;\x1a") == "")).to_numpy(bool)


def _cells(frame: pd.DataFrame, position: int) -> list[str]:
    return ["" if pd.isna(cell) else str(cell).strip() for cell in frame.iloc[position]]


def _values(cells: list[str], layout: Layout) -> int:
    return sum(kind_of(cells[index]) in ("number", "date") for index in layout.value_columns)


def _repeated_heads(frame: pd.DataFrame, layout: Layout) -> np.ndarray:
    found = np.zeros(len(frame), bool)
    for head in layout.heads:
        same = np.ones(len(frame), bool)
        for index, name in enumerate(head):
            if name and same.any():
                cells = frame[index]
                same &= _is_text(cells) and (cells.str.strip(" \ufeff") == name).to_numpy(bool)
        found |= same
    return found


def _footer(
    frame: pd.DataFrame,
    keep: np.ndarray,
    blank: np.ndarray,
    layout: Layout,
    options: ReadOptions,
    messages: ReadMessages,
) -> list[int]:
    kept = np.flatnonzero(keep)
    if options.footer is not None:
        return kept[max(0, len(kept) - options.footer) :].tolist()
    footer: list[int] = []
    pending: list[int] = []  # Rows without values, which are footnotes if they follow one, or a blank row.
    for position in kept[:0:-1][:_MAX_FOOTER_ROWS]:
        cells = _cells(frame, position)
        column, label = next(((i, cell) for i, cell in enumerate(cells) if cell.strip(",;\x1a")), (0, ""))
        if kind_of(label) != "word" or (frame[column].str.strip() == label).sum() > 1:
            break
        if _TOTAL.fullmatch(label) and _values(cells, layout):
            is_footnote = column in layout.value_columns or _sums_up(
                frame, kept[kept < position], cells, layout
            )
            if not is_footnote:
                messages.warnings.append(
                    f"Line {frame.index[position]} is labelled {label!r}, but is kept, as it is not the "
                    f"sum or mean of the rows above. To skip it, set data.footer={(kept >= position).sum()}."
                )
                break
        elif _values(cells, layout):
            if not (is_footnote := label.endswith(":")):
                break
        else:
            alone = sum(map(bool, cells)) == 1 and len(cells) > 1
            is_prose = len(label.split()) > 2 or (alone and not label[0].isdigit())
            is_set_off = blank[position - 1] and (column in layout.value_columns or len(label.split()) > 1)
            is_footnote = bool(layout.value_columns or alone) and bool(
                _FOOTNOTE.match(label) or is_set_off or (column in layout.value_columns and is_prose)
            )
        pending.append(position)
        if is_footnote:
            footer, pending = footer + pending, []
    return footer[::-1]


def _sums_up(frame: pd.DataFrame, above: np.ndarray, cells: list[str], layout: Layout) -> bool:
    """Whether some cell is the sum or the mean of its column, with either decimal mark."""
    for index in sorted(layout.value_columns)[:20]:
        written = pd.concat([frame[index].iloc[above].astype(str), pd.Series([cells[index]])])
        for decimal in ".,":
            digits = written.str.replace(f"[^-0-9e{decimal}]", "", regex=True).str.replace(",", ".")
            numbers = pd.to_numeric(digits, errors="coerce").astype(float)
            rest = numbers.iloc[:-1]
            if numbers.iloc[-1] and np.isclose([rest.sum(), rest.mean()], numbers.iloc[-1], rtol=2e-3).any():
                return True
    return False


def _report_odd_rows(
    frame: pd.DataFrame, keep: np.ndarray, layout: Layout, sep: str, messages: ReadMessages
) -> None:
    kept, usual = frame.index[keep], max(row.width for row in layout.body[:1] + layout.body[1:-1])
    if short := [row.before + 1 for row in layout.body if len(row.cells) < usual and row.before + 1 in kept]:
        messages.info.append(
            f"Some rows, as in line {short[0]}, have fewer cells. Their last ones are missing."
        )
    for _, cells in frame.items():
        if _is_text(cells) and (broken := cells.str.contains("\n", regex=False, na=False) & keep).any():
            swallowed = cells[broken].str.count(re.escape(sep)) >= max(2, len(layout.body[0].cells) - 1)
            if swallowed.any() and sep != " ":
                messages.warnings.append(
                    f"A quoted cell in line {swallowed.idxmax()} runs over several lines that look like "
                    "rows. If its quotation mark is a slip, remove it."
                )
