"""Seasons, trends and level shifts: functions of time that make unrelated series predict each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kernwerk_plugins.granger._data.panel import Panel, means_by
from kernwerk_plugins.granger._messages import Messages, format_names

# A series has a term if its Wald statistic exceeds this: about the 1% level.
_MIN_WALD = 8.0
# Every regression controls for the terms. Subtracting them as well distorts non-linear dynamics. It pays
# only where they are so much of a series' variance that its features would mostly be functions of time.
_DOMINANT_SHARE = 0.3
_MAX_AUTOCORRELATION = 0.995


@dataclass(frozen=True)
class TimeTerm:
    kind: Literal["season", "trend", "shift"]
    #: A season's frequency in cycles a step, a trend's degree, or the first step after a shift.
    value: float

    def columns(self, step: np.ndarray, span: float) -> np.ndarray:
        """At these steps, of series that run from 0 to `span`."""
        if self.kind == "shift":
            return (step >= self.value)[:, None].astype(float)
        if self.kind == "trend":
            return np.polynomial.Legendre.basis(int(self.value))(2 * step / span - 1)[:, None]
        angle = 2 * np.pi * self.value * step
        return np.c_[np.cos(angle), np.sin(angle)][:, : 1 if self.value == 0.5 else 2]


def harmonics(period: float, most: int) -> list[TimeTerm]:
    """All harmonics of a whole period are as good as a mean for each step of it."""
    return [TimeTerm("season", order / period) for order in range(1, min(int(period / 2), most) + 1)]


def term_columns(terms: Sequence[TimeTerm], panel: Panel) -> np.ndarray:
    return np.concatenate(
        [np.empty((len(panel.step), 0)), *(t.columns(panel.step, panel.step.max()) for t in terms)], 1
    )


def subtract_terms(
    values: np.ndarray, terms: Sequence[TimeTerm], panel: Panel, by_trial: bool, selective: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The values less the terms, and (terms, channels): which each has.

    `selective` subtracts only those, and only from the channels that they dominate.

    The fit allows for each series' autocorrelation (Cochrane and Orcutt). Least squares would put a jump into
    a random walk at another series' level shift.
    """
    x = term_columns(terms, panel)
    x = x - means_by(x, panel.trial * by_trial)
    term = np.repeat(np.arange(len(terms)), [t.columns(np.zeros(1), 1).shape[1] for t in terms])
    rows = panel.rows(1)
    now, before = (part - part.mean(0) for part in (x[rows], x[rows - 1]))
    y_now, y_before = (part - part.mean(0) for part in (values[rows], values[rows - 1]))
    grams = np.stack([now.T @ now, -now.T @ before - before.T @ now, before.T @ before])
    crosses = np.stack([now.T @ y_now, -now.T @ y_before - before.T @ y_now, before.T @ y_before])
    rho, ridge = np.zeros(values.shape[1]), 1e-8 * np.eye(x.shape[1])
    for _ in range(4):
        powers = rho ** np.arange(3)[:, None]
        gram, cross = (
            np.einsum("pc,pij->cij", powers, grams) + ridge,
            np.einsum("pc,pic->ci", powers, crosses),
        )
        inverse = np.linalg.inv(gram)
        weights = np.einsum("cij,cj->ci", inverse, cross)
        rest, rest_before = y_now - now @ weights.T, y_before - before @ weights.T
        rho = (rest * rest_before).sum(0) / np.maximum(np.square(rest_before).sum(0), 1e-300)
        rho = rho.clip(-_MAX_AUTOCORRELATION, _MAX_AUTOCORRELATION)
    noise = np.maximum(np.square(rest - rho * rest_before).mean(0), 1e-20)
    wald = np.square(weights) / np.einsum("cii->ci", inverse) / noise[:, None]
    has = (term == np.arange(len(terms))[:, None]) @ wald.T > _MIN_WALD
    if selective:
        kept = has[term].T & ((now @ weights.T).var(0) > _DOMINANT_SHARE * y_now.var(0))[:, None]
        gram = gram * kept[:, None] * kept[:, :, None] + ridge
        weights = np.linalg.solve(gram, (cross * kept)[:, :, None])[:, :, 0]
    return values - x @ weights.T, has


def note_terms(terms: Sequence[TimeTerm], has: np.ndarray, panel: Panel, messages: Messages) -> None:
    for kind in ("season", "trend", "shift"):
        own = [index for index, term in enumerate(terms) if term.kind == kind]
        if not own:
            continue
        values = sorted(terms[index].value for index in own)
        if kind == "season":
            periods = format_names([f"{period:.4g}" for period in periods_of(terms)], quoted=False)
            what = f"a season of {periods} steps"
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
