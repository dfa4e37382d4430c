"""Products of two past values. They let the test see causes that act together, and control for them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design, NodeFeatures

# Rows × candidate products: 400 MB in float64.
_MAX_ENTRIES = 5e7
# A round limit on the length of the forward search.
_MAX_TERMS = 12
# The conventional level, after a Bonferroni correction over all candidates.
_LEVEL = 0.05
# Bounds the temporaries while the candidates are made.
_CHUNK_PRODUCTS = 512


def _product_lags(rows: int, outputs: int, lags: int) -> int:
    """As many lags as there is memory for: the candidates grow with their square."""
    return min(lags, int(math.sqrt(2 * _MAX_ENTRIES / rows) / outputs))


def product_entries(rows: int, outputs: int, lags: int, own_outputs: float) -> float:
    """The numbers that `InteractionTerms` holds at most: candidates, squares, scores and temporaries."""
    products = math.comb(_product_lags(rows, outputs, lags) * outputs + 1, 2)
    return products * (2 * rows + 3 * own_outputs) + 4 * rows * min(products, _CHUNK_PRODUCTS)


class InteractionTerms:
    """For each effect, the products that a forward search finds, each significant among all candidates."""

    def __init__(
        self,
        nodes: Sequence[NodeFeatures],
        design: Design,
        residualise: Callable[[Tensor], Tensor],
        unexplained: Tensor,
        leverage: Tensor,
        enabled: bool,
    ) -> None:
        """`residualise` projects out the additive model, and `unexplained` is y after that projection.

        The effects are this rank's, numbered as in `design.local()`.
        """
        local = design.local()
        values = torch.cat([node.values for node in nodes], 1)
        lags = _product_lags(len(design.rows), values.shape[1], design.lags) * enabled
        self._past = torch.cat(
            [values[design.rows, :0], *(values[design.rows - k - 1] for k in range(lags))], 1
        )
        self._factors = torch.triu_indices(self._past.shape[1], self._past.shape[1])
        self._causes = design.effect.repeat(lags)[self._factors]
        self._candidates = values.new_empty(len(design.rows), self._causes.shape[1])
        for part in torch.arange(self._causes.shape[1]).split(_CHUNK_PRODUCTS):
            self._candidates[:, part] = residualise(self._raw(part))
        self._squares = self._candidates.square()
        self._inflation = 1 / (1 - leverage).clamp_min(0.05)
        self._residuals = [unexplained[:, local.effect == effect] for effect in range(local.nodes)]
        self._terms: list[list[int]] = [[] for _ in range(local.nodes)]
        if self._causes.numel():
            p_values = torch.special.erfc(self._z(unexplained).amax(0) / math.sqrt(2)) * self._causes.shape[1]
            promising = local.by_effect((p_values <= _LEVEL).double())
            for effect in promising.nonzero()[:, 0].tolist():
                self._search(effect)

    def interacting(self) -> list[int]:
        mixed = self._causes[0] != self._causes[1]
        return [effect for effect, terms in enumerate(self._terms) if mixed[terms].any()]

    def has_terms(self, effect: int) -> bool:
        return bool(self._terms[effect])

    def controls(
        self, effect: int, cause: int, added: Tensor, centred: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        """A basis of the effect's products without this cause, less the other nodes' additive features."""
        terms = self._terms_without(effect, cause)
        if not terms:
            return None
        return orthonormal_basis(self._candidates[:, terms] + added @ (added.T @ centred(self._raw(terms))))

    def p_value(self, effect: int, cause: int) -> float:
        """The Bonferroni p-value of the cause's best product, given the products of the other causes."""
        others = self._terms_without(effect, cause)
        if len(others) == len(self._terms[effect]):
            return 1.0
        return self._best((self._causes == cause).any(0).nonzero()[:, 0], effect, others)[0]

    def _search(self, effect: int) -> None:
        terms, everything = self._terms[effect], torch.arange(self._causes.shape[1])
        while len(terms) < min(_MAX_TERMS, len(self._past) // 20):
            p_value, best = self._best(everything, effect, terms)
            if p_value > _LEVEL or best in terms:
                return
            terms.append(best)

    def _best(self, among: Tensor, effect: int, given: list[int]) -> tuple[float, int]:
        known = orthonormal_basis(self._candidates[:, given])
        residuals = residualised(self._residuals[effect], known)
        # Screen without projecting out the known terms, then test a short list exactly.
        z = self._z(residuals)[among].amax(1)
        short = among[z.topk(min(20, len(among))).indices]
        candidates = residualised(self._candidates[:, short], known)
        score, sizes = candidates.T @ residuals, candidates.square().sum(0)[:, None]
        variance = candidates.square().T @ (residuals.square() * self._inflation)
        z = (score.abs() / variance.clamp_min(1e-12).sqrt()).amax(1)
        p_values = torch.special.erfc(z / math.sqrt(2)) * len(among) * residuals.shape[1]
        # The robust z saturates, so of the significant ones the search takes that which explains most.
        explained = (score.square() / sizes.clamp_min(1e-12)).sum(1) * (p_values <= _LEVEL)
        return p_values.min().item(), int(short[explained.argmax()])

    def _z(self, residuals: Tensor) -> Tensor:
        variance = (residuals.square() * self._inflation).T @ self._squares
        return ((residuals.T @ self._candidates).abs() / variance.clamp_min(1e-12).sqrt()).T

    def _terms_without(self, effect: int, cause: int) -> list[int]:
        return [term for term in self._terms[effect] if cause not in self._causes[:, term].tolist()]

    def _raw(self, terms: Tensor | list[int]) -> Tensor:
        first, second = self._factors[:, terms]
        return self._past[:, first] * self._past[:, second]


def orthonormal_basis(columns: Tensor) -> Tensor:
    """An orthonormal basis, without the directions that are rounding. The columns had norm 1 or more."""
    values, vectors = torch.linalg.eigh(columns.T @ columns)
    nonzero = values > 1e-7
    return columns @ (vectors[:, nonzero] / values[nonzero].sqrt())


def residualised(v: Tensor, basis: Tensor) -> Tensor:
    return v - basis @ (basis.T @ v)
