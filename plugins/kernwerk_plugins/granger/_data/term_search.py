"""The search for seasons, trends and level shifts."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from kernwerk_plugins.granger._data.clock import is_dense
from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._data.terms import TimeTerm, harmonics, subtract_terms, term_columns

# For each kind of term, after a Bonferroni correction over the series and the candidates.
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
_CHUNK_ENTRIES = 1_000_000


class _Proposal(NamedTuple):
    #: The likelihood ratio statistic, on as many degrees of freedom as the terms have columns.
    ratio: float
    degrees: int
    tests: float
    terms: list[TimeTerm]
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
    for _ in range(_MAX_ROUNDS if seasons or trends else 0):
        rest = subtract_terms(values, terms, panel, by_trial, selective=False)[0] if terms else values
        search = _TermSearch(_with_components(rest, rows), panel, rows, lags)
        room = len(rows) / _ROWS_PER_COLUMN - term_columns(terms, panel).shape[1]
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
        terms += new
    if len(terms) > len(given):
        has = subtract_terms(values, terms, panel, by_trial, selective=False)[1]
        terms = [
            term
            for term, kept in zip(terms, has, strict=True)
            if kept.any() or term in given or term.kind == "season"
        ]
    return terms


def _same(a: TimeTerm, b: TimeTerm) -> bool:
    return a.kind == b.kind and abs(a.value - b.value) < 1e-12


def _with_components(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    from sklearn.utils.extmath import randomized_svd

    values = np.nan_to_num(values - values[rows].mean(0))
    scales = values[rows].std(0)
    values = values / np.where(scales > 1e-6, scales, np.inf)
    parts, is_persistent = [values], _is_persistent(values[rows].T, values[rows - 1].T)
    # A random walk mixed with a stationary series would pass for stationary, and its drift for a trend.
    for alike in (values[:, is_persistent], values[:, ~is_persistent]):
        count = min(_COMPONENTS, alike.shape[1] - 1)
        if count > 0:
            parts.append(alike @ randomized_svd(alike[rows], count, random_state=0)[2].T)
    return np.concatenate(parts, 1)


def _is_persistent(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    """For centred (series, rows)."""
    slopes = (now * before).sum(1) / np.maximum(np.square(before).sum(1), 1e-300)
    return slopes > min(_PERSISTENT, 1 - 15 / now.shape[1])


class _TermSearch:
    """Each series' regression on its own past, and what a further term would add to it."""

    def __init__(self, values: np.ndarray, panel: Panel, rows: np.ndarray, lags: int) -> None:
        self.count, self._rows, self._span = values.shape[1], len(rows), panel.step.max()
        self._values, self._step = values[rows].T, panel.step[rows].astype(int)
        self._spare = len(rows) - lags - 3
        past = np.stack([np.ones_like(self._values), *(values[rows - k - 1].T for k in range(lags))], 1)
        sizes, vectors = np.linalg.eigh(past @ past.swapaxes(1, 2))
        scales = np.where(sizes > 1e-12 * sizes[:, -1:], np.abs(sizes), np.inf) ** -0.5
        basis = (vectors * scales[:, None]).swapaxes(1, 2) @ past
        rest = self._values - np.einsum("sk,skt->st", np.einsum("skt,st->sk", basis, self._values), basis)
        norms = np.linalg.norm(rest, axis=1, keepdims=True)
        #: (series, 1 + basis, rows): the residuals with norm 1, and an orthonormal basis of the past.
        self._vectors = np.concatenate([(rest / np.maximum(norms, 1e-7))[:, None], basis], 1)
        self._discounts = np.where(_is_persistent(self._values, past[:, 1]), _DISCOUNT, 1.0)

    def _ratios(self, shares: np.ndarray, series: slice | int = slice(None)) -> np.ndarray:
        """From the shares of the residuals' variance that terms explain, (series, candidates)."""
        return -self._spare * self._discounts[series, None] * np.log1p(-shares.clip(0, 1 - 1e-12))

    def _shares(self, terms: Sequence[TimeTerm], series: slice) -> np.ndarray:
        columns = np.concatenate([term.columns(self._step, self._span) for term in terms], 1)
        products = self._vectors[series] @ columns
        gram = columns.T @ columns - products[:, 1:].swapaxes(1, 2) @ products[:, 1:]
        ridge = 1e-9 * self._rows * np.eye(columns.shape[1])
        return (products[:, :1] @ np.linalg.solve(gram + ridge, products[:, :1].swapaxes(1, 2)))[:, 0]

    def _by_step(self, vectors: np.ndarray) -> np.ndarray:
        """Sums over the trials, on a grid of all steps."""
        from scipy.sparse import csr_array

        places = csr_array((np.ones(self._rows), (np.arange(self._rows), self._step)))
        return (vectors.reshape(-1, self._rows) @ places).reshape(*vectors.shape[:-1], -1)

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
            sums = np.square(self._by_step(self._vectors[part]).cumsum(2))
            ratios = self._ratios(is_long * sums[:, 0] / np.maximum(counts - sums[:, 1:].sum(1), 1e-6), part)
            series, step = divmod(int(ratios.argmax()), len(counts))
            yield _Proposal(ratios.max(), 1, _SHIFT_TESTS, [TimeTerm("shift", step + 1)], part.start + series)

    def seasons(self) -> Iterator[_Proposal]:
        from scipy.fft import fft, next_fast_len, rfft

        size = 2 * next_fast_len(_PADDING * int(self._span + 1) // 2)
        bins = np.arange(size // 2 + 1)
        doubled = fft(self._by_step(np.ones(self._rows)), size)[2 * bins % size]
        periods = range(4, int(min(_MAX_PERIOD, self._span / 4)) + 1)
        for part in self._parts():
            waves = rfft(self._by_step(self._vectors[part]), size)
            # The regression on a cosine and a sine, with their 2 × 2 Gram matrix as two complex sums.
            plain = self._rows * (1 + 1e-6) - np.square(np.abs(waves[:, 1:])).sum(1)
            skew, own = doubled - np.square(waves[:, 1:]).sum(1), waves[:, 0]
            shares = (
                2 * (plain * np.abs(own) ** 2 - (skew.conj() * own**2).real) / (plain**2 - np.abs(skew) ** 2)
            )
            shares *= (bins >= _MIN_CYCLES * size / self._span) / self._background(shares)
            ratios = self._ratios(shares, part)
            series, best = divmod(int(ratios.argmax()), len(bins))
            yield _Proposal(
                ratios.max(), 2, self._span, [TimeTerm("season", best / size)], part.start + series
            )
            yield from self._strongest_wave(part, size)
            for period in periods:
                own_bins = (np.arange(1, period // 2 + 1) * size / period).round().astype(int)
                ratio = self._ratios(shares[:, own_bins].sum(1, keepdims=True), part).max()
                yield _Proposal(ratio, period - 1, len(periods), harmonics(period, period), part.start)

    def _strongest_wave(self, part: slice, size: int) -> Iterator[_Proposal]:
        """The own past nearly explains a very strong wave, so its peak is too narrow for the grid."""
        from scipy.fft import rfft
        from scipy.optimize import minimize_scalar

        values = self._values[part]
        power = np.square(np.abs(rfft(self._by_step(values), size)))
        power[:, : int(_MIN_CYCLES * size / self._span) + 1] = 0
        series, best = divmod(int(power.argmax()), power.shape[1])
        if 2 * power.max() <= _STRONG_SHARE * self._rows * np.square(values[series]).sum():
            return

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

        medians = median_filter(shares[:, ::_PADDING], (1, _NEIGHBOURS), mode="mirror")
        excess = (medians * self._rows / (2 * np.log(2))).repeat(_PADDING, 1)[:, : shares.shape[1]]
        return np.maximum(excess, 1)

    def refine(self, found: _Proposal, known: Sequence[TimeTerm]) -> list[TimeTerm]:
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
