"""Kernels of a distance or a dot product in the fused back end, and plugins' kernels with and without one."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernwerk import ClosedForm, Kernel, KernwerkError, KernwerkWarning
from kernwerk.testing import check
from kernwerk_plugins.hsic import cka, hsic
from kernwerk_plugins.kernels import RBF, Columns, Delta, Laplacian, Linear, Matern, Polynomial
from reference import hsic as reference

pytestmark = pytest.mark.filterwarnings("ignore:The kernel on")
# Enough rows for the fused back end, and for a plugin's kernel to be tried in float32.
ROWS = 260


class Plain(Kernel):
    """The rational quadratic kernel, from a matrix product that cancels."""

    def __init__(self, length: float = 1.5, alpha: float = 0.7):
        super().__init__()
        self.length, self.alpha, self.calls = length, alpha, []

    def forward(self, x, z):
        self.calls.append((x.dtype, len(x)))
        x, z = x / self.length, z / self.length
        squares = x.square().sum(1, keepdim=True) + z.square().sum(1) - 2 * x @ z.T
        return (1 + squares / (2 * self.alpha)) ** -self.alpha


class Hooked(Plain):
    def closed_form(self, x):
        return ClosedForm("squared_distance", x, self.length, rate=0.5, alpha=self.alpha)


def rational_quadratic(length=1.5, alpha=0.7):
    return lambda x: (1 + (x[:, None] - x).square().sum(2) / (2 * alpha * length**2)) ** -alpha


DISTANCES = {
    "rbf": (RBF, reference.gaussian),
    "laplacian": (Laplacian, reference.laplacian),
    "hooked": (Hooked, rational_quadratic),
} | {
    f"matern {nu}": (lambda s, nu=nu: Matern(s, nu=nu), lambda s, nu=nu: reference.matern(s, nu))
    for nu in (0.5, 1.5, 2.5)
}
KERNELS = {name: (make(2.0), gram(2.0)) for name, (make, gram) in DISTANCES.items()} | {
    "linear": (Linear(), reference.linear),
    "cubic": (Polynomial(), reference.polynomial(3)),
    "delta": (Delta(), reference.delta),
    "a column": (Columns(Laplacian(1.0), [0]), lambda x: reference.laplacian(1.0)(x[:, :1])),
}


def sample(m=ROWS, widths=(3, 2), dtype=torch.float32):
    x = torch.randn(m, widths[0], dtype=dtype)
    return x, x[:, :1].sin() + torch.randn(m, widths[1], dtype=dtype)


def assert_right(x, y, first, second, estimator="unbiased", tolerance=1e-3):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    value = hsic(x, y, first[0], second[0], estimator)
    found = value, *torch.autograd.grad(value, (x, y), materialize_grads=True)
    expected = reference.value_and_gradients(x, y, first[1], second[1], estimator)
    for ours, wanted in zip(found, expected, strict=True):
        assert (ours - wanted).norm() <= tolerance * wanted.norm()


@settings(max_examples=60)
@given(
    m=st.sampled_from([127, 192, 193, 300]),
    widths=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    names=st.tuples(*[st.sampled_from([*KERNELS])] * 2),
    estimator=st.sampled_from(["biased", "unbiased"]),
    is_wide=st.booleans(),
)
def test_any_pair_matches_the_textbook_also_with_equal_cells_and_rows(m, widths, names, estimator, is_wide):
    torch.manual_seed(m)
    x, y = ((4 * each).round() / 4 for each in sample(m, widths, torch.float64 if is_wide else torch.float32))
    assert_right(x, y, KERNELS[names[0]], KERNELS[names[1]], estimator, 1e-9 if is_wide else 1e-3)


@pytest.mark.parametrize("sigma", [0.03, 0.3, 10, 100])
@pytest.mark.parametrize("name", DISTANCES)
def test_float32_holds_at_any_bandwidth(name, sigma):
    kernel = [each(sigma) for each in DISTANCES[name]]
    assert_right(torch.randn(ROWS, 2), torch.randn(ROWS, 1), kernel, kernel)


@pytest.mark.parametrize("name", DISTANCES)
def test_offsets_and_fill_values_cost_no_digits(name):
    x, y = sample()
    assert_right(x + 10_000, y, KERNELS[name], KERNELS["linear"])
    x[:3, :2], y[7] = 1e30, -1e9
    assert_right(x, y, KERNELS[name], KERNELS[name])


@pytest.mark.parametrize("name", ["linear", "cubic"])
@pytest.mark.parametrize(("scale", "offset", "first"), [(1, 300, 0), (1e-3, 0, 0), (1e4, 0, 0), (1, 0, 300)])
def test_dot_products_hold_at_any_scale_and_offset_and_with_an_outlier(name, scale, offset, first):
    x, y = sample()
    x[0] += first
    assert_right(scale * x + offset, y, KERNELS[name], KERNELS["rbf"])


def test_codes_that_float32_would_merge_stay_apart():
    codes, y = torch.randint(4, (ROWS, 2)), torch.randn(ROWS, 1)
    expected = reference.biased(reference.delta(codes), reference.gaussian(1.0)(y.double()))
    assert hsic(codes + 2**30, y, Delta(), RBF(1.0)).item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("name", KERNELS)
def test_constants_and_nan(name):
    (x, y), kernel = sample(), KERNELS[name][0]
    with pytest.warns(KernwerkWarning, match="on x is nearly constant"):
        assert abs(hsic(0 * x + 0.3, y, kernel, RBF(1.0))) < 1e-12
    assert abs(cka(0 * x + 0.3, y, kernel, RBF(1.0), "biased")) < 1e-6
    x[5, 0] = torch.nan
    with pytest.raises(KernwerkError, match="NaN or infinity in x"):
        hsic(x, y, kernel, RBF(1.0))


@pytest.mark.usefixtures("always_fused")
@pytest.mark.parametrize("kernel", [Matern(1.5), Polynomial(), Hooked()], ids=repr)
def test_second_derivatives(kernel):
    rows = [each.requires_grad_() for each in sample(6, dtype=torch.float64)]
    assert torch.autograd.gradgradcheck(lambda x, y: hsic(x, y, kernel, RBF(1.0)), rows, atol=1e-7)


def test_a_hook_spares_forward_and_its_lengths_are_learned():
    lengths, (x, y) = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0])), sample()
    hooked, plain = Hooked(lengths), Plain(lengths)
    found, expected = (torch.autograd.grad(hsic(x, y, each), lengths) for each in (hooked, plain))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    assert (bool(hooked.calls), bool(plain.calls)) == (False, True)
    check(Hooked)


def test_a_subclass_with_another_formula_loses_the_hook():
    class Squaring:
        def forward(self, x, z):
            return Laplacian.forward(self, x, z) ** 2

    for bases, own in (((Laplacian,), {"forward": Squaring.forward}), ((Squaring, Laplacian), {})):
        squared = type("Squared", bases, own)(2.0)
        assert_right(*sample(), (squared, reference.laplacian(1.0)), KERNELS["rbf"])


@pytest.mark.parametrize(
    "wrong", [{"measure": "cosine"}, {"rate": -1}, {"measure": "dot", "rate": 1}, {"alpha": torch.ones(())}]
)
def test_a_form_that_cannot_be_computed_is_refused(wrong):
    with pytest.raises(KernwerkError, match=r"measure|ClosedForm"):
        ClosedForm(**{"measure": "distance", "rows": torch.ones(2, 1)} | wrong)


@pytest.mark.parametrize("m", [ROWS, 520], ids=["whole", "tiles"])
@pytest.mark.parametrize(
    ("length", "offset", "far", "dtype"),
    [
        (1.5, 0, 0, torch.float32),
        (1.5, 1000, 0, torch.float64),
        (1.5, 0, 3000, torch.float64),
        (1000, 0, 0, torch.float64),
    ],
)
def test_a_plain_kernel_gets_float32_only_where_that_is_accurate(m, length, offset, far, dtype):
    (x, y), kernel = sample(m), Plain(length)
    x[11:14] += far
    assert_right(x + offset, y, (kernel, rational_quadratic(length)), KERNELS["rbf"])
    assert [used for used, rows in kernel.calls if rows > 100][-1] == dtype


@pytest.mark.parametrize("m", [ROWS, 520], ids=["whole", "tiles"])
def test_a_fill_value_on_the_other_side_does_not_reach_a_plain_kernel(m):
    x, y = sample(m)
    y[:3] = 1e30
    assert_right(x, y, (Plain(), rational_quadratic()), KERNELS["rbf"])


@pytest.mark.slow
def test_a_short_run_compiles_nothing():
    run = "train data=synthetic data.n=12000 data.features=20 loss=hsic trainer.max_epochs=1 out=run"
    program = (
        f"import sys; from kernwerk.__main__ import main; print(main({run.split()}), 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("0 False\n")
