"""The task `train`: prepare the data, fit, evaluate and report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.dataset import Data, Dataset, open_data
from kernwerk._data.lazy import Samples
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import ModelFactory
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._prediction.known import NEW, SURE
from kernwerk._prediction.predictor import pipeline_of
from kernwerk._registry.components import build, name_of
from kernwerk._registry.metrics import build_metrics
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._storage.upgrade import FORMAT_3, upgrade_training_state
from kernwerk._training.evaluation import (
    TEST_SPLITS,
    Baseline,
    Evaluated,
    Measured,
    baseline_for,
    evaluate,
    measure,
    metrics_of,
)
from kernwerk._training.fitting import Components, fit_prepared
from kernwerk._training.options import TrainerOptions, check_compatible
from kernwerk._training.preparation import PreparedData, latest_rows, prepare
from kernwerk._training.refitting import Fitted
from kernwerk._training.report import (
    expected_error,
    explanation,
    kinds_of_error,
    learning_curves,
    output_blocks,
    results_table,
    source_against_target,
)
from kernwerk._training.resuming import checkpoint_to_resume, replace_checkpoint, restore_earlier_defaults
from kernwerk.report import Note
from kernwerk.utils import warn

_KEPT_WARM_START = (
    "This loss did not keep up with its warm start on the validation rows, so the model is the one that the "
    "squared error gave. solver.warm_start=false trains on this loss alone."
)
# A majority-class predictor's accuracy may differ from the class's proportion by rounding.
_ACCURACY_ATOL = 1e-12


class Train(Task):
    """Fit a model, and evaluate it on in-distribution and shifted test data.

    Args:
        data: The data set.
        model: The model, which is built once the data's shape is known.
        loss: The training loss.
        solver: What fits the model.
        trainer: Arguments of Lightning's `Trainer`, and `compile`.
        callbacks: Lightning callbacks by name, each a config with a `_target_`.
        metrics: Further metrics by name, each a config with a `_target_`.
    """

    divisible = True
    lists_all_files = True
    identity_keys = (*Task.identity_keys, "trainer.precision")

    def __init__(
        self,
        data: Dataset,
        model: ModelFactory,
        loss: Loss,
        solver: Solver,
        trainer: dict[str, Any],
        callbacks: dict[str, Any] | None = None,
        metrics: dict[str, Any] | None = None,
    ) -> None:
        check_compatible(model.cls, loss, solver)
        if callbacks and trainer.get("callbacks"):
            raise KernwerkError(
                "Both callbacks and trainer.callbacks are set. Name them all under callbacks."
            )
        self._options = TrainerOptions.checked(trainer | ({"callbacks": callbacks} if callbacks else {}))
        self._dataset, self._components = data, Components(model, loss, solver, build_metrics(metrics))

    def run(self, run: Run) -> Result:
        has_changed, is_format_3 = restore_earlier_defaults(run)
        if has_changed:
            self._dataset = build("data", run.config["data"])
            factory, loss, solver = (build(kind, run.config[kind]) for kind in ("model", "loss", "solver"))
            self._components = Components(factory, loss, solver, self._components.metrics)
        with open_data(self._dataset, run.seed, run.ranks) as loaded:
            data = replace(loaded, cv=FORMAT_3) if is_format_3 else loaded
            loss, solver = self._components.loss, self._components.solver
            prepared = prepare(data, loss, solver, self._options.dtype, run.seed, run.ranks)
            fitted = self._fit(prepared, run)
            splits = _evaluate_splits(fitted, prepared, data, run)
            baseline = _fit_baseline(prepared, data, splits, run.seed)
            measured = self._measure(splits, fitted, baseline)
            return self._report(fitted, prepared, data, splits, measured, baseline, run)

    def _fit(self, data: PreparedData, run: Run) -> Fitted:
        """Train, from the run's checkpoint if it is resumed, and store the final one."""
        file = run.folder / CHECKPOINT
        resume_from = run.ranks.first(checkpoint_to_resume(run, data) if run.ranks.index == 0 else None)
        fitted = fit_prepared(data, self._components, self._options, run, file, resume_from)
        if run.ranks.index == 0:
            _finish_checkpoint(file, fitted.content)
        return fitted

    def _measure(
        self, splits: dict[str, Evaluated], fitted: Fitted, baseline: Baseline
    ) -> dict[str, Measured]:
        shape, metrics, held_out = fitted.predictor.shape, self._components.metrics, fitted.held_out
        measured = {
            name: measure(split, splits["train"], shape, metrics, baseline.scores.get(name))
            for name, split in splits.items()
        }
        if held_out:
            scores = pipeline_of(fitted.predictor).scores_to_logits(held_out.scores)
            folds = Evaluated(held_out.rows.targets, scores, held_out.rows.blocks)
            measured["folds"] = measure(folds, splits["train"], shape, metrics)
        return measured

    def _report(
        self,
        fitted: Fitted,
        prepared: PreparedData,
        data: Data,
        splits: dict[str, Evaluated],
        measured: dict[str, Measured],
        baseline: Baseline,
        run: Run,
    ) -> Result:
        predictor = fitted.predictor
        expected, guess = expected_error(measured if latest_rows(data) else {}, data.shape)
        metrics = metrics_of(measured, data.shape) | expected
        metrics |= {f"solver/{name}": value for name, value in predictor.solver_figures.items()}
        _warn_if_poor(metrics, prepared)
        names = {key: name_of(run.config[key]) for key in ("model", "data", "loss")}
        first, last = output_blocks(predictor, splits, measured, baseline)
        blocks = [
            *explanation(baseline),
            *(Note(note, has_rows=True) for note in data.notes),  # The reader quotes odd cells.
            *first,
            *source_against_target(measured, data.shape, baseline),
            *learning_curves(fitted.content["training"]["history"], data.shape),
            *self._components.solver.report(),
            *predictor.model.report(),
            *last,
        ]
        remarks = [*kinds_of_error(measured, prepared.dependence), *guess]
        if predictor.solver_figures.get("kept_warm_start"):
            remarks.append(_KEPT_WARM_START)
        table = results_table(measured, data.shape, baseline, self._components.metrics)
        return Result(
            "{model} on {data}, trained with {loss}".format(**names), metrics, table, blocks, remarks
        )


