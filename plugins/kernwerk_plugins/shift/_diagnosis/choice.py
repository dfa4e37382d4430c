"""Which method to recommend."""

from collections.abc import Sequence

import numpy as np

from kernwerk_plugins.shift._diagnosis.findings import Finding
from kernwerk_plugins.shift._statistics import paired_interval

#: A smaller relative gain does not count, even if it is significant.
MIN_GAIN = 0.01


def has_gain(found: Finding, control: Finding) -> bool:
    """Whether it has a gain that is large enough, and not the warm start's."""
    return found.error < (1 - MIN_GAIN) * control.error and found.outcome.fallbacks <= 0.5


def has_clear_gain(found: Finding, control: Finding) -> bool:
    """Whether that gain is also significant, and found in most groups."""
    return (
        has_gain(found, control) and found.difference.sign < 0 and 2 * count_wins(found) > len(found.groups)
    )


def count_wins(found: Finding) -> int:
    return int((found.groups["difference"] < 0).sum())


def weights_help(found: Finding, findings: Sequence[Finding], groups: np.ndarray) -> bool:
    """As `has_clear_gain`, against the same method without weights."""
    return any(
        _beats(found, plain, groups)
        for plain in findings
        if plain.name == found.outcome.method.unweighted_name
    )


def _beats(found: Finding, other: Finding, groups: np.ndarray) -> bool:
    lower = (found.groups["error"] < other.groups["error"]).sum()
    is_clear = paired_interval(found.errors, other.errors, groups).sign < 0
    return bool(is_clear and found.error < (1 - MIN_GAIN) * other.error and 2 * lower > len(found.groups))


def recommend(findings: Sequence[Finding], groups: np.ndarray) -> Finding:
    """The lowest error or a stack as good, never above the control. HSIC and weights need a gain."""

    def is_eligible(found: Finding) -> bool:
        method = found.outcome.method
        if method.is_weighted:
            return weights_help(found, findings, groups)
        parts = found.outcome.parts()
        if found.outcome.members and len(parts) == 1:
            # Only the offset can set such a stack apart from its method.
            alone = next(each for each in findings if each.name == parts[0][0].name)
            return parts[0][0].is_centred and found.error < (1 - MIN_GAIN) * alone.error
        return not method.uses_hsic or has_gain(found, findings[0])

    best = min(filter(is_eligible, findings), key=lambda found: found.error)
    stacks = (found for found in findings if len(found.outcome.parts()) > 1)
    return next((each for each in stacks if each.error < findings[0].error and _ties(each, best)), best)


def _ties(stack: Finding, best: Finding) -> bool:
    """The best of many in a few groups is often only the luckiest, and a mean of methods then does better."""
    leads = stack.groups["error"] - best.groups["error"]
    return len(leads) > 1 and bool(leads.mean() < leads.sem())
