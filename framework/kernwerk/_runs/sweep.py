"""A sweep: runs its jobs, finds them again by their records, and names the best.

A job is recognised by its settings and by the content of the files that `data` and `model` name, through the
`job.json` in its folder. So earlier jobs keep their folders, also after an upgrade that adds settings, and
new ones take free numbers. One command at a time may use the sweep's folder.
"""

import hashlib
import json
import math
import multiprocessing
import os
import sys
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, count
from operator import itemgetter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, Self

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from kernwerk._config.composition import resolve_config
from kernwerk._config.overrides import key_of, keys_set_by, path_of, skipped_by, value_of
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._instantiate import TARGET, is_target
from kernwerk._interfaces.task import Task
from kernwerk._runs import terminal
from kernwerk._runs.job import run_job
from kernwerk._runs.launch import launcher_group, rank_variables, was_restarted
from kernwerk._runs.run_folder import holds_run, taken_error
from kernwerk._runs.same_run import (
    NO_TRAINER,
    earlier_hash,
    hash_job,
    job_settings,
    read_stored_run,
    task_class,
    upgrade_settings,
)
from kernwerk._runs.stopping import TERMINATED, unwinding_on_sigterm
from kernwerk._storage.checkpoint import FORMAT_VERSION
from kernwerk._storage.folder import (
    JOB_RECORD,
    METRICS,
    SWEEP_CONFIG,
    Manifest,
    find_files,
    has_run_files,
    lock_folder,
    record_writes,
    refuse_if_locked,
    refuse_to_replace,
)
from kernwerk._storage.upgrade import same_overrides
from kernwerk._storage.writing import when_closed, write_csv, write_text
from kernwerk.report import Rounded, Table
from kernwerk.utils import as_list, parse_setting

# How the name of a validation metric begins: Kernwerk's own, and those that users' modules log.
_VALIDATION = ("validation/", "validation_", "valid/", "valid_", "val/", "val_")
_ERRORS = ("loss", "error", "mse", "mae", "variance", "_gap")
_TABLE, _POOLED, _BEST = "sweep.csv", "pooled.csv", "best.json"
# Not a run's manifest, since with overwrite=true a run and a sweep may share a folder.
_MANIFEST = ".kernwerk-sweep.json"
# The summary, and what Hydra's basic sweeper and Optuna's write.
_FILES = (_TABLE, _POOLED, _BEST, SWEEP_CONFIG, "optimization_results.yaml")
# Overrides that say how a folder is used, and so are no columns of the table.
_FOLDER_KEYS = ("resume", "overwrite")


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
    #: That of the release that wrote the record. Those of format 3 and earlier lack it.
    format_version: int = 3

    def with_config(self, config: dict[str, Any]) -> Self:
        identity, lineage = hash_job(config), hash_job(config | NO_TRAINER)
        settings = job_settings(config)
        return replace(
            self, identity=identity, lineage=lineage, settings=settings, format_version=FORMAT_VERSION
        )

    @property
    def has_current_names(self) -> bool:
        """Whether the names of its components still mean the same, so that its hashes do."""
        return upgrade_settings(self.settings, self.format_version) == self.settings

    @property
    def metrics(self) -> dict[str, float] | None:
        """None unless the job has finished."""
        file = self.folder / METRICS
        return json.loads(file.read_text("utf-8")) if self.done and file.exists() else None

    def save(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key != "folder"}
        self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / JOB_RECORD, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def _new_launch_id() -> str:
    """A unique id, with the SLURM job's, by which a requeued sweep recognises its earlier attempt."""
    return ".".join(filter(None, [os.environ.get("SLURM_JOB_ID"), uuid.uuid4().hex]))


