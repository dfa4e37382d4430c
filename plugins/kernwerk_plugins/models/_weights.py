"""Finds pretrained weights, and loads them into a network whose head is new."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from kernwerk import KernwerkError, Shape, check_choice, read_tensors

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HUB_FILE = "model.safetensors"
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
# Inception and GoogLeNet were trained with side classifiers, which are left out here.
_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")


def load_weights(network: nn.Module, name: str, head: str, weights: str, shape: Shape) -> bool:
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
            f"model.weights={repository} is no file, and its {_HUB_FILE} could not be fetched from Hugging "
            f"Face: {_first_line(error)}. Check the name and the network."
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
