"""The candidates that are averaged with block descent's fit: kernel ridge regressions with a learned metric.

Held-out residuals choose the ridges and the shares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from kernwerk.utils import permutation
from kernwerk_plugins.linalg import (
    NystromFeatures,
    RidgeSpectrum,
    kernel_block,
    minimise_on_simplex,
    pivoted_cholesky,
    tile_side,
)
from kernwerk_plugins.matrix_kernel._candidates import Candidate, CodedKernel, CodedRows, from_log
from kernwerk_plugins.matrix_kernel._dictionary import landmark_centroids, twin
from kernwerk_plugins.matrix_kernel._metric import average_metrics, learn_metrics, prepare_metrics
from kernwerk_plugins.matrix_kernel._problem import (
    USE_LOW_RANK,
    FitSettings,
    RowWeights,
    TrainingData,
    require_memory,
    thin,
)
from kernwerk_plugins.matrix_kernel._selection import Validation
from kernwerk_plugins.matrix_kernel._targets import LogTargets, column_medians

# Fewer rows cannot choose among candidates.
_MIN_ROWS = 12
# An eigendecomposition of more rows takes seconds, and one is needed for each candidate.
_MAX_EXACT_ROWS = 2000
# The default number of features, and the fewest that are worth a fit where memory is short.
_DEFAULT_RANK, _LEAST_RANK = 1024, 32
# On more rows, a candidate is first fitted with so many features, and with half as many.
_MIN_PROBED_ROWS, _PROBED_RANK = 1200, 256
# They suffice if the error then falls by less than this, or would trail the best after so many such falls.
_SMALL_GAIN, _FURTHER_FALLS = 0.005, 2
# Twice as many suffice for all but the best candidate, and for that if they gain less than this. On fewer
# rows noise eats up more of the next doubling, so the bar rises in proportion, up to the last factor.
_CLEAR_GAIN, _MANY_ROWS, _MOST_RISE = 0.015, 10_000, 3.5
# A first fall of so many times that bar promises a second above it, which then need not be measured.
_SURE_GAIN = 3
# Of the largest eigenvalue: thirty times float32's rounding, whose effect is then a few percent of the noise.
_FLOAT32_RIDGE = 3.6e-6
# Square arrays at once: Gram matrices under four metrics, two sets of eigenvectors, and LAPACK's own.
_WORKING_MATRICES = 12
# Outputs with different gaps need a decomposition each. All may take the work of so many of 1,000 rows.
_MAX_DECOMPOSITIONS = 50

# Ratios of noise to signal, three to a decade, up to where a fit is the mean.
_LEAST_RIDGE, _MOST_RIDGE_PER_ROW, _RIDGES_PER_DECADE = 1e-5, 30, 3
# With fewer rows for each column, a metric fits the noise of its rows enough to flatter their residuals. With
# more rows in all, each is in few of its blocks.
_ROWS_PER_COLUMN, _MAX_CROSS_FITTED_ROWS, _CROSS_FOLDS = 20, 2000, 3
# The best ridge hardly changes with the rows, so a fold is fitted to no more than these.
_MAX_FOLD_ROWS = 50_000
# Where pivoting stops. Moments are projected after they are summed, which costs its inverse in precision.
_PIVOT_TOLERANCE = 1e-7
# Bounds the features that are held at a time.
_CHUNK_ROWS = 2048
# A metric's blocks hold about so many rows in all.
_MAX_METRIC_ROWS = 10_000

# Over √rows, and as a share of the best error: a penalty that evens out shares which the rows cannot tell
# apart.
_EVENNESS = 2.0
# Axes that are estimated from fewer rows for each output follow the noise.
_ROWS_PER_AXIS = 4
# Up to so many classes, scores are near probabilities, and an average is kept unless it makes clearly more
# mistakes. With more, it must make clearly fewer.
_FEW_CLASSES = 5
# Of an output's variance. A lower noise level would let one output alone decide for all.
_MIN_NOISE = 0.03

#: A candidate with some metric, the rows to fit (None to leave one out), and places among the held-out rows.
_Trial = tuple[Candidate, Tensor | None, Tensor]


def should_average(settings: FitSettings, data: TrainingData, y: Tensor) -> bool:
    """By default, only if the user has said nothing about the form of the model. It must be affordable."""
    is_free = settings.learn_weights and settings._learns_outputs() and settings._given_penalties() is None
    is_usual = is_free and data.is_default and data.standardize
    is_wanted = is_usual if settings.average == "auto" else settings.average
    if not is_wanted or len(y) < _MIN_ROWS:
        return False
    work = (min(len(y), _MAX_EXACT_ROWS) / 1000) ** 3 * max(1, len(y) / 100_000)
    return (len(observed_patterns(y)) - 1) * work <= _MAX_DECOMPOSITIONS


def fit_average(
    settings: FitSettings, data: TrainingData, y: Tensor, validation: Validation, allowed: float
) -> Average:
    """Fit the data's candidates in place to the targets y, in at most `allowed` bytes."""
    rank = _candidate_rank(settings, len(y), data.rank, allowed)
    chooses_rank = data.rank is None and settings.route != "exact" and len(y) > _MIN_PROBED_ROWS
    weights = RowWeights.from_given(data.weights, y)
    is_numeric = data.labels is None and settings.output_coordinates is None
    logs = LogTargets.of(y, weights) if is_numeric else None
    problem = CandidateProblem(
        data.x, y, logs, weights, validation, rank, data.seed, chooses_rank, CodedRows.of(data.x)
    )
    trials = _fit_metrics(data.candidates, problem)
    needs = _choose_ranks(trials, problem)
    residuals = torch.stack([_fit_candidate(each, own, *needs[each]) for each, own in trials.items()])
    if not problem.crosses_metrics:  # In simulations, metrics flattered the rows that they saw by about this.
        residuals[1:] *= 1 + min(data.x.shape[1] / len(y), 1 / _ROWS_PER_COLUMN)
    return Average(data.candidates, problem, residuals)


