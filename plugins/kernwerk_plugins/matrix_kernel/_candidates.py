"""The kernel ridge regressions that are averaged with block descent's fit, as modules; and their kernels."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from kernwerk_plugins.kernels import Laplacian, Linear, Matern
from kernwerk_plugins.matrix_kernel._dictionary import two_valued

Kind = Literal["linear", "laplacian", "matern"]

#: Checkpoints hold the candidates in this order.
KINDS: tuple[Kind, ...] = ("linear", "laplacian", "matern")

# With fewer, it does not pay to look for columns of two values.
MANY_COLUMNS = _MANY_ROWS = 32
# A level that more of the rows have is quicker to multiply than to look up.
_MAX_CODED_SHARE = 0.2


class Candidate(nn.Module):
    """f(x) = k(u(x), landmarks)·coefficients + intercept, where u is the learned metric's view of a row.

    For the Laplacian kernel, u takes each column through a rising, piecewise linear function. This kernel is
    the chance that random cuts leave two rows in one cell, and the function is steep where the cuts are many.
    For the Matérn kernel, u takes the inverse hyperbolic sine, which shortens long tails, and adds a few
    linear combinations of the columns. Where there are more coefficients than landmarks, the rest multiply x
    itself. A buffer that is empty has no effect.
    """

    #: (columns,): the inverse hyperbolic sine is that of (x − centres) / spreads.
    centres: Tensor
    spreads: Tensor
    #: (knots, columns): the piecewise linear functions have these heights at these knots.
    knots: Tensor
    heights: Tensor
    #: (columns,), which multiply the results; and (columns, combinations).
    scales: Tensor
    directions: Tensor
    landmarks: Tensor
    coefficients: Tensor
    intercept: Tensor
    #: (outputs,). Where a gain is above 0, f is a logarithm, and the output is floor + gain·`from_log`(f).
    gains: Tensor
    floors: Tensor
    #: Whether a fit must leave no training row among the landmarks.
    on_centroids = False

    def __init__(self, kind: Kind) -> None:
        super().__init__()
        self.kind = kind
        self.kernel = {"linear": Linear(), "laplacian": _UnitLaplacian(1.0), "matern": Matern(1.0)}[kind]
        metric = "centres", "spreads", "knots", "heights", "scales", "directions"
        for name in (*metric, "landmarks", "coefficients", "intercept", "gains", "floors"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """What an earlier release did not store stays empty."""
        for name, value in Candidate(self.kind).state_dict(prefix=prefix).items():
            state_dict.setdefault(name, value)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @property
    def is_used(self) -> bool:
        return self.coefficients.numel() > 0

    def warp(self, x: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """The part of u that takes each column alone. x has these columns."""
        x = x.double()
        if self.kind == "matern":
            x = ((x - self.centres[columns]) / self.spreads[columns]).asinh()
        elif self.knots.numel():
            x = interpolate(self.heights[:, columns], *locate(x, self.knots[:, columns]))
        return x * self.scales[columns]

    def view(self, x: Tensor) -> Tensor:
        """u(x)"""
        u = self.warp(x)
        return torch.cat([u, u @ self.directions], 1) if self.directions.numel() else u

    def basis(self, x: Tensor, landmarks: Tensor, width: int) -> Tensor:
        """(rows, width): the kernel at the landmarks, and then x if there is room for it."""
        found = self.kernel(self.view(x), landmarks)
        return found if width == len(landmarks) else torch.cat([found, x.double()], 1)

    def forward(self, x: Tensor) -> Tensor:
        f = self.basis(x, self.landmarks, len(self.coefficients)) @ self.coefficients + self.intercept
        return f.where(self.gains == 0, self.floors + self.gains * from_log(f)) if self.gains.numel() else f

    def scale_outputs(self, factors: Tensor) -> None:
        """Multiply the outputs by these (outputs,) factors, of which none is negative."""
        if self.gains.numel():
            self.gains, self.floors = self.gains * factors, self.floors * factors
            factors = factors.where(self.gains == 0, 1)
        self.coefficients, self.intercept = self.coefficients * factors, self.intercept * factors


def from_log(f: Tensor) -> Tensor:
    """exp(f) up to the largest training target, whose f is 0. Beyond, it is linear and cannot blow up."""
    return f.clamp_max(0).exp() + f.clamp_min(0)


def locate(x: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
    """For each entry of x, the last of its column's knots below it, and its share of the way to the next."""
    if torch.compiler.is_compiling():  # ONNX has no binary search.
        below = (x > knots[1:-1, None]).long().sum(0)
    else:
        below = torch.searchsorted(knots[1:-1].T.contiguous(), x.detach().T.contiguous()).T
    widths = (knots[1:] - knots[:-1]).clamp_min(1e-12)
    return below, ((x - knots.gather(0, below)) / widths.gather(0, below)).clamp(0, 1)


