"""The diagnosis of the recommended method.

It says how its intervals fare in held-out groups, why its error rose, which columns moved, and what a few
labelled rows of a new group would gain. Causes and columns are found only for a table.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from kernwerk import (
    MIN_STORED_ROWS,
    Calibration,
    Correction,
    Encoding,
    IntervalCalibration,
    KernwerkError,
    KernwerkWarning,
    Predictor,
    Ranks,
    Scaler,
)
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._evaluation import (
    Evaluator,
    MethodOutcome,
    row_errors,
    row_residuals,
    target_units,
)
from kernwerk_plugins.shift._findings import (
    Finding,
    comparison_table,
    dependence_table,
    has_clear_gain,
    held_out_rows,
    in_time_order,
)
from kernwerk_plugins.shift._plan import Fold, FoldPlan, sample
from kernwerk_plugins.shift._rows import Rows, select
from kernwerk_plugins.shift._statistics import (
    LEVEL,
    group_weights,
    jackknife_margins,
    mean_over_groups,
    two_sample_test,
)
from kernwerk_plugins.shift._weighting import (
    NewRows,
    domain_probabilities,
    drop_elapsed_time,
    effective_rows,
    kernel_features,
)

if TYPE_CHECKING:
    import pandas as pd


#: Each is a field of a diagnosis, and a CSV file of the run.
TABLES = ("comparison", "dependence", "coverage", "rise", "movement", "labelling")

#: The level at which coverage is reported.
COVERAGE_LEVEL = 0.9
_COVERAGE_COLUMNS = ["group", "coverage", "width", "random_coverage", "random_width"]

#: The ratio of held-out to random cross-validation error from which a shift is said to matter.
NOTABLE_RISE = 1.1
KINDS = ("offset", "inputs", "relation")
_MARGINS = [f"{name}_margin" for name in ("rise", *KINDS)]
_RISE_COLUMNS = ["group", "error_without_shift", "rise", *KINDS, "overlap", "separable", *_MARGINS, "cause"]
#: The cause of a rise whose inputs are too unlike the training rows to be split.
EXTRAPOLATION = "extrapolation or target"
# The share of the training rows that shows the error without a shift, and limits on both samples.
_SOURCE_FRACTION, _MIN_RISE_ROWS, _MAX_RISE_ROWS = 0.25, 10, 2000
# With less in common, or with fewer effective rows, the samples cannot be compared on shared inputs.
_MIN_OVERLAP, _MIN_SHARED_ROWS = 0.1, 10

#: What the rows of a test file without targets are called.
UNLABELLED = "the new rows"
# A Gaussian kernel on one column has a low rank.
_COLUMN_RANK = 12
# From this change in the share of empty cells, that is reported in place of the mean.
_NOTABLE_GAPS = 0.2
_MOVEMENT_COLUMNS = {
    "group": str,
    "feature": str,
    "level": object,
    "before": float,
    "after": float,
    **dict.fromkeys(["deviations", "mmd", "p_value", "q_value"], float),
}

_LABELLED_ROWS = (5, 20, 100)
# Limits on the time: draws for each group, groups, and rows on which each draw is evaluated.
_DRAWS, _MAX_GROUPS, _MAX_TEST_ROWS = 10, 12, 1000
_MIN_TEST_ROWS = 10


def diagnose(
    findings: Sequence[Finding],
    choice: Finding,
    evidence: Evidence,
    evaluator: Evaluator,
    predictor: Predictor,
    weights: np.ndarray | None,
) -> Diagnosis:
    """Make the tables of a comparison. All ranks make this call, and share the work.

    `predictor` is the final model, and `weights` are the importance weights if there are unlabelled rows.
    """
    rows, plan, new_rows = evidence.rows, evidence.plan, None
    if weights is not None:
        is_outside = predictor.outside_range(rows.unlabelled).any(axis=1)
        new_rows = NewRows(len(is_outside), int(is_outside.sum()), weights)
    examined = [f for f in findings if f is choice or f is findings[0] or f.outcome.method.uses_hsic]
    return Diagnosis(
        findings=findings,
        choice=choice,
        rows=rows,
        constant_errors=_constant_errors(rows, plan),
        comparison=comparison_table(findings),
        dependence=dependence_table(examined, rows, plan, evidence.ranks),
        coverage=_coverage_table(evidence),
        rise=_rise_table(evidence, evaluator),
        movement=_movement_table(evidence),
        labelling=_labelling_table(evidence),
        new_rows=new_rows,
    )


@dataclass(frozen=True)
class Evidence:
    rows: Rows
    plan: FoldPlan
    outcome: MethodOutcome
    #: Of all rows of a table. It serves only to compare inputs, so no target leaks through it.
    encoding: Encoding | None
    seed: int
    #: They divide the tables' rows.
    ranks: Ranks

    @cached_property
    def _inputs(self) -> Tensor | None:
        rows = self.rows
        if isinstance(rows, TableRows):
            assert self.encoding is not None
            encoded = self.encoding.apply(rows.frame, warn=False)
        elif rows.given.shape.is_flat and not rows.classification:  # Intervals widen with the distance.
            encoded = torch.cat(
                [each.load().inputs for each in (rows.given.train, rows.given.target) if each]
            )
        else:
            return None
        return Scaler.of(encoded).apply(encoded, torch.float64)

    def inputs(self, numbers: np.ndarray) -> Tensor | None:
        """(rows, d), encoded and standardised. Images and the like have none."""
        return None if self._inputs is None else self._inputs[numbers]

    @cached_property
    def target_scaler(self) -> Scaler:
        return Scaler.of(self.rows.values)

    def sample(self, numbers: np.ndarray, most: int) -> np.ndarray:
        return sample(numbers, most, self.seed)


@dataclass(frozen=True)
class Diagnosis:
    #: The control's comes first.
    findings: Sequence[Finding]
    choice: Finding
    rows: Rows
    #: For the rows of `held_out_rows`, under a constant prediction.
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
        return mean_over_groups(self.constant_errors, self.choice.row_groups)

    @property
    def unit(self) -> str:
        """What an error is, in words."""
        if self.rows.classification:
            return "error rate"
        return (
            "mean squared error"
            if len(self.rows.outputs) == 1
            else "mean squared error over each target's variance"
        )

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


def _constant_errors(rows: Rows, plan: FoldPlan) -> np.ndarray:
    """Each row's error when the training mean, or the most common class, is always predicted."""
    outputs, values, test_rows = len(rows.outputs), rows.values.numpy(), held_out_rows(rows, plan)
    predictions = np.full((len(values), outputs), np.nan)
    for fold in plan.outer:
        seen = values[fold.train]
        predictions[fold.test] = (
            np.bincount(seen, minlength=outputs) if rows.classification else np.nanmean(seen, 0)
        )
    return row_errors(rows, predictions[test_rows], test_rows)


