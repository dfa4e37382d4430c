"""From a data set in its own units to the tensors that a solver sees."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, cast

import torch
from torch.nn import functional

from kernwerk._data.dataset import Data
from kernwerk._data.dependence import Dependence
from kernwerk._data.lazy import Samples
from kernwerk._data.scaling import InputStatistics, Moments, Scaler
from kernwerk._data.typos import clip_mistyped
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape, Split, as_one_tensor, concatenate, tensors_of
from kernwerk._interfaces.loss import Loss, tell_losses
from kernwerk._interfaces.model import Model, takes_codes
from kernwerk._interfaces.solver import Solver
from kernwerk._prediction.centroids import rounded_range
from kernwerk._registry.discovery import components
from kernwerk._storage.upgrade import FORMAT_3
from kernwerk.utils import warn

# A bound on the share of randomly numbered groups that look ordered.
_FALSE_ORDER = 1e-3


@dataclass(frozen=True)
class PreparedData:
    #: The data set as it came, for its settings.
    given: Data
    #: In the data's own units: train, and those of validation, source and target that exist.
    splits: dict[str, Samples]
    inputs: Scaler
    targets: Scaler
    dtype: torch.dtype
    #: What the splits' `blocks` stand for, or None if rows are held out at random.
    dependence: Dependence | None

    @property
    def shape(self) -> Shape:
        return self.given.shape

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the shape, and of the training and validation samples."""
        digest = hashlib.sha256(repr(self.shape).encode())
        for split in self._fit_splits:
            for part in split._identity():
                digest.update(part)
        return digest.hexdigest()

    @property
    def _fit_splits(self) -> list[Samples]:
        return [self.splits[name] for name in ("train", "validation") if name in self.splits]

    def input_range(self, ranks: Ranks) -> torch.Tensor:
        """The minimum and maximum of each input over the training and validation samples, (2, d)."""
        found = reduce(add, (InputStatistics.measure(split, ranks) for split in self._fit_splits))
        return rounded_range(found.min_max.flatten(1).double())

    def standardise(self, name: str, device: torch.device) -> Samples:
        """A split in memory is standardised and moved to the device; a lazy one, batch by batch."""
        return self.splits[name]._convert(partial(self.standardise_batch, device))

    def standardise_targets(self, targets: torch.Tensor) -> torch.Tensor:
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

    def standardise_batch(self, device: torch.device, batch: Split) -> Split:
        inputs, targets = self.inputs.apply(batch.inputs, self.dtype), self.standardise_targets(batch.targets)
        weights = None if batch.weights is None else batch.weights.double() / batch.weights.double().mean()
        return replace(batch, inputs=inputs, targets=targets, weights=weights).to(device)


def prepare(
    data: Data, loss: Loss, solver: Solver, dtype: torch.dtype, seed: int, ranks: Ranks
) -> PreparedData:
    """Check the data, hold out validation samples, and fit the scalers to the rest."""
    if loss.needs_labels and not data.shape.classification:
        data = replace(data, shape=replace(data.shape, multilabel=True))
    _check_needs(data, loss, solver)
    for name, split in data._splits.items():
        _check_split(name, split, data.shape, ranks)
    given = _number_float_groups(_number_attributes(data, solver))

    data = _add_latest_rows(given)
    if data.fix_typos and data.cv != FORMAT_3:
        data = _clip_typos(data)
    dependence = _find_dependence(data)
    train, validation = _hold_out_validation(data, dependence, solver, seed)
    if len(train) < max(2, loss.min_batch_size):
        raise KernwerkError(f"Only {len(train)} rows are left to train on. Add rows, or hold out fewer.")
    _check_some_targets(train, data.shape)

    weights = None if data.cv == FORMAT_3 else train.weights
    inputs = targets = Scaler.identity()
    if not data.normalised:
        weighted = None if weights is None else Moments.measure(train.load().inputs, weights)
        inputs = InputStatistics.measure(train, ranks).scaler(weighted)
    if not data.shape.has_probabilities:
        targets = _fit_target_scaler(train.targets, weights, solver)
    splits = replace(data, train=train, validation=validation)._splits
    return _sync_across_ranks(PreparedData(given, splits, inputs, targets, dtype, dependence), ranks)


