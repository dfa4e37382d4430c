"""Tells further rows of the training subjects, or of the training period, from rows of new ones."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn

from kernwerk._arrays import check_matrix, paired_tensors
from kernwerk._data.dependence import Dependence, chance_of_repeat, is_constant_within
from kernwerk._data.pilot import first_rows
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Inputs, Split
from kernwerk._prediction.centroids import MIN_STORED_ROWS, anonymous_means, part_means, partition
from kernwerk._storage.checkpoint import KnownEntry
from kernwerk._tables import find_columns
from kernwerk._tables.encoding import label_of
from kernwerk.utils import permutation

if TYPE_CHECKING:
    import pandas as pd

Function = Callable[[Tensor], Tensor]
M = TypeVar("M")
#: A row is new, is likely to be known, or is so surely known that it gets the narrow interval.
NEW, LIKELY, SURE = 0, 1, 2
# This share of new rows may be taken as surely known. 90% intervals then still cover 85% of new rows.
_MAX_FALSE_SURE = 0.05
# Shared columns that more groups have in common tell them apart no better than distances do.
_MAX_FALSE_LIKELY = 0.5
# A known row loses more under the other model than a new one does.
_COST_OF_FALSE_LIKELY = 0.15
# Distances must recognise this much more of the known rows than of the new ones.
_MIN_SEPARATION = 0.3
_MAX_CENTROIDS, _MAX_ROWS, _MAX_COLUMNS, _FOLDS = 2048, 20_000, 64, 5
# A covariance within subjects needs so many rows for each column, and gets this much added.
_ROWS_PER_COLUMN, _LEAST_VARIANCE = 5, 1e-3
# Hashes are so short that one stranger in a thousand matches, so they cannot be turned back into a subject.
_HASHES_PER_SUBJECT = 1009


class KnownRows(nn.Module):
    """Recognises rows that depend on the training rows, for which a model may use what it learned of those.

    Subjects are recognised by the columns that all their rows share and, where a stranger may share those,
    by their means of the others. Without such columns, a row is known if it lies much nearer to the training
    rows than a held-out block does. No row is stored.

    Make one with `of`. Call it with (n, d) inputs in their own units. It gives 0 for a new row, 1 for one
    that is likely to be known, and 2 for one that surely is.

    Args:
        state: The `state_dict` of a fitted one.
    """

    #: The inputs by which rows are recognised.
    used: Tensor
    #: With shared columns: the subjects' hashes, and what a match counts as.
    hashes: Tensor
    match: Tensor
    #: If a stranger may match: the other inputs, and each subject's mean of them after a whitening.
    measured: Tensor
    whitening: Tensor
    profiles: Tensor
    #: Without: the columns' scaling, centroids, and the distances up to which a row is likely and sure.
    mean: Tensor
    scale: Tensor
    centroids: Tensor
    limits: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, value in state.items():
            self.register_buffer(name, value)

    @classmethod
    def of(cls, inputs: Tensor, dependence: Dependence, least_rows: int = MIN_STORED_ROWS) -> Self | None:
        """Learn what known rows look like.

        Args:
            inputs: The training rows, (n, d), in their own units and their given order.
            dependence: Their blocks.
            least_rows: The fewest rows that a stored centroid may stand for.

        Returns:
            The recogniser, or None if the inputs do not tell known rows from new ones.
        """
        (inputs,) = paired_tensors(inputs=inputs)
        x = check_matrix("inputs", inputs, rows=len(dependence.blocks)).double().cpu()
        blocks = dependence.blocks.cpu().unique(return_inverse=True)[1]
        varies = x.amin(0) < x.amax(0)
        state = None if dependence.kind == "time" else _fit_hashes(x, varies, blocks, dependence, least_rows)
        if state is None:
            if dependence.kind == "time" and dependence.columns:
                varies = torch.zeros_like(varies).index_fill_(0, torch.tensor(dependence.columns), True)
            state = _fit_distances(x, varies, blocks, least_rows)
        return None if state is None else cls(state)

    @staticmethod
    def route(
        function: Callable[[M, M, Tensor], Tensor],
        models: Sequence[M],
        recognisers: Sequence[Function],
        inputs: Tensor,
    ) -> Tensor:
        """Give each row to the model that suits it.

        A row that is only likely to be known is predicted as a known one, and calibrated as a new one.

        Args:
            function: Takes the model that predicts, the model that calibrates, and some of the rows.
            models: The model for new rows, that for known ones, and any for the known among those.
            recognisers: For each model after the first, what gives the rows their 0, 1 or 2.
            inputs: The n rows.

        Returns:
            The function's results, in the order of the rows.
        """
        (inputs,) = [inputs] if isinstance(inputs, Inputs) else paired_tensors(inputs=inputs)
        if not recognisers or not len(inputs):
            return function(models[0], models[0], inputs)
        predicts, calibrates = torch.zeros(2, len(inputs), dtype=torch.long)
        for depth, recogniser in enumerate(recognisers):
            levels = recogniser(inputs)
            predicts += (predicts == depth) & (levels != NEW)
            calibrates += (calibrates == depth) & (levels == SURE)
        pairs = predicts * len(models) + calibrates
        found = [
            function(models[pair // len(models)], models[pair % len(models)], inputs[pairs == pair])
            for pair in pairs.unique().tolist()
        ]
        return torch.cat(found)[pairs.argsort(stable=True).argsort()]

    def forward(self, inputs: Tensor) -> Tensor:
        (inputs,) = paired_tensors(inputs=inputs)
        return self._match_hashes(inputs) if "hashes" in self._buffers else self._match_distances(inputs)

    def _match_hashes(self, inputs: Tensor) -> Tensor:
        hashes = _hash_subjects(inputs[:, self.used].double(), len(self.hashes))
        places = torch.searchsorted(self.hashes, hashes).clamp_max(len(self.hashes) - 1)
        levels = self.match
        if "profiles" in self._buffers:
            measurements = (inputs[:, self.measured].double() - self.mean) / self.scale
            points = measurements.asinh() @ self.whitening
            is_similar = (points - self.profiles[places]).square().sum(1) < self.limits[places]
            levels = levels.where(~is_similar, SURE)
        return (self.hashes[places] == hashes) * levels

    def _match_distances(self, inputs: Tensor) -> Tensor:
        x = (inputs[:, self.used].double() - self.mean) / self.scale
        # In chunks, which a trace with a dynamic number of rows cannot have.
        parts = [x] if torch.compiler.is_compiling() else x.split(_MAX_CENTROIDS)
        sizes = self.centroids.square().sum(1)
        squares = torch.cat([torch.addmm(sizes, part, self.centroids.T, alpha=-2).amin(1) for part in parts])
        return ((squares + x.square().sum(1))[:, None] <= self.limits.square()).sum(1)


def _fit_hashes(
    x: Tensor, varies: Tensor, blocks: Tensor, dependence: Dependence, least_rows: int
) -> dict[str, Tensor] | None:
    """The state that recognises subjects by the columns that all their rows share, if those can."""
    shared = varies & is_constant_within(x, blocks)
    if not shared.any():
        return None
    subjects = x[first_rows(blocks)][:, shared]
    if dependence.kind == "groups":
        if dependence.columns:  # A row whose name has no input of its own looks as a stranger's does.
            subjects = subjects[blocks.bincount() > 1]
        _, places, counts = subjects.unique(dim=0, return_inverse=True, return_counts=True)
        false_positive_rate = (counts[places] > 1).double().mean().item()
    else:  # Clusters differ in these columns by construction, yet a new subject may repeat one.
        false_positive_rate = chance_of_repeat(subjects)
    if false_positive_rate > _MAX_FALSE_LIKELY:
        return None
    hashes, order = _hash_subjects(subjects, len(subjects)).sort()
    state = {"used": shared.nonzero()[:, 0], "hashes": hashes}
    if false_positive_rate <= _MAX_FALSE_SURE:
        return state | {"match": torch.tensor(SURE)}
    passing = _MAX_FALSE_SURE / false_positive_rate
    profiles = _fit_profiles(x, varies & ~shared, order.argsort()[blocks], passing, least_rows)
    return state | {"match": torch.tensor(LIKELY)} | profiles


def _hash_subjects(values: Tensor, subjects: int) -> Tensor:
    """(n,), the same for rows that are equal in float32. This is part of the checkpoint format."""
    bits = (values.float() + 0.0).view(torch.int32).long()  # Adding 0 turns −0 into 0.
    factors = (torch.arange(1, values.shape[1] + 1, device=values.device) ** 2 * 0x9E3779B1) % 2**30 + 1
    return (bits * factors % (2**31 - 1)).sum(1) % (2**31 - 1) % (_HASHES_PER_SUBJECT * subjects)


def _fit_profiles(
    x: Tensor, others: Tensor, subjects: Tensor, passing: float, least_rows: int
) -> dict[str, Tensor]:
    """What tells a subject from a stranger with the same shared columns, if the `others` can.

    A row is like a subject if it is nearer to that one's mean than all but `passing` of the others' rows.
    """
    measured, sizes = others.nonzero()[:_MAX_COLUMNS, 0], subjects.bincount()
    if not len(measured) or len(x) < _ROWS_PER_COLUMN * len(measured) + len(sizes):
        return {}
    scaler = Scaler.of(x[:, measured])
    points = scaler.apply(x[:, measured], torch.float64).asinh()
    deviations = points - part_means(points, subjects)[subjects]
    variances, axes = torch.linalg.eigh(deviations.T @ deviations / len(x))
    whitening = axes / (variances + _LEAST_VARIANCE).sqrt()
    has_profile = sizes >= max(least_rows, 2)
    profiles = anonymous_means(points, subjects) @ whitening * has_profile[:, None]
    rows = permutation(len(x))[:_MAX_CENTROIDS]
    rows = rows[has_profile[subjects[rows]]]
    own = subjects[rows]
    squares, is_other = torch.cdist(points[rows] @ whitening, profiles[own]).square(), own[:, None] != own
    if not is_other.any():
        return {}
    limit = squares[is_other].quantile(passing)
    # As if the row had no part in its own subject's mean.
    known = squares.diagonal() * (sizes[own] / (sizes[own] - 1)) ** 2
    if (known < limit).double().mean() - passing < _MIN_SEPARATION:
        return {}
    return {
        "measured": measured,
        "mean": scaler.mean,
        "scale": scaler.scale,
        "whitening": whitening,
        "profiles": profiles,
        "limits": limit * has_profile,
    }


def _fit_distances(x: Tensor, usable: Tensor, blocks: Tensor, least_rows: int) -> dict[str, Tensor] | None:
    """The state that recognises rows near the training rows in the `usable` columns, if distances can."""
    if not usable.any():
        return None
    scaler = Scaler.of(x[:, usable])
    standardised = scaler.apply(x[:, usable], torch.float64)
    # A column counts the more, the less it changes from one row of a block to the next.
    steps = standardised[blocks.argsort(stable=True)].diff(dim=0)[blocks.sort().values.diff() == 0]
    if not len(steps):
        return None
    count = min(_MAX_COLUMNS, standardised.shape[1])
    spreads, columns = steps.square().mean(0).clamp_min(1e-4).topk(count, largest=False)
    rows = permutation(len(x))[:_MAX_ROWS]
    points, blocks = standardised[rows][:, columns] / spreads, blocks[rows]
    parts = partition(points, _MAX_CENTROIDS, least_rows, blocks)
    if not 1 < int(parts.max()) < 2 * _MAX_CENTROIDS:
        return None
    centroids = part_means(points, parts)
    limits = _choose_limits(*_nearest_distances(points, centroids, parts, blocks))
    if limits is None:
        return None
    return {
        "used": usable.nonzero()[columns, 0],
        "mean": scaler.mean[columns],
        "scale": scaler.scale[columns] * spreads,
        "centroids": centroids,
        "limits": limits,
    }


def _nearest_distances(
    points: Tensor, centroids: Tensor, parts: Tensor, blocks: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample rows' distances to the nearest centroid: as known rows, and with their blocks held out."""
    folds = Split(blocks, blocks, blocks=blocks).folds(_FOLDS)
    rows = (parts >= 0).nonzero()[:_MAX_CENTROIDS, 0]
    distances, own = torch.cdist(points[rows], centroids), parts[rows, None]
    # As if the row had no part in its own centroid.
    sizes = parts[parts >= 0].bincount()[own]
    left_out = (distances.gather(1, own) * sizes / (sizes - 1)).where(sizes > 1, torch.inf)
    is_held_out = folds[rows, None] == part_means(folds[:, None], parts).T
    return distances.scatter(1, own, left_out).amin(1), distances.masked_fill(is_held_out, torch.inf).amin(1)


