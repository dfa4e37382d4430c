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
