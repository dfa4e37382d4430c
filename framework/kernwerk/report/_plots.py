"""Draws a report's blocks as SVG or PNG. Sizes and limits are matters of legibility, not of results."""

import io
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from kernwerk.report._blocks import Bars, Graph, HeatMap, Intervals, Lines, Parity, Rounded
from kernwerk.report._graphs import draw_graph

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A column may be called "$ per $".
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MAX_LABELS = 40  # Along one axis.
_MAX_PRINTED_COUNTS = 20
_MAX_PRINTED_CELLS, _MAX_PRINTED_COLUMNS = 64, 8  # A larger heat map has no room for its numbers.
_MAX_MARKED_POINTS = 29  # More markers would hide the curve.
_MAX_LABEL_LENGTH, _MAX_TITLE_LENGTH = 40, 22
_MAX_PIXELS = 8000  # Along the longer side.
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

Plot = Lines | Bars | Intervals | Parity | HeatMap | Graph


def svg(block: Plot) -> str:
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    text = _render(block, format="svg", metadata=no_metadata).decode()
    return text[text.index("<svg") :]


def png(block: Plot) -> bytes:
    return _render(block, format="png")


def _render(block: Plot, **file_options: Any) -> bytes:
    block = replace(block, **{name: _escape_for_xml(value) for name, value in vars(block).items()})
    # Ids must differ between the figures of a page, and be the same from run to run.
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": block.title}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser draws SVG text in its own fonts.
        figure = Figure(figsize=(5.6, 3.2), layout="constrained")
        axes = figure.subplots()
        match block:
            case Lines():
                _draw_lines(axes, block)
            case Bars():
                figure.set_figheight(0.8 + 0.26 * len(block.values))
                _draw_bars(axes, block)
            case Intervals():
                figure.set_figheight(1.06 + 0.26 * len(block.values))
                _draw_intervals(axes, block)
            case Parity():
                axes.remove()
                _draw_parity(figure, block)
            case HeatMap():
                is_crowded = sum(len(label) + 2 for label in block.column_labels) > 40
                figure.set_size_inches(*_heat_map_size(block, is_crowded))
                _draw_heat_map(figure, axes, block, 90 if is_crowded else 0)
            case Graph():
                figure.set_layout_engine("none")
                matplotlib.rcParams["font.size"] = 9  # The size that the boxes are measured for.
                draw_graph(figure, axes, block, _shorten)
        if file_options["format"] == "png":
            file_options["dpi"] = min(150, _MAX_PIXELS / max(figure.get_size_inches()))
        content = io.BytesIO()
        box = "tight" if isinstance(block, Graph) else None  # Labels and the legend stand outside.
        figure.savefig(content, bbox_inches=box, **file_options)
    return content.getvalue()


def _escape_for_xml(value: Any) -> Any:
    """The value with each character that XML forbids spelt out, as in `\\x0b`, at any depth."""
    if isinstance(value, str):
        return _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], value)
    if isinstance(value, Mapping):
        return {
            _escape_for_xml(key): _escape_for_xml(v) if isinstance(v, Mapping) else v
            for key, v in value.items()
        }
    return [_escape_for_xml(item) for item in value] if isinstance(value, list | tuple) else value


def _draw_lines(axes: Axes, block: Lines) -> None:
    lines = [
        axes.plot(x, y, marker="o" if len(x) <= _MAX_MARKED_POINTS else "", ms=3)[0]
        for x, y in block.curves.values()
    ]
    if block.log_y and all(min(y, default=0) > 0 for _, y in block.curves.values()):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # The usual labels are mathtext, which is off.
        axes.yaxis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(1.5, 0.5)))
    if block.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(1, 0.4)))
    elif all(value % 1 == 0 for x, _ in block.curves.values() for value in x):  # Epochs or steps.
        axes.locator_params("x", integer=True)
    if block.diagonal:
        ends = min(min([*x, *y], default=0) for x, y in block.curves.values()), 1
        axes.plot(ends, ends, color="0.5", lw=1, zorder=1)
    axes.set(xlabel=block.x_label, ylabel=block.y_label)
    axes.grid(alpha=0.3)
    if len(lines) > 1 or block.diagonal:
        axes.legend(lines, list(block.curves), frameon=False)


