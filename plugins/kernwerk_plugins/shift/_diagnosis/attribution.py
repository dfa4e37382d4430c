"""Splits a rise of the error into a constant offset, a change in the inputs, and one in their relation."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from kernwerk_plugins.shift._compare.folds import Fold
from kernwerk_plugins.shift._compare.outcome import row_errors, row_residuals
from kernwerk_plugins.shift._compare.trials import Evaluator
from kernwerk_plugins.shift._diagnosis.evidence import Evidence
from kernwerk_plugins.shift._features import domain_probabilities, drop_elapsed_time
from kernwerk_plugins.shift._statistics import LEVEL, group_weights, jackknife_margins, mean_over_groups
from kernwerk_plugins.shift._weighting import effective_rows

if TYPE_CHECKING:
    import pandas as pd

#: The ratio of held-out to random cross-validation error from which a shift is said to matter.
NOTABLE_RISE = 1.1
KINDS = ("offset", "inputs", "relation")
#: The cause of a rise whose inputs are too unlike the training rows to be split.
EXTRAPOLATION = "extrapolation or target"
# The share of the training rows that shows the error without a shift, and limits on both samples.
_SOURCE_FRACTION, _MIN_RISE_ROWS, _MAX_RISE_ROWS = 0.25, 10, 2000
# With less in common, or with fewer effective rows, the samples cannot be compared on shared inputs.
_MIN_OVERLAP, _MIN_SHARED_ROWS = 0.1, 10


class Rise(NamedTuple):
    """The three parts sum to the mean squared residual of the new rows, less that of the old."""

    offset: float
    inputs: float
    relation: float
    #: From 0, if the inputs tell the samples apart, to 1. Where it is too low, `is_separable` is false.
    overlap: float
    is_separable: bool
    #: What chance could give: for the whole rise, and then for each part.
    margins: list[float]

    @property
    def causes(self) -> list[str]:
        """The parts that exceed their margins, with the largest first."""
        parts = dict(zip(KINDS, self[:3], strict=True))
        if not self.is_separable:
            return [EXTRAPOLATION] if sum(parts.values()) > self.margins[0] else []
        clear = (kind for kind, margin in zip(KINDS, self.margins[1:], strict=True) if parts[kind] > margin)
        return sorted(clear, key=lambda kind: -parts[kind])


def split_rise(
    old_inputs: Tensor,
    old: np.ndarray,
    new_inputs: Tensor,
    new: np.ndarray,
    groups: np.ndarray | None = None,
    level: float = LEVEL,
) -> Rise:
    """Split a rise of the error into a constant offset, a change in the inputs, and one in their relation.

    As in Cai, Namkoong and Yadlowsky (2023), both samples are weighted towards the inputs that they share.
    What the error differs by there is no change of the inputs. Of that, the squared mean residual is the
    offset.

    `old` and `new` are one model's held-out (rows, outputs) residuals, in time order, or NaN. The old rows'
    `groups` count alike.
    """
    groups = np.zeros(len(old), int) if groups is None else groups
    even = len(old) * group_weights(groups)
    of_old, of_new = domain_probabilities(old_inputs, new_inputs, even)
    weights = even * of_old, 1 - of_new
    overlap = min(float(weights[0].mean() + weights[1].mean()), 1.0)
    is_separable = overlap >= _MIN_OVERLAP and min(map(effective_rows, weights)) >= _MIN_SHARED_ROWS
    shared = weights if is_separable else (even, np.ones(len(new)))

    def measure(in_old: np.ndarray | float, in_new: np.ndarray) -> np.ndarray:
        """The rise, the change in the size of the bias, and the parts of the inputs and of the relation."""
        rise = (_moments(new, in_new) - _moments(old, even * in_old)).sum()
        before, after = _moments(old, shared[0] * in_old), _moments(new, shared[1] * in_new)
        relation = (after[1] - before[1]) * is_separable
        inputs = rise - (after[0] - before[0]) - relation
        return np.array([rise, after[0] ** 0.5 - before[0] ** 0.5, inputs, relation])

    _, bias, inputs, relation = measure(1, np.ones(len(new)))
    margins = jackknife_margins(measure, [(old, groups), (new, np.zeros(len(new), int))], level)
    # a² − b² = (a − b)(a + b), and only the first factor says whether the offset has grown.
    factor = _moments(old, shared[0])[0] ** 0.5 + _moments(new, shared[1])[0] ** 0.5
    offset, margins[1] = bias * factor, margins[1] * factor
    return Rise(offset, inputs, relation, overlap, is_separable, margins)


def _moments(residuals: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The squared mean and the variance, each averaged over the outputs."""
    shares = weights[:, None] * np.isfinite(residuals)
    shares, values = shares / np.maximum(shares.sum(0), 1e-300), np.nan_to_num(residuals)
    means = (shares * values).sum(0)
    return np.array([np.mean(means**2), (shares * (values - means) ** 2).sum(0).mean()])


def rise_table(evidence: Evidence, evaluator: Evaluator) -> pd.DataFrame:
    """A row for each outer fold whose error rose, with the largest rise first.

    One model must predict both samples. So a fold without spare rows is fitted again, without some others.
    """
    import pandas as pd

    rows, plan, outcome, table = evidence.rows, evidence.plan, evidence.outcome, []
    folds, source_sizes, without_refit = {}, {}, {}
    for k, fold in enumerate(plan.outer):
        source = known = fold.spare
        if plan.random:
            source = evidence.sample(fold.train, min(int(_SOURCE_FRACTION * len(fold.train)), _MAX_RISE_ROWS))
            known = fold.train[np.isfinite(outcome.random[fold.train, 0])]
        if min(len(source), len(fold.test), len(known)) < _MIN_RISE_ROWS:
            continue
        error = row_errors(rows, outcome.shifted[:, fold.test], fold.test).mean()
        usual = mean_over_groups(row_errors(rows, outcome.random[known], known), plan.groups[known])
        if error > NOTABLE_RISE * usual:
            source, new = map(evidence.in_time_order, (source, evidence.sample(fold.test, _MAX_RISE_ROWS)))
            folds[k], source_sizes[k] = (
                Fold(np.setdiff1d(fold.train, source), np.r_[source, new]),
                len(source),
            )
            without_refit[k] = np.r_[outcome.random[source], outcome.shifted[0, new]]
    level = 1 - (1 - LEVEL) / len(plan.outer)  # One of several groups is always the worst.
    by_fold = evaluator.refit_and_predict(outcome, folds) if plan.random else without_refit
    for k, predictions in by_fold.items():
        numbers, cut = folds[k].test, source_sizes[k]
        residuals = row_residuals(rows, predictions, numbers)
        x = drop_elapsed_time(evidence.inputs[numbers], evidence.encoding)
        groups = plan.groups[numbers[:cut]]
        rise = split_rise(x[:cut], residuals[:cut], x[cut:], residuals[cut:], groups, level)
        total = rise.offset + rise.inputs + rise.relation
        if total > 0:
            without = _moments(residuals[:cut], group_weights(groups)).sum()
            table.append([plan.name(k), without, total, *rise[:5], *rise.margins, ", ".join(rise.causes)])
    margins = [f"{name}_margin" for name in ("rise", *KINDS)]
    columns = ["group", "error_without_shift", "rise", *KINDS, "overlap", "separable", *margins, "cause"]
    return pd.DataFrame(table, columns=columns).sort_values("rise", ascending=False, ignore_index=True)
