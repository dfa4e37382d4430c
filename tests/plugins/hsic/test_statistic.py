from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kernwerk import Kernel
from kernwerk_plugins.hsic import hsic
from kernwerk_plugins.kernels import RBF, Columns, Laplacian, Linear, Polynomial, Product, Sum
from kernwerk_plugins.linalg import tile_side
from reference import hsic as reference

ESTIMATORS = ["biased", "unbiased"]


class Cauchy(Kernel):
    def __init__(self, scale=1.5):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(scale))

    def forward(self, x, z):
        return 1 / (1 + (x[:, None] - z[None]).square().sum(2) / self.scale**2)


KERNELS = {
    "rbf": (lambda: RBF(1.7), reference.gaussian(1.7)),
    "laplacian": (lambda: Laplacian(2.3), reference.laplacian(2.3)),
    "polynomial": (lambda: Polynomial(2), reference.polynomial(2)),
    "linear": (Linear, reference.linear),
    "third party": (Cauchy, lambda x: 1 / (1 - 2 * reference.gaussian(1.5)(x).log())),
    "sum": (lambda: Sum([RBF(1.0), Linear()]), lambda x: reference.gaussian(1.0)(x) + reference.linear(x)),
    "product of columns": (
        lambda: Product([Columns(RBF(1.0), [0]), Columns(RBF(3.0), [1])]),
        lambda x: reference.gaussian(1.0)(x[:, :1]) * reference.gaussian(3.0)(x[:, 1:2]),
    ),
}


def sample(m, dtype=torch.float64, d=3, outputs=2):
    x = torch.randn(m, d, dtype=dtype)
    y = x[:, :1].square() + torch.randn(m, outputs, dtype=dtype)
    return x.requires_grad_(), y.requires_grad_()


def assert_agrees(x, y, kernels, grams, estimator, tolerance):
    value = hsic(x, y, *kernels, estimator=estimator)
    assert value.dtype == x.dtype
    found = value, *torch.autograd.grad(value, (x, y))
    for ours, expected in zip(found, reference.value_and_gradients(x, y, *grams, estimator), strict=True):
        assert (ours - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-9)])
@pytest.mark.parametrize("m", [5, 32, 200, 385, 800])
@pytest.mark.usefixtures("each_back_end")
def test_gaussian_value_and_gradients_match_the_textbook(m, dtype, tolerance, estimator):
    grams = reference.gaussian(2.0), reference.gaussian(1.0)
    assert_agrees(*sample(m, dtype), (RBF(2.0), RBF(1.0)), grams, estimator, tolerance)


@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("sigma", [0.02, 0.1, 0.5, 3, 5, 10, 30, 100])
@pytest.mark.usefixtures("each_back_end")
def test_float32_holds_at_any_bandwidth_on_independent_data(sigma, estimator):
    x, y = torch.randn(600, 2, requires_grad=True), torch.randn(600, 1, requires_grad=True)
    assert_agrees(x, y, (RBF(sigma), RBF(sigma)), [reference.gaussian(sigma)] * 2, estimator, 1e-3)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("second", ["rbf", "polynomial"])
@pytest.mark.parametrize("first", KERNELS)
@pytest.mark.parametrize("m", [4, 520], ids=["whole", "tiles or fused"])
def test_any_pair_of_kernels_matches_the_textbook(m, first, second, estimator):
    (make_x, x_gram), (make_y, y_gram) = KERNELS[first], KERNELS[second]
    assert_agrees(*sample(m), (make_x(), make_y()), (x_gram, y_gram), estimator, 1e-9)


@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@pytest.mark.parametrize("m", [40, 200, 500])
@pytest.mark.parametrize("sigmas", [(2.0, 1000.0), (1000.0, 1.0), (0.03, 1.0), (2.0, 0.02)])
@pytest.mark.usefixtures("each_back_end")
def test_one_argument_that_needs_float64_is_enough(m, sigmas):
    grams = [reference.gaussian(sigma) for sigma in sigmas]
    assert_agrees(*sample(m, torch.float32, d=1, outputs=1), map(RBF, sigmas), grams, "unbiased", 1e-3)


def test_the_unbiased_estimate_is_the_mean_over_distinct_quadruples():
    x, y = sample(6)
    k, l = reference.gaussian(1.0)(x), reference.gaussian(2.0)(y)  # noqa: E741
    terms = [k[i, j] * (l[i, j] + l[q, r] - 2 * l[i, q]) for i, j, q, r in permutations(range(6), 4)]
    torch.testing.assert_close(hsic(x, y, RBF(1.0), RBF(2.0), "unbiased"), torch.stack(terms).mean())


