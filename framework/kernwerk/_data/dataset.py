"""What a data set implements and returns, and how a torch Dataset, DataLoader or data module becomes one."""

import logging
import pickle
import platform
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from kernwerk._arrays import as_plain, as_tensor
from kernwerk._data.batches import ONE_TENSOR, BatchLayout, Forward, leaves_of
from kernwerk._data.dependence import Dependence
from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.lazy import LazySplit, Samples, check_fits
from kernwerk._data.reading import Transfer, VaryingShapeError, reseed, seeded, wrap_user_error
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import SINGLE_PROCESS, Shape, Split
from kernwerk._tables.encoding import Encoding
from kernwerk.utils import warn

# Integer targets that skip more values than this are hardly class indices.
_MAX_ABSENT_CLASSES = 1000
# About the overhead of a Python object or tensor, beyond its data.
_BYTES_PER_OBJECT = 500

BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_LIGHTNING_BASES = re.compile(r"(pytorch_lightning|lightning\.pytorch)\.core\.(hooks|module)")
_LOADERS = {"train": "train_dataloader", "validation": "val_dataloader", "target": "test_dataloader"}
_STAGES = {"train": "fit", "validation": "fit", "target": "test", "predict": "predict"}
_STREAM_ADVICE = "To read it on demand, make it a torch Dataset with __getitem__."


@dataclass(frozen=True)
class Data:
    """A loaded data set in its original units. The framework standardises it by the training samples.

    Samples in memory are kept on the CPU and without gradients, wherever they come from.

    Attributes:
        shape: The shapes and names of the inputs and outputs.
        train: The training samples.
        source: The in-distribution test set.
        target: The shifted test set.
        notes: Sentences for the report, such as whom to credit and how the splits were made.
        encoding: How a table's columns became the inputs. It is stored, and `predict` applies it to new rows.
        validation: The samples for early stopping. With None, the solver's `validation_fraction` of `train`
            is held out.
        normalised: Whether the inputs are already on the model's scale, and are not to be standardised.
        images: How image files became the inputs. It is stored, and `predict` applies it to new files.
        target_columns: The columns of a table that hold the targets, where `adapt` looks for them.
        cv: How training rows are held out, as in `Dependence.of`; or the `Dependence` among them, if the data
            set has found it already.
        group_names: The column that names each row's group, and the groups' names. With them, `predict` can
            tell the rows of known groups from those of new ones.
        fix_typos: Whether to replace a training target that is plainly mistyped, as `clip_mistyped` does.
        continuous_groups: Whether the groups number the values of a continuous attribute in rising order.
            With None, a run finds out whether groups with neighbouring numbers are alike. For (n, k) groups,
            a tuple says it of each attribute.
        group_labels: For the metrics of each group: by the name of the groups' column, or of each attribute,
            the labels that its numbers from 0 stand for. These are empty if the numbers stand for themselves.
    """

    shape: Shape
    train: Split | LazySplit
    source: Split | LazySplit | None = None
    target: Split | LazySplit | None = None
    notes: list[str] = field(default_factory=list)
    encoding: Encoding | None = None
    validation: Split | LazySplit | None = None
    normalised: bool = False
    images: ImagePreprocessing | None = None
    target_columns: tuple[str, ...] = ()
    cv: str | Dependence = "auto"
    group_names: tuple[str, tuple[str, ...]] | None = None
    fix_typos: bool = True
    continuous_groups: bool | tuple[bool, ...] | None = None
    group_labels: Mapping[str, Sequence[str]] | None = None
    #: How the user's batches were read, which `predict` repeats.
    _layout: BatchLayout | None = field(default=None, repr=False)
    #: Once (n, k) groups have been numbered, the attributes of each number.
    _attributes: torch.Tensor | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, split in vars(self).items():
            if not isinstance(split, Split):
                continue
            if any(tensor.requires_grad or not tensor.is_cpu for tensor in split._tensors()):
                vars(self)[name] = split._map_tensors(lambda tensor: tensor.detach().cpu())

    @staticmethod
    def is_continuous(values: Any) -> bool:
        """Whether (n,) numbers are measurements: many values that have fractions, or that seldom repeat."""
        distinct = as_tensor(values).unique()
        if len(distinct) < Dependence.MANY_GROUPS:
            return False
        return bool((distinct % 1 != 0).any()) or len(distinct) > len(values) / 2

    @property
    def _splits(self) -> dict[str, Samples]:
        """Those that exist, by name."""
        names = "train", "validation", "source", "target"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def _time_columns(self) -> Sequence[int]:
        """The inputs that come from dates."""
        return self.encoding.times if self.encoding else ()


