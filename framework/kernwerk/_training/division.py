"""Gradient steps on several ranks.

Every rank holds the whole batch. Only the model's forward pass is divided, and its outputs are gathered. So
any solver and any loss, a third party's too, see what they would see on one device, with uneven shares.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from kernwerk._checkpoint import restore
from kernwerk._ranks import Ranks


@contextmanager
def divided_forward(model: nn.Module, ranks: Ranks) -> Iterator[None]:
    whole = model.forward

    def forward(inputs: Tensor, *more: Any, **named: Any) -> Tensor:
        if len(inputs) < ranks.count or more or named:
            return whole(inputs, *more, **named)
        with ExitStack() as stack:
            for layer in model.modules():
                if isinstance(layer, _BatchNorm):
                    stack.enter_context(_on_all_rows(layer, ranks))
            stack.enter_context(_own_random_numbers(inputs.device, ranks))
            outputs = whole(inputs[ranks.share(len(inputs))])
        return ranks.gather(outputs)

    with patch.object(model, "forward", forward):
        yield


@contextmanager
def _on_all_rows(layer: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Batch statistics are those of the whole batch. torch's SyncBatchNorm would do this on GPUs only."""
    whole = layer.forward

    def forward(rows: Tensor) -> Tensor:
        owners = ranks.gather(torch.full((len(rows),), ranks.index, device=rows.device))
        return whole(ranks.gather(rows))[owners == ranks.index]

    with patch.object(layer, "forward", forward):
        yield


@contextmanager
def _own_random_numbers(device: torch.device, ranks: Ranks) -> Iterator[None]:
    """Dropout differs from rank to rank, while the stream that they share, and resume from, stays one."""
    seed = int(torch.randint(2**31, ())) + ranks.index
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(seed)
        yield


def average_gradients(parameters: Iterable[nn.Parameter], ranks: Ranks) -> None:
    """In one message. A parameter that no rank has used keeps None, as it would on one device."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    own = [p.new_zeros(p.numel()) if p.grad is None else p.grad.to_dense().flatten() for p in trained]
    used = own[0].new_tensor([parameter.grad is not None for parameter in trained])
    *means, users = (ranks.sum(torch.cat([*own, used])) / ranks.count).split([*map(len, own), len(used)])
    for parameter, mean, share in zip(trained, means, users.tolist(), strict=True):
        parameter.grad = mean.view_as(parameter).to(parameter.dtype) if share else None


def take_first_ranks_state(module: nn.Module, ranks: Ranks) -> None:
    """Start from one model and one set of bandwidths, whatever each machine's arithmetic made of them."""
    state = module.state_dict()
    restore(module, ranks.first({k: v.cpu() if isinstance(v, Tensor) else v for k, v in state.items()}))
