"""A run's stored config, and whether a job is the run that a folder holds.

resume=true compares the task's `identity_keys`. A sweep compares hashes of all settings and input files.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from kernwerk._data.images import IMAGE_SUFFIXES
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Task
from kernwerk._registry.configs import NAME, escaped, expand, flatten, unescaped
from kernwerk._registry.discovery import installed, lookup
from kernwerk._registry.stored import Difference, first_difference, for_resuming, upgrade_run_config
from kernwerk._storage.checkpoint import FORMAT_VERSION, read_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CONFIG
from kernwerk._storage.upgrade import FORMAT_COMMENT, drop_new_keys, format_of_config
from kernwerk._storage.writing import write_text

_KEYS_WITHOUT_EFFECT = ("out", "resume", "overwrite", "logger", "sweep")
NO_TRAINER = {"trainer": None}


def task_class(config: Mapping[str, Any]) -> type[Task]:
    return lookup("task", config.get(NAME)).cls


def same_run(folder: Path, config: dict[str, Any]) -> bool:
    """Whether the folder holds a run that is readable, and that this config may continue."""
    try:
        return find_difference(read_run_config(folder), config) is None
    except (KernwerkError, yaml.YAMLError):
        return False


def find_difference(stored: dict[str, Any], config: dict[str, Any]) -> Difference | None:
    """The first setting that makes the job of `config` another run than the stored one."""
    keys = ("task", "seed", *task_class(config).identity_keys)
    if stored.get(NAME) == config[NAME]:
        with suppress(KernwerkError):  # A component's plugin is gone, and the comparison names the component.
            stored, config = _complete(stored, stored, keys), _complete(config, stored, keys)
    return first_difference(stored, config, keys)


def _complete(config: dict[str, Any], stored: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Give the settings that are newer than the stored run the values that keep its behaviour."""
    names = {NAME, *(key.partition(".")[0] for key in keys)} - {"seed"}
    expanded = expand("task", {name: config[name] for name in config.keys() & names}, "")
    return config | for_resuming("task", stored, expanded)


def read_run_config(folder: Path) -> dict[str, Any]:
    """The config that the folder's run had, with today's names for its components."""
    stored = read_stored_run(folder)
    return upgrade_run_config(stored["config"], stored["format_version"], stored.get("packages", ()))


def read_stored_run(folder: Path) -> dict[str, Any]:
    """The run's `config` and `format_version`. Its checkpoint knows best, as `config.yaml` may be edited."""
    if not (folder / CONFIG).exists():  # The run is unfinished.
        return read_checkpoint(folder)
    text = (folder / CONFIG).read_text("utf-8")
    content = yaml.safe_load(text)
    config = unescaped(content) if isinstance(content, dict) else {}
    if (folder / CHECKPOINT).exists():
        with suppress(KernwerkError):  # It is damaged, which matters only to a task that reads it.
            checkpoint = read_checkpoint(folder)
            if checkpoint["config"].get(NAME) == config.get(NAME):  # Else the task has saved a model.
                return checkpoint
    return {"config": config, "format_version": format_of_config(text)}


def write_config(folder: Path, config: dict[str, Any]) -> str:
    """Write the folder's `config.yaml`, and return its text."""
    text = OmegaConf.to_yaml(escaped(config))
    write_text(folder / CONFIG, f"{FORMAT_COMMENT} {FORMAT_VERSION}\n{text}")
    return text


def job_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that decide a job's result, as JSON holds them."""
    relevant = {key: value for key, value in config.items() if key not in _KEYS_WITHOUT_EFFECT}
    return json.loads(json.dumps(relevant, default=str))


def hash_job(config: Mapping[str, Any]) -> str:
    """A hash of what decides a job's result: its settings, and the content of the files that they name."""
    settings = flatten(job_settings(config))
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for key, value in sorted(settings.items()):
        if isinstance(value, str) and (key == "run" or key.startswith(("data.", "model."))):
            for path in (Path(value), Path(value, CHECKPOINT)):
                with suppress(OSError, RuntimeError), path.expanduser().open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            if key.endswith("path"):
                digest.update(_list_images(os.path.expanduser(value)))
    return digest.hexdigest()


def _list_images(folder: str) -> bytes:
    """The name and size of each image below a folder. To read them all would cost each job an epoch."""
    images = sorted(
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
        if name.lower().endswith(IMAGE_SUFFIXES)
    )
    lines = [
        f"{path.relative_to(folder).as_posix()} {path.stat().st_size}" for path in images if path.exists()
    ]
    return os.fsencode("\n".join(lines))


def earlier_hash(settings: dict[str, Any], stored: dict[str, Any], format_version: int) -> str | None:
    """The hash that a job would have had in the release that stored these settings.

    That had fewer keys, and perhaps other names for components. None if the two jobs differ outside
    `trainer`, or if a key that is new since is not at its default.
    """
    upgraded = upgrade_settings(stored, format_version)
    older = drop_new_keys(settings, upgraded)
    # A run's config may have other trainer keys than its job had, so only the hash can compare those.
    if upgraded is None or older | NO_TRAINER != upgraded | NO_TRAINER:
        return None
    try:
        completed = expand("task", {key: older[key] for key in older if key != "seed"}, "")
    except ValueError:  # The earlier job had components of another shape.
        return None
    defaults = _file_defaults(settings[NAME]) | flatten(job_settings(older | completed))
    if any(value != defaults.get(key) for key, value in flatten(settings).items()):
        return None
    return hash_job(stored | {key: older[key] for key in older.keys() & NO_TRAINER})


def upgrade_settings(stored: dict[str, Any], format_version: int) -> dict[str, Any] | None:
    """A job's stored settings with today's names, or None if no job of today can have them."""
    try:
        return upgrade_run_config(stored, format_version)
    except KernwerkError:
        return None


def _file_defaults(task: str) -> dict[str, Any]:
    """The defaults of plain mappings, such as `trainer`, which no constructor gives."""
    defaults: dict[str, Any] = {}
    for name, path in (("trainer/default", "trainer"), ("reading", ""), (task, "")):
        file = installed().files.get(name)
        if file:
            defaults |= flatten(yaml.safe_load(file.path.read_text("utf-8")) or {}, path)
    return defaults
