"""The task `granger`: it reads the files, calls `granger`, and makes the report."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass
from itertools import count
from pathlib import Path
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
    read_table,
)
from kernwerk.utils import as_list
from kernwerk_plugins.granger._analysis import granger
from kernwerk_plugins.granger._result import make_report, write_files

if TYPE_CHECKING:
    import pandas as pd


# The arguments of `granger` that come from the keys under `data`, and from the task's fields or the run.
_FROM_DATA = ("frame", "time", "trial", "groups", "features", "covariates")
_FROM_TASK = ("kernels", "device", "progress", "ranks")


def _settings_class() -> Any:
    """A dataclass of the other arguments of `granger`, with their annotations and their defaults."""
    hints, parameters = get_type_hints(granger, include_extras=True), inspect.signature(granger).parameters
    names = [name for name in parameters if name not in (*_FROM_DATA, *_FROM_TASK)]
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
        frame = _read_series(str(source.path), source.transpose, source)
        frame = frame.drop(columns=find_columns(frame, [str(name) for name in as_list(source.drop)]))
        groups = source.groups
        if groups is not None and not isinstance(groups, Mapping):
            groups = _read_groups(str(groups), list(frame.columns))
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
            write_files(result, run.folder)
        return make_report(result, f"Granger graph of {Path(str(source.path)).name}")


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


def _read_series(path: str, transpose: bool, reading: Reading) -> pd.DataFrame:
    """With `transpose`, each row of the file is a series, named in the first column."""
    frame = reading.read(path)
    if not transpose:
        return frame
    names = frame.iloc[:, 0].astype(str).str.strip()
    repeat = names.groupby(names).cumcount()
    names = names.where(repeat == 0, names + " #" + (repeat + 1).astype(str))
    return frame.iloc[:, 1:].set_axis(names).T.reset_index(drop=True).infer_objects()


def _read_groups(path: str, columns: list[str]) -> dict[str, list[str]]:
    """A YAML or JSON mapping from group to columns, or a table with a row for each membership."""
    if Path(path).suffix.lower() in (".json", ".yaml", ".yml"):
        return _read_mapping(path)
    table = read_table(path)
    if table.shape[1] < 2:
        raise KernwerkError(f"{path} needs two columns with a header: a series, and its group.")
    known = {name.casefold() for name in columns}
    member = max(
        table, key=lambda c: sum(str(cell).strip().casefold() in known for cell in table[c].unique())
    )
    group = [name for name in table if name != member][-1]
    if table[[member, group]].isna().any(axis=None):
        raise KernwerkError(
            f"{path} has an empty cell under {member!r} or {group!r}. Fill or remove that row."
        )
    labels = table[group].astype(str).str.strip()
    return {label: rows.astype(str).tolist() for label, rows in table[member].groupby(labels, sort=False)}


def _read_mapping(path: str) -> dict[str, list[str]]:
    import yaml

    try:
        # The base loader keeps names such as NO and 1.10 as text.
        groups = yaml.load(Path(path).expanduser().read_text(encoding="utf-8-sig"), yaml.BaseLoader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise KernwerkError(f"{path} could not be read: {' '.join(str(error).split())}") from error
    if not isinstance(groups, dict):
        raise KernwerkError(f"{path} must map each group's name to a list of columns.")
    return groups
