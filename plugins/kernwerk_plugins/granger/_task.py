"""The task `granger`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from kernwerk import (
    Kernel,
    KernwerkError,
    Reading,
    Result,
    Run,
    Task,
    check_choice,
    check_device,
    find_columns,
)
from kernwerk.utils import as_list
from kernwerk_plugins.granger._analysis import granger
from kernwerk_plugins.granger._data.files import read_groups, read_series
from kernwerk_plugins.granger._report import make_report

if TYPE_CHECKING:
    import pandas as pd

# The arguments of `granger` that come from the keys under `data`, from the run, or from the task's fields.
_SUPPLIED = (
    "frame",
    "time",
    "trial",
    "groups",
    "features",
    "covariates",
    "kernels",
    "device",
    "progress",
    "ranks",
)


def _settings_class() -> Any:
    """A dataclass of the other arguments of `granger`, with their annotations and their defaults."""
    hints, parameters = get_type_hints(granger, include_extras=True), inspect.signature(granger).parameters
    names = [name for name in parameters if name not in _SUPPLIED]
    settings = [(name, hints[name], field(default=parameters[name].default)) for name in names]
    return make_dataclass("_Settings", settings, kw_only=True, eq=False)


_Settings = _settings_class()


@dataclass(kw_only=True)
class _DataOptions(Reading):
    """The keys under `data`. Their defaults are in granger.yaml and reading.yaml."""

    path: str
    time: str | Sequence[str] | None
    trial: str | None
    features: str | Sequence[str] | None = None
    covariates: str | Sequence[str] | None = None
    groups: str | Mapping[str, Any] | None
    drop: str | Sequence[str]
    transpose: bool


@dataclass(kw_only=True, eq=False)
class Granger(_Settings, Task):  # type: ignore[misc, valid-type]
    """Find which series help to predict which others, at a chosen false discovery rate."""

    divisible = True
    written_files = ("edges.csv", "same_step.csv", "shapes.csv", "nodes.csv", "graph.graphml", "graph.svg")
    lists_all_files = True
    objectives = ("validation/error",)
    headline_metrics = ("graph/selected",)

    data: Annotated[dict[str, Any], _DataOptions]
    kernels: Sequence[Kernel] | None = None
    trainer: dict[str, Any] | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        trainer_device = _device_of(self.trainer or {})
        self._device = trainer_device if self.device is None else self.device
        for key in self.data:
            check_choice("data setting", key, [each.name for each in fields(_DataOptions)])
        if self.data["path"] in ("???", None):
            raise KernwerkError("granger needs data.path=FILE, a table with a column for each series.")
        check_choice("value for data.transpose:", self.data["transpose"], [True, False])
        self._source = _DataOptions(**self.data)

    def run(self, run: Run) -> Result:
        source, steps = self._source, count(1)
        frame = read_series(str(source.path), source.transpose, source)
        frame = frame.drop(columns=find_columns(frame, [str(name) for name in as_list(source.drop)]))
        groups = source.groups
        if groups is not None and not isinstance(groups, Mapping):
            groups = read_groups(str(groups), list(frame.columns))
        result = granger(
            frame,
            time=_time_columns(source.time, frame),
            trial=source.trial,
            groups=groups,
            features=source.features,
            covariates=source.covariates,
            kernels=self.kernels,
            device=self._device,
            progress=lambda stage: run.progress(next(steps), None, stage),
            ranks=run.ranks,
            **{each.name: getattr(self, each.name) for each in fields(_Settings)},
        )
        total = next(steps)
        run.progress(total, total, "done")
        if run.ranks.index == 0:
            result.save(run.folder)
        return make_report(result, str(source.path))


def _device_of(trainer: Mapping[str, Any]) -> str:
    """The framework starts the processes, and makes each one's GPU the current one."""
    for key in trainer:
        check_choice("trainer setting for granger:", key, ["accelerator", "devices", "num_nodes"])
    accelerator = trainer.get("accelerator", "cpu")
    if accelerator == "auto":
        return check_device("auto").type
    return "cpu" if accelerator == "cpu" else "cuda"


def _time_columns(time: str | Sequence[str] | None, frame: pd.DataFrame) -> str | Sequence[str] | None:
    """The command line takes the name of one column, such as [s], for a list."""
    bracketed = f"[{','.join(time)}]" if isinstance(time, list) else None
    return bracketed if bracketed is not None and bracketed in frame else time
