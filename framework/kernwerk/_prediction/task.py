"""The task `predict`."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import fields
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk._data.image_files import find_images
from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._prediction.intervals import check_level, checked_levels, widest
from kernwerk._prediction.labels import encoded_targets, target_columns, targets_in
from kernwerk._prediction.loading import load
from kernwerk._prediction.predictor import Predictor
from kernwerk._prediction.rows import EncodedRows
from kernwerk._storage.folder import CHECKPOINT, final_folder
from kernwerk._storage.spreadsheet import write_csv
from kernwerk._tables import Reading, find_columns
from kernwerk.report import Table, format_number

if TYPE_CHECKING:
    import pandas as pd

    #: The rows, the columns to add to them, and metrics.
    _Predicted = tuple[pd.DataFrame, dict[str, np.ndarray], dict[str, float]]

PREDICTIONS = "predictions.csv"
_OUTSIDE = "outside_training_range"
_SET = "prediction_set"
_COVERAGE = "predict/coverage"
# Enough examples for a one-line message.
_MAX_LISTED = 3


class Predict(Task):
    """Apply a run's model to the rows of a table, or to a folder of images.

    Args:
        run: A run folder, or a checkpoint file.
        data: `path`, the table or the images; `labelled`, a table of labelled rows from the same site, to
            which the model is first adapted; and any fields of `Reading`.
        device: Where the model runs: "auto", "cpu", "cuda" or "cuda:N".
        trust: Whether to import and call the stored config's `_target_`s, which can run any code.
        interval: The level, such as 0.9, of a regression's prediction intervals or a classifier's sets.
        at: If the targets are points on a curve, the coordinates at which to predict in place of theirs.
        quantiles: The levels, such as [0.1, 0.5, 0.9], of a regression's quantiles.
    """

    written_files = (PREDICTIONS,)
    lists_all_files = True
    identity_keys = ("run", "data")

    def __init__(
        self,
        run: str,
        data: dict[str, Any],
        device: str = "auto",
        trust: bool = False,
        interval: float | None = None,
        at: Any = None,
        quantiles: Any = None,
    ) -> None:
        if interval is not None and at is not None:
            raise KernwerkError("There are no intervals between a curve's points. Leave interval or at out.")
        if quantiles is not None and at is not None:
            raise KernwerkError("There are no quantiles between a curve's points. Leave quantiles or at out.")
        self._quantiles = [] if quantiles is None else sorted({*checked_levels("quantiles", quantiles)})
        self._at = None if at is None else at if isinstance(at, list) else [at]
        if interval is not None:
            check_level("interval", interval)
        settings = dict(data)
        self._run, self._path = Path(run).expanduser(), settings.pop("path")
        self._labelled = settings.pop("labelled", None)
        self._device, self._trust, self._level = device, trust, interval
        if self._path in ("???", None):
            raise KernwerkError(
                "predict needs data.path=FILE, a table with the model's columns, or a folder of images."
            )
        for key in settings:
            check_choice("data setting", key, ["labelled", *(field.name for field in fields(Reading))])
        self._reading = settings

    def run(self, run: Run) -> Result:
        if ((folder := final_folder(run.folder)) / CHECKPOINT).exists():
            raise KernwerkError(f"{folder} holds a model, which would be lost. Choose another out=.")
        predictor = load(self._run, device=self._device, trust=self._trust)
        adapted, notes = self._adapt(predictor) if self._labelled is not None else ({}, [])
        if self._level is not None:  # Before the file is read, which may take long.
            predictor._interval_calibration(self._level)
        if self._quantiles:
            predictor._regression_calibration(widest(self._quantiles))
        frame, added, metrics = (self._predict_table if predictor.images is None else self._predict_images)(
            predictor
        )
        write_csv(
            frame.assign(**{_unique_name(k, frame): v for k, v in added.items()}), run.folder / PREDICTIONS
        )
        if self._level is not None and (coverage := _coverage(predictor, frame, added)):
            metrics |= coverage
            notes.append(_describe_coverage(coverage, self._level, predictor.shape.classification))
        notes.append(f"Predictions: {run.folder / PREDICTIONS}")
        return Result(
            f"Predictions of {self._run} for {self._path}",
            {"predict/rows": len(frame), **metrics, **adapted},
            _summary({name: values for name, values in added.items() if name not in (_OUTSIDE, _SET)}),
            notes=notes,
            row_files=[PREDICTIONS],
        )

    def _adapt(self, predictor: Predictor) -> tuple[dict[str, float], list[str]]:
        """The metrics and the notes."""
        if predictor.images is not None:
            raise KernwerkError(
                "data.labelled takes a table. For images, call adapt(files, labels) in Python."
            )
        try:
            predictor._adapt(predictor._labelled(str(self._labelled), None, self._reading))
        except KernwerkError as error:
            named = str(error).startswith(str(Path(str(self._labelled)).expanduser()))
            raise KernwerkError(f"{self._labelled}: " * (not named) + str(error)) from error
        found = predictor._checkpoint["adaptation"]
        metrics, note = {"adapt/rows": found["rows"]}, f"Adapted to {found['rows']:,} labelled rows."
        if "error_after" in found:
            before, after = (
                (found[key] * predictor._targets.scale.square()).mean().item()
                for key in ("error_before", "error_after")
            )
            metrics |= {"adapt/mse_before": before, "adapt/mse_after": after}
            change = f"from {format_number(before)} to {format_number(after)}"
            note += f" Their mean squared error goes {change}, each left out in turn."
        return metrics, [note]

    def _columns(self, predictor: Predictor, rows: EncodedRows | list[str]) -> dict[str, np.ndarray]:
        if self._at is None:
            return _prediction_columns(predictor, rows, self._level, self._quantiles)
        names = ("_".join(map(str, np.ravel(point))) for point in self._at)
        curves = predictor.predict(rows, self._at)
        return {f"predicted_at_{name}": values for name, values in zip(names, curves.T, strict=True)}

    def _predict_images(self, predictor: Predictor) -> _Predicted:
        import pandas as pd

        files = find_images(str(self._path))
        root = Path(str(self._path)).expanduser()
        names = [Path(file).relative_to(root.parent if root.is_file() else root).as_posix() for file in files]
        # A name need not be valid UTF-8, which the table must be.
        names = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
        return pd.DataFrame({"file": names}), self._columns(predictor, files), {}

    def _predict_table(self, predictor: Predictor) -> _Predicted:
        if predictor.shape.columns is None:
            raise KernwerkError(
                f"The model in {self._run} takes images or arrays, which were not read from image files. "
                "Use kernwerk.load(...).predict(array)."
            )
        frame = predictor.read(str(self._path), **self._reading)
        try:
            rows = predictor._encoded(frame)
            outside, added = predictor.outside_range(rows), self._columns(predictor, rows)
        except KernwerkError as error:
            raise KernwerkError(f"{self._path}: {error}") from error
        is_outside = outside.any(axis=1).to_numpy()
        _warn_of_range(outside)
        return frame, {_OUTSIDE: is_outside, **added}, {"predict/outside_range": int(is_outside.sum())}


def _prediction_columns(
    predictor: Predictor, rows: EncodedRows | list[str], level: float | None, quantiles: list[float]
) -> dict[str, np.ndarray]:
    """The columns to add, with the predictions last. The model runs only once."""
    outputs = predictor.shape.outputs
    levels = {} if level is None else {"lower": (1 - level) / 2, "upper": (1 + level) / 2}
    levels |= {f"quantile_{each}": each for each in quantiles}
    if levels and not predictor.shape.classification:
        found = predictor._with_quantiles(rows, levels.values()).numpy()
        return {
            f"{kind}_{name}": found[:, place, index]
            for index, name in enumerate(outputs)
            for place, kind in enumerate(levels, 1)
        } | {f"predicted_{name}": values for name, values in zip(outputs, found[:, 0].T, strict=True)}
    if not predictor.shape.classification:
        columns = predictor.scores(rows).T
        return {f"predicted_{name}": values for name, values in zip(outputs, columns, strict=True)}
    try:
        both = None if level is None else predictor._with_sets(rows, level).numpy()
        probabilities = predictor.probabilities(rows) if both is None else both[:, 0]
    except KernwerkError as error:
        if predictor._calibration is not None:
            raise
        warnings.warn(str(error), KernwerkWarning, stacklevel=2)
        return {"predicted_class": predictor.predict(rows)}
    per_class = {f"probability_{name}": values for name, values in zip(outputs, probabilities.T, strict=True)}
    if both is not None:
        per_class[_SET] = np.array(
            [json.dumps([*compress(outputs, own)], ensure_ascii=False) for own in both[:, 1]]
        )
    return {**per_class, "predicted_class": np.asarray(outputs)[probabilities.argmax(1)]}


def _coverage(predictor: Predictor, frame: pd.DataFrame, added: dict[str, np.ndarray]) -> dict[str, float]:
    """For each target that the file has, the share of its values inside their intervals; and their mean."""
    shares, shape = {}, predictor.shape
    for name in target_columns(predictor._checkpoint, shape):
        try:
            find_columns(frame, [name])
        except KernwerkError:
            continue
        try:
            cells = targets_in(frame, [name], predictor.encoding)
            values = encoded_targets(
                cells, shape if shape.classification else Shape((), (name,)), len(frame)
            ).numpy()
        except KernwerkError as error:
            warnings.warn(f"The coverage of {name!r} is not known. {error}", KernwerkWarning, stacklevel=2)
            continue
        if shape.classification:
            known = values >= 0
            pairs = zip(values, map(json.loads, added[_SET]), strict=True)
            inside = np.array([shape.outputs[place] in labels for place, labels in pairs])
        else:
            known = np.isfinite(values := values[:, 0])
            inside = (added[f"lower_{name}"] <= values) & (values <= added[f"upper_{name}"])
        if known.any():
            shares[f"{_COVERAGE}/{name}"] = float(inside[known].mean())
    if not shares:
        return {}
    return {_COVERAGE: float(np.mean([*shares.values()]))} | (
        shares if shape.n_outputs > 1 and not shape.classification else {}
    )


def _describe_coverage(coverage: dict[str, float], level: float, classes: bool) -> str:
    kind = "sets" if classes else "intervals"
    text = f"The {100 * level:.10g}% {kind} cover {coverage[_COVERAGE]:.1%} of the file's targets"
    if len(coverage) <= 2:
        return f"{text}."
    worst = min(list(coverage)[1:], key=coverage.__getitem__)
    return f"{text}, and least of {worst.removeprefix(f'{_COVERAGE}/')!r}: {coverage[worst]:.1%}."


def _warn_of_range(outside: pd.DataFrame) -> None:
    counts = outside.sum().sort_values(ascending=False, kind="stable")
    if counts.any():
        worst = ", ".join(
            f"{name!r} in {count:,}" for name, count in counts[counts > 0][:_MAX_LISTED].items()
        )
        message = (
            f"{outside.any(axis=1).sum():,} of {len(outside):,} rows lie outside the training range "
            f"({worst}). Their predictions are extrapolations, and are marked in {PREDICTIONS}."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)


def _unique_name(name: str, frame: pd.DataFrame) -> str:
    return _unique_name(f"{name}_new", frame) if name in frame.columns else name


def _summary(added: dict[str, np.ndarray]) -> Table:
    if "predicted_class" in added and added["predicted_class"].dtype.kind != "f":
        labels, counts = np.unique(added["predicted_class"], return_counts=True)
        shares = [*zip(map(str, labels), counts.tolist(), strict=True)]
        return Table("Predictions", ["class", "rows"], shares, has_rows=True)
    rows = [[name, len(v), *map(float, (v.min(), v.mean(), v.max()))] for name, v in added.items()]
    return Table("Predictions", ["column", "rows", "least", "mean", "greatest"], rows, has_rows=True)  # type: ignore[arg-type]
