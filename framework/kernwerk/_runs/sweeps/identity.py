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

_IGNORED_KEYS = ("out", "resume", "overwrite", "logger", "sweep")


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that decide a job's result, as JSON holds them."""
    relevant = {key: value for key, value in config.items() if key not in _IGNORED_KEYS}
    return json.loads(json.dumps(relevant, default=str))


def identity_of(config: Mapping[str, Any]) -> str:
    """A hash of what decides a job's result: its settings, and the content of the files that they name."""
    settings = flatten(settings_of(config))
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for key, value in sorted(settings.items()):
        if isinstance(value, str) and (key == "run" or key.startswith(("data.", "model."))):
            for path in (Path(value), Path(value, CHECKPOINT)):
                with suppress(OSError, RuntimeError), path.expanduser().open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            if key.endswith("path"):
                digest.update(_listing(os.path.expanduser(value)))
    return digest.hexdigest()


def without_new_keys(settings: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any] | None:
    """`settings` without the keys that `earlier` lacks, or None if one of those is not at its default."""
    older = _restricted(settings, earlier)
    try:
        completed = expand("task", {key: older[key] for key in older if key != "seed"}, "")
    except ValueError:  # The earlier job had components of another shape.
        return None
    defaults = _file_defaults(settings[NAME]) | flatten(settings_of(older | completed))
    return older if all(value == defaults.get(key) for key, value in flatten(settings).items()) else None


def _restricted(value: Any, like: Any) -> Any:
    if isinstance(value, dict) and isinstance(like, dict):
        return {key: _restricted(part, like[key]) for key, part in value.items() if key in like}
    if isinstance(value, list) and isinstance(like, list) and len(value) == len(like):
        return [_restricted(*pair) for pair in zip(value, like, strict=True)]
    return value


def _file_defaults(task: str) -> dict[str, Any]:
    """The defaults of plain mappings, such as `trainer`, which no constructor gives."""
    defaults: dict[str, Any] = {}
    for name, path in (("trainer/default", "trainer"), ("reading", ""), (task, "")):
        if file := installed().files.get(name):
            defaults |= flatten(yaml.safe_load(file.path.read_text("utf-8")) or {}, path)
    return defaults


def _listing(folder: str) -> bytes:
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
