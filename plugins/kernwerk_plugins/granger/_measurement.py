"""Two faults of measurement that make an edge against the true direction.

Noise on a cause lets the past of its effect tell its true value. A filter that looks both ways puts a series'
future into its past, so that it seems to lead its own causes. One that only looks back leaves the same marks,
and cannot be told from it.
"""

import numpy as np
import torch

from kernwerk_plugins.granger._cleaning import CleanedPanel
from kernwerk_plugins.granger._design import Design
from kernwerk_plugins.granger._panel import Panel
from kernwerk_plugins.granger._seasons import centred_columns, subtract_terms

# By order, the standard errors by which noise must show. Two lags can mimic feedback, so they need proof.
_NOISE_ERRORS = {1: 0, 2: 3}

_MIN_ROWS = 60
# The least share of rows on straight lines, and how many times as many as chance puts near one.
_STRAIGHT_SHARE, _STRAIGHT_RATIO = 0.1, 5
# A series is smoothed below this roughness, in bands of so many frequencies. Chance leaves over 0.1.
_SMOOTHED, _BAND = 0.04, 10
# Series of the same kind differ in roughness by less than this factor.
_ROUGHER = 8
# Differences empty the lower frequencies, and a mean of two steps the higher. Neither looks a step ahead.
_LOWEST, _HIGHEST = 0.08, 0.4
# A moving mean of w steps gives the innovations a correlation of about −0.5 at lag w.
_WINDOW_CORRELATION, _MAX_WINDOW = -0.33, 100


def noise_p_values(design: Design, suspects: np.ndarray, significant: np.ndarray) -> np.ndarray:
    """(causes, effects): for the edges that are `suspects`, the p-value of "the effect is merely noisy".

    The hypothesis is a state-space model: the effect's true value follows its own last one or two and its
    other causes, and white noise is added. The test is Hansen's J of that model's moments. Other pairs get 0.
    """
    found, is_single = np.zeros(significant.shape), (design.effect.bincount() == 1).cpu().numpy()
    edges = np.argwhere(suspects & is_single & is_single[:, None])
    if not len(edges):
        return found
    lags, outputs = sorted({*design.lags, 2, 3, 4}), design.effect.cpu().numpy()
    rows, values = design.rows.cpu().numpy(), design.series.values
    earlier = [
        values[torch.from_numpy(design.panel.before(rows, lag)).to(values.device)] for lag in (0, *lags)
    ]
    # (rows, outputs, now and each lag)
    lagged = np.stack([design.controls.project_out(each).cpu().numpy() for each in earlier], 2)
    for cause, effect in edges:
        others = significant[:, effect] & (np.arange(len(found)) != cause)
        controls = lagged[:, others[outputs], 1:].reshape(len(rows), -1)
        own, causes = lagged[:, outputs == effect][:, 0], lagged[:, outputs == cause][:, 0, 1:]
        columns = np.hstack([own, causes])
        columns -= controls @ np.linalg.lstsq(controls.T @ controls, controls.T @ columns, rcond=None)[0]
        found[cause, effect] = max(_j_test(columns, order) for order in (1, 2))
    return found


def _j_test(columns: np.ndarray, order: int) -> float:
    """The columns are a series, so many of its last values, and the instruments for those."""
    from scipy.special import chdtrc

    now, past, instruments = columns[:, 0], columns[:, 1 : order + 1], columns[:, order + 1 :]
    of_now, of_past, rows = instruments.T @ now, instruments.T @ past, len(now)
    gram = instruments.T @ instruments
    weights = np.linalg.pinv(gram, hermitian=True)
    for _ in range(2):
        slopes = np.linalg.pinv(of_past.T @ weights @ of_past) @ of_past.T @ weights @ of_now
        errors = now - past @ slopes
        # The noise enters order + 1 consecutive errors, and gives the outer two −slope × its variance.
        shared = [errors[lag:] @ errors[: rows - lag] / rows for lag in range(order + 1)]
        if -shared[order] * np.sign(slopes[-1]) <= _NOISE_ERRORS[order] * shared[0] / rows**0.5:
            return 0.0
        lagged = sum(shared[lag] * instruments[lag:].T @ instruments[:-lag] for lag in range(1, order + 1))
        weights = np.linalg.pinv(shared[0] * gram + lagged + np.transpose(lagged), hermitian=True)
    moments = of_now - of_past @ slopes
    return float(chdtrc(len(moments) - order, abs(moments @ weights @ moments)))


