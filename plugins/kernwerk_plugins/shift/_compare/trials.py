"""Run a comparison's fits: first those that tune each method, then those that evaluate it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from kernwerk import Data, KernwerkError, KernwerkWarning, Predictor, Run, fit
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._compare.folds import Fold, FoldPlan
from kernwerk_plugins.shift._compare.methods import Method
from kernwerk_plugins.shift._statistics import mean_over_groups


class _FitJob(NamedTuple):
    method: Method
    setting: str
    fold: Fold
    seed: int


class _FitResult(NamedTuple):
    predictions: np.ndarray
    kept_warm_start: bool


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


def target_units(rows: TableRows, among: np.ndarray | slice = slice(None)) -> np.ndarray | float:
    """The scale of each target. With several, the one with the largest values would otherwise dominate."""
    if rows.classification or len(rows.outputs) == 1:
        return 1.0
    deviations = np.nanstd(rows.values.numpy()[among], axis=0)
    return np.where(deviations > 0, deviations, 1)


def row_errors(
    rows: TableRows,
    predictions: np.ndarray,
    numbers: np.ndarray,
    units_among: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """The squared error averaged over the targets, or 1 for a wrong class."""
    truth = rows.values.numpy()[numbers]
    if rows.classification:
        return (predictions.argmax(-1) != truth).astype(float)
    return np.nanmean(((predictions - truth) / target_units(rows, units_among)) ** 2, axis=-1)


class ComparisonRunner:
    def __init__(
        self, rows: TableRows, plan: FoldPlan, run: Run, trainer: dict[str, Any], max_rows: int
    ) -> None:
        self._rows, self._plan, self._run, self._trainer, self._max_rows = (
            rows,
            plan,
            run,
            trainer,
            max_rows,
        )
        self._data: Callable[[Fold], Data] = lru_cache(1)(self._encoded)
        self.fits = self._planned = 0

    def outcomes(self, methods: Sequence[Method], seeds: int) -> list[MethodOutcome]:
        """A method that cannot be fitted is left out with a warning, unless it is the control."""
        plan, first = self._plan, self._run.seed
        seeds_of = {m.name: [(first + k) % 2**32 for k in range(seeds if m.random else 1)] for m in methods}
        # A mistake that stops the control should show now, and not after all the other fits.
        dry_run = _FitJob(methods[0], next(iter(methods[0].solvers)), plan.outer[0], first)
        if isinstance(failure := self._predicted(dry_run, max_steps=1), str):
            raise KernwerkError(failure)
        tuning = [
            _FitJob(m, s, f, first)
            for f in plan.inner
            for m in methods
            for s in m.solvers
            if len(m.solvers) > 1
        ]
        self._planned = len(tuning) + sum(
            len(plan.outer) * len(each) + len(plan.random) for each in seeds_of.values()
        )
        tried = list(zip(tuning, self._predictions(tuning, "tuning"), strict=True))
        everywhere = [(index, np.arange(len(plan.groups))) for index in range(len(plan.inner))]
        final = {method.name: self._best(method, tried, everywhere) for method in methods}
        chosen = {
            (method.name, fold): self._best(method, tried, [(index, fold.train) for index in inner])
            for method in methods
            for fold, inner in zip(plan.outer, plan.inner_of, strict=True)
        }
        jobs = [
            _FitJob(m, chosen[m.name, f], f, s) for f in plan.outer for m in methods for s in seeds_of[m.name]
        ]
        jobs += [
            _FitJob(method, final[method.name], fold, first) for fold in plan.random for method in methods
        ]
        done = list(zip(jobs, self._predictions(jobs, "judging"), strict=True))
        outcomes = []
        for method in methods:
            own: list[tuple[_FitJob, Any]] = [(job, found) for job, found in done if job.method is method]
            if failures := [found for _, found in own if isinstance(found, str)]:
                if method.role == "control":
                    raise KernwerkError(failures[0])
                warnings.warn(f"{method.name} is left out: {failures[0]}", KernwerkWarning, stacklevel=2)
                continue
            order = seeds_of[method.name]
            tables = np.full((len(order) + 1, len(plan.groups), len(self._rows.outputs)), np.nan)
            for job, found in own:
                tables[order.index(job.seed) if job.fold in plan.outer else -1, job.fold.test] = (
                    found.predictions
                )
            settings = [chosen[method.name, fold] for fold in plan.outer]
            fallbacks = float(
                np.mean([found.kept_warm_start for job, found in own if job.fold in plan.outer])
            )
            outcomes.append(
                MethodOutcome(method, tables[:-1], tables[-1], settings, final[method.name], fallbacks)
            )
        return outcomes

    def refitted(self, outcome: MethodOutcome) -> Predictor:
        """Refit the method on all rows, including the test file's."""
        self._run.progress(self.fits, self._planned + 1, f"refitting {outcome.method.name}")
        method, rows = outcome.method, replace(self._rows, groups=torch.from_numpy(self._plan.groups))
        data = rows.data(torch.arange(len(self._plan.groups)))
        solver = method.solvers[outcome.final_setting]
        predictor = fit(data, method.model, method.loss, solver, seed=self._run.seed, trainer=self._trainer)
        self._run.progress(self._planned + 1, self._planned + 1, "done")
        return predictor

    def _best(
        self, method: Method, tried: list[tuple[_FitJob, Any]], usable: list[tuple[int, np.ndarray]]
    ) -> str:
        """The setting with the least error on these inner folds, each scored on the rows given with it."""
        totals = dict.fromkeys(method.solvers, 0.0)
        for index, allowed in usable:
            fold = self._plan.inner[index]
            seen = np.isin(fold.test, allowed)
            for job, found in (pair for pair in tried if pair[0].method is method and pair[0].fold is fold):
                if isinstance(found, str):
                    totals[job.setting] = np.inf
                    continue
                errors = row_errors(self._rows, found.predictions[seen], fold.test[seen], fold.train)
                totals[job.setting] += mean_over_groups(errors, self._plan.groups[fold.test[seen]])
        return min(totals, key=totals.__getitem__)

    def _predictions(self, jobs: list[_FitJob], stage: str) -> list[_FitResult | str]:
        """Run the jobs, divided among the ranks. A failed fit gives its error message."""
        ranks, own = self._run.ranks, list[_FitResult | str]()
        for job in jobs[ranks.index :: ranks.count]:
            done = self.fits + len(own) * ranks.count
            self._run.progress(done, self._planned + 1, f"{stage} {job.method.name}")
            own.append(self._predicted(job))
        self.fits += len(jobs)
        shares = ranks.collect(own)
        return [shares[index % ranks.count][index // ranks.count] for index in range(len(jobs))]

    def _predicted(self, job: _FitJob, **limits: int) -> _FitResult | str:
        method = job.method
        try:
            # Warnings such as an unseen category are expected when a group is held out.
            with warnings.catch_warnings(action="ignore", category=KernwerkWarning):
                data, solver = self._data(job.fold), method.solvers[job.setting]
                parts, trainer = (data, method.model, method.loss, solver), self._trainer | limits
                predictor = fit(*parts, seed=job.seed, trainer=trainer, intervals=False)
                answer = predictor.probabilities if data.shape.classification else predictor.scores
                kept_warm_start = bool(predictor.solver_figures.get("kept_warm_start"))
                return _FitResult(answer(self._rows.frame.iloc[job.fold.test]), kept_warm_start)
        except KernwerkError as error:
            return str(error)

    def _encoded(self, fold: Fold) -> Data:
        train = fold.train
        if len(train) > self._max_rows:
            train = np.sort(
                np.random.default_rng(self._run.seed).choice(train, self._max_rows, replace=False)
            )
        return self._rows.data(torch.from_numpy(train))
