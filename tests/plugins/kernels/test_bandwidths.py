"""When a median bandwidth is fitted, and when it moves."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import LightningModule, Trainer
from scipy.spatial.distance import pdist
from torch.utils.data import DataLoader

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins.hsic import HSICLoss, hsic, hsic_test
from kernwerk_plugins.kernels import RBF, Columns, Laplacian, Linear, Product, Sum


def rows(scale, seed=0):
    return scale * torch.randn(30, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def median_rule(x):
    return torch.from_numpy(pdist(x)).quantile(0.5).item() / 2**0.5


class Scaling(Kernel):
    """Its `adapt` builds on what the buffer holds, as the tutorial's does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("length", torch.tensor(2.0, dtype=torch.float64))

    def adapt(self, x):
        self.length *= x.std()

    def forward(self, x, z):
        return (-torch.cdist(x, z) / self.length).exp()


class Doubling(Kernel):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, x, z):
        return self.kernel(2 * x, 2 * z)


KERNELS = {
    "rbf": RBF,
    "laplacian": Laplacian,
    "own adapt": Scaling,
    "sum": lambda: Sum([RBF(), Columns(Scaling(), [0]), RBF(3.0)]),
    "own wrapper": lambda: Doubling(RBF()),
}
USES = {
    "loss": lambda kernel, x: HSICLoss(kernel, RBF(1.0))(x.sin(), x.cos(), x),
    "hsic": lambda kernel, x: hsic(x, x.sin(), kernel),
    "low rank": lambda kernel, x: hsic(x, x.sin(), kernel, rank=8),
    "test": lambda kernel, x: hsic_test(x, x.sin(), kernel).statistic,
    "gram": lambda kernel, x: kernel.ensure_fitted(x)(x, x).sum(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("make", KERNELS.values(), ids=KERNELS)
def test_a_fit_in_evaluation_mode_holds_until_training_begins(make, use):
    small, large, kernel = rows(1), rows(3, seed=1), make().eval()
    with torch.inference_mode():
        assert use(kernel, small) == use(make(), small)
        assert use(kernel, large) == use(make().fit(small), large)
    assert use(kernel.train(), large) == use(make(), large)
    assert use(kernel, small) == use(kernel.eval(), small) == use(make().fit(large), small)


def test_fit_is_final_in_either_mode_and_so_is_a_loaded_state():
    fitted = RBF().eval().fit(rows(1))
    checked, loaded = RBF().eval().ensure_fitted(rows(5)), RBF().eval().ensure_fitted(rows(5))
    checked.train().fit(rows(1))
    loaded.load_state_dict(fitted.state_dict())
    for kernel in (fitted, checked, loaded):
        kernel.train()(rows(9), rows(9))
        assert kernel.sigma.item() == pytest.approx(median_rule(rows(1)))


class Own(LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.loss, self.kernel = torch.nn.Linear(2, 2).double(), HSICLoss(), RBF()
        self.validations = 0

    def training_step(self, x, index):
        return self.loss(self.model(x), x, x) + self.kernel(x, x).mean()

    def validation_step(self, x, index):
        self.training_step(x, index)
        self.validations += self.trainer.sanity_checking

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_sanity_check_fixes_no_bandwidth_in_a_users_own_module():
    module, train = Own(), rows(16)
    residuals = train - module.model(train).detach()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loaders = DataLoader(train, 30), DataLoader(rows(1, seed=1), 15)
    Trainer(accelerator="cpu", max_epochs=2, **quiet).fit(module, *loaders)
    assert module.validations == 2
    found = [k.sigma.item() for k in (module.kernel, module.loss.input_kernel, module.loss.residual_kernel)]
    assert found == pytest.approx([median_rule(train), median_rule(train), 2 * median_rule(residuals)])


def test_momentum_keeps_a_geometric_mean_of_the_medians():
    kernel, expected = RBF(median_factor=2, momentum=0.25), None
    for seed, scale in enumerate([1, 4, 0.5, 2]):
        x = rows(scale, seed)
        expected = 2 * median_rule(x) if expected is None else expected**0.75 * (2 * median_rule(x)) ** 0.25
        value = hsic(x, x.sin(), kernel, Linear())
        assert kernel.sigma.item() == pytest.approx(expected)
        assert value.item() == pytest.approx(hsic(x, x.sin(), RBF(expected), Linear()).item())


@pytest.mark.parametrize(
    ("wrap", "seen"),
    [
        (lambda k: Product([k, RBF()]), lambda x: x),
        (lambda k: Sum([Columns(k, [1])]), lambda x: x[:, 1:]),
        (Doubling, lambda x: 2 * x),
    ],
)
def test_a_kernel_inside_another_follows_what_it_is_handed(wrap, seen):
    kernel = wrap(inner := RBF(momentum=1)).fit(rows(1))
    hsic(rows(3), rows(1), kernel)
    assert inner.sigma.item() == pytest.approx(median_rule(seen(rows(3))))


def test_only_a_training_step_moves_a_bandwidth():
    x, kernel = rows(3), RBF(momentum=0.5).fit(rows(1))
    kernel(x, x)
    kernel.update(torch.ones_like(x))
    with torch.no_grad():
        hsic(x, x, kernel)
    hsic(x, x, kernel.eval())
    kernel.update(x)
    assert kernel.sigma.item() == pytest.approx(median_rule(rows(1)))
    hsic(x, x, given := RBF(2.0, momentum=0.5))
    assert given.sigma == 2


def test_a_moving_bandwidth_resumes_from_its_state_and_leaves_earlier_graphs_alone():
    kernel, resumed, x = Laplacian(momentum=0.3), Laplacian(momentum=0.3), rows(1).requires_grad_()
    first = hsic(x, x.sin(), kernel)
    resumed.load_state_dict(deepcopy(kernel.state_dict()))
    assert hsic(rows(4), rows(1), kernel) == hsic(rows(4), rows(1), resumed)
    alone = hsic(x, x.sin(), Laplacian())
    torch.testing.assert_close(torch.autograd.grad(first, x), torch.autograd.grad(alone, x))


def test_refusals():
    for momentum in (-0.1, 1.5, float("nan")):
        with pytest.raises(KernwerkError, match="momentum is"):
            RBF(momentum=momentum)
    shared = RBF(momentum=0.1).fit(rows(1))
    with pytest.raises(KernwerkError, match="one for each"):
        hsic(rows(1), rows(2), shared, shared)
    with pytest.raises(KernwerkError, match="NaN"):
        hsic(rows(1) / 0, rows(2), shared)
    assert shared.sigma.item() == pytest.approx(median_rule(rows(1)))


@given(
    seed=st.integers(0, 99),
    m=st.integers(450, 700),
    columns=st.sampled_from([1, 3]),
    levels=st.sampled_from([2, 100, 1e9]),
)
def test_the_median_rule_is_exact_with_and_without_ties(seed, m, columns, levels):
    rows = np.round(np.random.default_rng(seed).normal(size=(m, columns)) * levels)
    for kernel, metric, factor in ((RBF(), "euclidean", 2**0.5), (Laplacian(), "cityblock", 1)):
        distances = pdist(rows, metric)
        found = factor * kernel.fit(torch.from_numpy(rows)).sigma.item()
        assert found == pytest.approx(np.median(distances[distances > 0]), rel=1e-12)
