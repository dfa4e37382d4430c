"""The permutation and shift nulls: tr(KHLH) after each reordering of y. The first draw is the data's own.

They work on whole Gram matrices, or on Nyström features. The features' landmarks are chosen by value, since
shared positions would look dependent.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from kernwerk import check_memory
from kernwerk_plugins.hsic._backends.common import centre, centring_shifts
from kernwerk_plugins.hsic._backends.low_rank import BoundKernel, nystrom_features, seeded_permutation

# Bounds the memory of the features that are computed at a time.
_CHUNK = 2048
# This rank is enough for a Gaussian kernel on one column.
_TRIED_RANK = 64
# A share of a kernel's variance that float32 cannot tell from none.
_ROUNDING = 1e-7

# Block sizes, in rows and in entries, that keep the working set in the CPU's cache.
_STRIP = 128
_CHUNK_ENTRIES = 2**18


class Features:
    """One side's features, which iterate in chunks of rows. Landmarks are tried in the given `order`."""

    def __init__(self, bound: BoundKernel, rank: int, order: Tensor | None = None) -> None:
        self.bound = bound
        self._of_points = nystrom_features(
            bound, rank, order_by_value(bound.rows) if order is None else order
        )
        self._kept: list[Tensor] = []

    def __call__(self, rows: Tensor) -> Tensor:
        return self._of_points(self.bound.points(rows))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._kept or map(self, self.bound.rows.split(_CHUNK)))

    def keep(self) -> list[Tensor]:
        self._kept = [*self]
        return self._kept


