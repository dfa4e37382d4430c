"""Reading tables, and taking columns out of them by name."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk._errors import KernwerkError, suggestion

if TYPE_CHECKING:
    import pandas as pd

# Not pandas' own list, which has "None": that is as often the name of a class.
_MISSING_MARKS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")


@dataclass(kw_only=True)
class Reading:
    """How a table is written. What is left at None is inferred from the file."""

    missing: str | float | Sequence[str | float] = ()
    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip: int | None = None
    units: int | None = None
    footer: int | None = None
    sheet: str | None = None
    dayfirst: bool | None = None

    def read(self, path: str | Path, text: Iterable[str] = ()) -> pd.DataFrame:
        codes = [self.missing] if isinstance(self.missing, str | int | float) else self.missing
        frame = _read(path, codes, list(text))
        frame.attrs["notes"] = []
        return frame


def read_table(
    path: str | Path,
    missing: str | float | Sequence[str | float] = (),
    *,
    text: Iterable[str] = (),
    **how: Any,
) -> pd.DataFrame:
    return Reading(missing=missing, **how).read(path, text)


def _read(path: str | Path, missing: Sequence[str | float], text: list[str]) -> pd.DataFrame:
    """A comma-separated UTF-8 file with a header row. Cells that equal a code in `missing` become NaN.

    Column names lose their outer spaces, and columns of ISO dates are parsed.
    """
    import pandas as pd

    path = Path(path).expanduser()
    if not path.is_file():
        beside = [file.name for file in path.parent.glob("*") if file.is_file()]
        near = suggestion(path.name, beside)
        raise KernwerkError(
            f"There is no file {path}. {near if near.startswith('Did') else 'Check the path.'}"
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)  # pandas would drop the surplus cells.
            header = pd.read_csv(path, header=None, nrows=1, dtype=str, keep_default_na=False)
            codes = [*_MISSING_MARKS, *missing]
            kept = {
                n: str for n in header.iloc[0] if n.strip().casefold() in {t.strip().casefold() for t in text}
            }
            frame = pd.read_csv(
                path, dtype=kept, na_values=codes, keep_default_na=False, index_col=False, low_memory=False
            )
    except pd.errors.ParserWarning as error:
        raise KernwerkError(f"{path} has rows with more cells than its header. Name every column.") from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError, UnicodeDecodeError) as error:
        raise KernwerkError(
            f"{path} could not be read: {str(error).strip()}. Save it as comma-separated UTF-8 with a header."
        ) from error
    names = [given.strip() or made for given, made in zip(header.iloc[0], frame.columns, strict=True)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise KernwerkError(f"{path} has more than one column named {repeated[0]!r}. Rename all but one.")
    if len(names) == 1 and {";", "\t"} & {*names[0]}:
        raise KernwerkError(f"{path} is separated by semicolons or tabs. Save it with commas.")
    if frame.empty:
        raise KernwerkError(f"{path} has a header but no rows.")
    frame.columns = names
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        cells = frame[name].dropna()
        if cells.astype(str).str.match(r"\d{4}-\d\d-\d\d").all():
            try:
                frame[name] = pd.to_datetime(frame[name], format="ISO8601")
            except ValueError:
                continue  # Text that only starts like a date stays text.
    return frame