class Dataset(ABC):
    """Base class of data sets. The constructor only checks and stores settings; `load` reads the data."""

    @abstractmethod
    def load(self, seed: int) -> Data:
        """Read or generate the data. All randomness comes from `seed`, so that it decides the result."""


@contextmanager
def open_data(source: Any, seed: int, ranks: Ranks, forward: Forward | None = None) -> Iterator[Data]:
    """Load what `as_dataset` takes, with the inputs for `forward`. A data module is torn down on exit."""
    dataset = as_dataset(source)
    if isinstance(dataset, DataAdapter):
        with dataset.open(seed, ranks, forward) as data:
            yield data
    else:
        yield _for_model(dataset.load(seed), forward, ranks)


def _for_model(data: Data, forward: Forward | None, ranks: Ranks) -> Data:
    """Match the splits' classes, and leave them the inputs that the model takes."""
    splits: dict[str, Any] = match_classes(data._splits, ranks)
    if data.train._parts and not data.normalised:
        raise KernwerkError("Several inputs cannot be standardised. Create the Data with normalised=True.")
    if forward is None or not data.normalised:
        return replace(data, **splits)
    layout = replace(data._layout or BatchLayout(), forward=forward)
    for name, split in splits.items():
        is_lazy = isinstance(split, LazySplit)
        splits[name] = (
            split._for_model(layout) if is_lazy else replace(split, inputs=layout.for_model(split.inputs))
        )
    shape = replace(data.shape, inputs=splits["train"].input_shape) if data.train._parts else data.shape
    return replace(data, shape=_with_inputs(shape, splits["train"], layout), **splits, _layout=layout)


def _with_inputs(shape: Shape, train: Samples, layout: BatchLayout) -> Shape:
    """The shape with the form in which the model takes the inputs."""
    is_own = layout.forward is not None and layout.forward.is_own
    is_cast = is_own and not (train._parts or train._input_dtype.is_floating_point)
    dtype = str(train._input_dtype).removeprefix("torch.") if is_cast else None
    return replace(shape, parts=train._parts, input_dtype=dtype)


def as_dataset(source: Any, batch: Mapping[str, Any] | None = None) -> Dataset:
    """Wrap a `Data`, a torch Dataset, a DataLoader or a LightningDataModule as a `Dataset`."""
    if isinstance(_check_source(source), Dataset) and not batch:
        return source
    return DataAdapter(source._make if isinstance(source, DataAdapter) else lambda: source, batch)


class DataAdapter(Dataset):
    """Wraps a function that returns the user's own data as a `Dataset`.

    The function is called under the run's seed, so it may draw a random split.
    """

    def __init__(self, make: Callable[[], Any], batch: Mapping[str, Any] | None = None) -> None:
        self._make, self._layout = make, BatchLayout.parse(batch)

    def load(self, seed: int) -> Data:
        with self.open(seed, SINGLE_PROCESS) as data:
            return data

    def make_source(self, seed: int, ranks: Ranks) -> Any:
        is_first = _is_first_on_node(ranks)
        for turn in (is_first, not is_first):  # One rank a node goes first, as it may download.
            with ranks.failing_together(), seeded(seed):
                if turn:
                    source = _check_source(self._make())
        return source

    def pinned(self, source: Any) -> "DataAdapter":
        """A copy that reads this object, and makes none."""
        adapter = copy(self)
        adapter._make = lambda: source
        return adapter

    def infer_items(self, batch: Any, places: tuple[int, ...], forward: Forward) -> None:
        """As `BatchLayout.completed`."""
        self._layout = self._layout.completed(batch, places, forward)

    @contextmanager
    def open(self, seed: int, ranks: Ranks, forward: Forward | None = None) -> Iterator[Data]:
        source = self.make_source(seed, ranks)
        if isinstance(source, Data | Dataset):
            if self._layout != BatchLayout():
                raise KernwerkError(
                    "This data has no batches whose items could be named. Leave their names out."
                )
            yield _for_model(source if isinstance(source, Data) else source.load(seed), forward, ranks)
            return
        module = _DataModuleAdapter(source) if is_data_module(source) else None
        try:
            layout = replace(self._layout, forward=forward)
            with seeded(seed):
                given = [*module.loaders(ranks, seed)] if module else [("train", source, None)]
            try:
                splits = _read_labels(given, layout, seed, ranks)
            except VaryingShapeError:  # As when a collate_fn pads each batch to its longest sample.
                if forward in (None, ONE_TENSOR):
                    raise
                splits = _read_labels(given, layout := replace(layout, varies=True), seed, ranks)
            if module and module.has_batch_hooks:
                warn(
                    "The data module's batch hooks are not stored with the model. Give predict the data "
                    "module or the inputs as those hooks leave them, or move what they do into the model."
                )
            train = splits["train"]
            roles = (
                train._roles
                if isinstance(train, LazySplit)
                else layout.describe(getattr(source, "tensors", ()))
            )
            yield _assemble(type(source).__name__, match_classes(splits, ranks), layout, roles)
        finally:
            if module:
                module.teardown()


