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
from kernwerk._runs.same_run import read_run_config
from kernwerk._runs.sweeps.identity import NO_TRAINER, earlier_hash, hash_job, job_settings
from kernwerk._storage.folder import JOB_RECORD, METRICS, has_run_files
from kernwerk._storage.upgrade import same_overrides
from kernwerk._storage.writing import write_text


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
        identity, lineage = hash_job(config), hash_job(config | NO_TRAINER)
        return replace(self, identity=identity, lineage=lineage, settings=job_settings(config))

    @property
    def metrics(self) -> dict[str, float] | None:
        """None unless the job has finished."""
        file = self.folder / METRICS
        return json.loads(file.read_text("utf-8")) if self.done and file.exists() else None

    def save(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "folder"}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / JOB_RECORD, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def read_jobs(sweep: Path) -> Iterator[Job]:
    for file in sorted(sweep.rglob(JOB_RECORD), key=lambda path: (len(str(path)), path)):
        with suppress(OSError, ValueError, TypeError):  # Another job is making it, or it is none of ours.
            yield Job(file.parent, **json.loads(file.read_text("utf-8")))


def claim_folder(sweep: Path, wanted: Job, resume: bool = False, overwrite: bool = False) -> tuple[Job, bool]:
    """Assign the job a folder, and say whether the same job had that folder before.

    A job's number changes when its sweep grows, so it is found by its identity. A new job takes the folder
    that Hydra gave it, or the first free number if another job has that and may not be replaced.
    """
    known = list(read_jobs(sweep))
    earlier = [job for job in known if job.launch != wanted.launch]
    same = (job for job in known if job.identity == wanted.identity)
    same_before_upgrade = (job for job in earlier if _is_same_before_upgrade(wanted, job))
    found = next(chain(same, same_before_upgrade), None)
    if found:
        return replace(wanted, folder=found.folder, done=found.done and not overwrite), True
    if resume:
        for job in earlier:
            if job.lineage == wanted.lineage or job.lineage == _hash_as_of(job, wanted, NO_TRAINER):
                return replace(wanted, folder=job.folder), False

    holder = next((job for job in earlier if job.folder == wanted.folder), None)
    # A failed job without results is replaced, so that a corrected sweep keeps its numbers.
    if holder and (overwrite or (holder.error and not has_run_files(holder.folder))):
        return wanted, False
    if (resume or overwrite) and not (wanted.folder / JOB_RECORD).exists() and holds_run(wanted.folder):
        return wanted, False  # A single run has the folder.
    candidates = chain([wanted.folder], (sweep / str(number) for number in count()))
    return replace(wanted, folder=next(filter(_reserve, candidates))), False


def _is_same_before_upgrade(wanted: Job, earlier: Job) -> bool:
    """Whether the two differ only in keys that the defaults have gained since."""
    if earlier.settings or has_run_files(earlier.folder):
        return earlier.identity == _hash_as_of(earlier, wanted, {})
    return not earlier.error and same_overrides(earlier.overrides, wanted.overrides)


def _hash_as_of(earlier: Job, wanted: Job, ignored: dict[str, None]) -> str | None:
    """The hash that `wanted` would have had with the keys of `earlier`. None if it plainly differs."""
    stored = earlier.settings
    if not stored:
        with suppress(KernwerkError, yaml.YAMLError):
            stored = job_settings(read_run_config(earlier.folder))
    if not (stored and wanted.settings):
        return None
    return earlier_hash(wanted.settings | ignored, stored | ignored)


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
