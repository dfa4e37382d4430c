from collections.abc import Iterator
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from kernwerk._interfaces.loss import Loss


class Batches:
    """The rows of each step. They depend on seed and position alone, so a resumed run sees the same ones."""

    def __init__(self, rows: int, batch_size: int | None, loss: Loss, seed: int) -> None:
        self._rows, self._seed, self._whole = rows, seed, batch_size is None
        size = batch_size or rows
        # A statistic of the batch is mostly noise on a few rows, even where it is defined.
        smallest = max(loss.min_batch_size, size // 2 if loss.spans_batch else 1)
        starts = list(range(0, rows, size))
        if len(starts) > 1 and rows - starts[-1] < smallest:
            starts.pop()
        self._spans = [slice(*ends) for ends in pairwise([*starts, rows])]
        self.per_epoch = len(self._spans)
        #: The epoch under way, and how many of its steps are done.
        self.epoch = self.done = 0

    def __iter__(self) -> Iterator[Tensor | slice]:
        """The rest of the present epoch."""
        if self._whole:
            return iter(self._spans[self.done :])
        order = torch.from_numpy(np.random.default_rng([self._seed, self.epoch]).permutation(self._rows))
        return (order[span] for span in self._spans[self.done :])


class Stretches:
    """What Lightning sees as its batches: runs of steps, so that its hooks come only once in each."""

    def __init__(self, batches: Batches, length: int) -> None:
        self._batches, self._length = batches, length

    def __iter__(self) -> Iterator[list[Tensor | slice]]:
        rows = iter(self._batches)
        return iter(lambda: list(islice(rows, self._length)), [])
