"""Finds rows that depend on each other, and holds them out together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from kernwerk._arrays import as_tensor
from kernwerk._data.clusters import MIN_CLUSTERS, find_clusters
from kernwerk._data.pilot import (
    MIN_CORRELATION,
    MIN_Z,
    as_labels,
    check_matrix,
    label_means,
    pilot_residuals,
    standardise_residuals,
    standardise_targets,
)
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split, hold_out_indices
from kernwerk.utils import list_some, parse_setting, permutation

Kind = Literal["groups", "clusters", "time"]
_TIME_BLOCKS = 10
# Fewer rows show no dependence.
_MIN_ROWS = 30
# For a function of a column by which the table is sorted. What that leaves must be this share of the rest.
_MAX_SORTED, _SORTED_KNOTS, _MIN_LEFT = 4, 12, 0.02
_MAX_LISTED = 4
# So many of its steps go one way in a table that is sorted, perhaps within each of so many sections.
_SORTED_SHARE, _MAX_SECTIONS = 0.9, 30
# The latest rows should amount to so many independent ones, and be at most this share.
_ENOUGH_LATEST, _MAX_LATEST_SHARE = 20, 0.4
# How many numbers a fit in effect chooses on its folds, and how many blocks of time move together.
_CHOSEN_SETTINGS, _NEIGHBOURING_BLOCKS = 4.0, 3.0
# Test groups are at least so many, or this share. The most typical of so many random draws is taken.
_MIN_TEST_GROUPS, _MAX_TEST_SHARE, _DRAWS = 4, 0.2, 64


@dataclass(frozen=True)
class Dependence:
    """Blocks of rows that depend on each other, so that a random split of the rows would be too optimistic.

    Make one with `of`.

    Attributes:
        kind: "groups" that were named, "clusters" that were found, or stretches of "time".
        blocks: (n,), each row's block, from 0 up. Blocks of time are numbered in their order.
        columns: The input columns that show the dependence: those that a cluster's rows share, or the time.

    Examples:
        >>> walk = torch.randn(300, 2, generator=torch.Generator().manual_seed(0)).cumsum(0)
        >>> Dependence.of(Split(walk[:, :1], walk[:, 1:])).kind
        'time'
    """

    #: From this many on, groups are a sample of subjects. Fewer are sites or attributes, which recur.
    MANY_GROUPS: ClassVar[int] = MIN_CLUSTERS

    kind: Kind
    blocks: Tensor
    columns: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.blocks, Tensor):
            vars(self).update(blocks=as_labels(self.blocks, "blocks"))

    @classmethod
    def of(cls, rows: Split, times: Sequence[int] = (), cv: str = "auto") -> Self | None:
        """Look for many groups, for clusters with repeated inputs, and for rows in time order.

        Clusters and time count only if the residuals of a ridge regression correlate within them.

        Args:
            rows: The samples in their given order, on the CPU, with their groups if they have any.
            times: The input columns that hold dates, such as `Encoding.times`.
            cv: "auto" decides from the data. "rows", "groups" and "time" are taken as given.

        Returns:
            The blocks, or None if rows may be held out at random.

        Raises:
            KernwerkError: If `cv` is "groups", and there are not two.
        """
        cv = parse_setting(Literal["auto", "rows", "groups", "time"], cv, "cv")
        groups = None if rows.groups is None else rows.groups.unique(return_inverse=True)[1]
        count = 0 if groups is None else int(groups.max()) + 1
        if cv == "groups" and count < 2:
            raise KernwerkError("cv=groups needs at least two groups. Name their column in data.group.")
        # The most nearly sorted dates come first, such as that of a visit before that of birth.
        times = sorted(times, key=lambda k: -_monotone_share(rows.inputs[:, [k]]).item())
        if cv == "time":
            order = rows.inputs[:, times[0]] if times else _positions(len(rows), groups)
            return cls("time", _time_blocks(order), tuple(times[:1]))
        if groups is not None and (cv == "groups" or (cv == "auto" and count >= cls.MANY_GROUPS)):
            return cls._of_groups(rows, groups, times)
        if cv == "rows" or rows.inputs.ndim != 2 or len(rows) < _MIN_ROWS or not rows.inputs.shape[1]:
            return None
        y = standardise_targets(rows.targets)
        in_time = _find_time_order(rows.inputs, y, groups, times)
        clusters = find_clusters(rows.inputs, y, groups, times)
        if clusters is not None:
            labels, columns, residuals = clusters
            if not (in_time and _is_serial_between(labels, residuals, in_time[0])):
                return cls("clusters", _shuffle_labels(labels), columns)
        return cls("time", _time_blocks(in_time[0]), in_time[1]) if in_time else None

    @classmethod
    def _of_groups(cls, rows: Split, groups: Tensor, times: Sequence[int]) -> Self:
        """Groups that are periods, such as days, are held out in longer stretches if they drift."""
        for column in times:
            order = rows.inputs[:, column].double()
            starts = label_means(order[:, None], groups)[:, 0]
            if (groups[order.argsort()].diff() != 0).sum() == len(starts) - 1:
                residuals = pilot_residuals(rows.inputs, standardise_targets(rows.targets))
                if _is_serial_between(groups, residuals, order):
                    return cls("time", _time_blocks(starts[groups]), (column,))
        return cls("groups", _shuffle_labels(groups))

    def describe(self, names: Sequence[str] | None = None) -> str:
        """Say in one sentence what was found, and what is done about it. `names` are the input columns'."""
        count = len(self.blocks.unique())
        listed = [names[k].removesuffix(" trend (days)") if names else f"column {k}" for k in self.columns]
        columns = list_some(listed, _MAX_LISTED)
        if self.kind == "groups":
            return f"The {count:,} groups are held out whole, so errors are those of new groups."
        if self.kind == "clusters":
            which = f"with the same {columns}" if columns else "that are nearly the same"
            return f"Rows {which} form {count:,} clusters with like errors, so whole clusters are held out."
        return f"The rows are a series in the order of {columns or 'the data'}, and are held out in blocks."

    def within(self, rows: Split, times: Sequence[int] = ()) -> "Dependence | None":
        """Look for a drift in time within groups or clusters, which makes their later rows harder to predict.

        Args:
            rows: The samples that `blocks` describes, in their given order.
            times: The input columns that hold dates. Without any, a column that counts up each group's rows.

        Returns:
            Blocks of time across all groups, or None.
        """
        if self.kind == "time" or rows.inputs.ndim != 2 or len(rows) < _MIN_ROWS:
            return None
        x, groups = rows.inputs, self.blocks.unique(return_inverse=True)[1]
        if not times:
            steps = x[groups.argsort(stable=True)].double().diff(dim=0)[groups.sort().values.diff() == 0]
            is_counting = ((steps > 0).double().mean(0) > _SORTED_SHARE) & (x % 1 == 0).all(0)
            times = is_counting.nonzero()[:, 0].tolist()
        found = _find_serial_date(x, standardise_targets(rows.targets), groups, times)
        return None if found is None else Dependence("time", _time_blocks(x[:, found]), (found,))

    def hold_out(self, rows: Split, fraction: float, seed: int, last: bool = False) -> tuple[Tensor, Tensor]:
        """Choose whole blocks to hold out.

        A few blocks drawn at random can be far easier or harder than the rest. So among several draws, this
        takes the one whose size, and whose error under a ridge regression, are the most typical.

        Args:
            rows: The samples that `blocks` describes.
            fraction: The fraction of the rows to hold out, above 0 and below 1.
            seed: The seed of the draws.
            last: Whether blocks of time are taken from the end, as suits test rows. There are then more of
                them if the errors have a long memory.

        Returns:
            The indices of the remaining and of the held-out rows.
        """
        hold_out_indices(len(self.blocks), fraction, seed)  # It checks the fraction.
        blocks = self.blocks.unique(return_inverse=True)[1]
        sizes = blocks.bincount().double()
        if len(sizes) < 2:
            raise KernwerkError(
                "All rows are in one group or time, so none can be held out. Set data.cv=rows."
            )
        least = 1 if self.kind == "time" else min(_MIN_TEST_GROUPS, int(_MAX_TEST_SHARE * len(sizes)))
        count = min(max(round(fraction * len(sizes)), least, 1), len(sizes) - 1)
        if last and self.kind == "time":
            count = max(count, math.ceil(self._share_to_test(rows) * len(sizes) - 1e-9))
            chosen = torch.arange(len(sizes) - count, len(sizes))
        else:
            chosen = self._draw_typical_blocks(rows, blocks, count, seed)
        is_held = torch.isin(blocks, chosen)
        return (~is_held).nonzero()[:, 0], is_held.nonzero()[:, 0]

    def _draw_typical_blocks(self, rows: Split, blocks: Tensor, count: int, seed: int) -> Tensor:
        """Of random sets of `count` blocks, that whose mean error and size are nearest to those of all."""
        sizes, errors = blocks.bincount().double(), blocks.bincount(_split_residuals(rows).square().mean(1))
        priorities = torch.rand(_DRAWS, len(sizes), generator=torch.Generator().manual_seed(seed))
        if self.kind == "time":  # The model needs the latest rows most.
            priorities[:, -1] = -1
        draws = priorities.topk(count).indices
        error_shares, row_shares = errors[draws].sum(1) / errors.sum(), sizes[draws].sum(1) / sizes.sum()
        error_misfit = (error_shares / row_shares).log().abs().nan_to_num()
        size_misfit = (row_shares * len(sizes) / count).log().abs()
        return draws[(error_misfit + size_misfit + 1e6 * _outputs_lost(rows.targets, blocks, draws)).argmin()]

    def _share_to_test(self, rows: Split) -> float:
        """Errors with a long memory need many rows to be measured."""
        order = rows.inputs[:, self.columns[0]] if self.columns else self.blocks
        scores = standardise_residuals(_split_residuals(rows), None)[order.argsort(stable=True)]
        autocorrelation = (scores[1:] * scores[:-1]).mean().clamp(0, 0.999).item()
        return min(
            _ENOUGH_LATEST * (1 + autocorrelation) / (1 - autocorrelation) / len(rows), _MAX_LATEST_SHARE
        )

    def optimism(self, residuals: Tensor) -> Tensor:
        """Estimate how much smaller residuals on held-out blocks are than those of new blocks will be.

        The blocks have also chosen the fit's settings, and blocks of time lie next to their training rows.
        Both count for the more, the fewer independent values the residuals amount to.

        Args:
            residuals: (n, outputs), for the rows of `blocks`, with NaN where a target is missing.

        Returns:
            (outputs,) factors from 1 up, by which to widen intervals.
        """
        blocks = self.blocks.cpu().unique(return_inverse=True)[1]
        scores = as_tensor(residuals, "residuals").double().cpu()
        scores = check_matrix("residuals", scores, rows=len(blocks), allow_nan=True)
        scores = (scores / scores.square().nanmean(0).sqrt().clamp_min(1e-300)).nan_to_num()
        means, shares = label_means(scores, blocks), blocks.bincount() / len(blocks)
        variance = shares.double().square() @ means.square()  # Of the mean of all.
        if self.kind == "time":
            # A block also shares something with those beside it, and with the next that is to come.
            variance = variance * _NEIGHBOURING_BLOCKS
        return (1 + _CHOSEN_SETTINGS * variance).sqrt()


