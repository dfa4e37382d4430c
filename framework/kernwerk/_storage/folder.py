"""The run folder: its file names, its lock, and the list of the files that runs wrote there."""

import glob
import hashlib
import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from kernwerk._errors import KernwerkError
from kernwerk._storage.writing import write_text

CONFIG = "config.yaml"
METRICS = "metrics.json"
CHECKPOINT = "model.ckpt"
#: The folder of a `ModelCheckpoint`'s files.
CHECKPOINTS = "checkpoints"
REPORT = "report.html"
RUN_FILES = (CONFIG, METRICS, CHECKPOINT, REPORT)
#: The list of the files that the folder's run wrote.
MANIFEST = ".kernwerk-run.json"
#: On Windows, it exists while a job or a sweep works in the folder, and after one was killed.
LOCK = ".kernwerk.lock"
#: The subfolder in which a run works until it finishes, if it might replace other files.
REPLACEMENT = ".replacement"
#: The record that a sweep keeps in each job's folder.
JOB_RECORD = "job.json"
#: Hydra writes it to a sweep's folder.
SWEEP_CONFIG = "multirun.yaml"
WANDB_ID = "wandb/run-id.txt"

#: The descriptors of the folders that this process has locked.
_locks: set[int] = set()

# Kernwerk and wandb keep these entries in order themselves.
_BOOKKEEPING = (MANIFEST, LOCK, REPLACEMENT, JOB_RECORD, "wandb")


def has_run_files(folder: Path) -> bool:
    """Whether any name of a run's files is taken, by a run or by the user."""
    return any((folder / name).exists() for name in RUN_FILES)


def final_folder(folder: Path) -> Path:
    """Where the files that a run writes to `folder` end up."""
    return folder.parent if folder.name == REPLACEMENT else folder


