"""Reads the batches of a torch data set through a DataLoader, so that seed and epoch alone decide them.

`BatchReader` reads an `Epoch` with a seed for each item, a `BatchLayout` converts what the items collate to,
and `SeededSampler` takes the order from a user's DataLoader.
"""

import multiprocessing
import pickle
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from kernwerk._data.batches import BatchLayout
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import SINGLE_PROCESS, Epoch, Inputs, Split, tensors_of

CPU = torch.device("cpu")

#: A data module's batch hooks: (batch, device, the epoch or None outside training) -> batch.
Transfer = Callable[[Any, torch.device, int | None], Any]

_ORDER_SEED_KEY = 1  # Keeps these seeds apart from those of the items.
# Stops the redrawing for a sampler that yields almost only held-out items. Heuristic.
_MAX_DRAWS = 100


class VaryingShapeError(KernwerkError):
    """The inputs of two batches differ in shape."""


@dataclass(frozen=True)
class BatchRequest:
    """One batch to read."""

    #: Indices into the data set, and the seed under which each is read.
    indices: np.ndarray
    seeds: np.ndarray
    #: The epoch of a training batch. Other batches are not augmented.
    epoch: int | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, part: slice) -> "BatchRequest":
        return BatchRequest(self.indices[part], self.seeds[part], self.epoch)


@dataclass(frozen=True)
class BatchDataset(Dataset[Any]):
    """The data set of a worker: indexed by a `BatchRequest`, it gives the collated batch or the error."""

    dataset: Any
    augmented: Any
    collate_fn: Callable[[list[Any]], Any] = default_collate
    worker_init_fn: Callable[[int], None] | None = None
    #: Otherwise a batch has one seed, which is enough where no other pass cuts the items into other batches.
    seeds_items: bool = True

    def __getitem__(self, request: BatchRequest) -> Any:
        dataset = self.dataset if request.epoch is None else self.augmented
        name, items = type(dataset).__name__, []
        try:
            with seeded(int(request.seeds[0]) if len(request) else 0):
                for index, seed in zip(request.indices, request.seeds, strict=True):
                    doing = f"Reading item {index} of {name}"
                    if self.seeds_items:
                        reseed(int(seed))
                    items.append(dataset[int(index)])
                doing = f"Making a batch of the items of {name}"
                return self._collate(items)
        except Exception as error:  # Raised in a worker, it would arrive with a traceback in its message.
            return wrap_user_error(error, doing)

    def _collate(self, items: list[Any]) -> Any:
        if self.collate_fn is not default_collate:
            return self.collate_fn(items)
        try:
            return default_collate(items)
        except (TypeError, RuntimeError) as error:
            reason = str(error).rpartition("; ")[2]
            raise KernwerkError(
                f"The items of {type(self.dataset).__name__} do not stack into a batch ({reason}). Give it a "
                "transform that returns tensors of one shape."
            ) from error

    def start_worker(self, worker: int) -> None:
        # The user's code expects to find its own data set there.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)


@dataclass(frozen=True)
class ReadSpec:
    """A data set with the options for reading it."""

    items: BatchDataset
    workers: int = 0
    #: Further arguments of the DataLoader, which apply where there are workers.
    worker_options: dict[str, Any] = field(default_factory=dict)
    transfer: Transfer | None = None
    layout: BatchLayout = field(default_factory=BatchLayout)
    #: It is shown each batch as the user's code has made it.
    observe: Callable[[Any], None] | None = None
    #: The shape of one input, once it is known. Those of `Inputs` may vary.
    input_shape: tuple[int, ...] | None = None
    #: Applied to each batch last, in turn.
    conversions: tuple[Callable[[Split], Split], ...] = ()
    #: A single pass starts only as many workers as get this many items each.
    items_per_worker: int = 0

    @property
    def is_itemwise(self) -> bool:
        """Whether a sample is independent of its batch, which a collate_fn or a hook may break."""
        return self.items.collate_fn is default_collate and self.transfer is None


