"""A sweep's table of overrides against metrics, and its best job."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from kernwerk._config.overrides import key_of, keys_set_by, path_of, value_of
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._instantiate import TARGET
from kernwerk._interfaces.task import Task
from kernwerk._runs import terminal
from kernwerk._runs.same_run import task_class
from kernwerk._runs.sweeps.job_records import Job
from kernwerk._storage.spreadsheet import write_csv
from kernwerk._storage.writing import when_closed, write_text
from kernwerk.report import Table
from kernwerk.utils import parse_setting

TABLE, BEST = "sweep.csv", "best.json"
_SWEEP_KEYS = ("resume", "overwrite")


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
        if name != "auto" and not name.startswith("validation/"):
            raise KernwerkError(
                f"sweep.objective={name} is no validation metric. A setting chosen on test rows makes their "
                f"metrics too good. Use validation/{name.rpartition('/')[2]}."
            )
        if name != "auto" and goal == "auto":
            if direction == "maximize":  # Optuna's default is minimize, so the user chose this.
                goal = direction
            elif name.split("/")[1] in (config.get("metrics") or ()) and not _higher_is_better(name):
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
                f"The search has no validation metric to go by. {self.advice(metrics)}".strip()
            )
        return metrics[name] if self.maximizes(name) == (self.direction == "maximize") else -metrics[name]

    def maximizes(self, metric: str) -> bool:
        return _higher_is_better(metric) if self.goal == "auto" else self.goal == "maximize"

    def advice(self, names: Collection[str]) -> str:
        """The fix to suggest when jobs have these metrics but not the objective."""
        present = [name for name in names if name.startswith("validation/")]
        if present:
            return suggestion(self.name, present)
        return "Set solver.validation_fraction=0.2." if "train/rows" in names else ""


def _higher_is_better(metric: str) -> bool:
    """Whether higher is better. What follows mse/ is a column's name, and says nothing."""
    return metric.endswith(("accuracy", "gain")) and not metric.startswith("validation/mse/")


def summarise_jobs(jobs: Sequence[Job], folder: Path, objective: Objective, launch: str) -> None:
    """Write all jobs in the folder to the table. Print and rank only those of this launch."""
    rows, keys, names = _write_table(jobs, folder)
    ours = [(job, row) for job, row in zip(jobs, rows, strict=True) if job.launch == launch]
    rows = [row for _, row in ours]
    names = [name for name in names if any(row[name] is not None for row in rows)]
    varied = [key for key in keys if any(row[key] != rows[0][key] for row in rows)]
    metric = objective.metric(names)

    shown = [
        name for name in dict.fromkeys([metric or "", *objective.task.headline_metrics]) if name in names
    ]
    columns = ["job", *varied, "status", *(shown or names[:3])]
    terminal.show(Table("Sweep", columns, [[row[column] for column in columns] for row in rows]))

    when_closed(folder / BEST, lambda: (folder / BEST).unlink(missing_ok=True))
    reason = _ranking_error(varied, names, metric, objective)
    if names and reason:
        print(f"No job is named the best, because {reason}".strip())
    elif metric:
        _report_best(ours, varied, metric, objective.maximizes(metric), folder)
    print(f"Sweep table: {folder / TABLE}", flush=True)


def _write_table(jobs: Sequence[Job], folder: Path) -> tuple[list[dict[str, Any]], list[str], list[str]]:
    """Write a row for each job. Return the rows, and the columns of overrides and of metrics."""
    import pandas as pd

    results = [job.metrics for job in jobs]
    settings = [{key_of(text): value_of(text) for text in _user_overrides(job.overrides)} for job in jobs]
    keys = [key for key in _all_keys(settings) if key not in _SWEEP_KEYS]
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
    write_csv(pd.DataFrame(rows, dtype=object), folder / TABLE)
    return rows, keys, names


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
        return f"none has the validation metric to go by. {objective.advice(names)}"
    for key in varied:
        if key.partition(".")[0] in ("data", "experiment") or "validation_fraction" in key:
            return f"with {key} their validation rows differ."
    return None


def _report_best(
    jobs: list[tuple[Job, dict[str, Any]]], varied: list[str], metric: str, maximize: bool, folder: Path
) -> None:
    """Print the best setting and write it to its file. Each job comes with its row of the table."""
    # The seed is no setting to choose, so jobs that differ in nothing else are averaged.
    varied, groups = [key for key in varied if key != "seed"], dict[str, list[tuple[Job, float]]]()
    for job, row in jobs:
        if row[metric] is not None:
            setting = " ".join(f"{key}={row[key]}" for key in varied if row[key] is not None)
            groups.setdefault(setting or "the defaults", []).append((job, row[metric]))
    means = {setting: fmean(value for _, value in group) for setting, group in groups.items()}
    best = (max if maximize else min)(means, key=means.__getitem__)
    first, *others = (job for job, _ in groups[best])
    record = {
        "job": first.folder.relative_to(folder).as_posix(),
        "other_seeds": [job.folder.relative_to(folder).as_posix() for job in others],
        "overrides": [text for text in _user_overrides(first.overrides) if key_of(text) not in _SWEEP_KEYS],
        "objective": metric,
        "goal": "maximize" if maximize else "minimize",
        "value": means[best],
    }
    write_text(folder / BEST, json.dumps(record, indent=2, ensure_ascii=False) + "\n")
    over = f", the mean of {len(others) + 1} jobs" if others else ""
    unranked = sum(row[metric] is None for _, row in jobs)
    rest = f" Jobs without that metric, and so not ranked: {unranked}." if unranked else ""
    if varied:
        print(f"Best by {metric}: {best} ({means[best]:.4g}{over}).{rest}")
    else:
        print(f"{metric} is {means[best]:.4g}{over}.")
    print(f"Best job:    {folder / BEST}")
