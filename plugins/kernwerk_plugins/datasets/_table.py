from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from kernwerk import (
    Data,
    Dataset,
    KernwerkError,
    KernwerkWarning,
    Shape,
    Split,
    check_choice,
    find_columns,
    numeric_columns,
    read_table,
)

if TYPE_CHECKING:
    import pandas as pd


class Table(Dataset):
    """Your own CSV file, and optionally a second one from the shifted distribution.

    `features` defaults to every column but the targets and those in `drop`. `holdout` is the share of
    the file that is kept back as the source test set. A numeric target means regression, and any other
    classification, unless `task` says otherwise.
    """

    def __init__(
        self,
        path: str,
        target: str | Sequence[str],
        test_path: str | None = None,
        features: str | Sequence[str] | None = None,
        drop: str | Sequence[str] = (),
        task: Literal["auto", "regression", "classification"] = "auto",
        holdout: float = 0.1,
    ) -> None:
        check_choice("task", task, ["auto", "regression", "classification"])
        self.path, self.test_path, self.task, self.holdout = path, test_path, task, holdout
        self.targets, self.drop = _as_list(target), _as_list(drop)
        self.features = None if features is None else _as_list(features)

    def load(self, seed: int) -> Data:
        frame = read_table(self.path)
        with _naming(self.path):
            shape, targets = self._shape(frame)
            rows = _split(frame, shape, targets)
        shifted = None
        if self.test_path is not None:
            test_frame = read_table(self.test_path)
            with _naming(self.test_path):
                shifted = _split(test_frame, shape, targets)
        return Data(shape, *rows.hold_out(self.holdout, seed), shifted)

    def _shape(self, frame: pd.DataFrame) -> tuple[Shape, list[str]]:
        targets, dropped = find_columns(frame, self.targets), find_columns(frame, self.drop)
        if not targets or len(set(targets)) < len(targets):
            raise KernwerkError("data.target must name at least one column, and none twice.")
        chosen = find_columns(frame, self.features or [])
        if both := [name for name in chosen if name in targets]:
            raise KernwerkError(f"{both[0]!r} is a target and a feature. Take it out of data.features.")
        unnamed = [
            name for name in frame.columns if name.startswith("Unnamed: ") and name not in targets + dropped
        ]
        if unnamed and not chosen:
            dropped += unnamed
            message = (
                f"The column {unnamed[0]!r} has no header, as a saved row index does, and is left out. "
                "To use it, name it in data.features."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=2)
        columns = tuple(name for name in chosen or frame.columns if name not in targets + dropped)
        if not columns:
            raise KernwerkError("No column is left as a feature. Check data.features and data.drop.")
        if not self._classifies(frame[targets]):
            return Shape((len(columns),), tuple(targets), columns=columns), targets
        if len(targets) > 1:
            raise KernwerkError("Classification takes one target column. Several targets must be numeric.")
        labels = tuple(sorted(set(_labels(frame[targets[0]]))))
        if not 2 <= len(labels) < len(frame):
            raise KernwerkError(
                f"{targets[0]!r} has {len(labels)} different values in {len(frame)} rows, so it is no column "
                "of classes. Choose another data.target."
            )
        return Shape((len(columns),), labels, classification=True, columns=columns), targets

    def _classifies(self, targets: pd.DataFrame) -> bool:
        import pandas as pd

        if self.task != "auto":
            return self.task == "classification"
        cells = targets.iloc[:, 0].dropna()
        # Mostly numbers means a typo in a numeric column, which is then reported, and not a set of classes.
        return cells.dtype.kind == "b" or pd.to_numeric(cells, errors="coerce").notna().mean() < 0.5


def _split(frame: pd.DataFrame, shape: Shape, targets: list[str]) -> Split:
    with _advising("Name columns to leave out in data.drop=[A,B]."):
        inputs = numeric_columns(frame, shape.columns or ())
    if not shape.classification:
        with _advising("If the target holds classes, add data.task=classification."):
            return Split(inputs, numeric_columns(frame, targets, allow_missing=True))
    return Split(inputs, _class_indices(frame[find_columns(frame, targets)[0]], shape))


def _class_indices(cells: pd.Series, shape: Shape) -> Tensor:
    index = {label: position for position, label in enumerate(shape.outputs)}
    labels = _labels(cells)
    if unseen := [label for label in labels if label not in index]:
        raise KernwerkError(
            f"The class {unseen[0]!r} is not in the training file. Remove or relabel its rows."
        )
    return torch.tensor([index[label] for label in labels])


def _labels(cells: pd.Series) -> list[str | int | float]:
    if cells.isna().any():
        raise KernwerkError(
            f"The target {cells.name!r} has {cells.isna().sum()} empty cells. Remove those rows."
        )
    return (cells if cells.dtype.kind in "biuf" else cells.astype(str)).tolist()


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except KernwerkError as error:
        raise KernwerkError(f"{path}: {error}") from error


@contextmanager
def _advising(advice: str) -> Iterator[None]:
    try:
        yield
    except KernwerkError as error:
        raise KernwerkError(f"{error} {advice}") from error
