"""The task `compare`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from pydantic import Field, PositiveInt

from kernwerk import (
    Dataset,
    KernwerkError,
    Loss,
    ModelFactory,
    Predictor,
    Result,
    Run,
    Solver,
    Split,
    Task,
    clip_mistyped,
    open_dataset,
    write_csv,
)
from kernwerk.utils import warn
from kernwerk_plugins.datasets import Table, TableRows
from kernwerk_plugins.shift._diagnosis import TABLES, Diagnosis, Evidence, calibrate, diagnose
from kernwerk_plugins.shift._evaluation import Evaluator, MethodOutcome, stack_outcomes
from kernwerk_plugins.shift._findings import recommend, summarise_outcomes
from kernwerk_plugins.shift._fits import STORED_FITS, FitPool, began_before_format_4
from kernwerk_plugins.shift._plan import (
    TUNING_BUDGET,
    FoldPlan,
    Method,
    baseline_methods,
    loss_methods,
    make_plan,
    name_of,
    uses_hsic,
    with_weights,
)
from kernwerk_plugins.shift._report import make_report
from kernwerk_plugins.shift._rows import SEVERAL_LABELS, Rows, SampleRows
from kernwerk_plugins.shift._weighting import group_by_similarity, importance_weights

Baseline = Literal["ridge", "anchor", "boosting", "kernel"]
_Prepared = tuple[Rows, FoldPlan, FitPool]

# More values suggest a column of identifiers, and fewer rows a mistyped group.
_MAX_GROUPS, _FEW_ROWS = 1000, 10


class Compare(Task):
    """Hold out the data's groups in turn, say what helped and why the error rose, and keep the best model."""

    divisible = True
    written_files = (*(f"{name}.csv" for name in (*TABLES, "weights")), STORED_FITS)
    lists_all_files = True
    identity_keys = (*Task.identity_keys, "losses")

    def __init__(
        self,
        data: Dataset,
        model: ModelFactory,
        solver: Solver,
        trainer: dict[str, Any],
        loss: Loss | None = None,
        losses: Sequence[Loss] | None = None,
        baselines: Sequence[Baseline] = ("ridge", "anchor", "boosting", "kernel"),
        seeds: PositiveInt = 3,
        max_folds: Annotated[int, Field(ge=2)] = 12,
        max_rows: Annotated[int, Field(ge=10)] = 20_000,
        stack: bool = True,
    ) -> None:
        if isinstance(data, Table) and data.group is None and data.test_path is None:
            raise KernwerkError(
                "compare needs a shift to test: data.group=COLUMN, such as a season, site or date, or "
                "data.test_path=FILE."
            )
        if isinstance(data, Table) and data.weight is not None:
            raise KernwerkError("compare takes no data.weight, as not all its methods can. Leave it out.")
        if loss is not None and uses_hsic(loss):
            raise KernwerkError(
                "In compare, loss is the plain loss that the others are compared with. List the losses to "
                "try as losses=[hsic,mae]."
            )
        self._data, self._model, self._trainer = data, model, self.place(trainer)
        self._baselines, self._stack = baselines, stack
        self._seeds, self._max_folds, self._max_rows = seeds, max_folds, max_rows

    @classmethod
    def place(cls, trainer: dict[str, Any]) -> dict[str, Any]:
        """Small fits gain nothing from a GPU, and with one, `devices=all` would be a single process."""
        if trainer.get("accelerator", "auto") != "auto" or isinstance(trainer.get("devices"), list):
            return trainer
        return trainer | {"accelerator": "cpu"}

    def run(self, run: Run) -> Result:
        # 1. Read the data, and cut it into folds. The pool makes each fit once, on one of the ranks.
        if isinstance(self._data, Table):
            prepared = self._resume_format_3(self._data, run) or self._prepare(_read_rows(self._data), run)
            return self._compare(*prepared, run)
        with open_dataset(self._data, self._model, run) as data:
            return self._compare(*self._prepare(SampleRows.of(data, run.seed), run), run)

    def _compare(self, rows: Rows, plan: FoldPlan, pool: FitPool, run: Run) -> Result:
        _warn_of_small_groups(plan)

        # 2. Tune each method on the inner folds, and let it predict the outer ones.
        evaluator = Evaluator(rows, plan, pool, run.seed)
        outcomes = evaluator.evaluate(self._list_methods(rows, plan, run), self._seeds)
        has_one_input = isinstance(rows, TableRows) or not rows.given.shape.parts
        if self._stack and has_one_input:
            stack = stack_outcomes(evaluator.stack_members(outcomes), rows, plan)
            if stack is not None:
                outcomes.append(stack)

        # 3. Compare the methods' errors. Rank 0 chooses for all, since ranks may round differently.
        findings = summarise_outcomes(outcomes, rows, plan)
        choice = findings[run.ranks.first(findings.index(recommend(findings)))]

        # 4. Refit the recommended method on all rows.
        weights = None if rows.unlabelled is None else importance_weights(cast(TableRows, rows))
        predictor = _refit(pool, choice.outcome, weights)

        # 5. Find out why its error rose, and how its intervals fare.
        evidence = Evidence(rows, plan, choice.outcome, predictor.encoding, run.seed, run.ranks)
        diagnosis = diagnose(findings, choice, evidence, evaluator, predictor, weights)
        run.progress(pool.fits, pool.fits, "done")

        # 6. Store the model and the tables, and report.
        if run.ranks.index == 0:
            calibrate(predictor, evidence)
            _store(predictor, diagnosis, run)
            pool.delete_stored()
        protocol = [self._describe_protocol(rows, plan, run), *rows.notes]
        if isinstance(rows, TableRows) and predictor.encoding is not None:
            protocol += rows.describe(predictor.encoding)
        return make_report(diagnosis, pool.fits, protocol)

    def _prepare(self, rows: Rows, run: Run, is_format_3: bool = False) -> _Prepared:
        if isinstance(rows, SampleRows):
            _check_group_count(rows, "data.group")
        groups = None if rows.groups is None else rows.groups.numpy()
        plan = make_plan(groups, rows.group_labels, rows.own, len(rows.values), self._max_folds, run.seed)
        return rows, plan, FitPool(rows, plan, run, self._one_device(run), self._max_rows, is_format_3)

    def _resume_format_3(self, table: Table, run: Run) -> _Prepared | None:
        """With the split and the encoding that its stored fits had, so that all methods are judged alike."""
        if not began_before_format_4(run):
            return None
        # It stored no config. If its fits match, it had this command's settings, but for the later ones.
        earlier = Table.resumed_settings({"timezone": table.timezone}, {"fix_typos": False})
        rows, plan, pool = self._prepare(_read_rows(replace(table, **earlier)), run, is_format_3=True)
        if pool.has_begun(self._list_methods(rows, plan, run)[0], plan.inner):
            run.config["data"] = run.config["data"] | earlier
            return rows, plan, pool
        warn(f"An earlier release's fits in {run.folder} used other rows or settings, so they are ignored.")
        return None

    def _list_methods(self, rows: Rows, plan: FoldPlan, run: Run) -> list[Method]:
        grouped = plan.leaves_groups(plan.outer)
        size, classes = min(len(plan.outer[0].train), self._max_rows), rows.classification
        losses = loss_methods(run.config, classes, grouped, plan.leaves_groups(plan.inner))
        others = baseline_methods(self._baselines if _takes_baselines(rows) else (), classes, grouped, size)
        weighted = [] if rows.unlabelled is None else with_weights(others)
        return [*losses, *others, *weighted]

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

    def _describe_protocol(self, rows: Rows, plan: FoldPlan, run: Run) -> str:
        table = self._data if isinstance(self._data, Table) else None
        shift = f"{table.test_path if table else 'The test set'} was held out."
        if len(plan.outer) > 1:
            how = (
                "in turn"
                if len(plan.outer) == len(plan.labels)
                else f"in {len(plan.outer)} sets of neighbours"
            )
            by = "the data"
            if table:
                by = (
                    repr(table.group) if table.group else "rows, formed by their similarity to the test file,"
                )
            shift = f"The {len(plan.labels)} groups of {by} were held out {how}, and have equal weight."
        sentences = [shift, f"All losses were used with model={name_of(run.config['model'])}."]
        if self._baselines and not _takes_baselines(rows):
            sentences.append("The baselines were left out, since they need columns of numbers in memory.")
        if self._seeds > 1:
            listed = "" if run.config["losses"] is None else "each listed loss, and "
            sentences.append(
                f"The control was fitted with {self._seeds} seeds. So was {listed}each random method that "
                "beat it on the first seed."
            )
        sentences.append(
            f"Each method chose among at most {TUNING_BUDGET} settings, from its training rows alone."
        )
        if any(len(fold.train) > self._max_rows for fold in plan.outer):
            sentences.append(f"These fits used {self._max_rows:,} random training rows each.")
        sentences.append(
            "A confidence interval covers the variation over rows and seeds, but not how a new group might "
            "differ."
        )
        return " ".join(sentences)


