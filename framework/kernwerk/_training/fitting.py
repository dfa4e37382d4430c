"""From data and components to a predictor, and to the checkpoint that stores it."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from kernwerk._data.adapters import open_data
from kernwerk._data.dataset import Data
from kernwerk._data.lazy import LazySplit, map_inputs
from kernwerk._data.seeding import seed_torch, seeded
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model, ModelFactory, keeping_modes
from kernwerk._interfaces.outputs import cast_model, gathered_outputs, outputs_of
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Run
from kernwerk._prediction.calibration import synthesise_outputs
from kernwerk._prediction.offset import Offset
from kernwerk._prediction.predictor import Predictor
from kernwerk._prediction.preprocessing import describe_preprocessing
from kernwerk._prediction.trend import Trend
from kernwerk._registry.components import build, expand, packages
from kernwerk._registry.metrics import Metrics, build_metrics
from kernwerk._registry.objects import to_primitives
from kernwerk._storage.checkpoint import FORMAT_VERSION
from kernwerk._tables.encoding import encoding_to_dict
from kernwerk._training.calibrating import calibrate
from kernwerk._training.compatibility import check_compatible
from kernwerk._training.memory import bounded_parameters
from kernwerk._training.options import TrainerOptions
from kernwerk._training.preparation import PreparedData, latest_rows, prepare, sync_across_ranks
from kernwerk._training.refitting import Extras, Fitted, Refitter
from kernwerk_conf import DEFAULT_SOLVER

_Parts = tuple[ModelFactory, Loss, Solver, Metrics]
# Trainer keys by which a run is watched. The further fits of dependent rows leave them out.
_OBSERVERS = (
    "callbacks",
    "logger",
    "profiler",
    "enable_checkpointing",
    "enable_progress_bar",
    "enable_model_summary",
)


def fit(
    data: Any,
    model: Any,
    loss: Any,
    solver: Any = DEFAULT_SOLVER,
    *,
    seed: int = 0,
    trainer: Mapping[str, Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    intervals: bool = True,
) -> Predictor:
    """Train a model as `kernwerk train` does, but in this process and without a run folder.

    Args:
        data: A `Data`; a torch `Dataset`, a `DataLoader` or a `LightningDataModule`; or a name or a config.
        model: A name, a config as for `build`, or any `nn.Module`. An object is trained in place.
        loss: A name, a config, a `Loss`, or a function of (prediction, target).
        solver: A name, a config or a `Solver`.
        seed: The seed of the initial weights, the validation split and the order of the batches.
        trainer: Arguments of Lightning's `Trainer`, including `callbacks` and `logger`, and also `compile`.
        metrics: torchmetrics objects or functions of (predictions, targets) by name, to log and to stop on.
        intervals: Whether to calibrate a regression's `predict_interval`. Some solvers refit to do so.
            False also skips the further fits for rows that depend on each other.

    Returns:
        The best model with its preprocessing, on the CPU.

    Raises:
        KernwerkError: If the components do not work together, or `trainer` asks for several devices.

    Examples:
        >>> from kernwerk import Data, Shape, Split
        >>> x = torch.arange(4.0)[:, None]
        >>> line = fit(Data(Shape((1,), ("y",)), Split(x, 2 * x)), "linear", "mse", "least_squares")
        >>> line.predict([[10]]).round(3)
        array([20.])
    """
    given = {"model": model, "loss": loss, "solver": solver}
    config = {kind: expand(kind, component, kind) for kind, component in given.items()}
    factory, loss, solver = (build(kind, component) for kind, component in given.items())
    check_compatible(factory.cls, loss, solver)
    options = TrainerOptions.checked(trainer or {})
    if options.devices.processes > 1:
        raise KernwerkError("fit works on one device. For several, use `kernwerk train`.")
    config |= {"trainer": to_primitives(trainer or {})}
    run = Run(Path(), seed, {**config, "seed": seed}, False, lambda *_: None, lambda *_: None)
    source = build("data", data) if isinstance(data, str | Mapping) else data
    with (
        open_data(source, seed, run.ranks) as loaded,
        seeded(seed, options.devices.local),
        keeping_modes(model),
    ):
        prepared = prepare(loaded, loss, solver, options.dtype, seed)
        parts = factory, loss, solver, build_metrics(metrics), options
        predictor = fit_prepared(
            prepared, *parts, run, extras=Extras.ALL if intervals else Extras.NONE
        ).predictor
    each: Predictor | None = predictor
    while each is not None:
        each.model.cpu()
        each = each.known
    return predictor


def fit_prepared(
    data: PreparedData,
    factory: ModelFactory,
    loss: Loss,
    solver: Solver,
    metrics: Metrics,
    options: TrainerOptions,
    run: Run,
    file: Path | None = None,
    resume_from: dict[str, Any] | None = None,
    extras: Extras = Extras.ALL,
) -> Fitted:
    """Train and calibrate. `file` gets interim checkpoints."""
    refitter = _refitter(data, (factory, loss, solver, metrics), options, run) if extras else None
    seed_torch(run.seed, options.devices.local)
    with bounded_parameters():
        model = (factory if resume_from is None else factory.for_restoring)(data.shape)
    model = cast_model(model, data.dtype)
    model.set_scaling(data.inputs.mean, data.inputs.scale, data.targets.mean, data.targets.scale)
    loss = loss.double() if data.dtype == torch.float64 else loss
    device, metadata = options.devices.local, _checkpoint_metadata(data, run)
    samples = data.standardised("train", device)
    validation = data.standardised("validation", device) if "validation" in data.splits else None
    is_linear, trend = hasattr(model, "set_coefficients"), None
    if isinstance(samples, Split) and not isinstance(validation, LazySplit):
        metadata["trend"] = run.ranks.on_first(partial(_trend, data, samples, model, is_linear))
        if metadata["trend"]:
            trend = Trend(metadata["trend"]).to(device)
            samples, validation = _detrended(samples, trend), validation and _detrended(validation, trend)

    from kernwerk._training.loop import train  # Lightning takes seconds, so all checks come first.

    trained = train(
        model,
        loss,
        solver,
        samples,
        validation,
        options,
        run,
        metrics=metrics,
        target_scaler=data.targets,
        metadata=metadata,
        file=file,
        resume_from=resume_from,
        continuous_groups=data.continuous_groups,
    )
    if isinstance(samples, LazySplit):
        outputs = map_inputs(partial(outputs_of, trained.model, device=device), samples, run.ranks)
    else:
        outputs = gathered_outputs(trained.model, samples.inputs, run.ranks)
        outputs = outputs if trend is None else outputs + trend.inside(samples.inputs)
    targets, offset = data.standardised_targets(data.splits["train"].targets), Offset(data.shape.n_outputs)
    content = metadata | {
        "model": trained.model.state_dict(),
        "offset": (offset.fit(outputs.cpu(), targets.cpu()) if loss.offset_free else offset).value,
        "mean_output": outputs.double().mean(0).cpu(),
        "finished": True,
        "solver_figures": trained.solver_metrics,  # The key is part of the checkpoint format.
        "training": {"steps": trained.solver_metrics["steps"], "history": trained.history},
    }
    make = partial(Predictor, content, device=device, trust=True, model=trained.model.eval())

    steps, held_out = int(trained.solver_metrics["steps"]), None
    if refitter and not solver.has_own_folds:
        held_out = refitter.across_blocks(make(), solver, steps, extras)
    if data.shape.classification:
        content["output_sample"] = synthesise_outputs(outputs.cpu())
    if data.shape.classification or extras:
        content |= calibrate(make(), data, solver, trained.in_memory, held_out, run.ranks)

    fitted = Fitted(make(), content, held_out, {})
    if refitter and latest_rows(refitter.given):
        fitted.tests["source"] = refitter.before_latest_rows
    if refitter and extras == Extras.ALL and not solver.has_own_folds:
        refitter.add_model_for_known_rows(fitted, is_linear, steps)
    return fitted


def _refitter(data: PreparedData, parts: _Parts, options: TrainerOptions, run: Run) -> Refitter | None:
    """It copies the components before they are trained."""
    if data.dependence is None or not all(isinstance(split, Split) for split in data.splits.values()):
        return None
    try:
        return Refitter(data, partial(_refit, deepcopy(parts), options, run), run.seed, run.ranks)
    except (RuntimeError, TypeError):
        message = (
            "The model or the loss cannot be copied, so there is no second fit for known rows, and the "
            "intervals rest on the validation rows alone. Give the model by its name or by a _target_."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)
        return None


def _trend(data: PreparedData, train: Split, model: Model, is_linear: bool) -> dict[str, Any] | None:
    """A linear model follows any other column by itself, and a classifier's scores only level off."""
    if train.inputs.ndim != 2 or data.is_format_3:
        return None
    raw = None if is_linear or data.shape.classification else cast(Split, data.splits["train"]).inputs
    targets = train.targets * (not data.shape.classification)
    remove = not (is_linear or getattr(model, "has_linear_terms", False))
    found = Trend.of(train.inputs, targets, data.encoding.times if data.encoding else (), raw, remove)
    return dict(found.state_dict()) if found else None


