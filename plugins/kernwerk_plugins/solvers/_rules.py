"""What "auto" means for each setting of the gradient solver. All data is standardised."""

import math

from torch import nn

#: The share of a network's run that a warm start may take.
WARM_SHARE = 0.6
#: A run of fewer steps than this is a trial: it follows the start of the usual schedule, on its own loss.
TRIAL_STEPS = 500
#: How far above the warm start's validation error a model may lie.
TOLERANCE = 0.05
_LEAST_STEPS = 1500
_LINEAR_SHARE = 0.4
_RATE = 0.05


def batch_size(rows: int) -> int:
    """The power of two nearest to √rows, from 32 to 512."""
    return min(max(2 ** round(math.log2(rows) / 2), 32), 512)


def epochs(rows: int, from_ridge: bool) -> int:
    """Enough for 1,500 steps or 8√rows, whichever is more. A start from ridge leaves less to do."""
    steps = max(_LEAST_STEPS, 8 * math.sqrt(rows)) * (_LINEAR_SHARE if from_ridge else 1)
    return max(2, math.ceil(steps / math.ceil(rows / batch_size(rows))))


def long_epochs(steps_per_epoch: int) -> int:
    return max(100, math.ceil(5000 / steps_per_epoch))


def patience(epochs: int) -> int:
    return max(3, math.ceil(epochs / 4))


def learning_rate(model: nn.Module) -> float:
    """Adam moves every weight alike, so a unit with more inputs moves further."""
    inputs = [p[0].numel() for p in model.parameters() if p.ndim > 1 and len(p)]
    return _RATE / math.sqrt(max([4, *inputs]))
