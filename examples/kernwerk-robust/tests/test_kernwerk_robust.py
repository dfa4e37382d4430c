import pytest
import torch
from kernwerk_robust import Breakdown, Huber, Matern, Nystrom, Reweighted, Spoiled
from sklearn.gaussian_process import kernels

from kernwerk import Problem, Shape, Split
from kernwerk.testing import check


@pytest.mark.parametrize("component", [Matern, Huber, Nystrom, Reweighted, Spoiled, Breakdown])
def test_the_contracts_hold(component):
    check(component)


def test_the_kernel_is_that_of_scikit_learn():
    x = torch.randn(10, 3, dtype=torch.float64)
    kernel = Matern().fit(x)
    expected = kernels.Matern(kernel.length.item(), nu=1.5)(x.numpy())
    torch.testing.assert_close(kernel(x, x), torch.from_numpy(expected))


def error_among_outliers(delta):
    x = torch.linspace(-2, 2, 200, dtype=torch.float64)[:, None]
    train = Split(x, x.sin() + 10 * (torch.arange(200)[:, None] % 10 == 5))
    model, solver = Nystrom(Shape((1,), ("y",)), Matern()), Reweighted()
    solver.start(Problem(model, Huber(delta), train, seed=0))
    for _ in range(30):
        solver.step(train)
    return (model(x) - x.sin()).abs().mean()


def test_outliers_move_the_fit_less_than_under_the_squared_error():
    assert error_among_outliers(delta=0.5) < 0.1
    assert error_among_outliers(delta=100) > 0.9
