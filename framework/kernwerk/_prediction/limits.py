"""Natural limits of targets, such as 0 for counts and prices, where the training targets show them."""

import torch
from torch import Tensor

from kernwerk._data.pilot import CLEAR_SKEW, skew_score

# So many rows at an extreme can be a pile-up; and an unlimited target would have crossed a limit so often.
_LEAST_PILE, _LEAST_CROSSINGS = 5, 3
# Targets crowd up to 100 if the gap to it is within the span of so many of the greatest, and within this.
_TOP_ROWS, _NEAR_100 = 10, 5.0


def natural_limits(targets: Tensor, predictions: Tensor, residuals: Tensor) -> Tensor:
    """(2, outputs): the lower and the upper limits, or ∓∞. All three are (rows, outputs) with NaN."""
    columns = zip(targets.T, predictions.T, residuals.T, strict=True)
    found = [_limits_of_output(y[~y.isnan()].double(), p[~r.isnan()], r[~r.isnan()]) for y, p, r in columns]
    return torch.tensor(found, dtype=torch.float64).T


def _limits_of_output(targets: Tensor, predictions: Tensor, residuals: Tensor) -> tuple[float, float]:
    values, counts = targets.unique(return_counts=True)
    lower, upper = -torch.inf, torch.inf
    if len(values) < 2:
        return lower, upper
    least, greatest, whole = values[0].item(), values[-1].item(), bool((values == values.round()).all())
    skew = skew_score(targets)
    if least >= 0:
        if whole or skew > CLEAR_SKEW or _would_cross(predictions, residuals):
            lower = 0.0
        if 0.5 < greatest <= 1:
            is_bounded = lower == 0 or greatest - least > 0.8 or skew < -CLEAR_SKEW
            if is_bounded or _would_cross(1 - predictions, residuals):
                lower, upper = 0.0, 1.0
        elif 50 < greatest <= 100:
            # A skew to the left says that the targets stop somewhere, so they must also crowd up to 100.
            top_span = greatest - targets.topk(min(_TOP_ROWS, len(targets))).values[-1].item()
            is_near = 100 - greatest <= min(top_span, _NEAR_100)
            if is_near if skew < -CLEAR_SKEW else _would_cross(100 - predictions, residuals):
                lower, upper = 0.0, 100.0
    if _piles_up(values, counts):
        lower = least
    if _piles_up(-values.flip(0), counts.flip(0)):
        upper = greatest
    return lower, upper


def _would_cross(margins: Tensor, residuals: Tensor) -> bool:
    """Whether errors of the usual sizes, with either sign, would exceed the rows' margins to a limit."""
    sizes = residuals.abs().sort().values
    larger = len(sizes) - torch.searchsorted(sizes, margins.contiguous(), right=True)
    return bool(larger.sum() / (2 * len(sizes)) >= _LEAST_CROSSINGS)


def _piles_up(values: Tensor, counts: Tensor) -> bool:
    """Whether the least value is far more frequent than the next ones, or ends a scale of whole steps."""
    if len(values) > 2 and values[0] == values[0].round() and (values[:3].diff() == 1).all():
        # How many rows a normal tail through the last three steps would put on the next one.
        beyond = (counts[0] / counts[1]) ** 3 * counts[2]
        return bool(counts[0] >= 2 * _LEAST_PILE and beyond >= _LEAST_CROSSINGS)
    return bool(counts[0] >= (3 * counts[1:4].max()).clamp_min(_LEAST_PILE))
