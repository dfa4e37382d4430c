"""The sparse model of each effect, in one of two forms.

The additive form is a sparse sum of kernels on each node's past. It is fitted for all effects and folds at
once, and its penalty and sharing are chosen by held-out error. The joint form has the kernels on all
causes at once, k(√w·x, √w·z), with w learned on the simplex.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk import KernwerkError, Ranks
from kernwerk_plugins.granger._design import Design, product
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._significance import EdgeTests
from kernwerk_plugins.kernels import Linear
from kernwerk_plugins.linalg import gaussian_block, gaussian_factor, kernel_block
from kernwerk_plugins.matrix_kernel import BatchedProblem, BatchedSolution, batched_block_descent

# Granger's question is what a cause adds to the effect's own past, so that past is penalised less. The factor
# is a heuristic.
_OWN_PAST_GAIN = 4.0
# The largest score of a cause without weight: small, so that it mostly ranks below those with one.
_INACTIVE_SCORE = 0.01
_TINY, _MIN_SCALE, _MAX_SLOPE = 1e-12, 1e-6, 1.1

# So many causes count as an effect's strongest. HSIC loses power in high dimensions, and so does a trial.
_STRONGEST = 3

# The penalty path, in units of the noise over √rows: ratios of about √2, and coarser at the weak end.
_STRENGTHS = (4.0, 2.8, 2.0, 1.4, 1.0, 0.7, 0.5, 0.25, 0.1)
# Exponents on a cause's relevance: half and full sharing.
_SHARINGS = (0.5, 1.0)
# Warm-started fits on the path only rank the penalties, so they get fewer iterations than the final fit.
_PATH_ITERATIONS, _FINAL_ITERATIONS = 4, 20
# The path ends at a gain below the first, but not above the second strength, where the error is still flat.
_MIN_PATH_GAIN, _FLAT_STRENGTH = 1e-4, 2.5

# The joint form. Each iteration factors a Gram matrix in cubic time.
_MAX_JOINT_ROWS = 1000
# A trial has so many rows and updates of w, and only the likely causes: those that are significant at this
# level after a Bonferroni correction. In simulations it came within 3% of a fit that costs thirty times as
# much.
_TRIAL_ROWS, _TRIAL_ITERATIONS, _LIKELY_LEVEL = 340, 4, 0.05
# The most that its error may be, as a share of the additive model's: if products were found, and if not.
_TRIAL_LIMIT_WITH_PRODUCTS, _TRIAL_LIMIT = 1.05, 0.98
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


@dataclass
class SparseModel:
    """Of all effects, on the CPU."""

    tuned: TunedModel
    forms: list[str]
    #: (causes, effects), as from `_edge_sizes` and `_edge_nearness`.
    sizes: Tensor
    nearness: Tensor
    #: (rows, effects), held out.
    errors: Tensor
    #: (rows, outputs)
    residuals: Tensor
    output_kernels: Tensor
    joint_settings: JointSettings | None = None

    @property
    def leading_causes(self) -> Tensor:
        """(causes, effects): whether a node is the effect itself or one of its strongest causes."""
        strongest = (self.sizes + self.nearness).topk(min(_STRONGEST, len(self.sizes)), 0).indices
        return torch.eye(len(self.sizes), dtype=torch.bool).scatter_(0, strongest, True)


@dataclass(frozen=True)
class TunedModel:
    """A model's best settings, and its held-out squared errors as (rows, effects)."""

    design: Design
    problem: _AdditiveProblem
    strength: float
    errors: Tensor
    loss: float
    #: The fit on the folds at `strength`.
    solution: BatchedSolution
    sharing: float = 0.0
    #: The strength of the unshared fit that the causes' relevance is read from.
    pilot_strength: float = 0.0


def fit_additive(design: Design) -> SparseModel:
    """Tune the penalty and the sharing on the folds, and then fit all rows."""
    tuned = _tune_with_sharing(design)
    problem, gains = _AdditiveProblem(design, torch.ones_like(design.trains[:1])), _plain_gains(design)
    pilot = None
    if tuned.sharing:
        pilot = batched_block_descent(problem, tuned.pilot_strength, gains, 2 * _PATH_ITERATIONS)
        gains = _shared_gains(pilot, design, tuned.sharing)
    solution = batched_block_descent(problem, tuned.strength, gains, _FINAL_ITERATIONS, pilot)
    return SparseModel(
        tuned,
        ["additive" if design.series.is_nonlinear else "linear"] * design.nodes,
        _edge_sizes(solution, design)[0].cpu(),
        _edge_nearness(solution, design)[0].cpu(),
        tuned.errors.cpu().clone(),
        design.gather(problem.unscaled_residuals(solution)[0]).cpu(),
        torch.block_diag(*design.ranks.collect(solution.output_kernels[0].cpu())),
    )


