import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernwerk import Kernel, KernwerkError, KernwerkWarning, Ranks
from kernwerk_plugins.hsic import HSICLoss, hsic
from kernwerk_plugins.kernels import RBF, Columns, Laplacian, Linear, Polynomial
from reference import hsic as reference

pytestmark = pytest.mark.filterwarnings("error::kernwerk.KernwerkWarning")
estimators = pytest.mark.parametrize("estimator", ["biased", "unbiased"])


class Cauchy(Kernel):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, x, z):
        return 1 / (1 + (x[:, None] - z).square().sum(2) / self.scale**2)


def sample(m, columns, dtype=torch.float64):
    x = torch.randn(m, columns, dtype=dtype)
    return x, x[:, :1].sin() + 0.5 * torch.randn(m, 1, dtype=dtype)


def results(x, y, kernels, estimator="biased", **settings):
    x, y = (rows.detach().requires_grad_() for rows in (x, y))
    value = hsic(x, y, *kernels, estimator, **settings)
    parameters = [parameter for kernel in kernels for parameter in kernel.parameters()]
    return value.detach(), *torch.autograd.grad(value, [x, y, *parameters])


def assert_near(found, wanted, tolerance):
    for a, b in zip(found, wanted, strict=True):
        assert (a - b).norm() <= tolerance * b.norm() + 1e-14


@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@given(m=st.integers(2, 300), seed=st.integers(0, 99), unbiased=st.booleans())
def test_it_is_exact_when_the_rank_covers_the_rows(m, seed, unbiased):
    torch.manual_seed(seed)
    (x, y), estimator = sample(m, 3), "unbiased" if unbiased and m > 3 else "biased"
    wanted = reference.value_and_gradients(x, y, reference.laplacian(2), reference.gaussian(0.5), estimator)
    assert_near(results(x, y, (Laplacian(2.0), RBF(0.5)), estimator, rank=m), wanted, 1e-9)


@estimators
def test_it_is_exact_when_the_rank_covers_the_kernels(estimator):
    x, y = sample(600, 2)
    wanted = reference.value_and_gradients(x, y, reference.polynomial(3), reference.linear, estimator)
    assert_near(results(x, y, (Polynomial(3), Linear()), estimator, rank=10), wanted, 1e-8)


@estimators
@pytest.mark.parametrize(
    ("kernel", "tolerance"),
    [
        (lambda: Columns(RBF(learnable=True), [0]), 1e-4),
        (lambda: RBF(learnable=True), 0.02),
        (Cauchy, 0.02),
        (lambda: Laplacian(learnable=True), 0.2),
    ],
)
def test_value_and_all_gradients_are_near_exact(kernel, tolerance, estimator):
    (x, y), kernels = sample(1100, 3), (kernel(), RBF(learnable=True))
    found, wanted = (results(x, y, kernels, estimator, rank=rank) for rank in (128, None))
    assert_near(found, wanted, tolerance)
    assert_near(found[:1], wanted[:1], tolerance / 10)


@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@estimators
def test_blocks_remove_the_bias_of_few_features(estimator):
    x, y = sample(600, 20)
    y, kernels = y + x[:, 1:4] ** 2, (RBF(4.0), RBF(2.0))
    found = []
    for _ in range(30):
        order = torch.randperm(600)
        value, *gradients = results(x[order], y[order], kernels, estimator, rank=3)
        found.append([value, *(gradient[order.argsort()] for gradient in gradients)])
    means, wanted = [sum(each) / 30 for each in zip(*found, strict=True)], results(x, y, kernels, estimator)
    assert_near(means[:1], wanted[:1], 0.03)
    assert_near(means[1:], wanted[1:], 0.15)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 10_000,
        lambda x: x.round(),
        lambda x: x * (torch.rand(len(x), 1) > 0.94),
        lambda x: torch.cat([x[:1] + 1e6, x[1:]]),
        lambda x: x.sort(0).values,
        lambda x: x.half(),
    ],
    ids=["offset", "duplicates", "zeros", "outlier", "sorted", "half"],
)
def test_inputs_on_which_the_textbook_formula_fails(change):
    x = change(torch.randn(700, 2))
    y = (x - x.median(0).values).float().tanh()[:, :1] + 0.3 * torch.randn(700, 1)
    kernels = RBF(), RBF()
    with torch.autocast("cpu", torch.bfloat16):
        found = results(x, y, kernels, rank=128)
    wanted = reference.value_and_gradients(x, y, *(reference.gaussian(k.sigma) for k in kernels))
    assert found[0].dtype == torch.float32
    assert_near(found, wanted, 0.01)


