"""Metrics on validation and test samples."""

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss, align
from kernwerk._registry.metrics import Metrics

# The mean size from which the values of a continuous attribute count as groups.
_MIN_GROUP_ROWS = 10


class PredictionCollector:
    """Collects outputs and targets batch by batch. It keeps no inputs, so it stays small."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._losses: list[tuple[Tensor, int]] = []

    def add(self, outputs: Tensor, batch: Split, loss: Tensor | None) -> None:
        self._parts.append((outputs, batch.targets, batch.groups))
        if loss is not None:
            self._losses.append((loss, len(batch)))

    def concatenate(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Outputs, targets and groups."""
        outputs, targets, groups = zip(*self._parts, strict=True)
        return torch.cat(outputs), torch.cat(targets), None if groups[0] is None else torch.cat(groups)

    def loss(self) -> float | None:
        """The mean over the batches, weighted by their sizes."""
        total = sum(count for _, count in self._losses)
        return sum(float(value) * count for value, count in self._losses) / total if total else None


def prediction_errors(
    outputs: Tensor, targets: Tensor, groups: Tensor | None, loss: Loss, classification: bool
) -> tuple[float, float]:
    """The prediction error (error rate or squared error), and the squared error.

    The latter keeps improving while an error rate on few samples stays flat. If the loss uses groups, both
    are those of the worst group, so that early stopping does not work against the loss.
    """
    # On the CPU, since Apple's GPUs have no float64.
    outputs, targets = align(outputs.cpu(), targets.cpu())
    groups = groups.cpu() if groups is not None and loss.needs_groups else None
    is_continuous = groups is not None and (loss.continuous_groups or groups.is_floating_point())
    if groups is not None and is_continuous and len(groups) < _MIN_GROUP_ROWS * len(groups.unique()):
        groups = None  # The worst group would be little more than the worst sample.

    def mean(errors: Tensor) -> float:
        if groups is None:
            return errors.nanmean().item()
        return max(errors[groups == group].nanmean().item() for group in groups.unique())

    # Logits do not approach the targets, but their probabilities do.
    squared = mean(((outputs.softmax(1) if loss.needs_classes else outputs) - targets).double().square())
    return mean((outputs.argmax(1) != targets.argmax(1)).double()) if classification else squared, squared


def check_modes(trainer: Trainer, metrics: Metrics) -> None:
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
