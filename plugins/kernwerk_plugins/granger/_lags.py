"""Which past steps the models see: the first few, by held-out error, and any long delays that stand out."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernwerk_plugins.granger._design import Design, Series, inner, pick, sum_of_squares
from kernwerk_plugins.granger._messages import Messages, format_names
from kernwerk_plugins.granger._regression import squared_z, two_sided_p_value
from kernwerk_plugins.granger._significance import benjamini_hochberg
from kernwerk_plugins.granger._sparse import clearly_better, tune_without_sharing
from kernwerk_plugins.linalg import symmetric_product

# Roughly geometric, so that few fits cover the range.
_COUNTS = (1, 2, 3, 5, 8)
# Further lags are tried only while they keep this fraction of the rows (half of it, if those are
# many) and need no more features than this.
_ROWS_KEPT, _MAX_FEATURES = 0.75, 1600

# Each fit is dear from so many rows on, and a test of the next lags then has as much power at this level.
_TESTED_ROWS, _FURTHER_LEVEL = 400, 0.1

# The longest delay that is looked for is a week of hours. Beyond a day of hours, only linear links are.
_MAX_DELAY, _MAX_NONLINEAR_DELAY = 168, 24
# The chance of any false delay.
_DELAY_LEVEL = 0.01
# Each lag costs every test some power, so a delay must explain this share of an effect's noise.
_MIN_DELAY_SHARE = 0.02
_MAX_LAGS, _MAX_ROUNDS = 12, 3


def choose_lags(
    series: Series, fits_in_memory: Callable[[int], bool], messages: Messages
) -> tuple[list[int], dict[int, float]]:
    """Return the lags, and the mean log error for each number of first lags that was tried."""
    count, losses = _choose_count(series, _possible_counts(series, fits_in_memory, messages), messages)
    messages.progress("looking for long delays")
    lags = series.ranks.on_first(lambda: _add_delays(series, _up_to(count), fits_in_memory, messages))
    return lags, losses


def _up_to(count: int) -> list[int]:
    return list(range(1, count + 1))


def _has_rows(series: Series, lags: Sequence[int]) -> bool:
    panel, count = series.cleaned.panel, len(lags)
    rows, kept = len(panel.rows(lags)), _ROWS_KEPT * len(panel.rows(1))
    return rows >= max(kept, 20 * count) or rows >= max(kept / 2, 100 * count)


def _possible_counts(series: Series, fits_in_memory: Callable[[int], bool], messages: Messages) -> list[int]:
    """Those that the rows, the number of features and the memory allow."""
    wanted = [1, *(count for count in _COUNTS[1:] if _has_rows(series, _up_to(count)))]
    quick = [count for count in wanted if count == 1 or series.features.shape[1] * count <= _MAX_FEATURES]
    if quick != wanted:
        messages.note(f"With so many series, lags above {quick[-1]} were not tried. Set lags to use more.")
    fitting = [count for count in quick if fits_in_memory(count)]
    if fitting != quick:
        messages.warn(f"Lags above {fitting[-1]} were not tried, because they would not fit in memory.")
    return fitting


def _choose_count(series: Series, counts: list[int], messages: Messages) -> tuple[int, dict[int, float]]:
    """The fewest lags within a standard error of the best. Two in a row that gain nothing end the search."""
    if len(counts) == 1 or series.ranks.on_first(lambda: _is_one_enough(series, counts[:3][-1])):
        return 1, {}
    rows, losses, errors = series.cleaned.panel.rows(counts[-1]), dict[int, float](), dict[int, Tensor]()

    def simplest() -> int:
        best = errors[min(losses, key=losses.__getitem__)]
        return next(count for count in errors if not clearly_better(best, errors[count]))

    for count in counts:
        messages.progress(f"trying {count} lags")
        tuned = tune_without_sharing(series.design(_up_to(count), rows))
        losses[count], errors[count] = tuned.loss, tuned.errors
        chosen = series.ranks.on_first(simplest)
        if chosen not in [*errors][-2:]:
            break
    return chosen, losses


def _is_one_enough(series: Series, count: int) -> bool:
    """Whether no feature up to this lag adds to the first lag, by Simes's test. A fit would then find none.

    The nodes' own pasts are the likeliest, and so are tested apart from the other causes.
    """
    rows = series.cleaned.panel.rows(count)
    if len(rows) < max(_TESTED_ROWS, 3 * series.features.shape[1]):
        return False
    design = series.design([1], rows)
    innovations = _Innovations(design, torch.ones_like(design.block, dtype=torch.bool))
    effects, cause = innovations(series.values[design.rows]), design.cause[design.block]
    lagged = (innovations(series.features[design.rows - lag]) for lag in range(2, count + 1))
    squares = torch.stack([squared_z(each, effects, innovations.inflation) for each in lagged])
    is_own, allowed = cause[:, None] == design.effect, design.allowed[cause][:, design.effect]
    families = (two_sided_p_value(squares[:, each].double()).cpu() for each in (is_own, allowed & ~is_own))
    return not any((benjamini_hochberg(each.numpy().ravel()) <= _FURTHER_LEVEL).any() for each in families)


class _Innovations:
    """What the columns of a design that are in use leave of some values."""

    def __init__(self, design: Design, is_used: Tensor) -> None:
        self._design, self._x = design, design.x if is_used.all() else design.x[:, is_used]
        rows, columns = self._x.shape
        ridge = 1e-9 * rows * torch.eye(columns, device=self._x.device)
        self._factor = torch.linalg.cholesky(symmetric_product(self._x.T, self._x) + ridge)
        #: What makes their squares unbiased.
        self.inflation = self._x.new_tensor(rows / (rows - columns), dtype=torch.float32)

    def __call__(self, values: Tensor) -> Tensor:
        """In float32 and in the rows of the panel, with variance 1. What a perfect fit leaves is rounding."""
        design, rest = self._design, self._design.controls.project_out(values)
        rest.addmm_(self._x, torch.cholesky_solve(inner(self._x, rest), self._factor), alpha=-1)
        sizes = torch.linalg.vecdot(rest, rest, dim=0).div(len(rest)).sqrt()
        spread = rest.new_zeros(len(design.panel.values), rest.shape[1], dtype=torch.float32)
        spread[design.rows] = rest.div_(torch.where(sizes > 1e-7, sizes, torch.inf)).float()
        return spread


def _add_delays(
    series: Series, lags: list[int], fits_in_memory: Callable[[int], bool], messages: Messages
) -> list[int]:
    """Add the delays at which one node's innovations predict another's, or its own, until none is left."""

    def is_affordable(lags: list[int]) -> bool:
        features = series.features.shape[1] * len(lags)
        is_small = len(lags) <= _MAX_LAGS and features <= _MAX_FEATURES and fits_in_memory(len(lags))
        return is_small and _has_rows(series, lags)

    count, left_out = len(lags), list[int]()
    for _ in range(_MAX_ROUNDS if is_affordable([*lags, count + 1]) else 0):
        found = _find_delays(series.design(lags))
        for delay in found:
            if is_affordable([*lags, delay]):
                lags = sorted([*lags, delay])
        left_out = sorted({*found} - {*lags})
        if left_out or not found:
            break
    if lags[-1] > _COUNTS[-1]:
        delays = format_names([str(lag) for lag in lags[count:]], quoted=False)
        messages.note(f"The series also depend on their past after {delays} steps, so those lags were added.")
    if left_out:
        delays = format_names([str(lag) for lag in left_out], quoted=False)
        messages.warn(
            f"There may be links after {delays} steps, but there were too few rows or too little memory to "
            "test them. Use fewer series, and set lags."
        )
    return lags


def _find_delays(design: Design) -> list[int]:
    """Each effect's best further lag, if that is significant among all. The strongest comes first."""
    is_first = design.kernel[design.block] == 0
    is_used = is_first | (3 * len(is_first) <= len(design.rows))
    if 3 * is_used.sum() > 2 * len(design.rows):
        return []
    # Without the non-linear features, further linear lags would stand in for them. The fits judged those.
    is_judged = not is_used.all() and len(design.lags) > 1
    squares, delays = _screen_delays(design, is_used, _COUNTS[-1] + 1 if is_judged else 2)
    squares, places = squares.max(0)
    is_found = squares > 0
    order = squares[is_found].argsort(descending=True)
    return list(dict.fromkeys(delays[place] for place in places[is_found][order].tolist()))


