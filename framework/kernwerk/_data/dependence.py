"""Finds rows that depend on each other, as groups, clusters or a series do, and holds them out together."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from kernwerk._arrays import as_labels, as_tensor, check_matrix
from kernwerk._data.pilot import first_rows, label_means, pilot_residuals
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split, hold_out_indices
from kernwerk.utils import list_some, parse_setting, permutation

Kind = Literal["groups", "clusters", "time"]
# A series is cut into so many blocks.
_TIME_BLOCKS = 10
# Fewer rows show no dependence.
_MIN_ROWS = 30
# Residuals that depend on each other correlate this much, and by so many standard errors. Less hardly
# biases the error on a random split.
_MIN_CORRELATION, _MIN_Z = 0.25, 4.0
_MAX_OUTPUTS = 16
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

# Fewer clusters are not held out whole.
_MIN_CLUSTERS = 10
# Clusters of uneven size must count for so many even ones.
_MIN_EVEN_CLUSTERS = 8
# The evidence that the best of many ways to form clusters needs.
_MIN_SEARCHED_Z = 6.0
# Clusters are looked for in so many rows, among so many columns, and are told apart by so many.
_SEARCH_ROWS, _SEARCH_COLUMNS, _KEY_COLUMNS = 20_000, 24, 4
# Subjects take few of their columns' possible combinations. Hours by weekdays take all, and none is ever new.
_MAX_FILL = 0.5
# Near copies lie at most this share as far apart as neighbours would if each column were shuffled. Rows are
# joined up to a multiple of their usual distance. So many rows show whether that is worth a search.
_MAX_NEARNESS, _LINK_DISTANCE, _PROBED_ROWS = 0.3, 2.5, 128

# Patients and regions look alike in the data, but only the regions recur in new rows. A column's name tells
# them apart by its last word, which may be followed by one such as "id".
_ID_WORDS = "id|ids|no|nr|num|number|code|name|key"
_SUBJECT_WORDS = (
    "patient|subject|subj|participant|person|individual|respondent|customer|client|user|member|student|"
    "pupil|child|employee|worker|household|family|donor|speaker|player|athlete|animal|mouse|rat|cow|chick|"
    "specimen|proband|teilnehmer|kunde|sujet|paciente|sujeto|cliente|id|pid|uid"
)
_RECURRING_WORDS = (
    "type|kind|class|category|group|level|grade|model|brand|product|item|sku|department|region|state|"
    "country|county|city|district|area|zone|zip|zipcode|postcode|postal|store|shop|station|site|location|"
    "route|minute|hour|day|weekday|doy|week|month|quarter|season|year|period|age"
)
# Under any other name, subjects are numbered, as p17 is, and are more than the days of a month. None has over
# so many times the usual rows, as the commonest value of a count has.
_MIN_UNNAMED_SUBJECTS, _MAX_UNEVENNESS = 32, 5
# More columns of that kind are coded categories, for which a second model would only double the time.
_MAX_UNNAMED_COLUMNS = 2


@dataclass(frozen=True)
class Dependence:
    """Blocks of rows that depend on each other, so that a random split of the rows would be too optimistic.

    Make one with `of`.

    Attributes:
        kind: "groups" that a column names, "clusters" that were found, or stretches of "time".
        blocks: (n,), each row's block, from 0 up. Blocks of time are numbered in their order.
        columns: The input columns that show the dependence: a subject's name, those that a cluster's rows
            share, or the time.

    Examples:
        >>> walk = torch.randn(300, 2, generator=torch.Generator().manual_seed(0)).cumsum(0)
        >>> Dependence.of(Split(walk[:, :1], walk[:, 1:])).kind
        'time'
    """

    #: From this many on, groups are a sample of subjects. Fewer are sites or attributes, which recur.
    MANY_GROUPS: ClassVar[int] = _MIN_CLUSTERS

    kind: Kind
    blocks: Tensor
    columns: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.blocks, Tensor):
            vars(self).update(blocks=as_labels(self.blocks, "blocks"))

    @classmethod
    def of(
        cls, rows: Split, times: Sequence[int] = (), cv: str = "auto", names: Sequence[str] | None = None
    ) -> Self | None:
        """Look for many groups, clusters with repeated inputs, an input that names subjects, and time order.

        All but the groups count only if the residuals of a ridge regression correlate within them.

        Args:
            rows: The samples in their given order, on the CPU, with their groups if they have any.
            times: The input columns that hold dates, such as `Encoding.times`.
            cv: "auto" decides from the data. "rows", "groups" and "time" are taken as given.
            names: The input columns' names, such as `Encoding.names`. Only with them can a column that names
                subjects be told from a category, such as a region, whose levels recur in new rows.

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
        y = _standardise_targets(rows.targets)
        in_time = _find_time_order(rows.inputs, y, groups, times)
        search = _ClusterSearch(rows.inputs, y, groups, times)
        clusters = search.by_repeats() or search.by_distance() or search.by_name(names or ())
        if clusters is not None:
            labels, columns, residuals, kind = clusters
            if not (in_time and _is_serial_between(labels, residuals, in_time[0])):
                return cls(kind, _shuffle_labels(labels), columns)
        return cls("time", _time_blocks(in_time[0]), in_time[1]) if in_time else None

    @classmethod
    def _of_groups(cls, rows: Split, groups: Tensor, times: Sequence[int]) -> Self:
        """Groups that are periods, such as days, are held out in longer stretches if they drift."""
        for column in times:
            order = rows.inputs[:, column].double()
            starts = label_means(order[:, None], groups)[:, 0]
            if (groups[order.argsort()].diff() != 0).sum() == len(starts) - 1:
                residuals = pilot_residuals(rows.inputs, _standardise_targets(rows.targets))
                if _is_serial_between(groups, residuals, order):
                    return cls("time", _time_blocks(starts[groups]), (column,))
        return cls("groups", _shuffle_labels(groups))

    def describe(self, names: Sequence[str] | None = None) -> str:
        """Say in one sentence what was found, and what is done about it. `names` are the input columns'."""
        count = len(self.blocks.unique())
        listed = [names[k].removesuffix(" trend (days)") if names else f"column {k}" for k in self.columns]
        columns = list_some(listed, _MAX_LISTED)
        if self.kind == "groups" and listed:
            column = listed[0].partition("=")[0]
            return f"Rows with the same {column} have correlated errors, so each subject is held out whole."
        if self.kind == "groups":
            return f"The {count:,} groups are held out whole, so errors are those of new groups."
        if self.kind == "clusters":
            which = f"with the same {columns}" if columns else "that are nearly the same"
            return (
                f"Rows {which} form {count:,} clusters with correlated errors, so whole clusters are held "
                "out."
            )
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
        found = _find_serial_date(x, _standardise_targets(rows.targets), groups, times)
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
        scores = _standardise_residuals(_split_residuals(rows), None)[order.argsort(stable=True)]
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


