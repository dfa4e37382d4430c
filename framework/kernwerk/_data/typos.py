"""Finds mistyped targets, and tells them from long tails and rare events."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk._arrays import as_plain, as_tensor, check_matrix, is_frame, pair_rows
from kernwerk._data.pilot import CLEAR_SKEW, Pilot, first_rows, gaussian_features, row_hashes, skew_score
from kernwerk.utils import as_list, list_some, warn

# Fewer rows cannot show what a usual error is.
_MIN_ROWS = 20
# A typical error is that of a normal distribution with the same 80% quantile.
_QUANTILE, _NORMAL_QUANTILE = 0.8, 1.28
# A suspect lies so many typical errors off. Up to so many together hold over half the squared error.
_SUSPECT, _MAX_SUSPECTS = 15.0, 3
# The next errors show how long the tail is. It must make the gap up to the suspects less likely than this.
_TAIL_ROWS, _MAX_CHANCE = 15, 0.003
# In standard deviations: a row with an input so far out may well have such a target.
_FAR_INPUT = 6.0
# In typical errors: a true value lies so near its prediction. Around a prediction that is nearer to 0 than
# the second, some place of the decimal point suits any digits.
_NEAR, _SHARP = 4.0, 3.0
# Where no typo explains a value, it is taken for a true event up to so many typical errors.
_EVENT = 30.0
# Amounts are erratic if their errors are skewed, and typically this share of their mean.
_ERRATIC = 0.4
# So many targets show where the digits of all end.
_ROWS_FOR_DIGITS = 200

_KEPT_MESSAGE = (
    "Kept as a rare event: {}. No other target lies nearly so far from what the other rows predict, so it "
    "weighs heavily in the fit. If it is a mistake, correct it."
)
_REPLACED_MESSAGE = (
    "Taken for a typing mistake: {}. No other target lies nearly so far from what the other rows predict, so "
    "the fit uses that prediction in its place. If it is right, switch off fix_typos (on the command line, "
    "data.fix_typos=false)."
)


def clip_mistyped(inputs: Any, targets: Any, names: Sequence[str]) -> Tensor:
    """Replace the few targets that would ruin a fit, such as one with a misplaced decimal point, and warn.

    Such a value lies far from what the other rows predict, holds most of the squared error, and is far beyond
    where the tail of the other errors ends. A true long tail fails the last test, and is left alone. So is a
    value that no typo explains, and that may be a rare event.

    Args:
        inputs: An (n, d) tensor, array or frame of numbers.
        targets: (n, outputs) or (n,), in their own units, with NaN where one is missing.
        names: The outputs' names, for the warning. A frame that has these columns may have them in any order.

    Returns:
        The targets as a tensor in their given order, with each mistake replaced by what the other rows
            predict. Without any, a given tensor itself.
    """
    targets, inputs = pair_rows(targets=targets, inputs=inputs)
    names = as_list(names)
    targets = targets if isinstance(targets, Tensor) else as_plain(targets)
    if is_frame(targets) and set(targets.columns) == set(names):
        names = list(targets.columns)
    targets, x = as_tensor(targets, "targets"), as_tensor(inputs, "inputs")
    y = check_matrix("targets", _as_columns(targets), columns=len(names), allow_nan=True)
    x = check_matrix("inputs", _as_columns(x), rows=len(y))
    clipped = _replace_mistakes(x if x.is_floating_point() else x.double(), y, names)
    return targets if clipped is y else clipped.reshape(targets.shape).to(targets.device)


def _as_columns(values: Tensor) -> Tensor:
    return (values[:, None] if values.ndim == 1 else values).cpu()


def _replace_mistakes(inputs: Tensor, targets: Tensor, names: Sequence[str]) -> Tensor:
    if len(targets) < _MIN_ROWS or not inputs.shape[1]:
        return targets
    y, pilot = targets.double(), Pilot.fit(inputs, gaussian_features(inputs))
    residuals = _robust_residuals(pilot, y)
    typical = residuals[pilot.rows].abs().nanquantile(_QUANTILE, 0) / _NORMAL_QUANTILE
    set_sizes = _find_suspects(residuals, typical, y[pilot.rows])
    if not set_sizes.any():
        return targets
    copies = _label_copies(inputs, y)
    if copies.max() < len(y) - 1:
        # A row's copy predicts it exactly, which would make any ordinary error look huge.
        first = first_rows(copies)
        return _replace_mistakes(inputs[first], targets[first], names)[copies]

    rows = set_sizes.any(1).nonzero()[:, 0]
    is_far, is_edge = torch.zeros(2, len(y), dtype=torch.bool)
    is_far[rows], is_edge[rows] = _lie_outside(inputs, rows)
    is_suspect = (set_sizes > 0) & ~is_far[:, None]
    is_wrong = torch.zeros_like(is_suspect)
    for k in is_suspect.any(0).nonzero()[:, 0].tolist():
        output = _OutputColumn(targets[:, k], residuals[:, k], float(typical[k]), is_suspect[:, k])
        typos = {row: output.is_typo(row) for row in is_suspect[:, k].nonzero()[:, 0].tolist()}
        for row, is_typo in typos.items():
            if set_sizes[row, k] > 1:  # Several such values bear each other out, unless each is a typo.
                is_wrong[row, k] = output.is_code(row) or all(typos.values())
            else:  # At the edge of the inputs, a value may be where a step or a steep rise begins.
                is_wrong[row, k] = is_typo or not (is_edge[row] or output.may_be_event(row))
    _warn(_KEPT_MESSAGE, y, is_suspect & ~is_wrong, names)
    _warn(_REPLACED_MESSAGE, y, is_wrong, names)
    if not is_wrong.any():
        return targets
    return torch.where(is_wrong, y - residuals, y).to(targets.dtype if targets.is_floating_point() else y)


def _robust_residuals(pilot: Pilot, y: Tensor) -> Tensor:
    """The fit must not see a mistake at its full size, or its neighbours would look wrong too."""
    sample = y[pilot.rows]

    def clip_outliers(residuals: Tensor) -> Tensor:
        limit = residuals.abs().nan_to_num().topk(_MAX_SUSPECTS + 1, 0).values[-1]
        return sample - residuals + residuals.clamp(-limit, limit)

    first = pilot.held_out(clip_outliers(sample - sample.nanmedian(0).values))[0]
    return pilot.residuals(y, fitted_to=clip_outliers(sample - first))


def _find_suspects(residuals: Tensor, typical: Tensor, sample: Tensor) -> Tensor:
    """(n, outputs): 0 for an ordinary target, or the size of the smallest set that stands out with it."""
    sizes, rows = residuals.abs().nan_to_num().topk(_MAX_SUSPECTS + _TAIL_ROWS + 1, 0)
    # Where most targets are equal, the others are events and no errors.
    varies = (sample - sample.nanmedian(0).values).abs().nanquantile(_QUANTILE, 0) > 0
    least = (_SUSPECT * typical).maximum(1e-6 * sample.abs().nanmedian(0).values)
    total, set_sizes = residuals.square().nansum(0), torch.zeros_like(residuals, dtype=torch.uint8)
    for count in range(_MAX_SUSPECTS, 0, -1):
        tail = sizes[count : count + _TAIL_ROWS + 1].log()
        # Hill's estimate of the tail's index, under which the logarithm of the gap is exponential.
        gap = count * (sizes[count - 1] / sizes[count]).log() / (tail[:-1].mean(0) - tail[-1])
        found = varies & ((1 + gap / _TAIL_ROWS) ** -_TAIL_ROWS < _MAX_CHANCE)
        found &= (sizes[count - 1] > least) & (2 * sizes[:count].square().sum(0) > total)
        set_sizes[rows[:count, found], found.nonzero().T] = count
    return set_sizes


def _label_copies(inputs: Tensor, targets: Tensor) -> Tensor:
    """A number from 0 up that only copies of a row share."""
    places = row_hashes(inputs).unique(return_inverse=True)[1]
    rows = torch.cat([places[:, None], targets.nan_to_num(torch.inf)], 1)
    return rows.unique(dim=0, return_inverse=True)[1]


def _lie_outside(inputs: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a row has an input far beyond those of the others, and whether one is beyond them at all."""
    others = inputs[torch.ones(len(inputs), dtype=torch.bool).index_fill_(0, rows, False)].double()
    (low, high), own = others.aminmax(dim=0), inputs[rows].double()
    beyond = (own < low) | (own > high)
    return (beyond & ((own - others.mean(0)).abs() > _FAR_INPUT * others.std(0))).any(1), beyond.any(1)


