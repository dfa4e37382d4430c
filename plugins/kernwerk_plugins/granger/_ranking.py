"""The score that ranks the edges, from the sparse model and a dense one.

The dense model is ridge regression on all causes, in which each node's own past is free. Where many weak
causes act, or the data are poor, it ranks them better than a sparse model can. It is fitted to the values,
where large excursions count most, and to their normal scores, where all rows count alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.granger._design import Design, Series, pad_positions, possible_edges
from kernwerk_plugins.granger._inference import Graph
from kernwerk_plugins.granger._panel import normal_scores
from kernwerk_plugins.granger._sparse import SparseModel, mean_log_error, squared_errors

# The penalty for each row, in steps of √10, from where the other nodes hardly count.
_PENALTIES = tuple(10 ** (1.5 - step / 2) for step in range(12))
# It leaves each node its own past alone.
_ENDLESS_PENALTY = 1e6
# A gain in the log error below this is chance.
_MIN_GAIN = 1e-4
# Exponents on a cause's relevance, which is its mean squared score.
_SHARINGS = (0.5, 1.0, 2.0)
# Of the held-out error. With more features than rows, the fit leaves no residuals to measure the noise by.
_MIN_NOISE_SHARE = 0.25
_TINY = 1e-12

# Times the rows, about what fitting one non-linear edge costs in held-out error. A gain is that much too low.
_FITTING_COST = 10
# In standard errors, the typical penalty: what it has taken from the size of a cause that has a weight.
_PENALTY = 2.0


def edge_scores(sparse: SparseModel, dense: DenseModel, graph: Graph) -> Tensor:
    """(causes, effects) on the CPU, in units of the effect's noise.

    Sizes overstate what correlated causes add. So the sparse model's are scaled down until, for each effect,
    their squares sum to no more than it gains over the dense one on held-out rows.
    """
    rows = len(sparse.errors)
    gain = (dense.errors.mean(0) / sparse.errors.mean(0).clamp_min(_TINY) - 1).clamp_min(0)
    share = (gain + _FITTING_COST / rows) / sparse.sizes.square().sum(0).clamp_min(_TINY)
    taken = _PENALTY / rows**0.5 * sparse.nearness.square()
    if graph.tests.are_valid:
        p_values = graph.tests.nonlinear_p_values
        taken *= _beyond_chance(graph.tests.p_values if p_values is None else p_values, dense.scores)
    scores = (sparse.sizes * share.clamp_max(1).sqrt() + taken).hypot(dense.scores)
    # A leak is only what could be, so it costs at most half.
    leaked = torch.from_numpy(np.where(graph.edges.significant, 1 - graph.edges.unexplained, 0))
    return scores * (1 - leaked / 2)


def _beyond_chance(p_values: Tensor, scores: Tensor) -> Tensor:
    """The probability that no irrelevant cause of the effect would look as good (Šidák).

    Chance alone brings many causes near to a weight, and they would drown a dense model that is much shrunk.
    Hubs get more credit.
    """
    relevance = scores.square().mean(1, keepdim=True)
    weight = (relevance / relevance.mean().clamp_min(_TINY)).clamp_min(1)
    return (1 - p_values) ** (max(len(p_values) - 1, 1) / weight)


@dataclass(frozen=True)
class DenseFit:
    #: (causes, effects): the root of what each cause adds to the others, over the effect's noise (Cohen's f).
    scores: Tensor
    #: (rows, outputs), of all effects.
    residuals: Tensor
    #: (rows, effects), held out.
    errors: Tensor
    penalty: float
    sharing: float
    #: How far the other nodes' past lowers the mean log error on held-out rows.
    gain: float


@dataclass(frozen=True)
class DenseModel:
    on_values: DenseFit
    on_normal_scores: DenseFit
    #: (rows, effects) on the CPU: the first's held-out errors, on the sparse model's rows.
    errors: Tensor

    @property
    def scores(self) -> Tensor:
        """(causes, effects) on the CPU: the root mean square of both fits, each weighted by its gain."""
        first, second = self.on_values, self.on_normal_scores
        weight = second.gain / (first.gain + second.gain)
        return torch.lerp(first.scores.square(), second.scores.square(), weight).sqrt().cpu()


def fit_dense(design: Design) -> DenseModel:
    """On every row that has one before it: in a short trial, the first steps often tell most."""
    series, rows = design.series, design.panel.rows(1)
    views = (
        _with_linear_features(series, values) for values in (series.values.cpu(), _normal_scores(series))
    )
    on_values, on_normal_scores = (_fit_ridge(view.design(design.lags, rows)) for view in views)
    has_all_lags = torch.isin(torch.from_numpy(rows), design.rows.cpu())
    return DenseModel(on_values, on_normal_scores, on_values.errors.cpu()[has_all_lags])


def _fit_ridge(design: Design) -> DenseFit:
    folds, whole = _Ridge(design, design.trains), _Ridge(design, torch.ones_like(design.trains[:1]))
    pilot = best = folds.tune(None, _PENALTIES)
    sharing, sizes = 0.0, folds.sizes(pilot.penalty)
    for exponent in _SHARINGS if design.nodes > 2 else ():
        start = max(_PENALTIES.index(best.penalty) - 2, 0)
        found = folds.tune(_relevance(sizes, exponent), _PENALTIES[start:])
        if found.loss >= best.loss:
            break
        best, sharing = found, exponent
    relevance = _relevance(whole.sizes(pilot.penalty), sharing)
    fit = whole.solve(best.penalty, relevance)
    scores = whole.scores(fit, _MIN_NOISE_SHARE * best.errors.mean(0)[design.share])[0]
    gain = max(folds.tune(None, [_ENDLESS_PENALTY]).loss - best.loss, _MIN_GAIN)
    # Where the data leave an edge open, the cause's other edges are the best guess at it. They count in full
    # if sharing has brought half of the gain.
    trust = min(2 * (pilot.loss - best.loss) / gain, 1)
    guesses = trust * whole.open_shares(fit)[0, :, None] * scores.square().mean(1, keepdim=True)
    is_edge = torch.from_numpy(possible_edges(design)).to(scores.device)
    residuals = design.gather(whole.residuals(fit)[0])
    return DenseFit(
        (scores.square() + guesses * is_edge).sqrt(), residuals, best.errors, best.penalty, sharing, gain
    )


def _relevance(sizes: Tensor, exponent: float) -> Tensor:
    """The prior variance of a cause's coefficients, with mean 1, as hubs need."""
    sizes = (sizes / sizes.amax(1, keepdim=True).clamp_min(_TINY)) ** exponent
    return sizes / sizes.mean(1, keepdim=True).clamp_min(_TINY)


