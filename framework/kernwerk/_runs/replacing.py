"""Where a job writes. With overwrite=true that is a subfolder, until the new run is whole."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kernwerk._errors import KernwerkError
from kernwerk._runs.continuing import is_checkpoint_of, reason_not_to_resume
from kernwerk._runs.loggers.log_files import wandb_files
from kernwerk._runs.own_files import COMMON_FILES, NUMBERED, own_files, patterns_of
from kernwerk._storage.folder import CHECKPOINT, CONFIG, MANIFEST, METRICS, REPLACEMENT, refuse_if_taken
from kernwerk._storage.manifest import (
    Manifest,
    digests,
    inputs_among,
    is_folder,
    matching,
    recording,
    refuse_to_replace,
    undeclared,
)
from kernwerk._storage.writing import when_closed

#: The subfolder's name once the old run is gone. After a kill, the next job finishes the move.
_ARRIVING = ".arriving"


@contextmanager
def working_folder(folder: Path, config: dict[str, Any], task_files: Sequence[str] = ()) -> Iterator[Path]:
    """Yield where the job writes, unless it would replace a user's file. The caller holds the lock."""
    replacement = folder / REPLACEMENT
    if (folder / _ARRIVING).exists():
        _move_up(folder / _ARRIVING)
        refuse_if_taken(folder, config["resume"] or config["overwrite"])
    patterns = patterns_of(config, task_files)
    own = partial(own_files, folder, task_files if config["resume"] else ())
    old = own()
    refuse_to_replace(folder, matching(folder, {*patterns} - {*NUMBERED}), old, config)
    if not (config["resume"] and is_checkpoint_of(replacement, config)):
        if not _replaces(folder, config, old):
            with recording(folder / MANIFEST, patterns, old):
                yield folder
            return
        abandoned = matching(replacement, ["**"])
        refuse_to_replace(replacement, abandoned, abandoned, config)
        _remove(replacement)
        replacement.mkdir()
    try:
        yield replacement
    except BaseException:
        if not (replacement / CHECKPOINT).exists():  # There is nothing to resume.
            shutil.rmtree(replacement, ignore_errors=True)
        raise
    _take_over(folder, own(), [*COMMON_FILES, *task_files], config)  # Anew, as hours may have passed.


def _replaces(folder: Path, config: dict[str, Any], old: set[str]) -> bool:
    if config["resume"]:
        reason = reason_not_to_resume(folder, config)
        if reason and not config["overwrite"]:
            raise KernwerkError(reason)
        return reason is not None
    return config["overwrite"] and bool(old or (folder / REPLACEMENT).exists())


def _take_over(folder: Path, old: set[str], patterns: list[str], config: dict[str, Any]) -> None:
    """Delete only what the old run is known to have written, and nothing that the new run has read."""
    replacement, earlier = folder / REPLACEMENT, (Manifest.read(folder / MANIFEST) or Manifest()).undeclared
    new = digests(replacement, matching(replacement, patterns))
    # An undeclared file that appeared during the old run, and that the new run writes too, is no user's.
    old = old | {name for name in _clashes(replacement) - new.keys() if name.partition("/")[0] in earlier}
    old -= inputs_among(folder, old, config)
    _check_room(replacement, old)
    others = undeclared([*earlier, *os.listdir(replacement)], [*patterns, *new, MANIFEST])
    Manifest(new, [], others).write(replacement / MANIFEST)
    # First the mark of a finished run, and last the files that say what else there is.
    names = sorted(old, key=lambda name: (name != METRICS, name == CONFIG, name == CHECKPOINT, name))
    for path in [*wandb_files(folder, replacement), *(folder / name for name in names)]:
        _remove(path)
        if path.parent != folder:
            with suppress(OSError):  # It is not empty.
                path.parent.rmdir()
    when_closed(replacement, partial(replacement.rename, folder / _ARRIVING))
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
    if taken := _clashes(source) - leaving:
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
