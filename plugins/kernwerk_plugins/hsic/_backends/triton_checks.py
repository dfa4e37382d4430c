"""Check that the Triton back end applies, and call it.

An unsupported kernel or device is an error. A batch that needs float64 falls back to torch's operations,
because one outlier should not end a run.
"""

import torch
from torch import Tensor

from kernwerk import KernwerkError, Ranks
from kernwerk_plugins.hsic._backends.common import BackendResult


def fused_gaussian(
    u: Tensor | None,
    v: Tensor | None,
    unbiased: bool,
    dtype: torch.dtype,
    ranks: Ranks,
    names: tuple[str, str],
) -> BackendResult | None:
    """Take float64 Gaussian features. Return None to fall back to torch's operations, which report NaN."""
    if u is None or v is None:
        raise KernwerkError(
            f"The fused HSIC takes Gaussian kernels, and that on {names[u is not None]} is not one. "
            "Use rbf, or leave out fused."
        )
    if u.device != v.device:
        raise KernwerkError(f"Put {names[0]} and {names[1]} on one device, not {u.device} and {v.device}.")
    _check_device(u.device)
    if dtype == torch.float64:
        return None
    from kernwerk_plugins.hsic._backends.triton_launch import run_kernels

    with torch.cuda.device_of(u):  # Triton launches on the current GPU, wherever the tensors are.
        return run_kernels(u, v, unbiased, ranks)


def _check_device(device: torch.device) -> None:
    try:
        from triton import knobs
    except ImportError as error:
        raise KernwerkError(
            "The fused HSIC needs Triton 3.6 or later, which comes with PyTorch's CUDA builds for Linux. "
            "Install it, or leave out fused."
        ) from error
    if knobs.runtime.interpret:
        return
    kind = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
    if kind != "cuda":
        raise KernwerkError(
            f"The fused HSIC needs an NVIDIA GPU, but the rows are on {kind}. Move them, or leave out fused."
        )
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise KernwerkError(
            f"The fused HSIC needs compute capability 8.0 or more, not {major}.{minor}. Leave out fused."
        )
