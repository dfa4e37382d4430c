"""Means of neighbouring rows, which a checkpoint holds in their place, and distances to these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

from kernwerk._arrays import as_labels, as_tensor, check_matrix, pair_rows
from kernwerk._data.pilot import first_rows, label_means, row_hashes
from kernwerk.utils import permutation, validate_settings

#: Whatever a checkpoint holds of the rows, such as a mean, a leaf or a label, stands for at least this many.
MIN_STORED_ROWS = 5
# Enough to find a part's longest axis roughly.
_POWER_STEPS = 3
# A stored range is wider than the true one by less than one such part at either end.
_RANGE_STEPS = 128
# A column with so many values can tell who a subject is. It is then given to a quarter of its deviation.
_MANY_VALUES, _STEPS_PER_DEVIATION = 10, 4
# The scatter about a centroid is a random mix of so many rows' deviations, and so about normal.
_MIXED_ROWS = 16

# For `Neighbours`. These two and the map to coordinates are part of the checkpoint format.
_NEIGHBOURS, _MAX_COORDINATES = 5, 128
# With the limit on coordinates, the centroids take at most half a megabyte.
_MAX_CENTROIDS = 1024
# More groups than this are bundled, so that small ones get centroids too.
_MAX_BUNDLES = 64
# Keeps each float64 intermediate at 16 MB.
_CHUNK_VALUES = 2**21
# Above 0, so that intervals widen even where the held-out rows show no need; at most linear growth.
_EXPONENTS = torch.linspace(0.25, 1, 7, dtype=torch.float64)
# Centroids are stored in float32, so a row on one lies up to this far from it.
_SAME_PLACE = 1e-6


@validate_settings
def centroids(
    points: Any, most: PositiveInt, least_rows: PositiveInt = MIN_STORED_ROWS, groups: Any = None
) -> Tensor:
    """Summarise rows by the means of small sets of neighbours, so that no single row can be read back.

    The rows are cut in two across their longest axis, and so are the parts, until there are enough.

    Args:
        points: The rows, as an (n, d) tensor, array or frame, on a scale on which distances mean something.
        most: The largest number of centroids to make, unless there are more groups.
        least_rows: The fewest rows that a centroid may stand for.
        groups: (n,) integers. No centroid then mixes two groups, and a smaller group gets none.

    Returns:
        The (centroids, d) means, in float64. There are none with fewer than `least_rows` rows.

    Examples:
        >>> centroids(torch.arange(10.0)[:, None], most=100)
        tensor([[2.],
                [7.]], dtype=torch.float64)
    """
    points, groups = pair_rows(points=points, groups=groups)
    points = check_matrix("points", as_tensor(points, "points"))
    groups = None if groups is None else as_labels(groups, "groups", len(points))
    return anonymous_means(points, partition(points, most, least_rows, groups))


def partition(
    points: Tensor, most: int, least_rows: int = MIN_STORED_ROWS, groups: Tensor | None = None
) -> Tensor:
    """(n,): the number of each row's centroid, or −1 if its group is too small for one."""
    parts = points.new_zeros(len(points), dtype=torch.long)
    if groups is not None:
        parts = groups.to(parts).unique(return_inverse=True)[1]
    size = max(least_rows, -(-len(points) // most))
    kept = parts.bincount()[parts] >= least_rows
    x, own = points[kept].double(), parts[kept].unique(return_inverse=True)[1]
    # In this order each part's rows are next to each other. A single column is its own longest axis.
    is_line, places = x.shape[1] == 1, torch.arange(len(x), device=x.device)
    order = x[:, 0].argsort(stable=True) if is_line else places
    order, counts = order[own[order].argsort(stable=True)], own.bincount()
    while len(own) and counts.max() >= 2 * size:
        if not is_line:
            order = _along_longest_axis(x, own).argsort(stable=True)
            order = order[own[order].argsort(stable=True)]
        # Each side gets a whole number of centroids, so that none ends up short of rows.
        wanted = counts // size
        cuts = torch.where(wanted > 1, counts * (wanted // 2) // wanted.clamp_min(1), counts)
        counts = torch.stack([cuts, counts - cuts], 1).flatten()
        counts = counts[counts > 0]
        own = own.scatter(0, order, torch.repeat_interleave(counts))
    return torch.full_like(parts, -1).masked_scatter(kept, own)


def _along_longest_axis(x: Tensor, parts: Tensor) -> Tensor:
    """Each row's coordinate on the first principal axis of its part, by power iteration."""
    centred = x - label_means(x, parts).index_select(0, parts)
    axes = label_means(centred.square(), parts)
    axes = (axes == axes.amax(1, keepdim=True)).double()
    for _ in range(_POWER_STEPS):
        along = (centred * axes.index_select(0, parts)).sum(1, keepdim=True)
        axes = functional.normalize(label_means(centred * along, parts), dim=1)
    return (centred * axes.index_select(0, parts)).sum(1)


def part_means(values: Tensor, parts: Tensor) -> Tensor:
    """(parts, d), of the (n, d) values. Rows of the part −1 are left out."""
    return label_means(values[parts >= 0].double(), parts[parts >= 0])


def anonymous_means(points: Tensor, parts: Tensor) -> Tensor:
    """`part_means`, but a measurement that all rows of a part share, as one patient's do, is rounded."""
    means = part_means(points, parts)
    if not means.numel():
        return means
    own, x = parts[parts >= 0], points[parts >= 0].double()
    step = x.std(0, correction=0) / _STEPS_PER_DEVIATION
    is_shared = part_means((x - means[own]).abs(), own) < 1e-9 * step
    ordered = x.sort(0).values
    is_measurement = (ordered.diff(dim=0) != 0).sum(0) >= _MANY_VALUES
    is_usual = (means - ordered[(len(x) - 1) // 2]).abs() < 1e-9 * step  # Such as the 0 of a sparse column.
    return ((means / step).round() * step).where(is_shared & is_measurement & ~is_usual, means)


def rounded_range(values: Tensor) -> Tensor:
    """(2, d): each column's least and greatest value, rounded outwards so as not to be any one row's."""
    low, high = values.aminmax(dim=0)
    step = ((high - low) / _RANGE_STEPS).log2().floor().exp2()
    return torch.stack([(low / step).floor() * step, (high / step).ceil() * step]).where(step > 0, low)


def synthesise_points(points: Tensor, groups: Tensor) -> Tensor:
    """(n, d) made-up points that are spread like those of each group, made from means of rows alone.

    Centroids with a random scatter give the ranks in each column, and the column's quantiles the values.
    """
    own, order = _pool_small_groups(groups, points).sort(stable=True)
    x, least = points[order].double(), min(MIN_STORED_ROWS, len(points))
    starts, sizes = torch.searchsorted(own, own), own.bincount()[own]

    def order_within_groups(values: Tensor) -> Tensor:
        rows = values.argsort(dim=0, stable=True)
        return rows.gather(0, own[rows].argsort(dim=0, stable=True))

    parts, generator = partition(x, len(x), least, own), torch.Generator().manual_seed(0)
    scattered = part_means(x, parts)[parts]
    deviations = (x - scattered) / _MIXED_ROWS**0.5
    for _ in range(_MIXED_ROWS):
        others = starts + torch.randint(2**31, sizes.shape, generator=generator) % sizes
        scattered += deviations[others] * torch.randn(len(x), 1, generator=generator)

    bins = starts + (torch.arange(len(x)) - starts) * (sizes // least) // sizes
    means = anonymous_means(x, own)[own]
    quantiles = anonymous_means(x.gather(0, order_within_groups(x)), bins)[bins] - means
    # Means of rows spread less than the rows do.
    variances = [label_means(each.square(), own)[own] for each in (x - means, quantiles)]
    quantiles *= (variances[0] / variances[1]).sqrt().nan_to_num(1).clamp(1, 2)
    return means + torch.empty_like(x).scatter_(0, order_within_groups(scattered), quantiles)


def _pool_small_groups(groups: Tensor, points: Tensor) -> Tensor:
    """Groups with few distinct rows become one, or join the largest if they are too few even together."""
    distinct = groups[first_rows(row_hashes(points).unique(return_inverse=True)[1])]
    sizes = distinct.bincount(minlength=int(groups.max()) + 1)
    pool = len(sizes) if sizes[sizes < MIN_STORED_ROWS].sum() >= MIN_STORED_ROWS else int(sizes.argmax())
    return groups.masked_fill(sizes[groups] < MIN_STORED_ROWS, pool).unique(return_inverse=True)[1]


@dataclass(frozen=True)
class Neighbours:
    """Centroids of the training rows, in coordinates that rare categories and heavy tails do not dominate."""

    columns: int
    #: (centroids, coordinates).
    sample: Tensor
    #: (2, coordinates): the least and the greatest value among all training rows.
    limits: Tensor

    @classmethod
    def fit(
        cls, training: Tensor, held_out: Tensor, groups: Tensor | None = None
    ) -> tuple[Self, Tensor, Tensor | None]:
        """Also return each held-out row's distance to the other rows or groups, and its group if known."""
        hashes, inverse, copies = row_hashes(training).unique(return_inverse=True, return_counts=True)
        first = first_rows(inverse)
        # Copies count once, or a centroid of them would be the row itself.
        chosen = first.sort().values[permutation(len(hashes))[: _MAX_CENTROIDS * MIN_STORED_ROWS]]
        ranges = torch.cat([torch.stack(_sketch(part).aminmax(dim=0)) for part in _chunks(training)])
        limits = rounded_range(ranges)
        points = torch.cat([_coordinates(part, limits) for part in _chunks(training[chosen])])
        bundles = None if groups is None else _bundle_groups(groups, chosen)
        chosen_bundles = None if bundles is None else bundles[chosen]
        parts = partition(points, _MAX_CENTROIDS, min(MIN_STORED_ROWS, len(points)), chosen_bundles)
        neighbours = cls(training.shape[1], anonymous_means(points, parts).float(), limits)

        held_out_hashes = row_hashes(held_out)
        places = torch.searchsorted(hashes, held_out_hashes).clamp_max(len(hashes) - 1)
        # If only some are training rows, they are validation rows with duplicates, as new rows will have too.
        if not torch.equal(hashes[places], held_out_hashes):
            return neighbours, neighbours.distances(held_out), None
        rows, sizes = first[places], parts[parts >= 0].bincount()
        if bundles is not None:  # A row's whole bundle is left out, with all its centroids.
            labels = torch.zeros_like(sizes).scatter_(0, parts[parts >= 0], bundles[chosen][parts >= 0])
            left_out = _LeaveOut(bundles[rows], labels, torch.full((len(sizes),), torch.inf))
        else:  # A row without copies is left out of its centroid, which then lies farther away.
            own_part = torch.full((len(training),), -1).index_copy_(0, chosen, parts)[rows]
            own_part = own_part.where(copies[places] == 1, -1)
            left_out = _LeaveOut(own_part, torch.arange(len(sizes)), sizes / (sizes - 1).clamp_min(1))
        return neighbours, neighbours.distances(held_out, left_out), None if groups is None else groups[rows]

    def coordinates(self, inputs: Tensor) -> Tensor:
        return _coordinates(inputs, self.limits)

    def distances(self, inputs: Tensor, left_out: _LeaveOut | None = None) -> Tensor:
        """(n,): the mean distance of (n, columns) inputs to their nearest centroids."""
        sample = self.sample.double()
        count, squares = max(min(_NEIGHBOURS, len(sample) - 1), 1), sample.square().sum(1)
        if left_out is not None and left_out.factors.isinf().any():
            count = min(count, len(sample) - int(left_out.labels.bincount().max()))
        size = max(_CHUNK_VALUES // max(self.columns, _MAX_CENTROIDS), 1)
        result = torch.empty(len(inputs), dtype=torch.float64)
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            points = self.coordinates(inputs[rows])
            ranking = torch.addmm(squares, points, sample.T, alpha=-2)
            if left_out is not None:
                lengths = (ranking + points.square().sum(1, keepdim=True)).clamp_min(0).sqrt()
                is_own = left_out.own[rows, None] == left_out.labels
                moved = (lengths * left_out.factors).nan_to_num(torch.inf)
                lengths = lengths.where(~is_own, moved)
                result[rows] = lengths.topk(count, largest=False).values.mean(1)
            else:
                nearest = ranking.topk(count, largest=False).indices
                # From differences, since the product's rounding depends on the other rows of the chunk.
                result[rows] = (points[:, None] - sample[nearest]).norm(dim=2).mean(1)
        return result


class _LeaveOut(NamedTuple):
    """A centroid whose label is a row's own would lie `factors` times as far without that row or group."""

    own: Tensor
    labels: Tensor
    factors: Tensor


def _bundle_groups(groups: Tensor, chosen: Tensor) -> Tensor | None:
    """Each row's bundle of whole groups. None unless two bundles have enough chosen rows for a centroid."""
    own = groups.unique(return_inverse=True)[1]
    bundles = own % max(min(_MAX_BUNDLES, len(chosen) // (2 * MIN_STORED_ROWS)), 2)
    return bundles if (bundles[chosen].bincount() >= MIN_STORED_ROWS).sum() > 1 else None


def _coordinates(inputs: Tensor, limits: Tensor) -> Tensor:
    """asinh, to compress tails, plus the excess over the training range, so that distances keep growing."""
    values, (low, high) = _sketch(inputs), limits
    # A constant column has no unit, so its excess could be of any size.
    return values.asinh() + (values - values.clamp(low, high)) * (low < high)


def _sketch(inputs: Tensor) -> Tensor:
    """A count sketch of wide rows, which keeps distances on average and has no matrix to store."""
    values, columns = inputs.to("cpu", torch.float64), inputs.shape[1]
    if columns <= _MAX_COORDINATES:
        return values
    # A multiplicative hash, since a generator's numbers may change with torch's version.
    signs = 1 - 2 * (torch.arange(columns).square() % 2**31 * 0x9E3779B1 % 2**32 >> 31)
    blocks = functional.pad(values * signs, (0, -columns % _MAX_COORDINATES))
    blocks = blocks.unflatten(1, (-1, _MAX_COORDINATES))
    return blocks.sum(1) / blocks.shape[1] ** 0.5


def _chunks(inputs: Tensor) -> tuple[Tensor, ...]:
    return inputs.split(max(_CHUNK_VALUES // inputs.shape[1], 1))


@dataclass(frozen=True)
class DistanceScale:
    """(1 + distance / typical) ** exponent up to the farthest held-out row, and linear growth beyond it."""

    typical: float
    farthest: float
    #: (outputs,).
    exponents: Tensor
    #: Nearer rows count as this far. Neither the noise nor a new group's offset shrinks with the distance.
    nearest: float = 0.0

    @classmethod
    def fit(cls, distances: Tensor, sizes: Tensor) -> Self:
        """Choose each output's exponent by the Laplace likelihood of its absolute residuals."""
        positive = distances[distances > _SAME_PLACE]
        typical = positive.median().item() if len(positive) else 1.0
        logs, known = (distances / typical).log1p(), (~sizes.isnan()).double()
        totals = (-_EXPONENTS[:, None] * logs).exp() @ sizes.nan_to_num()
        losses = known.sum(0) * totals.log() + _EXPONENTS[:, None] * (logs @ known)
        return cls(typical, max(distances.max().item(), typical), _EXPONENTS[losses.argmin(0)])

    def within(self, distances: Tensor) -> Tensor:
        return (1 + distances.clamp(self.nearest, self.farthest) / self.typical)[:, None] ** self.exponents

    def beyond(self, distances: Tensor) -> Tensor:
        return (distances / self.farthest).clamp_min(1)[:, None]
