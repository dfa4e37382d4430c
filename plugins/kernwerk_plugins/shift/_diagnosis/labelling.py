"""What a few labelled rows of a new group would gain, tried on the held-out groups."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch

from kernwerk import Calibration, Correction, KernwerkError, Scaler
from kernwerk_plugins.shift._compare.outcome import row_errors
from kernwerk_plugins.shift._diagnosis.evidence import Evidence

if TYPE_CHECKING:
    import pandas as pd

LABELLED_ROWS = (5, 20, 100)
# Limits on the time: draws for each group, groups, and rows on which each draw is evaluated.
_DRAWS, _MAX_GROUPS, _MAX_TEST_ROWS = 10, 12, 1000
_MIN_TEST_ROWS = 10


def labelling_table(evidence: Evidence) -> pd.DataFrame:
    """For each group and number of labelled rows, the error on its other rows before and after `adapt`."""
    import pandas as pd

    rows, plan, random = evidence.rows, evidence.plan, np.random.default_rng(evidence.seed)
    predictions, table = evidence.outcome.shifted[0], []
    held_out = np.isfinite(predictions[:, 0])
    for group in evidence.sample(np.unique(plan.groups[held_out]), _MAX_GROUPS):
        own = np.flatnonzero(held_out & (plan.groups == group))
        for count in (count for count in LABELLED_ROWS if count + _MIN_TEST_ROWS <= len(own)):
            errors = []
            for order in (random.permutation(own) for _ in range(_DRAWS)):
                labelled, rest = order[:count], order[count : count + _MAX_TEST_ROWS]
                with suppress(KernwerkError):  # A target is empty in these few rows.
                    both = np.stack([predictions[rest], _adapt(evidence, labelled, rest)])
                    errors.append(row_errors(rows, both, rest).mean(1))
            if errors:
                table.append([plan.labels[group], count, *np.mean(errors, 0)])
    return pd.DataFrame(table, columns=["group", "labelled_rows", "error", "adapted_error"])


def changes_by_count(table: pd.DataFrame) -> dict[int, float]:
    """The relative change of the mean error over the groups."""
    sums = table.groupby("labelled_rows")[["error", "adapted_error"]].sum()
    return (sums["adapted_error"] / sums["error"] - 1)[sums["error"] > 0].to_dict()


def _adapt(evidence: Evidence, labelled: np.ndarray, rest: np.ndarray) -> np.ndarray:
    rows, x, predictions = evidence.rows, evidence.inputs, torch.from_numpy(evidence.outcome.shifted[0])
    if rows.classification:
        scores, slopes = predictions.clamp_min(1e-30).log(), predictions.new_tensor([1, 0])
        calibration = Calibration(slopes, torch.zeros_like(scores[0])).adapted(
            scores[labelled], rows.values[labelled]
        )
        return calibration.logits(scores[rest]).numpy()
    units = Scaler.of(rows.values)
    known, targets, new = (
        units.apply(each, torch.float64)
        for each in (predictions[labelled], rows.values[labelled], predictions[rest])
    )
    correction, _ = Correction.of(known, targets - known, x[labelled])
    return units.undo(new + correction(new, x[rest])).numpy()
