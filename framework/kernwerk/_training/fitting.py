"""From data and components to a predictor, and to the checkpoint that stores it.

A fit has three steps: `_begin`, the training, and `_complete`. The task `train` takes them through
`fit_prepared`. `fit` and `fit_many` are the ways in from Python.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch

from kernwerk._data.dataset import Data, as_dataset, open_data
from kernwerk._data.lazy import Samples
from kernwerk._data.reading import seed_torch, seeded
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import (
    Model,
    ModelFactory,
    ModuleAdapter,
    cast_model,
    keeping_modes,
    outputs_of,
)
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Run
from kernwerk._prediction.calibration import synthesise_outputs
from kernwerk._prediction.corrections import Offset, Trend
from kernwerk._prediction.pipeline import describe_preprocessing
from kernwerk._prediction.predictor import Predictor, pipeline_of
from kernwerk._registry.components import build
from kernwerk._registry.configs import expand, objects_in, to_primitives
from kernwerk._registry.metrics import Metrics, build_metrics
from kernwerk._registry.objects import forward_of
from kernwerk._registry.stored import packages
from kernwerk._storage.checkpoint import FORMAT_VERSION
from kernwerk._storage.upgrade import FORMAT_3
from kernwerk._tables.encoding import encoding_to_dict
from kernwerk._training.calibrating import calibrate_classifier, calibrate_regression
from kernwerk._training.options import TrainerOptions, bounded_parameters, check_compatible, choose_device
from kernwerk._training.preparation import PreparedData, latest_rows, prepare
from kernwerk._training.refitting import Extras, Fitted, Refitter
from kernwerk.utils import warn
from kernwerk_conf import DEFAULT_SOLVER

if TYPE_CHECKING:
    from kernwerk._training.loop import TrainingResult
    from kernwerk._training.module import SolverModule

# Trainer keys by which a run is watched. Further fits leave them out.
_OBSERVERS = (
    "callbacks",
    "logger",
    "profiler",
    "enable_checkpointing",
    "enable_progress_bar",
    "enable_model_summary",
)


@dataclass(frozen=True)
class Components:
    """What a training is made of, beside its data."""

    factory: ModelFactory
    loss: Loss
    solver: Solver
    metrics: Metrics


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
    batch: Mapping[str, Any] | None = None,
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
        batch: For data of your own, what a batch's items are: any of `inputs`, `target`, `group`, `sensitive`
            and `task`, as the keys of `data` on the command line.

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
    options = _one_device(trainer)
    with _begin_from_arguments(
        options, trainer, intervals, data, model, loss, solver, seed, metrics, batch
    ) as begun:
        return _train_alone(begun)


def fit_many(
    fits: Iterable[Mapping[str, Any]], *, trainer: Mapping[str, Any] | None = None, intervals: bool = True
) -> Iterator[Predictor | KernwerkError]:
    """Make many fits, such as folds, seeds and penalties. Small ones train together, as one stacked model.

    Each gives what `fit` gives, but for rounding. A fit is stacked if its data is a `Data` of columns in
    memory, its components are names or configs, and these allow it: see `Model.stacked_layers`, `Loss.stack`
    and `Solver.stack`. `trainer` may then set only the device, a precision of 32 or 64, `max_epochs` and
    `max_steps`. Other fits are made one at a time, as is an MLP unless its dropout is 0.

    Args:
        fits: For each fit, the arguments `data`, `model` and `loss` of `fit`, and optionally `solver`,
            `seed`, `metrics` and `batch`.
        trainer: As in `fit`, for all fits.
        intervals: As in `fit`, for all fits.

    Yields:
        In the order of `fits`, each one's predictor, or the error that `fit` would have raised.

    Examples:
        >>> from kernwerk import Data, Shape, Split
        >>> x = torch.linspace(-1, 1, 50)[:, None]
        >>> lines = [Data(Shape((1,), ("y",)), Split(x, slope * x)) for slope in (2, 3)]
        >>> found = fit_many({"data": data, "model": "linear", "loss": "mse"} for data in lines)
        >>> [round(float(line.predict([[1]])[0]), 1) for line in found]
        [2.0, 3.0]
    """
    options, done = _one_device(trainer), list[Predictor | KernwerkError]()
    waiting: list[tuple[Mapping[str, Any], _Begun]] = []

    def train_waiting() -> list[Predictor | KernwerkError]:
        try:
            return _train_together([begun for _, begun in waiting])
        except KernwerkError as error:  # A step is shared, so only fits made singly tell whose error it is.
            if len(waiting) == 1:
                return [error]
        return [next(fit_many([each], trainer=trainer, intervals=intervals)) for each, _ in waiting]

    for arguments in fits:
        alone: Predictor | KernwerkError | None
        try:
            with _begin_from_arguments(options, trainer, intervals, **arguments) as begun:
                alone = None if _can_stack(begun) else _train_alone(begun)
        except KernwerkError as error:
            alone = error
        if alone is not None:
            yield from (*done, *train_waiting(), alone)
            done, waiting = [], []
            continue
        from kernwerk._training.stack import is_full

        waiting.append((dict(arguments), begun))
        # Its results wait too: ranks that exchange them in rounds would else take turns to train.
        if is_full([each.module for _, each in waiting]):
            done, waiting = done + train_waiting(), []
    yield from (*done, *train_waiting())


def fit_prepared(
    data: PreparedData,
    components: Components,
    options: TrainerOptions,
    run: Run,
    file: Path | None = None,
    resume_from: dict[str, Any] | None = None,
    extras: Extras = Extras.ALL,
) -> Fitted:
    """Build the model, train it, and calibrate it. `file` gets interim checkpoints."""
    begun = _begin(data, components, options, run, resume_from, extras)
    from kernwerk._training.loop import train

    return _complete(begun, train(begun.module, begun.options, run, file, resume_from))


def complete_trained(
    model: Model,
    steps: int,
    entries: dict[str, Any],
    data: PreparedData,
    solver: Solver,
    options: TrainerOptions,
    run: Run,
) -> Fitted:
    """Calibrate a model that other code has trained. Its checkpoint gets these further `entries`."""
    from kernwerk._training.loop import TrainingResult

    metadata, device = _checkpoint_metadata(data, run) | entries | {"trend": None}, options.devices.local
    samples, extras = data.standardise("train", device), Extras.NONE if entries["unmeasured"] else Extras.ALL
    in_memory, settled = samples.sample(run.seed, run.ranks), {"trainer.accelerator": device.type}
    trained = TrainingResult(model.to(device), {"steps": steps}, [], in_memory, settled)
    return _complete(_Fit(Loss(), solver, metadata, data, samples, options, run, extras, None), trained)


@dataclass(frozen=True)
class _Fit:
    """What it takes to complete a fit after its training."""

    loss: Loss
    solver: Solver
    metadata: dict[str, Any]
    data: PreparedData
    #: Standardised, and without any trend.
    samples: Samples
    #: With the device that was chosen for this fit.
    options: TrainerOptions
    run: Run
    extras: Extras
    #: There is one only where further fits may be needed.
    refitter: Refitter | None


@dataclass(frozen=True)
class _Begun(_Fit):
    """A fit that is ready for its first step."""

    module: SolverModule


def _begin(
    data: PreparedData,
    components: Components,
    options: TrainerOptions,
    run: Run,
    resume_from: dict[str, Any] | None,
    extras: Extras,
) -> _Begun:
    """Build the model, choose its device, standardise the samples that it trains on, and start the solver."""
    loss = components.loss.double() if data.dtype == torch.float64 else components.loss
    untrained = _copy_for_refits(data, components) if extras else None
    seed_torch(run.seed, options.devices.local)
    model = _build_model(components.factory, data, is_resumed=resume_from is not None)
    options = choose_device(options, model, loss, components.solver, data.splits["train"], resume_from)
    refitter = None
    if untrained is not None:
        refitter = Refitter(data, partial(_refit, untrained, options, run), run.seed, run.ranks)
    samples, validation, trend_state = _training_samples(data, model, options.devices.local, run.ranks)

    # Lightning takes seconds to import, so all checks come first.
    from kernwerk._training.loop import make_module

    module = make_module(
        model,
        loss,
        components.solver,
        samples,
        validation,
        options,
        run,
        metrics=components.metrics,
        target_scaler=data.targets,
        metadata=_checkpoint_metadata(data, run) | {"trend": trend_state},
        resume_from=resume_from,
        given=data.given,
    )
    return _Begun(loss, module.solver, module.metadata, data, samples, options, run, extras, refitter, module)


def _complete(begun: _Fit, trained: TrainingResult) -> Fitted:
    data, samples, run, extras, refitter = begun.data, begun.samples, begun.run, begun.extras, begun.refitter
    solver, metadata, device = begun.solver, begun.metadata, begun.options.devices.local

    # 1. Fit the offset. With it, `content` is a checkpoint that predicts.
    outputs = samples.map_inputs(partial(outputs_of, trained.model), run.ranks)
    if metadata["trend"]:
        outputs = outputs + samples.map_inputs(Trend(metadata["trend"]).to(device).inside)
    content = metadata | {
        "model": trained.model.state_dict(),
        "offset": _fit_final_offset(outputs, data, begun.loss),
        "mean_output": outputs.double().mean(0).cpu(),
        "finished": True,
        "solver_figures": trained.solver_metrics,  # The key is part of the checkpoint format.
        "training": {"steps": trained.solver_metrics["steps"], "history": trained.history},
    }
    make_predictor = partial(Predictor, content, device=device, trust=True, model=trained.model.eval())

    # 2. Calibrate the probabilities or the intervals.
    steps, held_out = int(trained.solver_metrics["steps"]), None
    if refitter and not solver.has_own_folds:
        held_out = refitter.across_folds(make_predictor(), solver, steps, extras)
    if data.shape.classification:
        content["output_sample"] = synthesise_outputs(outputs.cpu())
    if data.shape.has_probabilities:
        content |= calibrate_classifier(pipeline_of(make_predictor()), data, held_out, run.ranks)
    elif extras:
        pipeline = pipeline_of(make_predictor())
        content |= calibrate_regression(pipeline, data, solver, trained.in_memory, held_out, run.ranks)

    # 3. Rows that depend on each other also get a test on the latest, and a second model for known subjects.
    if data.dependence is None:
        refitter = held_out = None
    is_reusable = not isinstance(samples, Split) and outputs.isfinite().all()
    fitted = Fitted(
        make_predictor(), content, held_out, {}, outputs.cpu() if is_reusable else None, trained.settled
    )
    if refitter and latest_rows(data.given):
        fitted.tests["source"] = refitter.before_latest_rows
    if refitter and extras == Extras.ALL and not solver.has_own_folds:
        refitter.add_model_for_known_rows(fitted, _is_linear(trained.model), steps)
    return fitted


def _one_device(trainer: Mapping[str, Any] | None) -> TrainerOptions:
    options = TrainerOptions.parse(trainer or {})
    if options.devices.processes > 1:
        raise KernwerkError("fit works on one device. For several, use `kernwerk train`.")
    return options


@contextmanager
def _begin_from_arguments(
    options: TrainerOptions,
    trainer: Mapping[str, Any] | None,
    intervals: bool,
    /,
    data: Any,
    model: Any,
    loss: Any,
    solver: Any = DEFAULT_SOLVER,
    seed: int = 0,
    metrics: Mapping[str, Any] | None = None,
    batch: Mapping[str, Any] | None = None,
) -> Iterator[_Begun]:
    """Inside the block, the data is open and the global generators are the fit's own."""
    given = {"model": model, "loss": loss, "solver": solver}
    config: dict[str, Any] = {kind: expand(kind, component, kind) for kind, component in given.items()}
    factory, loss, solver = (build(kind, component) for kind, component in given.items())
    check_compatible(factory.cls, loss, solver)
    config |= {"trainer": to_primitives(trainer or {}), "seed": seed}
    run = Run(Path(), seed, config, False, lambda *_: None, lambda *_: None)

    source = build("data", data) if isinstance(data, str | Mapping) else data
    with (
        open_data(as_dataset(source, batch), seed, run.ranks, forward_of(factory)) as loaded,
        seeded(seed, options.devices.local),
        keeping_modes(model),
    ):
        prepared = prepare(loaded, loss, solver, options.dtype, seed, run.ranks)
        components = Components(factory, loss, solver, build_metrics(metrics))
        yield _begin(prepared, components, options, run, None, Extras.ALL if intervals else Extras.NONE)


