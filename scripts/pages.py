"""Puts measured tables and figures into the manual, between a pair of comments that name them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernwerk.report import Bars, Graph, HeatMap, Intervals, Lines, to_svg

DOCS = Path(__file__).resolve().parents[1] / "docs"


@dataclass(frozen=True)
class Page:
    """With no `path`, as in a quick run, results are only printed."""

    path: Path | None

    def put(self, name: str, text: str) -> None:
        """Replace what stands between <!-- NAME --> and <!-- /NAME -->."""
        print(f"\n## {name}\n\n{text}", flush=True)
        if self.path is None:
            return
        pattern = f"(<!-- {name} -->\n).*?(<!-- /{name} -->)"
        old = self.path.read_text(encoding="utf-8")
        new, count = re.subn(pattern, lambda found: f"{found[1]}{text}\n{found[2]}", old, flags=re.DOTALL)
        if count != 1:
            raise SystemExit(f"{self.path} must have one pair of <!-- {name} --> and <!-- /{name} -->.")
        self.path.write_text(new, encoding="utf-8")

    def figure(self, name: str, block: Lines | Bars | Intervals | HeatMap | Graph) -> str:
        """Store figures/NAME.svg beside the page, and return the Markdown that shows it."""
        drawing = to_svg(block)
        if self.path is not None:
            (self.path.parent / "figures").mkdir(exist_ok=True)
            (self.path.parent / f"figures/{name}.svg").write_text(drawing, encoding="utf-8")
        return f"![{block.title}](figures/{name}.svg)"


def table(columns: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """Markdown, with floats to three digits. The first column stands left, and the others right."""
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *([*map(_cell, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
