"""model=torchvision. The "pretrained" weights are made here, so nothing is downloaded."""

import copy
import shutil
import sys
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision import models

from kernwerk import Data, KernwerkError, Problem, Shape, Split, build, fit, load
from kernwerk_plugins.losses import SquaredError
from kernwerk_plugins.models import TorchVision

NAME = "shufflenet_v2_x0_5"
SHAPE = Shape((3, 32, 32), ("cat", "dog"), classification=True)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A network with batch statistics of its own, and the file of its weights."""
    torch.manual_seed(0)
    network, file = models.get_model(NAME), tmp_path_factory.mktemp("weights") / "weights.pt"
    with torch.no_grad():
        for _ in range(20):
            network(torch.randn(4, 3, 32, 32))
    torch.save(network.state_dict(), file)
    return network.eval(), file


@pytest.fixture
def pretrained(isolated, trained):
    """That network, with its weights in weights.pt. Tests must leave it as it is."""
    network, file = trained
    shutil.copy(file, "weights.pt")
    return network


@pytest.fixture
def data():
    return Data(SHAPE, Split(torch.randn(20, 3, 32, 32), torch.arange(20) % 2))


def features(model, inputs):
    loss = SquaredError()
    loss.needs_features = True
    rows = Split(inputs, inputs)
    return Problem(model.eval(), loss, rows, 0).forward(rows)[1].features


def test_every_source_of_weights_gives_the_pretrained_features(pretrained, monkeypatch):
    state = pretrained.state_dict()
    save_file(state, "weights.safetensors")
    torch.save({"epoch": 3, "state_dict": pretrained.state_dict(prefix="net.")}, "lightning.ckpt")
    torch.save({key: value for key, value in state.items() if not key.startswith("fc.")}, "headless.pt")
    Path("torch/hub/checkpoints").mkdir(parents=True)
    shutil.copy(
        "weights.pt", f"torch/hub/checkpoints/{Path(models.get_model_weights(NAME).DEFAULT.url).name}"
    )
    hub = {("maker/net.in1k", "model.safetensors"): "weights.safetensors"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *file: hub[file])
    x, headless = torch.randn(3, 3, 32, 32), copy.deepcopy(pretrained)
    headless.fc = nn.Identity()
    expected = headless(x)
    files = ["weights.pt", "weights.safetensors", "lightning.ckpt", "headless.pt"]
    for weights in [*files, "DEFAULT", "IMAGENET1K_V1", "maker/net.in1k"]:
        model = TorchVision(SHAPE, NAME, weights)
        assert torch.equal(features(model, x), expected), weights
        assert model(x).shape == (3, 2)


@pytest.mark.parametrize("classes", [True, False])
def test_a_new_head_starts_from_ridge_regression_and_a_fitted_one_is_kept(pretrained, data, classes):
    rows = data.train if classes else Split(data.train.inputs, data.train.inputs[:, :1].mean((2, 3)))
    model = TorchVision(SHAPE if classes else Shape((3, 32, 32), ("y",)), NAME, "weights.pt")
    model.prepare(rows)
    assert model.training
    learned, outputs = features(model, rows.inputs).double(), model(rows.inputs).double()
    residuals = (torch.eye(2)[rows.targets] if classes else rows.targets) - outputs
    # Ridge's normal equations: the residuals sum to zero, and the features map them onto the weights.
    assert residuals.mean(0).abs().max() < 1e-4
    slope = residuals.T @ (learned - learned.mean(0))
    assert torch.cosine_similarity(slope.flatten(), model.network.fc.weight.flatten(), 0) > 0.999
    model.prepare(rows[:5])
    assert torch.equal(model(rows.inputs).double(), outputs)


def test_grey_images_and_a_chosen_feature_layer(pretrained):
    model, x = (
        TorchVision(Shape((1, 32, 32), ("y",)), NAME, "weights.pt", False, "conv1"),
        torch.randn(2, 1, 32, 32),
    )
    torch.testing.assert_close(features(model, x), pretrained.conv1(x.repeat(1, 3, 1, 1)).flatten(1))


@pytest.mark.parametrize(
    ("freeze", "changing"),
    [
        (True, {"fc"}),
        (["conv1", "stage[23]"], {"stage4", "conv5", "fc"}),
        ("stage*", {"conv1", "conv5", "fc"}),
    ],
)
def test_frozen_layers_keep_their_weights_and_statistics(pretrained, data, freeze, changing):
    model = TorchVision(SHAPE, NAME, "weights.pt", freeze)
    before = copy.deepcopy(model.network.state_dict())
    solver = {"_name_": "gradient", "weight_decay": 0.1, "batch_size": 9}
    fit(data, model, "cross_entropy", solver, trainer={"max_epochs": 2})
    changed = {
        key for key, value in model.network.state_dict().items() if not torch.equal(value, before[key])
    }
    assert {key.partition(".")[0] for key in changed} == changing
    assert {key.partition(".")[0] for key in changed if "running_mean" in key} == changing - {"fc"}


def test_a_run_opens_without_its_weights_and_starts_another(pretrained, data):
    config = {"_name_": "torchvision", "name": NAME, "weights": "weights.pt"}
    first, x = fit(data, config, "cross_entropy", trainer={"max_steps": 2}), data.train.inputs
    first.save("first")
    Path("weights.pt").unlink()
    np.testing.assert_array_equal(load("first").scores(x), first.scores(x))
    assert torch.equal(TorchVision(SHAPE, NAME, "first").eval()(x), first.model.eval()(x))
    others = TorchVision(Shape(SHAPE.inputs, ("hen", "owl"), True), NAME, "first/model.ckpt")
    assert torch.equal(features(others, x), features(first.model, x))
    assert not torch.equal(others.network.fc.weight, first.model.network.fc.weight)


@pytest.mark.parametrize(
    ("settings", "rate"),
    [({}, 1e-4), ({"freeze": "conv1"}, 1e-4), ({"freeze": True}, 1e-3), ({"weights": None}, None)],
)
def test_a_resumed_model_has_the_default_rate_of_a_new_one(pretrained, settings, rate):
    factory = build("model", {"_name_": "torchvision", "name": NAME, "weights": "weights.pt", **settings})
    assert factory(SHAPE).default_lr == factory.for_restoring(SHAPE).default_lr == rate


@pytest.mark.parametrize(
    "name",
    ["squeezenet1_1", "mobilenet_v3_small", "googlenet", pytest.param("vit_b_32", marks=pytest.mark.slow)],
)
def test_other_heads_are_found(name):
    model = TorchVision(SHAPE, name, None, freeze=True)
    assert [len(p) for p in model.parameters() if p.requires_grad] == [2, 2]
    x = torch.randn(3, 3, 32, 32)
    assert model(x).shape == (3, 2)
    assert features(model, x).shape[1] >= 512


@pytest.mark.slow
def test_a_run_resumes_without_its_initial_weights(pretrained, kernwerk):
    command = (
        f"data=digits model=torchvision model.name={NAME} model.weights=weights.pt model.freeze=stage* "
        "loss=cross_entropy solver.schedule=constant trainer.limit_train_batches=2"
    )
    whole = kernwerk(command, "trainer.max_epochs=2")
    kernwerk(command, "trainer.max_epochs=1", out="parts")
    Path("weights.pt").unlink()
    resumed, x = kernwerk(command, "trainer.max_epochs=2 resume=true", out="parts"), torch.randn(4, 1, 8, 8)
    assert resumed.metrics["solver/steps"] == 4
    np.testing.assert_array_equal(load(resumed.folder).scores(x), load(whole.folder).scores(x))


def test_a_network_that_checks_the_version_of_its_weights(data):
    save_file(state := models.mnasnet0_5().state_dict(), "weights.safetensors")
    config = {"_name_": "torchvision", "name": "mnasnet0_5", "weights": "weights.safetensors", "freeze": True}
    fit(data, config, "cross_entropy", trainer={"max_epochs": 2}).save("run")
    assert torch.equal(load("run").model.network.layers[0].weight, state["layers.0.weight"])


def test_weights_of_a_deeper_network_are_refused(pretrained):
    torch.save({**pretrained.state_dict(), "stage4.4.branch2.0.weight": torch.ones(1)}, "deeper.pt")
    with pytest.raises(KernwerkError, match=r"also have stage4\.4"):
        TorchVision(SHAPE, NAME, "deeper.pt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "resnet81"}, "Did you mean 'resnet"),
        ({"name": "fcn_resnet50"}, "Unknown torchvision classifier"),
        ({"name": "shufflenet_v2_x1_0"}, r"have stage2.* of \(24, 24, 1, 1\), not \(58"),
        ({"name": "squeezenet1_1"}, "lack features.0.weight"),
        ({"name": "squeezenet1_1", "shape": Shape((3, 8, 8), ("y",))}, "data.size=224"),
        ({"shape": Shape((5,), ("y",))}, "needs images"),
        ({"weights": "IMAGENET"}, "Did you mean 'IMAGENET1K_V1'"),
        ({"weights": "DEFAULT"}, "Could not get .*no network"),
        ({"weights": "maker/net"}, "from Hugging Face: .*no network"),
        ({"weights": "absent.pt"}, "no weights at absent.pt"),
        ({"weights": "runs/absent"}, "no weights at runs"),
        ({"weights": "runs"}, "no weights at runs"),
        ({"weights": "pickled.pt"}, "more than tensors"),
        ({"freeze": ["stag2"]}, "Did you mean 'stage2'"),
        ({"freeze": "*"}, "nothing to train"),
        ({"feature_layer": "con5"}, "Did you mean 'conv5'"),
    ],
)
def test_refusals(pretrained, settings, message):
    Path("runs").mkdir()
    torch.save(nn.ReLU(), "pickled.pt")
    with pytest.raises(KernwerkError, match=message):
        TorchVision(**{"shape": SHAPE, "name": NAME, "weights": "weights.pt", **settings})


def test_the_hub_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(KernwerkError, match=r"kernwerk\[hub\]"):
        TorchVision(SHAPE, NAME, "maker/net")
