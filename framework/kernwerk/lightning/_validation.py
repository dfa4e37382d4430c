"""The metrics of a pass over held-out rows."""

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss, align
from kernwerk._registry.metrics import Metrics


class Predictions:
    """Collects outputs and targets batch by batch. It keeps no inputs, so it stays small."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._losses: list[tuple[Tensor, int]] = []

    def add(self, outputs: Tensor, rows: Split, loss: Tensor | None) -> None:
        self._parts.append((outputs, rows.targets, rows.groups))
        if loss is not None:
            self._losses.append((loss, len(rows)))

    def joined(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Outputs, targets and groups."""
        outputs, targets, groups = zip(*self._parts, strict=True)
        return torch.cat(outputs), torch.cat(targets), None if groups[0] is None else torch.cat(groups)

    def loss(self) -> float | None:
        """The mean over the batches, weighted by their rows."""
        rows = sum(count for _, count in self._losses)
        return float(sum(value.double() * count for value, count in self._losses) / rows) if rows else None


def prediction_errors(
    outputs: Tensor, targets: Tensor, groups: Tensor | None, loss: Loss, classification: bool
) -> tuple[float, float]:
    """The error rate or the squared error, and the squared error in any case.

    An error rate on a few rows stays flat for long while a model improves, and the second does not. Under a
    loss that cares about groups, both are those of the worst group, or stopping would undo its work.
    """
    outputs, targets = align(outputs, targets)

    def mean(errors: Tensor) -> float:
        if groups is None or not loss.needs_groups:
            return errors.nanmean().item()
        return max(errors[groups == group].nanmean().item() for group in groups.unique())

    # Logits do not approach the targets, but their probabilities do.
    squared = mean(((outputs.softmax(1) if loss.needs_classes else outputs) - targets).double().square())
    return mean((outputs.argmax(1) != targets.argmax(1)).double()) if classification else squared, squared


def check_modes(trainer: Trainer, metrics: Metrics) -> None:
    """Lightning's default mode is "min", under which a checkpoint would keep the least accurate epoch."""
    followers = [(each, getattr(each, "monitor", None)) for each in trainer.callbacks]  # type: ignore[attr-defined]
    followers += [(config.scheduler, config.monitor) for config in trainer.lr_scheduler_configs]
    for name, metric in metrics.items():
        more_is_better = getattr(metric, "higher_is_better", None)
        wrong = {True: "min", False: "max"}.get(more_is_better)  # type: ignore[arg-type]
        for follower, monitor in followers:
            if wrong and monitor == f"validation_{name}" and getattr(follower, "mode", None) == wrong:
                raise KernwerkError(
                    f"{type(follower).__name__} follows {monitor} with mode={wrong}, and so seeks the worst "
                    f"model. Give it mode={'max' if more_is_better else 'min'}."
                )
