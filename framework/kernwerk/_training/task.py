from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from kernwerk._checkpoint import write_checkpoint
from kernwerk._config.components import build, name_of
from kernwerk._errors import KernwerkWarning
from kernwerk._interfaces.data import Dataset
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import ModelFactory
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._predictor import Predictor
from kernwerk._runs.folder import CHECKPOINT, CONFIG, METRICS, REPORT
from kernwerk._training import summary
from kernwerk._training.compatibility import check_compatible
from kernwerk._training.evaluation import evaluate
from kernwerk._training.fitting import checkpoint_of, make_training
from kernwerk._training.options import TrainerOptions
from kernwerk._training.preparation import Prepared, agreed, prepare
from kernwerk._training.resuming import earlier_state, restore_earlier_defaults
from kernwerk.report import Note

if TYPE_CHECKING:
    from kernwerk._training.module import Training

_KEPT_WARM_START = (
    "This loss did not keep up with its warm start on the validation rows, so the model is the one that the "
    "squared error gave. solver.warm_start=false trains on this loss alone."
)


class Train(Task):
    """Fit a model, and measure it on source and target rows."""

    divisible = True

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
        self._options = TrainerOptions.checked(trainer)
        self._dataset, self._factory, self._loss, self._solver = data, model, loss, solver

    def run(self, run: Run) -> Result:
        if restore_earlier_defaults(run):
            self._loss, self._solver = (build(kind, run.config[kind]) for kind in ("loss", "solver"))
        data = self._dataset.load(run.seed)
        prepared = agreed(prepare(data, self._loss, self._solver, self._options.dtype, run.seed), run.ranks)
        earlier = run.ranks.first(earlier_state(run, prepared) if run.ranks.index == 0 else None)
        training = make_training(prepared, self._factory, self._loss, self._solver, self._options, run)
        training.fit(earlier, save=lambda: _save(training, prepared, run, finished=False))
        predictor = Predictor(_save(training, prepared, run, finished=True), model=training.problem.model)
        metrics = evaluate(predictor, prepared.splits, run.ranks)
        metrics |= {f"solver/{name}": value for name, value in predictor.solver_figures.items()}
        _warn_if_poor(metrics, prepared)
        names = {key: name_of(run.config[key]) for key in ("model", "data", "loss")}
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
            [_KEPT_WARM_START] if predictor.solver_figures.get("kept_warm_start") else [],
        )


def _save(training: Training, data: Prepared, run: Run, finished: bool) -> dict[str, Any]:
    content = checkpoint_of(training, data, run, finished)
    if run.ranks.index == 0:
        for name in (METRICS, REPORT, CONFIG):  # First, so that they never describe another checkpoint.
            (run.folder / name).unlink(missing_ok=True)
        write_checkpoint(run.folder / CHECKPOINT, content)
    return content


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
