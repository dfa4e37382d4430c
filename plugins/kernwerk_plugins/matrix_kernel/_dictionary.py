"""The dictionary: named base kernels, each on some of the columns, and their Nyström features."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from itertools import groupby
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn

from kernwerk import Kernel, KernwerkError, centroids, group_columns
from kernwerk.utils import Positive, as_list, check_settings, validate_settings, warn
from kernwerk_plugins.kernels import RBF, Linear, as_kernels
from kernwerk_plugins.linalg import NystromFeatures, kernel_block

Scope = Literal["input", "column", "group"]
Module = TypeVar("Module", bound=nn.Module)

WHOLE, WHOLE_INPUT = "all", "whole input"
# Limits on the size of the default dictionary: beyond the first each column gets one RBF and not two,
# and beyond the second none. Stored models depend on both.
_WIDE_COLUMNS, _MAX_COLUMN_TERMS = 50, 2000

# The default limits on the features of one kernel and of all together. The moments of 4,096 take 134 MB.
DEFAULT_RANK, _DEFAULT_TOTAL = 512, 4096
# In an average, the other fits see to interactions. So a Gaussian kernel starts with only so many features.
_ROUGH_RANK = 64
# On one column it gets fewer still: those that leave no row more than this share of its variance.
_ROUGH_TOLERANCE = 1e-3
# Such kernels are factored together, on about so many points in all. So many rows show where they are dense.
_BATCH_POINTS, _DENSITY_ROWS = 2**16, 16
# From the median. The square of this, times float64's rounding, is still well below the features' tolerance.
_MAX_BANDWIDTHS = 3e4
# Where even so few do not fit, a refusal serves better than a crude model.
_LEAST_TOTAL = 512


class Term(nn.Module):
    """A base kernel on some columns. Dividing them by `stretch` multiplies any kernel's bandwidth."""

    columns: Tensor
    landmarks: Tensor
    projection: Tensor

    def __init__(self, name: str, kernel: Kernel, columns: list[int], stretch: float) -> None:
        super().__init__()
        self.name, self.kernel, self.stretch = name, kernel, stretch
        #: The parts of the default dictionary that hold this term, among which cross-validation chooses.
        self.parts = [WHOLE]
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        # Set on the low-rank route, where the features are k(x, landmarks)·projection.
        self.register_buffer("landmarks", torch.empty(0, dtype=torch.float64))
        self.register_buffer("projection", torch.empty(0, dtype=torch.float64))

    @property
    def is_column(self) -> bool:
        """Whether this is a linear kernel on one column, which is then its own feature."""
        return type(self.kernel) is Linear and len(self.columns) == 1

    def fit(self, x: Tensor) -> None:
        self.kernel.fit(x[:, self.columns].double())

    def view(self, x: Tensor) -> Tensor:
        """Select and scale the kernel's columns."""
        return x[:, self.columns].double() / self.stretch

    def gram(self, x: Tensor, z: Tensor) -> Tensor:
        """The Gram block between two results of `view`."""
        return kernel_block(self.kernel, x, z, self.name)

    def features(self, x: Tensor) -> Tensor:
        return NystromFeatures(self.gram, self.landmarks, self.projection)(self.view(x))


def twin(module: Module) -> Module:
    """A copy that shares the module's kernel, and can be fitted anew. A deep one takes far longer."""
    found = copy(module)
    found._buffers = dict(module._buffers)
    return found


def make_terms(
    names: Sequence[str],
    kernels: Any,
    by: str | Sequence[str],
    groups: Mapping[str, Any] | None,
    bandwidths: Sequence[Positive] | None,
) -> list[Term]:
    """Make a term for each scope, kernel and bandwidth. Only the column names are used, not the data."""
    if bandwidths is not None:
        bandwidths = as_list(bandwidths)
        check_settings(make_terms, {"bandwidths": bandwidths})
    is_automatic = isinstance(by, str) and by == "auto"
    scopes = default_scopes(kernels is not None, bool(groups), len(names)) if is_automatic else as_list(by)
    given = None if kernels is None else as_kernels(kernels)

    terms = []
    for scope in scopes:
        for label, columns in _select_columns(scope, names, groups):
            if given is None:
                choices = _default_kernels(scope, len(names), bandwidths)
            else:
                choices = [(deepcopy(k).double(), [1.0] if bandwidths is None else bandwidths) for k in given]
            for kernel, factors in choices:
                for factor in factors:
                    suffix = f" ×{factor:.3g}" if len(factors) > 1 else ""
                    name = f"{label}: {type(kernel).__name__.lower()}{suffix}"
                    terms.append(Term(name, kernel, columns, float(factor)))
    if not terms:
        raise KernwerkError("There are no kernels to fit. Check kernels, by and bandwidths.")
    if groups and "group" not in scopes:
        raise KernwerkError("groups has no effect unless by includes 'group'. Add it, or leave by out.")

    if given is None and is_automatic and not groups:
        for term in terms:
            if len(term.columns) == len(names):
                term.parts += [WHOLE_INPUT, "linear"] if isinstance(term.kernel, Linear) else [WHOLE_INPUT]
    _make_names_distinct(terms)
    return terms