def _detrended(split: Split, trend: Trend) -> Split:
    return replace(split, targets=split.targets - trend.inside(split.inputs))


def _refit(
    parts: _Parts,
    options: TrainerOptions,
    run: Run,
    data: Data,
    extras: Extras,
) -> Fitted:
    """Fit copies of untrained components, without the run's callbacks, loggers and files."""
    factory, loss, solver, metrics = deepcopy(parts)
    keys = {key: value for key, value in options.keys.items() if key not in _OBSERVERS}
    quiet = replace(run, loggers=(), log=lambda *_: None, progress=lambda *_: None, resume=False)
    with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # The run has given its own.
        prepared = sync_across_ranks(
            prepare(data, loss, solver, options.dtype, run.seed, run.ranks), run.ranks
        )
        rest = metrics, replace(options, keys=keys), quiet
        return fit_prepared(prepared, factory, loss, solver, *rest, extras=extras)


def _checkpoint_metadata(data: PreparedData, run: Run) -> dict[str, Any]:
    """What every checkpoint of a run holds beside weights and training state."""
    return {
        "format_version": FORMAT_VERSION,
        "encoding": None if data.encoding is None else encoding_to_dict(data.encoding),
        "target_columns": data.target_columns,
        "range": data.input_range(run.ranks) if data.shape.columns else None,
        **describe_preprocessing(data.shape, data.inputs, data.targets, data.dtype, data.images),
        "config": run.config,
        "packages": sorted(packages("model", run.config["model"])),
        "fingerprint": data.fingerprint,
        "began_before_format_4": data.is_format_3,
    }
