"""The task `predict`."""

from __future__ import annotations

import json
import os
from contextlib import nullcontext
from dataclasses import fields
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kernwerk._data.dataset import DataAdapter, is_own_data
from kernwerk._data.images import find_images
from kernwerk._data.unlabelled import Unlabelled
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._instantiate import TARGET, is_target
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._prediction.adaptation import encode_targets, select_targets, target_columns
from kernwerk._prediction.intervals import Level, interval_ends, widest_interval
from kernwerk._prediction.pipeline import EncodedRows
from kernwerk._prediction.predictor import (
    Predictor,
    encode_table,
    load,
    pipeline_of,
    probabilities_and_sets,
    scores_and_quantiles,
)
from kernwerk._registry.components import build
from kernwerk._storage.folder import CHECKPOINT, final_folder
from kernwerk._storage.writing import atomic_write, write_csv
from kernwerk._tables import Reading, find_columns
from kernwerk.report import Table, format_number
from kernwerk.utils import as_list, list_some, parse_setting, validate_settings, warn

if TYPE_CHECKING:
    import pandas as pd

PREDICTIONS, FEATURES = "predictions.csv", "features.npy"
_OUTSIDE = "outside_training_range"
_SET = "prediction_set"
_COVERAGE = "predict/coverage"
# The columns that are added to the file, by name.
_Columns = dict[str, np.ndarray]
_Rows = EncodedRows | list[str] | Unlabelled


