"""Refuses a model that there is not the memory to train."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn, optim
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from kernwerk._distributed.memory import free_memory, local_ranks
from kernwerk._errors import KernwerkError

_CPU = torch.device("cpu")
# The weights, and their gradients or the copy of the best ones. Hardly any training takes less.
_LEAST_COPIES = 2


@contextmanager
def bounded_parameters() -> Iterator[None]:
    """Stop a model's constructor at the layer that is too much, before that layer is filled with values."""
    free, seen, total = _free(_CPU), set[int](), 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        if not is_lazy(parameter) and parameter.is_cpu and id(parameter) not in seen:  # Or it is tied.
            seen.add(id(parameter))
            total += parameter.nbytes
            _require(_LEAST_COPIES * total, free, _CPU)

    with register_module_parameter_registration_hook(count):
        yield


def check_trainable(
    model: nn.Module, optimizer: optim.Optimizer, device: torch.device, *, keeps_best: bool, saves: bool
) -> None:
    """Check that the copies which gradient descent makes of the weights fit beside them."""
    weights, trained = _bytes(model.parameters()), _bytes(p for p in model.parameters() if p.requires_grad)
    state, best = _states_per_weight(optimizer) * trained, keeps_best * weights
    # Lightning assembles a checkpoint's file in memory, on one of the ranks.
    needed = {_CPU: saves * (weights + state + best) // local_ranks()}
    needed[device] = needed.get(device, 0) + trained + state + best
    for place, size in needed.items():
        _require(size, _free(place), place)


def _states_per_weight(optimizer: optim.Optimizer) -> int:
    """A lower bound, since an optimiser makes its state only in its first step."""
    if isinstance(optimizer, optim.Adam | optim.AdamW):
        return 2
    return int(bool(optimizer.defaults.get("momentum")))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(each.nbytes for each in tensors if not is_lazy(each))


def _free(device: torch.device) -> float:
    return free_memory(device, local_ranks())


def _require(needed: int, free: float, device: torch.device) -> None:
    if needed > free:
        raise KernwerkError(
            f"Training this model needs at least {needed / 1e9:.3g} GB more {device.type.upper()} memory, "
            f"but only {free / 1e9:.3g} are free. Use a smaller model, as with a lower model.width."
        )
