"""Matrix-valued kernels, their weighted sums, and the fitted field."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from kernwerk import Kernel, KernwerkError
from kernwerk.utils import Positive, check_settings
from kernwerk_plugins.kernels import as_kernels
from kernwerk_plugins.linalg import CholeskyFactor, pivoted_cholesky, tile_side

# Exponentials that underflow are slow, and so are products of them. exp(−200) is as good as 0.
_MAX_SQUARED_DISTANCE = 400.0

# A kernel gives only whole blocks, so its diagonal costs this many entries per value.
_DIAGONAL_BLOCK = 128
# Far above float64's rounding, and far below the effect of a wrong formula.
_ROUNDING = 1e-6

Kind = Literal["auto", "curl_free", "divergence_free", "helmholtz"]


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
        """Compute the (a, b) traces of `block`, which are a scalar kernel."""
        return self.block(x, z).diagonal(dim1=2, dim2=3).sum(2)


class CurlFree(MatrixValuedKernel):
    """The matrix-valued kernel of gradient fields, (I − rrᵀ)·exp(−|r|²/2) for r = x − z.

    It is the negative Hessian of a Gaussian. `block` maps (a, d) and (b, d) to (a, b, d, d).

    Examples:
        >>> CurlFree().block(torch.zeros(1, 2), torch.tensor([[0.0, 2.0]]))[0, 0].diagonal()
        tensor([ 0.1353, -0.4060])
    """

    def block(self, x: Tensor, z: Tensor) -> Tensor:
        gaussian, _, outer = _factors(x, z)
        return (_times_identity(gaussian, x.shape[1]) - outer).permute(2, 3, 0, 1)

    def product(self, x: Tensor, z: Tensor, coefficients: Tensor) -> Tensor:
        gaussian, _, along = _product_factors(x, z, coefficients)
        return gaussian @ coefficients - along


class DivergenceFree(MatrixValuedKernel):
    """The matrix-valued kernel of flows without sources, (rrᵀ + (d − 1 − |r|²)·I)·exp(−|r|²/2) for r = x − z.

    It is a Gaussian's Hessian minus its Laplacian. `block` maps (a, d) and (b, d) to (a, b, d, d), for d ≥ 2.

    Examples:
        >>> DivergenceFree().block(torch.zeros(1, 2), torch.tensor([[0.0, 2.0]]))[0, 0].diagonal()
        tensor([-0.4060,  0.1353])
    """

    def block(self, x: Tensor, z: Tensor) -> Tensor:
        gaussian, squares, outer = _factors(x, z)
        return (_times_identity(_diagonal_term(gaussian, squares, x), x.shape[1]) + outer).permute(2, 3, 0, 1)

    def product(self, x: Tensor, z: Tensor, coefficients: Tensor) -> Tensor:
        gaussian, squares, along = _product_factors(x, z, coefficients)
        return _diagonal_term(gaussian, squares, x) @ coefficients + along


_NAMES = {CurlFree: "curl_free", DivergenceFree: "divergence_free"}


def _factors(x: Tensor, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Gaussian, |r|², and the Gaussian times rrᵀ as (d, d, a, b): short axes are slow when last."""
    r = x.T.contiguous()[:, :, None] - z.T.contiguous()[:, None]
    squares = r.square().sum(0).clamp_max(_MAX_SQUARED_DISTANCE)
    gaussian = (squares / -2).exp()
    return gaussian, squares, (gaussian * r)[:, None] * r