def _check_needs(data: Data, loss: Loss, solver: Solver) -> None:
    """Check that the data has what the loss and the solver need, and no weights that would be ignored."""
    if loss.needs_classes and data.shape.multilabel:
        raise KernwerkError(
            "This loss needs one class for each row. For multi-label targets, use loss=binary_cross_entropy "
            "or loss=hsic."
        )
    if loss.needs_classes and not data.shape.classification:
        raise KernwerkError(
            "This loss needs classes, but the target is numeric. Use loss=mse or loss=hsic; "
            "if the numbers are class labels, add data.task=classification. For 0/1 labels, there is "
            "loss=binary_cross_entropy."
        )
    if (loss.needs_groups or solver.needs_groups) and data.train.groups is None:
        which = "loss" if loss.needs_groups else "solver"
        raise KernwerkError(
            f"This {which} needs each row's group. Give a table, and data.group=COLUMN; or a torch data set "
            "of (input, target, group)."
        )
    if data.train.weights is not None and not solver.takes_weights:
        able = " or ".join(f"solver={key}" for key in _solvers_with("takes_weights"))
        raise KernwerkError(
            f"This solver does not support sample weights. Leave the weights out, or use {able}."
        )


def _check_split(name: str, split: Samples, shape: Shape, ranks: Ranks) -> None:
    resident = split._resident(ranks)  # Lazy inputs are checked as they are read.
    expected = shape.inputs, () if shape.classification else (shape.n_outputs,)
    found = split.input_shape, tuple(resident.targets.shape[1:])
    if found[1] == () != expected[1] and not resident.targets.is_floating_point():
        raise KernwerkError(
            f"The {name} targets are whole numbers, as classes are. For regression, give floats."
        )
    if shape.parts and [part[:2] for part in split._parts] == [part[:2] for part in shape.parts]:
        found = shape.inputs, found[1]  # Their shapes may vary.
    if found != expected or len(split) == 0:
        raise KernwerkError(
            f"The {len(split)} {name} rows have inputs and targets of {found}, not {expected}."
        )
    if (
        not all(each.isfinite().all() for each in tensors_of(resident.inputs))
        or resident.targets.isinf().any()
    ):
        raise KernwerkError(f"The {name} rows hold NaN or infinity. Fill those values or remove the rows.")
    if shape.multilabel and len(odd := resident.targets[(resident.targets < 0) | (resident.targets > 1)]):
        raise KernwerkError(
            f"Labels must be 0 or 1, or a probability between them, but the {name} targets hold {odd[0]:g}. "
            "For numbers, use a loss such as mse or hsic, without data.task=multilabel."
        )
    if resident.groups is not None and not resident.groups.isfinite().all():
        raise KernwerkError(f"Some groups of the {name} rows are missing or infinite. Give each row one.")


def _check_some_targets(split: Samples, shape: Shape) -> None:
    if shape.classification:
        return
    for name, values in zip(shape.outputs, split.targets.T, strict=True):
        if values.isnan().all():
            raise KernwerkError(f"The target {name!r} is empty in all training rows. Leave it out.")


def _number_attributes(data: Data, solver: Solver) -> Data:
    """Number the combinations of (n, k) sensitive attributes. Those of test rows alone come last."""
    if data.train.groups is None or data.train.groups.ndim == 1:
        return data
    found = [
        split.groups.double().unique(dim=0) for split in data._splits.values() if split.groups is not None
    ]
    numbers = {row: number for number, row in enumerate(dict.fromkeys(map(tuple, torch.cat(found).tolist())))}
    table = torch.tensor([*numbers], dtype=torch.float64)

    def renumber(batch: Split) -> Split:
        if batch.groups is None or solver.holds_out_groups:
            return replace(batch, groups=None)
        places = [numbers[tuple(row)] for row in batch.groups.tolist()]
        return replace(batch, groups=torch.tensor(places, device=batch.groups.device))

    continuous = data.continuous_groups
    if not isinstance(continuous, tuple):
        continuous = tuple(bool(continuous) or Data.is_continuous(each) for each in data.train.groups.T)
    splits: dict[str, Any] = {name: split._relabel(renumber) for name, split in data._splits.items()}
    return replace(data, **splits, continuous_groups=continuous, _attributes=table)