def _standardise_targets(targets: Tensor) -> Tensor:
    """Up to a few standardised outputs, with long tails clipped. Classes are one-hot."""
    y = functional.one_hot(targets) if targets.ndim == 1 else targets
    y = y[:, :: math.ceil(y.shape[1] / _MAX_OUTPUTS)].double()
    y = y - y.nanmean(0)
    return (y / y.square().nanmean(0).sqrt().clamp_min(1e-300)).clamp(-10, 10)


def _standardise_residuals(residuals: Tensor, groups: Tensor | None) -> Tensor:
    """Centred within a few named groups, which new rows will share, and of unit size without outliers."""
    for _ in range(2):
        means = residuals.mean(0) if groups is None else label_means(residuals, groups)[groups]
        residuals = residuals - means
        residuals = (residuals / residuals.square().mean(0).sqrt().clamp_min(1e-6)).clamp(-3, 3)
    return residuals


def _shuffle_labels(labels: Tensor) -> Tensor:
    """Folds take neighbouring numbers, and the groups' own order may follow their targets."""
    return permutation(int(labels.max()) + 1)[labels]


def _split_residuals(rows: Split) -> Tensor:
    """(n, outputs), of a pilot, or for images about the mean."""
    y = _standardise_targets(rows.targets)
    is_table = rows.inputs.ndim == 2 and rows.inputs.shape[1] > 0
    return pilot_residuals(rows.inputs, y) if is_table else y.nan_to_num()


def _outputs_lost(targets: Tensor, blocks: Tensor, draws: Tensor) -> Tensor:
    """For each draw, the classes or outputs of which training would keep no row."""
    seen = functional.one_hot(targets) if targets.ndim == 1 else ~targets.isnan()
    shares = label_means(seen.double(), blocks) > 0
    return torch.stack([(shares[draw].sum(0) == shares.sum(0)).sum() for draw in draws])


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


def _is_serial_along(residuals: Tensor, order: Tensor, groups: Tensor | None) -> bool:
    rows = order.argsort(stable=True)
    rows = rows if groups is None else rows[groups[rows].argsort(stable=True)]
    return _is_serial(_standardise_residuals(residuals, groups)[rows])


