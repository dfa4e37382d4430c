"""What "auto" means for each setting of the gradient solver. All data is standardised."""

import math

from torch import Tensor, nn

#: The share of a network's run that a warm start may take.
WARM_START_FRACTION = 0.6
#: A run of fewer steps than this is a trial: it follows the start of the usual schedule, on its own loss.
TRIAL_STEPS = 500
#: How far above the warm start's validation error a model may lie.
WARM_START_TOLERANCE = 0.05
_MIN_STEPS = 1500
_RIDGE_STEP_FRACTION = 0.4
_BASE_LR = 0.05
_MEDIAN_GAUSSIAN_SQUARE = 0.455


def batch_size(rows: int) -> int:
    """The power of two nearest to √rows, from 32 to 512."""
    return min(max(2 ** round(math.log2(rows) / 2), 32), 512)


def epochs(rows: int, from_ridge: bool) -> int:
    """Enough for 1,500 steps or 8√rows, whichever is more. A start from ridge leaves less to do."""
    steps = max(_MIN_STEPS, 8 * math.sqrt(rows)) * (_RIDGE_STEP_FRACTION if from_ridge else 1)
    return max(2, math.ceil(steps / math.ceil(rows / batch_size(rows))))


def long_epochs(steps_per_epoch: int) -> int:
    return max(100, math.ceil(5000 / steps_per_epoch))


def patience(epochs: int) -> int:
    return max(3, math.ceil(epochs / 4))


def learning_rate(model: nn.Module) -> float:
    """Adam moves every weight alike, so a unit with more inputs moves further."""
    if (own := getattr(model, "default_lr", None)) is not None:
        return own
    inputs = [p[0].numel() for p in model.parameters() if p.ndim > 1 and len(p)]
    return _BASE_LR / math.sqrt(max([4, *inputs]))


def lr_scale(residuals: Tensor, solved: bool) -> float:
    """The factor on the learning rate after a warm start. At the full rate, steps would undo a close fit."""
    return min(residuals.square().mean().sqrt().item(), 1.0) * (0.1 if solved else 1)


def robust_variance_ratio(residuals: Tensor) -> float:
    """The share of the residuals' variance outside their tails: the noise that a saturating loss sees."""
    robust = (residuals - residuals.quantile(0.5, 0)).square().quantile(
        0.5, 0
    ).sum() / _MEDIAN_GAUSSIAN_SQUARE
    return min((robust / residuals.var(0).sum().clamp_min(1e-30)).item(), 1.0)
