"""Reads and writes a run's checkpoint. The job's settings are known by now to be those of the stored run."""

from functools import partial
from pathlib import Path
from typing import Any

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Run
from kernwerk._registry.stored import for_resuming, upgrade_run_config
from kernwerk._storage.checkpoint import read_checkpoint, write_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CONFIG, METRICS, REPORT
from kernwerk._storage.upgrade import upgrade_training_state
from kernwerk._training.preparation import PreparedData
from kernwerk.utils import warn

_COMPONENTS = ("data", "model", "loss", "solver")


def restore_earlier_defaults(run: Run) -> tuple[bool, bool]:
    """Put the defaults that a stored run began with into `run.config`.

    Say if it began before format 4, and if it has used only its module's `forward`, as all such runs did.
    """
    stored, is_early = run.ranks.on_first(partial(_read_beginning, run.folder)) if run.resume else ({}, False)
    if stored:
        run.config.update({kind: for_resuming(kind, stored[kind], run.config[kind]) for kind in _COMPONENTS})
    return is_early, bool(stored and not stored["model"].get("own_steps"))


def _read_beginning(folder: Path) -> tuple[dict[str, Any], bool]:
    if not (folder / CHECKPOINT).exists():
        return {}, False
    stored = read_checkpoint(folder)
    config = upgrade_run_config(stored["config"], stored["format_version"], stored["packages"])
    return config, stored.get("began_before_format_4", True)


def checkpoint_to_resume(run: Run, data: PreparedData | None) -> dict[str, Any] | None:
    """`data` is None if the run passes the user's batches on unread."""
    if not run.resume:
        return None
    if not (run.folder / CHECKPOINT).exists():
        warn(f"{run.folder} has no checkpoint, so the run starts anew.")
        return None
    stored = read_checkpoint(run.folder)
    if data and stored["fingerprint"] != data.fingerprint:
        raise KernwerkError(
            f"The training rows or columns are not those of the run in {run.folder}. Restore the data, "
            "or start anew with overwrite=true in place of resume=true."
        )
    return upgrade_training_state(stored)


def replace_checkpoint(file: Path, content: dict[str, Any]) -> None:
    """Write a run's checkpoint, and delete its results, so that they never describe another model."""
    write_checkpoint(file, content, outdated=(METRICS, REPORT, CONFIG))


def finish_checkpoint(file: Path, content: dict[str, Any]) -> None:
    """Add the final model to the last training state, from which a longer run can resume."""
    last = upgrade_training_state(read_checkpoint(file))
    replace_checkpoint(file, last | content | {"training": last["training"]})
