"""The fitted function as a module, and what it says of the columns and the outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, compress
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from kernwerk.utils import permutation
from kernwerk_plugins.kernels import Laplacian, Linear, Matern
from kernwerk_plugins.matrix_kernel._dictionary import Term, two_valued

Kind = Literal["linear", "laplacian", "matern"]

# Checkpoints hold the candidates in this order.
_KINDS: tuple[Kind, ...] = ("linear", "laplacian", "matern")

# The rows of a prediction's Gram block, which then stays in the CPU's cache.
_CHUNK_ROWS = 256
# With fewer, it does not pay to look for columns of two values.
MANY_COLUMNS = _MANY_ROWS = 32
# A level that more of the rows have is quicker to multiply than to look up.
_MAX_CODED_SHARE = 0.2

_IMPORTANCE_ROWS = 512
# Wide tables get fewer rows, so that the work stays near this many differences, or a second or two.
_MAX_IMPORTANCE_WORK, _MIN_IMPORTANCE_ROWS = 2e9, 16


class Solution(NamedTuple):
    """f(x) = (Σ weightsⱼ·kⱼ(x, X))·coefficients + intercept. Without weights, features replace the sum."""

    coefficients: Tensor
    intercept: Tensor
    weights: Tensor | None


class Expansion(nn.Module):
    """The dictionary's expansion plus the candidates', in float64 as coefficients can be large and cancel."""

    rows: Tensor
    weights: Tensor

    def __init__(self, terms: Sequence[Term]) -> None:
        super().__init__()
        self.terms = cast(Sequence[Term], nn.ModuleList(terms))
        self.coefficients = nn.Parameter(torch.empty(0))
        self.intercept = nn.Parameter(torch.empty(0))
        # The exact route's training rows and kernel weights.
        self.register_buffer("rows", torch.empty(0))
        self.register_buffer("weights", torch.empty(0))
        self.candidates = _unfitted_candidates()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Formats 1 and 2 hold no candidates, so theirs stay unused."""
        own = f"{prefix}candidates."
        if not any(name.startswith(own) for name in state_dict):
            state_dict.update(cast(nn.Module, _unfitted_candidates()).state_dict(prefix=own))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def assign(self, solution: Solution, x: Tensor) -> None:
        self.coefficients.data = solution.coefficients.double()
        self.intercept.data = solution.intercept.double()
        if solution.weights is not None:
            self.rows, self.weights = x, solution.weights.double()

    def forward(self, x: Tensor) -> Tensor:
        return self.predict_terms(x, range(len(self.terms))) + self.predict_candidates(x) + self.intercept

    def predict_candidates(self, x: Tensor) -> Tensor | float:
        """What the candidates add."""
        return sum((_in_chunks(each, x, _CHUNK_ROWS) for each in self.candidates if each.is_used), 0.0)

    def basis(self, x: Tensor) -> Tensor:
        if self.rows.numel() == 0:
            return stack_features(self.terms, x)
        return self._gram(x, range(len(self.terms)))

    def predict_terms(self, x: Tensor, terms: Sequence[int]) -> Tensor:
        """What these terms add."""
        if self.rows.numel():
            return _in_chunks(lambda part: self._gram(part, terms) @ self.coefficients, x, _CHUNK_ROWS)
        used = self.landmark_coefficients(terms)

        def evaluate(part: Tensor) -> Tensor:
            total = self.coefficients.new_zeros(len(part), self.coefficients.shape[1])
            for term, coefficients in used:
                total = total.addmm(term.gram(term.view(part), term.landmarks), coefficients)
            return total

        return _in_chunks(evaluate, x, 8 * _CHUNK_ROWS)

    def scopes(self, columns: int) -> list[set[int]]:
        """For each term, those of so many columns that it depends on."""
        return [set(term.columns.tolist()) for term in self.terms]

    def traceable(self) -> nn.Module:
        return TraceableExpansion(self)

    def landmark_coefficients(self, terms: Sequence[int]) -> list[tuple[Term, Tensor]]:
        """On the low-rank route, those of these terms that are in use, each with its (landmarks, outputs)."""
        every = list(self.terms)
        sizes = [term.projection.shape[0] for term in every]
        own, ends = self.coefficients.split(sizes), [0, *accumulate(sizes)]
        is_used = self.coefficients.any(1).tolist()
        return [
            (every[j], every[j].projection @ own[j]) for j in terms if any(is_used[ends[j] : ends[j + 1]])
        ]

    def _gram(self, x: Tensor, terms: Sequence[int]) -> Tensor:
        total, weights = x.new_zeros(len(x), len(self.rows), dtype=torch.float64), self.weights.tolist()
        for term, weight in ((self.terms[j], weights[j]) for j in terms if weights[j]):
            total.add_(term.gram(term.view(x), term.view(self.rows)), alpha=weight)
        return total


