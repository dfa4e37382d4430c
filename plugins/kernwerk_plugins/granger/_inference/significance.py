"""A p-value for each ordered pair, given the past of all other nodes.

It is a score test in the nested regression without the cause. Its variance is summed row by row from
that regression's own residuals, so heavy tails and noise of changing size cost power and not validity.
The features do not depend on any effect, so nothing that was fitted or selected biases it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.cleaning import CleanedPanel
from kernwerk_plugins.granger._data.design import Design, NodeFeatures
from kernwerk_plugins.granger._inference.products import InteractionTerms, orthonormal_basis, residualised

# A rule of thumb: the residual degrees of freedom that the χ² approximation needs.
_MIN_SPARE_ROWS = 30
# A rule of thumb: the rows per tested degree of freedom that estimating their covariance needs.
_ROWS_PER_DEGREE = 10
# The share of the level for the first kernel's features, and again for all features. Products get the rest.
_MAIN_SHARE = 0.45
# Heuristic: prewhitening starts at the first persistence, and is complete after a further rise by the second.
_HARMLESS_PERSISTENCE, _PERSISTENCE_RAMP = 0.02, 0.15
# Bounds one batch of score tests to 40 MB an array.
_CHUNK_ENTRIES = 5_000_000


@dataclass(frozen=True)
class EdgeTests:
    """What a test of the edges returns."""

    #: (causes, effects), or None where the series are too short.
    p_values: Tensor | None
    #: The effects in which causes were found to act in products. The joint kernel is tried on them.
    interacting: list[int]
    #: The nodes whose features were truncated for lack of rows.
    truncated: list[int]


def significance(
    nodes: Sequence[NodeFeatures],
    design: Design,
    cleaned: CleanedPanel,
    nonlinear: bool,
    on_progress: Callable[[str], None],
) -> EdgeTests:
    """Test each cause of each effect, given the past of all other nodes."""
    fixed_effects = _FixedEffects(design, cleaned)
    kept = _columns_to_keep(
        design, design.ranks.on_first(lambda: len(design.rows) - fixed_effects.leverage.sum().item())
    )
    if kept is None:
        return EdgeTests(None, [], [])
    regression, rows = _Regression(nodes, design, kept, fixed_effects, nonlinear), []
    for cause in range(design.nodes):
        on_progress(f"testing node {cause + 1} as a cause")
        rows.append(regression.p_values(cause))
    interacting = design.ranks.collect([design.share.start + i for i in regression.products.interacting()])
    cut = design.cause[design.block[~kept & (design.kernel[design.block] == 0)]].unique().tolist()
    return EdgeTests(design.gather(torch.stack(rows)), [i for part in interacting for i in part], cut)


class _FixedEffects:
    """The means that the regression takes out: each trial's if offsets were removed, or else one."""

    def __init__(self, design: Design, cleaned: CleanedPanel) -> None:
        trial = torch.from_numpy(cleaned.panel.trial)[design.rows].unique(return_inverse=True)[1]
        self._by_trial = cleaned.offsets_removed
        self._level = trial if self._by_trial else torch.zeros_like(trial)
        self._counts = self._level.bincount().double()[self._level, None]
        #: Each row's leverage from cleaning and centring.
        self.leverage = torch.from_numpy(cleaned.leverage)[design.rows, None] + 1 / self._counts

    def centred(self, v: Tensor) -> Tensor:
        level = self._level
        return v - v.new_zeros(int(level.max()) + 1, v.shape[1]).index_add_(0, level, v)[level] / self._counts

    def corrected(self, basis: Tensor) -> Tensor:
        return _with_offset_correction(basis, self._level, self._counts) if self._by_trial else basis


