"""overwrite=true: the new run works in a subfolder, and takes the old run's place once it is whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import yaml

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Task
from kernwerk._registry.components import NAME
from kernwerk._registry.discovery import lookup
from kernwerk._runs.continuing import is_checkpoint_of, reason_not_to_resume
from kernwerk._runs.loggers.old_logs import logs_in
from kernwerk._storage.folder import (
    CHECKPOINT,
    CHECKPOINTS,
    CONFIG,
    METRICS,
    REPLACEMENT,
    REPORT,
    holds_run,
    refuse_if_taken,
)
from kernwerk._storage.stored_config import read_config

#: The subfolder's name once the old run is gone. After a kill, the next job finishes the move.
_ARRIVING = ".arriving"


@contextmanager
def working_folder(folder: Path, config: dict[str, Any]) -> Iterator[Path]:
    """Yield where the job writes. The caller holds the lock of `folder`."""
    replacement = folder / REPLACEMENT
    if (folder / _ARRIVING).exists():
        _move_up(folder / _ARRIVING)
        refuse_if_taken(folder, config["resume"] or config["overwrite"])
    if not (config["resume"] and is_checkpoint_of(replacement, config)):
        if not _replaces(folder, config):
            yield folder
            return
        _remove(replacement)
        replacement.mkdir()
    try:
        yield replacement
    except BaseException:
        if not (replacement / CHECKPOINT).exists():  # There is nothing to resume.
            shutil.rmtree(replacement, ignore_errors=True)
        raise
    _remove_old_run(folder, config)
    _move_up(replacement.rename(folder / _ARRIVING))


def _replaces(folder: Path, config: dict[str, Any]) -> bool:
    if config["resume"]:
        reason = reason_not_to_resume(folder, config)
        if reason and not config["overwrite"]:
            raise KernwerkError(reason)
        return reason is not None
    replacement = folder / REPLACEMENT
    return config["overwrite"] and bool(
        holds_run(folder) or replacement.exists() or logs_in(folder, replacement)
    )


def _remove_old_run(folder: Path, config: dict[str, Any]) -> None:
    """Delete only what it is known to have written, and nothing that the new run has read."""
    inputs = set(_paths_in(config))
    # First the mark of a finished run, and last the files that say what else there is.
    for path in [
        folder / METRICS,
        folder / REPORT,
        *_further_files(folder),
        folder / CHECKPOINT,
        folder / CONFIG,
    ]:
        if os.path.realpath(path) not in inputs:
            _remove(path)
        if path.parent != folder:
            with suppress(OSError):  # It is not empty.
                path.parent.rmdir()


def _further_files(folder: Path) -> list[Path]:
    files = logs_in(folder, folder / REPLACEMENT)
    with suppress(KernwerkError, yaml.YAMLError, UnicodeError):  # It is damaged, or its plugin is gone.
        old = read_config(folder)
        files += [path for path in folder.glob(f"{CHECKPOINTS}/*.ckpt") if is_checkpoint_of(path, old)]
        patterns = cast(Task, lookup("task", str(old.get(NAME))).cls).written_files
        files += [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return files


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and os.path.exists(path := os.path.expanduser(value)):
        yield os.path.realpath(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _move_up(source: Path) -> None:
    for path in sorted(source.rglob("*"), key=lambda path: (path == source / METRICS, path)):
        target = source.parent / path.relative_to(source)
        if path.is_dir() and not path.is_symlink():
            target.mkdir(exist_ok=True)
        else:
            shutil.move(path, target)
    shutil.rmtree(source)