def is_default(kernels: Any, by: Any, bandwidths: Any) -> bool:
    return kernels is None and bandwidths is None and isinstance(by, str) and by == "auto"


def default_scopes(has_kernels: bool, has_groups: bool, width: int) -> list[Scope]:
    if has_kernels:
        return ["group"] if has_groups else ["input"]
    if has_groups:
        return ["input", "group"]
    return ["input", "column"] if 1 < width <= _MAX_COLUMN_TERMS else ["input"]


def _default_kernels(
    scope: Scope, width: int, bandwidths: Sequence[float] | None
) -> list[tuple[Kernel, Sequence[float]]]:
    """Checkpoints store no more than `kernels: null` for these. A change needs a new name, or a migration."""
    if scope == "column":
        usual = [2.0] if width > _WIDE_COLUMNS else [1.0, 3.0]
    else:
        usual = [0.5, 1.0, 2.0] if width > 4 else [0.125, 0.25, 0.5, 1.0, 2.0]
    return [(Linear(), [1.0]), (RBF(), usual if bandwidths is None else bandwidths)]


@validate_settings
def _select_columns(
    by: Scope, names: Sequence[str], groups: Mapping[str, Any] | None
) -> list[tuple[str, list[int]]]:
    """The label and the columns of each set that a kernel is applied to."""
    if by == "input":
        return [("all inputs", list(range(len(names))))]
    if by == "column":
        return [(name, [position]) for position, name in enumerate(names)]
    if not groups or not isinstance(groups, Mapping):
        raise KernwerkError("Kernels by group need groups, as a mapping from a name to its columns.")
    return [(str(label), group_columns(label, members, names)) for label, members in groups.items()]


def _make_names_distinct(terms: list[Term]) -> None:
    counts = Counter[str]()
    for term in terms:
        counts[term.name] += 1
        if counts[term.name] > 1:
            term.name += f" #{counts[term.name]}"


def two_valued(x: Tensor) -> Tensor:
    """(columns,): whether each has at most two values."""
    low, high = x.aminmax(dim=0)
    return ((x == low) | (x == high)).all(0)


def rough_ranks(terms: Sequence[Term], x: Tensor, refined: Collection[int] = ()) -> list[int]:
    """How many features each default term may have in an average. The `refined` ones get the usual number.

    On a column of two values, such as a category's level, any other kernel repeats the linear, and gets none.
    A linear kernel that the usual number cannot hold is left to the average's linear candidate.
    """
    is_binary = two_valued(x).tolist()

    def rank(j: int, term: Term) -> int:
        if isinstance(term.kernel, Linear):
            return DEFAULT_RANK if min(len(term.columns), len(x)) <= DEFAULT_RANK else _ROUGH_RANK
        if j in refined:
            return DEFAULT_RANK
        return 0 if len(term.columns) == 1 and is_binary[int(term.columns)] else _ROUGH_RANK

    return [rank(j, term) for j, term in enumerate(terms)]


def choose_landmarks(
    terms: Sequence[Term],
    x: Tensor,
    rank: int | None,
    on_centroids: bool,
    fits: Callable[[int], bool] = lambda _: True,
    limits: Sequence[int] | None = None,
) -> None:
    """Give each term its features. Without a `rank`, choose one whose number of features `fits` in memory.

    `limits` has the results of `rough_ranks`, which then take the place of the exact route's Gram matrices.
    """
    max_rank = rank or DEFAULT_RANK
    most = math.inf if limits and len(x) <= _DEFAULT_TOTAL else _DEFAULT_TOTAL
    pools = _landmark_pools(terms, NystromFeatures.candidates(x), on_centroids)
    found = _find_all_features(terms, pools, limits or [max_rank] * len(terms), limits is not None)

    def total(each: int) -> int:
        return sum(min(len(features.landmarks), each) for features in found)

    def lower_until(each: int, suffices: Callable[[int], bool]) -> int:
        while rank is None and each > 2 and not suffices(total(each)):
            each = int(each * 0.9)
        return each

    usual = lower_until(max_rank, lambda count: count <= most)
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


