"""How far a row lies from the training rows: its mean distance to the nearest of a bounded sample of them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

# These two and the map to coordinates are part of the checkpoint format.
_NEIGHBOURS, _MAX_COORDINATES = 5, 128
# With the limit on coordinates, the stored sample takes at most half a megabyte.
_MAX_ROWS = 1024
# Keeps each float64 intermediate at 16 MB.
_CHUNK_VALUES = 2**21


@dataclass(frozen=True)
class Neighbours:
    """Distinct training rows, in coordinates that rare categories and heavy tails do not dominate."""

    columns: int
    #: (rows, coordinates).
    sample: Tensor
    #: (2, coordinates): the least and the greatest value among all training rows.
    limits: Tensor

    @classmethod
    def of(cls, training: Tensor, held_out: Tensor, groups: Tensor | None = None) -> tuple[Self, Tensor]:
        """Sample the training rows, and give each held-out row's distance to the other rows or groups."""
        keys, inverse, copies = _row_keys(training).unique(return_inverse=True, return_counts=True)
        rows = torch.arange(len(training))
        first = rows.new_zeros(len(keys)).scatter_reduce(0, inverse, rows, "amin", include_self=False)
        order = torch.randperm(len(keys), generator=torch.Generator().manual_seed(0))
        chosen = first.sort().values[order[:_MAX_ROWS]]
        ranges = torch.cat([torch.stack(_folded(part).aminmax(dim=0)) for part in _chunks(training)])
        limits = torch.stack(ranges.aminmax(dim=0))
        sample = torch.cat([_coordinates(part, limits) for part in _chunks(training[chosen])])
        neighbours = cls(training.shape[1], sample.float(), limits)

        wanted = _row_keys(held_out)
        found = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        # If only some are found, they are validation rows with duplicates, as new rows will have too.
        if not torch.equal(keys[found], wanted) or len(chosen) == 1:
            return neighbours, neighbours.distances(held_out)
        if groups is not None:
            return neighbours, neighbours.distances(held_out, groups[first[found]], groups[chosen])
        place = torch.full_like(rows, -1).index_copy_(0, chosen, torch.arange(len(chosen)))
        own = torch.where(copies[found] == 1, place[first[found]], -1)
        return neighbours, neighbours.distances(held_out, own)

    def distances(self, inputs: Tensor, own: Tensor | None = None, groups: Tensor | None = None) -> Tensor:
        """(n,) distances of (n, columns) inputs, to the sample without each row's `own` place or group."""
        sample, places = self.sample.double(), torch.arange(len(self.sample)) if groups is None else groups
        count, squares = max(min(_NEIGHBOURS, len(sample) - 1), 1), sample.square().sum(1)
        size = max(_CHUNK_VALUES // max(self.columns, _MAX_ROWS), 1)
        result = torch.empty(len(inputs), dtype=torch.float64)
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            points = _coordinates(inputs[rows], self.limits)
            ranking = torch.addmm(squares, points, sample.T, alpha=-2)
            if own is not None:
                ranking.masked_fill_(own[rows, None] == places, torch.inf)
            nearest = ranking.topk(count, largest=False).indices
            # From differences, since the product's rounding depends on the other rows of the chunk.
            result[rows] = (points[:, None] - sample[nearest]).norm(dim=2).mean(1)
        return result


def _coordinates(inputs: Tensor, limits: Tensor) -> Tensor:
    """asinh, which tames tails, plus the excess over the training range, which keeps distances growing."""
    values, (low, high) = _folded(inputs), limits
    # A constant column has no unit, so its excess could be of any size.
    return values.asinh() + (values - values.clamp(low, high)) * (low < high)


def _folded(inputs: Tensor) -> Tensor:
    """A count sketch of wide rows, which keeps distances on average and has no matrix to store."""
    values, columns = inputs.to("cpu", torch.float64), inputs.shape[1]
    if columns <= _MAX_COORDINATES:
        return values
    # A multiplicative hash, since a generator's numbers may change with torch's version.
    signs = 1 - 2 * (torch.arange(columns).square() % 2**31 * 0x9E3779B1 % 2**32 >> 31)
    blocks = functional.pad(values * signs, (0, -columns % _MAX_COORDINATES))
    blocks = blocks.unflatten(1, (-1, _MAX_COORDINATES))
    return blocks.sum(1) / blocks.shape[1] ** 0.5


def _row_keys(inputs: Tensor) -> Tensor:
    """A 64-bit hash of each row, which is the same for rows that are equal in float32."""
    factors = torch.randint(2**62, inputs.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 + 1
    # Adding 0 turns −0 into 0.
    bits = ((part.to("cpu", torch.float32) + 0.0).view(torch.int32) for part in _chunks(inputs))
    return torch.cat([(part * factors).sum(1) for part in bits])


def _chunks(inputs: Tensor) -> tuple[Tensor, ...]:
    return inputs.split(max(_CHUNK_VALUES // inputs.shape[1], 1))
