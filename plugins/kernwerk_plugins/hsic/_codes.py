"""Tells integers that stand for groups or tokens from those that are amounts."""

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError

# Integers are codes if they have few values, or many rows for each.
FEW_CODES, _ROWS_FOR_A_CODE = 20, 10
# The sizes of fewer groups form a bell too often by chance.
_BELL_VALUES = 7


def holds_codes(rows: Tensor) -> bool:
    """Integers stand for groups or tokens. Several columns of bytes are pixels."""
    if rows.is_floating_point() or rows.dtype == torch.bool:
        return False
    return rows.dtype != torch.uint8 or rows.shape[1] == 1


def are_codes(cells: np.ndarray, name: str) -> bool:
    """The columns of one array share their codes, as the tokens of a text do."""
    if (count := len(np.unique(cells))) > cells.size / 2 or (count >= _BELL_VALUES and _form_a_bell(cells)):
        return False
    if count > max(FEW_CODES, cells.size / _ROWS_FOR_A_CODE):
        raise KernwerkError(
            f"The {count:,} different integers in {name} may be amounts or codes. Convert amounts to floats. "
            "For codes, give a pandas Categorical or the kernel Delta()."
        )
    return True


def _form_a_bell(cells: np.ndarray) -> bool:
    """Whether the frequencies rise and then tail off, as those of counts do. Tokens' only fall."""
    if int(cells.max()) - int(cells.min()) > cells.size:
        return False
    counts = np.bincount(cells.ravel().astype(np.int64) - cells.min())
    # The lowest single-peaked curve above the counts. Chance leaves no deep dip below it.
    hull = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    fifths = [part.mean() for part in np.array_split(counts[::-1], 5)][::-1]
    peak, noise = max(fifths), np.sqrt(max(fifths) / (len(counts) // 5))
    is_smooth = (hull - counts <= 4 * np.sqrt(hull)).all()
    return bool(is_smooth and fifths[0] + 3 * noise < peak and 4 * fifths[-1] < peak)
