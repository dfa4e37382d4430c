"""Where a job writes, and which of the files there it may replace.

A job works in its run folder, or else in a subfolder whose files move up when it finishes. It uses the
subfolder when it replaces a run, and when its task may write unlisted files beside those of the user.

A job never replaces its own input, a file that no run wrote, or a run's file that has changed since. Only an
edited `config.yaml`, and a `model.ckpt` that was saved again or damaged, still count as the run's. The user's
own loggers and callbacks decide for themselves which files they replace.

Folders of earlier releases have no manifest. A task with unlisted files resumes in such a folder directly if
the run's checkpoint or results are there. Otherwise it resumes from a copy of all files, and one that it
changes is kept as NAME.before-resume.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from kernwerk._errors import KernwerkError
from kernwerk._registry.configs import NAME
from kernwerk._runs.same_run import find_difference, read_run_config, same_run, task_class, write_config
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import (
    CHECKPOINT,
    CHECKPOINTS,
    CONFIG,
    MANIFEST,
    METRICS,
    REPLACEMENT,
    REPORT,
    RUN_FILES,
    SWEEP_CONFIG,
    WANDB_ID,
    Manifest,
    find_files,
    has_run_files,
    hash_files,
    inputs_among,
    is_folder,
    lock_folder,
    read_wandb_id,
    record_writes,
    refuse_to_replace,
    walk_files,
)
from kernwerk._storage.writing import when_closed
from kernwerk.utils import as_list, warn

#: The subfolder's name once the old run is gone. After a kill, the next job finishes the move.
_ARRIVING = ".arriving"
#: Its name while a run is copied into it.
_COPYING = ".replacement.partial"
#: In the subfolder, the list of the doubtful files that were copied there.
_DOUBTFUL = ".doubtful.json"
_KEPT_SUFFIX = ".before-resume"

_EPOCHS = f"{CHECKPOINTS}/*.ckpt"
_EVENTS = "tensorboard/events.out.*"
#: Where the built-in loggers write. Each starts with the name of its logger.
LOG_FILES = ("csv/metrics.csv", "csv/hparams.yaml", _EVENTS, "tensorboard/hparams.yaml")
#: Lightning and TensorBoard give these files names that are free, so they replace none.
_NUMBERED = (_EPOCHS, _EVENTS)
#: What any task's run may leave.
_COMMON_FILES = (*RUN_FILES, WANDB_ID, _EPOCHS, *LOG_FILES)


@contextmanager
def working_folder(folder: Path, config: dict[str, Any]) -> Iterator[Path]:
    """Lock the run folder, and yield where the job writes, unless it would replace a user's file."""
    with lock_folder(folder):
        if (folder / _ARRIVING).exists():
            _move_up(folder / _ARRIVING)
        own = _find_own_files(folder, config)
        doubtful = set() if own else _find_doubtful_files(folder, config)
        _check_folder(folder, own | doubtful, config)
        with _choose_place(folder, own, doubtful, config) as place:
            yield place


def holds_run(folder: Path) -> bool:
    """Whether a run wrote its files here. Those of the user may have the same names."""
    return has_run_files(folder) and not _find_own_files(folder).isdisjoint(RUN_FILES)


def was_interrupted(folder: Path, config: dict[str, Any]) -> bool:
    """Whether the folder holds this job's unfinished run, and not an older run that it is to overwrite."""
    is_unfinished = (folder / CHECKPOINT).exists() and not (folder / METRICS).exists()
    return _can_continue(folder / REPLACEMENT, config) or (is_unfinished and same_run(folder, config))


def taken_error(folder: Path) -> KernwerkError:
    return KernwerkError(
        f"{folder} already holds a run. Choose another out=, continue it with resume=true, "
        "or replace it with overwrite=true."
    )


def _check_folder(folder: Path, own: set[str], config: dict[str, Any]) -> None:
    may_reuse = config["resume"] or config["overwrite"]
    if not may_reuse and (folder / SWEEP_CONFIG).exists():
        raise KernwerkError(f"{folder} holds a sweep. Add -m to extend it, or choose another out=.")
    # Before the advice to resume or overwrite, neither of which would help with a file of the user's.
    refuse_to_replace(folder, find_files(folder, {*_files_to_write(config)} - {*_NUMBERED}), own, config)
    is_taken = own.intersection(RUN_FILES) or find_files(folder / REPLACEMENT, [CHECKPOINT, METRICS])
    if is_taken and not may_reuse:
        raise taken_error(folder)


