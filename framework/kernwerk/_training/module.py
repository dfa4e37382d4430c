"""The Lightning module of a run: a `KernwerkModule` whose steps and optimiser come from a solver.

Every rank holds the whole batch, runs the model on its shard, and gathers all outputs. So any solver or loss
sees what it would see on one device. DDP then averages the gradients.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.overrides import TorchFunctionMode

from kernwerk._data.reading import seed_torch
from kernwerk._data.scaling import Scaler
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import SINGLE_PROCESS, Split
from kernwerk._interfaces.loss import Loss, align, for_loss, reads_features
from kernwerk._interfaces.model import Model, evaluating, outputs_of, restore
from kernwerk._interfaces.solver import Problem, Solver, Step
from kernwerk._registry.metrics import Metrics
from kernwerk._training.options import TrainingPlan, apply_limit
from kernwerk.lightning import KernwerkDataModule, KernwerkModule
from kernwerk.lightning._data import whole_epoch
from kernwerk.lightning._module import TargetKind, errors_of_rows, fsdp_root, mean_errors, with_full_params
from kernwerk.utils import permutation

# The subsample for fitting the loss, the offset and the training error. It is enough for a mean.
_SUBSAMPLE_SIZE = 2048


@dataclass(frozen=True)
class SubsampleMetrics:
    """The model's errors and mean output on a subsample of the training set."""

    error: float
    squared_error: float
    mean_output: Tensor


@dataclass(frozen=True)
class ValidationResult:
    #: By their logged names.
    metrics: dict[str, float]
    squared_error: float
    subsample: SubsampleMetrics


