"""A run's `config.yaml`, in which a literal `${` is escaped, since Hydra would resolve it in a rerun."""

import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from kernwerk._storage.folder import CONFIG
from kernwerk._storage.writing import write_text


def escaped(config: Any) -> Any:
    """Escape each `${`, which Hydra would resolve in a rerun. Backslashes before it are doubled."""
    return _substitute(config, r"(\\*)\$\{", r"\1\1\\${")


def write_config(folder: Path, config: dict[str, Any]) -> str:
    """Write the folder's `config.yaml`, and return its text."""
    text = OmegaConf.to_yaml(escaped(config))
    write_text(folder / CONFIG, text)
    return text


def read_config(folder: Path) -> dict[str, Any]:
    """The content of the folder's `config.yaml`, with its escapes undone."""
    config = yaml.safe_load((folder / CONFIG).read_text("utf-8"))
    return _substitute(config, r"(?<!\\)(\\*)\1\\\$\{", r"\1${") if isinstance(config, dict) else {}


def _substitute(value: Any, pattern: str, replacement: str) -> Any:
    if isinstance(value, dict):
        return {key: _substitute(item, pattern, replacement) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_substitute(item, pattern, replacement) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value