def _find_all_features(
    terms: Sequence[Term], pools: Iterator[Tensor], ranks: Sequence[int], is_rough: bool
) -> list[NystromFeatures]:
    found: dict[Term, NystromFeatures] = {}
    batches: dict[int, dict[Term, Tensor]] = {}
    for term, points, rank in zip(terms, pools, ranks, strict=True):
        if is_rough and rank == _ROUGH_RANK and points.shape[1] == 1:
            batch = batches.setdefault(len(points), {})
            batch[term] = points
            if len(batch) * len(points) >= _BATCH_POINTS:
                found |= _rough_features_on_columns(batches.pop(len(points)))
        else:
            found[term] = _find_features(term, points, rank)
    for batch in batches.values():
        found |= _rough_features_on_columns(batch)
    return [found[term] for term in terms]


def _rough_features_on_columns(pools: Mapping[Term, Tensor]) -> dict[Term, NystromFeatures]:
    """Pivoted Cholesky for many Gaussian kernels at once, each on its own (rows, 1) points."""
    u = torch.stack([cast(Tensor, term.kernel.gaussian_features(x))[:, 0] for term, x in pools.items()])
    u = u * math.sqrt(math.log2(math.e) / 2)

    def gram(centres: Tensor) -> Tensor:
        return (u[:, None] - centres[:, :, None]).square_().clamp_max_(200).neg_().exp2_()

    # Without the density, outliers would use up the features.
    density = gram(u[:, :_DENSITY_ROWS]).sum(1).add_(1)
    rows, residual, pivots = u.new_empty(len(u), _ROUGH_RANK, u.shape[1]), torch.ones_like(u), list[Tensor]()
    while (rank := len(pivots)) < _ROUGH_RANK and (is_open := residual > _ROUGH_TOLERANCE).any():
        key, pivot = (residual * density * is_open).max(1, keepdim=True)
        known = rows[:, :rank].take_along_dim(pivot[:, None], 2)
        row = gram(u.gather(1, pivot)).baddbmm_(known.mT, rows[:, :rank], alpha=-1)[:, 0]
        rows[:, rank] = row.mul_(residual.gather(1, pivot).rsqrt().where(key > 0, 0))
        residual.addcmul_(row, row, value=-1)
        pivots.append(pivot)
    chosen, identity = torch.cat(pivots, 1), torch.eye(rank).to(u)
    upper = rows[:, :rank].take_along_dim(chosen[:, None], 2)
    is_unused = upper.diagonal(0, 1, 2) == 0
    inverses = torch.linalg.solve_triangular(upper + is_unused.diag_embed(), identity, upper=True)
    return {
        term: NystromFeatures(term.gram, x[own[:count]], inverse[:count, :count])
        for (term, x), own, inverse, count in zip(
            pools.items(), chosen, inverses, (~is_unused).sum(1).tolist(), strict=True
        )
    }


def _find_features(term: Term, points: Tensor, rank: int) -> NystromFeatures:
    if not rank:
        return NystromFeatures.of_landmarks(term.gram, points[:0])
    if term.is_column:
        return NystromFeatures(term.gram, points.new_ones(1, 1), points.new_ones(1, 1))
    scaled = term.kernel.gaussian_features(points) if len(term.columns) > 1 else None
    if scaled is not None:  # A wild landmark would cost all distances their digits.
        distances = (scaled - scaled.cpu().median(0).values.to(scaled)).norm(dim=1)
        points = points[distances <= distances.min() + _MAX_BANDWIDTHS]
    return NystromFeatures.by_pivoting(term.kernel, points, rank, term.name)


def _landmark_pools(terms: Sequence[Term], x: Tensor, on_centroids: bool) -> Iterator[Tensor]:
    """For each term, the points that may be its landmarks. Rows are neighbours in the term's own columns."""
    for _, alike in groupby(terms, lambda term: term.columns.tolist()):
        own = list(alike)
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
