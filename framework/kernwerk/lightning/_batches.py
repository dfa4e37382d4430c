"""Which rows make up each batch."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kernwerk._interfaces.loss import Loss


class Batches:
    """The rows of each batch depend on seed and epoch alone, so every rank and a resumed run see the same.

    With no `seed` the rows stay in order, and with no `batch_size` they are one batch.
    """

    def __init__(self, rows: int, batch_size: int | None, loss: Loss, seed: int | None) -> None:
        self._rows, self._seed = rows, None if batch_size is None else seed
        size = batch_size or rows
        # A statistic of the batch is mostly noise on a few rows, even where it is defined.
        smallest = max(loss.min_batch_size, size // 2 if loss.spans_batch else 1)
        starts = list(range(0, rows, size))
        if len(starts) > 1 and rows - starts[-1] < smallest:
            starts.pop()
        self._spans = [slice(*ends) for ends in pairwise([*starts, rows])]

    def __len__(self) -> int:
        return len(self._spans)

    def of_epoch(self, epoch: int) -> list[Tensor | slice]:
        if self._seed is None:
            return list(self._spans)
        order = torch.from_numpy(np.random.default_rng([self._seed, epoch]).permutation(self._rows))
        return [order[span] for span in self._spans]
