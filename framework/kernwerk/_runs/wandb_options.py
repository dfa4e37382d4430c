"""The keys of logger=wandb, and which wandb run a job is."""

import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool, ValidationError

from kernwerk._errors import KernwerkError, check_choice
from kernwerk._registry.configs import NAME, flatten
from kernwerk._storage.folder import JOB_RECORD, SWEEP_CONFIG, final_folder, read_wandb_id
from kernwerk.utils import as_list, check_settings

#: The keys of logger=wandb that go to `wandb.init` as text, and those that Kernwerk reads itself.
_LABELS = ("project", "entity", "group", "name", "notes", "job_type")
_SWITCHES = ("mode", "checkpoint", "rows", "timeout")


@dataclass(frozen=True)
class WandbOptions:
    run_id: str
    #: The folder has logged to this run before.
    resumed: bool
    #: The sweep of the `wandb agent` that started the job.
    sweep: str | None
    #: Arguments of wandb.init.
    init: dict[str, Any]
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    checkpoint: StrictBool = False
    #: Whether plots, tables and files with single rows of the data are uploaded.
    rows: StrictBool = False
    #: In seconds, and up to a day.
    timeout: Annotated[float, Field(gt=0, le=86400)] = 20


def parse_wandb_options(logger: Mapping[str, Any], config: dict[str, Any], folder: Path) -> WandbOptions:
    """Check the keys of logger=wandb, and decide which wandb run the job is."""
    given = {key: value for key, value in logger.items() if value is not None and key != NAME}
    for key in given:
        check_choice("logger setting", key, [*_LABELS, "tags", *_SWITCHES])
    switches = {key: given[key] for key in _SWITCHES if key in given}
    try:
        check_settings(WandbOptions, switches)
    except KernwerkError as error:
        raise KernwerkError(f"logger.{error}") from None
    labels: dict[str, Any] = {key: str(given[key]) for key in _LABELS if key in given}
    labels["tags"] = [str(tag) for tag in as_list(given.get("tags") or None)] or None
    _check_labels(labels)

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
    return WandbOptions(run_id, resumed, sweep, defaults | labels, **switches)


def _check_labels(labels: dict[str, Any]) -> None:
    """Refuse now what `wandb.init` would refuse, as its errors are only warnings."""
    try:
        import wandb
    except Exception:  # The job runs without wandb, and warns of that.
        return
    try:
        wandb.Settings(project=labels.get("project"), run_tags=labels["tags"])
    except wandb.errors.UsageError as error:
        raise KernwerkError(f"logger.project: {error}. A team's name goes in logger.entity.") from None
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise KernwerkError(f"logger.tags: {reason}") from None


def _run_identity(folder: Path, resume: bool, environment: Mapping[str, str]) -> tuple[str, bool, str | None]:
    """The id of the job's wandb run, whether the folder has logged to it before, and its wandb sweep."""
    stored = read_wandb_id(folder)
    given, sweep = environment.get("WANDB_RUN_ID"), environment.get("WANDB_SWEEP_ID") or None
    if given and sweep:  # The agent has made the run already.
        return given, resume and given == stored, sweep
    if resume and stored:
        return stored, True, sweep
    if given and given not in (stored, read_wandb_id(final_folder(folder))):
        return given, False, sweep
    return secrets.token_hex(6), False, sweep
