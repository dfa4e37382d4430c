"""Captures a model's learned features with a forward hook on one of its layers."""

from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from kernwerk._errors import KernwerkError

_TAP = "_feature_tap"


class _Tap:
    """A forward hook. It stays on its layer, because `torch.compile` does not notice hooks that change."""

    def __init__(self, model: nn.Module) -> None:
        self.seen: Tensor | None = None
        layer, self._reads_output = _feature_layer(model)
        self.handle = layer.register_forward_hook(self)

    def __call__(self, layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        self.seen = output if self._reads_output else arguments[0]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "seen": None}  # A tensor inside a graph cannot be copied.


def tap_features(model: nn.Module) -> None:
    """Install the hook, so that `take_features` can be called after each forward pass."""
    if _TAP not in vars(model):
        setattr(model, _TAP, _Tap(model))


def untap_features(model: nn.Module) -> None:
    if _TAP in vars(model):
        vars(model).pop(_TAP).handle.remove()


def take_features(model: nn.Module) -> Tensor:
    """The (n, features) of the last forward pass."""
    tap = vars(model)[_TAP]
    features, tap.seen = tap.seen, None
    if not isinstance(features, Tensor):
        raise KernwerkError(
            f"The feature layer of {type(model).__name__} did not run, or gave no tensor. Set the model's "
            "feature_layer to the name of a layer that it calls."
        )
    return features.reshape(len(features), -1)


def layer_of(model: nn.Module, chosen: nn.Module | str | None) -> nn.Module | None:
    try:
        return model.get_submodule(chosen) if isinstance(chosen, str) else chosen
    except AttributeError as error:
        raise KernwerkError(f"feature_layer={chosen} names no layer of the model: {error}.") from error


def _feature_layer(model: nn.Module) -> tuple[nn.Module, bool]:
    """The layer to hook, and whether the features are its output (True) or its input."""
    # Not an attribute of `Model`, where it would hide a subclass's layer of that name.
    chosen = layer_of(model, getattr(model, "feature_layer", None))
    if chosen is not None:
        return chosen, True
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    if not linear:
        raise KernwerkError(
            f"This loss needs learned features, but {type(model).__name__} has no linear layer whose input "
            "could serve. Use model=mlp, or give your model a feature_layer."
        )
    return _head_or_dropout(linear[-1], model), False


def _head_or_dropout(head: nn.Module, model: nn.Module) -> nn.Module:
    """The dropout just before `head`, or else `head`, so that features are read before dropout noise."""
    for stack in model.modules():
        for before, layer in pairwise(stack if isinstance(stack, nn.Sequential) else ()):
            if layer is head and isinstance(before, nn.Dropout):
                return before
    return head
