"""The blocks that a report is made of, and their figures."""

from kernwerk.report._blocks import Bars, Block, Graph, HeatMap, Intervals, Lines, Note, Table

__all__ = ["Bars", "Block", "Graph", "HeatMap", "Intervals", "Lines", "Note", "Table", "to_svg"]


def to_svg(block: Lines | Bars | Intervals | HeatMap | Graph) -> str:
    """The block's figure, as in a report."""
    from kernwerk.report._plots import svg

    return svg(block)
