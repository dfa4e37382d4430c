"""The quick mode of each reproduction of the HSIC paper."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, Ridge

from kernwerk_plugins.datasets import Bike, Synthetic
from pages import SCRIPTS, Page
from reproductions import bike, mnist, synthetic


@pytest.fixture
def page(tmp_path):
    """A copy of the page, so that a table without a place in it fails the test."""
    return Page(shutil.copyfile(SCRIPTS / "reproductions/hsic.md", tmp_path / "page.md"))


def arrays(split):
    return split.inputs.numpy().copy(), split.targets.numpy()[:, 0]


@pytest.mark.slow
def test_hsic_beats_ridge_under_skewed_noise_and_is_not_fitted_twice(page, tmp_path, monkeypatch):
    scores = synthetic.run(page, tmp_path / "work", quick=True)
    by_method = scores.droplevel(["noise", "n", "seed"])
    ridge = by_method.loc["Ridge, wide grid"]
    assert (by_method.loc["HSIC", ["source", "target"]] < ridge[["source", "target"]]).all()

    data = Synthetic("exponential", 1024).load(0)
    (x, y), (target_x, target_y) = arrays(data.train), arrays(data.target)
    peer = Ridge(ridge["penalty"]).fit(x / x.std(0), y)
    assert ridge["target"] == pytest.approx(
        np.mean((peer.predict(target_x / x.std(0)) - target_y) ** 2), 1e-4
    )

    monkeypatch.delattr(synthetic, "fit")
    pd.testing.assert_frame_equal(synthetic._measure(tmp_path / "work", quick=True), scores)


@pytest.mark.slow
def test_a_bike_fold_matches_the_paper_and_a_peer(page, tmp_path, real_data):
    real_data("bike/hour.csv")
    variance = bike.run(page, tmp_path / "work", quick=True)["target/residual_variance"].xs(
        (1, 4, 0), level=[1, 2, 3]
    )
    for method in ("OLS", "HSIC"):
        assert variance[method] == pytest.approx(bike.PAPER.loc[(1, 4), method], abs=0.06)

    data = Bike(1, 4, holdout=0.2, grouped=True).load(0)
    (x, y), (target_x, target_y) = arrays(data.train), arrays(data.target)
    # With γ=0 each season has an intercept of its own.
    within = LinearRegression().fit(np.c_[x, np.eye(3)[data.train.groups]], y).coef_[:4]
    assert variance["Anchor, γ=0"] == pytest.approx(np.var(target_y - target_x @ within), 1e-4)
    target_x[:, 0] = LinearRegression().fit(x[:, 2:], x[:, 0]).predict(target_x[:, 2:])
    residuals = target_y - LinearRegression().fit(x, y).predict(target_x)
    assert variance["Surgery"] == pytest.approx(residuals.var(), 1e-4)


def test_bike_rows_have_their_season_as_a_group_only_on_request(real_data):
    hours = pd.read_csv(real_data("bike/hour.csv")).query("yr == 1 and season != 2")
    assert Bike(2, 2, grouped=True).load(0).train.groups.tolist() == [*hours.season.map({1: 0, 3: 1, 4: 2})]
    assert Bike(2, 2).load(0).train.groups is None


@pytest.mark.slow
def test_every_loss_learns_upright_digits_and_suffers_on_rotated_ones(page, tmp_path, real_data):
    real_data("MNIST/raw")
    scores = mnist.run(page, tmp_path / "work", quick=True)
    assert len(scores) == 3
    assert (scores["source/accuracy"] > 75).all()
    assert (scores["source/accuracy"] - scores["target/accuracy"]).between(10, 35).all()
    assert f"| {scores['target/accuracy'].iloc[-1]:.1f} |" in page.files[0].read_text(encoding="utf-8")