def _tune_with_sharing(design: Design) -> TunedModel:
    """Each fold learns the causes' relevance from its own training rows."""
    best = plain = tune_without_sharing(design)
    for sharing in _SHARINGS if design.nodes > 2 else ():
        gains = _shared_gains(plain.solution, design, sharing)
        found = _tune(design, plain.problem, gains, plain)
        if found.loss >= best.loss:
            break
        best = replace(found, sharing=sharing, pilot_strength=plain.strength)
    return best


def tune_without_sharing(design: Design) -> TunedModel:
    return _tune(design, _AdditiveProblem(design, design.trains), _plain_gains(design))


def _tune(
    design: Design, problem: _AdditiveProblem, gains: Tensor, near: TunedModel | None = None
) -> TunedModel:
    """The path starts at the top, or from a model that is `near`, one step above its strength."""
    solution, start, best = None, 0, None
    if near is not None:
        solution, start = near.solution, max(_STRENGTHS.index(near.strength) - 1, 0)
    for strength in _STRENGTHS[start:]:
        iterations = _PATH_ITERATIONS if solution else 2 * _PATH_ITERATIONS
        solution = batched_block_descent(problem, strength, gains, iterations, solution)
        errors = problem.held_out_errors(solution)
        tuned = TunedModel(design, problem, strength, errors, mean_log_error(errors, design.ranks), solution)
        if best is not None and tuned.loss > best.loss - _MIN_PATH_GAIN and strength < _FLAT_STRENGTH:
            break
        if best is None or tuned.loss < best.loss:
            best = tuned
    assert best is not None
    return best


class _AdditiveProblem(BatchedProblem):
    """A task for each of this rank's effects: what its own last value leaves to be explained.

    That value is not penalised, or a slow series would be modelled worse than by "same as last time".
    """

    def __init__(self, design: Design, folds: Tensor) -> None:
        own, self._design = design.local, design
        targets, rest = _innovations(design, folds), _innovations(design, torch.ones_like(folds[:1]))[0]
        variances = own.by_effect(rest.square().mean(0)) / own.by_effect(torch.ones_like(rest[0]))
        self._scales = variances.sqrt().clamp_min(_MIN_SCALE)[own.effect]
        super().__init__(
            own.x,
            targets / self._scales,
            own.block,
            own.effect,
            folds,
            len(own.cause),
            design.series.learn_outputs,
        )

    def unscaled_residuals(self, solution: BatchedSolution) -> Tensor:
        """(folds, rows, outputs), in the units of y."""
        return self.residuals(solution.coefficients) * self._scales

    def held_out_errors(self, solution: BatchedSolution) -> Tensor:
        """(rows, all effects): each row's squared error in the fold that holds it out."""
        residuals = self.held_out_residuals(solution.coefficients, self._design.fold_sizes)
        return squared_errors(self._design, residuals * self._scales)


def _innovations(design: Design, folds: Tensor) -> Tensor:
    """(folds, rows, this rank's outputs): y less its regression on its own last value in each fold."""
    y, last = design.local.y, design.last
    shares = folds.double() / folds.sum(1, keepdim=True)
    means = shares @ last
    variances = shares @ last.square() - means.square()
    slopes = (shares @ (last * y) - means * (shares @ y)) / (variances + _TINY)
    # A series that barely moves in one fold's rows could get any slope there.
    return y - slopes.clamp(-_MAX_SLOPE, _MAX_SLOPE)[:, None] * last


def _plain_gains(design: Design) -> Tensor:
    """(blocks, this rank's effects): what each block's penalty is divided by."""
    return torch.where(design.is_own, _OWN_PAST_GAIN, design.local.allowed.double())[design.cause]


