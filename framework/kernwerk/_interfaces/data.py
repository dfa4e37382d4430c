"""Samples in memory, and the shape that a model is built for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from kernwerk._arrays import as_codes, as_plain, is_categorical, pair_rows, paired_tensors
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk.utils import permutation

SINGLE_PROCESS = Ranks()

T = TypeVar("T")
#: A keyword or a position.
Key = str | int


@dataclass(frozen=True)
class Shape:
    """The shapes of a data set's inputs and outputs, from which a model is built.

    Attributes:
        inputs: The shape of one input: (columns,) for a table, (channels, height, width) for an image.
        outputs: A name for each output: the target columns, or the class labels.
        classification: Whether the outputs are classes.
        columns: The names of the input columns, or None if they have no names.
        multilabel: Whether each output is a label that a sample has (1) or lacks (0).
        parts: If the inputs come as `Inputs`, each one's keyword or position, dtype, and shape in the first
            batch. `inputs` is then the shape of the first of them.
        input_dtype: If a user's own module takes one tensor of bytes, short integers or booleans, that dtype.
            A run holds the values as floats.
    """

    inputs: tuple[int, ...]
    outputs: tuple[str | int | float, ...]
    classification: bool = False
    columns: tuple[str, ...] | None = None
    # A run's fingerprint includes the `repr`, which must stay that of earlier formats.
    multilabel: bool = field(default=False, repr=False)
    parts: tuple[tuple[Key, str, tuple[int, ...]], ...] = field(default=(), repr=False)
    input_dtype: str | None = field(default=None, repr=False, compare=False)

    @property
    def has_probabilities(self) -> bool:
        """Whether the outputs are classes or labels, and so get probabilities in place of intervals."""
        return self.classification or self.multilabel

    @property
    def is_flat(self) -> bool:
        """Whether an input is a row of numbers, as a table's is, so that distances have meaning."""
        return len(self.inputs) == 1 and not self.parts

    @property
    def n_features(self) -> int:
        """The number of values in one input."""
        return math.prod(self.inputs)

    @property
    def n_outputs(self) -> int:
        """The number of targets or classes."""
        return len(self.outputs)