def _train_alone(begun: _Begun) -> Predictor:
    from kernwerk._training.loop import train

    return _on_cpu(_complete(begun, train(begun.module, begun.options, begun.run)).predictor)


def _can_stack(begun: _Begun) -> bool:
    from kernwerk._training.stack import can_stack

    # Several fits may have been given one object, and other data may be closed before the stack trains.
    in_memory = all(isinstance(split, Split) for split in begun.data.splits.values())
    has_objects = any(objects_in(begun.run.config)) or begun.module.metrics
    return in_memory and not has_objects and can_stack(begun.module, begun.options)


def _train_together(fits: list[_Begun]) -> list[Predictor | KernwerkError]:
    if not fits:
        return []
    from kernwerk._training.stack import train_stacked

    def complete(begun: _Begun, trained: TrainingResult) -> Predictor | KernwerkError:
        try:
            with seeded(begun.run.seed, begun.options.devices.local):
                return _on_cpu(_complete(begun, trained).predictor)
        except KernwerkError as error:
            return error

    results = zip(fits, train_stacked([each.module for each in fits]), strict=True)
    return [found if isinstance(found, KernwerkError) else complete(each, found) for each, found in results]


def _build_model(factory: ModelFactory, data: PreparedData, is_resumed: bool) -> Model:
    with bounded_parameters():
        model = factory.for_restoring(data.shape) if is_resumed else factory(data.shape)
    model = cast_model(model, data.dtype)
    if data.shape.parts and isinstance(model, ModuleAdapter):  # Made-up values might be none that it takes.
        model.try_on(data.inputs.apply(data.splits["train"][:2].load().inputs, data.dtype))
    elif data.shape.parts:
        raise KernwerkError(
            f"{type(model).__name__} takes one tensor of floats. Name its class as model._target_."
        )
    model.set_scaling(data.inputs.mean, data.inputs.scale, data.targets.mean, data.targets.scale)
    return model