def _choose_limits(known: Tensor, new: Tensor) -> Tensor | None:
    """The distances up to which a row is likely and sure to be known, or None if the two kinds overlap."""
    known = known.sort().values
    recall = torch.arange(1, len(known) + 1) / len(known)
    false_positive_rate = torch.searchsorted(new.sort().values, known, right=True) / len(new)
    if (recall - false_positive_rate).max() < _MIN_SEPARATION:
        return None
    likely = known[(recall - _COST_OF_FALSE_LIKELY * false_positive_rate).argmax()]
    sure = likely.minimum(new.quantile(_MAX_FALSE_SURE, interpolation="lower"))
    return torch.stack([likely, sure]) * (1 + 1e-6)


@dataclass(frozen=True)
class Router:
    """Sends each row to the model for new rows or to that for known ones. A group's name decides first."""

    recogniser: KnownRows | None
    #: The column of the groups' names, and their hashes.
    column: str | None
    names: Tensor | None

    @classmethod
    def from_entry(cls, entry: KnownEntry) -> Self:
        recogniser = KnownRows(entry["recogniser"]) if entry["recogniser"] else None
        return cls(recogniser, entry["column"], entry["names"])

    def by_name(self, frame: pd.DataFrame) -> Tensor | None:
        """(n,): SURE for the name of a training group, NEW for any other, and −1 for an empty cell."""
        if self.names is None or self.column is None:
            return None
        try:
            codes, names = frame[find_columns(frame, [self.column])[0]].factorize()
        except KernwerkError:  # The model does not need that column.
            return None
        found = torch.isin(name_hashes(names, len(self.names)), self.names) * SURE
        return torch.cat([found, found.new_tensor([-1])])[torch.from_numpy(codes)]

    def levels(self, inputs: Tensor, named: Tensor | None = None) -> Tensor:
        """(n,): NEW, LIKELY or SURE. The recogniser decides where `named`, from `by_name`, does not."""
        levels = torch.full((len(inputs),), -1) if named is None else named.clone()
        if self.recogniser is not None:
            levels[levels < 0] = self.recogniser(inputs[levels < 0].cpu())
        return levels.clamp_min(NEW)


def name_hashes(names: Iterable[Any], subjects: int) -> Tensor:
    """Of groups' names, however a file spells them. This is part of the checkpoint format."""
    digests = (hashlib.sha256(label_of(name).encode(errors="replace")).hexdigest() for name in names)
    hashes = [int(each, 16) % (_HASHES_PER_SUBJECT * subjects) for each in digests]
    return torch.tensor(hashes, dtype=torch.long)


class RoutedModel(nn.Module):
    """Two modules of the same inputs as one, for export."""

    def __init__(self, new: nn.Module, known: nn.Module, recogniser: KnownRows) -> None:
        super().__init__()
        self.new, self.known, self.recogniser = new, known, recogniser

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.new(inputs)
        return outputs.where(self.recogniser(inputs)[:, None] == NEW, self.known(inputs))