def _is_serial_between(labels: Tensor, residuals: Tensor, times: Tensor) -> bool:
    """Whether residuals correlate from one cluster to the next, as those of days do."""
    order = times.argsort(stable=True)
    return _is_serial(_standardise_residuals(residuals, None)[order], labels[order])


def _is_serial(scores: Tensor, labels: Tensor | None = None) -> bool:
    """Whether any output correlates with its last value. With labels, only steps between two count."""
    products = (scores[1:] * scores[:-1])[slice(None) if labels is None else labels.diff() != 0]
    correlations = products.mean(0) / scores.square().mean(0).clamp_min(0.5)
    return bool(correlations.max() > max(_MIN_CORRELATION, _MIN_Z / len(products) ** 0.5))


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


def _monotone_share(values: Tensor) -> Tensor:
    """(columns,): the share of the changes down the rows that go in the commoner direction."""
    signs = values.double().diff(dim=0).nan_to_num().sign()
    return 0.5 + signs.sum(0).abs() / signs.abs().sum(0).clamp_min(1) / 2


def _is_sorted_by_target(y: Tensor) -> bool:
    """Also within sections, or if each class comes in a few runs."""
    is_binary = (y == y.amax(0)).logical_or(y == y.amin(0)).all()
    if is_binary:
        return bool((y.diff(dim=0) != 0).sum(0).max() <= 2 * _MAX_SORTED)
    return bool(_monotone_share(y).max() > _SORTED_SHARE)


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


class _Clusters(NamedTuple):
    #: (n,), from 0 up.
    labels: Tensor
    #: The columns that are constant in each. Near copies have none.
    columns: tuple[int, ...]
    #: (n, outputs), the pilot's.
    residuals: Tensor
    kind: Kind = "clusters"


