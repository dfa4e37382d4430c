"""CORAL, MMD, IRM and V-REx, against their papers' formulas."""

from itertools import combinations

import pytest
import torch
from torch.nn import functional

from kernwerk import Data, KernwerkError, KernwerkWarning, Shape, Split, build, fit, load
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.losses import CORAL, IRM, MMD, AbsoluteError, VREx

NAMES = ["coral", "mmd", "irm", "vrex"]
SIGMA = 1.5
#: Domain 5 has one row, and the domains 1, 3 and 4 have none.
GROUPS = torch.tensor([7, 0, 2] * 4 + [5, 0, 0, 2, 0])


def coral(domains, risk):
    distances = [(a.T.cov() - b.T.cov()).square().sum() for (*_, a), (*_, b) in combinations(domains, 2)]
    return sum(distances) / len(distances) / (4 * domains[0][2].shape[1] ** 2)


def mmd(domains, risk):
    def k(x, z):
        return (-(x[:, None] - z).square().sum(2) / (2 * SIGMA**2)).exp().mean()

    distances = [k(a, a) + k(b, b) - 2 * k(a, b) for (*_, a), (*_, b) in combinations(domains, 2)]
    return sum(distances) / len(distances)


def irm(domains, risk):
    w = torch.ones((), dtype=torch.float64, requires_grad=True)
    slopes = [torch.autograd.grad(risk(w * p, y), w, create_graph=True)[0] for p, y, _ in domains]
    return sum(slope**2 for slope in slopes) / len(slopes)


def vrex(domains, risk):
    risks = [risk(p, y) for p, y, _ in domains]
    return sum((each - sum(risks) / len(risks)) ** 2 for each in risks) / len(risks)


def batch(classes=True):
    prediction, features = (torch.randn(len(GROUPS), d, dtype=torch.float64).requires_grad_() for d in (3, 4))
    target = torch.randint(3, GROUPS.shape) if classes else torch.randn_like(prediction)
    return prediction, target, torch.zeros(len(GROUPS), 1), GROUPS, features


def penalty_of(formula, risk, prediction, target, _, groups, features):
    return formula(
        [(prediction[groups == g], target[groups == g], features[groups == g]) for g in (0, 2, 7)], risk
    )


@pytest.mark.parametrize(
    ("base", "risk"),
    [(None, functional.cross_entropy), (None, functional.mse_loss), (AbsoluteError(), functional.l1_loss)],
)
@pytest.mark.parametrize(("cls", "formula"), [(CORAL, coral), (MMD, mmd), (IRM, irm), (VREx, vrex)])
def test_values_and_gradients_are_those_of_the_papers(cls, formula, base, risk):
    given = prediction, target, _, _, features = batch(risk is functional.cross_entropy)
    loss = cls(base, 0.7, RBF(SIGMA)) if cls is MMD else cls(base, 0.7)
    values = loss(*given), risk(prediction, target) + 0.7 * penalty_of(formula, risk, *given)
    torch.testing.assert_close(*values, rtol=1e-12, atol=0)
    gradients = (torch.autograd.grad(v, [prediction, features], materialize_grads=True) for v in values)
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-14)
    with torch.inference_mode():  # As Lightning validates.
        copies = [part.clone() for part in given]
        torch.testing.assert_close(loss.eval()(*copies), values[1], rtol=1e-12, atol=0)


@pytest.mark.parametrize(("cls", "formula"), [(IRM, irm), (VREx, vrex)])
def test_the_weight_is_annealed_by_training_batches_and_resumes(cls, formula):
    given, loss, resumed = batch(), cls(weight=50, anneal_steps=2), cls(weight=50, anneal_steps=2)
    risk, penalty = (
        functional.cross_entropy(*given[:2]),
        penalty_of(formula, functional.cross_entropy, *given),
    )
    early, late = risk + penalty, risk / 50 + penalty
    torch.testing.assert_close([loss(*given), loss.eval()(*given)], [early, late])
    resumed.load_state_dict(loss.state_dict())
    torch.testing.assert_close([resumed(*given) for _ in range(3)], [early, late, late])


