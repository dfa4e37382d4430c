"""Tune each method, collect its held-out predictions, and stack the methods by their errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import torch

from kernwerk import KernwerkError
from kernwerk.utils import warn
from kernwerk_plugins.linalg import minimise_on_simplex
from kernwerk_plugins.shift._fits import FitJob, FitPool, FitResult
from kernwerk_plugins.shift._plan import STACK, Fold, FoldPlan, Method
from kernwerk_plugins.shift._rows import Rows
from kernwerk_plugins.shift._statistics import group_weights, mean_over_groups

#: For each outer fold, and last for the final model, the error of each setting that it tried.
_Scores = list[dict[str, float]]

# With fewer, a test file alone is too little to weigh methods or to calibrate on.
_ENOUGH_TEST_ROWS = 100

# The other losses skip a setting that costs the control more than this share of its error.
_MAX_EXCESS_ERROR = 0.02
# The methods that have this share of a stack's weight stand in for it when a rise is explained.
_LEADING_SHARE = 0.6

# As a share of the best method's error, over the number of groups: a penalty that evens out the weights. A
# few groups say little about which of two good methods suits the next one.
_EVENNESS = 0.5
# What a group's squared mean residual counts for. It is a single observation, however many rows it has.
_OFFSET_SHARE = 0.3
# A member is not worth a fit with a smaller weight, or if it saves a smaller share of the error.
_LEAST_WEIGHT, _LEAST_GAIN = 0.05, 0.002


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
    members: list[tuple[MethodOutcome, np.ndarray]] = field(default_factory=list)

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
        if is_test_file and (len(plan.inner) > 1 or len(plan.outer[0].test) < _ENOUGH_TEST_ROWS):
            found[plan.tuning_rows(0)] = self.inner[0]
        return found


class Evaluator:
    """Decides which fits are needed: first those that tune each method, then those that evaluate it."""

    def __init__(self, rows: Rows, plan: FoldPlan, pool: FitPool, seed: int) -> None:
        self._rows, self._plan, self._pool, self._seed = rows, plan, pool, seed
        #: For each outer fold and the final model: the inner folds that it may use, and on which rows.
        self._tuned_on = [
            *zip(plan.inner_of, (fold.train for fold in plan.outer), strict=True),
            (range(len(plan.inner)), np.arange(len(plan.groups))),
        ]

    def evaluate(self, methods: Sequence[Method], seeds: int) -> list[MethodOutcome]:
        """Tune each method, predict the outer folds with one seed, and repeat the methods that do well.

        A method that cannot be fitted is left out with a warning, but for the first: the control.
        """
        control = methods[0]
        self._pool.check(FitJob(control, next(iter(control.solvers)), self._plan.outer[0], self._seed))
        chosen = self._tune(methods)

        # The pool gets all jobs of a stage at once, to divide them. It answers later calls from memory.
        first = {method.name: self._first_jobs(method, chosen[method.name]) for method in methods}
        self._pool.results([job for jobs in first.values() for job in jobs], "evaluating")
        outcomes = {
            m.name: self._outcome(m, chosen[m.name], 1) for m in methods if self._succeeds(m, first[m.name])
        }

        # A method that loses to the control with its first seed cannot clearly beat it with a few more.
        control_error = self._error(outcomes[control.name])
        repeated = [
            each.method
            for each in outcomes.values()
            if each.method.random and (each.method.is_repeated or self._error(each) <= control_error)
        ]
        again = {method.name: self._outer_jobs(method, chosen[method.name], seeds) for method in repeated}
        self._pool.results([job for jobs in again.values() for job in jobs], "repeating")
        for method in repeated:
            if self._succeeds(method, again[method.name]):
                outcomes[method.name] = self._outcome(method, chosen[method.name], seeds)
            else:
                del outcomes[method.name]
        return list(outcomes.values())

    def stack_members(self, outcomes: Sequence[MethodOutcome]) -> list[MethodOutcome]:
        """The outcomes of the same fits, with a regression's offset moved to the middle of the groups."""
        # A test file would join the groups only in the final model, where nothing could test the centring.
        if len(self._plan.outer) == 1 or self._rows.classification:
            return list(outcomes)
        return [
            self._outcome(
                replace(each.method, is_centred=True), [*each.settings, each.final_setting], len(each.shifted)
            )
            for each in outcomes
        ]

    def _tune(self, methods: Sequence[Method]) -> dict[str, list[str]]:
        """Choose each method's setting for each outer fold, and for the final model."""
        every = len(self._tuned_on)
        losses = [method for method in methods if method.role == "loss" and not method.losses]
        own = [method for method in methods if method not in losses and not method.is_weighted]
        scores = self._scores({method.name: [[*method.solvers]] * every for method in own}, own)
        shortlists = [_shortlist(errors) for errors in scores[methods[0].name]]
        scores |= self._scores({method.name: shortlists for method in losses}, losses)
        best = {name: [min(found, key=found.__getitem__) for found in each] for name, each in scores.items()}
        return {method.name: best[method.unweighted_name or method.name] for method in methods}

    def _scores(self, settings: dict[str, list[list[str]]], methods: Sequence[Method]) -> dict[str, _Scores]:
        def jobs(method: Method, setting: str, place: int) -> list[FitJob]:
            return [
                FitJob(method, setting, self._plan.inner[k], self._seed) for k in self._tuned_on[place][0]
            ]

        wanted = [(m, s, place) for m in methods for place, each in enumerate(settings[m.name]) for s in each]
        self._pool.results([job for each in wanted for job in jobs(*each)], "tuning")
        scores: dict[str, _Scores] = {method.name: [{} for _ in self._tuned_on] for method in methods}
        for method, setting, place in wanted:
            own = jobs(method, setting, place)
            found = zip(own, self._pool.results(own, "tuning"), strict=True)
            scores[method.name][place][setting] = sum(
                self._score(job.fold, result, place) for job, result in found
            )
        return scores

    def _score(self, fold: Fold, found: FitResult | str, place: int) -> float:
        if isinstance(found, str):
            return np.inf
        seen = np.isin(fold.test, self._tuned_on[place][1])
        errors = row_errors(self._rows, found.predictions[seen], fold.test[seen], fold.train)
        return mean_over_groups(errors, self._plan.groups[fold.test[seen]])

    def _outer_jobs(self, method: Method, settings: list[str], seeds: int) -> list[FitJob]:
        return [
            FitJob(method, setting, fold, (self._seed + count) % 2**32)
            for count in range(seeds)
            for fold, setting in zip(self._plan.outer, settings, strict=False)
        ]

    def _first_jobs(self, method: Method, settings: list[str]) -> list[FitJob]:
        return [*self._outer_jobs(method, settings, 1), *self._random_jobs(method, settings)]

    def _random_jobs(self, method: Method, settings: list[str]) -> list[FitJob]:
        # Rows that are held out at random have not moved, so weights would change nothing.
        plain = replace(method, unweighted_name=None)
        if not self._plan.random:
            return self._outer_jobs(plain, settings, 1)
        return [FitJob(plain, settings[-1], fold, self._seed) for fold in self._plan.random]

    def _succeeds(self, method: Method, jobs: list[FitJob]) -> bool:
        failures = [found for found in self._pool.results(jobs, "evaluating") if isinstance(found, str)]
        if failures and method.role == "control":
            raise KernwerkError(failures[0])
        if failures:
            warn(f"{method.name} is left out: {failures[0]}")
        return not failures

    def _predictions(self, jobs: Sequence[FitJob], spare: bool = False) -> np.ndarray:
        """(rows, outputs) for the test rows or the spare ones, with NaN where no fit predicts."""
        table = np.full((len(self._plan.groups), len(self._rows.outputs)), np.nan)
        for job, found in zip(jobs, self._pool.results(jobs, "evaluating"), strict=True):
            if not isinstance(found, str):
                on_test, on_spare = np.split(found.predictions, [len(job.fold.test)])
                table[job.fold.spare if spare else job.fold.test] = on_spare if spare else on_test
        return table

    def _outcome(self, method: Method, settings: list[str], seeds: int) -> MethodOutcome:
        """Collect the predictions of a method's outer, inner and random folds."""
        plan, jobs = self._plan, self._outer_jobs(method, settings, seeds)
        count = len(plan.outer)
        shifted = np.stack(
            [self._predictions(jobs[start : start + count]) for start in range(0, len(jobs), count)]
        )
        kept = [
            found.kept_warm_start for found in cast(list[FitResult], self._pool.results(jobs, "evaluating"))
        ]
        plain = replace(method, unweighted_name=None)
        inner = [
            self._predictions([FitJob(plain, settings[k], plan.inner[i], self._seed) for i in own])[
                plan.tuning_rows(k)
            ]
            for k, own in enumerate(plan.inner_of)
        ]
        random = self._predictions(self._random_jobs(method, settings), spare=not plan.random)
        return MethodOutcome(
            method, shifted, random, settings[:-1], settings[-1], float(np.mean(kept)), inner
        )

    def _error(self, outcome: MethodOutcome) -> float:
        """The error on the outer folds, with the first seed."""
        numbers = np.concatenate([fold.test for fold in self._plan.outer])
        errors = row_errors(self._rows, outcome.shifted[0, numbers], numbers)
        return mean_over_groups(errors, self._plan.groups[numbers])

    def refit_and_predict(self, outcome: MethodOutcome, folds: dict[int, Fold]) -> dict[int, np.ndarray]:
        """Fit the models of these outer folds again, each on the other fold that is given for it."""
        jobs = {
            k: [(FitJob(m, s, fold, self._seed), w) for m, s, w in _leading(outcome.parts(k))]
            for k, fold in folds.items()
        }
        every = sorted((job for own in jobs.values() for job, _ in own), key=lambda job: job.method.name)
        self._pool.results(every, "explaining")
        tables = {
            k: sum(w * self._predictions([job])[job.fold.test] for job, w in own) for k, own in jobs.items()
        }
        return {k: np.asarray(table) for k, table in tables.items() if np.isfinite(table).all()}


