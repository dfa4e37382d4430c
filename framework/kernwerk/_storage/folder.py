"""The run folder: its file names and its lock."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
#: It exists while a job or a sweep works in the folder, and after one was killed.
LOCK = ".kernwerk.lock"
#: The subfolder in which a run works until it finishes, if it might replace other files.
REPLACEMENT = ".replacement"
#: The record that a sweep keeps in each job's folder.
JOB_RECORD = "job.json"
#: Hydra writes it to a sweep's folder.
SWEEP_CONFIG = "multirun.yaml"
WANDB_ID = "wandb/run-id.txt"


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
    if (folder / LOCK).exists():
        with _hold_lock(folder):
            pass


@contextmanager
def _hold_lock(folder: Path) -> Iterator[None]:
    """Lock out a concurrent run. The operating system releases the lock however this process ends."""
    from filelock import FileLock, Timeout

    # A soft lock is the file's mere existence, and would lock out a killed job that is requeued elsewhere.
    lock = FileLock(folder / LOCK, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise KernwerkError(f"Another run is writing to {folder}. Choose another out=, or wait.") from None
    except OSError:  # Some network file systems have no locks.
        pass
    try:
        yield
    finally:
        # Before the release, so that no other job has locked this file. Windows refuses, and filelock then
        # deletes it.
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
