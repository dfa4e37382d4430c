"""Which items of a lazy split make up each batch, and under which seeds they are read."""

import numpy as np

from kernwerk._data.lazy import LazySplit
from kernwerk._data.reading import BatchRequest
from kernwerk._data.seeding import derived_seeds
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss
from kernwerk.lightning._batches import BatchIndices


class LazyBatches:
    """`BatchIndices` for a lazy split. In training, the sampler of its DataLoader, if any, sets the order.

    With no `seed` the samples stay in order, and are not augmented.
    """

    def __init__(self, split: LazySplit, batch_size: int | None, loss: Loss, seed: int | None) -> None:
        self._indices, self._seed = split._indices, seed
        self._sampling = None if seed is None else split._sampling
        if (sampling := self._sampling) is None:
            self._batches = BatchIndices(len(split), batch_size, loss, seed)
            return
        if sampling.batch_size < loss.min_batch_size:
            raise KernwerkError(
                f"The DataLoader has batch_size={sampling.batch_size}, but the loss needs at least "
                f"{loss.min_batch_size} rows. Raise it."
            )
        length = sampling.length(self._indices)
        if sampling.makes_batches:
            self._batches = BatchIndices(length, 1, Loss(), None)
            return
        if sampling.drop_last and length > sampling.batch_size:
            length -= length % sampling.batch_size
        self._batches = BatchIndices(length, sampling.batch_size, loss, None)

    def __len__(self) -> int:
        return len(self._batches)

    def of_epoch(self, epoch: int, augment: bool = True) -> list[BatchRequest]:
        batches = self._items(epoch)
        if self._seed is None or not augment:
            return [BatchRequest(items, items) for items in batches]
        # Seeded by position in the epoch, so that an item drawn twice is augmented differently.
        ends = np.cumsum([len(items) for items in batches])
        seeds = np.split(derived_seeds(ends[-1], self._seed, epoch), ends[:-1])
        return [BatchRequest(items, own, epoch) for items, own in zip(batches, seeds, strict=True)]

    def _items(self, epoch: int) -> list[np.ndarray]:
        order = self._indices
        if self._sampling is not None and self._seed is not None:
            if self._sampling.makes_batches:
                return self._sampling.batches(self._seed, epoch)
            order = self._sampling.order(self._indices, self._seed, epoch)
        return [
            order[chosen if isinstance(chosen, slice) else chosen.numpy()]
            for chosen in self._batches.of_epoch(epoch)
        ]
