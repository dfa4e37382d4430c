"""The run folder: its file names and its lock."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from kernwerk._errors import KernwerkError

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
