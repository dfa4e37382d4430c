from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import utils
from kernwerk._arrays import as_plain, is_frame
from kernwerk._distributed.memory import check_memory
from kernwerk._errors import KernwerkError
from kernwerk._tables.columns import find_columns
from kernwerk._tables.features import Category, Date, Feature, Number, are_enough
from kernwerk._tables.record import record_in
from kernwerk._tables.row_numbers import row_number_columns

if TYPE_CHECKING:
    import pandas as pd

_KINDS: dict[str, type[Feature]] = {"number": Number, "category": Category, "date": Date}
# At its peak, a default run was measured to grow by 4.2 to 4.6 times its inputs.
_COPIES = 4.5
_MAX_LISTED = 6
# Text with no more distinct values than this is categories, however few the rows.
_FEW_LEVELS = 20


@dataclass(frozen=True)
class Encoding:
    """How a table's columns become a model's inputs. A run stores it, so that `predict` takes raw rows.

    Missing numbers get the training median, with an indicator input if training had any. Categories become
    one-hot. Dates become sines and cosines of the hour, weekday and season, and the elapsed time. Make one
    with `Encoding.of`.

    Attributes:
        missing: The codes, such as −200, that stand for a missing value.
        habits: The record of how the training table was read, for `Reading.read(like=...)`.

    Examples:
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"size": [1.0, None, 3.0], "site": ["a", "b", "a"]})
        >>> Encoding.of(rows).names
        ('size', 'size is empty', 'site=a', 'site=b')
    """

    _features: tuple[Feature, ...]
    missing: tuple[str | float, ...] = ()
    habits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        train: Any,
        categorical: Sequence[str] = (),
        missing: Sequence[str | float] = (),
        *,
        min_rows: int = 1,
        trend: bool = True,
    ) -> Encoding:
        """Fit an encoding to all columns of a training table.

        Args:
            train: A frame of the training rows, without the target columns.
            categorical: Columns to treat as categories. Those of text or of a categorical type always are.
            missing: The codes that stand for a missing value.
            min_rows: Categories with fewer rows are pooled and lose their labels, and a column with fewer
                values is left out. Give 5, as `data=table` does, for an encoding that a run will store.
            trend: Whether dates give the elapsed time, and not only their place in a cycle.
        """
        from kernwerk._tables.conversion import in_recorded_form, record_of

        train = _as_frame(train)
        named, features = find_columns(train, categorical), list[Feature]()
        habits = {**train.attrs.get("habits", {}), "record": record_of(train, named).to_json()}
        for name, cells in in_recorded_form(train, [*map(str, train.columns)], habits, []).items():
            cells = _mask_codes(cells, missing)
            if not are_enough(cells.count(), len(cells), min_rows):  # Its median would be a row's value.
                continue
            if name in map(str, named) or cells.dtype.kind not in "biufM":
                features.append(Category.of(cells, min_rows))
            else:
                features.append(Date.of(cells, trend) if cells.dtype.kind == "M" else Number.of(cells))
        return cls(tuple(feature for feature in features if feature.names), tuple(missing), habits)

    @property
    def columns(self) -> tuple[str, ...]:
        """The table's columns that are used. One without a value, or with only rare ones, is not."""
        return tuple(feature.column for feature in self._features)

    @property
    def categorical(self) -> tuple[str, ...]:
        """The columns that are encoded as categories."""
        return tuple(feature.column for feature in self._features if isinstance(feature, Category))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the encoded inputs."""
        return tuple(name for feature in self._features for name in feature.names)

    @property
    def spans(self) -> dict[str, slice]:
        """For each column, the slice of the inputs that encodes it."""
        ends = [0, *accumulate(len(feature.names) for feature in self._features)]
        return dict(zip(self.columns, map(slice, ends, ends[1:]), strict=True))

    @property
    def times(self) -> tuple[int, ...]:
        """The positions of the inputs that hold a date's elapsed time, in days from its training mean."""
        spans = self.spans
        return tuple(
            spans[f.column].stop - 1 for f in self._features if isinstance(f, Date) and f.origin is not None
        )

    def apply(self, frame: Any, warn: bool = True) -> Tensor:
        """Encode a table as a float64 tensor of shape (n, len(names)).

        Args:
            frame: A table of n rows that has all of `columns`. Numbers and dates that are still text are read
                as the training file's were.
            warn: Whether to warn of missing values and categories that training did not have.
        """
        from kernwerk._tables.conversion import in_recorded_form

        frame = _as_frame(frame)
        what = f"Encoding {len(frame):,} rows as {len(self.names):,} inputs"
        way_out = "Use fewer rows, or leave out columns with many categories."
        check_memory(_COPIES * 8 * len(frame) * len(self.names), "cpu", what, way_out)
        inputs, messages = np.empty((len(frame), len(self.names))), list[str]()
        columns = in_recorded_form(frame, self.columns, self.habits, messages).values()
        for feature, cells, span in zip(self._features, columns, self.spans.values(), strict=True):
            feature.encode(_mask_codes(cells, self.missing), inputs[:, span], messages.append)
        if len(messages) > _MAX_LISTED:
            messages[_MAX_LISTED:] = [
                f"{len(messages) - _MAX_LISTED} more columns have cells unlike any in training."
            ]
        for message in messages if warn else ():
            utils.warn(message)
        return torch.from_numpy(inputs)

    def describe(self) -> Iterator[str]:
        """Yield a sentence each on the categories, the dates and the missing values, for a report."""
        done = {
            "Categories, with an input for each level": [
                f.describe() for f in self._features if isinstance(f, Category)
            ],
            "Dates, with what they give": [f.describe() for f in self._features if isinstance(f, Date)],
            "A few dates lie far from all others, and count as average ones for the trend": [
                f.column for f in self._features if isinstance(f, Date) and f.window
            ],
            "Empty cells get the training median, and an input that marks them": [
                f.column for f in self._features if isinstance(f, Number) and f.marks_gaps
            ],
        }
        for what, columns in done.items():
            if columns:
                yield f"{what}: {utils.list_some(columns, 2 * _MAX_LISTED)}."