def _choose_place(
    folder: Path, own: set[str], doubtful: set[str], config: dict[str, Any]
) -> AbstractContextManager[Path]:
    """The job works in the folder itself, unless it might replace an earlier run or a file of the user's."""
    subfolder = folder / REPLACEMENT
    if config["resume"] and _can_continue(subfolder, config):
        return _work_in_subfolder(folder, config)
    if _replaces_run(folder, own, config):
        _clear(subfolder, config)
        return _work_in_subfolder(folder, config)

    known = own | _find_other_files(folder)
    if task_class(config).lists_all_files or all(name in known for name in walk_files(folder)):
        return _work_in_place(folder, own, config)
    # The task may write to any name, and some names are taken by files that no job is known to have written.
    if config["resume"] and own and Manifest.read(folder / MANIFEST) is None:
        return nullcontext(folder)  # Earlier releases kept no record, so any file may be the task's state.
    _clear(subfolder, config)
    if doubtful:
        _copy_to_subfolder(folder, doubtful, are_doubtful=True)
    elif config["resume"]:
        _copy_to_subfolder(folder, known - inputs_among(folder, known, config))
    return _work_in_subfolder(folder, config)


def _can_continue(subfolder: Path, config: dict[str, Any]) -> bool:
    return _has_progress(subfolder, config) and same_run(subfolder, config)


def _has_progress(subfolder: Path, config: dict[str, Any]) -> bool:
    """Whether the subfolder holds anything from which the task might resume."""
    task = task_class(config)
    if find_files(subfolder, [CHECKPOINT, METRICS, *task.written_files]):
        return True
    if task.lists_all_files:
        return False
    return bool(find_files(subfolder, ["**"]) - find_files(subfolder, _COMMON_FILES))


def _replaces_run(folder: Path, own: set[str], config: dict[str, Any]) -> bool:
    """Whether the job takes the place of an earlier run."""
    if config["resume"]:
        return _check_other_run(folder, config)
    return (config["overwrite"] and bool(own)) or (folder / REPLACEMENT).exists()


def _check_other_run(folder: Path, config: dict[str, Any]) -> bool:
    """Whether a job with resume=true meets another run here. It is refused unless it may replace that."""
    if not find_files(folder, [CONFIG, CHECKPOINT]):
        return False
    stored = read_run_config(folder)
    difference = find_difference(stored, config)
    # Someone who adds resume=true to go on training must not lose the model to a mistyped override.
    has_model = stored.get(NAME) == config[NAME] == "train" and (folder / CHECKPOINT).exists()
    if difference and (has_model or not config["overwrite"]):
        raise KernwerkError(
            f"The run in {folder} had {difference.key}={difference.before}, not {difference.now}. To resume "
            "it, repeat its overrides. To start anew, choose another out=, or use overwrite=true in place of "
            "resume=true."
        )
    return difference is not None


@contextmanager
def _work_in_place(folder: Path, own: set[str], config: dict[str, Any]) -> Iterator[Path]:
    """Record the job's files, and those that its task, loggers or callbacks write without listing them."""
    writes_others, earlier = not task_class(config).lists_all_files, _find_other_files(folder)
    skipped = set()
    if not writes_others:  # The user's subfolders may lie here, and be large.
        skipped = {*os.listdir(folder)} - {name.partition("/")[0] for name in earlier}
    present = {*walk_files(folder, skipped)} - earlier

    def find_others() -> set[str]:
        return {*walk_files(folder, skipped)} - present

    with record_writes(folder / MANIFEST, _files_to_write(config), own, find_others, writes_others):
        yield folder


