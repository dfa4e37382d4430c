"""Intervals and sets that are calibrated on held-out groups, and how they fare beside the random kind."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kernwerk import IntervalCalibration, KernwerkError, KernwerkWarning, Predictor
from kernwerk_plugins.shift._compare.outcome import target_units
from kernwerk_plugins.shift._diagnosis.evidence import Evidence

if TYPE_CHECKING:
    import pandas as pd

#: The level at which coverage is reported.
COVERAGE_LEVEL = 0.9
_COVERAGE_COLUMNS = ["group", "coverage", "width", "random_coverage", "random_width"]


def calibrate(predictor: Predictor, evidence: Evidence) -> None:
    rows, plan = evidence.rows, evidence.plan
    held_out = _balance_groups(evidence.outcome.held_out(plan), evidence)
    targets = (
        np.asarray(rows.outputs, object)[rows.values.numpy()] if rows.classification else rows.values.numpy()
    )
    with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # The rows have had theirs.
        predictor.calibrate(rows.frame, targets, held_out, plan.sets)


def coverage_table(evidence: Evidence) -> pd.DataFrame:
    """For each group, from the residuals of other rows only. For classes, a width is a set's size."""
    import pandas as pd

    plan, outcome, table = evidence.plan, evidence.outcome, list[dict[str, Any]]()
    for k, fold in enumerate(plan.outer):
        by_group, at_random = outcome.shifted[0].copy(), outcome.random.copy()
        if len(plan.outer) == 1:
            by_group[plan.tuning_rows(k)] = outcome.inner[k]
        by_group[fold.test] = at_random[fold.test] = np.nan
        try:
            found = [
                _test_coverage(evidence, k, _balance_groups(by_group, evidence), by_group=True),
                _test_coverage(evidence, k, at_random, by_group=False),
            ]
        except KernwerkError:  # A target has no residual outside this fold.
            continue
        groups = plan.groups[fold.test]
        for group in np.unique(groups):
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A target may be empty.
                cells = [float(np.nanmean(each[groups == group])) for pair in found for each in pair]
            table.append(
                {"group": plan.labels[group], **dict(zip(_COVERAGE_COLUMNS[1:], cells, strict=True))}
            )
    return pd.DataFrame(table, columns=_COVERAGE_COLUMNS)


def _balance_groups(predictions: np.ndarray, evidence: Evidence) -> np.ndarray:
    """No group keeps more predictions than the median group has, so that one large group does not decide."""
    known, groups = np.isfinite(predictions[:, 0]), evidence.plan.groups
    members = [np.flatnonzero(known & (groups == group)) for group in np.unique(groups[known])]
    most = sorted(map(len, members))[len(members) // 2] if members else 0
    kept = np.full_like(predictions, np.nan)
    for own in (evidence.sample(each, most) for each in members):
        kept[own] = predictions[own]
    return kept


def _test_coverage(
    evidence: Evidence, outer: int, held_out: np.ndarray, by_group: bool
) -> tuple[np.ndarray, ...]:
    """For the fold's test rows: 1 or 0 for whether each target is covered, or NaN; and the widths."""
    rows, fold, x = evidence.rows, evidence.plan.outer[outer], evidence.inputs
    known, truth = np.flatnonzero(np.isfinite(held_out[:, 0])), rows.values
    predictions = torch.from_numpy(evidence.outcome.shifted[0, fold.test])
    held = torch.from_numpy(held_out[known])
    with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # The coverage will show it.
        if rows.classification:
            calibration = IntervalCalibration.of(1 - held.gather(1, truth[known, None]))
            sets = calibration.sets(predictions, COVERAGE_LEVEL).double()
            return sets.gather(1, truth[fold.test, None]).numpy(), sets.sum(1).numpy()
        others = np.union1d(fold.train, fold.spare)
        groups, own = (torch.from_numpy(evidence.plan.sets[v]) if by_group else None for v in (others, known))
        # Within a single group, no distance is like that to another group.
        inputs = x[known] if groups is None or len(groups.unique()) > 1 else None
        calibration = IntervalCalibration.of(
            truth[known] - held,
            inputs,
            x[others],
            groups,
            predictions=held,
            training_targets=truth[others],
            held_out_groups=own,
        )
        lower, upper = calibration.bounds(predictions, x[fold.test], COVERAGE_LEVEL)
    values = truth[fold.test]
    covered = ((lower <= values) & (values <= upper)).double().where(~values.isnan(), torch.nan)
    return covered.numpy(), (upper - lower).numpy() / target_units(rows)
