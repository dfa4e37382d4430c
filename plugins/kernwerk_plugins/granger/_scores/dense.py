"""The dense model: ridge regression on the series' normal scores, in which each node's own past is free.

Where many weak causes act, or the data are poor, it ranks them better than a sparse model can.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design, padded
from kernwerk_plugins.granger._data.transforms import normal_scores
from kernwerk_plugins.granger._scores.additive import squared_errors
from kernwerk_plugins.granger._scores.selection import mean_log_error

# The penalty for each row, in steps of √10, from where the other nodes hardly count.
_PENALTIES = tuple(10 ** (1.5 - step / 2) for step in range(12))
# Exponents on a cause's relevance, which is its mean squared score: half and full sharing.
_SHARINGS = (0.5, 1.0)
# Of the held-out error. With more features than rows, the fit leaves no residuals to measure the noise by.
_MIN_NOISE_SHARE = 0.25
_TINY = 1e-12


@dataclass(frozen=True)
class DenseModel:
    #: (causes, effects): the size of each cause's coefficients, in units of the effect's noise.
    scores: Tensor
    #: (rows, outputs), of all effects.
    residuals: Tensor
    penalty: float
    sharing: float


def fit_dense(design: Design) -> DenseModel:
    design = _on_normal_scores(design)
    folds, whole = _Ridge(design, design.trains), _Ridge(design, torch.ones_like(design.trains[:1]))
    loss, pilot = folds.best_penalty(None)
    penalty, sharing = pilot, 0.0
    for exponent in _SHARINGS if design.nodes > 2 else ():
        found = folds.best_penalty(folds.relevance(pilot, exponent))
        if found[0] >= loss:
            break
        (loss, penalty), sharing = found, exponent
    errors = folds.errors(penalty, folds.relevance(pilot, sharing) if sharing else None)
    held_out = errors.mean(0)[design.share]
    coefficients = whole.solve(penalty, whole.relevance(pilot, sharing) if sharing else None)
    return DenseModel(
        whole.scores(coefficients, _MIN_NOISE_SHARE * held_out)[0],
        design.gather(whole.residuals(coefficients)[0]),
        penalty,
        sharing,
    )


def _on_normal_scores(design: Design) -> Design:
    """With one block for each lag and node."""
    series, nodes = design.series, []
    values = series.values.cpu().clone()
    values[torch.from_numpy(series.cleaned.panel.values).isnan().any(1)] = torch.nan
    scores = torch.from_numpy(normal_scores(values.numpy())).nan_to_num()
    scores = scores / scores.std(0).clamp_min(1e-6)
    for node, own in zip(
        series.nodes, scores.split([node.values.shape[1] for node in series.nodes], 1), strict=True
    ):
        is_cause = any(block.shape[1] for block in node.features)
        nodes.append(
            replace(node, values=own, features=[own[:, : own.shape[1] * is_cause] / own.shape[1] ** 0.5])
        )
    return replace(series, nodes=nodes).design(design.lags, design.rows.cpu().numpy())


class _Ridge:
    """One inverse for each fold serves all effects. Woodbury's identity then frees an effect's own past."""

    def __init__(self, design: Design, folds: Tensor) -> None:
        self._design, local = design, design.local
        self._shares = (folds.double() / folds.sum(1, keepdim=True))[:, :, None]
        x = (design.x - self._shares.mT @ design.x) * self._shares
        self._gram, self._cross = x.mT @ design.x, x.mT @ local.y
        self._cause = design.cause[design.block]
        self._own, self._is_own = padded(design.is_own.T[local.effect][:, self._cause])
        # The prior variance falls with the square of the lag, as in Litterman's Minnesota prior.
        lag = 1 + design.block // len(design.allowed)
        self._prior = design.is_candidate[self._cause] / lag.double().square()

    def solve(self, penalty: float, relevance: Tensor | None) -> Tensor:
        """(folds, features, outputs)"""
        ridges = penalty / (self._prior * (1 if relevance is None else relevance)).clamp_min(1e-4)
        ridges = ridges.expand(self._gram.shape[:2])
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(self._gram + ridges.diag_embed()))
        plain, own, is_own = inverse @ self._cross, self._own, self._is_own
        # 1/ridge − inverse, in a form that does not cancel.
        block = (
            torch.einsum("foip,fojp->foij", inverse[:, own], self._gram[:, own]) / ridges[:, own][:, :, None]
        )
        scale = ridges[:, own] * is_own
        block = block * scale[..., None] * scale[:, :, None] + 1e-9 * torch.eye(own.shape[1]).to(block)
        shifts = torch.linalg.solve(block, plain.mT.gather(2, own.expand(len(plain), -1, -1)) * scale) * scale
        return plain + torch.einsum("foip,foi->fpo", inverse[:, own], shifts)

    def residuals(self, coefficients: Tensor) -> Tensor:
        rest = self._design.local.y - self._design.x @ coefficients
        return rest - self._shares.mT @ rest

    def scores(self, coefficients: Tensor, least_noise: Tensor | float = 0.0) -> Tensor:
        design, local = self._design, self._design.local
        noise = local.by_effect(self._shares.mT @ self.residuals(coefficients).square())
        squares = local.by_effect(coefficients.square() * self._gram.diagonal(0, 1, 2)[..., None])
        squares = squares.new_zeros(len(squares), *local.allowed.shape).index_add_(1, self._cause, squares)
        return design.gather(
            (squares / noise.clamp_min(least_noise + 1e-6)).sqrt() * (local.allowed & ~design.is_own)
        )

    def relevance(self, penalty: float, exponent: float) -> Tensor:
        """(folds, features): the prior variance of a cause's coefficients, with mean 1, as hubs need."""
        sizes = self.scores(self.solve(penalty, None)).square().mean(2) ** exponent
        return (sizes / sizes.mean(1, keepdim=True).clamp_min(_TINY))[:, self._cause]

    def errors(self, penalty: float, relevance: Tensor | None) -> Tensor:
        """(rows, all effects), held out."""
        residuals = self.residuals(self.solve(penalty, relevance))
        return squared_errors(self._design, (residuals * self._design.tests[:, :, None]).sum(0))

    def best_penalty(self, relevance: Tensor | None) -> tuple[float, float]:
        """The held-out loss, and its penalty."""
        design, tried = self._design, list[tuple[float, float]]()
        for penalty in _PENALTIES:
            tried.append((mean_log_error(self.errors(penalty, relevance), design.ranks), penalty))
            if tried.index(min(tried)) < len(tried) - 2:
                break
        return min(tried)
