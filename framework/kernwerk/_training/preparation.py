"""From a data set in its own units to the tensors that a solver sees."""

import hashlib
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, cast

import torch
from torch.nn import functional

from kernwerk._data.dataset import Data
from kernwerk._data.dependence import Dependence
from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.lazy import LazySplit, find_targets
from kernwerk._data.reading import SINGLE_PROCESS
from kernwerk._data.scaling import Moments, Scaler
from kernwerk._data.statistics import InputStatistics
from kernwerk._data.typos import clip_mistyped
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Shape, Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.solver import Solver
from kernwerk._prediction.centroids import rounded_range
from kernwerk._registry.discovery import components
from kernwerk._storage.upgrade import FORMAT_3
from kernwerk._tables.encoding import Encoding


@dataclass(frozen=True)
class PreparedData:
    shape: Shape
    #: In the data's own units: train, and those of validation, source and target that exist.
    splits: dict[str, Split | LazySplit]
    inputs: Scaler
    targets: Scaler
    dtype: torch.dtype
    encoding: Encoding | None = None
    images: ImagePreprocessing | None = None
    target_columns: tuple[str, ...] = ()
    #: What the splits' `blocks` stand for, or None if rows are held out at random.
    dependence: Dependence | None = None
    #: What was prepared, for its settings.
    given: Data | None = None

    @property
    def is_format_3(self) -> bool:
        return self.given is not None and self.given.cv == FORMAT_3

    @property
    def continuous_groups(self) -> bool:
        return self.given is not None and self.given.continuous_groups

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the shape, and of the training and validation samples."""
        digest = hashlib.sha256(repr(self.shape).encode())
        for split in self._fit_splits:
            if isinstance(split, LazySplit):
                digest.update(split.fingerprint().encode())
                continue
            for tensor in vars(split).values():
                if tensor is not None:
                    digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def _fit_splits(self) -> list[Split | LazySplit]:
        return [self.splits[name] for name in ("train", "validation") if name in self.splits]

    def input_range(self, ranks: Ranks) -> torch.Tensor:
        """The minimum and maximum of each input over the training and validation samples, (2, d)."""
        found = reduce(add, (InputStatistics.of(split, ranks) for split in self._fit_splits))
        return rounded_range(found.min_max.flatten(1).double())

    def standardised(self, name: str, device: torch.device) -> Split | LazySplit:
        """A split in memory is standardised and moved to the device; a lazy one, batch by batch."""
        split = self.splits[name]
        return (
            split._converted(self._standardise)
            if isinstance(split, LazySplit)
            else on_device(self._standardise(split), device)
        )

    def standardised_targets(self, targets: torch.Tensor) -> torch.Tensor:
        """The (n, outputs) targets, with classes one-hot."""
        outputs = self.shape.n_outputs
        if self.shape.classification and not targets.is_floating_point():
            targets = functional.one_hot(targets, outputs)
        if targets.shape[1:] != (outputs,):  # Augmentation such as MixUp may give soft labels.
            raise KernwerkError(
                f"A batch has targets of {tuple(targets.shape)}, but the data has {outputs} outputs. "
                "Give training batches the targets of the others, or a share for each class."
            )
        return self.targets.apply(targets, self.dtype)

    def _standardise(self, split: Split) -> Split:
        inputs = self.inputs.apply(split.inputs, self.dtype)
        weights = None if split.weights is None else split.weights.double() / split.weights.double().mean()
        return replace(
            split, inputs=inputs, targets=self.standardised_targets(split.targets), weights=weights
        )


def on_device(split: Split, device: torch.device) -> Split:
    return Split(**{name: part.to(device) for name, part in vars(split).items() if part is not None})


def prepare(
    data: Data, loss: Loss, solver: Solver, dtype: torch.dtype, seed: int, ranks: Ranks = SINGLE_PROCESS
) -> PreparedData:
    if loss.needs_classes and not data.shape.classification:
        raise KernwerkError(
            "This loss needs classes, but the target is numeric. Use loss=mse or loss=hsic; "
            "if a table's numbers are class labels, add data.task=classification."
        )
    if (loss.needs_groups or solver.needs_groups) and data.train.groups is None:
        which = "loss" if loss.needs_groups else "solver"
        raise KernwerkError(
            f"This {which} needs each row's group. Give a table, and data.group=COLUMN; or a torch data set "
            "of (input, target, group)."
        )
    if isinstance(data.train, Split) and data.train.weights is not None and not solver.takes_weights:
        able = " or ".join(f"solver={key}" for key in _solvers_with("takes_weights"))
        raise KernwerkError(f"This solver cannot weigh the rows. Leave the weights out, or use {able}.")
    given = {"train": data.train, "validation": data.validation, "source": data.source, "target": data.target}
    for name, split in given.items():
        if split is not None:
            find_targets(split, ranks)
            _check(name, split, data.shape)
    data = _number_float_groups(data)
    as_given, data = data, _with_latest_rows(data)
    if data.fix_typos and data.cv != FORMAT_3:
        data = _without_mistakes(data)
    dependence = _dependence_in(data)
    train, validation = _train_and_validation(data, dependence, solver, seed)
    if len(train) < max(2, loss.min_batch_size):
        raise KernwerkError(f"Only {len(train)} rows are left to train on. Add rows, or hold out fewer.")
    if not data.shape.classification:
        _check_some_targets(train, data.shape)
    splits = {"train": train, "validation": validation, "source": data.source, "target": data.target}
    weights = train.weights if isinstance(train, Split) and data.cv != FORMAT_3 else None
    return PreparedData(
        data.shape,
        {name: split for name, split in splits.items() if split is not None},
        Scaler.identity() if data.normalised else _input_scaler(train, weights, ranks),
        Scaler.identity() if data.shape.classification else _target_scaler(train.targets, weights, solver),
        dtype,
        data.encoding,
        data.images,
        data.target_columns,
        dependence,
        as_given,
    )


def _number_float_groups(data: Data) -> Data:
    """Number groups that are floats in rising order, and judge them continuous by the rule for tables."""
    if data.train.groups is None or not data.train.groups.is_floating_point():
        return data
    splits = {name: getattr(data, name) for name in ("train", "validation", "source", "target")}
    splits = {name: split for name, split in splits.items() if split and split.groups is not None}
    if not all(split.groups.isfinite().all() for split in splits.values()):
        raise KernwerkError("Some groups are missing or infinite. Give each row one, or remove the row.")
    values = data.train.groups.double().unique()
    is_continuous = len(values) >= Dependence.MANY_GROUPS and (
        bool((values % 1 != 0).any()) or len(values) > len(data.train) / 2
    )
    if "validation" in splits:  # Test rows must have no part in training.
        values = torch.cat([values, splits["validation"].groups.double()]).unique()
    number = partial(_places_among, values)
    numbered: dict[str, Any] = {
        name: replace(split, groups=number(split.groups))
        if isinstance(split, Split)
        else split._regrouped(number)
        for name, split in splits.items()
    }
    return replace(data, **numbered, continuous_groups=is_continuous or data.continuous_groups)


def _places_among(values: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    return torch.searchsorted(values.to(groups.device), groups.double().contiguous())


def latest_rows(data: Data) -> Split | None:
    """The test rows of a series. A forecast needs them most, so they test a fit of their own."""
    is_series = isinstance(data.cv, Dependence) and data.cv.kind == "time"
    return (
        data.source
        if is_series and isinstance(data.source, Split) and data.source.blocks is not None
        else None
    )


def _with_latest_rows(data: Data) -> Data:
    if (latest := latest_rows(data)) is None:
        return data
    assert isinstance(data.cv, Dependence)
    rows = joined([replace(cast(Split, data.train), blocks=data.cv.blocks), latest])
    # The test rows were cut finer, for a standard error.
    finer = cast(torch.Tensor, latest.blocks).unique(return_inverse=True)[1]
    count = max(round(len(data.cv.blocks.unique()) * len(latest) / len(data.train)), 1)
    blocks = torch.cat([data.cv.blocks, data.cv.blocks.max() + 1 + finer * count // (finer.max() + 1)])
    return replace(data, train=replace(rows, blocks=None), source=None, cv=replace(data.cv, blocks=blocks))


def joined(splits: Sequence[Split]) -> Split:
    names = [name for name, part in vars(splits[0]).items() if part is not None]
    return Split(**{name: torch.cat([getattr(split, name) for split in splits]) for name in names})


def _without_mistakes(data: Data) -> Data:
    """Test rows stay as they are."""
    train = data.train
    if data.shape.classification or not isinstance(train, Split) or train.inputs.ndim != 2:
        return data
    names = [*map(str, data.shape.outputs)]
    return replace(data, train=replace(train, targets=clip_mistyped(train.inputs, train.targets, names)))


def _dependence_in(data: Data) -> Dependence | None:
    if isinstance(data.cv, Dependence):
        return data.cv
    if data.train.blocks is not None:
        return Dependence("groups", data.train.blocks)
    # Validation rows of the user's own show what the model is meant for.
    if data.cv == FORMAT_3 or (data.cv == "auto" and data.validation is not None):
        return None
    found = Dependence.of(_in_memory(data.train), data.encoding.times if data.encoding else (), data.cv)
    if found is not None and data.cv == "auto":
        logging.getLogger("kernwerk").info("%s", found.describe(data.shape.columns))
    return found


def _in_memory(split: Split | LazySplit) -> Split:
    """Of samples that are read on demand, only the labels."""
    if isinstance(split, Split):
        return split
    return Split(torch.empty(len(split), 0), split.targets, split.groups)


def _with_blocks(split: Split | LazySplit, blocks: torch.Tensor) -> Split | LazySplit:
    if isinstance(split, Split):
        return replace(split, blocks=blocks)
    split = split[:]
    split.blocks = blocks
    return split


def _input_scaler(train: Split | LazySplit, weights: torch.Tensor | None, ranks: Ranks) -> Scaler:
    weighted = None if weights is None else Moments.of(cast(Split, train).inputs, weights)
    return InputStatistics.of(train, ranks).scaler(weighted)


def _target_scaler(targets: torch.Tensor, weights: torch.Tensor | None, solver: Solver) -> Scaler:
    if not solver.scales_targets_together:
        return Scaler.of(targets, weights)
    common = Scaler.of(targets.reshape(-1, 1))
    return Scaler(common.mean.repeat(targets.shape[1]), common.scale.repeat(targets.shape[1]))


def _solvers_with(ability: str) -> list[str]:
    return [key for key, entry in components("solver").items() if getattr(entry.cls, ability, False)]


def _train_and_validation(
    data: Data, dependence: Dependence | None, solver: Solver, seed: int
) -> tuple[Split | LazySplit, Split | LazySplit | None]:
    def usable(split: Split | LazySplit, name: str) -> Split | LazySplit:
        return split if data.shape.classification else _drop_missing_targets(split, name, solver)

    if not data.shape.classification:
        _check_some_targets(data.train, data.shape)
    train = usable(
        data.train if dependence is None else _with_blocks(data.train, dependence.blocks), "training"
    )
    if data.validation is not None:
        if (data.validation.groups is None) != (data.train.groups is None):
            raise KernwerkError("Give groups to both the training and the validation rows, or to neither.")
        return train, usable(data.validation, "validation")
    # Not the run's own seed, which the data set may have used to split the same samples.
    if dependence is None or train.blocks is None or not solver.validation_fraction:
        train, validation = train.hold_out(solver.validation_fraction, seed + 1)
    else:
        usable_blocks = replace(dependence, blocks=train.blocks)
        kept, held = usable_blocks.hold_out(_in_memory(train), solver.validation_fraction, seed + 1)
        train, validation = train[kept], train[held]
    if isinstance(validation, LazySplit) and validation._is_random():
        message = (
            "The data set's items are random, so the rows that are held out for validation are augmented "
            "too. Give a LightningDataModule with a val_dataloader, or a LazySplit with `augmented`."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=2)
    return train, validation


def sync_across_ranks(data: PreparedData, ranks: Ranks) -> PreparedData:
    """Check that all ranks have read the same data, and adopt rank 0's scalers."""
    if ranks.count == 1:
        return data
    if len(set(ranks.collect((data.fingerprint, *map(len, data.splits.values()))))) > 1:
        raise KernwerkError("The ranks have read different data. Give every node the same files.")
    inputs, targets = ranks.first((data.inputs, data.targets))
    return replace(data, inputs=inputs, targets=targets)


