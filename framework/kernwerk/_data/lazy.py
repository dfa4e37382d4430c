"""Rows that stay on disk until a batch needs them."""

import hashlib
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from kernwerk._data.memory import check_fits
from kernwerk._data.reading import ALONE, Items, Reader, Request, Source, Transfer
from kernwerk._data.sampling import Sampling
from kernwerk._data.seeding import derived_seeds
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split, held_out_rows

_SAMPLE_BYTES, _LEAST_SAMPLE_ROWS, _MOST_SAMPLE_ROWS = 32 * 2**20, 16, 2**14
# A random sample of this many rows a class misses one class in 3,000.
_ROWS_A_CLASS, _MOST_SAMPLE_BYTES = 8, 256 * 2**20
_BATCH_BYTES, _MOST_BATCH_ROWS = 8 * 2**20, 256
_FINGERPRINTED_ROWS = 8
_WORKER_OPTIONS = ("prefetch_factor", "timeout", "multiprocessing_context")

T = TypeVar("T")


class LazySplit:
    """Rows that are read from a torch data set on demand. `Data` takes one wherever it takes a `Split`.

    Only the targets and groups are kept in memory. Each item is read under a seed of its own, so random
    transforms give the same values with any number of workers or ranks, and in a resumed run.

    Args:
        dataset: A torch `Dataset` with a length, whose items are (input, target) or (input, target, group).
            A target is a class index, a float or an (outputs,) tensor of floats; a group is a whole number
            from 0 up. Or a `DataLoader` of such a data set, whose batch size, sampler, `collate_fn` and
            workers are kept.
        augmented: The same items with augmentation, which are read for training batches only.
        targets: Every item's target, (items,) or (items, outputs). Without it, one pass finds them.
        workers: The processes that read. By default a `DataLoader`'s own number, or none.
        key: Text that changes whenever the inputs do, such as the files' names and sizes. A run resumes only
            on the same. Without it, a few rows stand for all.

    Attributes:
        input_shape: The shape of one input.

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
    ) -> None:
        loader = dataset if isinstance(dataset, DataLoader) else None
        items: Any = dataset if loader is None else loader.dataset
        _check(items, {"augmented": augmented, "targets": targets}, workers)
        self._source = _source(items, items if augmented is None else augmented, loader, workers, _transfer)
        self._sampling = None if loader is None else Sampling(loader)
        #: For each row, its item of the data set.
        self._indices = np.arange(len(items)) if self._sampling is None else self._sampling.indices
        self._key = key

        # A hook or collate_fn may not work on a single row.
        probed = self._indices[: 1 if self._sampling is None else self._sampling.batch_size]
        first = self._read_here(Request(probed, probed))
        self.input_shape = tuple(first.inputs.shape[1:])
        self._source = replace(self._source, input_shape=self.input_shape)
        # Whole numbers will become floats.
        self._row_bytes = max(first.inputs[0].numel(), 1) * max(first.inputs.element_size(), 4)
        self._layout = _layout(first)
        #: The targets, and the groups if there are any. None until they are needed.
        self._labels: list[Tensor] | None = None
        if targets is not None and first.groups is None:
            self._labels = [_given_targets(torch.as_tensor(targets)[self._indices], first)]

    @property
    def targets(self) -> Tensor:
        """(rows,) class indices or (rows, outputs) numbers."""
        return self._find_labels()[0]

    @property
    def groups(self) -> Tensor | None:
        """(rows,), where the items have groups."""
        return self._find_labels()[1] if self._layout[1] else None

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        part = copy(self)
        part._indices = torch.from_numpy(self._indices)[rows].numpy()
        part._labels = self._labels and [values[rows] for values in self._labels]
        return part

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self | None]:
        """The rows that remain and a random `fraction` of them, as `Split.hold_out` would choose them."""
        parts = held_out_rows(len(self), fraction, seed)
        return (self, None) if parts is None else (self[parts[0]], self[parts[1]])

    def batches(self) -> Iterator[Split]:
        """All rows in their order, a few megabytes at a time and without augmentation."""
        return Reader(self._source).read(self._in_order())

    def sample(self, seed: int, ranks: Ranks = ALONE) -> Split:
        """`load` for random rows in their order: about 32 MB of them, and from 16 to 16,384.

        With many classes it grows to eight rows for each, as far as 256 MB allow.
        """
        classes = 0 if self.targets.is_floating_point() else int(self.targets.max()) + 1
        for_classes = min(_ROWS_A_CLASS * classes, _MOST_SAMPLE_BYTES // self._row_bytes)
        count = min(max(_SAMPLE_BYTES // self._row_bytes, for_classes, _LEAST_SAMPLE_ROWS), _MOST_SAMPLE_ROWS)
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self[order[:count].sort().values].load(ranks)

    def load(self, ranks: Ranks = ALONE) -> Split:
        """All rows in memory, without augmentation. It is refused if they would fill a quarter of that.

        Args:
            ranks: Those that make this call together, and share the reading.
        """
        way_out = "Use a solver that takes batches, such as solver=gradient, or fewer or smaller rows."
        with ranks.failing_together():
            check_fits(len(self), self._row_bytes, way_out)
        parts: list[Tensor] = []
        done = 0
        for batch in Reader(self._source).read(self._in_order(), ranks):
            found = [part for part in vars(batch).values() if part is not None]
            parts = parts or [part.new_empty(len(self), *part.shape[1:]) for part in found]
            for whole, part in zip(parts, found, strict=True):
                whole[done : done + len(batch)] = part
            done += len(batch)
        return Split(*parts)

    def fingerprint(self) -> str:
        """A digest of which items these are, their targets and groups, and the `key` or a few inputs."""
        tensors = [torch.from_numpy(self._indices), self.targets, self.groups]
        if self._key is None:
            spread = self._indices[:: -(-len(self) // _FINGERPRINTED_ROWS)]
            tensors.append(self._read_here(Request(spread, spread)).inputs)
        digest = hashlib.sha256((self._key or "").encode(errors="backslashreplace"))
        for tensor in tensors:
            if tensor is not None:
                digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def _converted(self, convert: Callable[[Split], Split]) -> Self:
        """The same rows, whose batches pass through a function. `targets` stay as they are."""
        self._find_labels()
        rows = copy(self)
        rows._source = replace(self._source, convert=convert)
        return rows

    def _summarised(self, summarise: Callable[[Iterator[Split]], T], ranks: Ranks) -> list[T]:
        """Each rank reads a stretch of `batches`. All get the summaries of those that had any, in order."""
        requests = self._in_order()
        own = requests[ranks.share(len(requests))]
        with ranks.failing_together():
            summaries = [summarise(Reader(self._source).read(own))] if own else []
        return [summary for each in ranks.collect(summaries) for summary in each]

    @property
    def _rows_at_once(self) -> int:
        fitting = min(max(_BATCH_BYTES // self._row_bytes, 1), _MOST_BATCH_ROWS)
        return fitting if self._sampling is None else self._sampling.batch_size

    def _in_order(self) -> list[Request]:
        """An item's index is its seed, so every pass reads the same values."""
        size = self._rows_at_once
        return [Request(part, part) for part in np.split(self._indices, range(size, len(self), size))]

    def _is_random(self) -> bool:
        """Whether a few rows change with the seed, outside training."""
        few = self._indices[:_FINGERPRINTED_ROWS]
        first, second = (self._read_here(Request(few, derived_seeds(len(few), n))) for n in (0, 1))
        return not torch.equal(first.inputs, second.inputs)

    def _read_here(self, request: Request) -> Split:
        # A data set that a worker_init_fn opens cannot be read in this process.
        workers = min(self._source.workers, 1) if self._source.items.worker_init_fn else 0
        (batch,) = Reader(replace(self._source, workers=workers)).read([request])
        return batch

    def _find_labels(self, ranks: Ranks = ALONE) -> list[Tensor]:
        def labels(batches: Iterator[Split]) -> list[Tensor]:
            found = []
            for batch in batches:
                if _layout(batch) != self._layout:
                    raise KernwerkError(
                        f"The items of {type(self._source.items.dataset).__name__} differ in their targets "
                        "or groups. Give all targets one type and shape, and a group to all items or to none."
                    )
                # Copies, or each batch would keep a file of shared memory open.
                found.append([part.clone() for part in (batch.targets, batch.groups) if part is not None])
            return _joined(found)

        self._labels = self._labels or _joined(self._summarised(labels, ranks))
        return self._labels