@dataclass(frozen=True)
class Sweep:
    """One invocation of a sweep. While it holds `locked`, Hydra calls `job` for each; then `conclude`."""

    task: str
    folder: Path
    objective: "Objective"
    #: Of a grid, the overrides for each value but the first of its key.
    later_values: Collection[str] = ()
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
            numbered, jobs = self._numbered_folders(), {job.folder for job in _read_jobs(self.folder)}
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
        skipped = skipped_by(composed, list(state.overrides.task))
        if any(text in self.later_values for text in skipped):
            return math.nan  # Without that setting, it is the same job as with the first value.
        overrides = [t for t in state.overrides.task if not t.startswith("out=") and t not in skipped]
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
                    job, _ = _claim_folder(self.folder, job)
                job = replace(job, error=terminal.one_line(error), done=False)
                print(f"{label} failed: {job.error}", file=sys.stderr, flush=True)
            except SystemExit as error:
                if is_rank_zero and claimed and error.code == TERMINATED:
                    replace(job, error="it was stopped by SIGTERM. Repeat the sweep to continue.").save()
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
            for other in _read_jobs(self.folder)
        )
        job, is_repeat = _claim_folder(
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
            suffix = f" (already finished in {job.folder}; skipped)" if skip else ""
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
        jobs = list(_read_jobs(self.folder))
        ours = [job for job in jobs if job.launch == self.launch]
        if ours:
            _summarise_jobs(jobs, self.folder, self.objective, self.launch)
        failed = [job for job in ours if job.metrics is None]
        if failed:
            raise KernwerkError(
                f"{len(failed)} of {len(ours)} jobs failed. The first, in {failed[0].folder}: "
                f"{failed[0].error or 'its process was lost. Repeat the sweep to continue.'}"
            )


def _read_jobs(sweep: Path) -> Iterator[Job]:
    for file in sorted(sweep.rglob(JOB_RECORD), key=lambda path: (len(str(path)), path)):
        with suppress(OSError, ValueError, TypeError):  # Another job is making it, or it is none of ours.
            yield Job(file.parent, **json.loads(file.read_text("utf-8")))


def _claim_folder(
    sweep: Path, wanted: Job, resume: bool = False, overwrite: bool = False
) -> tuple[Job, bool]:
    """Assign the job a folder, and say whether the same job had that folder before.

    A job's number changes when its sweep grows, so it is found by its identity. A new job takes the folder
    that Hydra gave it, or the first free number if another job has that and may not be replaced.
    """
    known = list(_read_jobs(sweep))
    earlier = [job for job in known if job.launch != wanted.launch]
    same = (job for job in known if job.identity == wanted.identity and job.has_current_names)
    same_before_upgrade = (job for job in earlier if _is_same_before_upgrade(wanted, job))
    found = next(chain(same, same_before_upgrade), None)
    if found:
        return replace(wanted, folder=found.folder, done=found.done and not overwrite), True
    if resume:
        for job in earlier:
            is_same = job.lineage == wanted.lineage and job.has_current_names
            if is_same or job.lineage == _hash_as_of(job, wanted, NO_TRAINER):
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
    """Whether the two differ only in the keys and the names that components have gained since."""
    if earlier.settings or has_run_files(earlier.folder):
        return earlier.identity == _hash_as_of(earlier, wanted, {})
    return not earlier.error and same_overrides(earlier.overrides, wanted.overrides)


def _hash_as_of(earlier: Job, wanted: Job, ignored: dict[str, None]) -> str | None:
    """The hash that `wanted` would have had with the keys of `earlier`. None if it plainly differs."""
    stored = earlier.settings
    if not stored:
        with suppress(KernwerkError, yaml.YAMLError):
            stored = job_settings(read_stored_run(earlier.folder)["config"])
    if not (stored and wanted.settings):
        return None
    return earlier_hash(wanted.settings | ignored, stored | ignored, earlier.format_version)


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


@dataclass(frozen=True)
class Objective:
    """The keys under `sweep`."""

    task: type[Task]
    name: str
    goal: str
    #: Which way the sweeper searches, if it searches.
    direction: str | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], direction: str | None = None) -> Self:
        keys = config["sweep"]
        for key in keys:
            check_choice("sweep setting", key, ["objective", "goal"])
        name = str(keys.get("objective", "auto"))
        goal = parse_setting(Literal["auto", "minimize", "maximize"], keys.get("goal", "auto"), "sweep.goal")
        if direction not in (None, "minimize", "maximize"):
            raise KernwerkError(
                f"hydra.sweeper.direction is {direction}, but a sweep has one objective. Leave the key out, "
                "and set sweep.goal to minimize or maximize."
            )
        if name != "auto" and not name.startswith(_VALIDATION):
            raise KernwerkError(
                f"sweep.objective={name} is not a validation metric. Tuning on test rows makes their "
                f"metrics optimistic. Use validation/{name.rpartition('/')[2]}."
            )
        if name != "auto" and goal == "auto":
            if direction == "maximize":  # Optuna's default is minimize, so the user chose this.
                goal = direction
            elif _is_own_metric(name, config) and not _higher_is_better(name):
                raise KernwerkError(f"{name} is your own metric. Add sweep.goal=maximize or minimize.")
        return cls(task_class(config), name, goal, direction)

    def metric(self, metrics: Collection[str]) -> str | None:
        """Which of these metrics is the objective, if any."""
        candidates = self.task.objectives if self.name == "auto" else [self.name]
        return next((name for name in candidates if name in metrics), None)

    def value(self, metrics: Mapping[str, float]) -> float | None:
        """The value that a job returns to the sweeper. A failed job has no metrics.

        Whether the metric is maximised may be known only once a job has read its data. Optuna's direction is
        fixed by then, so the sign is flipped to match it.
        """
        name = self.metric(metrics)
        if self.direction is None:
            return None if name is None else metrics[name]
        if not metrics:  # Optuna's sweeper stops at a NaN.
            return -math.inf if self.direction == "maximize" else math.inf
        if name is None:
            raise KernwerkError(
                f"The search has no validation metric to optimise. {self.advice(metrics)}".strip()
            )
        return metrics[name] if self.maximizes(name) == (self.direction == "maximize") else -metrics[name]

    def maximizes(self, metric: str) -> bool:
        return _higher_is_better(metric) if self.goal == "auto" else self.goal == "maximize"

    def advice(self, names: Collection[str]) -> str:
        """The fix to suggest when jobs have these metrics but not the objective."""
        present = [name for name in names if name.startswith(_VALIDATION)]
        if present:
            return suggestion(self.name, present)
        return "Set solver.validation_fraction=0.2." if "train/rows" in names else ""