def _candidate_rank(settings: FitSettings, rows: int, rank: int | None, allowed: float) -> int | None:
    """The number of Nyström features, or None for whole Gram matrices."""
    needed = 8 * _WORKING_MATRICES * rows**2
    if settings.route == "exact":
        require_memory(needed, allowed, f"An exact fit of {rows:,} rows", USE_LOW_RANK)
        return None
    if settings.route == "auto" and rank is None and rows <= _MAX_EXACT_ROWS and needed <= allowed:
        return None
    return rank or max(min(_DEFAULT_RANK, int(allowed / (8 * _WORKING_MATRICES * 4096))), _LEAST_RANK)


@dataclass(frozen=True)
class Average:
    """The candidates' fits, while block descent's is still to come."""

    candidates: Sequence[Candidate]
    problem: CandidateProblem
    #: (candidates, held-out rows, outputs)
    residuals: Tensor

    def noise(self, variances: Tensor) -> Tensor:
        """(outputs,), the standard deviation that the best candidate leaves."""
        weights = self.problem.weights[self.problem.validation.rows]
        errors = torch.stack([weights.mean(each.square()) for each in self.residuals]).amin(0)
        return noise_levels(errors.where(~self.residuals.isnan().all(1).all(0), torch.nan), variances)

    def combine(self, descent: Tensor, classifies: bool, to_outputs: Tensor | None) -> tuple[Tensor, Tensor]:
        """Scale each candidate by its share, given block descent's held-out residuals.

        Return the shares, (1 + candidates, outputs) with block descent's first, and the average's residuals.
        """
        residuals = torch.cat([descent[None], self.residuals])
        roots = self.problem.weights.roots[self.problem.validation.rows]
        shares = choose_shares(residuals * roots, classifies)
        if classifies:  # A lower squared error on one-hot targets need not mean fewer wrong classes.
            gains = self._mistakes(descent) - self._mistakes((residuals * shares[:, None]).sum(0))
            if is_clear_gain(-gains) if descent.shape[1] <= _FEW_CLASSES else not is_clear_gain(gains):
                shares[0], shares[1:] = 1, 0
        for candidate, own in zip(self.candidates, shares[1:], strict=True):
            candidate.scale_outputs(own)
            if not own.any():
                candidate.landmarks, candidate.coefficients = own.new_empty(0), own.new_empty(0)
            elif to_outputs is not None:
                candidate.coefficients = candidate.coefficients @ to_outputs
                candidate.intercept = candidate.intercept @ to_outputs
        return shares, (residuals * shares[:, None]).where(shares[:, None] > 0, 0).sum(0)

    def _mistakes(self, residuals: Tensor) -> Tensor:
        rows = self.problem.validation.rows
        y, weights = self.problem.y[rows], self.problem.weights.values[rows, 0]
        return weights * ((y - residuals).argmax(1) != y.argmax(1))


