"""Chooses λ by cross-validation: the folds, and a path of λ on which each fit starts from the last."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError, Split
from kernwerk_plugins.linalg import centred_eigenpairs, symmetric_product
from kernwerk_plugins.matrix_kernel._blocks import RidgeStep, significant_eigenpairs
from kernwerk_plugins.matrix_kernel._descent import Descent, Iterate, SolverOptions
from kernwerk_plugins.matrix_kernel._grams import AnyGramStack, GramStack, ProjectedTargets
from kernwerk_plugins.matrix_kernel._problem import RowWeights, TrainingData

# scikit-learn's convention.
_FOLDS = 5
# The choice of λ hardly changes beyond this many held-out rows, so further folds are left out.
_MAX_HELD_OUT_ROWS = 1000
# Large folds are thinned to so many rows in all, whose features and residuals are kept in memory.
MAX_JUDGED_ROWS = 5000
# With fewer, a learned output kernel would flatter the leave-one-out error.
_ROWS_PER_OUTPUT = 4
_WHAT_CV_IS = "cv must be a number of folds, a scikit-learn splitter, or (train, test) pairs of row numbers"

# The held-out error converges long before the gaps close, so these limits are much looser than a final fit's.
_FOLD_TOL, _FOLD_MAX_ITER = 1e-2, 30
# In an average, λ need be less exact. Each fit on the path goes on from the last, so their steps add up.
_HINTED_MAX_ITER = 7
# A fit also ends when a step gains less than this, unless a larger gap shows that a kernel is just entering.
_PLATEAU_GAIN, _PLATEAU_GAP = 3e-3, 0.05
# The closed forms cannot revive a zero weight or direction, so a warm start mixes in some of the cold one.
_COLD_START_MIX = 0.01
# A smaller stack is no quicker in float32.
_MIN_ENTRIES_FOR_FLOAT32 = 100_000

# Two values of λ a decade. A parabola then interpolates between them.
_LAM_RATIO = 10**0.5
# The end of the path, relative to `lam_scale`. Below it the ridge term nears the dtype's rounding error.
_MIN_RELATIVE_LAM = {torch.float32: 1e-6, torch.float64: 1e-10}
# Down to this multiple of `lam_scale`, float32 gives the held-out error to a few digits.
_MIN_FLOAT32_LAM = 3e-5
# Heuristic error ratios that end the path: a small rise after a deep fall, any clear rise, or no gain once
# λ is small relative to `lam_scale`.
_SMALL_RISE, _DEEP_FALL, _CLEAR_RISE, _NO_GAIN, _SMALL_LAM = 1.02, 0.7, 1.05, 0.998, 0.01
# In an average, the path also ends at the first step whose error is above this share of the one before.
_STALLED = 0.995
# A fit whose error is so many times the best other's will get little share, and stalls from this share on.
_BEHIND, _STALLED_BEHIND = 1.25, 0.95
# Times the unexplained share over √rows. In simulations, the best λ lay one to three steps below.
_HINTED_START = 4.0
# In an average, the path takes only enough folds to hold out so many targets. The others get its best λ.
_PATH_VALUES = 5000
# In an average, other fits make up for so much more error, and a larger λ leaves fewer idle kernels a weight.
_SPARSITY_ALLOWANCE = 0.01

# The precision of a kernel's log weight, so that a kernel that is dying away costs less than a regressor.
_PRIOR_PRECISION = 1e-3
# Bounds the work of leaving one out. The kernels of least weight are the ones left out.
_MAX_LEVERAGE_KERNELS = 256
# With fewer features than this share of the rows, their moments are quicker to decompose than the kernel.
_THIN_SHARE = 0.75
# The least factor on 1 − leverage at fixed η. Below it, the first order is no guide.
_MIN_CORRECTION = 0.1

#: The kernel weights η and the output kernel L.
StartingPoint = tuple[Tensor, Tensor]


# Which rows are held out.


@dataclass(frozen=True)
class Validation:
    """The held-out rows on which all parts of a fit are judged."""

    #: (train, test) rows.
    pairs: list[tuple[Tensor, Tensor]]
    #: Whether block descent may leave out each row in turn, in place of the folds.
    leaves_one_out: bool
    #: Whether the user chose them, so that leaving out single rows may leak.
    is_given: bool
    #: For each row, its first duplicate, and the weight of all its duplicates over its own.
    originals: Tensor
    copies: Tensor
    #: Whether rows depend on each other, so that a metric could learn the held-out blocks by heart.
    has_blocks: bool

    @cached_property
    def rows(self) -> Tensor:
        """In the order of the folds. A row that several hold out comes as often."""
        return torch.cat([test for _, test in self.pairs])


def make_validation(cv: Any, data: TrainingData, y: Tensor, may_leave_one_out: bool) -> Validation:
    """y has the targets that are fitted."""
    if len(y) < 2:
        raise KernwerkError("lam cannot be chosen from 1 sample. Give more rows, or a number for lam.")
    originals = torch.from_numpy(_first_duplicates(data.x, data.y)).to(y.device)
    weights = RowWeights.from_given(data.weights, y.double()).values[:, 0]
    copies = torch.zeros_like(weights).index_add_(0, originals, weights)[originals] / weights
    is_cheap = _ROWS_PER_OUTPUT * y.shape[1] <= len(y) <= _MAX_HELD_OUT_ROWS and not y.isnan().any()
    pairs = split_rows(cv, data.x, data.y, data.labels, data.cv_groups, data.seed, originals.cpu().numpy())
    step = math.ceil(sum(len(test) for _, test in pairs) / MAX_JUDGED_ROWS)
    pairs = [(train, test[::step]) for train, test in pairs]
    is_given = cv is not None or data.cv_groups is not None
    leaves_one_out = may_leave_one_out and is_cheap and not is_given
    return Validation(pairs, leaves_one_out, is_given, originals, copies, data.dependence is not None)


def split_rows(
    cv: Any, x: Tensor, y: Tensor, labels: Any, groups: Any, seed: int, originals: np.ndarray | None = None
) -> list[tuple[Tensor, Tensor]]:
    """Return (train, test) row indices. The default folds are stratified by `labels`, if those are given."""
    is_count = cv is None or isinstance(cv, Integral)
    if is_count and groups is None:
        originals = _first_duplicates(x, y) if originals is None else originals
        pairs = _shuffle_into_folds(cv, originals, labels, seed)
    else:
        splitter = _group_folds(cv, groups, len(y)) if is_count else cv
        pairs = _apply_splitter(splitter, y.cpu().numpy() if labels is None else labels, groups)
    if not pairs or not all(rows.ndim == 1 and len(rows) for pair in pairs for rows in pair):
        raise KernwerkError(f"{_WHAT_CV_IS}, with rows on both sides.")
    return [(torch.tensor(a, device=y.device), torch.tensor(b, device=y.device)) for a, b in pairs]


def _shuffle_into_folds(
    count: int | None, originals: np.ndarray, labels: Any, seed: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Duplicates stay in one fold. Without a `count`, only as many folds are used as the choice needs."""
    order = np.random.default_rng(seed).permutation(np.unique(originals))
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    folds = min(len(order), int(count or _FOLDS))
    used = folds if count else min(folds, math.ceil(_MAX_HELD_OUT_ROWS * folds / len(originals)))
    tests = [np.isin(originals, order[k::folds]) for k in range(used)]
    return [(np.flatnonzero(~test), np.flatnonzero(test)) for test in tests]


