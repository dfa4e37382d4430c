import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.adapters import open_data
from kernwerk._data.dataset import Data, Dataset
from kernwerk._data.lazy import LazySplit
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Split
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
from kernwerk._training import summary
from kernwerk._training.baseline import baseline_for
from kernwerk._training.compatibility import check_compatible
from kernwerk._training.evaluation import TEST_SPLITS, Evaluated, evaluate, measure, metrics_of
from kernwerk._training.fitting import fit_prepared
from kernwerk._training.options import TrainerOptions
from kernwerk._training.output_report import output_blocks
from kernwerk._training.preparation import PreparedData, latest_rows, prepare, sync_across_ranks
from kernwerk._training.resuming import checkpoint_to_resume, replace_checkpoint, restore_earlier_defaults
from kernwerk.report import Note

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
        self._dataset, self._factory, self._loss, self._solver = data, model, loss, solver
        self._metrics = build_metrics(metrics)

    def run(self, run: Run) -> Result:
        has_changed, is_format_3 = restore_earlier_defaults(run)
        if has_changed:
            parts = (build(kind, run.config[kind]) for kind in ("data", "model", "loss", "solver"))
            self._dataset, self._factory, self._loss, self._solver = parts
        with open_data(self._dataset, run.seed, run.ranks) as data:
            return self._run_on(replace(data, cv=FORMAT_3) if is_format_3 else data, run)

    def _run_on(self, data: Data, run: Run) -> Result:
        file = run.folder / CHECKPOINT
        prepared = prepare(data, self._loss, self._solver, self._options.dtype, run.seed, run.ranks)
        prepared = sync_across_ranks(prepared, run.ranks)
        resume_from = run.ranks.first(checkpoint_to_resume(run, prepared) if run.ranks.index == 0 else None)
        parts = self._factory, self._loss, self._solver, self._metrics, self._options
        predictor, content, held_out, own_fits = fit_prepared(prepared, *parts, run, file, resume_from)
        if run.ranks.index == 0:
            _finish_checkpoint(file, content)
        splits = {
            name: evaluate(predictor, name, rows, run.ranks, _named(rows, data))
            for name, rows in prepared.splits.items()
        }
        tests = {name: rows for name, rows in prepared.splits.items() if name in TEST_SPLITS}
        for name, fit_without in own_fits.items():
            if found := fit_without():
                splits[name] = evaluate(found.predictor, name, found.rows, run.ranks, found.named)
        earlier = prepared
        if (latest := latest_rows(data)) and "source" in splits:  # The baseline must not see them either.
            tests["source"], earlier = latest, replace(prepared, splits={"train": data.train})
        baseline = baseline_for(earlier, tests, run.seed)
        measured = {
            name: measure(split, splits["train"], data.shape, self._metrics, baseline.scores.get(name))
            for name, split in splits.items()
        }
        if held_out:
            scores = pipeline_of(predictor).scores_to_logits(held_out.scores)
            folds = Evaluated(held_out.rows.targets, scores, held_out.rows.blocks)
            measured["folds"] = measure(folds, splits["train"], data.shape, self._metrics)
        expected, guess = summary.expected_error(measured if latest else {}, data.shape)
        metrics = metrics_of(measured, data.shape) | expected
        metrics |= {f"solver/{name}": value for name, value in predictor.solver_figures.items()}
        _warn_if_poor(metrics, prepared)
        names = {key: name_of(run.config[key]) for key in ("model", "data", "loss")}
        first, last = output_blocks(predictor, splits, measured, baseline)
        return Result(
            "{model} on {data}, trained with {loss}".format(**names),
            metrics,
            summary.results_table(measured, data.shape, baseline, self._metrics),
            [
                *summary.explanation(baseline),
                *(Note(note, has_rows=True) for note in data.notes),  # The reader quotes odd cells.
                *first,
                *summary.source_against_target(measured, data.shape, baseline),
                *summary.learning_curves(content["training"]["history"], data.shape),
                *self._solver.report(),
                *predictor.model.report(),
                *last,
            ],
            [
                *summary.kinds_of_error(measured, prepared.dependence),
                *guess,
                *([_KEPT_WARM_START] if predictor.solver_figures.get("kept_warm_start") else []),
            ],
        )


def _named(split: Split | LazySplit, data: Data) -> Tensor | None:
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
        message = (
            "The model fits its training rows no better than a constant does. Train for longer, try another "
            "loss or learning rate, or check that the inputs bear on the target."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)
