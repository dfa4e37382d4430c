"""Gives each column its type: by the record of a training file where there is one, or else by inference.

Under a record, the other rows never change what a cell means. They can only settle what the record leaves
open, or show that the file contradicts it, which is an error.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import filterfalse
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._storage.upgrade import FORMAT_2
from kernwerk._tables.cells import (
    BOOLEANS,
    DURATION,
    FIRST_YEAR,
    FLAGGED,
    ISO,
    ORDERS,
    PERIOD,
    PROBED_CELLS,
    STORED_PERCENT,
    TEXT,
    Column,
    Dates,
    NumberCells,
    TextColumn,
    TypedColumn,
    among,
    as_durations,
    as_numbers,
    format_cell,
    holds,
    kind_of,
    matches,
    number_pattern,
    trim,
    years_of,
)
from kernwerk._tables.codes import bounds_of, is_coded, mask_new_codes
from kernwerk._tables.columns import find_columns
from kernwerk._tables.context import (
    AMBIGUOUS_NUMBER,
    NO_CODES,
    OTHER_MARK,
    ColumnFormat,
    Context,
    ReadOptions,
    Record,
    listing,
    record_in,
)
from kernwerk._tables.delimited import NO_SEPARATOR
from kernwerk._tables.zones import put_in_zone, to_zoned, zone_of, zone_of_column
from kernwerk.utils import warn

# The dtypes that suit each kind of column. Numbers for a duration are its seconds.
_FITS = {"text": "", "date": "M", "duration": "miuf", "boolean": "b", "number": "biuf", None: "biufMm"}
_KINDS: dict[str, Literal["boolean", "duration", "date"]] = {"b": "boolean", "m": "duration", "M": "date"}
_TRUTHS = BOOLEANS | {"1": True, "0": False, "1.0": True, "0.0": False, "yes": True, "no": False}

_PLAIN, _AMBIGUOUS = re.compile(r"-?\d+([.,]\d*)?([eE][-+]?\d+)?"), re.compile(AMBIGUOUS_NUMBER)
_ISO = re.compile(ISO)
_EIGHTY = {"whole": 80, "fraction": 0.8}
# Bare numbers fit the scale of the percentages beside them if they lie within this factor of those.
_SCALE_SLACK = 3
# Training numbers up to the first size are likely fractions, and those beyond the second are not.
_MAX_FRACTION, _MAX_RATIO = 2, 10
_SAME_SIGNS = {"EUR": "€", "GBP": "£", "USD": "$", "US$": "$", "A$": "$", "C$": "$"}

_BIRTH_NAME = re.compile(r"(?i)birth|(?<![a-z])(born|dob)(?![a-z])|geburt|geboren|naissance|nacimiento")
# A column of two-digit years that begins in this year or later lies in the past.
_LIKELY_YEAR = 1940

_DATE_NAME = re.compile(
    r"(?i)(^|[\W_]|(?-i:(?<=[a-z])(?=[A-Z])))(date(time)?|datum|fecha|timestamp|day|tag|jour|d[ií]a)($|[\W_])"
)
_SERIAL_DAYS = (20_000, 70_000)  # From 1954 to 2091, as a spreadsheet counts.
# Under any other name, the numbers must lie from 1990 to 2049, and most must be a day, a week, a month or a
# quarter after the one before.
_RECENT_DAYS, _CALENDAR_STEPS, _MIN_STEPS = (32_874, 54_788), (1, 7, 28, 29, 30, 31, 90, 91, 92), 8


def prepare_column(context: Context, name: str, cells: Any, is_text: bool = False) -> Column:
    """Plain numbers and dates, and a typed column of the wanted kind, are done. Any other is still text."""
    known = context.record.get(name)
    kind = known.kind if known else None
    kind = "text" if is_text and kind != "boolean" else kind
    if isinstance(cells, pd.Series):
        cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
        if cells.dtype.kind in _FITS[kind] and (cells.dtype.kind == "M" or isinstance(cells.dtype, np.dtype)):
            return TypedColumn(cells, ColumnFormat(_KINDS.get(cells.dtype.kind, "number")))
        written = str if kind == "text" and cells.dtype.kind != "f" else format_cell
        words = cells.astype(object).map(written, na_action="ignore").astype(object)
        cells = trim(pa.array(words, TEXT, from_pandas=True).fill_null(""))
    for plain_kind, convert_plain in (("number", _to_plain_numbers), ("date", _to_plain_dates)):
        if kind in (None, plain_kind) and (plain := convert_plain(context, name, cells)):
            return plain
    if kind == "date":
        cells = pc.replace_substring_regex(cells, r"^([12]\d{3})(\d\d)(\d\d)$", r"\1-\2-\3")
    return TextColumn(cells, context.codes_of(name), kind, bool(known and known.kind == "text"))


def _to_plain_numbers(context: Context, name: str, cells: pa.Array) -> TypedColumn | None:
    """The quick way, where the first cells show the decimal mark, and Arrow casts all but the gaps."""
    codes, known = context.codes_of(name), context.record.get(name)
    head, gaps = _probe(cells, _PLAIN, codes)
    marks = {m for m in ".," if any(m in cell and not _AMBIGUOUS.fullmatch(cell) for cell in head)}
    decimal = min(marks, default=None)
    if not head or len(marks) > 1 or (not decimal and holds(cells, "xX")):  # Arrow would read 0x1F as 31.
        return None
    if decimal and (context.options.decimal == OTHER_MARK[decimal] or (known and known.thousands == decimal)):
        return None
    values = _cast(cells, pa.float64() if decimal else pa.int64(), gaps, _PLAIN, codes, decimal == ",")
    if values is None or (not decimal and values.dtype == float and (np.abs(values) >= 2**53).any()):
        return None  # Beside a gap, such whole numbers have become floats, and were rounded.
    found = ColumnFormat("number", decimal=decimal, percent=context.options.percent)
    return TypedColumn(pd.Series(values, copy=False), found, cells, gaps)


def _to_plain_dates(context: Context, name: str, cells: pa.Array) -> TypedColumn | None:
    """The same for times such as 2024-01-31 12:00, without a zone."""
    codes = context.codes_of(name)
    head, gaps = _probe(cells, _ISO, codes)
    gaps.update(filter(_ISO.fullmatch, codes))
    values = _cast(cells, pa.timestamp("us"), gaps, _ISO, codes) if head - gaps else None
    return (
        None
        if values is None
        else TypedColumn(pd.Series(values, copy=False), ColumnFormat("date"), cells, gaps)
    )


def _probe(cells: pa.Array, plain: re.Pattern[str], codes: set[str]) -> tuple[set[str], set[str]]:
    """Of the first cells, the plain ones and the gaps. There are no plain ones if some cell is neither."""
    head = set(cells[:PROBED_CELLS].to_pylist())
    gaps = {"", *filterfalse(plain.fullmatch, head)}
    return head - gaps if all(kind_of(cell, codes) in ("empty", "missing") for cell in gaps) else set(), gaps


def _cast(
    cells: pa.Array,
    to: pa.DataType,
    gaps: set[str],
    plain: re.Pattern[str],
    codes: set[str],
    comma: bool = False,
) -> np.ndarray | None:
    """The values, or None if some cell is neither plain nor a gap. Later kinds of gap are added to `gaps`."""
    for is_first in (True, False):
        is_gap = among(cells, gaps) if len(gaps) > 1 else pc.binary_length(cells).to_numpy() == 0
        digits = pc.if_else(is_gap, None, cells) if is_gap.any() else cells
        if comma:
            digits = pc.replace_substring(pc.replace_substring(digits, ".", "?"), ",", ".")
        with suppress(pa.ArrowInvalid):
            return np.require(digits.cast(to), requirements="W")  # Arrow's memory is read-only.
        odd = (
            pc.unique(cells.filter(~matches(cells, plain.pattern)))[:PROBED_CELLS].to_pylist()
            if is_first
            else []
        )
        if {kind_of(cell, codes) for cell in {*odd} - gaps} != {"missing"}:
            break
        gaps.update(odd)
    return None


def convert(context: Context, columns: Mapping[str, Column]) -> dict[str, TypedColumn]:
    """Give each column its type. In a prediction, those that the model does not use get no messages."""
    _find_locale(context, columns.values())
    return {
        name: (_convert_column if context.is_used(name) else _convert_unused)(context, name, column)
        for name, column in columns.items()
    }


def _find_locale(context: Context, columns: Iterable[Column]) -> None:
    """Collect the decimal marks and date orders that some columns show, for the columns that show none."""
    by_sorting = set[str]()
    for column in columns:
        if isinstance(column, TypedColumn):
            context.decimals.update(column.format.decimal or ())
        elif column.kind == "number" and column.numbers.valid[column.numbers.decimal or "."].all():
            context.decimals.update(column.numbers.decimal or ())
        elif column.kind == "date" and column.dates.example():
            orders = column.dates.orders()
            if len(orders) == 1:
                context.orders |= {*orders} - {"ymd"}
            elif len(orders := column.sorted_orders()) == 1:
                by_sorting |= {*orders} - {"ymd"}
    if not (context.orders or "dates" in context.habits or context.is_format_3):
        context.orders = by_sorting
    if "," in context.decimals and not context.options.decimal:
        context.notes.append("Numbers have decimal commas.")


def _convert_unused(context: Context, name: str, column: Column) -> TypedColumn:
    """Whole numbers and dates stay text, or an id or a postcode would lose its zeros or its last digits."""
    if column.written is None:
        return _convert_column(context, name, column)
    silent = Context(context.options, context.habits | {"record": "[{}]"}, {}, context.sep, context.decimals)
    with suppress(KernwerkError):
        typed = _convert_column(silent, name, column)
        if typed.format.kind in ("text", "boolean") or typed.format.decimal or typed.format.thousands:
            return typed
    text = column if isinstance(column, TextColumn) else TextColumn(column.written, context.codes_of(name))
    return text.as_text()


def _convert_column(context: Context, name: str, column: Column) -> TypedColumn:
    known, codes = context.record.get(name), context.codes_of(name)
    if isinstance(column, TypedColumn):
        typed = to_zoned(context, name, column.cells, known) if column.format.kind == "date" else column
        gaps = column.gaps
    else:
        typed = _convert_text(context, name, column, known)
        gaps = column.gaps(typed.format.kind)
    for gap in {*gaps} - codes - {""}:
        context.shared["Read as missing: {}."].add(gap)
    cells, found = typed.cells, typed.format
    coded = is_coded(cells, codes)
    if coded.any():
        cells = cells.mask(coded)
        context.shared["Numbers that equal a code in data.missing are read as missing in {}."].add(name)
    if known and known.bounds and NO_CODES not in codes and cells.dtype.kind in "iuf":
        cells = mask_new_codes(context, name, cells, known.bounds)
    if not known and cells.dtype.kind in "iuf":
        _warn_of_serial_days(context, name, cells)
    elif known and known.percent and not found.sign and cells.dtype.kind in "iuf":
        _check_scale(context, name, cells, known)
    elif context.is_first and found.kind == "date":
        found = replace(found, first_year=_first_year_for_later(name, typed))
    return TypedColumn(cells, replace(found, missing=tuple(sorted({*codes, *found.missing}))))


def _convert_text(context: Context, name: str, column: TextColumn, known: ColumnFormat | None) -> TypedColumn:
    if column.kind == "text" or (column.kind in ("date", "duration") and _was_text(context, column)):
        if context.is_first and column.kind == "text" and column.unify_labels():
            context.shared["Different spellings of the same label are merged in {}."].add(name)
        return replace(column.as_text(), format=ColumnFormat("text", () if column.na_is_label else ("NA",)))
    if column.kind == "duration":
        odd = column.values.filter(~matches(column.values, DURATION))
        if len(odd):
            raise KernwerkError(f"has {odd[0]} among the durations in {name!r}. Write them as in 1:30:00.")
        return TypedColumn(column.spread(as_durations(column.values)), ColumnFormat("duration"))
    if column.kind == "boolean":
        truths = [_TRUTHS.get(cell.lower(), cell) for cell in column.values.to_pylist()]
        values = pd.Series(truths, dtype=object).infer_objects().to_numpy()
        return TypedColumn(column.spread(values).infer_objects(), ColumnFormat("boolean"))
    return (_to_dates if column.kind == "date" else _to_numbers)(context, name, column, known)


def _was_text(context: Context, column: TextColumn) -> bool:
    """Whether a resumed run began with these dates or durations as text."""
    new_forms = "(?i:.*[0-9] ?[ap][.].*|.*[\u00a0\u202f\u2009][ap].*)"
    if context.options.timezone == FORMAT_2:
        new_forms += f"|(?i:{PERIOD})|.* 24:00.*|.* [A-Z]+[DES]T"
    elif not context.is_format_3:
        return False
    return column.kind == "duration" or bool(matches(column.values, new_forms).any())


def _to_numbers(context: Context, name: str, column: TextColumn, known: ColumnFormat | None) -> TypedColumn:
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
        context.shared["Thousands separators are removed in {}."].add(name)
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
    examples = numbers.ambiguous()
    if not examples:
        return shown or "."
    example, marks = examples[0], {shown}
    if known:
        marks |= {_choose_later_decimal(context, each[-4], known) for each in examples}
    elif not shown:
        is_english = "." in example or "$" in numbers.signs or matches(numbers.bare, "-?[0-9]{1,3}").any()
        is_fraction = "." in example and context.sep != ";" and not context.decimals
        is_point = is_fraction or (context.sep == "," and is_english)
        is_doubtful = "." in example and context.is_first and numbers.may_be_thousands()
        marks = {"." if is_point and not is_doubtful else context.habits.get("decimal")}
    found = [mark for mark in marks if mark]
    if len(found) == 1:
        return found[0]
    whole = example.replace(".", "").replace(",", "")
    same, other = ("point", "comma") if "." in example else ("comma", "point")
    why = (
        "its decimal mark differs from the training file's"
        if found
        else "the mark could be a decimal or a thousands separator"
    )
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
    if known and known.sign and len({_SAME_SIGNS.get(sign, sign) for sign in (*signs, known.sign)}) > 1:
        change = f"has the sign {listing(signs)}, but had {known.sign!r} in training. Convert it."
        if known.bounds:  # An earlier release's model has none, and keeps its predictions.
            raise KernwerkError(f"has another unit: column {name!r} {change}")
        context.warn(name, change)
    if "%" in signs and not percent:
        percent = "fraction" if matches(numbers.written, f".*{STORED_PERCENT}").any() else "whole"
        if known and known.bounds:
            percent = _choose_later_scale(name, values[matches(numbers.written, ".*%.*")], known.bounds)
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


def _choose_later_scale(name: str, percentages: np.ndarray, bounds: Sequence[float]) -> str:
    """The scale of training's bare numbers. The percentages can only cast doubt on it."""
    size, largest = np.abs(bounds).max(), np.abs(percentages).max()
    are_fractions = size <= _MAX_FRACTION
    if largest > 0 and size <= _MAX_RATIO and are_fractions != (largest > _SCALE_SLACK * size):
        raise KernwerkError(
            f"has percentages in column {name!r}, unlike in training, and nothing shows their scale. Set "
            "data.percent=whole if 80% is 80, or data.percent=fraction if it is 0.8."
        )
    return "fraction" if are_fractions else "whole"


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


