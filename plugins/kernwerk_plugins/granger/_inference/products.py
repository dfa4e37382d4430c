"""Products of two past values. They let the test see causes that act together, and control for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design, orthonormal_basis, pad_positions, residualise

# Rows × candidate products: 400 MB for them and their squares. Beyond that, only squares are candidates.
_MAX_ENTRIES = 5e7
# The greatest length of the forward search.
_MAX_TERMS = 12
# The conventional level, after a Bonferroni correction over all candidates.
_PRODUCT_LEVEL = 0.05
# Bounds the temporaries: products that are made at a time, and entries of effects' short lists.
_CHUNK_PRODUCTS, _CHUNK_ENTRIES = 512, 4_000_000
_SHORT_LIST = 12


@dataclass(frozen=True)
class ProductTerms:
    """Those that a forward search found for each of this rank's effects, padded with zeros."""

    #: (effects, rows, terms), with norm 1.
    columns: Tensor
    #: (effects, terms, 2): the factors' nodes, or −1, and their lags.
    owners: Tensor
    lags: Tensor
    #: (causes,): how many candidates have each node as a factor.
    candidates: Tensor

    @property
    def is_mixed(self) -> Tensor:
        """Which terms no kernel on one node at one lag can hold."""
        differ = (self.owners.diff() != 0) | (self.lags.diff() != 0)
        return differ[..., 0] & (self.owners[..., 0] >= 0)


def _product_lags(rows: int, outputs: int, lags: int) -> int:
    """As many lags as there is memory for: the candidates grow with their square."""
    return min(lags, int(math.sqrt(2 * _MAX_ENTRIES / rows) / outputs))


def product_bytes(rows: int, outputs: int, lags: int, own_outputs: float) -> float:
    """What the search holds at most: the candidates, their squares and their scores."""
    products = math.comb(_product_lags(rows, outputs, lags) * outputs + 1, 2) or outputs * lags
    return 4 * products * (2 * rows + 4 * own_outputs) + 32 * rows * min(products, _CHUNK_PRODUCTS)


def squared_z(columns: Tensor, squares: Tensor, residuals: Tensor, inflation: Tensor) -> Tensor:
    """(..., columns, outputs), by the larger of the robust variance and the constant one.

    The first collapses where two rare events never coincide, and the second misses changing noise.
    """
    noise = residuals.square() * inflation
    variance = (squares.mT @ noise).maximum(squares.sum(-2)[..., None] * noise.mean(-2, keepdim=True))
    return (columns.mT @ residuals).square_().div_(variance.clamp_min_(1e-18))


def two_sided_p_value(squared: Tensor) -> Tensor:
    return torch.special.erfc((squared / 2).sqrt())


def variance_inflation(leverage: Tensor) -> Tensor:
    """What makes a squared residual unbiased."""
    return 1 / (1 - leverage).clamp_min(0.05)


