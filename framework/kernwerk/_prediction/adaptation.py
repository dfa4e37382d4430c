"""How labelled rows, or a known mean, give a new checkpoint; and how their targets are read."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._arrays import as_labels, as_plain, as_tensor, is_frame
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape
from kernwerk._prediction.calibration import Calibration, synthesise_outputs
from kernwerk._prediction.corrections import Correction, Offset
from kernwerk._prediction.intervals import ErrorModel, IntervalCalibration, calibrate_sets, intervals_entry
from kernwerk._prediction.pipeline import Pipeline
from kernwerk._storage.checkpoint import CalibrationEntry, Checkpoint
from kernwerk._tables import class_indices, numeric_columns
from kernwerk._tables.encoding import Encoding
from kernwerk.utils import warn

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class _LabelledRows:
    """Rows that went through a pipeline, on the CPU."""

    #: (n, d) and standardised, or None for images.
    inputs: Tensor | None
    #: (n, outputs).
    outputs: Tensor
    #: (n, outputs) with NaN, in their own units, or (n,) class indices with −1.
    targets: Tensor


def adapt_to_rows(pipeline: Pipeline, rows: Any, targets: Any) -> Checkpoint:
    """Correct the predictions, and recalibrate the intervals or sets, as `Predictor.adapt` describes."""
    labelled = _drop_unlabelled(_run_on_labelled(pipeline, rows, targets))
    if pipeline.shape.classification:
        return _adapt_classifier(pipeline, labelled)
    return _adapt_regression(pipeline, labelled)


def _adapt_regression(pipeline: Pipeline, rows: _LabelledRows) -> Checkpoint:
    checkpoint, scaler = pipeline.checkpoint, pipeline.target_scaler
    residuals = scaler.apply(rows.targets, torch.float64) - rows.outputs - pipeline.offset
    correction, held_out = Correction.of(rows.outputs, residuals, rows.inputs)
    errors = held_out * scaler.scale
    intervals: ErrorModel | IntervalCalibration
    if "intervals" in checkpoint:
        trained = ErrorModel.from_state_dict(checkpoint["intervals"])
        intervals = trained.refit(errors, rows.targets, rows.inputs)
    else:
        predictions = rows.targets - errors
        intervals = IntervalCalibration.of(errors, predictions=predictions, training_targets=rows.targets)
    return checkpoint | {
        "corrections": [*checkpoint.get("corrections", ()), dict(correction.state_dict())],
        "mean_output": (rows.outputs + correction(rows.outputs, rows.inputs)).mean(0),
        "adapted_intervals": intervals_entry(intervals, "labelled"),
        "adaptation": {
            "rows": len(residuals),
            "error_before": residuals.square().nanmean(0),
            "error_after": held_out.square().nanmean(0),
        },
    }


def _adapt_classifier(pipeline: Pipeline, rows: _LabelledRows) -> Checkpoint:
    scores = pipeline.outputs_to_scores(rows.outputs)
    calibration = pipeline.require_calibration().adapted(scores, rows.targets)
    sets = calibrate_sets(calibration.logits(scores).softmax(1), rows.targets)
    return pipeline.checkpoint | {
        "calibration": _calibration_entry(pipeline, calibration),
        "adapted_intervals": intervals_entry(sets, "labelled"),
        "adaptation": {"rows": len(scores)},
    }


def calibrate_on_held_out(
    pipeline: Pipeline, rows: Any, targets: Any, held_out: Any, groups: Any
) -> Checkpoint:
    """Replace the intervals or sets, as `Predictor.calibrate` describes."""
    labelled = _run_on_labelled(pipeline, rows, targets)
    held_out = as_tensor(as_plain(held_out, pipeline.shape.outputs), "held_out").double()
    if held_out.shape != labelled.outputs.shape:
        raise KernwerkError(
            f"held_out has shape {tuple(held_out.shape)}, not {tuple(labelled.outputs.shape)}."
        )
    if groups is not None:
        groups = as_labels(groups, "groups", len(held_out))

    checkpoint, used = pipeline.checkpoint.copy(), ~held_out.isnan().all(1)
    if pipeline.shape.classification:
        used &= labelled.targets >= 0
        calibration = calibrate_sets(held_out[used], labelled.targets[used])
        checkpoint.setdefault("output_sample", synthesise_outputs(labelled.outputs))
    else:
        calibration = IntervalCalibration.of(
            (labelled.targets - held_out)[used],
            None if labelled.inputs is None else labelled.inputs[used],
            labelled.inputs,
            groups,
            predictions=held_out[used],
            training_targets=labelled.targets,
            held_out_groups=None if groups is None else groups[used],
        )
    checkpoint["intervals"] = intervals_entry(calibration, "held out" if groups is None else "groups")
    checkpoint.pop("adapted_intervals", None)
    return checkpoint


def match_target_mean(pipeline: Pipeline, mean: Any, rows: Any) -> Checkpoint:
    """Shift a classifier's calibration, or else the offset, as `Predictor.set_target_mean` describes."""
    _refuse_labels(pipeline)
    checkpoint, calibration = pipeline.checkpoint, pipeline.calibration
    mean = _order_by_output(mean, pipeline.shape)
    outputs = checkpoint.get("output_sample") if rows is None else pipeline.reader.map(pipeline.outputs, rows)
    if calibration is not None and outputs is not None:
        calibration = calibration.with_shares(pipeline.outputs_to_scores(outputs), mean)
        return checkpoint | {"calibration": _calibration_entry(pipeline, calibration)}
    if pipeline.shape.classification:
        warn(
            "This checkpoint holds too little to set the mean probabilities, so the mean scores are set, "
            "and the classes' shares may be far off. "
            f"{'Pass rows, or repeat' if calibration else 'Repeat'} its training with resume=true."
        )
    return _move_offset(pipeline, checkpoint["mean_output"][None] if outputs is None else outputs, mean)


