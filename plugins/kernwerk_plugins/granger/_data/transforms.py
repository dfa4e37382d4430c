"""Logarithms, differences and ranks, as the user asks for them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from kernwerk import KernwerkError
from kernwerk.utils import as_list, validate_settings
from kernwerk_plugins.granger._data.panel import Panel, match_columns
from kernwerk_plugins.granger._messages import Messages, format_names


def apply_transforms(panel: Panel, transform: Any, messages: Messages) -> Panel:
    """A mapping may name numeric covariates too, and a later key overrides an earlier one."""
    if isinstance(transform, Mapping):
        numeric = [*range(panel.series.stop), *(own[0] for own in panel.covariates.values() if not own[1:])]
        steps: dict[int, tuple[Any, ...]] = {
            numeric[place]: tuple(map(str, as_list(given)))
            for key, given in transform.items()
            for place in match_columns("transform", key, [panel.channels[channel] for channel in numeric])
        }
    else:
        steps = dict.fromkeys(range(panel.series.stop), tuple(map(str, as_list(transform))))
    values = panel.values.copy()
    for sequence in dict.fromkeys(filter(None, steps.values())):
        channels = sorted(channel for channel, own in steps.items() if own == sequence)
        names = [panel.channels[channel] for channel in channels]
        for step in sequence:
            values[:, channels] = _apply_transform(step, values[:, channels], panel, names)
        messages.note(f"Transformed by {', then '.join(sequence)}: {format_names(names)}.")
    lost = max((sequence.count("diff") for sequence in steps.values()), default=0)
    if not (panel.run_length >= lost).any():
        raise KernwerkError("The series are too short for so many differences. Give longer ones.")
    return replace(panel, values=values).without_starts(lost)


@validate_settings
def _apply_transform(
    transform: Literal["log", "diff", "rank"], values: np.ndarray, panel: Panel, names: list[str]
) -> np.ndarray:
    if transform == "diff":
        return panel.differences(values)
    if transform == "rank":
        return normal_scores(values)
    if (values <= 0).any():
        row, column = np.argwhere(values <= 0)[0]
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