class Predict(Task):
    """Apply a run's model to the rows of a table, to a folder of images, or to data of your own.

    Args:
        run: A run folder, or a checkpoint file.
        data: `path`, the table or the images; `labelled`, a table of labelled rows from the same site, to
            which the model is first adapted; and any fields of `Reading`. In place of `path`, a `_target_`
            with its arguments may make a data module, a DataLoader or a torch Dataset.
        device: Where the model runs: "auto", "cpu", "cuda" or "cuda:N".
        trust: Whether to import and call the stored config's `_target_`s, which can run any code.
        interval: The level, such as 0.9, of a regression's prediction intervals or a classifier's sets.
        at: If the targets are points on a curve, the coordinates at which to predict in place of theirs.
        quantiles: The levels, such as [0.1, 0.5, 0.9], of a regression's quantiles.
        features: Whether to write the rows' `Predictor.features` too.
    """

    written_files = (PREDICTIONS, FEATURES)
    lists_all_files = True
    identity_keys = ("run", "data")

    @validate_settings
    def __init__(
        self,
        run: str,
        data: dict[str, Any],
        device: str = "auto",
        trust: bool = False,
        interval: Level | None = None,
        at: Any = None,
        quantiles: Any = None,
        features: bool = False,
    ) -> None:
        if interval is not None and at is not None:
            raise KernwerkError("There are no intervals between a curve's points. Leave interval or at out.")
        if quantiles is not None and at is not None:
            raise KernwerkError("There are no quantiles between a curve's points. Leave quantiles or at out.")
        self._run, self._device, self._trust = Path(run).expanduser(), device, trust
        self._level, self._at = interval, None if at is None else as_list(at)
        self._quantiles = sorted(set(parse_setting(list[Level], as_list(quantiles), "quantiles")))
        if quantiles is not None and not self._quantiles:
            raise KernwerkError("quantiles is empty. Give numbers between 0 and 1, such as [0.1,0.5,0.9].")
        self._features, self._reading = features, dict(data)
        self._labelled, self._own = self._reading.pop("labelled", None), None
        reading = [field.name for field in fields(Reading)]
        if is_target(data):  # It gets the keys for tables only if they were set.
            unset = [key for key in ("path", *reading) if data.get(key) in (None, [])]
            self._own = build("data", {key: data[key] for key in self._reading if key not in unset})
            self._path, self._reading = data[TARGET], {}
            return
        self._path = self._reading.pop("path", None)
        if self._path is None:
            raise KernwerkError(
                "predict needs data.path=FILE, a table with the model's columns or a folder of images, or "
                f"data.{TARGET}=MODULE.CLASS."
            )
        for key in self._reading:
            check_choice("data setting", key, ["labelled", *reading])

    def run(self, run: Run) -> Result:
        require_no_model(run)
        predictor = load(self._run, device=self._device, trust=self._trust)
        adaptation, notes = ({}, []) if self._labelled is None else self._adapt(predictor)
        self._check_levels(predictor)  # Before the file is read, which may take long.

        with pipeline_of(predictor).record_features() if self._features else nullcontext([]) as features:
            if self._own is not None:
                frame, rows, added = self._predict_own(predictor, run)
            elif predictor.images is None:
                frame, rows, added = self._predict_table(predictor)
            else:
                frame, rows, added = self._predict_images(predictor)
        if self._features:  # Where a second model takes some of the rows, the first has not seen them all.
            values = predictor.features(rows) if predictor.known else torch.cat(features).numpy()
            with atomic_write(run.folder / FEATURES) as partial, partial.open("wb") as file:
                np.save(file, values)
            notes.append(f"Features: {run.folder / FEATURES}, with {values.shape[1]:,} for each row")
        renamed = {_unique_name(name, frame): values for name, values in added.items()}
        write_csv(frame.assign(**renamed), run.folder / PREDICTIONS)

        metrics: dict[str, float] = {"predict/rows": len(frame)}
        if _OUTSIDE in added:
            metrics["predict/outside_range"] = int(added[_OUTSIDE].sum())
        if self._level is not None and self._own is None:
            coverage = _measure_coverage(predictor, frame, added)
            if coverage:
                metrics |= coverage
                notes.append(_describe_coverage(coverage, self._level, predictor.shape.classification))
        return Result(
            f"Predictions of {self._run} for {self._path}",
            metrics | adaptation,
            _summarise({name: values for name, values in added.items() if name not in (_OUTSIDE, _SET)}),
            notes=[*notes, f"Predictions: {run.folder / PREDICTIONS}"],
            row_files=[PREDICTIONS, FEATURES] if self._features else [PREDICTIONS],
        )

    def _adapt(self, predictor: Predictor) -> tuple[dict[str, float], list[str]]:
        """Adapt the predictor to the labelled rows, and return the metrics and the notes."""
        if predictor.images is not None:
            raise KernwerkError(
                "data.labelled takes a table. For images, call adapt(files, labels) in Python."
            )
        pipeline, path = pipeline_of(predictor), str(self._labelled)
        try:
            predictor.adapt(pipeline.reader.read(path, self._reading, target_columns(pipeline)))
        except KernwerkError as error:
            if str(error).startswith(str(Path(path).expanduser())):
                raise
            raise KernwerkError(f"{path}: {error}") from error
        adaptation = pipeline_of(predictor).checkpoint["adaptation"]
        metrics: dict[str, float] = {"adapt/rows": adaptation["rows"]}
        note = f"Adapted to {adaptation['rows']:,} labelled rows."
        if "error_after" in adaptation:
            variances = pipeline.target_scaler.scale.square()
            before = metrics["adapt/mse_before"] = (adaptation["error_before"] * variances).mean().item()
            after = metrics["adapt/mse_after"] = (adaptation["error_after"] * variances).mean().item()
            change = f"from {format_number(before)} to {format_number(after)}"
            note += f" Their mean squared error goes {change}, by leave-one-out cross-validation."
        return metrics, [note]

    def _check_levels(self, predictor: Predictor) -> None:
        """Refuse intervals or quantiles that the model has no calibration for."""
        pipeline = pipeline_of(predictor)
        if self._level is not None:
            pipeline.error_model(self._level)
        if self._quantiles:
            pipeline.require_regression()
            pipeline.error_model(widest_interval(self._quantiles))

    def _predict_own(self, predictor: Predictor, run: Run) -> tuple[pd.DataFrame, _Rows, _Columns]:
        import pandas as pd

        source = self._own._make() if isinstance(self._own, DataAdapter) else self._own
        if not is_own_data(source):
            raise KernwerkError(
                f"data.{TARGET}={self._path} makes a {type(source).__name__}. To predict, give a "
                "LightningDataModule, a DataLoader or a torch Dataset."
            )
        assert self._own is not None
        rows = Unlabelled(source, self._own._layout.inputs, run.seed, run.progress, columns={})
        added = self._predict(predictor, rows)
        return pd.DataFrame(rows.columns), rows, added

    def _predict_table(self, predictor: Predictor) -> tuple[pd.DataFrame, _Rows, _Columns]:
        if predictor.shape.columns is None:
            raise KernwerkError(
                f"The model in {self._run} takes images or arrays, which were not read from image files. "
                f"Give data.{TARGET}=MODULE.CLASS, or use kernwerk.load(...).predict(array)."
            )
        frame = predictor.read(str(self._path), **self._reading)
        try:
            rows = encode_table(predictor, frame)
            outside, added = predictor.outside_range(rows), self._predict(predictor, rows)
        except KernwerkError as error:
            raise KernwerkError(f"{self._path}: {error}") from error
        _warn_of_range(outside)
        return frame, rows, {_OUTSIDE: outside.any(axis=1).to_numpy(), **added}

    def _predict_images(self, predictor: Predictor) -> tuple[pd.DataFrame, _Rows, _Columns]:
        import pandas as pd

        files = find_images(str(self._path))
        root = Path(str(self._path)).expanduser()
        names = [Path(file).relative_to(root.parent if root.is_file() else root).as_posix() for file in files]
        # A name need not be valid UTF-8, which the table must be.
        names = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
        return pd.DataFrame({"file": names}), files, self._predict(predictor, files)

    def _predict(self, predictor: Predictor, rows: _Rows) -> _Columns:
        """The columns to add, with the predictions last. The model runs only once."""
        if self._at is not None:
            names = ("_".join(map(str, np.ravel(point))) for point in self._at)
            curves = predictor.predict(rows, self._at)
            return {f"predicted_at_{name}": values for name, values in zip(names, curves.T, strict=True)}
        if predictor.shape.classification:
            return _predict_classes(predictor, rows, self._level)
        if predictor.shape.multilabel:
            chances = dict(zip(predictor.shape.outputs, predictor.probabilities(rows).T, strict=True))
            labels = {f"predicted_{name}": (values > 0.5).astype(int) for name, values in chances.items()}
            return {f"probability_{name}": values for name, values in chances.items()} | labels
        levels = {}
        if self._level is not None:
            levels["lower"], levels["upper"] = interval_ends(self._level)
        return _predict_numbers(predictor, rows, levels | {f"quantile_{q}": q for q in self._quantiles})


