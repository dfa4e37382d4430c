"""The entries of a checkpoint that labelled rows change: calibration, corrections and intervals."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._prediction.calibration import Calibration, representative
from kernwerk._prediction.correction import Correction
from kernwerk._prediction.intervals import IntervalCalibration, check_level, set_calibration
from kernwerk._prediction.labels import labelled_rows


@dataclass(frozen=True)
class LabelledRows:
    """Standardised, on the CPU."""

    #: (n, d), or None for images.
    inputs: Tensor | None
    #: (n, outputs), without the offset.
    outputs: Tensor
    #: (n, outputs) with NaN, or (n,) class indices.
    targets: Tensor

    def with_targets(self) -> "LabelledRows":
        known = labelled_rows(self.targets)
        inputs = None if self.inputs is None else self.inputs[known]
        return LabelledRows(inputs, self.outputs[known], self.targets[known])


def adapted_regression(checkpoint: dict[str, Any], offset: Tensor, rows: LabelledRows) -> dict[str, Any]:
    residuals = rows.targets - rows.outputs - offset
    correction, held_out = Correction.of(rows.outputs, residuals, rows.inputs)
    intervals = (
        IntervalCalibration.from_state_dict(checkpoint["intervals"])._renewed(held_out, rows.inputs)
        if "intervals" in checkpoint
        else IntervalCalibration.of(held_out)
    )
    return {
        "corrections": [*checkpoint.get("corrections", ()), dict(correction.state_dict())],
        "mean_output": (rows.outputs + correction(rows.outputs, rows.inputs)).mean(0),
        "adapted_intervals": {**intervals.state_dict(), "rows": "labelled"},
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
        "adapted_intervals": {**sets.state_dict(), "rows": "labelled"},
        "adaptation": {"rows": len(labels)},
    }


def calibrated(
    checkpoint: dict[str, Any], rows: LabelledRows, held_out: Tensor, groups: Any
) -> dict[str, Any]:
    """The whole checkpoint. `held_out` has predictions with their offset, or probabilities, or NaN."""
    known = (~held_out.isnan().all(1)).nonzero()[:, 0]
    if groups is not None:
        groups = torch.as_tensor(groups)
        if groups.shape != (len(held_out),) or groups.is_floating_point():
            raise KernwerkError(f"There are {len(held_out):,} rows. Give each a whole number as its group.")
    kept = {key: value for key, value in checkpoint.items() if key != "adapted_intervals"}
    if rows.targets.ndim == 1:
        known = known[rows.targets[known] >= 0]
        found = set_calibration(held_out[known], rows.targets[known])
        kept.setdefault("output_sample", representative(rows.outputs))
    else:
        inputs = None if rows.inputs is None else rows.inputs[known]
        found = IntervalCalibration.of((rows.targets - held_out)[known], inputs, rows.inputs, groups)
    return kept | {"intervals": {**found.state_dict(), "rows": "held out" if groups is None else "groups"}}


def stored_intervals(checkpoint: dict[str, Any], level: float) -> IntervalCalibration:
    """Those of the labelled rows, if they are enough for the level."""
    check_level("level", level)
    if "adapted_intervals" in checkpoint:
        adapted = IntervalCalibration.from_state_dict(checkpoint["adapted_intervals"])
        if adapted._has_rows_for(level) or "intervals" not in checkpoint:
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
    return IntervalCalibration.from_state_dict(checkpoint["intervals"])
