"""`to_module`, through `torch.export`, against `predict`."""

from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from torch import nn

from kernwerk import Data, Kernel, KernwerkError, KernwerkWarning, Predictor, Shape, Split, fit

pytestmark = pytest.mark.filterwarnings("ignore:Block descent did not converge")

SHORT = {"max_steps": 4}
KERNELS = ["laplacian", "polynomial", {"_name_": "product", "kernels": ["rbf", "linear"]}]
DESCENT = {"_name_": "block_descent", "lam": 0.01}


class Cauchy(Kernel):
    """As plugins write one. By default, `cdist` chooses its method by the number of rows."""

    def forward(self, x, z):
        return 1 / (1 + torch.cdist(x, z).square())


CASES = {
    "linear": ("linear", "hsic", "gradient"),
    "mlp": ({"_name_": "mlp", "width": 8}, "hsic", "gradient"),
    "trees": ("trees", "mse", {"_name_": "boosting", "trees": 5, "leaves": 6}),
    "matrix_kernel": ({"_name_": "matrix_kernel", "by": "input"}, "mse", DESCENT),
    "matrix_kernel average": ("matrix_kernel", "mse", "block_descent"),
    "other kernels": ({"_name_": "matrix_kernel", "kernels": KERNELS}, "mse", DESCENT),
    "plugin's kernel": ({"_name_": "matrix_kernel", "kernels": [Cauchy()], "by": "input"}, "mse", DESCENT),
    "low rank": ({"_name_": "matrix_kernel", "by": "input", "rank": 12}, "mse", DESCENT),
    "kernel by gradient": ({"_name_": "matrix_kernel", "by": "input", "rank": 12}, "hsic", "gradient"),
    "own": (lambda: nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Linear(4, 2)), "hsic", "gradient"),
}
OF_IMAGES = {
    "cnn": {"_name_": "cnn", "width": 8},
    "torchvision": {"_name_": "torchvision", "name": "squeezenet1_1", "weights": None},
}


def exported(module, example):
    """After a round trip through a file, so that none of Kernwerk's code runs."""
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(program, "model.pt2")
    return torch.export.load("model.pt2").module().requires_grad_(False)  # Torch 2.9 does not store that.


def table(rows):
    """With a mean that float32 could not subtract, and a constant column."""
    x = torch.randn(rows, 3, dtype=torch.float64) * torch.tensor([1, 30, 0]) + torch.tensor([1e9, 0, 7])
    a, b = x[:, 0] - 1e9, x[:, 1] / 30
    return Split(x, torch.stack([500 + 20 * a.sin() + b, a * b], 1))


def classifier(model, *sample):
    x = 2 + torch.randn(40, *sample)
    data = Data(Shape(sample, ("a", "b", "c"), classification=True), Split(x, torch.arange(40) % 3))
    return fit(data, model, "cross_entropy", trainer=SHORT), x


def test_every_built_in_model_has_a_case():
    plugins = [point.load() for point in distribution("kernwerk").entry_points.select(group="kernwerk")]
    built_in = {name for plugin in plugins for name in getattr(plugin, "register_models", dict)()}
    assert {"linear", "trees"} <= built_in <= {*CASES, *OF_IMAGES, "vector_field"}


def test_a_vector_field_is_exported():
    train, new = table(40), table(600).inputs[:, :2]
    model = {"_name_": "vector_field", "weights": [1, 2], "bandwidths": [20, 30]}
    data = Data(Shape((2,), ("y", "z")), Split(train.inputs[:, :2], train.targets))
    predictor = fit(data, model, "mse", {"_name_": "vector_field", "lam": 0.01}, intervals=False)
    program = exported(predictor.to_module(), new[:4])
    for rows in (1, 600):
        np.testing.assert_allclose(program(new[:rows]), predictor.predict(new[:rows]), rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_exported_model_predicts_any_number_of_rows(case):
    if torch.__version__ < "2.10" and "matrix_kernel" in str(CASES[case][0]):
        pytest.skip("this torch cannot export a matrix kernel with a dynamic batch")
    predictor = fit(Data(Shape((3,), ("y", "z")), table(80)), *CASES[case], trainer=SHORT, intervals=False)
    predictor.set_target_mean([400, 3])
    new = table(1100).inputs + torch.tensor([0, 0, 1])
    before = predictor.predict(new)
    program = exported(predictor.to_module(), new[:4])
    for rows in (1, 7, 1100):
        np.testing.assert_allclose(program(new[:rows]), before[:rows], rtol=1e-6, atol=1e-5)
    np.testing.assert_array_equal(predictor.predict(new), before)


@pytest.mark.parametrize("case", ["cnn", pytest.param("torchvision", marks=pytest.mark.slow)])
def test_an_exported_classifier_gives_scores_or_probabilities(case):
    predictor, x = classifier(OF_IMAGES[case], 1, 20, 20)
    np.testing.assert_allclose(exported(predictor.to_module(), x[:2])(x), predictor.scores(x), atol=1e-5)
    shares = exported(predictor.to_module(probabilities=True), x[:2])(x)
    assert shares.dtype == torch.float32
    np.testing.assert_allclose(shares, predictor.probabilities(x), atol=1e-5)


def test_a_calibration_that_changes_classes_is_not_lost_silently():
    predictor, x = classifier("linear", 2)
    calibration = {"slopes": torch.tensor([1.0, 0]), "shift": torch.tensor([0, 0, 9.0]), "trusted": True}
    predictor.save("m.ckpt")
    shifted = Predictor({**torch.load("m.ckpt"), "calibration": calibration})
    with pytest.warns(KernwerkWarning, match="probabilities=True"):
        shifted.to_module()
    assert shifted.to_module(probabilities=True)(x).argmax(1).tolist() == [2] * 40
    assert set(shifted.predict(x)) == {"c"}


def test_refusals():
    predictor = fit(Data(Shape((3,), ("y", "z")), table(20)), "linear", "mse", "least_squares")
    with pytest.raises(KernwerkError, match="no probabilities"):
        predictor.to_module(probabilities=True)
    with pytest.raises(KernwerkError, match=r"must have \(rows, 3\)"):
        predictor.to_module()(torch.ones(5, 1))
