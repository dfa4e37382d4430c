"""Finds the state that a run goes on from, and makes sure that it is the same run."""

import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

from kernwerk._checkpoint import read_checkpoint
from kernwerk._config.components import NAME, flatten
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.task import Run
from kernwerk._runs.folder import CHECKPOINT, CONFIG, METRICS, REPORT
from kernwerk._training.migration import migrated
from kernwerk._training.preparation import Prepared

# What `solver=gradient` did by default before it had the key `warm_start`.
_FIXED_DEFAULTS = {"lr": 0.001, "weight_decay": 0.0, "schedule": "constant", "batch_size": 32, "patience": 15}
_FIXED_BEHAVIOUR = {"warm_start": False, "length": "long"}
# They change no result, and a run that ran out of memory must be able to go on with fewer.
_FREE_KEYS = ("data.workers", "data.num_workers")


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
    if solver[NAME] == stored["solver"][NAME] == "gradient" and was_fixed:
        solver |= _FIXED_BEHAVIOUR
        solver |= {
            key: value
            for key, value in _FIXED_DEFAULTS.items()
            if solver[key] == "auto" != stored["solver"][key]
        }
    return run.config != before


def _restore_unit_weights(loss: dict[str, Any], stored: dict[str, Any]) -> None:
    if loss[NAME] == stored[NAME] == "sum":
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
    before, now = _settings(stored["config"]), _settings(run.config)
    for key in before:
        matters = key.partition(".")[0] in ("data", "model", "loss", "solver", "seed") or "precision" in key
        if matters and key not in _FREE_KEYS and now.get(key) != before[key]:
            raise KernwerkError(
                f"The run in {run.folder} had {key}={before[key]}, not {now.get(key)}. To resume it, repeat "
                "its overrides; to start anew, use overwrite=true in place of resume=true."
            )
    if stored["fingerprint"] != data.fingerprint:
        raise KernwerkError(
            f"The training rows or columns are not those of the run in {run.folder}. Restore the data, "
            "or start anew with overwrite=true in place of resume=true."
        )
    return migrated(stored)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Flat, lists of components too, since a stored one lacks the settings that later releases added."""
    flat = flatten(config)
    for key, value in list(flat.items()):
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            flat |= _settings({key: {str(index): item for index, item in enumerate(value)}})
            flat[key] = f"a list of {len(value)}"
    return flat
