"""Gives each term of a dictionary its Nyström features."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from kernwerk import KernwerkError, centroids
from kernwerk.utils import warn
from kernwerk_plugins.linalg import NystromFeatures
from kernwerk_plugins.matrix_kernel._dictionary.terms import Term

# The default limits on the features of one kernel and of all together. The moments of 4,096 take 134 MB.
_DEFAULT_RANK, _DEFAULT_TOTAL = 512, 4096
# Where even so few do not fit, a refusal serves better than a crude model.
_LEAST_TOTAL = 512


def choose_landmarks(
    terms: Sequence[Term],
    x: Tensor,
    rank: int | None,
    on_centroids: bool,
    fits: Callable[[int], bool] = lambda _: True,
) -> None:
    """Without a `rank`, choose one whose number of features `fits` in memory."""
    max_rank = rank or _DEFAULT_RANK
    x = NystromFeatures.candidates(x)
    found = [
        NystromFeatures.by_pivoting(term.kernel, points, max_rank, term.name)
        for term, points in zip(terms, _landmark_pools(terms, x, on_centroids), strict=True)
    ]

    def total(each: int) -> int:
        return sum(min(len(features.landmarks), each) for features in found)

    def lower_until(each: int, suffices: Callable[[int], bool]) -> int:
        while rank is None and each > 2 and not suffices(total(each)):
            each = int(each * 0.9)
        return each

    usual = lower_until(max_rank, lambda count: count <= _DEFAULT_TOTAL)
    max_rank = lower_until(usual, lambda count: count <= _LEAST_TOTAL or fits(count))
    if max_rank < usual and fits(total(max_rank)):
        warn(
            f"To fit in memory, the kernels have {total(max_rank):,} features in place of {total(usual):,}, "
            f"which may cost accuracy. rank={max_rank} gives this model on any machine."
        )
    else:
        max_rank = usual
    for term, features in zip(terms, found, strict=True):
        kept = features.truncated(max_rank)
        term.landmarks, term.projection = kept.landmarks, kept.projection


def _landmark_pools(terms: Sequence[Term], x: Tensor, on_centroids: bool) -> Iterator[Tensor]:
    """For each term, the points that may be its landmarks. Rows are neighbours in the term's own columns."""
    for _, alike in groupby(terms, lambda term: term.columns.tolist()):
        own = [*alike]
        points = x[:, own[0].columns].double()
        points = landmark_centroids(points) if on_centroids else points
        yield from (points / term.stretch for term in own)


def landmark_centroids(points: Tensor) -> Tensor:
    found = centroids(points, len(points))
    if not len(found):
        raise KernwerkError(f"{len(points)} rows are too few for a centroid. Leave centroids out.")
    return found


def feature_owners(terms: Sequence[Term]) -> Tensor:
    """(features,), the index of the term that each feature belongs to."""
    counts = torch.tensor([len(term.projection) for term in terms], device=terms[0].projection.device)
    return torch.repeat_interleave(counts)