@contextmanager
def _work_in_subfolder(folder: Path, config: dict[str, Any]) -> Iterator[Path]:
    """Move the job's files up at its end. After an error they stay only if it can be resumed from them."""
    subfolder = folder / REPLACEMENT
    try:
        subfolder.mkdir(exist_ok=True)
        if not (subfolder / CHECKPOINT).exists():
            write_config(subfolder, config)  # It tells a later job whose work this is.
        yield subfolder
    except BaseException:
        if not _has_progress(subfolder, config):
            shutil.rmtree(subfolder, ignore_errors=True)
        raise
    _take_over(folder, config)


def _clear(subfolder: Path, config: dict[str, Any]) -> None:
    """Delete what another job has left in the subfolder, unless this one reads it or only resumes."""
    if config["resume"] and not config["overwrite"] and _has_progress(subfolder, config):
        _check_other_run(subfolder, config)
    abandoned = find_files(subfolder, ["**"])
    refuse_to_replace(subfolder, abandoned, abandoned, config)
    _remove(subfolder)


def _copy_to_subfolder(folder: Path, names: set[str], are_doubtful: bool = False) -> None:
    """Make the subfolder with all of these files at once, as a job would resume from only some."""
    copy = folder / _COPYING
    _remove(copy)
    try:
        copy.mkdir()
        for name in names:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, copy / name, follow_symlinks=False)
        if are_doubtful:
            Manifest(hash_files(copy, names)).write(copy / _DOUBTFUL)
        when_closed(copy, partial(copy.rename, folder / REPLACEMENT))
    finally:
        _remove(copy)


def _take_over(folder: Path, config: dict[str, Any]) -> None:
    """Delete only what the old run is known to have written, and nothing that the new run has read."""
    subfolder = folder / REPLACEMENT
    _set_doubtful_files_aside(folder)
    new = hash_files(subfolder, find_files(subfolder, [*_COMMON_FILES, *task_class(config).written_files]))
    new_others = hash_files(subfolder, {*walk_files(subfolder)} - new.keys())
    # The old files are listed anew, as hours may have passed. One that only appeared during the old run is
    # taken to be no user's if the new run writes it too.
    others = _find_other_files(folder)
    old = _find_own_files(folder, config) | (others & new_others.keys())
    old -= inputs_among(folder, old, config)
    _check_room(subfolder, old)
    Manifest(new, others=hash_files(folder, others - old) | new_others).write(subfolder / MANIFEST)

    # First the mark of a finished run, and last the files that say what else there is.
    names = sorted(old, key=lambda name: (name != METRICS, name == CONFIG, name == CHECKPOINT, name))
    for path in [*_find_wandb_files(folder, subfolder), *(folder / name for name in names)]:
        _remove(path)
        if path.parent != folder:
            with suppress(OSError):  # It is not empty.
                path.parent.rmdir()
    when_closed(subfolder, partial(subfolder.rename, folder / _ARRIVING))
    _move_up(folder / _ARRIVING)


def _set_doubtful_files_aside(folder: Path) -> None:
    """Drop the copies that the task has left alone. Keep the originals of the others, under another name."""
    subfolder = folder / REPLACEMENT
    copies = Manifest.read(subfolder / _DOUBTFUL)
    if copies is None:
        return
    for name in copies.find_unchanged(subfolder):
        _remove(subfolder / name)
    for name in copies.files:
        original, kept = folder / name, folder / f"{name}{_KEPT_SUFFIX}"
        if (subfolder / name).exists() and original.exists() and not kept.exists():
            when_closed(original, partial(original.rename, kept))
            warn(f"The run has changed {original}. Its previous content is in {kept.name}.")
    _remove(subfolder / _DOUBTFUL)