class _ClusterSearch:
    """Looks for clusters in a random sample of the rows.

    y is standardised. `groups` are a few named ones, whose own offsets do not count.
    """

    def __init__(self, x: Tensor, y: Tensor, groups: Tensor | None, times: Sequence[int]) -> None:
        rows = permutation(len(x))[:_SEARCH_ROWS]
        self.x, self.y, self.rows, self.sample = x, y, rows, x[rows].double()
        self.groups = None if groups is None else groups[rows].unique(return_inverse=True)[1]
        ordered = self.sample.T.contiguous().sort().values
        self.distinct = 1 + (ordered.diff() != 0).sum(1)
        # A rare category's column may name a subject, and would take that one's offset out of the residuals.
        tenth = len(rows) // 10
        self.is_rare = (self.distinct == 2) & (ordered[:, tenth] == ordered[:, -1 - tenth])
        self.is_candidate = (self.distinct > 1) & ~self.is_rare
        self.is_candidate[list(times)] = False

    def by_repeats(self) -> _Clusters | None:
        """Clusters of rows that have the same values in a few columns."""
        sample, distinct, is_rare = self.sample, self.distinct, self.is_rare
        repeating = (self.is_candidate & (distinct <= 0.9 * len(sample))).nonzero()[:, 0]
        if not len(repeating) or distinct[repeating].max() < _MIN_CLUSTERS:
            return None
        scores = _standardise_residuals(pilot_residuals(sample[:, ~is_rare], self.y[self.rows]), self.groups)
        order = distinct[repeating].argsort(descending=True, stable=True)[: 4 * _SEARCH_COLUMNS]
        key = _best_key({k: _row_codes(sample[:, [k]]) for k in repeating[order].tolist()}, scores)
        if not key:
            return None
        labels = _row_codes(sample[:, key])
        shared = ((distinct > 1) & ~is_rare & is_constant_within(sample, labels)).nonzero()[:, 0]
        if chance_of_repeat(sample[first_rows(labels)][:, shared]) > _MAX_FILL:
            return None
        residuals = self._confirm(labels, sample[:, shared])
        if residuals is None:
            return None
        return _Clusters(_row_codes(self.x[:, key]), tuple(shared.tolist()), residuals)

    def by_distance(self) -> _Clusters | None:
        """Clusters of rows that are nearly the same in all columns. It needs all rows in the sample."""
        if len(self.rows) < len(self.x) or self.is_candidate.sum() < 2:
            return None
        points = self.sample[:, self.is_candidate]
        labels = _label_near_copies(points)
        if labels is None:
            return None
        residuals = self._confirm(labels, points)
        return None if residuals is None else _Clusters(labels[self.rows.argsort()], (), residuals)

    def by_name(self, names: Sequence[str]) -> _Clusters | None:
        """Subjects that share only a name, as a number or as a category with an input for each level."""
        found = [(*each, self._subjects_in(*each)) for each in _name_columns(names)]
        unnamed = sum(not is_called and labels is not None for _, is_called, labels in found)
        for columns, is_called_subject, labels in found:
            if labels is None or (unnamed > _MAX_UNNAMED_COLUMNS and not is_called_subject):
                continue
            is_number = len(columns) == 1
            # The pilot would learn each level's offset from that level's input.
            x = self.x if is_number else self.x.index_fill(1, torch.tensor(columns), 0)
            residuals, own = pilot_residuals(x, self.y), _row_codes(labels[self.rows, None])
            scores = _standardise_residuals(residuals[self.rows], self.groups)
            may_be_amount = is_number and not is_called_subject
            smooth = _shared_with_neighbours(scores, own, self.sample[:, columns]) if may_be_amount else 0.0
            correlation, z = _intraclass_correlation(scores, own, smooth)
            if correlation >= _MIN_CORRELATION and z >= (_MIN_Z if is_called_subject else _MIN_SEARCHED_Z):
                return _Clusters(labels, tuple(columns), residuals, "groups")
        return None

    def _subjects_in(self, columns: list[int], is_called_subject: bool) -> Tensor | None:
        """(n,) labels from 0 up, if these inputs have enough values that repeat."""
        least, first = _MIN_CLUSTERS if is_called_subject else _MIN_UNNAMED_SUBJECTS, columns[0]
        if len(columns) >= least:  # A model cannot tell those without an input apart, so each row is alone.
            is_own, levels = self.x[:, columns].max(1)
            labels = levels.where(is_own == 1, len(columns) + torch.arange(len(levels)))
        elif len(columns) == 1 and self.is_candidate[first] and self.distinct[first] >= least:
            labels = self.x[:, first]
            # Sizes and prices leave gaps. `by_repeats` has tried such columns.
            is_dense = self.distinct[first] > _MAX_FILL * (labels.max() - labels.min())
            if not (is_dense or is_called_subject) or (labels % 1).any():
                return None
        else:
            return None
        _, labels, sizes = labels.unique(return_inverse=True, return_counts=True)
        sizes = sizes[sizes > 1]
        if len(sizes) < least or not (is_called_subject or sizes.max() <= _MAX_UNEVENNESS * sizes.median()):
            return None
        return labels

    def _confirm(self, labels: Tensor, places: Tensor) -> Tensor | None:
        """The residuals of all rows, if those of a cluster are more alike than its place explains."""
        sizes = labels.bincount()
        # Most rows share their cluster, and no few values stand for most, as a 0 or a filled-in median does.
        is_even = sizes.sum() ** 2 >= _MIN_EVEN_CLUSTERS * sizes.square().sum()
        if len(sizes) < _MIN_CLUSTERS or not is_even or sizes[labels].median() <= 1:
            return None
        is_name = self.is_rare & is_constant_within(self.sample, labels)
        residuals = pilot_residuals(self.x[:, ~is_name], self.y)
        scores = _standardise_residuals(residuals[self.rows], self.groups)
        correlation, z = _intraclass_correlation(
            scores, labels, _shared_with_neighbours(scores, labels, places)
        )
        return residuals if correlation >= _MIN_CORRELATION and z >= _MIN_SEARCHED_Z else None


def _shared_with_neighbours(scores: Tensor, labels: Tensor, places: Tensor) -> Tensor:
    """What a cluster shares with its nearest neighbour is a function of the inputs, and no dependence."""
    means, nearest = label_means(scores, labels), _nearest_neighbours(label_means(places, labels))
    return (means * means[nearest])[labels].mean(0).clamp_min(0)


def _name_columns(names: Sequence[str]) -> Iterator[tuple[list[int], bool]]:
    """The inputs of each column that may name subjects, and whether it is called a subject."""
    levels = defaultdict[str, dict[int, str]](dict)
    for position, name in enumerate(names):
        column, _, level = name.partition("=")
        levels[column][position] = level
    for column, own in levels.items():
        words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower()) or [""]
        has_id = len(words) > 1 and bool(re.fullmatch(_ID_WORDS, words[-1]))
        word = words[-1 - has_id]
        if re.fullmatch(f"({_SUBJECT_WORDS})(id)?", word):
            yield [*own], True
        elif not re.fullmatch(f"({_RECURRING_WORDS})(id)?", word):
            patterns = {re.sub(r"\d+", "", level) for level in own.values()}
            if has_id or len(patterns) == 1:
                yield [*own], False