@contextmanager
def open_to_predict(source: Any, seed: int) -> Iterator[tuple[Any, Transfer | None]]:
    """A DataLoader or a data set with an index, and any batch hooks. A data module is torn down on exit."""
    module, transfer = _DataModuleAdapter(source) if is_data_module(source) else None, None
    try:
        with seeded(seed):
            if module:
                ((_, source, transfer),) = module.loaders(
                    SINGLE_PROCESS, seed, {"predict": "predict_dataloader"}
                )
            source = _with_index(source)
        yield source, transfer
    finally:
        if module:
            module.teardown()


def _read_labels(
    given: Sequence[tuple[str, Any, Transfer | None]], layout: BatchLayout, seed: int, ranks: Ranks
) -> dict[str, Samples]:
    with seeded(seed):
        splits = {name: wrap_as_split(each, transfer, layout=layout) for name, each, transfer in given}
    for split in splits.values():
        split._resident(ranks)  # The ranks share the pass that finds the targets.
    return splits


def wrap_as_split(
    source: Any,
    transfer: Transfer | None = None,
    workers: int | None = None,
    layout: BatchLayout | None = None,
) -> Samples:
    """Wrap a torch Dataset or a DataLoader as a split."""
    if isinstance(source, Split | LazySplit):
        return source
    if type(source) is TensorDataset and len(source):
        return (layout or BatchLayout()).split([tensor.detach().cpu() for tensor in source.tensors])
    indexed = _with_index(source)
    split = LazySplit(indexed, workers=workers, _transfer=transfer, _layout=layout)
    if indexed is not source:
        warn(
            f"{type(source.dataset if isinstance(source, DataLoader) else source).__name__} is an "
            "IterableDataset, so it was read into memory once. Every epoch shuffles those same "
            f"{len(split):,} items. {_STREAM_ADVICE}"
        )
    return split


def _with_index(source: Any) -> Any:
    """A data set or DataLoader as it is, or if its items are a stream, with a list of them."""
    if not isinstance(source, DataLoader):
        return _materialise(source) if isinstance(source, IterableDataset) else source
    if not isinstance(source.dataset, IterableDataset):
        return source
    items: Any = _materialise(source.dataset)
    return DataLoader(
        items, source.batch_size, True, collate_fn=source.collate_fn, drop_last=source.drop_last
    )


def is_own_data(source: Any) -> bool:
    """Whether it is a data module, a DataLoader, or a data set in torch's sense, which a list may be."""
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, str | Mapping | tuple | type) or hasattr(as_plain(source), "ndim"):
        return False
    return indexable or isinstance(source, torch_data.Dataset | DataLoader) or is_data_module(source)


def _check_source(source: Any) -> Any:
    if not (isinstance(source, Data | Dataset) or is_own_data(source)):
        raise KernwerkError(
            f"The data is a {type(source).__name__}. Give an instance of a torch Dataset, a DataLoader, a "
            "LightningDataModule or kernwerk.Data."
        )
    return source


