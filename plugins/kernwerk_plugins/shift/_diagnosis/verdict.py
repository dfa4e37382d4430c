"""The conclusions of a comparison, as sentences for the report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kernwerk_plugins.shift._diagnosis.findings import Finding
from kernwerk_plugins.shift._statistics import LEVEL, mean_over_groups, paired_interval

if TYPE_CHECKING:
    import pandas as pd

# These thresholds are round conventions. A smaller relative gain does not count, even if it is significant.
_MIN_GAIN = 0.01
# The ratio of held-out to random cross-validation error from which the shift is said to matter.
_NOTABLE_GAP = 1.1
# The relative gain over a constant predictor that a model needs, and the scaled HSIC from which a dependence
# is mentioned without being significant.
_MIN_SKILL, _STRONG_DEPENDENCE = 0.03, 0.2
_LISTED = 5


def helped(found: Finding, control: Finding) -> bool:
    """Whether the gain is significant, large enough, found in most groups, and not the warm start's."""
    clear = found.difference.sign < 0 and found.error < (1 - _MIN_GAIN) * control.error
    return clear and 2 * _wins(found) > len(found.groups) and found.outcome.fallbacks <= 0.5


def recommended(findings: Sequence[Finding]) -> Finding:
    """The method with the lowest error. Another loss replaces the control only if it has `helped`."""
    control = findings[0]
    eligible = [f for f in findings if f.outcome.method.role != "loss" or helped(f, control)]
    return min(eligible, key=lambda found: found.error)


def describe_hsic(findings: Sequence[Finding], groups: np.ndarray) -> list[str]:
    control, tried = findings[0], [found for found in findings if found.outcome.method.uses_hsic]
    if not tried:
        return []
    best = min(tried, key=lambda found: (not helped(found, control), found.error))
    if helped(best, control):
        opening = "HSIC helped."
    elif best.outcome.fallbacks > 0.5:
        opening = "HSIC did not help: its fits mostly ended as their squared-error warm start."
    elif best.difference.sign < 0 and best.error < (1 - _MIN_GAIN) * control.error:
        opening = "HSIC did not help reliably: its gain comes from a minority of the groups."
    elif best.difference.sign > 0 and best.error > (1 + _MIN_GAIN) * control.error:
        opening = "HSIC did not help: it made the model worse."
    else:
        opening = "HSIC did not help: it made no clear difference."
    sentences = [
        opening,
        *(_describe_difference(found, control) for found in sorted(tried, key=lambda f: f is not best)),
    ]
    sentences += [
        f"In {found.outcome.fallbacks:.0%} of its fits, {found.name} fell behind its warm start on the "
        "squared error, and kept that model."
        for found in tried
        if found.outcome.fallbacks
    ]
    squared = next((found for found in findings[1:] if found.name == "mse"), None)
    if helped(best, control) and squared and paired_interval(best.errors, squared.errors, groups).sign >= 0:
        sentences.append("But it is not clearly better than plain mse, so the gain may not be HSIC's own.")
    return [" ".join(sentences)]


def describe_choice(
    findings: Sequence[Finding], choice: Finding, unit: str, constant_errors: np.ndarray, groups: np.ndarray
) -> list[str]:
    """`constant_errors` are the rows' errors under a constant prediction."""
    worst = choice.worst
    where = f", and {worst['error']:.4g} in its worst group, {worst['group']}" * (len(choice.groups) > 1)
    lead = f"Recommended: {choice.name}. Its {unit} on held-out data is {choice.error:.4g}{where}."
    if choice is not findings[0]:
        lead += f" {_describe_difference(choice, findings[0])}"
    sentences = [
        lead + f" As the best of {len(findings)}, its error is a little flattering." * (len(findings) > 1)
    ]
    constant_error = mean_over_groups(constant_errors, groups)
    if (
        paired_interval(choice.errors, constant_errors[None], groups).sign < 0
        and choice.error < (1 - _MIN_SKILL) * constant_error
    ):
        sentences.append(f"Ignoring the features altogether gives {constant_error:.4g}.")
    else:
        sentences.append(
            "Do not rely on it: it is not clearly better than ignoring the features, "
            f"at {constant_error:.4g}."
        )
    if choice.error > _NOTABLE_GAP * choice.random_error:
        sentences.append(
            f"The shift matters: random cross-validation would have promised {choice.random_error:.4g}. "
            f"Expect about {choice.error:.4g} under a shift like these, and more under a larger one."
        )
    else:
        sentences.append(
            f"These shifts cost it little: random cross-validation gives {choice.random_error:.4g}. "
            "That says nothing about shifts of another kind."
        )
    return sentences


def describe_residuals(dependence: pd.DataFrame, choice: Finding) -> list[str]:
    own = dependence[dependence["method"] == choice.name].sort_values("dependence", ascending=False)
    is_sure = own["q_value"] <= 1 - LEVEL
    sure, strong = (
        own["feature"][is_sure],
        own["feature"][~is_sure & (own["dependence"] > _STRONG_DEPENDENCE)],
    )
    sentences = [
        *[f"Its residuals still depend on {_listed(sure)}, so a shift there can move its error."]
        * (len(sure) > 0),
        *[f"Its residuals seem to depend on {_listed(strong)}, but the data is too little to be sure."]
        * (len(strong) > 0),
    ]
    return sentences or ["Its residuals show no clear dependence on any feature."] * (len(own) > 0)


def _listed(names: pd.Series) -> str:
    return ", ".join(names.iloc[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)


def _describe_difference(found: Finding, control: Finding) -> str:
    value, low, high = found.difference
    if control.error == 0:
        return f"{found.name} has an error of {value:.4g}, and {control.name} none."
    value, low, high = (100 * each / control.error for each in (value, low, high))
    wins = f", and is lower in {_wins(found)} of {len(found.groups)} groups" * (len(found.groups) > 1)
    return (
        f"The error of {found.name} is {abs(value):.1f}% {'below' if value < 0 else 'above'} that of "
        f"{control.name} ({LEVEL:.0%} interval {low:+.1f}% to {high:+.1f}%){wins}."
    )


def _wins(found: Finding) -> int:
    return int((found.groups["difference"] < 0).sum())
