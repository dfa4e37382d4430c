"""The rows of a comparison: a table's, or the samples of any other data, which may stay on disk."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kernwerk import Data, Dependence, Inputs, KernwerkError, LazySplit, Split
from kernwerk.utils import permutation
from kernwerk_plugins.datasets import TableRows

SEVERAL_LABELS = "compare does not support multi-label targets. Use one class column or numeric targets."


@dataclass(frozen=True)
class SampleRows:
    """What `TableRows` is for a table. The training samples come first, and then any held-out test set's."""

    given: Data
    own: int
    values: Tensor
    target_columns: list[str]
    outputs: tuple[str | int | float, ...]
    classification: bool
    groups: Tensor | None
    group_labels: list[str]
    notes: list[str]
    dates: None = None
    unlabelled: None = None

    @classmethod
    def of(cls, data: Data, seed: int) -> Self:
        """The test set is held out, unless its groups are all among the training set's."""
        _check_data(data)
        train, test, notes = _shuffle_if_sorted(data.train, seed), data.target, [*data.notes]
        groups, labels = None, []
        if train.groups is not None:
            known, groups = train.groups.unique(return_inverse=True)
            names = data.group_names[1] if data.group_names else ()
            labels = [names[int(each)] if names else f"{each:.10g}" for each in known.tolist()]
            if test is not None and test.groups is not None and torch.isin(test.groups, known).all():
                test = None
                notes.append("The test set has no new group, and was not used.")
        if data.source is not None:
            notes.append("The in-distribution test set was not used.")
        test = None if test is None else _shuffle_if_sorted(test, seed)
        values, shape = torch.cat([each.targets for each in (train, test) if each is not None]), data.shape
        return cls(
            given=replace(data, train=train, source=None, target=test),
            own=len(train),
            values=values if shape.classification else values.double(),
            target_columns=["the class"] if shape.classification else [*map(str, shape.outputs)],
            outputs=shape.outputs,
            classification=shape.classification,
            groups=groups,
            group_labels=labels,
            notes=notes,
        )

    @property
    def has_columns(self) -> bool:
        """Whether the inputs are rows of numbers in memory, as the baselines need."""
        return self.given.shape.is_flat and isinstance(self.given.train, Split)

    def data(self, train: Tensor) -> Data:
        """The data of a fit to these training rows. It validates on no group that is held out from it."""
        given, samples = self.given, self.given.train[train]
        validation, count = given.validation, 0
        if samples.groups is not None:
            count = len(samples.groups.unique())
            every = [each.groups for each in (given.train, given.target) if each and each.groups is not None]
            held_out = torch.cat(every).unique()
            held_out = held_out[~torch.isin(held_out, samples.groups)]
            if validation is not None and validation.groups is not None:
                kept = ~torch.isin(validation.groups, held_out)
                validation = validation[kept] if kept.any() else None
        # As for a table: with groups held out here, no other dependence is looked for.
        is_chosen = isinstance(given.cv, str) and given.cv != "auto"
        cv = given.cv if is_chosen else "groups" if count >= Dependence.MANY_GROUPS else "rows"
        return replace(given, train=samples, validation=validation, target=None, cv=cv)

    def samples(self, numbers: np.ndarray) -> Split | LazySplit:
        """These rows, which are all of the training set or all of the test set."""
        if numbers[0] < self.own:
            return self.given.train[torch.from_numpy(numbers)]
        assert self.given.target is not None
        return self.given.target[torch.from_numpy(numbers - self.own)]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.given.shape).encode())
        for split in (self.given.train, self.given.validation, self.given.target):
            if isinstance(split, LazySplit):
                digest.update(split.fingerprint().encode())
            elif split is not None:
                inputs = split.inputs.tensors.values() if isinstance(split.inputs, Inputs) else [split.inputs]
                for tensor in (each for each in (*inputs, split.targets, split.groups) if each is not None):
                    digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()


Rows = TableRows | SampleRows


def select(rows: Rows, numbers: np.ndarray) -> Any:
    """These rows, as a `Predictor` takes them."""
    return rows.frame.iloc[numbers] if isinstance(rows, TableRows) else rows.samples(numbers)


def predict(method: Callable[[Any], np.ndarray], rows: Rows, numbers: np.ndarray) -> np.ndarray:
    """Call a method of a `Predictor` on any of the rows."""
    if isinstance(rows, TableRows):
        return method(select(rows, numbers))
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers < rows.own)) + 1)
    return np.concatenate([method(rows.samples(each)) for each in runs])


def final_rows(rows: Rows) -> np.ndarray:
    """Those that the stored model trains on. Only a table's test rows can join its others."""
    return np.arange(len(rows.values) if isinstance(rows, TableRows) else rows.own)


def _check_data(data: Data) -> None:
    groups = data.train.groups
    if groups is None and data.target is None:
        raise KernwerkError(
            "compare needs a shift to test: groups or a test set. Give images data.layout=domain/class, and "
            "your own data items of (input, target, group) or data.group=KEY."
        )
    if groups is not None and groups.ndim > 1:
        raise KernwerkError("compare holds out one kind of group. Name it as data.group, not data.sensitive.")
    if data.shape.multilabel:
        raise KernwerkError(SEVERAL_LABELS)
    if data.train.weights is not None:
        raise KernwerkError("compare takes no weights, as not all its methods can. Leave them out.")


def _shuffle_if_sorted(split: Split | LazySplit, seed: int) -> Split | LazySplit:
    """Stretches of rows serve for tuning and for intervals, and in a folder's order each has one class."""
    if split.targets.is_floating_point():
        return split
    cells = torch.stack([each.double() for each in (split.targets, split.groups) if each is not None], 1)
    is_sorted = len(cells.unique_consecutive(dim=0)) == len(cells.unique(dim=0))
    return split[permutation(len(split), seed)] if is_sorted else split