def calibrate(predictor: Predictor, evidence: Evidence) -> None:
    rows, plan = evidence.rows, evidence.plan
    held_out = _balance_groups(evidence.outcome.held_out(plan), evidence)
    targets = (
        np.asarray(rows.outputs, object)[rows.values.numpy()] if rows.classification else rows.values.numpy()
    )
    numbers, sets = np.arange(len(targets)), cast(np.ndarray | None, plan.sets)
    if not isinstance(rows, TableRows) and rows.own < len(targets):  # The model has not seen the test set.
        numbers, sets, held_out = numbers[rows.own :], None, evidence.outcome.shifted[0]
    with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # The rows have had theirs.
        predictor.calibrate(select(rows, numbers), targets[numbers], held_out[numbers], sets)


def _coverage_table(evidence: Evidence) -> pd.DataFrame:
    """For each group, from the residuals of other rows only. For classes, a width is a set's size."""
    import pandas as pd

    by_fold = evidence.ranks.map(partial(_coverage_rows, evidence), range(len(evidence.plan.outer)))
    return pd.DataFrame([row for rows in by_fold for row in rows], columns=_COVERAGE_COLUMNS)


def _coverage_rows(evidence: Evidence, outer: int) -> list[list[Any]]:
    plan, outcome, fold = evidence.plan, evidence.outcome, evidence.plan.outer[outer]
    by_group, at_random = outcome.shifted[0].copy(), outcome.random.copy()
    if len(plan.outer) == 1:
        by_group[plan.tuning_rows(outer)] = outcome.inner[outer]
    by_group[fold.test] = at_random[fold.test] = np.nan
    try:
        found = [
            *_test_coverage(evidence, outer, _balance_groups(by_group, evidence), by_group=True),
            *_test_coverage(evidence, outer, at_random, by_group=False),
        ]
    except KernwerkError:  # A target has no residual outside this fold.
        return []
    groups = plan.groups[fold.test]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A target may be empty.
        return [
            [plan.labels[group], *(float(np.nanmean(each[groups == group])) for each in found)]
            for group in np.unique(groups)
        ]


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
        inputs = x(known) if groups is None or len(groups.unique()) > 1 else None
        calibration = IntervalCalibration.of(
            truth[known] - held,
            inputs,
            x(others),
            groups,
            predictions=held,
            training_targets=truth[others],
            held_out_groups=own,
        )
        lower, upper = calibration.bounds(predictions, x(fold.test), COVERAGE_LEVEL)
    values = truth[fold.test]
    covered = ((lower <= values) & (values <= upper)).double().where(~values.isnan(), torch.nan)
    return covered.numpy(), (upper - lower).numpy() / target_units(rows)


