"""Samples that stay on disk until a batch needs them."""

import hashlib
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from kernwerk._arrays import as_tensor
from kernwerk._data.memory import check_fits
from kernwerk._data.reading import SINGLE_PROCESS, BatchDataset, BatchReader, BatchRequest, ReadSpec, Transfer
from kernwerk._data.sampling import SeededSampler
from kernwerk._data.seeding import derived_seeds
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split, hold_out_indices

# The size of `LazySplit.sample`. Round numbers: enough to fit a loss on, and small beside a model.
_SUBSAMPLE_BYTES, _MIN_SUBSAMPLE_SIZE, _MAX_SUBSAMPLE_SIZE = 32 * 2**20, 16, 2**14
# With this many samples a class on average, a random subsample misses one class in 3,000 (e⁻⁸).
_SAMPLES_PER_CLASS, _MAX_SUBSAMPLE_BYTES = 8, 256 * 2**20
# The size of the batches outside training. Round numbers that keep a worker's memory small.
_BATCH_BYTES, _MAX_BATCH_SIZE = 8 * 2**20, 256
# A few inputs stand for all in checks, since reading all would cost an epoch.
_PROBED_SAMPLES = 8
_WORKER_OPTIONS = ("prefetch_factor", "timeout", "multiprocessing_context")

T = TypeVar("T")


