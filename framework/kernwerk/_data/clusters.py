"""Finds subjects that nobody named: rows with the same or nearly the same inputs, and with like errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk._data.pilot import (
    MIN_CORRELATION,
    MIN_Z,
    first_rows,
    label_means,
    pilot_residuals,
    standardise_residuals,
)
from kernwerk._data.scaling import Scaler
from kernwerk.utils import permutation

MIN_CLUSTERS = 10
# Clusters of uneven size must count for so many even ones.
_MIN_EVEN_CLUSTERS = 8
# The evidence that the best of many ways to form clusters needs.
_MIN_SEARCHED_Z = 6.0
# Clusters are looked for in so many rows, among so many columns, and are told apart by so many.
_SEARCH_ROWS, _SEARCH_COLUMNS, _KEY_COLUMNS = 20_000, 24, 4
# Subjects take few of their columns' possible combinations. Hours by weekdays take all, and none is ever new.
_MAX_FILL = 0.5
# Near copies lie at most this share as far apart as neighbours would if each column were shuffled. Rows are
# joined up to a multiple of their usual distance. So many rows show whether that is worth a search.
_MAX_NEARNESS, _LINK_DISTANCE, _PROBED_ROWS = 0.3, 2.5, 128


class Clusters(NamedTuple):
    #: (n,), from 0 up.
    labels: Tensor
    #: The columns that are constant in each. Near copies have none.
    columns: tuple[int, ...]
    #: (n, outputs), the pilot's.
    residuals: Tensor


@dataclass(frozen=True)
class _Search:
    """The data, and the random sample of its rows in which clusters are looked for."""

    x: Tensor
    y: Tensor
    #: The sample's indices, its inputs in float64, and its groups.
    rows: Tensor
    sample: Tensor
    groups: Tensor | None
    #: (columns,): the number of values in the sample, whether a column is a rare category's, and whether
    #: it may tell clusters apart.
    distinct: Tensor
    is_rare: Tensor
    is_candidate: Tensor


def find_clusters(x: Tensor, y: Tensor, groups: Tensor | None, times: Sequence[int]) -> Clusters | None:
    """y is standardised. `groups` are a few named ones, whose own offsets do not count."""
    rows = permutation(len(x))[:_SEARCH_ROWS]
    sample, groups = x[rows].double(), None if groups is None else groups[rows].unique(return_inverse=True)[1]
    ordered = sample.T.contiguous().sort().values
    distinct = 1 + (ordered.diff() != 0).sum(1)
    # A column of the subjects' names would take their offsets out of the residuals.
    is_rare = (distinct == 2) & (ordered[:, len(rows) // 10] == ordered[:, -1 - len(rows) // 10])
    is_candidate = (distinct > 1) & ~is_rare
    is_candidate[list(times)] = False
    search = _Search(x, y, rows, sample, groups, distinct, is_rare, is_candidate)
    return _cluster_by_repeats(search) or _cluster_by_distance(search)


def _cluster_by_repeats(search: _Search) -> Clusters | None:
    """Clusters of rows that have the same values in a few columns."""
    sample, distinct, is_rare = search.sample, search.distinct, search.is_rare
    repeating = (search.is_candidate & (distinct <= 0.9 * len(sample))).nonzero()[:, 0]
    if not len(repeating) or distinct[repeating].max() < MIN_CLUSTERS:
        return None
    scores = standardise_residuals(pilot_residuals(sample[:, ~is_rare], search.y[search.rows]), search.groups)
    repeating = repeating[distinct[repeating].argsort(descending=True, stable=True)[: 4 * _SEARCH_COLUMNS]]
    key = _best_key({k: _row_codes(sample[:, [k]]) for k in repeating.tolist()}, scores)
    if not key:
        return None
    labels = _row_codes(sample[:, key])
    shared = ((distinct > 1) & ~is_rare & is_constant_within(sample, labels)).nonzero()[:, 0]
    if chance_of_repeat(sample[first_rows(labels)][:, shared]) > _MAX_FILL:
        return None
    residuals = _confirm_clusters(search, labels, sample[:, shared])
    return (
        None
        if residuals is None
        else Clusters(_row_codes(search.x[:, key]), tuple(shared.tolist()), residuals)
    )


def _cluster_by_distance(search: _Search) -> Clusters | None:
    """Clusters of rows that are nearly the same in all columns. It needs all rows in the sample."""
    if len(search.rows) < len(search.x) or search.is_candidate.sum() < 2:
        return None
    points = search.sample[:, search.is_candidate]
    labels = _label_near_copies(points)
    if labels is None:
        return None
    residuals = _confirm_clusters(search, labels, points)
    return None if residuals is None else Clusters(labels[search.rows.argsort()], (), residuals)


def _confirm_clusters(search: _Search, labels: Tensor, places: Tensor) -> Tensor | None:
    """The residuals of all rows, if those of a cluster are more alike than its place explains."""
    sizes = labels.bincount()
    # Most rows share their cluster, and no few values stand for most, as a 0 or a filled-in median does.
    is_even = sizes.sum() ** 2 >= _MIN_EVEN_CLUSTERS * sizes.square().sum()
    if len(sizes) < MIN_CLUSTERS or not is_even or sizes[labels].median() <= 1:
        return None
    is_name = search.is_rare & is_constant_within(search.sample, labels)
    residuals = pilot_residuals(search.x[:, ~is_name], search.y)
    scores = standardise_residuals(residuals[search.rows], search.groups)
    # What a cluster shares with its nearest neighbour is a function of the inputs, and no dependence.
    means = label_means(scores, labels)
    smooth = (means * means[_nearest_neighbours(label_means(places, labels))])[labels].mean(0).clamp_min(0)
    correlation, z = _intraclass_correlation(scores, labels, smooth)
    return residuals if correlation >= MIN_CORRELATION and z >= _MIN_SEARCHED_Z else None


def _label_near_copies(points: Tensor) -> Tensor | None:
    """Labels from single linkage, if most rows have a far nearer neighbour than chance would give them."""
    from scipy.sparse import coo_array, csgraph

    points = points[:, :: -(-points.shape[1] // _PROBED_ROWS)]  # Copies agree in any of their columns.
    x = Scaler.of(points).apply(points, torch.float32)
    order = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
    usual, by_chance = (
        torch.cdist(each[:_PROBED_ROWS], each).topk(2, largest=False).values[:, 1].median()
        for each in (x, x.gather(0, order))
    )
    if not 0 < usual < _MAX_NEARNESS * by_chance:
        return None
    nearest = [torch.cdist(part, x).topk(MIN_CLUSTERS, largest=False) for part in x.split(4 * _PROBED_ROWS)]
    distances, others = (torch.cat(each) for each in zip(*nearest, strict=True))
    first, place = (distances < _LINK_DISTANCE * usual).nonzero().T
    graph = coo_array((torch.ones(len(first)).numpy(), (first, others[first, place])), shape=(len(x), len(x)))
    labels = torch.from_numpy(csgraph.connected_components(graph, directed=False)[1]).long()
    if labels.max() < MIN_CLUSTERS - 1:
        return None
    # Rows along a curve or a ridge fall into pieces too, but those lie side by side.
    centres = label_means(x, labels)
    gaps = (centres - centres[_nearest_neighbours(centres)]).norm(dim=1)
    return labels if gaps[labels].median() > _LINK_DISTANCE**2 * usual else None


def _nearest_neighbours(points: Tensor) -> Tensor:
    from scipy.spatial import KDTree

    values = Scaler.of(points).apply(points, torch.float64)[:, :_SEARCH_COLUMNS].numpy()
    return torch.from_numpy(KDTree(values).query(values, [2])[1][:, 0])


def _best_key(codes: dict[int, Tensor], scores: Tensor) -> list[int]:
    """Add columns one by one, for as long as rows that agree in them get more alike."""
    evidence = {k: _intraclass_correlation(scores, own)[1] for k, own in codes.items()}
    ranked = sorted(codes, key=lambda k: -evidence[k])[:_SEARCH_COLUMNS]
    if not ranked or evidence[ranked[0]] < MIN_Z:
        return []
    key, labels = ranked[:1], codes[ranked[0]]
    while len(key) < _KEY_COLUMNS:
        correlation, z = _intraclass_correlation(scores, labels)
        finer = {k: _row_codes(torch.stack([labels, codes[k]], 1)) for k in ranked if k not in key}
        found = {k: _intraclass_correlation(scores, own) for k, own in finer.items()}
        # A subject's visits are more alike still, but give far less evidence.
        better = [k for k in found if found[k][0] > 1.05 * correlation and found[k][1] > 0.85 * z]
        if not better:
            break
        key.append(max(better, key=lambda k: found[k][1]))
        labels = finer[key[-1]]
    return key


def _intraclass_correlation(
    scores: Tensor, labels: Tensor, less: Tensor | float = 0.0
) -> tuple[float, float]:
    """The correlation between two rows with one label, and its z score, for the output with the highest.

    No label counts for much more than the median one, so that a single common value cannot decide.
    """
    counts = labels.bincount().double()
    is_shared = counts > 1
    if not is_shared.any():
        return 0.0, 0.0
    sums, squares = (label_means(each, labels)[is_shared] for each in (scores, scores.square()))
    sizes = counts[is_shared, None]
    weights = sizes.clamp_max(2 * sizes.median())
    products = (weights * (sizes * sums.square() - squares) / (sizes - 1)).sum(0)
    correlation = (products / (weights * squares).sum(0).maximum(weights.sum() / 2) - less).max()
    error = (2 * weights.square() / (sizes * (sizes - 1))).sum().sqrt() / weights.sum()
    return correlation.item(), (correlation / error).item()


def _row_codes(values: Tensor) -> Tensor:
    """A number from 0 up for each distinct row. `unique` along a dimension is far slower."""
    codes = values.new_zeros(len(values), dtype=torch.long)
    for column in values.T:
        codes = (codes * len(values) + column.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
    return codes


def is_constant_within(values: Tensor, labels: Tensor) -> Tensor:
    """(columns,), for (n, columns) values and (n,) labels from 0 up."""
    return (values == values[first_rows(labels)[labels]]).all(0)


def chance_of_repeat(subjects: Tensor) -> float:
    """The share that these (n, columns) rows take of all combinations that their columns' steps allow."""
    steps = subjects.double().sort(0).values.diff(dim=0)
    if not len(steps):
        return 1.0
    return len(subjects) / (1 + steps.sum(0) / steps.where(steps > 0, torch.inf).amin(0)).prod().item()
