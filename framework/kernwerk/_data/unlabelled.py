"""A user's data to predict: each item once and in order, however its loader would draw them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, default_collate

from kernwerk._data.batches import BatchLayout
from kernwerk._data.dataset import open_to_predict
from kernwerk._data.lazy import LazySplit
from kernwerk._data.reading import Transfer, batch_sampler_of
from kernwerk._interfaces.data import Key, Split, concatenate
from kernwerk._interfaces.model import rows_in_a_chunk


@dataclass(frozen=True)
class _NotingLayout(BatchLayout):
    """Notes the single values of each batch that it splits."""

    noted: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def split(self, batch: Any) -> Split:
        split = super().split(batch)
        for name, values in _single_values(batch, len(split)):
            self.noted[name] += values
        return split


@dataclass
class Unlabelled:
    """A data module, a DataLoader or a data set, whose targets are not needed.

    Attributes:
        source: The data.
        inputs: The items of a batch that are the inputs, if not those of training.
        seed: Decides whatever is random in a data module's `setup`.
        progress: As in `Run`. It counts rows.
        columns: If it is a dictionary, `map_inputs` fills it with each row's index in the data set, as
            `index`, and with those items of the batches that have one value a row.
    """

    source: Any
    inputs: tuple[Key, ...] = ()
    seed: int = 0
    progress: Callable[[int, int | None, str], None] | None = None
    columns: dict[str, Any] | None = None

    def map_inputs(self, function: Callable[[Any], Tensor], layout: BatchLayout) -> Tensor:
        """Apply a function to each batch's inputs, and join the (n, ...) results."""
        layout = replace(layout, inputs=self.inputs or layout.inputs, labelled=False)
        noting = _NotingLayout(**vars(layout))
        results, done = [], 0
        with open_to_predict(self.source, self.seed) as (source, transfer):
            indices, batches = _read_in_order(source, transfer, layout if self.columns is None else noting)
            noting.noted.clear()  # Of the items that were probed.
            for batch in _joined(batches):
                results.append(function(batch.inputs).cpu())
                if self.progress:
                    self.progress(done := done + len(batch), len(indices), "predicting")
        if self.columns is not None:
            whole = {name: values for name, values in noting.noted.items() if len(values) == len(indices)}
            self.columns.update({"index": indices} | whole)
        return torch.cat(results)


def is_list_of_items(rows: Any) -> bool:
    """Whether it is a list of a data set's dictionaries or tuples, and not one of numbers or of inputs."""
    first = rows[0] if isinstance(rows, list) and rows else None
    return isinstance(first, Mapping) or (isinstance(first, tuple) and _is_nested(first))


def _is_nested(parts: Sequence[Any]) -> bool:
    return any(isinstance(part, Mapping | tuple | list) or getattr(part, "ndim", 0) for part in parts)


def _read_in_order(
    source: Any, transfer: Transfer | None, layout: BatchLayout
) -> tuple[np.ndarray, Iterator[Split]]:
    """The indices of the items, and their batches, which are read as they are asked for."""
    loader = source if isinstance(source, DataLoader) else None
    items: Any = source if loader is None else loader.dataset
    indices = _chosen_items(loader)
    is_plain = transfer is None and (loader is None or loader.collate_fn is default_collate)
    if type(items) is TensorDataset and len(items) and is_plain:  # Slicing is far quicker than collating.
        rows = slice(None) if indices is None else indices
        batch = [tensor[rows].detach().cpu() for tensor in items.tensors]
        return np.arange(len(items))[rows], map(layout.split, [batch])
    if loader is None:
        return _read(LazySplit(items, _layout=layout))
    kept = "num_workers", "collate_fn", "worker_init_fn", "prefetch_factor", "timeout"
    options = {name: getattr(loader, name) for name in (*kept, "multiprocessing_context")}
    ordered = DataLoader(
        items, _batch_size(loader), sampler=None if indices is None else indices.tolist(), **options
    )
    return _read(LazySplit(ordered, _transfer=transfer, _layout=layout))


def _read(split: LazySplit) -> tuple[np.ndarray, Iterator[Split]]:
    """Seeding each item would take longer than reading a small one."""
    split._spec = replace(split._spec, items=replace(split._spec.items, seeds_items=False))
    return split._indices, split.batches()


def _joined(batches: Iterator[Split]) -> Iterator[Split]:
    """Neighbours of one shape as one batch, since a small model's call costs more than its rows do."""
    # Copies, or each batch would keep a file of shared memory open.
    copies = (batch._map_tensors(Tensor.clone) for batch in batches)
    for _, alike in groupby(copies, lambda batch: (batch.input_shape, batch._parts)):
        for first in alike:
            # No whole chunk, since a loader's small batches may be all that memory holds.
            rows = rows_in_a_chunk(first.inputs) // 4
            more = [*islice(alike, max(rows // len(first) - 1, 0))]  # noqa: B031
            yield concatenate([first, *more]) if more else first


def _chosen_items(loader: DataLoader[Any] | None) -> np.ndarray | None:
    """The items that a loader's sampler lists. None stands for all: any other sampler only draws them."""
    batches = None if loader is None else loader.batch_sampler
    sampler = [*chain(*batches)] if isinstance(batches, Sequence) else getattr(batches, "sampler", None)
    listed = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    if not isinstance(listed, Sequence | np.ndarray | Tensor):
        return None
    return np.unique(np.asarray(listed, np.int64))


def _batch_size(loader: DataLoader[Any]) -> int:
    return loader.batch_size or len(next(iter(batch_sampler_of(loader)), [0]))


def _single_values(batch: Any, rows: int, name: str = "") -> Iterator[tuple[str, list[Any]]]:
    """The items of a batch, at any depth, that have one number or text a row."""
    if isinstance(batch, Tensor | np.ndarray):
        if name and batch.shape in ((rows,), (rows, 1)):
            yield name, batch.reshape(rows).tolist()
    elif isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
        for key, part in (batch if isinstance(batch, Mapping) else batch._asdict()).items():
            yield from _single_values(part, rows, f"{name}.{key}".removeprefix("."))
    elif isinstance(batch, tuple | list):
        if _is_nested(batch):
            yield from _single_values({f"part_{k}": part for k, part in enumerate(batch)}, rows, name)
        elif len(batch) == rows:
            yield name, [part.item() if isinstance(part, Tensor) else part for part in batch]
