"""Seasons, trends and level shifts: functions of time that make unrelated series predict each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from kernwerk_plugins.granger._messages import Messages, format_names
from kernwerk_plugins.granger._panel import Panel, means_by
from kernwerk_plugins.granger._time import is_dense

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A series has a term if its Wald statistic exceeds this: about the 1% level.
_MIN_WALD = 8.0
# Every regression controls for the terms. Subtracting them as well distorts non-linear dynamics. It pays
# only where they are so much of a series' variance that its features would mostly be functions of time.
_DOMINANT_SHARE = 0.3
_MAX_AUTOCORRELATION = 0.995

# The search's level for each kind of term, after a Bonferroni correction over the series and the candidates.
_LEVEL = 0.01
# Neighbouring shifts are nearly the same test, so all of them count as about this many.
_SHIFT_TESTS = 100
# A random walk mimics slow terms. Its likelihood ratio is scaled by this, from the 1% point of Perron and
# Vogelsang's test to that of a stationary series.
_PERSISTENT, _DISCOUNT = 0.9, 0.5
_COMPONENTS, _MAX_ROUNDS, _MAX_DEGREE = 3, 24, 3
_MIN_ROWS, _ROWS_PER_COLUMN = 30, 8
# A slower wave is a trend.
_MIN_CYCLES = 1.5
# The grid of frequencies is this much finer than Fourier's.
_PADDING = 4
# Whole periods up to a week of hours are also tried with all their harmonics at once.
_MAX_PERIOD = 168
# A round period is preferred unless it loses this much likelihood ratio: the 1% point of χ²(1).
_ROUND_PERIOD_LOSS = 6.6
# Of a series' variance, in one wave.
_STRONG_SHARE = 0.8
# The Fourier frequencies round a wave that show its background.
_NEIGHBOURS = 21
_CHUNK_ENTRIES = 100_000


@dataclass(frozen=True)
class TimeTerm:
    kind: Literal["season", "trend", "shift"]
    #: A season's frequency in cycles a step, a trend's degree, or the first step after a shift.
    value: float

    @property
    def width(self) -> int:
        """How many columns it has. At a period of two steps the sine is 0."""
        return 2 if self.kind == "season" and self.value != 0.5 else 1

    def columns(self, step: np.ndarray, span: float) -> np.ndarray:
        """At these steps, of series that run from 0 to `span`."""
        if self.kind == "shift":
            return (step >= self.value)[:, None].astype(float)
        if self.kind == "trend":
            return np.polynomial.Legendre.basis(int(self.value))(2 * step / span - 1)[:, None]
        angle = 2 * np.pi * self.value * step
        return np.array([np.cos(angle), np.sin(angle)][: self.width]).T


def find_terms(
    panel: Panel, given: Sequence[TimeTerm], seasons: bool, trends: bool, by_trial: bool
) -> list[TimeTerm]:
    """Add seasons, trends and level shifts to the `given` terms by a forward search, on a standardised panel.

    A term counts by what it adds to a series' own recent past, so slow drifts and irregular cycles, which
    that past explains, are left alone. A faint term that many series share shows in their leading
    components.
    """
    terms, values = list(given), panel.values[:, panel.series]
    lags = 3 if len(panel.rows(3)) >= 100 else 1
    rows = panel.rows(lags)
    if len(rows) < _MIN_ROWS or not is_dense(panel.step):
        return terms
    x = centred_columns(terms, panel, by_trial)
    for _ in range(_MAX_ROUNDS if seasons or trends else 0):
        rest = subtract_terms(values, terms, x, panel, selective=False)[0] if terms else values
        search = _TermSearch(_with_components(rest, rows), panel, rows, lags)
        room = len(rows) / _ROWS_PER_COLUMN - sum(term.width for term in terms)
        candidates = [*(search.seasons() if seasons else ()), *(search.trends() if trends else ())]
        candidates = [
            each
            for each in candidates
            if each.degrees <= room and each.is_significant(search.count) and not {*each.terms} <= {*terms}
        ]
        # The sum over a period's harmonics also gathers the leakage of a strong wave, so waves go first.
        if any(each.terms[0].kind == "season" and len(each.terms) == 1 for each in candidates):
            candidates = [
                each for each in candidates if each.terms[0].kind != "season" or len(each.terms) == 1
            ]
        if not candidates:
            break
        found = search.refine(max(candidates, key=lambda each: each.evidence), terms)
        new = [term for term in found if not any(_same(term, other) for other in terms)]
        if not new:
            break
        terms, x = terms + new, np.vstack([x.T, centred_columns(new, panel, by_trial).T]).T
    if len(terms) > len(given):
        has = subtract_terms(values, terms, x, panel, selective=False)[1]
        terms = [
            term
            for term, kept in zip(terms, has, strict=True)
            if kept.any() or term in given or term.kind == "season"
        ]
    return terms


@lru_cache(_MAX_PERIOD)
def harmonics(period: float, most: int) -> Sequence[TimeTerm]:
    """All harmonics of a whole period are as good as a mean for each step of it."""
    return [TimeTerm("season", order / period) for order in range(1, min(int(period / 2), most) + 1)]


def term_columns(terms: Sequence[TimeTerm], panel: Panel) -> np.ndarray:
    columns = (term.columns(panel.step, panel.step.max()).T for term in terms)
    return np.concatenate([np.empty((0, len(panel.step))), *columns]).T


def centred_columns(terms: Sequence[TimeTerm], panel: Panel, by_trial: bool) -> np.ndarray:
    x = term_columns(terms, panel)
    return x - means_by(x, panel.trial * by_trial)


def subtract_terms(
    values: np.ndarray, terms: Sequence[TimeTerm], x: np.ndarray, panel: Panel, selective: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The values less the terms, and (terms, channels): which each has. `x` is their `centred_columns`.

    `selective` subtracts only those, and only from the channels that they dominate.

    The fit allows for each series' autocorrelation (Cochrane and Orcutt). Least squares would put a jump into
    a random walk at another series' level shift.
    """
    term = np.repeat(np.arange(len(terms)), [t.width for t in terms])
    rows = panel.rows(1)
    (now, before), (y_now, y_before) = ([_centred_rows(v, rows - lag) for lag in (0, 1)] for v in (x, values))
    mixed = now @ before.T
    grams = np.stack([now @ now.T, -mixed - mixed.T, before @ before.T])
    crosses = np.stack([now @ y_now.T, -(now @ y_before.T + before @ y_now.T), before @ y_before.T])
    rho, ridge = np.zeros(values.shape[1]), 1e-8 * np.eye(x.shape[1])
    for _ in range(4):
        powers = rho ** np.arange(3)[:, None]
        gram, cross = (
            np.einsum("pc,pij->cij", powers, grams) + ridge,
            np.einsum("pc,pic->ci", powers, crosses),
        )
        inverse = np.linalg.inv(gram)
        weights = np.einsum("cij,cj->ci", inverse, cross)
        rest, rest_before = y_now - weights @ now, y_before - weights @ before
        rho = _dots(rest, rest_before) / np.maximum(_dots(rest_before, rest_before), 1e-300)
        rho = rho.clip(-_MAX_AUTOCORRELATION, _MAX_AUTOCORRELATION)
    noise = np.maximum(np.square(rest - rho[:, None] * rest_before).mean(1), 1e-20)
    wald = np.square(weights) / np.einsum("cii->ci", inverse) / noise[:, None]
    has = (term == np.arange(len(terms))[:, None]) @ wald.T > _MIN_WALD
    if selective:
        kept = has[term].T & ((weights @ now).var(1) > _DOMINANT_SHARE * y_now.var(1))[:, None]
        gram = gram * kept[:, None] * kept[:, :, None] + ridge
        weights = np.linalg.solve(gram, (cross * kept)[:, :, None])[:, :, 0]
    return values - x @ weights.T, has


