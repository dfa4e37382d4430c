"""A linear model, and the networks of Greenfeld and Shalit's experiments."""

from kernwerk import Model, hookimpl
from kernwerk_plugins.models._linear import LinearModel
from kernwerk_plugins.models._networks import CNN, MLP

__all__ = ["CNN", "MLP", "LinearModel"]


@hookimpl
def register_models() -> dict[str, type[Model]]:
    return {"linear": LinearModel, "mlp": MLP, "cnn": CNN}