def _rise_table(evidence: Evidence, evaluator: Evaluator) -> pd.DataFrame:
    """A row for each outer fold whose error rose, with the largest rise first.

    One model must predict both samples. So a fold without spare rows is fitted again, without some others.
    """
    import pandas as pd

    if not isinstance(evidence.rows, TableRows) or evidence.encoding is None:
        return pd.DataFrame(columns=_RISE_COLUMNS)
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
            source = in_time_order(rows, source)
            new = in_time_order(rows, evidence.sample(fold.test, _MAX_RISE_ROWS))
            folds[k] = Fold(np.setdiff1d(fold.train, source), np.r_[source, new])
            source_sizes[k] = len(source)
            without_refit[k] = np.r_[outcome.random[source], outcome.shifted[0, new]]
    level = 1 - (1 - LEVEL) / len(plan.outer)  # One of several groups is always the worst.
    by_fold = evaluator.refit_and_predict(outcome, folds) if plan.random else without_refit
    for k, predictions in by_fold.items():
        numbers, cut = folds[k].test, source_sizes[k]
        residuals = row_residuals(rows, predictions, numbers)
        x = drop_elapsed_time(cast(Tensor, evidence.inputs(numbers)), evidence.encoding)
        groups = plan.groups[numbers[:cut]]
        rise = split_rise(x[:cut], residuals[:cut], x[cut:], residuals[cut:], groups, level)
        total = rise.offset + rise.inputs + rise.relation
        if total > 0:
            without = _moments(residuals[:cut], group_weights(groups)).sum()
            table.append([plan.name(k), without, total, *rise[:5], *rise.margins, ", ".join(rise.causes)])
    return pd.DataFrame(table, columns=_RISE_COLUMNS).sort_values("rise", ascending=False, ignore_index=True)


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


def _movement_table(evidence: Evidence) -> pd.DataFrame:
    """For each outer fold, and for unlabelled rows, a row for each feature but dates, which always move."""
    import pandas as pd
    from scipy.stats import false_discovery_control

    rows, plan = evidence.rows, evidence.plan
    if not isinstance(rows, TableRows) or evidence.encoding is None:
        return pd.DataFrame(columns=list(_MOVEMENT_COLUMNS)).astype(_MOVEMENT_COLUMNS)
    frame = rows.frame[list(evidence.encoding.columns)]
    if rows.unlabelled is not None:
        frame = pd.concat([frame, rows.unlabelled[frame.columns]])
        frame.attrs = rows.frame.attrs
    # Of all rows, since the model's own encoding hides new levels and new gaps. Rare levels stay unnamed,
    # since the report may reach a logger.
    encoding = Encoding.of(frame, evidence.encoding.categorical, rows.missing, min_rows=MIN_STORED_ROWS)
    inputs = encoding.apply(frame, warn=False)

    def strata(numbers: np.ndarray) -> list[np.ndarray]:
        return [in_time_order(rows, numbers[plan.sets[numbers] == k]) for k in np.unique(plan.sets[numbers])]

    pairs = {plan.name(k): (strata(fold.train), strata(fold.test)) for k, fold in enumerate(plan.outer)}
    if rows.unlabelled is not None:
        pairs[UNLABELLED] = strata(np.arange(rows.own)), [np.arange(rows.own, len(inputs))]
    table: list[dict[str, Any]] = []
    for name, span in encoding.spans.items():
        if rows.frame[name].dtype.kind == "M":
            continue
        values, is_category = inputs[:, span].numpy(), name in encoding.categorical
        features = values / 2**0.5 if is_category else kernel_features(inputs[:, span], _COLUMN_RANK).numpy()
        levels = [each.removeprefix(f"{name}=") for each in encoding.names[span]] if is_category else None
        for group, (old, new) in pairs.items():
            mmd, p_value = two_sample_test([features[each] for each in old], [features[each] for each in new])
            change = _change(values[np.concatenate(old)], values[np.concatenate(new)], levels)
            table.append({"group": group, "feature": name, **change, "mmd": mmd, "p_value": p_value})
    found = pd.DataFrame(table, columns=list(_MOVEMENT_COLUMNS)).astype(_MOVEMENT_COLUMNS)
    if table:
        found["q_value"] = found.groupby("group")["p_value"].transform(false_discovery_control)
    return found.sort_values("mmd", ascending=False, kind="stable", ignore_index=True)