def _check_room(source: Path, leaving: set[str]) -> None:
    """Check that no name in the subfolder is taken in the folder above, except by a file that is leaving."""
    for path in sorted(source.rglob("*")):
        name = path.relative_to(source)
        target = source.parent / name
        is_latest = name.parts[0] == "wandb" and target.is_symlink()  # wandb links to its latest run.
        is_free = is_latest or name.as_posix() in leaving or path == source / MANIFEST
        if os.path.lexists(target) and not is_free and not (is_folder(path) and target.is_dir()):
            raise KernwerkError(
                f"The new run is in {source}, and stays there because it would replace {target}. "
                "Move that away, and add resume=true to the command."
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


def _files_to_write(config: dict[str, Any]) -> list[str]:
    """Glob patterns of the files that the job is known to write or delete."""
    names = [logger.get(NAME) for logger in as_list(config["logger"])]
    patterns = [*RUN_FILES, WANDB_ID, *task_class(config).written_files]
    patterns += [pattern for pattern in LOG_FILES if pattern.partition("/")[0] in names]
    trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
    if config.get("callbacks") or trainer.get("callbacks") or trainer.get("enable_checkpointing"):
        patterns.append(_EPOCHS)
    return patterns


def _find_own_files(folder: Path, config: dict[str, Any] | None = None) -> set[str]:
    """The files that a run wrote. `config` is that of the job which is to work here, if there is one."""
    manifest = Manifest.read(folder / MANIFEST)
    if manifest is None:
        # A run without a checkpoint names its task only when it ends, and hides its state until then.
        resumed = task_class(config).written_files if config and config["resume"] else ()
        hidden = [pattern for pattern in resumed if pattern.startswith(".")]
        return _recognise_files(folder) | find_files(folder, hidden)
    own = manifest.find_unchanged(folder)
    # A config may be edited for resuming, and a model saved again or damaged. They stay the run's.
    changed = find_files(folder, manifest.files.keys() & {CONFIG, CHECKPOINT}) - own
    if changed:
        own |= changed & _recognise_files(folder)
    return own


def _find_doubtful_files(folder: Path, config: dict[str, Any]) -> set[str]:
    """The files that may be the user's, or the state of an earlier release's run, which kept no record."""
    if not config["resume"] or task_class(config).lists_all_files or (folder / MANIFEST).exists():
        return set()
    if Path.cwd().is_relative_to(folder.resolve()):  # This folder is plainly the user's, and may be large.
        return set()
    names = {*walk_files(folder, [_COPYING])} - find_files(folder, _COMMON_FILES)
    return names - inputs_among(folder, names, config)


def _find_other_files(folder: Path) -> set[str]:
    return (Manifest.read(folder / MANIFEST) or Manifest()).find_others(folder)


def _find_wandb_files(folder: Path, successor: Path) -> list[Path]:
    """What wandb keeps of the folder's run, unless the run in `successor` logs to the same one."""
    run_id = read_wandb_id(folder)
    if run_id in (None, read_wandb_id(successor)):
        return []
    found = []
    # Each attempt has a folder, and wandb keeps links into the last.
    for path in folder.glob("wandb/*"):
        name = (path.readlink() if path.is_symlink() else Path(path.name)).parts[0]
        # A second attempt within one second gets a number.
        if re.search(rf"run-.*-{re.escape(str(run_id))}(-\d+)?$", name):
            found.append(path)
    return found


def _recognise_files(folder: Path) -> set[str]:
    """The files that are a run's by their content, or by the config beside them."""
    patterns = [each for each in LOG_FILES if _read_job_config((folder / each).with_name("hparams.yaml"))]
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{12}\s*", (folder / WANDB_ID).read_bytes()):
            patterns.append(WANDB_ID)
    config = _read_job_config(folder / CONFIG)
    # A config on its own is a copy that the user keeps.
    if config and find_files(folder, [METRICS, REPORT, CHECKPOINT]):
        patterns += RUN_FILES
    else:
        try:
            config = read_checkpoint(folder)["config"]
        except KernwerkError:
            return find_files(folder, patterns)
        patterns.append(CHECKPOINT)
    with suppress(KernwerkError):  # Its plugin is gone.
        patterns += task_class(config).written_files
    found = find_files(folder, [*patterns, WANDB_ID])
    for name in find_files(folder, [_EPOCHS]):
        with suppress(KernwerkError):  # It is no checkpoint of Kernwerk's.
            if find_difference(read_checkpoint(folder / name)["config"], config) is None:
                found.add(name)
    return found


def _read_job_config(file: Path) -> dict[str, Any]:
    """The file's content if it is a job's whole config, nested or flat, and else nothing."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        config = yaml.safe_load(file.read_text("utf-8"))
        if isinstance(config, dict) and config.keys() >= {"seed", "out", "resume", "overwrite"}:
            return config
    return {}
