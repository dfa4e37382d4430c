import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins import linalg
from kernwerk_plugins.kernels import RBF, Laplacian, Linear

quick = settings(max_examples=25, derandomize=True, deadline=None)


def samples(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def gaussian(x, z, sigma):
    return torch.from_numpy(np.exp(-cdist(x.double(), z.double(), "sqeuclidean") / (2 * sigma**2)))


@quick
@given(st.integers(1, 6), st.sampled_from([0, 1e3, 1e6]), st.floats(0.2, 5), st.integers(0, 99))
def test_the_gaussian_gram_matrix_is_scipys_also_far_from_the_origin(columns, offset, sigma, seed):
    x, z = ((samples(rows, columns, seed + rows) + offset).float() for rows in (7, 5))
    found = linalg.gaussian_gram(x, z, sigma)
    torch.testing.assert_close(found, gaussian(x, z, sigma).float(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("columns", [1, 3])
def test_its_gradients_are_those_of_finite_differences(columns):
    arguments = samples(4, columns), samples(3, columns, 1), torch.tensor(1.3, dtype=torch.float64)
    assert torch.autograd.gradcheck(linalg.gaussian_gram, [each.requires_grad_() for each in arguments])


def test_a_block_is_written_in_place_and_keeps_above_its_lowest():
    x, out = samples(9, 2), torch.empty(9, 9, dtype=torch.float64)
    linalg.gaussian_block(linalg.gaussian_factor(x, 0.3, left=True), linalg.gaussian_factor(x, 0.3), -10, out)
    torch.testing.assert_close(out, gaussian(x, x, 0.3).clamp_min(2**-10))


@quick
@given(st.integers(1, 60), st.integers(1, 70))
def test_tiles_and_their_mirror_images_cover_each_entry_once(rows, side):
    covered = torch.zeros(rows, rows)
    for own, other in linalg.upper_tiles(rows, side):
        assert max(covered[own, other].shape) <= side
        covered[own, other] += 1
        covered[other, own] += own != other
    assert (covered == 1).all()


@pytest.mark.parametrize("kernel", [RBF(2.0), Laplacian(2.0), Linear()], ids=repr)
def test_a_complete_cholesky_factor_gives_the_gram_matrix(kernel):
    x = samples(150, 2)
    factor = linalg.kernel_cholesky(kernel, x, 1e-9, 150, "kernel")
    assert factor.complete
    torch.testing.assert_close(factor.rows.T @ factor.rows, kernel(x, x), atol=1e-7, rtol=0)
    torch.testing.assert_close(
        factor.rows[:, factor.pivots].tril(-1).abs().max().item(), 0.0, atol=1e-7, rtol=0
    )


def test_cholesky_stops_at_the_matrix_rank_or_says_that_it_was_cut():
    x = samples(80, 5)
    assert len(linalg.cholesky_pivots(x @ x.T, 1e-9)[0]) == 5
    whole, cut = (linalg.kernel_cholesky(Linear(), x, 1e-9, rank, "kernel") for rank in (80, 3))
    assert (len(whole.rows), whole.complete, len(cut.rows), cut.complete) == (5, True, 3, False)


def test_nystrom_features_give_the_textbook_approximation():
    x = samples(60, 3)
    pivoted = linalg.NystromFeatures.by_pivoting(RBF(1.0), x, 12, "kernel")
    given = linalg.NystromFeatures.of_landmarks(linalg.gaussian_gram, x[:9])
    for features, rank in ((pivoted, 12), (pivoted.truncated(5), 5), (given, 9)):
        cross, core = gaussian(x, features.landmarks, 1), gaussian(features.landmarks, features.landmarks, 1)
        assert features(x).shape == (60, rank)
        torch.testing.assert_close(features(x) @ features(x).T, cross @ torch.linalg.solve(core, cross.T))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x, z: 1 - torch.cdist(x, z) ** 2, "not positive semi-definite"),
        (lambda x, z: (x @ z.T).log(), "gave NaN"),
        (lambda x, z: x @ z[:1].T, "wrong shape"),
    ],
)
def test_a_faulty_kernel_is_named(formula, message):
    class Faulty(Kernel):
        def forward(self, x, z):
            return formula(x, z)

    with pytest.raises(KernwerkError, match=f"'mine' .*{message}"):
        linalg.NystromFeatures.by_pivoting(Faulty(), samples(30, 2), 30, "mine")


@quick
@given(st.integers(1, 12), st.booleans(), st.integers(0, 99))
def test_conjugate_gradients_solve_as_lapack_does(size, preconditioned, seed):
    root, right = samples(size, size, seed), samples(size, 2, seed + 1)
    matrix = root @ root.T + torch.eye(size)
    scales = matrix.diagonal()[:, None] if preconditioned else 1
    found, converged = linalg.conjugate_gradients(
        matrix.mm, right, torch.zeros_like(right), lambda _, r: r.norm() < 1e-10, 100, lambda r: r / scales
    )
    assert converged
    torch.testing.assert_close(found, torch.linalg.solve(matrix, right))


def test_conjugate_gradients_say_when_the_steps_ran_out():
    scales, right = torch.logspace(0, 3, 20), torch.ones(20)
    assert not linalg.conjugate_gradients(scales.mul, right, 0 * right, lambda _, r: r.norm() < 1e-4, 3)[1]


@quick
@given(st.integers(1, 6), st.integers(0, 1000), st.sampled_from([1e-20, 1.0, 1e20]))
def test_the_minimum_on_the_simplex_meets_the_optimality_conditions(count, seed, scale):
    factors = samples(2 * 8, count, seed).reshape(2, 8, count) + 2
    moments = factors.mT @ factors
    weights = linalg.minimise_on_simplex(scale * moments)
    assert weights.min() >= 0
    torch.testing.assert_close(weights.sum(1), weights.new_ones(2))
    # No corner slopes down more than the point itself.
    slopes = (moments @ weights[..., None])[..., 0]
    torch.testing.assert_close((slopes * weights).sum(1), slopes.amin(1))