def _move_offset(pipeline: Pipeline, outputs: Tensor, mean: Tensor) -> Checkpoint:
    scaler = pipeline.target_scaler
    offset = Offset(len(mean)).match_mean(outputs, scaler.apply(mean, torch.float64)).value
    change = offset * scaler.scale - pipeline.offset * scaler.scale
    checkpoint = pipeline.checkpoint | {"offset": offset}
    for key in ("intervals", "adapted_intervals"):
        if key in checkpoint:
            moved = ErrorModel.from_state_dict(checkpoint[key]).shift(change)
            checkpoint[key] = checkpoint[key] | moved.state_dict()
    return checkpoint


def _order_by_output(given: Any, shape: Shape) -> Tensor:
    """(outputs,). A Series is read by its labels, which `value_counts` puts in any order."""
    given = as_plain(given)
    values = as_tensor(given, "mean").double().reshape(-1)
    if len(values) != shape.n_outputs:
        raise KernwerkError(f"Give a mean for each of the {shape.n_outputs} outputs.")
    if not hasattr(given, "iloc") or (given.ndim == 1 and [*given.index] == [*range(len(values))]):
        return values
    row = given if given.ndim == 2 else given.to_frame().T
    if shape.classification and row.shape[1] == len(values):
        return values[class_indices(row.columns.to_series(), shape.outputs).argsort()]
    return as_tensor(as_plain(row, shape.outputs)).double().reshape(-1)


def _refuse_labels(pipeline: Pipeline) -> None:
    if pipeline.shape.multilabel:
        raise KernwerkError("A multi-label model cannot be adapted. Train it on the new rows too.")


def _calibration_entry(pipeline: Pipeline, calibration: Calibration) -> CalibrationEntry:
    return pipeline.checkpoint["calibration"] | {"slopes": calibration.slopes, "shift": calibration.shift}


def _run_on_labelled(pipeline: Pipeline, rows: Any, targets: Any) -> _LabelledRows:
    """Without `targets`, they are taken from the rows' table."""
    _refuse_labels(pipeline)
    if targets is None:
        rows, targets = _read_with_targets(pipeline, rows)
    is_flat, width = pipeline.shape.is_flat, pipeline.shape.n_outputs

    def outputs_and_inputs(inputs: Tensor) -> Tensor:
        outputs = pipeline.outputs(inputs).cpu()
        return torch.cat([outputs, pipeline.standardise(inputs)], 1) if is_flat else outputs

    both = pipeline.reader.map(outputs_and_inputs, rows)
    targets = encode_targets(targets, pipeline.shape, len(both))
    return _LabelledRows(both[:, width:] if is_flat else None, both[:, :width], targets)


def _drop_unlabelled(rows: _LabelledRows) -> _LabelledRows:
    kept = rows.targets >= 0 if rows.targets.ndim == 1 else ~rows.targets.isnan().all(1)
    if not kept.any():
        raise KernwerkError("None of these rows has a target. Give labelled rows.")
    if not kept.all():
        warn(f"Left out {int((~kept).sum()):,} of {len(kept):,} rows, in which the target is empty.")
    inputs = None if rows.inputs is None else rows.inputs[kept]
    return _LabelledRows(inputs, rows.outputs[kept], rows.targets[kept])


def _read_with_targets(pipeline: Pipeline, rows: Any) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table, from its path if need be, and its columns of targets."""
    reader, names = pipeline.reader, target_columns(pipeline)
    if isinstance(rows, str | os.PathLike) and reader.images is None:
        rows = reader.read(os.fspath(rows), {}, names)
    rows = as_plain(rows)
    if not (names and is_frame(rows)):
        raise KernwerkError("These rows have no column of targets. Call adapt(rows, targets).")
    return rows, select_targets(rows, names, reader.encoding)


def select_targets(frame: pd.DataFrame, names: list[str], encoding: Encoding | None) -> pd.DataFrame:
    """The named columns, read with the training table's codes for missing values and its number formats."""
    import pandas as pd

    from kernwerk._tables.conversion import in_recorded_form

    found = pd.DataFrame(in_recorded_form(frame, names, encoding.habits if encoding else {}, []))
    return found.mask(found.isin(encoding.missing)) if encoding and encoding.missing else found


def target_columns(pipeline: Pipeline) -> list[str]:
    """The columns of a table that hold the targets. Empty if a classifier's is unknown."""
    names: Sequence[object] = pipeline.checkpoint["target_columns"]
    if not names and not pipeline.shape.classification:
        names = pipeline.shape.outputs
    return [str(name) for name in names]


def encode_targets(given: Any, shape: Shape, rows: int) -> Tensor:
    """(rows, outputs) numbers with NaN, or (rows,) class indices with −1, where a target is empty."""
    import pandas as pd

    given = as_plain(given, None if shape.classification else shape.outputs)
    frame = pd.DataFrame(given if hasattr(given, "iloc") else np.asarray(given))
    expected = (rows, 1 if shape.classification else shape.n_outputs)
    if frame.shape != expected:
        raise KernwerkError(f"The targets have shape {frame.shape}, but must have {expected}.")
    if not shape.classification:
        return numeric_columns(frame, [*map(str, frame.columns)], allow_missing=True)
    return class_indices(frame.iloc[:, 0], shape.outputs)
