"""Comparisons, for the contracts of all kinds."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kernwerk._interfaces.state import restore


class Breach(Exception):
    """What a contract observed."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Breach(otherwise)


def require_close(found: Tensor, expected: Tensor, what: str, tolerance: float = 1e-6) -> None:
    """Within `tolerance` of the largest expected value, or of rounding where that is zero."""
    require(found.shape == expected.shape, f"{what} in shape.")
    gap, size = (found.detach() - expected.detach()).abs().max(), expected.detach().abs().max()
    require(gap <= tolerance * size + 1e-12, f"{what} by {gap:.2g}.")


def require_tensor(value: Any, shape: tuple[int, ...], what: str) -> None:
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    require(found == shape, f"{what} gave {found}, not a tensor of shape {shape}.")
    require(value.isfinite().all(), f"{what} gave NaN or infinity.")


def finite_gradients(value: Tensor, sources: Iterable[Tensor], where: str) -> list[Tensor]:
    """The gradients that exist."""
    sources = [source for source in sources if source.requires_grad]
    if not (value.requires_grad and sources):
        return []
    found = [g for g in torch.autograd.grad(value, sources, allow_unused=True) if g is not None]
    require(all(gradient.isfinite().all() for gradient in found), f"A gradient is NaN or infinite {where}.")
    return found


def stored(state: Any) -> Any:
    """The state after a way through a checkpoint."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        file.seek(0)
        return torch.load(file, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise Breach("Its state_dict holds something other than tensors and primitives.") from error


def reloaded(original: nn.Module, fresh: nn.Module) -> Any:
    restore(fresh, stored(original.state_dict()))
    return fresh
