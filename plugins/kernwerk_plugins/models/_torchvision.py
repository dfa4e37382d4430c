"""torchvision's image classifiers: the model, its pretrained weights, and the linear probe."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from kernwerk import KernwerkError, Model, Shape, Split, align, check_choice, read_tensors
from kernwerk.utils import as_list

_DEFAULT_WEIGHTS = "DEFAULT"
# Adam's usual rate for a new layer, and a tenth of it for layers that must keep what they have learned.
_HEAD_LR, _FINE_TUNING_LR = 1e-3, 1e-4

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILE = "model.safetensors"
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
# Inception and GoogLeNet were trained with side classifiers, which are left out here.
_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")

# Limits on the time of the probe, and on the memory of one forward pass.
_MAX_ROWS, _CHUNK_ROWS = 2048, 32
# As multiples of the features' total variance. Leave-one-out error chooses among them.
_PENALTIES = torch.logspace(-2, 2, 9, dtype=torch.float64)


class TorchVision(Model):
    """A torchvision classifier such as a ResNet, pretrained, with a new last layer for the data's outputs.

    It maps (n, channels, height, width) images of one or three channels to (n, outputs). With pretrained
    weights, `prepare` initialises the new layer by a linear probe.

    The weights must cover every layer but the last, and a prefix such as `model.` is dropped from their
    names. The last layer is kept if it has the right size and, from an earlier run, the same outputs.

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
        is_new = weights is not None and not _load_weights(self.network, name, head, weights, shape)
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
            _fit_head(self, head, train)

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
            f"torchvision cannot be imported ({error}). Install the version that matches your torch."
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


def _load_weights(network: nn.Module, name: str, head: str, weights: str, shape: Shape) -> bool:
    """Load all layers, and the head if it matches the outputs. Return whether the head was loaded."""
    checkpoint = _load_checkpoint(name, weights)
    own = network.state_dict()
    found = _strip_prefix(_find_state_dict(checkpoint), next(iter(own)))
    # A Kernwerk run stores its outputs' names. Other weights can only be matched by shape.
    same_outputs = (
        "format_version" not in checkpoint or tuple(checkpoint["shape"]["outputs"]) == shape.outputs
    )
    new = {key: value for key, value in own.items() if key.startswith(f"{head}.")}
    has_head = same_outputs and all(key in found and found[key].shape == new[key].shape for key in new)
    if not has_head:
        found = {key: value for key, value in found.items() if not key.startswith(f"{head}.")} | new
    found = {key: value for key, value in found.items() if not key.startswith(_AUXILIARY)}
    mismatches = [
        *(f"lack {key}" for key in own if key not in found and not key.endswith("num_batches_tracked")),
        *(f"also have {key}" for key in found if key not in own),
        *(
            f"have {key} of {tuple(found[key].shape)}, not {tuple(own[key].shape)}"
            for key in own
            if key in found and found[key].shape != own[key].shape
        ),
    ]
    if mismatches:
        raise KernwerkError(
            f"The weights {weights} do not fit model.name={name}: they {mismatches[0]}. Name the "
            "architecture that they were trained in, and for a transformer use its image size."
        )
    own.update(found)  # It carries the layers' versions, without which MNASNet loads nothing.
    network.load_state_dict(own)
    return has_head


def _load_checkpoint(name: str, weights: str) -> Mapping[str, Any]:
    path = Path(weights).expanduser()
    if path.is_dir():
        return _read_weights(path / "model.ckpt")
    if path.is_file() or path.suffix in _SUFFIXES:
        return _read_weights(path)
    # A mistyped local path, such as runs/first, must not be looked up on the hub.
    if _HUB_NAME.fullmatch(weights) and not path.parent.is_dir():
        return _read_weights(_download_from_hub(weights))
    return _download_from_torchvision(name, weights) if path.name == weights else _read_weights(path)


def _download_from_torchvision(name: str, weights: str) -> Mapping[str, Any]:
    from torchvision import models

    known = models.get_model_weights(name).__members__
    check_choice(f"weights for {name}:", weights, known)
    try:
        # Through the builder, which renames the keys of old files.
        return models.get_model(name, weights=known[weights]).state_dict()
    except (OSError, RuntimeError) as error:
        raise KernwerkError(
            f"Could not get {known[weights].url}: {_first_line(error)}. Check the network, or set "
            "model.weights to a file, a Hugging Face name or null."
        ) from error


def _download_from_hub(repository: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise _missing_package_error(error) from error
    try:
        return Path(hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # The client raises its HTTP library's errors beside its own.
        raise KernwerkError(
            f"model.weights={repository} is not a file, and its {_HUB_FILE} could not be fetched from "
            f"Hugging Face: {_first_line(error)}. Check the name and the network."
        ) from error


def _read_weights(file: Path) -> Mapping[str, Any]:
    if not file.is_file():
        raise KernwerkError(f"There are no weights at {file}. Give a file, or the folder of a training run.")
    try:
        if file.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(file)
        return {**read_tensors(file)}
    except ImportError as error:
        raise _missing_package_error(error) from error
    except Exception as error:  # safetensors has its own, and the content may be no mapping.
        raise KernwerkError(
            f"{file} is damaged, or holds more than tensors. "
            "Copy it again from its source, or save the network's state_dict() alone."
        ) from error


def _find_state_dict(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    """Lightning nests it under "state_dict"; Kernwerk and torchvision's scripts, under "model"."""
    inner = next(
        (checkpoint[k] for k in ("model", "state_dict") if isinstance(checkpoint.get(k), Mapping)), checkpoint
    )
    return {str(key): value for key, value in inner.items() if isinstance(value, Tensor)}


def _strip_prefix(tensors: dict[str, Tensor], first: str) -> dict[str, Tensor]:
    """A network that was saved inside another module has that attribute's name before each key."""
    prefixes = [key.removesuffix(first) for key in tensors if f".{key}".endswith(f".{first}")]
    prefix = min(prefixes, key=len, default="")
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def _missing_package_error(error: ImportError) -> KernwerkError:
    return KernwerkError(f'These weights need {error.name}. Run pip install "kernwerk[hub]".')


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


@torch.no_grad()
def _fit_head(model: nn.Module, head: nn.Linear, train: Split) -> None:
    """Fit the head by ridge regression. From a random head, the first steps would train that layer alone."""
    from sklearn.linear_model import RidgeCV

    chosen = torch.linspace(0, len(train) - 1, min(len(train), _MAX_ROWS)).long()
    seen: list[Tensor] = []
    was_training = model.training
    with head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        model.eval()
        outputs = [model(train.inputs[part].to(head.weight)) for part in chosen.split(_CHUNK_ROWS)]
        model.train(was_training)
    features = torch.cat(seen).cpu().double()
    _, targets = align(torch.cat(outputs).cpu(), train.targets[chosen].cpu())
    variance = features.var(0, correction=0).sum()
    if variance:
        ridge = RidgeCV((variance * _PENALTIES).numpy()).fit(features.numpy(), targets.double().numpy())
        head.weight.copy_(torch.tensor(ridge.coef_).view_as(head.weight))
        head.bias.copy_(torch.tensor(ridge.intercept_))
