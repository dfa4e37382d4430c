"""Which items of a lazy split make up each batch, and under which seeds they are read."""

import numpy as np

from kernwerk._data.lazy import LazySplit
from kernwerk._data.reading import Request
from kernwerk._data.seeding import derived_seeds
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss
from kernwerk.lightning._batches import Batches


class Requests:
    """`Batches` for lazy rows. In training, a DataLoader's sampler decides the order, if they came from one.

    With no `seed` the rows stay in order, and are not augmented.
    """

    def __init__(self, rows: LazySplit, batch_size: int | None, loss: Loss, seed: int | None) -> None:
        self._indices, self._seed = rows._indices, seed
        self._sampling = None if seed is None else rows._sampling
        if (sampling := self._sampling) is None:
            self._batches = Batches(len(rows), batch_size, loss, seed)
            return
        if sampling.batch_size < loss.min_batch_size:
            raise KernwerkError(
                f"The DataLoader has batch_size={sampling.batch_size}, but the loss needs at least "
                f"{loss.min_batch_size} rows. Raise it."
            )
        length = sampling.length(self._indices)
        if sampling.makes_batches:
            self._batches = Batches(length, 1, Loss(), None)
            return
        if sampling.drop_last and length > sampling.batch_size:
            length -= length % sampling.batch_size
        self._batches = Batches(length, sampling.batch_size, loss, None)

    def __len__(self) -> int:
        return len(self._batches)

    def of_epoch(self, epoch: int, augment: bool = True) -> list[Request]:
        batches = self._items(epoch)
        if self._seed is None or not augment:
            return [Request(items, items) for items in batches]
        # By place in the epoch, so that an item which is drawn twice is augmented in two ways.
        ends = np.cumsum([len(items) for items in batches])
        seeds = np.split(derived_seeds(ends[-1], self._seed, epoch), ends[:-1])
        return [Request(items, own, epoch) for items, own in zip(batches, seeds, strict=True)]

    def _items(self, epoch: int) -> list[np.ndarray]:
        order = self._indices
        if self._sampling is not None and self._seed is not None:
            if self._sampling.makes_batches:
                return self._sampling.batches(self._seed, epoch)
            order = self._sampling.order(self._indices, self._seed, epoch)
        return [
            order[rows if isinstance(rows, slice) else rows.numpy()] for rows in self._batches.of_epoch(epoch)
        ]
