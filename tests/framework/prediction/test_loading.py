"""What `load` imports, and where it puts the model."""

import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kernwerk import (
    Data,
    ImagePreprocessing,
    KernwerkError,
    Model,
    Predictor,
    Shape,
    Split,
    fit,
    load,
)

PRETEND_GPU = (
    Path(os.environ.get("KERNWERK_DATA", Path(__file__).parents[4] / "shared/data")).parent
    / "tools/pretend_gpu"
)
SHORT = {"max_steps": 5}
ON_A_GPU = """
import numpy as np, torch
from kernwerk import load

rows = np.load("rows.npy")
for name in ("mlp", "trees", "matrix_kernel"):
    usual, moved, seen = load(f"{name}.ckpt"), load(f"{name}.ckpt", device="cuda"), []
    moved.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].device.type))
    np.testing.assert_allclose(moved.predict(rows), usual.predict(rows), rtol=1e-4)
    assert (usual.device.type, moved.device.type, seen) == ("cpu", "cuda", ["cuda"])
    outputs = moved.to_module()(torch.tensor(rows, device="cuda"))
    np.testing.assert_allclose(outputs.cpu(), usual.scores(rows), rtol=1e-4)
    moved.set_target_mean(3, torch.tensor(rows, device="cuda")).save("moved.ckpt", overwrite=True)
    assert abs(load("moved.ckpt").predict(rows).mean() - 3) < 1e-4
assert load("mlp.ckpt", device="auto").device.type == "cuda"
"""


def network():
    return nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 1))


def unscaled_checkpoint(shape, module, **more):
    """Of a model that works in the data's own units."""
    same = {"mean": torch.zeros(()).double(), "scale": torch.ones(()).double()}
    entries = {"shape": asdict(shape), "dtype": "float32", "inputs": same, "targets": same, "config": {}}
    return entries | {"offset": torch.zeros(1), "model": module.state_dict(prefix="module."), **more}


@pytest.fixture
def data():
    x = 5 + 3 * torch.randn(60, 2)
    return Data(Shape((2,), ("y",)), Split(x, 100 + x[:, :1] - x[:, 1:]))


