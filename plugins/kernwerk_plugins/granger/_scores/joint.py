"""The joint kernel exp(−Σ wⱼdⱼ²/2s²), for causes that act together, with w learned on the simplex."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design, NodeFeatures
from kernwerk_plugins.linalg import gaussian_block, gaussian_factor

# A round limit, since each iteration factors a Gram matrix in cubic time.
_MAX_ROWS = 1000
# A coarse grid of bandwidths s and of ridge penalties per row, for standardised series.
_WIDTHS, _RIDGES = (1.0, 2.0), (1e-5, 1e-4, 1e-3)
# A fixed, heuristic number of updates of w. Ranking the causes needs no convergence.
_ITERATIONS = 8
# The settings are chosen on only this many effects, to save time.
_PILOTS = 3
# The product of two entries then stays a normal float64, on which arithmetic is fast.
_LOWEST_EXPONENT = -430.0


@dataclass(frozen=True)
class JointSettings:
    lags: int
    width: float
    ridge: float


@dataclass(frozen=True)
class JointFit:
    #: Held-out squared errors and residuals, by row.
    errors: Tensor
    residuals: Tensor
    #: For each cause, how much the prediction moves with it, in units of the noise.
    scores: Tensor


def fit_joint(
    nodes: Sequence[NodeFeatures], design: Design, effects: list[int], on_progress: Callable[[str], None]
) -> tuple[dict[int, JointFit], JointSettings]:
    """The settings are chosen on a few of the effects and one fold, and then serve them all."""
    pilots = effects[:: -(-len(effects) // _PILOTS)]
    train, test = _subsample(design.trains[-1]), _subsample(design.tests[-1])

    def pilot_loss(settings: JointSettings) -> float:
        x, loss = _past(nodes, design, settings.lags)[0], 0.0
        for effect in pilots:
            y = design.y[:, design.effect == effect]
            predict = _fit_kernel_ridge(x[train], y[train], settings)[0]
            loss += (y[test] - predict(x[test])).square().mean().clamp_min(1e-12).log().item()
        return loss

    def best(candidates: list[JointSettings]) -> JointSettings:
        losses = design.ranks.map(pilot_loss, candidates)
        return candidates[losses.index(min(losses))]

    on_progress("choosing the joint kernel's settings")
    settings = best([JointSettings(1, width, ridge) for width, ridge in product(_WIDTHS, _RIDGES)])
    if design.lags > 1:
        settings = best([JointSettings(k, settings.width, settings.ridge) for k in {1, 2, design.lags}])
    x, cause = _past(nodes, design, settings.lags)

    def fit(effect: int) -> JointFit:
        on_progress(f"joint kernel for node {effect + 1}")
        y = design.y[:, design.effect == effect]
        residuals = torch.zeros_like(y)
        for trains, tests in zip(design.trains, design.tests, strict=True):
            residuals[tests] = y[tests] - _fit_kernel_ridge(
                x[_subsample(trains)], y[_subsample(trains)], settings
            )[0](x[tests])
        rows = _subsample(torch.ones_like(design.trains[0]))
        squares = _fit_kernel_ridge(x[rows], y[rows], settings)[1].square()
        errors = residuals.square().sum(1)
        scores = (
            squares.new_zeros(len(nodes)).index_add_(0, cause, squares) / errors.mean().clamp_min(1e-6)
        ).sqrt()
        return JointFit(errors, residuals, scores)

    return dict(zip(effects, design.ranks.map(fit, effects), strict=True)), settings


def _past(nodes: Sequence[NodeFeatures], design: Design, lags: int) -> tuple[Tensor, Tensor]:
    values = torch.cat([node.values for node in nodes], 1)
    values = values / values.std(0).clamp_min(1e-9)
    return torch.cat([values[design.rows - lag] for lag in range(1, lags + 1)], 1), design.effect.repeat(lags)


def _subsample(mask: Tensor) -> Tensor:
    rows = mask.nonzero()[:, 0]
    return rows if len(rows) <= _MAX_ROWS else rows[torch.linspace(0, len(rows) - 1, _MAX_ROWS).long()]


def _fit_kernel_ridge(
    x: Tensor, y: Tensor, settings: JointSettings
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """A predictor, and the root mean square of its slope in each column.

    Each wⱼ is set in proportion to that slope. The slope has wⱼ as a factor, so this is multiplicative,
    like the update of kernel weights, and drives idle columns to 0.
    """
    mean, slopes = y.mean(0), x.new_ones(x.shape[1])
    for _ in range(_ITERATIONS):
        weights = (slopes + 1e-12) / (slopes + 1e-12).sum() / settings.width**2
        scaled = x * weights.sqrt()
        gram = _gaussian(scaled, scaled)
        system = gram.clone()
        system.diagonal().add_(settings.ridge * len(x))
        coefficients = torch.cholesky_solve(y - mean, torch.linalg.cholesky(system))
        moved = (gram @ (coefficients[:, :, None] * x[:, None]).flatten(1)).unflatten(1, (y.shape[1], -1))
        slopes = (moved - (gram @ coefficients)[:, :, None] * x[:, None]).square().sum(1).mean(
            0
        ).sqrt() * weights

    def predict(rows: Tensor) -> Tensor:
        parts = (rows * weights.sqrt()).split(_MAX_ROWS)
        return torch.cat([_gaussian(part, scaled) @ coefficients for part in parts]) + mean

    return predict, slopes


def _gaussian(x: Tensor, z: Tensor) -> Tensor:
    return gaussian_block(gaussian_factor(x, left=True), gaussian_factor(z), _LOWEST_EXPONENT)