def _assemble(name: str, splits: dict[str, Samples], layout: BatchLayout, roles: str) -> Data:
    """Assemble `Data` whose inputs are not standardised, just as under plain Lightning."""
    shape = replace(_infer_shape(splits), multilabel=layout.task == "multilabel")
    shape = _with_inputs(shape, splits["train"], layout)
    if layout.target and not shape.classification and isinstance(layout.target[0], str):
        numbered = tuple(f"{layout.target[0]}{index}" for index in range(shape.n_outputs))
        shape = replace(shape, outputs=layout.target if len(layout.target) == shape.n_outputs else numbered)
    outputs = "classes" if shape.classification else "label" if shape.multilabel else "target value"
    outputs += "s" * (shape.n_outputs > 1 and not shape.classification)
    parts = ", ".join(f"{key} ({dtype})" if isinstance(key, str) else dtype for key, dtype, _ in shape.parts)
    inputs = f"the inputs {parts}," if parts else f"inputs of shape {shape.inputs}"
    note = f"Data: {name}, with {inputs} and {shape.n_outputs} {outputs}.{roles}"
    logging.getLogger("kernwerk").info(note)
    others: dict[str, Any] = {name: splits.get(name) for name in ("validation", "target")}
    others["group_labels"] = {key: () for key in layout.sensitive or layout.group if isinstance(key, str)}
    return Data(shape, splits["train"], **others, notes=[note], normalised=True, _layout=layout)


def _materialise(stream: Any) -> list[Any]:
    """Read an iterable data set into memory, since holding out, sharding and resuming need an index."""
    name = type(stream).__name__
    stated = len(stream) if hasattr(stream, "__len__") else 0
    items: list[Any] = []
    try:
        for item in stream:
            items.append(item)
            if len(items).bit_count() == 1:
                check_fits(max(stated, len(items)), _estimate_bytes(item), _STREAM_ADVICE, len(items))
    except Exception as error:
        raise wrap_user_error(error, f"Reading item {len(items)} of {name}") from error
    if not items:
        raise KernwerkError(f"{name} is empty. Check where it looks for its items.")
    return items


def _estimate_bytes(item: Any) -> int:
    sizes = (v.nbytes if hasattr(v, "nbytes") else len(pickle.dumps(v)) for v in leaves_of(item).values())
    return sum(_BYTES_PER_OBJECT + size for size in sizes)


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
    # The data set's `classes`, as torchvision lists them, or else the indices.
    names = _own_classes(_unwrap_subsets(train._spec.items.dataset)) if isinstance(train, LazySplit) else None
    classes = names if names is not None and len(names) == high + 1 else tuple(range(high + 1))
    return Shape(train.input_shape, classes, classification=True)


def is_data_module(source: Any) -> bool:
    """Check by duck typing, since `lightning` and `pytorch_lightning` each define the class."""
    return all(hasattr(source, name) for name in ("prepare_data", "setup", *_LOADERS.values(), *BATCH_HOOKS))


def defines(owner: Any, name: str) -> bool:
    """Whether a Lightning module or data module has a method that it does not merely inherit."""
    method = getattr(owner, name, None)
    return method is not None and not _LIGHTNING_BASES.fullmatch(str(getattr(method, "__module__", "")))


def _is_first_on_node(ranks: Ranks) -> bool:
    nodes = ranks.collect(platform.node())
    return nodes.index(nodes[ranks.index]) == ranks.index


class _TrainerStub:
    """Stands in for the data module's `self.trainer`, as data is read while no Trainer exists.

    It reports a single process, since a loader's batches are global batches, which Kernwerk shards.
    """

    world_size = num_devices = num_nodes = 1
    global_rank = local_rank = 0
    training = validating = testing = predicting = sanity_checking = False
    current_epoch = 0

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Kernwerk gives a data module no trainer.{name}. Pass it the value instead.")