class _PlainLogFormatter(LogFormatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def _draw_bars(axes: Axes, block: Bars) -> None:
    bars = axes.barh(range(len(block.values)), list(block.values.values()))
    axes.bar_label(bars, fmt=lambda value: str(Rounded(value)), padding=3)
    axes.set_yticks(range(len(block.values)), [_shorten(label) for label in block.values])
    axes.set(xlabel=block.axis_label, ylim=(len(block.values) - 0.4, -0.6))
    axes.use_sticky_edges = min(block.values.values(), default=0) >= 0  # Else labels need room on the left.
    axes.margins(x=0.25)
    axes.locator_params("x", nbins=4)


def _draw_intervals(axes: Axes, block: Intervals) -> None:
    values, lows, highs = np.array(list(block.values.values())).T
    axes.axvline(0, color="0.5", lw=1)
    axes.hlines(range(len(values)), lows, highs)
    axes.plot(values, range(len(values)), "o")
    axes.set_yticks(range(len(values)), [_shorten(label) for label in block.values])
    axes.set(xlabel=block.axis_label, ylim=(len(values) - 0.4, -0.6))
    axes.locator_params("x", nbins=5)


def _draw_parity(figure: Figure, block: Parity) -> None:
    count = len(block.panels)
    columns = max(count, 1) if count <= 6 else min(math.ceil(count / 2), 6)
    rows = math.ceil(count / columns)
    # From three panels on, the page gives the figure its whole width.
    width = 5.6 if count <= 2 else 11.2
    figure.set_size_inches(width, 0.6 + rows * min(width / columns, 2.8))
    colours: dict[str, str] = {}
    marks = {}
    for index, (name, series) in enumerate(block.panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for label, (observed, predicted) in series.items():
            colour = colours.setdefault(label, f"C{len(colours)}")
            x, y = (predicted, np.subtract(observed, predicted)) if block.residuals else (observed, predicted)
            (marks[label],) = axes.plot(
                x, y, "o", color=colour, ms=3 if len(x) > 100 else 5, mew=0, alpha=0.6
            )
        if block.residuals:
            axes.axhline(0, color="0.5", lw=1, zorder=1)
        else:
            ends = [*axes.get_xlim(), *axes.get_ylim()]
            limits = min(ends), max(ends)
            axes.plot(limits, limits, color="0.5", lw=1, zorder=1)
            axes.set(xlim=limits, ylim=limits, box_aspect=1)
        axes.set_title(_shorten(name, _MAX_TITLE_LENGTH if columns > 3 else _MAX_LABEL_LENGTH), fontsize=10)
        axes.locator_params(nbins=5 if block.residuals and columns <= 3 else 3)
        axes.tick_params(labelsize=9)
        if index % columns == 0:
            axes.set_ylabel("observed − predicted" if block.residuals else "predicted")
        if index + columns >= count:
            axes.set_xlabel("predicted" if block.residuals else "observed")
    figure.legend(
        marks.values(), list(marks), loc="outside lower center", ncols=4, frameon=False, markerscale=2
    )


def _heat_map_size(block: HeatMap, is_crowded: bool) -> tuple[float, float]:
    """In inches. A few rows need less height, unless the columns' labels stand upright."""
    rows, longest = len(block.row_labels), max(len(_shorten(label)) for label in block.row_labels)
    side = max(4.4, 0.115 * min(rows, _MAX_LABELS) + 0.06 * longest + 0.5)
    height = side if is_crowded else min(side, 1.8 + 0.4 * rows)
    is_square = rows == len(block.column_labels)
    return min(side + 1.1, height + 0.08 * longest + 0.7) if is_square else side + 1.1, height


def _draw_heat_map(figure: Figure, axes: Axes, block: HeatMap, rotation: int) -> None:
    values = np.asarray(block.values, dtype=float)
    limit = np.nanmax(np.abs(values), initial=0) or 1.0
    colours, lowest = ("RdBu_r", -limit) if (values < 0).any() else ("Reds", 0.0)
    axes.set_facecolor("0.88")  # It shows through the empty cells.
    aspect: Any = "equal" if len(values) == len(values.T) else "auto"
    figure.colorbar(
        axes.imshow(values, colours, vmin=lowest, vmax=limit, interpolation="none", aspect=aspect)
    )
    are_counts = bool((values % 1 == 0).all()) and limit < 1e6
    fits = values.size <= _MAX_PRINTED_CELLS and len(values.T) <= _MAX_PRINTED_COLUMNS
    if fits or (are_counts and max(values.shape) <= _MAX_PRINTED_COUNTS):
        for row, column in np.argwhere(~np.isnan(values) if fits else values):
            value = values[row, column]
            shade = "white" if abs(value) > 0.6 * limit else "black"
            text = f"{value:.0f}" if are_counts else str(Rounded(value, limit / 10))
            axes.text(
                column,
                row,
                text,
                ha="center",
                va="center",
                color=shade,
                fontsize=9 if max(values.shape) <= 12 else 6,
            )
    if block.marked:
        square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (0.46 if len(values) < _MAX_LABELS else 0.7)
        frames = np.array(block.marked)[:, None, ::-1] + square
        width = 1.5 if len(values) < _MAX_LABELS else 0.5
        axes.add_collection(PolyCollection(frames, facecolors="none", edgecolors="black", lw=width), False)
    axes.set(xlabel=block.column_title, ylabel=block.row_title)
    _label_axis(axes.xaxis, block.column_labels, rotation)
    _label_axis(axes.yaxis, block.row_labels, rotation=0)


def _label_axis(axis: Axis, labels: Sequence[str], rotation: int) -> None:
    positions = range(0, len(labels), math.ceil(len(labels) / _MAX_LABELS))
    size = 9 if len(labels) <= _MAX_LABELS / 2 else 7
    axis.set_ticks(positions, [_shorten(labels[i]) for i in positions], rotation=rotation, fontsize=size)


def _shorten(label: str, length: int = _MAX_LABEL_LENGTH) -> str:
    return label if len(label) <= length else label[: length - 1] + "…"