def order_by_value(rows: Tensor) -> Tensor:
    """A random order of the rows, which does not depend on the order that they came in."""
    direction = _direction(rows.shape[1]).to(rows.device)
    values = torch.cat([chunk.double() @ direction for chunk in rows.split(max(2**20 // rows.shape[1], 1))])
    # NumPy sorts ten times as fast.
    return torch.from_numpy(values.cpu().numpy().argsort()).to(rows.device)[seeded_permutation(rows)]


def _direction(width: int) -> Tensor:
    return torch.randn(width, dtype=torch.float32, generator=torch.Generator().manual_seed(0)).double()


def exact_features(bound_kernels: Sequence[BoundKernel]) -> list[Features] | None:
    """Features that reproduce both kernels up to rounding, or None if a low rank is not enough."""
    m = len(bound_kernels[0].rows)
    if m < 4 * _TRIED_RANK:
        return None
    found = []
    for bound in bound_kernels:
        found.append(Features(bound, _TRIED_RANK))
        missed = sum(
            (bound.diagonal(bound.points(rows)) - torch.linalg.vecdot(chunk, chunk)).abs().sum().item()
            for rows, chunk in zip(bound.rows.split(_CHUNK), found[-1].keep(), strict=True)
        )
        if not missed <= _ROUNDING * m * bound.variance:
            return None
    return found


class GramPair:
    """Both centred Gram matrices, whole."""

    def __init__(self, bound_kernels: Sequence[BoundKernel]) -> None:
        m, device = len(bound_kernels[0].rows), bound_kernels[0].rows.device
        # Two matrices in float64, and half of one for the strips or the spectra.
        check_memory(20 * m * m, device, f"This test of {m:,} rows", "Give it a rank, such as rank=64.")
        self._k, self._l = map(_centred_gram, bound_kernels)
        #: No draw can exceed it.
        self.upper_bound = self._k.norm() * self._l.norm()

    def permuted(self, count: int, seed: int) -> Iterator[Tensor]:
        # Strips of the upper triangle: half the entries to gather, and each from the cache.
        strips = {}
        for start in range(0, len(self._k), _STRIP):
            strip = self._k[start : start + _STRIP, start:].clone()
            strip[:, _STRIP:] *= 2
            strips[start] = strip

        def draw(order: Tensor) -> Tensor:
            parts = []
            for start, strip in strips.items():
                rows = self._l.index_select(0, order[start : start + _STRIP])
                parts.append(strip.flatten() @ rows.gather(1, order[start:].expand_as(strip)).flatten())
            return torch.stack(parts).sum()

        return map(draw, orders_of(self._k, count, seed))

    def shifted(self) -> Tensor:
        """A shift moves each wrapped diagonal along itself, so all shifts are a sum of cross-correlations."""
        m = len(self._k)
        index = torch.arange(m, device=self._k.device)
        spectrum = self._k.new_zeros(m // 2 + 1, dtype=torch.complex128)
        for offsets in index[: m // 2 + 1].split(_STRIP):
            columns = (index[:, None] + offsets) % m
            a, b = (torch.fft.rfft(gram.gather(1, columns).T) for gram in (self._k, self._l))
            # A diagonal stands for its mirror image too, unless it is its own.
            spectrum += torch.where(2 * offsets % m == 0, 1, 2).to(a.dtype) @ (a.conj() * b)
        return torch.fft.irfft(spectrum, m)


class FeaturePair:
    """Centred features F and G, for which a draw is |FᵀG|²."""

    def __init__(self, sides: Sequence[Features]) -> None:
        rows = sides[0].bound.rows
        # The features in float64, and about twice as much for their chunks or their spectra.
        needed = 24 * len(rows) * sum(side(side.bound.rows[:1]).shape[1] for side in sides)
        check_memory(needed, rows.device, f"This test of {len(rows):,} rows", "Give it a lower rank.")
        self._f, self._g = (torch.cat([*chunks]) for chunks in sides)
        for features in (self._f, self._g):
            features -= features[0].clone()  # Makes constant features exactly zero.
            features -= features.mean(0)
        #: No draw can exceed it.
        self.upper_bound = (self._f.T @ self._f).norm() * (self._g.T @ self._g).norm()

    def permuted(self, count: int, seed: int) -> Iterator[Tensor]:
        rows = max(_CHUNK_ENTRIES // max(self._g.shape[1], 1), 1)

        def draw(order: Tensor) -> Tensor:
            cross = self._f.new_zeros(self._f.shape[1], self._g.shape[1])
            for f, index in zip(self._f.split(rows), order.split(rows), strict=True):
                cross.addmm_(f.T, self._g.index_select(0, index))
            return cross.square().sum()

        return map(draw, orders_of(self._f, count, seed))

    def shifted(self) -> Tensor:
        """Over the shifts, each entry of FᵀG is a cross-correlation."""
        m = len(self._f)
        draws = self._f.new_zeros(m)
        if self._f.numel() and self._g.numel():
            spectra = torch.fft.rfft(self._g.T).contiguous().split(max(_CHUNK_ENTRIES // m, 1))
            for feature in self._f.T:
                own = torch.fft.rfft(feature).conj_physical()
                for others in spectra:
                    draws += torch.fft.irfft(own * others, m).square_().sum(0)
        return draws


def share_at_least(draws: Tensor, pair: GramPair | FeaturePair) -> float:
    """The p-value from all draws."""
    return (draws >= _bar(draws[0], pair)).double().mean().item()


def reached_by(pair: GramPair | FeaturePair, count: int, seed: int) -> Iterator[bool]:
    """Whether each permutation reaches the data's own draw."""
    draws = pair.permuted(count, seed)
    bar = _bar(next(draws), pair)
    return (bool(draw >= bar) for draw in draws)


def counted_p_value(outcomes: Iterable[bool], count: int, stops_early: bool) -> float:
    """The p-value of `count` permutations. They may stop once it must exceed 5% (Besag and Clifford)."""
    reached = 0
    for drawn, outcome in enumerate(outcomes, 1):
        reached += outcome
        if stops_early and reached > count // 20:
            return reached / drawn
    return (reached + 1) / (count + 1)


def _bar(own: Tensor, pair: GramPair | FeaturePair) -> Tensor:
    """Ties with the data's own draw, up to rounding, count against rejection."""
    return own - 1e-10 * pair.upper_bound


def _centred_gram(bound: BoundKernel) -> Tensor:
    points = bound.points(bound.rows)
    gram = points.new_empty(len(points), len(points))
    for strip, part in zip(gram.split(_STRIP), points.split(_STRIP), strict=True):
        strip.copy_(bound.gram(part, points))
    sums = gram.sum(0)
    return centre(gram, centring_shifts(sums, sums.sum(), len(gram), unbiased=False))


def orders_of(rows: Tensor, count: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(int(seed))
    yield torch.arange(len(rows), device=rows.device)
    for _ in range(count):
        yield torch.randperm(len(rows), generator=generator).to(rows.device)