def interpolate(heights: Tensor, below: Tensor, shares: Tensor) -> Tensor:
    """The piecewise linear functions with these heights, at the results of `locate`."""
    return heights.gather(0, below) + shares * (heights[1:] - heights[:-1]).gather(0, below)


class _UnitLaplacian(Laplacian):
    """The Laplacian kernel of bandwidth 1, made quick on the columns that encode categories."""

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or x.requires_grad:
            return super().forward(x, z)
        total: Tensor | float = 0.0
        if x.shape[1] >= MANY_COLUMNS and min(len(x), len(z)) >= _MANY_ROWS:
            # Where z has two values, the distance is linear in which of them it has: a matrix product.
            (low, high), is_binary = z.aminmax(dim=0), two_valued(z)
            to_low, to_high = ((x - end)[:, is_binary].abs() for end in (low, high))
            total = torch.addmm(
                to_low.sum(1, keepdim=True), to_high - to_low, (z > low)[:, is_binary].T.to(x)
            )
            x, z = x[:, ~is_binary], z[:, ~is_binary]
        return decay(torch.cdist(x, z, p=1).add_(total))


def decay(distances: Tensor) -> Tensor:
    """exp(−distances). exp2 is quicker, and results that underflow would be slow."""
    return (
        (distances * -math.log2(math.e)).clamp_min_(-40 if distances.dtype == torch.float32 else -400).exp2_()
    )


def matern_profile(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Matérn's kernel where five times the squared distance is this; and −6 times its derivative in that."""
    root = squares.sqrt()
    decayed = decay(root)
    slope = decayed.addcmul(root, decayed)
    return slope.addcmul(squares, decayed, value=1 / 3), slope


class CodedRows(NamedTuple):
    """Rows whose one-hot columns are held as the numbers of the few that are hot."""

    #: (levels,): the columns of two values whose higher one is rare. (2, columns): each column's range.
    levels: Tensor
    ends: Tensor
    #: (rows, most hot levels in a row): places in `levels`, padded with its length.
    codes: Tensor
    #: The other columns, and the rows' (rows, others) values there.
    others: Tensor
    numbers: Tensor

    @classmethod
    def of(cls, x: Tensor) -> CodedRows | None:
        """None if there are too few levels to gain from that."""
        if x.shape[1] < MANY_COLUMNS:
            return None
        ends = torch.stack(x.aminmax(dim=0))
        is_hot = x > ends[0]
        is_level = two_valued(x) & (is_hot.sum(0) <= _MAX_CODED_SHARE * len(x))
        levels, others = is_level.nonzero()[:, 0], (~is_level).nonzero()[:, 0]
        if len(levels) < MANY_COLUMNS:
            return None
        rows, hot = is_hot[:, levels].nonzero().T.contiguous()
        places = torch.arange(len(rows), device=x.device) - torch.searchsorted(rows, rows)
        codes = rows.new_full((len(x), 1 + int(places.max()) if len(rows) else 1), len(levels))
        codes[rows, places] = hot
        return cls(levels, ends, codes, others, x[:, others])


class CodedKernel:
    """A candidate's Laplacian or Matérn kernel between `CodedRows`, which are given by their numbers."""

    def __init__(self, candidate: Candidate, rows: CodedRows) -> None:
        self._codes, self._power = rows.codes, 1 if candidate.kind == "laplacian" else 2
        gaps = candidate.warp(rows.ends).diff(dim=0)[0, rows.levels]
        #: What each level adds to the distance of two rows of which only one has it; and 0 for the padding.
        self._costs = nn.functional.pad(gaps**self._power, (0, 1))
        self._totals = self._costs[rows.codes].sum(1)
        numbers = self._numbers = candidate.warp(rows.numbers, rows.others)
        if candidate.directions.numel():
            moves = nn.functional.pad(gaps[:, None] * candidate.directions[rows.levels], (0, 0, 0, 1))
            along = nn.functional.embedding_bag(rows.codes, moves, mode="sum")
            self._numbers = torch.cat([numbers, along + numbers @ candidate.directions[rows.others]], 1)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """(a, b). It holds a table of all levels for the rows a, so those should be the fewer."""
        codes = self._codes[a]
        table = self._costs.new_zeros(len(self._costs), len(a))
        table[codes, torch.arange(len(a), device=a.device)[:, None]] = -2 * self._costs[codes]
        distances = nn.functional.embedding_bag(self._codes[b], table, mode="sum")
        distances.add_(self._totals[a]).add_(self._totals[b, None]).clamp_min_(0)
        distances += torch.cdist(self._numbers[b], self._numbers[a], self._power).pow_(self._power)
        if self._power == 1:
            return decay(distances).T
        return matern_profile(distances.mul_(5))[0].T
