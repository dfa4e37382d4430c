"""A linear model, the networks of Greenfeld and Shalit's experiments, and torchvision's."""

from kernwerk import Model, hookimpl
from kernwerk_plugins.models._networks import CNN, MLP, LinearModel
from kernwerk_plugins.models._torchvision import TorchVision

__all__ = ["CNN", "MLP", "LinearModel", "TorchVision"]


@hookimpl
def register_models() -> dict[str, type[Model]]:
    return {"linear": LinearModel, "mlp": MLP, "cnn": CNN, "torchvision": TorchVision}
