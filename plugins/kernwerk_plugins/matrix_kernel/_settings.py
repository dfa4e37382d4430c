"""The settings that the estimators and the solver share."""

from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from kernwerk import KernwerkError, check_choice
from kernwerk.utils import as_list, check_settings

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Lam = Positive | Literal["auto"] | Annotated[list[Positive], Field(min_length=1)]
Route = Literal["auto", "exact", "low_rank"]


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
        values = {each.name: getattr(self, each.name) for each in fields(FitSettings)} | changes
        settings = FitSettings(**check_fit_settings(FitSettings, values))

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
        return None if isinstance(self.lam, str) else as_list(self.lam)


def check_fit_settings(owner: type, values: dict[str, Any]) -> dict[str, Any]:
    """Check settings that include `lam` and `cv`. Return them, with λ in Python's own types."""
    lam, cv = values["lam"], values["cv"]
    values = values | {"lam": lam.tolist() if hasattr(lam, "tolist") else lam}
    check_settings(owner, values)
    if isinstance(cv, Real | str) and not (isinstance(cv, Integral) and int(cv) >= 2):
        raise KernwerkError(f"cv is {cv!r}, but must be a whole number from 2 up.")
    return values
