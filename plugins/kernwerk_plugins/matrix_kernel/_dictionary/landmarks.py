"""Gives each term of a dictionary its Nyström features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernwerk_plugins.linalg import NystromFeatures
from kernwerk_plugins.matrix_kernel._dictionary.terms import Term

# The default limits on the features of one kernel and of all together. The moments of 4,096 take 134 MB.
_DEFAULT_RANK, _DEFAULT_TOTAL = 512, 4096


def choose_landmarks(terms: Sequence[Term], x: Tensor, rank: int | None) -> None:
    max_rank = rank or _DEFAULT_RANK
    x = NystromFeatures.candidates(x)
    found = [NystromFeatures.by_pivoting(term.kernel, term.view(x), max_rank, term.name) for term in terms]
    while (
        rank is None and max_rank > 2 and sum(min(len(f.landmarks), max_rank) for f in found) > _DEFAULT_TOTAL
    ):
        max_rank = int(max_rank * 0.9)
    for term, features in zip(terms, found, strict=True):
        kept = features.truncated(max_rank)
        term.landmarks, term.projection = kept.landmarks, kept.projection


def feature_owners(terms: Sequence[Term]) -> Tensor:
    """(features,), the index of the term that each feature belongs to."""
    counts = torch.tensor([len(term.projection) for term in terms], device=terms[0].projection.device)
    return torch.repeat_interleave(counts)