def _in_chunks(function: Callable[[Tensor], Tensor], x: Tensor, rows: int) -> Tensor:
    return torch.cat([function(part) for part in x.split(rows if x.is_cpu else 4 * rows)])


def _unfitted_candidates() -> Sequence[Candidate]:
    return cast(Sequence[Candidate], nn.ModuleList(map(Candidate, _KINDS)))


def stack_features(terms: Sequence[Term], x: Tensor) -> Tensor:
    """(rows, features). It works on the transpose, since most terms read one column and write a few."""
    x, used = x.T.contiguous().double(), [term for term in terms if term.projection.numel()]
    found: dict[Term, Tensor] = {}
    if plain := [term for term in used if term.is_column]:
        columns, landmarks, projections = (
            torch.cat(each)
            for each in zip(*((t.columns, t.landmarks, t.projection) for t in plain), strict=True)
        )
        slopes = landmarks * projections / x.new_tensor([[term.stretch] for term in plain])
        found = dict(zip(plain, (x[columns] * slopes).split(1), strict=True))
    return torch.cat([x[:0], *(found[term] if term in found else term.features(x.T).T for term in used)]).T


class Candidate(nn.Module):
    """f(x) = k(u(x), landmarks)·coefficients + intercept, where u scales each column.

    For the Matérn kernel, u first takes the inverse hyperbolic sine, which shortens long tails. Where there
    are more coefficients than landmarks, the rest multiply x itself.
    """

    #: The first three are (columns,).
    centres: Tensor
    spreads: Tensor
    scales: Tensor
    landmarks: Tensor
    coefficients: Tensor
    intercept: Tensor
    #: Whether a fit must leave no training row among the landmarks.
    on_centroids = False

    def __init__(self, kind: Kind) -> None:
        super().__init__()
        self.kind = kind
        self.kernel = {"linear": Linear(), "laplacian": _UnitLaplacian(1.0), "matern": Matern(1.0)}[kind]
        for name in ("centres", "spreads", "scales", "landmarks", "coefficients", "intercept"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    @property
    def is_used(self) -> bool:
        return self.coefficients.numel() > 0

    def warp(self, x: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        x = x.double()
        return ((x - self.centres[columns]) / self.spreads[columns]).asinh() if self.kind == "matern" else x

    def forward(self, x: Tensor) -> Tensor:
        basis = self.basis(x, self.scales, self.landmarks, len(self.coefficients))
        return basis @ self.coefficients + self.intercept

    def basis(self, x: Tensor, scales: Tensor, landmarks: Tensor, width: int) -> Tensor:
        """(rows, width): the kernel at the landmarks, and then x if there is room for it."""
        found = self.kernel(self.warp(x) * scales, landmarks)
        return found if width == len(landmarks) else torch.cat([found, x.double()], 1)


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

    def __init__(self, candidate: Candidate, scales: Tensor, rows: CodedRows) -> None:
        self._codes, self._power = rows.codes, 1 if candidate.kind == "laplacian" else 2
        gaps = (candidate.warp(rows.ends) * scales).diff(dim=0)[0, rows.levels]
        #: What each level adds to the distance of two rows of which only one has it; and 0 for the padding.
        self._costs = nn.functional.pad(gaps**self._power, (0, 1))
        self._totals = self._costs[rows.codes].sum(1)
        self._numbers = candidate.warp(rows.numbers, rows.others) * scales[rows.others]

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


class TraceableExpansion(nn.Module):
    """An `Expansion` that takes all rows at once, and whose control flow depends on no tensor.

    It takes over the expansion's terms, and changes them.
    """

    rows: Tensor

    def __init__(self, expansion: Expansion) -> None:
        super().__init__()
        self.intercept, self._weights = expansion.intercept, [w for w in expansion.weights.tolist() if w]
        self.register_buffer("rows", expansion.rows)
        if self.rows.numel():
            self.coefficients = expansion.coefficients
            used = [*compress(expansion.terms, expansion.weights.tolist())]
        else:  # Each term in use gets its landmarks' coefficients in place of its projection.
            used = []
            for term, coefficients in expansion.landmark_coefficients(range(len(expansion.terms))):
                term.projection = coefficients.detach()
                used.append(term)
        self.terms = cast("Sequence[Term]", nn.ModuleList(used))
        self.candidates = nn.ModuleList(each for each in expansion.candidates if each.is_used)

    def forward(self, x: Tensor) -> Tensor:
        parts = [each(x) for each in self.candidates]
        if not self.rows.numel():
            parts += [t.kernel(t.view(x), t.landmarks) @ t.projection for t in self.terms]
        elif self._weights:
            pairs = zip(self._weights, self.terms, strict=True)
            gram = reduce(torch.add, (w * t.kernel(t.view(x), t.view(self.rows)) for w, t in pairs))
            parts.append(gram @ self.coefficients)
        return sum(parts, self.intercept.expand(x.shape[0], -1))


# What the fit says of the columns and the outputs.


def subsample(x: Tensor) -> Tensor:
    """The rows on which the importances are estimated."""
    return x[permutation(len(x))[:_IMPORTANCE_ROWS].to(x.device)]


@torch.no_grad()
def column_importances(
    expansion: Expansion, sample: Tensor, groups: Sequence[Sequence[int]], variances: Tensor
) -> Tensor:
    """(groups, outputs): the prediction's variance that a group of columns takes part in, over `variances`.

    This is Jansen's estimate of Sobol's total effect: half the mean squared change when the group's values
    are taken from another row of the shuffled `sample`.
    """
    work = len(groups) * sample.shape[1] * max(len(expansion.coefficients), 1)
    sample = sample[: max(int(_MAX_IMPORTANCE_WORK / work), _MIN_IMPORTANCE_ROWS)]
    averaged, found = expansion.predict_candidates(sample), []
    scopes = expansion.scopes(sample.shape[1])
    for index, columns in enumerate(groups):
        changed = sample.clone()
        changed[:, columns] = sample.roll(1 + index % max(len(sample) - 1, 1), 0)[:, columns]
        terms = [j for j, own in enumerate(scopes) if not own.isdisjoint(columns)]
        own = expansion.predict_terms(changed, terms) - expansion.predict_terms(sample, terms)
        found.append((own + expansion.predict_candidates(changed) - averaged).square().mean(0) / 2)
    return (torch.stack(found) / variances).where(variances > 0, 0)


def correlation(output_kernel: Tensor, has_signal: Tensor | None) -> Tensor:
    """An output without a share in the kernel, or without signal, is correlated with no other.

    A kernel of low rank gives noise a tiny multiple of some function, which would scale up to ±1.
    """
    if has_signal is not None:
        output_kernel = output_kernel * (has_signal[:, None] & has_signal).to(output_kernel)
    scales = output_kernel.diagonal().clamp_min(1e-12 * output_kernel.trace() + 1e-300).rsqrt()
    return (scales * output_kernel * scales[:, None]).clamp(-1, 1).fill_diagonal_(1)