class Inputs:
    """Several tensors that make up the inputs of n samples, and that are indexed and moved as one.

    They stand in a `Split` in place of its tensor of inputs, and reach a user's own module with their dtypes.
    A single tensor comes in this form if it holds indices such as tokens, or changes shape between batches.

    Args:
        tensors: Each is (n, ...). A key is a keyword of the module's `forward`, or a position from 0.

    Examples:
        >>> inputs = Inputs({"ids": torch.ones(5, 3, dtype=torch.long), "age": torch.zeros(5)})
        >>> inputs[:2].call(lambda ids, age: ids.sum(1) + age)
        tensor([3., 3.])
    """

    #: Only the samples form an axis.
    ndim = 1

    def __init__(self, tensors: Mapping[Key, Tensor]) -> None:
        self.tensors = dict(tensors)
        lengths = {key: each.shape[0] for key, each in self.tensors.items()}
        # No set, since the lengths of an exported batch are symbols, which have no hash.
        if not lengths or any(a != b for a, b in pairwise(lengths.values())):
            raise KernwerkError(
                f"Each input needs a row for each sample, but their lengths are {lengths}. Leave the others "
                "out of data.inputs."
            )

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, rows: Tensor | slice) -> Inputs:
        return self.map(lambda tensor: tensor[rows])

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self._first.device

    @property
    def nbytes(self) -> int:
        """The size of all tensors."""
        return sum(each.nbytes for each in self.tensors.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> Inputs:
        """Apply a function to each tensor."""
        return Inputs({key: function(each) for key, each in self.tensors.items()})

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Inputs:
        """The same inputs on a device."""
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def call(self, function: Callable[..., T]) -> T:
        """Call a module or function with the tensors, each at its position or under its keyword."""
        positional = (each for key, each in self.tensors.items() if isinstance(key, int))
        return function(*positional, **{k: each for k, each in self.tensors.items() if isinstance(k, str)})

    @property
    def _first(self) -> Tensor:
        return next(iter(self.tensors.values()))


def tensors_of(inputs: Tensor | Inputs) -> list[Tensor]:
    return [*inputs.tensors.values()] if isinstance(inputs, Inputs) else [inputs]


def parts_of(inputs: Tensor | Inputs) -> tuple[tuple[Key, str, tuple[int, ...]], ...]:
    """As in `Shape`."""
    named = inputs.tensors.items() if isinstance(inputs, Inputs) else ()
    return tuple((key, str(each.dtype).removeprefix("torch."), tuple(each.shape[1:])) for key, each in named)


def as_one_tensor(inputs: Tensor | Inputs) -> Tensor:
    """`Inputs` side by side as (n, values) floats, for what compares samples."""
    if isinstance(inputs, Tensor):
        return inputs
    parts = [each.reshape(len(each), -1) for each in inputs.tensors.values()]
    return torch.cat([each if each.is_floating_point() else each.float() for each in parts], 1)


@dataclass(frozen=True)
class Split:
    """n samples in memory. Indexing with a slice, a mask or indices gives another `Split`.

    Arrays and series are converted to tensors, and a vector of floats among them is one target column.
    A `LazySplit` has the same methods for samples that are read on demand.

    Attributes:
        inputs: The inputs, (n, *input_shape). For a user's own module they may be `Inputs`.
        targets: Numbers, (n, outputs), or class indices, (n,). A solver gets classes one-hot.
        groups: Each sample's group, such as its season or site, as (n,) integers from 0 or a categorical
            column. Floats are the values of an attribute, such as an age, which a run numbers as it does a
            table's column. (n, k) floats are k sensitive attributes, which never decide how rows are held
            out. None without groups.
        features: The model's learned features, (n, features), if the loss needs them. See `Problem.forward`.
        weights: What each training sample counts for, (n,) and positive. Only a solver with `takes_weights`
            accepts them.
        blocks: (n,) integers, if rows depend on each other. Those with one number are held out together.
    """

    inputs: Tensor
    targets: Tensor
    groups: Tensor | None = None
    features: Tensor | None = None
    weights: Tensor | None = None
    blocks: Tensor | None = None

    def __post_init__(self) -> None:
        parts = self.inputs, self.targets, self.groups, self.features, self.weights, self.blocks
        if not all(part is None or isinstance(part, Tensor | Inputs) for part in parts):
            self._to_tensors()
        if len(self.inputs) != len(self.targets):
            raise KernwerkError(f"A split has {len(self.inputs)} inputs but {len(self.targets)} targets.")
        for name, labels in (("groups", self.groups), ("blocks", self.blocks)):
            if labels is not None and (
                labels.shape[:1] != (len(self),) or labels.ndim > 1 + (name == "groups")
            ):
                raise KernwerkError(f"A split has {len(self)} rows but {name} of {tuple(labels.shape)}.")
        if self.weights is not None and (
            self.weights.shape != (len(self),) or not (self.weights.isfinite() & (self.weights > 0)).all()
        ):
            raise KernwerkError(f"A split has {len(self)} rows. Give each a positive weight, or give none.")

    def _to_tensors(self) -> None:
        if isinstance(self.inputs, Inputs):
            vars(self).update(vars(Split(**vars(self) | {"inputs": self.inputs._first})), inputs=self.inputs)
            return
        given = dict(zip(vars(self), pair_rows(**vars(self)), strict=True))
        for name in ("groups", "blocks"):
            if is_categorical(as_plain(given[name])):
                given[name] = as_codes(given[name])
                if (given[name] < 0).any():
                    raise KernwerkError(f"Some of a split's {name} are missing. Give each row one.")
        parts = dict(zip(given, paired_tensors(**given), strict=True))
        if parts["inputs"].ndim == 1:
            parts["inputs"] = parts["inputs"][:, None]
        targets = parts["targets"]
        if targets.ndim == 1:
            parts["targets"] = targets[:, None] if targets.is_floating_point() else targets.long()
        for name in ("groups", "blocks"):
            if parts[name] is not None and not parts[name].is_floating_point():
                parts[name] = parts[name].long()
        if parts["blocks"] is not None and parts["blocks"].is_floating_point():
            raise KernwerkError("A split's blocks must be whole numbers, with none missing.")
        if parts["groups"] is not None and not parts["groups"].isfinite().all():
            raise KernwerkError("A split's groups must be whole numbers or floats, with none missing.")
        vars(self).update(parts)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(tensors_of(self.inputs)[0].shape[1:])

    def __getitem__(self, rows: Tensor | slice) -> Split:
        optional = self.groups, self.features, self.weights, self.blocks
        return Split(self.inputs[rows], self.targets[rows], *(v if v is None else v[rows] for v in optional))

    def folds(self, count: int, seed: int = 0) -> Tensor:
        """Give each sample a fold from 0 up, as (n,): at random, or in runs of whole `blocks`.

        There are fewer than `count` folds if the blocks are too few or too uneven.
        """
        if self.blocks is None:
            return permutation(len(self), seed).to(self.inputs.device) % count
        _, places, sizes = self.blocks.unique(return_inverse=True, return_counts=True)
        middles = 2 * sizes.cumsum(0) - sizes
        return (middles * count // (2 * len(self))).unique(return_inverse=True)[1][places]

    def hold_out(self, fraction: float, seed: int) -> tuple[Split, Split | None]:
        """Split the samples at random into those that remain and a held-out fraction, each in their order.

        A fraction of 0 gives None, and any other at least one sample. One that leaves none is refused.
        """
        parts = hold_out_indices(len(self), fraction, seed)
        return (self, None) if parts is None else (self[parts[0]], self[parts[1]])

    def to(self, device: torch.device | str) -> Split:
        """The same samples on a device."""
        return self._map_tensors(lambda tensor: tensor.to(device))

    def batches(self) -> Iterator[Split]:
        """All samples in order, as one batch."""
        yield self

    def load(self, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """The split itself, since it is in memory already."""
        return self

    def sample(self, seed: int, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """As many samples as memory is known to hold, which are all of them."""
        return self

    def map_inputs(self, function: Callable[[Tensor], Tensor], ranks: Ranks = SINGLE_PROCESS) -> Tensor:
        """Apply a function to the inputs, each rank to its shard, and give all ranks the (n, ...) results."""
        if len(self) < ranks.count:
            found = function(self.inputs)
            return ranks.first(found.cpu()).to(found.device)
        return ranks.gather(function(self.inputs[ranks.share(len(self))]))

    def _fields(self) -> dict[str, Any]:
        """Those that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def _tensors(self) -> list[Tensor]:
        return [tensor for value in self._fields().values() for tensor in tensors_of(value)]

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Split:
        mapped: Any = {
            k: v.map(function) if isinstance(v, Inputs) else function(v) for k, v in self._fields().items()
        }
        return Split(**mapped)

    def _with_tensors(self, tensors: Sequence[Tensor]) -> Split:
        """A split with the same fields, from tensors in the order of `_tensors`."""
        given = iter(tensors)
        return self._map_tensors(lambda _: next(given))

    # The framework asks the rest of `Split` and `LazySplit` alike, so that both take one path.

    #: The sampler of the user's DataLoader, which sets the order of the training batches.
    _sampler: ClassVar[None] = None
    #: Whether training batches differ from the others.
    _is_augmented: ClassVar[bool] = False
    #: Validation keeps no graph, so its batches can be large.
    _eval_batch_size: ClassVar[int] = 1024

    @property
    def _parts(self) -> tuple[tuple[Key, str, tuple[int, ...]], ...]:
        """As in `Shape`."""
        return parts_of(self.inputs)

    @property
    def _input_dtype(self) -> torch.dtype:
        return tensors_of(self.inputs)[0].dtype

    @property
    def _indices(self) -> np.ndarray:
        """The numbers by which an `Epoch` names the samples."""
        return np.arange(len(self))

    def _reader(self, device: torch.device) -> TensorReader:
        """What makes the batches of an `Epoch`. Lightning moves those of tensors to the device."""
        return TensorReader(self)

    def _resident(self, ranks: Ranks = SINGLE_PROCESS) -> Split:
        """What is kept in memory of all samples. Here that includes their inputs."""
        return self

    def _convert(self, convert: Callable[[Split], Split]) -> Split:
        """The samples with `convert` applied to each batch."""
        return convert(self)

    def _relabel(self, convert: Callable[[Split], Split]) -> Split:
        """`_convert` for a function that changes only targets or groups."""
        return convert(self)

    def _with_blocks(self, blocks: Tensor) -> Split:
        return replace(self, blocks=blocks)

    def _summarise(self, summarise: Callable[[Iterator[Split]], T], ranks: Ranks) -> list[T]:
        """Summaries of runs of `batches`, which together cover all samples."""
        return [summarise(self.batches())]

    def _is_random(self) -> bool:
        """Whether reading gives other values under another seed, even without augmentation."""
        return False

    def _identity(self) -> list[bytes | memoryview]:
        """The bytes that a run hashes, to check that it resumes on the same data."""
        return [bytes_of(tensor) for tensor in self._tensors()]


@dataclass(frozen=True)
class Epoch:
    """The batches of one pass over a `Split` or a `LazySplit`: for each span, the samples `indices[span]`."""

    indices: np.ndarray
    spans: list[slice]
    #: Whether `indices` are the split's own, so that a batch of tensors can be a view.
    in_order: bool = False
    #: The seed of random transforms. With None, an item's index is its seed, so every pass reads the same.
    seed: int | None = None
    #: The number of a training epoch. Other passes are not augmented.
    number: int | None = None


class TensorReader:
    """Slices the batches out of tensors, since a `DataLoader` would cost more than a small model's step."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def read(self, epoch: Epoch, ranks: Ranks, whole: bool) -> Iterator[Split]:
        """Yield each batch: all of it if `whole` or if it is too small to share, else this rank's shard."""
        split, order = self._split, None
        if not epoch.in_order:  # Indices on the CPU would make each step wait for a GPU.
            order = torch.from_numpy(epoch.indices).to(split.inputs.device, non_blocking=True)
        for span in epoch.spans:
            batch = split[span if order is None else order[span]]
            yield batch[ranks.share(len(batch))] if not whole and 1 < ranks.count <= len(batch) else batch

    def close(self) -> None:
        """There are no workers to end."""


def concatenate(splits: Sequence[Split]) -> Split:
    """Join splits that have the same fields."""
    return splits[0]._with_tensors(
        [*map(torch.cat, zip(*(split._tensors() for split in splits), strict=True))]
    )


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().contiguous().view(torch.uint8).numpy().data


def hold_out_indices(n_samples: int, fraction: float, seed: int) -> tuple[Tensor, Tensor] | None:
    """The indices of the remaining and of the held-out samples, or None if `fraction` is 0."""
    if not 0 <= fraction < 1:
        raise KernwerkError(f"A held-out fraction must be at least 0 and below 1, not {fraction}.")
    if fraction == 0:
        return None
    count = max(1, round(fraction * n_samples))
    if count >= n_samples:
        raise KernwerkError(f"Holding out {fraction:.0%} of {n_samples} rows leaves none. Add rows.")
    order = permutation(n_samples, seed)
    return order[count:].sort().values, order[:count].sort().values
