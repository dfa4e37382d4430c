"""Chooses lags, penalty and sharing for the additive model, by held-out prediction error."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwerk import Ranks
from kernwerk_plugins.granger._data.design import Design, Series
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._scores.additive import (
    AdditiveProblem,
    plain_gains,
    shared_gains,
    squared_errors,
)
from kernwerk_plugins.matrix_kernel import BatchedSolution, batched_block_descent

# Roughly geometric, so that few fits cover the range.
_LAGS = (1, 2, 3, 5, 8)
# Longer lags are tried only while they keep this fraction of the rows (half of it, if those are
# many) and need no more features than this.
_ROWS_KEPT, _MAX_FEATURES = 0.75, 1600
# The penalty path, in units of the noise over √rows: ratios of about √2, and coarser at the weak end.
_STRENGTHS = (4.0, 2.8, 2.0, 1.4, 1.0, 0.7, 0.5, 0.25, 0.1)
# Exponents on a cause's relevance: half and full sharing.
_SHARINGS = (0.5, 1.0)
# Warm-started fits on the path only rank the penalties, so they get fewer iterations than the final fit.
_PATH_ITERATIONS, _FINAL_ITERATIONS = 4, 20
# The path ends at a gain below the first, but not above the second strength, where the error is still flat.
_MIN_PATH_GAIN, _FLAT_STRENGTH = 1e-4, 2.5


@dataclass(frozen=True)
class TunedModel:
    """A model's best settings, and its held-out squared errors as (rows, effects)."""

    design: Design
    problem: AdditiveProblem
    strength: float
    errors: Tensor
    loss: float
    #: The fit on the folds at `strength`.
    solution: BatchedSolution
    sharing: float = 0.0
    #: The strength of the unshared fit that the causes' relevance is read from.
    pilot_strength: float = 0.0


def mean_log_error(errors: Tensor, ranks: Ranks) -> float:
    """The mean log error over the nodes, so that each counts equally, however predictable it is."""
    return ranks.on_first(lambda: errors.mean(0).clamp_min(1e-9).log().mean().item())


def clearly_better(errors: Tensor, simpler: Tensor) -> bool:
    """Whether the gain exceeds its standard error, taken over blocks of rows to allow for autocorrelation."""
    gains = ((simpler - errors) / simpler.mean(0).clamp_min(1e-9)).mean(1)
    block_means = torch.stack([part.mean() for part in gains.tensor_split(min(20, len(gains)))])
    return bool(block_means.mean() > block_means.std() / len(block_means) ** 0.5)


def tune(
    design: Design, problem: AdditiveProblem, gains: Tensor, near: TunedModel | None = None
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


def tune_without_sharing(design: Design, learn_outputs: bool) -> TunedModel:
    return tune(design, AdditiveProblem(design, design.trains, learn_outputs), plain_gains(design))


def lag_candidates(series: Series, messages: Messages) -> list[int]:
    panel, features = series.cleaned.panel, series.features.shape[1]
    most = len(panel.rows(1))

    def has_rows(lags: int) -> bool:
        rows = len(panel.rows(lags))
        return rows >= max(_ROWS_KEPT * most, 20 * lags) or rows >= max(_ROWS_KEPT * most / 2, 100 * lags)

    wanted = [1, *filter(has_rows, _LAGS[1:])]
    quick = [lags for lags in wanted if lags == 1 or features * lags <= _MAX_FEATURES]
    if quick != wanted:
        messages.note(f"With so many series, lags above {quick[-1]} were not tried. Set lags to use more.")
    return quick


def choose_lags(
    series: Series, candidates: list[int], learn_outputs: bool, progress: Callable[[str], None]
) -> tuple[int, dict[int, float]]:
    """Return the fewest lags within a standard error of the best, and each candidate's mean log error."""
    rows, tried = series.cleaned.panel.rows(max(candidates)), {}
    for lags in candidates:
        progress(f"trying {lags} lags")
        tuned = tune_without_sharing(series.design(lags, rows), learn_outputs)
        tried[lags] = tuned.loss, tuned.errors
    best = min(tried.values(), key=lambda pair: pair[0])[1]
    chosen = series.ranks.on_first(lambda: next(k for k in tried if not clearly_better(best, tried[k][1])))
    return chosen, {lags: loss for lags, (loss, _) in tried.items()}


def tune_with_sharing(design: Design, learn_outputs: bool) -> TunedModel:
    """Each fold learns the causes' relevance from its own training rows."""
    best = plain = tune_without_sharing(design, learn_outputs)
    for sharing in _SHARINGS if design.nodes > 2 else ():
        gains = shared_gains(plain.solution, design, sharing)
        found = tune(design, plain.problem, gains, plain)
        if found.loss >= best.loss:
            break
        best = replace(found, sharing=sharing, pilot_strength=plain.strength)
    return best


def own_past_errors(tuned: TunedModel) -> Tensor:
    """Of each node's additive model on its own past, or of "same as last time" where that does better."""
    design, gains = tuned.design, plain_gains(tuned.design)
    errors = tune(design, tuned.problem, gains * (gains > 1), tuned).errors
    unchanged = persistence_errors(design)
    return torch.where(unchanged.mean(0) < errors.mean(0), unchanged, errors)


def persistence_errors(design: Design) -> Tensor:
    """(rows, all effects), of "same as last time"."""
    return squared_errors(design, design.local.y - design.past(1)[:, design.own_outputs])


def fit_all_rows(tuned: TunedModel, learn_outputs: bool) -> tuple[BatchedSolution, Tensor]:
    """The solution for this rank's effects, and its (rows, outputs) residuals."""
    design, pilot = tuned.design, None
    problem = AdditiveProblem(design, torch.ones_like(design.trains[:1]), learn_outputs)
    gains = plain_gains(design)
    if tuned.sharing:
        pilot = batched_block_descent(problem, tuned.pilot_strength, gains, 2 * _PATH_ITERATIONS)
        gains = shared_gains(pilot, design, tuned.sharing)
    solution = batched_block_descent(problem, tuned.strength, gains, _FINAL_ITERATIONS, pilot)
    return solution, problem.unscaled_residuals(solution)[0]
