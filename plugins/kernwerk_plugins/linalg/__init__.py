"""The linear algebra that kernel methods share, as plain functions on tensors."""

from kernwerk_plugins.linalg._gram import (
    gaussian_block,
    gaussian_factor,
    gaussian_gram,
    kernel_block,
    symmetric_product,
    tile_side,
    upper_tiles,
)
from kernwerk_plugins.linalg._nystrom import (
    CholeskyFactor,
    NystromFeatures,
    cholesky_pivots,
    kernel_cholesky,
    pivoted_cholesky,
)
from kernwerk_plugins.linalg._quadratic import conjugate_gradients, may_sync, minimise_on_simplex
from kernwerk_plugins.linalg._ridge import (
    RidgeMoments,
    RidgeSpectrum,
    centre_gram,
    centred_eigenpairs,
    fit_ridge,
)

__all__ = [
    "CholeskyFactor",
    "NystromFeatures",
    "RidgeMoments",
    "RidgeSpectrum",
    "centre_gram",
    "centred_eigenpairs",
    "cholesky_pivots",
    "conjugate_gradients",
    "fit_ridge",
    "gaussian_block",
    "gaussian_factor",
    "gaussian_gram",
    "kernel_block",
    "kernel_cholesky",
    "may_sync",
    "minimise_on_simplex",
    "pivoted_cholesky",
    "symmetric_product",
    "tile_side",
    "upper_tiles",
]
