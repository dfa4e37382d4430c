"""A weighted sum of matrix-valued kernels, each with its own bandwidth, evaluated in tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk_plugins.linalg import CholeskyFactor, pivoted_cholesky, tile_side
from kernwerk_plugins.matrix_kernel._fields.interface import MatrixValuedKernel

# A kernel gives only whole blocks, so its diagonal costs this many entries per value.
_DIAGONAL_BLOCK = 128
# Far above float64's rounding, and far below the effect of a wrong formula.
_ROUNDING = 1e-6


class ScaledKernel(NamedTuple):
    """factor·K(x/bandwidth, z/bandwidth)."""

    kernel: MatrixValuedKernel
    factor: float
    bandwidth: float

    def block(self, x: Tensor, z: Tensor) -> Tensor:
        return self.kernel.block(x / self.bandwidth, z / self.bandwidth)

    def product(self, x: Tensor, z: Tensor, coefficients: Tensor) -> Tensor:
        return self.kernel.product(x / self.bandwidth, z / self.bandwidth, self.factor * coefficients)

    def diagonal(self, x: Tensor, outputs: int) -> Tensor:
        parts = x.split(max(1, _DIAGONAL_BLOCK // outputs))
        blocks = (self.block(part, part).diagonal(dim1=0, dim2=1).diagonal(dim1=0, dim2=1) for part in parts)
        return self.factor * torch.cat(list(blocks)).flatten()


@dataclass(frozen=True)
class Mixture:
    """The Gram matrix has a row for each *value*: output o of sample i is at i·outputs + o."""

    terms: Sequence[ScaledKernel]
    outputs: int

    @classmethod
    def from_kernels(
        cls,
        kernels: Mapping[str, MatrixValuedKernel],
        weights: Sequence[float],
        bandwidths: Sequence[float],
        x: Tensor,
        outputs: int,
    ) -> Self:
        """Check each kernel that has a weight, and scale it so that its mean diagonal on x is that weight."""
        terms = []
        for (name, kernel), weight, bandwidth in zip(kernels.items(), weights, bandwidths, strict=True):
            if weight:
                term = ScaledKernel(kernel, 1.0, bandwidth)
                _check_block(name, term, x[: max(2, _DIAGONAL_BLOCK // outputs)], outputs)
                terms.append(term._replace(factor=weight / (term.diagonal(x, outputs).mean().item() or 1.0)))
        return cls(terms, outputs)

    def product(self, x: Tensor, z: Tensor, coefficients: Tensor) -> Tensor:
        """(a, outputs), in memory that does not grow with a·b."""
        side = max(1, 2 * tile_side(x.device) // max(2, self.outputs))
        tiles, zero = list(zip(z.split(side), coefficients.split(side), strict=True)), x.new_zeros(())
        return torch.cat(
            [
                sum((term.product(rows, *tile) for tile in tiles for term in self.terms), zero)
                for rows in x.split(side)
            ]
        )

    def rows(self, landmarks: Tensor, outputs: Tensor, x: Tensor) -> Tensor:
        """(landmarks, values of x): the Gram matrix's row for one output of each landmark."""
        found = x.new_zeros(len(landmarks), len(x), self.outputs)
        each = torch.arange(len(landmarks), device=x.device)
        step = max(1, tile_side(x.device) ** 2 // max(1, len(landmarks) * self.outputs**2))
        for start in range(0, len(x), step):
            for term in self.terms:
                block = term.block(landmarks, x[start : start + step]).permute(2, 0, 1, 3)
                found[:, start : start + step].add_(block[outputs, each], alpha=term.factor)
        return found.flatten(1)

    def cholesky(
        self, x: Tensor, scales: Tensor, tolerance: float, rank: int
    ) -> tuple[CholeskyFactor, float]:
        """Factor SKS, for the samples' `scales` S. Also return the mean diagonal that the factor misses."""
        outputs, scales = self.outputs, scales.repeat_interleave(self.outputs)

        def block(i: Tensor, j: Tensor | slice) -> Tensor:
            if isinstance(j, slice):
                found = self.rows(x[i // outputs], i % outputs, x)[:, j]
            else:
                own = outputs * torch.arange(len(j), device=x.device) + j % outputs
                found = self.rows(x[i // outputs], i % outputs, x[j // outputs])[:, own]
            return found * scales[i, None] * scales[j]

        diagonal = scales.square() * torch.stack([term.diagonal(x, outputs) for term in self.terms]).sum(0)
        if not diagonal.isfinite().all():
            raise KernwerkError("The kernel gave NaN or infinity. Check its formula, and the data.")
        factor = pivoted_cholesky(block, diagonal, tolerance, rank)
        missed = (diagonal.sum() - torch.linalg.vector_norm(factor.rows).square()).item()
        return factor, max(missed, 0.0) / len(diagonal)


def _check_block(name: str, term: ScaledKernel, x: Tensor, outputs: int) -> None:
    block, expected = term.block(x, x), (len(x), len(x), outputs, outputs)
    if block.shape != expected:
        raise KernwerkError(
            f"The kernel {name!r} gave a block of shape {tuple(block.shape)}, but {len(x)} rows with "
            f"{outputs} targets need {expected}."
        )
    gram = block.transpose(1, 2).reshape(len(x) * outputs, -1).cpu()
    if not gram.isfinite().all():
        raise KernwerkError(f"The kernel {name!r} gave NaN or infinity. Check its formula, and the data.")
    atol = _ROUNDING * torch.linalg.matrix_norm(gram)
    if (gram - gram.T).abs().max() > atol or torch.linalg.eigvalsh(gram)[0] < -atol:
        raise KernwerkError(
            f"The kernel {name!r} is not symmetric positive semi-definite. Check its formula."
        )
    if type(term.kernel).product is not MatrixValuedKernel.product:
        probe = torch.arange(len(gram), dtype=gram.dtype).cos()
        found = term.product(x, x, probe.to(x).view(-1, outputs)).cpu()
        if found.shape != (len(x), outputs) or not (found.flatten() - gram @ probe).abs().max() <= atol:
            raise KernwerkError(f"The product of the kernel {name!r} differs from that of its block.")