def _shared_gains(solution: BatchedSolution, design: Design, sharing: float) -> Tensor:
    """Gains that favour the causes which matter to many effects, as hubs do."""
    scores = _edge_sizes(solution, design) + _INACTIVE_SCORE * _edge_nearness(solution, design)
    relevance = scores.norm(dim=2, keepdim=True)
    relevance = (1 + relevance / relevance.mean(1, keepdim=True).clamp_min(_TINY)) / 2
    plain = _plain_gains(design)
    return torch.where(plain == 1, relevance[:, design.cause] ** sharing, plain)


def _edge_sizes(solution: BatchedSolution, design: Design) -> Tensor:
    """(folds, causes, all effects): the summed weights, in units of the effect's noise."""
    weights = solution.weights * (solution.violations > 1) / solution.noise
    sizes = weights.new_zeros(len(weights), design.nodes, weights.shape[2]).index_add_(
        1, design.cause, weights
    )
    return design.gather(sizes * ~design.is_own)


def _edge_nearness(solution: BatchedSolution, design: Design) -> Tensor:
    """(folds, causes, all effects): how near each cause comes to having a weight, from 0 to 1."""
    violations = solution.violations.clamp_max(1)
    nearness = violations.new_zeros(len(violations), design.nodes, violations.shape[2])
    nearness.scatter_reduce_(1, design.cause[None, :, None].expand_as(violations), violations, "amax")
    return design.gather(nearness * ~design.is_own)


def own_past_errors(tuned: TunedModel) -> Tensor:
    """Of each node's additive model on its own past, or of "same as last time" where that does better."""
    design, gains = tuned.design, _plain_gains(tuned.design)
    errors = _tune(design, tuned.problem, gains * (gains > 1), tuned).errors
    unchanged = _persistence_errors(design)
    return torch.where(unchanged.mean(0) < errors.mean(0), unchanged, errors)


def fall_back(model: SparseModel, own_past: Tensor) -> None:
    """A model that does worse than "same as last time" gives way to the node's own past."""
    unchanged = _persistence_errors(model.tuned.design).cpu()
    for i in (model.errors.mean(0) > unchanged.mean(0) + 1e-12).nonzero()[:, 0].tolist():
        model.forms[i], model.errors[:, i] = "own past", own_past[:, i]


def _persistence_errors(design: Design) -> Tensor:
    """(rows, all effects), of "same as last time"."""
    return squared_errors(design, design.local.y - design.last)


def squared_errors(design: Design, residuals: Tensor) -> Tensor:
    """(rows, all effects), from this rank's held-out residuals."""
    return design.gather(design.local.by_effect(residuals.square())) * design.controls.optimism


def mean_log_error(errors: Tensor, ranks: Ranks) -> float:
    """The mean log error over the nodes, so that each counts equally, however predictable it is."""
    return ranks.on_first(lambda: errors.mean(0).clamp_min(1e-9).log().mean().item())


def clearly_better(errors: Tensor, simpler: Tensor) -> bool:
    """Whether the gain exceeds its standard error, taken over blocks of rows to allow for autocorrelation."""
    gains = ((simpler - errors) / simpler.mean(0).clamp_min(1e-9)).mean(1)
    block_means = torch.stack([part.mean() for part in gains.tensor_split(min(20, len(gains)))])
    return bool(block_means.mean() > block_means.std() / len(block_means) ** 0.5)


def try_joint(
    model: SparseModel, effects: list[int], tests: EdgeTests, is_forced: bool, messages: Messages
) -> list[int]:
    """Give these effects the joint form where it predicts better. Return those that got it."""
    design = model.tuned.design
    try:
        messages.progress("choosing the joint kernel's settings")
        if not is_forced and design.trains[-1].sum() > 1.5 * _TRIAL_ROWS:
            effects = _passing_a_trial(model, effects, tests)
        if not effects:
            return []
        settings = _choose_joint_settings(design, effects, _JOINT_ITERATIONS)

        def fit(effect: int) -> _JointFit | None:
            messages.progress(f"joint kernel for node {effect + 1}")
            limit = math.inf if is_forced else model.errors[:, effect].sum().item()
            return _fit_joint(design, effect, settings, limit)

        fits = {i: found for i, found in zip(effects, design.ranks.map(fit, effects), strict=True) if found}
    except KernwerkError as error:
        messages.warn(f"The joint form was left out. {error}")
        return []
    for i, found in fits.items():
        model.forms[i], model.errors[:, i], model.sizes[:, i] = "joint", found.errors, found.scores
        model.residuals[:, design.effect.cpu() == i], model.joint_settings = found.residuals, settings
    return [*fits]


