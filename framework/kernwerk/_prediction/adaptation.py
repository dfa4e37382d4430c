"""The entries of a checkpoint that labelled rows change: calibration, corrections and intervals."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._arrays import as_plain, as_tensor
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._prediction.calibration import Calibration, representative
from kernwerk._prediction.correction import Correction
from kernwerk._prediction.intervals import IntervalCalibration, set_calibration
from kernwerk._prediction.labels import labelled_rows

#: Labelled rows give the distribution if they are enough for intervals of this level.
USUAL_LEVEL = 0.9


@dataclass(frozen=True)
class LabelledRows:
    """On the CPU. The inputs and outputs are standardised."""

    #: (n, d), or None for images.
    inputs: Tensor | None
    #: (n, outputs), without the offset.
    outputs: Tensor
    #: (n, outputs) with NaN, in their own units, or (n,) class indices.
    targets: Tensor

    def with_targets(self) -> "LabelledRows":
        known = labelled_rows(self.targets)
        inputs = None if self.inputs is None else self.inputs[known]
        return LabelledRows(inputs, self.outputs[known], self.targets[known])


def adapted_regression(checkpoint: dict[str, Any], offset: Tensor, rows: LabelledRows) -> dict[str, Any]:
    scaler = Scaler(**checkpoint["targets"])
    residuals = scaler.apply(rows.targets, torch.float64) - rows.outputs - offset
    correction, held_out = Correction.of(rows.outputs, residuals, rows.inputs)
    errors = held_out * scaler.scale
    intervals = (
        _restored(checkpoint, "intervals")._renewed(errors, rows.targets, rows.inputs)
        if "intervals" in checkpoint
        else IntervalCalibration.of(errors, predictions=rows.targets - errors, training_targets=rows.targets)
    )
    return {
        "corrections": [*checkpoint.get("corrections", ()), dict(correction.state_dict())],
        "mean_output": (rows.outputs + correction(rows.outputs, rows.inputs)).mean(0),
        "adapted_intervals": intervals_entry(intervals, "labelled"),
        "adaptation": {
            "rows": len(residuals),
            "error_before": residuals.square().nanmean(0),
            "error_after": held_out.square().nanmean(0),
        },
    }


def adapted_classifier(
    checkpoint: dict[str, Any], calibration: Calibration, scores: Tensor, labels: Tensor
) -> dict[str, Any]:
    calibration = calibration.adapted(scores, labels)
    sets = set_calibration(calibration.logits(scores).softmax(1), labels)
    return {
        "calibration": checkpoint["calibration"] | asdict(calibration),
        "adapted_intervals": intervals_entry(sets, "labelled"),
        "adaptation": {"rows": len(labels)},
    }


def calibrated(
    checkpoint: dict[str, Any], rows: LabelledRows, held_out: Tensor, groups: Any
) -> dict[str, Any]:
    """The whole checkpoint. `held_out` has predictions in the targets' units, or probabilities, or NaN."""
    known = (~held_out.isnan().all(1)).nonzero()[:, 0]
    if groups is not None:
        groups = as_tensor(np.asarray(as_plain(groups)), "groups")
        if groups.shape != (len(held_out),) or groups.is_floating_point():
            raise KernwerkError(f"There are {len(held_out):,} rows. Give each a whole number as its group.")
    kept = {key: value for key, value in checkpoint.items() if key != "adapted_intervals"}
    if rows.targets.ndim == 1:
        known = known[rows.targets[known] >= 0]
        found = set_calibration(held_out[known], rows.targets[known])
        kept.setdefault("output_sample", representative(rows.outputs))
    else:
        inputs = None if rows.inputs is None else rows.inputs[known]
        found = IntervalCalibration.of(
            (rows.targets - held_out)[known],
            inputs,
            rows.inputs,
            groups,
            predictions=held_out[known],
            training_targets=rows.targets,
            held_out_groups=None if groups is None else groups[known],
        )
    return kept | {"intervals": intervals_entry(found, "held out" if groups is None else "groups")}


def moved_intervals(checkpoint: dict[str, Any], shift: Tensor) -> dict[str, Any]:
    """The entries that change when a constant is added to all predictions."""
    return {
        key: checkpoint[key] | IntervalCalibration.from_state_dict(checkpoint[key])._moved(shift).state_dict()
        for key in ("intervals", "adapted_intervals")
        if key in checkpoint
    }


def intervals_entry(calibration: IntervalCalibration, rows: str) -> dict[str, Any]:
    """For a checkpoint. `rows` says what it was calibrated on."""
    return {**calibration.state_dict(), "rows": rows, "standardised": False}


def _is_format_3(entry: dict[str, Any]) -> bool:
    """Its scores are in standardised units. A stack or an adapted run may hold entries of both formats."""
    return bool(entry.get("standardised", True))


def _restored(checkpoint: dict[str, Any], key: str) -> IntervalCalibration:
    entry = checkpoint[key]
    if _is_format_3(entry) and not checkpoint["shape"]["classification"]:
        entry = entry | {"scores": entry["scores"] * checkpoint["targets"]["scale"]}
    return IntervalCalibration.from_state_dict(entry)


def stored_intervals(checkpoint: dict[str, Any], level: float) -> IntervalCalibration:
    """Those of the labelled rows, if they are enough. `level` is that of the widest interval in question."""
    if "adapted_intervals" in checkpoint:
        adapted = _restored(checkpoint, "adapted_intervals")
        # A regression's levels all come from one distribution, or its quantiles could cross.
        by_level = checkpoint["shape"]["classification"] or _is_format_3(checkpoint["adapted_intervals"])
        if adapted._has_rows_for(level if by_level else USUAL_LEVEL) or "intervals" not in checkpoint:
            return adapted
    if "intervals" not in checkpoint:
        raise KernwerkError(
            "This checkpoint holds no calibration for intervals. Repeat its train command with "
            "resume=true to add one, or fit the model again."
        )
    if checkpoint["intervals"]["rows"] == "train" and not checkpoint["shape"]["classification"]:
        message = (
            "The intervals were calibrated on the training rows, and may be too narrow. "
            "Train with solver.validation_fraction=0.2."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=5)
    return _restored(checkpoint, "intervals")
