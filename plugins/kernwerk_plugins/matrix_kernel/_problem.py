"""What a fit is given: its settings, its data with their weights, and its memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from kernwerk import Dependence, KernwerkError, Ranks, Scaler, check_choice
from kernwerk.utils import Positive, as_list, check_settings
from kernwerk_plugins.matrix_kernel._candidates import Candidate
from kernwerk_plugins.matrix_kernel._dictionary import Term

Lam = Positive | Literal["auto"] | Annotated[list[Positive], Field(min_length=1)]
Route = Literal["auto", "exact", "low_rank"]
Settings = TypeVar("Settings")

GB = 1e9
USE_LOW_RANK = "Use route='low_rank' (on the command line, solver.route=low_rank)."
# Even a fit of 200 rows is over 30,000 operations and 2,000 syncs. On fewer rows than this, a CPU does the
# whole work in about a second, so a GPU has little to gain.
GPU_ROWS = 2000
# Of the free memory. The rest is an allowance for temporaries that the estimates leave out.
_MEMORY_FRACTION = 0.8
# Up to so many outputs, the kernels decide how much memory a fit needs.
FEW_OUTPUTS, _OUTPUT_COPIES = 100, 4
# An average's candidates hold residuals under every ridge: as measured, so many copies of up to so many rows.
_RESIDUAL_COPIES, _RESIDUAL_ROWS = 100, 1000


@dataclass(kw_only=True, eq=False, repr=False)
class FitSettings:
    """The settings that the estimators and the solver share. `MatrixKernelRegressor` describes each."""

    lam: Lam = "auto"
    cv: Any = None
    p: Annotated[float, Field(ge=1, le=2)] = 1.0
    elastic_net: Annotated[float, Field(ge=0, le=1)] | None = None
    learn_weights: bool = True
    output_kernel: Any = "learn"
    output_graph: Any = None
    tau: Positive | None = None
    rho: Positive = 1.0
    route: Route = "auto"
    memory_gb: Positive | None = None
    ridge_step: Literal["auto", "eigen", "cg", "preconditioned_cg"] = "auto"
    output_step: Literal["auto", "closed_form", "hazan"] = "auto"
    hazan_steps: PositiveInt = 30
    accelerate: bool = True
    prune: bool = True
    tol: Positive = 5e-3
    max_iter: PositiveInt = 500
    dtype: Literal["float32", "float64"] = "float64"
    average: Literal["auto", True, False] = "auto"
    robust: Literal[True, False] = False
    output_coordinates: Any = None

    def _validate_settings(self, **changes: Any) -> "FitSettings":
        """Return a copy of these settings alone, with the `changes`, or refuse them."""
        settings = copy_settings(FitSettings, self, **changes)
        name = settings.output_kernel if isinstance(settings.output_kernel, str) else None
        if name is not None:
            check_choice("output_kernel", name, ["learn", "identity", "frobenius"])
        if settings.output_graph is not None and name != "learn":
            raise KernwerkError("output_graph and output_kernel both set the output kernel. Give one.")
        if settings.output_coordinates is not None and not settings._learns_outputs():
            raise KernwerkError("output_coordinates need a learned output kernel. Leave the given one out.")
        return settings

    def _learns_outputs(self) -> bool:
        is_named = self.output_graph is None and isinstance(self.output_kernel, str)
        return is_named and self.output_kernel != "identity"

    def _given_penalties(self) -> list[float] | None:
        """The values of λ that were given, or None for a path that finds its own."""
        return None if isinstance(self.lam, str) else [float(lam) for lam in as_list(self.lam)]


def copy_settings(kind: type[Settings], source: object, **changes: Any) -> Settings:
    """Check the fields of `kind`, which include `lam` and `cv`. Return them alone, as Python's numbers."""
    values = {each.name: getattr(source, each.name) for each in fields(cast(Any, kind))} | changes
    for name, value in values.items():
        if hasattr(value, "tolist") and (name == "lam" or getattr(value, "ndim", None) == 0):
            values[name] = value.tolist()
    check_settings(kind, values)
    cv = values["cv"]
    if isinstance(cv, Real | str) and not (isinstance(cv, int) and cv >= 2):
        raise KernwerkError(f"cv is {cv!r}, but must be a whole number from 2 up.")
    return kind(**values)


