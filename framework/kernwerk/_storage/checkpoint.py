"""The checkpoint file. It holds tensors and primitives only, so that loading it runs no code from it."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kernwerk._errors import KernwerkError
from kernwerk._storage.folder import CHECKPOINT, atomic_write

FORMAT_VERSION = 3
_PLAIN = (bool, int, float, str, bytes, Tensor, nn.Parameter, torch.Size, torch.dtype, torch.device)


def write_checkpoint(path: Path, content: Mapping[str, Any]) -> None:
    with durable_write(path) as partial, partial.open("wb") as file:
        torch.save(dict(content), file)


@contextmanager
def durable_write(path: Path) -> Iterator[Path]:
    """`atomic_write`, with the file flushed to disk before it replaces `path`."""
    with atomic_write(path) as partial:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.


def is_plain(value: Any) -> bool:
    """Whether a checkpoint that holds this would load."""
    if type(value) in (dict, OrderedDict):
        return all(map(is_plain, (*value, *value.values())))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return value is None or type(value) in _PLAIN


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