def _shortlist(errors: dict[str, float]) -> list[str]:
    """The default setting, and those that do nearly as well as the best."""
    limit, default = (1 + _MAX_EXCESS_ERROR) * min(errors.values()), next(iter(errors))
    return [setting for setting, error in errors.items() if setting == default or error <= limit]


def _leading(parts: list[tuple[Method, str, float]]) -> list[tuple[Method, str, float]]:
    parts = sorted(parts, key=lambda part: -part[2])
    totals = np.cumsum([part[2] for part in parts])
    last = int(np.searchsorted(totals, _LEADING_SHARE))
    return [(method, setting, weight / totals[last]) for method, setting, weight in parts[: last + 1]]


def stack_outcomes(outcomes: Sequence[MethodOutcome], rows: Rows, plan: FoldPlan) -> MethodOutcome | None:
    """Nested: an outer fold's weights come from its inner folds, in which its own rows have no part."""
    members = [
        each
        for each in outcomes
        if not each.method.is_weighted and all(np.isfinite(p).all() for p in each.inner)
    ]
    if len(members) < 2:
        return None

    # Methods with one model, such as a network under several losses, share one prior weight.
    models = [each.method.model for each in members]
    prior = 1 / np.array([models.count(model) for model in models])

    def weights_from(predictions: np.ndarray, numbers: np.ndarray, among: np.ndarray) -> np.ndarray:
        return stack_weights(row_residuals(rows, predictions, numbers, among), plan.groups[numbers], prior)

    shifted = np.full((max(len(each.shifted) for each in members), *members[0].random.shape), np.nan)
    by_fold, inner = [], []
    for k, fold in enumerate(plan.outer):
        predictions = np.stack([each.inner[k] for each in members])
        by_fold.append(weights_from(predictions, plan.tuning_rows(k), fold.train))
        inner.append(np.tensordot(by_fold[k], predictions, 1))
        parts = zip(by_fold[k], members, strict=True)
        shifted[:, fold.test] = sum(weight * each.shifted[:, fold.test] for weight, each in parts)
    held_out = np.stack([each.held_out(plan) for each in members])
    known = np.flatnonzero(np.isfinite(held_out[0, :, 0]))
    weights = np.stack([*by_fold, weights_from(held_out[:, known], known, known)])
    at_random = np.stack([each.random for each in members])
    random = np.tensordot(weights[-1], at_random, 1)
    for own, fold in zip(by_fold, plan.outer, strict=True):
        random[fold.spare] = np.tensordot(own, at_random[:, fold.spare], 1)
    settings = [_format_weights(members, each) for each in weights]
    weighted = [*zip(members, weights.T, strict=True)]
    return MethodOutcome(STACK, shifted, random, settings[:-1], settings[-1], 0.0, inner, weighted)