def require_no_model(run: Run) -> None:
    folder = final_folder(run.folder)
    if (folder / CHECKPOINT).exists():
        raise KernwerkError(f"{folder} holds a model, which would be lost. Choose another out=.")


def _predict_numbers(predictor: Predictor, rows: _Rows, levels: dict[str, float]) -> _Columns:
    """`levels` has the quantiles to compute, by the prefix of their columns."""
    outputs = predictor.shape.outputs
    columns: _Columns = {}
    if levels:
        both = scores_and_quantiles(predictor, rows, levels.values()).numpy()
        scores, quantiles = both[:, 0], both[:, 1:]
        for output, name in enumerate(outputs):
            columns |= {f"{prefix}_{name}": quantiles[:, k, output] for k, prefix in enumerate(levels)}
    else:
        scores = predictor.scores(rows)
    return columns | {f"predicted_{name}": values for name, values in zip(outputs, scores.T, strict=True)}


def _predict_classes(predictor: Predictor, rows: _Rows, level: float | None) -> _Columns:
    classes, sets = predictor.shape.outputs, None
    try:
        if level is None:
            probabilities = predictor.probabilities(rows)
        else:
            probabilities, sets = (each.numpy() for each in probabilities_and_sets(predictor, rows, level))
    except KernwerkError as error:
        if pipeline_of(predictor).calibration is not None:
            raise
        warn(str(error))  # Without a calibration, there are still the classes.
        return {"predicted_class": predictor.predict(rows)}
    columns = {f"probability_{name}": values for name, values in zip(classes, probabilities.T, strict=True)}
    if sets is not None:
        labels = [list(compress(classes, row)) for row in sets]
        columns[_SET] = np.array([json.dumps(each, ensure_ascii=False) for each in labels])
    return columns | {"predicted_class": np.asarray(classes)[probabilities.argmax(1)]}


