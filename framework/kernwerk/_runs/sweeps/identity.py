"""Hashes that identify a sweep's jobs, also across releases."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from kernwerk._data.image_files import IMAGE_SUFFIXES
from kernwerk._registry.components import NAME, expand, flatten
from kernwerk._registry.discovery import installed
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._storage.upgrade import drop_new_keys

_KEYS_WITHOUT_EFFECT = ("out", "resume", "overwrite", "logger", "sweep")
NO_TRAINER = {"trainer": None}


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


def earlier_hash(settings: dict[str, Any], stored: dict[str, Any]) -> str | None:
    """The hash that a job would have had in the release that stored these settings, which had fewer keys.

    None if the two differ outside `trainer`, or if a key that is new since is not at its default.
    """
    older = drop_new_keys(settings, stored)
    # A run's config may have other trainer keys than its job had, so only the hash can compare those.
    if older | NO_TRAINER != stored | NO_TRAINER:
        return None
    try:
        completed = expand("task", {key: older[key] for key in older if key != "seed"}, "")
    except ValueError:  # The earlier job had components of another shape.
        return None
    defaults = _file_defaults(settings[NAME]) | flatten(job_settings(older | completed))
    if any(value != defaults.get(key) for key, value in flatten(settings).items()):
        return None
    return hash_job(older)


def _file_defaults(task: str) -> dict[str, Any]:
    """The defaults of plain mappings, such as `trainer`, which no constructor gives."""
    defaults: dict[str, Any] = {}
    for name, path in (("trainer/default", "trainer"), ("reading", ""), (task, "")):
        file = installed().files.get(name)
        if file:
            defaults |= flatten(yaml.safe_load(file.path.read_text("utf-8")) or {}, path)
    return defaults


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
