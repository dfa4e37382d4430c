"""The steps that take out of the series what would make false edges or hide true ones, in order."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from kernwerk import Scaler
from kernwerk_plugins.granger._data.dependence import redundant_channels
from kernwerk_plugins.granger._data.outliers import without_outliers
from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._data.term_search import find_terms
from kernwerk_plugins.granger._data.terms import TimeTerm, harmonics, note_terms, subtracted
from kernwerk_plugins.granger._data.trials import without_trial_effects
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._settings import Settings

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


def clean(panel: Panel, settings: Settings, messages: Messages) -> CleanedPanel:
    panel = without_outliers(panel, bool(settings.remove_outliers), messages)
    values, means, scales = standardised(panel.values)
    panel = replace(panel, values=values)
    redundant = redundant_channels(panel, settings.allowed([*panel.nodes]).sum(1) > 1, messages)
    values, offsets, evoked = without_trial_effects(
        panel, settings.remove_offsets, settings.remove_evoked, messages
    )
    panel = replace(panel, values=values)
    most = max(1, min(_MAX_HARMONICS, len(values) // _ROWS_PER_HARMONIC))
    given = [*dict.fromkeys(term for period in settings.periods for term in harmonics(period, most))]
    # An evoked response holds every function of time that the trials share, whether it is removed or kept.
    is_wanted = settings.remove_evoked is not False or panel.trials == 1
    searches = settings.searches_seasons and is_wanted, bool(settings.trends) and is_wanted
    is_in_response = evoked and np.array_equal(panel.step, panel.trial_step)
    if terms := [] if is_in_response else find_terms(panel, given, *searches, offsets):
        values = values.copy()
        values[:, panel.series], has = subtracted(
            values[:, panel.series], terms, panel, offsets, selective=True
        )
        note_terms(terms, has, panel, messages)
    # What is left of a series that was all offset, response or season is rounding, and must not be scaled up.
    values, _, left = standardised(np.where(np.nanstd(values, 0) > 1e-7, values, 0 * values))
    return CleanedPanel(
        replace(panel, values=values), means, scales * left, offsets, evoked, terms, redundant
    )


def standardised(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the means and the scales. A constant column becomes exactly 0."""
    scaler = Scaler.of(tensor := torch.tensor(values))
    varies = np.nanmax(values, 0) > np.nanmin(values, 0)
    scaled = np.where(varies, scaler.apply(tensor, torch.float64).numpy(), 0 * values)
    return scaled, scaler.mean.numpy(), scaler.scale.numpy()
