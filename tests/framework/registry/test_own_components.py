"""Models, losses and settings given by `_target_`, or as objects."""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

from kernwerk import Data, KernwerkError, Problem, Shape, Split, build, fit, hookimpl, read_tensors, register
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.losses import SquaredError
from kernwerk_plugins.models import MLP
from kernwerk_plugins.solvers import LeastSquares

ONE = Shape((3,), ("y",))
NETWORK = {
    "_target_": "torch.nn.Sequential",
    "_args_": [
        {"_target_": "torch.nn.LazyLinear", "out_features": 5},
        {"_target_": "torch.nn.Tanh"},
        {"_target_": "torch.nn.Linear", "in_features": 5, "out_features": 1},
    ],
}
OWN = """
from collections.abc import Callable
from typing import Any, Literal
import torch
from torch import nn
from kernwerk import Model
from kernwerk_plugins.solvers import LeastSquares

class Around(Model):
    def __init__(self, shape, body: nn.Module):
        super().__init__(shape)
        self.body = body

class Tuned(LeastSquares):
    def __init__(self, maker: Literal["adam"] | Callable[..., Any] = "adam", keys: dict[str, Any] = {}):
        self.maker, self.keys = maker, keys

class Untyped(LeastSquares):
    def __init__(self, part=None):
        self.part = part

def noise(rows):
    return torch.utils.data.TensorDataset(torch.randn(rows, 3), torch.randn(rows))

def sized(shape, bias=True):
    return nn.Linear(shape.n_features, shape.n_outputs, bias)

def pinball(prediction, target, level=0.5):
    return ((target - prediction) * (level - (target < prediction).float())).mean()

def make_loss(delta):
    return nn.HuberLoss(delta=delta)
"""


@pytest.fixture(autouse=True)
def own_module(isolated, monkeypatch):
    Path("own_parts.py").write_text(OWN)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("own_parts", None)


@pytest.mark.parametrize("config", [NETWORK, {"_target_": "own_parts.Around", "body": NETWORK["_args_"][2]}])
def test_a_model_draws_its_weights_when_the_factory_is_called(config):
    factory, weights = build("model", config), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        weights.append(nn.utils.parameters_to_vector(factory(ONE).parameters()))
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


def test_the_shape_reaches_those_that_ask_for_it():
    assert build("model", {"_target_": "own_parts.sized", "bias": False})(ONE).module.weight.shape == (1, 3)
    model = build("model", {"_target_": "kernwerk_plugins.models.MLP", "width": 7})(ONE)
    assert (type(model), model.layers[1].weight.shape) == (MLP, (7, 3))
    assert type(build("model", MLP)(ONE)) is MLP


def test_objects_come_back_themselves():
    module, model = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1).eval(), nn.Flatten(0)), MLP(ONE)
    adapter, x = build("model", module)(ONE), torch.randn(4, 3)
    assert adapter.module is module
    assert [layer.training for layer in module] == [True, False, True]
    assert torch.equal(adapter(x), module(x)[:, None])
    assert build("model", model)(ONE) is model
    for kind, given in (("loss", SquaredError()), ("solver", LeastSquares()), ("kernel", RBF())):
        assert build(kind, given) is given