@pytest.mark.parametrize("kernel", [RBF, Linear])
def test_a_constant_depends_on_nothing(kernel):
    with warnings.catch_warnings(action="ignore"):
        found = results(torch.randn(600, 9), torch.ones(600), (RBF(), kernel()), rank=8)
    assert found[0].abs() < 1e-12
    assert found[1].norm() < 1e-12
    assert found[2].isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_bad_number_is_refused(bad):
    x, y = sample(600, 2)
    y[431] = bad
    with pytest.raises(KernwerkError, match="NaN or infinity in y"):
        hsic(x, y, RBF(1.0), RBF(1.0), rank=16)


def test_it_repeats_itself_and_leaves_the_random_state_alone():
    (x, y), kernels = sample(600, 9), (RBF(), RBF())
    state = torch.get_rng_state()
    first = results(x, y, kernels, rank=64)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(1)
    assert all(map(torch.equal, first, results(x, y, kernels, rank=64)))
    with torch.inference_mode():
        assert hsic(x, y, *kernels, rank=64) == pytest.approx(first[0].item(), rel=1e-12)


def test_too_few_features_are_warned_of():
    x, y = torch.randn(2, 3000, 2)
    with pytest.warns(KernwerkWarning, match="rank=8 captures too little of the kernel on x"):
        hsic(x, y[:, 0], RBF(0.2), RBF(), rank=8)
    hsic(x, y[:, 0], RBF(0.2), RBF(), rank=256)


class OneOfSeveral(Ranks):
    """Sums over the ranks in one process: each run supplies what the run before it found."""

    def first(self, value):
        return value

    def sum(self, tensor):
        found, before = self.group
        found.append(tensor.detach().clone())
        return before[len(found) - 1].clone() if before else found[-1].clone()


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_divide_the_rows_even_if_one_gets_none(count):
    (x, y), prediction = sample(700, 4), torch.zeros(700, 1, dtype=torch.float64, requires_grad=True)

    def step(ranks):
        loss = HSICLoss(Cauchy(), RBF(1.0, learnable=True), rank=32)
        loss.divide_among(ranks)
        value = loss(prediction, y, x)
        return value.detach(), *torch.autograd.grad(value, [prediction, *loss.parameters()])

    totals = []
    for _ in range(3):
        parts = [[] for _ in range(count)]
        found = [step(OneOfSeveral(index, count, (parts[index], totals))) for index in range(count)]
        totals = [sum(each) for each in zip(*parts, strict=True)]
    assert max(part[0][-1, -1] for part in parts) < totals[0][-1, -1] == 700
    for each in found:
        assert_near(each, step(Ranks()), 1e-6)


@pytest.mark.slow
def test_a_run_trains_the_same_model(kernwerk):
    x, y = sample(900, 3)
    lines = [",".join(map(str, row)) for row in torch.cat([x, y], 1).tolist()]
    with open("rows.csv", "w") as file:
        file.write("\n".join(["a,b,c,y", *lines]))
    command = "train data=table data.path=rows.csv data.target=y loss=hsic"
    command += " solver.batch_size=400 trainer.max_epochs=15"
    exact, near = kernwerk(command).metrics, kernwerk(command, "loss.rank=64").metrics
    assert near["validation/mse"] == pytest.approx(exact["validation/mse"], rel=1e-3)
    assert near["validation/mse"] != exact["validation/mse"]
