"""From held-out predictions to each method's errors, the recommendation, and the tables that compare them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk import Encoding, KernwerkWarning, Ranks
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._evaluation import MethodOutcome, row_errors, row_residuals
from kernwerk_plugins.shift._plan import FoldPlan
from kernwerk_plugins.shift._rows import Rows
from kernwerk_plugins.shift._statistics import Interval, dependence, mean_over_groups, paired_interval

if TYPE_CHECKING:
    import pandas as pd


# Limits on the time of the dependence table, which runs a quadratic-time test for each feature.
_ROWS_FOR_DEPENDENCE, _MAX_FEATURES = 800, 100

#: A smaller relative gain does not count, even if it is significant.
MIN_GAIN = 0.01


@dataclass(frozen=True, eq=False)
class Finding:
    """One method's held-out errors. A difference is its error minus the control's."""

    outcome: MethodOutcome
    #: (seeds, rows) in the order of `held_out_rows`, and each of those rows' group.
    errors: np.ndarray
    row_groups: np.ndarray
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


def summarise_outcomes(outcomes: Sequence[MethodOutcome], rows: Rows, plan: FoldPlan) -> list[Finding]:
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
                "seeds": len(errors),
                "seed_spread": _deviation(errors[:, at].mean(1)),
                **_columns(paired_interval(errors[:, at], control[:, at], groups[at], outcome.method.random)),
                "setting": outcome.settings[fold_of[test_rows[at[0]]]],
            }
            for group, at in members.items()
        ]
        by_seed = np.array([mean_over_groups(each, groups) for each in errors])
        random_error = mean_over_groups(row_errors(rows, outcome.random[own], own), plan.groups[own])
        difference = paired_interval(errors, control, groups, outcome.method.random)
        error, spread = float(by_seed.mean()), _deviation(by_seed)
        findings.append(
            Finding(outcome, errors, groups, error, spread, difference, random_error, pd.DataFrame(table))
        )
    return findings


def held_out_rows(rows: Rows, plan: FoldPlan) -> np.ndarray:
    """The outer folds' test rows, in time order if the table has dates, and otherwise in file order."""
    return in_time_order(rows, np.sort(np.concatenate([fold.test for fold in plan.outer])))


def in_time_order(rows: Rows, numbers: np.ndarray) -> np.ndarray:
    return numbers if rows.dates is None else numbers[np.argsort(rows.dates[numbers], kind="stable")]


def _residuals(rows: Rows, predictions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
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


def recommend(findings: Sequence[Finding]) -> Finding:
    """The lowest error or a stack as good, never above the control. HSIC and weights need a gain."""

    def is_eligible(found: Finding) -> bool:
        method = found.outcome.method
        if method.is_weighted:
            return weights_help(found, findings)
        parts = found.outcome.parts()
        if found.outcome.members and len(parts) == 1:
            # Only the offset can set such a stack apart from its method.
            alone = next(each for each in findings if each.name == parts[0][0].name)
            return parts[0][0].is_centred and found.error < (1 - MIN_GAIN) * alone.error
        return not method.uses_hsic or has_gain(found, findings[0])

    best = min(filter(is_eligible, findings), key=lambda found: found.error)
    stacks = (found for found in findings if len(found.outcome.parts()) > 1)
    return next((each for each in stacks if each.error < findings[0].error and _ties(each, best)), best)


def _ties(stack: Finding, best: Finding) -> bool:
    """The best of many in a few groups is often only the luckiest, and a mean of methods then does better."""
    leads = stack.groups["error"] - best.groups["error"]
    return len(leads) > 1 and bool(leads.mean() < leads.sem())


def has_gain(found: Finding, control: Finding) -> bool:
    """Whether it has a gain that is large enough, and not the warm start's."""
    return found.error < (1 - MIN_GAIN) * control.error and found.outcome.fallbacks <= 0.5


def has_clear_gain(found: Finding, control: Finding) -> bool:
    """Whether that gain is also significant, and found in most groups."""
    return (
        has_gain(found, control) and found.difference.sign < 0 and 2 * count_wins(found) > len(found.groups)
    )


def count_wins(found: Finding) -> int:
    return int((found.groups["difference"] < 0).sum())


def weights_help(found: Finding, findings: Sequence[Finding]) -> bool:
    """As `has_clear_gain`, against the same method without weights. That may have been left out."""
    plain = next((each for each in findings if each.name == found.outcome.method.unweighted_name), None)
    if plain is None:
        return False
    wins = (found.groups["error"] < plain.groups["error"]).sum()
    is_clear = paired_interval(found.errors, plain.errors, found.row_groups).sign < 0
    return bool(is_clear and found.error < (1 - MIN_GAIN) * plain.error and 2 * wins > len(found.groups))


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
            "seeds": len(found.errors),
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


def dependence_table(findings: Sequence[Finding], rows: Rows, plan: FoldPlan, ranks: Ranks) -> pd.DataFrame:
    """How strongly the held-out residuals of each of these methods depend on each feature."""
    import pandas as pd
    from scipy.stats import false_discovery_control

    types = {"method": str, "feature": str, "dependence": float, "p_value": float, "q_value": float}
    if not isinstance(rows, TableRows):
        return pd.DataFrame(columns=list(types)).astype(types)
    test_rows = held_out_rows(rows, plan)
    test_rows = test_rows[np.argsort(plan.groups[test_rows], kind="stable")]
    sample = test_rows[
        np.linspace(0, len(test_rows) - 1, min(len(test_rows), _ROWS_FOR_DEPENDENCE)).astype(int)
    ]
    frame = rows.frame.iloc[sample, :_MAX_FEATURES]
    encoding = Encoding.of(frame, [name for name in rows.categorical if name in frame])
    inputs, table = encoding.apply(frame, warn=False).numpy(), list[dict[str, Any]]()
    columns = [inputs[:, span] for span in encoding.spans.values()]
    for found in findings if len(sample) >= 10 else ():
        residuals = np.nan_to_num(row_residuals(rows, found.outcome.shifted[0, sample], sample))
        with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # A rare level is no fault.
            tests = ranks.map(partial(dependence, residuals=residuals), columns)
        q_values = false_discovery_control([p_value for _, p_value in tests]) if tests else []
        table += [
            {"method": found.name, "feature": name, "dependence": strength, "p_value": p, "q_value": q}
            for name, (strength, p), q in zip(encoding.columns, tests, q_values, strict=True)
        ]
    return pd.DataFrame(table, columns=list(types)).astype(types)
