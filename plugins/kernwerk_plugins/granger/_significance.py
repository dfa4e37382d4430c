"""The test of each edge: whether the cause helps to predict, given the past of all other nodes.

It is the F test of the cause's features, which is exact for normal noise of constant size. As far as the
residuals are larger in the rows that carry the evidence, it turns into a score test with a robust (sandwich)
variance. So heavy tails, changing noise and rare events cost power and not validity. The features do not
depend on any effect, so nothing that was fitted or selected biases it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.granger._design import Controls, inner, orthonormal_basis, product, sum_of_squares
from kernwerk_plugins.granger._regression import (
    Causes,
    NullFit,
    Regression,
    blend,
    heavy_tails,
    robust_share,
    squared_z,
    two_sided_p_value,
    variance_inflation,
)
from kernwerk_plugins.granger._same_step import Present, find_twins

# The share of the level for products. The rest is halved between the first kernel's features and all.
_PRODUCT_SHARE = 0.1
# The conventional level, for any chance product in the whole graph. Each product counts for both factors.
_INTERACTION_LEVEL = 0.05
# Evidence counts as non-linear if it has so many times less p-value than the first kernel's.
_NONLINEAR_FACTOR = 50
# Heuristic: the persistence that needs no allowance, and those at which prewhitening starts and is complete.
_HARMLESS, _SLOW, _VERY_SLOW = 0.02, 0.25, 0.5
# From simulations: the persistence at which the χ² has half its greatest excess, which is 1; and the share of
# it that is too much after prewhitening.
_HALF_EXCESS, _WHITENED_EXCESS = 0.2, 0.15
# A whitened residual variance below this is rounding.
_MIN_NOISE = 0.1
# Left-out residuals understate noise whose size the series share, so their variance counts this many times.
_LEFT_OUT_FACTOR = 4
# Bounds one batch of robust variances to 4 MB an array.
_CHUNK_ENTRIES = 500_000


class Evidence(NamedTuple):
    """Each is (causes, effects) in float64 on the CPU. Where the series are too short, they are NaN."""

    p_values: Tensor
    #: Of the set of features that gave the p-value: the F statistic, and its two degrees of freedom.
    statistics: Tensor
    degrees: Tensor
    spare: Tensor
    #: The partial correlation that the explained squares amount to, less what chance would explain.
    strengths: Tensor
    #: The share of the cause's effect that is left once the other nodes' present is controlled for too.
    direct_shares: Tensor
    #: Of a single series' linear effect on another, summed over the lags. Otherwise 0.
    signs: Tensor
    #: 0 where the linear features say about as much as any others or products do, and else 1.
    is_nonlinear: Tensor

    def where(self, condition: Tensor, other: Evidence) -> Evidence:
        """This evidence where the condition holds, and the other elsewhere."""
        return Evidence(*torch.where(condition, torch.stack(self), torch.stack(other)))

    def with_share(self, share: float) -> Evidence:
        """For a test that has this share of the level."""
        return self._replace(p_values=(self.p_values / share).clamp_max(1))

    @property
    def z_values(self) -> Tensor:
        """The root of the statistic's non-centrality over its standard error, before any correction."""
        excess = (self.statistics * self.degrees - self.degrees + 1).clamp_min(0)
        return excess / (excess + (self.degrees - 1) / 2).sqrt().clamp_min(1e-9)


@dataclass(frozen=True)
class EdgeTests:
    evidence: Evidence
    #: The effects in which causes were found to act in products. The joint kernel is tried on them.
    interacting: list[int] = field(default_factory=list)
    #: The nodes whose features were truncated for lack of rows.
    truncated: list[int] = field(default_factory=list)
    #: The nodes whose past follows, in part, from that of the others.
    collinear: list[int] = field(default_factory=list)
    #: Sets of nodes that are nearly the same series.
    twins: list[list[int]] = field(default_factory=list)
    #: Those of the non-linear test, where it gave way to the linear one. They still help to rank the edges.
    nonlinear_p_values: Tensor | None = None

    @property
    def p_values(self) -> Tensor:
        return self.evidence.p_values

    @property
    def are_valid(self) -> bool:
        return not self.p_values.isnan().any()


