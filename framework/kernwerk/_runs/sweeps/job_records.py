"""The record that each job leaves in a sweep's folder, by which a repeated sweep finds it again."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

import yaml

from kernwerk._errors import KernwerkError
from kernwerk._runs.own_files import holds_run
from kernwerk._runs.sweeps.identity import identity_of, settings_of, without_new_keys
from kernwerk._storage.folder import JOB_RECORD, METRICS, has_run_files
from kernwerk._storage.stored_config import read_config
from kernwerk._storage.writing import write_text

_NO_TRAINER = {"trainer": None}


@dataclass(frozen=True)
class Job:
    """The content of a job's `job.json`, whose keys are these fields."""

    folder: Path
    identity: str
    overrides: list[str]
    #: The invocation of the sweep that last asked for this job.
    launch: str
    error: str | None = None
    #: A hash of the settings outside `trainer`. With resume=true, a job resumes one with the same hash.
    lineage: str = ""
    #: The results in the folder are this job's, not those of an earlier job.
    done: bool = False
    #: What `identity` is the hash of, besides files. Older records lack it.
    settings: dict[str, Any] = field(default_factory=dict)

    def with_config(self, config: dict[str, Any]) -> Self:
        identity, lineage = identity_of(config), identity_of(config | _NO_TRAINER)
        return replace(self, identity=identity, lineage=lineage, settings=settings_of(config))

    @property
    def metrics(self) -> dict[str, float] | None:
        """None unless the job has finished."""
        file = self.folder / METRICS
        return json.loads(file.read_text("utf-8")) if self.done and file.exists() else None

    def save(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "folder"}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / JOB_RECORD, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def jobs_in(sweep: Path) -> Iterator[Job]:
    for file in sorted(sweep.rglob(JOB_RECORD), key=lambda path: (len(str(path)), path)):
        with suppress(OSError, ValueError, TypeError):  # Another job is making it, or it is none of ours.
            yield Job(file.parent, **json.loads(file.read_text("utf-8")))


def claim(sweep: Path, wanted: Job, resume: bool = False, overwrite: bool = False) -> tuple[Job, bool]:
    """Assign the job a folder, and say whether the same job had that folder before.

    A job's number changes when its sweep grows, so it is found by its identity. A new job takes the folder
    that Hydra gave it, or the first free number if another job has that and may not be replaced.
    """
    known = list(jobs_in(sweep))
    earlier = [job for job in known if job.launch != wanted.launch]
    same = (job for job in known if job.identity == wanted.identity)
    for job in chain(same, (job for job in earlier if _is_same(wanted, job))):
        return replace(wanted, folder=job.folder, done=job.done and not overwrite), True
    for job in earlier if resume else ():
        if job.lineage == wanted.lineage or _legacy_identity(wanted, job, _NO_TRAINER) == job.lineage:
            return replace(wanted, folder=job.folder), False
    holder = next((job for job in known if job.folder == wanted.folder), None)
    # A failed job without results is replaced, so that a corrected sweep keeps its numbers.
    is_replaceable = holder in earlier and (
        overwrite or (holder and holder.error and not has_run_files(holder.folder))
    )
    is_single_run = not (wanted.folder / JOB_RECORD).exists() and holds_run(wanted.folder)
    if is_replaceable or (is_single_run and (resume or overwrite)):
        return wanted, False
    free = next(filter(_reserve, chain([wanted.folder], (sweep / str(number) for number in count()))))
    return replace(wanted, folder=free), False


def _is_same(wanted: Job, earlier: Job) -> bool:
    """Whether the two differ only in keys that the defaults have gained since."""
    if earlier.settings or has_run_files(earlier.folder):
        return _legacy_identity(wanted, earlier, {}) == earlier.identity
    # It stored nothing, so comparing the overrides is safe.
    before, now = ([text.lstrip("+") for text in job.overrides] for job in (earlier, wanted))
    return before == now and not earlier.error


def _legacy_identity(wanted: Job, earlier: Job, ignored: dict[str, None]) -> str | None:
    """The hash that `wanted` would have had with the keys of `earlier`. None if it plainly differs."""
    stored = earlier.settings or _stored_settings(earlier.folder)
    older = wanted.settings and stored and without_new_keys(wanted.settings | ignored, stored | ignored)
    # Hashing reads files, so it comes last. A run's config may have other trainer keys than its job had.
    return identity_of(older) if older and older | _NO_TRAINER == stored | _NO_TRAINER else None


def _stored_settings(folder: Path) -> dict[str, Any]:
    with suppress(KernwerkError, yaml.YAMLError):
        return settings_of(read_config(folder))
    return {}


def _reserve(folder: Path) -> bool:
    """Reserve the folder atomically, since parallel jobs may ask for the same one."""
    if has_run_files(folder):
        return False
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / JOB_RECORD).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