def stack_weights(residuals: np.ndarray, groups: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """(methods,) on the simplex, from (methods, rows, outputs) residuals, which are NaN without a target."""
    is_known, residuals = np.isfinite(residuals[:1]), np.nan_to_num(residuals)
    for own in (groups == group for group in np.unique(groups)):
        means = residuals[:, own].sum(1, keepdims=True) / np.maximum(
            is_known[:, own].sum(1, keepdims=True), 1
        )
        residuals[:, own] -= (1 - _OFFSET_SHARE**0.5) * means * is_known[:, own]
    flat = (residuals * np.sqrt(group_weights(groups))[:, None]).reshape(len(residuals), -1)
    moments = flat @ flat.T
    moments /= max(moments.diagonal().min(), 1e-12 * moments.max(), 1e-300)
    # On the simplex, Σ w²/prior is the χ² distance to the prior, plus 1.
    penalised = moments + _EVENNESS / len(np.unique(groups)) * np.diag(prior.mean() / prior)

    def among(kept: np.ndarray) -> np.ndarray:
        weights = np.zeros(len(moments))
        weights[kept] = minimise_on_simplex(torch.from_numpy(penalised[np.ix_(kept, kept)])).numpy()
        weights[weights < min(_LEAST_WEIGHT, weights.max())] = 0
        return weights / weights.sum()

    def error(weights: np.ndarray) -> float:
        return float(weights @ moments @ weights)

    # Backward elimination, since the penalty gives some weight to every method that is not far behind.
    weights = among(np.arange(len(moments)))
    while np.count_nonzero(weights) > 1:
        kept = np.flatnonzero(weights)
        fewer = min((among(kept[kept != member]) for member in kept), key=error)
        if error(fewer) > (1 + _LEAST_GAIN) * error(weights):
            break
        weights = fewer
    return weights


def _format_weights(members: Sequence[MethodOutcome], weights: np.ndarray) -> str:
    order = np.argsort(-weights, kind="stable")
    return ", ".join(f"{weights[k]:.0%} {members[k].method.name}" for k in order if weights[k])


def target_units(rows: Rows, among: np.ndarray | slice = slice(None)) -> np.ndarray | float:
    """The scale of each target. With several, the one with the largest values would otherwise dominate."""
    if rows.classification or len(rows.outputs) == 1:
        return 1.0
    deviations = np.nanstd(rows.values.numpy()[among], axis=0)
    return np.where(deviations > 0, deviations, 1)


def row_residuals(
    rows: Rows,
    predictions: np.ndarray,
    numbers: np.ndarray,
    units_among: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """(..., rows, outputs): the targets less the predictions. Classes are one-hot, less the probabilities."""
    truth = rows.values.numpy()[numbers]
    truth = np.eye(len(rows.outputs))[truth] if rows.classification else truth
    return (truth - predictions) / target_units(rows, units_among)


def row_errors(
    rows: Rows,
    predictions: np.ndarray,
    numbers: np.ndarray,
    units_among: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """The squared error averaged over the targets, or 1 for a wrong class."""
    if rows.classification:
        return (predictions.argmax(-1) != rows.values.numpy()[numbers]).astype(float)
    return np.nanmean(row_residuals(rows, predictions, numbers, units_among) ** 2, axis=-1)
