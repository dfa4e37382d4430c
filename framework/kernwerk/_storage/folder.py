"""The run folder: its file names and its lock."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
#: The subfolder in which a run with overwrite=true works, until it is whole.
REPLACEMENT = ".replacement"

_locks: set[int] = set()


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in RUN_FILES)


def final_folder(folder: Path) -> Path:
    """Where the files that a run writes to `folder` end up."""
    return folder.parent if folder.name == REPLACEMENT else folder


def refuse_if_taken(folder: Path, reuse: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise KernwerkError(f"out={folder} is a file. Name a folder.")
    if not reuse and holds_run(folder):
        raise KernwerkError(
            f"{folder} already holds a run. Choose another out=, continue it with resume=true, "
            "or replace it with overwrite=true."
        )


def refuse_if_locked(folder: Path) -> None:
    with _locked(folder):
        pass


@contextmanager
def locked_run_folder(folder: Path, reuse: bool) -> Iterator[None]:
    """Create and lock the folder. If the run fails before writing anything, new folders are removed."""
    refuse_if_taken(folder, reuse)
    if (folder / "multirun.yaml").exists() and not reuse:
        raise KernwerkError(f"{folder} holds a sweep. Add -m to grow it, or choose another out=.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            yield
        except BaseException:
            with suppress(OSError):
                for path in made:
                    path.rmdir()
            raise


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock out a concurrent run. The operating system releases the lock however this process ends."""
    with ExitStack() as stack:
        try:
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            _locks.add(descriptor)
            stack.callback(_unlock, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise KernwerkError(
                f"Another run is writing to {folder}. Choose another out=, or wait."
            ) from None
        except (ImportError, OSError):  # Windows, and some network file systems, cannot lock a folder.
            pass
        yield


def _unlock(*descriptors: int) -> None:
    for descriptor in _locks.intersection(descriptors):
        _locks.remove(descriptor)
        os.close(descriptor)


if sys.platform != "win32":  # A DataLoader's workers would hold the lock for seconds after their run's death.
    os.register_at_fork(after_in_child=lambda: _unlock(*_locks))