def _screen_delays(design: Design, is_used: Tensor, shortest: int) -> tuple[Tensor, list[int]]:
    """The largest squared z of any cause that is significant and large, as (delays, outputs); and the delays.

    `is_used` says which columns of x the rows leave room for. All delays get the correlations of the
    innovations, which are quick and do not blur a slow cause's delay. The next two lags are the likeliest,
    and also get their partial correlations, with a level of their own.
    """
    from scipy.special import chdtri

    series, panel, unexplained = design.series, design.panel, _Innovations(design, is_used)
    columns, device = is_used[: series.features.shape[1]].nonzero()[:, 0], design.x.device
    longest = min(_MAX_DELAY, int(panel.run_length.max()) // 2, len(design.rows) // 4)
    delays = [delay for delay in range(shortest, longest + 1) if delay not in design.lags]
    effects = unexplained(series.values[design.rows]).T.contiguous().T
    causes = unexplained(series.features[:, columns][design.rows]).T.contiguous().T
    allowed = design.allowed[design.cause[design.block][columns]][:, design.effect]
    is_linear = design.kernel[design.block][columns] == 0
    linear = pick(causes, is_linear)
    run_length = torch.from_numpy(panel.run_length).to(device)

    def best(values: Tensor, effects: Tensor, allowed: Tensor, tests: int) -> Tensor | float:
        least = max(chdtri(1, _DELAY_LEVEL / (allowed.numel() * tests)), _MIN_DELAY_SHARE * len(design.rows))
        # The constant variance bounds z from above at half the cost, and that settles nearly every delay.
        variances = sum_of_squares(values)[:, None] * sum_of_squares(effects) / len(effects)
        if not (inner(values, effects).square_() > least * variances).any():
            return 0.0
        found = (squared_z(values, effects, unexplained.inflation) * allowed).amax(0).double()
        return found * (found >= least)

    squares = effects.new_zeros(max(len(delays), 1), effects.shape[1], dtype=torch.float64)
    for place, delay in enumerate(delays):
        later, is_joined = effects[delay:], run_length[delay:, None] >= delay
        later = later if is_joined.all() else later * is_joined.float()
        if delay <= _MAX_NONLINEAR_DELAY:
            squares[place] = best(causes[:-delay], later, allowed, 2 * _MAX_NONLINEAR_DELAY)
        else:
            squares[place] = best(linear[:-delay], later, allowed[is_linear], 2 * len(delays))
    for place, delay in enumerate(delay for delay in delays[:2] if delay <= _COUNTS[-1]):
        earlier = torch.from_numpy(panel.before(design.rows.cpu().numpy(), delay)).to(device)
        lagged = unexplained(series.features[:, columns[is_linear]][earlier])
        squares[place] = squares[place].clamp_min(best(lagged, effects, allowed[is_linear], 1))
    return squares.cpu(), delays
