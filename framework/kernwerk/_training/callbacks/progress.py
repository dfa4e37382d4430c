"""Moves the run's progress bar."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import Callback, Trainer


class Progress(Callback):
    def __init__(self, show: Callable[[int, int | None, str], None]) -> None:
        self._show = show

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._show(trainer.global_step, module.plan.steps, _status_text(module.history))

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self._show(trainer.global_step, trainer.global_step, _status_text(module.history))


def _status_text(history: list[dict[str, float]]) -> str:
    last = history[-1] if history else {}
    shown = ("epoch", "validation_error" if "validation_error" in last else "objective")
    return ", ".join(f"{name.replace('_', ' ')} {last[name]:.4g}" for name in shown if name in last)
