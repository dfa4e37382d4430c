"""The conclusions of a comparison, as paragraphs: the recommendation first, and what to do last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kernwerk.report import format_number
from kernwerk_plugins.shift._diagnosis import explanation
from kernwerk_plugins.shift._diagnosis.choice import MIN_GAIN, helped, wins
from kernwerk_plugins.shift._diagnosis.coverage import COVERAGE_LEVEL
from kernwerk_plugins.shift._diagnosis.diagnosis import Diagnosis
from kernwerk_plugins.shift._diagnosis.findings import Finding
from kernwerk_plugins.shift._statistics import LEVEL, paired_interval

if TYPE_CHECKING:
    import pandas as pd

# Round conventions: the relative gain over a constant predictor that a model needs, and the scaled HSIC from
# which a dependence is mentioned without being significant.
_MIN_SKILL, _STRONG_DEPENDENCE = 0.03, 0.2
_POOR_COVERAGE = 0.75
_LISTED = 5


def paragraphs(found: Diagnosis, rows: int) -> list[str]:
    parts = [
        _recommendation(found, rows),
        describe_hsic(found.findings, found.groups),
        [*explanation.why_it_rose(found), *_residuals(found.dependence, found.choice)],
        _coverage(found),
        explanation.new_rows(found),
        explanation.what_to_do(found),
    ]
    return [" ".join(sentences) for sentences in parts if sentences]


def _recommendation(found: Diagnosis, rows: int) -> list[str]:
    choice, control, worst = found.choice, found.findings[0], found.choice.worst
    where = f", and {format_number(worst['error'])} at worst, in {explanation.group_name(worst['group'])}" * (
        len(choice.groups) > 1
    )
    sentences = [
        f"Recommended: {choice.name} ({choice.outcome.final_setting}), refitted on all {rows:,} rows.",
        f"Its {found.unit} on held-out data is {format_number(choice.error)}{where}.",
    ]
    if choice is not control and not choice.outcome.method.uses_hsic:  # That comes with the verdict on HSIC.
        sentences.append(_describe_difference(choice, control))
    if len(found.findings) > 1 and not choice.outcome.members:
        sentences.append(f"As the best of {len(found.findings)}, its error is a little flattering.")
    elif (least := min(found.findings, key=lambda each: each.error)).error < (1 - _MIN_SKILL) * choice.error:
        sentences.append(
            f"{least.name} shows {format_number(least.error)}. The stored weights take that into account, "
            "which the stack's own figure cannot."
        )
    if found.new_rows is not None:
        sentences.append("These errors are those of held-out training rows, as the test file has no targets.")
    constant = f"ignoring the features, at {format_number(found.constant_error)}"
    if choice.error >= (1 - _MIN_SKILL) * found.constant_error:
        return [*sentences, f"Do not rely on it: it is not clearly better than {constant}."]
    if paired_interval(choice.errors, found.constant_errors[None], found.groups).sign >= 0:
        return [*sentences, f"The held-out rows are too few to be sure that it beats {constant}."]
    return [*sentences, f"Ignoring the features altogether gives {format_number(found.constant_error)}."]


def describe_hsic(findings: Sequence[Finding], groups: np.ndarray) -> list[str]:
    control, tried = findings[0], [found for found in findings if found.outcome.method.uses_hsic]
    if not tried:
        return []
    best = min(tried, key=lambda found: (not helped(found, control), found.error))
    if helped(best, control):
        opening = "HSIC helped."
    elif best.outcome.fallbacks > 0.5:
        opening = "HSIC did not help: its fits mostly ended as their squared-error warm start."
    elif best.difference.sign < 0 and best.error < (1 - MIN_GAIN) * control.error:
        opening = "HSIC did not help reliably: its gain comes from a minority of the groups."
    elif best.difference.sign > 0 and best.error > (1 + MIN_GAIN) * control.error:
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


def _coverage(found: Diagnosis) -> list[str]:
    if not len(table := found.coverage.dropna()):
        return []
    kind, worst = (
        "prediction sets" if found.classification else "intervals",
        table.loc[table["coverage"].idxmin()],
    )
    least = f", and {worst['coverage']:.0%} at least, in {explanation.group_name(worst['group'])}" * (
        len(table) > 1
    )
    coverage, level = table["coverage"].mean(), f"{COVERAGE_LEVEL:.0%}"
    how = f"Its {level} {kind} are calibrated on held-out groups. In a further group they covered"
    if len(found.choice.groups) == 1:
        how = f"Its {level} {kind} are calibrated on the test file too. Without it, they covered there"
    caveat = "That is no guarantee for any one site, or for a larger shift than these."
    if coverage < _POOR_COVERAGE:
        caveat = "That is far too little, so do not trust them at a new site without labelled rows."
    random = f"Calibrated on random rows, they covered {table['random_coverage'].mean():.0%}."
    return [f"{how} {coverage:.0%}{least}.", caveat, random]


def _residuals(dependence: pd.DataFrame, choice: Finding) -> list[str]:
    own = dependence[dependence["method"] == choice.name].sort_values("dependence", ascending=False)
    is_sure = own["q_value"] <= 1 - LEVEL
    sure, strong = (
        own["feature"][is_sure],
        own["feature"][~is_sure & (own["dependence"] > _STRONG_DEPENDENCE)],
    )
    sentences = [
        *[f"The residuals still depend on {_listed(sure)}, so a shift there can move its error."]
        * (len(sure) > 0),
        *[f"The residuals seem to depend on {_listed(strong)}, but the data is too little to be sure."]
        * (len(strong) > 0),
    ]
    return sentences or ["The residuals show no clear dependence on any feature."] * (len(own) > 0)


def _listed(names: pd.Series) -> str:
    return ", ".join(names.iloc[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)


def _describe_difference(found: Finding, control: Finding) -> str:
    value, low, high = found.difference
    if control.error == 0:
        return f"{found.name} has an error of {format_number(value)}, and {control.name} none."
    value, low, high = (100 * each / control.error for each in (value, low, high))
    lower = f", and is lower in {wins(found)} of {len(found.groups)} groups" * (len(found.groups) > 1)
    return (
        f"The error of {found.name} is {abs(value):.1f}% {'below' if value < 0 else 'above'} that of "
        f"{control.name} ({LEVEL:.0%} interval {low:+.1f}% to {high:+.1f}%){lower}."
    )
