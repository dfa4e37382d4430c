"""Keeps the run's `model.ckpt` up to date."""

import time
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from kernwerk._distributed.ranks import Ranks
from kernwerk._storage.checkpoint import is_plain
from kernwerk._storage.writing import FileInUseError
from kernwerk._training.callbacks.best_model import BestModel
from kernwerk._training.resuming import replace_checkpoint
from kernwerk.utils import warn

# An interrupted run loses little, and a short run writes only a few times.
_SECONDS_BETWEEN_CHECKPOINTS = 2.0
# A large model is saved less often, so that saving takes at most this fraction of the time.
_SHARE_FOR_CHECKPOINTS = 0.03
# Ranks must agree that a checkpoint is due. That costs a broadcast, so it is not done in every step.
_DISTRIBUTED_CHECK_INTERVAL = 8


class RunCheckpoint(Callback):
    """Saves the best model together with the state to resume from.

    It saves before a step, not after one, when validation and other callbacks have yet to run.
    """

    def __init__(self, file: Path, best: BestModel, ranks: Ranks) -> None:
        self._file, self._best, self._ranks = file, best, ranks
        self._is_saving = False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._save_if_due(trainer)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        steps = 1 if self._ranks.count == 1 else _DISTRIBUTED_CHECK_INTERVAL
        if batch_idx and batch_idx % (steps * trainer.accumulate_grad_batches) == 0:
            self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save(trainer)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        _drop_unloadable_states(checkpoint["callbacks"])
        if self._is_saving:  # The files of a `ModelCheckpoint` keep their own weights.
            checkpoint["finished"] = False
            if self._best.best is not None:
                checkpoint |= {key: self._best.best[key] for key in ("model", "offset", "mean_output")}

    def _save_if_due(self, trainer: Trainer) -> None:
        if trainer.global_step and self._ranks.first(time.monotonic() >= self._due):
            started = time.monotonic()
            self._save(trainer, is_interim=True)
            pause = max(_SECONDS_BETWEEN_CHECKPOINTS, (time.monotonic() - started) / _SHARE_FOR_CHECKPOINTS)
            self._due = time.monotonic() + pause

    def _save(self, trainer: Trainer, is_interim: bool = False) -> None:
        self._is_saving = True
        given, trainer.strategy.checkpoint_io = trainer.strategy.checkpoint_io, _DirectIO(is_interim)
        trainer.save_checkpoint(self._file, weights_only=False)
        trainer.strategy.checkpoint_io, self._is_saving = given, False


class _DirectIO(TorchCheckpointIO):
    """Lightning's own writer goes through the system's temporary folder, which may be on a smaller disk."""

    def __init__(self, is_interim: bool) -> None:
        self._is_interim = is_interim

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            replace_checkpoint(Path(path), checkpoint)
        except FileInUseError:  # Caught here, since the other ranks wait for this one in the caller.
            if not self._is_interim:
                raise
            warn(f"A checkpoint was skipped, because another program had {path} open.")


def _drop_unloadable_states(states: dict[str, Any]) -> None:
    for name in [name for name, state in states.items() if not is_plain(state)]:
        del states[name]
        warn(
            f"The state of the callback {name} is not stored, so a resumed run starts it anew. Let its "
            "state_dict return only tensors, numbers, text, lists and dictionaries."
        )
