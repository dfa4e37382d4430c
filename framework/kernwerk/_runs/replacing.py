"""Where a job writes: in its run folder, or in a subfolder whose files move up when it finishes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kernwerk._errors import KernwerkError
from kernwerk._registry.components import NAME
from kernwerk._runs.own_files import (
    COMMON_FILES,
    NUMBERED,
    files_to_write,
    find_foreign_file,
    own_files,
    wandb_files,
)
from kernwerk._runs.same_run import find_difference, read_run_config, same_run, task_class
from kernwerk._storage.folder import (
    CHECKPOINT,
    CONFIG,
    MANIFEST,
    METRICS,
    REPLACEMENT,
    RUN_FILES,
    SWEEP_CONFIG,
    lock_folder,
)
from kernwerk._storage.manifest import (
    Manifest,
    find_files,
    hash_files,
    inputs_among,
    is_folder,
    record_writes,
    refuse_to_replace,
    undeclared_entries,
)
from kernwerk._storage.stored_config import write_config
from kernwerk._storage.writing import when_closed

#: The subfolder's name once the old run is gone. After a kill, the next job finishes the move.
_ARRIVING = ".arriving"


@contextmanager
def working_folder(folder: Path, config: dict[str, Any]) -> Iterator[Path]:
    """Lock the run folder, and yield where the job writes, unless it would replace a user's file."""
    task, patterns, subfolder = task_class(config), files_to_write(config), folder / REPLACEMENT
    resumed_files = task.written_files if config["resume"] else ()
    with lock_folder(folder):
        if (folder / _ARRIVING).exists():
            _move_up(folder / _ARRIVING)
        own = own_files(folder, resumed_files)
        _check_folder(folder, own, patterns, config)

        if config["resume"] and _can_continue(subfolder, config):
            in_subfolder = True
        elif _replaces_run(folder, config, own) or _endangers_files(folder, config, own):
            _clear(subfolder, config)
            in_subfolder = True
        else:
            in_subfolder = False

        if in_subfolder:
            with _work_in_subfolder(subfolder, config):
                yield subfolder
            # The old files are listed anew, as hours may have passed.
            _take_over(folder, own_files(folder, resumed_files), config)
        else:
            with record_writes(folder / MANIFEST, patterns, own, writes_others=not task.lists_all_files):
                yield folder


def was_interrupted(folder: Path, config: dict[str, Any]) -> bool:
    """Whether the folder holds this job's unfinished run, and not an older run that it is to overwrite."""
    is_unfinished = (folder / CHECKPOINT).exists() and not (folder / METRICS).exists()
    return _can_continue(folder / REPLACEMENT, config) or (is_unfinished and same_run(folder, config))


def taken_error(folder: Path) -> KernwerkError:
    return KernwerkError(
        f"{folder} already holds a run. Choose another out=, continue it with resume=true, "
        "or replace it with overwrite=true."
    )


def _check_folder(folder: Path, own: set[str], patterns: list[str], config: dict[str, Any]) -> None:
    may_reuse = config["resume"] or config["overwrite"]
    if not may_reuse and (folder / SWEEP_CONFIG).exists():
        raise KernwerkError(f"{folder} holds a sweep. Add -m to grow it, or choose another out=.")
    # Before the advice to resume or overwrite, neither of which would help with a file of the user's.
    refuse_to_replace(folder, find_files(folder, {*patterns} - {*NUMBERED}), own, config)
    is_taken = own.intersection(RUN_FILES) or find_files(folder / REPLACEMENT, [CHECKPOINT, METRICS])
    if is_taken and not may_reuse:
        raise taken_error(folder)


def _can_continue(subfolder: Path, config: dict[str, Any]) -> bool:
    return _has_progress(subfolder, config) and same_run(subfolder, config)


def _has_progress(subfolder: Path, config: dict[str, Any]) -> bool:
    """Whether the subfolder holds anything from which the task might resume."""
    task = task_class(config)
    if find_files(subfolder, [CHECKPOINT, METRICS, *task.written_files]):
        return True
    if task.lists_all_files:
        return False
    return bool(find_files(subfolder, ["**"]) - find_files(subfolder, COMMON_FILES))


def _replaces_run(folder: Path, config: dict[str, Any], own: set[str]) -> bool:
    """Whether the job takes the place of an earlier run. With resume=true alone, it may not."""
    if not config["resume"]:
        return (config["overwrite"] and bool(own)) or (folder / REPLACEMENT).exists()
    if not find_files(folder, [CONFIG, CHECKPOINT]):
        return False
    difference = find_difference(read_run_config(folder), config)
    if difference and not config["overwrite"]:
        raise KernwerkError(
            f"The run in {folder} had {difference.key}={difference.before}, not {difference.now}. To resume "
            "it, repeat its overrides. To start anew, choose another out=, or use overwrite=true in place of "
            "resume=true."
        )
    return difference is not None