@dataclass(frozen=True)
class CandidateProblem:
    x: Tensor
    #: It may hold NaN.
    y: Tensor
    #: If some outputs have a long upper tail.
    logs: LogTargets | None
    weights: RowWeights
    validation: Validation
    #: The number of Nyström features, or None for whole Gram matrices.
    rank: int | None
    seed: int
    #: Whether a candidate may do with fewer features than `rank`.
    chooses_rank: bool
    #: x, if it has many levels of categories.
    coded: CodedRows | None

    @cached_property
    def patterns(self) -> list[tuple[Tensor, Tensor]]:
        return observed_patterns(self.y)

    @cached_property
    def targets(self) -> Tensor:
        """y, and beside it the same with any logarithms."""
        return self.y if self.logs is None else torch.cat([self.y, self.logs.y], 1)

    @property
    def crosses_metrics(self) -> bool:
        """Whether each fold gets metrics that have not seen it."""
        rows, columns = self.x.shape
        flatters = self.validation.has_blocks or rows < _ROWS_PER_COLUMN * columns
        return flatters and rows < _MAX_CROSS_FITTED_ROWS

    @property
    def ridges(self) -> Tensor:
        least, most = math.log10(_LEAST_RIDGE), math.log10(_MOST_RIDGE_PER_ROW * len(self.x))
        return 10 ** torch.arange(least, most, 1 / _RIDGES_PER_DECADE, dtype=torch.float64).to(self.x.device)