def _passing_a_trial(model: SparseModel, effects: list[int], tests: EdgeTests) -> list[int]:
    """Few rows could not pick the causes out of many, so the trial is told which are likely."""
    design = model.tuned.design
    is_likely = design.ranks.first(model.leading_causes | (tests.p_values * design.nodes <= _LIKELY_LEVEL))
    design = replace(design, allowed=design.allowed & is_likely.to(design.x.device))
    settings = _choose_joint_settings(design, effects, _TRIAL_ITERATIONS)

    def passes(effect: int) -> bool:
        rows = _effect_rows(design, effect, settings.lags)
        fit = partial(_fit_kernel_ridge, _JointKernel(design, rows.x), settings, _TRIAL_ITERATIONS)
        share = _TRIAL_LIMIT_WITH_PRODUCTS if effect in tests.interacting else _TRIAL_LIMIT
        limit = share * model.errors[:, effect].sum().item()
        return _held_out_residuals(design, rows, fit, _TRIAL_ROWS, limit) is not None

    return list(compress(effects, design.ranks.map(passes, effects)))


@dataclass(frozen=True)
class JointSettings:
    #: How many of the design's lags it uses.
    lags: int
    width: float
    ridge: float


@dataclass(frozen=True)
class _JointFit:
    #: Held-out squared errors and residuals, by row. All are on the CPU.
    errors: Tensor
    residuals: Tensor
    #: For each cause, how much the prediction moves with it, in units of the noise.
    scores: Tensor


def _choose_joint_settings(design: Design, effects: list[int], iterations: int) -> JointSettings:
    """They are chosen by small fits of a few of the effects, and then serve them all."""
    pilots = effects[:: math.ceil(len(effects) / _PILOTS)]
    train, test = _subsample(design.trains[-1], _TRIAL_ROWS), _subsample(design.tests[-1], _MAX_JOINT_ROWS)

    def pilot_loss(settings: JointSettings) -> float:
        loss = 0.0
        for effect in pilots:
            rows = _effect_rows(design, effect, settings.lags)
            fit = _fit_kernel_ridge(_JointKernel(design, rows.x), settings, iterations, rows[train])
            loss += fit.unexplained(rows[test]).square().mean().clamp_min(1e-12).log().item()
        return loss

    losses: dict[JointSettings, float] = {}

    def best(candidates: list[JointSettings]) -> JointSettings:
        new = [each for each in candidates if each not in losses]
        losses.update(zip(new, design.ranks.map(pilot_loss, new), strict=True))
        return min(losses, key=losses.__getitem__)

    settings = best([JointSettings(1, width, ridge) for width in _WIDTHS for ridge in _RIDGES])
    return best([replace(settings, lags=count) for count in {min(2, len(design.lags)), len(design.lags)}])


def _fit_joint(design: Design, effect: int, settings: JointSettings, limit: float) -> _JointFit | None:
    """Fit the folds and then all rows, unless the held-out errors sum to the limit or more."""
    rows = _effect_rows(design, effect, settings.lags)
    fit = partial(_fit_kernel_ridge, _JointKernel(design, rows.x), settings, _JOINT_ITERATIONS)
    residuals = _held_out_residuals(design, rows, fit, _MAX_JOINT_ROWS, limit)
    if residuals is None:
        return None
    slopes = fit(rows[_subsample(torch.ones_like(design.trains[0]), _MAX_JOINT_ROWS)]).slopes
    errors = residuals.square().sum(1) * design.controls.optimism
    squares = slopes.new_zeros(design.nodes).index_add_(0, rows.cause, slopes.square())
    squares[effect] = 0
    scores = squares / errors.mean().clamp_min(1e-6)
    return _JointFit(errors.cpu(), residuals.cpu(), scores.sqrt().cpu())


def _held_out_residuals(
    design: Design, rows: _Rows, fit: Callable[[_Rows], _KernelRidge], count: int, limit: float
) -> Tensor | None:
    """Of fits on up to `count` rows of each fold. None as soon as their errors reach the limit."""
    residuals = torch.zeros_like(rows.y)
    for train, test in zip(design.trains, design.tests, strict=True):
        rest = torch.zeros_like(rows.y)
        rest[test] = fit(rows[_subsample(train, count)]).unexplained(rows[test])
        # A control that hardly varies in the training rows, as a shift elsewhere does, gets any coefficient
        # there. So the controls are corrected on all rows, on which the additive model has fitted them too.
        rest = design.controls.project_out(rest)
        residuals[test] = rest[test] - rest[train].mean(0)
        if not residuals.square().sum() * design.controls.optimism < limit:
            return None
    return residuals