@pytest.fixture
def telltale(monkeypatch):
    """A module that is in `sys.modules` only once something has imported it."""
    Path("telltale.py").write_text(
        "from torch.nn import Linear\nfrom torchvision.transforms import Grayscale"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("telltale", None)


def test_a_target_is_imported_only_on_trust(data, telltale):
    config = {"_target_": "telltale.Linear", "in_features": 2, "out_features": 1}
    trained, x = fit(data, config, "mse", trainer=SHORT), data.train.inputs
    trained.save("own.ckpt")
    del sys.modules["telltale"]
    for trust in (False, "false"):
        with pytest.raises(KernwerkError, match=r"'telltale.Linear'.*trust=True"):
            load("own.ckpt", trust=trust)
    np.testing.assert_array_equal(load("own.ckpt", model=nn.Linear(2, 1)).predict(x), trained.predict(x))
    assert "telltale" not in sys.modules
    np.testing.assert_array_equal(load("own.ckpt", trust=True).predict(x), trained.predict(x))


@pytest.mark.parametrize(
    "config",
    [
        {"_name_": "matrix_kernel", "kernels": ["rbf", {"_target_": "telltale.Linear"}]},
        {
            "_name_": "matrix_kernel",
            "kernels": ({"_name_": "sum", "kernels": [{"_target_": "telltale.Linear"}]},),
        },
        {"_name_": "mlp", "width": {"_target_": "telltale.Linear"}},
        {"_name_": "Linear", "_object_": "telltale.Linear"},
    ],
)
def test_no_part_of_a_stored_config_is_imported(data, telltale, config):
    fit(data, "linear", "mse", "least_squares", intervals=False).save("line.ckpt")
    content = torch.load("line.ckpt")
    with pytest.raises(KernwerkError, match=r"telltale\.Linear"):
        Predictor({**content, "config": {"model": config}})
    assert "telltale" not in sys.modules


def test_image_files_get_the_stored_transform_only_on_trust(telltale):
    pixels = np.random.default_rng(0).integers(256, size=(3, 3), dtype=np.uint8)
    Path("new").mkdir()
    for number, colour in enumerate(pixels):
        Image.new("RGB", (6, 6), tuple(colour.tolist())).save(f"new/{number}.png")
    shape, layer = Shape((3, 2, 2), ("y",)), nn.Sequential(nn.Flatten(), nn.Linear(12, 1))
    grey = {"_target_": "telltale.Grayscale", "num_output_channels": 3}
    content = unscaled_checkpoint(
        shape, layer, images=asdict(ImagePreprocessing(2, (0, 0, 0), (1, 1, 1), grey))
    )
    with pytest.raises(KernwerkError, match="image transform would import"):
        Predictor(content, model=layer).predict("new")
    assert "telltale" not in sys.modules
    luma = (pixels @ [0.299, 0.587, 0.114]).round() / 255
    expected = luma * layer[1].weight.sum().item() + layer[1].bias.item()
    trusting = Predictor(content, model=layer, trust=True)
    np.testing.assert_allclose(trusting.predict("new"), expected, atol=1e-6)
    np.testing.assert_allclose(
        trusting.predict([Path("new/2.png"), "new/0.png"]), expected[[2, 0]], atol=1e-6
    )


def test_an_object_is_trained_in_place_and_loaded_in_place(data):
    own, fresh, x = network(), network(), data.train.inputs
    before = own[0].weight.clone()
    trained = fit(data, own, nn.L1Loss(), trainer=SHORT)
    assert not torch.equal(own[0].weight, before)
    trained.save("own.ckpt")
    with pytest.raises(KernwerkError, match=r"Sequential.*model=\.\.\."):
        load("own.ckpt", trust=True)
    for model in (fresh, network):
        np.testing.assert_array_equal(load("own.ckpt", model=model).predict(x), trained.predict(x))
    assert torch.equal(fresh[0].weight, own[0].weight)
    assert own[1].training is fresh[1].training is True  # Or further training would have no dropout.
    with pytest.raises(KernwerkError, match="do not fit the model: Missing"):
        load("own.ckpt", model=nn.Linear(2, 1))


def test_a_data_set_is_predicted_in_order(data):
    trained, x, y = fit(data, "linear", "mse", "least_squares"), data.train.inputs, data.train.targets
    for rows in (TensorDataset(x, y), DataLoader(list(zip(x, y, strict=True)), 7), data.train):
        np.testing.assert_allclose(trained.predict(rows), y[:, 0], rtol=1e-5)


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_an_unusable_device_is_refused(data, device):
    fit(data, "linear", "mse", "least_squares").save("line.ckpt")
    with pytest.raises(KernwerkError, match=f"device '{device}' cannot be used"):
        load("line.ckpt", device=device)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_predictions_on_a_gpu_are_those_of_the_cpu(data):
    environment = dict(os.environ)
    if not torch.cuda.is_available():
        if not PRETEND_GPU.is_dir():
            pytest.skip("needs a CUDA device, or a pretend one")
        environment |= {"PYTHONPATH": os.pathsep.join([str(PRETEND_GPU), *sys.path]), "PRETEND_GPUS": "1"}
    for model, solver in (("mlp", "gradient"), ("trees", "boosting"), ("matrix_kernel", "block_descent")):
        fit(data, model, "mse", solver, trainer=SHORT, intervals=False).save(f"{model}.ckpt")
    np.save("rows.npy", data.train.inputs.numpy())
    finished = subprocess.run(
        [sys.executable, "-c", ON_A_GPU], env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr


def test_predicting_gives_each_layer_its_own_mode_back_even_after_an_error():
    module = network()
    module[1].eval()
    predictor = Predictor(unscaled_checkpoint(Shape((2,), ("y",)), module), model=module)
    module.register_forward_pre_hook(lambda *_: 1 / sum(layer.training for layer in module.modules()))
    with pytest.raises(ZeroDivisionError):
        predictor.predict([[0, 0]])
    assert [layer.training for layer in module.modules()] == [True, True, False, True]


def test_large_images_pass_through_a_few_at_a_time():
    class Brightness(Model):
        def forward(self, inputs):
            sizes.append(len(inputs))
            return inputs[:, 0, 0, :1]

    sizes, images = [], torch.arange(60.0).reshape(-1, 1, 1, 1).expand(-1, 3, 224, 224)
    model = Brightness(Shape((3, 224, 224), ("y",)))
    predictor = Predictor(unscaled_checkpoint(model.shape, model), model=model)
    assert predictor.predict(images).tolist() == list(range(60))
    assert max(sizes) <= 32
