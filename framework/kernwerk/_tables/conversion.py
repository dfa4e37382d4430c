"""Gives each column its type: by the record of a training file where there is one, or else by inference.

Under a record, the other rows never change what a cell means. They can only settle what the record leaves
open, or show that the file contradicts it, which is an error.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwerk._errors import KernwerkError
from kernwerk._tables.cells import TEXT, TextColumn, as_written, trimmed
from kernwerk._tables.codes import is_coded
from kernwerk._tables.dates import ORDERS, Dates
from kernwerk._tables.messages import ReadMessages, listing
from kernwerk._tables.numbers import OTHER_MARK, NumberCells, as_numbers, matches
from kernwerk._tables.options import FORMAT_2, CheckedOptions
from kernwerk._tables.patterns import BOOLEANS, FLAGGED, PERIOD, STORED_PERCENT, folded, number_pattern
from kernwerk._tables.record import ColumnFormat, record_in
from kernwerk._tables.separators import NONE
from kernwerk._tables.zones import in_zone, taken_apart, zone_of, zone_of_column

Column = TextColumn | pd.Series
_Typed = tuple[pd.Series, ColumnFormat]

_TRUTHS = BOOLEANS | {"1": True, "0": False, "1.0": True, "0.0": False, "yes": True, "no": False}
_EIGHTY = {"whole": 80, "fraction": 0.8}


class Converter:
    """Converts the columns of one table. `formats` and `habits` then say how."""

    def __init__(
        self,
        options: CheckedOptions,
        like: Mapping[str, str],
        sep: str,
        text: set[str],
        messages: ReadMessages,
    ) -> None:
        self.options, self.record, self.sep, self.text, self.messages = (
            options,
            record_in(like),
            sep,
            text,
            messages,
        )
        self.habits, self.formats = (
            {k: v for k, v in like.items() if k != "record"},
            dict[str, ColumnFormat](),
        )
        #: The decimal marks and date orders that the table's own cells show.
        self._decimals, self._orders = set[str](), set[str]()
        self._told: dict[str, list[str]] = defaultdict(list)

    def column(self, name: str, cells: Any) -> Column:
        known = self.record.get(name)
        kind = known.kind if known else None
        kind = "text" if folded(name) in self.text and kind != "boolean" else kind
        if isinstance(cells, pd.Series):
            cells = cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells
            fits = {"text": "", "date": "M", "boolean": "b", "number": "biuf", None: "biufMm"}[kind]
            if cells.dtype.kind in fits and (cells.dtype.kind == "M" or isinstance(cells.dtype, np.dtype)):
                return cells
            written = str if kind == "text" and cells.dtype.kind != "f" else as_written
            words = cells.astype(object).map(written, na_action="ignore").astype(object)
            cells = trimmed(pa.array(words, TEXT, from_pandas=True).fill_null(""))
        if kind == "date":
            cells = pc.replace_substring_regex(cells, r"^([12]\d{3})(\d\d)(\d\d)$", r"\1-\2-\3")
        return TextColumn(cells, self._codes(name), kind, known is not None and known.kind == "text")

    def convert(
        self, columns: Mapping[str, Column], inputs: Collection[str] | None = None
    ) -> dict[str, pd.Series]:
        """With `inputs`, the other columns get no messages, and stay text where that is safer."""
        wanted = None if inputs is None else set(map(folded, inputs))
        for column in (column for column in columns.values() if isinstance(column, TextColumn)):
            if column.kind == "number" and (mark := (column.plain or column.numbers).decimal):
                self._decimals |= {mark} if column.plain or column.numbers.valid[mark].all() else set()
            elif (
                column.kind == "date" and column.dates.example() and len(orders := column.dates.orders()) == 1
            ):
                self._orders |= {*orders} - {"ymd"}
        typed = {}
        for name, column in columns.items():
            if wanted is None or folded(name) in wanted or isinstance(column, pd.Series):
                typed[name], self.formats[name] = self._converted(name, column)
            else:
                typed[name] = self._passed_through(name, column)
        if self.options.decimal or len(self._decimals) == 1:
            self.habits["decimal"] = self.options.decimal or min(self._decimals)
        if "," in self._decimals and not self.options.decimal:
            self.messages.info.append("Numbers have decimal commas.")
        self.messages.info += [what.format(listing(sorted({*items}))) for what, items in self._told.items()]
        return typed

    def _codes(self, name: str) -> set[str]:
        known = self.record.get(name)
        return {*self.options.codes_of(name), *(known.missing if known else ())}

    def _warn(self, name: str, what: str) -> None:
        self.messages.warnings.append(f"Column {name!r} {what}")

    def _passed_through(self, name: str, column: TextColumn) -> pd.Series:
        """As a number, an id or a postcode would lose its zeros or its last digits."""
        silent = Converter(self.options, self.habits, self.sep, self.text, ReadMessages())
        silent._decimals = self._decimals
        with suppress(KernwerkError):
            cells, found = silent._converted(name, column)
            if found.kind != "date" and (found.kind != "number" or found.decimal or found.thousands):
                return cells
        return column.as_text()

    def _converted(self, name: str, column: Column) -> _Typed:
        known, codes = self.record.get(name), self._codes(name)
        if isinstance(column, pd.Series):
            cells, found = column, ColumnFormat("boolean" if column.dtype.kind == "b" else "number")
            if column.dtype.kind == "M":
                cells, found = self._zoned(name, column, known)
        elif column.kind == "text" or (column.kind == "date" and self._was_text(column)):
            cells, found = column.as_text(), ColumnFormat("text")
            codes |= set() if column.na_is_label else {"NA"}
        elif column.kind == "boolean":
            truths = [_TRUTHS.get(cell.lower(), cell) for cell in column.values.to_pylist()]
            cells, found = column.spread(np.array(truths, object)).infer_objects(), ColumnFormat("boolean")
        else:
            cells, found = (self._dates if column.kind == "date" else self._numbers)(name, column, known)
        if isinstance(column, TextColumn):
            gaps = (
                column.plain.gaps
                if column.plain
                else column.distinct.filter(
                    column.absent if found.kind == "text" else ~column.present
                ).to_pylist()
            )
            for gap in {*gaps} - self.options.codes_of(name) - {""}:
                self._told["Read as missing: {}."].append(gap)
        if (coded := is_coded(cells, codes)).any():
            cells = cells.mask(coded)
            self._told["Numbers that equal a code in data.missing are read as missing in {}."].append(name)
        if (
            known
            and known.percent
            and found.kind == "number"
            and not found.sign
            and cells.dtype.kind in "iuf"
        ):
            self._check_scale(name, cells, known)
        return cells, replace(found, missing=tuple(sorted(codes)))

    def _was_text(self, column: TextColumn) -> bool:
        """Whether an unfinished run of format 2 began with these dates as text."""
        new_forms = f"(?i:{PERIOD})|.* 24:00.*|.* [A-Z]+[DES]T"
        return self.options.timezone == FORMAT_2 and matches(column.values, new_forms).any()

    def _numbers(self, name: str, column: TextColumn, known: ColumnFormat | None) -> _Typed:
        if plain := column.plain:
            if plain.decimal is None or (
                self.options.decimal in (None, plain.decimal)
                and not (known and known.thousands == plain.decimal)
            ):
                return pd.Series(plain.values), ColumnFormat(
                    "number", (), plain.decimal, percent=self.options.percent
                )
            column.split()
        numbers = column.numbers
        is_number = numbers.valid["."] | numbers.valid[","]
        if known and not is_number.all():  # No mark would mend it.
            decimal = self.options.decimal or numbers.decimal or "."
        else:
            decimal = self.options.decimal or self._decimal(name, numbers, known)
        cells, valid = numbers.plain(decimal), numbers.valid[decimal]
        if self.options.thousands is not None:
            valid = matches(numbers.bare, number_pattern(decimal, self.options.thousands))
        elif known and not self.options.decimal:  # A cell that only the other mark can read is certain too.
            cells, valid = pc.if_else(valid, cells, numbers.plain(OTHER_MARK[decimal])), is_number
        if not valid.all():
            odd = numbers.written.filter(~valid)
            said = f"stays text, because beside numbers it holds {listing(odd.to_pylist())}."
            if matches(odd, FLAGGED).any():
                self._warn(name, f"{said} Remove the flags, or list such cells in data.missing.")
            else:
                self.messages.info.append(f"Column {name!r} {said}")
            # The numbers get their plain spelling, so that a later error names the cell that is none.
            return column.as_text(pc.if_else(valid, cells, numbers.written)), ColumnFormat("text")
        values = as_numbers(cells, has_gaps=not column.present.all())
        thousands = numbers.mark_among(f"{OTHER_MARK[decimal]} '", decimal)
        if thousands:
            self._told["Thousands marks are removed in {}."].append(name)
        sign, percent = self._sign(name, numbers, known)
        if percent == "fraction" and sign == "%":
            has_sign = matches(numbers.written, ".*%.*")
            cells = pc.if_else(has_sign, pc.replace_substring_regex(cells, "^([^eE]*)$", r"\1e-2"), cells)
            values = as_numbers(cells, False) / np.where(has_sign & matches(numbers.bare, ".*[eE].*"), 100, 1)
        elif sign:
            self._told[f"The sign {sign} is removed, without rescaling, in {{}}."].append(name)
        found = ColumnFormat("number", (), numbers.mark_among(decimal, decimal), thousands, sign, percent)
        return column.spread(values), found

    def _decimal(self, name: str, numbers: NumberCells, known: ColumnFormat | None) -> str:
        shown = numbers.decimal or (min(self._decimals) if len(self._decimals) == 1 else None)
        if not (examples := numbers.ambiguous()):
            return shown or "."
        example, marks = examples[0], {shown}
        if known:
            marks |= {self._recorded_decimal(each[-4], known) for each in examples}
        elif not shown:
            is_english = "." in example or "$" in numbers.signs or matches(numbers.bare, "-?[0-9]{1,3}").any()
            is_fraction = "." in example and self.sep != ";" and not self._decimals
            marks = {"." if is_fraction or (self.sep == "," and is_english) else self.habits.get("decimal")}
        if len(found := [mark for mark in marks if mark]) == 1:
            return found[0]
        whole = example.replace(".", "").replace(",", "")
        same, other = ("point", "comma") if "." in example else ("comma", "point")
        why = "its marks are not the training file's" if found else "nothing shows what that means"
        raise KernwerkError(
            f"has {example} in column {name!r}, and {why}. Set data.decimal={same} for the fraction, or "
            f"data.decimal={other} for {whole}."
        )

    def _recorded_decimal(self, mark: str, known: ColumnFormat) -> str | None:
        """The decimal mark of 1.234 or 1,234, if the record tells. A new separator may mean a new locale."""
        if self.sep in (self.record.sep, NONE) and mark in (known.decimal, known.thousands):
            return mark if mark == known.decimal else OTHER_MARK[mark]
        if self.sep in ",;":
            return (
                mark
                if (mark, self.sep) == (".", ",") or (mark, known.decimal, self.sep) == (",", ",", ";")
                else None
            )
        return mark if mark == known.decimal else None

    def _sign(
        self, name: str, numbers: NumberCells, known: ColumnFormat | None
    ) -> tuple[str | None, str | None]:
        """The unit sign, and the scale of percentages. A workbook stores those as fractions."""
        signs = numbers.signs
        percent = self.options.percent or (known.percent if known else None)
        if known and signs and signs != [known.sign or signs[0]]:
            self._warn(
                name, f"has the sign {listing(signs)}, but had {known.sign!r} in training. Convert it."
            )
        if "%" in signs and not percent:
            percent = "fraction" if matches(numbers.written, f".*{STORED_PERCENT}").any() else "whole"
            if known:
                self._warn(
                    name,
                    f"has percentages, unlike in training, and 80% is read as {_EIGHTY[percent]}. "
                    "Set data.percent=whole for 80, or data.percent=fraction for 0.8.",
                )
        return "%" if "%" in signs else min(signs, default=None), percent

    def _check_scale(self, name: str, cells: pd.Series, known: ColumnFormat) -> None:
        is_whole, typical = known.percent == "whole", cells.abs()
        if known.sign and (0 < typical.max() <= 1 if is_whole else typical.median() > 1):
            self._warn(
                name,
                f"had percentages in training, with 80% as {_EIGHTY[str(known.percent)]}, but its numbers "
                f"look like {'fractions' if is_whole else 'whole ones'}. If so, rescale them or add a %.",
            )

    def _dates(self, name: str, column: TextColumn, known: ColumnFormat | None) -> _Typed:
        dates = column.dates
        if known and (is_number := matches(column.values, r"[0-9]+(\.[0-9]+)?")).any():
            number = column.values[is_number.argmax()]
            raise KernwerkError(f"has the number {number} among the dates in {name!r}. Format them as dates.")
        order = self._order(name, dates, known) if dates.example() else None
        clock, offsets = dates.parse(order or "dmy")
        if not known and clock.hasnans:
            return column.as_text(), ColumnFormat("text")
        if order in ("dmy", "mdy"):
            self.habits["dates"] = str(order)
        times = in_zone(clock, offsets, known, self.options.zone, lambda what: self._warn(name, what))
        zone = self.options.zone or (None if known else zone_of(clock, offsets))
        return column.spread(times.array), ColumnFormat("date", order=order and order + dates.mark, zone=zone)

    def _zoned(self, name: str, cells: pd.Series, known: ColumnFormat | None) -> _Typed:
        if known or self.options.zone:
            times = in_zone(
                *taken_apart(cells), known, self.options.zone, lambda what: self._warn(name, what)
            )
            cells = pd.Series(times, cells.index)
        return cells, ColumnFormat("date", zone=zone_of_column(cells))

    def _order(self, name: str, dates: Dates, known: ColumnFormat | None) -> str:
        orders, example = dates.orders(), dates.example()
        if self.options.dayfirst is not None:
            order = "dmy" if self.options.dayfirst else "mdy"
            if dates.unreadable(order):
                raise KernwerkError(
                    f"has dates in {name!r} that cannot be read {ORDERS[order]}. Leave data.dayfirst out."
                )
            return order
        if known:
            return _recorded_order(name, dates, known, self._orders)
        related = self._orders or {self.habits.get("dates")} & {"dmy", "mdy"}
        if len(orders) == 1 or (len(related) == 1 and related <= {*orders} and "ymd" not in orders):
            order = orders[0] if len(orders) == 1 else min(map(str, related))
            years = ", with years from 1969 to 2068" * dates.has_short_years
            self.messages.info.append(f"Dates in {name!r} are read {ORDERS[order]}{years}.")
            return order
        order = "ymd" if "ymd" in orders else "dmy" if self.sep == ";" or "," in self._decimals else "mdy"
        self.messages.warnings.append(
            f"Dates such as {example} in column {name!r} do not show the order of their parts, and are read "
            f"{ORDERS[order]}. Set data.dayfirst=true or data.dayfirst=false."
        )
        return order


def _recorded_order(name: str, dates: Dates, known: ColumnFormat, elsewhere: set[str]) -> str:
    recorded = known.order[:3] if known.order else None
    if dates.mark == "." and not (known.order or "").endswith("."):  # Only days come before a dot.
        recorded = "dmy"
    possible = [
        order for order in ORDERS if not dates.unreadable(order) and (order != "ymd" or recorded == "ymd")
    ]
    if recorded in possible:
        return str(recorded)
    order = possible[0] if len(possible) == 1 else min(elsewhere) if len(elsewhere) == 1 else None
    example = dates.example(*([recorded, order] if recorded and order else ["dmy", "mdy"]), both=True)
    if example is None or (order and not recorded):
        return order or "dmy"
    why = f"other dates are not {ORDERS[recorded]}, as in training" if recorded else "nothing shows its order"
    raise KernwerkError(
        f"has {example} in column {name!r}, and {why}. Set data.dayfirst=true or data.dayfirst=false."
    )