def _check_scale(context: Context, name: str, cells: pd.Series, known: ColumnFormat) -> None:
    is_whole, typical = known.percent == "whole", cells.abs()
    if known.sign and (0 < typical.max() <= 1 if is_whole else typical.median() > 1):
        change = (
            f"had percentages in training, with 80% as {_EIGHTY[str(known.percent)]}, but its numbers "
            f"look like {'fractions' if is_whole else 'whole ones'}. If so, rescale them or add a %."
        )
        low, high = known.bounds or (0, np.inf)
        is_outside = (
            _SCALE_SLACK * typical.max() < low if is_whole else typical.median() > _SCALE_SLACK * high
        )
        if is_outside and not context.options.percent:
            way_out = f"If not, set data.percent={known.percent}."
            raise KernwerkError(f"may be on another scale: column {name!r} {change} {way_out}")
        context.warn(name, change)


def _to_dates(
    context: Context, name: str, column: TextColumn, known: ColumnFormat | None, first_year: int | None = None
) -> TypedColumn:
    dates = column.dates
    if known and (is_number := matches(column.values, r"[0-9]+(\.[0-9]+)?")).any():
        number = column.values[is_number.argmax()]
        raise KernwerkError(f"has the number {number} among the dates in {name!r}. Format them as dates.")
    order = _choose_order(context, name, column, known) if dates.example() else None
    first_year = known.first_year if known else first_year
    if context.is_first and not first_year and dates.is_short.any():
        first_year = _choose_first_year(name, years_of(dates.days[order or "dmy"][dates.is_short]))
    clock, offsets = dates.parse(order or "dmy", first := first_year or FIRST_YEAR)
    if not known and clock.hasnans:
        return column.as_text()
    if not known and dates.is_short.any():
        context.notes.append(f"Two-digit years in {name!r} are read as {first} to {first + 99}.")
    if order in ("dmy", "mdy"):
        context.habits["dates"] = str(order)
    times = put_in_zone(context, name, clock, offsets)
    zone = context.zone or (None if known else zone_of(clock, offsets))
    found = ColumnFormat("date", order=order and order + dates.mark, zone=zone, first_year=first_year)
    return TypedColumn(column.spread(times.array), found)