def _warn(message: str, targets: Tensor, chosen: Tensor, names: Sequence[str]) -> None:
    cells = [f"{targets[row, k]:.6g} in {names[k]!r}" for row, k in chosen.nonzero().tolist()]
    if cells:
        warn(message.format(list_some(cells, _MAX_SUSPECTS)))


@dataclass(frozen=True)
class _OutputColumn:
    """What one output's other rows say of a suspect. The tensors are (n,)."""

    #: In the given dtype, whose shortest decimals are the digits as they were typed.
    targets: Tensor
    residuals: Tensor
    typical: float
    is_suspect: Tensor

    def is_code(self, row: int) -> bool:
        """Such as 999 or −9999.99."""
        digits = _decimal(self.targets[row]).as_tuple().digits
        return len(digits) >= 2 and set(digits) == {9}

    def is_typo(self, row: int) -> bool:
        """Whether it is a code, or moving its decimal point gives a usual value, and not by chance."""
        given = float(self.targets[row])
        predicted = given - float(self.residuals[row])
        moves = [k for k in range(-6, 7) if abs(given / 10**k - predicted) < _NEAR * self.typical]
        if self.is_code(row) or (moves and abs(predicted) > _SHARP * self.typical):
            return True
        last = self._last_place()
        if last is None:
            return False
        # A point that moved leaves as many zeros. Two more than that make a round sum, which may be true.
        zeros, least = _last_place(self.targets[row]) - last, np.quantile(self._others().abs(), 0.05)
        return any(max(zeros - 1, 1) <= k <= zeros and abs(given) / 10**k >= least for k in moves)

    def may_be_event(self, row: int) -> bool:
        """Erratic amounts, such as claims, have events up to the size of all the others together."""
        if self.residuals[row].abs() < _EVENT * self.typical:
            return True
        others, errors = self._others().double(), self.residuals[~self.is_suspect]
        is_erratic = skew_score(errors) > CLEAR_SKEW and self.typical > _ERRATIC * others.mean()
        # Without digits to clear it, the value is replaced: a mistake that stays costs far more than that.
        is_cleared = self._last_place() is not None
        return bool(is_erratic and is_cleared and others.min() >= 0 and 0 < self.targets[row] < others.sum())

    def _others(self) -> Tensor:
        return self.targets[~self.is_suspect & ~self.targets.isnan()]

    def _last_place(self) -> int | None:
        """The power of ten to which the others were rounded, or None if they fill their dtype."""
        others = self._others()
        others = others[others != 0][:_ROWS_FOR_DIGITS]
        lengths = [len(_decimal(value).as_tuple().digits) for value in others]
        if others.is_floating_point() and np.median(lengths) > np.finfo(others.numpy().dtype).precision:
            return None
        return int(np.quantile([_last_place(value) for value in others], 0.25, method="lower"))


def _decimal(value: Tensor) -> Decimal:
    return Decimal(str(value.numpy())).normalize()


def _last_place(value: Tensor) -> int:
    """The power of ten of the last digit that is not 0."""
    return int(_decimal(value).as_tuple().exponent)