def _read_rows(table: Table) -> TableRows:
    if table.task == "multilabel":
        raise KernwerkError(SEVERAL_LABELS)
    rows = table.rows()
    _check_group_count(rows, repr(table.group))
    if rows.fix_typos and not rows.classification:  # One would be most of every method's error.
        own = cast(Split, rows.data(torch.arange(rows.own)).train)
        targets = clip_mistyped(own.inputs, own.targets, rows.target_columns)
        rows = replace(rows, values=torch.cat([targets, rows.values[rows.own :]]), fix_typos=False)
    return group_by_similarity(rows) if rows.groups is None and rows.unlabelled is not None else rows


def _check_group_count(rows: Rows, name: str) -> None:
    if len(rows.group_labels) > min(_MAX_GROUPS, rows.own / 2):
        raise KernwerkError(
            f"{name} has {len(rows.group_labels):,} values in {rows.own:,} rows, which is too many for "
            f"groups (at most {_MAX_GROUPS:,}). Choose a season or site, or bin its values."
        )


def _takes_baselines(rows: Rows) -> bool:
    return isinstance(rows, TableRows) or rows.has_columns


def _warn_of_small_groups(plan: FoldPlan) -> None:
    sizes = np.bincount(plan.groups)
    if sizes.min() < _FEW_ROWS and sizes.min() < np.median(sizes) / 3:
        warn(
            f"The group {plan.labels[sizes.argmin()]!r} has only {sizes.min()} rows, so its metrics are "
            "mostly chance, and yet it counts as much as any other. If it is a typo, correct it."
        )


def _refit(pool: FitPool, outcome: MethodOutcome, weights: np.ndarray | None) -> Predictor:
    parts = outcome.parts()
    members = pool.refit([part[:2] for part in parts], weights if outcome.method.is_weighted else None)
    return members[0] if len(members) == 1 else Predictor.stack(members, [part[2] for part in parts])


def _store(predictor: Predictor, found: Diagnosis, run: Run) -> None:
    import pandas as pd

    for name in TABLES:
        write_csv(getattr(found, name), run.folder / f"{name}.csv")
    if found.new_rows is not None:
        weights = pd.DataFrame(
            {"data_row": cast(TableRows, found.rows).frame.index + 1, "weight": found.new_rows.weights}
        )
        write_csv(weights, run.folder / "weights.csv")
    predictor.save(run.folder, overwrite=True)
