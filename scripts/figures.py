"""Runs the examples of the README and the guides, and redraws their pictures and printed results.

Public data is read from the folder that KERNWERK_DATA names. The prose around each picture draws a
conclusion from it, so read that again afterwards.

.venv/bin/python scripts/figures.py [EXAMPLE ...]
"""

import argparse
import io
import os
import re
import shlex
import shutil
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from kernwerk.__main__ import main as kernwerk
from kernwerk.report import Bars, Lines, to_svg
from pages import DOCS, Page, table

RANDOM, SHIFTED = "random cross-validation", "a held-out season"
IMPORTANCE = "share of the output's variance in which the column takes part"


def run_section(page: Path, heading: str, *overrides: str) -> tuple[dict[str, Any], str]:
    """Run the code under a heading. Return the names that it defines, and what it prints."""
    [section] = [part for part in page.read_text("utf-8").split("\n## ") if part.startswith(heading)]
    shutil.copytree(DOCS.parent / "examples/tables", "examples/tables", dirs_exist_ok=True)
    names: dict[str, Any] = {}
    with redirect_stdout(io.StringIO()) as printed:
        for language, code in re.findall(r"```(py|python|bash)\n(.*?)```", section, re.DOTALL):
            if language != "bash":
                exec(code, names)
            for command in re.findall(r"^kernwerk (.*)", code.replace("\\\n", ""), re.MULTILINE):
                if status := kernwerk([*shlex.split(command), *overrides]):
                    raise SystemExit(status)
    return names, printed.getvalue()


def public_file(name: str) -> Path:
    path = Path(os.environ.get("KERNWERK_DATA", ""), name)
    if not path.exists():
        raise SystemExit(
            f"{name} is not in the folder that KERNWERK_DATA names. Its guide says where to get it."
        )
    return path


def save(docs: Path, name: str, block: Bars | Lines) -> None:
    (docs / f"figures/{name}.svg").write_text(to_svg(block), "utf-8")


def save_bars(docs: Path, name: str, values: pd.DataFrame, axis_label: str) -> None:
    """Draw a group of bars for each row, which the plots of a report cannot."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9}):
        figure = Figure(figsize=(5.6, 1 + 0.12 * values.size), layout="constrained")
        axes = values.plot.barh(ax=figure.subplots(), width=0.8, legend=False)
        axes.set(xlabel=axis_label, ylabel="")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=values.shape[1], frameon=False)
        with (docs / f"figures/{name}.svg").open("wb") as file:
            figure.savefig(file, format="svg", metadata={"Creator": None, "Date": None})


def errors_of(run: str) -> pd.DataFrame:
    means = pd.read_csv(f"{run}/comparison.csv", index_col="method").query("scope == 'mean'")
    return pd.DataFrame({RANDOM: means["random_cv_error"], SHIFTED: means["error"]})


def readme(docs: Path) -> pd.DataFrame:
    page = DOCS.parent / "README.md"
    names, _ = run_section(page, "Which inputs")
    importances = names["model"].column_importances().add_prefix("output ")
    save_bars(docs, "example-importances", importances, IMPORTANCE)
    run_section(page, "Which series")
    shutil.copy("runs/graph/graph.svg", docs / "figures/example-graph.svg")
    run_section(page, "Will my model", "trainer.devices=1")
    errors = errors_of("runs/sensor").loc[["ridge", "boosting"]]
    save_bars(docs, "example-compare", errors, "mean squared error")
    return errors


def hsic(docs: Path) -> list[float]:
    errors = run_section(docs / "hsic.md", "Train with")[0]["errors"]
    curves = {"squared error": (range(100), errors[:100]), "HSIC": (range(99, 200), errors[99:])}
    save(docs, "hsic-loss", Lines("Training", "step", "distance from the true weights", curves, log_y=True))
    return errors


def air(docs: Path, *overrides: str) -> pd.DataFrame:
    page = docs / "covariate-shift.md"
    shutil.copy(public_file("wild/AirQualityUCI.csv"), ".")
    _, printed = run_section(page, "Example", "trainer.devices=1", *overrides)
    verdict = re.split(r"\n\s*\n", printed.partition("Run folder")[0].strip())[-1]
    Page(page).put("air-verdict", f"```text\n{verdict}\n```")
    coverage = 100 * pd.read_csv("runs/air/coverage.csv", index_col="group")["coverage"]
    save(
        docs,
        "air-coverage",
        Bars("Coverage", "% of the targets inside 90% intervals", coverage.to_dict()),
    )
    errors = errors_of("runs/air")
    save_bars(docs, "air-errors", errors, "mean squared error")
    return errors


def concrete(docs: Path) -> pd.Series:
    page = docs / "matrix-kernels.md"
    # This copy has the rows and columns of UCI's file, but for the mixes' numbers.
    pd.read_csv(public_file("multi_output/slump.csv.gz")).to_csv("slump_test.data")
    names, printed = run_section(page, "Example")
    Page(page).put("concrete-scores", f"```text\n{printed}```")
    save_bars(docs, "concrete-importances", names["importances"], IMPORTANCE)
    water = names["candidates"]["water"].tolist()
    chances = {
        "slump": (names["slump"] >= 15).mean(axis=0),
        "strength": (names["strength"] >= 40).mean(axis=0),
        "both": names["chance"],
    }
    curves = {name: (water, chance.tolist()) for name, chance in chances.items()}
    save(docs, "concrete-water", Lines("Water", "water, kg/m³", "chance of meeting the requirement", curves))
    return pd.Series(names["chance"], water)


def fred(docs: Path) -> pd.DataFrame:
    page = docs / "granger.md"
    shutil.copy(public_file("wild/fred_md_current.csv"), "current.csv")
    run_section(page, "Example")
    shutil.copy("runs/fred/graph.svg", docs / "figures/fred-graph.svg")
    edges = pd.read_csv("runs/fred/edges.csv").query("selected")
    columns = ["cause", "effect", "lag", "slope", "slope_low", "slope_high", "gain"]
    Page(page).put("fred-edges", table(columns, edges[columns].itertuples(index=False)))
    return edges


EXAMPLES = {example.__name__: example for example in (readme, hsic, air, concrete, fred)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("examples", nargs="*", metavar="EXAMPLE", help=f"any of {', '.join(EXAMPLES)}")
    chosen = parser.parse_args().examples
    if unknown := set(chosen) - set(EXAMPLES):
        parser.error(f"there is no example {unknown.pop()!r}; choose from {', '.join(EXAMPLES)}")
    os.environ["KERNWERK_DATA"] = os.path.abspath(os.environ.get("KERNWERK_DATA", ""))
    for name in chosen or EXAMPLES:
        with TemporaryDirectory() as folder, chdir(folder):
            EXAMPLES[name](DOCS)


if __name__ == "__main__":
    main()