def id_columns(frame: Any, keep: Collection[str] = (), row_numbers: bool = True) -> dict[str, str]:
    """Find the columns that name the rows and do not describe them, which a model should not see.

    Args:
        frame: The input columns.
        keep: Columns that the user has asked for, which never count.
        row_numbers: Whether those of `row_number_columns` count.

    Returns:
        For each such column, the reason, in words that follow its name.

    Examples:
        >>> import pandas as pd
        >>> id_columns(pd.DataFrame({"name": [f"n{i}" for i in range(30)], "size": 1.5}))
        {'name': 'has another text in most rows, as names and comments do'}
    """
    frame, found = _as_frame(frame), {}
    for name, cells in frame.items():
        if name in keep:
            continue
        if str(name).startswith("Unnamed: "):
            found[name] = "has no header, as a saved row index does"
        elif cells.dtype.kind not in "biufmM" and cells.nunique() > max(_FEW_LEVELS, cells.count() / 2):
            found[name] = "has another text in most rows, as names and comments do"
    numbers = row_number_columns(frame.drop(columns=[*found])) if row_numbers else []
    return found | {name: "only numbers the rows" for name in numbers if name not in keep}


def has_codes(encoding: Encoding) -> bool:
    columns = record_in(encoding.habits).columns.values()
    return bool(encoding.missing) or any(column.missing for column in columns if column.kind == "number")


def levels_of(encoding: Encoding) -> dict[str, tuple[str, ...]]:
    return {each.column: each.levels for each in encoding._features if isinstance(each, Category)}


def encoding_to_dict(encoding: Encoding) -> dict[str, Any]:
    kinds = {cls: name for name, cls in _KINDS.items()}
    features = [{"kind": kinds[type(feature)], **asdict(feature)} for feature in encoding._features]
    return {"features": features, "missing": list(encoding.missing), "habits": encoding.habits}


def encoding_from_dict(content: dict[str, Any]) -> Encoding:
    features = (dict(feature) for feature in content["features"])
    return Encoding(
        tuple(_KINDS[each.pop("kind")](**each) for each in features),
        tuple(content["missing"]),
        content["habits"],
    )


def _as_frame(given: Any) -> pd.DataFrame:
    if not is_frame(frame := as_plain(given)):
        raise KernwerkError(f"An encoding needs named columns. Give a DataFrame, not {type(given).__name__}.")
    return frame


def _mask_codes(cells: pd.Series, codes: Sequence[str | float]) -> pd.Series:
    if not codes or cells.dtype.kind in "bM":
        return cells
    variants = [*codes, *(f"{code:g}" for code in codes if not isinstance(code, str))]
    return cells.mask(cells.isin(variants))
