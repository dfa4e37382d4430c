"""The fitted field, in the data's own units."""

from collections.abc import Sequence
from copy import deepcopy
from numbers import Real
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from kernwerk import KernwerkError
from kernwerk.utils import check_settings
from kernwerk_plugins.kernels import as_kernels
from kernwerk_plugins.matrix_kernel._fields.interface import MatrixValuedKernel
from kernwerk_plugins.matrix_kernel._fields.kernels import CurlFree, DivergenceFree
from kernwerk_plugins.matrix_kernel._fields.mixture import Mixture, ScaledKernel
from kernwerk_plugins.matrix_kernel._settings import Positive

Kind = Literal["auto", "curl_free", "divergence_free", "helmholtz"]

_NAMES = {CurlFree: "curl_free", DivergenceFree: "divergence_free"}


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
