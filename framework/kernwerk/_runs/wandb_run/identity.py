"""Which wandb run a job is."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernwerk._errors import KernwerkError
from kernwerk._runs.folder import write_text

ID_FILE = "wandb/run-id.txt"


def inherited(variable: str, folder: Path) -> str | None:
    """A variable that describes one wandb run. All jobs of a -m sweep see it, so none may use it."""
    return None if in_multirun(folder) else os.environ.get(variable) or None


def in_multirun(folder: Path) -> bool:
    return (folder / "job.json").exists() or (folder.resolve().parent / "multirun.yaml").exists()


def choose(folder: Path, resume: bool) -> tuple[str, bool]:
    """The run's id, and whether the folder has logged to that run before."""
    stored, given = _stored(folder), inherited("WANDB_RUN_ID", folder)
    if given and inherited("WANDB_SWEEP_ID", folder):  # The agent has made the run already.
        return given, resume and given == stored
    if resume and stored:
        return stored, True
    return given if given and given != stored else secrets.token_hex(6), False


@contextmanager
def recorded(run_id: str | None, folder: Path, resume: bool) -> Iterator[None]:
    """Keep the id in the folder from the start. A refused job leaves an earlier run its id."""
    earlier, before = _stored(folder), _written(folder)
    if run_id or not resume:
        _store(run_id, folder)
    try:
        yield
    except KernwerkError:
        if _written(folder) == before:
            _store(earlier, folder)
        raise


def _stored(folder: Path) -> str | None:
    path = folder / ID_FILE
    return path.read_text(encoding="utf-8").strip() or None if path.is_file() else None


def _store(run_id: str | None, folder: Path) -> None:
    path = folder / ID_FILE
    if run_id:
        path.parent.mkdir(exist_ok=True)
        write_text(path, run_id + "\n")
    elif path.is_file():
        path.unlink()


def _written(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.glob("[!.]*") if path.is_file()}
