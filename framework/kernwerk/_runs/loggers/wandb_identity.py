"""Which wandb run a job is, and what that run is called."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernwerk._config.components import flatten
from kernwerk._runs.folder import write_text

ID_FILE = "wandb/run-id.txt"


@dataclass(frozen=True)
class Identity:
    run_id: str
    #: The folder has logged to this run before.
    resumed: bool
    #: The sweep of the `wandb agent` that started the job.
    sweep: str | None

    def store(self, folder: Path) -> None:
        (folder / ID_FILE).parent.mkdir(exist_ok=True)
        write_text(folder / ID_FILE, self.run_id + "\n")


def choose(folder: Path, resume: bool) -> Identity:
    path = folder / ID_FILE
    stored = path.read_text(encoding="utf-8").strip() if path.is_file() else None
    # These describe one wandb run. All jobs of a -m sweep see them, so none may use them.
    inherited = {} if _in_multirun(folder) else dict(os.environ)
    given, sweep = inherited.get("WANDB_RUN_ID"), inherited.get("WANDB_SWEEP_ID") or None
    if given and sweep:  # The agent has made the run already.
        return Identity(given, resume and given == stored, sweep)
    if resume and stored:
        return Identity(stored, True, sweep)
    return Identity(given if given and given != stored else secrets.token_hex(6), False, sweep)


def default_labels(config: dict[str, Any], folder: Path, sweep: str | None) -> dict[str, Any]:
    flat, place = flatten(config), folder.resolve()
    parts = [flat[key] for key in ("data", "model", "loss") if isinstance(flat.get(key), str)]
    where = f"{place.parent.name}/{place.name}" if _in_multirun(folder) else place.name
    return {
        "name": os.environ.get("WANDB_NAME") or f"{'-'.join(parts) or flat['task']} {where}",
        "job_type": os.environ.get("WANDB_JOB_TYPE") or flat["task"],
        "group": os.environ.get("WANDB_RUN_GROUP") or sweep,
    }


def _in_multirun(folder: Path) -> bool:
    return (folder / "job.json").exists() or (folder.resolve().parent / "multirun.yaml").exists()