@dataclass(frozen=True)
class TrainingData:
    """The rows of a fit. Without `terms`, x holds kernels. Terms and candidates are fitted in place."""

    terms: Sequence[Term] | None
    x: Tensor
    #: (rows, outputs). It may hold NaN.
    y: Tensor
    #: Fit an intercept, and scale each kernel to variance 1.
    standardize: bool
    rank: int | None
    seed: int
    labels: Any = None
    cv_groups: Any = None
    #: (rows,), positive and with mean 1.
    weights: Tensor | None = None
    candidates: Sequence[Candidate] = ()
    #: Whether the user left the dictionary's kernels and scopes to Kernwerk.
    is_default: bool = False
    #: Whether the terms must hold centroids in place of rows.
    on_centroids: bool = False
    #: Whether the outliers in y have been clipped or warned of already.
    is_screened: bool = False
    #: Whether the caller keeps the output kernel as a whole matrix, as a checkpoint does.
    stores_output_kernel: bool = False
    #: For messages: the outputs' names and units, and the user's numbers of the rows if those are known.
    output_names: Sequence[str] = ()
    target_scaler: Scaler = field(default_factory=Scaler.identity)
    row_numbers: Tensor | None = None
    #: y before the estimators standardised it.
    unscaled_y: Tensor | None = None
    #: If rows depend on each other. `cv_groups` then keeps each block whole.
    dependence: Dependence | None = None


@dataclass(frozen=True)
class RowWeights:
    """Weights on the training rows. A weighted fit is a plain one to the centred rows times √weight."""

    #: (rows, 1), all positive.
    values: Tensor

    @classmethod
    def from_given(cls, given: Tensor | None, like: Tensor) -> "RowWeights":
        return cls(like.new_ones(len(like), 1) if given is None else given[:, None].to(like))

    def __getitem__(self, rows: Tensor) -> "RowWeights":
        return RowWeights(self.values[rows])

    @property
    def roots(self) -> Tensor:
        return self.values.sqrt()

    def mean(self, v: Tensor) -> Tensor:
        """Of each column of (rows, k), without its NaN."""
        tiny = torch.finfo(v.dtype).tiny
        return (self.values * v).nansum(0) / (self.values * ~v.isnan()).sum(0).clamp_min(tiny)

    def variance(self, v: Tensor) -> Tensor:
        return self.mean((v - self.mean(v)).square())


def thin(rows: Tensor, most: int) -> Tensor:
    """At most so many rows, evenly spaced."""
    return rows[:: math.ceil(len(rows) / most)]


class MemoryLimitError(KernwerkError):
    """A route would need more memory than it may take."""


def memory_budgets(memory_gb: float | None, device: torch.device, ranks: Ranks) -> tuple[float, float]:
    """The bytes that one rank may use alone, and those that each may use when all allocate together."""
    if memory_gb is not None:
        return memory_gb * GB, memory_gb * GB
    alone, each = ranks.free_memory(device)
    return _MEMORY_FRACTION * alone, _MEMORY_FRACTION * each


def require_memory_for_outputs(
    rows: int, outputs: int, allowed: float, size: int | None = None, is_averaged: bool = False
) -> None:
    """Whatever the route, a fit holds a few copies of the targets, and of an output kernel of this `size`."""
    if outputs > FEW_OUTPUTS:
        advice = "Fit fewer at a time, or predict their principal components."
        needed = 8 * _OUTPUT_COPIES * (outputs * rows + (size or outputs) ** 2)
        needed += 8 * _RESIDUAL_COPIES * outputs * min(rows, _RESIDUAL_ROWS) * is_averaged
        require_memory(needed, allowed, f"A fit of {outputs:,} outputs", advice)


def require_memory(needed: float, allowed: float, what: str, advice: str) -> None:
    if needed > allowed:
        raise MemoryLimitError(
            f"{what} needs at least {needed / GB:.3g} GB, but may take only {allowed / GB:.3g} (memory_gb). "
            f"{advice}"
        )
