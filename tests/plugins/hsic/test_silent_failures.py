"""Inputs on which the textbook formula gives a wrong number without a word."""

import warnings

import pytest
import torch

from kernwerk import Kernel, KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import HSICLoss, hsic
from kernwerk_plugins.kernels import RBF, Laplacian, Linear
from reference import hsic as reference

pytestmark = pytest.mark.usefixtures("each_back_end")

SIZES = [32, 500]
GAUSSIANS = reference.gaussian(2.0), reference.gaussian(1.0)


def sample(m):
    x = torch.randn(m, 4)
    return x, x[:, :1].sin() + 0.3 * torch.randn(m, 1)


def assert_right(x, y, kernels=None, grams=GAUSSIANS):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    value = hsic(x, y, *(kernels or (RBF(2.0), RBF(1.0))))
    value.backward()
    with torch.autocast("cpu", enabled=False):
        expected = reference.value_and_gradients(x, y, *grams)
    for ours, wanted in zip((value, x.grad, y.grad), expected, strict=True):
        assert (ours - wanted).norm() <= 1e-3 * wanted.norm()


@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@pytest.mark.parametrize("m", SIZES)
def test_inputs_offset_by_ten_thousand(m):
    x, y = sample(m)
    assert_right(x + 10_000, y + 10_000)
    assert_right(x + 10_000, y, (Linear(), Laplacian(1.0)), (reference.linear, reference.laplacian(1.0)))


@pytest.mark.parametrize("m", SIZES)
@pytest.mark.parametrize("size", [1e3, 1e6, 1e12])
def test_one_wild_outlier(m, size):
    x, y = sample(m)
    y[0] = size
    assert_right(x, y)


@pytest.mark.parametrize("m", SIZES)
def test_bfloat16_autocast(m):
    with torch.autocast("cpu", torch.bfloat16):
        assert_right(*sample(m))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_predictions_are_widened(dtype):
    x, y = sample(200)
    prediction = torch.randn(200, 1).to(dtype)
    value = HSICLoss(RBF(2.0), RBF(1.0))(prediction, y, x)
    expected = reference.value_and_gradients(x, y - prediction.double(), *GAUSSIANS)[0]
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(expected.item(), rel=1e-3)


def test_reduced_matmul_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        assert_right(*sample(500))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_column_target_and_a_vector_prediction_do_not_broadcast():
    (x, y), prediction, loss = sample(32), torch.randn(32), HSICLoss(RBF(2.0), RBF(1.0))
    expected = reference.value_and_gradients(x, y - prediction[:, None], *GAUSSIANS)[0].item()
    assert loss(prediction, y, x).item() == pytest.approx(expected, rel=1e-4)
    assert loss(prediction[:, None], y[:, 0], x).item() == pytest.approx(expected, rel=1e-4)
    with pytest.raises(KernwerkError, match="do not match"):
        loss(torch.randn(32, 3), y, x)
    with pytest.raises(KernwerkError, match="paired rows"):
        loss(prediction, y, x[:1])


@pytest.mark.parametrize(("estimator", "rows"), [("biased", 1), ("biased", 0), ("unbiased", 3)])
def test_a_batch_that_is_too_small(estimator, rows):
    with pytest.raises(KernwerkError, match="needs at least"):
        hsic(*sample(rows), estimator=estimator)


def test_a_column_that_is_mostly_zeros():
    x = (torch.arange(500) < 30).float()[:, None]
    y = x + 0.1 * torch.randn(500, 1)
    assert_right(x, y, (RBF(), RBF(1.0)), (reference.gaussian(0.5**0.5), reference.gaussian(1.0)))


@pytest.mark.parametrize("m", SIZES)
def test_duplicate_rows(m):
    x, y = (t.repeat(2, 1) for t in sample(m // 2))
    assert_right(x, y)
    assert_right(x, y, (Laplacian(2.0), Laplacian(1.0)), (reference.laplacian(2.0), reference.laplacian(1.0)))


def test_a_third_party_square_root_on_duplicate_rows():
    class Exponential(Kernel):
        def forward(self, x, z):
            return (-(x[:, None] - z[None]).square().sum(2).sqrt()).exp()

    x, y = sample(10)
    with pytest.raises(KernwerkError, match="square root"):
        hsic(x.requires_grad_(), y, Exponential())


@pytest.mark.parametrize("kernel", [lambda: RBF(1.0), RBF, Linear])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("m", SIZES)
def test_nan_and_infinity(m, bad, kernel):
    x, y = sample(m)
    y[3] = bad
    with pytest.raises(KernwerkError, match="NaN or infinity"):
        hsic(x, y, RBF(2.0), kernel())


@pytest.mark.parametrize("m", SIZES)
def test_a_kernel_that_sees_nothing_is_warned_of(m):
    x, y = torch.randn(m, 100), torch.randn(m, 1)
    with pytest.warns(KernwerkWarning, match="on x is nearly the identity"):
        hsic(x, y, RBF(1.0), RBF(1.0))
    with pytest.warns(KernwerkWarning, match="on y is nearly constant"):
        hsic(x, y, RBF(), RBF(1000.0))
    with pytest.warns(KernwerkWarning, match="on y is nearly constant"):
        assert abs(hsic(x, torch.ones(m))) < 1e-10
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hsic(x, y)
        hsic(x, y.sign(), Linear(), Linear())


def test_one_median_kernel_for_both_arguments():
    kernel = RBF()
    with pytest.raises(KernwerkError, match="one for each"):
        hsic(*sample(10), kernel, kernel)


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e4), (torch.float64, 1.7e9)])
def test_linear_kernels_on_two_offset_arguments(dtype, offset, estimator):
    x = torch.randn(200, 3, dtype=dtype) + offset
    expected = reference.value_and_gradients(x - offset, x - offset, *[reference.linear] * 2, estimator)[0]
    assert hsic(x, x, Linear(), Linear(), estimator).item() == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize("m", [97, 700])
@pytest.mark.parametrize("size", [1e9, 1e30])
def test_a_repeated_fill_value(m, size):
    x, y = sample(m)
    x[:3, :2] = size
    assert_right(x, y)
    gradient, value = torch.func.grad_and_value(hsic)(x, y, RBF(2.0), RBF(1.0))
    torch.testing.assert_close(
        (value, gradient),
        reference.value_and_gradients(x, y, *GAUSSIANS)[:2],
        check_dtype=False,
        atol=1e-9,
        rtol=1e-5,
    )


@pytest.mark.parametrize("kernel", [RBF, Laplacian, Linear])
def test_booleans_are_zeros_and_ones(kernel):
    x, y = sample(40)
    torch.testing.assert_close(*(hsic(rows, y, kernel(), kernel()) for rows in (x > 0, (x > 0).float())))