class _Regression:
    """This rank's effects on the kept features of all nodes, from which one cause at a time is left out."""

    def __init__(
        self,
        nodes: Sequence[NodeFeatures],
        design: Design,
        kept: Tensor,
        fixed_effects: _FixedEffects,
        nonlinear: bool,
    ) -> None:
        local, centred = design.local(), fixed_effects.centred
        self._fixed_effects, self._nonlinear = fixed_effects, nonlinear
        self._cause, self._first = design.cause[design.block[kept]], design.kernel[design.block[kept]] == 0
        x, self._y = centred(design.x[:, kept]), centred(local.y)
        x = x / x.norm(dim=0).clamp_min(1e-12)
        # The small ridge gives columns that two nodes share a residual of 0, where they would be singular.
        self._inverse = torch.linalg.inv(x.T @ x + 1e-9 * torch.eye(x.shape[1]))
        hat = self._hat = x @ self._inverse

        def residualise(v: Tensor) -> Tensor:
            return v - hat @ (x.T @ v)

        self._unexplained, self._leverage = (
            residualise(self._y),
            fixed_effects.leverage + (hat * x).sum(1, keepdim=True),
        )
        self._instruments = centred(_prewhitened(x, design.rows))
        self._residual_instruments = residualise(self._instruments)
        self.products = InteractionTerms(
            nodes, design, lambda v: residualise(centred(v)), self._unexplained, self._leverage, nonlinear
        )
        self._columns = [(local.effect == effect).nonzero()[:, 0] for effect in range(local.nodes)]
        entries = x.numel() // design.nodes * int(design.effect.bincount().max())
        self._batches = self._batched(max(1, _CHUNK_ENTRIES // entries))

    def _batched(self, at_once: int) -> list[list[int]]:
        """Effects of one size are tested together, unless they have products of their own to control for."""
        kinds: dict[tuple[int, int | None], list[int]] = {}
        for i, own in enumerate(self._columns):
            kinds.setdefault((len(own), i if self.products.has_terms(i) else None), []).append(i)
        return [
            kind[start : start + at_once] for kind in kinds.values() for start in range(0, len(kind), at_once)
        ]

    def p_values(self, cause: int) -> Tensor:
        p_values = torch.ones(len(self._columns), dtype=torch.float64)
        own = (self._cause == cause).nonzero()[:, 0]
        # What the cause's features have that the other nodes' do not.
        cause_basis = orthonormal_basis(self._hat[:, own] @ torch.linalg.inv(self._inverse[own][:, own]))
        if cause_basis.shape[1] == 0:
            return p_values
        null_residuals = self._unexplained + cause_basis @ (cause_basis.T @ self._y)
        inflation = (1 - self._leverage + cause_basis.square().sum(1, keepdim=True)).clamp_min(0.05).rsqrt()
        bases = self._bases(own, cause_basis)
        for effects in self._batches:
            residuals, directions = (
                null_residuals.T[torch.stack([self._columns[i] for i in effects])].mT,
                bases,
            )
            if (
                controls := self.products.controls(
                    effects[0], cause, cause_basis, self._fixed_effects.centred
                )
            ) is not None:
                residuals, *directions = (residualised(v, controls) for v in (residuals, *bases))
            found = torch.stack([_score_test(basis, residuals, inflation) for basis in directions]).amin(0)
            if self._nonlinear:
                of_products = self.products.p_value(effects[0], cause) / (1 - 2 * _MAIN_SHARE)
                found = (found / _MAIN_SHARE).clamp_max(of_products)
            p_values[effects] = found.clamp_max(1)
        return p_values

    def _bases(self, own: Tensor, cause_basis: Tensor) -> list[Tensor]:
        """The directions that are tested: those of the first kernel's features, and those of all."""
        tested = self._residual_instruments[:, own] + cause_basis @ (
            cause_basis.T @ self._instruments[:, own]
        )
        bases = (
            [orthonormal_basis(tested[:, self._first[own]]), orthonormal_basis(tested)]
            if self._nonlinear
            else [orthonormal_basis(tested)]
        )
        return [self._fixed_effects.corrected(basis) for basis in bases]


def _columns_to_keep(design: Design, free: float) -> Tensor | None:
    """Keep each node's leading features: up to n/2 in all for the first kernel, and others up to n/3."""
    slot = torch.arange(len(design.cause)).div(len(design.kernel.unique()), rounding_mode="floor")[
        design.block
    ]
    position = torch.arange(len(slot)) - torch.searchsorted(slot, slot)
    first = design.kernel[design.block] == 0
    options = [first & (position < most) for most in range(1, int(position.max()) + 2)] if len(slot) else []
    fitting = [kept for kept in options if kept.sum() <= min(free / 2, free - _MIN_SPARE_ROWS)]
    if not fitting:
        return None
    richer = [fitting[-1] | (position < most) for most in range(1, len(options) + 1)]
    return [fitting[-1], *(kept for kept in richer if kept.sum() <= free / 3)][-1]


def _prewhitened(x: Tensor, rows: Tensor) -> Tensor:
    """Return the instruments that are tested in place of the features, which have mean 0 and norm 1.

    Autocorrelated series have few effective samples, so a regression on many of them finds spurious links.
    The larger their total persistence per row, the more each feature is replaced by its AR(1) innovations.
    """
    follows = (rows.diff() == 1).nonzero()[:, 0] + 1
    now, before = x[follows], x[follows - 1]
    autocorrelation = ((now * before).sum(0) / (now.norm(dim=0) * before.norm(dim=0)).clamp_min(1e-12)).clamp(
        -0.99, 0.99
    )
    persistence = (autocorrelation.square() / (1 - autocorrelation.square())).sum() / len(x)
    shares = autocorrelation * ((persistence - _HARMLESS_PERSISTENCE) / _PERSISTENCE_RAMP).clamp(0, 1).sqrt()
    filtered = x * (1 - shares.square()).sqrt()  # For rows that have none before them.
    filtered[follows] = now - shares * before
    return filtered


def _with_offset_correction(basis: Tensor, trial: Tensor, counts: Tensor) -> Tensor:
    """Undo most of the O(1/length) bias that arises because a trial's mean includes its future."""
    corrected = basis.clone()
    for lead in range(1, min(int(counts.median()) // 3, 12) + 1):
        corrected[:-lead] += basis[lead:] * (trial[lead:] == trial[:-lead])[:, None] / counts[:-lead]
    return corrected


def _score_test(basis: Tensor, residuals: Tensor, inflation: Tensor) -> Tensor:
    """A p-value for each effect, from residuals of (effects, rows, outputs)."""
    outputs = residuals.shape[2]
    if basis.shape[1] == 0:
        return residuals.new_ones(len(residuals))
    if basis.shape[1] * outputs > len(basis) / _ROWS_PER_DEGREE and outputs > 1:
        # One test of so many products would have no power, so each output gets its own.
        return outputs * torch.stack([_score_test(basis, r, inflation) for r in residuals.split(1, 2)]).amin(
            0
        )
    terms = (basis[:, :, None] * residuals[:, :, None]).flatten(2)
    inflated = terms * inflation
    values, vectors = torch.linalg.eigh(inflated.mT @ inflated)
    nonzero = values > (1e-9 * values[:, -1:]).clamp_min(1e-14)
    statistics = torch.where(nonzero, (terms.sum(1, keepdim=True) @ vectors)[:, 0].square() / values, 0).sum(
        1
    )
    return torch.special.gammaincc(nonzero.sum(1).clamp_min(1).double() / 2, statistics / 2)
