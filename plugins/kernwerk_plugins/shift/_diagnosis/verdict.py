"""The conclusions of a comparison, topic by topic: the recommendation first, and what to do last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kernwerk.report import format_number
from kernwerk.utils import list_some
from kernwerk_plugins.shift._diagnosis.choice import MIN_GAIN, count_wins, has_clear_gain, has_gain
from kernwerk_plugins.shift._diagnosis.coverage import COVERAGE_LEVEL
from kernwerk_plugins.shift._diagnosis.diagnosis import Diagnosis
from kernwerk_plugins.shift._diagnosis.explanation import (
    Topic,
    advise,
    describe_new_rows,
    describe_rise,
    group_name,
)
from kernwerk_plugins.shift._diagnosis.findings import Finding
from kernwerk_plugins.shift._statistics import LEVEL, paired_interval

if TYPE_CHECKING:
    import pandas as pd

# The relative gain over a constant predictor that a model needs, and the scaled HSIC from
# which a dependence is mentioned without being significant.
_MIN_SKILL, _STRONG_DEPENDENCE = 0.03, 0.2
_POOR_COVERAGE = 0.75
_NAMED_MEMBERS = 3


def verdict_topics(found: Diagnosis, rows: int) -> list[Topic]:
    """The conclusions, in at most six lines: the recommendation first, and what to do last."""
    every = [
        _describe_choice(found, rows),
        describe_hsic(found.findings, found.groups),
        describe_rise(found),
        _describe_coverage(found),
        describe_new_rows(found),
        advise(found),
    ]
    return [topic for topic in every if topic]


def _describe_choice(found: Diagnosis, rows: int) -> Topic:
    choice, control, worst = found.choice, found.findings[0], found.choice.worst
    error, constant = format_number(choice.error), format_number(found.constant_error)
    lowest = min(found.findings, key=lambda each: each.error)
    if choice.error >= (1 - _MIN_SKILL) * found.constant_error:
        merit = f"Do not rely on it: its error is {error}, and a constant's {constant}."
    elif paired_interval(choice.errors, found.constant_errors[None], found.groups).sign >= 0:
        merit = f"Its held-out error is {error}, but its lead over a constant ({constant}) may be chance."
    elif choice is control:
        merit = f"Its held-out error is {error}, and a constant's {constant}."
    elif len(choice.outcome.parts()) > 1 and lowest.error < choice.error:
        merit = f"Its held-out error is {error}; {lowest.name}'s {format_number(lowest.error)} may be chance."
    else:
        merit = f"Its held-out error is {error}, and the control's {format_number(control.error)}."
    stored = (
        f"The stored model is {choice.name} ({choice.outcome.final_setting}), refitted on all {rows:,} rows."
    )
    if len(choice.groups) > 1:
        stored += (
            f" Its worst {found.unit} is {format_number(worst['error'])}, in {group_name(worst['group'])}."
        )
    details = [stored, f"Ignoring the features altogether gives {constant}."]
    if choice is not control and not choice.outcome.method.uses_hsic:  # That comes with the verdict on HSIC.
        details.append(_describe_difference(choice, control))
    if len(found.findings) > 1:
        details.append(f"As the best of {len(found.findings)}, its error is slightly optimistic.")
    details += _describe_dependence(found.dependence, choice)
    names = [method.name for method, _, _ in sorted(choice.outcome.parts(), key=lambda part: -part[2])]
    members = ", ".join(names) if len(names) <= _NAMED_MEMBERS else f"{len(names)} methods"
    name = f"stack of {members}" if choice.outcome.members else choice.name
    return Topic(f"Recommended: {name}. {merit}", details)


def describe_hsic(findings: Sequence[Finding], groups: np.ndarray) -> Topic | None:
    control, tried = findings[0], [found for found in findings if found.outcome.method.uses_hsic]
    if not tried:
        return None
    best = min(
        tried,
        key=lambda found: (not has_clear_gain(found, control), not has_gain(found, control), found.error),
    )

    def gain(found: Finding) -> str:
        return f"{found.name} has {1 - found.error / control.error:.1%} less error"

    if has_clear_gain(best, control):
        squared = next((found for found in findings[1:] if found.name == "mse"), None)
        lowest = min((found for found in tried if has_gain(found, control)), key=lambda found: found.error)
        line = f"HSIC helped: {gain(best)} than {control.name}"
        if squared and paired_interval(best.errors, squared.errors, groups).sign >= 0:
            line += ", but not clearly less than plain mse."
        else:
            line += "." if lowest is best else f", and less surely, {gain(lowest)}."
    elif has_gain(best, control):
        doubt = "in a minority of the groups" if best.difference.sign < 0 else "that may be chance"
        line = f"HSIC may have helped: {gain(best)} than {control.name}, but {doubt}."
    elif best.outcome.fallbacks > 0.5:
        line = "HSIC did not help: its fits mostly ended as their squared-error warm start."
    elif best.difference.sign > 0 and best.error > (1 + MIN_GAIN) * control.error:
        line = "HSIC did not help: it made the model worse."
    else:
        line = "HSIC did not help: it made no clear difference."
    details = [_describe_difference(found, control) for found in sorted(tried, key=lambda f: f is not best)]
    details += [
        f"In {found.outcome.fallbacks:.0%} of its fits, {found.name} fell behind its warm start on the "
        "squared error, and kept that model."
        for found in tried
        if found.outcome.fallbacks
    ]
    return Topic(line, details)


def _describe_coverage(found: Diagnosis) -> Topic | None:
    table = found.coverage.dropna()
    if not len(table):
        return None
    kind = f"{COVERAGE_LEVEL:.0%} {'prediction sets' if found.classification else 'intervals'}"
    coverage, worst = table["coverage"].mean(), table.loc[table["coverage"].idxmin()]
    if len(found.choice.groups) == 1:
        line = f"Its {kind} covered {coverage:.0%} of the test file"
        details = ["That was without the test file, on which the stored ones are calibrated too."]
    else:
        line = f"Its {kind} covered {coverage:.0%} in held-out groups"
        details = [f"The least was {worst['coverage']:.0%}, in {group_name(worst['group'])}."]
    line += ": do not trust them without labelled rows." if coverage < _POOR_COVERAGE else "."
    details += [
        "That is no guarantee for any one site, or for a larger shift than these.",
        f"Calibrated on random rows, they covered {table['random_coverage'].mean():.0%}.",
    ]
    return Topic(line, details)


def _describe_dependence(dependence: pd.DataFrame, choice: Finding) -> list[str]:
    own = dependence[dependence["method"] == choice.name].sort_values("dependence", ascending=False)
    is_sure = own["q_value"] <= 1 - LEVEL
    sure = list_some(own["feature"][is_sure])
    strong = list_some(own["feature"][~is_sure & (own["dependence"] > _STRONG_DEPENDENCE)])
    sentences = []
    if sure:
        sentences.append(f"The residuals still depend on {sure}, so a shift there can move its error.")
    if strong:
        sentences.append(f"The residuals seem to depend on {strong}, but the data is too little to be sure.")
    if len(own) and not sentences:
        sentences.append("The residuals show no clear dependence on any feature.")
    return sentences


def _describe_difference(found: Finding, control: Finding) -> str:
    value, low, high = found.difference
    if control.error == 0:
        return f"{found.name} has an error of {format_number(value)}, and {control.name} none."
    value, low, high = (100 * each / control.error for each in (value, low, high))
    lower = (
        f", and is lower in {count_wins(found)} of {len(found.groups)} groups"
        if len(found.groups) > 1
        else ""
    )
    return (
        f"The error of {found.name} is {abs(value):.1f}% {'below' if value < 0 else 'above'} that of "
        f"{control.name} ({LEVEL:.0%} interval {low:+.1f}% to {high:+.1f}%){lower}."
    )
