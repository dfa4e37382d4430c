"""The sample indices of each batch."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kernwerk._interfaces.loss import Loss


class BatchIndices:
    """Batch indices that depend on seed and epoch alone, so all ranks and resumed runs agree.

    With no `seed` the samples stay in order, and with no `batch_size` they form one batch.
    """

    def __init__(self, n_samples: int, batch_size: int | None, loss: Loss, seed: int | None) -> None:
        self._n_samples, self._seed = n_samples, None if batch_size is None else seed
        size = batch_size or n_samples
        # A batch statistic is mostly noise on few samples, so a last batch under half the size is merged.
        smallest = max(loss.min_batch_size, size // 2 if loss.spans_batch else 1)
        starts = list(range(0, n_samples, size))
        if len(starts) > 1 and n_samples - starts[-1] < smallest:
            starts.pop()
        self._spans = [slice(*ends) for ends in pairwise([*starts, n_samples])]

    def __len__(self) -> int:
        return len(self._spans)

    def of_epoch(self, epoch: int, device: torch.device | None = None) -> list[Tensor | slice]:
        if self._seed is None:
            return list(self._spans)
        order = torch.from_numpy(np.random.default_rng([self._seed, epoch]).permutation(self._n_samples))
        order = order.to(device, non_blocking=True)  # Indices on the CPU would make each step wait for a GPU.
        return [order[span] for span in self._spans]
