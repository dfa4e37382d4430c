"""A comparison that b17f77e began, and the table that it gave when left to finish. Never make them anew.

The table has dates, a rare category, row numbers, a mistyped target and sixteen groups, which are all
treated in another way today.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from kernwerk import load

STORED, STORED_FITS = Path(__file__).parents[2] / "stored/format_3_comparison", 24
COMMAND = (STORED / "command.txt").read_text()


@pytest.fixture(autouse=True)
def stored_folder(kernwerk):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


@pytest.mark.slow
@pytest.mark.skipif(
    torch.__version__ < "2.14" or pd.__version__ < "3",
    reason="older ones train a network to other numbers, and hash the dates in another unit",
)
def test_it_keeps_its_fits_its_split_and_its_encoding_even_if_cut_short_again(kernwerk, count_fits):
    with count_fits(stop=7) as first:
        assert kernwerk(COMMAND, "resume=true", out="cut").code != 0
    with count_fits() as second:
        finished = kernwerk(COMMAND, "resume=true", out="cut")
    # Each attempt begins with a fit of one step, which only checks the settings.
    assert len(first) + len(second) - 2 == finished.metrics["compare/fits"] - STORED_FITS
    # The kernel baseline now has centroids, and the stack drops idle members.
    found, expected = (
        pd.read_csv(file).query("method not in ['kernel', 'stack']")
        for file in ("cut/comparison.csv", "uninterrupted.csv")
    )
    pd.testing.assert_frame_equal(found.drop(columns="seeds"), expected, rtol=1e-6)
    assert {"row", "kind=yew"} <= {*load("cut").encoding.names}
    assert "cv: format_3" in Path("cut/config.yaml").read_text()


@pytest.mark.slow
def test_with_other_rows_it_starts_anew_under_the_present_defaults(kernwerk):
    pd.read_csv("table.csv")[:-1].to_csv("table.csv", index=False)
    command = f"{COMMAND.replace('[hsic]', '[]')} baselines=[]"
    finished = kernwerk(command, "resume=true", out="cut")
    assert "used other rows or settings" in finished.err
    assert finished.metrics == kernwerk(command).metrics