def _is_own_metric(name: str, config: Mapping[str, Any]) -> bool:
    """Whether it is among `metrics`, or may be one that the user's module logs and that names no error."""
    if name.startswith("validation/") and name.split("/")[1] in (config.get("metrics") or ()):
        return True
    return is_target(config.get("model")) and not any(word in name for word in _ERRORS)


def _higher_is_better(metric: str) -> bool:
    """What follows validation/NAME/ is a column's or a group's name, and says nothing."""
    name = metric.split("/")[1] if metric.startswith("validation/") else metric
    return name.endswith(("accuracy", "gain", "auc", "f1", "exact_match"))


def _summarise_jobs(jobs: Sequence[Job], folder: Path, objective: Objective, launch: str) -> None:
    """Write all jobs in the folder to the table. Print and rank only those of this launch."""
    rows, keys, names = _write_table(jobs, folder)
    ours = [(job, row) for job, row in zip(jobs, rows, strict=True) if job.launch == launch]
    rows = [row for _, row in ours]
    names = [name for name in names if any(row[name] is not None for row in rows)]
    varied = [key for key in keys if any(row[key] != rows[0][key] for row in rows)]
    metric = objective.metric(names)

    wanted = dict.fromkeys([metric or "", *objective.task.headline_metrics])
    shown = [name for name in wanted if name in names] or names[:3]
    reason = _ranking_error(varied, names, metric, objective)
    ranked_by = None if reason else metric
    sign = -1 if ranked_by and objective.maximizes(ranked_by) else 1

    def rank(row: Mapping[str, Any]) -> float:
        """Jobs that cannot be ranked come last, in their own order."""
        return math.inf if ranked_by is None or row[ranked_by] is None else sign * row[ranked_by]

    columns = ["job", *varied, "status", *shown]
    if ranked_by and len(rows) > 1:
        print(f"Jobs, with the best {ranked_by} first:", flush=True)
    terminal.show(
        Table("Sweep", columns, [[row[column] for column in columns] for row in sorted(rows, key=rank)])
    )

    for file in (folder / _POOLED, folder / _BEST):
        when_closed(file, partial(file.unlink, missing_ok=True))
    if "seed" in varied and names:
        _pool_seeds(rows, [key for key in varied if key != "seed"], names, shown, rank, folder)
    if names and reason:
        print(f"The jobs cannot be ranked, because {reason}".strip())
    elif metric:
        _report_best(ours, varied, metric, objective.maximizes(metric), folder)
    print(f"Sweep table: {folder / _TABLE}", flush=True)


def _write_table(jobs: Sequence[Job], folder: Path) -> tuple[list[dict[str, Any]], list[str], list[str]]:
    """Write a row for each job. Return the rows, and the columns of overrides and of metrics."""
    import pandas as pd

    results = [job.metrics for job in jobs]
    settings = [{key_of(text): value_of(text) for text in _user_overrides(job.overrides)} for job in jobs]
    keys = [key for key in _all_keys(settings) if key not in _FOLDER_KEYS]
    names = _all_keys([metrics or {} for metrics in results])
    rows: list[dict[str, Any]] = [
        {
            "job": job.folder.relative_to(folder).as_posix(),
            **{key: given.get(key) for key in keys},
            "status": "failed" if job.error else "unfinished" if metrics is None else "finished",
            **{name: (metrics or {}).get(name) for name in names},
            "error": job.error,
        }
        for job, given, metrics in zip(jobs, settings, results, strict=True)
    ]
    write_csv(pd.DataFrame(rows, dtype=object), folder / _TABLE)
    return rows, keys, names


