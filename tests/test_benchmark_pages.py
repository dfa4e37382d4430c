"""How the benchmarks write their tables and figures into the Markdown files."""

import re
from collections import Counter

import pytest

from benchmark import FILES
from kernwerk.report import Bars
from pages import SCRIPTS, Page


def test_a_block_and_its_figure_go_to_the_file_that_has_the_markers(tmp_path):
    (tmp_path / "inner").mkdir()
    first, second = tmp_path / "first.md", tmp_path / "inner/second.md"
    first.write_text("<!-- time -->\nkept\n<!-- /time -->\n")
    second.write_text("before\n<!-- times -->\nold\n<!-- /times -->\nafter\n")
    page = Page(first, second)
    page.put("times", r"a\|b " + page.figure("plot", Bars("Plot", "seconds", {"a": 1.0})))
    assert (
        second.read_text()
        == "before\n<!-- times -->\na\\|b ![Plot](figures/plot.svg)\n<!-- /times -->\nafter\n"
    )
    assert "kept" in first.read_text()
    assert [*tmp_path.rglob("*.svg")] == [tmp_path / "inner/figures/plot.svg"]

    for files, name in ((page.files, "absent"), ((first, first), "time")):
        with pytest.raises(SystemExit, match=f"one pair of <!-- {name} -->"):
            Page(*files).put(name, "new")


def test_every_table_of_the_benchmarks_has_one_place():
    places = Counter(re.findall(r"<!-- /(\S+) -->", "".join(file.read_text("utf-8") for file in FILES)))
    code = "".join(file.read_text("utf-8") for file in SCRIPTS.glob("benchmarks/**/*.py"))
    names = set(re.findall(r'page\.put\(\s*"(\S+)"', code))
    assert "survey" in names
    assert [name for name in names | set(places) if places[name] != 1] == []