def test_features_come_through_the_adapter():
    loss, rows = SquaredError(), Split(torch.randn(4, 3), torch.randn(4, 1))
    loss.needs_features = True
    for config, layers in ((NETWORK, 2), ({**NETWORK, "feature_layer": "0"}, 1)):
        model = build("model", config)(ONE)
        features = Problem(model, loss, rows, 0).forward(rows)[1].features
        assert torch.equal(features, model.module[:layers](rows.inputs))


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("model", nn.Linear(3, 2), r"\(2, 2\) for 2 samples, not \(2, 1\)"),
        ("model", nn.Linear(4, 1), r"must take inputs of shape \(samples, 3\)"),
        ("model", nn.LSTM(3, 1), "returns a tuple"),
        ("model", MLP(Shape((4,), ("y",))), "was built for"),
        ("model", {"_target_": "torch.nn.Linear", "in_feature": 3}, "Did you mean 'in_features'"),
        ("model", {"_target_": "torch.nn.Linear"}, "cannot be built: TypeError"),
        ("model", {"_target_": "torch.nn.Absent"}, "cannot be imported"),
        ("model", {"_target_": "fractions.Fraction"}, "must be a torch.nn.Module"),
        ("model", {"_target_": "own_parts.Around"}, r"needs model.body=\.\.\."),
        ("model", {"_name_": "Net", "_object_": "mine.Net"}, "the object mine.Net"),
        ("kernel", {"_target_": "torch.nn.ReLU"}, "must be a kernwerk.Kernel, not ReLU"),
        ("solver", nn.ReLU(), "must be a kernwerk.Solver"),
        ("loss", nn.MSELoss, "Give an instance"),
        ("loss", {"_target_": "own_parts.pinball", "levl": 1}, "Did you mean 'level'"),
        ("solver", {"_target_": "own_parts.Tuned", "maker": {"_target_": "torch.optim.SGD", "l": 1}}, "'lr'"),
    ],
)
def test_refusals(kind, config, message):
    with pytest.raises(KernwerkError, match=message):
        build(kind, config)(ONE)


def test_plain_losses_give_their_own_values():
    p, t = torch.randn(6, 1), torch.randn(6)
    r = (t - p[:, 0]).numpy()
    for config, expected in [
        (nn.L1Loss(), np.abs(r).mean()),
        (nn.MSELoss(reduction="none"), (r**2).mean()),
        ({"_target_": "torch.nn.functional.l1_loss"}, np.abs(r).mean()),
        ({"_target_": "own_parts.pinball", "level": 0.9}, np.maximum(0.9 * r, -0.1 * r).mean()),
        ({"_target_": "own_parts.make_loss", "delta": 100}, (r**2).mean() / 2),
        ({"_name_": "sum", "losses": [{"_target_": "torch.nn.L1Loss"}, "mae"]}, 2 * np.abs(r).mean()),
    ]:
        assert build("loss", config)(p, t, None).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.NLLLoss(),
        functional.nll_loss,
        lambda scores, labels: -scores.log_softmax(1)[torch.arange(len(labels)), labels].mean(),
    ],
)
def test_losses_of_class_indices(loss):
    scores, labels = torch.randn(3, 3), torch.tensor([2, 0, 0])
    expected = (scores.exp().sum(1).log() - scores[range(3), labels]).mean()
    torch.testing.assert_close(build("loss", loss)(scores, torch.eye(3)[labels], None), expected)


@pytest.mark.parametrize(
    "loss", [lambda p, t: (p.squeeze(1) - t).abs().mean(), lambda p, t: functional.mse_loss(p[:, 0], t)]
)
def test_a_loss_that_broadcasts_is_refused(loss):
    with pytest.raises(KernwerkError, match="squeeze both or neither"):
        build("loss", loss)(torch.randn(5, 1), torch.randn(5, 1), None)


def test_a_loss_of_kernwerks_kind_takes_names_and_targets_as_settings():
    kernel = {"_target_": "kernwerk_plugins.kernels.Laplacian", "sigma": 3}
    for head in ({"_name_": "hsic"}, {"_target_": "kernwerk_plugins.hsic.HSICLoss"}):
        loss = build("loss", {**head, "input_kernel": kernel, "residual_kernel": "linear"})
        assert {"Laplacian", "Linear"} <= {type(part).__name__ for part in loss.modules()}


def test_a_callable_setting_becomes_a_partial_and_a_dictionary_stays_a_config():
    sgd = {"_target_": "torch.optim.SGD", "momentum": 0.5}
    solver = build("solver", {"_target_": "own_parts.Tuned", "maker": sgd, "keys": {"inner": sgd}})
    assert (solver.maker.func, solver.maker.keywords) == (torch.optim.SGD, {"momentum": 0.5})
    assert solver.keys == {"inner": sgd}
    given = {"_target_": "own_parts.Tuned", "maker": partial(torch.optim.SGD, momentum=0.5)}
    assert build("solver", given).maker is given["maker"]


