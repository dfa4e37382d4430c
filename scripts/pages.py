"""Puts measured tables and figures into Markdown files, between a pair of comments that name them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernwerk.report import Bars, Graph, HeatMap, Intervals, Lines, to_svg

SCRIPTS = Path(__file__).resolve().parent
DOCS = SCRIPTS.parent / "docs"


class Page:
    """The files that hold a script's results. With none, as in a quick run, results are only printed."""

    def __init__(self, *files: Path) -> None:
        self.files = files
        self._drawings: dict[str, str] = {}

    def put(self, name: str, text: str) -> None:
        """Replace what stands between <!-- NAME --> and <!-- /NAME -->, in the file that has them."""
        print(f"\n## {name}\n\n{text}", flush=True)
        if not self.files:
            return
        block = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
        places = [file for file in self.files for _ in block.findall(file.read_text("utf-8"))]
        if len(places) != 1:
            files = ", ".join(map(str, self.files))
            raise SystemExit(f"Put one pair of <!-- {name} --> and <!-- /{name} --> into one of {files}.")
        [file] = places
        file.write_text(block.sub(lambda _: f"{text}\n", file.read_text("utf-8")), "utf-8")
        for link, drawing in self._drawings.items():
            if f"({link})" in text:
                (file.parent / "figures").mkdir(exist_ok=True)
                (file.parent / link).write_text(drawing, "utf-8")

    def figure(self, name: str, block: Lines | Bars | Intervals | HeatMap | Graph) -> str:
        """Markdown that shows figures/NAME.svg, which `put` stores beside the file that gets it."""
        link = f"figures/{name}.svg"
        self._drawings[link] = to_svg(block)
        return f"![{block.title}]({link})"


def table(columns: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """Markdown, with floats to three digits. The first column stands left, and the others right."""
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *([*map(_cell, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
