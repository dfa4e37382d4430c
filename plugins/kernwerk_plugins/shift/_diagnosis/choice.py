"""Which method to recommend."""

from collections.abc import Sequence

import numpy as np

from kernwerk_plugins.shift._diagnosis.findings import Finding
from kernwerk_plugins.shift._statistics import paired_interval

#: A round convention. A smaller relative gain does not count, even if it is significant.
MIN_GAIN = 0.01
# The share of the stack's error that one of its methods must save to replace it, and in how many groups. The
# best of several is flattered, while the stack's figure is that of weights from one group fewer than it has.
_GAIN_OVER_STACK, _MIN_GROUPS_OVER_STACK = 0.1, 4
# A gain that needs no more groups. The stack's held-out predictions would then say little of the final model.
_HUGE_GAIN = 2 / 3


def helped(found: Finding, control: Finding) -> bool:
    """Whether the gain is significant, large enough, found in most groups, and not the warm start's."""
    clear = found.difference.sign < 0 and found.error < (1 - MIN_GAIN) * control.error
    return clear and 2 * wins(found) > len(found.groups) and found.outcome.fallbacks <= 0.5


def wins(found: Finding) -> int:
    return int((found.groups["difference"] < 0).sum())


def beats(found: Finding, other: Finding, groups: np.ndarray, gain: float = MIN_GAIN) -> bool:
    """As `helped`, against any method."""
    lower = (found.groups["error"] < other.groups["error"]).sum()
    is_clear = paired_interval(found.errors, other.errors, groups).sign < 0
    return bool(is_clear and found.error < (1 - gain) * other.error and 2 * lower > len(found.groups))


def weights_helped(found: Finding, findings: Sequence[Finding], groups: np.ndarray) -> bool:
    return any(beats(found, twin, groups) for twin in findings if twin.name == found.outcome.method.twin)


def recommended(findings: Sequence[Finding], groups: np.ndarray) -> Finding:
    """The stack, unless one method clearly beats it. Another loss, or weights, count only if they helped."""

    def is_eligible(found: Finding) -> bool:
        method = found.outcome.method
        if method.is_weighted:
            return weights_helped(found, findings, groups)
        return method.role != "loss" or helped(found, findings[0])

    best = min(filter(is_eligible, findings), key=lambda found: found.error)
    default = next((found for found in findings if found.outcome.members), best)
    if len(parts := default.outcome.parts()) == 1:  # Only the offset sets such a stack apart from its method.
        alone = next(found for found in findings if found.name == parts[0][0].name)
        if is_eligible(alone) and default.error >= (1 - MIN_GAIN) * alone.error:
            default = alone
    if default is best:
        return best
    if best.outcome.method.is_weighted:  # It is in no stack.
        return best if beats(best, default, groups) else default
    wins_widely = (best.groups["error"] < default.groups["error"]).sum() >= _MIN_GROUPS_OVER_STACK
    return best if beats(best, default, groups, _GAIN_OVER_STACK if wins_widely else _HUGE_GAIN) else default
