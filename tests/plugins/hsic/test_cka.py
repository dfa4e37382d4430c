import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchmetrics import MetricCollection

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import CKA, cka
from kernwerk_plugins.kernels import RBF, Laplacian, Linear, Polynomial
from reference import hsic as reference

pytestmark = pytest.mark.filterwarnings("ignore:The kernel on")


def terms(k, other, estimator):
    return torch.stack([getattr(reference, estimator)(a, b) for a, b in ((k, other), (k, k), (other, other))])


def ratio(terms):
    return terms[0] / terms[1:].prod().sqrt()


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize("columns", [3, 80])
@pytest.mark.parametrize(
    ("kernels", "grams"),
    [
        ((), (reference.linear, reference.linear)),
        ((RBF(6.0), RBF(2.0)), (reference.gaussian(6.0), reference.gaussian(2.0))),
        ((Laplacian(30.0), None), (reference.laplacian(30.0), reference.linear)),
    ],
    ids=["linear", "rbf", "mixed"],
)
def test_value_and_gradients_match_the_textbook(kernels, grams, columns, estimator):
    x = torch.randn(50, columns, dtype=torch.float64, requires_grad=True)
    y = (x.detach()[:, :2] + torch.randn(50, 2)).requires_grad_()
    found, expected = (
        cka(x, y, *kernels, estimator=estimator),
        ratio(terms(grams[0](x), grams[1](y), estimator)),
    )
    assert_close(*((value, *torch.autograd.grad(value, (x, y))) for value in (found, expected)))


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize("m", [50, 300])
@pytest.mark.parametrize("wanted", [False, True])
def test_terms_without_a_gradient_come_from_the_same_pass(m, wanted, estimator):
    x, y = torch.randn(m, 2), torch.randn(m, 3)
    y = (y + x[:, :1]).requires_grad_(wanted)
    grams = reference.polynomial(2)(x.double()), reference.gaussian(2.0)(y.double())
    values = cka(x, y, Polynomial(2), RBF(2.0), estimator), ratio(terms(*grams, estimator)).float()
    assert_close(*((value, wanted and torch.autograd.grad(value, y)) for value in values))


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize(("m", "columns"), [(400, 100), (100, 400)])
@pytest.mark.parametrize(("scale", "offset", "far"), [(1, 1e4, 0), (1, 0, 1e4), (1e-15, 0, 0), (1e15, 0, 0)])
def test_large_linear_layers_in_float32(m, columns, scale, offset, far, estimator):
    x = torch.randn(m, columns)
    y = x[:, :20] + torch.randn(m, 20)
    x[0] += far
    x = scale * x + offset
    grams = (reference.linear(each.double() - each[1].double()) for each in (x, y))
    assert_close(cka(x, y, estimator=estimator), ratio(terms(*grams, estimator)).float())


def test_on_single_columns_it_is_the_squared_correlation():
    x, y = torch.randn(2, 100)
    assert_close(cka(x, x + y, estimator="biased"), torch.stack([x, x + y]).corrcoef()[0, 1] ** 2)


@given(seed=st.integers(0, 1000), power=st.integers(-25, 25), m=st.integers(4, 40))
def test_it_ignores_rotation_shift_and_any_scale(seed, power, m):
    torch.manual_seed(seed)
    x, y, rotation = torch.randn(m, 6), torch.randn(m, 2, 2), torch.linalg.qr(torch.randn(6, 6)).Q
    assert_close(*(cka(each, y, estimator="biased") for each in ((x @ rotation + 3) * 10.0**power, x)))
    assert 0 <= cka(x, y, estimator="biased") <= 1


def test_only_the_unbiased_default_sees_independence_in_wide_features():
    x, y = torch.randn(2, 60, 3000)
    assert abs(cka(x, y)) < 0.1 < 0.9 < cka(x, y, estimator="biased")


@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize("make", [Linear, RBF, lambda: RBF(0.3), Laplacian, Polynomial])
@pytest.mark.parametrize("columns", [2, 40])
def test_a_constant_gives_zero_and_no_gradient(make, columns, estimator):
    x, y = torch.full((30, columns), 0.1, requires_grad=True), torch.randn(30, 2, requires_grad=True)
    value = cka(x, y, make(), make(), estimator)
    assert value == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(value, (x, y)))


@pytest.mark.parametrize("make", [Linear, lambda: RBF(1.0), lambda: RBF(1e-4)])
def test_an_unbiased_self_hsic_that_is_zero_up_to_rounding(make):
    """So it is if one row differs from all others, or if the Gram matrix is the identity."""
    for m in range(5, 40):
        for x in (torch.eye(m)[:, 2:3] * 1.7, torch.eye(m) * 0.3):
            x, y = x.requires_grad_(), torch.randn(m, 2, requires_grad=True)
            value = cka(x, y, make(), make(), "unbiased")
            assert value == 0
            assert not any(gradient.any() for gradient in torch.autograd.grad(value, (x, y)))


def test_bad_input():
    x = torch.randn(10, 2)
    for y, message in ((x[:5], "paired rows"), (x / 0, "NaN or infinity in y")):
        for call in (cka, CKA().update):
            with pytest.raises(KernwerkError, match=message):
                call(x, y)


@pytest.mark.parametrize("size", [1, 7, 100])
def test_the_metric_is_the_cka_of_all_rows_however_they_fall_into_batches(size):
    x = torch.randn(100, 3, dtype=torch.float64).sort(0).values
    y, metric, reused = x.square() + x, CKA(RBF()), torch.empty_like(x)
    for a, b in zip(x.split(size), y.split(size), strict=True):
        metric.update(reused[: len(a)].copy_(a), b)
    k = reference.gaussian(torch.pdist(x).quantile(0.5).item() / 2**0.5)(x)
    assert_close(metric.compute(), ratio(terms(k, reference.linear(y), "unbiased")).float())


def test_a_call_gives_the_batchs_own_value_and_gradient_and_keeps_no_graph():
    x, y = torch.randn(2, 80, 3, dtype=torch.float64, requires_grad=True)
    metric = CKA()
    for a, b in zip(x.split(40), y.split(40), strict=True):
        values = metric(a, b), ratio(terms(reference.linear(a), reference.linear(b), "unbiased")).float()
        assert_close(*((value, *torch.autograd.grad(value, a)) for value in values))
    assert_close(metric.compute(), cka(x, y).float())
    assert not metric.compute().requires_grad
    metric.update(x[:, :2], y)
    with pytest.raises(KernwerkError, match="one width"):
        metric.compute()
    metric.reset()
    with pytest.warns(KernwerkWarning, match="at least 4 rows"):
        assert metric(x[:3], y[:3]) == 0


@pytest.mark.parametrize("size", [16, 500])
def test_any_batch_size_estimates_the_whole(size):
    x = torch.randn(8000, 10)
    y, metric = x + torch.randn_like(x), CKA()
    for batch in zip(x.split(size), y.split(size), strict=True):
        metric.update(*batch)
    assert metric.compute() == pytest.approx(0.5, abs=0.03)


def test_a_collection_keeps_its_metrics_apart():
    (x, y), metrics = torch.randn(2, 60, 2), MetricCollection({"linear": CKA(), "rbf": CKA(RBF(1.0))})
    metrics.update(0 * x, 0 * y)
    metrics.update(x, y)
    x, y = torch.cat([0 * x, x]), torch.cat([0 * y, y])
    expected = {"linear": cka(x, y), "rbf": cka(x, y, RBF(1.0))}
    assert_close(metrics.compute(), expected)
