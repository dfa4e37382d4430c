"""A new run in an old folder starts new logs, but a refused one leaves the earlier run its own."""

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

    def written() -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in folder.glob("[!.]*") if path.is_file()}

    aside, before, moved = folder / ".replaced-logs", written(), {}
    for index, path in enumerate(logs()):
        aside.mkdir(exist_ok=True)
        moved[path] = path.replace(aside / str(index))
    try:
        yield
    except KernwerkError:
        if written() == before:
            for path in logs():
                path.unlink()
            for path, kept in moved.items():
                kept.replace(path)
        raise
    finally:
        shutil.rmtree(aside, ignore_errors=True)
