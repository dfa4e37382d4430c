"""Puts data module, Lightning module, callbacks and Trainer together, and trains.

`make_module` and then `train` have the steps. `trainer_arguments` and `open_trainer` turn the `trainer` keys
into a Trainer for ranks that are running already, and `isolate_trainer` keeps it from changing the process's
output, signal handlers and torch flags.
"""

import inspect
import logging
import math
import os
import re
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import (
    BackboneFinetuning,
    BatchSizeFinder,
    Checkpoint,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
)
from pytorch_lightning.loggers import Logger
from pytorch_lightning.loggers.logger import DummyLogger
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, Strategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from kernwerk._data.dataset import Data
from kernwerk._data.groups import Grouping
from kernwerk._data.lazy import Samples
from kernwerk._data.scaling import Scaler
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._instantiate import instantiate, is_target
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model, device_of, is_in_training_mode, leave_eval_mode, restore
from kernwerk._interfaces.solver import Problem, Solver
from kernwerk._interfaces.task import Run
from kernwerk._registry.metrics import Metrics
from kernwerk._storage.folder import CHECKPOINTS
from kernwerk._training.callbacks import BestModel, Progress, Resume, RunCheckpoint, WarmStart
from kernwerk._training.module import SolverModule
from kernwerk._training.options import TrainerOptions, TrainingPlan, check_trainable
from kernwerk._training.preparation import describe_data_to_loss
from kernwerk.lightning import KernwerkDataModule
from kernwerk.lightning._data import BatchPlan
from kernwerk.lightning._packages import PACKAGES, REQUIRED, Package, converted, either, namesake
from kernwerk.utils import as_list, warn

_ONLY_FORWARD = (
    "The model is a LightningModule, of which this fit uses only forward, and neither its steps nor its "
    "optimisers. A new run of `kernwerk train` keeps those, if model._target_ has a training_step."
)

_UNSUPPORTED_CALLBACKS = {
    BatchSizeFinder: "its length is planned before the first step. Sweep solver.batch_size",
    LearningRateFinder: "its schedule is planned before the first step. Sweep solver.lr",
    BackboneFinetuning: "its module has no backbone. Use model.freeze, or a KernwerkModule of your own",
}

_BANNER = re.compile(
    r"\s*(\w+ available: |💡 Tip|`Trainer\.fit` stopped|`Trainer\(.*was configured so|Restor\w+ (all )?states"
    r"|LOCAL_RANK|Using .*Mixed Precision|Detected KeyboardInterrupt|You are using a CUDA device"
    r"|Trainer was signaled to stop)"
)
# Lightning sets it. Until CUDA is in use, torch's optimisers then load the driver's library in every step.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Mistakes in the settings, for which Lightning has no exception of its own.
_CONFIG_ERROR = re.compile(r"\s*(Early stopping conditioned|`val_check_interval`)")
_LOGGER_NAMES = [
    f"{module}.{name}"
    for package in PACKAGES
    for module in package
    for name in ("utilities.rank_zero", "accelerators.cuda")
]
# Lightning's advice on what is deliberate here.
_IGNORED_WARNINGS = (
    "configure_optimizers` returned `None",
    "LeafSpec",
    "`broadcast_buffers` is deprecated",  # Older versions of torch lack its successor.
    "`srun` command is available",
    "smaller than the logging interval",
    "GPU available but not used",
    "exists and is not empty",
    "but have no `val_dataloader`",
)


@dataclass(frozen=True)
class TrainingResult:
    #: With the best weights.
    model: Model
    #: A run stores these as solver/NAME.
    solver_metrics: dict[str, float]
    history: list[dict[str, float]]
    #: The samples of `Problem.train`.
    in_memory: Split
    #: The settings that training has settled, by their dotted keys.
    settled: dict[str, Any]


class _RunDataModule(KernwerkDataModule):
    _shards_batches = False
    loss: Loss

    def _loss(self) -> Loss:
        return self.loss  # A fit in a stack has no Trainer to ask.


