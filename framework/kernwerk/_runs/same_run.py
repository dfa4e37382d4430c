"""Whether a job is the run that a folder holds, and so may continue it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Task
from kernwerk._registry.components import NAME, Difference, expand, first_difference, for_resuming
from kernwerk._registry.discovery import lookup
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CONFIG
from kernwerk._storage.stored_config import read_config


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
    """The config that the folder's run had. Its checkpoint knows best, since `config.yaml` may be edited."""
    if not (folder / CONFIG).exists():  # The run is unfinished.
        return read_checkpoint(folder)["config"]
    config = read_config(folder)
    if (folder / CHECKPOINT).exists():
        with suppress(KernwerkError):  # It is damaged, which matters only to a task that reads it.
            trained = read_checkpoint(folder)["config"]
            if trained.get(NAME) == config.get(NAME):  # Else it is a model that the task has saved.
                return trained
    return config
