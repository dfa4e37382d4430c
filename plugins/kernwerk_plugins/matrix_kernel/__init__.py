"""Matrix-valued kernel learning: which input kernels matter, and how the outputs relate."""

# To follow a fit, start at `fit` in _base.py, or at `BlockDescent` in _model.py. Both drive the
# `Learner` in _learner.py, whose `start` calls on _targets, _averaging, _routes and _selection in turn, and
# whose `step` is one iteration of _descent. Vector fields have their own, smaller learner in _fields/.

from typing import TYPE_CHECKING, Any

from kernwerk import Kernel, Model, Solver, hookimpl
from kernwerk_plugins.matrix_kernel._batched import BatchedProblem, BatchedSolution, batched_block_descent
from kernwerk_plugins.matrix_kernel._blocks import solve_sylvester_cg, solve_sylvester_eigen
from kernwerk_plugins.matrix_kernel._fields.kernels import CurlFree, DivergenceFree, MatrixValuedKernel
from kernwerk_plugins.matrix_kernel._fields.model import VectorFieldModel, VectorFieldSolver
from kernwerk_plugins.matrix_kernel._model import BlockDescent, MatrixKernelModel

if TYPE_CHECKING:
    from kernwerk_plugins.matrix_kernel._estimators import MatrixKernelClassifier, MatrixKernelRegressor
    from kernwerk_plugins.matrix_kernel._fields.estimator import VectorFieldRegressor

__all__ = [
    "BatchedProblem",
    "BatchedSolution",
    "BlockDescent",
    "CurlFree",
    "DivergenceFree",
    "MatrixKernelClassifier",
    "MatrixKernelModel",
    "MatrixKernelRegressor",
    "MatrixValuedKernel",
    "VectorFieldModel",
    "VectorFieldRegressor",
    "VectorFieldSolver",
    "batched_block_descent",
    "solve_sylvester_cg",
    "solve_sylvester_eigen",
]


def __getattr__(name: str) -> Any:
    # Every command imports this package, and scikit-learn would add a second to each.
    if name in ("MatrixKernelClassifier", "MatrixKernelRegressor"):
        from kernwerk_plugins.matrix_kernel import _estimators

        return getattr(_estimators, name)
    if name == "VectorFieldRegressor":
        from kernwerk_plugins.matrix_kernel._fields.estimator import VectorFieldRegressor

        return VectorFieldRegressor
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@hookimpl
def register_kernels() -> dict[str, type[Kernel]]:
    return {"curl_free": CurlFree, "divergence_free": DivergenceFree}


@hookimpl
def register_models() -> dict[str, type[Model]]:
    return {"matrix_kernel": MatrixKernelModel, "vector_field": VectorFieldModel}


@hookimpl
def register_solvers() -> dict[str, type[Solver]]:
    return {"block_descent": BlockDescent, "vector_field": VectorFieldSolver}
