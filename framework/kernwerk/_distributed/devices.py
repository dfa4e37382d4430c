"""The `trainer` keys that say where a job runs."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch

from kernwerk._errors import KernwerkError
from kernwerk.utils import parse_setting, warn

# CPU ranks may outnumber the cores up to here, so that a distributed job can be tried on a small machine.
_ALWAYS_ALLOWED_PROCESSES = 8
# The limit for `devices=all` on the CPU, where each process holds its own copy of torch and of the data.
_MAX_AUTO_PROCESSES = 4
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


@dataclass(frozen=True)
class Devices:
    #: "cpu" or "cuda".
    kind: str = "cpu"
    #: One for each process of a node.
    indices: tuple[int, ...] = (0,)
    nodes: int = 1

    @classmethod
    def parse(cls, trainer: Mapping[str, Any]) -> Self:
        """The devices that `accelerator`, `devices` and `num_nodes` ask for, checked on this machine."""
        accelerator, nodes = trainer.get("accelerator", "auto"), trainer.get("num_nodes", 1)
        if accelerator != "auto":  # The default needs no pydantic.
            parse_setting(Literal["auto", "cpu", "gpu", "cuda"], accelerator, "trainer.accelerator")
        if type(nodes) is not int or nodes < 1:
            raise KernwerkError(f"trainer.num_nodes is {nodes!r}, but must be a whole number from 1 up.")
        given = trainer.get("devices", 1)
        # Lightning's "auto" would also pick Apple's GPU, which has no float64.
        gpus = 0 if accelerator == "cpu" else torch.cuda.device_count()
        if gpus:
            problem = None if _driver_works() else _gpu_error(torch.device("cuda", 0))
            if problem is None:
                devices = cls("cuda", _indices(given, gpus), nodes)
                # The launching process must not touch a GPU, which may admit only one process.
                problem = _gpu_error(devices.local) if devices.processes == 1 else None
                if problem is None:
                    return devices
            if accelerator != "auto":
                raise KernwerkError(f"{problem} Use trainer.accelerator=cpu.")
            warn(f"{problem} The CPU is used instead; trainer.accelerator=cpu silences this warning.")
            given = len(given) if isinstance(given, list) else given
        elif accelerator in ("gpu", "cuda"):
            raise KernwerkError("torch finds no CUDA device. Use trainer.accelerator=cpu.")
        return cls("cpu", _indices(given, 0), nodes)

    @property
    def processes(self) -> int:
        return len(self.indices) * self.nodes

    @property
    def local(self) -> torch.device:
        """The device of this process."""
        if self.kind == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", self.indices[int(os.environ.get("LOCAL_RANK", 0)) % len(self.indices)])

    def set_current(self) -> None:
        """Make this rank's GPU the current CUDA device."""
        if self.kind == "cuda":
            problem = _gpu_error(self.local)
            if problem:
                raise KernwerkError(
                    f"{problem} List others in trainer.devices, or use trainer.accelerator=cpu."
                )
            torch.cuda.set_device(self.local)


def check_device(device: str | torch.device | None, dtype: torch.dtype = torch.float32) -> torch.device:
    """The device with its index, or a `KernwerkError` with torch's reason if it cannot hold this dtype.

    "auto" stands for a GPU that works, and otherwise for the CPU.
    """
    try:
        probe = torch.zeros(1, dtype=dtype, device=Devices.parse({}).local if device == "auto" else device)
        probe.cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # Each back end has its own.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise KernwerkError(f"The device {device!r} cannot be used: {reason}. Use device='cpu'.") from error
    return probe.device


def _driver_works() -> bool:
    """`is_available` without the NVML shortcut that Lightning enables, which only counts GPUs."""
    previous = os.environ.pop(_NVML_CHECK, None)
    try:
        return torch.cuda.is_available()
    finally:
        if previous is not None:
            os.environ[_NVML_CHECK] = previous


def _gpu_error(device: torch.device) -> str | None:
    """Why a GPU does not work, or None. torch counts a GPU even if it, or its driver, is too old."""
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
        return tuple(range(gpus or min(torch.get_num_threads(), _MAX_AUTO_PROCESSES)))
    if gpus and isinstance(given, list):
        if not given or len(set(given) & set(range(gpus))) < len(given):
            raise KernwerkError(f"trainer.devices={given} must list different GPUs, from 0 to {gpus - 1}.")
        return tuple(given)
    if isinstance(given, list):
        raise KernwerkError(
            f"trainer.devices={given} lists GPUs, but this job runs on the CPU. Give a whole number of "
            "processes, or add trainer.accelerator=gpu."
        )
    if type(given) is not int or given < 1:
        raise KernwerkError(f"trainer.devices is {given!r}, but must be a whole number from 1 up, or all.")
    maximum = gpus or max(os.cpu_count() or 1, _ALWAYS_ALLOWED_PROCESSES)
    if given > maximum:
        limit = f"has {gpus} GPUs" if gpus else f"runs at most {maximum} CPU processes"
        raise KernwerkError(f"trainer.devices is {given}, but this machine {limit}. Ask for fewer.")
    return tuple(range(given))
