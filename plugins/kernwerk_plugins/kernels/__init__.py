"""Scalar kernels, and ways to combine them."""

from kernwerk import Kernel, hookimpl
from kernwerk_plugins.kernels._combined import Columns, Product, Sum, as_kernels
from kernwerk_plugins.kernels._dot_product import Delta, Linear, Polynomial
from kernwerk_plugins.kernels._stationary import RBF, Laplacian, Matern

__all__ = [
    "RBF",
    "Columns",
    "Delta",
    "Laplacian",
    "Linear",
    "Matern",
    "Polynomial",
    "Product",
    "Sum",
    "as_kernels",
]


@hookimpl
def register_kernels() -> dict[str, type[Kernel]]:
    return {
        "rbf": RBF,
        "laplacian": Laplacian,
        "matern": Matern,
        "linear": Linear,
        "polynomial": Polynomial,
        "delta": Delta,
        "columns": Columns,
        "sum": Sum,
        "product": Product,
    }
