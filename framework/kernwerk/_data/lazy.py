"""Samples that stay on disk until a batch needs them."""

import hashlib
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from kernwerk._arrays import as_tensor
from kernwerk._data.batches import ONE_TENSOR, BatchLayout
from kernwerk._data.reading import BatchDataset, BatchReader, ReadSpec, SeededSampler, Transfer
from kernwerk._distributed.memory import check_memory
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import (
    SINGLE_PROCESS,
    Epoch,
    Split,
    as_one_tensor,
    bytes_of,
    concatenate,
    hold_out_indices,
    tensors_of,
)
from kernwerk.utils import permutation

# The size of `LazySplit.sample`. Enough to fit a loss on, and small beside a model.
_SUBSAMPLE_BYTES, _MIN_SUBSAMPLE_SIZE, _MAX_SUBSAMPLE_SIZE = 32 * 2**20, 16, 2**14
# With this many samples a class on average, a random subsample misses one class in 3,000 (e⁻⁸).
_SAMPLES_PER_CLASS, _MAX_SUBSAMPLE_BYTES = 8, 256 * 2**20
# These limits on the batches outside training keep a worker's memory small.
_BATCH_BYTES, _MAX_BATCH_SIZE = 8 * 2**20, 256
# A few inputs stand for all in checks, since reading all would cost an epoch.
_PROBED_SAMPLES = 8
# Among so many items of varying length, a collate_fn that sorts them has something to sort.
_SORTED_SAMPLES = 16
# Loaded samples exist twice while they are standardised, and a solver needs memory too.
_LOADED_COPIES = 4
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
        groups: Every item's group, (n,). Items that have groups need both to be spared that pass.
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

    #: Items have no weights.
    weights: None = None

    def __init__(
        self,
        dataset: Dataset[Any] | DataLoader[Any],
        *,
        augmented: Dataset[Any] | None = None,
        targets: Tensor | None = None,
        groups: Tensor | None = None,
        workers: int | None = None,
        key: str | None = None,
        _transfer: Transfer | None = None,
        _items_per_worker: int = 0,
        _layout: BatchLayout | None = None,
    ) -> None:
        loader = dataset if isinstance(dataset, DataLoader) else None
        items: Any = dataset if loader is None else loader.dataset
        _check_dataset(items, {"augmented": augmented, "targets": targets, "groups": groups}, workers)
        self._spec = _read_spec(items, items if augmented is None else augmented, loader, workers, _transfer)
        seen: list[Any] = []
        self._spec = replace(self._spec, layout=_layout or BatchLayout(), observe=seen.append)
        self._sampler = None if loader is None else SeededSampler(loader)
        #: Each sample's index in the data set.
        self._indices = np.arange(len(items)) if self._sampler is None else self._sampler.indices
        self._key, self._is_augmented = key, augmented is not None and augmented is not items
        #: What the targets index, where that is not the data set's own `classes`.
        self._classes: tuple[str, ...] | None = None
        #: As in `Split`.
        self.blocks: Tensor | None = None

        first = self._probe()
        self._spec = replace(self._spec, items_per_worker=_items_per_worker, observe=None)
        self._roles = self._spec.layout.describe(seen[0]) if self._spec.layout.labelled else ""
        # At least 4 bytes a value, since integers will become float32.
        self._row_bytes = sum(
            max(t[0].numel(), 1) * max(t.element_size(), 4) for t in tensors_of(first.inputs)
        )
        self._label_layout = _label_layout(first)
        self._is_reordered = not self._spec.is_itemwise and self._eval_batch_size > 1 and self._reorders()
        #: The targets and groups, beside inputs without columns. None until they are needed.
        self._labels: Split | None = None
        if groups is not None:
            groups = _match_labels("groups", groups, self._indices, first.groups)
        if targets is not None and (first.groups is None or groups is not None):
            targets = _match_labels("targets", targets, self._indices, first.targets)
            self._labels = Split(torch.empty(len(targets), 0), targets, groups)

    @property
    def targets(self) -> Tensor:
        """Class indices, (n,), or numbers, (n, outputs)."""
        return self._resident().targets

    @property
    def groups(self) -> Tensor | None:
        """The groups, (n,), or None if the items have no groups."""
        return self._resident().groups if self._label_layout[1] else None

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        part = copy(self)
        part._indices = torch.from_numpy(self._indices)[rows].numpy()
        part.blocks = None if self.blocks is None else self.blocks[rows]
        part._labels = None if self._labels is None else self._labels[rows]
        return part

    def hold_out(self, fraction: float, seed: int) -> tuple[Self, Self | None]:
        """Split off a random fraction of the samples: the same ones as `Split.hold_out` would."""
        parts = hold_out_indices(len(self), fraction, seed)
        return (self, None) if parts is None else (self[parts[0]], self[parts[1]])

    def batches(self) -> Iterator[Split]:
        """Read all samples in order and without augmentation, a few megabytes or a loader's batch at once."""
        return self._read(self._eval_spans())

    def sample(self, seed: int, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """Load a random subsample of about 32 MB, with 16 to 16,384 samples, as `load` does.

        With many classes, it grows to eight samples a class, up to 256 MB. The samples keep their order.
        """
        classes = 0 if self.targets.is_floating_point() else int(self.targets.max()) + 1
        for_classes = min(_SAMPLES_PER_CLASS * classes, _MAX_SUBSAMPLE_BYTES // self._row_bytes)
        count = min(
            max(_SUBSAMPLE_BYTES // self._row_bytes, for_classes, _MIN_SUBSAMPLE_SIZE), _MAX_SUBSAMPLE_SIZE
        )
        return self[permutation(len(self), seed)[:count].sort().values].load(ranks)

    def load(self, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """Load all samples into memory, without augmentation. The ranks share the reading.

        Raises:
            KernwerkError: If they would take more than a quarter of the free memory.
        """
        advice = "Use a solver that takes batches, such as solver=gradient, or fewer or smaller rows."
        with ranks.failing_together():
            check_fits(len(self), self._row_bytes, advice)
        whole: list[Tensor] = []
        spans = self._eval_spans()
        for batch, span in zip(self._read(spans, ranks), spans, strict=True):
            whole = whole or [part.new_empty(len(self), *part.shape[1:]) for part in batch._tensors()]
            if [part.shape[1:] for part in batch._tensors()] != [part.shape[1:] for part in whole]:
                (batch,) = self._read([slice(None)])  # Only the user's collate_fn knows how to pad them.
                whole = batch._tensors()
                break
            for joined, part in zip(whole, batch._tensors(), strict=True):
                joined[span] = part
        blocks = None if self.blocks is None else self.blocks.to(whole[0].device)
        return replace(batch._with_tensors(whole), blocks=blocks)

    def map_inputs(self, function: Callable[[Tensor], Tensor], ranks: Ranks = SINGLE_PROCESS) -> Tensor:
        """`Split.map_inputs`, a batch at a time. The results are on the CPU."""

        def apply(batches: Iterator[Split]) -> Tensor:
            return torch.cat([function(batch.inputs).cpu() for batch in batches])

        return torch.cat(self._summarise(apply, ranks))

    def fingerprint(self) -> str:
        """A hash of the item indices, the targets, the groups, and the `key` or else a few inputs."""
        tensors = [torch.from_numpy(self._indices), self.targets, self.groups]
        if self._key is None:
            tensors += tensors_of(self._read_one(self._indices[:: -(-len(self) // _PROBED_SAMPLES)]).inputs)
        digest = hashlib.sha256((self._key or "").encode(errors="backslashreplace"))
        for tensor in tensors:
            if tensor is not None:
                digest.update(bytes_of(tensor))
        return digest.hexdigest()

    # The methods from here to `_identity` are described in `Split`.

    @property
    def _eval_batch_size(self) -> int:
        if self._sampler is not None:
            return self._sampler.batch_size
        return min(max(_BATCH_BYTES // self._row_bytes, 1), _MAX_BATCH_SIZE)

    def _reader(self, device: torch.device) -> BatchReader:
        return BatchReader(self._spec, device)

    def _resident(self, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """The targets and groups. The first call collects them in one pass, which the ranks share."""
        if self._labels is None:
            self._labels = concatenate(self._summarise(self._collect_labels, ranks))
        return self._labels

    def _convert(self, convert: Callable[[Split], Split]) -> Self:
        """The copy's `targets` and `groups` stay as they were, since one-hot classes might not fit."""
        self._resident()
        split = copy(self)
        split._spec = replace(self._spec, conversions=(*self._spec.conversions, convert))
        return split

    def _relabel(self, convert: Callable[[Split], Split]) -> Self:
        split = self._convert(convert)
        split._labels = convert(self._resident())
        return split

    def _for_model(self, layout: BatchLayout) -> Self:
        """The samples with the inputs that a model takes."""
        if not self._parts and layout.forward == ONE_TENSOR:
            return self
        split = copy(self)
        split._spec = replace(
            self._spec, layout=replace(self._spec.layout, forward=layout.forward), input_shape=None
        )
        split._probe()
        return split

    def _with_blocks(self, blocks: Tensor) -> Self:
        split = copy(self)
        split.blocks = blocks
        return split

    def _summarise(self, summarise: Callable[[Iterator[Split]], T], ranks: Ranks) -> list[T]:
        spans = self._eval_spans()
        own = spans[ranks.share(len(spans))]
        with ranks.failing_together():
            summaries = [summarise(self._read(own))] if own else []
        return [summary for each in ranks.collect(summaries) for summary in each]

    def _is_random(self) -> bool:
        first, second = (self._read_one(self._indices[:_PROBED_SAMPLES], seed) for seed in (0, 1))
        return not all(map(torch.equal, tensors_of(first.inputs), tensors_of(second.inputs)))

    def _identity(self) -> list[bytes | memoryview]:
        return [self.fingerprint().encode()]

    def _probe(self) -> Split:
        """Note the form of the inputs, from a whole batch since a hook or collate_fn may need one."""
        first = self._read_one(self._indices[: 1 if self._sampler is None else self._sampler.batch_size])
        self.input_shape, self._parts, self._input_dtype = first.input_shape, first._parts, first._input_dtype
        self._spec = replace(self._spec, input_shape=self.input_shape)
        return first

    def _reorders(self) -> bool:
        """Whether a collate_fn or a hook reorders a batch, as by sorting its rows by length."""
        probed = self._indices[:: -(-len(self) // _SORTED_SAMPLES)]
        try:
            plain, rolled = (
                as_one_tensor(self._read_one(each).inputs) for each in (probed, np.roll(probed, 1))
            )
        except KernwerkError:  # The first pass meets such a fault too, and names the first item that has it.
            return False
        has_moved = not torch.equal(plain.roll(1, 0), rolled)  # Or the collate_fn is random.
        return has_moved and torch.equal(plain.unique(dim=0), rolled.unique(dim=0))

    def _eval_spans(self) -> list[slice]:
        size = 1 if self._is_reordered else self._eval_batch_size  # Each result must stay with its item.
        return [slice(start, start + size) for start in range(0, max(len(self), 1), size)]

    def _read(self, spans: list[slice], ranks: Ranks = SINGLE_PROCESS) -> Iterator[Split]:
        """One pass, with workers of its own."""
        spec = self._spec
        if spec.items_per_worker:
            items = sum(len(self._indices[span]) for span in spans) // ranks.count
            spec = replace(spec, workers=min(spec.workers, items // spec.items_per_worker))
        return BatchReader(spec).read(Epoch(self._indices, spans), ranks)

    def _read_one(self, indices: np.ndarray, seed: int | None = None) -> Split:
        # A data set that a worker_init_fn opens cannot be read in this process.
        workers = min(self._spec.workers, 1) if self._spec.items.worker_init_fn else 0
        reader = BatchReader(replace(self._spec, workers=workers))
        (batch,) = reader.read(Epoch(indices, [slice(None)], seed=seed))
        return batch

    def _collect_labels(self, batches: Iterator[Split]) -> Split:
        labels = []
        for batch in batches:
            if _label_layout(batch) != self._label_layout:
                raise KernwerkError(
                    f"The items of {type(self._spec.items.dataset).__name__} differ in their targets or "
                    "groups. Give all targets one type and shape, and a group to all items or to none."
                )
            # Copies, or each batch would keep a file of shared memory open.
            labels.append(replace(batch, inputs=torch.empty(len(batch), 0))._map_tensors(Tensor.clone))
        return concatenate(labels)


#: Samples of either kind. Code that takes these uses only the methods that both have.
Samples = Split | LazySplit


def check_fits(n_samples: int, bytes_per_sample: int, advice: str, held: int = 0) -> None:
    """Refuse more samples than fit in memory. Those that are `held` already must not count twice."""
    needed = (_LOADED_COPIES * n_samples - held) * bytes_per_sample
    check_memory(needed, "cpu", f"Working on all {n_samples:,} rows at once", advice)


def _match_labels(name: str, given: Tensor, indices: np.ndarray, first: Tensor | None) -> Tensor:
    """Check given targets or groups against those of the first batch, and give them its dtype and layout."""
    labels = as_tensor(given, name).cpu()[indices]
    if (
        first is None
        or (stated := labels[: len(first)]).numel() != first.numel()
        or not torch.allclose(stated.double().flatten(), first.double().flatten(), equal_nan=True)
    ):
        raise KernwerkError(f"{name} differs from the {name} of the items. Correct it, or leave it out.")
    return labels.to(first.dtype).reshape(-1, *first.shape[1:])


def _label_layout(batch: Split) -> tuple[torch.Size, bool]:
    return batch.targets.shape[1:], batch.groups is not None


def _check_dataset(items: Any, alongside: dict[str, Any], workers: int | None) -> None:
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


def _read_spec(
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
