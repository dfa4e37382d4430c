"""A method's held-out predictions, and their errors."""

from dataclasses import dataclass, field

import numpy as np

from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._compare.folds import FoldPlan
from kernwerk_plugins.shift._compare.methods import Method

# With fewer, a test file alone is too little to weigh methods or to calibrate on.
_ENOUGH_TEST_ROWS = 100


@dataclass(frozen=True)
class MethodOutcome:
    """One method's predictions for rows that it was not trained on. Other rows are NaN."""

    method: Method
    #: (seeds, rows, outputs) with groups held out, and (rows, outputs) under random cross-validation.
    shifted: np.ndarray
    random: np.ndarray
    #: The setting of each outer fold, and the one that did best over all inner folds.
    settings: list[str]
    final_setting: str
    #: The fraction of the outer folds' fits that fell back to their squared-error warm start.
    fallbacks: float = 0.0
    #: For each outer fold, the predictions of its setting for its `FoldPlan.tuning_rows`.
    inner: list[np.ndarray] = field(default_factory=list)
    #: Of a stack: each method, and its weight in each outer fold and last in the final model.
    members: list[tuple["MethodOutcome", np.ndarray]] = field(default_factory=list)

    def parts(self, fold: int = -1) -> list[tuple[Method, str, float]]:
        """The fits that make up the model of an outer fold, or the final one: method, setting and weight."""
        members = self.members or [(self, np.ones(len(self.settings) + 1))]
        return [
            (each.method, [*each.settings, each.final_setting][fold], float(weights[fold]))
            for each, weights in members
            if weights[fold] > 0
        ]

    def held_out(self, plan: FoldPlan) -> np.ndarray:
        """(rows, outputs), for fitting the final model's weights and intervals. Each row is from one fit."""
        found = self.shifted[0].copy()
        is_test_file = len(plan.outer) == 1
        if (
            is_test_file
            and self.inner
            and (len(plan.inner) > 1 or len(plan.outer[0].test) < _ENOUGH_TEST_ROWS)
        ):
            found[plan.tuning_rows(0)] = self.inner[0]
        return found


def target_units(rows: TableRows, among: np.ndarray | slice = slice(None)) -> np.ndarray | float:
    """The scale of each target. With several, the one with the largest values would otherwise dominate."""
    if rows.classification or len(rows.outputs) == 1:
        return 1.0
    deviations = np.nanstd(rows.values.numpy()[among], axis=0)
    return np.where(deviations > 0, deviations, 1)


def row_residuals(
    rows: TableRows,
    predictions: np.ndarray,
    numbers: np.ndarray,
    units_among: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """(..., rows, outputs): the targets less the predictions. Classes are one-hot, less the probabilities."""
    truth = rows.values.numpy()[numbers]
    truth = np.eye(len(rows.outputs))[truth] if rows.classification else truth
    return (truth - predictions) / target_units(rows, units_among)


def row_errors(
    rows: TableRows,
    predictions: np.ndarray,
    numbers: np.ndarray,
    units_among: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """The squared error averaged over the targets, or 1 for a wrong class."""
    if rows.classification:
        return (predictions.argmax(-1) != rows.values.numpy()[numbers]).astype(float)
    return np.nanmean(row_residuals(rows, predictions, numbers, units_among) ** 2, axis=-1)
