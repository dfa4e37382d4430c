"""What a fit is given, beside its settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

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
    output_names: Sequence[str] = ()
