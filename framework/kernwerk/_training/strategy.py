"""Lightning's strategy for ranks that are running already, and have joined their process group."""

from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, Strategy
from torch import nn

from kernwerk._errors import KernwerkError
from kernwerk._training.module import SolverModule
from kernwerk._training.options import TrainerOptions


def placement(options: TrainerOptions, given: Any, module: SolverModule) -> dict[str, Any]:
    """The Trainer's arguments that say where it runs. `given` is the value of `trainer.strategy`."""
    ranks, devices = module.problem.ranks, options.devices
    strategy = _choose_strategy(given, module, options.sync_batchnorm)
    indices = list(devices.indices) if ranks.count > 1 else [devices.local.index]
    return {
        "accelerator": devices.kind,
        "devices": len(indices) if devices.kind == "cpu" else indices,
        "num_nodes": max(ranks.count // len(indices), 1),
        "strategy": strategy,
        # Every launcher has set torchrun's variables. One rank names an environment too, or Lightning
        # would take a SLURM allocation for a request to use all of it.
        "plugins": [TorchElasticEnvironment() if ranks.count > 1 else LightningEnvironment()],
    }


def shards_parameters(strategy: Any) -> bool:
    return isinstance(strategy, FSDPStrategy) or str(strategy).startswith("fsdp")


def _choose_strategy(given: Any, module: SolverModule, sync_batchnorm: bool) -> str | Strategy:
    count = module.problem.ranks.count
    if isinstance(given, str) and given.startswith(("auto", "ddp")):
        if count == 1:
            return "auto"
        # The variants of DDP differ in how they start ranks. Parameters may be unused: a learnable
        # bandwidth is, during the warm start. Synced batch statistics leave no buffer to broadcast.
        return _DDP(find_unused_parameters=True, broadcast_buffers=not sync_batchnorm)
    if not (shards_parameters(given) or isinstance(given, DDPStrategy)):
        raise KernwerkError(
            f"trainer.strategy is {given!r}, but must be auto, ddp or fsdp, or the _target_ of a DDPStrategy "
            "or an FSDPStrategy."
        )
    if count == 1:
        raise KernwerkError(
            "This trainer.strategy needs several ranks. Add trainer.devices=2, or leave it out."
        )
    if not module.automatic_optimization:
        raise KernwerkError("This solver shares out its work without gradients. Use trainer.strategy=ddp.")
    if shards_parameters(given) and any(p.requires_grad for p in module.loss.parameters()):
        raise KernwerkError("FSDP cannot shard a loss with learnable parameters. Use trainer.strategy=ddp.")
    return given


class _DDP(DDPStrategy):
    """Skips the DDP wrapper for a solver without gradients, which torch's DDP would reject."""

    def configure_ddp(self) -> None:
        module = self.lightning_module
        if module and module.automatic_optimization:
            # Unless it finds an unused parameter, DDP's C++ code prints a warning that no filter reaches.
            module.unused = nn.Parameter(torch.zeros(1, device=self.root_device))
            super().configure_ddp()
            del module.unused