def map_inputs(function: Callable[[Tensor], Tensor], rows: Split | LazySplit, ranks: Ranks = ALONE) -> Tensor:
    """What a function makes of each row's inputs, in order. Each rank works on its share, and gets all."""
    if isinstance(rows, Split):
        return ranks.gather(function(rows.inputs[ranks.share(len(rows))]))
    return torch.cat(
        rows._summarised(lambda batches: torch.cat([function(b.inputs).cpu() for b in batches]), ranks)
    )


def find_targets(rows: Split | LazySplit, ranks: Ranks) -> None:
    """Share the pass among the ranks that each would otherwise make when it first asks for `targets`."""
    if isinstance(rows, LazySplit):
        rows._find_labels(ranks)


def _joined(pieces: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*pieces, strict=True)]


def _given_targets(targets: Tensor, first: Split) -> Tensor:
    stated = targets[: len(first)]
    if stated.numel() != first.targets.numel() or not torch.allclose(
        stated.double().flatten(), first.targets.double().flatten(), equal_nan=True
    ):
        raise KernwerkError("targets differs from the targets of the items. Correct it, or leave it out.")
    return targets.to(first.targets.dtype).reshape(-1, *first.targets.shape[1:])


def _layout(batch: Split) -> tuple[torch.Size, bool]:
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
) -> Source:
    if loader is None:
        return Source(Items(items, augmented), workers or 0, transfer=transfer)
    return Source(
        Items(items, augmented, loader.collate_fn, loader.worker_init_fn),
        loader.num_workers if workers is None else workers,
        {name: getattr(loader, name) for name in _WORKER_OPTIONS},
        transfer,
    )
