"""All that a comparison has found out about its recommended method."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from kernwerk_plugins.shift._compare.folds import Fold
from kernwerk_plugins.shift._compare.outcome import row_errors
from kernwerk_plugins.shift._diagnosis.attribution import rise_table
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

    @classmethod
    def of(
        cls,
        findings: Sequence[Finding],
        choice: Finding,
        evidence: Evidence,
        refit: Callable[[dict[int, Fold]], dict[int, np.ndarray]],
        new_rows: NewRows | None,
    ) -> Diagnosis:
        """All ranks make this call, as they share the fits of `refit`."""
        rows, plan = evidence.rows, evidence.plan
        is_single = not rows.classification and len(rows.outputs) == 1
        unit = "error rate" if rows.classification else "mean squared error"
        unit += " over each target's variance" * (not rows.classification and not is_single)
        examined = [f for f in findings if f is choice or f is findings[0] or f.outcome.method.uses_hsic]
        test_rows = held_out_rows(rows, plan)
        return cls(
            findings,
            choice,
            unit,
            rows.classification,
            is_single,
            plan.groups[test_rows],
            _constant_errors(evidence, test_rows),
            comparison_table(findings),
            dependence_table(examined, rows, plan),
            coverage_table(evidence),
            rise_table(evidence, refit),
            movement_table(evidence),
            labelling_table(evidence),
            new_rows,
        )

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
        if new := self.new_rows:
            values = {"rows": new.count, "outside_range": new.outside, "effective_rows": new.effective_rows}
            metrics |= {f"unlabelled/{key}": value for key, value in values.items()}
        return metrics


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