def _check(name: str, split: Split | LazySplit, shape: Shape) -> None:
    expected = shape.inputs, () if shape.classification else (shape.n_outputs,)
    found = split.input_shape, tuple(split.targets.shape[1:])
    if found[1] == () != expected[1] and not split.targets.is_floating_point():
        raise KernwerkError(f"The {name} targets are whole numbers, as classes are. To regress, give floats.")
    if found != expected or len(split) == 0:
        raise KernwerkError(
            f"The {len(split)} {name} rows have inputs and targets of {found}, not {expected}."
        )
    # Lazy inputs are checked as they are read.
    if (isinstance(split, Split) and not split.inputs.isfinite().all()) or split.targets.isinf().any():
        raise KernwerkError(f"The {name} rows hold NaN or infinity. Fill those values or remove the rows.")


def _check_some_targets(split: Split | LazySplit, shape: Shape) -> None:
    for name, values in zip(shape.outputs, split.targets.T, strict=True):
        if values.isnan().all():
            raise KernwerkError(f"The target {name!r} is empty in all training rows. Leave it out.")


def _drop_missing_targets(split: Split | LazySplit, name: str, solver: Solver) -> Split | LazySplit:
    """Drop the samples with missing targets, unless the solver can mask them."""
    missing = split.targets.isnan().any(1)
    if solver.masks_missing_targets or not missing.any():
        return split
    able = _solvers_with("masks_missing_targets")
    message = (
        f"Dropped {missing.sum():,} of {len(split):,} {name} rows in which some target is empty, because "
        f"this solver cannot mask them.{''.join(f' solver={key} can.' for key in able)}"
    )
    if missing.all():
        raise KernwerkError(message)
    warnings.warn(message, KernwerkWarning, stacklevel=2)
    return split[~missing]