def _training_samples(
    data: PreparedData, model: Model, device: torch.device, ranks: Ranks
) -> tuple[Samples, Samples | None, dict[str, Any] | None]:
    """The standardised training and validation samples without any trend, and the state of that `Trend`."""
    samples = data.standardise("train", device)
    validation = data.standardise("validation", device) if "validation" in data.splits else None
    if not (isinstance(samples, Split) and isinstance(validation, Split | None)):  # A trend needs all inputs.
        return samples, validation, None
    state = ranks.on_first(partial(_fit_trend, data, samples, model))
    if not state:
        return samples, validation, None
    trend = Trend(state).to(device)
    return (
        _remove_trend(samples, trend),
        None if validation is None else _remove_trend(validation, trend),
        state,
    )


def _is_linear(model: Model) -> bool:
    return hasattr(model, "set_coefficients")


def _fit_trend(data: PreparedData, train: Split, model: Model) -> dict[str, Any] | None:
    """A linear model follows any other column by itself, and a classifier's scores only level off."""
    if train.inputs.ndim != 2 or data.given.cv == FORMAT_3:
        return None
    is_linear = _is_linear(model)
    raw = None if is_linear or data.shape.has_probabilities else cast(Split, data.splits["train"]).inputs
    targets = torch.zeros_like(train.targets) if data.shape.has_probabilities else train.targets
    remove = not (is_linear or getattr(model, "has_linear_terms", False))
    found = Trend.of(train.inputs, targets, data.given._time_columns, raw, remove)
    return dict(found.state_dict()) if found else None


