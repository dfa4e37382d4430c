"""The blocks that a report is made of. They are plain data, and their text is never read as HTML."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Note:
    """A paragraph.

    Attributes:
        text: Plain text. A command, a call or a `key=value` between backticks is shown as code.
        has_rows: It may quote single rows of the data, so a logger gets it only on request.
        title: A heading above it.
    """

    text: str
    has_rows: bool = False
    title: str = ""


@dataclass(frozen=True)
class Table:
    """A table.

    Attributes:
        title: The heading.
        columns: The column names.
        rows: For each row, a cell for each column. None is an empty cell. A float is shown with four
            significant digits, unless it is `Rounded`.
        has_rows: It may show single rows of the data, so a logger gets it only on request.
        marked: The indices of the rows that the page highlights.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    has_rows: bool = False
    marked: Sequence[int] = ()


@dataclass(frozen=True)
class Lines:
    """A line plot.

    Attributes:
        title: The heading.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        curves: For each curve's name, its x values and its y values.
        log_y: Use a logarithmic y axis, provided that all y values are positive.
        log_x: Use a logarithmic x axis.
        diagonal: Also draw the line on which x and y are equal, up to 1, as a calibration plot has.
    """

    title: str
    x_label: str
    y_label: str
    curves: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    log_y: bool = False
    log_x: bool = False
    diagonal: bool = False


@dataclass(frozen=True)
class Bars:
    """A horizontal bar chart.

    Attributes:
        title: The heading.
        axis_label: The label of the value axis.
        values: For each bar's name, its value.
    """

    title: str
    axis_label: str
    values: Mapping[str, float]


@dataclass(frozen=True)
class Intervals:
    """Estimates with intervals, drawn against a line at zero.

    Attributes:
        title: The heading.
        axis_label: The label of the value axis.
        values: For each name, the estimate, the lower end and the upper end.
    """

    title: str
    axis_label: str
    values: Mapping[str, tuple[float, float, float]]


@dataclass(frozen=True)
class Parity:
    """Scatter plots of predicted against observed values, each with the diagonal on which they are equal.

    Its points are single rows of the data, so a logger gets it only on request.

    Attributes:
        title: The heading.
        panels: For each panel's name, its series; for each series' name, the observed and the predicted
            values.
        residuals: Draw the observed less the predicted values against the predicted ones, with a line at 0.
    """

    title: str
    panels: Mapping[str, Mapping[str, tuple[Sequence[float], Sequence[float]]]]
    residuals: bool = False


@dataclass(frozen=True)
class HeatMap:
    """A matrix as a heat map.

    Attributes:
        title: The heading.
        row_labels: A label for each row.
        column_labels: A label for each column.
        values: The matrix, (rows, columns). A cell that is NaN is left empty.
        row_title: The label of the vertical axis.
        column_title: The label of the horizontal axis.
        marked: The row and the column of each cell that gets a frame.
    """

    title: str
    row_labels: Sequence[str]
    column_labels: Sequence[str]
    values: Sequence[Sequence[float]]
    row_title: str = ""
    column_title: str = ""
    marked: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Graph:
    """A directed graph, drawn in layers from left to right, or on a circle if it is dense.

    Attributes:
        title: The heading.
        nodes: The nodes' names.
        edges: For each edge, its source, its destination and a weight that sets its thickness.
        signs: Empty, or for each edge 1, −1, or 0 if it is not monotone.
        lags: Empty, or for each edge its delay in steps.
        links: Pairs that are linked within one step, with weights. They are drawn dashed, without a head.
    """

    title: str
    nodes: Sequence[str]
    edges: Sequence[tuple[str, str, float]]
    signs: Sequence[int] = ()
    lags: Sequence[int] = ()
    links: Sequence[tuple[str, str, float]] = ()


Block = Note | Table | Lines | Bars | Intervals | Parity | HeatMap | Graph
"""Any block of a report."""


def format_number(value: float) -> str:
    """Write a number as tables do: four significant digits, and no exponent from 10,000 to a billion.

    Examples:
        >>> format_number(2 / 3), format_number(9999.7), format_number(34410.2)
        ('0.6667', '10000', '34410')
    """
    return f"{value:.0f}" if 9999.5 <= abs(value) < 1e9 else f"{value:.4g}"


class Rounded(float):
    """A float that is shown with only the digits that mean something. Loggers still get its whole value.

    Args:
        value: The number.
        error: Its standard error or margin. The number ends at the error's first digit, or at the second if
            the first is 1 or 2. By default it has three significant digits.
        form: A format, such as ".0%", to use instead.

    Examples:
        >>> print(Rounded(0.8111, 0.041), Rounded(1.097, 0.022), Rounded(0.3), Rounded(0.8815, form=".0%"))
        0.81 1.097 0.300 88%
    """

    _text: str

    def __new__(cls, value: float, error: float | None = None, form: str | None = None) -> Self:
        self = super().__new__(cls, value)
        self._text = format(value, form or _choose_format(value, error))
        return self

    def __str__(self) -> str:
        return self._text


def _choose_format(value: float, error: float | None) -> str:
    if not math.isfinite(value):
        return "g"
    step = error / 3 if error and math.isfinite(error) else abs(value) / 100 or 1
    last = math.floor(math.log10(max(step, abs(value) / 1e6)))  # A smaller error is only rounding.
    if last >= -6 and abs(value) < 1e9:
        return f"z.{max(-last, 0)}f"
    return f".{max(math.floor(math.log10(abs(value))) - last, 0)}e" if value else "z.0f"


def format_cell(value: str | float | None) -> str:
    if isinstance(value, float) and not isinstance(value, Rounded):
        return format_number(value)
    return "" if value is None else str(value)
