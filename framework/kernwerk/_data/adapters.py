"""Makes `Data` of a torch data set, a DataLoader or a LightningDataModule."""

import logging
import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from kernwerk._data.data_module import DataModuleAdapter, is_data_module
from kernwerk._data.items import as_split
from kernwerk._data.lazy import LazySplit
from kernwerk._data.memory import check_fits
from kernwerk._data.reading import Transfer
from kernwerk._data.seeding import seeded
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Data, Dataset, Shape, Split
from kernwerk._ranks import Ranks

_MOST_ABSENT_CLASSES = 1000


class TorchData(Dataset):
    """The user's own data, as a `Dataset`. Its inputs reach the model as they are."""

    def __init__(self, source: Any) -> None:
        indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
        foreign = isinstance(source, str | dict | tuple | Split | LazySplit) or hasattr(source, "ndim")
        known = isinstance(source, torch_data.Dataset | DataLoader) or is_data_module(source)
        if not (known or (indexable and not foreign)):
            raise KernwerkError(
                f"The data is a {type(source).__name__}. Give a torch Dataset, a DataLoader, a "
                "LightningDataModule or a kernwerk.Data."
            )
        self._source = source
        self._module = DataModuleAdapter(source) if is_data_module(source) else None

    def load(self, seed: int, ranks: Ranks | None = None) -> Data:
        with seeded(seed):
            given = self._module.loaders(ranks or Ranks(), seed) if self._module else [("train", self._source, None)]
            splits = {name: _split(source, transfer) for name, source, transfer in given}
        train, shape = splits["train"], _shape(splits)
        if isinstance(train, LazySplit) and "validation" not in splits and train._varies(None):
            message = (
                "The data set's items are random, so rows that are held out for validation are augmented "
                "too. Give a LightningDataModule with a val_dataloader, or a LazySplit with `augmented`."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=2)
        kind = "classes" if shape.classification else "numeric targets"
        note = f"Data: {type(self._source).__name__}, with inputs of {shape.inputs} and {shape.n_outputs} {kind}."
        logging.getLogger("kernwerk").info(note)
        validation, target = splits.get("validation"), splits.get("target")
        return Data(shape, train, target=target, notes=[note], validation=validation, normalised=True)

    def teardown(self) -> None:
        if self._module is not None:
            self._module.teardown()


def as_dataset(source: Any) -> Dataset:
    return source if isinstance(source, Dataset) else TorchData(source)


@contextmanager
def opened(source: Any, seed: int, ranks: Ranks) -> Iterator[Data]:
    """The `Data` of anything that `fit` takes. A data module is torn down afterwards."""
    if isinstance(source, Data):
        yield source
    elif isinstance(dataset := as_dataset(source), TorchData):
        try:
            yield dataset.load(seed, ranks)
        finally:
            dataset.teardown()
    else:
        yield dataset.load(seed)


def _split(source: Any, transfer: Transfer | None) -> Split | LazySplit:
    if type(source) is TensorDataset and len(source):
        return as_split([tensor.detach().cpu() for tensor in source.tensors])
    dataset = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__"):
        items: Any = _stored(dataset)
        if isinstance(source, DataLoader):
            shuffle = source.batch_size is not None
            items = DataLoader(
                items, source.batch_size, shuffle, collate_fn=source.collate_fn, drop_last=source.drop_last
            )
        source = items
    return LazySplit(source, _transfer=transfer)


def _stored(dataset: Any) -> list[Any]:
    """A stream has no index by which to hold out, divide or resume. One that fits in memory gets one."""
    name, way_out = type(dataset).__name__, "Make it a torch Dataset with __getitem__."
    items: list[Any] = []
    for item in dataset:
        if not items:
            check_fits(len(dataset), _bytes_of(item), way_out)
        items.append(item)
        if len(items) > len(dataset):
            raise KernwerkError(f"{name} gives more items than its length, {len(dataset)}. {way_out}")
    message = (
        f"{name} is an IterableDataset, so it was read into memory once. Every epoch shuffles those same "
        f"{len(items):,} items. To read it on demand, make it a torch Dataset with __getitem__."
    )
    warnings.warn(message, KernwerkWarning, stacklevel=2)
    return items


def _bytes_of(item: Any) -> int:
    if isinstance(item, tuple | list | dict):
        return sum(map(_bytes_of, item.values() if isinstance(item, dict) else item))
    return item.nbytes if hasattr(item, "nbytes") else len(pickle.dumps(item))


def _shape(splits: dict[str, Split | LazySplit]) -> Shape:
    train = splits["train"]
    if train.targets.is_floating_point():
        count = train.targets.shape[1]
        return Shape(train.input_shape, ("y",) if count == 1 else tuple(f"y{i}" for i in range(count)))
    # Test rows have no say in the model's size.
    labels = [rows.targets for name, rows in splits.items() if name != "target" and rows.targets.ndim == 1]
    least, greatest = map(int, torch.cat(labels).aminmax())
    absent = greatest + 1 - len(train.targets.unique())
    reminder = "Whole-number targets are class indices from 0 up; for regression, return floats."
    if least < 0 or greatest == 0 or absent > _MOST_ABSENT_CLASSES:
        raise KernwerkError(f"The targets run from {least} to {greatest}. {reminder}")
    if absent:
        message = f"{absent} of the {greatest + 1} classes have no training row. {reminder}"
        warnings.warn(message, KernwerkWarning, stacklevel=2)
    return Shape(train.input_shape, _class_names(train, greatest + 1), classification=True)


def _class_names(rows: Split | LazySplit, count: int) -> tuple[str | int, ...]:
    """torchvision's data sets list them as `classes`."""
    dataset = rows._source.items.dataset if isinstance(rows, LazySplit) else None
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    relabelled = getattr(dataset, "target_transform", None) is not None
    if isinstance(names, list | tuple) and len(set(map(str, names))) == len(names) == count and not relabelled:
        return tuple(map(str, names))
    return tuple(range(count))
