"""The blocks that a report is made of. They are plain data; Kernwerk draws them, and text stays text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]


@dataclass(frozen=True)
class Lines:
    """Curves by name, each a pair of x values and y values."""

    title: str
    x_label: str
    y_label: str
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    log_y: bool = False
    log_x: bool = False


@dataclass(frozen=True)
class Bars:
    title: str
    axis_label: str
    values: Mapping[str, float]


@dataclass(frozen=True)
class Intervals:
    """Estimates by name, each a value with its lower and upper end. They are drawn against zero."""

    title: str
    axis_label: str
    values: Mapping[str, tuple[float, float, float]]


@dataclass(frozen=True)
class HeatMap:
    title: str
    row_labels: Sequence[str]
    column_labels: Sequence[str]
    values: Sequence[Sequence[float]]
    row_title: str = ""
    column_title: str = ""


@dataclass(frozen=True)
class Graph:
    """A directed graph: each edge is a source, a destination and a weight."""

    title: str
    nodes: Sequence[str]
    edges: Sequence[tuple[str, str, float]]


Block = Note | Table | Lines | Bars | Intervals | HeatMap | Graph
