from __future__ import annotations

import warnings
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from kernwerk._checkpoint import read_checkpoint, restore, write_checkpoint
from kernwerk._config.components import NAME, flatten, packages
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Dataset
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import ModelFactory
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._predictor import Predictor, cast_model, describe_preprocessing, shared_outputs
from kernwerk._runs.folder import CHECKPOINT, CONFIG, METRICS, REPORT
from kernwerk._training import summary
from kernwerk._training.compatibility import check_compatible
from kernwerk._training.evaluation import evaluate
from kernwerk._training.monitor import offset_for
from kernwerk._training.options import TrainerOptions
from kernwerk._training.preparation import Prepared, agreed, prepare
from kernwerk.report import Note

if TYPE_CHECKING:
    from kernwerk._training.module import Training


class Train(Task):
    """Fit a model, and measure it on source and target rows."""

    divisible = True

    def __init__(
        self, data: Dataset, model: ModelFactory, loss: Loss, solver: Solver, trainer: dict[str, Any]
    ) -> None:
        check_compatible(model.cls, loss, solver)
        self._options = TrainerOptions.checked(trainer)
        self._dataset, self._factory, self._loss, self._solver = data, model, loss, solver

    def run(self, run: Run) -> Result:
        data = self._dataset.load(run.seed)
        prepared = agreed(prepare(data, self._loss, self._solver, self._options.dtype, run.seed), run.ranks)
        earlier = run.ranks.first(_earlier_state(run, prepared) if run.ranks.index == 0 else None)
        torch.manual_seed(run.seed)
        model = cast_model(self._factory(data.shape), prepared.dtype)
        loss = self._loss.double() if prepared.dtype == torch.float64 else self._loss

        from kernwerk._training.module import Training  # Lightning takes seconds, so all checks come first.

        training = Training(prepared, model, loss, self._solver, self._options, run)
        training.fit(earlier, save=lambda: _save(training, prepared, run, finished=False))
        figures = {f"solver/{name}": value for name, value in self._solver.finish().items()}
        predictor = Predictor(_save(training, prepared, run, finished=True))
        metrics = evaluate(predictor, prepared.splits, run.ranks) | {
            "solver/steps": training.steps,
            **figures,
        }
        if training.monitor.best is not None:
            metrics["solver/best_epoch"] = training.monitor.best["epoch"]
        _warn_if_poor(metrics, prepared)
        names = {key: run.config[key][NAME] for key in ("model", "data", "loss")}
        return Result(
            "{model} on {data}, trained with {loss}".format(**names),
            metrics,
            summary.results_table(metrics, data.shape),
            [
                *map(Note, data.notes),
                *summary.source_against_target(metrics, data.shape),
                *summary.learning_curves(training.history, data.shape),
                *self._solver.report(),
                *predictor.model.report(),
            ],
        )


def _save(training: Training, data: Prepared, run: Run, finished: bool) -> dict[str, Any]:
    """Store the best model so far, ready to predict, beside the state that training goes on from."""
    problem, best = training.problem, training.monitor.best
    model = problem.model
    if best is not None:
        model = deepcopy(model)
        restore(model, best["model"])
    outputs = shared_outputs(model, problem.train.inputs, run.ranks)
    content = {
        **describe_preprocessing(data.shape, data.inputs, data.targets, data.dtype),
        "config": run.config,
        "packages": sorted(packages("model", run.config["model"])),
        "model": model.state_dict(),
        "offset": offset_for(problem, outputs, problem.train.targets).value.cpu(),
        "mean_output": outputs.double().mean(0).cpu(),
        "fingerprint": data.fingerprint,
        "finished": finished,
        "training": training.state(),
    }
    if run.ranks.index == 0:
        for name in (METRICS, REPORT, CONFIG):  # First, so that they never describe another checkpoint.
            (run.folder / name).unlink(missing_ok=True)
        write_checkpoint(run.folder / CHECKPOINT, content)
    return content


def _earlier_state(run: Run, data: Prepared) -> dict[str, Any] | None:
    if not run.resume:
        return None
    if not (run.folder / CHECKPOINT).exists():
        warnings.warn(
            f"{run.folder} has no checkpoint, so the run starts anew.", KernwerkWarning, stacklevel=2
        )
        return None
    stored = read_checkpoint(run.folder)
    before, now = flatten(stored["config"]), flatten(run.config)
    for key in before:
        matters = key.partition(".")[0] in ("data", "model", "loss", "solver", "seed") or "precision" in key
        if matters and now.get(key) != before[key]:
            raise KernwerkError(
                f"The run in {run.folder} had {key}={before[key]}, not {now.get(key)}. To resume it, repeat "
                "its overrides; to start anew, use overwrite=true in place of resume=true."
            )
    if stored["fingerprint"] != data.fingerprint:
        raise KernwerkError(
            f"The training rows or columns are not those of the run in {run.folder}. Restore the data, "
            "or start anew with overwrite=true in place of resume=true."
        )
    return stored["training"]


def _warn_if_poor(metrics: dict[str, float], data: Prepared) -> None:
    if data.shape.classification:
        labels = data.splits["train"].targets
        poor = metrics["train/accuracy"] <= labels.bincount().max().item() / len(labels) + 1e-12
    else:
        poor = metrics.get("train/relative_rmse", 0) >= 1
    if poor:
        message = (
            "The model fits its training rows no better than a constant does. Train for longer, try another "
            "loss or learning rate, or check that the inputs bear on the target."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)
