"""The entries of a checkpoint that labelled rows change: calibration, corrections and intervals."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._prediction.calibration import Calibration
from kernwerk._prediction.correction import Correction
from kernwerk._prediction.intervals import IntervalCalibration, set_calibration


@dataclass(frozen=True)
class LabelledRows:
    """Standardised, on the CPU."""

    #: (n, d), or None for images.
    inputs: Tensor | None
    #: (n, outputs), without the offset.
    outputs: Tensor
    #: (n, outputs) with NaN, or (n,) class indices.
    targets: Tensor


def adapted_regression(checkpoint: dict[str, Any], offset: Tensor, rows: LabelledRows) -> dict[str, Any]:
    residuals = rows.targets - rows.outputs - offset
    correction, held_out = Correction.of(rows.outputs, residuals, rows.inputs)
    intervals = IntervalCalibration.of(held_out)
    if "intervals" in checkpoint:
        intervals = IntervalCalibration.from_state_dict(checkpoint["intervals"])._renewed(
            held_out, rows.inputs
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


def held_out_intervals(rows: LabelledRows, groups: Any) -> dict[str, Any]:
    """`rows.outputs` are held-out predictions with their offset, or probabilities. They may be NaN."""
    known = (~rows.outputs.isnan().all(1)).nonzero()[:, 0]
    if groups is not None:
        groups = torch.as_tensor(groups)
        if groups.shape != (len(rows.outputs),) or groups.is_floating_point():
            raise KernwerkError(
                f"There are {len(rows.outputs):,} rows. Give each a whole number as its group."
            )
    if rows.targets.ndim == 1:
        known = known[rows.targets[known] >= 0]
        found = set_calibration(rows.outputs[known], rows.targets[known])
    else:
        inputs = None if rows.inputs is None else rows.inputs[known]
        found = IntervalCalibration.of((rows.targets - rows.outputs)[known], inputs, rows.inputs, groups)
    return {**found.state_dict(), "rows": "held out" if groups is None else "groups"}