def _evaluate_splits(fitted: Fitted, prepared: PreparedData, data: Data, run: Run) -> dict[str, Evaluated]:
    """Test rows that the model has trained on are evaluated by a fit without them."""
    splits = {
        name: evaluate(fitted.predictor, name, rows, run.ranks, _known_by_name(rows, data))
        for name, rows in prepared.splits.items()
    }
    for name, fit_without in fitted.tests.items():
        test = fit_without()
        if test:
            splits[name] = evaluate(test.predictor, name, test.rows, run.ranks, test.named)
    return splits


def _fit_baseline(prepared: PreparedData, data: Data, splits: dict[str, Evaluated], seed: int) -> Baseline:
    tests = {name: rows for name, rows in prepared.splits.items() if name in TEST_SPLITS}
    latest = latest_rows(data)
    if latest and "source" in splits:  # The baseline must not see them either.
        tests["source"], prepared = latest, replace(prepared, splits={"train": data.train})
    return baseline_for(prepared, tests, seed)


def _known_by_name(split: Samples, data: Data) -> Tensor | None:
    """The groups of a second file, where it names them. Those beyond the training groups are new."""
    if data.group_names is None or split is not data.target or split.groups is None:
        return None
    return torch.where(split.groups < len(data.group_names[1]), SURE, NEW)


def _finish_checkpoint(file: Path, content: dict[str, Any]) -> None:
    """Add the final model to the last training state, from which a longer run can resume."""
    last = upgrade_training_state(read_checkpoint(file))
    replace_checkpoint(file, last | content | {"training": last["training"]})


def _warn_if_poor(metrics: dict[str, float], data: PreparedData) -> None:
    if data.shape.classification:
        labels = data.splits["train"].targets
        poor = metrics["train/accuracy"] <= labels.bincount().max().item() / len(labels) + _ACCURACY_ATOL
    else:
        poor = metrics.get("train/relative_rmse", 0) >= 1
    if poor:
        warn(
            "The model fits its training rows no better than a constant does. Train for longer, try another "
            "loss or learning rate, or check that the inputs bear on the target."
        )
