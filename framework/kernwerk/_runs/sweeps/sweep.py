"""Runs a sweep's jobs, possibly in other processes, and summarises them."""

import hashlib
import math
import multiprocessing
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from kernwerk._config.composition import resolve_config
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._runs import terminal
from kernwerk._runs.launch.environment import rank_variables, was_restarted
from kernwerk._runs.launch.group import launcher_group
from kernwerk._runs.launch.job import run_job
from kernwerk._runs.own_files import holds_run
from kernwerk._runs.replacing import taken_error
from kernwerk._runs.signals import TERMINATED, unwinding_on_sigterm
from kernwerk._runs.sweeps.job_records import Job, claim_folder, read_jobs
from kernwerk._runs.sweeps.overview import BEST, TABLE, Objective, summarise_jobs
from kernwerk._storage.folder import JOB_RECORD, SWEEP_CONFIG, lock_folder, refuse_if_locked
from kernwerk._storage.manifest import Manifest, find_files, record_writes, refuse_to_replace
from kernwerk.utils import as_list

# Not a run's manifest, since with overwrite=true a run and a sweep may share a folder.
_MANIFEST = ".kernwerk-sweep.json"
# The summary, and what Hydra's basic sweeper and Optuna's write.
_FILES = (TABLE, BEST, SWEEP_CONFIG, "optimization_results.yaml")


def _new_launch_id() -> str:
    """A unique id, with the SLURM job's, by which a requeued sweep recognises its earlier attempt."""
    return ".".join(filter(None, [os.environ.get("SLURM_JOB_ID"), uuid.uuid4().hex]))


@dataclass(frozen=True)
class Sweep:
    task: str
    folder: Path
    objective: Objective
    launch: str = field(default_factory=_new_launch_id)

    @contextmanager
    def locked(self, config: dict[str, Any]) -> Iterator[None]:
        """Hold the folder, unless a job is at work in it or the sweep would replace a user's file.

        A single run, or a job without a record, is rejected unless the config resumes or overwrites.
        """
        reuse = config["resume"] or config["overwrite"]
        with lock_folder(self.folder):
            if not reuse and holds_run(self.folder):
                raise taken_error(self.folder)
            numbered, jobs = self._numbered_folders(), {job.folder for job in read_jobs(self.folder)}
            for folder in sorted((numbered | jobs) - {self.folder}):
                refuse_if_locked(folder)
                if not (reuse or (folder / JOB_RECORD).exists()) and holds_run(folder):
                    raise taken_error(folder)
            present = find_files(self.folder, _FILES)
            manifest = Manifest.read(self.folder / _MANIFEST)
            if manifest:
                own = manifest.find_unchanged(self.folder)
            else:  # Earlier releases wrote none.
                own = present if any(folder.parent == self.folder for folder in jobs) else set()
            refuse_to_replace(self.folder, present, own, config)
            with record_writes(self.folder / _MANIFEST, _FILES, own):
                try:
                    yield
                finally:
                    for folder in self._numbered_folders() - numbered:
                        with suppress(OSError):  # Hydra made one for each job, even if it lives elsewhere.
                            folder.rmdir()

    def _numbered_folders(self) -> set[Path]:
        return {path for path in self.folder.iterdir() if path.name.isdecimal()}

    def job(self, composed: DictConfig) -> float:
        """Run Hydra's current job, and return its objective for the sweeper, or NaN if it has none."""
        state = HydraConfig.get()
        overrides = [text for text in state.overrides.task if not text.startswith("out=")]
        label = f"Job {state.job.num}"
        job = Job(Path(state.runtime.output_dir), " ".join(overrides), overrides, self.launch)
        if multiprocessing.get_start_method(allow_none=True) == "loky":
            # joblib sets this in its processes, and a DataLoader's workers cannot start by it.
            multiprocessing.set_start_method(None, force=True)
        terminal.escape_unprintable()
        with terminal.short_warnings():
            is_rank_zero, claimed = rank_variables().get("RANK", "0") == "0", False
            try:
                # Here too, because under joblib and submitit a job has a process of its own.
                with unwinding_on_sigterm():
                    config = resolve_config(self.task, composed, overrides)
                    with launcher_group(config) as ranks:
                        job, is_repeat, requeued = ranks.first(
                            self._claim(job, config) if is_rank_zero else None
                        )
                        claimed = True
                        self._run(job, is_repeat, requeued, config, ranks, label)
                job = replace(job, done=True)
            except Exception as error:  # The other jobs go on.
                if is_rank_zero and not claimed:  # Its error needs a folder too.
                    job, _ = claim_folder(self.folder, job)
                job = replace(job, error=terminal.one_line(error), done=False)
                print(f"{label} failed: {job.error}", file=sys.stderr, flush=True)
            except SystemExit as error:
                if is_rank_zero and claimed and error.code == TERMINATED:
                    replace(job, error="it was stopped by SIGTERM. Repeat the sweep to go on.").save()
                raise
            if is_rank_zero:
                job.save()
        value = self.objective.value(job.metrics or {})
        return math.nan if value is None else value

    def _claim(self, job: Job, config: dict[str, Any]) -> tuple[Job, bool, bool]:
        """The job in its folder, whether it had that folder before, and whether it had it in this launch."""
        wanted = job.with_config(config)
        requeued = any(
            other.identity == wanted.identity and self._is_own(other.launch)
            for other in read_jobs(self.folder)
        )
        job, is_repeat = claim_folder(
            self.folder, wanted, config["resume"], config["overwrite"] and not requeued
        )
        job.save()
        return job, is_repeat, requeued

    def _is_own(self, launch: str) -> bool:
        """Whether the launch is this one, or its earlier attempt before SLURM requeued it."""
        slurm_job = self.launch.rpartition(".")[0]
        return launch == self.launch or (was_restarted() and launch.startswith(f"{slurm_job}."))

    def _run(
        self, job: Job, is_repeat: bool, requeued: bool, config: dict[str, Any], ranks: Ranks, label: str
    ) -> None:
        skip = ranks.first(is_repeat and job.metrics is not None)
        if ranks.index == 0:
            suffix = f" (finished before, in {job.folder}; skipped)" if skip else ""
            print(f"{label}: {' '.join(job.overrides)}{suffix}", flush=True)
        if skip:
            return
        config["out"] = str(job.folder)
        # Without a checkpoint it starts anew, but in the wandb run that it had.
        if is_repeat and not config["overwrite"]:
            config["resume"] = True
        for logger in as_list(config["logger"]):
            if logger.get("group", "") is None:
                digest = hashlib.sha256(os.fsencode(self.folder)).hexdigest()[:6]
                logger["group"] = os.environ.get("WANDB_RUN_GROUP") or f"{self.folder.name}-{digest}"
        run_job(config, ranks, requeued)

    def conclude(self) -> None:
        """Show and store the table. It is an error if any job of this launch has not finished."""
        jobs = list(read_jobs(self.folder))
        ours = [job for job in jobs if job.launch == self.launch]
        if ours:
            summarise_jobs(jobs, self.folder, self.objective, self.launch)
        failed = [job for job in ours if job.metrics is None]
        if failed:
            raise KernwerkError(
                f"{len(failed)} of {len(ours)} jobs failed. The first, in {failed[0].folder}: "
                f"{failed[0].error or 'its process was lost. Repeat the sweep to go on.'}"
            )