def _change(old: np.ndarray, new: np.ndarray, levels: Sequence[str] | None) -> dict[str, Any]:
    """Of the mean; or for a category, of the share of the level that changed most."""
    if levels is None and old.shape[1] > 1:  # The second input marks the empty cells.
        gaps = old[:, 1].mean(), new[:, 1].mean()
        if abs(gaps[1] - gaps[0]) > _NOTABLE_GAPS or max(gaps) == 1:
            return _change(old[:, 1:], new[:, 1:], ["empty"])
        old, new = (each[each[:, 1] == 0] for each in (old, new))
    place = 0 if levels is None else int(np.abs(new.mean(0) - old.mean(0)).argmax())
    before, after = old[:, place].mean(), new[:, place].mean()
    spread = old[:, place].std() or np.r_[old[:, place], new[:, place]].std() or 1.0
    level = None if levels is None else levels[place]
    return {"level": level, "before": before, "after": after, "deviations": (after - before) / spread}


def _labelling_table(evidence: Evidence) -> pd.DataFrame:
    """For each group and number of labelled rows, the error on its other rows before and after `adapt`."""
    import pandas as pd

    rows, plan, random = evidence.rows, evidence.plan, np.random.default_rng(evidence.seed)
    predictions, cases = evidence.outcome.shifted[0], []
    held_out = np.isfinite(predictions[:, 0])
    for group in evidence.sample(np.unique(plan.groups[held_out]), _MAX_GROUPS):
        own = np.flatnonzero(held_out & (plan.groups == group))
        for count in (count for count in _LABELLED_ROWS if count + _MIN_TEST_ROWS <= len(own)):
            draws = [random.permutation(own)[: count + _MAX_TEST_ROWS].copy() for _ in range(_DRAWS)]
            cases.append((plan.labels[group], count, draws))

    def measure(case: tuple[str, int, list[np.ndarray]]) -> list[Any]:
        (label, count, draws), errors = case, []
        for labelled, rest in (np.split(order, [count]) for order in draws):
            with suppress(KernwerkError):  # A target is empty in these few rows.
                both = np.stack([predictions[rest], _adapt(evidence, labelled, rest)])
                errors.append(row_errors(rows, both, rest).mean(1))
        return [label, count, *np.mean(errors, 0)] if errors else []

    table = [row for row in evidence.ranks.map(measure, cases) if row]
    return pd.DataFrame(table, columns=["group", "labelled_rows", "error", "adapted_error"])


def _adapt(evidence: Evidence, labelled: np.ndarray, rest: np.ndarray) -> np.ndarray:
    rows, x, predictions = evidence.rows, evidence.inputs, torch.from_numpy(evidence.outcome.shifted[0])
    if rows.classification:
        scores, slopes = predictions.clamp_min(1e-30).log(), predictions.new_tensor([1, 0])
        calibration = Calibration(slopes, torch.zeros_like(scores[0])).adapted(
            scores[labelled], rows.values[labelled]
        )
        return calibration.logits(scores[rest]).numpy()
    units = evidence.target_scaler
    known, targets, new = (
        units.apply(each, torch.float64)
        for each in (predictions[labelled], rows.values[labelled], predictions[rest])
    )
    correction, _ = Correction.of(known, targets - known, x(labelled))
    return units.undo(new + correction(new, x(rest))).numpy()


def changes_by_count(table: pd.DataFrame) -> dict[int, float]:
    """The relative change of the mean error over the groups."""
    sums = table.groupby("labelled_rows")[["error", "adapted_error"]].sum()
    return (sums["adapted_error"] / sums["error"] - 1)[sums["error"] > 0].to_dict()
