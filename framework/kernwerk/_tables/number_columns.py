"""Converts a column to numbers: which mark is the decimal one, and what a unit sign means."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import TextColumn, TypedColumn
from kernwerk._tables.context import Context, listing
from kernwerk._tables.numbers import OTHER_MARK, PROBED_CELLS, NumberCells, among, as_numbers, matches
from kernwerk._tables.patterns import AMBIGUOUS_NUMBER, FLAGGED, STORED_PERCENT, kind_of, number_pattern
from kernwerk._tables.record import ColumnFormat
from kernwerk._tables.separators import NO_SEPARATOR

_PLAIN, _AMBIGUOUS = re.compile(r"-?\d+([.,]\d*)?([eE][-+]?\d+)?"), re.compile(AMBIGUOUS_NUMBER)
_EIGHTY = {"whole": 80, "fraction": 0.8}
_SCALE_SLACK = 3


def to_plain_numbers(
    context: Context, name: str, cells: pa.Array, late_gaps: Collection[str] = ()
) -> TypedColumn | None:
    """The quick way, where the first cells show the decimal mark, and Arrow casts all but the gaps."""
    codes, known = context.codes_of(name), context.record.get(name)
    head = set(cells[:PROBED_CELLS].to_pylist())
    gaps = {cell for cell in head if not _PLAIN.fullmatch(cell)} | {"", *late_gaps}
    marks = {mark for cell in head - gaps if not _AMBIGUOUS.fullmatch(cell) for mark in ".," if mark in cell}
    if head <= gaps or len(marks) > 1 or {kind_of(cell, codes) for cell in gaps} - {"empty", "missing"}:
        return None
    decimal = min(marks, default=None)
    if decimal and (context.options.decimal == OTHER_MARK[decimal] or (known and known.thousands == decimal)):
        return None
    is_gap = among(cells, gaps) if len(gaps) > 1 else pc.binary_length(cells).to_numpy() == 0
    digits = pc.if_else(is_gap, None, cells) if is_gap.any() else cells
    if decimal == ",":
        digits = pc.replace_substring(pc.replace_substring(digits, ".", "?"), ",", ".")
    if not decimal and pc.any(pc.match_substring(digits, "0x", ignore_case=True)).as_py():
        return None  # Arrow would read 0x1F as 31.
    try:
        numbers = digits.cast(pa.float64() if decimal else pa.int64())
    except pa.ArrowInvalid:  # There may be gaps that the first cells did not show.
        odd = set(pc.unique(cells.filter(~matches(cells, _PLAIN.pattern)))[:PROBED_CELLS].to_pylist()) - gaps
        are_gaps = {kind_of(cell, codes) for cell in odd} == {"missing"}
        return to_plain_numbers(context, name, cells, odd) if are_gaps and not late_gaps else None
    values = np.asarray(numbers).copy()  # Arrow's memory is read-only.
    if not decimal and numbers.null_count and (np.abs(values) >= 2**53).any():
        return None  # Beside a gap, these whole numbers have become floats, and were rounded.
    found = ColumnFormat("number", decimal=decimal, percent=context.options.percent)
    return TypedColumn(pd.Series(values, copy=False), found, cells, gaps)


def to_numbers(context: Context, name: str, column: TextColumn, known: ColumnFormat | None) -> TypedColumn:
    numbers = column.numbers
    is_number = numbers.valid["."] | numbers.valid[","]
    if known and not is_number.all():  # No mark would mend it.
        decimal = context.options.decimal or numbers.decimal or "."
    else:
        decimal = context.options.decimal or _choose_decimal(context, name, numbers, known)
    cells, valid = numbers.plain(decimal), numbers.valid[decimal]
    if context.options.thousands is not None:
        valid = valid & matches(numbers.bare, number_pattern(decimal, context.options.thousands))
    elif known and not context.options.decimal:  # A cell that only the other mark can read is certain too.
        cells, valid = pc.if_else(valid, cells, numbers.plain(OTHER_MARK[decimal])), is_number
    if not valid.all():
        odd = numbers.written.filter(~valid)
        said = f"stays text, because beside numbers it holds {listing(odd.to_pylist())}."
        if matches(odd, FLAGGED).any():
            context.warn(name, f"{said} Remove the flags, or list such cells in data.missing.")
        else:
            context.notes.append(f"Column {name!r} {said}")
        # The numbers get their plain spelling, so that a later error names the cell that is none.
        return column.as_text(pc.if_else(valid, cells, numbers.written))
    values = as_numbers(cells, has_gaps=not column.present.all())
    thousands = numbers.mark_among(f"{OTHER_MARK[decimal]} '", decimal)
    if thousands:
        context.shared["Thousands marks are removed in {}."].add(name)
    sign, percent = _choose_sign(context, name, numbers, values, known)
    if percent == "fraction" and sign == "%":
        has_sign = matches(numbers.written, ".*%.*")
        cells = pc.if_else(has_sign, pc.replace_substring_regex(cells, "^([^eE]*)$", r"\1e-2"), cells)
        values = as_numbers(cells, False) / np.where(has_sign & matches(numbers.bare, ".*[eE].*"), 100, 1)
    elif sign:
        context.shared[f"The sign {sign} is removed, without rescaling, in {{}}."].add(name)
    found = ColumnFormat("number", (), numbers.mark_among(decimal, decimal), thousands, sign, percent)
    return TypedColumn(column.spread(values), found)


def _choose_decimal(context: Context, name: str, numbers: NumberCells, known: ColumnFormat | None) -> str:
    shown = numbers.decimal or (min(context.decimals) if len(context.decimals) == 1 else None)
    if not (examples := numbers.ambiguous()):
        return shown or "."
    example, marks = examples[0], {shown}
    if known:
        marks |= {_choose_later_decimal(context, each[-4], known) for each in examples}
    elif not shown:
        is_english = "." in example or "$" in numbers.signs or matches(numbers.bare, "-?[0-9]{1,3}").any()
        is_fraction = "." in example and context.sep != ";" and not context.decimals
        marks = {"." if is_fraction or (context.sep == "," and is_english) else context.habits.get("decimal")}
    if len(found := [mark for mark in marks if mark]) == 1:
        return found[0]
    whole = example.replace(".", "").replace(",", "")
    same, other = ("point", "comma") if "." in example else ("comma", "point")
    why = "its marks are not the training file's" if found else "nothing shows what that means"
    raise KernwerkError(
        f"has {example} in column {name!r}, and {why}. Set data.decimal={same} for the fraction, or "
        f"data.decimal={other} for {whole}."
    )


def _choose_later_decimal(context: Context, mark: str, known: ColumnFormat) -> str | None:
    """The decimal mark of 1.234 or 1,234, if the record tells. A new separator may mean a new locale."""
    if context.sep in (context.record.sep, NO_SEPARATOR) and mark in (known.decimal, known.thousands):
        return mark if mark == known.decimal else OTHER_MARK[mark]
    if context.sep == ",":
        return "." if mark == "." else None
    return mark if mark == known.decimal and (mark, context.sep) != (".", ";") else None


def _choose_sign(
    context: Context, name: str, numbers: NumberCells, values: np.ndarray, known: ColumnFormat | None
) -> tuple[str | None, str | None]:
    """The unit sign, and the scale of percentages. A workbook stores those as fractions."""
    signs = numbers.signs
    percent = context.options.percent or (known.percent if known else None)
    if known and signs and signs != [known.sign or signs[0]]:
        context.warn(name, f"has the sign {listing(signs)}, but had {known.sign!r} in training. Convert it.")
    if "%" in signs and not percent:
        percent = "fraction" if matches(numbers.written, f".*{STORED_PERCENT}").any() else "whole"
        if known:
            context.warn(
                name,
                f"has percentages, unlike in training, and 80% is read as {_EIGHTY[percent]}. "
                "Set data.percent=whole for 80, or data.percent=fraction for 0.8.",
            )
    if "%" in signs and not context.options.percent and not context.is_format_3:
        scales = _fitting_scales(values, matches(numbers.written, ".*%.*"))
        if scales is not None and (percent not in scales if known else len(scales) != 1):
            advice = "Set data.percent=whole if 1 is 1%, or data.percent=fraction if it is 100%."
            raise KernwerkError(
                f"has numbers with and without % in column {name!r}, which may be on two scales. "
                f"{'Write them all with %.' if known else advice}"
            )
        percent = scales[0] if scales and not known else percent
    return "%" if "%" in signs else min(signs, default=None), percent


def _fitting_scales(values: np.ndarray, has_sign: np.ndarray) -> list[str] | None:
    """The scales on which the bare numbers are about the size of the percentages. None if there are none."""
    sizes = np.abs(values.astype(float))
    tells = (sizes > 0) & ((values > -99) | has_sign)  # Below that lie the codes for missing values.
    bare, signed = sizes[tells & ~has_sign], sizes[tells & has_sign]
    if not (len(bare) and len(signed)):
        return None
    fits = {
        "whole": bare.min() > 1 or _SCALE_SLACK * bare.min() >= signed.min(),
        "fraction": 100 * bare.max() <= _SCALE_SLACK * signed.max(),
    }
    return [scale for scale in fits if fits[scale]]


def check_scale(context: Context, name: str, cells: pd.Series, known: ColumnFormat) -> None:
    is_whole, typical = known.percent == "whole", cells.abs()
    if known.sign and (0 < typical.max() <= 1 if is_whole else typical.median() > 1):
        context.warn(
            name,
            f"had percentages in training, with 80% as {_EIGHTY[str(known.percent)]}, but its numbers "
            f"look like {'fractions' if is_whole else 'whole ones'}. If so, rescale them or add a %.",
        )
