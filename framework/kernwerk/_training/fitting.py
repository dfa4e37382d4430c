"""From data and components to the content of a checkpoint. Nothing here reads or writes a file."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from kernwerk._checkpoint import restore
from kernwerk._config.components import build, expand, packages
from kernwerk._encoding.encoding import stored
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Data
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import ModelFactory
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Run
from kernwerk._outputs import cast_model, shared_outputs
from kernwerk._predictor import Predictor, describe_preprocessing
from kernwerk._training.calibrating import calibration_for
from kernwerk._training.compatibility import check_compatible
from kernwerk._training.monitor import offset_for
from kernwerk._training.options import TrainerOptions
from kernwerk._training.preparation import Prepared, prepare

if TYPE_CHECKING:
    from kernwerk._training.module import Training

Component = str | Mapping[str, Any]


def fit(
    data: Data,
    model: Component,
    loss: Component,
    solver: Component = "gradient",
    *,
    seed: int = 0,
    trainer: Mapping[str, Any] | None = None,
) -> Predictor:
    """What `kernwerk train` does, in this process and with no run folder. Components are given as to `build`.

    >>> from kernwerk import Shape, Split
    >>> x = torch.arange(4.0)[:, None]
    >>> line = fit(Data(Shape((1,), ("y",)), Split(x, 2 * x)), "linear", "mse", "least_squares")
    >>> line.predict([[10]]).round(3)
    array([20.])
    """
    given = {"model": model, "loss": loss, "solver": solver}
    config = {kind: expand(kind, component, kind) for kind, component in given.items()}
    factory, built_loss, built_solver = (build(kind, settings) for kind, settings in given.items())
    check_compatible(factory.cls, built_loss, built_solver)
    options = TrainerOptions.checked(dict(trainer or {}))
    if options.devices.processes > 1:
        raise KernwerkError("fit works on one device. For several, use `kernwerk train`.")
    whole = {**config, "trainer": dict(trainer or {}), "seed": seed}
    run = Run(Path(), seed, whole, False, lambda *_: None, lambda *_: None)
    prepared = prepare(data, built_loss, built_solver, options.dtype, seed)
    with torch.random.fork_rng(devices=[]):
        training = make_training(prepared, factory, built_loss, built_solver, options, run)
        training.fit(None, save=lambda: None)
        return Predictor(checkpoint_of(training, prepared, run, finished=True), model=training.problem.model)


def make_training(
    data: Prepared, factory: ModelFactory, loss: Loss, solver: Solver, options: TrainerOptions, run: Run
) -> Training:
    torch.manual_seed(run.seed)
    model = cast_model(factory(data.shape), data.dtype)
    loss = loss.double() if data.dtype == torch.float64 else loss

    from kernwerk._training.module import Training  # Lightning takes seconds, so all checks come first.

    return Training(data, model, loss, solver, options, run)


def checkpoint_of(training: Training, data: Prepared, run: Run, finished: bool) -> dict[str, Any]:
    """The best model so far, ready to predict, beside the state that training goes on from."""
    figures = _figures(training) if finished else {}  # First: a solver may still change the model.
    problem, best = training.problem, training.monitor.best
    model = problem.model
    if best is not None:
        model = deepcopy(model)
        restore(model, best["model"])
    rows = problem.train if finished else training.monitor.sample  # Cheap checkpoints can be frequent.
    outputs = shared_outputs(model, rows.inputs, run.ranks)
    seen = [data.splits[name].inputs for name in ("train", "validation") if name in data.splits]
    content = {
        "encoding": None if data.encoding is None else stored(data.encoding),
        "range": _range_of(seen) if data.shape.columns else None,
        **describe_preprocessing(data.shape, data.inputs, data.targets, data.dtype, data.images),
        "config": run.config,
        "packages": sorted(packages("model", run.config["model"])),
        "model": model.state_dict(),
        "offset": offset_for(problem, outputs, rows.targets).value.cpu(),
        "mean_output": outputs.double().mean(0).cpu(),
        "fingerprint": data.fingerprint,
        "finished": finished,
        "solver_figures": figures,
        "training": training.state(),
    }
    if data.shape.classification and finished:
        content["calibration"] = run.ranks.first(calibration_for(Predictor(content, model=model), data))
    return content


def _figures(training: Training) -> dict[str, float]:
    monitor = training.monitor
    figures: dict[str, float] = {"steps": training.steps}
    # Plain numbers, or the checkpoint would not load.
    figures |= {k: v if type(v) is int else float(v) for k, v in training.solver.finish().items()}
    if monitor.best is not None:
        figures["best_epoch"] = monitor.best["epoch"]
    if monitor.ceiling is not None:
        figures["kept_warm_start"] = int(monitor.holds_warm_start)
    return figures


def _range_of(parts: list[torch.Tensor]) -> torch.Tensor:
    """(2, inputs): the least and the greatest value of each."""
    ends = torch.cat([torch.stack(part.flatten(1).aminmax(dim=0)) for part in parts])
    return torch.stack(ends.double().aminmax(dim=0))
