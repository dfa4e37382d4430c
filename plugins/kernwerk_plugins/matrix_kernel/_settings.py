"""The settings that the estimators and the solver share. Their docstrings describe each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from kernwerk import KernwerkError, check_choice, check_count, check_number


@dataclass(kw_only=True, eq=False, repr=False)
class FitSettings:
    lam: float | Literal["auto"] | Sequence[float] = "auto"
    cv: Any = None
    p: float = 1.0
    elastic_net: float | None = None
    learn_weights: bool = True
    output_kernel: Any = "learn"
    output_graph: Any = None
    tau: float | None = None
    rho: float = 1.0
    route: Literal["auto", "exact", "low_rank"] = "auto"
    memory_gb: float | None = None
    ridge_step: Literal["auto", "eigen", "cg", "preconditioned_cg"] = "auto"
    output_step: Literal["auto", "closed_form", "hazan"] = "auto"
    hazan_steps: int = 30
    accelerate: bool = True
    prune: bool = True
    tol: float = 5e-3
    max_iter: int = 500
    dtype: Literal["float32", "float64"] = "float64"
    average: bool | Literal["auto"] = "auto"
    robust: bool = False
    output_coordinates: Any = None

    def _check(self) -> None:
        check_choice("route", self.route, ["auto", "exact", "low_rank"])
        check_choice("ridge_step", self.ridge_step, ["auto", "eigen", "cg", "preconditioned_cg"])
        check_choice("output_step", self.output_step, ["auto", "closed_form", "hazan"])
        check_choice("dtype", self.dtype, ["float32", "float64"])
        if isinstance(self.output_kernel, str):
            check_choice("output_kernel", self.output_kernel, ["learn", "identity", "frobenius"])
        if self.output_graph is not None and not (
            isinstance(self.output_kernel, str) and self.output_kernel == "learn"
        ):
            raise KernwerkError("output_graph and output_kernel both set the output kernel. Give one.")
        check_choice("value for average:", self.average, ["auto", True, False])
        check_choice("value for robust:", self.robust, [True, False])
        if self.output_coordinates is not None and not self._learns_outputs():
            raise KernwerkError("output_coordinates need a learned output kernel. Leave the given one out.")
        for value in self._given_penalties() or ():
            check_number("lam", value, _positive, "a positive number, a list of those, or 'auto'")
        check_number("p", self.p, lambda p: 1 <= p <= 2, "from 1 to 2")
        if self.elastic_net is not None:
            check_number("elastic_net", self.elastic_net, lambda mu: 0 <= mu <= 1, "from 0 to 1")
        for name in ("rho", "tol", *(n for n in ("tau", "memory_gb") if getattr(self, n) is not None)):
            check_number(name, getattr(self, name), _positive, "a positive number")
        for name in ("max_iter", "hazan_steps"):
            check_count(name, getattr(self, name))
        if isinstance(self.cv, Real | str):
            check_count("cv", self.cv, least=2)

    def _learns_outputs(self) -> bool:
        return (
            self.output_graph is None
            and isinstance(self.output_kernel, str)
            and self.output_kernel != "identity"
        )

    def _given_penalties(self) -> list[float] | None:
        """The values of λ that were given, or None for a path that finds its own."""
        if isinstance(self.lam, str):
            check_choice("lam", self.lam, ["auto"])
            return None
        values: Any = self.lam
        if hasattr(values, "tolist"):
            values = values.tolist()
        return list(values) if isinstance(values, Sequence) and len(values) else [values]


def _positive(value: float) -> bool:
    return 0 < value < math.inf
