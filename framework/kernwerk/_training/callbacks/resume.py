"""Resumes a run so that it ends as it would have without the interruption."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from kernwerk._storage.checkpoint import write_checkpoint
from kernwerk._training.module import SolverModule

_COUNTERS = ("ready", "started", "processed", "completed")


class Resume(Callback):
    """Lightning restores weights, optimiser and callbacks. This adds the position and the random numbers."""

    def __init__(self, checkpoint: dict[str, Any] | None) -> None:
        self._checkpoint = checkpoint

    @contextmanager
    def ckpt_path(self, module: SolverModule) -> Iterator[Path | None]:
        """A file for `Trainer.fit`, on this rank's own machine."""
        if self._checkpoint is None:
            yield None
            return
        # trainer.max_time applies to each attempt, or a run that has used it up could never resume.
        callbacks = {name: state for name, state in self._checkpoint["callbacks"].items() if name != "Timer"}
        loops = {"fit_loop": _fit_loop(module, self._checkpoint["global_step"])}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "last.ckpt")
            write_checkpoint(path, self._checkpoint | {"loops": loops, "callbacks": callbacks})
            yield path

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self._checkpoint is None:
            return
        state = self._checkpoint["training"]
        torch.set_rng_state(state["random"])
        if module.device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"], module.device)
        # A loop that is still restarting would skip the step of a scheduler at the end of this epoch.
        trainer.fit_loop.on_iteration_done()
        if module.position[1] == 0:
            trainer.fit_loop.epoch_loop.on_iteration_done()


def _fit_loop(module: SolverModule, steps: int) -> dict[str, Any]:
    """Lightning's loop counters, as they are between two steps.

    The stored ones depend on the hook in which the checkpoint was saved, and would repeat or skip a batch.
    """
    epoch, done = module.position

    def progress(total: int, current: int, counters: tuple[str, ...] = _COUNTERS) -> dict[str, Any]:
        return {"total": dict.fromkeys(counters, total), "current": dict.fromkeys(counters, current)}

    stepped = progress(steps, 0, ("ready", "completed"))
    zeroed = progress(steps, 0, ("ready", "started", "completed"))
    return {
        "epoch_progress": progress(epoch, epoch),
        "epoch_loop.state_dict": {"_batches_that_stepped": steps},
        "epoch_loop.batch_progress": progress(epoch * module.plan.batches + done, done)
        | {"is_last_batch": False},
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": stepped, "zero_grad": zeroed}
        },
        "epoch_loop.manual_optimization.optim_step_progress": stepped,
    }
