"""Matrix-valued kernel learning: which input kernels matter, and how the outputs relate."""

from typing import TYPE_CHECKING, Any

from kernwerk import Model, Solver, hookimpl
from kernwerk_plugins.matrix_kernel._model import MatrixKernelModel
from kernwerk_plugins.matrix_kernel._solver import BlockDescent
from kernwerk_plugins.matrix_kernel._solvers.batched import (
    BatchedProblem,
    BatchedSolution,
    batched_block_descent,
)
from kernwerk_plugins.matrix_kernel._solvers.sylvester import solve_sylvester_cg, solve_sylvester_eigen

if TYPE_CHECKING:
    from kernwerk_plugins.matrix_kernel._estimators import MatrixKernelClassifier, MatrixKernelRegressor

__all__ = [
    "BatchedProblem",
    "BatchedSolution",
    "BlockDescent",
    "MatrixKernelClassifier",
    "MatrixKernelModel",
    "MatrixKernelRegressor",
    "batched_block_descent",
    "solve_sylvester_cg",
    "solve_sylvester_eigen",
]


def __getattr__(name: str) -> Any:
    # Every command imports this package, and scikit-learn would add a second to each.
    if name in ("MatrixKernelClassifier", "MatrixKernelRegressor"):
        from kernwerk_plugins.matrix_kernel import _estimators

        return getattr(_estimators, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@hookimpl
def register_models() -> dict[str, type[Model]]:
    return {"matrix_kernel": MatrixKernelModel}


@hookimpl
def register_solvers() -> dict[str, type[Solver]]:
    return {"block_descent": BlockDescent}
