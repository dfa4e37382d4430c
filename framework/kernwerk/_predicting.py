"""The task `predict`."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np

from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._predictor import Predictor, load
from kernwerk._runs.folder import CHECKPOINT
from kernwerk._spreadsheet import write_csv
from kernwerk._tables import Reading, find_columns
from kernwerk.report import Table

if TYPE_CHECKING:
    import pandas as pd

PREDICTIONS = "predictions.csv"
_LISTED = 3


class Predict(Task):
    """Apply a run's model to the rows of a table."""

    def __init__(self, run: str, data: dict[str, Any]) -> None:
        settings = dict(data)
        self._run, self._path = Path(run).expanduser(), settings.pop("path")
        if self._path in ("???", None):
            raise KernwerkError("predict needs data.path=FILE, a table with the model's feature columns.")
        for key in settings:
            check_choice("data setting", key, [field.name for field in fields(Reading)])
        self._reading = settings

    def run(self, run: Run) -> Result:
        if (run.folder / CHECKPOINT).exists():
            raise KernwerkError(
                f"{run.folder} holds a model, whose figures would be lost. Choose another out=."
            )
        predictor = load(self._run)
        if predictor.shape.columns is None:
            raise KernwerkError(
                f"The model in {self._run} takes images. Use kernwerk.load(...).predict(array)."
            )
        frame = self._read(predictor)
        try:
            outside = predictor.outside_range(frame)
            answers = _answers(predictor, frame)
        except KernwerkError as error:
            raise KernwerkError(f"{self._path}: {error}") from error
        strange = outside.any(axis=1).to_numpy()
        _warn_of_range(outside)
        added = {"outside_training_range": strange, **answers}
        write_csv(frame.assign(**{_unused(k, frame): v for k, v in added.items()}), run.folder / PREDICTIONS)
        metrics = {"predict/rows": len(frame), "predict/outside_range": int(strange.sum())}
        title = f"Predictions of {self._run} for {self._path}"
        return Result(
            title, dict(metrics), _summary(answers), notes=[f"Predictions: {run.folder / PREDICTIONS}"]
        )

    def _read(self, predictor: Predictor) -> pd.DataFrame:
        encoding, given = predictor.encoding, self._reading.get("missing") or []
        codes = [*(given if isinstance(given, list) else [given]), *(encoding.missing if encoding else ())]
        reading = Reading(**{**self._reading, "missing": codes})
        text, like = (encoding.categorical, encoding.habits) if encoding else ((), None)
        frame = reading.read(str(self._path), text, like)
        # As a number, an id or a postcode that only passes through would lose its zeros or its last digits.
        others = frame.select_dtypes("number").drop(
            columns=find_columns(frame, predictor.columns or ()), errors="ignore"
        )
        whole = [name for name, cells in others.items() if (cells.dropna() % 1 == 0).all()]
        if whole:
            with _silence():
                frame[whole] = reading.read(str(self._path), [*text, *whole], like)[whole]
        return frame


@contextmanager
def _silence() -> Iterator[None]:
    with (
        warnings.catch_warnings(action="ignore"),
        patch.object(logging.getLogger("kernwerk"), "disabled", True),
    ):
        yield


def _answers(predictor: Predictor, frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """The predictions come last."""
    outputs, predictions = predictor.shape.outputs, predictor.predict(frame)
    if not predictor.shape.classification:
        columns = predictions.reshape(len(frame), -1).T
        return {f"predicted_{name}": values for name, values in zip(outputs, columns, strict=True)}
    try:
        shares = zip(outputs, predictor.probabilities(frame).T, strict=True)
    except KernwerkError as error:
        warnings.warn(str(error), KernwerkWarning, stacklevel=2)
        return {"predicted_class": predictions}
    return {**{f"probability_{name}": values for name, values in shares}, "predicted_class": predictions}


def _warn_of_range(outside: pd.DataFrame) -> None:
    counts = outside.sum().sort_values(ascending=False, kind="stable")
    if counts.any():
        worst = ", ".join(f"{name!r} in {count:,}" for name, count in counts[counts > 0][:_LISTED].items())
        message = (
            f"{outside.any(axis=1).sum():,} of {len(outside):,} rows lie outside the training range "
            f"({worst}). Their predictions are extrapolations, and are marked in {PREDICTIONS}."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)


def _unused(name: str, frame: pd.DataFrame) -> str:
    return _unused(f"{name}_new", frame) if name in frame.columns else name


def _summary(answers: dict[str, np.ndarray]) -> Table:
    if "predicted_class" in answers and answers["predicted_class"].dtype.kind != "f":
        labels, counts = np.unique(answers["predicted_class"], return_counts=True)
        return Table("Predictions", ["class", "rows"], [*zip(map(str, labels), counts.tolist(), strict=True)])
    rows = [[name, len(v), *map(float, (v.min(), v.mean(), v.max()))] for name, v in answers.items()]
    return Table("Predictions", ["column", "rows", "least", "mean", "greatest"], rows)  # type: ignore[arg-type]
