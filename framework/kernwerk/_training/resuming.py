"""Finds the state that a run goes on from, and makes sure that it is the same run."""

import warnings
from copy import deepcopy
from typing import Any

from kernwerk._checkpoint import read_checkpoint
from kernwerk._config.components import NAME, expand, flatten
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.task import Run
from kernwerk._runs.folder import CHECKPOINT
from kernwerk._training.preparation import Prepared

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


def earlier_state(run: Run, data: Prepared) -> dict[str, Any] | None:
    if not run.resume:
        return None
    if not (run.folder / CHECKPOINT).exists():
        warnings.warn(
            f"{run.folder} has no checkpoint, so the run starts anew.", KernwerkWarning, stacklevel=2
        )
        return None
    stored = read_checkpoint(run.folder)
    # With the settings that were added since, at their defaults: a list of components is compared whole.
    completed = {kind: expand(kind, stored["config"][kind], kind) for kind in ("model", "loss")}
    before, now = flatten(stored["config"] | completed), flatten(run.config)
    for key in before:
        matters = key.partition(".")[0] in ("data", "model", "loss", "solver", "seed") or "precision" in key
        if matters and now.get(key) != before[key]:
            raise KernwerkError(
                f"The run in {run.folder} had {key}={before[key]}, not {now.get(key)}. To resume it, repeat "
                "its overrides; to start anew, use overwrite=true in place of resume=true."
            )
    if stored["fingerprint"] != data.fingerprint:
        raise KernwerkError(
            f"The training rows or columns are not those of the run in {run.folder}. Restore the data, "
            "or start anew with overwrite=true in place of resume=true."
        )
    return stored["training"]