def _pool_seeds(
    rows: list[dict[str, Any]],
    keys: list[str],
    names: list[str],
    shown: list[str],
    rank: Callable[[Mapping[str, Any]], float],
    folder: Path,
) -> None:
    """Print and write each metric's mean and standard error over finished jobs that differ only in seed."""
    import pandas as pd

    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for row in rows:
        if row["status"] == "finished":
            groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    written, printed = [], []
    for setting, jobs in groups.items():
        pooled = {
            name: _mean_and_error([job[name] for job in jobs if job[name] is not None]) for name in names
        }
        written.append([*setting, len(jobs), *chain(*pooled.values())])
        cells = (
            " ± ".join(str(Rounded(v, pooled[name][1])) for v in pooled[name] if v is not None)
            for name in shown
        )
        printed.append((fmean(map(rank, jobs)), [*setting, len(jobs), *cells]))
    columns = [column for name in names for column in (name, f"{name}/standard_error")]
    write_csv(pd.DataFrame(written, columns=[*keys, "seeds", *columns], dtype=object), folder / _POOLED)
    print("Mean ± standard error over seeds:", flush=True)
    terminal.show(
        Table("Seeds", [*keys, "seeds", *shown], [row for _, row in sorted(printed, key=itemgetter(0))])
    )


def _mean_and_error(values: list[float]) -> tuple[float | None, float | None]:
    return fmean(values) if values else None, stdev(values) / len(values) ** 0.5 if len(values) > 1 else None


def _user_overrides(overrides: list[str]) -> list[str]:
    """Drop the overrides that only delete a default component to make room for a `_target_`."""
    keys = [key for text in overrides for key in keys_set_by(text)]
    return [text for text in overrides if not (text[0] == "~" and f"{path_of(text)}.{TARGET}" in keys)]


def _all_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _ranking_error(
    varied: list[str], names: list[str], metric: str | None, objective: Objective
) -> str | None:
    """Why the jobs cannot be ranked, if they cannot."""
    if metric is None:
        return f"none reports the validation metric. {objective.advice(names)}"
    for key in varied:
        if key.partition(".")[0] in ("data", "experiment") or "validation_fraction" in key:
            return f"{key} gives them different validation rows."
    return None


def _report_best(
    jobs: list[tuple[Job, dict[str, Any]]], varied: list[str], metric: str, maximize: bool, folder: Path
) -> None:
    """Print the best setting and write it to its file. Each job comes with its row of the table."""
    # The seed is no setting to choose, so jobs that differ in nothing else are averaged.
    varied = [key for key in varied if key != "seed"]
    groups: dict[str, list[tuple[Job, dict[str, Any]]]] = {}
    for job, row in jobs:
        if row[metric] is not None:
            setting = " ".join(f"{key}={row[key]}" for key in varied if row[key] is not None)
            groups.setdefault(setting or "the defaults", []).append((job, row))
    means = {setting: fmean(row[metric] for _, row in group) for setting, group in groups.items()}
    best, *rivals = sorted(means, key=means.__getitem__, reverse=maximize)
    first, *others = (job for job, _ in groups[best])
    record = {
        "job": first.folder.relative_to(folder).as_posix(),
        "other_seeds": [job.folder.relative_to(folder).as_posix() for job in others],
        "overrides": [text for text in _user_overrides(first.overrides) if key_of(text) not in _FOLDER_KEYS],
        "objective": metric,
        "goal": "maximize" if maximize else "minimize",
        "value": means[best],
    }
    write_text(folder / _BEST, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
    over = f", the mean of {len(others) + 1} jobs" if others else ""
    unranked = sum(row[metric] is None for _, row in jobs)
    rest = f" Jobs without that metric, and so not ranked: {unranked}." if unranked else ""
    if rivals:
        own, rival = ({row.get("seed"): row[metric] for _, row in groups[name]} for name in (best, rivals[0]))
        lead, error = _mean_and_error([own[seed] - rival[seed] for seed in own if seed in rival])
        if lead is not None and error is not None and abs(lead) <= 2 * error:
            rest += f" Its lead over {rivals[0]} is within two standard errors over the seeds."
    if varied:
        print(f"Best by {metric}: {best} ({means[best]:.4g}{over}).{rest}")
    else:
        print(f"{metric} is {means[best]:.4g}{over}.")
    print(f"Best job:    {first.folder}, as recorded in {folder / _BEST}")