def step_columns(inputs: Tensor) -> list[int]:
    """The columns that count whole steps up or down the rows, as years do. A grid's axis is none."""
    if len(inputs) < _MIN_ROWS:
        return []
    found = []
    for column in _sorted_columns(inputs):
        values, counts = inputs[:, column].unique(return_counts=True)
        steps = values.diff()
        # A few rows may have been held out, or be missing.
        is_even = (steps == steps.median()).double().mean() > 0.5 and counts.max() <= 2 * counts.median()
        if len(values) >= _TIME_BLOCKS and is_even and (values % 1 == 0).all():
            found.append(column)
    return found if found and not _is_grid(inputs) else []


def _sorted_columns(values: Tensor) -> list[int]:
    """Those that vary, and never rise or never fall. A sample of the rows rules most out."""

    def is_sorted(part: Tensor) -> Tensor:
        steps = part.double().diff(dim=0).nan_to_num()
        return (steps >= 0).all(0) ^ (steps <= 0).all(0)

    likely = is_sorted(values[:: math.ceil(len(values) / 256)]).nonzero()[:, 0]
    return likely[is_sorted(values[:, likely])].tolist()


def _is_serial(scores: Tensor, labels: Tensor | None = None) -> bool:
    """Whether any output correlates with its last value. With labels, only steps between two count."""
    products = (scores[1:] * scores[:-1])[slice(None) if labels is None else labels.diff() != 0]
    correlations = products.mean(0) / scores.square().mean(0).clamp_min(0.5)
    return bool(correlations.max() > max(MIN_CORRELATION, MIN_Z / len(products) ** 0.5))