def _number_float_groups(data: Data) -> Data:
    """Number groups that are floats in rising order, as a table's are."""
    if data.train.groups is None or not data.train.groups.is_floating_point():
        return data
    values = data.train.groups.double().unique()
    is_continuous = Data.is_continuous(data.train.groups) or data.continuous_groups
    if data.validation is not None and data.validation.groups is not None:  # Test rows must have no part.
        values = torch.cat([values, data.validation.groups.double()]).unique()
    number = partial(_number_groups, values, bool(is_continuous))
    splits: dict[str, Any] = {name: split._relabel(number) for name, split in data._splits.items()}
    labels = {
        next(iter(data.group_labels or ["group"])): [f"{value:g}" for value in values.tolist()] + ["new"]
    }
    return replace(data, **splits, continuous_groups=is_continuous, group_labels=labels)


def _number_groups(values: torch.Tensor, is_continuous: bool, batch: Split) -> Split:
    if batch.groups is None:
        return batch
    values, groups = values.to(batch.groups.device), batch.groups.double().contiguous()
    places = torch.searchsorted(values, groups)
    return replace(
        batch, groups=places if is_continuous else places.where(torch.isin(groups, values), len(values))
    )


def latest_rows(data: Data) -> Split | None:
    """The test rows of a series. A forecast needs them most, so they test a fit of their own."""
    is_series = isinstance(data.cv, Dependence) and data.cv.kind == "time"
    if is_series and isinstance(data.source, Split) and data.source.blocks is not None:
        return data.source
    return None


