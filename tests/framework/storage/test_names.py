"""Names that mean something to Hydra, to a spreadsheet or in XML."""

from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernwerk import write_csv
from kernwerk.report import Bars, HeatMap, Intervals, Lines, to_svg


@pytest.mark.slow
def test_a_run_on_a_column_named_like_an_interpolation_reruns_and_resumes(kernwerk, table):
    table[0].rename(columns={"y": "${seed}", "kind": "a${"}).to_csv("t.csv", index=False)
    data = [r"data.target='\${seed}'", r"data.drop='a\${'"]
    first = kernwerk("data=table data.path=t.csv model=linear solver=least_squares", data, out="a").metrics
    assert kernwerk(f"-cp {Path('a').resolve()}").metrics == first
    assert kernwerk(f"-cp {Path('a').resolve()} resume=true", out="a").metrics == first


@given(st.text('=+-@ \t\r\na1,"', min_size=1))
def test_no_cell_or_heading_of_a_csv_file_starts_a_formula(text):
    write_csv(pd.DataFrame({text: [text], "number": [-1.5]}), "safe.csv")
    rows = pd.read_csv("safe.csv", header=None, dtype=str, keep_default_na=False).to_numpy().tolist()
    assert [row[1] for row in rows] == ["number", "-1.5"]
    for cell, _ in rows:
        assert cell.removeprefix("'") == text
        assert not cell.startswith(("=", "+", "-", "@", "\t", "\r")) or float(cell.replace(",", ".")) < 0


ODD = "a\x0b\udc80"


@pytest.mark.parametrize(
    "block",
    [
        Lines(ODD, ODD, ODD, {ODD: ([0], [1]), "b": ([0], [2])}),
        Bars(ODD, ODD, {ODD: 1}),
        Intervals(ODD, ODD, {ODD: (1, 0, 2)}),
        HeatMap(ODD, [ODD], [ODD], [[1]], ODD, ODD),
    ],
)
def test_a_plot_is_well_formed_whatever_its_labels(block):
    assert r"a\x0b\udc80" in {element.text for element in ElementTree.fromstring(to_svg(block)).iter()}
