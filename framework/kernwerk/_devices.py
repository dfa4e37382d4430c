"""The `trainer` keys that say where a job runs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from kernwerk._errors import KernwerkError, check_choice

_ALWAYS_ALLOWED_PROCESSES = 8
# Each holds its own copy of torch and of the data.
_MOST_UNASKED_PROCESSES = 4


@dataclass(frozen=True)
class Devices:
    #: "cpu" or "cuda".
    kind: str = "cpu"
    #: One for each process of a node.
    indices: tuple[int, ...] = (0,)
    nodes: int = 1

    @classmethod
    def of(cls, trainer: Mapping[str, Any]) -> Self:
        accelerator, nodes = trainer.get("accelerator", "auto"), trainer.get("num_nodes", 1)
        check_choice("trainer.accelerator", accelerator, ["auto", "cpu", "gpu", "cuda"])
        # Lightning's "auto" would also pick Apple's GPU, which has no float64.
        gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
        if accelerator in ("gpu", "cuda") and not gpus:
            raise KernwerkError("torch finds no CUDA device. Use trainer.accelerator=cpu.")
        if type(nodes) is not int or nodes < 1:
            raise KernwerkError(f"trainer.num_nodes is {nodes!r}, but must be a whole number from 1 up.")
        return cls("cuda" if gpus else "cpu", _indices(trainer.get("devices", 1), gpus), nodes)

    @property
    def processes(self) -> int:
        return len(self.indices) * self.nodes

    @property
    def own(self) -> torch.device:
        """The device of this process."""
        if self.kind == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", self.indices[int(os.environ.get("LOCAL_RANK", 0)) % len(self.indices)])


def _indices(given: Any, gpus: int) -> tuple[int, ...]:
    if given in ("auto", -1):
        return tuple(range(gpus or 1))
    if given == "all":
        return tuple(range(gpus or min(torch.get_num_threads(), _MOST_UNASKED_PROCESSES)))
    if gpus and isinstance(given, list):
        if not given or len(set(given) & set(range(gpus))) < len(given):
            raise KernwerkError(f"trainer.devices={given} must list different GPUs, from 0 to {gpus - 1}.")
        return tuple(given)
    if type(given) is not int or given < 1:
        raise KernwerkError(f"trainer.devices is {given!r}, but must be a whole number from 1 up, or all.")
    most = gpus or max(os.cpu_count() or 1, _ALWAYS_ALLOWED_PROCESSES)
    if given > most:
        limit = f"has {gpus} GPUs" if gpus else f"runs at most {most} CPU processes"
        raise KernwerkError(f"trainer.devices is {given}, but this machine {limit}. Ask for fewer.")
    return tuple(range(given))