def _product_factors(x: Tensor, z: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The Gaussian, |r|², and the sum over z of the Gaussian times r·(r·c), all from matrix products."""
    centre = z.mean(0)  # The expansions below cancel far from the origin.
    x, z = x - centre, z - centre
    squares = torch.addmm(x.square().sum(1, keepdim=True) + z.square().sum(1), x, z.T, alpha=-2)
    squares = squares.clamp_max_(_MAX_SQUARED_DISTANCE)
    gaussian = (squares / -2).exp_()
    weights = gaussian * torch.addmm(-(z * coefficients).sum(1), x, coefficients.T)
    return gaussian, squares, x * weights.sum(1, keepdim=True) - weights @ z


def _times_identity(values: Tensor, dimensions: int) -> Tensor:
    return torch.eye(dimensions, dtype=values.dtype, device=values.device)[:, :, None, None] * values


def _diagonal_term(gaussian: Tensor, squares: Tensor, x: Tensor) -> Tensor:
    if x.shape[1] < 2:
        raise KernwerkError("The divergence-free kernel needs at least 2 columns, but has 1.")
    return gaussian * (x.shape[1] - 1 - squares)


# Weighted sums of kernels.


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
        if type(self.kernel) in _NAMES and len(x) > 1:  # The built-in kernels are stationary.
            return self.diagonal(x[:1], outputs).repeat(len(x))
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
                rows = 2 if type(kernel) in _NAMES else max(2, _DIAGONAL_BLOCK // outputs)
                _check_block(name, term, x[:rows], outputs)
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


# The fitted field.


class KernelField(nn.Module):
    """f(x) = Σⱼ factorⱼ·Σᵢ Kⱼ(x/σⱼ, centreᵢ/σⱼ)·cᵢ + intercept, in float64, with what the user has fixed."""

    centres: Tensor
    coefficients: Tensor
    intercept: Tensor
    weights: Tensor
    #: The weights, over each kernel's mean diagonal.
    factors: Tensor
    bandwidths: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kind: Kind,
        kernels: Any,
        weights: Sequence[Annotated[float, Field(ge=0, allow_inf_nan=False)]] | None,
        bandwidths: Positive | Sequence[Positive] | None,
    ) -> None:
        super().__init__()
        check_settings(KernelField, {"kind": kind})
        if kind != "auto" and kernels is not None:
            raise KernwerkError("kind and kernels both choose the kernels. Give one.")
        if kind in _NAMES.values() and weights is not None:
            raise KernwerkError(f"kind={kind!r} has one kernel, so it takes no weights.")
        chosen = [cls() for cls in _NAMES] if kernels is None else _check_kernels(kernels)
        if any(type(kernel) in _NAMES for kernel in chosen) and not inputs == outputs > 1:
            raise KernwerkError(
                f"A vector field needs at least 2 input columns and a target for each, in the same order, "
                f"but the data has {inputs} and {outputs}."
            )
        self.kernels, self.names, self.outputs = nn.ModuleList(chosen), _name_kernels(chosen), outputs
        self.given_bandwidths = _check_per_kernel("bandwidths", bandwidths, len(chosen))
        self.given_weights = _check_per_kernel("weights", weights, len(chosen))
        if kind in self.names:
            self.given_weights = [float(name == kind) for name in self.names]
        #: Whether one kernel alone may take the place of the sum.
        self.selects = kind == "auto" and weights is None
        for name in ("centres", "coefficients", "intercept", "weights", "factors", "bandwidths"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    @property
    def named_kernels(self) -> dict[str, MatrixValuedKernel]:
        return dict(zip(self.names, cast("Sequence[MatrixValuedKernel]", self.kernels), strict=True))

    @property
    def kind(self) -> str:
        used = [name for name, weight in zip(self.names, self.weights.tolist(), strict=True) if weight]
        return "helmholtz" if sorted(used) == list(_NAMES.values()) else " + ".join(used)

    def terms(self) -> dict[str, ScaledKernel]:
        """The kernels that have a weight."""
        if self.intercept.numel() == 0:
            raise KernwerkError("The vector field has not been fitted. Train it with solver=vector_field.")
        found = zip(self.named_kernels.items(), self.factors.tolist(), self.bandwidths.tolist(), strict=True)
        return {
            name: ScaledKernel(kernel, factor, width) for (name, kernel), factor, width in found if factor
        }

    def parts(self, x: Tensor) -> dict[str, Tensor]:
        """Each kernel's (n, outputs) part of the field, and the intercept as "constant"."""
        found = {name: x.new_zeros(len(x), self.outputs) for name in self.names}
        for name, term in self.terms().items():
            found[name] = Mixture([term], self.outputs).product(x, self.centres, self.coefficients)
        return found | {"constant": self.intercept.repeat(len(x), 1)}

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack(list(self.parts(x).values())).sum(0)


def _check_kernels(given: Any) -> list[MatrixValuedKernel]:
    kernels = deepcopy(as_kernels(given))
    if not kernels:
        raise KernwerkError("kernels is empty. Give at least one, or leave it out.")
    for kernel in kernels:
        if not isinstance(kernel, MatrixValuedKernel):
            raise KernwerkError(
                f"{type(kernel).__name__} is a scalar kernel. Give a MatrixValuedKernel, such as "
                "divergence_free, or use the matrix-kernel learner."
            )
    return cast("list[MatrixValuedKernel]", kernels)


def _name_kernels(kernels: Sequence[MatrixValuedKernel]) -> list[str]:
    names = [_NAMES.get(type(kernel), type(kernel).__name__) for kernel in kernels]
    return [
        f"{name} {names[: j + 1].count(name)}" if names.count(name) > 1 else name
        for j, name in enumerate(names)
    ]


def _check_per_kernel(name: str, given: Any, count: int) -> list[float] | None:
    """Check a setting that has one number for all kernels, or one for each."""
    if given is None:
        return None
    values = [given] * count if isinstance(given, Real | str) else np.asarray(given, object).ravel().tolist()
    if len(values) != count:
        raise KernwerkError(f"{name} has {len(values)} values, but there are {count} kernels.")
    check_settings(KernelField, {name: values})
    if not any(values):
        raise KernwerkError(f"{name} are all 0. Give some kernel a positive weight.")
    return [float(value) for value in values]