def find_products(
    design: Design,
    unexplained: Tensor,
    known: Tensor,
    remove_additive: Callable[[Tensor], Tensor],
    leverage: Tensor,
    enabled: bool,
) -> ProductTerms:
    """Add to each effect, in turn, the product that explains most, while one is significant among all.

    `remove_additive` projects out the additive model, and `unexplained` is this rank's y after that. `known`
    has each effect's own regressors, (effects, rows, k).
    """
    local, candidates = design.local, _Candidates(design, enabled)
    terms = local.effect.new_full((local.nodes, 0), -1)
    if len(candidates) and local.nodes:  # A rank may have no effects.
        search = _ProductSearch(candidates, local, unexplained, remove_additive, leverage)
        active = torch.arange(local.nodes, device=terms.device)
        for _ in range(min(_MAX_TERMS, len(unexplained) // 20)):
            best = search.best(active, torch.cat([known[active], search.columns(terms[active])], 2))
            active = active[best >= 0]
            if not len(active):
                break
            terms = torch.cat([terms, terms.new_full((len(terms), 1), -1)], 1)
            terms[active, -1] = best[best >= 0]
    is_real = terms >= 0
    columns = candidates.columns(terms.flatten()).unflatten(1, terms.shape).transpose(0, 1) * is_real[:, None]
    owners = torch.where(is_real[..., None], candidates.owners[terms], -1)
    first, second = candidates.owners.T
    counts = torch.cat([first, second[first != second]]).bincount(minlength=len(design.allowed))
    return ProductTerms(columns, owners, candidates.lags[terms], counts)


class _Candidates:
    def __init__(self, design: Design, enabled: bool) -> None:
        self._controls, device = design.controls, design.x.device
        outputs = (design.is_candidate[design.effect] & design.has_features & enabled).nonzero()[:, 0]
        lags = _product_lags(len(design.rows), max(len(outputs), 1), design.lags)
        steps = torch.arange(1, (lags or design.lags) + 1, device=device)
        self._past = design.series.values[:, outputs][design.rows[:, None] - steps].flatten(1).T.contiguous()
        count = len(self._past)
        pairs = torch.triu_indices(count, count) if lags else torch.arange(count).expand(2, -1)
        self._factors = pairs.T.to(device)
        self.owners = design.effect[outputs].repeat(len(steps))[self._factors]
        self.lags = steps.repeat_interleave(len(outputs))[self._factors]

    def __len__(self) -> int:
        return len(self._factors)

    def columns(self, terms: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        first, second = (self._past.index_select(0, factors).to(dtype) for factors in self._factors[terms].T)
        products = self._controls.project_out((first * second).T)
        return products / products.square().sum(0).sqrt().clamp_min(1e-6)


class _ProductSearch:
    def __init__(
        self,
        candidates: _Candidates,
        local: Design,
        unexplained: Tensor,
        remove_additive: Callable[[Tensor], Tensor],
        leverage: Tensor,
    ) -> None:
        self._candidates, self._remove_additive, self._allowed = candidates, remove_additive, local.allowed
        self._inflation, device = variance_inflation(leverage), unexplained.device
        outputs, is_real = pad_positions(local.effect == torch.arange(local.nodes, device=device)[:, None])
        self._residuals, self._sizes = (unexplained[:, outputs] * is_real).transpose(0, 1), is_real.sum(1)
        # Screening needs few digits.
        self._screened = unexplained.new_empty(len(unexplained), len(candidates), dtype=torch.float32)
        for start in range(0, len(candidates), _CHUNK_PRODUCTS):
            part = torch.arange(start, min(start + _CHUNK_PRODUCTS, len(candidates)), device=device)
            rest = remove_additive(candidates.columns(part, torch.float32))
            # What is below this is rounding, and its squares would be slow subnormal numbers.
            self._screened[:, start : start + _CHUNK_PRODUCTS] = torch.nn.functional.hardshrink(rest, 1e-6)
        self._squares = self._screened.square()

    def columns(self, terms: Tensor) -> Tensor:
        """(effects, rows, terms), without the additive model."""
        columns = self._remove_additive(self._candidates.columns(terms.flatten()))
        return columns.unflatten(1, terms.shape).transpose(0, 1)

    def best(self, effects: Tensor, known: Tensor) -> Tensor:
        """For each effect the next term, or −1."""
        count = max(1, _CHUNK_ENTRIES // (known.shape[1] * _SHORT_LIST))
        return torch.cat(
            [self._best(*part) for part in zip(effects.split(count), known.split(count), strict=True)]
        )

    def _best(self, effects: Tensor, known: Tensor) -> Tensor:
        known = orthonormal_basis(known)
        residuals = residualise(self._residuals[effects], known)
        is_allowed = self._allowed[:, effects][self._candidates.owners].all(1)
        # Screen without projecting out the known terms, then test a short list exactly.
        flat = residuals.transpose(0, 1).flatten(1).float()
        rough = squared_z(self._screened, self._squares, flat, self._inflation.float())
        rough = rough.unflatten(1, residuals.shape[::2]).amax(2) * is_allowed
        short = rough.topk(min(_SHORT_LIST, len(rough)), 0).indices.T
        columns = residualise(self.columns(short), known)
        squares = columns.square()
        sizes = squares.sum(1)
        p_values = two_sided_p_value(squared_z(columns, squares, residuals, self._inflation).amax(2))
        passes = p_values * len(rough) * self._sizes[effects, None] <= _PRODUCT_LEVEL
        passes &= (
            is_allowed.T.gather(1, short)
            & (sizes > 1e-7)
            & (residuals.square().mean((1, 2)) > 1e-12)[:, None]
        )
        # The robust z saturates, so of the significant ones the search takes that which explains most.
        explained = (columns.mT @ residuals).square().sum(2) / sizes.clamp_min(1e-7) * passes
        return torch.where(passes.any(1), short.gather(1, explained.argmax(1, keepdim=True))[:, 0], -1)
