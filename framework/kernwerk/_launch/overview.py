"""A sweep's table of overrides against metrics, and its best job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kernwerk._config.overrides import key_of, value_of
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._launch.ledger import Job
from kernwerk._runs import terminal
from kernwerk._spreadsheet import write_csv
from kernwerk.report import Table

TABLE = "sweep.csv"
_USUAL = ("validation/accuracy", "validation/mse", "validation/error")


@dataclass(frozen=True)
class Objective:
    """The keys under `sweep`."""

    name: str
    goal: str

    @classmethod
    def of(cls, keys: Any) -> Self:
        for key in keys:
            check_choice("sweep setting", key, ["objective", "goal"])
        name, goal = str(keys.get("objective", "auto")), keys.get("goal", "auto")
        check_choice("sweep.goal", goal, ["auto", "minimize", "maximize"])
        if name != "auto" and not name.startswith("validation/"):
            raise KernwerkError(
                f"sweep.objective={name} is no validation metric. A setting chosen on test rows makes their "
                f"figures too good. Use validation/{name.rpartition('/')[2]}."
            )
        return cls(name, goal)

    def metric(self, metrics: Mapping[str, Any]) -> str | None:
        return next((n for n in (_USUAL if self.name == "auto" else [self.name]) if n in metrics), None)

    def value(self, metrics: Mapping[str, float]) -> float | None:
        name = self.metric(metrics)
        return None if name is None else metrics[name]

    def maximizes(self, metric: str) -> bool:
        return metric.endswith(("accuracy", "gain")) if self.goal == "auto" else self.goal == "maximize"


def publish(jobs: Sequence[Job], folder: Path, objective: Objective, launch: str) -> None:
    """The file has every job in the folder. The terminal, and the choice of the best, have this launch's."""
    import pandas as pd

    results = [job.metrics for job in jobs]
    settings = [{key_of(text): value_of(text) for text in job.overrides} for job in jobs]
    keys = [key for key in _all_keys(settings) if key not in ("resume", "overwrite")]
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
    rows = [row for row, job in zip(rows, jobs, strict=True) if job.launch == launch]
    names = [name for name in names if any(row[name] is not None for row in rows)]
    metric = objective.metric(dict.fromkeys(names))
    varied = [key for key in keys if any(row[key] != rows[0][key] for row in rows)]
    columns = ["job", *varied, "status", *_headlines(names, metric)]
    terminal.show(Table("Sweep", columns, [[row[column] for column in columns] for row in rows]))
    if names:
        print(_verdict(rows, varied, names, metric, objective))
    print(f"Sweep table: {folder / TABLE}", flush=True)


def _all_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _headlines(names: list[str], metric: str | None) -> list[str]:
    """The few metrics that fit in a terminal."""
    tests = [f"{split}/{name}" for split in ("source", "target") for name in ("accuracy", "mse")]
    chosen = [name for name in (metric, *tests, "graph/selected") if name in names]
    return [name for name in chosen if name] or names[:3]


def _verdict(
    rows: list[dict[str, Any]], varied: list[str], names: list[str], metric: str | None, objective: Objective
) -> str:
    if metric is None:
        present = [name for name in names if name.startswith("validation/")]
        advice = "Set solver.validation_fraction=0.2." if "train/rows" in names else ""
        advice = suggestion(objective.name, present) if present else advice
        return f"No job is named the best, because none has the validation metric to go by. {advice}".strip()
    if elsewhere := [
        key
        for key in varied
        if key.partition(".")[0] in ("data", "experiment") or "validation_fraction" in key
    ]:
        return f"No job is named the best, because with {elsewhere[0]} their validation rows differ."
    # The seed is no setting to choose, so jobs that differ in nothing else are averaged.
    varied, values = [key for key in varied if key != "seed"], dict[str, list[float]]()
    for row in (row for row in rows if row[metric] is not None):
        setting = " ".join(f"{key}={row[key]}" for key in varied if row[key] is not None)
        values.setdefault(setting or "the defaults", []).append(row[metric])
    means = {setting: sum(each) / len(each) for setting, each in values.items()}
    best = (max if objective.maximizes(metric) else min)(means, key=means.__getitem__)
    over = f", the mean of {len(values[best])} jobs" if len(values[best]) > 1 else ""
    if not varied:
        return f"{metric} is {means[best]:.4g}{over}."
    unranked = sum(row[metric] is None for row in rows)
    rest = f" Jobs without that metric, and so not ranked: {unranked}." if unranked else ""
    return f"Best by {metric}: {best} ({means[best]:.4g}{over}).{rest}"
