"""Fits a candidate, and gives its residuals on held-out rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from kernwerk.utils import permutation
from kernwerk_plugins.linalg import NystromFeatures, RidgeSpectrum
from kernwerk_plugins.matrix_kernel._averaging.choices import choose_ridges
from kernwerk_plugins.matrix_kernel._averaging.metric import learn_scales
from kernwerk_plugins.matrix_kernel._dictionary.candidates import Candidate
from kernwerk_plugins.matrix_kernel._dictionary.landmarks import landmark_centroids
from kernwerk_plugins.matrix_kernel._outliers import column_medians
from kernwerk_plugins.matrix_kernel._row_weights import RowWeights
from kernwerk_plugins.matrix_kernel._selection.folds import Validation

# Ratios of noise to signal, three to a decade, up to where a fit is the mean.
_LEAST_RIDGE, _MOST_RIDGE_PER_ROW, _RIDGES_PER_DECADE = 1e-5, 30, 3
# With fewer rows for each column, a metric fits the noise of its rows enough to flatter their residuals. With
# more rows in all, each is in few of its blocks.
_ROWS_PER_COLUMN, _MAX_CROSS_FITTED_ROWS, _CROSS_FOLDS = 20, 2000, 3
# The best ridge hardly changes with the rows, so a fold is fitted to no more than these.
_MAX_FOLD_ROWS = 50_000
# Where pivoting stops. Moments are projected after they are summed, which costs its inverse in precision.
_TOLERANCE = 1e-7
# Bounds the features that are held at a time.
_CHUNK_ROWS = 4096
# For medians.
_SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class CandidateProblem:
    x: Tensor
    #: It may hold NaN.
    y: Tensor
    weights: RowWeights
    validation: Validation
    #: The number of Nyström features, or None for whole Gram matrices.
    rank: int | None
    seed: int

    @cached_property
    def patterns(self) -> list[tuple[Tensor, Tensor]]:
        return observed_patterns(self.y)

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


class _CandidateFit(NamedTuple):
    landmarks: Tensor
    coefficients: Tensor
    intercept: Tensor
    residuals: Tensor


#: A metric, the rows to fit (None to leave one out), and places among the held-out rows.
_Trial = tuple[Tensor, Tensor | None, Tensor]


def fit_candidate(candidate: Candidate, problem: CandidateProblem) -> Tensor:
    """Fit it in place. Return its (rows, outputs) residuals on the rows of `problem.validation`."""
    x = problem.x
    _fit_warp(candidate, _thin(x, _SAMPLE_ROWS).double())
    trials = _learn_metrics(candidate, problem)
    metrics = torch.stack([scales for scales, _, _ in trials])
    candidate.scales = metrics[0] if (metrics == metrics[0]).all() else metrics.log().mean(0).exp()
    fits = [_fit_ridges(candidate, problem, trials, has_trend=False)]
    # No centroid lies in a long tail, so the kernel levels off there. Held-out rows say if a trend goes on.
    if candidate.on_centroids and candidate.kind != "linear" and x.shape[1] < len(x):
        fits.append(_fit_ridges(candidate, problem, trials, has_trend=True))
    roots = problem.weights.roots[problem.validation.rows]
    best = min(fits, key=lambda fit: (fit.residuals * roots).square().nansum().item())
    candidate.landmarks, candidate.coefficients, candidate.intercept, residuals = best
    if candidate.on_centroids and candidate.kind == "linear":  # An output's slopes stand for its landmarks.
        candidate.landmarks = best.coefficients.T @ best.landmarks
        candidate.coefficients = torch.eye(len(best.intercept)).to(best.intercept)
    return residuals


def _thin(values: Tensor, most: int) -> Tensor:
    """At most so many, evenly spaced."""
    return values[:: math.ceil(len(values) / most)]


def _fit_warp(candidate: Candidate, x: Tensor) -> None:
    """Centre each column on its median. Its spread is the mean distance from that, which ties allow."""
    candidate.centres = column_medians(x)
    spreads = (x - candidate.centres).abs().mean(0)
    candidate.spreads = torch.where(spreads > 0, spreads, 1)


def _fit_ridges(
    candidate: Candidate, problem: CandidateProblem, trials: list[_Trial], has_trend: bool
) -> _CandidateFit:
    """For each set of outputs with the same gaps: hold out rows, choose the ridges, and solve."""
    y, ridges = problem.y, problem.ridges
    final = _Basis(candidate, candidate.scales, problem, has_trend)
    bases = [
        final if torch.equal(scales, candidate.scales) else _Basis(candidate, scales, problem, has_trend)
        for scales, _, _ in trials
    ]
    held = problem.validation.rows
    found = y.new_full((len(held), y.shape[1]), torch.nan)
    coefficients, intercept = y.new_zeros(final.width, y.shape[1]), y.new_zeros(y.shape[1])
    for outputs, is_known in problem.patterns:
        known = is_known.nonzero()[:, 0]
        fit = final.spectrum(known, outputs)
        residuals = y.new_full((len(held), len(ridges), len(outputs)), torch.nan)
        for basis, (_, train, places) in zip(bases, trials, strict=True):
            places = places[is_known[held[places]]]
            test = held[places]
            if train is None and len(known) > 2:
                own = fit if basis is final else basis.spectrum(known, outputs)
                residuals[places] = basis.leave_one_out(own, known, test, outputs)
            elif train is not None and is_known[train].sum() > 1:
                train = _thin(train[is_known[train]], _MAX_FOLD_ROWS)
                own = basis.spectrum(train, outputs)
                residuals[places] = own.residuals(basis.at(test, train), y[test][:, outputs], ridges)
        places = (~residuals[:, 0, 0].isnan()).nonzero()[:, 0]
        if not len(places):
            intercept[outputs] = fit.mean
            continue
        roots, centred = problem.weights.roots, y[known][:, outputs] - fit.mean
        choice = choose_ridges(residuals[places] * roots[held[places], None], centred * roots[known])
        found[places[:, None], outputs] = choice.residuals / roots[held[places]]
        turned = replace(fit, loadings=fit.loadings @ choice.to_axes)
        solved = turned.solve(ridges[choice.places])[0] @ choice.from_axes
        coefficients[:, outputs] = final.on_landmarks(solved, known)
        intercept[outputs] = fit.mean - fit.centre @ solved
    return _CandidateFit(final.landmarks, coefficients, intercept, found)


def _learn_metrics(candidate: Candidate, problem: CandidateProblem) -> list[_Trial]:
    """Learn one metric; or one for each fold, where a metric would flatter the rows that it has seen."""
    x, validation = problem.x, problem.validation
    places = torch.arange(len(validation.rows), device=x.device)

    def metric(rows: Tensor) -> Tensor:
        if candidate.kind == "linear":
            return x.new_ones(x.shape[1], dtype=torch.float64)
        rows = rows[validation.originals[rows] == rows]  # Duplicates would pass for targets without noise.
        rows = _thin(rows, _MAX_FOLD_ROWS) if len(rows) > 2 else every
        return learn_scales(
            candidate.kind, candidate.warp(x[rows]), problem.y[rows], problem.weights[rows], problem.seed
        )

    every = torch.arange(len(x), device=x.device)
    flatters = validation.has_blocks or len(x) < _ROWS_PER_COLUMN * x.shape[1]
    is_crossed = candidate.kind != "linear" and flatters and len(x) < _MAX_CROSS_FITTED_ROWS
    shared = None if is_crossed else metric(every)
    if validation.is_given:
        parts = places.split([len(test) for _, test in validation.pairs])
        return [
            (metric(train) if shared is None else shared, train, own)
            for (train, _), own in zip(validation.pairs, parts, strict=True)
        ]
    if shared is not None:
        return [(shared, None, places)]
    order = permutation(len(x), problem.seed).to(x.device)
    fold = order[validation.originals] % _CROSS_FOLDS
    return [(metric(every[fold != k]), None, places[fold[validation.rows] == k]) for k in range(_CROSS_FOLDS)]


class _Basis:
    """A candidate's kernel under one metric: at all training rows, or as features."""

    def __init__(
        self, candidate: Candidate, scales: Tensor, problem: CandidateProblem, has_trend: bool
    ) -> None:
        self._candidate, self._scales, self._problem = candidate, scales, problem
        x, kernel = problem.x, candidate.kernel
        self._gram = self._projection = None
        on_centroids = candidate.on_centroids and candidate.kind != "linear"
        if candidate.kind == "linear" and x.shape[1] < len(x):
            self.landmarks = self._projection = torch.eye(x.shape[1]).to(scales)
        elif problem.rank is None and not on_centroids:
            self.landmarks = self._view(x)
            self._gram = kernel(self.landmarks, self.landmarks)
        else:
            sample = self._view(NystromFeatures.candidates(x))
            sample = landmark_centroids(sample) if on_centroids else sample
            rank = problem.rank or len(sample)
            features = NystromFeatures.by_pivoting(kernel, sample, rank, candidate.kind, _TOLERANCE)
            self.landmarks, self._projection = features.landmarks, features.projection
            if has_trend:  # A linear kernel under the same metric, with a variance of about 1.
                self._projection = torch.block_diag(features.projection, (scales / scales.norm()).diag())

    @property
    def width(self) -> int:
        return len(self.landmarks if self._projection is None else self._projection)

    def _view(self, x: Tensor) -> Tensor:
        return self._candidate.warp(x) * self._scales

    def _at_landmarks(self, rows: Tensor) -> Tensor:
        return self._candidate.basis(self._problem.x[rows], self._scales, self.landmarks, self.width)

    def at(self, rows: Tensor, train: Tensor) -> Tensor:
        return self._at_landmarks(rows) if self._gram is None else self._gram[rows][:, train]

    def spectrum(self, train: Tensor, outputs: Tensor) -> RidgeSpectrum:
        y, weights = self._problem.y[train][:, outputs], self._problem.weights.values[train, 0]
        if self._projection is None:
            return RidgeSpectrum.from_gram(self.at(train, train), y, weights, normalize=True)
        features = map(self._at_landmarks, train.split(_CHUNK_ROWS))
        chunks = zip(features, y.split(_CHUNK_ROWS), weights.split(_CHUNK_ROWS), strict=True)
        return RidgeSpectrum.from_chunks(chunks, self._projection, normalize=True)

    def leave_one_out(self, fit: RidgeSpectrum, train: Tensor, test: Tensor, outputs: Tensor) -> Tensor:
        problem, ridges = self._problem, self._problem.ridges
        weights, copies = problem.weights.values[test, 0], problem.validation.copies[test]
        if self._projection is None:
            return fit.leave_one_out_of_gram(torch.searchsorted(train, test), weights, ridges, copies)
        return fit.leave_one_out(
            self._at_landmarks(test), problem.y[test][:, outputs], weights, ridges, copies
        )

    def on_landmarks(self, coefficients: Tensor, train: Tensor) -> Tensor:
        if self._projection is not None:
            return coefficients
        return coefficients.new_zeros(len(self.landmarks), coefficients.shape[1]).index_copy_(
            0, train, coefficients
        )
