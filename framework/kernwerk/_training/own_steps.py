"""The task `train` for a LightningModule that has its own `training_step`.

`try_module` shows whether a run has one, and `train_own_steps` has the steps. The module trains as under
a Trainer of the user's. Only then does the run try whether it makes a `Predictor`.
"""

import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from kernwerk._data.batches import Forward
from kernwerk._data.dataset import BATCH_HOOKS, Data, DataAdapter, Dataset, defines, is_data_module, open_data
from kernwerk._data.reading import reseed, seed_torch, seeded, wrap_user_error
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import missing_arguments
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Result, Run
from kernwerk._prediction.modules import restore_model
from kernwerk._registry.configs import expand, flatten, name_of
from kernwerk._registry.discovery import installed
from kernwerk._registry.objects import ModuleFactory
from kernwerk._registry.stored import packages
from kernwerk._storage.checkpoint import FORMAT_VERSION, StepEntry, read_checkpoint
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._training.chosen import with_chosen
from kernwerk._training.evaluation import evaluate
from kernwerk._training.fitting import Components, complete_trained
from kernwerk._training.options import TrainerOptions, bounded_parameters
from kernwerk._training.own_outputs import choose_output, input_places
from kernwerk._training.preparation import PreparedData, latest_rows, prepare
from kernwerk._training.refitting import Fitted
from kernwerk._training.report import make_result
from kernwerk._training.resuming import checkpoint_to_resume, finish_checkpoint
from kernwerk.report import Block, Lines, Note, Table
from kernwerk.utils import list_some, warn

if TYPE_CHECKING:
    from kernwerk._training.own_loop import Outcome

#: Trainer keys that mean to such a module what they mean in Lightning. Other runs refuse or replace them.
OWN_KEYS = (
    "inference_mode",
    "limit_test_batches",
    "max_epochs",
    "reload_dataloaders_every_n_epochs",
    "sync_batchnorm",
    "use_distributed_sampler",
)
# More plots would bury the rest of the report.
_MAX_CURVES = 12


def may_have_own_steps(factory: ModelFactory) -> bool:
    """A function tells only when it is called."""
    if not isinstance(factory, ModuleFactory) or factory.own_steps is False:
        return False
    return factory.own_steps or factory.module_class is None or _has_own_steps(factory.module_class)


def _has_own_steps(cls: type) -> bool:
    """Without importing Lightning, whose two packages each define the class."""
    return any(base.__name__ == "LightningModule" for base in cls.__mro__) and defines(cls, "training_step")


def try_module(
    factory: ModelFactory, load: Callable[[], Data], run: Run, began_with_forward: bool
) -> nn.Module | None:
    """Build the model if it may keep its steps, and say in `run.config` if it does. `load` opens the data."""
    if not (isinstance(factory, ModuleFactory) and may_have_own_steps(factory)):
        return None
    if began_with_forward:
        if factory.own_steps:
            raise KernwerkError(
                f"The run in {run.folder} began with model.own_steps=false. Set that again to resume it."
            )
        return None
    shape = load().shape if "shape" in missing_arguments(factory.source, run.config["model"]) else None
    seed_torch(run.seed, None)
    with bounded_parameters():
        module = factory.make(cast(Any, shape))
    name = name_of(run.config["model"])
    if _has_own_steps(type(getattr(module, "_orig_mod", None))):
        raise KernwerkError(
            f"{name} compiles its module. Return that as it is, and set trainer.compile=true."
        )
    if _has_own_steps(type(module)):
        run.config["model"] = run.config["model"] | {"own_steps": True}
        return cast(nn.Module, module)
    if factory.own_steps:
        raise KernwerkError(
            f"{name} is not a LightningModule with a training_step. Leave out model.own_steps."
        )
    reseed(run.seed)  # The run builds this model again, as if it had not been tried.
    return module if isinstance(module, nn.Module) else None


