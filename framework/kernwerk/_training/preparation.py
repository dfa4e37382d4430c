"""From a data set in its own units to the tensors that a solver sees."""

import hashlib
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.nn import functional

from kernwerk._encoding.encoding import Encoding
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Data, Shape, Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.solver import Solver
from kernwerk._ranks import Ranks
from kernwerk._registry import components
from kernwerk._scaling import Scaler


@dataclass(frozen=True)
class Prepared:
    shape: Shape
    #: In the data's own units: train, and those of validation, source and target that exist.
    splits: dict[str, Split]
    inputs: Scaler
    targets: Scaler
    dtype: torch.dtype
    encoding: Encoding | None = None

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that training sees."""
        digest = hashlib.sha256(repr(self.shape).encode())
        for name in sorted(self.splits.keys() & {"train", "validation"}):
            for tensor in vars(self.splits[name]).values():
                if tensor is not None:
                    digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def standardised(self, name: str, device: torch.device) -> Split:
        split = self.splits[name]
        targets = split.targets
        if self.shape.classification:
            targets = functional.one_hot(targets, self.shape.n_outputs)
        inputs = self.inputs.apply(split.inputs, self.dtype)
        groups = None if split.groups is None else split.groups.to(device)
        return Split(inputs.to(device), self.targets.apply(targets, self.dtype).to(device), groups)


def prepare(data: Data, loss: Loss, solver: Solver, dtype: torch.dtype, seed: int) -> Prepared:
    if loss.needs_classes and not data.shape.classification:
        raise KernwerkError(
            "This loss needs classes, but the target is numeric. Use loss=mse or loss=hsic; "
            "if a table's numbers are class labels, add data.task=classification."
        )
    if (loss.needs_groups or solver.needs_groups) and data.train.groups is None:
        which = "loss" if loss.needs_groups else "solver"
        raise KernwerkError(f"This {which} needs each row's group. Give a table, and data.group=COLUMN.")
    given = {"train": data.train, "source": data.source, "target": data.target}
    for name, split in given.items():
        if split is not None:
            _check(name, split, data.shape)
    usable = data.train if data.shape.classification else _with_targets(data.train, data.shape, solver)
    # Not the run's own seed, which the data set may have used to split the same rows.
    train, validation = usable.hold_out(solver.validation_fraction, seed + 1)
    if len(train) < max(2, loss.min_batch_size):
        raise KernwerkError(f"Only {len(train)} rows are left to train on. Add rows, or hold out fewer.")
    if not data.shape.classification:
        _check_some_targets(train, data.shape)
    splits = {"train": train, "validation": validation, "source": data.source, "target": data.target}
    return Prepared(
        data.shape,
        {name: split for name, split in splits.items() if split is not None},
        _blind_to_constants(Scaler.of(train.inputs), train.inputs),
        Scaler.identity() if data.shape.classification else Scaler.of(train.targets),
        dtype,
        data.encoding,
    )


def _blind_to_constants(scaler: Scaler, inputs: torch.Tensor) -> Scaler:
    """An input that never varied has untrained weights, so a later change in it must not reach the model."""
    if inputs.ndim != 2:
        return scaler
    least, greatest = inputs.aminmax(dim=0)
    return Scaler(scaler.mean, scaler.scale.masked_fill(least == greatest, torch.inf))


def agreed(data: Prepared, ranks: Ranks) -> Prepared:
    """With the first rank's scalers, once it is clear that all ranks have read the same rows."""
    if ranks.count == 1:
        return data
    if len(set(ranks.collect((data.fingerprint, *map(len, data.splits.values()))))) > 1:
        raise KernwerkError("The ranks have read different data. Give every node the same files.")
    inputs, targets = ranks.first((data.inputs, data.targets))
    return replace(data, inputs=inputs, targets=targets)


def _check(name: str, split: Split, shape: Shape) -> None:
    expected = shape.inputs, () if shape.classification else (shape.n_outputs,)
    found = tuple(split.inputs.shape[1:]), tuple(split.targets.shape[1:])
    if found != expected or len(split) == 0:
        raise KernwerkError(
            f"The {len(split)} {name} rows have inputs and targets of {found}, not {expected}."
        )
    if not split.inputs.isfinite().all() or split.targets.isinf().any():
        raise KernwerkError(f"The {name} rows hold NaN or infinity. Fill those values or remove the rows.")


def _check_some_targets(rows: Split, shape: Shape) -> None:
    for name, values in zip(shape.outputs, rows.targets.T, strict=True):
        if values.isnan().all():
            raise KernwerkError(f"The target {name!r} is empty in all training rows. Leave it out.")


def _with_targets(rows: Split, shape: Shape, solver: Solver) -> Split:
    """The rows that this solver can learn from."""
    _check_some_targets(rows, shape)
    gaps = rows.targets.isnan().any(1)
    if solver.masks_missing_targets or not gaps.any():
        return rows
    able = [name for name, e in components("solver").items() if getattr(e.cls, "masks_missing_targets", 0)]
    message = (
        f"Dropped {gaps.sum():,} of {len(rows):,} training rows in which some target is empty, because this "
        f"solver cannot mask them.{''.join(f' solver={name} can.' for name in able)}"
    )
    if gaps.all():
        raise KernwerkError(message)
    warnings.warn(message, KernwerkWarning, stacklevel=2)
    return rows[~gaps]