class BatchReader:
    """A DataLoader whose workers live until it is closed or dropped. It serves one pass at a time."""

    def __init__(self, spec: ReadSpec, device: torch.device = CPU) -> None:
        self._spec, self._device = spec, device
        self._requests: list[BatchRequest] = []

    def close(self) -> None:
        """End the workers. A further pass starts new ones."""
        vars(self).pop("_loader", None)

    @cached_property
    def _loader(self) -> DataLoader[Any]:
        spec, device = self._spec, self._device
        # A daemon process cannot have children.
        workers = 0 if multiprocessing.current_process().daemon else spec.workers
        return DataLoader(
            spec.items,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_identity,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=spec.items.start_worker,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Or each pass would draw from the stream that dropout uses.
            **(spec.worker_options if workers else {}),
        )

    def read(self, epoch: Epoch, ranks: Ranks = SINGLE_PROCESS, whole: bool = True) -> Iterator[Split]:
        """Yield each batch on the device: all of it if `whole`, else this rank's shard.

        Where possible, a rank reads only its shard. A batch with fewer samples than ranks is not sharded.
        """
        is_itemwise, requests = self._spec.is_itemwise, _requests_of(epoch)
        shards = [ranks.share(len(each)) if 1 < ranks.count <= len(each) else None for each in requests]
        own = [r[s] if s and is_itemwise else r for r, s in zip(requests, shards, strict=True)]
        batches = self._batches(own)
        for share in shards:
            with ranks.failing_together():
                batch = next(batches)
            if share and is_itemwise and whole:
                batch = batch._map_tensors(ranks.gather)
            elif share and not is_itemwise and not whole:
                batch = batch[share]
            for convert in self._spec.conversions:
                batch = convert(batch)
            yield batch

    def _batches(self, requests: Sequence[BatchRequest]) -> Iterator[Split]:
        self._requests[:] = requests
        try:
            for request, batch in zip(requests, self._start(), strict=True):
                if isinstance(batch, KernwerkError):
                    raise batch
                yield self._to_split(batch, request)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker"):
                raise
            raise self._worker_died() from error

    def _start(self) -> Iterator[Any]:
        loader = self._loader
        try:
            return iter(loader)
        except BrokenPipeError as error:  # It died before it had read its data set.
            raise self._worker_died() from error
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if "pickle" not in str(error) and "local object" not in str(error):
                raise
            raise KernwerkError(
                f"{type(self._spec.items.dataset).__name__} cannot be sent to a worker ({error}). "
                "Define its parts at the top level of a module, or use no workers."
            ) from error

    def _worker_died(self) -> KernwerkError:
        if workers_fork(self._loader.multiprocessing_context):
            return KernwerkError(
                "A process that reads the data has died, most often for lack of memory or of shared memory. "
                "Use fewer workers, or none."
            )
        return KernwerkError(
            "A process that reads the data has died. Each one imports your script, so put its work under "
            '`if __name__ == "__main__":`. If it is there, memory may be short: use fewer workers, or none.'
        )

    def _to_split(self, batch: Any, request: BatchRequest) -> Split:
        spec, device = self._spec, self._device
        name = type(spec.items.dataset).__name__
        if spec.transfer is not None:
            with seeded(int(_derive_seeds(1, int(request.seeds[0]))[0]), device):
                batch = spec.transfer(batch, device, request.epoch)
        split = spec.layout.split(batch)
        if spec.observe is not None:
            spec.observe(batch)
        if len(split) != len(request):
            raise KernwerkError(
                f"{len(request)} items of {name} gave a batch of {len(split)} rows. A collate_fn or "
                "hook must keep one row for each item; leave items out with a Subset."
            )
        if not isinstance(split.inputs, Inputs) and spec.input_shape not in (None, split.input_shape):
            raise VaryingShapeError(
                f"Item {request.indices[0]} of {name} has inputs of {split.input_shape}, and the first item "
                f"{spec.input_shape}. Give all inputs one shape, in training too."
            )
        for tensor in filter(Tensor.is_floating_point, tensors_of(split.inputs)):
            if tensor.sum().isfinite():  # The sum is quick, but may also have overflowed.
                continue
            for item in request.indices[(~tensor.isfinite()).reshape(len(split), -1).any(1).cpu().numpy()]:
                raise KernwerkError(
                    f"Item {item} of {name} holds NaN or infinity. Fill those values or remove the item."
                )
        return split._map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


def _requests_of(epoch: Epoch) -> list[BatchRequest]:
    seeds = epoch.indices
    if epoch.seed is not None:  # By position, so that an item that is drawn twice is augmented differently.
        seeds = _derive_seeds(len(epoch.indices), epoch.seed, epoch.number or 0)
    return [BatchRequest(epoch.indices[span], seeds[span], epoch.number) for span in epoch.spans]


def _identity(batch: Any) -> Any:
    return batch


def workers_fork(context: Any = None) -> bool:
    """Whether workers are copies of this process. On Windows and macOS they start anew, by default."""
    method = (context or multiprocessing).get_start_method(allow_none=True)  # Or asking would fix it.
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


def batch_sampler_of(loader: DataLoader[Any]) -> Any:
    if loader.batch_sampler is None:
        raise KernwerkError(
            "The DataLoader has batch_size=None, so its items are whole batches. Give it a data set of "
            "single rows, and a batch_size."
        )
    return loader.batch_sampler


class SeededSampler:
    """Wraps a DataLoader's sampler or batch sampler. All indices refer to the loader's data set."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        batches = batch_sampler_of(loader)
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
            "The sampler draws almost only the rows that are held out for validation. Set "
            "solver.validation_fraction=0."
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
        start = int(_derive_seeds(1, seed, epoch, _ORDER_SEED_KEY, attempt)[0])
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


def _derive_seeds(count: int, *keys: int) -> np.ndarray:
    """Independent seeds that depend on the keys alone. A longer array begins with the shorter one."""
    return np.random.SeedSequence(keys[0], spawn_key=keys[1:]).generate_state(count)


def reseed(seed: int) -> None:
    """Seed the streams of Python, NumPy and torch's CPU. Call it inside `seeded`, which restores them."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_torch(seed: int, device: torch.device | None) -> None:
    """Seed the CPU and a CUDA `device`. `torch.manual_seed` would also reset the caller's other GPUs."""
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, and that of a CUDA `device`. Their states are restored on exit."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            reseed(seed)
            if gpus:
                seed_torch(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def wrap_user_error(error: Exception, doing: str) -> KernwerkError:
    """Turn an error in the user's code into a one-line `KernwerkError` with its file and line."""
    if isinstance(error, KernwerkError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    reason = " ".join(str(error).split())
    short = KernwerkError(
        f"{doing} failed at {Path(place.filename).name}:{place.lineno} with {type(error).__name__}: {reason}"
    )
    short.__cause__ = error
    return short
