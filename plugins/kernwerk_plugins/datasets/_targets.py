"""A table's target columns: numbers to regress on, or classes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from kernwerk import KernwerkError, class_indices, find_columns, numeric_columns
from kernwerk.utils import warn

if TYPE_CHECKING:
    import pandas as pd

# The size of ImageNet. A column with more values is more likely identifiers.
_MAX_CLASSES = 1000
# Up to this many distinct integers, as with digits, a numeric target may be class labels.
_MAX_LABEL_VALUES = 10


@dataclass(frozen=True)
class TargetColumns:
    columns: list[str]
    classes: bool
    #: The columns' names, or the class labels.
    outputs: tuple[str | int | float, ...]
    #: A numeric target has so few whole values that they may be labels.
    may_be_labels: bool = False

    @classmethod
    def of(cls, frame: pd.DataFrame, names: list[str], task: str) -> TargetColumns:
        columns = find_columns(frame, names)
        if not columns or len(set(columns)) < len(columns):
            raise KernwerkError("data.target must name at least one column, and none twice.")
        cells = frame[columns[0]].dropna()
        if not (task == "classification" or (task == "auto" and _looks_like_classes(cells))):
            few = (
                cells.dtype.kind in "iuf" and cells.nunique() <= _MAX_LABEL_VALUES and (cells % 1 == 0).all()
            )
            return cls(columns, False, tuple(columns), bool(few) and len(columns) == 1)
        if len(columns) > 1:
            raise KernwerkError("Classification takes one target column. Several targets must be numeric.")
        labels = tuple(sorted(set(_to_labels(cells.drop_duplicates()))))
        if not 2 <= len(labels) < min(len(cells), _MAX_CLASSES + 1):
            raise KernwerkError(
                f"{columns[0]!r} has {len(labels):,} different values in {len(cells):,} rows, so it is no "
                f"column of classes (2 to {_MAX_CLASSES:,}). Choose another data.target."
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
        if not self.classes:
            try:
                return numeric_columns(frame, self.columns, allow_missing=True)
            except KernwerkError as error:
                find_columns(frame, self.columns)
                advice = "If the target holds classes, add data.task=classification."
                raise KernwerkError(f"{error} {advice}") from error
        return class_indices(frame[find_columns(frame, self.columns)[0]], self.outputs)

    def describe(self, task: str) -> str:
        names = ", ".join(map(repr, self.columns))
        if self.classes:
            return f"The task is classification: {names} has {len(self.outputs)} classes."
        sentence = f"The task is regression on {names}."
        if self.may_be_labels and task == "auto":
            return f"{sentence} If its few values are labels, add data.task=classification."
        return sentence


def _looks_like_classes(cells: pd.Series) -> bool:
    import pandas as pd

    # A mostly numeric column is taken as numbers with a typo, which is then reported.
    return (
        cells.dtype.kind == "b"
        or _is_boolean(cells)
        or pd.to_numeric(cells, errors="coerce").notna().mean() < 0.5
    )


def _is_boolean(cells: pd.Series) -> bool:
    return (
        cells.dtype.kind == "O"
        and cells.drop_duplicates().astype(str).str.lower().isin(["true", "false"]).all()
    )


def _to_labels(cells: pd.Series) -> list[str | int | float]:
    """Convert to numbers or booleans where that keeps the spelling, which it would not for 01."""
    import pandas as pd

    if cells.dtype.kind == "b" or _is_boolean(cells):
        return cells.astype(str).str.lower().eq("true").tolist()
    text, numbers = cells.astype(str), pd.to_numeric(cells, errors="coerce")
    if cells.dtype.kind == "M" or numbers.isna().any() or text.str.match(r"[-+]?0\d").any():
        return text.tolist()
    return numbers.tolist()
