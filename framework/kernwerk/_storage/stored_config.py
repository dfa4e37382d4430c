"""A run's `config.yaml`, in which a literal `${` is escaped, since Hydra would resolve it in a rerun."""

import re
from pathlib import Path
from typing import Any

import yaml

from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CONFIG
from kernwerk._storage.writing import write_text


def escaped(config: Any) -> Any:
    """Backslashes before a `${` are doubled, and one is added."""
    return _substituted(config, r"(\\*)\$\{", r"\1\1\\${")


def write_config(folder: Path, config: dict[str, Any]) -> str:
    """Write the folder's `config.yaml`, and return its text."""
    from omegaconf import OmegaConf

    text = OmegaConf.to_yaml(escaped(config))
    write_text(folder / CONFIG, text)
    return text


def read_config(folder: Path) -> dict[str, Any]:
    """The config of the folder's run. An unfinished run has it in its checkpoint only."""
    if not (folder / CONFIG).exists():
        return read_checkpoint(folder)["config"]
    config = yaml.safe_load((folder / CONFIG).read_text("utf-8"))
    return _substituted(config, r"(?<!\\)(\\*)\1\\\$\{", r"\1${") if isinstance(config, dict) else {}


def _substituted(value: Any, pattern: str, replacement: str) -> Any:
    if isinstance(value, dict):
        return {key: _substituted(item, pattern, replacement) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_substituted(item, pattern, replacement) for item in value]
    return re.sub(pattern, replacement, value) if isinstance(value, str) else value