def _apply_splitter(cv: Any, y: np.ndarray, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    from sklearn.model_selection import check_cv

    rows = np.arange(len(y))
    try:
        pairs = check_cv(cv).split(rows[:, None], y, groups)
        return [(rows[np.asarray(train)], rows[np.asarray(test)]) for train, test in pairs]
    except (IndexError, TypeError, ValueError) as error:
        raise KernwerkError(f"{_WHAT_CV_IS}. It failed with: {error}") from error


def _group_folds(count: int | None, groups: Any, rows: int) -> Any:
    from sklearn.model_selection import GroupKFold

    if np.shape(groups) != (rows,):
        raise KernwerkError(f"cv_groups has shape {np.shape(groups)}, but there are {rows} rows.")
    distinct = len(np.unique(groups))
    if distinct < 2:
        raise KernwerkError("All rows are in one group, so none can be held out. Give no groups.")
    return GroupKFold(min(distinct, int(count or _FOLDS)))


def _first_duplicates(x: Tensor, y: Tensor) -> np.ndarray:
    """For each row, the index of its first duplicate. Duplicates across folds would reward overfitting."""
    inputs = x if x.ndim == 2 else x[:, :, :: max(1, len(y) // 16)].transpose(0, 1).flatten(1)
    rows = torch.cat([inputs.double(), y.double().nan_to_num()], 1).cpu().numpy()
    records = np.ascontiguousarray(rows + 0.0).view(f"V{rows[0].nbytes}")  # Adding 0 turns −0 into 0.
    _, first, kind = np.unique(records, return_index=True, return_inverse=True)
    # With so few different rows the data is discrete, and equal rows are separate observations.
    return first[kind.ravel()] if len(first) >= max(2 * _FOLDS, len(y) / 10) else np.arange(len(y))


def block_folds(rows: Split) -> np.ndarray | None:
    """Each row's fold, to pass as its group; or None if the rows are independent."""
    folds = None if rows.blocks is None else rows.folds(_FOLDS).cpu().numpy()
    return folds if folds is not None and folds.any() else None


def drop_rows(cv: Any, data: TrainingData, is_dropped: Tensor) -> tuple[Any, TrainingData]:
    """The folds and the data, less some rows. x must hold columns."""
    kept = (~is_dropped).numpy()
    if not (cv is None or isinstance(cv, Integral | str)):
        places = torch.from_numpy(kept.cumsum() - 1)
        pairs = split_rows(cv, data.x, data.y, data.labels, data.cv_groups, data.seed)
        cv = [[places[rows[~is_dropped[rows]]].numpy() for rows in pair] for pair in pairs]
        cv = [(train, test) for train, test in cv if len(train) and len(test)]
    labels, groups = (None if v is None else np.asarray(v)[kept] for v in (data.labels, data.cv_groups))
    weights, numbers, unscaled_y = (
        None if v is None else v[kept] for v in (data.weights, data.row_numbers, data.unscaled_y)
    )
    if data.dependence is not None:
        data = replace(data, dependence=replace(data.dependence, blocks=data.dependence.blocks[kept]))
    data = replace(data, x=data.x[kept], y=data.y[kept], labels=labels, cv_groups=groups)
    return cv, replace(data, weights=weights, row_numbers=numbers, unscaled_y=unscaled_y)


# The path of λ.


class FoldProblem(NamedTuple):
    stack: AnyGramStack
    targets: ProjectedTargets
    #: Weighted, from the fit at some λ and this problem's stack and targets, which may be in float32.
    held_out_residuals: Callable[[Iterate, float, AnyGramStack, Tensor], Tensor]


class PathHint(NamedTuple):
    """What the other fits of an average have shown."""

    #: The share of the targets' variance that they leave, and their mean squared error.
    unexplained: float
    error: float
    #: Where the path starts, relative to `lam_scale`·√outputs. If that is too low, it turns round.
    first: float

    @classmethod
    def of(cls, unexplained: float, variance: float, rows: int) -> "PathHint":
        unexplained = max(unexplained, 1e-3)
        return cls(unexplained, unexplained * variance, unexplained * min(_HINTED_START / rows**0.5, 0.5))


@dataclass(frozen=True)
class PenaltyChoice:
    lam: float
    start: StartingPoint
    #: Each λ that was tried, with its held-out squared error.
    path: list[tuple[float, float]]
    #: The least error on the first fold alone.
    first_error: float
    #: Of all folds, at the best λ on the path.
    residuals: Tensor

    @property
    def error(self) -> float:
        return min(error for _, error in self.path)


def choose_penalty(
    folds: Sequence[Callable[[], FoldProblem]],
    options: SolverOptions,
    cold: StartingPoint,
    given: list[float] | None,
    lam_scale: float,
    max_bytes: float,
    hint: PathHint | None,
) -> PenaltyChoice:
    """Choose the best of the `given` values, or follow a path until the error stops falling.

    `lam_scale` is the λ at which the ridge term equals the trace of K⊗L over the number of outputs. The folds
    are cached from one λ to the next if they fit in `max_bytes`. With a `hint`, the path starts near its best
    λ, ends at the first step without a gain, and is followed on only as many folds as it needs.
    """
    fold_paths = [_FoldPath(make, options, cold, max_bytes / len(folds)) for make in folds]
    path: list[tuple[float, float]] = []
    best_start, first_error = cold, math.inf
    steps = _HINTED_MAX_ITER if hint and not given else _FOLD_MAX_ITER
    for lam in sorted(set(given), reverse=True) if given else _penalties(lam_scale, cold[1], hint, path):
        use_float32 = lam >= _MIN_FLOAT32_LAM * lam_scale and _suits_float32(lam_scale)
        residuals = []
        for fold_path in fold_paths:
            residuals.append(fold_path.residuals(lam, use_float32, steps))
            if hint and not given and sum(map(torch.numel, residuals)) >= _PATH_VALUES:
                break
        fold_paths = fold_paths[: len(residuals)]
        path.append((lam, _mean_square(torch.cat(residuals))))
        first_error = min(first_error, _mean_square(residuals[0]))
        if path[-1][1] <= min(error for _, error in path):
            best_residuals = torch.cat(residuals)
            starts = zip(*(fold_path.start for fold_path in fold_paths), strict=True)
            weights, output_kernel = (torch.stack(parts).mean(0) for parts in starts)
            best_start = options.penalty.feasible(weights), output_kernel
    path.sort(reverse=True)
    best = min(path, key=itemgetter(1))[0]
    if rest := folds[len(fold_paths) :]:  # A learned L has seen their rows, so it starts afresh.
        found = choose_penalty(rest, options, (best_start[0], cold[1]), [best], lam_scale, 0, None)
        best_residuals = torch.cat([best_residuals, found.residuals])
    allowance = _SPARSITY_ALLOWANCE if hint else 0.0
    lam = best if given else _parabolic_minimum(path, allowance)
    return PenaltyChoice(lam, best_start, path, first_error, best_residuals)


def _mean_square(residuals: Tensor) -> float:
    return residuals.square().nansum().item() / max(int((~residuals.isnan()).sum()), 1)


def _penalties(
    lam_scale: float, output_kernel: Tensor, hint: PathHint | None, path: list[tuple[float, float]]
) -> Iterable[float]:
    """Lower λ while the errors, which the caller adds to `path`, are falling. Raise it if it began too low.

    Without a hint, the first λ shrinks even a dominant direction of L nearly to zero.
    """
    unit = lam_scale * math.sqrt(len(output_kernel))
    first = unit * (hint.first if hint else 10)
    steps = math.floor(math.log(first / lam_scale / _MIN_RELATIVE_LAM[output_kernel.dtype], _LAM_RATIO))
    for step in range(max(steps, 0) + 1):
        yield (lam := first / _LAM_RATIO**step)
        errors = [error for _, error in path]
        if (hint and _has_stalled(errors, hint)) or _has_plateaued(errors, lam / lam_scale):
            break
    while (
        hint
        and (highest := max(path)) == min(path, key=itemgetter(1))
        and highest[0] < unit * hint.unexplained
    ):
        yield highest[0] * _LAM_RATIO


def _has_stalled(errors: list[float], hint: PathHint) -> bool:
    if len(errors) < 3:
        return len(errors) == 2 and errors[1] > errors[0]
    return errors[-1] > errors[-2] * (_STALLED_BEHIND if errors[-1] > _BEHIND * hint.error else _STALLED)


def _has_plateaued(errors: list[float], relative_lam: float) -> bool:
    if len(errors) < 3:
        return False
    # The lowest values cost the most, so one clear rise after a deep fall is enough.
    if errors[-1] > _SMALL_RISE * min(errors) and min(errors) < _DEEP_FALL * errors[0]:
        return True
    before, lately = min(errors[:-2]), min(errors[-2:])
    # At the top of the path the error is flat too, and may wobble before it falls.
    return lately > _CLEAR_RISE * before or (relative_lam < _SMALL_LAM and lately > _NO_GAIN * before)


def _parabolic_minimum(path: list[tuple[float, float]], allowance: float) -> float:
    """The lowest point of the parabola, in log λ, through the best grid point and its neighbours.

    With an `allowance`, λ rises by up to half a step, until the error is that share higher.
    """
    index = min(range(len(path)), key=lambda i: path[i][1])
    if index in (0, len(path) - 1):
        return path[index][0]
    above, middle, below = (error for _, error in path[index - 1 : index + 2])
    curvature = (above - 2 * middle + below) / 2 or 1
    rise = min(math.sqrt(allowance * middle / abs(curvature)), 0.5)
    return path[index][0] * _LAM_RATIO ** ((below - above) / (4 * curvature) + rise)


class _FoldPath:
    """Fits one fold along a sequence of λ, with warm starts and loose tolerances."""

    def __init__(
        self, make: Callable[[], FoldProblem], options: SolverOptions, cold: StartingPoint, max_bytes: float
    ) -> None:
        """Only kernels with a weight in `cold` take part. Up to `max_bytes` are cached between fits."""
        self._make, self._options, self._cold_start, self._max_bytes = make, options, cold, max_bytes
        self.start = cold
        self._coefficients: Tensor | None = None
        self._cached: tuple[bool, FoldProblem, RidgeStep] | None = None

    def residuals(self, lam: float, use_float32: bool, steps: int) -> Tensor:
        """Fit at this λ in at most so many steps, and return the held-out residuals."""
        fold, ridge = self._prepare(use_float32)
        like, dtype = fold.targets.values, self._cold_start[0].dtype
        weights, output_kernel = (part.to(like) for part in self.start)
        descent = Descent(fold.stack, fold.targets, self._options, lam, _FOLD_TOL, (weights, output_kernel))
        descent.warm_start(ridge, self._coefficients)
        iterate = _run_to_plateau(descent, steps)
        self._coefficients = iterate.coefficients
        weights, output_kernel = iterate.weights.to(dtype), iterate.output_kernel.to(dtype)
        self.start = (
            self._options.penalty.feasible(torch.lerp(weights, self._cold_start[0], _COLD_START_MIX)),
            torch.lerp(output_kernel, self._cold_start[1], _COLD_START_MIX),
        )
        return fold.held_out_residuals(iterate, lam, fold.stack, fold.targets.values).double()

    def _prepare(self, use_float32: bool) -> tuple[FoldProblem, RidgeStep]:
        if self._cached is not None and self._cached[0] == use_float32:
            return self._cached[1:]
        self._cached, fold = None, self._make()
        stack, targets = fold.stack.restrict(self._cold_start[0] > 0), fold.targets
        entries = stack.dense.numel() + stack.factors.numel() if isinstance(stack, GramStack) else 0
        if use_float32 and entries >= _MIN_ENTRIES_FOR_FLOAT32 and _suits_float32(targets.values.norm()):
            assert isinstance(stack, GramStack)
            observed = None if targets.observed is None else targets.observed.float()
            stack = stack.to_float32(targets.intercept)
            targets = replace(targets, values=targets.values.float(), observed=observed)
        fold = fold._replace(stack=stack, targets=targets)
        ridge = RidgeStep(stack, targets, self._options.ridge_step)
        if (entries + ridge.max_entries) * targets.values.itemsize <= self._max_bytes:
            self._cached = use_float32, fold, ridge
        return fold, ridge


def _suits_float32(size: float | Tensor) -> bool:
    """Whether low powers of this magnitude stay well within the range of float32."""
    return bool(1e-5 < size < 1e5)


def _run_to_plateau(descent: Descent, steps: int) -> Iterate:
    iterate = descent.step()
    for _ in range(steps - 1):
        if descent.converged:
            break
        last, iterate = iterate, descent.step()
        gain = abs(last.objective - iterate.objective)
        if gain < _PLATEAU_GAIN * iterate.scale and iterate.gap < _PLATEAU_GAP:
            break
    return iterate


# Leaving out each row in turn, in place of folds.


def leave_one_out_problem(
    stack: AnyGramStack, targets: ProjectedTargets, roots: Tensor, copies: Tensor, learns_weights: bool
) -> Callable[[], FoldProblem]:
    """One problem with all rows, which stands in for the folds."""

    def residuals(iterate: Iterate, lam: float, stack: AnyGramStack, y: Tensor) -> Tensor:
        return leave_one_out_residuals(stack, y, iterate, lam * len(y), roots, copies, learns_weights)

    return lambda: FoldProblem(stack, targets, residuals)


def leave_one_out_residuals(
    stack: AnyGramStack,
    y: Tensor,
    iterate: Iterate,
    ridge: float,
    roots: Tensor,
    copies: Tensor,
    learns_weights: bool,
) -> Tensor:
    """Block descent's (rows, outputs) leave-one-out residuals, from one fit with an intercept to all rows.

    With η and L fixed they are exact. But a learned η has seen the row too. To first order, its response to
    the targets is that of further regressors, one for each kernel in use, so these are added to the leverage.
    """
    weights, unit = iterate.weights, (roots / roots.norm()).to(y)
    gram = stack.combine(weights)
    is_thin = gram.rank_bound < _THIN_SHARE * len(y)
    if is_thin:
        factor = gram.factor - gram.factor @ unit @ unit.T
        values, vectors = significant_eigenpairs(symmetric_product(factor, factor.T))
        vectors = factor.T @ (vectors / values.sqrt())
    else:
        values, vectors = centred_eigenpairs(gram.matrix(), unit)
    gains, axes = torch.linalg.eigh(iterate.output_kernel)
    inverses = 1 / (values[:, None] * gains.clamp_min(0) + ridge)
    # Where the eigenvectors do not reach, the kernel is 0.
    y, outside = y @ axes, is_thin / ridge
    coefficients = outside * y + vectors @ (vectors.T @ y * (inverses - outside))
    precisions = outside * (1 - unit.square()) + vectors.square() @ (inverses - outside)
    copies = copies[:, None].to(y)
    one_minus_leverage = (ridge * precisions - (copies - 1) * (1 - ridge * precisions)).clamp_min(1e-12)
    residuals = ridge * coefficients / one_minus_leverage
    count = min(int(weights.count_nonzero()), _MAX_LEVERAGE_KERNELS)
    if learns_weights and count > 1:
        shares, kept = weights.topk(count)
        parts = stack.images(coefficients * gains, kept) * shares[:, None, None]
        # Weights that all grow alike are a change of λ, which is held.
        parts = parts - (shares / shares.sum())[:, None, None] * parts.sum(0)
        parts = (parts.mT.contiguous() @ vectors).flatten(1)
        solved = parts * inverses.T.flatten()
        prior = _PRIOR_PRECISION * (y * coefficients).mean() + torch.finfo(y.dtype).tiny
        sizes, directions = torch.linalg.eigh(parts @ solved.T)
        whitened = (directions / (sizes.clamp_min(0) + prior).sqrt()).T @ solved
        leverages = (whitened.view(count, len(gains), -1) @ vectors.T).square().sum(0).T
        residuals /= (1 - copies * ridge * leverages / one_minus_leverage).clamp_min(_MIN_CORRECTION)
    return residuals @ axes.T
