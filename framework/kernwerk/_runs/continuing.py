"""Decides whether a job is the run that a folder holds, and so may continue it."""

from pathlib import Path
from typing import Any

from kernwerk._errors import KernwerkError
from kernwerk._registry.components import NAME
from kernwerk._registry.differences import first_difference
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CONFIG
from kernwerk._storage.stored_config import read_config

#: Runs that differ in one of these are different runs.
_IDENTITY_KEYS = ("task", "data", "model", "loss", "losses", "solver", "seed", "run")


def is_checkpoint_of(path: Path, config: dict[str, Any]) -> bool:
    """Whether the file, or the folder's checkpoint, is readable and was written by this job."""
    try:
        stored = read_checkpoint(path)["config"]
    except KernwerkError:
        return False
    return first_difference(stored, config, [*_IDENTITY_KEYS, "trainer.precision"]) is None


def reason_not_to_resume(folder: Path, config: dict[str, Any]) -> str | None:
    """Keeps resume=true from replacing a different run. `train` also checks its checkpoint."""
    has_checkpoint = (folder / CHECKPOINT).exists()
    if not (has_checkpoint or (folder / CONFIG).exists()):
        return None
    keys = ("task",) if has_checkpoint and config[NAME] == "train" else _IDENTITY_KEYS
    if (difference := first_difference(read_config(folder), config, keys)) is None:
        return None
    key, before, now = difference
    return (
        f"The run in {folder} had {key}={before}, not {now}. Choose another out=, or "
        "replace it with overwrite=true in place of resume=true."
    )