def read_wandb_id(folder: Path) -> str | None:
    return (folder / WANDB_ID).read_text("utf-8").strip() if (folder / WANDB_ID).is_file() else None


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create and lock the folder. If the block fails before writing anything, new folders are removed."""
    if folder.exists() and not folder.is_dir():
        raise KernwerkError(f"out={folder} is a file. Name a folder.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with _hold_lock(folder):
            yield
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


def refuse_if_locked(folder: Path) -> None:
    with _hold_lock(folder):
        pass


@contextmanager
def _hold_lock(folder: Path) -> Iterator[None]:
    """Lock out a concurrent run. The operating system releases the lock however this process ends."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_lock_the_folder(folder) if find_spec("fcntl") else _lock_a_file(folder))
        except (BlockingIOError, TimeoutError):
            raise KernwerkError(
                f"Another run is writing to {folder}. Choose another out=, or wait."
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield


@contextmanager
def _lock_the_folder(folder: Path) -> Iterator[None]:
    """This leaves no file behind, even if the job is killed."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    _locks.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        _unlock(descriptor)


def _lock_a_file(folder: Path) -> AbstractContextManager[object]:
    """Windows cannot open a folder. filelock deletes the file afterwards."""
    from filelock import FileLock

    return FileLock(folder / LOCK, timeout=0)


def _unlock(*descriptors: int) -> None:
    for descriptor in _locks.intersection(descriptors):
        _locks.remove(descriptor)
        os.close(descriptor)


if sys.platform != "win32":  # A DataLoader's workers would hold the lock for seconds after their run's death.
    os.register_at_fork(after_in_child=lambda: _unlock(*_locks))


@dataclass(frozen=True)
class Manifest:
    """The content of a manifest file, whose keys are these fields. Names are relative to its folder."""

    #: The SHA-256 of each file.
    files: dict[str, str] = field(default_factory=dict)
    #: The glob patterns that a job is writing to. They remain if it is killed.
    writing: list[str] = field(default_factory=list)
    #: The SHA-256 of other files that appeared during a job, which may be its plugins' or the user's.
    #: No job deletes them, but one may write them anew.
    others: dict[str, str] = field(default_factory=dict)
    #: A job may be writing to any name. This too remains if it is killed.
    writing_others: bool = False

    @classmethod
    def read(cls, file: Path) -> Self | None:
        try:
            return cls(**json.loads(file.read_text("utf-8")))
        except (FileNotFoundError, ValueError, TypeError):
            return None

    def write(self, file: Path) -> None:
        if self == Manifest():
            file.unlink(missing_ok=True)
        else:
            write_text(file, json.dumps(asdict(self), indent=2) + "\n")

    def find_unchanged(self, folder: Path) -> set[str]:
        """The files that are still as a run left them."""
        return _match_hashes(folder, self.files) | find_files(folder, self.writing)

    def find_others(self, folder: Path) -> set[str]:
        """The other files that are still as a job left them."""
        if self.writing_others:
            return {*walk_files(folder)} - self.files.keys() - find_files(folder, self.writing)
        return _match_hashes(folder, self.others)


@contextmanager
def record_writes(
    file: Path,
    patterns: Sequence[str],
    own: set[str],
    find_others: Callable[[], set[str]] = set,
    writes_others: bool = False,
) -> Iterator[None]:
    """List in the manifest `file` what is `own` already, and what the block writes to the patterns.

    `find_others` gives the manifest's other files, before and after the block.
    """
    folder = file.parent
    foreign = find_files(folder, patterns) - own
    writing = [pattern for pattern in patterns if not find_files(folder, [pattern]) & foreign]
    kept = hash_files(folder, own - find_files(folder, writing))
    Manifest(kept, writing, hash_files(folder, find_others()), writes_others).write(file)
    try:
        yield
    finally:
        with suppress(OSError):  # The patterns remain, as after a kill.
            written = kept | hash_files(folder, find_files(folder, patterns) - foreign)
            Manifest(written, others=hash_files(folder, find_others() - written.keys())).write(file)


def refuse_to_replace(folder: Path, names: set[str], own: set[str], config: dict[str, Any]) -> None:
    """Check that the files which a job would replace are all `own`, and that it reads none of them."""
    inputs, foreign = inputs_among(folder, names, config), names - own
    if inputs:
        raise KernwerkError(
            f"{folder / min(inputs)} is an input of this run, which would replace it. Choose another out=."
        )
    if foreign:
        raise KernwerkError(
            f"This run would replace {folder / min(foreign)}, which no run wrote or which has been edited. "
            "Move it away, or choose another out=."
        )


def inputs_among(folder: Path, names: Iterable[str], config: dict[str, Any]) -> set[str]:
    """Those of the folder's files that the config names, by any path."""
    inputs = list(_files_in({key: value for key, value in config.items() if key != "logger"}))
    return {name for name in names if (folder / name).exists() and any(map((folder / name).samefile, inputs))}


def _files_in(value: Any, key: object = None) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _files_in(item, inner)
    elif isinstance(value, str):
        path = os.path.expanduser(value)
        # A run folder stands for its checkpoint. Under other keys, a column may just be named like `out`.
        yield from filter(
            os.path.isfile, [path, os.path.join(path, CHECKPOINT)] if key == "weights" else [path]
        )


def find_files(folder: Path, patterns: Iterable[str]) -> set[str]:
    """The files and links in the folder that match any of the glob patterns."""
    # Not Path.glob, which misses a name in another case where the file system ignores case.
    found = [
        Path(name)
        for pattern in patterns
        for name in glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True)
    ]
    inside = [name for name in found if not name.anchor and os.pardir not in name.parts]
    return {name.as_posix() for name in inside if not is_folder(folder / name)}


def walk_files(folder: Path, skipped: Collection[str] = ()) -> Iterator[str]:
    """The files and links below the folder, except under the entries that are skipped."""
    for entry in sorted(folder.iterdir()):
        if entry.name not in skipped and entry.name not in _BOOKKEEPING:
            for path in entry.rglob("*") if is_folder(entry) else [entry]:
                if not is_folder(path):
                    yield path.relative_to(folder).as_posix()


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in sorted(names):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                found[name] = hashlib.file_digest(file, "sha256").hexdigest()
        elif (folder / name).is_symlink():
            found[name] = hashlib.sha256(os.fsencode((folder / name).readlink())).hexdigest()
    return found


def _match_hashes(folder: Path, hashes: dict[str, str]) -> set[str]:
    found = hash_files(folder, find_files(folder, map(glob.escape, hashes)))
    return {name for name, _ in found.items() & hashes.items()}
