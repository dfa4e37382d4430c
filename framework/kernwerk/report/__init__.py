"""The blocks that a report is made of, and their plots."""

import re
from collections.abc import Sequence
from importlib.resources import files

from kernwerk.report._blocks import (
    Bars,
    Block,
    Graph,
    HeatMap,
    Intervals,
    Lines,
    Note,
    Parity,
    Rounded,
    Table,
    format_cell,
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
    "Rounded",
    "Table",
    "format_number",
    "to_html",
    "to_svg",
]

# Narrow, so that a user's column or label keeps its backticks.
_CODE = re.compile(r"(?<!\S)`((?:kernwerk |[\w.]+[=(])[^`]*)`")


def to_svg(block: Lines | Bars | Intervals | Parity | HeatMap | Graph) -> str:
    """Draw a plot as it appears in a report, and return the text of its `<svg>` element."""
    from kernwerk.report._plots import svg  # matplotlib takes a second to import.

    return svg(block)


def to_html(title: str, blocks: Sequence[Block], warnings: Sequence[str] = (), config: str = "") -> str:
    """Lay out a report as one page that works offline, and return its text.

    Args:
        title: The heading.
        blocks: The content, in order.
        warnings: Sentences that are marked, above the content.
        config: The settings as text, which are folded away below it.
    """
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(
        cell=format_cell,
        svg=to_svg,
        kind=lambda block: type(block).__name__,
        split_code=_CODE.split,
        text_columns=lambda table: {
            index for row in table.rows for index, value in enumerate(row) if isinstance(value, str)
        },
        points_wide=lambda svg: float(found[1]) if (found := re.search(r'width="([\d.]+)pt"', svg)) else 0,
    )
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(title=title, blocks=blocks, warnings=warnings, config=config)
