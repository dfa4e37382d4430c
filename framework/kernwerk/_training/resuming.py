"""Finds the state that a run goes on from, and makes sure that it is the same run."""

import warnings
from typing import Any

from kernwerk._checkpoint import read_checkpoint
from kernwerk._config.components import flatten
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.task import Run
from kernwerk._runs.folder import CHECKPOINT
from kernwerk._training.preparation import Prepared


def earlier_state(run: Run, data: Prepared) -> dict[str, Any] | None:
    if not run.resume:
        return None
    if not (run.folder / CHECKPOINT).exists():
        warnings.warn(
            f"{run.folder} has no checkpoint, so the run starts anew.", KernwerkWarning, stacklevel=2
        )
        return None
    stored = read_checkpoint(run.folder)
    before, now = flatten(stored["config"]), flatten(run.config)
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