def make_module(
    model: Model,
    loss: Loss,
    solver: Solver,
    samples: Samples,
    validation: Samples | None,
    options: TrainerOptions,
    run: Run,
    *,
    metrics: Metrics,
    target_scaler: Scaler,
    metadata: dict[str, Any],
    resume_from: dict[str, Any] | None,
    given: Data | None = None,
) -> SolverModule:
    """Plan the steps on standardised samples, and start the solver. Each checkpoint includes `metadata`."""
    is_chosen = run.config.get("model", {}).get("own_steps") is False
    if isinstance(getattr(model, "module", None), either(LightningModule)) and not is_chosen:
        warn(_ONLY_FORWARD)
    leave_eval_mode(model)
    solver.adapt_to_size(len(samples), model, loss)
    samples, in_memory = _load_for_solver(solver, samples, run)
    describe_data_to_loss(loss, model, in_memory, given)

    data = _RunDataModule(samples, validation, batch_size=solver.batch_size, seed=run.seed)
    data.loss = loss
    batches = len(BatchPlan(samples, solver.batch_size, loss, run.seed))
    plan = TrainingPlan.from_limits(options.keys, solver, batches, validation is not None)
    is_implied = plan.steps_per_epoch == batches and samples is in_memory
    steps_per_epoch = None if is_implied else plan.steps_per_epoch
    problem = Problem(model, loss, in_memory, run.seed, run.ranks, steps_per_epoch)
    module = SolverModule(problem, solver, data, plan, metrics, target_scaler)
    module.metadata, module.sync_batchnorm = metadata, options.sync_batchnorm
    module.grouping = Grouping.of(given)
    module.start(resume_from)
    return module


def train(
    module: SolverModule,
    options: TrainerOptions,
    run: Run,
    file: Path | None = None,
    resume_from: dict[str, Any] | None = None,
) -> TrainingResult:
    """Make the Trainer, and fit. Checkpoints go to `file`."""
    model, solver, plan = module.model, module.solver, module.plan
    best, resume = BestModel(module), None if resume_from is None else Resume(resume_from)
    callbacks = _builtin_callbacks(module, best, resume, file)
    device = options.devices.local
    with isolate_trainer(run.ranks), resume.ckpt_path(module) if resume else nullcontext() as ckpt_path:
        if is_in_training_mode(model):  # Lightning would also warn of the layers that model.freeze holds.
            warnings.filterwarnings("ignore", ".*in eval mode at the start of training")
        arguments = _solver_arguments(options, module, run)
        is_sharded = _shards_parameters(arguments["strategy"])
        # A resumed run already holds some of the copies, and FSDP divides them.
        if module.solver_optimizer and resume_from is None and not is_sharded:
            keeps_best, saves = plan.validates and solver.patience is not None, file is not None
            check_trainable(model, module.solver_optimizer, device, keeps_best=keeps_best, saves=saves)
        unsharded = deepcopy(model) if is_sharded else model
        with (
            open_trainer(arguments, callbacks, Progress(run.progress)) as trainer,
            compiled(model, "forward", options.compile),
        ):
            trainer.fit(module, datamodule=module.datamodule, ckpt_path=ckpt_path, weights_only=True)
    if not module.history:
        raise KernwerkError(
            "The trainer's settings allowed no step of training. Raise max_epochs, max_steps or "
            "limit_train_batches."
        )
    module.loss.to(device)  # Lightning has moved everything to the CPU.
    return take_best_weights(unsharded.to(device), module, best, trainer.global_step)


def take_best_weights(model: Model, module: SolverModule, best: BestModel, steps: int) -> TrainingResult:
    # Before the best weights are restored, since `finish` may still change the model.
    solver_metrics = _solver_metrics(steps, module.solver, best)
    weights = best.best["model"] if best.best else module.gathered_weights
    if weights:
        restore(model, weights)
    settled = {
        "solver.monitor": best.monitor,
        "solver.mode": best.mode,
        "trainer.accelerator": device_of(model).type,
    }
    return TrainingResult(model, solver_metrics, module.history, module.problem.train, settled)


def _builtin_callbacks(
    module: SolverModule, best: BestModel, resume: Resume | None, file: Path | None
) -> list[Callback]:
    """Each callback costs a dozen calls a step, so those that would be idle are left out."""
    callbacks: list[Callback] = [KeepSigterm()]
    if resume is not None:
        callbacks.append(resume)
    callbacks.append(best)
    if module.in_warm_start:
        callbacks.append(WarmStart(best))
    if file is not None:
        callbacks.append(RunCheckpoint(file, best, module.problem.ranks))
    return callbacks