class LazySplit:
    """Samples that are read from a torch data set on demand. `Data` takes one in place of a `Split`.

    Only the targets and groups are kept in memory. Each item is read under its own seed, so random transforms
    give the same values with any number of workers or ranks, and in a resumed run.

    Args:
        dataset: A torch `Dataset` with a length, whose items are (input, target) or (input, target, group). A
            target is a class index, a float or an (outputs,) tensor of floats; a group is an integer from 0,
            or a float as in `Split`. Or a `DataLoader` of such a data set, whose batch size, sampler,
            `collate_fn` and workers are kept.
        augmented: The same items with augmentation, which are read for training batches only.
        targets: Every item's target, (n,) or (n, outputs). With None, one pass over the data collects them.
        workers: The number of reading processes. By default a `DataLoader`'s own number, or 0.
        key: A string that changes whenever the inputs do, such as a hash of the files' names and sizes. A run
            resumes only if it is unchanged. With None, a few inputs are compared instead.

    Attributes:
        input_shape: The shape of one input.

    Examples:
        >>> rows = LazySplit([(torch.full((2,), float(i)), i % 2) for i in range(5)])
        >>> len(rows), rows.input_shape, rows.targets
        (5, (2,), tensor([0, 1, 0, 1, 0]))
        >>> rows[3:].load().inputs
        tensor([[3., 3.],
                [4., 4.]])
    """

    def __init__(
        self,
        dataset: Dataset[Any] | DataLoader[Any],
        *,
        augmented: Dataset[Any] | None = None,
        targets: Tensor | None = None,
        workers: int | None = None,
        key: str | None = None,
        _transfer: Transfer | None = None,
        _items_per_worker: int = 0,
    ) -> None:
        loader = dataset if isinstance(dataset, DataLoader) else None
        items: Any = dataset if loader is None else loader.dataset
        _check(items, {"augmented": augmented, "targets": targets}, workers)
        self._source = _source(items, items if augmented is None else augmented, loader, workers, _transfer)
        self._sampling = None if loader is None else SeededSampler(loader)
        #: Each sample's index in the data set.
        self._indices = np.arange(len(items)) if self._sampling is None else self._sampling.indices
        self._key = key
        #: What the targets index, where that is not the data set's own `classes`.
        self._classes: tuple[str, ...] | None = None
        #: As in `Split`.
        self.blocks: Tensor | None = None

        # A hook or collate_fn may not work on a single sample.
        probed = self._indices[: 1 if self._sampling is None else self._sampling.batch_size]
        first = self._read_one(BatchRequest(probed, probed))
        self.input_shape = tuple(first.inputs.shape[1:])
        self._source = replace(self._source, input_shape=self.input_shape, items_per_worker=_items_per_worker)
        # At least 4 bytes a value, since integers will become float32.
        self._row_bytes = max(first.inputs[0].numel(), 1) * max(first.inputs.element_size(), 4)
        self._layout = _label_layout(first)
        #: The targets, and the groups if there are any. None until they are needed.
        self._labels: list[Tensor] | None = None
        if targets is not None and first.groups is None:
            self._labels = [_given_targets(as_tensor(targets, "targets").cpu()[self._indices], first)]

    @property
    def targets(self) -> Tensor:
        """Class indices, (n,), or numbers, (n, outputs)."""
        return self._find_labels()[0]

    @property
    def groups(self) -> Tensor | None:
        """The groups, (n,), or None if the items have no groups."""
        return self._find_labels()[1] if self._layout[1] else None

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        part = copy(self)
        part._indices = torch.from_numpy(self._indices)[rows].numpy()
        part.blocks = None if self.blocks is None else self.blocks[rows]
        part._labels = self._labels and [values[rows] for values in self._labels]
        return part

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self | None]:
        """Split off a random fraction of the samples: the same ones as `Split.hold_out` would.

        Args:
            fraction: The fraction to hold out, in [0, 1).
            seed: The seed of the random choice.

        Returns:
            The remaining samples, and the held-out ones or None if `fraction` is 0.
        """
        parts = hold_out_indices(len(self), fraction, seed)
        return (self, None) if parts is None else (self[parts[0]], self[parts[1]])

    def batches(self) -> Iterator[Split]:
        """Read all samples in order, without augmentation.

        Returns:
            An iterator over batches of a few megabytes, or of the `DataLoader`'s batch size.
        """
        return self._read(self._ordered_requests())

    def sample(self, seed: int, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """Load a random subsample of about 32 MB, with 16 to 16,384 samples.

        With many classes, it grows to eight samples a class, up to 256 MB.

        Args:
            seed: The seed of the random choice.
            ranks: The ranks that make this call together, and share the reading.

        Returns:
            The subsample, in its original order and without augmentation.
        """
        classes = 0 if self.targets.is_floating_point() else int(self.targets.max()) + 1
        for_classes = min(_SAMPLES_PER_CLASS * classes, _MAX_SUBSAMPLE_BYTES // self._row_bytes)
        count = min(
            max(_SUBSAMPLE_BYTES // self._row_bytes, for_classes, _MIN_SUBSAMPLE_SIZE), _MAX_SUBSAMPLE_SIZE
        )
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self[order[:count].sort().values].load(ranks)

    def load(self, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """Load all samples into memory.

        Args:
            ranks: The ranks that make this call together, and share the reading.

        Returns:
            The samples, without augmentation.

        Raises:
            KernwerkError: If they would take more than a quarter of the free memory.
        """
        advice = "Use a solver that takes batches, such as solver=gradient, or fewer or smaller rows."
        with ranks.failing_together():
            check_fits(len(self), self._row_bytes, advice)
        parts: list[Tensor] = []
        done = 0
        for batch in self._read(self._ordered_requests(), ranks):
            found = [part for part in vars(batch).values() if part is not None]
            parts = parts or [part.new_empty(len(self), *part.shape[1:]) for part in found]
            for whole, part in zip(parts, found, strict=True):
                whole[done : done + len(batch)] = part
            done += len(batch)
        return replace(Split(*parts), blocks=self.blocks)

    def fingerprint(self) -> str:
        """Hash the data, to check that a run resumes on the same.

        Returns:
            A hex digest of the item indices, the targets, the groups, and the `key` or else a few inputs.
        """
        tensors = [torch.from_numpy(self._indices), self.targets, self.groups]
        if self._key is None:
            spread = self._indices[:: -(-len(self) // _PROBED_SAMPLES)]
            tensors.append(self._read_one(BatchRequest(spread, spread)).inputs)
        digest = hashlib.sha256((self._key or "").encode(errors="backslashreplace"))
        for tensor in tensors:
            if tensor is not None:
                digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _converted(self, convert: Callable[[Split], Split]) -> Self:
        """A copy that applies `convert` to each batch. Its `targets` are not converted."""
        self._find_labels()
        split = copy(self)
        earlier = self._source.convert
        split._source = replace(
            self._source, convert=partial(_after, convert, earlier) if earlier else convert
        )
        return split

    def _relabelled(self, indices: Tensor, classes: tuple[str, ...]) -> Self:
        """A copy in which the class k has become `indices[k]` among these classes."""
        split = self._converted(partial(_with_classes, indices))
        split._classes = classes
        split._labels = [indices[self.targets], *self._find_labels()[1:]]
        return split

    def _regrouped(self, number: Callable[[Tensor], Tensor]) -> Self:
        """A copy whose groups have been passed through `number`."""
        split = self._converted(partial(_with_groups, number))
        split._labels = [self.targets, number(self._find_labels()[1])]
        return split

    def _summarise_shards(self, summarise: Callable[[Iterator[Split]], T], ranks: Ranks) -> list[T]:
        """Summarise a shard of `batches` on each rank, and gather the summaries of non-empty shards."""
        requests = self._ordered_requests()
        own = requests[ranks.share(len(requests))]
        with ranks.failing_together():
            summaries = [summarise(self._read(own))] if own else []
        return [summary for each in ranks.collect(summaries) for summary in each]

    @property
    def _eval_batch_size(self) -> int:
        fitting = min(max(_BATCH_BYTES // self._row_bytes, 1), _MAX_BATCH_SIZE)
        return fitting if self._sampling is None else self._sampling.batch_size

    def _ordered_requests(self) -> list[BatchRequest]:
        """Requests for all samples. An item's index is its seed, so every pass reads the same values."""
        size = self._eval_batch_size
        return [BatchRequest(part, part) for part in np.split(self._indices, range(size, len(self), size))]

    def _is_random(self) -> bool:
        """Whether the first few samples depend on the seed even without augmentation."""
        few = self._indices[:_PROBED_SAMPLES]
        first, second = (self._read_one(BatchRequest(few, derived_seeds(len(few), n))) for n in (0, 1))
        return not torch.equal(first.inputs, second.inputs)

    def _read(self, requests: list[BatchRequest], ranks: Ranks = SINGLE_PROCESS) -> Iterator[Split]:
        """One pass, with workers of its own."""
        source = self._source
        if source.items_per_worker:
            repaid = sum(map(len, requests)) // ranks.count // source.items_per_worker
            source = replace(source, workers=min(source.workers, repaid))
        return BatchReader(source).read(requests, ranks)

    def _read_one(self, request: BatchRequest) -> Split:
        # A data set that a worker_init_fn opens cannot be read in this process.
        workers = min(self._source.workers, 1) if self._source.items.worker_init_fn else 0
        (batch,) = BatchReader(replace(self._source, workers=workers)).read([request])
        return batch

    def _find_labels(self, ranks: Ranks = SINGLE_PROCESS) -> list[Tensor]:
        def labels(batches: Iterator[Split]) -> list[Tensor]:
            found = []
            for batch in batches:
                if _label_layout(batch) != self._layout:
                    raise KernwerkError(
                        f"The items of {type(self._source.items.dataset).__name__} differ in their targets "
                        "or groups. Give all targets one type and shape, and a group to all items or to none."
                    )
                # Copies, or each batch would keep a file of shared memory open.
                found.append([part.clone() for part in (batch.targets, batch.groups) if part is not None])
            return _concatenate(found)

        self._labels = self._labels or _concatenate(self._summarise_shards(labels, ranks))
        return self._labels


def map_inputs(
    function: Callable[[Tensor], Tensor], split: Split | LazySplit, ranks: Ranks = SINGLE_PROCESS
) -> Tensor:
    """Apply a function to all inputs in order, sharded over the ranks, and gather the results."""
    if isinstance(split, Split):
        return ranks.gather(function(split.inputs[ranks.share(len(split))]))
    return torch.cat(
        split._summarise_shards(lambda batches: torch.cat([function(b.inputs).cpu() for b in batches]), ranks)
    )


def find_targets(split: Split | LazySplit, ranks: Ranks) -> None:
    """Collect a lazy split's targets in one shared pass, instead of a full pass on each rank."""
    if isinstance(split, LazySplit):
        split._find_labels(ranks)


def _after(second: Callable[[Split], Split], first: Callable[[Split], Split], batch: Split) -> Split:
    return second(first(batch))


def _with_classes(indices: Tensor, batch: Split) -> Split:
    return replace(batch, targets=indices.to(batch.targets.device)[batch.targets])


def _with_groups(number: Callable[[Tensor], Tensor], batch: Split) -> Split:
    assert batch.groups is not None
    return replace(batch, groups=number(batch.groups))


def _concatenate(pieces: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*pieces, strict=True)]


def _given_targets(targets: Tensor, first: Split) -> Tensor:
    stated = targets[: len(first)]
    if stated.numel() != first.targets.numel() or not torch.allclose(
        stated.double().flatten(), first.targets.double().flatten(), equal_nan=True
    ):
        raise KernwerkError("targets differs from the targets of the items. Correct it, or leave it out.")
    return targets.to(first.targets.dtype).reshape(-1, *first.targets.shape[1:])


def _label_layout(batch: Split) -> tuple[torch.Size, bool]:
    return batch.targets.shape[1:], batch.groups is not None


def _check(items: Any, alongside: dict[str, Any], workers: int | None) -> None:
    name = type(items).__name__
    if isinstance(items, IterableDataset) or not hasattr(items, "__len__"):
        raise KernwerkError(
            f"{name} has no length or no index, so its rows cannot be held out, divided among ranks or "
            "resumed. Make it a torch Dataset with __len__ and __getitem__."
        )
    if len(items) == 0:
        raise KernwerkError(f"{name} is empty. Check where it looks for its items.")
    for what, given in alongside.items():
        if given is not None and len(given) != len(items):
            raise KernwerkError(f"{name} has {len(items)} items, but {what} has {len(given)}.")
    if workers is not None and workers < 0:
        raise KernwerkError(f"workers must be 0 or more, not {workers}.")


def _source(
    items: Any, augmented: Any, loader: DataLoader[Any] | None, workers: int | None, transfer: Transfer | None
) -> ReadSpec:
    if loader is None:
        return ReadSpec(BatchDataset(items, augmented), workers or 0, transfer=transfer)
    return ReadSpec(
        BatchDataset(items, augmented, loader.collate_fn, loader.worker_init_fn),
        loader.num_workers if workers is None else workers,
        {name: getattr(loader, name) for name in _WORKER_OPTIONS},
        transfer,
    )
