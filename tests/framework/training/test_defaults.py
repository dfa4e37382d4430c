"""What the gradient solver does when it is given no settings."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import BayesianRidge, Ridge

from kernwerk import Data, Problem, Shape, Split, build, fit
from kernwerk.lightning import KernwerkModule
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.losses import SquaredError, WeightedSum
from kernwerk_plugins.solvers import Gradient
from reference.circumstances import interrupted

pytestmark = pytest.mark.usefixtures("undrawn")

TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"


@pytest.mark.slow
def test_hsic_has_at_most_60_percent_of_ridges_excess_error_under_skewed_noise():
    """Ridge gets the penalty that is best on the test rows."""
    ours = theirs = 0
    for seed in range(4):
        data = build("data", {"_name_": "synthetic", "test_rows": 2000}).load(seed)
        x = data.target.inputs.numpy()
        truth = x @ np.random.default_rng(seed).normal(scale=0.1, size=100)
        ours += np.mean((fit(data, "linear", "hsic", seed=seed).predict(x) - truth) ** 2)
        ridges = (Ridge(a).fit(data.train.inputs, data.train.targets[:, 0]) for a in np.logspace(0, 3, 13))
        theirs += min(np.mean((ridge.predict(x) - truth) ** 2) for ridge in ridges)
    assert ours < 0.6 * theirs


@pytest.mark.filterwarnings("ignore:The kernel on the residuals")
@pytest.mark.parametrize("model", ["linear", {"_name_": "mlp", "width": 32, "dropout": 0}])
def test_hsic_keeps_up_with_squared_error_on_a_mostly_zero_target(model):
    x = torch.randn(5000, 4)
    rows = Split(x, 4 * (x[:, :1] - 1).relu().square() * (1 + 0.3 * torch.randn(5000, 1)))
    data, test = Data(Shape((4,), ("y",)), rows[:1000]), rows[1000:]
    hsic, mse = (
        np.mean(
            (fit(data, model, loss, trainer={"max_steps": 600}).scores(test.inputs) - test.targets.numpy())
            ** 2
        )
        for loss in ("hsic", "mse")
    )
    assert hsic < 1.25 * mse


@pytest.mark.parametrize("rows", [30, 300])
def test_the_likeliest_ridge_matches_scikit_learn(rows):
    x = torch.randn(rows, 40, dtype=torch.float64) + 2
    y = x[:, :20].sum(1, keepdim=True) + 2 * torch.randn(rows, 1, dtype=torch.float64)
    model, solver = build("model", "linear")(Shape((40,), ("y",))).double(), Gradient()
    solver.adapt_to_size(rows, model, SquaredError())
    solver.start(Problem(model, SquaredError(), Split(x, y), seed=0))
    alpha = solver.state_dict()["stage"]["penalty"] * rows
    np.testing.assert_allclose(model(x).detach()[:, 0], Ridge(alpha).fit(x, y[:, 0]).predict(x), atol=1e-6)
    if rows > 40:
        peer = BayesianRidge().fit(x, y[:, 0])
        assert alpha == pytest.approx(peer.lambda_ / peer.alpha_, rel=0.2)


def test_a_sum_without_weights_is_a_real_mixture_and_stores_them():
    x, y = torch.randn(500, 3), torch.randn(500, 1)
    both, again, plain = (WeightedSum([HSICLoss(), SquaredError()], w) for w in ("auto", "auto", None))
    for loss in (both, plain):
        loss.fit(0 * y, y, x)
    tilt = 0.3 * x[:, :1]
    rises = [
        weight * (term(tilt, y, x) + term(-tilt, y, x) - 2 * term(0 * y, y, x))
        for weight, term in zip(both.weights, both.losses, strict=True)
    ]
    assert 0.5 < rises[0] / rises[1] < 2
    assert plain.weights == [1, 1]
    stored, empty = (KernwerkModule(torch.nn.Identity(), loss) for loss in (both, again))
    empty.load_state_dict(stored.state_dict())
    assert again(tilt, y, x) == both(tilt, y, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "cuts"),
    [("model.width=8 loss=sum loss.losses=[hsic,mse]", (100, 400)), ("model=linear", (100,))],
)
def test_a_run_resumes_exactly_in_and_after_the_warm_start(choice, cuts, kernwerk, table):
    settings = TABLE, choice, "trainer.max_steps=504"
    whole = kernwerk(*settings).metrics
    assert "solver/kept_warm_start" in whole
    with interrupted(*cuts):
        for _ in cuts:
            assert kernwerk(*settings, "resume=true", out="cut").code == 130
    assert kernwerk(*settings, "resume=true", out="cut").metrics == whole


@pytest.mark.slow
def test_a_stored_run_resumes_under_the_defaults_that_it_began_with(kernwerk):
    shutil.copytree(Path(__file__).parents[2] / "stored/format_1", ".", dirs_exist_ok=True)
    command = (
        "data=table data.path=table.csv data.target=kind data.features=[a,b] model.width=4 solver.lr=0.1"
    )
    assert "had solver.batch_size=32" in kernwerk(command, "solver.batch_size=8 resume=true", out="mlp").error
    assert kernwerk(command, "trainer.max_epochs=8 resume=true", out="mlp").metrics["solver/steps"] == 8
    resumed = kernwerk(command, "resume=true", out="mlp").metrics
    fixed = "weight_decay=0 schedule=constant batch_size=32 patience=15 warm_start=false length=long"
    fresh = kernwerk(command, [f"solver.{key}" for key in fixed.split()]).metrics
    for key in [key for key in fresh if "/log_loss" in key]:  # The stored steps had format 1's rounding.
        assert resumed.pop(key) == pytest.approx(fresh.pop(key), rel=1e-4)
    assert resumed == pytest.approx(fresh)