def _load_for_solver(solver: Solver, samples: Samples, run: Run) -> tuple[Samples, Split]:
    """The samples that batches come from, and those in memory for `Problem.train`."""
    if solver.batch_size is None:
        loaded = samples.load(run.ranks)
        if samples._is_augmented:
            warn("This solver takes all rows at once, so they are not augmented.")
        return loaded, loaded
    if samples._sampler is not None:
        size, asked = samples._sampler.batch_size, run.config["solver"].get("batch_size")
        if isinstance(asked, int) and asked != size:
            raise KernwerkError(
                f"The DataLoader has batch_size={size}, and solver.batch_size is {asked}. Leave out "
                "solver.batch_size."
            )
        logging.getLogger("kernwerk").info(f"Batches have {size} rows, as the DataLoader's do.")
        solver.batch_size = size
    return samples, samples.sample(run.seed, run.ranks)


def _solver_metrics(steps: int, solver: Solver, best: BestModel) -> dict[str, float]:
    # Plain numbers, or the checkpoint would not load.
    metrics = {"steps": steps} | {k: v if type(v) is int else float(v) for k, v in solver.finish().items()}
    if best.best is not None:
        metrics["best_epoch"] = best.best["epoch"]
    if best.ceiling is not None:
        metrics["kept_warm_start"] = int(best.holds_warm_start)
    return metrics


