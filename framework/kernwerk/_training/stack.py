"""Trains many small fits as one stacked model, since the step of one alone is mostly overhead.

Only the steps are shared. Each fit keeps its own module, solver and callbacks, which validate it, end its
warm start and stop it at the ends of its own epochs. Nothing that a fit computes depends on the others.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import SINGLE_PROCESS, Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model
from kernwerk._registry.components import build
from kernwerk._training.callbacks import LOSS, BestModel, WarmStart
from kernwerk._training.loop import KeepSigterm, TrainingResult, isolate_trainer, take_best_weights
from kernwerk._training.module import SolverModule
from kernwerk._training.options import TrainerOptions
from kernwerk.lightning._data import BatchPlan
from kernwerk_conf import WARM_START_LOSS

# Beyond these, arithmetic outweighs the overhead that a stack saves.
_MAX_BATCH_SIZE, _MAX_WEIGHTS = 256, 2**17
# A larger stack is no quicker for each fit, and takes more memory.
_MAX_FITS, _MAX_NUMBERS = 64, 2**24
_ACTIVATIONS = (nn.ELU, nn.GELU, nn.LeakyReLU, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Softplus, nn.Tanh)
# Zero columns fill the inputs up to a multiple of this, so that folds with other categories share a stack.
_COLUMNS = 16
# Each fit's weights fill whole SIMD vectors, since torch rounds what is left over in another way.
_ALIGNMENT = 64
# Lightning's hooks take a fifth of a small stack's step, so each of its batches stands for so many.
_STEPS_AT_ONCE = 50
_SILENT = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def can_stack(module: SolverModule, options: TrainerOptions) -> bool:
    """Whether a stack takes the same steps as this module would under these trainer keys."""
    loss, solver, train = module.loss, module.solver, module.problem.train
    return (
        options.keys.keys() <= {"max_epochs", "max_steps"}
        and options.precision.endswith("true")
        and options.compile is None
        and train.inputs.ndim == 2
        and (solver.batch_size or math.inf) <= _MAX_BATCH_SIZE
        and solver.stack([solver]) is not None
        and not [*loss.parameters()]
        and loss.stack([loss]) is not None
        and _is_chain(module.model)
        and _count_weights(module) <= _MAX_WEIGHTS
    )


def is_full(modules: Sequence[SolverModule]) -> bool:
    """By the inputs, the weights and a Gram matrix of each. A stack holds several copies of them."""
    numbers = (
        each.problem.train.inputs.numel() + _count_weights(each) + cast(int, each.solver.batch_size) ** 2
        for each in modules
    )
    return len(modules) >= _MAX_FITS or sum(numbers) >= _MAX_NUMBERS


def train_stacked(modules: Sequence[SolverModule]) -> list[TrainingResult | KernwerkError]:
    """Train modules that `can_stack`. Those on one device and with one `stack_key` share a Trainer."""
    members, stacks = [*map(_Member, modules)], defaultdict(list)
    for member in members:
        if member.result is None:
            stacks[member.module.problem.train.inputs.device, member.stack_key()].append(member)
    for (device, _), stack in stacks.items():
        steps = max(each.module.plan.steps for each in stack)
        with isolate_trainer(SINGLE_PROCESS):
            trainer = Trainer(
                accelerator=device.type,
                devices=1 if device.type == "cpu" else [device.index],
                plugins=LightningEnvironment(),
                callbacks=KeepSigterm(),
                max_epochs=1,
                **cast(Any, _SILENT),
            )
            # Lightning's batches are the numbers of steps, since each fit has epochs of its own.
            trainer.fit(_StackModule(stack), range(0, steps, _STEPS_AT_ONCE))
    return [cast(TrainingResult | KernwerkError, each.result) for each in members]


def _count_weights(module: SolverModule) -> int:
    return sum(each.numel() for each in module.model.parameters())


def _layers(model: Model) -> list[nn.Module]:
    """Without those that do nothing to (n, columns) inputs."""
    return [
        layer
        for layer in model.stacked_layers() or ()
        if type(layer) not in (nn.Identity, nn.Flatten) and not (type(layer) is nn.Dropout and not layer.p)
    ]


def _is_chain(model: Model) -> bool:
    """Whether the model is linear layers and activations, with nothing tied, frozen or hooked."""
    layers = _layers(model)
    if not layers or type(layers[0]) is not nn.Linear:
        return False
    chained = [p for layer in layers if type(layer) is nn.Linear for p in (layer.weight, layer.bias)]
    hooks = "forward", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    return (
        all(type(layer) in (nn.Linear, *_ACTIVATIONS) for layer in layers)
        and [*map(id, chained)] == [*map(id, model.parameters())]
        and all(p.requires_grad for p in chained)
        and not any(vars(layer).get(name) for layer in model.modules() for name in hooks)
    )


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class _Member:
    """One fit of a stack. It calls the module and the callbacks in the order in which a Trainer would."""

    def __init__(self, module: SolverModule) -> None:
        self.module, self.layers = module, _layers(module.model)
        self.optimizer = cast(Optimizer, module.solver_optimizer)
        self.scheduler = cast(LambdaLR, module.solver_scheduler)
        self.batches = BatchPlan(
            module.problem.train, module.solver.batch_size, module.loss, module.problem.seed
        )
        self._warm_start_loss: Loss = build("loss", WARM_START_LOSS)
        #: None until the fit has ended.
        self.result: TrainingResult | KernwerkError | None = None
        module.is_observed = False
        try:
            self._best = BestModel(module)
            module.validates_loss = self._best.monitor == LOSS
            self._warm_start = WarmStart(self._best)
            self._warm_start.on_train_start(None, module)
        except KernwerkError as error:
            self.result = error

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the parameters in the stack, where weights are (inputs, outputs)."""
        first, *others = (tuple(each.shape[::-1]) for each in self.module.model.parameters())
        return [(_round_up(first[0], _COLUMNS), first[1]), *others]

    def stack_key(self) -> str:
        solver, group = self.module.solver, self.optimizer.param_groups[0]
        layers = [None if type(layer) is nn.Linear else layer for layer in self.layers]
        settings = [group[key] for key in self.optimizer.defaults if key not in ("lr", "weight_decay")]
        return repr((self.shapes(), layers, solver.batch_size, type(solver), type(self.optimizer), settings))

    def loss(self) -> Loss:
        return self._warm_start_loss if self.module.in_warm_start else self.module.loss

    def loss_key(self) -> str:
        """Fits with the same key have one objective."""
        return repr(WARM_START_LOSS if self.module.in_warm_start else self.module.metadata["config"]["loss"])

    def learning_rate(self, step: int) -> float:
        return float(self.scheduler.base_lrs[0]) * self.scheduler.lr_lambdas[0](step)

    def end_epoch(self, steps: int, objective: float) -> None:
        """After so many steps in all. The model must have its weights from the stack."""
        module, best = self.module, self._best
        module.advance(*divmod(steps - 1, module.plan.batches))
        self.scheduler.last_epoch = steps
        try:
            if module.plan.validates:
                best.observe(module.validate())
                module.add_to_history(module.validate().metrics)
            has_ended = best.should_stop or steps >= module.plan.steps
            self._warm_start.on_train_epoch_end(None, module)
            module.record_epoch({"objective": objective})
            if has_ended:
                self.result = take_best_weights(module.model, module, best, steps)
        except KernwerkError as error:
            self.result = error