@pytest.mark.parametrize("name", NAMES)
def test_batches_without_two_domains_have_no_penalty_and_many_are_reported(name):
    prediction, target, inputs, _, features = batch()
    loss = build("loss", {"_name_": name, "weight": 1})
    for groups in [torch.zeros_like(GROUPS), torch.arange(len(GROUPS))] * 9 + [
        torch.eye(len(GROUPS))[0].long()
    ]:
        value = loss(prediction, target, inputs, groups, features)
        torch.testing.assert_close(value, functional.cross_entropy(prediction, target))
    with pytest.warns(KernwerkWarning, match="no penalty in 20 batches"):
        loss(prediction, target, inputs, groups, features)


@pytest.mark.parametrize("name", NAMES)
def test_mixed_precision_leaves_the_penalty_in_float32(name):
    prediction, target, inputs, groups, features = batch()
    given = prediction.bfloat16(), target, inputs, groups, features.bfloat16()
    with torch.autocast("cpu"):
        mixed = build("loss", name)(*given)
    torch.testing.assert_close(mixed, build("loss", name)(*given))


def test_what_cannot_work_is_refused():
    prediction, target, inputs, groups, features = batch()
    for call, message in [
        (lambda: IRM(HSICLoss()), "mean over rows"),
        (lambda: MMD(feature_kernel=RBF(learnable=True)), "ignoring the features"),
        (lambda: VREx()(prediction, target, inputs, groups / 2), "continuous attribute"),
        (lambda: CORAL()(prediction, target, inputs, groups, features.detach()), "no trained layer"),
        (lambda: CORAL()(prediction, target, inputs, groups), "features="),
    ]:
        with pytest.raises(KernwerkError, match=message):
            call()


def coloured(rows, mismatch, domain):
    """Coloured MNIST in two numbers: the shape tells the class in 75% of rows, and the colour varies."""
    shape = torch.randint(2, (rows,))
    label = shape ^ (torch.rand(rows) < 0.25)
    colour = label ^ (torch.rand(rows) < mismatch)
    return torch.stack([shape, colour], 1) + 0.15 * torch.randn(rows, 2), label, torch.full((rows,), domain)


@pytest.mark.parametrize("name", ["irm", "vrex"])
def test_a_feature_that_varies_between_domains_is_given_up(name):
    train = Split(*map(torch.cat, zip(coloured(2000, 0.05, 0), coloured(2000, 0.3, 1), strict=True)))
    data, (inputs, labels, _) = Data(Shape((2,), (0, 1), True), train, cv="rows"), coloured(1000, 0.9, 2)
    network, trainer = {"_name_": "mlp", "width": 16, "dropout": 0}, {"max_steps": 500}
    plain, penalised = (
        (fit(data, network, loss, trainer=trainer).predict(inputs) == labels.numpy()).mean()
        for loss in ("cross_entropy", {"_name_": name, "weight": 100})
    )
    assert plain < 0.35
    assert penalised > 0.6


@pytest.mark.usefixtures("undrawn")
@pytest.mark.filterwarnings("ignore:.*full weight")
@pytest.mark.parametrize("loss", ["mmd", "irm loss.anneal_steps=12"])
def test_a_resumed_run_is_exact(kernwerk, table, loss):
    command = f"data=table data.path=train.csv data.target=y data.group=kind model.width=8 loss={loss}"
    command += " solver.schedule=constant solver.patience=null"
    assert kernwerk(command, "trainer.max_steps=20", out="whole").code == 0
    assert kernwerk(command, "trainer.max_steps=7", out="parts").code == 0
    assert kernwerk(command, "trainer.max_steps=20 resume=true", out="parts").code == 0
    assert (load("whole").predict("shifted.csv") == load("parts").predict("shifted.csv")).all()


def test_early_stopping_waits_for_the_full_weight():
    rows = Split(torch.randn(100, 2), torch.randn(100, 1), torch.arange(100) % 2)
    data, solver = Data(Shape((2,), ("y",)), rows), {"_name_": "gradient", "patience": 1, "lr": 0.1}
    assert fit(data, "linear", VREx(anneal_steps=0), solver).solver_figures["steps"] < 30
    assert fit(data, "linear", VREx(anneal_steps=30), solver).solver_figures["steps"] > 60


def test_mmd_gains_nothing_by_shrinking_features_that_its_bandwidth_follows():
    given, loss = batch(), MMD()
    value, features = loss(*given), given[4]
    torch.testing.assert_close(value, MMD(feature_kernel=RBF(loss.feature_kernel.sigma.item()))(*given))
    (gradient,) = torch.autograd.grad(value, features)
    assert abs((gradient * features).sum()) < 1e-12 * gradient.norm()
