"""Runs the README's three examples, and draws their pictures:  .venv/bin/python scripts/readme_figures.py"""

import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from kernwerk._cli import main
from kernwerk.report import Bars, Intervals, to_svg
from pages import DOCS

README = DOCS.parent / "README.md"


def save(name: str, block: Bars | Intervals) -> None:
    (DOCS / f"figures/{name}.svg").write_text(to_svg(block), "utf-8")


def draw() -> None:
    text = README.read_text(encoding="utf-8")
    with TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(README.parent / "examples/tables", "examples/tables")
        for line in re.findall(r"^kernwerk (.*)", text, re.MULTILINE):
            if code := main(shlex.split(line)):
                raise SystemExit(code)
        means = pd.read_csv("runs/power/comparison.csv").query("scope == 'mean'").set_index("method")
        shutil.copy(Path("runs/graph/graph.svg"), DOCS / "figures/example-graph.svg")
    percent = 100 * means.filter(like="difference")[1:] / means["error"].iloc[0]
    label = "error in a held-out season against mse, in %; left is better"
    save("example-compare", Intervals("Compare", label, {k: tuple(v) for k, v in percent.iterrows()}))
    names: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[-1], names)
    weights = pd.Series(names["model"].kernel_weights_, names["model"].kernel_names_).nlargest(5)
    save("example-kernels", Bars("Kernels", "weight", weights[weights > 0].round(3).to_dict()))


if __name__ == "__main__":
    draw()
