"""How far a row lies from the nearest centroids of the training rows, and how its errors grow with that."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from kernwerk._data.pilot import first_rows, row_hashes
from kernwerk._prediction.centroids import MIN_STORED_ROWS, anonymous_means, partition, rounded_range
from kernwerk.utils import permutation

# These two and the map to coordinates are part of the checkpoint format.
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

    def distances(self, inputs: Tensor, left_out: "_LeaveOut | None" = None) -> Tensor:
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