def test_a_registered_component_gets_an_untyped_setting_as_it_is(add_site):
    from own_parts import Untyped

    class Hooks:
        @hookimpl
        def register_solvers(self):
            return {"untyped": Untyped}

    register(Hooks)
    relu = {"_target_": "torch.nn.ReLU"}
    assert build("solver", {"_name_": "untyped", "part": relu}).part == relu
    assert isinstance(build("solver", {"_target_": "own_parts.Untyped", "part": relu}).part, nn.ReLU)


def test_a_loss_of_counts_or_probabilities_refuses_standardised_targets():
    def wrapped(prediction, target):
        return nn.functional.binary_cross_entropy_with_logits(prediction, target=target)

    with pytest.raises(KernwerkError, match="got negative targets"):
        build("loss", wrapped)(torch.zeros(2, 1), torch.tensor([[-1.0], [1.0]]))
    with pytest.raises(KernwerkError, match="got negative targets"):
        build("loss", nn.PoissonNLLLoss())(torch.zeros(2), torch.tensor([-1.0, 1.0]), None)


def test_a_loss_of_probabilities_says_when_it_gets_logits():
    fresh, used, labels = build("loss", nn.BCELoss()), build("loss", nn.BCELoss()), torch.ones(2, 1)
    used(labels / 2, labels)
    for loss in fresh, used:
        with pytest.raises(KernwerkError, match=r"takes probabilities.*BCEWithLogitsLoss"):
            loss(2 * labels, labels)


def test_data_comes_as_an_object_or_is_made_under_the_seed():
    pairs = [(torch.full((3,), float(i)), i % 2) for i in range(6)]
    assert build("data", pairs).load(0).train.targets.tolist() == [0, 1] * 3
    dataset = build("data", {"_target_": "own_parts.noise", "rows": 5})
    first, again, other = (dataset.load(seed).train.inputs for seed in (1, 1, 2))
    assert first.shape == (5, 3)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_run_of_targets_predicts_only_on_trust(kernwerk, table):
    own = "model._target_=own_parts.sized loss._target_=torch.nn.L1Loss solver.lr=0.05 trainer.max_epochs=20"
    run = kernwerk(
        "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind", own
    )
    assert run.metrics["target/mse"] < 0.2
    predict = f"predict run={run.folder} data.path=shifted.csv"
    assert "trust=true" in kernwerk(predict).error
    predicted = pd.read_csv(kernwerk(predict, "trust=true").folder / "predictions.csv")["predicted_y"]
    assert np.mean((predicted - table[1]["y"]) ** 2) == pytest.approx(run.metrics["target/mse"], rel=1e-4)


def test_compare_takes_targets(kernwerk, table):
    run = kernwerk(
        "compare data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind",
        "model._target_=own_parts.sized losses=[{_target_:torch.nn.L1Loss}] seeds=1 baselines=[ridge]",
        "trainer.max_steps=2 trainer.devices=1",
    )
    assert any("L1Loss" in key for key in run.metrics)
    assert "model=sized" in (run.folder / "report.html").read_text("utf-8")


def test_a_checkpoint_describes_objects_by_primitives_and_names_their_packages():
    data = Data(ONE, Split(torch.randn(20, 3), torch.randn(20, 1)))

    def checkpoint(model, solver):
        fit(data, model, "mse", solver, trainer={"max_steps": 1}).save("model.ckpt", overwrite=True)
        content = read_tensors("model.ckpt")
        assert json.loads(json.dumps(content["config"])) == content["config"]
        return content

    sgd = {"_name_": "gradient", "optimizer": partial(torch.optim.SGD, momentum=0.5)}
    linear = checkpoint(nn.Linear(3, 1), sgd)
    assert linear["config"]["model"] == {"_name_": "Linear", "_object_": "torch.nn.modules.linear.Linear"}
    described = {"_name_": "SGD", "_object_": "torch.optim.sgd.SGD", "momentum": 0.5}
    assert linear["config"]["solver"]["optimizer"] == described
    assert linear["packages"] == checkpoint(NETWORK, "gradient")["packages"] == ["torch"]
    kernels = {"_name_": "matrix_kernel", "kernels": [RBF()], "rank": np.int64(3)}
    nested = checkpoint(kernels, {"_name_": "block_descent", "lam": 0.1})["config"]["model"]
    assert (nested["rank"], nested["kernels"][0]["_name_"]) == (3, "RBF")
