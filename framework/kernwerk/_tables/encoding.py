from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._tables import find_columns
from kernwerk._tables.features import Category, Date, Feature, Number

if TYPE_CHECKING:
    import pandas as pd

_KINDS: dict[str, type[Feature]] = {"number": Number, "category": Category, "date": Date}
_MOST_INPUT_CELLS = 2e9
_LISTED = 6


@dataclass(frozen=True)
class Encoding:
    """How a table's columns become a model's inputs. A run stores it, so that `predict` takes raw rows.

    >>> import pandas as pd
    >>> rows = pd.DataFrame({"size": [1.0, None, 3.0], "site": ["a", "b", "a"]})
    >>> Encoding.of(rows).names
    ('size', 'size is empty', 'site=a', 'site=b')
    """

    _features: tuple[Feature, ...]
    #: The codes, such as −200, that stand for an empty cell.
    missing: tuple[str | float, ...] = ()
    #: How the training file wrote decimals and dates, for `Reading.read(like=...)`.
    habits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, train: pd.DataFrame, categorical: Sequence[str] = (), missing: Sequence[str | float] = ()
    ) -> Encoding:
        """From all columns of the training rows. Text, and the columns in `categorical`, are categories."""
        named, features = find_columns(train, categorical), list[Feature]()
        for name, cells in train.items():
            cells = _without_codes(cells, missing)
            if cells.notna().any():
                kind = Number if cells.dtype.kind in "biuf" else Date if cells.dtype.kind == "M" else Category
                features.append((Category if name in named else kind).of(cells))
        return cls(
            tuple(feature for feature in features if feature.names),
            tuple(missing),
            dict(train.attrs.get("habits", {})),
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The table's columns that are used. One that was empty throughout training is not."""
        return tuple(feature.column for feature in self._features)

    @property
    def categorical(self) -> tuple[str, ...]:
        return tuple(feature.column for feature in self._features if isinstance(feature, Category))

    @property
    def names(self) -> tuple[str, ...]:
        """Those of the inputs."""
        return tuple(name for feature in self._features for name in feature.names)

    @property
    def spans(self) -> dict[str, slice]:
        """The inputs that each column has become."""
        ends = [0, *accumulate(len(feature.names) for feature in self._features)]
        return dict(zip(self.columns, map(slice, ends, ends[1:]), strict=True))

    def apply(self, frame: pd.DataFrame, warn: bool = True) -> Tensor:
        """(rows, inputs) in float64. `warn` reports the gaps and categories that training did not have."""
        if len(frame) * len(self.names) > _MOST_INPUT_CELLS:
            raise KernwerkError(
                f"{len(frame):,} rows of {len(self.names):,} inputs exceed the {_MOST_INPUT_CELLS:,.0f} "
                "numbers that Kernwerk holds. Use fewer rows, or leave out columns with many categories."
            )
        inputs, cautions = np.empty((len(frame), len(self.names))), list[str]()
        labels = find_columns(frame, self.columns)
        for feature, label, span in zip(self._features, labels, self.spans.values(), strict=True):
            feature.encode(_without_codes(frame[label], self.missing), inputs[:, span], cautions.append)
        if len(cautions) > _LISTED:
            cautions[_LISTED:] = [
                f"{len(cautions) - _LISTED} more columns have cells unlike any in training."
            ]
        for caution in cautions if warn else ():
            warnings.warn(caution, KernwerkWarning, stacklevel=3)
        return torch.from_numpy(inputs)

    def describe(self) -> Iterator[str]:
        """A sentence for each thing that was done to the columns."""
        done = {
            "Categories, with an input for each level": [
                f"{f.column} ({'the commonest ' * f.abridged}{len(f.levels)})"
                for f in self._features
                if isinstance(f, Category)
            ],
            "Dates, as their place in a cycle": [
                f"{f.column} ({', '.join(f.cycles)})" for f in self._features if isinstance(f, Date)
            ],
            "Empty cells get the training median, and an input that marks them": [
                f.column for f in self._features if isinstance(f, Number) and f.marks_gaps
            ],
        }
        for what, columns in done.items():
            if columns:
                more = f" and {len(columns) - 2 * _LISTED} more" * (len(columns) > 2 * _LISTED)
                yield f"{what}: {', '.join(columns[: 2 * _LISTED])}{more}."


def stored(encoding: Encoding) -> dict[str, Any]:
    kinds = {cls: name for name, cls in _KINDS.items()}
    features = [{"kind": kinds[type(feature)], **asdict(feature)} for feature in encoding._features]
    return {"features": features, "missing": list(encoding.missing), "habits": encoding.habits}


def restored(content: dict[str, Any]) -> Encoding:
    features = (dict(feature) for feature in content["features"])
    return Encoding(
        tuple(_KINDS[each.pop("kind")](**each) for each in features),
        tuple(content["missing"]),
        content["habits"],
    )


def _without_codes(cells: pd.Series, codes: Sequence[str | float]) -> pd.Series:
    if not codes or cells.dtype.kind in "bM":
        return cells
    spellings = [*codes, *(f"{code:g}" for code in codes if not isinstance(code, str))]
    return cells.mask(cells.isin(spellings))