def _choose_first_year(name: str, years: np.ndarray) -> int:
    """Two-digit years begin after their widest gap. They lie in the past if the future would be far off."""
    digits = np.unique(years % 100)
    gaps = np.diff(digits, prepend=digits[-1] - 100)
    earliest, span = 1900 + int(digits[gaps.argmax()]), 100 - int(gaps.max())
    earliest += 100 * (earliest < _LIKELY_YEAR and earliest + span < FIRST_YEAR)
    return _first_year_around(name, earliest, earliest + span)


def _first_year_for_later(name: str, column: TypedColumn) -> int | None:
    """Also for years of four digits, which a spreadsheet may shorten in a later file."""
    if column.format.first_year or not column.cells.count():
        return column.format.first_year
    return _first_year_around(name, column.cells.min().year, column.cells.max().year)


def _first_year_around(name: str, earliest: int, latest: int) -> int:
    """The first of a hundred years that leave room on both sides of these. Nobody is born in the future."""
    if _BIRTH_NAME.search(name):
        return date.today().year - 99
    centred = (earliest + latest + 1) // 2 - 50
    return min(max(centred, min(earliest, _LIKELY_YEAR), latest - 99), FIRST_YEAR)


def _choose_order(context: Context, name: str, column: TextColumn, known: ColumnFormat | None) -> str:
    dates, options = column.dates, context.options
    if options.yearfirst or options.dayfirst is not None:
        order = "ymd" if options.yearfirst else "dmy" if options.dayfirst else "mdy"
        if not dates.unreadable(order):
            return order
        option = "data.yearfirst" if options.yearfirst else "data.dayfirst"
        raise KernwerkError(f"has dates in {name!r} that cannot be read {ORDERS[order]}. Leave {option} out.")
    if known:
        return _choose_later_order(name, dates, known, context.orders)
    orders = [order for order in dates.orders() if order != "ymd" or options.yearfirst is None]
    related = context.orders or {context.habits.get("dates", "")}
    if len(related) == 1 and related <= {*orders} and "ymd" not in orders:
        orders = [*related]
    elif len(orders) > 1 and context.is_format_3:
        is_european = context.sep == ";" or "," in context.decimals
        orders = ["ymd" if "ymd" in orders else "dmy" if is_european else "mdy"]
    elif len(orders) > 1:
        orders = [order for order in column.sorted_orders() if order in orders] or orders
    if len(orders) != 1:
        years = ", or data.yearfirst=true" if dates.is_short.any() else ""
        raise KernwerkError(
            f"has dates such as {dates.example()} in column {name!r}, and it is unclear whether the day or "
            f"the month comes first. Set data.dayfirst=true or data.dayfirst=false{years}."
        )
    context.notes.append(f"Dates in {name!r} are read {ORDERS[orders[0]]}.")
    return orders[0]


