import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import KernwerkWarning, hookimpl, load, register
from kernwerk.testing import check
from kernwerk_plugins.matrix_kernel import MatrixValuedKernel, VectorFieldRegressor
from reference.fields import eddies, jacobians, observed, relative_curl, relative_divergence, short_tracks

TABLE = "data=table data.path=t.csv data.target=[u,v] model=vector_field"
FIELD = f"{TABLE} solver=vector_field data.holdout=0"


@pytest.fixture
def flow():
    """Columns and targets with unequal spreads, so that standardising each would give the flow sources."""
    x = observed(eddies, 80)[0] * [1, 0.3]
    y = eddies(x) + [5, 0] + 0.05 * np.random.default_rng(1).normal(size=x.shape)
    x = 100 + 10 * x
    pd.DataFrame(np.c_[x, y], columns=[*"xyuv"]).to_csv("t.csv", index=False)
    return x, y


def predicting(folder):
    predictor = load(folder)
    return lambda x: np.asarray(predictor.predict(pd.DataFrame(x, columns=[*"xy"])))


@pytest.mark.parametrize(
    ("route", "precision", "step", "limit"),
    [("exact", 64, 1e-3, 1e-6), pytest.param("low_rank", 32, 0.1, 1e-3, marks=pytest.mark.slow)],
)
def test_a_run_has_no_divergence_in_the_tables_units(route, precision, step, limit, kernwerk, flow):
    x, y = flow
    command = FIELD, f"model.kind=divergence_free solver.route={route} trainer.precision={precision}"
    finished = kernwerk(*command, out="run")
    found = jacobians(predicting(finished.folder), x, step)
    assert relative_divergence(found) < limit
    assert relative_curl(found) > 0.1

    peer = VectorFieldRegressor("divergence_free", route=route).fit(x, y)
    assert finished.metrics["solver/bandwidth/divergence_free"] == pytest.approx(peer.bandwidths_[1])
    np.testing.assert_allclose(predicting(finished.folder)(x), peer.predict(x), atol=1e-4)
    for name, part in load(finished.folder).model.predict_parts(x).items():
        np.testing.assert_allclose(part, peer.predict_parts(x)[name], atol=1e-4)
    assert "u along x, v along y" in (finished.folder / "report.html").read_text()
    metrics = finished.metrics
    assert kernwerk(*command, "resume=true", out="run").metrics == metrics


def test_a_stored_run_predicts_intervals(kernwerk, flow):
    folder = kernwerk(FIELD, "model.kind=helmholtz model.bandwidths=20").folder
    predicted = kernwerk(f"predict run={folder} data.path=t.csv interval=0.9")
    assert predicted.code == 0, predicted.err
    frame = pd.read_csv(predicted.folder / "predictions.csv")
    widths = frame[["upper_u", "upper_v"]].to_numpy() - frame[["lower_u", "lower_v"]].to_numpy()
    np.testing.assert_allclose(widths.mean(0), 2 * 1.645 * 0.05, rtol=0.3)


def test_tracks_are_held_out_whole_and_intervals_suit_new_ones(kernwerk):
    (x, y, tracks), (new, truth, _) = short_tracks(50, seed=0), short_tracks(200, seed=1)
    pd.DataFrame(np.c_[x, y], columns=[*"xyuv"]).assign(track=tracks).to_csv("t.csv", index=False)
    finished = kernwerk(FIELD, "data.group=track model.kind=divergence_free model.bandwidths=2")
    by_track = VectorFieldRegressor("divergence_free", bandwidths=2).fit(x, y, tracks)
    by_row = VectorFieldRegressor("divergence_free", bandwidths=2, cv=20).fit(x, y)
    with pytest.warns(KernwerkWarning, match="held out"):
        unnamed = VectorFieldRegressor("divergence_free", bandwidths=2).fit(x, y)
    assert finished.metrics["solver/held_out_mse"] == pytest.approx(by_track.path_["mse"].min(), rel=1e-3)
    assert by_row.path_["mse"].min() < 0.2**2 < min(each.path_["mse"].min() for each in (by_track, unnamed))
    best_width = 2 * np.quantile(np.abs(by_track.predict(new) - truth), 0.9)
    for model, rows in ((by_track, new), (load(finished.folder), pd.DataFrame(new, columns=[*"xy"]))):
        lower, upper = map(np.asarray, model.predict_interval(rows))
        assert np.mean((lower < truth) & (truth < upper)) > 0.8
        assert np.median(upper - lower) < 1.5 * best_width


class Independent(MatrixValuedKernel):
    def __init__(self, power: float = 1.0):
        super().__init__()
        self.power = power

    def block(self, x, z):
        values = (1 + (x[:, None] - z).square().sum(2)) ** -self.power
        return values[:, :, None, None] * torch.eye(2).to(x)


@pytest.mark.usefixtures("add_site")  # It forgets what the test registers.
def test_a_plugins_kernel_is_trained_stored_and_loaded(kernwerk, flow):
    class Hooks:
        @hookimpl
        def register_kernels(self):
            return {"independent": Independent}

    register(Hooks)
    x, y = flow
    finished = kernwerk(FIELD, "model.kernels=[{_name_:independent,power:2}]")
    peer = VectorFieldRegressor(kernels=Independent(2)).fit(x, y)
    np.testing.assert_allclose(predicting(finished.folder)(x), peer.predict(x), atol=1e-4)
    assert "positive_semi_definiteness" in check(Independent)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (TABLE, "Add solver=vector_field"),
        (f"{FIELD} model=linear", "it fits vector fields only"),
        (f"{FIELD} loss=mae", "squared error only"),
        (f"{FIELD} data.target=u", "has 3 and 1"),
        (f"{FIELD} model.kernels=[rbf]", "scalar kernel"),
        (f"{FIELD} solver.lam=0", "greater than 0"),
    ],
)
def test_refusals(command, message, kernwerk, flow):
    assert message in kernwerk(command).error