def edge_tests(regression: Regression) -> EdgeTests:
    """Test each cause of each effect, by its features in `_FeatureTest` and by its products."""
    design, local, products = regression.design, regression.design.local, regression.products
    if not regression.is_complete:
        return EdgeTests(Evidence(*_no_evidence(design.allowed.shape) * torch.nan))
    test, stacked = _FeatureTest(regression), _no_evidence(local.allowed.shape)
    for causes in regression.batches():
        stacked[:, causes.nodes.cpu()] = torch.stack(test(causes, causes.nodes[:, None]))
    found, twins = Evidence(*stacked), find_twins(regression)
    for nodes in twins:
        found = _test_best_twin(regression, test, nodes, found)
    of_products = _test_products(regression)
    if products.candidates.any():
        found = _add_products(found.with_share(1 - _PRODUCT_SHARE), of_products.with_share(_PRODUCT_SHARE))
    found = found.where(local.allowed.cpu(), Evidence(*_no_evidence(local.allowed.shape)))

    # Among many effects the search finds some product by chance, and each would cost a joint fit.
    is_clear = (of_products.p_values * design.nodes**2 / 2 <= _INTERACTION_LEVEL).any(0)
    interacting = design.ranks.collect(
        (design.share.start + (products.is_mixed.any(1).cpu() & is_clear).nonzero()[:, 0]).tolist()
    )
    cut = regression.cause[~regression.kept & regression.is_first & regression.candidates[regression.cause]]
    return EdgeTests(
        Evidence(*design.gather(torch.stack(found))),
        [i for part in interacting for i in part],
        cut.unique().tolist(),
        regression.collinear_nodes(),
        twins,
    )


def _no_evidence(shape: torch.Size) -> Tensor:
    """The stacked fields of an `Evidence` whose p-values are 1."""
    stacked = torch.zeros(len(Evidence._fields), *shape, dtype=torch.float64)
    Evidence(*stacked).p_values.fill_(1)
    return stacked


class _FeatureTest:
    """Tests the first kernel's features and all features, and takes the better with Bonferroni's factor."""

    def __init__(self, regression: Regression) -> None:
        self._regression, self._present = regression, Present(regression)
        self._instruments, self._allowance = _allow_for_persistence(regression)
        self._rest, self._tails = regression.rest_of(self._instruments), heavy_tails(regression.residuals)
        if regression.design.series.has_normal_scores:  # They hide the tails, but the noise still changes.
            self._tails.fill_(1)

    def __call__(self, causes: Causes, left_out: Tensor) -> Evidence:
        """Of these causes and this rank's effects. `left_out` is as for `Present.direct_shares`."""
        kept = self._regression.kept[causes.columns[0]]
        is_first = self._regression.is_first[causes.columns[0]][kept]
        columns = causes.given_others(self._instruments, self._rest, kept)
        sets = [columns] if is_first.all() else [columns.mT[:, is_first].mT, columns]
        found = self._test_sets(causes, [*map(orthonormal_basis, sets)], left_out)
        first, every = (Evidence(*torch.stack(found)[:, index]) for index in (0, -1))
        # Where both p-values underflow, the strengths still differ.
        gain = torch.log((1 - first.strengths.square()) / (1 - every.strengths.square())) * every.spare / 2
        gain = torch.where(first.p_values > 0, torch.log(first.p_values / every.p_values), gain)
        best = every.where(gain > 0, first).with_share(1 / len(sets))
        local = self._regression.design.local
        is_nonlinear = (gain.exp() > _NONLINEAR_FACTOR) | (not local.series.starts_linear)
        signs = local.by_effect(sets[0].sum(2) @ local.y).sign() * (
            local.effect.bincount(minlength=local.nodes) == 1
        )
        signs = signs.cpu() * ~is_nonlinear * (sets[0].shape[2] == len(local.lags))
        return best._replace(signs=signs, is_nonlinear=is_nonlinear.double())

    def _test_sets(self, causes: Causes, bases: list[Tensor], left_out: Tensor) -> Evidence:
        """Each tensor has a further, first dimension for the sets of columns."""
        from scipy.special import fdtrc

        regression, local = self._regression, self._regression.design.local
        shares = torch.stack([self._present.direct_shares(basis, left_out) for basis in bases]).cpu()
        bases = [_with_offset_correction(basis, regression.design.controls) for basis in bases]
        leverage = regression.leverage - causes.basis.square().sum(2, keepdim=True)
        inflation = variance_inflation(leverage)[:, None]
        found = inflation.new_empty(4, len(bases), len(causes.nodes), len(local.effect))
        for fit in regression.null_fits(causes):
            for index, each in enumerate(bases):
                basis = fit.orthonormalise(each)
                parts = torch.broadcast_tensors(*_statistic(basis, fit, inflation, self._tails[fit.outputs]))
                found[:, index, :, fit.outputs] = torch.stack([*map(fit.by_output, parts)])
        # An effect of several outputs gets Hotelling and Lawley's trace, in its approximation by F.
        robust, constant, tested, spare = local.by_effect(found).cpu()
        outputs = local.effect.bincount(minlength=local.nodes).cpu()
        spare, tested = (spare / outputs).clamp_min(outputs + 1), tested.round().clamp_min(1)
        degrees = spare - outputs + 1
        ratio = robust * degrees / (spare * tested * self._allowance)
        p_values = torch.from_numpy(fdtrc(tested.numpy(), degrees.numpy(), ratio.numpy()))
        return Evidence(
            p_values,
            ratio,
            tested,
            degrees,
            _strengths(constant, tested, spare),
            shares,
            0 * ratio,
            0 * ratio,
        )