def _endangers_files(folder: Path, config: dict[str, Any], own: set[str]) -> bool:
    """Whether the task may write files that it does not list, to a folder that holds any of the user's."""
    if task_class(config).lists_all_files:
        return False
    foreign = find_foreign_file(folder, own)
    if foreign is None:
        return False
    manifest = Manifest.read(folder / MANIFEST)
    if config["resume"] and (own or manifest):  # The task would not find its state in a subfolder.
        if manifest is None:  # An earlier release did not record which of the files are the task's.
            return False
        raise KernwerkError(
            f"{config[NAME]} does not list its files, so resuming it could replace {foreign}, which no "
            "run wrote. Move that away, or start anew with overwrite=true in place of resume=true."
        )
    return True


@contextmanager
def _work_in_subfolder(subfolder: Path, config: dict[str, Any]) -> Iterator[None]:
    """Make the subfolder. After an error it stays only if the job can be resumed from it."""
    try:
        subfolder.mkdir(exist_ok=True)
        if not (subfolder / CHECKPOINT).exists():
            write_config(subfolder, config)  # It tells a later job whose work this is.
        yield
    except BaseException:
        if not _has_progress(subfolder, config):
            shutil.rmtree(subfolder, ignore_errors=True)
        raise


def _clear(subfolder: Path, config: dict[str, Any]) -> None:
    """Delete what another job has left in the subfolder, unless this one reads it."""
    abandoned = find_files(subfolder, ["**"])
    refuse_to_replace(subfolder, abandoned, abandoned, config)
    _remove(subfolder)


def _take_over(folder: Path, old: set[str], config: dict[str, Any]) -> None:
    """Delete only what the old run is known to have written, and nothing that the new run has read."""
    subfolder, patterns = folder / REPLACEMENT, [*COMMON_FILES, *task_class(config).written_files]
    earlier = (Manifest.read(folder / MANIFEST) or Manifest()).undeclared
    new = hash_files(subfolder, find_files(subfolder, patterns))
    # An undeclared file that appeared during the old run, and that the new run writes too, is no user's.
    old = old | {name for name in _clashes(subfolder) - new.keys() if name.partition("/")[0] in earlier}
    old -= inputs_among(folder, old, config)
    _check_room(subfolder, old)
    others = undeclared_entries([*earlier, *os.listdir(subfolder)], [*patterns, *new, MANIFEST])
    Manifest(new, [], others).write(subfolder / MANIFEST)
    # First the mark of a finished run, and last the files that say what else there is.
    names = sorted(old, key=lambda name: (name != METRICS, name == CONFIG, name == CHECKPOINT, name))
    for path in [*wandb_files(folder, subfolder), *(folder / name for name in names)]:
        _remove(path)
        if path.parent != folder:
            with suppress(OSError):  # It is not empty.
                path.parent.rmdir()
    when_closed(subfolder, partial(subfolder.rename, folder / _ARRIVING))
    _move_up(folder / _ARRIVING)


def _clashes(source: Path) -> set[str]:
    """The names in the subfolder that are taken in the folder above it."""
    found = set()
    for path in source.rglob("*"):
        name = path.relative_to(source)
        target = source.parent / name
        is_latest = name.parts[0] == "wandb" and target.is_symlink()  # wandb links to its latest run.
        if os.path.lexists(target) and not (is_latest or (is_folder(path) and target.is_dir())):
            found.add(name.as_posix())
    return found - {MANIFEST}


def _check_room(source: Path, leaving: set[str]) -> None:
    taken = _clashes(source) - leaving
    if taken:
        raise KernwerkError(
            f"The new run is in {source}, and stays there because it would replace "
            f"{source.parent / min(taken)}. Move that away, and add resume=true to the command."
        )


def _remove(path: Path) -> None:
    when_closed(path, partial(shutil.rmtree, path) if is_folder(path) else partial(path.unlink, True))


def _move_up(source: Path) -> None:
    _check_room(source, set())
    for path in sorted(source.rglob("*"), key=lambda path: (path == source / METRICS, path)):
        target = source.parent / path.relative_to(source)
        if is_folder(path):
            target.mkdir(exist_ok=True)
        else:
            _remove(target)  # The old manifest, or a link of wandb's, which the move would follow.
            when_closed(path, partial(shutil.move, path, target))
    _remove(source)