def test_linear_kernels_give_the_squared_cross_covariance():
    x, y = sample(50)
    torch.testing.assert_close(
        hsic(x, y, Linear(), Linear()), torch.cat([x, y], 1).T.cov()[:3, 3:].norm() ** 2
    )


class Penalty(torch.nn.Module):
    def __init__(self, x_kernel, y_kernel, estimator):
        super().__init__()
        self.x_kernel, self.y_kernel, self.estimator = x_kernel, y_kernel, estimator

    def forward(self, x, y):
        return hsic(x, y, self.x_kernel, self.y_kernel, self.estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("tiles", [False, True])
@pytest.mark.parametrize(
    "make",
    [lambda: RBF(1.3, learnable=True), lambda: Sum([Cauchy(), Laplacian(2.0, learnable=True), Linear()])],
)
def test_gradcheck_in_both_arguments_and_the_kernels_parameters(make, tiles, estimator):
    penalty = Penalty(make(), make(), estimator).double()
    names, parameters = zip(*penalty.named_parameters(), strict=True)

    def function(x, y, *values):
        return torch.func.functional_call(penalty, dict(zip(names, values, strict=True)), (x, y))

    rows = sample(520 if tiles else 7, d=2, outputs=1)
    assert torch.autograd.gradcheck(function, (*rows, *parameters), fast_mode=tiles)


@given(m=st.integers(4, 450), seed=st.integers(0, 1000), estimator=st.sampled_from(ESTIMATORS))
def test_it_is_symmetric_and_ignores_order_and_shifts(m, seed, estimator):
    torch.manual_seed(seed)
    x, y = sample(m)
    order, kernels = torch.randperm(m), (RBF(2.0), RBF(1.5))
    value = hsic(x, y, *kernels, estimator)
    torch.testing.assert_close(hsic(y, x, *kernels[::-1], estimator), value)
    torch.testing.assert_close(hsic(x[order] + 300, y[order] - 3, *kernels, estimator), value)
    assert estimator == "unbiased" or value >= 0


@pytest.mark.parametrize("kernel", [Cauchy(), Sum([Linear(), Laplacian(3.0, learnable=True)])])
def test_no_tensor_grows_with_the_square_of_the_batch(kernel):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x, y = sample(1500, d=1)
    with Watch():
        hsic(x, y, kernel, RBF(1.0)).backward()
    assert tile_side(torch.device("cpu")) ** 2 / 2 < max(sizes) <= tile_side(torch.device("cpu")) ** 2


def test_it_removes_a_sensitive_attribute_from_features():
    group = torch.randint(2, (200,))
    inputs = torch.stack([group + 0.3 * torch.randn(200), torch.randn(200)], 1)
    direction = torch.tensor([1.0, 0.3], requires_grad=True)
    optimizer = torch.optim.Adam([direction], lr=0.05)
    for _ in range(80):
        optimizer.zero_grad()
        hsic(inputs @ direction / direction.norm(), group, RBF(1.0), RBF(1.0)).backward()
        optimizer.step()
    assert abs(direction[0]) < 0.3 * abs(direction[1])


def test_a_kernel_fitted_under_inference_mode_can_be_trained_afterwards():
    kernel = RBF(learnable=True)
    x, y = sample(20)
    with torch.inference_mode():
        hsic(x, y, kernel)
    hsic(x, y, kernel).backward()
    assert kernel.log_factor.grad != 0


def test_a_subclass_with_its_own_formula_does_not_get_the_gaussian_path():
    class Squared(RBF):
        def forward(self, x, z):
            return super().forward(x, z) ** 2

    x, y = sample(20)
    torch.testing.assert_close(hsic(x, y, Squared(2.0), RBF(1.0)), hsic(x, y, RBF(2**0.5), RBF(1.0)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kernel", [RBF, Laplacian])
def test_cuda_agrees_with_the_cpu(kernel):
    x, y = sample(5000, torch.float32)
    on_cpu, on_gpu = hsic(x, y, kernel(), RBF()), hsic(x.cuda(), y.cuda(), kernel(), RBF())
    for found, expected in zip(*(torch.autograd.grad(v, (x, y)) for v in (on_gpu, on_cpu)), strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()
    assert on_gpu.item() == pytest.approx(on_cpu.item(), rel=1e-3)
