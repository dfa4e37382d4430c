"""Converts a batch from a torch data set to a `Split`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from kernwerk._arrays import as_tensor
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split

_KEYS = {
    "inputs": ("input", "inputs", "x", "image", "images", "pixel_values", "features"),
    "targets": ("target", "targets", "y", "label", "labels"),
    "groups": ("group", "groups", "domain"),
}
_ADVICE = "Return (input, target) or (input, target, group) from the data set, or from a collate_fn."


def as_split(batch: Any) -> Split:
    """One integer a sample is a class index. Other targets become (n, outputs) floats."""
    parts = _by_key(batch) if isinstance(batch, Mapping) else batch
    if not isinstance(parts, tuple | list) or len(parts) not in (2, 3):
        found = f"{len(parts)} parts" if isinstance(parts, tuple | list) else f"one {type(parts).__name__}"
        raise KernwerkError(f"A batch of the data consists of {found}. {_ADVICE}")
    inputs, targets, *rest = (_tensor(name, part) for name, part in zip(_KEYS, parts, strict=False))
    targets = targets.reshape(len(targets), -1)
    if not targets.is_floating_point():
        targets = targets[:, 0].long() if targets.shape[1] == 1 else targets.double()
    groups = _as_groups(rest[0]) if rest else None
    return Split(inputs[:, None] if inputs.ndim == 1 else inputs, targets, groups)


def _as_groups(part: Tensor) -> Tensor:
    is_valid = part.isfinite() if part.is_floating_point() else part >= 0
    if part.numel() != len(part) or not is_valid.all():
        raise KernwerkError(
            "An item's third part is its group, and must be one whole number from 0 up, or one finite float."
        )
    return part.flatten() if part.is_floating_point() else part.flatten().long()


def _by_key(batch: Mapping[Any, Any]) -> list[Any]:
    found = [[key for key in batch if str(key).lower() in names] for names in _KEYS.values()]
    inputs, targets, groups = map(len, found)
    # A further key, such as a mask, may be meant for the model, which would not get it.
    if inputs != 1 or targets != 1 or groups > 1 or len(batch) != 2 + groups:
        raise KernwerkError(
            f"A batch has the keys {', '.join(map(str, batch))}, which do not tell one input and one target. "
            f"{_ADVICE}"
        )
    return [batch[keys[0]] for keys in found if keys]


def _tensor(name: str, part: Any) -> Tensor:
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        part = as_tensor(part)
    if not isinstance(part, Tensor) or part.ndim == 0:
        text = isinstance(part, tuple | list) and all(isinstance(value, str) for value in part)
        raise KernwerkError(
            f"A batch's {name} are {'text' if text else f'a {type(part).__name__}'}, not one tensor with a "
            f"row for each item. Return a number or one tensor for each item's {name[:-1]}."
        )
    return part
