"""Parses a text file with pandas. Columns for which the first lines were misleading are read again."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pandas as pd

from kernwerk._errors import KernwerkError
from kernwerk._tables.layout import Layout
from kernwerk._tables.options import ReadOptions
from kernwerk._tables.patterns import AMBIGUOUS_NUMBER, kind_of
from kernwerk._tables.separators import split

_CHUNK_CELLS = 1 << 20
# Since 3.1, pandas' one converter is exact.
_EXACT = {"float_precision": "round_trip"} if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1) else {}

Opener = Callable[[], AbstractContextManager[IO[str]]]


@dataclass
class ParsePlan:
    """The columns that pandas may convert itself, because their first lines hold plain numbers."""

    decimal: str | None
    #: For each such column, the marks that the sample has for missing values.
    marks: dict[int, set[str]]
    whole: set[int]
    late_marks: set[str] = field(default_factory=set)


def make_plan(layout: Layout, options: ReadOptions, text: set[int]) -> ParsePlan:
    plain, ambiguous = re.compile(r"[-+]?\d{0,15}([.,]\d*)?([eE][-+]?\d+)?"), re.compile(AMBIGUOUS_NUMBER)
    marks, signs = {}, {}
    for index in layout.value_columns - text:
        cells = [(row.cells[index], row.kinds[index]) for row in layout.body if index < len(row.cells)]
        values = [cell for cell, kind in cells if kind not in ("empty", "missing")]
        if not all(map(plain.fullmatch, values)):
            continue
        joined = "".join(values)
        found = {sign for sign in ".," if sign in joined}
        if found and all(ambiguous.fullmatch(cell) for cell in values if "." in cell or "," in cell):
            continue
        if len(found) < 2:
            marks[index], signs[index] = {"", *(cell for cell, kind in cells if kind == "missing")}, found
    seen = set().union(*signs.values())
    decimal = options.decimal or (min(seen) if len(seen) == 1 else None)
    marks = {index: found for index, found in marks.items() if signs[index] <= {decimal}}
    return ParsePlan(decimal, marks, {index for index in marks if not signs[index]})


@dataclass
class Body:
    """The lines of a file from the first row of data on."""

    opener: Opener
    start: int
    sep: str
    width: int

    def parse(self, plan: ParsePlan) -> pd.DataFrame:
        """Columns of numbers and columns of text, with a row for every line, blank or not."""
        while True:
            try:
                return self._parse(plan)
            except pd.errors.ParserError as error:
                if not (longer := re.search(r"saw (\d+)", str(error))):
                    raise KernwerkError(
                        "has a quotation mark that is never closed. Remove or double it."
                    ) from error
                self.width = max(int(longer[1]), self.width + self.width // 2)

    def written(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows hold anything. To pandas, a row of NA and a blank one are alike."""
        found = np.zeros(len(rows), bool)
        with self._lines() as lines:
            for index, (_, cells) in zip(range(len(rows)), split(lines, self.sep), strict=False):
                found[index] = rows[index] and any(cell.strip(",;") for cell in cells)
        return found

    def _parse(self, plan: ParsePlan) -> pd.DataFrame:
        as_text = {index: str for index in range(self.width) if index not in plan.marks}
        chunks, again = [], set()
        for chunk in self._chunks(dtype=as_text, na_values=plan.marks, decimal=plan.decimal or "."):
            for index, dtype in chunk.dtypes.items():
                # Without a decimal mark to go by, a late 1.234 needs a closer look.
                is_open = (
                    dtype.kind == "f" and not plan.decimal and self.sep != "," and _has_marks(chunk[index])
                )
                if index in plan.marks and (is_open or dtype.kind not in "if"):
                    numbers = None if is_open or index in again else _with_new_marks(chunk[index], plan)
                    again |= {index} if numbers is None else set()
                    chunk[index] = 0 if numbers is None else numbers
            chunks.append(chunk)
        frame = pd.concat(chunks)
        del chunks
        if again:
            texts = self._chunks(dtype=dict.fromkeys({*again, *as_text}, str), na_values={})
            frame[sorted(again)] = pd.concat(chunk[sorted(again)] for chunk in texts)
        return frame

    def _chunks(self, **options: Any) -> Iterator[pd.DataFrame]:
        with self._lines() as lines:
            yield from pd.read_csv(
                lines,
                sep=r"\s+" if self.sep == " " else self.sep,
                names=range(self.width),
                header=None,
                index_col=False,
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=max(2000, _CHUNK_CELLS // self.width),
                **_EXACT,
                **options,
            )

    @contextmanager
    def _lines(self) -> Iterator[IO[str]]:
        with self.opener() as stream:
            for _ in range(self.start):
                stream.readline()
            yield stream


def _has_marks(numbers: pd.Series) -> bool:
    """Whether floats had a decimal mark. Whole numbers become floats too, beside an empty cell."""
    return not numbers.hasnans or bool((numbers % 1 > 0).any())


def _with_new_marks(cells: pd.Series, plan: ParsePlan) -> np.ndarray | None:
    """The numbers, if the only other cells are missing-value marks that the first lines lacked."""
    cells = cells.astype("string").fillna("").str.strip()
    is_number = cells.str.fullmatch(rf"[-+]?[0-9]{{1,15}}([{plan.decimal or '.'}][0-9]+)?([eE][-+]?[0-9]+)?")
    marks = set(cells[~is_number])
    if any(mark and kind_of(mark) != "missing" for mark in marks):
        return None
    if not plan.decimal and cells.str.fullmatch(AMBIGUOUS_NUMBER).any():
        return None
    plan.late_marks |= marks
    return cells.where(is_number, "nan").str.replace(",", ".").to_numpy(object).astype(float)
