"""Shards a model's forward pass over the ranks.

Every rank holds the whole batch, runs the model on its shard, and gathers all outputs. So any solver or loss
sees what it would see on one device. DDP then averages the gradients.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from kernwerk._data.seeding import seed_torch
from kernwerk._distributed.ranks import Ranks
from kernwerk._interfaces.state import restore


@contextmanager
def sharded_forward(model: nn.Module, ranks: Ranks, sync_batchnorm: bool = True) -> Iterator[None]:
    if ranks.count == 1:
        yield
        return
    during_call, sharded = ExitStack(), False

    def take_shard(_: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        nonlocal sharded
        sharded = len(arguments) == 1 and not named and len(arguments[0]) >= ranks.count
        if not sharded:
            return None
        if model.training:
            during_call.enter_context(_per_rank_rng(arguments[0].device, ranks))
        if sync_batchnorm and any(map(_uses_batch_statistics, model.modules())):
            during_call.enter_context(_SyncedBatchNorm(ranks))
        return (arguments[0][ranks.share(len(arguments[0]))],), named

    def gather(_: nn.Module, arguments: tuple[Any, ...], outputs: Tensor) -> Tensor:
        during_call.close()
        return ranks.gather(outputs) if sharded else outputs

    with (
        during_call,
        model.register_forward_pre_hook(take_shard, with_kwargs=True),
        model.register_forward_hook(gather),
    ):
        yield


def _uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None)


class _SyncedBatchNorm(TorchFunctionMode):
    """Batch statistics over all ranks' samples. torch's SyncBatchNorm does this on GPUs only."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _normalise(
        self, x: Tensor, *running: Tensor | None, momentum: float, eps: float, **rest: Any
    ) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        local = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        local_count = torch.full_like(local[0], x.numel() // x.shape[1])
        variances, means, counts = self._ranks.gather(torch.stack([*local, local_count])[None]).unbind(1)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean).square())).sum(0) / count
        for kept, value in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if kept is not None:
                kept.lerp_(value.detach().to(kept), momentum)
        scale = (variance + eps).rsqrt() * (1 if rest["weight"] is None else rest["weight"])
        shift = torch.zeros_like(mean) if rest["bias"] is None else rest["bias"]
        channels = (-1, *[1] * (x.ndim - 2))
        return shift.view(channels).addcmul(wide - mean.view(channels), scale.view(channels)).to(x.dtype)


@contextmanager
def _per_rank_rng(device: torch.device, ranks: Ranks) -> Iterator[None]:
    """Give each rank its own dropout noise, while their shared, checkpointed generator stays in sync."""
    seed = int(torch.randint(2**31, ())) + ranks.index
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_torch(seed, device)
        yield


def broadcast_state(module: nn.Module, ranks: Ranks) -> None:
    """Copy rank 0's `state_dict` to all ranks, since machines may round differently."""
    if ranks.count > 1:
        state = module.state_dict()
        restore(module, ranks.first({k: v.cpu() if isinstance(v, Tensor) else v for k, v in state.items()}))
