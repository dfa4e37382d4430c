import pytest
import torch

from kernwerk import KernwerkError, Shape
from kernwerk_plugins.models import CNN, MLP, LinearModel

MNIST = Shape((1, 28, 28), tuple(range(10)), classification=True)


@pytest.mark.parametrize(
    ("make", "weights"),
    [
        (LinearModel, 785 * 10),
        (MLP, 785 * 256 + 257 * 256 + 257 * 10),
        (lambda shape: MLP(shape, depth=4, width=524), 785 * 524 + 3 * 525 * 524 + 525 * 10),
        (CNN, 26 * 32 + (32 * 25 + 1) * 64 + (64 * 49 + 1) * 524 + 525 * 10),
    ],
)
def test_models_have_the_papers_layers(make, weights):
    model = make(MNIST)
    assert model(torch.randn(3, 1, 28, 28)).shape == (3, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == weights


@pytest.mark.parametrize(
    ("cls", "key", "value"),
    [
        (LinearModel, "init", "ones"),
        (MLP, "depth", 0),
        (MLP, "width", 0),
        (MLP, "dropout", 1),
        (CNN, "width", 0),
        (CNN, "dropout", float("nan")),
    ],
)
def test_a_bad_setting_is_refused(cls, key, value):
    with pytest.raises(KernwerkError, match=f"{key} is {value!r}, but must be"):
        cls(MNIST, **{key: value})
