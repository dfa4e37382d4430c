"""The joint form: the kernels on all causes at once, k(√w·x, √w·z), with w learned on the simplex."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError
from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.kernels import Linear
from kernwerk_plugins.linalg import gaussian_block, gaussian_factor, kernel_block

# Each iteration factors a Gram matrix in cubic time.
_MAX_JOINT_ROWS = 1000
# A coarse grid of factors on the bandwidths, and of ridge penalties per row, for standardised series.
_WIDTHS, _RIDGES = (0.5, 1.0), (1e-5, 1e-4, 1e-3)
# A fixed, heuristic number of updates of w. Ranking the causes needs no convergence.
_JOINT_ITERATIONS = 8
# The settings are chosen on only this many effects, to save time.
_PILOTS = 3
# The product of two entries then stays a normal float64, on which arithmetic is fast.
_LOWEST_EXPONENT = -430.0
# The step of a finite difference, for a kernel that has no gradient.
_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True)
class JointSettings:
    lags: int
    width: float
    ridge: float


@dataclass(frozen=True)
class JointFit:
    #: Held-out squared errors and residuals, by row. All are on the CPU.
    errors: Tensor
    residuals: Tensor
    #: For each cause, how much the prediction moves with it, in units of the noise.
    scores: Tensor


def fit_joint(
    design: Design, kernels: Sequence[Kernel], effects: list[int], progress: Callable[[str], None]
) -> tuple[dict[int, JointFit], JointSettings]:
    """The settings are chosen on a few of the effects and one fold, and then serve them all."""
    pilots = effects[:: math.ceil(len(effects) / _PILOTS)]
    train, test = _subsample(design.trains[-1]), _subsample(design.tests[-1])
    # A linear kernel has no interactions to add, so it serves only where it is the only one.
    kernels = [kernel for kernel in kernels if not isinstance(kernel, Linear)] or kernels

    def pilot_loss(settings: JointSettings) -> float:
        loss = 0.0
        for effect in pilots:
            rows = _effect_rows(design, effect, settings.lags)
            unexplained = _fit_kernel_ridge(_JointKernel(kernels, rows.x), rows[train], settings)[0]
            loss += unexplained(rows[test]).square().mean().clamp_min(1e-12).log().item()
        return loss

    def best(candidates: list[JointSettings]) -> JointSettings:
        losses = design.ranks.map(pilot_loss, candidates)
        return candidates[losses.index(min(losses))]

    progress("choosing the joint kernel's settings")
    settings = best([JointSettings(1, width, ridge) for width, ridge in product(_WIDTHS, _RIDGES)])
    if design.lags > 1:
        settings = best([JointSettings(k, settings.width, settings.ridge) for k in {1, 2, design.lags}])

    def fit(effect: int) -> JointFit:
        progress(f"joint kernel for node {effect + 1}")
        rows = _effect_rows(design, effect, settings.lags)
        kernel, residuals = _JointKernel(kernels, rows.x), torch.zeros_like(rows.y)
        for trains, tests in zip(map(_subsample, design.trains), design.tests, strict=True):
            residuals[tests] = _fit_kernel_ridge(kernel, rows[trains], settings)[0](rows[tests])
        slopes = _fit_kernel_ridge(kernel, rows[_subsample(torch.ones_like(design.trains[0]))], settings)[1]
        errors = residuals.square().sum(1)
        squares = slopes.new_zeros(design.nodes).index_add_(0, rows.cause, slopes.square())
        squares[effect] = 0
        scores = squares / errors.mean().clamp_min(1e-6)
        return JointFit(errors.cpu(), residuals.cpu(), scores.sqrt().cpu())

    return dict(zip(effects, design.ranks.map(fit, effects), strict=True)), settings


@dataclass(frozen=True)
class _Rows:
    """One effect's regression. The controls are a linear part of it, as projecting them out would bend x."""

    #: The standardised past of the possible causes, and each column's node.
    x: Tensor
    cause: Tensor
    controls: Tensor
    y: Tensor

    def __getitem__(self, rows: Tensor) -> "_Rows":
        return _Rows(self.x[rows], self.cause, self.controls[rows], self.y[rows])