def _best_key(codes: dict[int, Tensor], scores: Tensor) -> list[int]:
    """Add columns one by one, for as long as rows that agree in them get more alike."""
    evidence = {k: _intraclass_correlation(scores, own)[1] for k, own in codes.items()}
    ranked = sorted(codes, key=lambda k: -evidence[k])[:_SEARCH_COLUMNS]
    if not ranked or evidence[ranked[0]] < _MIN_Z:
        return []
    key, labels = ranked[:1], codes[ranked[0]]
    while len(key) < _KEY_COLUMNS:
        correlation, z = _intraclass_correlation(scores, labels)
        finer = {k: _row_codes(torch.stack([labels, codes[k]], 1)) for k in ranked if k not in key}
        found = {k: _intraclass_correlation(scores, own) for k, own in finer.items()}
        # A subject's visits are more alike still, but give far less evidence.
        better = [k for k in found if found[k][0] > 1.05 * correlation and found[k][1] > 0.85 * z]
        if not better:
            break
        key.append(max(better, key=lambda k: found[k][1]))
        labels = finer[key[-1]]
    return key


def _intraclass_correlation(
    scores: Tensor, labels: Tensor, less: Tensor | float = 0.0
) -> tuple[float, float]:
    """The correlation between two rows with one label, and its z score, for the output with the highest.

    No label counts for much more than the median one, so that a single common value cannot decide.
    """
    counts = labels.bincount().double()
    is_shared = counts > 1
    if not is_shared.any():
        return 0.0, 0.0
    sums, squares = (label_means(each, labels)[is_shared] for each in (scores, scores.square()))
    sizes = counts[is_shared, None]
    weights = sizes.clamp_max(2 * sizes.median())
    products = (weights * (sizes * sums.square() - squares) / (sizes - 1)).sum(0)
    correlation = (products / (weights * squares).sum(0).maximum(weights.sum() / 2) - less).max()
    error = (2 * weights.square() / (sizes * (sizes - 1))).sum().sqrt() / weights.sum()
    return correlation.item(), (correlation / error).item()


def _label_near_copies(points: Tensor) -> Tensor | None:
    """Labels from single linkage, if most rows have a far nearer neighbour than chance would give them."""
    from scipy.sparse import coo_array, csgraph

    points = points[:, :: -(-points.shape[1] // _PROBED_ROWS)]  # Copies agree in any of their columns.
    x = Scaler.of(points).apply(points, torch.float32)
    order = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).argsort(0)
    usual, by_chance = (
        torch.cdist(each[:_PROBED_ROWS], each).topk(2, largest=False).values[:, 1].median()
        for each in (x, x.gather(0, order))
    )
    if not 0 < usual < _MAX_NEARNESS * by_chance:
        return None
    nearest = [torch.cdist(part, x).topk(_MIN_CLUSTERS, largest=False) for part in x.split(4 * _PROBED_ROWS)]
    distances, others = (torch.cat(each) for each in zip(*nearest, strict=True))
    first, place = (distances < _LINK_DISTANCE * usual).nonzero().T
    graph = coo_array((torch.ones(len(first)).numpy(), (first, others[first, place])), shape=(len(x), len(x)))
    labels = torch.from_numpy(csgraph.connected_components(graph, directed=False)[1]).long()
    if labels.max() < _MIN_CLUSTERS - 1:
        return None
    # Rows along a curve or a ridge fall into pieces too, but those lie side by side.
    centres = label_means(x, labels)
    gaps = (centres - centres[_nearest_neighbours(centres)]).norm(dim=1)
    return labels if gaps[labels].median() > _LINK_DISTANCE**2 * usual else None


def _nearest_neighbours(points: Tensor) -> Tensor:
    from scipy.spatial import KDTree

    values = Scaler.of(points).apply(points, torch.float64)[:, :_SEARCH_COLUMNS].numpy()
    return torch.from_numpy(KDTree(values).query(values, [2])[1][:, 0])


def _row_codes(values: Tensor) -> Tensor:
    """A number from 0 up for each distinct row. `unique` along a dimension is far slower."""
    codes = values.new_zeros(len(values), dtype=torch.long)
    for column in values.T:
        codes = (codes * len(values) + column.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
    return codes


def is_constant_within(values: Tensor, labels: Tensor) -> Tensor:
    """(columns,), for (n, columns) values and (n,) labels from 0 up."""
    return (values == values[first_rows(labels)[labels]]).all(0)


def chance_of_repeat(subjects: Tensor) -> float:
    """The share that these (n, columns) rows take of all combinations that their columns' steps allow."""
    steps = subjects.double().sort(0).values.diff(dim=0)
    if not len(steps):
        return 1.0
    return len(subjects) / (1 + steps.sum(0) / steps.where(steps > 0, torch.inf).amin(0)).prod().item()
