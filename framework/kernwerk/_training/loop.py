"""Puts data module, Lightning module, callbacks and Trainer together, and trains."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from torch import nn

from kernwerk._data.lazy import Samples
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model, is_in_training_mode, leave_eval_mode
from kernwerk._interfaces.solver import Problem, Solver
from kernwerk._interfaces.state import restore
from kernwerk._interfaces.task import Run
from kernwerk._registry.metrics import Metrics
from kernwerk._training.callbacks.best_model import BestModel
from kernwerk._training.callbacks.checkpoint import RunCheckpoint
from kernwerk._training.callbacks.resume import Resume
from kernwerk._training.callbacks.warm_start import WarmStart
from kernwerk._training.isolation import KeepSigterm, isolated_trainer
from kernwerk._training.memory import check_trainable
from kernwerk._training.module import SolverModule
from kernwerk._training.options import TrainerOptions
from kernwerk._training.plan import TrainingPlan
from kernwerk._training.strategy import shards_parameters
from kernwerk._training.trainer import make_trainer
from kernwerk.lightning import KernwerkDataModule
from kernwerk.lightning._data import BatchPlan
from kernwerk.utils import warn

_ONLY_FORWARD = (
    "The model is a LightningModule, of which a run uses only forward, and neither its steps nor its "
    "optimisers. To keep those, call the loss in its training_step, under a Trainer of your own."
)

# A bound on the share of randomly numbered groups that look ordered.
_FALSE_ORDER = 1e-3


@dataclass(frozen=True)
class TrainingResult:
    #: With the best weights.
    model: Model
    #: A run stores these as solver/NAME.
    solver_metrics: dict[str, float]
    history: list[dict[str, float]]
    #: The samples of `Problem.train`.
    in_memory: Split


class _UnshardedDataModule(KernwerkDataModule):
    _shards_batches = False


def train(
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
    file: Path | None,
    resume_from: dict[str, Any] | None,
    continuous_groups: bool = False,
) -> TrainingResult:
    """Train on standardised samples. Checkpoints go to `file`, and each includes `metadata`."""
    if isinstance(getattr(model, "module", None), LightningModule):
        warn(_ONLY_FORWARD)
    leave_eval_mode(model)
    solver.adapt_to_size(len(samples), model, loss)
    samples, in_memory = _load_for_solver(solver, samples, run)
    _describe_data(loss, model, in_memory, continuous_groups)

    data = _UnshardedDataModule(samples, validation, batch_size=solver.batch_size, seed=run.seed)
    batches = len(BatchPlan(samples, solver.batch_size, loss, run.seed))
    plan = TrainingPlan.of(options.keys, solver, batches, validation is not None)
    is_implied = plan.steps_per_epoch == batches and samples is in_memory
    steps_per_epoch = None if is_implied else plan.steps_per_epoch
    problem = Problem(model, loss, in_memory, run.seed, run.ranks, steps_per_epoch)
    module = SolverModule(problem, solver, plan, metrics, target_scaler)
    module.metadata, module.sync_batchnorm = metadata, options.sync_batchnorm
    module.start(resume_from)

    best, resume = BestModel(module), Resume(resume_from)
    # Each callback costs a dozen calls a step, so those that would be idle are left out.
    callbacks: list[Callback] = [KeepSigterm()]
    if resume_from is not None:
        callbacks.append(resume)
    callbacks.append(best)
    if module.in_warm_start:
        callbacks.append(WarmStart(best))
    if file is not None:
        callbacks.append(RunCheckpoint(file, best, run.ranks))

    device = options.devices.local
    with isolated_trainer(run.ranks), resume.ckpt_path(module) as ckpt_path:
        if is_in_training_mode(model):  # Lightning would also warn of the layers that model.freeze holds.
            warnings.filterwarnings("ignore", ".*in eval mode at the start of training")
        trainer = make_trainer(options, module, callbacks, run)
        is_sharded = shards_parameters(trainer.strategy)
        # A resumed run already holds some of the copies, and FSDP divides them.
        if module.solver_optimizer and resume_from is None and not is_sharded:
            keeps_best, saves = plan.validates and solver.patience is not None, file is not None
            check_trainable(model, module.solver_optimizer, device, keeps_best=keeps_best, saves=saves)
        unsharded = deepcopy(model) if is_sharded else model
        with _compile_forward(model, options.compile):
            trainer.fit(module, datamodule=data, ckpt_path=ckpt_path, weights_only=True)

    if not module.history:
        raise KernwerkError("The trainer keys allowed no step. Raise their limits.")
    unsharded.to(device)  # Lightning has moved everything to the CPU.
    loss.to(device)
    # Before the best weights are restored, since `finish` may still change the model.
    solver_metrics = _solver_metrics(trainer.global_step, solver, best)
    weights = best.best["model"] if best.best else module.gathered_weights
    if weights:
        restore(unsharded, weights)
    return TrainingResult(unsharded, solver_metrics, module.history, in_memory)


def _load_for_solver(solver: Solver, samples: Samples, run: Run) -> tuple[Samples, Split]:
    """The samples that batches come from, and those in memory for `Problem.train`."""
    if solver.batch_size is None:
        loaded = samples.load(run.ranks)
        if samples._is_augmented:
            warn("This solver takes all rows at once, so they are not augmented.")
        return loaded, loaded
    if samples._sampler is not None:
        _take_batch_size(solver, samples._sampler.batch_size, run)
    return samples, samples.sample(run.seed, run.ranks)


def _take_batch_size(solver: Solver, size: int, run: Run) -> None:
    asked = run.config["solver"].get("batch_size")
    if isinstance(asked, int) and asked != size:
        raise KernwerkError(
            f"The DataLoader has batch_size={size}, and solver.batch_size is {asked}. Set the loader's alone."
        )
    logging.getLogger("kernwerk").info(f"Batches have {size} rows, as the DataLoader's do.")
    solver.batch_size = size


def _describe_data(loss: Loss, model: Model, samples: Split, continuous_groups: bool) -> None:
    """Tell the loss, and each loss inside it, what a batch's dtypes no longer show."""
    has_embedding = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
    coded_inputs = has_embedding and bool((samples.inputs % 1 == 0).all())
    continuous_groups = continuous_groups or (loss.needs_groups and _groups_are_ordered(samples))
    for part in loss.modules():
        if isinstance(part, Loss):
            part.continuous_groups, part.coded_inputs = continuous_groups, coded_inputs