def _effect_rows(design: Design, effect: int, lags: int) -> _Rows:
    values, is_own = design.series.values, design.effect == effect
    is_cause = (design.has_features | is_own) & design.allowed[design.effect, effect]
    past = torch.cat([values[design.rows - lag][:, is_cause] for lag in range(1, lags + 1)], 1)
    controls, cause = design.controls.basis * len(past) ** 0.5, design.effect[is_cause].repeat(lags)
    return _Rows(past / past.std(0).clamp_min(1e-6), cause, controls, values[design.rows][:, is_own])


def _subsample(mask: Tensor) -> Tensor:
    rows = mask.nonzero()[:, 0]
    places = torch.linspace(0, len(rows) - 1, _MAX_JOINT_ROWS, device=mask.device).long()
    return rows if len(rows) <= _MAX_JOINT_ROWS else rows[places]


class _JointKernel:
    """The mean of the kernels, fitted to the inputs at equal weights."""

    def __init__(self, kernels: Sequence[Kernel], x: Tensor) -> None:
        sample = x[:: math.ceil(len(x) / 128)] / x.shape[1] ** 0.5
        try:
            self._kernels = [deepcopy(kernel).to(x).fit(sample) for kernel in kernels]
            self._sigma = self._kernels[0].gaussian_bandwidth() if len(kernels) == 1 else None
            self(sample, sample)
        except (RuntimeError, ValueError, IndexError) as error:
            raise KernwerkError(
                f"The joint form gives the kernels {x.shape[1]} columns, and one fails on them: {error}"
            ) from error

    def __call__(self, x: Tensor, z: Tensor) -> Tensor:
        if self._sigma:
            return gaussian_block(
                gaussian_factor(x, self._sigma, True), gaussian_factor(z, self._sigma), _LOWEST_EXPONENT
            )
        return torch.stack([kernel_block(each, x, z, type(each).__name__) for each in self._kernels]).mean(0)

    def slopes(self, x: Tensor, gram: Tensor, coefficients: Tensor) -> Tensor:
        """(rows, outputs, columns): the gradient of the prediction at its own rows."""
        if self._sigma:
            moved = (gram @ (coefficients[:, :, None] * x[:, None]).flatten(1)).unflatten(1, (-1, x.shape[1]))
            return (moved - (gram @ coefficients)[:, :, None] * x[:, None]) / self._sigma**2
        with torch.inference_mode(False), torch.enable_grad():
            at, fixed, coefficients = x.clone().requires_grad_(), x.clone(), coefficients.clone()
            blocks = torch.stack([each(at, fixed) for each in self._kernels]).mean(0)
            if blocks.requires_grad:
                totals = [(blocks @ own).sum() for own in coefficients.T]
                parts = [torch.autograd.grad(total, at, retain_graph=True)[0] for total in totals]
                return torch.stack(parts, 1).nan_to_num()
        steps = _DIFFERENCE_STEP * torch.eye(x.shape[1]).to(x)
        return torch.stack([(self(x + s, x) - self(x - s, x)) @ coefficients for s in steps], 2) / (
            2 * _DIFFERENCE_STEP
        )


def _fit_kernel_ridge(
    kernel: _JointKernel, rows: _Rows, settings: JointSettings
) -> tuple[Callable[[_Rows], Tensor], Tensor]:
    """What gives the residuals of other rows, and the root mean square of the fit's slope in each column.

    Each wⱼ is set in proportion to that slope. The slope has wⱼ as a factor, so this is multiplicative,
    like the update of kernel weights, and drives irrelevant columns to 0.
    """
    x, y, mean, slopes = rows.x, rows.y, rows.y.mean(0), rows.x.new_ones(rows.x.shape[1])
    for _ in range(_JOINT_ITERATIONS):
        scales = ((slopes + 1e-12) / (slopes + 1e-12).sum()).sqrt() / settings.width
        scaled = x * scales
        gram = kernel(scaled, scaled)
        system = torch.addmm(gram, rows.controls, rows.controls.T)
        system.diagonal().add_(settings.ridge * gram.trace().clamp_min(1e-6))
        coefficients = torch.cholesky_solve(y - mean, torch.linalg.cholesky_ex(system).L)
        slopes = kernel.slopes(scaled, gram, coefficients).square().sum(1).mean(0).sqrt() * scales

    def unexplained(new: _Rows) -> Tensor:
        fitted = torch.cat(
            [kernel(part, scaled) @ coefficients for part in (new.x * scales).split(_MAX_JOINT_ROWS)]
        )
        return new.y - mean - fitted - new.controls @ (rows.controls.T @ coefficients)

    return unexplained, slopes