def train_own_steps(
    module: nn.Module,
    dataset: Dataset,
    load: Callable[[], Data],
    parts: Components,
    options: TrainerOptions,
    run: Run,
) -> Result:
    """Fit and test the module. `load` gives the `Data` of `dataset`."""
    name, file, ranks = type(module).__name__, run.folder / CHECKPOINT, run.ranks
    with ExitStack() as stack:
        # 1. Kernwerk's data is split and standardised. The user's own is passed on as it is.
        source = _find_source(module, dataset, run)
        _refuse_unused(name, _solver_keys_for(source), run)
        pinned = dataset.pinned(source) if isinstance(dataset, DataAdapter) else DataAdapter(lambda: source)
        open_source = partial(open_data, pinned, run.seed, ranks, Forward.of(type(module)))
        data = None
        if isinstance(source, Data | Dataset):
            loaded = load() if source is dataset else stack.enter_context(open_source())
            data = _prepare_for_steps(loaded, parts.solver, options, run)
        elif is_data_module(source):
            stack.enter_context(_set_up_once(source, run.seed))

        # 2. Train and test under the module's own Lightning.
        from kernwerk._training.own_loop import PreparedDataModule, fit_and_test

        if data is None:
            batches = None if source is module else _as_loader(source, parts.solver.batch_size)
        else:
            batches = PreparedDataModule(data, parts.solver.batch_size, run.seed)
        resume_from = ranks.first(checkpoint_to_resume(run, data) if ranks.index == 0 else None)
        metadata = _checkpoint_metadata(name, data, run)
        outcome = fit_and_test(module, batches, options, run, metadata, resume_from)

        # 3. Make a predictor of it, if that is possible.
        fitted, reason = None, _objection(module, outcome)
        if reason is None:
            try:
                shown = ranks.first(outcome.batches)
                pinned.infer_items(shown[0], input_places(module, shown[0]), Forward.of(type(module)))
                data = data or _prepare_as_it_is(stack.enter_context(open_source()), parts, options, run)
                fitted = _make_predictor(module, replace(outcome, batches=shown), data, parts, options, run)
            except Exception as error:  # The model is trained, and its run must not fail for this.
                reason = f"{str(wrap_user_error(error, 'Calling it')).removesuffix('.')}."
        if reason and re.search(r"data\.(target|inputs|group|task)\b", reason):
            reason += " To set that without training again, repeat the train command with resume=true."
        refusal = reason and f"Kernwerk cannot predict with {name}. {reason} {_how_to_open(name)}"
        if ranks.index == 0:
            content = fitted.content if fitted else metadata | {"finished": True}
            finish_checkpoint(file, content | {"cannot_predict": refusal})

        # 4. Report what it has logged, and how it predicts.
        title = f"{name} on {'its own data' if source is module else name_of(run.config['data'])}"
        logged = _logged_result(f"{title}, trained by its own steps", outcome)
        if fitted is None or data is None or fitted.content["unmeasured"]:
            if parts.metrics:
                warn(f"metrics.{min(parts.metrics)} was not measured, since that needs predicted targets.")
            return replace(logged, notes=[fitted.content["unmeasured"] if fitted else str(refusal)])
        measured = make_result(title, fitted, data, evaluate(fitted, data, parts.metrics, run), parts.solver)
        own = [logged.summary] if outcome.curves or outcome.tested else []
        blocks, metrics = [*own, *logged.blocks, *measured.blocks], measured.metrics | logged.metrics
        both = replace(measured, title=logged.title, metrics=metrics, blocks=blocks, printed=own)
        return with_chosen(both, run, fitted, data, {"data": dataset})


# The data, and the settings that it leaves without effect


def _find_source(module: nn.Module, dataset: Dataset, run: Run) -> Any:
    """The user's own object, or a `Dataset`. A module may have its own loaders, which any data replaces."""
    if defines(module, "train_dataloader") and not _chosen_keys("data", run):
        return module
    return dataset.make_source(run.seed, run.ranks) if isinstance(dataset, DataAdapter) else dataset


def _chosen_keys(kind: str, run: Run) -> list[str]:
    """The keys of a component that the command line sets, or that are not at the task's defaults."""
    import yaml

    listed = yaml.safe_load(installed().files["train"].path.read_text("utf-8"))["defaults"]
    (name,) = (entry[kind] for entry in listed if isinstance(entry, dict) and kind in entry)
    defaults = flatten(expand(kind, name, kind), kind)
    changed = [key for key, value in flatten(run.config[kind], kind).items() if value != defaults.get(key)]
    return [key for key in (*run._overridden, *changed) if key.partition(".")[0] == kind]


def _solver_keys_for(source: Any) -> Collection[str]:
    """Those that have an effect, where the run makes the batches."""
    if isinstance(source, Data | Dataset):
        return "solver.batch_size", "solver.validation_fraction"
    return () if _has_batches(source) else ("solver.batch_size",)


def _has_batches(source: Any) -> bool:
    return isinstance(source, DataLoader) or is_data_module(source)


def _refuse_unused(name: str, used: Collection[str], run: Run) -> None:
    for key in (*_chosen_keys("loss", run), *_chosen_keys("solver", run)):
        if key not in used:
            value = flatten(run.config).get(key)
            raise KernwerkError(
                f"{key}{'' if value is None else f'={value}'} has no effect, since {name} has its own "
                "training_step. Leave it out, or add model.own_steps=false to train only its forward."
            )


def _as_loader(source: Any, batch_size: int | None) -> Any:
    if _has_batches(source):
        return source
    return DataLoader(source, batch_size or len(source), shuffle=not isinstance(source, IterableDataset))


def _prepare_for_steps(data: Data, solver: Solver, options: TrainerOptions, run: Run) -> PreparedData:
    """A series keeps its latest rows as the test set, since there is no second fit without them."""
    latest = latest_rows(data)
    rest = data if latest is None else replace(data, source=None)
    prepared = prepare(rest, Loss(), solver, options.dtype, run.seed, run.ranks)
    return prepared if latest is None else replace(prepared, splits=prepared.splits | {"source": latest})


