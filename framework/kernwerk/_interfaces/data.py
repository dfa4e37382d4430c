"""Samples in memory, and the shape that a model is built for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk._arrays import as_codes, as_plain, is_categorical, pair_rows, paired_tensors
from kernwerk._errors import KernwerkError


@dataclass(frozen=True)
class Shape:
    """The shapes of a data set's inputs and outputs, from which a model is built.

    Attributes:
        inputs: The shape of one input: (columns,) for a table, (channels, height, width) for an image.
        outputs: A name for each output: the target columns, or the class labels.
        classification: Whether the outputs are classes.
        columns: The names of the input columns, or None if they have no names.
    """

    inputs: tuple[int, ...]
    outputs: tuple[str | int | float, ...]
    classification: bool = False
    columns: tuple[str, ...] | None = None

    @property
    def n_features(self) -> int:
        """The number of values in one input."""
        return math.prod(self.inputs)

    @property
    def n_outputs(self) -> int:
        """The number of targets or classes."""
        return len(self.outputs)


@dataclass(frozen=True)
class Split:
    """n samples in memory. Indexing with a slice, a mask or indices gives another `Split`.

    Arrays and series are converted to tensors, and a vector of floats among them is one target column.

    Attributes:
        inputs: The inputs, (n, *input_shape).
        targets: Numbers, (n, outputs), or class indices, (n,). A solver gets classes one-hot.
        groups: Each sample's group, such as its season or site, as (n,) integers from 0 or a categorical
            column. Floats are the values of an attribute, such as an age, which a run numbers as it does a
            table's column. None without groups.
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
        if not all(part is None or isinstance(part, Tensor) for part in parts):
            self._convert()
        if len(self.inputs) != len(self.targets):
            raise KernwerkError(f"A split has {len(self.inputs)} inputs but {len(self.targets)} targets.")
        for name, labels in (("groups", self.groups), ("blocks", self.blocks)):
            if labels is not None and labels.shape != (len(self),):
                raise KernwerkError(f"A split has {len(self)} rows but {name} of {tuple(labels.shape)}.")
        if self.weights is not None and (
            self.weights.shape != (len(self),) or not (self.weights.isfinite() & (self.weights > 0)).all()
        ):
            raise KernwerkError(f"A split has {len(self)} rows. Give each a positive weight, or give none.")

    def _convert(self) -> None:
        given = dict(zip(vars(self), pair_rows(**vars(self)), strict=True))
        for name in ("groups", "blocks"):
            if is_categorical(as_plain(given[name])):
                given[name] = as_codes(given[name])
                if (given[name] < 0).any():
                    raise KernwerkError(f"Some of a split's {name} are missing. Give each row one.")
        parts = dict(zip(given, paired_tensors(**given), strict=True))
        if parts["inputs"].ndim == 1:
            parts["inputs"] = parts["inputs"][:, None]
        if (targets := parts["targets"]).ndim == 1:
            parts["targets"] = targets[:, None] if targets.is_floating_point() else targets.long()
        for name in ("groups", "blocks"):
            if parts[name] is None:
                continue
            if not parts[name].is_floating_point():
                parts[name] = parts[name].long()
            elif name == "blocks":
                raise KernwerkError("A split's blocks must be whole numbers, with none missing.")
            elif not parts[name].isfinite().all():
                raise KernwerkError("A split's groups must be whole numbers or floats, with none missing.")
        vars(self).update(parts)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.inputs.shape[1:])

    def __getitem__(self, rows: Tensor | slice) -> Split:
        optional = self.groups, self.features, self.weights, self.blocks
        return Split(self.inputs[rows], self.targets[rows], *(v if v is None else v[rows] for v in optional))

    def folds(self, count: int, seed: int = 0) -> Tensor:
        """Divide the samples for cross-validation: at random, or into runs of whole `blocks`.

        Args:
            count: The number of folds. There are fewer if the blocks are too few or too uneven.
            seed: The seed of the random choice.

        Returns:
            (n,), each sample's fold, from 0 up.
        """
        if self.blocks is None:
            order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
            return order.to(self.inputs.device) % count
        _, places, sizes = self.blocks.unique(return_inverse=True, return_counts=True)
        middles = 2 * sizes.cumsum(0) - sizes
        return (middles * count // (2 * len(self))).unique(return_inverse=True)[1][places]

    def hold_out(self, fraction: float, seed: int) -> tuple[Split, Split | None]:
        """Split off a random fraction of the samples. Both parts keep their order.

        Args:
            fraction: The fraction to hold out, in [0, 1). A positive one holds out at least one sample.
            seed: The seed of the random choice.

        Returns:
            The remaining samples, and the held-out ones or None if `fraction` is 0.

        Raises:
            KernwerkError: If no sample would remain.
        """
        parts = hold_out_indices(len(self), fraction, seed)
        return (self, None) if parts is None else (self[parts[0]], self[parts[1]])


def hold_out_indices(n_samples: int, fraction: float, seed: int) -> tuple[Tensor, Tensor] | None:
    """The indices of the remaining and of the held-out samples, or None if `fraction` is 0."""
    if not 0 <= fraction < 1:
        raise KernwerkError(f"A held-out fraction must be at least 0 and below 1, not {fraction}.")
    if fraction == 0:
        return None
    count = max(1, round(fraction * n_samples))
    if count >= n_samples:
        raise KernwerkError(f"Holding out {fraction:.0%} of {n_samples} rows leaves none. Add rows.")
    order = torch.randperm(n_samples, generator=torch.Generator().manual_seed(seed))
    return order[count:].sort().values, order[:count].sort().values
