"""Replaces the logs of an earlier run in the folder, and restores them if the new run is rejected."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kernwerk._errors import KernwerkError
from kernwerk._runs.loggers.wandb_options import ID_FILE

# By name, because with out=. the user's own files lie here too.
LOG_FILES = ("csv/metrics.csv", "csv/hparams.yaml", "tensorboard/events.out.*", "tensorboard/hparams.yaml")


@contextmanager
def replacing_earlier_logs(folder: Path, config: dict[str, Any]) -> Iterator[None]:
    def logs() -> list[Path]:
        patterns = [] if config["resume"] else [ID_FILE, *(LOG_FILES if config["overwrite"] else ())]
        return [path for pattern in patterns for path in folder.glob(pattern)]

    def modification_times() -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in folder.glob("[!.]*") if path.is_file()}

    backup, before, moved = folder / ".replaced-logs", modification_times(), {}
    for index, path in enumerate(logs()):
        backup.mkdir(exist_ok=True)
        moved[path] = path.replace(backup / str(index))
    try:
        yield
    except KernwerkError:
        if modification_times() == before:
            for path in logs():
                path.unlink()
            for path, kept in moved.items():
                kept.replace(path)
        raise
    finally:
        shutil.rmtree(backup, ignore_errors=True)
