"""The blocks that a report is made of, and their plots."""

from kernwerk.report._blocks import (
    Bars,
    Block,
    Graph,
    HeatMap,
    Intervals,
    Lines,
    Note,
    Parity,
    Table,
    format_number,
)

__all__ = [
    "Bars",
    "Block",
    "Graph",
    "HeatMap",
    "Intervals",
    "Lines",
    "Note",
    "Parity",
    "Table",
    "format_number",
    "to_svg",
]


def to_svg(block: Lines | Bars | Intervals | Parity | HeatMap | Graph) -> str:
    """Draw a plot as it appears in a report, and return the text of its `<svg>` element."""
    from kernwerk.report._plots import svg  # matplotlib takes a second to import.

    return svg(block)
