"""The roles of a table's columns: targets, features, groups and sensitive attributes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from kernwerk import (
    Data,
    Dependence,
    KernwerkError,
    class_indices,
    find_columns,
    id_columns,
    label_of,
    numeric_columns,
)
from kernwerk.utils import warn

if TYPE_CHECKING:
    import pandas as pd


# The size of ImageNet. A column with more values is more likely identifiers.
_MAX_CLASSES = 1000
# Up to this many distinct integers, as with digits, a numeric target may be class labels.
_MAX_LABEL_VALUES = 10

# A column with more distinct values than this may be numbers or free text.
_MAX_CATEGORY_LEVELS = 20
# Up to this fraction of words among numbers are typos, not categories.
_MAX_TYPO_FRACTION = 0.02

Period = Literal["season", "quarter", "month", "year", "day"]

# Named by their months, which holds in both hemispheres.
_SEASONS = ("Dec-Feb", "Mar-May", "Jun-Aug", "Sep-Nov")
_FORMATS = {"month": "%Y-%m", "year": "%Y", "day": "%Y-%m-%d"}


@dataclass(frozen=True)
class TargetColumns:
    columns: list[str]
    classes: bool
    #: The columns' names, or the class labels.
    outputs: tuple[str | int | float, ...]
    #: A numeric target has so few whole values that they may be labels.
    may_be_labels: bool = False

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, names: list[str], task: str) -> TargetColumns:
        columns = find_columns(frame, names)
        if not columns or len(set(columns)) < len(columns):
            raise KernwerkError("data.target must name at least one column, and none twice.")
        cells = frame[columns[0]].dropna()
        if not (task == "classification" or (task == "auto" and _looks_like_classes(cells))):
            is_whole = len(columns) == 1 and cells.dtype.kind in "iuf" and bool((cells % 1 == 0).all())
            return cls(columns, False, tuple(columns), is_whole and cells.nunique() <= _MAX_LABEL_VALUES)
        if len(columns) > 1:
            raise KernwerkError("Classification takes one target column. Several targets must be numeric.")
        labels = tuple(sorted(set(_to_labels(cells.drop_duplicates()))))
        if not 2 <= len(labels) < min(len(cells), _MAX_CLASSES + 1):
            raise KernwerkError(
                f"{columns[0]!r} has {len(labels):,} different values in {len(cells):,} rows, so it does not "
                f"look like classes (2 to {_MAX_CLASSES:,} are allowed). Choose another data.target."
            )
        folded = {str(label).casefold(): label for label in labels}
        variants = [label for label in labels if folded[str(label).casefold()] != label]
        if variants:
            warn(
                f"The classes {variants[0]!r} and {folded[str(variants[0]).casefold()]!r} differ only in "
                "letter case. If they are one class, spell them alike."
            )
        return cls(columns, True, labels)

    @property
    def text_columns(self) -> list[str]:
        """The target columns that must be read as text in a second file."""
        return self.columns if self.classes and isinstance(self.outputs[0], str) else []

    def encode(self, frame: pd.DataFrame) -> Tensor:
        """Return the targets as numbers or class indices. An empty cell is NaN or −1."""
        columns = find_columns(frame, self.columns)
        if self.classes:
            return class_indices(frame[columns[0]], self.outputs)
        try:
            return numeric_columns(frame, columns, allow_missing=True)
        except KernwerkError as error:
            advice = "If the target holds classes, add data.task=classification."
            raise KernwerkError(f"{error} {advice}") from error

    def describe(self, task: str) -> str:
        names = ", ".join(map(repr, self.columns))
        if self.classes:
            return f"The task is classification: {names} has {len(self.outputs)} classes."
        if task == "multilabel":
            return f"The task is to predict the labels {names}."
        sentence = f"The task is regression on {names}."
        if self.may_be_labels and task == "auto":
            return (
                f"{sentence} It has few distinct values: if they are classes, add data.task=classification."
            )
        return sentence


def _looks_like_classes(cells: pd.Series) -> bool:
    import pandas as pd

    # A mostly numeric column is taken as numbers with a typo, which is then reported.
    return _is_boolean(cells) or pd.to_numeric(cells, errors="coerce").notna().mean() < 0.5


def _is_boolean(cells: pd.Series) -> bool:
    if cells.dtype.kind != "O":
        return cells.dtype.kind == "b"
    return cells.drop_duplicates().astype(str).str.lower().isin(["true", "false"]).all()


def _to_labels(cells: pd.Series) -> list[str | int | float]:
    """Convert to numbers or booleans where that keeps the spelling, which it would not for 01."""
    import pandas as pd

    if _is_boolean(cells):
        return cells.astype(str).str.lower().eq("true").tolist()
    text, numbers = cells.astype(str), pd.to_numeric(cells, errors="coerce")
    if cells.dtype.kind == "M" or numbers.isna().any() or text.str.match(r"[-+]?0\d").any():
        return text.tolist()
    return numbers.tolist()


def choose_features(
    frame: pd.DataFrame,
    targets: list[str],
    named: list[str],
    dropped: list[str],
    categorical: list[str],
    is_format_3: bool,
) -> tuple[list[str], list[str]]:
    """Return the feature columns, and the categorical ones among them."""
    chosen = list(dict.fromkeys(find_columns(frame, named)))
    categorical = find_columns(frame, categorical)
    both = [name for name in chosen if name in targets]
    if both:
        raise KernwerkError(f"{both[0]!r} is a target and a feature. Take it out of data.features.")
    columns, categories, excluded = [], [], {*targets, *dropped}
    for name in (name for name in chosen or frame.columns if name not in excluded):
        if frame[name].dtype.kind == "m" and not is_format_3:
            frame[name] = frame[name].dt.total_seconds()
        cells = frame[name].dropna()
        is_text = cells.dtype.kind not in "biufM"
        if is_text and name not in categorical and _is_mostly_numeric(cells):
            frame[name], is_text = _require_numbers(frame, name), False
        elif cells.dtype.kind == "f":
            _require_numbers(frame, name)
        columns.append(name)
        if is_text or name in categorical:
            categories.append(name)
    unused = {} if chosen else id_columns(frame[columns], categorical, not is_format_3)
    for name, why in unused.items():
        warn(f"The column {name!r} {why}, and is left out. To use it, name it in data.features.")
    columns, categories = ([name for name in names if name not in unused] for names in (columns, categories))
    if not columns:
        raise KernwerkError("No column is left as a feature. Check data.features and data.drop.")
    return columns, categories


def _is_mostly_numeric(cells: pd.Series) -> bool:
    """True for numbers with a few typos, but not for categories such as 1, 2, 3 and 4+."""
    import pandas as pd

    counts = cells.value_counts()
    numeric = pd.to_numeric(counts.index.astype(str), errors="coerce").notna()
    words = counts[~numeric].sum()
    return 2 * words <= len(cells) and (
        words <= max(1, _MAX_TYPO_FRACTION * len(cells)) or numeric.sum() > _MAX_CATEGORY_LEVELS
    )


def _require_numbers(frame: pd.DataFrame, name: str) -> np.ndarray:
    try:
        return numeric_columns(frame[[name]], [name], allow_missing=True)[:, 0].numpy()
    except KernwerkError as error:
        raise KernwerkError(
            f"{error} You can list the value in data.missing, or the column in data.categorical or data.drop."
        ) from error


def groups_of(cells: pd.Series, period: Period) -> tuple[Tensor, list[str]]:
    """Return each row's group index, and the groups' labels."""
    if cells.dtype.kind == "M" and period == "season":
        seasons, codes = np.unique(cells.dt.month % 12 // 3, return_inverse=True)
        return torch.from_numpy(codes), [_SEASONS[season] for season in seasons]
    if cells.dtype.kind == "M" and period == "quarter":
        cells = cells.dt.strftime("%Y-Q") + cells.dt.quarter.astype(str)
    elif cells.dtype.kind == "M":
        cells = cells.dt.strftime(_FORMATS[period])
    elif period != "season":
        raise KernwerkError(f"data.period={period} needs dates, but {cells.name!r} holds none. Leave it out.")
    codes, values = (cells if cells.dtype.kind in "iuf" else _merge_case_variants(cells)).factorize(sort=True)
    labels = [str(int(v)) if isinstance(v, float) and v.is_integer() else str(v) for v in values]
    return torch.from_numpy(codes), labels


def _merge_case_variants(cells: pd.Series) -> pd.Series:
    """Merge labels such as north and North, or one would leak into training while the other is held out."""
    cells, commonest = cells.astype(str), dict[str, str]()
    canonical = {text: commonest.setdefault(text.casefold(), text) for text in cells.value_counts().index}
    variants = [text for text, usual in canonical.items() if text != usual]
    if variants:
        text, usual = variants[0], canonical[variants[0]]
        warn(f"The groups {text!r} and {usual!r} differ only in letter case, and count as one.")
    return cells.map(canonical)


def is_continuous(cells: pd.Series) -> bool | None:
    """Text and dates are not. None leaves it to the run, for whole numbers that may be ages or codes."""
    if cells.dtype.kind not in "iuf":
        return False
    return True if Data.is_continuous(cells) else None


@dataclass(frozen=True)
class SensitiveColumns:
    """Sensitive attributes, as numbers.

    Attributes:
        labels: For each column, its categories; or None if it is continuous.
        values: (rows, columns), the amounts, or the indices of the categories.
    """

    labels: dict[str, list[str] | None]
    values: Tensor

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, categorical: list[str]) -> SensitiveColumns:
        """Read all columns of a frame without empty cells."""
        labels, values = dict[str, list[str] | None](), []
        for name, cells in frame.items():
            if cells.dtype.kind in "mM":
                raise KernwerkError(f"The sensitive attribute {name!r} holds times. Give it as a number.")
            if (count := cells.nunique()) < 2:
                raise KernwerkError(f"The sensitive attribute {name!r} has only one value. Leave it out.")
            is_numeric = cells.dtype.kind in "iuf" or _is_mostly_numeric(cells)
            if is_numeric and name not in categorical and count >= Dependence.MANY_GROUPS:
                column, labels[name] = torch.from_numpy(_require_numbers(frame, name)), None
            elif count > max(len(cells) / 2, _MAX_CATEGORY_LEVELS):
                raise KernwerkError(
                    f"Most rows of {name!r} have a category of their own. Merge the rare categories."
                )
            else:
                column, labels[name] = groups_of(cells, "season")
            values.append(column.double())
        return cls(labels, torch.stack(values, 1))

    @property
    def continuous(self) -> list[str]:
        return [name for name, labels in self.labels.items() if labels is None]

    def followed_by(self, frame: pd.DataFrame) -> SensitiveColumns:
        """Append the rows of a second file."""
        columns = [
            numeric_columns(frame, [name])[:, 0] if labels is None else places_among(frame[name], labels)
            for name, labels in zip(find_columns(frame, self.labels), self.labels.values(), strict=True)
        ]
        more = torch.stack([column.double() for column in columns], 1)
        return SensitiveColumns(self.labels, torch.cat([self.values, more]))

    def describe(self) -> str:
        kinds = (
            f"{name!r} ({'continuous' if labels is None else f'{len(labels):,} categories'})"
            for name, labels in self.labels.items()
        )
        return f"Sensitive attributes: {', '.join(kinds)}."


def places_among(cells: pd.Series, labels: list[str]) -> Tensor:
    """Each cell's index into the labels. New labels get higher numbers, and so does each empty cell."""
    places: dict[str | int, int] = {label_of(label): place for place, label in enumerate(labels)}
    is_empty = cells.isna().tolist()
    keys = [row if is_empty[row] else label_of(cell) for row, cell in enumerate(cells)]
    return torch.tensor([places.setdefault(key, len(labels) + len(places)) for key in keys])
