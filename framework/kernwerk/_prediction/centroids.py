"""Means of neighbouring rows, which stand in for the rows wherever a checkpoint must not hold them."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from kernwerk._arrays import as_tensor, pair_rows
from kernwerk._data.pilot import as_labels, check_matrix, first_rows, label_means, row_hashes
from kernwerk.utils import validate_settings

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
    while len(own) and own.bincount().max() >= 2 * size:
        counts = own.bincount()
        order = _along_longest_axis(x, own).argsort(stable=True)
        order = order[own[order].argsort(stable=True)]
        ranks = order.argsort() - (counts.cumsum(0) - counts)[own]
        # Each side gets a whole number of centroids, so that none ends up short of rows.
        wanted = counts // size
        cuts = torch.where(wanted > 1, counts * (wanted // 2) // wanted.clamp_min(1), counts)
        own = (2 * own + (ranks >= cuts[own])).unique(return_inverse=True)[1]
    return torch.full_like(parts, -1).masked_scatter(kept, own)


def part_means(values: Tensor, parts: Tensor) -> Tensor:
    """(parts, d), of the (n, d) values. Rows of the part −1 are left out."""
    return label_means(values[parts >= 0].double(), parts[parts >= 0])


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


def rounded_range(values: Tensor) -> Tensor:
    """(2, d): each column's least and greatest value, rounded outwards so as not to be any one row's."""
    low, high = values.aminmax(dim=0)
    step = ((high - low) / _RANGE_STEPS).log2().floor().exp2()
    return torch.stack([(low / step).floor() * step, (high / step).ceil() * step]).where(step > 0, low)


def _along_longest_axis(x: Tensor, parts: Tensor) -> Tensor:
    """Each row's coordinate on the first principal axis of its part, by power iteration."""
    centred = x - part_means(x, parts)[parts]
    axes = part_means(centred.square(), parts)
    axes = (axes == axes.amax(1, keepdim=True)).double()
    for _ in range(_POWER_STEPS):
        pulled = part_means(centred * (centred * axes[parts]).sum(1, keepdim=True), parts)
        axes = torch.nn.functional.normalize(pulled, dim=1)
    return (centred * axes[parts]).sum(1)
