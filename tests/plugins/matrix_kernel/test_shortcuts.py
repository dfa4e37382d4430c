"""What makes a fit quick must not change it; and on a GPU, inner loops must not make the host wait."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from kernwerk import KernwerkError, group_columns
from kernwerk_plugins.linalg import conjugate_gradients
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor, _learner
from kernwerk_plugins.matrix_kernel._grams.stack import ProjectedTargets
from kernwerk_plugins.matrix_kernel._routes import low_rank
from kernwerk_plugins.matrix_kernel._selection import fold_path
from kernwerk_plugins.matrix_kernel._solvers.output_step import Quadratic, frobenius, hazan
from reference.matrix_kernel import additive_problem, column_grams

X, Y = additive_problem(250, 4, columns=4)
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__", "equal"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}
CHECKED_ON_THE_HOST = {"linalg_eigh", "linalg_eigvalsh", "linalg_cholesky", "linalg_inv", "linalg_svd"}


class Waits(TorchFunctionMode):
    """Counts the calls after which a host would wait for its GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            self.count += any(torch.is_tensor(i) and (i.dtype == torch.bool or i.ndim == 0) for i in indices)
        self.count += name in READS | SIZED_BY_VALUES | CHECKED_ON_THE_HOST
        return func(*args, **kwargs or {})


def waits(work):
    with Waits() as counted:
        result = work()
    return counted.count, result


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def switch():
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)

    return switch


def normal(*shape):
    return torch.tensor(np.random.default_rng(shape).normal(size=shape))


def quadratic(outputs):
    a, y = normal(150, outputs) * torch.logspace(0, -2, outputs), normal(151, outputs)[1:]
    return Quadratic.of(a, a.T @ a, ProjectedTargets.of(y.flip(0) + a, False), 1e-4)


def sixty_four_gradient_steps():
    scales, right = torch.logspace(0, 3, 200).double()[:, None], normal(200, 2)
    return conjugate_gradients(lambda v: scales * v, right, 0 * right, lambda _, r: bool(r.norm() == 0), 64)[
        0
    ]


# Each loop with the most waits that it may have: one in eight steps, and a few around it.
LOOPS = {
    "conjugate gradients": (sixty_four_gradient_steps, 8),
    "Hazan": (lambda: hazan(quadratic(6), torch.eye(6).double(), 6.0, 16), 2),
    "Hazan with Lanczos": (lambda: hazan(quadratic(100), torch.eye(100).double(), 100.0, 7), 1),
    "projected steps": (lambda: frobenius(quadratic(6), torch.eye(6).double(), 1e-4), 300 // 8 + 7),
}


@pytest.mark.parametrize("name", LOOPS)
def test_inner_loops_seldom_wait_for_a_gpu_and_give_the_same(name, as_on_a_gpu):
    work, most = LOOPS[name]
    on_the_cpu, expected = waits(work)
    as_on_a_gpu()
    count, found = waits(work)
    assert count <= most < on_the_cpu / 4
    assert (found - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.filterwarnings("ignore:Block descent did not")
@pytest.mark.parametrize("output_step", ["closed_form", "hazan"])
def test_an_outer_iteration_waits_a_few_times(output_step, as_on_a_gpu):
    def fit(steps):
        settings = {"lam": 0.01, "tol": 1e-9, "ridge_step": "cg", "output_step": output_step}
        return MatrixKernelRegressor(max_iter=steps, **settings).fit(X[:80], Y[:80])

    expected = fit(8).objective_
    as_on_a_gpu()
    (few, _), (more, model) = waits(lambda: fit(2)), waits(lambda: fit(8))
    assert (more - few) / 6 <= 30
    assert model.objective_ == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("gaps", [False, True])
def test_the_quick_path_finds_what_a_thorough_one_does(gaps, monkeypatch):
    y = np.where(gaps & (X[:, :1] * [1, 0, 0, 0] > 1), np.nan, Y)
    monkeypatch.setattr(fold_path, "_MIN_ENTRIES_FOR_FLOAT32", 0)
    quick = MatrixKernelRegressor(cv=2).fit(X, y)
    monkeypatch.setattr(fold_path, "_MIN_ENTRIES_FOR_FLOAT32", np.inf)
    monkeypatch.setattr(fold_path, "_PLATEAU_GAIN", 0)
    monkeypatch.setattr(_learner, "_TALL_ROWS_PER_COLUMN", np.inf)
    thorough = MatrixKernelRegressor(cv=2).fit(X, y)
    assert quick.dictionary_ == thorough.dictionary_
    assert quick.lam_ == pytest.approx(thorough.lam_, rel=0.3)
    assert quick.path_["mse"].min() == pytest.approx(thorough.path_["mse"].min(), rel=0.02)


@pytest.mark.parametrize(("offset", "size"), [(1e8, 1), (0, 1e25)])
def test_float32_on_the_path_survives_extreme_kernels(offset, size, monkeypatch):
    grams = offset + size * column_grams(X[:60], X[:60])
    model, errors = MatrixKernelRegressor(kernels="precomputed", standardize=size == 1, cv=2), []
    for least in (0, np.inf):
        monkeypatch.setattr(fold_path, "_MIN_ENTRIES_FOR_FLOAT32", least)
        errors.append(model.set_params(lam=[size, size / 10]).fit(grams, Y[:60]).path_["mse"])
    np.testing.assert_allclose(*errors, rtol=1e-2)


def test_the_linear_kernel_can_still_win_on_a_long_table(monkeypatch):
    monkeypatch.setattr(_learner, "_SUBSET_MARGIN", 0.5)  # Any part that competes now wins.
    noise, model = np.random.default_rng(3).normal(size=len(X)), MatrixKernelRegressor(lam=[0.1, 0.01], cv=2)
    assert model.fit(X, X.sum(1) + noise).dictionary_ == "linear"
    assert model.fit(X, X[:, 0] ** 2 + noise).dictionary_ == "all"


def test_moments_by_strips_are_the_whole_ones(monkeypatch):
    model = MatrixKernelRegressor(rank=4, lam=0.01)
    whole = model.fit(X, Y).predict(X)
    monkeypatch.setattr(low_rank, "_STRIP", 7)
    np.testing.assert_allclose(model.fit(X, Y).predict(X), whole, atol=1e-6)


def test_group_members_forgive_letter_case_where_that_is_no_guess():
    names = ["Temp", "v_1", "V_2", "ab", "AB", "0"]
    assert group_columns("g", ["temp", "AB", 0, "v_*"], names) == [0, 4, 1]
    assert group_columns("g", "t*", names) == [0]
    assert group_columns("g", [0, 1], names, numbers_name=True) == [5, 1]
    for member, message in [("Ab", "could be 'ab' or 'AB'"), ("tmp", "Did you mean"), (6, "a column's")]:
        with pytest.raises(KernwerkError, match=message):
            group_columns("g", member, names)
