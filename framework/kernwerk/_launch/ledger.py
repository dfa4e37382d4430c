"""The record that each job leaves in a sweep's folder, by which a repeated sweep finds it again."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from kernwerk._config.components import flatten
from kernwerk._runs.folder import CHECKPOINT, METRICS, holds_run, write_text

RECORD = "job.json"
_WITHOUT_EFFECT = ("out", "resume", "overwrite", "logger", "sweep")


@dataclass(frozen=True)
class Job:
    folder: Path
    identity: str
    overrides: list[str]
    #: The invocation of the sweep that last asked for this job.
    launch: str
    error: str | None = None
    #: A hash of the settings outside `trainer`. With resume=true, a job goes on from one that shares it.
    lineage: str = ""
    #: The folder's results are this job's, and not those of one that had the folder before.
    done: bool = False

    @property
    def metrics(self) -> dict[str, float] | None:
        """None unless the job has finished."""
        file = self.folder / METRICS
        return json.loads(file.read_text("utf-8")) if self.done and file.exists() else None

    def save(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "folder"}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / RECORD, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def identity_of(config: dict[str, Any]) -> str:
    """A hash of what decides a job's result: its settings, and the content of the files that they name."""
    settings = flatten({key: value for key, value in config.items() if key not in _WITHOUT_EFFECT})
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for key, value in sorted(settings.items()):
        if isinstance(value, str) and (key == "run" or key.startswith("data.")):
            for path in (Path(value), Path(value, CHECKPOINT)):
                with suppress(OSError, RuntimeError), path.expanduser().open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def jobs_in(sweep: Path) -> Iterator[Job]:
    for file in sorted(sweep.rglob(RECORD), key=lambda path: (len(str(path)), path)):
        with suppress(OSError, ValueError, TypeError):  # Another job is making it, or it is none of ours.
            yield Job(file.parent, **json.loads(file.read_text("utf-8")))


def claim(sweep: Path, wanted: Job, resume: bool = False, overwrite: bool = False) -> tuple[Job, bool]:
    """The job with its folder, and whether the same job has had that folder before.

    A job's number changes when its sweep grows, so it is found by its identity. A new one takes the folder
    that Hydra gave it; if another job has that, and may not be replaced, it takes the first free number.
    """
    known = list(jobs_in(sweep))
    for job in known:
        if job.identity == wanted.identity:
            return replace(wanted, folder=job.folder, done=job.done and not overwrite), True
    earlier = [job for job in known if job.launch != wanted.launch]
    for job in earlier if resume else ():
        if job.lineage == wanted.lineage:
            return replace(wanted, folder=job.folder), False
    holder = next((job for job in known if job.folder == wanted.folder), None)
    # A failed job that left nothing behind gives way, so that a corrected sweep keeps its numbers.
    gives_way = holder in earlier and (
        overwrite or (holder and holder.error and not holds_run(holder.folder))
    )
    if gives_way or (holder is None and (resume or overwrite) and holds_run(wanted.folder)):
        return wanted, False
    free = next(filter(_take, chain([wanted.folder], (sweep / str(number) for number in count()))))
    return replace(wanted, folder=free), False


def _take(folder: Path) -> bool:
    """Jobs that run side by side may ask for one folder at once. Only one can make the file."""
    if holds_run(folder):
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / RECORD).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
