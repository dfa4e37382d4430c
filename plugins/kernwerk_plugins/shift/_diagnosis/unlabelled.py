"""What a comparison does with a test file that has no targets."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kernwerk import Encoding
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._features import domain_probabilities, drop_elapsed_time
from kernwerk_plugins.shift._weighting import effective_rows, kernel_mean_matching

_THIRDS = ["the third least like the new rows", "the middle third", "the third most like the new rows"]


@dataclass(frozen=True)
class NewRows:
    count: int
    #: How many have a value outside the training range.
    outside: int
    #: For each training row.
    weights: np.ndarray

    @property
    def effective_rows(self) -> float:
        return effective_rows(self.weights)


def group_by_similarity(rows: TableRows) -> TableRows:
    """Without groups of its own, a table's nearest thing to the shift is to hold out similar rows."""
    ranks = domain_probabilities(*_encode_samples(rows))[0].argsort(kind="stable").argsort()
    return replace(rows, groups=torch.from_numpy(ranks * len(_THIRDS) // len(ranks)), group_labels=_THIRDS)


def importance_weights(rows: TableRows) -> np.ndarray:
    return kernel_mean_matching(*_encode_samples(rows))


def _encode_samples(rows: TableRows) -> tuple[Tensor, Tensor]:
    assert rows.unlabelled is not None
    encoding = Encoding.of(rows.frame, rows.categorical, rows.missing)
    old, new = (encoding.apply(each, warn=False) for each in (rows.frame, rows.unlabelled))
    return drop_elapsed_time(old, encoding), drop_elapsed_time(new, encoding)