@contextmanager
def _set_up_once(owner: Any, seed: int) -> Iterator[None]:
    """Keep each stage of a data module until the block ends, so that evaluation sees the Trainer's split."""
    stages: list[str] = []
    # Partials, because a loader's workers may get a pickle of the data module.
    vars(owner).update(setup=partial(_set_up, owner.setup, seed, stages), teardown=partial(_postpone))
    try:
        yield
    finally:
        del owner.setup, owner.teardown
        for stage in stages:
            owner.teardown(stage=stage)


def _set_up(setup: Callable[..., None], seed: int, stages: list[str], stage: str) -> None:
    if stage not in stages:
        with seeded(seed):  # A random_split is then the same on every rank, in both stages and on resuming.
            setup(stage=stage)
        stages.append(stage)


def _postpone(stage: str) -> None:
    return None


# The checkpoint and its predictor


def _checkpoint_metadata(name: str, data: PreparedData | None, run: Run) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "config": run.config,
        "packages": sorted(packages("model", run.config["model"])),
        "fingerprint": data and data.fingerprint,
        "began_before_format_4": False,
        "finished": False,
        "cannot_predict": f"This run is unfinished, and resume=true finishes it. {_how_to_open(name)}",
    }


def _how_to_open(name: str) -> str:
    return f"Open its {CHECKPOINT} with {name}.load_from_checkpoint."


def _objection(module: nn.Module, outcome: "Outcome") -> str | None:
    """What shows, without a pass over the data, that the module does not map inputs to predictions."""
    if not (defines(module, "forward") or defines(module, "predict_step")):
        return "It has neither a forward nor a predict_step."
    if not outcome.batches:
        return "Its data is a stream, which may have no end."
    if any(defines(module, hook) for hook in BATCH_HOOKS):
        return "Its hooks change a batch before a step gets it."
    return None


def _prepare_as_it_is(data: Data, parts: Components, options: TrainerOptions, run: Run) -> PreparedData:
    """The user's data as the module has seen it: nothing is held out, mended or standardised."""
    is_binary = ((data.train.targets == 0) | (data.train.targets == 1)).all()
    is_open = not (data.shape.classification or data.shape.multilabel)
    if is_binary and is_open and data._layout and data._layout.task == "auto":
        raise KernwerkError(
            "Its targets are floats of 0 and 1. Set data.task=multilabel if forward gives their logits, and "
            "else data.task=regression."
        )
    solver = copy(parts.solver)
    solver.validation_fraction = 0
    plain = replace(data, cv="rows", fix_typos=False)
    prepared = prepare(plain, Loss(), solver, options.dtype, run.seed, run.ranks)
    return replace(prepared, targets=Scaler.identity())


def _make_predictor(
    module: nn.Module,
    outcome: "Outcome",
    data: PreparedData,
    parts: Components,
    options: TrainerOptions,
    run: Run,
) -> Fitted:
    """From the checkpoint and a new module, as `load` will."""
    stored = run.ranks.on_first(lambda: read_checkpoint(run.folder)["state_dict"])
    weights = {"model": {f"module.{k}": value for k, value in stored.items()}, "shape": asdict(data.shape)}

    def restore(step: StepEntry | None) -> Model:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*already saved during checkpointing")  # It was said before.
            return restore_model(cast(Any, weights | {"predict_step": step}), data.dtype, parts.factory, True)

    if run.ranks.count > 1:  # Each rank's buffers have followed its own last batch.
        module.load_state_dict(stored, strict=False)
    with run.ranks.failing_together():
        output = choose_output(module, outcome.batches, data, restore, run)
    output = run.ranks.first(output)
    entries = {"predict_step": output.step, "unmeasured": output.unmeasured}
    return complete_trained(restore(output.step), outcome.steps, entries, data, parts.solver, options, run)


# The report


def _logged_result(title: str, outcome: "Outcome") -> Result:
    """The last value of all that the module has logged, and the curves of those that changed."""
    last = {name: values[-1] for name, (_, values) in outcome.curves.items()} | outcome.tested
    lacking = [name for name, value in last.items() if not math.isfinite(value)]
    if lacking:
        warn(f"The results lack {list_some(lacking)}, which the module last logged as NaN or infinity.")
    metrics: dict[str, float] = {name: value for name, value in last.items() if name not in lacking}
    table = Table(
        "Logged by the module", ["name", "last value"], [*metrics.items(), ("steps", outcome.steps)]
    )
    curves = {name: curve for name, curve in outcome.curves.items() if len(curve[0]) > 1}
    blocks: list[Block] = [
        Note("The module has its own training_step, so the config's loss and solver did not train it."),
        *(
            Lines(f"Learning curve: {name}", "step", name, {name: curves[name]})
            for name in [*curves][:_MAX_CURVES]
        ),
    ]
    return Result(title, metrics | {"solver/steps": outcome.steps}, table, blocks)
