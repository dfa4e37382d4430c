"""The `trainer` keys that say where a job runs."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice

_ALWAYS_ALLOWED_PROCESSES = 8
# Each holds its own copy of torch and of the data.
_MOST_UNASKED_PROCESSES = 4
_COUNTING_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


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
        if type(nodes) is not int or nodes < 1:
            raise KernwerkError(f"trainer.num_nodes is {nodes!r}, but must be a whole number from 1 up.")
        given = trainer.get("devices", 1)
        # Lightning's "auto" would also pick Apple's GPU, which has no float64.
        if accelerator != "cpu" and (gpus := torch.cuda.device_count()):
            fault = None if _driver_works() else _fault(torch.device("cuda", 0))
            if fault is None:
                devices = cls("cuda", _indices(given, gpus), nodes)
                # A process that starts ranks must take no card, because a card may admit only one process.
                if devices.processes > 1 or (fault := _fault(devices.own)) is None:
                    return devices
            if accelerator != "auto":
                raise KernwerkError(f"{fault} Use trainer.accelerator=cpu.")
            message = f"{fault} The CPU is used instead; trainer.accelerator=cpu silences this warning."
            warnings.warn(message, KernwerkWarning, stacklevel=2)
            given = len(given) if isinstance(given, list) else given
        elif accelerator in ("gpu", "cuda"):
            raise KernwerkError("torch finds no CUDA device. Use trainer.accelerator=cpu.")
        return cls("cpu", _indices(given, 0), nodes)

    @property
    def processes(self) -> int:
        return len(self.indices) * self.nodes

    @property
    def own(self) -> torch.device:
        """The device of this process."""
        if self.kind == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", self.indices[int(os.environ.get("LOCAL_RANK", 0)) % len(self.indices)])

    def take_own(self) -> None:
        """Make `own` the current device of this rank."""
        if self.kind == "cuda":
            if fault := _fault(self.own):
                raise KernwerkError(
                    f"{fault} List others in trainer.devices, or use trainer.accelerator=cpu."
                )
            torch.cuda.set_device(self.own)


def _driver_works() -> bool:
    """Importing Lightning sets a variable under which `is_available` only counts the cards."""
    counting = os.environ.pop(_COUNTING_CHECK, None)
    try:
        return torch.cuda.is_available()
    finally:
        if counting is not None:
            os.environ[_COUNTING_CHECK] = counting


def _fault(device: torch.device) -> str | None:
    """Why a GPU does not work. torch counts a card even if it, or its driver, is too old."""
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:
        reason = re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".") or type(error).__name__
        return f"torch finds GPU {device.index}, but cannot use it ({reason})."
    return None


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
