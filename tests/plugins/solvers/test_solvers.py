import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from kernwerk import Data, KernwerkError, Problem, Shape, Split, fit
from kernwerk_plugins.losses import SquaredError
from kernwerk_plugins.models import LinearModel
from kernwerk_plugins.solvers import Gradient, LeastSquares


def problem(x, y):
    return Problem(LinearModel(Shape(x.shape[1:], ("u", "v"))).double(), SquaredError(), Split(x, y), seed=0)


@pytest.mark.parametrize(("alpha", "peer"), [(0.0, LinearRegression()), (7.0, Ridge(7.0))])
@pytest.mark.parametrize("rows", [5, 60])
def test_least_squares_matches_scikit_learn_with_dependent_columns(rows, alpha, peer):
    x, y = torch.randn(rows, 8, dtype=torch.float64) + 3, torch.randn(rows, 2, dtype=torch.float64)
    x[:, 1], x[:, 2] = x[:, 0], 1.0
    solver, new = LeastSquares(alpha), torch.randn(9, 8, dtype=torch.float64)
    solver.start(task := problem(x, y))
    assert solver.step(task.train).done
    np.testing.assert_allclose(task.model(new).detach(), peer.fit(x, y).predict(new), atol=1e-8)


@pytest.mark.parametrize(("alpha", "peer"), [(0.0, LinearRegression()), (7.0, Ridge(7.0))])
@pytest.mark.parametrize("rows", [2, 5, 20])
def test_leave_one_out_residuals_match_refits_also_where_a_row_is_interpolated(rows, alpha, peer):
    x, y = torch.randn(rows, 8, dtype=torch.float64) + 3, torch.randn(rows, 2, dtype=torch.float64)
    x[:, 1], x[:, 2], x[:, 3] = x[:, 0], 1.0, torch.arange(rows) == 0
    solver = LeastSquares(alpha)
    solver.start(problem(x, y))
    indices, residuals = solver.held_out_residuals()
    expected = y.numpy() - cross_val_predict(peer, x.numpy(), y.numpy(), cv=LeaveOneOut())
    np.testing.assert_allclose(residuals, expected[indices], atol=1e-8)


def test_a_subclass_with_its_own_step_does_not_inherit_ridges_residuals():
    class Other(LeastSquares):
        def step(self, batch):
            return super().step(batch[::2])

    assert Other().held_out_residuals() is None


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645])],
)
@pytest.mark.parametrize(("name", "cls"), [("sgd", "SGD"), ("adam", "Adam"), ("adamw", "AdamW")])
def test_optimiser_schedule_and_weight_decay(name, cls, schedule, factors):
    solver = Gradient(name, lr=0.1, weight_decay=0.3, schedule=schedule)
    solver.start(problem(torch.randn(4, 2), torch.randn(4, 2)))
    optimizer, scheduler = solver.optimizer(total_steps=4)
    assert (type(optimizer).__name__, optimizer.param_groups[0]["weight_decay"]) == (cls, 0.3)
    for factor in factors:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * factor, rel=1e-4)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0},
        {"lr": np.inf},
        {"weight_decay": np.nan},
        {"momentum": 1},
        {"batch_size": 0},
        {"length": "lng"},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(KernwerkError, match=f"^{next(iter(settings))} is"):
        Gradient(**settings)


def noisy_line():
    x = torch.randn(60, 2)
    return Data(Shape((2,), ("y",)), Split(x, x[:, :1] + torch.randn(60, 1)), cv="rows")


def test_a_solver_may_change_the_gradients_before_the_step():
    class Still(Gradient):
        def adjust_gradients(self, optimizer):
            optimizer.zero_grad()

    model = torch.nn.Linear(2, 1)
    before = model.weight.detach().clone()
    fit(noisy_line(), model, "mse", Still(), trainer={"max_steps": 3}, intervals=False)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(("ceiling", "kept"), [((0, 0), 1), ((np.inf, np.inf), 0), (None, None)])
def test_a_solvers_ceiling_decides_whether_the_warm_start_is_kept(ceiling, kept):
    class Limited(Gradient):
        def warm_start_ceiling(self, validation_error, train_error):
            return ceiling

    found = fit(noisy_line(), "linear", "hsic", Limited(), trainer={"max_epochs": 2}, intervals=False)
    assert found.solver_figures.get("kept_warm_start") == kept
