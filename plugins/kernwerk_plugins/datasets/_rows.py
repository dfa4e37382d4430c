"""A table's usable rows, from which any choice of training and test rows can be encoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from kernwerk import (
    FORMAT_3,
    MIN_STORED_ROWS,
    Data,
    Dependence,
    Encoding,
    KernwerkError,
    Shape,
    Split,
)
from kernwerk.utils import warn
from kernwerk_plugins.datasets._targets import TargetColumns

if TYPE_CHECKING:
    import pandas as pd

_UNUSABLE = f"almost empty, a single date, or categories of fewer than {MIN_STORED_ROWS} rows each"


@dataclass(frozen=True)
class TableRows:
    """A table's usable rows before encoding, for a task that makes its own splits.

    Attributes:
        frame: The feature columns as they were read: the table's rows, and then the test file's.
        own: The number of rows that come from the table, and not from the test file.
        values: The targets, as (rows, outputs) numbers or (rows,) class indices.
        target_columns: The names of the target columns.
        outputs: The same names, or the class labels.
        classification: Whether the target column holds classes.
        groups: (own,), each row's index into `group_labels`; or None.
        group_labels: The groups' names.
        categorical: The columns that are categories, even if they hold numbers.
        missing: The codes that stand for an empty cell.
        notes: What was inferred or left out, for the report.
        dates: (own,), the first column of dates, if there is one and no test file with targets; or None.
        weights: (own,), what each row counts for in training; or None.
        unlabelled: The feature columns of a test file that has no targets, whose rows are then not in
            `frame`; or None.
        cv: The table's setting of how rows are held out.
        group_column: The column whose cells are `group_labels`, or None if they are periods or absent.
        fix_typos: The table's setting of that name.
        test_groups: For the test file's rows, if it has `group_column`: each one's index into `group_labels`,
            or a higher number for a new group.
        continuous_groups: Whether `group_column` holds measurements, such as an age, and not labels.
    """

    frame: pd.DataFrame
    own: int
    values: Tensor
    target_columns: list[str]
    outputs: tuple[str | int | float, ...]
    classification: bool
    groups: Tensor | None
    group_labels: list[str]
    categorical: list[str]
    missing: Sequence[str | float]
    notes: list[str]
    dates: np.ndarray | None
    weights: Tensor | None = None
    unlabelled: pd.DataFrame | None = None
    cv: str = "auto"
    group_column: str | None = None
    fix_typos: bool = True
    test_groups: Tensor | None = None
    continuous_groups: bool = False

    def data(self, train: Tensor, source: Tensor | None = None, target: Tensor | None = None) -> Data:
        """Split and encode the rows. The encoding is fitted to the training rows alone.

        Args:
            train: The row indices of the training set.
            source: The row indices of the in-distribution test set, if any.
            target: The row indices of the shifted test set, if any.
        """
        rows = self.frame.iloc[train.numpy()]
        rules: dict[str, Any] = {"trend": False} if self.cv == FORMAT_3 else {"min_rows": MIN_STORED_ROWS}
        encoding = Encoding.of(rows, self.categorical, self.missing, **rules)
        if not encoding.names:
            raise KernwerkError(
                f"No column is left as a feature: in the training rows, those chosen are {_UNUSABLE}. "
                "Add rows or columns."
            )
        groups = None if self.groups is None else self.groups[train].unique(return_inverse=True)[1]
        weights = None if self.weights is None else self.weights[train]
        own = Split(encoding.apply(rows, warn=False), self.values[train], groups, weights=weights)
        del rows

        def split(numbers: Tensor | None, warn: bool) -> Split | None:
            if numbers is None:
                return None
            return Split(encoding.apply(self.frame.iloc[numbers.numpy()], warn), self.values[numbers])

        shape = Shape((len(encoding.names),), self.outputs, self.classification, encoding.names)
        tests = split(source, warn=False), split(target, warn=True)
        # A task that holds out groups itself needs no search for other dependence.
        has_many = groups is not None and groups.max() >= Dependence.MANY_GROUPS - 1
        cv = self.cv if self.cv != "auto" else "groups" if has_many else "rows"
        data = Data(shape, own, *tests, encoding=encoding, target_columns=tuple(self.target_columns))
        return replace(data, cv=cv, fix_typos=self.fix_typos, continuous_groups=self.continuous_groups)

    def describe(self, encoding: Encoding) -> Iterator[str]:
        """Yield a sentence for each thing that the encoding of a result of `data` does to the columns."""
        yield from encoding.describe()
        unused = [str(name) for name in self.frame.columns if name not in encoding.columns]
        if unused:
            yield f"Left out, being {_UNUSABLE}: {', '.join(unused)}."


def usable_rows(
    path: str, values: Tensor, targets: TargetColumns, group: pd.Series | None, weights: Tensor | None = None
) -> np.ndarray:
    """Return a mask of the rows to keep, and warn of the others."""
    unlabelled = (values < 0 if targets.classes else values.isnan().all(1)).numpy()
    reasons = {f"the target {', '.join(map(repr, targets.columns))} is empty": unlabelled}
    if group is not None:
        reasons[f"the group {group.name!r} is empty"] = group.isna().to_numpy() & ~unlabelled
    if weights is not None:
        reasons["the weight is 0"] = (weights == 0).numpy() & ~np.any(list(reasons.values()), axis=0)
    kept = ~np.any(list(reasons.values()), axis=0)
    if not kept.any():
        raise KernwerkError(f"No row can be used, because {' or '.join(reasons)} in each.")
    for reason, rows in reasons.items():
        if rows.any():
            warn(
                f"{Path(path).name}: Dropped {rows.sum():,} of {len(rows):,} rows in which {reason}; "
                f"the first is data row {rows.argmax() + 1}."
            )
    return kept