class _DataModuleAdapter:
    """Calls a data module's hooks in the order in which a Trainer would."""

    def __init__(self, module: Any) -> None:
        self._module, self._trainer = module, _TrainerStub()
        self._stages: list[str] = []

    def loaders(
        self, ranks: Ranks, seed: int, methods: Mapping[str, str] = _LOADERS
    ) -> Iterator[tuple[str, DataLoader[Any], Transfer | None]]:
        """Each split's name, loader and batch hooks. The first must exist. Call it inside `seeded`."""
        required = next(iter(methods.values()))
        if not defines(self._module, required):
            raise KernwerkError(f"{type(self._module).__name__} has no {required}. Define one.")
        self._prepare_data(ranks)
        for name, method in methods.items():
            if not defines(self._module, method):
                continue
            stage = _STAGES[name]
            if stage not in self._stages:
                # So that a random_split is the same on every rank, in both stages and in a resumed run.
                reseed(seed)
                self._call("setup", stage=stage)
                self._stages.append(stage)
            loader = self._call(method)
            if isinstance(loader, list | tuple) and len(loader) <= 1:
                loader = loader[0] if loader else None
            if isinstance(loader, DataLoader):
                yield name, loader, partial(self._transfer, name) if self.has_batch_hooks else None
            elif loader is not None or method == required:
                raise KernwerkError(
                    f"{type(self._module).__name__}.{method} gave a {type(loader).__name__}. Return one "
                    "DataLoader; a ConcatDataset joins several data sets."
                )

    @property
    def has_batch_hooks(self) -> bool:
        return any(defines(self._module, hook) for hook in BATCH_HOOKS)

    def teardown(self) -> None:
        while self._stages:
            self._call("teardown", stage=self._stages.pop(0))

    def _prepare_data(self, ranks: Ranks) -> None:
        per_node = getattr(self._module, "prepare_data_per_node", True)
        prepares = _is_first_on_node(ranks) if per_node else ranks.index == 0
        with ranks.failing_together():
            if prepares:
                self._call("prepare_data")

    def _transfer(self, split: str, batch: Any, device: torch.device, epoch: int | None) -> Any:
        trainer = self._trainer
        trainer.training, trainer.testing = epoch is not None, split == "target"
        trainer.predicting, trainer.current_epoch = split == "predict", epoch or 0
        trainer.validating = not (trainer.training or trainer.testing or trainer.predicting)
        batch = self._call("on_before_batch_transfer", batch, 0)
        batch = self._call("transfer_batch_to_device", batch, device, 0)
        return self._call("on_after_batch_transfer", batch, 0)

    def _call(self, name: str, *arguments: Any, **named: Any) -> Any:
        previous, self._module.trainer = getattr(self._module, "trainer", None), self._trainer
        try:
            return getattr(self._module, name)(*arguments, **named)
        except Exception as error:
            raise wrap_user_error(error, f"{type(self._module).__name__}.{name}") from error
        finally:
            self._module.trainer = previous


def match_classes(splits: Mapping[str, Samples], ranks: Ranks) -> dict[str, Samples]:
    """Number each split's classes as the training set's. They differ if one of them is absent, say."""
    matched, known = dict(splits), _classes_in(splits["train"])
    for name, split in splits.items():
        names = _classes_in(split)
        if known is None or names is None or names == known:
            continue
        assert isinstance(split, LazySplit)
        labels = split._resident(ranks).targets
        if labels.is_floating_point() or labels.min() < 0 or labels.max() >= len(names):
            continue  # These targets are not indices of those classes.
        places = {each: place for place, each in enumerate(known)}
        unknown = [names[k] for k in labels.unique().tolist() if names[k] not in places]
        if unknown:
            raise KernwerkError(
                f"The {'test' if name == 'target' else name} data has the class {unknown[0]!r}, which is not "
                "among the training data's classes. Spell it as they do, or leave its items out."
            )
        indices = torch.tensor([places.get(each, 0) for each in names])
        matched[name] = renumbered = split._relabel(partial(_renumber_classes, indices))
        renumbered._classes = known
    return matched


def _renumber_classes(indices: torch.Tensor, batch: Split) -> Split:
    return replace(batch, targets=indices.to(batch.targets.device)[batch.targets])


def _classes_in(split: Samples) -> tuple[str, ...] | None:
    if not isinstance(split, LazySplit):  # Only a torch data set names its classes.
        return None
    return split._classes or _shared_classes(split._spec.items.dataset)


def _shared_classes(dataset: Any) -> tuple[str, ...] | None:
    dataset = _unwrap_subsets(dataset)
    if not isinstance(dataset, ConcatDataset) or hasattr(dataset, "classes"):
        return _own_classes(dataset)
    listed = [names for names in map(_shared_classes, dataset.datasets) if names is not None]
    longest = max(listed, key=len, default=())
    if any(names != longest[: len(names)] for names in listed):
        raise KernwerkError(
            "The parts of a ConcatDataset list different classes, so one index stands for several. Give each "
            "the same classes, or a target_transform that maps its own to them."
        )
    return longest if len(listed) == len(dataset.datasets) else None


def _own_classes(dataset: Any) -> tuple[str, ...] | None:
    names = getattr(dataset, "classes", None)
    is_relabelled = getattr(dataset, "target_transform", None) is not None
    if is_relabelled or not isinstance(names, list | tuple) or len(set(map(str, names))) < len(names):
        return None
    return tuple(map(str, names))


def _unwrap_subsets(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