def _statistic(
    basis: Tensor, fit: NullFit, inflation: Tensor, tails: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The explained squares over the robust and the constant variance, and both degrees of freedom."""
    residuals, leverage = fit.residuals, basis.square().sum(3, keepdim=True)
    scores, tested = inner(basis, residuals), leverage.sum(2)
    explained, spare = scores.square().sum(2), (fit.degrees - tested).clamp_min(1)
    noise = ((sum_of_squares(residuals) - explained) / spare).clamp_min(_MIN_NOISE)
    roots, fitted = inflation.sqrt(), product(basis, scores)
    # A row's residual from a fit on the other rows: a true effect is not in it, but one coincidence is.
    left_out = (residuals * (1 + leverage)).sub_(fitted)
    # Each row counts by the square of this, as a share of what is explained.
    weights, whole = fitted.mul_(roots), explained.clamp_min(1e-30)
    left_out_variance = sum_of_squares(left_out.mul_(weights)) / whole
    excess = left_out_variance / noise - 1
    error = (2 * sum_of_squares(weights.square_())).sqrt() / whole
    share = robust_share(excess, error).maximum(tails.view(excess.shape[1:]))
    # A statistic below its mean is far from significant with either variance.
    constant = explained / noise
    share *= constant > tested
    robust = constant.clone()
    for cause, own, output in (
        part.T for part in share.nonzero().split(_CHUNK_ENTRIES // basis[0, 0].numel() + 1)
    ):
        at, errors = (cause, own, output), residuals[cause, own, :, output]
        terms = basis.mT[cause, own].mul_(errors.mul_(roots[cause, 0, :, 0])[:, None])
        variances, axes = torch.linalg.eigh(terms @ terms.mT)
        squares = (scores[cause, own, None, :, output] @ axes)[:, 0].square()
        found = (squares / variances.maximum(noise[at][:, None])).sum(1)
        # The null's residuals hold the effect itself, so k events could never reach more than k, however
        # exactly they repeat.
        null_variance = (squares * variances).sum(1) / whole[at]
        credit = null_variance / (_LEFT_OUT_FACTOR * left_out_variance[at].maximum(noise[at]))
        robust[at] = (found * credit.clamp_min(1)).minimum(constant[at])
    return blend(constant, robust, share), constant, tested, spare


def _strengths(squares: Tensor, tested: Tensor, spare: Tensor) -> Tensor:
    """From the explained squares over the noise's variance."""
    excess = (squares - tested).clamp_min(0)
    return (excess / (excess + spare)).sqrt().clamp_max(1 - 1e-9)


def _test_best_twin(
    regression: Regression, test: _FeatureTest, nodes: list[int], found: Evidence
) -> Evidence:
    """Two sensors of one cause hide each other. So for each effect the strongest is also tested alone."""
    design, stacked = regression.design, _no_evidence(found.p_values.shape)
    for causes in regression.without_each_other(nodes):
        stacked[:, causes.nodes.cpu()] = torch.stack(test(causes, causes.nodes.new_tensor([nodes])))
    alone = Evidence(*stacked).with_share(1 / len(nodes))
    strengths = alone.strengths * design.local.allowed.cpu()
    is_best = torch.arange(len(strengths))[:, None] == strengths.argmax(0)
    is_outside = ~design.is_own[nodes].any(0).cpu()
    return alone.where(is_best & is_outside & (strengths > 0) & (alone.p_values <= found.p_values), found)


def _test_products(regression: Regression) -> Evidence:
    """For each factor of an effect's products, its best given the others', with Bonferroni's factor."""
    products, stacked = regression.products, _no_evidence(regression.design.local.allowed.shape)
    for pairs in regression.product_pairs():
        inflation = variance_inflation(regression.leverage)
        squares = squared_z(pairs.columns, pairs.residuals, inflation).amax((1, 2))
        p_values = two_sided_p_value(squares) * products.candidates[pairs.cause] * pairs.is_output.sum(1)
        # The residuals of the whole model have variance 1.
        explained = (orthonormal_basis(pairs.columns).mT @ pairs.residuals).square().sum((1, 2))
        one, spare = torch.ones_like(squares), regression.degrees.expand_as(squares)
        found = Evidence(p_values, squares, one, spare, _strengths(explained, one, spare), one, 0 * one, one)
        stacked[:, pairs.cause.cpu(), pairs.effect.cpu()] = torch.stack(found).cpu()
    return Evidence(*stacked)


def _add_products(of_features: Evidence, of_products: Evidence) -> Evidence:
    """The better test of the two, and the strength of both together."""
    own, further = (-torch.log1p(-each.strengths.square()) for each in (of_features, of_products))
    shares = (own * of_features.direct_shares + further) / (own + further)
    best = of_products.where(of_products.p_values < of_features.p_values, of_features)
    return best._replace(
        is_nonlinear=best.is_nonlinear.maximum((of_products.p_values <= _INTERACTION_LEVEL).double()),
        strengths=(-torch.expm1(-own - further)).sqrt(),
        direct_shares=torch.where(further > 0, shares, of_features.direct_shares),
    )


def _allow_for_persistence(regression: Regression) -> tuple[Tensor, float]:
    """The instruments that are tested in place of the features, and what each statistic is divided by.

    Slow series have few effective samples, so a regression on them finds spurious links. Their χ² is too
    large by an amount that grows with their total persistence for each row. Where that is large, each feature
    is replaced more and more by its AR(1) innovations, which leaves only a small excess.
    """
    design, x = regression.design, regression.columns  # They have mean 0 and norm 1.
    follows, lags = (design.rows.diff() == 1).to(x), len(design.lags)
    squares = x.T.square()
    sizes = ((squares[:, 1:] @ follows) * (squares[:, :-1] @ follows)).sqrt().clamp_min(1e-12)
    slopes = (torch.mul(x.T[:, 1:], x.T[:, :-1], out=squares[:, 1:]) @ follows / sizes).clamp(-0.99, 0.99)
    persistence = (slopes.square() / (1 - slopes.square()))[regression.kept].sum().item() / len(x)
    share = min(max((persistence - _SLOW) / (_VERY_SLOW - _SLOW), 0), 1)
    harmful = max(persistence / lags - _HARMLESS, 0)
    excess = harmful / (harmful + _HALF_EXCESS) / lags
    if share:
        weights = slopes * share**0.5
        filtered = x * (1 - weights.square()).sqrt()  # For rows that have none before them.
        filtered[1:].lerp_(x[1:] - weights * x[:-1], follows[:, None])
        x = design.controls.project_out(filtered)
    return x, 1 + (1 - share) * excess + share * _WHITENED_EXCESS


def _with_offset_correction(basis: Tensor, controls: Controls) -> Tensor:
    """Undo most of the O(1/length) bias that arises because a trial's mean includes its future."""
    trial, counts = controls.level, controls.counts
    if not trial.any():
        return basis
    corrected = basis.clone()
    for lead in range(1, min(int(counts.median()) // 3, 12) + 1):
        shares = (trial[lead:] == trial[:-lead])[:, None] / counts[:-lead].double()
        corrected[:, :-lead].addcmul_(basis[:, lead:], shares)
    return orthonormal_basis(corrected)


def benjamini_hochberg(p_values: np.ndarray) -> np.ndarray:
    """The q-values of a vector. Importing scipy.stats for them would take longer than a small analysis."""
    order, found = np.argsort(-p_values), np.empty_like(p_values)
    found[order] = np.minimum.accumulate(p_values[order] * (len(order) / np.arange(len(order), 0, -1)))
    return found


def q_values(p_values: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Among the tested entries. The others get 1. Without a test all are NaN."""
    if np.isnan(p_values).any():
        return p_values
    found = np.ones(p_values.shape)
    found[tested] = benjamini_hochberg(p_values[tested])
    return found