def observed_patterns(y: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The outputs that are known in the same rows, and a mask of those rows."""
    groups: dict[bytes, list[int]] = {}
    masks = ~y.isnan().T
    for output, mask in enumerate(masks):
        groups.setdefault(mask.cpu().numpy().tobytes(), []).append(output)
    return [(torch.tensor(outputs, device=y.device), masks[outputs[0]]) for outputs in groups.values()]


# One candidate's fit.


class _CandidateFit(NamedTuple):
    landmarks: Tensor
    coefficients: Tensor
    intercept: Tensor
    #: (outputs,), 0 where the targets are fitted as they are.
    gains: Tensor
    residuals: Tensor


def _fit_candidate(
    candidate: Candidate, trials: list[_Trial], problem: CandidateProblem, fit: _CandidateFit | None
) -> Tensor:
    """Fit it in place, unless it has its `fit`. Return the (rows, outputs) residuals on the held-out rows."""
    x, fits = problem.x, [fit or _fit_ridges(candidate, problem, trials, has_trend=False)]
    # No centroid lies in a long tail, so the kernel levels off there. Held-out rows say if a trend goes on.
    if candidate.on_centroids and candidate.kind != "linear" and x.shape[1] < len(x):
        fits.append(_fit_ridges(candidate, problem, trials, has_trend=True))
    roots = problem.weights.roots[problem.validation.rows]
    best = min(fits, key=lambda fit: (fit.residuals * roots).square().nansum().item())
    candidate.landmarks, candidate.coefficients, candidate.intercept, gains, residuals = best
    if problem.logs is not None and gains.any():
        candidate.gains, candidate.floors = gains, problem.logs.floors
    if candidate.on_centroids and candidate.kind == "linear":  # An output's slopes stand for its landmarks.
        candidate.landmarks = best.coefficients.T @ best.landmarks
        candidate.coefficients = torch.eye(len(best.intercept)).to(best.intercept)
    return residuals


def _fit_metrics(candidates: Sequence[Candidate], problem: CandidateProblem) -> dict[Candidate, list[_Trial]]:
    """Learn one metric each; or the mean of one for each fold, where it would flatter the rows it saw."""
    x, validation = problem.x, problem.validation
    every, places = (torch.arange(len(rows), device=x.device) for rows in (x, validation.rows))
    prepare_metrics(candidates, x)

    def learn(own: Sequence[Candidate], rows: Tensor) -> Sequence[Candidate]:
        rows = rows[validation.originals[rows] == rows]  # Duplicates would pass for targets without noise.
        rows = thin(rows, _MAX_METRIC_ROWS) if len(rows) > 2 else every
        y, logs = problem.y[rows], (problem.logs or problem).y[rows]
        learn_metrics(own, x[rows], y, logs, problem.weights[rows], problem.seed)
        return own

    splits: list[tuple[Tensor | None, Tensor]] = [(None, places)]
    if validation.is_given:
        parts = places.split([len(test) for _, test in validation.pairs])
        splits = [(train, own) for (train, _), own in zip(validation.pairs, parts, strict=True)]
    trials = {each: [(each, *split) for split in splits] for each in candidates}
    if not problem.crosses_metrics:
        learn(candidates, every)
        return trials
    if validation.is_given:
        seen = [train for train, _ in validation.pairs]
    else:
        fold = permutation(len(x), problem.seed).to(x.device)[validation.originals] % _CROSS_FOLDS
        seen = [every[fold != k] for k in range(_CROSS_FOLDS)]
        splits = [(None, places[fold[validation.rows] == k]) for k in range(_CROSS_FOLDS)]
    twins = [learn([twin(each) for each in candidates], rows) for rows in seen]
    for candidate, *learned in zip(candidates, *twins, strict=True):
        if candidate.kind != "linear":
            average_metrics(candidate, learned)
            trials[candidate] = [(each, *split) for each, split in zip(learned, splits, strict=True)]
    return trials


def _choose_ranks(
    trials: dict[Candidate, list[_Trial]], problem: CandidateProblem
) -> dict[Candidate, tuple[CandidateProblem, _CandidateFit | None]]:
    """Double each one's features while that promises the average a gain.

    A candidate that needs fewer than all comes with its fit.
    """
    needs: dict[Candidate, tuple[CandidateProblem, _CandidateFit | None]] = dict.fromkeys(
        trials, (problem, None)
    )
    if not problem.chooses_rank or (problem.rank or math.inf) < _DEFAULT_RANK:
        return needs
    weights, kernels = problem.weights[problem.validation.rows], [c for c in trials if c.kind != "linear"]

    def probe(candidate: Candidate, rank: int) -> Tensor:
        """The log errors with so many features, which the candidate keeps unless it is given more."""
        own = replace(problem, rank=rank)
        needs[candidate] = own, (fit := _fit_ridges(candidate, own, trials[candidate], False))
        return weights.mean(fit.residuals.square()).log().nan_to_num()

    def overall(gains: Tensor) -> Tensor:
        return gains.mean().maximum(gains.max() / 4)

    half, errors = (
        torch.stack([probe(c, rank) for c in kernels]) for rank in (_PROBED_RANK // 2, _PROBED_RANK)
    )
    gains, best = half - errors, errors.amin(0)
    bar = _CLEAR_GAIN * min(max(_MANY_ROWS / len(problem.x), 1), _MOST_RISE)
    for j, candidate in enumerate(kernels):  # The gains become those of the next doubling.
        is_sure = (errors[j] <= best).any() and overall(gains[j]) > _SURE_GAIN * bar
        if overall(gains[j]) < _SMALL_GAIN or (errors[j] - _FURTHER_FALLS * gains[j] > best).all():
            gains[j] = 0
        elif not is_sure:
            gains[j] = errors[j] - probe(candidate, 2 * _PROBED_RANK)
    errors -= gains
    for candidate, own, gain in zip(kernels, errors, gains, strict=True):
        if (own <= errors.amin(0)).any() and overall(gain) > bar:
            needs[candidate] = problem, None
    return needs


def _fit_ridges(
    candidate: Candidate, problem: CandidateProblem, trials: list[_Trial], has_trend: bool
) -> _CandidateFit:
    """In float32 where that is quicker, and again in float64 if a chosen ridge is too small for it."""
    if candidate.kind == "linear":
        problem = replace(problem, logs=None, weights=_discount_far_rows(problem.x, problem.weights))
    final = _Basis(candidate, problem, has_trend)
    bases = [final if each is candidate else _Basis(each, problem, has_trend) for each, _, _ in trials]
    fit = _fit_on_bases(problem, trials, final, bases, torch.float32) if final.suits_float32 else None
    return fit or cast(_CandidateFit, _fit_on_bases(problem, trials, final, bases, torch.float64))


def _discount_far_rows(x: Tensor, weights: RowWeights) -> RowWeights:
    """Rows far from the rest are noisier as a rule, as large towns are, and would decide the slopes."""
    centres = column_medians(thin(x, _CHUNK_ROWS)).double()
    squares = torch.cat([(part - centres).square().sum(1, keepdim=True) for part in x.split(_CHUNK_ROWS)])
    usual = column_medians(squares)
    values = weights.values * (1 + squares / usual.where(usual > 0, squares.mean().clamp_min(1))).rsqrt()
    return RowWeights(values / values.mean())


def _fit_on_bases(
    problem: CandidateProblem, trials: list[_Trial], final: _Basis, bases: list[_Basis], dtype: torch.dtype
) -> _CandidateFit | None:
    """For each set of outputs with the same gaps: hold out rows, choose the ridges, and solve."""
    y, ridges, held = problem.targets, problem.ridges, problem.validation.rows
    found, count = y.new_full((len(held), y.shape[1]), torch.nan), problem.y.shape[1]
    coefficients, intercept = y.new_zeros(final.width, y.shape[1]), y.new_zeros(y.shape[1])
    for given, is_known in problem.patterns:
        known = is_known.nonzero()[:, 0]
        outputs = given if problem.logs is None else torch.cat([given, given + count])
        fit = final.spectrum(known, outputs, dtype)
        residuals = y.new_full((len(held), len(ridges), len(outputs)), torch.nan)
        for basis, (_, train, places) in zip(bases, trials, strict=True):
            places = places[is_known[held[places]]]
            test = held[places]
            if train is None and len(known) > 2:
                own = fit if basis is final else basis.spectrum(known, outputs, dtype)
                residuals[places] = basis.leave_one_out(own, known, test, outputs)
            elif train is not None and is_known[train].sum() > 1:
                train = thin(train[is_known[train]], _MAX_FOLD_ROWS)
                own = basis.spectrum(train, outputs, dtype)
                residuals[places] = own.residuals(basis.at(test, train), y[test][:, outputs], ridges)
        places = (~residuals[:, 0, 0].isnan()).nonzero()[:, 0]
        if not len(places):
            intercept[outputs] = fit.mean
            continue
        roots = problem.weights.roots
        for start in range(0, len(outputs), len(given)):  # The targets, and then any logarithms.
            part = slice(start, start + len(given))
            centred = (y[known][:, outputs[part]] - fit.mean[part]) * roots[known]
            choice = choose_ridges(residuals[places, :, part].mul_(roots[held[places], None]), centred)
            least = fit.values[0] + ridges[choice.places].min()
            if dtype == torch.float32 and least < _FLOAT32_RIDGE * fit.values[-1]:
                return None
            found[places[:, None], outputs[part]] = choice.residuals / roots[held[places]]
            rotated = replace(
                fit, loadings=_rotate(fit.loadings[:, part], choice.to_axes), mean=fit.mean[part]
            )
            solved = _rotate(rotated.solve(ridges[choice.places])[0], choice.from_axes)
            coefficients[:, outputs[part]] = final.on_landmarks(solved, known)
            intercept[outputs[part]] = rotated.mean - fit.centre @ solved
    gains, kept, found = _choose_logs(problem, found, partial(final.predict, coefficients, intercept))
    return _CandidateFit(final.landmarks, coefficients[:, kept], intercept[kept], gains, found)


def _choose_logs(
    problem: CandidateProblem, residuals: Tensor, predict: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """For each output: its gain, its column of `problem.targets`, and its residuals in the units of y.

    The exponential of a mean logarithm is below the mean, so the gain makes the held-out means agree. Given
    folds may extrapolate, which the final fit need not. Then the means of that fit, `predict`, must agree.
    """
    rows, logs, count = problem.validation.rows, problem.logs, problem.y.shape[1]
    kept = torch.arange(count, device=rows.device)
    if logs is None:
        return torch.zeros_like(residuals[0]), kept, residuals
    weights, (plain, logged) = problem.weights[rows], residuals.split(count, 1)
    fitted = from_log(logs.y[rows] - logged)
    seen, own = rows, fitted
    if problem.validation.is_given:
        seen = thin(torch.arange(len(logs.y), device=rows.device), _CHUNK_ROWS)
        own = from_log(predict(seen)[:, count:])
    pair = torch.stack([problem.y[seen] - logs.floors, own])
    gains = torch.div(*map(problem.weights[seen].mean, pair.where(~pair.isnan().any(0), torch.nan)))
    logged = problem.y[rows] - logs.floors - gains * fitted
    is_better = logs.is_skewed & (weights.mean(logged.square()) < weights.mean(plain.square()))
    return gains.where(is_better, 0), kept + count * is_better, logged.where(is_better, plain)


class _Basis:
    """A candidate's kernel under one metric: at all training rows, or as features."""

    def __init__(self, candidate: Candidate, problem: CandidateProblem, has_trend: bool) -> None:
        self._candidate, self._problem, scales = candidate, problem, candidate.scales
        x, is_linear = problem.x, candidate.kind == "linear"
        on_centroids = candidate.on_centroids and not is_linear
        coded = None if is_linear or on_centroids else problem.coded
        self._coded = None if coded is None else CodedKernel(candidate, coded)
        #: The Gram matrix; or all rows' features; or neither, if features are made a chunk at a time.
        self._gram: Tensor | None = None
        self._features: Tensor | None = None
        #: The features are the kernel at the landmarks times the first, or over the second.
        self._projection: Tensor | None = None
        self._upper: Tensor | None = None
        if is_linear and x.shape[1] < len(x):
            self.landmarks, self._features = torch.eye(x.shape[1]).to(scales), x.double()
        elif problem.rank is None and not on_centroids:
            self.landmarks, every = self._candidate.view(x), torch.arange(len(x), device=x.device)
            self._gram = (
                self._coded(every, every) if self._coded else candidate.kernel(self.landmarks, self.landmarks)
            )
        elif on_centroids or is_linear:
            sample = self._candidate.view(NystromFeatures.candidates(x))
            sample = landmark_centroids(sample) if on_centroids else sample
            rank = problem.rank or len(sample)
            found = NystromFeatures.by_pivoting(
                candidate.kernel, sample, rank, candidate.kind, _PIVOT_TOLERANCE
            )
            self.landmarks, self._projection = found.landmarks, found.projection
            if has_trend:  # A linear kernel under the same metric, with a variance of about 1.
                self._projection = torch.block_diag(found.projection, (scales / scales.norm()).diag())
        else:
            self._pivot_on_rows(problem.rank or len(x))

    def _pivot_on_rows(self, rank: int) -> None:
        """Where every row may be a landmark, the Cholesky factor holds the features already."""
        x = self._problem.x
        rows = NystromFeatures.candidates(torch.arange(len(x), device=x.device)).sort().values
        points = rows if self._coded else self._candidate.view(x[rows])
        kernel = self._coded or partial(kernel_block, self._candidate.kernel, name=self._candidate.kind)
        ones = self._candidate.scales.new_ones(len(rows))
        factor = pivoted_cholesky(lambda i, j: kernel(points[i], points[j]), ones, _PIVOT_TOLERANCE, rank)
        self._pivots = rows[factor.pivots]
        self.landmarks = self._candidate.view(x[self._pivots])
        if len(rows) == len(x):
            self._features, self._upper = factor.rows.T, factor.rows[:, factor.pivots]
        else:
            self._projection = factor.projection()

    @property
    def width(self) -> int:
        return len(self.landmarks if self._projection is None else self._projection)

    @property
    def suits_float32(self) -> bool:
        return self._gram is not None or (self._features is not None and self.width > _PROBED_RANK)

    def _at_rows(self, rows: Tensor) -> Tensor:
        """The features if they are held, or else the kernel at the landmarks."""
        if self._features is not None:
            return self._features[rows]
        parts, x = rows.split(tile_side(rows.device) // 2), self._problem.x
        if self._coded:
            return torch.cat([self._coded(part, self._pivots) for part in parts])
        return torch.cat([self._candidate.basis(x[part], self.landmarks, self.width) for part in parts])

    def at(self, rows: Tensor, train: Tensor) -> Tensor:
        if self._gram is None:
            return self._at_rows(rows)
        is_whole = rows is train and torch.equal(rows, torch.arange(self.width, device=rows.device))
        return self._gram if is_whole else self._gram[rows][:, train]

    def spectrum(self, train: Tensor, outputs: Tensor, dtype: torch.dtype) -> RidgeSpectrum:
        y, weights = self._problem.targets[train][:, outputs], self._problem.weights.values[train, 0]
        if self._gram is not None:
            return RidgeSpectrum.from_gram(self.at(train, train), y, weights, True, dtype)
        features = map(self._at_rows, train.split(_CHUNK_ROWS))
        chunks = zip(features, y.split(_CHUNK_ROWS), weights.split(_CHUNK_ROWS), strict=True)
        return RidgeSpectrum.from_chunks(chunks, self._projection, True, dtype)

    def leave_one_out(self, fit: RidgeSpectrum, train: Tensor, test: Tensor, outputs: Tensor) -> Tensor:
        problem, ridges = self._problem, self._problem.ridges
        weights, copies = problem.weights.values[test, 0], problem.validation.copies[test]
        if self._gram is not None:
            return fit.leave_one_out_of_gram(torch.searchsorted(train, test), weights, ridges, copies)
        y = problem.targets[test][:, outputs]
        return fit.leave_one_out(self._at_rows(test), y, weights, ridges, copies)

    def predict(self, coefficients: Tensor, intercept: Tensor, rows: Tensor) -> Tensor:
        """At these training rows, with coefficients on the landmarks."""
        basis = self._candidate.basis(self._problem.x[rows], self.landmarks, len(coefficients))
        return basis @ coefficients + intercept

    def on_landmarks(self, coefficients: Tensor, train: Tensor) -> Tensor:
        if self._gram is not None:
            return coefficients.new_zeros(self.width, coefficients.shape[1]).index_copy_(
                0, train, coefficients
            )
        if self._upper is not None:
            return torch.linalg.solve_triangular(self._upper, coefficients, upper=True)
        return coefficients


# What the held-out residuals decide.


class RidgeChoice(NamedTuple):
    """A ridge for each axis of the outputs. That is an output kernel, with those axes as its eigenvectors."""

    #: (outputs,), places in the list of ridges.
    places: Tensor
    #: Both are None where the outputs are their own axes.
    to_axes: Tensor | None
    from_axes: Tensor | None
    #: (rows, outputs), held out.
    residuals: Tensor


def choose_ridges(residuals: Tensor, y: Tensor) -> RidgeChoice:
    """For each output, or for each principal axis if that is clearly better.

    `residuals` are (rows, ridges, outputs), and y has the centred targets of all rows. Both are weighted.
    """
    plain = _choose_along(residuals, None, None)
    if not 1 < y.shape[1] <= len(y) / _ROWS_PER_AXIS:
        return plain
    noise = noise_levels(plain.residuals.square().mean(0), y.square().mean(0))
    axes = torch.linalg.eigh((y / noise).T @ (y / noise)).eigenvectors
    rotated = _choose_along(residuals @ (axes / noise[:, None]), axes / noise[:, None], axes.T * noise)
    errors = plain.residuals.square()
    gains = ((errors - rotated.residuals.square()) / errors.mean(0).clamp_min(1e-30)).sum(1)
    return rotated if is_clear_gain(gains) else plain


def _choose_along(residuals: Tensor, to_axes: Tensor | None, from_axes: Tensor | None) -> RidgeChoice:
    """An axis leaves the ridge that suits all only where its own is clearly better."""
    errors = residuals.square().mean(0)
    common, own = errors.clamp_min(1e-30).log().sum(1).argmin().expand(errors.shape[1]), errors.argmin(0)

    def at(places: Tensor) -> Tensor:
        return residuals.gather(1, places.expand(len(residuals), 1, -1))[:, 0]

    places = torch.where(is_clear_gain(at(common).square() - at(own).square()), own, common)
    return RidgeChoice(places, to_axes, from_axes, _rotate(at(places), from_axes))


def _rotate(v: Tensor, axes: Tensor | None) -> Tensor:
    return v if axes is None else v @ axes


def choose_shares(residuals: Tensor, is_pooled: bool) -> Tensor:
    """(candidates, outputs): weights that sum to 1 and minimise the held-out error. This is stacking.

    `residuals` are (candidates, rows, outputs), with NaN where there is none. An output that has none goes
    to the first candidate.
    """
    is_known, count = ~residuals.isnan().any(0), len(residuals)
    known = (residuals.nan_to_num() * is_known).permute(2, 0, 1)
    moments, rows = known @ known.mT, is_known.sum(0).clamp_min(1)
    if is_pooled:
        moments, rows = moments.sum(0, keepdim=True), rows[:1]
    least = moments.diagonal(0, 1, 2).amin(1).maximum(1e-12 * moments.amax((1, 2))).clamp_min(1e-300)
    evenness = (_EVENNESS / rows.double().sqrt())[:, None, None] * torch.eye(count).to(moments)
    shares = minimise_on_simplex(moments / least[:, None, None] + evenness).T.to(residuals)
    return shares.where(is_known.any(0), torch.eye(count).to(shares)[:, :1])


def is_clear_gain(gains: Tensor) -> Tensor:
    """Whether the mean over the rows exceeds its standard error."""
    return gains.mean(0) > gains.std(0, correction=0) / len(gains) ** 0.5


def noise_levels(errors: Tensor, variances: Tensor) -> Tensor:
    """(outputs,): standard deviations, from held-out mean squared errors, which may be NaN."""
    levels = errors.fmin(variances).maximum(_MIN_NOISE * variances)
    return torch.where(variances > 1e-20, levels, 1).sqrt()
