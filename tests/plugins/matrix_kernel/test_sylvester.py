import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor, solve_sylvester_cg, solve_sylvester_eigen
from reference.matrix_kernel import additive_problem, column_grams, kronecker_solve


def psd(size, rank=None):
    root = torch.randn(size, rank or size, dtype=torch.float64)
    return root @ root.T / size


@given(rows=st.integers(1, 12), outputs=st.integers(1, 8), rank=st.integers(1, 12), single=st.booleans())
def test_both_solvers_match_the_kronecker_system(rows, outputs, rank, single):
    dtype, tolerance = (torch.float32, 1e-3) if single else (torch.float64, 1e-9)
    k, out, y = (t.to(dtype) for t in (psd(rows, rank), psd(outputs, rank), torch.randn(rows, outputs)))
    expected = kronecker_solve([(k.double(), out.double())], y.double().numpy(), 0.3)
    for found in (
        solve_sylvester_eigen(k, out, y, 0.3),
        solve_sylvester_cg([(k, out)], y, 0.3, tol=tolerance / 1e3),
    ):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, atol=tolerance)


def test_conjugate_gradients_solves_a_sum_of_kronecker_products_and_uses_its_start():
    terms, y = [(psd(15), psd(4)) for _ in range(3)], torch.randn(15, 4, dtype=torch.float64)
    exact = torch.tensor(kronecker_solve(terms, y.numpy(), 0.1))
    torch.testing.assert_close(solve_sylvester_cg(terms, y, 0.1, tol=1e-12), exact)
    torch.testing.assert_close(solve_sylvester_cg(terms, y, 0.1, start=exact, max_iter=1), exact)
    with pytest.warns(KernwerkWarning, match="did not reach"):
        solve_sylvester_cg(terms, y, 0.1, max_iter=1)


@pytest.mark.filterwarnings("ignore:Conjugate gradients did not")
def test_the_slides_bound_on_conjugate_gradients():
    x, y = additive_problem(40, 5, columns=3)
    grams, y, lam, tau = torch.tensor(column_grams(x, x)), torch.tensor(y), 0.1, 5
    k, out, start = grams.mean(0), psd(5), torch.randn_like(y)
    out *= tau / out.trace()
    exact = torch.tensor(kronecker_solve([(k, out)], y.numpy(), lam * 40))
    phi = 1 + torch.linalg.matrix_norm(grams, 2).max() * tau / (40 * lam)
    assert phi <= 1 + tau / lam
    for steps in range(1, 30):
        iterate = solve_sylvester_cg([(k, out)], y, lam * 40, start, tol=0, max_iter=steps)
        rate = 2 * phi.sqrt() * ((phi.sqrt() - 1) / (phi.sqrt() + 1)) ** steps
        assert (iterate - exact).norm() <= rate * (start - exact).norm()


class Products(TorchFunctionMode):
    """Counts the products with the kernel, which alone are added in place."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "addmm_":
            self.count += any(each.shape == (300, 300) for each in args)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("masked", [False, True])
def test_preconditioning_gives_the_same_answer_in_far_fewer_products(masked):
    x, y = additive_problem(300, 2, columns=3)
    y[:20, 0] = np.nan if masked else y[:20, 0]
    grams, out = np.exp(-((x[:, None] - x) ** 2).sum(2) / 8)[None], psd(2)
    expected, products = kronecker_solve([(grams[0], out)], y, 1e-3), {}
    model = MatrixKernelRegressor(kernels="precomputed", standardize=False, output_kernel=out, lam=1e-3 / 300)
    for method in ("cg", "preconditioned_cg", "eigen"):
        with Products() as products[method]:
            model.set_params(ridge_step=method).fit(grams, y)
        found = np.nan_to_num(y - model.predict(grams)) / 1e-3
        assert np.linalg.norm(found - expected) < 1e-6 * np.linalg.norm(expected)
    assert products["preconditioned_cg"].count < products["cg"].count / 3


def test_mismatched_shapes():
    with pytest.raises(KernwerkError, match="L must be finite and 2×2"):
        solve_sylvester_eigen(psd(3), psd(3), torch.ones(3, 2), 1.0)
