"""Gradient steps for any model and loss, and the closed form for linear least squares."""

from kernwerk import Solver, hookimpl
from kernwerk_plugins.solvers._gradient import Gradient
from kernwerk_plugins.solvers._least_squares import LeastSquares

__all__ = ["Gradient", "LeastSquares"]


@hookimpl
def register_solvers() -> dict[str, type[Solver]]:
    return {"gradient": Gradient, "least_squares": LeastSquares}
