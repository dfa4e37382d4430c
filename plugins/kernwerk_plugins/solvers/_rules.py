"""What "auto" means for each setting of the gradient solver.

All data is standardised. The numbers are empirical; `scripts/benchmark.py accuracy.hsic` measures them.
"""

import math

from torch import Tensor, nn

# The largest fraction of a network's run that the warm start may take.
_WARM_START_FRACTION = 0.6
# A run of fewer steps is taken as a quick test: it follows the start of the usual schedule, and a network
# gets no warm start.
_TRIAL_STEPS = 500
# The relative rise in validation error, over the warm start's, at which a later model is still kept.
_WARM_START_TOLERANCE = 0.05
# Small data sets get a fixed budget of steps, since their epochs are short.
_MIN_STEPS = 1500
# A model that starts from ridge regression is already close to its optimum.
_RIDGE_STEP_FRACTION = 0.4
# Divided by √fan-in, this gives about Adam's usual 1e-3 to 3e-3 for layers of usual width.
_BASE_LR = 0.05
# The median of χ² with one degree of freedom. It turns a median square into a variance.
_MEDIAN_GAUSSIAN_SQUARE = 0.455
# Where ridge regression has already minimised the loss, steps mostly add noise.
_SOLVED_LR_SCALE = 0.1


def _auto_batch_size(rows: int) -> int:
    """The power of two nearest to √rows, from 32 to 512."""
    return min(max(2 ** round(math.log2(rows) / 2), 32), 512)


def _auto_epochs(rows: int, from_ridge: bool) -> int:
    """Enough for 1,500 steps or 8√rows, whichever is more. A start from ridge leaves less to do."""
    steps = max(_MIN_STEPS, 8 * math.sqrt(rows)) * (_RIDGE_STEP_FRACTION if from_ridge else 1)
    return max(2, math.ceil(steps / math.ceil(rows / _auto_batch_size(rows))))


def _long_epochs(steps_per_epoch: int) -> int:
    return max(100, math.ceil(5000 / steps_per_epoch))


def _auto_patience(epochs: int) -> int:
    return max(3, math.ceil(epochs / 4))


def _auto_lr(model: nn.Module) -> float:
    """Scale by 1/√fan-in: Adam moves every weight equally, so a unit with more inputs moves further."""
    if (own := getattr(model, "default_lr", None)) is not None:
        return own
    inputs = [p[0].numel() for p in model.parameters() if p.ndim > 1 and len(p)]
    return _BASE_LR / math.sqrt(max([4, *inputs]))


def _lr_scale(residuals: Tensor, solved: bool) -> float:
    """The factor on the learning rate after a warm start. At the full rate, steps would undo a close fit."""
    return min(residuals.square().mean().sqrt().item(), 1.0) * (_SOLVED_LR_SCALE if solved else 1)


def _robust_variance_ratio(residuals: Tensor) -> float:
    """The residuals' median-based variance over their plain one. A saturating loss ignores the tails."""
    robust = (residuals - residuals.quantile(0.5, 0)).square().quantile(
        0.5, 0
    ).sum() / _MEDIAN_GAUSSIAN_SQUARE
    return min((robust / residuals.var(0).sum().clamp_min(1e-30)).item(), 1.0)