class _Batches:
    """Each fit's own batches, padded to one size."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self._members, self._size = members, cast(int, members[0].module.solver.batch_size)
        splits, columns = [each.module.problem.train for each in members], members[0].shapes()[0][0]
        self._rows = Split(
            torch.cat([functional.pad(s.inputs, (0, columns - s.inputs.shape[1])) for s in splits]),
            torch.cat([s.targets for s in splits]),
            torch.cat([s.targets.new_zeros(len(s)).long() if s.groups is None else s.groups for s in splits]),
        )
        self._first_row = np.cumsum([0, *map(len, splits)])
        # A line for each batch of each fit's present epoch.
        sizes = [span.stop - span.start for each in members for span in each.batches.epoch(0).spans]
        self._counts = np.array([len(each.batches) for each in members])
        self._first_line = self._counts.cumsum() - self._counts
        self._is_real = np.arange(_round_up(max(sizes), _COLUMNS)) < np.array(sizes)[:, None]
        self._lines = np.repeat(self._first_row[:-1], self._counts)[:, None] * np.ones_like(self._is_real)

    def draw(self, step: int, fits: np.ndarray) -> list[Tensor]:
        """The (fits, n, ...) targets, inputs, groups and mask of these fits' batches."""
        epochs, places = np.divmod(step, self._counts[fits])
        for fit, epoch in zip(fits[places == 0], epochs[places == 0], strict=True):
            own = slice(self._first_line[fit], self._first_line[fit] + self._counts[fit])
            order = self._members[fit].batches.epoch(int(epoch)).indices
            self._lines[own][self._is_real[own]] = self._first_row[fit] + order
        lines, size = self._first_line[fits] + places, _round_up(self._size, _COLUMNS)
        # A last batch that has taken in a smaller one is longer.
        width = None if self._is_real[lines, size:].any() else size
        rows, mask = self._rows, torch.from_numpy(self._is_real[lines, :width])
        numbers = torch.from_numpy(self._lines[lines, :width].ravel()).to(rows.inputs.device)
        parts = rows.targets, rows.inputs, cast(Tensor, rows.groups)
        return [
            *(part.index_select(0, numbers).unflatten(0, mask.shape) for part in parts),
            mask.to(rows.targets),
        ]