def _monotone_share(values: Tensor) -> Tensor:
    """(columns,): the share of the changes down the rows that go in the commoner direction."""
    signs = values.double().diff(dim=0).nan_to_num().sign()
    return 0.5 + signs.sum(0).abs() / signs.abs().sum(0).clamp_min(1) / 2


def _is_serial_along(residuals: Tensor, order: Tensor, groups: Tensor | None) -> bool:
    rows = order.argsort(stable=True)
    rows = rows if groups is None else rows[groups[rows].argsort(stable=True)]
    return _is_serial(standardise_residuals(residuals, groups)[rows])


def _remove_curves(
    x: Tensor, residuals: Tensor, curved: Sequence[int], sections: Tensor | None = None
) -> Tensor:
    """What a smooth function of these columns leaves, in each section. A tiny rest counts as none."""
    rest = torch.zeros_like(residuals)
    for rows in [sections == each for each in sections.unique()] if sections is not None else [slice(None)]:
        knots = min(_SORTED_KNOTS, len(x[rows]) // 10)
        if knots:
            rest[rows] = pilot_residuals(x[rows], residuals[rows], curved, knots)
    return rest * (rest.square().mean(0) > _MIN_LEFT * residuals.square().mean(0))


def _find_serial_date(x: Tensor, y: Tensor, groups: Tensor | None, times: Sequence[int]) -> int | None:
    """The first of these columns along which the residuals correlate."""
    for column in times:
        dates, ranks, counts = x[:, column].unique(return_inverse=True, return_counts=True)
        if len(dates) < _TIME_BLOCKS:
            continue
        # Empty dates all get the average one.
        rows = counts[ranks] <= _MAX_SORTED * counts.median() + 1
        own = None if groups is None else groups[rows].unique(return_inverse=True)[1]
        residuals = pilot_residuals(x[rows], y[rows])
        # An unsorted date may be a measurement, such as a birth date.
        if _monotone_share(x[rows][:, [column]]) < _SORTED_SHARE:
            residuals = _remove_curves(x[rows], residuals, [column])
        # Within one date, the rows of a table that is sorted by its target would follow each other too.
        ties = torch.rand(len(residuals), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        if _is_serial_along(residuals, ranks[rows] + ties, own):
            return column
    return None


def _find_time_order(
    x: Tensor, y: Tensor, groups: Tensor | None, times: Sequence[int]
) -> tuple[Tensor, tuple[int, ...]] | None:
    """Each row's time and the column that gives it, if the residuals correlate along it."""
    column = _find_serial_date(x, y, groups, times)
    if column is not None:
        return x[:, column], (column,)
    residuals, positions = pilot_residuals(x, y), _positions(len(x), groups)
    if not _is_serial_along(residuals, positions, groups) or _is_grid(x):
        return None
    counters = step_columns(x)
    if not counters and _is_sorted_by_target(y):
        return None
    # In a table that is sorted by an input, a curve in that input leaves runs of residuals too.
    changes = x.diff(dim=0) != 0
    is_section = changes.sum(0) < _MAX_SECTIONS
    is_sorted = (_monotone_share(x) > _SORTED_SHARE) & ~is_section
    curved = [k for k in is_sorted.nonzero()[:, 0].tolist() if k not in (*counters, *times)][:_MAX_SORTED]
    if curved:
        sections = functional.pad(changes[:, is_section].any(1).cumsum(0), (1, 0))
        rest = _remove_curves(x, residuals, curved, sections if sections[-1] < _MAX_SECTIONS else None)
        if not _is_serial_along(rest, positions, groups):
            return None
    return positions, tuple(counters[:1])


def _is_sorted_by_target(y: Tensor) -> bool:
    """Also within sections, or if each class comes in a few runs."""
    is_binary = (y == y.amax(0)).logical_or(y == y.amin(0)).all()
    if is_binary:
        return bool((y.diff(dim=0) != 0).sum(0).max() <= 2 * _MAX_SORTED)
    return bool(_monotone_share(y).max() > _SORTED_SHARE)


def _is_grid(x: Tensor) -> bool:
    """Whether the rows are all combinations of several columns' values, as in a designed experiment."""
    cells = 1
    for column in x.T:
        cells *= len(column.unique())
        if cells > 1.5 * len(x):
            return False
    return x.shape[1] > 1


def _positions(count: int, groups: Tensor | None) -> Tensor:
    """How far each row is down the table, or down its group's rows, from 0 to 1."""
    if groups is None:
        return torch.arange(count, dtype=torch.float64) / count
    sizes = groups.bincount()
    ranks = groups.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[groups]
    return ranks.double() / sizes[groups]


def _time_blocks(times: Tensor) -> Tensor:
    """Blocks of about equal size. Rows of one time stay together."""
    _, places, counts = times.unique(return_inverse=True, return_counts=True)
    return ((counts.cumsum(0) - counts) * _TIME_BLOCKS // len(times)).unique(return_inverse=True)[1][places]


def _shuffle_labels(labels: Tensor) -> Tensor:
    """Folds take neighbouring numbers, and the groups' own order may follow their targets."""
    return permutation(int(labels.max()) + 1)[labels]


def _is_serial_between(labels: Tensor, residuals: Tensor, times: Tensor) -> bool:
    """Whether residuals correlate from one cluster to the next, as those of days do."""
    order = times.argsort(stable=True)
    return _is_serial(standardise_residuals(residuals, None)[order], labels[order])


def _split_residuals(rows: Split) -> Tensor:
    """(n, outputs), of a pilot, or for images about the mean."""
    y = standardise_targets(rows.targets)
    is_table = rows.inputs.ndim == 2 and rows.inputs.shape[1] > 0
    return pilot_residuals(rows.inputs, y) if is_table else y.nan_to_num()


def _outputs_lost(targets: Tensor, blocks: Tensor, draws: Tensor) -> Tensor:
    """For each draw, the classes or outputs of which training would keep no row."""
    seen = functional.one_hot(targets) if targets.ndim == 1 else ~targets.isnan()
    shares = label_means(seen.double(), blocks) > 0
    return torch.stack([(shares[draw].sum(0) == shares.sum(0)).sum() for draw in draws])
