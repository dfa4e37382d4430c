"""Assertions that the contracts of all kinds share."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kernwerk._interfaces.state import restore

# Far above float64's rounding, and far below the effect of a wrong formula.
RTOL, ATOL = 1e-6, 1e-12


class ContractViolation(Exception):
    """A contract failed. The message says what was observed."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ContractViolation(message)


def require_close(found: Tensor, expected: Tensor, what: str, tolerance: float = RTOL) -> None:
    """Within `tolerance` of the largest expected value, or of rounding where that is zero."""
    require(found.shape == expected.shape, f"{what} in shape.")
    gap, size = (found.detach() - expected.detach()).abs().max(), expected.detach().abs().max()
    require(gap <= tolerance * size + ATOL, f"{what} by {gap:.2g}.")


def require_tensor(value: Any, shape: tuple[int, ...], what: str) -> None:
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    require(found == shape, f"{what} gave {found}, not a tensor of shape {shape}.")
    require(value.isfinite().all(), f"{what} gave NaN or infinity.")


def finite_gradients(value: Tensor, sources: Iterable[Tensor], where: str) -> list[Tensor]:
    """Require finite gradients, and return those that exist."""
    sources = [source for source in sources if source.requires_grad]
    if not (value.requires_grad and sources):
        return []
    found = [g for g in torch.autograd.grad(value, sources, allow_unused=True) if g is not None]
    require(all(gradient.isfinite().all() for gradient in found), f"A gradient is NaN or infinite {where}.")
    return found


def checkpoint_round_trip(state: Any) -> Any:
    """Save and load the state as a checkpoint would."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        file.seek(0)
        return torch.load(file, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ContractViolation(
            "Its state_dict holds something other than tensors and primitives."
        ) from error


def reload_into(original: nn.Module, fresh: nn.Module) -> Any:
    restore(fresh, checkpoint_round_trip(original.state_dict()))
    return fresh