def _choose_later_order(name: str, dates: Dates, known: ColumnFormat, elsewhere: set[str]) -> str:
    recorded = known.order[:3] if known.order else None
    if dates.mark == "." and not (known.order or "").endswith("."):  # Only days come before a dot.
        recorded = "dmy"
    possible = [each for each in ORDERS if each in ("dmy", "mdy", recorded) and not dates.unreadable(each)]
    if recorded in possible:
        return str(recorded)
    order = possible[0] if len(possible) == 1 else min(elsewhere) if len(elsewhere) == 1 else None
    first, second = (recorded, order) if recorded and order else ("dmy", "mdy")
    example = dates.example(first, second, both=True)
    if example is None or (order and not recorded):
        return order or "dmy"
    why = f"other dates are not {ORDERS[recorded]}, as in training" if recorded else "nothing shows its order"
    raise KernwerkError(
        f"has {example} in column {name!r}, and {why}. Set data.dayfirst=true or data.dayfirst=false."
    )


def _warn_of_serial_days(context: Context, name: str, cells: pd.Series) -> None:
    """Amounts and ids can look the same, so such a column is not converted."""
    values = cells.to_numpy()
    first, last = (np.fmin.reduce(values), np.fmax.reduce(values)) if len(values) else (0, 0)
    if not _SERIAL_DAYS[0] <= first <= last <= _SERIAL_DAYS[1]:
        return
    steps = np.diff(np.unique(cells.dropna().to_numpy(float) // 1))
    is_calendar = len(steps) >= _MIN_STEPS and np.isin(steps, _CALENDAR_STEPS).mean() > 0.75
    if _DATE_NAME.search(name) or (is_calendar and _RECENT_DAYS[0] <= first and last <= _RECENT_DAYS[1]):
        advice = "They stay numbers. If they are dates, format them as such."
        context.warn(name, f"seems to hold a spreadsheet's day numbers, such as {first:g}. {advice}")


def series_to_dates(values: pd.Series, options: ReadOptions, first_year: int | None) -> pd.Series | None:
    name, context = str(values.name), Context(options, {})
    column = prepare_column(context, name, values)
    if isinstance(column, TextColumn) and column.kind == "date":
        try:
            column = _to_dates(context, name, column, None, first_year)
        except KernwerkError as error:
            raise KernwerkError(
                f"The dates in {name!r} do not show whether the day or the month comes first, or contradict "
                "the order that is expected. Convert them with pandas.to_datetime, and give it dayfirst or "
                "format."
            ) from error
    if isinstance(column, TextColumn) or column.format.kind != "date":
        return None
    for sentence in context.warnings:
        warn(sentence)
    dates, order = pd.Series(column.cells.array, values.index, name=values.name), column.format.order
    if order:
        dates.attrs = {"dayfirst": order.startswith("dmy"), "yearfirst": order.startswith("ymd")}
    dates.attrs["first_year"] = first_year or _first_year_for_later(name, column)
    return dates


def record_of(frame: pd.DataFrame, categorical: Collection[str]) -> Record:
    """The reader's record where the columns still fit it, and else what their types tell."""
    record = record_in(frame.attrs.get("habits", {}))
    columns = dict(record.columns)
    for label, cells in frame.items():
        known = columns.get(name := str(label), ColumnFormat("text"))
        if cells.dtype.kind == "M" and label not in categorical:
            zone = known.zone if known.zone and str(cells.dt.tz) == "UTC" else zone_of_column(cells)
            columns[name] = replace(known, kind="date", zone=zone)
        elif cells.dtype.kind in "iufm" and label not in categorical:
            is_duration = cells.dtype.kind == "m" or known.kind == "duration"
            bounds = bounds_of(cells) if known.bounds else ()  # The reader has seen the test rows too.
            columns[name] = replace(known, kind="duration" if is_duration else "number", bounds=bounds)
        else:
            is_boolean = pd.api.types.infer_dtype(cells) == "boolean"
            columns[name] = ColumnFormat("boolean" if is_boolean else "text", known.missing)
    return replace(record, columns=columns)


def in_recorded_form(
    frame: pd.DataFrame, names: Sequence[str], habits: Mapping[str, str], warnings: list[str]
) -> dict[str, pd.Series]:
    """The named columns, with text as numbers and dates, durations as seconds, and training's clock."""
    record, own = record_in(habits), record_in(frame.attrs.get("habits", {}))
    context = Context(ReadOptions(), dict(habits), sep=record.sep, warnings=warnings)
    columns = {name: frame[label] for name, label in zip(names, find_columns(frame, names), strict=True)}
    pending = {}
    for name, cells in columns.items():
        known, read = record.get(name), own.get(name)
        if read and NO_CODES in read.missing:
            context.codes.append((name, NO_CODES))
        if known and read and known.percent and read.percent and cells.dtype.kind in "iuf":
            scale = 1 if known.percent == read.percent else 100 if known.percent == "whole" else 0.01
            columns[name] = cells.mask(is_coded(cells, known.missing)) * scale
            continue
        if known and read and known.contradicts(read):
            warnings.append(
                f"{name!r} was read with another date order or decimal mark than in training. If that is "
                "wrong, give predict the file's path."
            )
        if known and known.kind == "text":
            codes = [code for code in known.missing if code != "NA"]  # In a frame, NA is what it says.
            columns[name] = cells.mask(cells.astype(str).isin(codes)) if codes else cells
        elif known:
            pending[name] = prepare_column(context, name, cells)
    try:
        converted = {name: typed.cells for name, typed in convert(context, pending).items()}
    except KernwerkError as error:
        raise KernwerkError(f"The table {error}") from error
    converted |= {name: each.dt.total_seconds() for name, each in converted.items() if each.dtype.kind == "m"}
    columns |= converted
    return {name: cells if cells.name == name else cells.rename(name) for name, cells in columns.items()}