def _centred_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """As (columns, rows), along which sums are quickest."""
    picked = np.ascontiguousarray(values.T).take(rows, 1)
    return picked - picked.mean(1, keepdims=True)


def note_terms(terms: Sequence[TimeTerm], has: np.ndarray, panel: Panel, messages: Messages) -> None:
    for kind in ("season", "trend", "shift"):
        own = [index for index, term in enumerate(terms) if term.kind == kind]
        if not own:
            continue
        values = sorted(terms[index].value for index in own)
        if kind == "season":
            periods = format_names([f"{period:.4g}" for period in periods_of(terms)], quoted=False)
            what = f"a season of {periods.replace(', ', ' and ')} steps"
        elif kind == "shift":
            times = [str(panel.labels[np.abs(panel.step - value).argmin()]) for value in values]
            what = f"a level shift at {format_names(times, quoted=False)}"
        else:
            what = "a linear trend" if values == [1] else "a curved trend"
        names = [panel.channels[channel] for channel in np.flatnonzero(has[own].any(0))]
        where = f", which shows in {format_names(names)}" if names else ""
        switch = "seasons" if kind == "season" else "trends"
        messages.note(f"Controlled for {what}{where}. {switch}=false turns that off.")


def periods_of(terms: Sequence[TimeTerm]) -> list[float]:
    """Of the seasons, longest first, less those that are harmonics of a longer one."""
    frequencies: list[float] = []
    for frequency in sorted(term.value for term in terms if term.kind == "season"):
        if not any(abs(frequency / other - round(frequency / other)) < 1e-6 for other in frequencies):
            frequencies.append(frequency)
    return [round(1 / frequency, 6) for frequency in frequencies]


