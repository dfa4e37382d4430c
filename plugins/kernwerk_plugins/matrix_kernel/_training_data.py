"""What a fit is given, beside its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kernwerk import Dependence, Scaler
from kernwerk_plugins.matrix_kernel._dictionary.candidates import Candidate
from kernwerk_plugins.matrix_kernel._dictionary.terms import Term


@dataclass(frozen=True)
class TrainingData:
    """Without `terms`, x holds kernels; y may hold NaN. Terms and candidates are fitted in place."""

    terms: Sequence[Term] | None
    x: Tensor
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
    #: For messages: the outputs' names and units, and the user's numbers of the rows if those are known.
    output_names: Sequence[str] = ()
    target_scaler: Scaler = field(default_factory=Scaler.identity)
    row_numbers: Tensor | None = None
    #: y before the estimators standardised it.
    unscaled_y: Tensor | None = None
    #: If rows depend on each other. `cv_groups` then keeps each block whole.
    dependence: Dependence | None = None