def _normal_scores(series: Series) -> Tensor:
    values = series.values.cpu().clone()
    values[torch.from_numpy(series.cleaned.panel.values).isnan().any(1)] = torch.nan
    scores = torch.from_numpy(normal_scores(values.numpy())).nan_to_num()
    return scores / scores.std(0).clamp_min(1e-6)


def _with_linear_features(series: Series, values: Tensor) -> Series:
    """With these values, and one block for each node."""
    nodes, widths = [], [node.values.shape[1] for node in series.nodes]
    for node, own in zip(series.nodes, values.split(widths, 1), strict=True):
        width = own.shape[1] if any(block.shape[1] for block in node.features) else 0
        size = own.square().sum(1).mean().sqrt().clamp_min(1e-6)
        nodes.append(replace(node, values=own, features=[own[:, :width] / size]))
    return replace(series, nodes=nodes)


class _RidgeFit(NamedTuple):
    #: (folds, features, outputs), and the inverse of the features' penalised covariance.
    coefficients: Tensor
    inverse: Tensor
    #: (folds, features)
    ridges: Tensor


class _Tuned(NamedTuple):
    loss: float
    penalty: float
    #: (rows, all effects), held out.
    errors: Tensor


class _Ridge:
    """One inverse for each fold serves all effects. Woodbury's identity then frees an effect's own past."""

    def __init__(self, design: Design, folds: Tensor) -> None:
        self._design, local = design, design.local
        self._shares = (folds.double() / folds.sum(1, keepdim=True))[:, :, None]
        self._x_mean, self._y_mean = self._shares.mT @ design.x, self._shares.mT @ local.y
        x = (design.x - self._x_mean).mul_(self._shares)
        self._gram, self._cross = x.mT @ design.x, x.mT @ local.y
        self._cause = design.cause[design.block]
        self._columns = pad_positions(
            self._cause == torch.arange(len(design.allowed), device=x.device)[:, None]
        )
        self._own, self._is_own = pad_positions(design.is_own.T[local.effect][:, self._cause])
        self._own_gram = self._gram[:, self._own]
        # The prior variance falls with the square of the lag, as in Litterman's Minnesota prior. A long
        # delay was chosen for its evidence, so it counts as the next lag.
        lag = 1 + design.block // len(design.allowed)
        self._prior = design.is_candidate[self._cause] / lag.double().square()

    def solve(self, penalty: float, relevance: Tensor | None) -> _RidgeFit:
        """`relevance` is (folds, causes)."""
        prior = self._prior if relevance is None else self._prior * relevance[:, self._cause]
        ridges = (penalty / prior.clamp_min(1e-4)).expand(self._gram.shape[:2])
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self._gram + ridges.diag_embed()))
        plain, own, is_own = inverse @ self._cross, self._own, self._is_own
        # 1/ridge − inverse, in a form that does not cancel.
        rows, own_ridges = inverse[:, own], ridges[:, own]
        block, scale = rows @ self._own_gram.mT / own_ridges[:, :, None], own_ridges * is_own
        block = block * scale[..., None] * scale[:, :, None] + 1e-9 * torch.eye(own.shape[1]).to(block)
        shifts = torch.linalg.solve(block, plain.mT.gather(2, own.expand(len(plain), -1, -1)) * scale) * scale
        return _RidgeFit(plain + (rows * shifts[..., None]).sum(2).mT, inverse, ridges)

    def residuals(self, fit: _RidgeFit) -> Tensor:
        rest = self._design.local.y - self._design.x @ fit.coefficients
        return rest - self._shares.mT @ rest

    def _held_out_residuals(self, fit: _RidgeFit) -> Tensor:
        """(rows, outputs): each row's residual in the fold that holds it out."""
        x, y, sizes = self._design.x, self._design.local.y, self._design.fold_sizes
        offsets = self._y_mean - self._x_mean @ fit.coefficients
        folds = zip(x.split(sizes), fit.coefficients, offsets, strict=True)
        return y - torch.cat([torch.addmm(offset, rows, weights) for rows, weights, offset in folds])

    def _precisions(self, fit: _RidgeFit) -> Tensor:
        """(folds, causes, k, k): each cause's covariance given the other causes, plus its ridges."""
        columns, is_real = self._columns
        blocks = fit.inverse[:, columns[:, :, None], columns[:, None]] * is_real[:, None] * is_real[..., None]
        return torch.linalg.inv(blocks + (~is_real).diag_embed())

    def scores(self, fit: _RidgeFit, least_noise: Tensor | float = 0.0) -> Tensor:
        """(folds, causes, all effects), from how far the penalised error would rise without the cause."""
        design, local, (columns, is_real) = self._design, self._design.local, self._columns
        noise = local.by_effect(self._shares.mT @ self.residuals(fit).square()).clamp_min(least_noise + 1e-6)
        own = fit.coefficients[:, columns] * is_real[..., None]
        rises = local.by_effect((own * (self._precisions(fit) @ own)).sum(2)).clamp_min(0)
        return design.gather((rises / noise).sqrt() * (local.allowed & ~design.is_own))

    def open_shares(self, fit: _RidgeFit) -> Tensor:
        """(folds, causes): how much of the prior variance of a cause's first coefficient the data leave."""
        columns, is_real = self._columns
        shares = fit.inverse.diagonal(dim1=1, dim2=2) * fit.ridges
        return shares[:, columns[:, 0]] * is_real[:, 0]

    def sizes(self, penalty: float) -> Tensor:
        """(folds, causes): the mean squared score, without sharing."""
        return self.scores(self.solve(penalty, None)).square().mean(2)

    def tune(self, relevance: Tensor | None, penalties: Sequence[float]) -> _Tuned:
        design, tried = self._design, list[_Tuned]()
        for penalty in penalties:
            errors = squared_errors(design, self._held_out_residuals(self.solve(penalty, relevance)))
            tried.append(_Tuned(mean_log_error(errors, design.ranks), penalty, errors))
            best = min(tried, key=lambda each: each.loss)
            if all(each is not best for each in tried[-2:]):
                break
        return best
