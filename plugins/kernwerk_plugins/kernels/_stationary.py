"""Kernels of the distance between two rows."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from kernwerk import Kernel, KernwerkError, check_choice
from kernwerk_plugins.kernels._distances import check_block, median_distance, squared_distances


class _Stationary(Kernel):
    bandwidth: Tensor

    def __init__(
        self, sigma: float | Literal["median"] = "median", learnable: bool = False, median_factor: float = 1.0
    ) -> None:
        super().__init__()
        if isinstance(sigma, str):
            check_choice("bandwidth rule", sigma, ["median"])
        start = 1.0 if isinstance(sigma, str) else float(sigma)
        for name, value in (("sigma", start), ("median_factor", median_factor)):
            if not 0 < value < math.inf:
                raise KernwerkError(f"{name} must be a positive number, not {value}.")
        self.register_buffer("bandwidth", torch.tensor(start, dtype=torch.float64))
        self.fitted.fill_(not isinstance(sigma, str))
        self.median_factor = median_factor
        # Learning a factor leaves the parameter in place when the median rule sets the start later.
        self.log_factor = nn.Parameter(torch.zeros(())) if learnable else None

    @property
    def sigma(self) -> Tensor:
        """The bandwidth in use."""
        return self.bandwidth if self.log_factor is None else self.bandwidth * self.log_factor.double().exp()

    def adapt(self, x: Tensor) -> None:
        # On constant data every bandwidth gives the same Gram matrix.
        value = (self._median_rule(x) or 1.0) * self.median_factor
        with torch.inference_mode(False):
            self.bandwidth = self.bandwidth.new_tensor(value)

    def _median_rule(self, x: Tensor) -> float | None:
        raise NotImplementedError

    def _fit_block(self, x: Tensor, z: Tensor) -> None:
        check_block(x, z)
        if not self.fitted:
            self.fit(x if x is z else torch.cat([x, z]))

    def extra_repr(self) -> str:
        return f"sigma={self.sigma.item():.4g}" if self.fitted else "sigma='median'"


class RBF(_Stationary):
    """The Gaussian kernel exp(−|x − z|² / 2σ²).

    With sigma="median", σ is the median non-zero distance over √2, taken once from the first data that
    the kernel sees, times `median_factor`. With `learnable`, σ is where gradient steps start from.

    >>> RBF(sigma=2.0)(torch.zeros(1, 1), torch.tensor([[0.0], [2.0]]))
    tensor([[1.0000, 0.6065]])
    """

    shift_free = True

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        self._fit_block(x, z)
        return (squared_distances(x, z) * (-0.5 / self.sigma.square())).exp()

    def gaussian_features(self, x: Tensor) -> Tensor:
        return x / self.sigma

    def gaussian_bandwidth(self) -> float | None:
        return self.bandwidth.item() if self.log_factor is None and not self.bandwidth.requires_grad else None

    def _median_rule(self, x: Tensor) -> float | None:
        distance = median_distance(x, p=2)
        return distance and distance / math.sqrt(2)


class Laplacian(_Stationary):
    """The Laplacian kernel exp(−|x − z|₁ / σ).

    With sigma="median", σ is the median non-zero l₁ distance. The other arguments are those of `RBF`.

    >>> Laplacian(sigma=2.0)(torch.zeros(1, 2), torch.ones(1, 2))
    tensor([[0.3679]])
    """

    shift_free = True

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        self._fit_block(x, z)
        return (torch.cdist(x, z, p=1) / -self.sigma).exp()

    def _median_rule(self, x: Tensor) -> float | None:
        return median_distance(x, p=1)
