"""All that a comparison has found out about its recommended method."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kernwerk import Predictor
from kernwerk_plugins.shift._compare.outcome import row_errors
from kernwerk_plugins.shift._compare.trials import Evaluator
from kernwerk_plugins.shift._diagnosis.attribution import rise_table
from kernwerk_plugins.shift._diagnosis.choice import has_clear_gain
from kernwerk_plugins.shift._diagnosis.coverage import coverage_table
from kernwerk_plugins.shift._diagnosis.evidence import Evidence
from kernwerk_plugins.shift._diagnosis.findings import (
    Finding,
    comparison_table,
    dependence_table,
    held_out_rows,
)
from kernwerk_plugins.shift._diagnosis.labelling import changes_by_count, labelling_table
from kernwerk_plugins.shift._diagnosis.movement import movement_table
from kernwerk_plugins.shift._diagnosis.unlabelled import NewRows
from kernwerk_plugins.shift._statistics import mean_over_groups

if TYPE_CHECKING:
    import pandas as pd

#: Each is a field of a diagnosis, and a CSV file of the run.
TABLES = ("comparison", "dependence", "coverage", "rise", "movement", "labelling")


@dataclass(frozen=True)
class Diagnosis:
    #: The control's comes first.
    findings: Sequence[Finding]
    choice: Finding
    #: What an error is, in words, and whether a bias is in the units of one numeric target.
    unit: str
    classification: bool
    has_one_target: bool
    #: For the rows of `held_out_rows`: their groups, and their errors under a constant prediction.
    groups: np.ndarray
    constant_errors: np.ndarray
    comparison: pd.DataFrame
    dependence: pd.DataFrame
    coverage: pd.DataFrame
    rise: pd.DataFrame
    movement: pd.DataFrame
    labelling: pd.DataFrame
    new_rows: NewRows | None

    @property
    def constant_error(self) -> float:
        return mean_over_groups(self.constant_errors, self.groups)

    def metrics(self) -> dict[str, float]:
        metrics = {"compare/guess_error": self.constant_error}
        for name, found in [*((found.name, found) for found in self.findings), ("recommended", self.choice)]:
            values = {
                "error": found.error,
                "worst_group_error": found.worst["error"],
                "difference": found.difference.value,
                "random_cv_error": found.random_error,
            }
            metrics |= {f"{name}/{key}": float(value) for key, value in values.items()}
            metrics |= {f"stack/weight/{each.method.name}": float(w[-1]) for each, w in found.outcome.members}
        means = self.coverage.drop(columns="group").mean().dropna()
        metrics |= {f"recommended/{key}": float(value) for key, value in means.items()}
        changes = changes_by_count(self.labelling)
        metrics |= {f"recommended/change_with_{count}_labelled": value for count, value in changes.items()}
        if self.new_rows is not None:
            new = self.new_rows
            values = {"rows": new.count, "outside_range": new.outside, "effective_rows": new.effective_rows}
            metrics |= {f"unlabelled/{key}": value for key, value in values.items()}
        tried = [found for found in self.findings if found.outcome.method.uses_hsic]
        if tried:
            metrics["compare/hsic_helped"] = int(
                any(has_clear_gain(found, self.findings[0]) for found in tried)
            )
        return metrics


def diagnose(
    findings: Sequence[Finding],
    choice: Finding,
    evidence: Evidence,
    evaluator: Evaluator,
    predictor: Predictor,
    weights: np.ndarray | None,
) -> Diagnosis:
    """Make the tables of a comparison. All ranks make this call, as they share the fits that explain a rise.

    `predictor` is the final model, and `weights` are the importance weights if there are unlabelled rows.
    """
    rows, plan, new_rows = evidence.rows, evidence.plan, None
    if weights is not None:
        is_outside = predictor.outside_range(rows.unlabelled).any(axis=1)
        new_rows = NewRows(len(is_outside), int(is_outside.sum()), weights)
    has_one_target = not rows.classification and len(rows.outputs) == 1
    if rows.classification:
        unit = "error rate"
    else:
        unit = "mean squared error" if has_one_target else "mean squared error over each target's variance"
    examined = [f for f in findings if f is choice or f is findings[0] or f.outcome.method.uses_hsic]
    test_rows = held_out_rows(rows, plan)
    return Diagnosis(
        findings=findings,
        choice=choice,
        unit=unit,
        classification=rows.classification,
        has_one_target=has_one_target,
        groups=plan.groups[test_rows],
        constant_errors=_constant_errors(evidence, test_rows),
        comparison=comparison_table(findings),
        dependence=dependence_table(examined, rows, plan),
        coverage=coverage_table(evidence),
        rise=rise_table(evidence, evaluator),
        movement=movement_table(evidence),
        labelling=labelling_table(evidence),
        new_rows=new_rows,
    )


def _constant_errors(evidence: Evidence, test_rows: np.ndarray) -> np.ndarray:
    """Each row's error when the training mean, or the most common class, is always predicted."""
    rows = evidence.rows
    outputs, values = len(rows.outputs), rows.values.numpy()
    predictions = np.full((len(values), outputs), np.nan)
    for fold in evidence.plan.outer:
        seen = values[fold.train]
        predictions[fold.test] = (
            np.bincount(seen, minlength=outputs) if rows.classification else np.nanmean(seen, 0)
        )
    return row_errors(rows, predictions[test_rows], test_rows)
