"""The steps that take out of the series what would make false edges or hide true ones, in order."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kernwerk import Scaler
from kernwerk.utils import as_list
from kernwerk_plugins.granger._data.dependence import redundant_channels
from kernwerk_plugins.granger._data.outliers import mask_outliers
from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._data.term_search import find_terms
from kernwerk_plugins.granger._data.terms import TimeTerm, harmonics, note_terms, subtract_terms
from kernwerk_plugins.granger._data.trials import remove_trial_effects
from kernwerk_plugins.granger._messages import Messages

# A period that the user gives gets all its harmonics up to this many, and one for every 20 rows at most.
_MAX_HARMONICS, _ROWS_PER_HARMONIC = 12, 20


@dataclass(frozen=True)
class CleanedPanel:
    #: Standardised, with outliers as missing values.
    panel: Panel
    #: For each channel, what turns a standardised value back into the data's units.
    means: np.ndarray
    scales: np.ndarray
    offsets_removed: bool
    evoked_removed: bool
    terms: list[TimeTerm]
    #: The channels that are no causes, because they are combinations of others.
    redundant: list[int]

    @property
    def inputs(self) -> dict[str, list[int]]:
        """Each node's channels that are not redundant."""
        return {name: [c for c in own if c not in self.redundant] for name, own in self.panel.nodes.items()}

    @property
    def leverage(self) -> np.ndarray:
        """For each row, the fraction of its noise that was removed with the evoked response."""
        shared = np.bincount(self.panel.time_index)[self.panel.time_index]
        return np.where(shared > 1, 1 / shared, 0) * self.evoked_removed


def clean(
    panel: Panel,
    allowed: np.ndarray,
    messages: Messages,
    *,
    remove_outliers: int | str,
    remove_offsets: int | str,
    remove_evoked: int | str,
    seasons: Any,
    trends: int | str,
) -> CleanedPanel:
    """Deal with outliers, collinear columns, trial effects, and seasons and trends, in that order.

    `allowed` is from `allowed_edges`, and the settings are those of `granger`.
    """
    panel = mask_outliers(panel, bool(remove_outliers), messages)
    values, means, scales = standardise(panel.values)
    panel = replace(panel, values=values)
    redundant = redundant_channels(panel, allowed.sum(1) > 1, messages)
    values, offsets_removed, evoked_removed = remove_trial_effects(
        panel, remove_offsets, remove_evoked, messages
    )
    panel = replace(panel, values=values)

    # An evoked response holds every function of time that the trials share, whether it is removed or kept.
    terms = []
    if not (evoked_removed and np.array_equal(panel.step, panel.trial_step)):
        may_search = bool(remove_evoked) or panel.trials == 1
        find_seasons, find_trends = may_search and seasons in ("auto", True), may_search and bool(trends)
        terms = find_terms(
            panel, _given_seasons(seasons, len(values)), find_seasons, find_trends, offsets_removed
        )
    if terms:
        values = values.copy()
        values[:, panel.series], has_term = subtract_terms(
            values[:, panel.series], terms, panel, offsets_removed, selective=True
        )
        note_terms(terms, has_term, panel, messages)

    # What is left of a series that was all offset, response or season is rounding, and must not be scaled up.
    values, _, remaining_scales = standardise(np.where(np.nanstd(values, 0) > 1e-7, values, 0 * values))
    panel = replace(panel, values=values)
    return CleanedPanel(
        panel, means, scales * remaining_scales, offsets_removed, evoked_removed, terms, redundant
    )


def _given_seasons(seasons: Any, rows: int) -> list[TimeTerm]:
    """The harmonics of the periods that the setting gives, if any."""
    periods = [] if seasons in ("auto", True, False) else as_list(seasons)
    most = max(1, min(_MAX_HARMONICS, rows // _ROWS_PER_HARMONIC))
    return list(dict.fromkeys(term for period in periods for term in harmonics(period, most)))


def standardise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the means and the scales. A constant column becomes exactly 0."""
    tensor = torch.tensor(values)
    scaler = Scaler.of(tensor)
    varies = np.nanmax(values, 0) > np.nanmin(values, 0)
    scaled = np.where(varies, scaler.apply(tensor, torch.float64).numpy(), 0 * values)
    return scaled, scaler.mean.numpy(), scaler.scale.numpy()
