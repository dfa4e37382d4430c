"""Fitted objects that a release pickled, with what they gave then. Never make the file anew."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from kernwerk import read_table

STORED = Path(__file__).parent / "stored/format_2"
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture
def objects():
    return pickle.loads((STORED / "objects.pickle").read_bytes())


@pytest.mark.parametrize("name", ["exact", "low_rank", "classifier"])
def test_an_estimator_predicts_the_same(objects, name):
    estimator, x, expected = objects["estimators"][name]
    np.testing.assert_allclose(estimator.predict(x), expected, atol=1e-9)


@pytest.mark.parametrize("name", ["hsic", "classes", "trees"])
def test_a_predictor_scores_the_same(objects, name):
    predictor, expected = objects["predictors"][name]
    np.testing.assert_allclose(predictor.scores(read_table(STORED / "table.csv")[:5]), expected, atol=1e-5)


def test_a_loss_keeps_its_bandwidths(objects):
    loss, x, y, expected = objects["loss"]
    assert loss(0 * y, y, x).item() == pytest.approx(expected, rel=1e-9)