def _add_latest_rows(data: Data) -> Data:
    """The stored model of a series also trains on its test rows."""
    latest = latest_rows(data)
    if latest is None:
        return data
    assert isinstance(data.cv, Dependence)
    rows = concatenate([replace(cast(Split, data.train), blocks=data.cv.blocks), latest])
    # The test rows were cut finer, for a standard error.
    finer = cast(torch.Tensor, latest.blocks).unique(return_inverse=True)[1]
    count = max(round(len(data.cv.blocks.unique()) * len(latest) / len(data.train)), 1)
    blocks = torch.cat([data.cv.blocks, data.cv.blocks.max() + 1 + finer * count // (finer.max() + 1)])
    return replace(data, train=replace(rows, blocks=None), source=None, cv=replace(data.cv, blocks=blocks))


def _clip_typos(data: Data) -> Data:
    """Replace the mistyped training targets of a table in memory. Test rows stay as they are."""
    train = data.train
    if data.shape.has_probabilities or not isinstance(train, Split) or train.inputs.ndim != 2:
        return data
    names = [*map(str, data.shape.outputs)]
    return replace(data, train=replace(train, targets=clip_mistyped(train.inputs, train.targets, names)))


def _find_dependence(data: Data) -> Dependence | None:
    if isinstance(data.cv, Dependence):
        return data.cv
    if data.train.blocks is not None:
        return Dependence("groups", data.train.blocks)
    # Validation rows of the user's own show what the model is meant for.
    if data.cv == FORMAT_3 or (data.cv == "auto" and data.validation is not None):
        return None
    rows = data.train._resident()
    is_index = data.cv == "auto" and rows.groups is not None and len(rows.groups.unique()) == len(rows)
    rows = replace(rows, groups=None) if is_index or data._attributes is not None else rows
    found = Dependence.of(_without_parts(rows), data._time_columns, data.cv, data.shape.columns)
    if found is not None and data.cv == "auto":
        logging.getLogger("kernwerk").info("%s", found.describe(data.shape.columns))
    return found


def _without_parts(rows: Split) -> Split:
    """`Inputs` show nothing of how rows depend on each other."""
    return replace(rows, inputs=torch.empty(len(rows), 0)) if rows._parts else rows


def _hold_out_validation(
    data: Data, dependence: Dependence | None, solver: Solver, seed: int
) -> tuple[Samples, Samples | None]:
    """The training and validation samples that the solver can use."""
    _check_some_targets(data.train, data.shape)
    train = data.train if dependence is None else data.train._with_blocks(dependence.blocks)
    train = _drop_missing_targets(train, "training", data.shape, solver)
    if data.validation is not None:
        if (data.validation.groups is None) != (data.train.groups is None):
            raise KernwerkError("Give groups to both the training and the validation rows, or to neither.")
        return train, _drop_missing_targets(data.validation, "validation", data.shape, solver)
    # Not the run's own seed, which the data set may have used to split the same samples.
    if dependence is None or train.blocks is None or not solver.validation_fraction:
        train, validation = train.hold_out(solver.validation_fraction, seed + 1)
    else:
        usable_blocks = replace(dependence, blocks=train.blocks)
        kept, held = usable_blocks.hold_out(
            _without_parts(train._resident()), solver.validation_fraction, seed + 1
        )
        train, validation = train[kept], train[held]
    if validation is not None and validation._is_random():
        warn(
            "The data set's items are random, so the rows that are held out for validation are augmented "
            "too. Give a LightningDataModule with a val_dataloader, or a LazySplit with `augmented`."
        )
    return train, validation


def _drop_missing_targets(split: Samples, name: str, shape: Shape, solver: Solver) -> Samples:
    """Drop the samples with missing targets, unless the solver can mask them."""
    if shape.classification or solver.masks_missing_targets:
        return split
    missing = split.targets.isnan().any(1)
    if not missing.any():
        return split
    able = _solvers_with("masks_missing_targets")
    message = (
        f"Dropped {missing.sum():,} of {len(split):,} {name} rows in which some target is empty, because "
        f"this solver cannot mask them.{''.join(f' solver={key} can.' for key in able)}"
    )
    if missing.all():
        raise KernwerkError(message)
    warn(message)
    return split[~missing]


def _solvers_with(ability: str) -> list[str]:
    return [key for key, entry in components("solver").items() if getattr(entry.cls, ability, False)]


def _fit_target_scaler(targets: torch.Tensor, weights: torch.Tensor | None, solver: Solver) -> Scaler:
    if not solver.scales_targets_together:
        return Scaler.of(targets, weights)
    common = Scaler.of(targets.reshape(-1, 1))
    return Scaler(common.mean.repeat(targets.shape[1]), common.scale.repeat(targets.shape[1]))


def _sync_across_ranks(data: PreparedData, ranks: Ranks) -> PreparedData:
    """Check that all ranks have read the same data, and adopt rank 0's scalers."""
    if ranks.count == 1:
        return data
    if len(set(ranks.collect((data.fingerprint, *map(len, data.splits.values()))))) > 1:
        raise KernwerkError("The ranks have read different data. Give every node the same files.")
    inputs, targets = ranks.first((data.inputs, data.targets))
    return replace(data, inputs=inputs, targets=targets)


def describe_data_to_loss(loss: Loss, model: Model, samples: Split, data: Data | None) -> None:
    """Tell the loss, and each loss inside it, what a batch's dtypes no longer show."""
    continuous, attributes = (data.continuous_groups, data._attributes) if data else (None, None)
    if continuous is None:
        continuous = loss.needs_groups and _groups_are_ordered(samples)
    coded = not (data and data.cv == FORMAT_3) and takes_codes(model, samples.inputs)
    tell_losses(
        loss,
        continuous_groups=continuous,
        attributes=attributes,
        coded_inputs=coded,
        multilabel=model.shape.multilabel,
    )


def _groups_are_ordered(samples: Split) -> bool:
    """Whether groups with neighbouring numbers are alike, as ages in whole years are and codes are not."""
    if samples.groups is None:
        return False
    values, owners, sizes = samples.groups.cpu().unique(return_inverse=True, return_counts=True)
    parts = [
        part.reshape(len(samples), -1).cpu().float()
        for part in (as_one_tensor(samples.inputs), samples.targets)
    ]
    columns = torch.cat(parts, 1).nan_to_num()
    columns -= columns.mean(0)
    sums = columns.new_zeros(len(values), columns.shape[1]).index_add_(0, owners, columns)
    scores = sums / sizes[:, None].sqrt()
    # Under a random numbering, this autocorrelation is about standard normal.
    z = math.sqrt(len(values)) * (scores[1:] * scores[:-1]).sum(0) / scores.square().sum(0).clamp_min(1e-30)
    if z.max() <= math.sqrt(2 * math.log(columns.shape[1] / _FALSE_ORDER)):
        return False
    # Sites may be numbered by region, and still have effects of their own, which only codes would protect.
    means = sums / sizes[:, None]
    within = (columns - means[owners]).square().sum(0) / max(len(owners) - len(values), 1)
    steps = (means.diff(dim=0).square() / (1 / sizes[1:] + 1 / sizes[:-1])[:, None]).mean(0)
    return bool((steps <= 3 * within + scores.square().mean(0) / 10).all())
