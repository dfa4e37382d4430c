"""What a matrix-valued kernel implements."""

from typing import Any

import torch
from torch import Tensor

from kernwerk import Kernel


class MatrixValuedKernel(Kernel):
    """Base class of kernels whose value K(x, z) is an (outputs, outputs) matrix.

    A subclass needs only `block`. Write it for a bandwidth of 1: `VectorFieldRegressor` divides the samples
    by the bandwidth that it learns, and splits large products into tiles. A plugin registers it with
    `register_kernels`. Where a scalar kernel is expected, it acts as the trace of K.

    Examples:
        >>> class Coupled(MatrixValuedKernel):
        ...     def block(self, x, z):
        ...         return (x @ z.T)[:, :, None, None] * x.new_tensor([[2, 1], [1, 2]])
        >>> Coupled().product(torch.ones(1, 3), torch.ones(1, 3), torch.tensor([[1.0, 0.0]]))
        tensor([[6., 3.]])
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass with another formula must not inherit its parent's fast product.
        if "block" in vars(cls) and "product" not in vars(cls):
            cls.product = MatrixValuedKernel.product  # type: ignore[method-assign]

    def block(self, x: Tensor, z: Tensor) -> Tensor:
        """Compute a block of the Gram matrix.

        K(x, z) must be the transpose of K(z, x), and the whole Gram matrix positive semi-definite.

        Args:
            x: Samples, (a, d).
            z: Samples, (b, d).

        Returns:
            The (a, b, outputs, outputs) values of K, in the dtype of the arguments.
        """
        raise NotImplementedError(f"{type(self).__name__} must define block(x, z)")

    def product(self, x: Tensor, z: Tensor, coefficients: Tensor) -> Tensor:
        """Compute Σⱼ K(xᵢ, zⱼ)·cⱼ. Override it if that can be done without forming the block.

        Args:
            x: Samples, (a, d).
            z: Samples, (b, d).
            coefficients: The vectors cⱼ, (b, outputs).

        Returns:
            (a, outputs).
        """
        return torch.einsum("abij,bj->ai", self.block(x, z), coefficients)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        """Compute the trace of K, which is a scalar kernel.

        Args:
            x: Samples, (a, d).
            z: Samples, (b, d).

        Returns:
            (a, b).
        """
        return self.block(x, z).diagonal(dim1=2, dim2=3).sum(2)