@contextmanager
def compiled(model: nn.Module, method: str, arguments: dict[str, Any] | None) -> Iterator[None]:
    """Only one method, so that the model keeps its `state_dict` keys, and its hooks run outside the graph."""
    if arguments is None:
        yield
        return
    try:
        vars(model)[method] = torch.compile(getattr(model, method), **arguments)
    except (RuntimeError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise KernwerkError(f"torch.compile refused trainer.compile={arguments}: {reason}") from error
    try:
        yield
    finally:
        delattr(model, method)


def _solver_arguments(options: TrainerOptions, module: SolverModule, run: Run) -> dict[str, Any]:
    """The Trainer's arguments, with the strategy and the length that the solver needs."""
    plan = module.plan
    keys = trainer_arguments(options, run, partial(_check_callback, plan.validates))
    if not module.automatic_optimization:
        keys = _drop_gradient_keys(keys)
    module.is_observed = bool(keys["logger"] or keys["callbacks"] or keys.get("enable_progress_bar"))
    # Lightning refuses to resume beyond its last epoch, and a run that is past its limit is simply done.
    epochs = max(math.ceil(plan.steps / plan.steps_per_epoch), module.position[0])
    strategy = _choose_strategy(keys.get("strategy", "auto"), module)
    return keys | {"strategy": strategy, "max_steps": plan.steps, "max_epochs": epochs}


def trainer_arguments(
    options: TrainerOptions, run: Run, check_callback: Callable[[str, Callback], None] = lambda *_: None
) -> dict[str, Any]:
    """The `trainer` keys with their objects built, and with the run's devices, loggers and defaults."""
    for key in options.keys:
        check_choice("trainer key", key, [*inspect.signature(Trainer).parameters, "compile"])
    keys = {
        key: _instantiate_targets(value, f"trainer.{key}")
        for key, value in options.keys.items()
        if key != "callbacks"
    }
    loggers = _make_loggers(keys.get("logger", []), run)
    callbacks = _make_callbacks(options.keys.get("callbacks", []), run, bool(loggers), check_callback)
    defaults: dict[str, Any] = {
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(callback, either(Checkpoint)) for callback in callbacks),
        "default_root_dir": run.folder,
    }
    if any(isinstance(callback, either(ProgressBar)) for callback in callbacks):
        defaults["enable_progress_bar"] = True
    ranks, devices = run.ranks, options.devices
    indices = list(devices.indices) if ranks.count > 1 else [devices.local.index]
    # Every launcher has set torchrun's variables. One rank names an environment too, or Lightning would take
    # a SLURM allocation for a request to use all of it.
    environment = TorchElasticEnvironment() if ranks.count > 1 else LightningEnvironment()
    fixed: dict[str, Any] = {
        # Lightning refuses a precision plugin beside any precision, even the default.
        "precision": None if options.precision == "32-true" else options.precision,
        "accelerator": devices.kind,
        "devices": len(indices) if devices.kind == "cpu" else indices,
        "num_nodes": max(ranks.count // len(indices), 1),
        "plugins": [environment, *as_list(keys.get("plugins", []))],
        "logger": loggers or False,
        "callbacks": callbacks,
    }
    return defaults | keys | fixed


@contextmanager
def open_trainer(
    arguments: dict[str, Any], builtin: list[Callback], progress: Callback, package: Package = REQUIRED
) -> Iterator[Trainer]:
    """Build that package's Trainer, from objects of either. The `builtin` callbacks precede the user's."""
    if "enable_progress_bar" not in arguments:
        builtin = [*builtin, progress]
    keys = {"enable_progress_bar": False} | arguments | {"callbacks": builtin + arguments["callbacks"]}
    held_by_strategy = getattr(keys["strategy"], "__dict__", {})  # Such as its precision plugin.
    values = *keys.values(), *held_by_strategy.values()
    with converted((each for value in values for each in as_list(value)), package):
        try:
            trainer = namesake(Trainer, package)(**keys)
        except (namesake(MisconfigurationException, package), TypeError, ValueError) as error:
            raise KernwerkError(f"Invalid Trainer setting: {' '.join(str(error).split())}") from error
        yield trainer


def _instantiate_targets(value: Any, path: str) -> Any:
    if isinstance(value, list | tuple):
        return [_instantiate_targets(item, f"{path}.{index}") for index, item in enumerate(value)]
    return instantiate(value, path) if is_target(value) else value


def _drop_gradient_keys(keys: dict[str, Any]) -> dict[str, Any]:
    if keys.get("accumulate_grad_batches", 1) > 1:
        raise KernwerkError("This solver takes no gradient steps. Leave out trainer.accumulate_grad_batches.")
    reason = "has no effect, since this solver takes no gradient steps."
    if keys.get("gradient_clip_val"):
        warn(f"trainer.gradient_clip_val={keys['gradient_clip_val']} {reason}")
    keys = {key: value for key, value in keys.items() if not key.startswith("gradient_clip")}
    if "mixed" in str(keys["precision"]):
        warn(f"trainer.precision={keys['precision']} {reason}")
        keys["precision"] = "32-true"
    return keys


def _make_loggers(given: Any, run: Run) -> list[Logger]:
    extra = [] if given is False else as_list(given)
    if not all(isinstance(logger, either(Logger)) for logger in extra):
        raise KernwerkError(f"trainer.logger={given} names no logger. Use logger=csv, tensorboard or wandb.")
    loggers = [*run.loggers, *extra]
    # Callbacks check whether there is a logger, and all ranks must agree.
    first_has_any = run.ranks.first(bool(loggers))
    return [DummyLogger()] if first_has_any and not loggers else loggers


def _make_callbacks(
    given: Any, run: Run, has_logger: bool, check: Callable[[str, Callback], None]
) -> list[Callback]:
    """From a list, or from a mapping in which a null switches one off."""
    is_named = isinstance(given, Mapping) and not is_target(given)
    callbacks = []
    for name, config in given.items() if is_named else enumerate(as_list(given)):
        if config is None:
            continue
        callback = _instantiate_targets(config, f"callbacks.{name}")
        if not isinstance(callback, either(Callback)):
            raise KernwerkError(
                f"callbacks.{name} must be a Lightning Callback, or name one by _target_. "
                f"It is a {type(callback).__module__}.{type(callback).__name__}."
            )
        if isinstance(callback, either(LearningRateMonitor)) and not has_logger:
            raise KernwerkError("The learning-rate monitor needs a logger. Add logger=csv, for example.")
        check(str(name), callback)
        if isinstance(callback, either(ModelCheckpoint)) and callback.dirpath is None:
            callback.dirpath = str((run.folder / CHECKPOINTS).resolve())
        callbacks.append(callback)
    return callbacks


def _check_callback(validates: bool, name: str, callback: Callback) -> None:
    for kind, reason in _UNSUPPORTED_CALLBACKS.items():
        if isinstance(callback, either(kind)):
            raise KernwerkError(f"{type(callback).__name__} does not work in a run, since {reason}.")
    monitor = str(getattr(callback, "monitor", ""))
    if not validates and monitor.startswith("validation_"):
        raise KernwerkError(
            f"callbacks.{name} follows {monitor}, but this run does not validate. Set "
            f"solver.validation_fraction=0.1, or callbacks.{name}.monitor=objective."
        )


def _shards_parameters(strategy: Any) -> bool:
    return isinstance(strategy, either(FSDPStrategy)) or str(strategy).startswith("fsdp")


def check_strategy(given: Any, ranks: int) -> bool:
    """Whether the user's strategy is to be taken as it is. If not, it is the name "auto" or one of DDP's."""
    if isinstance(given, str) and given.startswith(("auto", "ddp")):
        return False
    if not (_shards_parameters(given) or isinstance(given, either(DDPStrategy))):
        raise KernwerkError(
            f"trainer.strategy is {given!r}, but must be auto, ddp or fsdp, or the _target_ of a DDPStrategy "
            "or an FSDPStrategy."
        )
    if ranks == 1:
        raise KernwerkError(
            "This trainer.strategy needs several ranks. Add trainer.devices=2, or leave it out."
        )
    return True


def _choose_strategy(given: Any, module: SolverModule) -> str | Strategy:
    count = module.problem.ranks.count
    if not check_strategy(given, count):
        if count == 1:
            return "auto"
        # The variants of DDP differ in how they start ranks. Parameters may be unused: a learnable
        # bandwidth is, during the warm start. Synced batch statistics leave no buffer to broadcast.
        return _DDP(find_unused_parameters=True, broadcast_buffers=not module.sync_batchnorm)
    if not module.automatic_optimization:
        raise KernwerkError(
            "This solver takes no gradient steps, so FSDP does not apply. Use trainer.strategy=ddp."
        )
    if _shards_parameters(given) and any(p.requires_grad for p in module.loss.parameters()):
        raise KernwerkError("FSDP cannot shard a loss with learnable parameters. Use trainer.strategy=ddp.")
    return given


class _DDP(DDPStrategy):
    """Skips the DDP wrapper for a solver without gradients, which torch's DDP would reject."""

    def configure_ddp(self) -> None:
        module = self.lightning_module
        if module and module.automatic_optimization:
            # Unless it finds an unused parameter, DDP's C++ code prints a warning that no filter reaches.
            module.unused = nn.Parameter(torch.zeros(1, device=self.root_device))
            super().configure_ddp()
            del module.unused


class KeepSigterm(Callback):
    """Restores the previous SIGTERM handler, since Lightning's would exit with code 0."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self._handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)
            if trainer.received_sigterm and not callable(self._handler):  # It came during the sanity check.
                signal.raise_signal(signal.SIGTERM)


@contextmanager
def isolate_trainer(ranks: Ranks) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", f".*{pattern}")
        if ranks.count == 1:  # Lightning takes any process group, as that of `compare`, for its own.
            warnings.filterwarnings("ignore", ".*sync_dist=True")
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            logger.addFilter(_is_not_banner)
            stack.callback(logger.removeFilter, _is_not_banner)
        _restore_global_flags(stack)
        if not torch.cuda.is_initialized() and _NVML_CHECK in os.environ:
            stack.callback(os.environ.__setitem__, _NVML_CHECK, os.environ.pop(_NVML_CHECK))
        try:
            yield
        except SystemExit as stop:  # Lightning turns Ctrl-C into an exit, and hides it from the caller.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
        except Exception as error:
            if not (isinstance(error, either(MisconfigurationException)) or _CONFIG_ERROR.match(str(error))):
                raise
            raise KernwerkError(f"Invalid Trainer setting: {' '.join(str(error).split())}") from error


def _is_not_banner(record: logging.LogRecord) -> bool:
    return not _BANNER.match(record.getMessage())


def _restore_global_flags(stack: ExitStack) -> None:
    """Restore global flags on exit, so that later sweep jobs or notebook cells do not inherit them."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()

    def restore_determinism() -> None:
        if torch.are_deterministic_algorithms_enabled() != deterministic:  # Setting it imports the compiler.
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)

    stack.callback(restore_determinism)
    stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    handler = signal.getsignal(signal.SIGINT)
    if handler is not None and threading.current_thread() is threading.main_thread():
        stack.callback(signal.signal, signal.SIGINT, handler)
