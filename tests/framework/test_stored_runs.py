"""Run folders that an earlier release wrote, with the scores that it gave. Never make them anew."""

from pathlib import Path

import numpy as np
import pytest

from kernwerk import load, read_table

FORMAT_1 = Path(__file__).parents[1] / "stored/format_1"


@pytest.mark.parametrize("name", ["mlp", "exact", "low_rank", "gradient"])
def test_format_1_still_predicts_the_same(name):
    scores = load(FORMAT_1 / name).scores(read_table(FORMAT_1 / "table.csv"))
    np.testing.assert_allclose(scores, np.loadtxt(FORMAT_1 / name / "scores.txt", ndmin=2), atol=1e-4)


FORMAT_2 = FORMAT_1.with_name("format_2")


@pytest.mark.parametrize("name", ["hsic", "classes", "trees"])
def test_format_2_still_predicts_the_same_from_raw_rows(name):
    model, rows = load(FORMAT_2 / name), read_table(FORMAT_2 / "table.csv")
    found = model.probabilities(rows) if model.shape.classification else model.scores(rows)
    np.testing.assert_allclose(
        found, np.loadtxt(FORMAT_2 / name / "scores.txt", ndmin=2), rtol=1e-4, atol=1e-5
    )
    assert model.outside_range(rows.assign(orders=1000))["orders"].all()
