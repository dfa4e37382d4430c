"""The keys of logger=wandb, and which wandb run a job is."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kernwerk._errors import KernwerkError, check_choice
from kernwerk._registry.components import NAME, flatten
from kernwerk._storage.folder import JOB_RECORD, SWEEP_CONFIG, final_folder, read_wandb_id

_LABELS = ("project", "entity", "group", "name", "notes", "job_type")
# wandb's own limits on tags and project names.
_MAX_TAG_LENGTH, _MAX_PROJECT_LENGTH = 64, 128
# In seconds: the default of logger/wandb.yaml, and a day as a sanity limit.
_DEFAULT_TIMEOUT, _MAX_TIMEOUT = 20, 86400


@dataclass(frozen=True)
class WandbOptions:
    mode: str
    checkpoint: bool
    #: Whether plots, tables and files with single rows of the data are uploaded.
    rows: bool
    timeout: float
    run_id: str
    #: The folder has logged to this run before.
    resumed: bool
    #: The sweep of the `wandb agent` that started the job.
    sweep: str | None
    #: Arguments of wandb.init.
    init: dict[str, Any]

    @classmethod
    def checked(cls, logger: Mapping[str, Any], config: dict[str, Any], folder: Path) -> Self:
        given = {key: value for key, value in logger.items() if value is not None and key != NAME}
        for key in given:
            check_choice("logger setting", key, [*_LABELS, "tags", "mode", "checkpoint", "rows", "timeout"])
        mode, checkpoint, rows = (
            given.get("mode", "auto"),
            given.get("checkpoint", False),
            given.get("rows", False),
        )
        check_choice("logger.mode", mode, ["auto", "online", "offline", "disabled"])
        for key, value in ("checkpoint", checkpoint), ("rows", rows):
            if not isinstance(value, bool):
                raise KernwerkError(f"logger.{key} is {value!r}, but must be true or false.")
        timeout = given.get("timeout", _DEFAULT_TIMEOUT)
        if type(timeout) not in (int, float) or not 0 < timeout <= _MAX_TIMEOUT:
            raise KernwerkError(
                f"logger.timeout is {timeout!r}, but must be seconds, above 0 and up to {_MAX_TIMEOUT}."
            )
        # Flat keys, because under `wandb agent` a swept `loss` would displace a nested one.
        flat, place = flatten(config), final_folder(folder).resolve()
        in_multirun = (place / JOB_RECORD).exists() or (place.parent / SWEEP_CONFIG).exists()
        # The environment describes one wandb run. All jobs of a -m sweep see it, so none may use it.
        run_id, resumed, sweep = _run_identity(folder, config["resume"], {} if in_multirun else os.environ)
        parts = "-".join(flat[key] for key in ("data", "model", "loss") if isinstance(flat.get(key), str))
        where = f"{place.parent.name}/{place.name}" if in_multirun else place.name
        defaults = {
            "name": os.environ.get("WANDB_NAME") or f"{parts or config[NAME]} {where}",
            "job_type": os.environ.get("WANDB_JOB_TYPE") or config[NAME],
            "group": os.environ.get("WANDB_RUN_GROUP") or sweep,
            **({"resume": "allow"} if resumed else {"config": flat}),
        }
        return cls(mode, checkpoint, rows, timeout, run_id, resumed, sweep, defaults | _labels(given))


def _labels(given: dict[str, Any]) -> dict[str, Any]:
    labels = {key: str(given[key]) for key in _LABELS if key in given}
    tags, project = given.get("tags") or [], labels.get("project", "")
    tags = [str(tag) for tag in (tags if isinstance(tags, list) else [tags])]
    if not all(0 < len(tag) <= _MAX_TAG_LENGTH for tag in tags):
        raise KernwerkError(f"Each of logger.tags must have 1 to {_MAX_TAG_LENGTH} characters.")
    if set(project) & set("/\\#?%:") or len(project) > _MAX_PROJECT_LENGTH:
        raise KernwerkError(
            f"logger.project is {project!r}, but wandb allows up to {_MAX_PROJECT_LENGTH} characters and "
            "none of / \\ # ? % :. A team's name goes in logger.entity."
        )
    return {**labels, "tags": tags or None}


def _run_identity(folder: Path, resume: bool, environment: Mapping[str, str]) -> tuple[str, bool, str | None]:
    stored = read_wandb_id(folder)
    given, sweep = environment.get("WANDB_RUN_ID"), environment.get("WANDB_SWEEP_ID") or None
    if given and sweep:  # The agent has made the run already.
        return given, resume and given == stored, sweep
    if resume and stored:
        return stored, True, sweep
    is_new = given not in (stored, read_wandb_id(final_folder(folder)))
    return given if given and is_new else secrets.token_hex(6), False, sweep
