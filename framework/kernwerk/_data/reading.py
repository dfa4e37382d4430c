"""Reads given batches of a torch data set through a DataLoader, with a seed for each item."""

import multiprocessing
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from kernwerk._data.errors import wrap_user_error
from kernwerk._data.items import as_split
from kernwerk._data.seeding import derived_seeds, reseed, seeded
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import SINGLE_PROCESS, Epoch, Split

CPU = torch.device("cpu")

#: A data module's batch hooks: (batch, device, the epoch or None outside training) -> batch.
Transfer = Callable[[Any, torch.device, int | None], Any]


def workers_fork(context: Any = None) -> bool:
    """Whether workers are copies of this process. On Windows and macOS they start anew, by default."""
    method = (context or multiprocessing).get_start_method(allow_none=True)  # Or asking would fix it.
    return (method or multiprocessing.get_all_start_methods()[0]) == "fork"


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

    def __getitem__(self, request: BatchRequest) -> Any:
        dataset = self.dataset if request.epoch is None else self.augmented
        name, items = type(dataset).__name__, []
        try:
            with seeded(0):
                for index, seed in zip(request.indices, request.seeds, strict=True):
                    doing = f"Reading item {index} of {name}"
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
    #: The shape of one input, once it is known.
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
            with seeded(int(derived_seeds(1, int(request.seeds[0]))[0]), device):
                batch = spec.transfer(batch, device, request.epoch)
        split = as_split(batch)
        if len(split) != len(request):
            raise KernwerkError(
                f"{len(request)} items of {name} gave a batch of {len(split)} rows. A collate_fn or "
                "hook must keep one row for each item; leave items out with a Subset."
            )
        if spec.input_shape not in (None, split.inputs.shape[1:]):
            raise KernwerkError(
                f"Item {request.indices[0]} of {name} has inputs of {tuple(split.inputs.shape[1:])}, and the "
                f"first item {spec.input_shape}. Give all inputs one shape, in training too."
            )
        if not split.inputs.sum().isfinite():  # The sum is quick, but may also have overflowed.
            for row in (~split.inputs.isfinite()).flatten(1).any(1).nonzero()[:1]:
                raise KernwerkError(
                    f"Item {request.indices[int(row)]} of {name} holds NaN or infinity. Fill those values or "
                    "remove the item."
                )
        return split._map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


def _requests_of(epoch: Epoch) -> list[BatchRequest]:
    seeds = epoch.indices
    if epoch.seed is not None:  # By position, so that an item that is drawn twice is augmented differently.
        seeds = derived_seeds(len(epoch.indices), epoch.seed, epoch.number or 0)
    return [BatchRequest(epoch.indices[span], seeds[span], epoch.number) for span in epoch.spans]


def _identity(batch: Any) -> Any:
    return batch
