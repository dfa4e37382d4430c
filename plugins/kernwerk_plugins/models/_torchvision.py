"""torchvision's image classifiers, for fine-tuning."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from kernwerk import KernwerkError, Model, Shape, Split, check_choice
from kernwerk.utils import as_list
from kernwerk_plugins.models._linear_probe import fit_head
from kernwerk_plugins.models._weights import load_weights

_DEFAULT_WEIGHTS = "DEFAULT"
# Adam's usual rate for a new layer, and a tenth of it for layers that must keep what they have learned.
_HEAD_LR, _FINE_TUNING_LR = 1e-3, 1e-4


class TorchVision(Model):
    """A torchvision classifier such as a ResNet, pretrained, with a new last layer for the data's outputs.

    It maps (n, channels, height, width) images of one or three channels to (n, outputs). With pretrained
    weights, `prepare` initialises the new layer by a linear probe.

    Args:
        shape: The data's shape.
        name: The architecture, as in `torchvision.models.list_models`.
        weights: A torchvision name such as "IMAGENET1K_V2"; a Hugging Face name such as
            "timm/resnet18.a1_in1k"; a file with a `state_dict`; or an earlier run. None starts at random.
        freeze: The layers that are not trained, by name or by a pattern such as "*bn*". True is all but the
            last. A frozen batch norm keeps its statistics too.
        feature_layer: The layer whose output a loss gets as features. By default they are the input of the
            last linear layer.

    Attributes:
        network: torchvision's module.
        default_lr: What `solver.lr=auto` stands for. None leaves it to the solver.
    """

    example_settings: ClassVar = [{"name": "shufflenet_v2_x0_5", "weights": None}]

    def __init__(
        self,
        shape: Shape,
        name: str = "resnet18",
        weights: str | None = _DEFAULT_WEIGHTS,
        freeze: bool | str | Sequence[str] = False,
        feature_layer: str | None = None,
    ) -> None:
        super().__init__(shape)
        if len(shape.inputs) != 3 or shape.inputs[0] not in (1, 3):
            raise KernwerkError(
                f"model=torchvision needs images of 1 or 3 channels, but a sample has shape {shape.inputs}. "
                "Use data=image_folder, or another model."
            )
        self.network = _build_network(name, shape)
        layers = dict(self.network.named_modules())
        head = [key for key, layer in layers.items() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
        if feature_layer is None and isinstance(layers[head], nn.Conv2d):  # SqueezeNet has no linear layer.
            feature_layer = "features"
        if feature_layer is not None:
            check_choice(f"layer of {name}:", feature_layer, filter(None, layers))
        self.feature_layer = feature_layer and f"network.{feature_layer}"
        self._head, self._frozen = head, _find_frozen_layers(layers, freeze, head, name)
        for key in self._frozen:
            for parameter in layers[key].parameters(recurse=False):
                parameter.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise KernwerkError(f"model.freeze={freeze} leaves nothing to train. Use model.freeze=true.")
        is_new = weights is not None and not load_weights(self.network, name, head, weights, shape)
        if is_new and isinstance(layers[head], nn.Linear):
            for parameter in layers[head].parameters():
                nn.init.zeros_(parameter)  # Zeros tell `prepare` that the head is not fitted yet.
        self.default_lr = self._learning_rate(pretrained=weights is not None)
        self.train()

    @classmethod
    def for_restoring(cls, shape: Shape, **settings: Any) -> Self:
        pretrained = settings.pop("weights", _DEFAULT_WEIGHTS) is not None
        model = cls(shape, weights=None, **settings)
        model.default_lr = model._learning_rate(pretrained)
        return model

    def prepare(self, train: Split) -> None:
        head = self.network.get_submodule(self._head)
        if isinstance(head, nn.Linear) and not head.weight.any():
            fit_head(self, head, train)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs.expand(-1, 3, -1, -1))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in map(self.network.get_submodule, self._frozen):
            if getattr(layer, "track_running_stats", False):
                layer.eval()
        return self

    def _learning_rate(self, pretrained: bool) -> float | None:
        trained = [key for key, parameter in self.network.named_parameters() if parameter.requires_grad]
        if all(key.startswith(f"{self._head}.") for key in trained):
            return _HEAD_LR
        return _FINE_TUNING_LR if pretrained else None


def _build_network(name: str, shape: Shape) -> nn.Module:
    """Build the network with random weights. Its layers never depend on `weights`, so runs open offline."""
    try:
        from torchvision import models
    except (ImportError, RuntimeError) as error:
        raise KernwerkError(
            f"torchvision does not import ({error}). Install the one for your torch."
        ) from error

    check_choice("torchvision classifier", name, models.list_models(models))
    _, height, width = shape.inputs
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):  # As their builders set them for pretrained weights.
        options = {"aux_logits": False, "transform_input": True, "init_weights": True}
    elif name.startswith("vit_"):
        options = {"image_size": height}
    try:
        network = models.get_model(name, weights=None, num_classes=shape.n_outputs, **options)
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, height, width))
    except (RuntimeError, AssertionError) as error:
        size = models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
        raise KernwerkError(
            f"{name} cannot take images of {height}×{width} pixels. Use data.size={size}, or another network."
        ) from error
    return network


def _find_frozen_layers(
    layers: dict[str, nn.Module], freeze: bool | str | Sequence[str], head: str, name: str
) -> list[str]:
    """List the names of the layers to freeze, including their sublayers."""
    if isinstance(freeze, bool):
        return [key for key in layers if freeze and key != head]
    frozen = []
    for pattern in as_list(freeze):
        matches = [key for key in layers if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")]
        if not matches:
            outermost_first = sorted(list(layers)[1:], key=lambda key: key.count("."))
            check_choice(f"layer of {name}:", pattern, outermost_first)
        frozen += matches
    return frozen
