"""The Lightning module for any network and any Kernwerk loss, with its validation and its offset."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count, islice, starmap
from typing import Any, Literal, TypeVar, cast

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.strategies import FSDPStrategy
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from kernwerk._data.batches import ONE_TENSOR, BatchLayout, Forward
from kernwerk._data.groups import Grouping
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Inputs, Split, concatenate
from kernwerk._interfaces.loss import Loss, align, fit_loss, for_loss, loss_on, reads_features, tell_losses
from kernwerk._interfaces.model import (
    Model,
    call_module,
    evaluating,
    leave_eval_mode,
    resize_empty,
    take_features,
    takes_codes,
    tap_features,
    untap_features,
)
from kernwerk._registry.discovery import components
from kernwerk._registry.metrics import Metrics, build_metrics, compute_metrics
from kernwerk._registry.objects import adapt_object
from kernwerk.lightning._data import KernwerkDataModule, ranks_of, whole_epoch
from kernwerk.lightning._packages import BaseModule, either
from kernwerk.utils import as_list, validate_settings, warn

_ADAMW = partial(AdamW, lr=1e-3)
# The recent batches that give the offset between epochs: enough for a mean, and at most 32 MB of images.
_SUBSAMPLE_SIZE, _SUBSAMPLE_BYTES = 2048, 2**25
# The mean size from which the values of a continuous attribute count as groups.
_MIN_GROUP_ROWS = 10

T = TypeVar("T")
TargetKind = Literal["classes", "labels", "numbers"]


class KernwerkModule(BaseModule):
    """A Lightning module that trains any network under a Kernwerk loss.

    A batch is a tuple or a dictionary, and may have several inputs. The loss is fitted to the first training
    batch. A loss that spans the batch, such as HSIC, sees the samples of all ranks. If the loss ignores a
    constant error, `module(inputs)` adds the mean training residual.

    It logs `objective` for each epoch and `objective_step` every `log_every_n_steps`, and `validation_loss`,
    `validation_error` (the squared error, or the error rate for integer labels) and `validation_NAME` for
    each metric. `Trainer.test` logs the same under `test_`.

    Args:
        model: A module that maps (n, ...) inputs to (n, outputs).
        loss: A Kernwerk `Loss`, or any function of (prediction, target).
        optimizer: A function that makes the optimiser from the parameters of model and loss. By default,
            AdamW with a learning rate of 0.001.
        scheduler: A function that makes a learning-rate scheduler from the optimiser.
        interval: Whether the scheduler advances with each "epoch" or each "step".
        monitor: The logged metric that `ReduceLROnPlateau` follows.
        metrics: torchmetrics objects or functions of (predictions, targets), by name.
        batch: Which of a batch's items are the `inputs`, the `target`, and the `group` or the `sensitive`
            attributes, by key or position. By default the model's `forward` and the usual keys tell.

    Attributes:
        model: The network, without the offset.
        loss: The loss, as a Kernwerk `Loss`.
        offset: The (outputs,) buffer that is added to the model's outputs. It is empty until one is fitted.
        lr: A learning rate that replaces the optimiser's own, or None. `Tuner.lr_find` sets it.
    """

    loss: Loss
    offset: Tensor
    lr: float | None = None
    #: The checkpoint that is being loaded was saved before the first step, as a `Tuner`'s is.
    _is_rewinding = False

    @validate_settings
    def __init__(
        self,
        model: nn.Module,
        loss: Loss | Callable[[Tensor, Tensor], Tensor],
        optimizer: Callable[..., Optimizer] = _ADAMW,
        scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        *,
        interval: Literal["epoch", "step"] = "epoch",
        monitor: str = "validation_loss",
        metrics: Metrics | None = None,
        batch: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(optimizer, Optimizer):
            raise KernwerkError("optimizer must make an optimiser, as partial(torch.optim.SGD, lr=0.1) does.")
        self.model = model
        self.loss = adapt_object("loss", loss, "loss")
        self.metrics = build_metrics(metrics)
        forward = ONE_TENSOR if isinstance(model, Model) else Forward.of(type(model))
        self._layout, self._knows_inputs = replace(BatchLayout.parse(batch), forward=forward), False
        self.monitor, self._interval = monitor, interval
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self.register_buffer("offset", torch.empty(0))
        self._ranks, self._has_trained = Ranks(), False
        self._objectives: list[Tensor] = []
        #: What the loss has recorded since it was last asked, and each term's values in this epoch.
        self._recorded: list[tuple[Loss | str, Tensor]] = []
        self._terms: dict[str, list[Tensor]] = defaultdict(list)
        if self._layout.task == "multilabel":
            tell_losses(self.loss, multilabel=True)
        self.grouping = Grouping(
            {k: () for k in self._layout.sensitive or self._layout.group if isinstance(k, str)}
        )
        self._recent: deque[Split] = deque()
        #: By the index of the validation or test loader.
        self._predictions: dict[int, _Predictions] = defaultdict(_Predictions)
        self._offset_step = -1

    def forward(self, *inputs: Any, **named: Tensor) -> Tensor:
        """The model's outputs for its (n, ...) inputs, plus the offset."""
        given = inputs[0] if len(inputs) == 1 and not named else Inputs({**dict(enumerate(inputs)), **named})  # type: ignore[dict-item]
        return self._with_offset(call_module(self.model, given))

    def setup(self, stage: str) -> None:
        self._ranks = ranks_of(self.trainer)
        self.loss.divide_among(self._ranks)
        tell_losses(self.loss, terms=self._recorded)
        if reads_features(self.loss):
            tap_features(self.model)
        if stage == "fit":
            leave_eval_mode(self)
            leave_eval_mode(self.model)
            if not self._has_trained:
                self._prepare_model()

    def teardown(self, stage: str) -> None:
        untap_features(self.model)
        tell_losses(self.loss, terms=None)
        self._ranks = Ranks()
        self.loss.divide_among(self._ranks)

    def configure_optimizers(self) -> Any:
        optimizer = self._make_optimizer(self.parameters())
        for group in optimizer.param_groups if self.lr is not None else ():
            group["lr"] = self.lr
        scheduler = self._make_scheduler and self._make_scheduler(optimizer)
        return self._optimizer_config(optimizer, scheduler, self._interval)

    def on_fit_start(self) -> None:
        _check_modes(self.trainer, self.metrics)
        if self.trainer.accumulate_grad_batches > 1 and self.loss.spans_batch:
            warn(
                "This loss spans the batch, so accumulated gradients are those of a mean over small batches, "
                "not those of one large batch. For that, raise the batch size or add devices."
            )

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        samples = self._to_split(batch)
        if self.loss.offset_free:
            self._keep_recent(samples)
        if self.loss.spans_batch or self._ranks.count == 1 or not self._loss_is_fitted():
            outputs, samples = self._predict(samples)
            if not self._loss_is_fitted():
                fit_loss(self.loss, outputs.detach(), samples._map_tensors(Tensor.detach))
                self._recorded.clear()
            objective = loss_on(self.loss, outputs, samples)
        else:  # A mean over samples needs no gathering, only a weight for unequal shards.
            weight = len(samples) / self._ranks.sum(torch.tensor(float(len(samples)), device=self.device))
            objective = loss_on(self.loss, *self._predict_local(samples)) * weight * self._ranks.count
        self._has_trained = True
        self._record(objective)
        return objective

    def on_train_epoch_end(self) -> None:
        if self._offset_step != self.global_step:
            self._update_offset()
        if self._objectives:
            self.log_dict(self._epoch_means(), sync_dist=True)

    def on_train_end(self) -> None:
        batches = self.trainer.num_training_batches
        if self.loss.offset_free and math.isfinite(batches):
            loaded = islice(whole_epoch(self.trainer.train_dataloader), int(batches))
            self._fit_offset(self._predict_shards(map(self._to_device, loaded)), self._ranks)
        elif self.loss.offset_free:
            self._update_offset()
        self._recent.clear()

    def on_validation_epoch_start(self) -> None:
        self._predictions.clear()
        self._update_offset()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        outputs, samples = self._predict(self._to_split(batch))
        outputs = self._with_offset(outputs)
        self._recorded.clear()
        loss = self._held_out_loss(outputs, samples)
        terms = {f"loss/{name}": value for name, value in self._take_terms().items()}
        self._predictions[dataloader_idx].add(
            outputs, samples, {} if loss is None else {"loss": loss} | terms
        )

    def on_validation_epoch_end(self) -> None:
        self._log_held_out("validation")

    def on_test_epoch_start(self) -> None:
        self._predictions.clear()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def on_test_epoch_end(self) -> None:
        self._log_held_out("test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self(replace(self._layout, labelled=False).pick(batch)[0])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._has_trained:
            checkpoint["untrained"] = True
        # `WeightAveraging` stores a copy of the module from before these were fitted.
        if "current_model_state" in checkpoint:
            buffers = self.loss.named_buffers(remove_duplicate=False)
            fitted = {"offset", *(f"loss.{name}" for name, _ in buffers)}
            current = checkpoint["current_model_state"]
            checkpoint["state_dict"].update({name: current[name] for name in fitted & current.keys()})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._is_rewinding = checkpoint.get("untrained", False)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """List only the model's buffers, so that `WeightAveraging` leaves bandwidths and offset alone."""
        return self.model.buffers() if recurse else iter(())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if fsdp_root(self) is None:  # A shard can be empty too.
            resize_empty(self, state_dict, prefix)
            for name, buffer in self.named_buffers(prefix.removesuffix(".")):
                if name in state_dict and not state_dict[name].numel():  # It has been fitted since.
                    buffer.data = buffer.new_empty(state_dict[name].shape)
        self._has_trained, self._is_rewinding, self._offset_step = not self._is_rewinding, False, -1
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _prepare_model(self) -> None:
        if not isinstance(self.model, Model) or type(self.model).prepare is Model.prepare:
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, KernwerkDataModule) and isinstance(data.train, Split):
            samples = data.train
        else:
            self.trainer.fit_loop.setup_data()
            batches = map(self._to_split, whole_epoch(self.trainer.train_dataloader))
            first = next(batches)
            samples = concatenate([first, *islice(batches, _batches_in_subsample(first) - 1)])
        self.model.prepare(samples)

    def _optimizer_config(self, optimizer: Optimizer, scheduler: Any, interval: str) -> Any:
        if self.trainer.gradient_clip_val:
            # Lightning refuses to clip for a fused optimiser, unless it may unscale the gradients itself.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        if scheduler is None:
            return optimizer
        schedule = {"scheduler": scheduler, "interval": interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            every = self.trainer.check_val_every_n_epoch if interval == "epoch" else None
            schedule |= {"monitor": self.monitor, "frequency": every or 1}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def _to_split(self, batch: Any) -> Split:
        # This package's data module has chosen the items already, but for no model in particular.
        is_chosen = isinstance(getattr(self._trainer, "datamodule", None), KernwerkDataModule)
        layout = BatchLayout(forward=self._layout.forward) if is_chosen else self._layout
        if is_chosen and isinstance(batch[0], Tensor | Inputs):
            samples = Split(layout.for_model(batch[0]), *batch[1:])
        else:
            samples = Split(*layout.pick(batch))  # type: ignore[arg-type]
        if not self._knows_inputs:
            tell_losses(self.loss, coded_inputs=self._ranks.first(takes_codes(self.model, samples.inputs)))
            self._knows_inputs = True
        if reads_features(self.loss):
            tap_features(self.model)
        if self.loss.needs_groups and samples.groups is None:
            raise KernwerkError(
                "This loss needs each row's group. Give batches of (inputs, targets, groups)."
            )
        return samples

    def _to_device(self, batch: Any) -> Split:
        """Convert a loader's batch and move it to the device, as Lightning does before a step."""
        batch = self._on_before_batch_transfer(self.trainer.precision_plugin.convert_input(batch))
        return self._to_split(self.trainer.strategy.batch_to_device(batch))

    def _predict_local(self, samples: Split) -> tuple[Tensor, Split]:
        outputs = call_module(self.model, samples.inputs)
        return outputs, for_loss(
            self.loss, samples, take_features(self.model) if reads_features(self.loss) else None
        )

    def _predict(self, samples: Split) -> tuple[Tensor, Split]:
        """The outputs and the batch with its features, both gathered from all ranks."""
        has_parts, (outputs, samples) = bool(samples._parts), self._predict_local(samples)
        if self._ranks.count > 1 and has_parts:  # Each rank may have padded to another length.
            width = max(self._ranks.collect(samples.inputs.shape[1]))
            samples = replace(
                samples, inputs=nn.functional.pad(samples.inputs, (0, width - samples.inputs.shape[1]))
            )
        samples = samples._map_tensors(self._ranks.gather)
        return self._ranks.gather(outputs), samples

    def _loss_is_fitted(self) -> bool:
        return self._has_trained or self.global_step > 0

    def _record(self, objective: Tensor) -> None:
        self._objectives.append(objective.detach())
        for name, value in self._take_terms().items():
            self._terms[name].append(value)
        # Logging costs as much as a small model's step, so it is done only where a logger will get it.
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and (self.global_step + 1) % every == 0:
            self.log("objective_step", objective, prog_bar=True)

    def _take_terms(self) -> dict[str, Tensor]:
        """The terms that the loss has recorded, by name. A name that comes again gets a number."""
        terms: dict[str, Tensor] = {}
        for term, value in self._recorded:
            name = term if isinstance(term, str) else _name_of_loss(cast(Any, type(term)))
            names = chain([name], (f"{name}_{k}" for k in count(2)))
            terms[next(each for each in names if each not in terms)] = value
        self._recorded.clear()
        return terms

    def _epoch_means(self) -> dict[str, float]:
        """The means of the objective and its terms since the last call, by their logged names."""
        steps = {"objective": self._objectives} | {f"objective/{k}": each for k, each in self._terms.items()}
        self._objectives, self._terms = [], defaultdict(list)
        stacked = {
            name: torch.stack([value.to(self.device) for value in each])
            for name, each in steps.items()
            if each
        }
        return {name: values.cpu().double().mean().item() for name, values in stacked.items()}

    def _held_out_loss(self, outputs: Tensor, samples: Split) -> Tensor | None:
        if len(samples) < self.loss.min_batch_size:
            return None
        loss = self.loss
        if not self._loss_is_fitted():  # In the sanity check, which must leave the loss as it was.
            loss = deepcopy(loss)
            fit_loss(loss, outputs, samples)
        return loss_on(loss, outputs, samples)

    def _log_held_out(self, stage: str) -> None:
        for index, predictions in self._predictions.items():
            metrics, _ = self._measure(predictions, stage)
            suffix = f"/dataloader_idx_{index}" if len(self._predictions) > 1 else ""
            named = {name + suffix: value for name, value in metrics.items()}
            self._log_metrics(named, stage == "validation")

    def _log_metrics(self, metrics: dict[str, float], in_bar: bool) -> None:
        """The progress bar has no room for each term and each group."""
        for name, value in metrics.items():
            is_shown = in_bar and "/" not in name.partition("/dataloader_idx_")[0]
            self.log(name, value, prog_bar=is_shown, sync_dist=True, add_dataloader_idx=False)

    def _measure(self, predictions: "_Predictions", stage: str) -> tuple[dict[str, float], float]:
        """The metrics of a validation or test pass by their logged names, and its squared error."""
        outputs, targets, groups = predictions.concatenate()
        kind = self._kind_of_target(outputs, targets)
        errors, squares = errors_of_rows(outputs, targets, self.loss, kind)
        error, squared_error = mean_errors(errors, squares, groups, self.loss)
        found = predictions.losses() | {"error": error}
        for attribute, masks in self.grouping.members(groups) if self._logs_groups() else ():
            means = {
                f"error/{attribute}={label}": errors[mask].nanmean().item() for label, mask in masks.items()
            }
            found |= means | {f"error_gap/{attribute}": max(means.values()) - min(means.values())}
        if self.metrics and kind == "labels":
            is_known = ~targets.isnan().reshape(len(targets), -1).any(1)
            chances, labels = _chances(outputs[is_known], self.loss), (targets[is_known] > 0.5).long()
            found |= compute_metrics(self.metrics, chances, labels)
        elif self.metrics:
            found |= compute_metrics(self.metrics, *self._to_original_units(outputs, targets))
        metrics = {f"{stage}_{name}": value for name, value in found.items()}
        return metrics, squared_error

    def _logs_groups(self) -> bool:
        return True

    def _kind_of_target(self, outputs: Tensor, targets: Tensor) -> TargetKind:
        if not targets.is_floating_point() and outputs[0].numel() > targets[0].numel():
            return "classes"
        return "labels" if self.loss.needs_labels or self._layout.task == "multilabel" else "numbers"

    def _to_original_units(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """What the user's metrics get. Only a run has standardised the targets."""
        return outputs, targets

    def _with_offset(self, outputs: Tensor) -> Tensor:
        if self.offset.numel() == 0:
            return outputs
        wide = torch.promote_types(outputs.dtype, torch.float32)
        return outputs + self.offset.to(wide).reshape(outputs.shape[1:])

    def _keep_recent(self, samples: Split) -> None:
        if self._recent.maxlen is None:
            self._recent = deque(maxlen=self._ranks.first(_batches_in_subsample(samples)))
        self._recent.append(samples)

    def _update_offset(self) -> None:
        """Refit the offset on the latest training batches, for validation and checkpoints."""
        self._offset_step = self.global_step
        if self._recent:
            self._fit_offset(self._predict_shards(self._recent), self._ranks)

    def _predict_shards(self, batches: Iterable[Split]) -> Iterator[tuple[Tensor, Tensor]]:
        """The outputs without the offset, and the targets, of this rank's part of each batch."""
        for samples in batches:
            yield with_full_params(self, partial(call_module, self.model, samples.inputs)), samples.targets

    @torch.no_grad()
    def _fit_offset(self, predictions: Iterable[tuple[Tensor, Tensor]], ranks: Ranks) -> None:
        """Set the offset to the mean residual of (outputs, targets), which are divided among `ranks`."""
        sums = []
        with evaluating(self.model):
            for outputs, targets in starmap(align, predictions):
                residuals = targets - outputs  # In their own dtype, since Apple's GPUs lack float64.
                sums.append(torch.cat([residuals.sum(0), residuals.new_full((1,), len(residuals))]))
        total = ranks.sum(torch.stack(sums).sum(0))
        self.offset = total[:-1] / total[-1]


@cache
def _name_of_loss(kind: type) -> str:
    return next((name for name, entry in components("loss").items() if entry.cls is kind), kind.__name__)


def _batches_in_subsample(batch: Split) -> int:
    return max(1, min(_SUBSAMPLE_SIZE // max(len(batch), 1), _SUBSAMPLE_BYTES // max(batch.inputs.nbytes, 1)))


class _Predictions:
    """Collects outputs and targets batch by batch. It keeps no inputs, so it stays small."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._losses: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)

    def add(self, outputs: Tensor, batch: Split, losses: dict[str, Tensor]) -> None:
        self._parts.append((outputs, batch.targets, batch.groups))
        for name, value in losses.items():
            self._losses[name].append((value, len(batch)))

    def concatenate(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Outputs, targets and groups."""
        outputs, targets, groups = zip(*self._parts, strict=True)
        return torch.cat(outputs), torch.cat(targets), None if groups[0] is None else torch.cat(groups)

    def losses(self) -> dict[str, float]:
        """The means of the loss and its terms over the batches, weighted by their sizes."""
        return {
            name: sum(float(value) * rows for value, rows in batches) / sum(rows for _, rows in batches)
            for name, batches in self._losses.items()
        }


def mean_errors(errors: Tensor, squares: Tensor, groups: Tensor | None, loss: Loss) -> tuple[float, float]:
    """From `errors_of_rows`, the prediction error (error rate or squared error), and the squared error.

    The latter keeps improving while an error rate on few samples stays flat. If the loss uses groups, both
    are those of the worst group, so that early stopping does not work against the loss.
    """
    groups = groups.cpu() if groups is not None and loss.needs_groups else None
    is_continuous = groups is not None and (
        any(as_list(loss.continuous_groups)) or groups.is_floating_point()
    )
    groups = (
        groups.unique(dim=0, return_inverse=True)[1] if groups is not None and groups.ndim > 1 else groups
    )
    if groups is not None and is_continuous and len(groups) < _MIN_GROUP_ROWS * len(groups.unique()):
        groups = None  # The worst group would be little more than the worst sample.

    def mean(errors: Tensor) -> float:
        if groups is None:
            return errors.nanmean().item()
        return max(errors[groups == group].nanmean().item() for group in groups.unique())

    return mean(errors), mean(squares)


def errors_of_rows(outputs: Tensor, targets: Tensor, loss: Loss, kind: TargetKind) -> tuple[Tensor, Tensor]:
    """The prediction errors and the squared errors, (n, ...), on the CPU since Apple's GPUs lack float64."""
    outputs, targets = align(outputs.cpu(), targets.cpu())
    # Logits do not approach the targets, but their probabilities do.
    scores = outputs.softmax(1) if loss.needs_classes else outputs.sigmoid() if loss.needs_labels else outputs
    squares = (scores - targets).double().square()
    if kind == "labels":
        is_wrong = (scores > 0.5) != (targets > 0.5)
        return is_wrong.double() + 0 * squares, squares  # A missing label stays NaN.
    return (outputs.argmax(1) != targets.argmax(1)).double() if kind == "classes" else squares, squares


def _chances(outputs: Tensor, loss: Loss) -> Tensor:
    """Each label's probability. torchmetrics would take any score outside 0 to 1 for a logit."""
    return outputs.sigmoid() if loss.needs_labels else outputs.clamp(0, 1)


def _check_modes(trainer: Trainer, metrics: Metrics) -> None:
    """Reject a callback or scheduler whose `mode` is wrong for its metric. Lightning defaults to "min"."""
    monitors = [(each, getattr(each, "monitor", None)) for each in trainer.callbacks]  # type: ignore[attr-defined]
    monitors += [(config.scheduler, config.monitor) for config in trainer.lr_scheduler_configs]
    for name, metric in metrics.items():
        more_is_better = getattr(metric, "higher_is_better", None)
        wrong = {True: "min", False: "max"}.get(more_is_better)  # type: ignore[arg-type]
        for owner, monitor in monitors:
            if wrong and monitor == f"validation_{name}" and getattr(owner, "mode", None) == wrong:
                raise KernwerkError(
                    f"{type(owner).__name__} follows {monitor} with mode={wrong}, and so seeks the worst "
                    f"model. Give it mode={'max' if more_is_better else 'min'}."
                )


def fsdp_root(module: LightningModule) -> nn.Module | None:
    """The FSDP wrapper that gathers the module's sharded parameters, or None without FSDP."""
    strategy = module._trainer and module._trainer.strategy
    root = strategy.model if isinstance(strategy, either(FSDPStrategy)) else None
    return None if root is module else root


def with_full_params(module: LightningModule, function: Callable[[], T]) -> T:
    """Call a function that runs the model outside a step, with FSDP's parameters gathered."""
    root = fsdp_root(module)
    if root is None:
        return function()
    # FSDP gathers parameters around `forward` alone. Lightning routes its own steps in this way too.
    vars(module)["forward"] = lambda _: function()
    try:
        return root(None)
    finally:
        del module.forward
