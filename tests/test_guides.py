"""The conclusions that the README and the guides draw from their examples."""

import shutil

import pytest

import figures
from pages import DOCS

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undrawn")]


@pytest.fixture
def docs(tmp_path):
    return shutil.copytree(DOCS, tmp_path / "docs")


def test_the_readmes_boosting_wins_only_under_random_cross_validation(docs):
    errors = figures.readme(docs)
    ratios = errors.loc["boosting"] / errors.loc["ridge"]
    assert ratios[figures.RANDOM] < 1
    assert ratios[figures.SHIFTED] > 2


def test_hsic_improves_on_its_warm_start_under_outliers(docs):
    errors = figures.hsic(docs)
    assert errors[-1] < errors[99] / 3


def test_random_cross_validation_picks_the_wrong_calibration_of_the_gas_sensor(docs, real_data):
    real_data("wild/AirQualityUCI.csv")
    fewer = "model=linear", "losses=[]", "baselines=[ridge,boosting]", "stack=false"
    errors = figures.air(docs, *fewer, "seeds=1", "max_rows=1000", "trainer.max_steps=3").loc[
        ["ridge", "boosting"]
    ]
    assert errors.idxmin().tolist() == ["boosting", "ridge"]


def test_the_concrete_needs_just_under_195_kg_of_water(docs, real_data):
    real_data("multi_output/slump.csv.gz")
    chance = figures.concrete(docs)
    assert chance.idxmax() in (190, 195)
    assert 0.75 < chance.max() < 0.93


def test_three_edges_lead_the_us_economy(docs, real_data):
    real_data("wild/fred_md_current.csv")
    edges = figures.fred(docs)
    signs = edges.set_index(["cause", "effect"])["sign"].to_dict()
    assert signs == {("PAYEMS", "UNRATE"): -1, ("OILPRICEx", "CPIAUCSL"): 1, ("FEDFUNDS", "M2SL"): -1}
    assert edges["gain"].between(0, 0.1).all()
