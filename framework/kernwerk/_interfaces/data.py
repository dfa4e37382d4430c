"""Samples in memory, and the shape that a model is built for."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError


@dataclass(frozen=True)
class Shape:
    """What a model must know of the data in order to be built."""

    #: The shape of one sample: (columns,) for a table, (channels, height, width) for an image.
    inputs: tuple[int, ...]
    #: A name for each output: the target columns, or the class labels.
    outputs: tuple[str | int | float, ...]
    classification: bool = False
    #: The names of the input columns, where they have any.
    columns: tuple[str, ...] | None = None

    @property
    def n_features(self) -> int:
        return math.prod(self.inputs)

    @property
    def n_outputs(self) -> int:
        return len(self.outputs)


@dataclass(frozen=True)
class Split:
    """Rows of data. A data set's targets are (rows, outputs) numbers, or (rows,) class indices."""

    inputs: Tensor
    targets: Tensor
    #: For each row, the number from 0 up of its season, site or other group, where the data has groups.
    groups: Tensor | None = None
    #: (rows, features): what a model has made of the inputs, for a loss that needs it. See `Problem.forward`.
    features: Tensor | None = None

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.targets):
            raise KernwerkError(f"A split has {len(self.inputs)} inputs but {len(self.targets)} targets.")
        if self.groups is not None and self.groups.shape != (len(self),):
            raise KernwerkError(f"A split has {len(self)} rows but groups of {tuple(self.groups.shape)}.")

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return tuple(self.inputs.shape[1:])

    def __getitem__(self, rows: Tensor | slice) -> Split:
        optional = (None if values is None else values[rows] for values in (self.groups, self.features))
        return Split(self.inputs[rows], self.targets[rows], *optional)

    def hold_out(self, fraction: float, seed: int) -> tuple[Split, Split | None]:
        """The rows that remain and a random `fraction` of them (at least one), both in their order."""
        parts = held_out_rows(len(self), fraction, seed)
        return (self, None) if parts is None else (self[parts[0]], self[parts[1]])


def held_out_rows(rows: int, fraction: float, seed: int) -> tuple[Tensor, Tensor] | None:
    """The numbers of the rows that remain and of those held out, or None where none is held out."""
    if not 0 <= fraction < 1:
        raise KernwerkError(f"A held-out fraction must be at least 0 and below 1, not {fraction}.")
    if fraction == 0:
        return None
    count = max(1, round(fraction * rows))
    if count >= rows:
        raise KernwerkError(f"Holding out {fraction:.0%} of {rows} rows leaves none. Add rows.")
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(seed))
    return order[count:].sort().values, order[:count].sort().values
