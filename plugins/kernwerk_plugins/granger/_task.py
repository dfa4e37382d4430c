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
from kernwerk.report import Bars, Block, HeatMap, Lines, Note, Table
from kernwerk.utils import as_list
from kernwerk_plugins.granger._analysis import granger
from kernwerk_plugins.granger._messages import format_count
from kernwerk_plugins.granger._result import GrangerResult, graph_block, shown_edges

if TYPE_CHECKING:
    import pandas as pd


# The arguments of `granger` that come from the keys under `data`, and from the task's fields or the run.
_FROM_DATA = ("frame", "time", "trial", "groups", "features", "covariates")
_FROM_TASK = ("kernels", "device", "progress", "ranks")

_EDGES_SHOWN, _EDGES_IN_REPORT, _MAX_BARS, _MAX_OUTPUT_KERNELS, _MAX_SHAPES = 10, 200, 30, 4, 24
_CAVEAT = (
    "An edge means that the cause's past helps to predict the effect, given the past of all other nodes. "
    "It does not prove that changing the cause would change the effect: a series that was not measured, "
    "noise in the measurements, or steps that are too long all make edges too."
)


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
            result.save(run.folder)
        return _make_report(result, str(source.path))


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


def _make_report(found: GrangerResult, path: str) -> Result:
    """The metrics, the printed summary and the report page of a run."""
    linear = found.linear_edges.rename(columns={"q_value": "linear q", "selected": "by the linear test"})
    edges = found.edges.merge(linear[["cause", "effect", "linear q", "by the linear test"]], how="left")
    either = edges[edges["selected"] | edges["by the linear test"]]
    nodes, names = found.nodes, list(found.nodes["node"])
    gains = nodes.nlargest(_MAX_BARS, "gain")
    which = f", for the best {_MAX_BARS}" if len(nodes) > _MAX_BARS else ""
    links = found.same_step.query("selected")

    blocks: list[Block] = [Note(_CAVEAT), graph_block(found)]
    if len(either):
        blocks.append(_edge_table("Edges that either test selects", either, _EDGES_IN_REPORT))
    blocks += _shapes(found)
    if len(links):
        blocks.append(_same_step_table(links))
    title = f"Held-out gain of each node over its own past{which}"
    blocks.append(Bars(title, "share of error removed", dict(gains[["node", "gain"]].values)))
    blocks.append(_heat_map("Scores", found.edges, names))
    blocks.append(_heat_map("Scores of the linear model", found.linear_edges, names))
    for name, kernel in list(found.output_kernels.items())[:_MAX_OUTPUT_KERNELS]:
        blocks.append(
            HeatMap(f"Output kernel of {name}", list(kernel), list(kernel), kernel.to_numpy().tolist())
        )
    columns = [name.replace("_", " ") for name in nodes]
    blocks.append(Table("Held-out squared error, standardised", columns, nodes.to_numpy().tolist()))
    choices: list[Any] = [
        [key.replace("_", " "), _format_choice(value)] for key, value in found.choices.items()
    ]
    blocks.append(Table("Choices", ["setting", "value"], choices))

    summary = _edge_table(
        "Edges", edges.sort_values("selected", ascending=False, kind="stable"), _EDGES_SHOWN, brief=True
    )
    title = f"Granger graph of {Path(path).name}"
    return Result(title, _metrics(found), summary, blocks, [_verdict(found), *found.notes])


def _verdict(found: GrangerResult) -> str:
    if not found.tested:
        return "The series are too short for a valid test, so the edges are only ranked."
    return (
        f"{found.edges['selected'].sum()} of {len(found.edges)} edges are selected at a false discovery "
        f"rate of {found.choices['fdr']:g}, with lags up to {found.choices['lags']}. The linear test selects "
        f"{found.linear_edges['selected'].sum()}. Pairs that are linked within one step: "
        f"{found.same_step['selected'].sum() if found.same_step['p_value'].notna().all() else 'not tested'}."
    )


def _metrics(found: GrangerResult) -> dict[str, float]:
    numbers = {key: value for key, value in found.choices.items() if isinstance(value, int | float)}
    numbers |= {key: int(value) for key, value in numbers.items() if isinstance(value, bool)}
    errors = found.nodes[["error", "own_past_error", "linear_error", "gain"]].mean()
    return {
        "graph/nodes": len(found.nodes),
        "graph/tested": int(found.tested),
        "graph/selected": int(found.edges["selected"].sum()),
        "graph/linear_selected": int(found.linear_edges["selected"].sum()),
        "graph/same_step_selected": int(found.same_step["selected"].sum()),
        "graph/joint_nodes": int((found.nodes["form"] == "joint").sum()),
        **{f"validation/{name}": float(value) for name, value in errors.items()},
        **{f"choices/{name}": value for name, value in numbers.items()},
    }


def _edge_table(title: str, edges: pd.DataFrame, most: int, brief: bool = False) -> Table:
    """The brief one fits a terminal."""
    columns = ["cause", "effect", "lag", "sign", "size", "slope", "gain", "stability", "score", "q_value"]
    columns = [name for name in columns if name in edges and not (brief and name in ("size", "slope"))]
    shown = edges.head(most)[[*columns, "linear q", "selected"]].rename(columns={"q_value": "q"})
    shown = shown.assign(
        sign=shown["sign"].map({1: "+", -1: "−", 0: "±"}),
        selected=shown["selected"].map({True: "yes", False: "no"}),
    )
    return _table(title, shown, len(edges))


def _same_step_table(links: pd.DataFrame) -> Table:
    shown = links.head(_EDGES_IN_REPORT)[["a", "b", "score", "q_value"]].rename(columns={"q_value": "q"})
    return _table("Links within one step, which have no direction", shown, len(links))


def _table(title: str, shown: pd.DataFrame, total: int) -> Table:
    title += f": the first {len(shown)} of {total}" if total > len(shown) else ""
    return Table(title, list(shown), shown.astype(object).where(shown.notna(), None).to_numpy().tolist())


def _shapes(found: GrangerResult) -> list[Block]:
    edges, shapes = shown_edges(found.edges), found.shapes.groupby(["cause", "effect"])
    is_group = dict(zip(found.nodes["node"], found.nodes["channels"] > 1, strict=True))
    named = {name: f"mean of {name}, standardised" if grouped else name for name, grouped in is_group.items()}
    blocks: list[Block] = []
    for cause, effect, lag in edges[["cause", "effect", "lag"]].head(_MAX_SHAPES).values:
        own, before = shapes.get_group((cause, effect)), f"{format_count(lag, 'step')} before"
        curve = {"": (own["value"].tolist(), own["contribution"].tolist())}
        blocks.append(
            Lines(
                f"Shape of {cause} → {effect}",
                f"{named[cause]}, {before}",
                f"added to {named[effect]}",
                curve,
            )
        )
    if len(edges) > _MAX_SHAPES:
        blocks.append(Note(f"shapes.csv also has the shapes of the other {len(edges) - _MAX_SHAPES} edges."))
    return blocks


def _heat_map(title: str, edges: pd.DataFrame, names: list[str]) -> HeatMap:
    scores = edges.pivot(index="cause", columns="effect", values="score").loc[names, names]
    place = {name: index for index, name in enumerate(names)}
    marked = [
        (place[cause], place[effect]) for cause, effect in edges.query("selected")[["cause", "effect"]].values
    ]
    title += ", with the selected edges framed" if marked else ""
    return HeatMap(title, names, names, scores.to_numpy().tolist(), "cause", "effect", marked)


def _format_choice(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {each:.4g}" for key, each in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(f"{each:.4g}" for each in value) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()