class _Proposal(NamedTuple):
    #: The likelihood ratio statistic, on as many degrees of freedom as the terms have columns.
    ratio: float
    degrees: int
    tests: float
    terms: Sequence[TimeTerm]
    series: int

    def is_significant(self, series: int) -> bool:
        from scipy.special import chdtrc

        return bool(chdtrc(self.degrees, self.ratio) * self.tests * series < _LEVEL)

    @property
    def evidence(self) -> float:
        """Chernoff's bound on −2 log p, which does not underflow."""
        return (
            self.ratio
            - self.degrees * np.log(self.ratio / self.degrees)
            - self.degrees
            - 2 * np.log(self.tests)
        )


def _same(a: TimeTerm, b: TimeTerm) -> bool:
    return a.kind == b.kind and abs(a.value - b.value) < 1e-12


def _with_components(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(values - values[rows].mean(0))
    scales = values[rows].std(0)
    values = values / np.where(scales > 1e-6, scales, np.inf)
    parts, is_persistent = [values], _is_persistent(values[rows].T, values[rows - 1].T)
    # A random walk mixed with a stationary series would pass for stationary, and its drift for a trend.
    for alike in (values[:, is_persistent], values[:, ~is_persistent]):
        count = min(_COMPONENTS, alike.shape[1] - 1)
        if count > 0:
            parts.append(alike @ _leading_axes(alike[rows], count))
    return np.concatenate(parts, 1)


def _leading_axes(x: np.ndarray, count: int) -> np.ndarray:
    """(columns, count), from the smaller Gram matrix."""
    from scipy.linalg import eigh

    if len(x) < x.shape[1]:
        return x.T @ _leading_axes(x.T, count) / np.sqrt(x.shape[1])
    return eigh(x.T @ x, subset_by_index=(x.shape[1] - count, x.shape[1] - 1))[1][:, ::-1]


def _dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("st,st->s", a, b)


def _is_persistent(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    """For centred (series, rows)."""
    slopes = _dots(now, before) / np.maximum(_dots(before, before), 1e-300)
    return slopes > min(_PERSISTENT, 1 - 15 / now.shape[1])


@lru_cache(1)
def _combs(periods: range, size: int) -> csr_array:
    """(periods, frequencies): 1 at each period's harmonics, in a Fourier transform of this size."""
    from scipy.sparse import csr_array

    places = [
        (i, round(k * size / period)) for i, period in enumerate(periods) for k in range(1, period // 2 + 1)
    ]
    return csr_array(
        (np.ones(len(places)), np.array(places, int).reshape(-1, 2).T), (len(periods), size // 2 + 1)
    )


class _TermSearch:
    """Each series' regression on its own past, and what a further term would add to it."""

    def __init__(self, values: np.ndarray, panel: Panel, rows: np.ndarray, lags: int) -> None:
        self.count, self._rows, self._span = values.shape[1], len(rows), panel.step.max()
        values = np.ascontiguousarray(values.T)
        self._values, self._step = values.take(rows, 1), panel.step[rows].astype(int)
        self._spare = len(rows) - lags - 3
        past = np.stack([np.ones_like(self._values), *(values.take(rows - k - 1, 1) for k in range(lags))], 1)
        sizes, vectors = np.linalg.eigh(past @ past.swapaxes(1, 2))
        scales = np.where(sizes > 1e-12 * sizes[:, -1:], np.abs(sizes), np.inf) ** -0.5
        basis = (vectors * scales[:, None]).swapaxes(1, 2) @ past
        rest = self._values - np.einsum("sk,skt->st", np.einsum("skt,st->sk", basis, self._values), basis)
        norms = np.linalg.norm(rest, axis=1, keepdims=True)
        #: (series, 1 + basis, rows): the residuals with norm 1, and an orthonormal basis of the past.
        self._vectors = np.concatenate([(rest / np.maximum(norms, 1e-7))[:, None], basis], 1)
        self._summed = self._by_step(self._vectors)
        self._discounts = np.where(_is_persistent(self._values, past[:, 1]), _DISCOUNT, 1.0)

    def _ratios(self, shares: np.ndarray, series: slice | int = slice(None)) -> np.ndarray:
        """From the shares of the residuals' variance that terms explain, (series, candidates)."""
        return -self._spare * self._discounts[series, None] * np.log1p(-shares.clip(0, 1 - 1e-12))

    def _shares(self, terms: Sequence[TimeTerm], series: slice) -> np.ndarray:
        columns = np.concatenate([term.columns(self._step, self._span) for term in terms], 1)
        products = np.tensordot(self._vectors[series], columns, 1)
        gram = columns.T @ columns - products[:, 1:].swapaxes(1, 2) @ products[:, 1:]
        ridge = 1e-9 * self._rows * np.eye(columns.shape[1])
        return (products[:, :1] @ np.linalg.solve(gram + ridge, products[:, :1].swapaxes(1, 2)))[:, 0]

    def _by_step(self, vectors: np.ndarray) -> np.ndarray:
        """Sums over the trials, on a grid of all steps."""
        steps = self._step.max() + 1
        sums = [np.bincount(self._step, each, steps) for each in vectors.reshape(-1, self._rows)]
        return np.reshape(sums, (*vectors.shape[:-1], steps))

    def _parts(self) -> list[slice]:
        size = max(1, _CHUNK_ENTRIES // (_PADDING * int(self._span + 1)))
        return [slice(start, start + size) for start in range(0, self.count, size)]

    def trends(self) -> Iterator[_Proposal]:
        for degree in range(1, _MAX_DEGREE + 1):
            terms = [TimeTerm("trend", each) for each in range(1, degree + 1)]
            ratios = self._ratios(self._shares(terms, slice(None)))[:, 0]
            yield _Proposal(ratios.max(), degree, _MAX_DEGREE, terms, int(ratios.argmax()))
        counts = self._by_step(np.ones(self._rows)).cumsum()
        # A shorter stretch is a few outliers, and no level.
        is_long = np.minimum(counts, self._rows - counts) >= max(10, 0.02 * self._rows)
        for part in self._parts():
            sums = np.square(self._summed[part].cumsum(2))
            ratios = self._ratios(is_long * sums[:, 0] / np.maximum(counts - sums[:, 1:].sum(1), 1e-6), part)
            series, step = divmod(int(ratios.argmax()), len(counts))
            yield _Proposal(ratios.max(), 1, _SHIFT_TESTS, [TimeTerm("shift", step + 1)], part.start + series)

    def seasons(self) -> Iterator[_Proposal]:
        from scipy.fft import fft, next_fast_len, rfft

        size = 2 * next_fast_len(_PADDING * int(self._span + 1) // 2)
        bins = np.arange(size // 2 + 1)
        doubled = fft(self._by_step(np.ones(self._rows)), size)[2 * bins % size]
        periods = range(4, int(min(_MAX_PERIOD, self._span / 4)) + 1)
        combs, of_periods = _combs(periods, size), np.zeros(len(periods))
        for part in self._parts():
            waves = rfft(self._summed[part], size)
            # The regression on a cosine and a sine, with their 2 × 2 Gram matrix as two complex sums.
            own, past = waves[:, 0], waves[:, 1:]
            squares = np.einsum("skf,skf->sf", past.view(float), past.view(float))
            plain = self._rows * (1 + 1e-6) - squares[:, ::2] - squares[:, 1::2]
            skew = doubled - np.einsum("skf,skf->sf", past, past)
            shares = (
                2 * (plain * np.abs(own) ** 2 - (skew.conj() * own**2).real) / (plain**2 - np.abs(skew) ** 2)
            )
            shares *= (bins >= _MIN_CYCLES * size / self._span) / self._background(shares)
            ratios = self._ratios(shares, part)
            series, best = divmod(int(ratios.argmax()), len(bins))
            yield _Proposal(
                ratios.max(), 2, self._span, [TimeTerm("season", best / size)], part.start + series
            )
            yield from self._strongest_wave(part, waves)
            of_periods = np.maximum(of_periods, self._ratios((combs @ shares.T).T, part).max(0))
        for period, ratio in zip(periods, of_periods, strict=True):
            yield _Proposal(ratio, period - 1, len(periods), harmonics(period, period), 0)

    def _strongest_wave(self, part: slice, waves: np.ndarray) -> Iterator[_Proposal]:
        """The own past nearly explains a very strong wave, so its peak is too narrow for the grid."""
        values, size = self._values[part], 2 * (waves.shape[2] - 1)
        # A series is a sum of its vectors, and so its transform is one of theirs.
        squares = np.square(values[:, None] @ self._vectors[part].swapaxes(1, 2) @ waves.view(float))[:, 0]
        power = squares[:, ::2] + squares[:, 1::2]
        power[:, : int(_MIN_CYCLES * size / self._span) + 1] = 0
        series, best = divmod(int(power.argmax()), power.shape[1])
        if 2 * power.max() <= _STRONG_SHARE * self._rows * np.square(values[series]).sum():
            return
        from scipy.optimize import minimize_scalar

        def unexplained(frequency: float) -> float:
            x = np.c_[TimeTerm("season", frequency).columns(self._step, self._span), np.ones(self._rows)]
            return np.square(values[series] - x @ np.linalg.lstsq(x, values[series], rcond=None)[0]).sum()

        bounds = (best - 1) / size, min((best + 1) / size, 0.5)
        terms = [
            TimeTerm("season", float(minimize_scalar(unexplained, bounds=bounds, options={"xatol": 1e-10}).x))
        ]
        own = slice(part.start + series, part.start + series + 1)
        yield _Proposal(self._ratios(self._shares(terms, own), own).item(), 2, self._span, terms, own.start)

    def _background(self, shares: np.ndarray) -> np.ndarray:
        """How far the neighbouring frequencies exceed chance. A season is a line, and not a broad peak."""
        from scipy.ndimage import median_filter

        reach = _NEIGHBOURS // 2
        padded = np.pad(shares[:, ::_PADDING], [(0, 0), (reach, reach)], "reflect")
        # The filter is many times as fast in one dimension.
        medians = median_filter(padded.ravel(), _NEIGHBOURS).reshape(padded.shape)[:, reach:-reach]
        excess = (medians * self._rows / (2 * np.log(2))).repeat(_PADDING, 1)[:, : shares.shape[1]]
        return np.maximum(excess, 1)

    def refine(self, found: _Proposal, known: Sequence[TimeTerm]) -> Sequence[TimeTerm]:
        """The grid is too coarse for a strong wave, and the own past blurs the place of a large shift."""
        from scipy.optimize import minimize_scalar

        term, series = found.terms[0], slice(found.series, found.series + 1)
        if term.kind == "shift":
            values = self._values[found.series]
            sums, counts = self._by_step(np.stack([values - values.mean(), np.ones(self._rows)])).cumsum(1)
            is_near = np.abs(np.arange(len(sums)) + 1 - term.value) <= 5
            gains = is_near * sums**2 / np.maximum(counts * (self._rows - counts), 1)
            return [TimeTerm("shift", int(gains.argmax()) + 1)]
        if term.kind == "trend":
            for degree in range(1, found.degrees):
                gain = found.ratio - self._ratios(self._shares(found.terms[:degree], series), series).item()
                if not found._replace(ratio=gain, degrees=found.degrees - degree).is_significant(self.count):
                    return found.terms[:degree]
            return found.terms
        if len(found.terms) > 1:
            return found.terms

        def loss(frequency: float) -> float:
            return -self._ratios(self._shares([TimeTerm("season", frequency)], series), series).item()

        reach = 1 / (_PADDING * self._span)
        bounds = term.value - reach, min(term.value + reach, 0.5)
        best = minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-5 * reach})
        if loss(term.value) < best.fun:
            best.x, best.fun = term.value, loss(term.value)
        multiples = [round(best.x / each.value) * each.value for each in known if each.kind == "season"]
        for frequency in (*multiples, 1 / round(1 / best.x), float(Fraction(best.x).limit_denominator(24))):
            if (
                abs(frequency - best.x) < 2 * reach
                and frequency <= 0.5
                and loss(frequency) < best.fun + _ROUND_PERIOD_LOSS
            ):
                return [TimeTerm("season", frequency)]
        return [TimeTerm("season", float(best.x))]