class SolverModule(KernwerkModule):
    """Every rank gets whole batches, and the module shards the forward pass itself."""

    model: Model
    #: Whether a logger, a callback or a scheduler may read what is logged, which costs as much as a step.
    is_observed = True
    #: Whether validation computes the loss too, which can cost more than the rest of it.
    validates_loss = True

    def __init__(
        self,
        problem: Problem,
        solver: Solver,
        datamodule: KernwerkDataModule,
        plan: TrainingPlan,
        metrics: Metrics,
        target_scaler: Scaler,
    ) -> None:
        super().__init__(problem.model, problem.loss, metrics=metrics)
        self.problem, self.solver, self.datamodule, self.plan = problem, solver, datamodule, plan
        self._target_scaler, self._ranks, self._has_trained = target_scaler, problem.ranks, True
        self.offset = torch.zeros(self.model.shape.n_outputs, dtype=torch.float64)
        self.subsample = problem.train[permutation(len(problem.train), problem.seed)[:_SUBSAMPLE_SIZE]]
        self.sync_batchnorm = True
        #: Where the last optimiser step left off: the epoch, and how many of its batches are done.
        self.position = (0, 0)
        #: The solver has said that it is done.
        self.solved = False
        #: The metrics of each epoch, and of each validation inside one.
        self.history: list[dict[str, float]] = []
        #: What each checkpoint holds beside the weights, so that `load` can open it.
        self.metadata: dict[str, Any] = {}
        #: Under FSDP, the whole weights at the end of training.
        self.gathered_weights: dict[str, Any] | None = None
        self._step: Step | None = None
        self._solver_metrics: dict[str, float] = {}
        self._validation: ValidationResult | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning renames the current hook some 50 times a step. `nn.Module` would search its parameters
        # and buffers each time, which takes 5% of a small model's step.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A callback that copies the module wants its weights, not the data and the solver."""
        heavy = ("problem", "solver", "datamodule", "subsample", "_solver_optimization", "_predictions")
        return {name: value for name, value in super().__getstate__().items() if name not in heavy}

    def start(self, resume_from: dict[str, Any] | None) -> None:
        """Set up before `Trainer.fit`, since the solver may resize parameters and chooses the optimiser."""
        self.to(self.problem.train.inputs.device)
        self.loss.divide_among(self._ranks)
        self.solver.start(self.problem)
        self._solver_optimization = self.solver.optimizer(self.plan.steps)
        self.automatic_optimization = self._solver_optimization is not None
        if resume_from is not None:
            self._resume(resume_from)
        elif self.automatic_optimization:
            # The pass is spared if the loss has no use for it, and no lazy layer waits for its first inputs.
            is_needed = type(self.loss).fit is not Loss.fit or any(map(is_lazy, self.model.parameters()))
            if is_needed and not self.in_warm_start:
                with torch.no_grad(), evaluating(self.model):
                    self.problem.fit_loss(*self._subsample_outputs())
            broadcast_state(self, self._ranks)

    @property
    def solver_optimizer(self) -> Optimizer | None:
        """None if the solver takes no gradient steps."""
        return self._solver_optimization[0] if self._solver_optimization else None

    @property
    def solver_scheduler(self) -> LRScheduler | None:
        return self._solver_optimization[1] if self._solver_optimization else None

    @property
    def in_warm_start(self) -> bool:
        return self.solver.warm_start_epochs is not None

    @property
    def epochs_done(self) -> float:
        return self.position[0] + self.position[1] / self.plan.batches

    @property
    def latest_validation(self) -> ValidationResult | None:
        """None if a step has been taken since."""
        return self._validation

    def _prepare_model(self) -> None:
        return None  # The solver calls `Model.prepare`.

    def configure_optimizers(self) -> Any:
        if self._solver_optimization is None:
            return None
        optimizer, scheduler = self._solver_optimization
        self.is_observed |= isinstance(scheduler, ReduceLROnPlateau)
        return self._optimizer_config(optimizer, scheduler, self.solver.scheduler_interval)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._step, self._steps_before = None, self.global_step

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        # A batch has no place for weights or blocks, and a solver that uses them sees all samples at once.
        train = self.problem.train
        is_whole = train.weights is not None or (train.blocks is not None and self.solver.batch_size is None)
        samples = train if is_whole else Split(*batch)
        self._recorded.clear()
        if self.automatic_optimization:
            step = self._differentiable_step(samples)
        else:
            step = self.solver.step(samples)
        if not (isinstance(step, Step) and isinstance(step.objective, Tensor) and step.objective.ndim == 0):
            raise KernwerkError(f"{type(self.solver).__name__}.step must return a Step with a scalar tensor.")
        if self._step is None:  # An optimiser such as L-BFGS comes here several times for one batch.
            self._step = step
            self._record(step.objective)
        if self.automatic_optimization:
            return step.objective  # Lightning calls backward, and steps the solver's optimiser.
        self.optimizers().step()  # type: ignore[union-attr]  # Lightning's stand-in: it counts global_step.
        return None

    def _differentiable_step(self, samples: Split) -> Step:
        try:
            with sharded_forward(self.model, self._ranks, self.sync_batchnorm):
                return self.solver.step(samples)
        except KernwerkError:
            if not outputs_of(self.model, samples.inputs).isfinite().all():
                raise self._divergence_error() from None
            raise

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if fsdp_root(self) is None:
            self.solver.adjust_gradients(optimizer)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._step is None or self.global_step == self._steps_before:
            return
        self.advance(self.current_epoch, batch_idx)
        self._solver_metrics, self.solved = self._step.figures, self._step.done
        if not self.automatic_optimization:  # `done` could differ between machines.
            self.solved = self._ranks.first(self.solved)
        if self.solved or self.global_step >= self.plan.steps:
            self.trainer.should_stop = True  # So that Lightning validates also inside an epoch.

    def advance(self, epoch: int, batch: int) -> None:
        """Note that the optimiser has stepped on this batch."""
        self.position = (epoch + 1, 0) if batch + 1 == self.plan.batches else (epoch, batch + 1)
        self._validation = None

    def on_train_epoch_end(self) -> None:
        self.record_epoch(self._epoch_means())

    def record_epoch(self, objective: dict[str, float]) -> None:
        values = objective | self._solver_metrics
        if not math.isfinite(values.get("objective", 0)):
            raise self._divergence_error()
        if self._validation is not None:
            values["train_error"] = self._validation.subsample.error
        # A full-batch solver's objective already shows the training error.
        elif self.solver.batch_size is not None:
            values["train_error"] = self.evaluate_subsample().error
        self.add_to_history(values)
        if self.is_observed:
            self.log_dict({name: float(value) for name, value in values.items()}, sync_dist=True)

    def on_train_end(self) -> None:
        # No offset here: it is fitted once the best model is known.
        self.gathered_weights = None if fsdp_root(self) is None else self.weights()

    def on_validation_epoch_end(self) -> None:
        metrics = self.validation().metrics
        if self.trainer.sanity_checking:
            self._validation = None
        else:
            # A checkpoint holds the history, and must not name the groups.
            self.add_to_history({name: value for name, value in metrics.items() if "/" not in name})
        if self.is_observed:
            self._log_metrics(metrics, in_bar=True)

    def add_to_history(self, values: dict[str, float]) -> None:
        if not self.history or self.history[-1]["epoch"] != self.epochs_done:
            self.history.append({"epoch": self.epochs_done})
        self.history[-1] |= values

    def validation(self) -> ValidationResult:
        """The result of the last validation pass."""
        if self._validation is None:
            metrics, squared = self._measure(self._predictions[0], "validation")
            # All ranks must stop at one epoch, also where their sums round differently.
            self._validation = self._ranks.first(ValidationResult(metrics, squared, self._subsample_metrics))
        return self._validation

    @torch.no_grad()
    def validate(self) -> ValidationResult:
        """Run a validation pass outside Lightning's schedule, such as before the first step."""
        if self._validation is None:
            loader = self.datamodule.val_dataloader()
            limit = self._trainer.limit_val_batches if self._trainer else 1.0
            batches = islice(whole_epoch(loader), apply_limit(len(loader), limit))
            with evaluating(self):
                self.on_validation_epoch_start()
                for index, batch in enumerate(batches):
                    with_full_params(self, partial(self.validation_step, batch, index))
        return self.validation()

    def _update_offset(self) -> None:
        self._validation, self._subsample_metrics = None, self.evaluate_subsample()

    def evaluate_subsample(self) -> SubsampleMetrics:
        """Evaluate the model on the subsample, and refit the offset there."""
        samples, predict = self.subsample, partial(outputs_of, self.model)
        outputs = with_full_params(self, partial(samples.map_inputs, predict, self._ranks))
        if not outputs.isfinite().all():
            raise self._divergence_error()
        if self.loss.offset_free:  # Every rank has all outputs.
            self._fit_offset([(outputs.double(), samples.targets)], SINGLE_PROCESS)
        shifted, kind = self._with_offset(outputs), self._kind_of_target(outputs, samples.targets)
        errors = mean_errors(
            *errors_of_rows(shifted, samples.targets, self.loss, kind), samples.groups, self.loss
        )
        return SubsampleMetrics(*errors, outputs.double().mean(0).cpu())

    def _subsample_outputs(self) -> tuple[Tensor, Split]:
        if reads_features(self.loss):
            return self.problem.forward_in_chunks(self.subsample)
        return outputs_of(self.model, self.subsample.inputs), for_loss(self.loss, self.subsample, None)

    def _to_split(self, batch: Any) -> Split:
        return Split(*batch)

    def _predict(self, samples: Split) -> tuple[Tensor, Split]:
        with sharded_forward(self.model, self._ranks):
            return self.problem.forward(samples)

    def _held_out_loss(self, outputs: Tensor, samples: Split) -> Tensor | None:
        if not self.validates_loss:
            return None
        if self.solver.masks_missing_targets:
            complete = ~samples.targets.isnan().any(1)
            outputs, samples = outputs[complete], samples[complete]
        if self.in_warm_start:  # The loss is yet to be fitted.
            return functional.mse_loss(*align(outputs, samples.targets))
        return super()._held_out_loss(outputs, samples)

    def _logs_groups(self) -> bool:
        return self.is_observed

    def _kind_of_target(self, outputs: Tensor, targets: Tensor) -> TargetKind:
        shape = self.model.shape
        return "classes" if shape.classification else "labels" if shape.multilabel else "numbers"

    def _to_original_units(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.model.shape.classification:
            return outputs.double(), targets.argmax(1)
        return self._target_scaler.undo(outputs.cpu()), self._target_scaler.undo(targets.cpu())

    def weights(self) -> dict[str, Any]:
        """A copy of the model's `state_dict`."""
        root = fsdp_root(self)
        return deepcopy(self.model.state_dict() if root is None else _model_state(root.state_dict()))

    def load_weights(self, weights: dict[str, Any]) -> None:
        root = fsdp_root(self)
        if root is None:
            restore(self.model, weights)
        else:
            root.load_state_dict({f"model.{name}": value for name, value in weights.items()}, strict=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if "model" not in checkpoint:
            sample = self._validation.subsample if self._validation else self.evaluate_subsample()
            checkpoint["model"] = _model_state(checkpoint["state_dict"])
            checkpoint |= {"offset": self.offset.cpu(), "mean_output": sample.mean_output}
        checkpoint |= self.metadata
        checkpoint["training"] = {
            "steps": self.global_step,
            "position": self.position,
            "objectives": [objective.cpu() for objective in self._objectives],
            "terms": {name: [value.cpu() for value in values] for name, values in self._terms.items()},
            "solver": self.solver.state_dict(),
            "solved": self.solved,
            "history": self.history,
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        """Restore what Lightning does not. The weights too, since the solver's state may depend on them."""
        state = checkpoint["training"]
        self.load_state_dict(checkpoint.get("current_model_state", checkpoint["state_dict"]))
        self.solver.load_state_dict(state["solver"])
        epoch, done = state["position"]  # The epochs may have been limited to fewer batches since.
        self.position = (epoch, done) if done < self.plan.batches else (epoch + 1, 0)
        self.solved, self.history = state["solved"], deepcopy(state["history"])
        self._objectives = list(state["objectives"])
        self._terms.update(state.get("terms", {}))

    def _divergence_error(self) -> KernwerkError:
        advice = "Lower solver.lr." if self.automatic_optimization else "Check the data for extreme values."
        step = self.global_step if self._trainer else round(self.epochs_done * self.plan.batches)
        return KernwerkError(f"Training diverged to NaN or infinity by step {step}. {advice}")


def _model_state(state: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("model."): value for name, value in state.items() if name.startswith("model.")}


@contextmanager
def sharded_forward(model: nn.Module, ranks: Ranks, sync_batchnorm: bool = True) -> Iterator[None]:
    if ranks.count == 1:
        yield
        return
    during_call, sharded = ExitStack(), False

    def take_shard(_: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        nonlocal sharded
        sharded = len(arguments) == 1 and not named and len(arguments[0]) >= ranks.count
        if not sharded:
            return None
        if model.training:
            during_call.enter_context(_per_rank_rng(arguments[0].device, ranks))
        if sync_batchnorm and any(map(_uses_batch_statistics, model.modules())):
            during_call.enter_context(_SyncedBatchNorm(ranks))
        return (arguments[0][ranks.share(len(arguments[0]))],), named

    def gather(_: nn.Module, arguments: tuple[Any, ...], outputs: Tensor) -> Tensor:
        during_call.close()
        return ranks.gather(outputs) if sharded else outputs

    with (
        during_call,
        model.register_forward_pre_hook(take_shard, with_kwargs=True),
        model.register_forward_hook(gather),
    ):
        yield


def _uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)


class _SyncedBatchNorm(TorchFunctionMode):
    """Batch statistics over all ranks' samples. torch's SyncBatchNorm does this on GPUs only."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _normalise(
        self, x: Tensor, *running: Tensor | None, momentum: float, eps: float, **rest: Any
    ) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        local = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        local_count = torch.full_like(local[0], x.numel() // x.shape[1])
        variances, means, counts = self._ranks.gather(torch.stack([*local, local_count])[None]).unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        for kept, value in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if kept is not None:
                kept.lerp_(value.detach().to(kept), momentum)
        scale = (variance + eps).rsqrt() * (1 if rest["weight"] is None else rest["weight"])
        shift = torch.zeros_like(mean) if rest["bias"] is None else rest["bias"]
        channels = (-1, *[1] * (x.ndim - 2))
        return shift.view(channels).addcmul(wide - mean.view(channels), scale.view(channels)).to(x.dtype)


@contextmanager
def _per_rank_rng(device: torch.device, ranks: Ranks) -> Iterator[None]:
    """Give each rank its own dropout noise, while their shared, checkpointed generator stays in sync."""
    seed = int(torch.randint(2**31, ())) + ranks.index
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_torch(seed, device)
        yield


def broadcast_state(module: nn.Module, ranks: Ranks) -> None:
    """Copy rank 0's `state_dict` to all ranks, since machines may round differently."""
    if ranks.count > 1:
        state = module.state_dict()
        restore(module, ranks.first({k: v.cpu() if isinstance(v, Tensor) else v for k, v in state.items()}))