def measure_roughness(raw: Panel, cleaned: CleanedPanel) -> np.ndarray:
    """For each node, the power in its emptiest band of frequencies over the typical power.

    That is 0 where a series shows the marks of interpolation or of a moving mean. `raw` has the series as
    they were before cleaning.
    """
    panel = cleaned.panel
    values, rows = panel.values[:, panel.series], panel.rows(2)
    if len(rows) < _MIN_ROWS:
        return np.ones(len(panel.nodes))
    if cleaned.terms:
        x = centred_columns(cleaned.terms, panel, cleaned.offsets_removed)
        values = subtract_terms(values, cleaned.terms, x, panel, selective=False)[0]
    innovations = np.stack([_innovations(column, rows) for column in values.T])
    is_marked = _are_interpolated(raw, rows) | _have_window(innovations)
    roughness = np.where(is_marked, 0, _notch_depths(innovations[:, rows]))
    return np.array([roughness[own].min() for own in panel.nodes.values()])


def doubtful_edges(roughness: np.ndarray, significant: np.ndarray, is_nonlinear: np.ndarray) -> np.ndarray:
    """(causes, effects): the edges whose direction smoothing may have made."""
    is_smoothed = roughness < _SMOOTHED
    looks_ahead = is_smoothed[:, None] & ~is_smoothed & (roughness > _ROUGHER * roughness[:, None])
    # One filter on both series makes a linear edge back. Smooth dynamics look alike, but are seldom linear.
    is_alike = (is_smoothed[:, None] | is_smoothed) & ~(is_nonlinear | is_nonlinear.T)
    return looks_ahead | (significant.T & (looks_ahead.T | is_alike))


def _innovations(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """What two lags leave, so that a slow or oscillating series is not taken for a smoothed one."""
    past = np.stack([np.ones(len(rows)), column[rows - 1], column[rows - 2]], 1)
    rest = np.zeros(len(column))
    rest[rows] = column[rows] - past @ np.linalg.lstsq(past, column[rows], rcond=None)[0]
    return rest if rest.std() > 1e-9 else 0 * rest


def _are_interpolated(raw: Panel, rows: np.ndarray) -> np.ndarray:
    values = raw.values[:, raw.series]
    steps = np.abs(values[rows] - values[rows - 1])
    bends = np.abs(values[rows] - 2 * values[rows - 1] + values[rows - 2])
    gaps = np.diff(np.sort(values[rows], 0), axis=0)
    least = 1e-6 * values[rows].std(0)
    # Rounding bends a line by up to two units of the last digit.
    tolerance = 2.5 * np.maximum(np.where(gaps > least, gaps, np.inf).min(0), least)
    is_moving = steps > 3 * tolerance
    straight, near = (((bends <= factor * tolerance) & is_moving).sum(0) for factor in (1, 2))
    is_clock = (bends <= tolerance).all(0)
    return (
        (straight > _STRAIGHT_SHARE * len(rows))
        & (straight > _STRAIGHT_RATIO * (near - straight))
        & ~is_clock
    )


def _notch_depths(innovations: np.ndarray) -> np.ndarray:
    from scipy.fft import rfft, rfftfreq
    from scipy.ndimage import uniform_filter1d

    # Tukey's window, on a tenth of the rows at each end. scipy.signal is slow to import.
    length = innovations.shape[1]
    ramp = np.minimum(np.arange(length), np.arange(length, 0, -1)) * 10 / length
    window = np.square(np.sin(np.pi / 2 * ramp.clip(max=1)))
    frequencies, power = rfftfreq(length), np.square(np.abs(rfft(innovations * window)))
    bands = uniform_filter1d(power, _BAND, mode="mirror")
    # A few spikes make ripples in the spectrum.
    is_rare = np.mean(np.square(np.square(innovations)), 1) > 20 * np.square(innovations.var(1))
    depths = bands[:, (frequencies > _LOWEST) & (frequencies < _HIGHEST)].min(1) / np.maximum(
        np.median(bands, 1), 1e-300
    )
    return np.where(is_rare | ~innovations.any(1), 1, depths)


def _have_window(innovations: np.ndarray) -> np.ndarray:
    from scipy.fft import irfft, rfft

    length = innovations.shape[1]
    sums = irfft(np.square(np.abs(rfft(innovations, 2 * length))))
    correlations = sums / np.maximum(sums[:, :1], 1e-300)
    windows = np.arange(3, min(_MAX_WINDOW, length // 5) + 1)
    is_window = correlations[:, windows] < min(_WINDOW_CORRELATION, -4 / length**0.5)
    # A cycle would come back after twice as many steps.
    echo = np.square(correlations[:, windows]) / 2 + length**-0.5
    return (is_window & (correlations[:, 2 * windows] < echo)).any(1)
