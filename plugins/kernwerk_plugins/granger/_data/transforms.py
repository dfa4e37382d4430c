"""Logarithms, differences and ranks, as the user asks for them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kernwerk import KernwerkError
from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.granger._messages import Messages, format_names
from kernwerk_plugins.granger._settings import as_names, matching


def transformed(panel: Panel, transform: Any, messages: Messages) -> Panel:
    """A mapping may name numeric covariates too, and a later key overrides an earlier one."""
    if isinstance(transform, Mapping):
        numeric = [*range(panel.series.stop), *(own[0] for own in panel.covariates.values() if not own[1:])]
        steps = {
            numeric[place]: tuple(as_names(given))
            for key, given in transform.items()
            for place in matching("transform", key, [panel.channels[channel] for channel in numeric])
        }
    else:
        steps = dict.fromkeys(range(panel.series.stop), tuple(as_names(transform)))
    values = panel.values.copy()
    for chain in dict.fromkeys(filter(None, steps.values())):
        channels = sorted(channel for channel, own in steps.items() if own == chain)
        names = [panel.channels[channel] for channel in channels]
        for step in chain:
            values[:, channels] = _applied(step, values[:, channels], panel, names)
        messages.note(f"Transformed by {', then '.join(chain)}: {format_names(names)}.")
    lost = max((chain.count("diff") for chain in steps.values()), default=0)
    if not (panel.run_length >= lost).any():
        raise KernwerkError("The series are too short for so many differences. Give longer ones.")
    return replace(panel, values=values).without_starts(lost)


def _applied(step: str, values: np.ndarray, panel: Panel, names: list[str]) -> np.ndarray:
    if step == "diff":
        return panel.differences(values)
    if step == "rank":
        return normal_scores(values)
    if len(wrong := np.argwhere(values <= 0)):
        row, column = wrong[0]
        raise KernwerkError(
            f"{names[column]!r} is {values[row, column]:g} at {panel.labels[row]}, which has no logarithm. "
            "Give that column another transform, such as rank."
        )
    return np.log(values)


def normal_scores(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, as quantiles of the standard normal distribution. NaN stays NaN."""
    from scipy.special import ndtri
    from scipy.stats import rankdata

    return ndtri(rankdata(values, axis=0, nan_policy="omit") / ((~np.isnan(values)).sum(0) + 1))
