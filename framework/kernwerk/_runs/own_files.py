"""Which files a job will write, and which of a folder's files an earlier job wrote."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import yaml

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Task
from kernwerk._registry.components import NAME
from kernwerk._registry.discovery import lookup
from kernwerk._runs.continuing import is_checkpoint_of
from kernwerk._runs.loggers.log_files import EVENTS, LOG_FILES
from kernwerk._runs.loggers.wandb_options import ID_FILE
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CHECKPOINTS, CONFIG, MANIFEST, METRICS, REPORT, RUN_FILES
from kernwerk._storage.manifest import Manifest, matching

_EPOCHS = f"{CHECKPOINTS}/*.ckpt"
#: Lightning and TensorBoard give these files names that are free, so they replace none.
NUMBERED = (_EPOCHS, EVENTS)
#: What any task's run may leave.
COMMON_FILES = (*RUN_FILES, ID_FILE, _EPOCHS, *LOG_FILES)


def patterns_of(config: dict[str, Any], task_files: Sequence[str]) -> list[str]:
    """Glob patterns of the files that the job may write or delete."""
    loggers = config["logger"] if isinstance(config["logger"], list) else [config["logger"]]
    names = [logger.get(NAME) for logger in loggers if isinstance(logger, dict)]
    logs = [pattern for pattern in LOG_FILES if pattern.partition("/")[0] in names]
    trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
    has_callbacks = config.get("callbacks") or trainer.get("callbacks") or trainer.get("enable_checkpointing")
    return [*RUN_FILES, ID_FILE, *task_files, *logs, *([_EPOCHS] if has_callbacks else [])]


def own_files(folder: Path, resumed_files: Sequence[str]) -> set[str]:
    """The files that a run wrote. `resumed_files` are the patterns of a task that is resumed here."""
    if (manifest := Manifest.read(folder / MANIFEST)) is None:
        # A run without a checkpoint names its task only when it ends, and hides its state until then.
        return _recognised(folder) | matching(folder, [each for each in resumed_files if each[0] == "."])
    own = manifest.unchanged(folder)
    # A config may be edited for resuming, and a model saved again or damaged. They stay the run's.
    if changed := matching(folder, manifest.files.keys() & {CONFIG, CHECKPOINT}) - own:
        own |= changed & _recognised(folder)
    return own


def _recognised(folder: Path) -> set[str]:
    """The files that are a run's by their content, or by the config beside them."""
    patterns = [each for each in LOG_FILES if _run_config((folder / each).with_name("hparams.yaml"))]
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{12}\s*", (folder / ID_FILE).read_bytes()):
            patterns.append(ID_FILE)
    # A config on its own is a copy that the user keeps.
    if matching(folder, [METRICS, REPORT, CHECKPOINT]) and (config := _run_config(folder / CONFIG)):
        patterns += RUN_FILES
    else:
        try:
            config = read_checkpoint(folder)["config"]
        except KernwerkError:
            return matching(folder, patterns)
        patterns.append(CHECKPOINT)
    with suppress(KernwerkError):  # Its plugin is gone.
        patterns += cast(Task, lookup("task", str(config.get(NAME))).cls).written_files
    epochs = {name for name in matching(folder, [_EPOCHS]) if is_checkpoint_of(folder / name, config)}
    return matching(folder, [*patterns, ID_FILE]) | epochs


def _run_config(file: Path) -> dict[str, Any]:
    """The file's content if it is a job's whole config, nested or flat, and else nothing."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        config = yaml.safe_load(file.read_text("utf-8"))
        if isinstance(config, dict) and config.keys() >= {"seed", "out", "resume", "overwrite"}:
            return config
    return {}