def _measure_coverage(predictor: Predictor, frame: pd.DataFrame, added: _Columns) -> dict[str, float]:
    """For each target that the file has, the share of its values inside their intervals; and their mean."""
    shares, shape = {}, predictor.shape
    for name in target_columns(pipeline_of(predictor)):
        try:
            find_columns(frame, [name])
        except KernwerkError:
            continue
        try:
            cells = select_targets(frame, [name], predictor.encoding)
            column_shape = shape if shape.classification else Shape((), (name,))
            targets = encode_targets(cells, column_shape, len(frame)).numpy().ravel()
        except KernwerkError as error:
            warn(f"The coverage of {name!r} is not known. {error}")
            continue
        if shape.classification:
            known = targets >= 0
            pairs = zip(targets, map(json.loads, added[_SET]), strict=True)
            inside = np.array([shape.outputs[place] in labels for place, labels in pairs])
        else:
            known = np.isfinite(targets)
            inside = (added[f"lower_{name}"] <= targets) & (targets <= added[f"upper_{name}"])
        if known.any():
            shares[f"{_COVERAGE}/{name}"] = float(inside[known].mean())
    if not shares:
        return {}
    mean = {_COVERAGE: float(np.mean(list(shares.values())))}
    return mean if shape.classification or shape.n_outputs == 1 else mean | shares


def _describe_coverage(coverage: dict[str, float], level: float, classes: bool) -> str:
    kind = "sets" if classes else "intervals"
    text = f"The {100 * level:.10g}% {kind} cover {coverage[_COVERAGE]:.1%} of the file's targets"
    if len(coverage) <= 2:
        return f"{text}."
    worst = min(list(coverage)[1:], key=coverage.__getitem__)
    return f"{text}. The lowest is for {worst.removeprefix(f'{_COVERAGE}/')!r}: {coverage[worst]:.1%}."


def _warn_of_range(outside: pd.DataFrame) -> None:
    counts = outside.sum().sort_values(ascending=False, kind="stable")
    if counts.any():
        worst = list_some((f"{name!r} in {count:,}" for name, count in counts[counts > 0].items()), limit=3)
        warn(
            f"{outside.any(axis=1).sum():,} of {len(outside):,} rows lie outside the training range "
            f"({worst}). Their predictions are extrapolations, and are marked in {PREDICTIONS}."
        )


def _unique_name(name: str, frame: pd.DataFrame) -> str:
    return _unique_name(f"{name}_new", frame) if name in frame.columns else name


def _summarise(added: _Columns) -> Table:
    if "predicted_class" in added and added["predicted_class"].dtype.kind != "f":
        labels, counts = np.unique(added["predicted_class"], return_counts=True)
        shares = [*zip(map(str, labels), counts.tolist(), strict=True)]
        return Table("Predictions", ["class", "rows"], shares, has_rows=True)
    rows = [[name, len(v), *map(float, (v.min(), v.mean(), v.max()))] for name, v in added.items()]
    return Table("Predictions", ["column", "rows", "min", "mean", "max"], rows, has_rows=True)  # type: ignore[arg-type]
