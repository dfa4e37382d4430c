"""From held-out predictions to the tables of a comparison."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk import Encoding, KernwerkWarning
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._compare.folds import FoldPlan
from kernwerk_plugins.shift._compare.outcome import MethodOutcome, row_errors, row_residuals
from kernwerk_plugins.shift._statistics import Interval, dependence, mean_over_groups, paired_interval

if TYPE_CHECKING:
    import pandas as pd

# Limits on the time of the dependence table, which runs a quadratic-time test for each feature.
_ROWS_FOR_DEPENDENCE, _MAX_FEATURES = 800, 100


@dataclass(frozen=True, eq=False)
class Finding:
    """One method's held-out errors. A difference is its error minus the control's."""

    outcome: MethodOutcome
    #: (seeds, rows), in the order of `held_out_rows`.
    errors: np.ndarray
    error: float
    seed_spread: float | None
    difference: Interval
    random_error: float
    #: A row for each group.
    groups: pd.DataFrame

    @property
    def name(self) -> str:
        return self.outcome.method.name

    @property
    def worst(self) -> pd.Series:
        return self.groups.loc[self.groups["error"].idxmax()]


def held_out_rows(rows: TableRows, plan: FoldPlan) -> np.ndarray:
    """The outer folds' test rows, in time order if the table has dates, and otherwise in file order."""
    numbers = np.sort(np.concatenate([fold.test for fold in plan.outer]))
    return numbers if rows.dates is None else numbers[np.argsort(rows.dates[numbers], kind="stable")]


def summarise_outcomes(outcomes: Sequence[MethodOutcome], rows: TableRows, plan: FoldPlan) -> list[Finding]:
    """Summarise each method's errors. The first outcome is the control's."""
    import pandas as pd

    test_rows, own = held_out_rows(rows, plan), plan.random_rows()
    groups = plan.groups[test_rows]
    members = pd.Series(groups).groupby(groups).indices
    fold_of = np.zeros(len(plan.groups), dtype=int)
    for index, fold in enumerate(plan.outer):
        fold_of[fold.test] = index
    control, findings = row_errors(rows, outcomes[0].shifted[:, test_rows], test_rows), []
    for outcome in outcomes:
        errors = row_errors(rows, outcome.shifted[:, test_rows], test_rows)
        residuals = _residuals(rows, outcome.shifted[:, test_rows], test_rows)
        table = [
            {
                "group": plan.labels[group],
                "rows": len(at),
                "error": errors[:, at].mean(),
                **_bias_and_spread(residuals[:, at]),
                "seed_spread": _deviation(errors[:, at].mean(1)),
                **_columns(paired_interval(errors[:, at], control[:, at], groups[at], outcome.method.random)),
                "setting": outcome.settings[fold_of[test_rows[at[0]]]],
            }
            for group, at in members.items()
        ]
        by_seed = np.array([mean_over_groups(each, groups) for each in errors])
        random_error = mean_over_groups(row_errors(rows, outcome.random[own], own), plan.groups[own])
        difference = paired_interval(errors, control, groups, outcome.method.random)
        spread = _deviation(by_seed)
        findings.append(
            Finding(
                outcome, errors, float(by_seed.mean()), spread, difference, random_error, pd.DataFrame(table)
            )
        )
    return findings


def comparison_table(findings: Sequence[Finding]) -> pd.DataFrame:
    """For each method: the mean over the groups, its worst group, and then every group."""
    import pandas as pd

    parts = []
    for found in findings:
        mean = {
            "rows": found.groups["rows"].sum(),
            "error": found.error,
            # Root mean squares, so that biases of either sign do not cancel.
            **{name: np.sqrt((found.groups[name] ** 2).mean()) for name in ("bias", "spread")},
            "seed_spread": found.seed_spread,
            **_columns(found.difference),
            "setting": found.outcome.final_setting,
            "random_cv_error": found.random_error,
            "gap_to_random_cv": found.error - found.random_error,
        }
        scoped = [
            ("mean", mean),
            ("worst", found.worst),
            *(("group", row) for _, row in found.groups.iterrows()),
        ]
        parts += [{"method": found.name, "scope": scope, "group": None, **row} for scope, row in scoped]
    return pd.DataFrame(parts)


def dependence_table(findings: Sequence[Finding], rows: TableRows, plan: FoldPlan) -> pd.DataFrame:
    """How strongly the held-out residuals of each of these methods depend on each feature."""
    import pandas as pd
    from scipy.stats import false_discovery_control

    test_rows = held_out_rows(rows, plan)
    test_rows = test_rows[np.argsort(plan.groups[test_rows], kind="stable")]
    sample = test_rows[
        np.linspace(0, len(test_rows) - 1, min(len(test_rows), _ROWS_FOR_DEPENDENCE)).astype(int)
    ]
    frame = rows.frame.iloc[sample, :_MAX_FEATURES]
    encoding = Encoding.of(frame, [name for name in rows.categorical if name in frame])
    inputs, table = encoding.apply(frame, warn=False).numpy(), list[dict[str, Any]]()
    for found in findings if len(sample) >= 10 else ():
        residuals = np.nan_to_num(row_residuals(rows, found.outcome.shifted[0, sample], sample))
        with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # A rare level is no fault.
            tests = [dependence(inputs[:, at], residuals) for at in encoding.spans.values()]
        q_values = false_discovery_control([p_value for _, p_value in tests]) if tests else []
        table += [
            {"method": found.name, "feature": name, "dependence": strength, "p_value": p, "q_value": q}
            for name, (strength, p), q in zip(encoding.columns, tests, q_values, strict=True)
        ]
    types = {"method": str, "feature": str, "dependence": float, "p_value": float, "q_value": float}
    return pd.DataFrame(table, columns=list(types)).astype(types)


def _residuals(rows: TableRows, predictions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Target minus prediction. For classes: 1 if correct or else 0, minus the top probability."""
    truth = rows.values.numpy()[numbers]
    if rows.classification:
        return ((predictions.argmax(-1) == truth) - predictions.max(-1))[..., None]
    return row_residuals(rows, predictions, numbers)


def _bias_and_spread(residuals: np.ndarray) -> dict[str, float]:
    """From (seeds, rows, outputs). For one numeric target, error = bias² + spread²."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A target may be empty here.
        biases, variances = np.nanmean(residuals, axis=(0, 1)), np.nanvar(residuals, axis=(0, 1))
    bias = biases[0] if len(biases) == 1 else np.sqrt(np.nanmean(biases**2))
    return {"bias": float(bias), "spread": float(np.sqrt(np.nanmean(variances)))}


def _deviation(by_seed: np.ndarray) -> float | None:
    return float(by_seed.std(ddof=1)) if len(by_seed) > 1 else None


def _columns(interval: Interval) -> dict[str, float]:
    return dict(zip(("difference", "difference_low", "difference_high"), interval, strict=True))
