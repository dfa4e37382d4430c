"""An argument of HSIC under its kernel, as the tensors that its Gram matrix depends on."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins.hsic._backends.gaussian import LOWEST_EXPONENT, close_gaps
from kernwerk_plugins.kernels import Delta
from kernwerk_plugins.linalg import gaussian_factor

_NOTHING = torch.empty(0)
# With integers this many bandwidths apart, a Gaussian is the delta kernel to 10⁻¹⁴, and has the fast paths.
_CODE_SPACING = 8


@dataclass
class GaussianInput:
    """k = exp(−|uᵢ − uⱼ|² / 2σ²) on the rows u of `source`."""

    source: Tensor
    sigma: float

    @property
    def sources(self) -> list[Tensor]:
        return [self.source]

    @property
    def needs_gradient(self) -> bool:
        return self.source.requires_grad and torch.is_grad_enabled()

    def without_tensors(self) -> "GaussianInput":
        return GaussianInput(_NOTHING, self.sigma)

    def gram(self, rows: Tensor) -> Tensor:
        """The whole matrix in float64, from stand-ins for `sources`."""
        rows = close_gaps(rows.detach(), self.sigma) + (rows - rows.detach())
        left, right = (gaussian_factor(rows, self.sigma, is_left) for is_left in (True, False))
        exponents = (left @ right.T).masked_fill(torch.eye(len(rows), device=rows.device).bool(), 0)
        # Only rounding gives a positive exponent. A clamp at 0 would cost equal rows their curvature.
        return exponents.clamp(LOWEST_EXPONENT[torch.float64], 1).exp2()


class KernelInput(NamedTuple):
    """Any kernel. It works in float64, because nothing is known about how its formula cancels."""

    kernel: Kernel
    #: The rows, and then the kernel's parameters and buffers, which have these names.
    sources: list[Tensor]
    names: list[str]

    @classmethod
    def of(cls, kernel: Kernel, x: Tensor) -> "KernelInput":
        state = float64_state(kernel)
        return cls(kernel, [_near_origin(x) if kernel.shift_free else x.double(), *state.values()], [*state])

    def without_tensors(self) -> "KernelInput":
        return self._replace(sources=[_NOTHING] * len(self.sources))

    def block(self, x: Tensor, z: Tensor, *state: Tensor) -> Tensor:
        return block_with(self.kernel, dict(zip(self.names, state, strict=True)), x, z)

    def gram(self, rows: Tensor, *state: Tensor) -> Tensor:
        """The whole matrix in float64, from stand-ins for `sources`."""
        return self.block(rows, rows, *state).double()


Input = GaussianInput | KernelInput


def as_input(kernel: Kernel, x: Tensor, as_features: bool = False) -> Input:
    """Reading a bandwidth as a number saves a copy of x, but would wait for a GPU, or break a trace."""
    if type(kernel) is Delta and x.shape[1] == 1 and not x.is_floating_point():
        return GaussianInput(x.double() * _CODE_SPACING, 1.0)
    if x.is_cpu and not as_features and (sigma := kernel.gaussian_bandwidth()) is not None:
        return GaussianInput(x if x.dtype in (torch.float32, torch.float64) else x.double(), sigma)
    features = kernel.gaussian_features(x.double())
    return KernelInput.of(kernel, x) if features is None else GaussianInput(features.double(), 1.0)


def float64_state(kernel: Kernel) -> dict[str, Tensor]:
    """Its real parameters and buffers."""
    state = {**dict(kernel.named_parameters()), **dict(kernel.named_buffers())}
    return {name: value.double() for name, value in state.items() if value.is_floating_point()}


def block_with(kernel: Kernel, state: dict[str, Tensor], x: Tensor, z: Tensor) -> Tensor:
    """k(x, z), with `state` in place of the kernel's own."""
    block = torch.func.functional_call(kernel, state, (x, z))
    if block.shape != (expected := (len(x), len(z))):
        raise KernwerkError(f"{type(kernel).__name__}.forward gave {tuple(block.shape)}, not {expected}.")
    return block


def _near_origin(x: Tensor) -> Tensor:
    """The median of a few rows, unlike a mean, ignores an outlier, and leaves a constant exactly zero."""
    some = x.detach()[:15].double()
    return x.double() - some.sort(0).values[len(some) // 2]