def _remove_trend(split: Split, trend: Trend) -> Split:
    return replace(split, targets=split.targets - trend.inside(split.inputs))


def _fit_final_offset(outputs: torch.Tensor, data: PreparedData, loss: Loss) -> torch.Tensor:
    offset = Offset(data.shape.n_outputs)
    if loss.offset_free:
        offset.fit(outputs.cpu(), data.standardise_targets(data.splits["train"].targets).cpu())
    return offset.value


def _on_cpu(predictor: Predictor) -> Predictor:
    predictor.model.cpu()
    if predictor.known is not None:
        _on_cpu(predictor.known)
    return predictor


def _copy_for_refits(data: PreparedData, components: Components) -> Components | None:
    """Further fits need the components as they are before training, and rows in memory."""
    has_residuals = type(components.solver).held_out_residuals is not Solver.held_out_residuals
    has_others = "source" in data.splits if data.shape.has_probabilities else has_residuals
    is_needed = data.dependence is not None or not (has_others or "validation" in data.splits)
    if not (is_needed and all(isinstance(split, Split) for split in data.splits.values())):
        return None
    try:
        return deepcopy(components)
    except (RuntimeError, TypeError):
        warn(
            "The model or the loss cannot be copied, so there are no further fits for the intervals "
            "or for known rows. Give the model by its name or by a _target_."
        )
        return None


def _refit(untrained: Components, options: TrainerOptions, run: Run, data: Data, extras: Extras) -> Fitted:
    """Fit copies of the components, without the run's callbacks, loggers and files."""
    components = deepcopy(untrained)
    keys = {key: value for key, value in options.keys.items() if key not in _OBSERVERS}
    quiet = replace(run, loggers=(), log=lambda *_: None, progress=lambda *_: None, resume=False)
    with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # The run has given its own.
        prepared = prepare(data, components.loss, components.solver, options.dtype, run.seed, run.ranks)
        return fit_prepared(prepared, components, replace(options, keys=keys), quiet, extras=extras)


def _checkpoint_metadata(data: PreparedData, run: Run) -> dict[str, Any]:
    """What every checkpoint of a run holds beside weights and training state."""
    given = data.given
    return {
        "format_version": FORMAT_VERSION,
        "encoding": None if given.encoding is None else encoding_to_dict(given.encoding),
        "target_columns": given.target_columns,
        "batch_layout": given._layout and asdict(given._layout),
        "range": data.input_range(run.ranks) if data.shape.columns else None,
        **describe_preprocessing(data.shape, data.inputs, data.targets, data.dtype, given.images),
        "config": run.config,
        "packages": sorted(packages("model", run.config["model"])),
        "fingerprint": data.fingerprint,
        "began_before_format_4": given.cv == FORMAT_3,
    }
