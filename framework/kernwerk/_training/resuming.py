"""Finds the state that a run goes on from, and makes sure that it is the same run."""

import warnings
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.task import Run
from kernwerk._registry.components import NAME, expand
from kernwerk._registry.differences import first_difference
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CONFIG, METRICS, REPORT
from kernwerk._training.migration import migrated
from kernwerk._training.preparation import Prepared

_DECISIVE = ("data", "model", "loss", "solver", "seed", "trainer.precision")
# What `solver=gradient` did by default before it had the key `warm_start`.
_FIXED_DEFAULTS = {"lr": 0.001, "weight_decay": 0.0, "schedule": "constant", "batch_size": 32, "patience": 15}
_FIXED_BEHAVIOUR = {"warm_start": False, "length": "long"}


def restore_earlier_defaults(run: Run) -> bool:
    """Put the defaults that a stored run began with into `run.config`, and say whether that changed it."""
    readable = run.resume and run.ranks.index == 0 and (run.folder / CHECKPOINT).exists()
    stored = run.ranks.first(read_checkpoint(run.folder)["config"] if readable else None)
    if stored is None:
        return False
    before, solver = deepcopy(run.config), run.config["solver"]
    _restore_unit_weights(run.config["loss"], stored["loss"])
    # A migrated run stores the keys that it lacked, and is known by their values when it is resumed again.
    was_fixed = all(stored["solver"].get(key, value) == value for key, value in _FIXED_BEHAVIOUR.items())
    if solver.get(NAME) == stored["solver"].get(NAME) == "gradient" and was_fixed:
        solver |= _FIXED_BEHAVIOUR
        solver |= {
            key: value
            for key, value in _FIXED_DEFAULTS.items()
            if solver[key] == "auto" != stored["solver"][key]
        }
    return run.config != before


def _restore_unit_weights(loss: dict[str, Any], stored: dict[str, Any]) -> None:
    if loss.get(NAME) == stored.get(NAME) == "sum":
        if loss["weights"] == "auto" and stored["weights"] is None:
            loss["weights"] = None
        for pair in zip(loss["losses"], stored["losses"], strict=False):
            _restore_unit_weights(*pair)


def remove_results(folder: Path) -> None:
    """Before a checkpoint is written, so that they never describe another."""
    for name in (METRICS, REPORT, CONFIG):
        (folder / name).unlink(missing_ok=True)


def earlier_checkpoint(run: Run, data: Prepared) -> dict[str, Any] | None:
    if not run.resume:
        return None
    if not (run.folder / CHECKPOINT).exists():
        warnings.warn(
            f"{run.folder} has no checkpoint, so the run starts anew.", KernwerkWarning, stacklevel=2
        )
        return None
    stored = read_checkpoint(run.folder)
    if difference := first_difference(_completed(stored["config"]), run.config, _DECISIVE):
        key, before, now = difference
        raise KernwerkError(
            f"The run in {run.folder} had {key}={before}, not {now}. To resume it, repeat "
            "its overrides; to start anew, use overwrite=true in place of resume=true."
        )
    if stored["fingerprint"] != data.fingerprint:
        raise KernwerkError(
            f"The training rows or columns are not those of the run in {run.folder}. Restore the data, "
            "or start anew with overwrite=true in place of resume=true."
        )
    return migrated(stored)


def _completed(config: dict[str, Any]) -> dict[str, Any]:
    """With the settings that its components have gained since, at the values that change nothing."""
    completed = dict(config)
    for kind in ("model", "loss", "solver"):
        with suppress(KernwerkError):  # Its plugin is gone, so the comparison names the component itself.
            completed[kind] = expand(kind, config[kind], kind)
    if config["solver"].get(NAME) == "gradient":
        completed["solver"] = completed["solver"] | _FIXED_BEHAVIOUR | config["solver"]
    return completed