@dataclass(frozen=True)
class _Rows:
    """One effect's regression. The controls are a linear part of it, as projecting them out would bend x."""

    #: The standardised past of the possible causes, and each column's node.
    x: Tensor
    cause: Tensor
    controls: Tensor
    y: Tensor

    def __getitem__(self, rows: Tensor) -> _Rows:
        return _Rows(self.x[rows], self.cause, self.controls[rows], self.y[rows])


def _effect_rows(design: Design, effect: int, lags: int) -> _Rows:
    values, is_own = design.series.values, design.effect == effect
    is_cause = (design.has_features | is_own) & design.allowed[design.effect, effect]
    causes, own = values[:, is_cause], values[:, is_own]
    past = torch.cat([causes[design.rows - lag] for lag in design.lags[:lags]], 1)
    # A kernel falls to 0 far from its rows, so a slow series needs its last value as a linear part too.
    controls = torch.cat([design.controls.basis * len(past) ** 0.5, own[design.rows - 1]], 1)
    cause = design.effect[is_cause].repeat(lags)
    return _Rows(past / past.std(0).clamp_min(1e-6), cause, controls, own[design.rows])


def _subsample(mask: Tensor, count: int) -> Tensor:
    rows = mask.nonzero()[:, 0]
    places = torch.linspace(0, len(rows) - 1, count, device=mask.device).long()
    return rows if len(rows) <= count else rows[places]


class _JointKernel:
    """The mean of the kernels, fitted to the inputs at equal weights."""

    def __init__(self, design: Design, x: Tensor) -> None:
        # A linear kernel has no interactions to add, so it serves only where it is the only one.
        given = design.series.kernels
        kernels = [each for each in given if not isinstance(each, Linear)] or given
        sample = x[:: math.ceil(len(x) / 128)] / x.shape[1] ** 0.5
        try:
            with torch.inference_mode(False), torch.no_grad():  # `slopes` differentiates through their state.
                self._kernels = [deepcopy(kernel).to(x).fit(sample.clone()) for kernel in kernels]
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
            moved = product(gram, (coefficients[:, :, None] * x[:, None]).flatten(1))
            fitted = product(gram, coefficients)[:, :, None]
            return (moved.unflatten(1, (-1, x.shape[1])) - fitted * x[:, None]) / self._sigma**2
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


class _KernelRidge(NamedTuple):
    #: Gives the residuals of other rows.
    unexplained: Callable[[_Rows], Tensor]
    #: The root mean square of the fit's slope in each column.
    slopes: Tensor


def _fit_kernel_ridge(
    kernel: _JointKernel, settings: JointSettings, iterations: int, rows: _Rows
) -> _KernelRidge:
    """Each iteration sets wⱼ in proportion to the slope in column j.

    The slope has wⱼ as a factor, so this is multiplicative, like the update of kernel weights, and drives
    irrelevant columns to 0.
    """
    x, y, mean, slopes = rows.x, rows.y, rows.y.mean(0), rows.x.new_ones(rows.x.shape[1])
    linear = rows.controls @ rows.controls.T
    for _ in range(iterations):
        scales = ((slopes + 1e-12) / (slopes + 1e-12).sum()).sqrt() / settings.width
        scaled = x * scales
        gram = kernel(scaled, scaled)
        system = gram + linear
        system.diagonal().add_(settings.ridge * gram.trace().clamp_min(1e-6))
        coefficients = torch.cholesky_solve(y - mean, torch.linalg.cholesky_ex(system.T).L)
        slopes = kernel.slopes(scaled, gram, coefficients).square().sum(1).mean(0).sqrt() * scales

    def unexplained(new: _Rows) -> Tensor:
        parts = (new.x * scales).split(_TRIAL_ROWS)
        fitted = torch.cat([product(kernel(part, scaled), coefficients) for part in parts])
        return new.y - mean - fitted - new.controls @ (rows.controls.T @ coefficients)

    return _KernelRidge(unexplained, slopes)
