"""Makes the order of a user's DataLoader depend on seed and epoch alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from kernwerk._data.seeding import derived_seeds, seeded
from kernwerk._errors import KernwerkError

_ORDER_SEED_KEY = 1  # Keeps these seeds apart from those of the items.
# Stops the redrawing for a sampler that yields almost only held-out items. Heuristic.
_MAX_DRAWS = 100


class SeededSampler:
    """Wraps a DataLoader's sampler or batch sampler. All indices refer to the loader's data set."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        batches: Any = loader.batch_sampler
        if batches is None:
            raise KernwerkError(
                "The DataLoader has batch_size=None, so its items are whole batches. Give it a data set of "
                "single rows, and a batch_size."
            )
        #: The sampler gives whole batches, which are kept as they are.
        self.makes_batches = type(batches) is not BatchSampler
        self._sampler = batches if self.makes_batches else batches.sampler
        self._parts = [self._sampler, *([self._sampler.sampler] if hasattr(self._sampler, "sampler") else [])]
        if any(getattr(part, "num_replicas", 1) > 1 for part in self._parts):
            raise KernwerkError(
                "Kernwerk divides each batch among the ranks itself. Give the DataLoader shuffle=True in "
                "place of its DistributedSampler."
            )
        first = self._draw(0, 0)
        if not first:
            raise KernwerkError("The DataLoader's sampler gives no item. Check its data set and its sampler.")
        self._length = len(first)
        self.batch_size: int = max(map(len, first)) if self.makes_batches else batches.batch_size
        self.drop_last: bool = not self.makes_batches and batches.drop_last
        #: The items that belong to this loader. Another loader may sample the rest of the same data set.
        self.indices: np.ndarray
        if isinstance(self._sampler, WeightedRandomSampler):
            self.indices = self._sampler.weights.cpu().numpy().nonzero()[0]
        elif type(self._sampler) in (SequentialSampler, RandomSampler):
            self.indices = np.arange(len(self._sampler.data_source))
        else:
            self.indices = np.unique(np.concatenate(first) if self.makes_batches else np.asarray(first))

    def length(self, kept: np.ndarray) -> int:
        """The number of items in an epoch over `kept`, or of batches if the sampler makes them."""
        if self.makes_batches and len(kept) < len(self.indices):
            raise KernwerkError(
                "Rows cannot be held out of a batch_sampler's batches. Give a validation loader through a "
                "LightningDataModule, or set solver.validation_fraction=0."
            )
        return max(1, round(self._length * len(kept) / len(self.indices)))

    def order(self, kept: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        """An epoch's indices without the held-out ones, redrawn until the epoch has its fixed length."""
        left_out, length = np.setdiff1d(self.indices, kept), self.length(kept)
        order = np.empty(0, np.int64)
        for attempt in range(_MAX_DRAWS):
            drawn = np.asarray(self._draw_epoch(seed, epoch, attempt))
            order = np.concatenate([order, drawn[~np.isin(drawn, left_out)]])
            if len(order) >= length:
                return order[:length]
        raise KernwerkError(
            "The sampler draws hardly any row but those held out. Set solver.validation_fraction=0."
        )

    def batches(self, seed: int, epoch: int) -> list[np.ndarray]:
        """An epoch's batches, where the sampler makes them."""
        return [np.asarray(batch) for batch in self._draw_epoch(seed, epoch)]

    def _draw_epoch(self, seed: int, epoch: int, attempt: int = 0) -> list[Any]:
        drawn = self._draw(seed, epoch, attempt)
        if len(drawn) != self._length:
            raise KernwerkError(
                f"{type(self._sampler).__name__} gave {self._length} draws in one epoch and {len(drawn)} in "
                "another. The schedule needs epochs of one length."
            )
        return drawn

    def _draw(self, seed: int, epoch: int, attempt: int = 0) -> list[Any]:
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        start = int(derived_seeds(1, seed, epoch, _ORDER_SEED_KEY, attempt)[0])
        with seeded(start), self._seeded_generators(start):
            # A batch sampler may fill one list again and again.
            return [list(drawn) if self.makes_batches else drawn for drawn in self._sampler]

    @contextmanager
    def _seeded_generators(self, seed: int) -> Iterator[None]:
        found = [getattr(part, "generator", None) for part in self._parts]
        states = [(each, each.get_state()) for each in found if isinstance(each, torch.Generator)]
        try:
            for generator, _ in states:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)
