"""The task `compare`."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from kernwerk import (
    Dataset,
    KernwerkError,
    KernwerkWarning,
    Loss,
    ModelFactory,
    Result,
    Run,
    Solver,
    Task,
    write_csv,
)
from kernwerk.report import Note
from kernwerk_plugins.datasets import Table, TableRows
from kernwerk_plugins.shift._compare.folds import FoldPlan, make_plan
from kernwerk_plugins.shift._compare.methods import TUNING_BUDGET, baselines, loss_methods, name_of, uses_hsic
from kernwerk_plugins.shift._compare.trials import ComparisonRunner, row_errors
from kernwerk_plugins.shift._diagnosis import report, verdict
from kernwerk_plugins.shift._diagnosis.findings import (
    Finding,
    comparison_table,
    dependence_table,
    findings_of,
    held_out_rows,
)
from kernwerk_plugins.shift._statistics import mean_over_groups

Baseline = Literal["ridge", "anchor", "boosting"]

# Round guesses: more values suggest a column of identifiers, and fewer rows a mistyped group.
_MAX_GROUPS, _FEW_ROWS = 1000, 10


class Compare(Task):
    """Hold out each group of a table in turn, say whether HSIC helped, and keep the best model."""

    divisible = True
    written_files = ("comparison.csv", "dependence.csv")

    def __init__(
        self,
        data: Dataset,
        model: ModelFactory,
        solver: Solver,
        trainer: dict[str, Any],
        loss: Loss | None = None,
        losses: Sequence[Loss] | None = None,
        baselines: Sequence[Baseline] = ("ridge", "anchor", "boosting"),
        seeds: int = 3,
        max_folds: int = 12,
        max_rows: int = 20_000,
    ) -> None:
        if not isinstance(data, Table):
            raise KernwerkError("compare takes a table. Leave data= out, and give data.path=FILE.")
        if data.group is None and data.test_path is None:
            raise KernwerkError(
                "compare needs a shift to test: data.group=COLUMN, such as a season, site or date, or "
                "data.test_path=FILE."
            )
        if loss is not None and uses_hsic(loss):
            raise KernwerkError(
                "In compare, loss is the control. List the losses to try as losses=[hsic,mae]."
            )
        for name, value, least in (
            ("seeds", seeds, 1),
            ("max_folds", max_folds, 2),
            ("max_rows", max_rows, 10),
        ):
            if value < least:
                raise KernwerkError(f"{name} is {value}, but must be at least {least}.")
        self._table, self._trainer, self._baselines = data, trainer, baselines
        self._seeds, self._max_folds, self._max_rows = seeds, max_folds, max_rows

    def run(self, run: Run) -> Result:
        rows = self._table.rows()
        if len(rows.group_labels) > min(_MAX_GROUPS, rows.own / 2):
            raise KernwerkError(
                f"{self._table.group!r} has {len(rows.group_labels):,} values in {rows.own:,} rows, so it is "
                f"no column of groups (at most {_MAX_GROUPS:,}). Choose a season or site, or bin its values."
            )
        groups = None if rows.groups is None else rows.groups.numpy()
        plan = make_plan(groups, rows.group_labels, rows.own, len(rows.frame), self._max_folds, run.seed)
        _warn_of_small_groups(plan)
        # Groups are of use in training only where at least two are left.
        grouped = min(len(np.unique(plan.groups[fold.train])) for fold in plan.outer) > 1
        size, classes = min(len(plan.outer[0].train), self._max_rows), rows.classification
        methods = [
            *loss_methods(run.config, classes, grouped),
            *baselines(self._baselines, classes, grouped, size),
        ]
        runner = ComparisonRunner(rows, plan, run, self._one_device(run), self._max_rows)
        findings = findings_of(runner.outcomes(methods, self._seeds), rows, plan)
        choice = verdict.recommended(findings)
        unit = "error rate" if classes else "mean squared error"
        unit += " over each target's variance" * (not classes and len(rows.outputs) > 1)
        if run.ranks.index > 0:
            return Result("", {}, report.summary(findings, unit))
        examined = [f for f in findings if f is choice or f is findings[0] or f.outcome.method.uses_hsic]
        table, dependence = comparison_table(findings), dependence_table(examined, rows, plan)
        predictor = runner.refitted(choice.outcome)
        predictor.save(run.folder, overwrite=True)
        write_csv(table, run.folder / "comparison.csv")
        write_csv(dependence, run.folder / "dependence.csv")
        test_rows = held_out_rows(rows, plan)
        constant_errors, held_out = _constant_predictor_errors(rows, plan, test_rows), plan.groups[test_rows]
        constant_error = mean_over_groups(constant_errors, held_out)
        notes = [
            *verdict.describe_hsic(findings, held_out),
            *verdict.describe_choice(findings, choice, unit, constant_errors, held_out),
            *verdict.describe_residuals(dependence, choice),
            f"It has been refitted on all {len(rows.frame):,} rows with {choice.outcome.final_setting}, "
            "and is ready for `kernwerk predict run=FOLDER data.path=FILE`.",
        ]
        assert predictor.encoding is not None
        method = [self._protocol(plan, run), *rows.notes, *rows.describe(predictor.encoding)]
        return Result(
            f"Will a model of {', '.join(rows.target_columns)} hold up?",
            _metrics(findings, choice)
            | {"compare/guess_error": constant_error, "compare/fits": runner.fits + 1},
            report.summary(findings, unit),
            [*report.blocks(findings, choice, table, dependence, unit), *map(Note, method)],
            notes,
        )

    def _one_device(self, run: Run) -> dict[str, Any]:
        """The ranks divide the fits, and each fit has one device."""
        given = self._trainer.get("devices", 1)
        on_node = int(os.environ["LOCAL_RANK"]) if run.ranks.count > 1 else 0
        own: int | list[int] = 1
        if isinstance(given, list):
            own = [given[on_node % len(given)]]
        elif self._trainer.get("accelerator") != "cpu" and (gpus := torch.cuda.device_count()):
            own = [on_node % gpus]
        return self._trainer | {"devices": own, "num_nodes": 1}

    def _protocol(self, plan: FoldPlan, run: Run) -> str:
        shift = f"{self._table.test_path} was held out."
        if self._table.test_path is None:
            how = (
                "in turn"
                if len(plan.outer) == len(plan.labels)
                else f"in {len(plan.outer)} sets of neighbours"
            )
            shift = (
                f"The {len(plan.labels)} groups of {self._table.group} were held out {how}, and count alike."
            )
        cut = any(len(fold.train) > self._max_rows for fold in plan.outer)
        return (
            f"{shift} Every loss trained model={name_of(run.config['model'])} with {self._seeds} seeds. "
            f"Each method chose among at most {TUNING_BUDGET} settings, from its training rows alone."
            + f" These fits used {self._max_rows:,} random training rows each." * cut
            + " An interval covers chance in the rows and the seeds, and not how another group might differ."
        )


def _warn_of_small_groups(plan: FoldPlan) -> None:
    sizes = np.bincount(plan.groups)
    if sizes.min() < _FEW_ROWS and sizes.min() < np.median(sizes) / 3:
        message = (
            f"The group {plan.labels[sizes.argmin()]!r} has only {sizes.min()} rows, so its metrics are "
            "mostly chance, and yet it counts as much as any other. If it is a typo, correct it."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)


def _constant_predictor_errors(rows: TableRows, plan: FoldPlan, test_rows: np.ndarray) -> np.ndarray:
    """Each row's error when the training mean, or the most common class, is always predicted."""
    outputs, values = len(rows.outputs), rows.values.numpy()
    predictions = np.full((len(values), outputs), np.nan)
    for fold in plan.outer:
        seen = values[fold.train]
        predictions[fold.test] = (
            np.bincount(seen, minlength=outputs) if rows.classification else np.nanmean(seen, 0)
        )
    return row_errors(rows, predictions[test_rows], test_rows)


def _metrics(findings: Sequence[Finding], choice: Finding) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, found in [*((found.name, found) for found in findings), ("recommended", choice)]:
        values = {
            "error": found.error,
            "worst_group_error": found.worst["error"],
            "difference": found.difference.value,
            "random_cv_error": found.random_error,
        }
        metrics |= {f"{name}/{key}": float(value) for key, value in values.items()}
    tried = [found for found in findings if found.outcome.method.uses_hsic]
    if tried:
        metrics["compare/hsic_helped"] = int(any(verdict.helped(found, findings[0]) for found in tried))
    return metrics
