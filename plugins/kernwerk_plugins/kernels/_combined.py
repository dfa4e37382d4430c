"""Kernels made of other kernels, and kernels from their names."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, cast

import torch
from torch import Tensor, nn

from kernwerk import ClosedForm, Kernel, KernwerkError, build
from kernwerk.utils import as_list


class Columns(Kernel):
    """A kernel applied to some of the columns.

    Args:
        kernel: The kernel to apply.
        columns: The positions of the columns. Negative ones count from the end.
    """

    def __init__(self, kernel: Annotated[Kernel, "rbf"], columns: Sequence[int]) -> None:
        super().__init__()
        if len(columns) == 0:
            raise KernwerkError("columns is empty. Give the position of at least one column.")
        self.kernel, self.columns = kernel, list(columns)
        self.shift_free = kernel.shift_free

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return self.kernel(self._select(x), self._select(z))

    def adapt(self, x: Tensor) -> None:
        self.kernel.fit(self._select(x))

    def needs_fit(self) -> bool:
        return self.kernel.needs_fit() if type(self).adapt is Columns.adapt else super().needs_fit()

    def closed_form(self, x: Tensor) -> ClosedForm | None:
        return self.kernel.closed_form(self._select(x))

    def gaussian_features(self, x: Tensor) -> Tensor | None:
        return self.kernel.gaussian_features(self._select(x))

    def _select(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        if not -width <= min(self.columns) <= max(self.columns) < width:
            raise KernwerkError(
                f"columns={self.columns} is out of range: the data's columns are 0 to {width - 1}."
            )
        return x[..., self.columns]


class _Composite(Kernel):
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        super().__init__()
        if len(kernels) == 0:
            raise KernwerkError("kernels is empty. Give at least one.")
        self.kernels = cast(Sequence[Kernel], nn.ModuleList(kernels))

    def adapt(self, x: Tensor) -> None:
        for kernel in self.kernels:
            kernel.fit(x)

    def needs_fit(self) -> bool:
        if type(self).adapt is not _Composite.adapt:
            return super().needs_fit()
        return any(kernel.needs_fit() for kernel in self.kernels)


class Sum(_Composite):
    """A sum of kernels, with optional weights.

    k(x, z) = Σ wᵢ·kᵢ(x, z).

    Args:
        kernels: The terms kᵢ, at least one.
        weights: One non-negative weight wᵢ per kernel. By default all are 1.
    """

    def __init__(self, kernels: Sequence[Kernel], weights: Sequence[float] | None = None) -> None:
        super().__init__(kernels)
        self.weights = [1.0] * len(kernels) if weights is None else list(weights)
        self.shift_free = all(kernel.shift_free for kernel in kernels)
        if len(self.weights) != len(kernels) or not all(0 <= w < math.inf for w in self.weights):
            raise KernwerkError(f"weights must be {len(kernels)} numbers, none negative, not {self.weights}.")

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return reduce(torch.add, (w * k(x, z) for w, k in zip(self.weights, self.kernels, strict=True)))


class Product(_Composite):
    """A product of kernels.

    k(x, z) = Π kᵢ(x, z).

    Args:
        kernels: The factors kᵢ, at least one.
    """

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return reduce(torch.mul, (kernel(x, z) for kernel in self.kernels))

    def gaussian_features(self, x: Tensor) -> Tensor | None:
        found = [kernel.gaussian_features(x) for kernel in self.kernels]
        parts = [part for part in found if part is not None]
        return torch.cat(parts, 1) if len(parts) == len(self.kernels) else None


def as_kernels(given: Any) -> list[Kernel]:
    """Convert a `kernels` argument to a list of kernels.

    Args:
        given: One or several kernels, registered names, or configs as for `kernwerk.build`.

    Returns:
        The kernels in order. Kernel objects are not copied.

    Raises:
        KernwerkError: If an item is none of these.

    Examples:
        >>> as_kernels(["linear", {"_name_": "rbf", "sigma": 2}])
        [Linear(), RBF(sigma=2)]
    """
    kernels = [build("kernel", each) if isinstance(each, str | Mapping) else each for each in as_list(given)]
    for kernel in kernels:
        if not isinstance(kernel, Kernel):
            raise KernwerkError(f"kernels takes names or kernels such as RBF(), not {type(kernel).__name__}.")
    return kernels
