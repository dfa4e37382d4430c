"""Makes `Data` of a torch data set, a DataLoader or a LightningDataModule."""

import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from kernwerk._arrays import as_plain
from kernwerk._data.classes import class_names, match_classes, match_data_classes
from kernwerk._data.data_module import DataModuleAdapter, is_data_module, is_first_on_node
from kernwerk._data.dataset import Data, Dataset
from kernwerk._data.errors import wrap_user_error
from kernwerk._data.items import as_split
from kernwerk._data.lazy import LazySplit, Samples, check_fits
from kernwerk._data.reading import Transfer
from kernwerk._data.seeding import seeded
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import SINGLE_PROCESS, Shape, Split
from kernwerk.utils import warn

# Integer targets that skip more values than this are hardly class indices.
_MAX_ABSENT_CLASSES = 1000
# About the overhead of a Python object or tensor, beyond its data.
_BYTES_PER_OBJECT = 500

_HOOKS_ARE_NOT_STORED = (
    "The data module's batch hooks are not stored with the model. Give predict the inputs as those hooks "
    "leave them, or move what they do to all batches into the model."
)


class DataAdapter(Dataset):
    """Wraps a function that returns the user's own data as a `Dataset`.

    The function is called under the run's seed, so it may draw a random split.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def load(self, seed: int) -> Data:
        with self.open(seed, SINGLE_PROCESS) as data:
            return data

    @contextmanager
    def open(self, seed: int, ranks: Ranks) -> Iterator[Data]:
        is_first = is_first_on_node(ranks)
        for turn in (is_first, not is_first):  # One rank a node goes first, as it may download.
            with ranks.failing_together(), seeded(seed):
                if turn:
                    source = _check_source(self._make())
        if isinstance(source, Data | Dataset):
            yield match_data_classes(source if isinstance(source, Data) else source.load(seed), ranks)
            return
        module = DataModuleAdapter(source) if is_data_module(source) else None
        try:
            with seeded(seed):
                given = module.loaders(ranks, seed) if module else [("train", source, None)]
                splits = {name: wrap_as_split(each, transfer) for name, each, transfer in given}
            if module and module.has_batch_hooks:
                warn(_HOOKS_ARE_NOT_STORED)
            for split in splits.values():
                split._resident(ranks)  # The ranks share the pass that finds the targets.
            yield _assemble(type(source).__name__, match_classes(splits, ranks))
        finally:
            if module:
                module.teardown()


def as_dataset(source: Any) -> Dataset:
    """Wrap a `Data`, a torch Dataset, a DataLoader or a LightningDataModule as a `Dataset`."""
    if isinstance(_check_source(source), Dataset):
        return source
    return DataAdapter(lambda: source)


@contextmanager
def open_data(source: Any, seed: int, ranks: Ranks) -> Iterator[Data]:
    """Load anything that `as_dataset` takes. A data module is torn down on exit."""
    dataset = as_dataset(source)
    if isinstance(dataset, DataAdapter):
        with dataset.open(seed, ranks) as data:
            yield data
    else:
        yield match_data_classes(dataset.load(seed), ranks)


def wrap_as_split(source: Any, transfer: Transfer | None = None, workers: int | None = None) -> Samples:
    """Wrap a torch Dataset or a DataLoader as a split."""
    if isinstance(source, Split | LazySplit):
        return source
    if type(source) is TensorDataset and len(source):
        return as_split([tensor.detach().cpu() for tensor in source.tensors])
    loader = source if isinstance(source, DataLoader) else None
    dataset = source if loader is None else loader.dataset
    if isinstance(dataset, IterableDataset):
        source = _materialise(dataset)
        if loader is not None:
            size = loader.batch_size
            source = DataLoader(source, size, True, collate_fn=loader.collate_fn, drop_last=loader.drop_last)
    return LazySplit(source, workers=workers, _transfer=transfer)


def _check_source(source: Any) -> Any:
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    foreign = isinstance(source, str | dict | tuple | type) or hasattr(as_plain(source), "ndim")
    known = isinstance(source, Data | Dataset | torch_data.Dataset | DataLoader) or is_data_module(source)
    if foreign or not (known or indexable):
        raise KernwerkError(
            f"The data is a {type(source).__name__}. Give an instance of a torch Dataset, a DataLoader, a "
            "LightningDataModule or kernwerk.Data."
        )
    return source


def _assemble(name: str, splits: dict[str, Samples]) -> Data:
    """Assemble `Data` whose inputs are not standardised, just as under plain Lightning."""
    shape = _infer_shape(splits)
    targets = "numeric targets" if shape.n_outputs > 1 else "numeric target"
    outputs = "classes" if shape.classification else targets
    note = f"Data: {name}, with inputs of {shape.inputs} and {shape.n_outputs} {outputs}."
    logging.getLogger("kernwerk").info(note)
    validation, target = splits.get("validation"), splits.get("target")
    return Data(shape, splits["train"], target=target, notes=[note], validation=validation, normalised=True)


def _materialise(stream: Any) -> list[Any]:
    """Read an iterable data set into memory, since holding out, sharding and resuming need an index."""
    name, advice = type(stream).__name__, "To read it on demand, make it a torch Dataset with __getitem__."
    stated = len(stream) if hasattr(stream, "__len__") else 0
    items: list[Any] = []
    try:
        for item in stream:
            items.append(item)
            if len(items).bit_count() == 1:
                check_fits(max(stated, len(items)), _estimate_bytes(item), advice, len(items))
    except Exception as error:
        raise wrap_user_error(error, f"Reading item {len(items)} of {name}") from error
    if not items:
        raise KernwerkError(f"{name} is empty. Check where it looks for its items.")
    warn(
        f"{name} is an IterableDataset, so it was read into memory once. Every epoch shuffles those same "
        f"{len(items):,} items. {advice}"
    )
    return items


def _estimate_bytes(item: Any) -> int:
    if isinstance(item, tuple | list | dict):
        return sum(map(_estimate_bytes, item.values() if isinstance(item, dict) else item))
    return _BYTES_PER_OBJECT + (item.nbytes if hasattr(item, "nbytes") else len(pickle.dumps(item)))


def _infer_shape(splits: dict[str, Samples]) -> Shape:
    train = splits["train"]
    if train.targets.is_floating_point():
        count = train.targets.shape[1:].numel()
        return Shape(train.input_shape, ("y",) if count == 1 else tuple(f"y{i}" for i in range(count)))
    # Test samples must not affect the model's size.
    labels = [split.targets for name, split in splits.items() if name != "target" and split.targets.ndim == 1]
    low, high = map(int, torch.cat(labels).aminmax())
    absent = high + 1 - len(train.targets.unique())
    reminder = "Whole-number targets are class indices from 0 up; for regression, return floats."
    if low < 0 or high == 0 or absent > _MAX_ABSENT_CLASSES:
        raise KernwerkError(f"The targets run from {low} to {high}. {reminder}")
    if absent:
        warn(f"{absent} of the {high + 1} classes have no training row. {reminder}")
    return Shape(train.input_shape, class_names(train, high + 1), classification=True)