def _groups_are_ordered(samples: Split) -> bool:
    """Whether groups with neighbouring numbers are alike, as ages in whole years are and codes are not."""
    if samples.groups is None:
        return False
    values, owners, sizes = samples.groups.cpu().unique(return_inverse=True, return_counts=True)
    parts = [part.reshape(len(samples), -1).cpu().float() for part in (samples.inputs, samples.targets)]
    columns = torch.cat(parts, 1).nan_to_num()
    sums = columns.new_zeros(len(values), columns.shape[1]).index_add_(0, owners, columns - columns.mean(0))
    scores = sums / sizes[:, None].sqrt()
    # Under a random numbering, this autocorrelation is about standard normal.
    z = math.sqrt(len(values)) * (scores[1:] * scores[:-1]).sum(0) / scores.square().sum(0).clamp_min(1e-30)
    return bool(z.max() > math.sqrt(2 * math.log(columns.shape[1] / _FALSE_ORDER)))


def _solver_metrics(steps: int, solver: Solver, best: BestModel) -> dict[str, float]:
    # Plain numbers, or the checkpoint would not load.
    metrics = {"steps": steps} | {k: v if type(v) is int else float(v) for k, v in solver.finish().items()}
    if best.best is not None:
        metrics["best_epoch"] = best.best["epoch"]
    if best.ceiling is not None:
        metrics["kept_warm_start"] = int(best.holds_warm_start)
    return metrics


@contextmanager
def _compile_forward(model: Model, arguments: dict[str, Any] | None) -> Iterator[None]:
    """Only `forward`, so that the model keeps its `state_dict` keys, and its hooks run outside the graph."""
    if arguments is not None:
        try:
            vars(model)["forward"] = torch.compile(model.forward, **arguments)
        except (RuntimeError, TypeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise KernwerkError(f"torch.compile refused trainer.compile={arguments}: {reason}") from error
    try:
        yield
    finally:
        if arguments is not None:
            del model.forward
