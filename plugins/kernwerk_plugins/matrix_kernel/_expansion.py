"""The fitted function as a module, and what it says of the columns and the outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, compress
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from kernwerk.utils import permutation
from kernwerk_plugins.matrix_kernel._candidates import KINDS, Candidate
from kernwerk_plugins.matrix_kernel._dictionary import Term

# The rows of a prediction's Gram block, which then stays in the CPU's cache.
_CHUNK_ROWS = 256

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

    #: The fits of an average, in the order of its shares.
    member_names: tuple[str, ...] = (
        "block descent",
        "linear",
        "Laplacian, learned metric",
        "Matérn, learned metric",
    )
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
        self.candidates = cast(Sequence[Candidate], nn.ModuleList(map(Candidate, KINDS)))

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