class _StackModule(LightningModule):
    """It has a row of weights for each fit that is still training."""

    def __init__(self, members: Sequence[_Member]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self._members, self._batches = members, _Batches(members)
        self._layers, self._shapes = members[0].layers, members[0].shapes()
        self._sizes = [*map(math.prod, self._shapes)]
        like = members[0].module.problem.train.inputs
        self._weights = like.new_zeros(len(members), _round_up(sum(self._sizes), _ALIGNMENT))
        # The fits differ in learning rate and weight decay, so `_update` applies those.
        optimizer: Any = members[0].optimizer
        settings = {key: optimizer.param_groups[0][key] for key in optimizer.defaults}
        self._direction = torch.empty_like(self._weights)
        self._optimizer = type(optimizer)(
            [settings | {"params": self._direction, "lr": 1, "weight_decay": 0}]
        )
        #: For each row, its fit as an index into `_members`, and the sum of its objectives in this epoch.
        self._fits, self._totals = np.arange(len(members)), like.new_zeros(len(members), dtype=torch.float64)
        self._regroup()
        for row, member in enumerate(self._active):
            for own, stacked in self._pairs(row, member):
                stacked.copy_(own)

    def configure_optimizers(self) -> Optimizer:
        return self._optimizer

    def forward(self, inputs: Tensor) -> Tensor:
        count, parameters = len(inputs), iter(self._leaves)
        if count == 1:  # BLAS has other routines for a single matrix, which round in another way.
            inputs, *doubled = (torch.cat([each, each]) for each in (inputs, *parameters))
            parameters = iter(doubled)
        for layer in self._layers:
            if type(layer) is nn.Linear:
                weight, bias = next(parameters), next(parameters)
                inputs = torch.baddbmm(bias.unsqueeze(1), inputs, weight)
            else:
                inputs = layer(inputs)
        return inputs[:1] if count == 1 else inputs

    def training_step(self, first: int) -> None:
        for step in range(first, first + _STEPS_AT_ONCE):
            batch = self._batches.draw(step, self._fits)
            parts = (part.split_with_sizes(self._section_sizes) for part in (self.forward(batch[1]), *batch))
            objectives = torch.cat([loss(*own) for loss, *own in zip(self._losses, *parts, strict=True)])
            self._totals += objectives.detach()
            self._update(step, torch.autograd.grad(objectives, self._leaves, torch.ones_like(objectives)))
            self._end_epochs(step + 1)
            if self.trainer.should_stop:
                return

    def _update(self, step: int, gradients: Sequence[Tensor]) -> None:
        """The optimiser steps from zero at a rate of 1. That gives a direction, which each fit scales."""
        for view, gradient in zip(self._gradient_views, gradients, strict=True):
            view.copy_(gradient)
        self._adjust(self._views, self._gradient_views)
        weights, direction = self._weights, self._direction.zero_()
        rates = weights.new_tensor([each.learning_rate(step) for each in self._active]).unsqueeze(1)
        if self._decays is not None and isinstance(self._optimizer, AdamW):
            weights.mul_(1 - rates * self._decays)
        elif self._decays is not None:
            cast(Tensor, direction.grad).addcmul_(weights, self._decays)
        self._optimizer.step()
        weights.addcmul_(direction, rates)

    def _end_epochs(self, steps: int) -> None:
        has_changed = False
        for row, member in enumerate(self._active):
            module = member.module
            if steps % module.plan.batches and steps < module.plan.steps:
                continue
            for own, stacked in self._pairs(row, member):
                own.copy_(stacked)
            was_warm = module.in_warm_start
            member.end_epoch(steps, self._totals[row].item() / ((steps - 1) % module.plan.batches + 1))
            self._totals[row] = 0
            if was_warm != module.in_warm_start:  # It goes on from its best weights.
                for own, stacked in self._pairs(row, member):
                    stacked.copy_(own)
            has_changed |= was_warm != module.in_warm_start or member.result is not None
        if has_changed and all(each.result is not None for each in self._active):
            self.trainer.should_stop = True
        elif has_changed:
            self._regroup()

    def _regroup(self) -> None:
        """Drop the rows of fits that have ended, and put those with one objective next to each other."""
        members = [self._members[fit] for fit in self._fits.tolist()]
        rows = [row for row, each in enumerate(members) if each.result is None]
        rows.sort(key=lambda row: members[row].loss_key())
        self._active = [members[row] for row in rows]
        self._fits, self._totals, self._weights = self._fits[rows], self._totals[rows], self._weights[rows]
        state = self._optimizer.state.pop(self._direction, {})
        self._direction = torch.empty_like(self._weights)
        self._direction.grad = torch.zeros_like(self._weights)
        self._optimizer.param_groups[0]["params"] = [self._direction]
        self._optimizer.state[self._direction] = {name: v[rows] if v.ndim else v for name, v in state.items()}
        self._views, self._gradient_views = self._split(self._weights), self._split(self._direction.grad)
        self._leaves = [view.detach().requires_grad_() for view in self._views]

        sections = [[each.loss() for each in own] for _, own in groupby(self._active, _Member.loss_key)]
        self._section_sizes = [*map(len, sections)]
        self._losses = [cast(Callable[..., Tensor], losses[0].stack(losses)) for losses in sections]
        solvers = [each.module.solver for each in self._active]
        self._adjust = cast(Callable[..., None], solvers[0].stack(solvers))
        decays = [each.optimizer.param_groups[0]["weight_decay"] for each in self._active]
        self._decays = self._weights.new_tensor(decays).unsqueeze(1) if any(decays) else None

    def _split(self, flat: Tensor) -> list[Tensor]:
        """Views of (fits, weights) values, as (fits, ...) for each parameter."""
        parts = flat[:, : sum(self._sizes)].split_with_sizes(self._sizes, 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _pairs(self, row: int, member: _Member) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter of a fit's own model, and its place in the stack."""
        for parameter, view in zip(member.module.model.parameters(), self._views, strict=True):
            own = parameter.detach().t()
            yield own, view[row, : len(own)]
