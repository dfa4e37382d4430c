"""The checkpoint file. It holds tensors and primitives only, so that loading it runs no code from it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kernwerk._errors import KernwerkError
from kernwerk._runs.folder import CHECKPOINT, replacing

FORMAT_VERSION = 2


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({**content, "format_version": FORMAT_VERSION}, file)
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.


def read_checkpoint(path: Path) -> dict[str, Any]:
    file = path / CHECKPOINT if path.is_dir() else path
    if not file.is_file():
        raise KernwerkError(f"There is no checkpoint at {file}. Give the folder of a training run.")
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises half a dozen types at a damaged file.
        raise KernwerkError(f"{file} is damaged, or is no Kernwerk checkpoint.") from error
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise KernwerkError(f"{file} is no Kernwerk checkpoint.")
    if content["format_version"] > FORMAT_VERSION:
        raise KernwerkError(f"{file} has format {content['format_version']}. Upgrade Kernwerk to open it.")
    return content


def restore(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, after each empty parameter or buffer has taken the stored size and dtype."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name in state and isinstance(tensor, Tensor) and tensor.numel() == 0:
            tensor.data = torch.empty_like(state[name], device=tensor.device)
    module.load_state_dict(state)
