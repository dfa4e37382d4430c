from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from sklearn.metrics import pairwise

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins.kernels import RBF, Columns, Laplacian, Linear, Polynomial, Product, Sum

PEERS = {
    "rbf": (lambda: RBF(2.0), lambda x, z: pairwise.rbf_kernel(x, z, gamma=1 / 8)),
    "laplacian": (lambda: Laplacian(2.0), lambda x, z: pairwise.laplacian_kernel(x, z, gamma=1 / 2)),
    "linear": (Linear, pairwise.linear_kernel),
    "polynomial": (Polynomial, pairwise.polynomial_kernel),
    "columns": (lambda: Columns(RBF(1.0), [0]), lambda x, z: pairwise.rbf_kernel(x[:, :1], z[:, :1], 0.5)),
    "sum": (
        lambda: Sum([Linear(), RBF(1.0)], [2, 3]),
        lambda x, z: 2 * x @ z.T + 3 * pairwise.rbf_kernel(x, z, 0.5),
    ),
    "product": (
        lambda: Product([Linear(), RBF(1.0)]),
        lambda x, z: x @ z.T * pairwise.rbf_kernel(x, z, 0.5),
    ),
}


@pytest.mark.parametrize("name", PEERS)
@given(a=st.integers(1, 30), b=st.integers(1, 30), d=st.integers(1, 6), single=st.booleans())
def test_kernels_match_scikit_learn(name, a, b, d, single):
    make, peer = PEERS[name]
    dtype, tolerance = (torch.float32, 1e-4) if single else (torch.float64, 1e-11)
    x, z = torch.randn(a, d, dtype=dtype), torch.randn(b, d, dtype=dtype)
    block = make()(x, z)
    assert block.dtype == dtype
    np.testing.assert_allclose(block, peer(x.double().numpy(), z.double().numpy()), tolerance, tolerance)


@pytest.mark.parametrize("name", PEERS)
def test_gradients_are_finite_on_duplicate_rows(name):
    x = torch.randn(5, 3).repeat(2, 1).requires_grad_()
    PEERS[name][0]()(x, x).sum().backward()
    assert x.grad.isfinite().all()


def test_rbf_keeps_its_digits_far_from_the_origin():
    x = torch.randn(20, 3).add(10_000)
    torch.testing.assert_close(RBF(1.0)(x, x), RBF(1.0)(x - 10_000, x - 10_000))


def test_the_median_rule():
    x = torch.randn(201, 3, dtype=torch.float64)
    assert RBF().fit(x).sigma.item() == pytest.approx(np.sqrt(np.median(pdist(x) ** 2) / 2), rel=1e-6)
    assert Laplacian(median_factor=2).fit(x).sigma.item() == pytest.approx(
        2 * np.median(pdist(x, "cityblock"))
    )


def test_the_median_rule_leaves_the_random_state_alone_and_finds_rare_values():
    x = torch.zeros(200_000, 1)
    x[77] = 4.0
    state = torch.get_rng_state()
    assert Laplacian().fit(x).sigma == 4
    assert torch.equal(state, torch.get_rng_state())


def test_each_part_fits_its_own_columns_once():
    x = torch.randn(100, 1) * torch.tensor([1.0, 10.0])
    narrow, wide = RBF(), RBF()
    Sum([Columns(narrow, [0]), Columns(wide, [1])]).fit(x).fit(x.flip(1))
    assert wide.sigma.item() == pytest.approx(10 * narrow.sigma.item(), rel=1e-5)


def test_a_learnable_bandwidth_finds_that_of_a_given_gram_matrix():
    x, kernel = torch.randn(30, 2), RBF(learnable=True)
    optimizer, wanted = torch.optim.Adam(kernel.parameters(), lr=0.05), RBF(2.5)(x, x)
    for _ in range(200):
        optimizer.zero_grad()
        (kernel(x, x) - wanted).square().mean().backward()
        optimizer.step()
    assert kernel.sigma.item() == pytest.approx(2.5, rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RBF(0), "greater than 0"),
        (lambda: RBF(float("nan")), "finite"),
        (lambda: RBF("medain"), "Did you mean 'median'"),
        (lambda: Polynomial(1.5), "degree is 1.5"),
        (lambda: Polynomial(coef0=-1), "coef0 is -1"),
        (lambda: Sum([Linear()], [-1]), "none negative"),
        (lambda: Product([]), "empty"),
        (lambda: Columns(Linear(), [3])(torch.ones(2, 3), torch.ones(2, 3)), "0 to 2"),
        (lambda: RBF(1.0)(torch.ones(2, 1), torch.ones(2, 3)), r"\(a, d\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(KernwerkError, match=message):
        call()


def test_a_wrapped_kernel_fits_what_it_is_handed():
    class Deep(Kernel):
        def __init__(self):
            super().__init__()
            self.embed, self.inner = torch.nn.Linear(3, 2), RBF()

        def forward(self, x, z):
            return self.inner(self.embed(x), self.embed(z))

    x, deep = torch.randn(100, 3), Deep()
    assert deep.fit(x.double()).inner.sigma == RBF().fit(deep.embed(x)).sigma


def test_off_the_cpu_the_laplacians_backward_pass_is_bounded():
    """CUDA's backward pass of cdist holds a number for each pair of rows and each column."""
    from torch.utils._python_dispatch import TorchDispatchMode

    held = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.aten._cdist_backward.default:
                held.append(arguments[0].numel() * arguments[1].shape[-1])
                return torch.empty_like(arguments[1])
            return function(*arguments, **(keywords or {}))

    x = torch.empty(4096, 32, device="meta", requires_grad=True)
    with Watch():
        Laplacian(1.0)(x, x).sum().backward()
    assert (max(held), sum(held)) == (2**24, 2 * 4096**2 * 32)


def test_needs_fit_follows_the_flag_through_loading_and_copies():
    kernel = Sum([Columns(RBF(), [0]), Linear()])
    before, state = deepcopy(kernel), deepcopy(kernel.state_dict())
    assert (kernel.needs_fit(), kernel.fit(torch.randn(9, 2)).needs_fit()) == (True, False)
    assert (before.needs_fit(), deepcopy(kernel).needs_fit()) == (True, False)
    kernel.load_state_dict(state)
    assert kernel.needs_fit()
    assert not any(each.needs_fit() for each in (Linear(), RBF(1.0), Sum([RBF(1.0), Linear()])))


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_is_scikit_learns_also_far_from_the_origin(nu):
    from sklearn.gaussian_process.kernels import Matern as Peer

    from kernwerk_plugins.kernels import Matern

    x = 1e4 + torch.randn(30, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(Matern(1.7, nu=nu)(x, x[:9]), torch.tensor(Peer(1.7, nu=nu)(x, x[:9])))
