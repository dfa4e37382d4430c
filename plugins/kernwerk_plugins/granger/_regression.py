"""Least squares of each effect on all causes, from which one cause at a time is left out.

One inverse serves all pairs. An effect may have further regressors of its own: products, and its own past if
it is no candidate cause. Products of two past values let the test see causes that act together, and control
for them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kernwerk_plugins.granger._design import (
    Design,
    inner,
    orthonormal_basis,
    pad_positions,
    pick,
    product,
    residualise,
    sum_of_squares,
)
from kernwerk_plugins.linalg import symmetric_product

# A rule of thumb: the residual degrees of freedom that a test needs.
_MIN_SPARE_ROWS = 30
# With fewer, features beyond the first kernel's would cost a linear edge too much of its power.
_MIN_SPARE_ROWS_FOR_MORE = 60
# The shares of the rows that the first kernel's features may use up, those of all kernels, and an own past.
_FIRST_SHARE, _ALL_SHARE, _OWN_SHARE = 0.6, 1 / 3, 0.1
# It gives columns that two nodes share a residual of 0, where they would be singular.
_RIDGE = 1e-9
# The variance of a perfect fit's residuals, as a share of the effect's. Below it they are rounding.
_NOISE_FLOOR = 1e-12
# Of one array in a batch of pairs: little enough for a CPU's cache, and enough to keep a GPU busy.
_BATCH_ENTRIES = {"cpu": 500_000}
_GPU_BATCH_ENTRIES = 30_000_000
# Effects whose own regressors differ in number by less than this may share a batch.
_WIDTH_STEP = 4

# Rows × candidate products, which is the work for each effect. Beyond that, only squares are candidates.
_MAX_ENTRIES = 5e7
# The greatest length of the forward search.
_MAX_TERMS = 12
# The conventional level, after a Bonferroni correction over all candidates.
_PRODUCT_LEVEL = 0.05
# Bounds the temporaries of the search.
_CHUNK_ENTRIES = 1_000_000
# So many products get the exact test, unless they would fail with so many times their rough statistic.
_SHORT_LIST, _ROUGHNESS = 12, 2
# So many random residuals tell a product's size to within an eighth.
_PROBES = 32

# The variance stays constant until the robust one is this many standard errors above it.
_TOLERATED_ERRORS = 1.5


class Regression:
    """Of this rank's effects, each whitened so that its residuals are uncorrelated and have variance 1."""

    def __init__(self, design: Design) -> None:
        self.design, local = design, design.local
        free = design.ranks.on_first(lambda: len(design.rows) - design.controls.leverage.sum().item())
        #: The node of each column of x, and which nodes may cause another.
        self.cause, self.candidates = design.cause[design.block], design.is_candidate
        self.is_first = design.kernel[design.block] == 0
        #: Those of x, with norm 1. Each is contiguous, as they are picked out cause by cause.
        self.columns = design.x.T.clone(memory_format=torch.contiguous_format).T
        self.norms = self.columns.norm(dim=0).clamp_min(1e-6)
        self.columns /= self.norms
        kept = self._columns_to_keep(free)
        #: False where the rows are too few. Each cause is then fitted beside the effect's own past alone.
        self.is_complete = kept is not None
        #: Which columns all effects share.
        self.kept = torch.zeros_like(self.is_first) if kept is None else kept
        self._x = x = self.columns if self.kept.all() else pick(self.columns, self.kept)
        ridge = _RIDGE * torch.eye(x.shape[1], device=x.device)
        self._inverse = torch.linalg.inv(symmetric_product(x.T, x) + ridge)
        self._hat = product(x, self._inverse)
        self.leverage = design.controls.leverage + (self._hat * x).sum(1, keepdim=True)
        self.degrees = len(x) - self.leverage.sum()
        own_past = self._own_past(free)
        unexplained = self.residualise(local.y)
        self.products = _find_products(
            design,
            unexplained,
            self._residualise_each(own_past),
            self.residualise,
            self.leverage,
            design.series.is_nonlinear and self.is_complete,
        )
        self._further = torch.cat([own_past.mT, self.products.columns.mT], 1).mT
        self._further_rest = self._residualise_each(self._further)
        self._owners = torch.cat(
            [self.products.owners.new_full((*own_past.shape[::2], 2), -1), self.products.owners], 1
        )
        residuals = self._without_further(unexplained)
        whitening, self.colouring = _whitening(residuals, local)
        #: (rows, outputs), of the model with all causes.
        self.residuals, self._y, self._unexplained = (
            product(v, whitening) for v in (residuals, local.y, unexplained)
        )

    def collinear_nodes(self) -> list[int]:
        """The nodes of which a feature of the first kernel is a combination of other columns."""
        is_zero = sum_of_squares(self._x) < 0.5
        is_collinear = (self._inverse.diagonal() > 1e-3 / _RIDGE) & ~is_zero & self.is_first[self.kept]
        return self.cause[self.kept][is_collinear].unique().tolist()

    def residualise(self, v: Tensor) -> Tensor:
        """(rows, k), less the shared columns."""
        return torch.addmm(v.T, v.T @ self._x, self._hat.T, alpha=-1).T

    def rest_of(self, columns: Tensor) -> Tensor:
        """`residualise` for a matrix like `columns`. Of the shared columns themselves nothing is left."""
        if columns is not self.columns:
            return self.residualise(columns)
        rest = torch.zeros_like(columns)
        rest[:, ~self.kept] = self.residualise(pick(columns, ~self.kept))
        return rest

    def _residualise_each(self, v: Tensor) -> Tensor:
        """The same for (sets, rows, k)."""
        return self.residualise(v.mT.flatten(0, 1).T).T.unflatten(0, v.shape[::2]).mT

    def _without_further(self, unexplained: Tensor) -> Tensor:
        basis = orthonormal_basis(self._further_rest)[self.design.local.effect]
        return residualise(unexplained.T[:, :, None], basis)[:, :, 0].T

    def targets(self) -> Tensor:
        """(rows, outputs): the whitened effects, less what their own further regressors add."""
        effect, rest = self.design.local.effect, self._further_rest
        gram = rest.mT @ rest + _RIDGE * torch.eye(rest.shape[2], device=rest.device)
        weights = torch.linalg.solve(gram[effect], rest[effect].mT @ self._unexplained.T[:, :, None])
        return self._y - (self._further[effect] @ weights)[:, :, 0].T

    def _position(self) -> Tensor:
        """Of each column among those of its node and lag."""
        slot = self.design.block // len(self.design.series.nodes[0].features)
        return torch.arange(len(slot), device=slot.device) - torch.searchsorted(slot, slot)

    def _columns_to_keep(self, free: float) -> Tensor | None:
        """The candidates' leading features, as many as the rows allow. None if not even one each."""
        position, wanted = self._position(), self.candidates[self.cause]
        leading = [
            wanted & (position <= most) for most in range(int(position.max()) + 1 if len(position) else 0)
        ]
        room = min(_FIRST_SHARE * free, free - _MIN_SPARE_ROWS)
        first = [kept & self.is_first for kept in leading if (kept & self.is_first).sum() <= room]
        if not first:
            return None
        room = min(_ALL_SHARE * free, free - _MIN_SPARE_ROWS_FOR_MORE)
        more = [kept | first[-1] for kept in leading if (kept | first[-1]).sum() <= room]
        return (more or first)[-1]

    def _own_past(self, free: float) -> Tensor:
        """(effects, rows, k), with zeros for the effects whose past is among the shared columns."""
        most = max(1, int(_OWN_SHARE * free / len(self.design.lags)))
        is_shared = self.candidates[self.cause] & self.is_complete
        positions, is_real = pad_positions(
            self.design.is_own.T[:, self.cause] & ~is_shared & (self._position() < most)
        )
        return pick(self.columns, positions) * is_real[:, None]

    def batches(self) -> Iterator[Causes]:
        """Of candidates whose features have the same shape."""
        kinds: dict[tuple[int, ...], list[int]] = {}
        for index, (node, wanted) in enumerate(
            zip(self.design.series.nodes, self.candidates.tolist(), strict=True)
        ):
            sizes = tuple(block.shape[1] for block in node.features)
            if wanted and any(sizes):
                kinds.setdefault(sizes, []).append(index)
        order = self.cause.argsort(stable=True)
        for sizes, nodes in kinds.items():
            causes = torch.tensor(nodes, device=order.device)
            own = order[torch.isin(self.cause[order], causes)].view(len(nodes), -1)
            entries = len(self._x) * max(self._y.shape[1], len(self.design.lags) * sum(sizes))
            count = max(1, self._batch_entries() // entries)
            for some, columns in zip(causes.split(count), own.split(count), strict=True):
                yield Causes(some, columns, self._basis(columns))

    def without_each_other(self, nodes: list[int]) -> Iterator[Causes]:
        """Each of these candidates, with all of them left out of the controls."""
        columns = [(self.cause == node).nonzero().T for node in nodes]
        basis = self._basis(torch.cat(columns, 1))
        for node, own in zip(nodes, columns, strict=True):
            yield Causes(own.new_tensor([node]), own, basis)

    def _batch_entries(self) -> int:
        return _BATCH_ENTRIES.get(self._x.device.type, _GPU_BATCH_ENTRIES)

    def _basis(self, columns: Tensor) -> Tensor:
        own = (self.kept.cumsum(0) - 1)[columns[:, self.kept[columns[0]]]]
        block = self._inverse[own[:, :, None], own[:, None]]
        return orthonormal_basis(product(pick(self._hat, own), torch.linalg.inv(block)))

    def null_fits(self, causes: Causes) -> Iterator[NullFit]:
        effect, basis = self.design.local.effect, causes.basis
        degrees = (self.degrees + sum_of_squares(basis).sum(1))[:, None, None]
        for outputs, width in self._by_width:
            entries = basis.shape[0] * basis.shape[1] * max(width, causes.columns.shape[1])
            for some in outputs.split(max(1, self._batch_entries() // entries)) if width else [outputs]:
                residuals = causes.restore(pick(self._y, some), pick(self._unexplained, some))
                if not width:
                    yield NullFit(some, residuals[:, None], None, degrees)
                    continue
                own = (
                    v.mT[effect[some], :width].flatten(0, 1).T for v in (self._further, self._further_rest)
                )
                further = causes.restore(*own).mT.unflatten(1, (-1, width)).mT
                # A cause's own products are evidence for it, and so no controls.
                is_control = (self._owners[effect[some], :width] != causes.nodes[:, None, None, None]).all(3)
                further = orthonormal_basis(further.mul_(is_control[:, :, None]))
                spent = sum_of_squares(further).sum(2, keepdim=True)
                yield NullFit(some, residualise(residuals.mT[..., None], further), further, degrees - spent)

    @cached_property
    def _by_width(self) -> list[tuple[Tensor, int]]:
        """Groups of outputs with about as many regressors of their own, and the most that one of them has."""
        widths = self._further.any(1).flip(1).cumsum(1).count_nonzero(1)[self.design.local.effect]
        kinds = (widths / _WIDTH_STEP).ceil()
        groups = [(kinds == kind).nonzero()[:, 0] for kind in kinds.unique()]
        return [(outputs, int(widths[outputs].max())) for outputs in groups]

    def product_pairs(self) -> Iterator[ProductPairs]:
        """Each cause that is a factor in one of an effect's products."""
        local, owners = self.design.local, self._owners
        nodes = torch.arange(len(local.allowed), device=owners.device)
        pairs = (owners.flatten(1)[:, :, None] == nodes).any(1).nonzero()
        outputs, is_output = pad_positions(local.effect == nodes[: local.nodes, None])
        count = max(1, self._batch_entries() // max(1, self._further[:1].numel()))
        for effect, cause in (part.T for part in pairs.split(count) if len(part)):
            is_factor = (owners[effect] == cause[:, None, None]).any(2)[:, None]
            controls = orthonormal_basis(self._further_rest[effect] * ~is_factor)
            residuals = pick(self._unexplained, outputs[effect]) * is_output[effect, None]
            terms = slice(owners.shape[1] - self.products.owners.shape[1], None)
            columns, residuals = (
                residualise(v, controls)
                for v in ((self._further_rest[effect] * is_factor)[..., terms], residuals)
            )
            yield ProductPairs(cause, effect, columns, residuals, outputs[effect], is_output[effect])


@dataclass(frozen=True)
class Causes:
    nodes: Tensor
    #: (causes, lags × features), their columns of x.
    columns: Tensor
    #: (causes, rows, k): an orthonormal basis of what their shared columns add to all the others.
    basis: Tensor

    def given_others(self, matrix: Tensor, rest: Tensor, which: Tensor | slice = slice(None)) -> Tensor:
        """Their columns of a matrix, less the other causes. `rest` is the matrix less all causes."""
        return self.restore(*(pick(each, self.columns[:, which]) for each in (matrix, rest)))

    def restore(self, values: Tensor, rest: Tensor) -> Tensor:
        """(causes, rows, k): the values less the other causes, from `rest`, which is less all causes."""
        return torch.baddbmm(rest.mT, (self.basis.mT @ values).mT, self.basis.mT).mT


@dataclass(frozen=True)
class NullFit:
    """Some of this rank's outputs, fitted without each of some causes.

    Tensors are (causes, sets, rows, columns). Outputs without regressors of their own are the columns of one
    set. Otherwise each output is a set.
    """

    outputs: Tensor
    residuals: Tensor
    #: An orthonormal basis of the sets' own regressors, or None.
    further: Tensor | None
    #: (causes, sets, 1): the residuals' degrees of freedom.
    degrees: Tensor

    def residualise(self, columns: Tensor) -> Tensor:
        """From (causes, rows, k), without the sets' own regressors."""
        return columns[:, None] if self.further is None else residualise(columns[:, None], self.further)

    def orthonormalise(self, basis: Tensor) -> Tensor:
        """The same for an orthonormal basis, which stays one."""
        if self.further is None:
            return basis[:, None]
        shared = inner(self.further, basis[:, None])
        gram = (basis.mT @ basis)[:, None] - shared.mT @ shared
        return orthonormal_basis(product(self.further, -shared).add_(basis[:, None]), gram)

    @staticmethod
    def by_output(values: Tensor) -> Tensor:
        """From (causes, sets, ..., columns) to (causes, ..., outputs)."""
        return values.movedim(1, -2).flatten(-2)


@dataclass(frozen=True)
class ProductPairs:
    cause: Tensor
    effect: Tensor
    #: (pairs, rows, terms) and (pairs, rows, outputs): the cause's products and the effect, less all else.
    columns: Tensor
    residuals: Tensor
    #: (pairs, outputs): the effect's outputs, and which of those are no padding.
    outputs: Tensor
    is_output: Tensor


def _whitening(residuals: Tensor, local: Design) -> tuple[Tensor, Tensor]:
    """The block-diagonal inverse root of each effect's covariance, and the root."""
    whitening, colouring = residuals.new_zeros(2, *[residuals.shape[1]] * 2)
    sizes = local.effect.bincount()
    for size in sizes.unique().tolist():
        own = (sizes[local.effect] == size).nonzero().view(-1, size)
        parts = pick(residuals, own)
        values, vectors = torch.linalg.eigh(parts.mT @ parts / len(residuals))
        roots = values.clamp_min(_NOISE_FLOOR).sqrt()[:, None]
        for matrix, scaled in ((whitening, vectors / roots), (colouring, vectors * roots)):
            matrix[own[:, :, None], own[:, None]] = scaled @ vectors.mT
    return whitening, colouring


def _find_products(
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
            best = search.best(active, torch.cat([known[active].mT, search.columns(terms[active]).mT], 1).mT)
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


class _Candidates:
    def __init__(self, design: Design, enabled: bool) -> None:
        self._controls, device = design.controls, design.x.device
        outputs = (design.is_candidate[design.effect] & design.has_features & enabled).nonzero()[:, 0]
        lags = _product_lags(len(design.rows), max(len(outputs), 1), len(design.lags))
        steps = torch.tensor(design.lags[: lags or None], device=device)
        self._past = design.series.values[:, outputs][design.rows[:, None] - steps].flatten(1).T.contiguous()
        count = len(self._past)
        pairs = torch.triu_indices(count, count) if lags else torch.arange(count).expand(2, -1)
        self._factors = pairs.T.to(device)
        self.owners = design.effect[outputs].repeat(len(steps))[self._factors]
        self.lags = steps.repeat_interleave(len(outputs))[self._factors]

    def __len__(self) -> int:
        return len(self._factors)

    def columns(self, terms: Tensor) -> Tensor:
        first, second = (self._past.index_select(0, factors) for factors in self._factors[terms].T)
        products = self._controls.project_out(first.mul_(second).T)
        return products.div_(sum_of_squares(products).sqrt().clamp_min(1e-6))

    def sums(self, weights: Tensor, power: int = 1) -> Tensor:
        """(candidates, k) in float32: a power of each product times (rows, k). No product is made."""
        past, weights = self._past.float() ** power, weights.T.float().contiguous()
        if len(self) == len(past):
            return past.square() @ weights.T
        first, second = self._factors.T
        parts = weights[:, None].split(max(1, _CHUNK_ENTRIES // max(past.numel(), len(past) ** 2)))
        return torch.cat(
            [((past * part) @ past.T).flatten(1)[:, first * len(past) + second] for part in parts]
        ).T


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
        self._residuals, self._sizes = pick(unexplained, outputs) * is_real[:, None], is_real.sum(1)
        # A product's mean square with random residuals is the size of what the additive model leaves of it.
        probes = torch.randn(len(unexplained), _PROBES, generator=torch.Generator().manual_seed(0))
        probes = remove_additive(local.controls.project_out(probes.to(unexplained)))
        self._whole = candidates.sums(torch.ones_like(probes[:, :1]), 2).clamp_min(1e-12)
        self._shares = (candidates.sums(probes).square().mean(1, keepdim=True) / self._whole).clamp_min(1e-7)

    def columns(self, terms: Tensor) -> Tensor:
        """(effects, rows, terms), without the additive model."""
        columns = self._remove_additive(self._candidates.columns(terms.flatten()))
        return columns.T.unflatten(0, terms.shape).mT

    def best(self, effects: Tensor, known: Tensor) -> Tensor:
        """For each effect the next term, or −1."""
        count = max(1, _CHUNK_ENTRIES // max(known.shape[1] * _SHORT_LIST, len(self._candidates)))
        return torch.cat(
            [self._best(*part) for part in zip(effects.split(count), known.split(count), strict=True)]
        )

    def _rough_squares(self, residuals: Tensor) -> Tensor:
        """Nearly `squared_z`. The residuals are free of the additive model, so the products need not be."""
        noise = residuals.square() * self._inflation
        variance = self._candidates.sums(noise, 2).maximum(self._whole * noise.mean(0).float())
        return self._candidates.sums(residuals).square() / (self._shares * variance).clamp_min(1e-18)

    def _best(self, effects: Tensor, known: Tensor) -> Tensor:
        known = orthonormal_basis(known)
        residuals = residualise(self._residuals[effects], known)
        is_allowed = self._allowed[:, effects][self._candidates.owners].all(1)
        # Screen without projecting out the known terms, then test a short list exactly.
        rough = self._rough_squares(residuals.mT.flatten(0, 1).T)
        rough = rough.unflatten(1, residuals.shape[::2]).amax(2) * is_allowed
        best, short = rough.T.topk(min(_SHORT_LIST, len(rough)))
        tests = len(rough) * self._sizes[effects, None]
        is_near = two_sided_p_value(_ROUGHNESS * best) * tests <= _PRODUCT_LEVEL
        columns = known.new_zeros(*short.shape, known.shape[1])
        columns[is_near] = self.columns(short[is_near][None])[0].T
        columns = residualise(columns.mT, known)
        sizes = sum_of_squares(columns)
        p_values = two_sided_p_value(squared_z(columns, residuals, self._inflation).amax(2))
        passes = p_values * tests <= _PRODUCT_LEVEL
        passes &= (
            is_allowed.T.gather(1, short)
            & (sizes > 1e-7)
            & (residuals.square().mean((1, 2)) > 1e-12)[:, None]
        )
        # The robust z saturates, so of the significant ones the search takes that which explains most.
        explained = inner(columns, residuals).square().sum(2) / sizes.clamp_min(1e-7) * passes
        return torch.where(passes.any(1), short.gather(1, explained.argmax(1, keepdim=True))[:, 0], -1)


def _product_lags(rows: int, outputs: int, lags: int) -> int:
    """As many lags as there is time for: the candidates grow with their square."""
    return min(lags, int(math.sqrt(2 * _MAX_ENTRIES / rows) / outputs))


def squared_z(columns: Tensor, residuals: Tensor, inflation: Tensor) -> Tensor:
    """(..., columns, outputs), by the larger of the robust variance and the constant one.

    The first collapses where two rare events never coincide, and the second misses changing noise.
    """
    squares, noise = columns.square(), residuals.square() * inflation
    variance = inner(squares, noise).maximum(squares.sum(-2)[..., None] * noise.mean(-2, keepdim=True))
    return inner(columns, residuals).square_().div_(variance.clamp_min_(1e-18))


def two_sided_p_value(squared: Tensor) -> Tensor:
    return torch.special.erfc((squared / 2).sqrt())


def variance_inflation(leverage: Tensor) -> Tensor:
    """What makes a squared residual unbiased."""
    return 1 / (1 - leverage).clamp_min(0.05)


def heavy_tails(residuals: Tensor) -> Tensor:
    """For each column, the least share of the robust variance. Noise of changing size has heavy tails."""
    kurtosis = residuals.pow(4).mean(0) / residuals.square().mean(0).square().clamp_min(1e-300)
    return robust_share(kurtosis - 3, kurtosis.new_tensor(24 / len(residuals)).sqrt())


def robust_share(excess: Tensor, error: Tensor) -> Tensor:
    """Breiman's garrote, on how far the variance exceeds the constant one, and the standard error of that."""
    return (1 - (_TOLERATED_ERRORS * error / excess.clamp_min(1e-9)).square()).clamp_min(0) * (excess > 0)


def blend(constant: Tensor, robust: Tensor, share: Tensor) -> Tensor:
    """Of two statistics, by mixing the variances that they are divided by."""
    return constant * robust / torch.lerp(robust, constant, share).clamp_min(1e-300)
