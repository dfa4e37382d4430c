"""Finds rows that depend on each other, and holds them out together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from kernwerk._data.pilot import Pilot, hinges
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._interfaces.data import Split, hold_out_indices

Kind = Literal["groups", "clusters", "time"]
_TIME_BLOCKS = 10
# Fewer rows show no dependence.
_MIN_ROWS = 30
# Residuals must correlate this much, and by so many standard errors. Less hardly flatters a random split.
_MIN_CORRELATION, _MIN_Z = 0.25, 4.0
# The same for the best of many ways to form clusters.
_MIN_SEARCHED_Z = 6.0
# A pilot with a larger share of the degrees of freedom would learn the dependence itself.
_PILOT_SHARE = 0.1
_MAX_OUTPUTS = 16
# For a function of a column by which the table is sorted. What that leaves must be this share of the rest.
_SORTED_KNOTS, _MIN_LEFT = 12, 0.02
# Clusters are looked for in so many rows, among so many columns, and are told apart by so many.
_SEARCH_ROWS, _SEARCH_COLUMNS, _KEY_COLUMNS = 20_000, 24, 4
# Subjects take few of their columns' possible combinations. Hours by weekdays take all, and none is ever new.
_MAX_FILL = 0.5
# Clusters of uneven size must count for so many even ones.
_MIN_EVEN_CLUSTERS = 8
# How many numbers a fit in effect chooses on its folds, and how many blocks of time move together.
_CHOSEN_SETTINGS, _NEIGHBOURING_BLOCKS = 4.0, 3.0
# Test groups are at least so many, or this share. The most typical of so many random draws is taken.
_MIN_TEST_GROUPS, _MAX_TEST_SHARE, _DRAWS = 4, 0.2, 64


@dataclass(frozen=True)
class Dependence:
    """Blocks of rows that depend on each other, so that a random split of the rows would flatter a model.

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
    MANY_GROUPS: ClassVar[int] = 10

    kind: Kind
    blocks: Tensor
    columns: tuple[int, ...] = ()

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
        check_choice("cv", cv, ["auto", "rows", "groups", "time"])
        groups = None if rows.groups is None else rows.groups.unique(return_inverse=True)[1]
        count = 0 if groups is None else int(groups.max()) + 1
        if cv == "groups" and count < 2:
            raise KernwerkError("cv=groups needs at least two groups. Name their column in data.group.")
        if cv == "time":
            order = rows.inputs[:, times[0]] if times else _positions(len(rows), groups)
            return cls("time", _stretches(order), tuple(times[:1]))
        if groups is not None and (cv == "groups" or (cv == "auto" and count >= cls.MANY_GROUPS)):
            return cls._of_groups(rows, groups, times)
        if cv == "rows" or rows.inputs.ndim != 2 or len(rows) < _MIN_ROWS or not rows.inputs.shape[1]:
            return None
        y = _numbers(rows.targets)
        in_time = _time_order(rows.inputs, y, groups, times)
        if clusters := _clusters(rows.inputs, y, groups, times):
            labels, columns, residuals = clusters
            if not (in_time and _follow_each_other(labels, residuals, in_time[0])):
                return cls("clusters", _shuffled(labels), columns)
        return cls("time", _stretches(in_time[0]), in_time[1]) if in_time else None

    @classmethod
    def _of_groups(cls, rows: Split, groups: Tensor, times: Sequence[int]) -> Self:
        """Groups that are periods, such as days, are held out in longer stretches if they drift."""
        for column in times:
            order = rows.inputs[:, column].double()
            starts = _means(order[:, None], groups)[:, 0]
            if (groups[order.argsort()].diff() != 0).sum() == len(starts) - 1:
                residuals = _plain_residuals(rows.inputs, _numbers(rows.targets))
                if _follow_each_other(groups, residuals, order):
                    return cls("time", _stretches(starts[groups]), (column,))
        return cls("groups", _shuffled(groups))

    def describe(self, names: Sequence[str] | None = None) -> str:
        """Say in one line what was found, and what is done about it.

        Args:
            names: The names of the input columns.

        Returns:
            The sentence.
        """
        count = len(self.blocks.unique())
        listed = [names[k] if names else f"column {k}" for k in self.columns]
        columns = ", ".join(listed[:_KEY_COLUMNS]) + " and more" * (len(listed) > _KEY_COLUMNS)
        if self.kind == "groups":
            return f"The {count:,} groups are held out whole, so errors are those of new groups."
        if self.kind == "clusters":
            return (
                f"Rows with the same {columns} form {count:,} clusters whose errors are alike, so whole "
                "clusters are held out."
            )
        return (
            f"Rows in the order of {columns or 'the data'} have like errors, so they are held out in blocks."
        )

    def hold_out(self, rows: Split, fraction: float, seed: int, last: bool = False) -> tuple[Tensor, Tensor]:
        """Choose whole blocks to hold out.

        A few blocks drawn at random can be far easier or harder than the rest. So among several draws, this
        takes the one whose size, and whose error under a ridge regression, are the most typical.

        Args:
            rows: The samples that `blocks` describes.
            fraction: The fraction of the rows to hold out, above 0 and below 1.
            seed: The seed of the draws.
            last: Whether blocks of time are taken from the end, as suits test rows.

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
            chosen = torch.arange(len(sizes) - count, len(sizes))
        else:
            draws = torch.rand(_DRAWS, len(sizes), generator=torch.Generator().manual_seed(seed))
            if self.kind == "time":  # The model needs the latest rows most.
                draws[:, -1] = -1
            draws = draws.topk(count).indices
            errors = blocks.bincount(_errors(rows))
            ratios = (errors[draws].sum(1) / errors.sum(), sizes[draws].sum(1) / sizes.sum())
            misfit = (ratios[0] / ratios[1]).log().abs().nan_to_num() + (
                ratios[1] * len(sizes) / count
            ).log().abs()
            chosen = draws[(misfit + 1e6 * _outputs_lost(rows.targets, blocks, draws)).argmin()]
        is_held = torch.isin(blocks, chosen)
        return (~is_held).nonzero()[:, 0], is_held.nonzero()[:, 0]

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
        scores = residuals.double().cpu()
        scores = (scores / scores.square().nanmean(0).sqrt().clamp_min(1e-300)).nan_to_num()
        means, shares = _means(scores, blocks), blocks.bincount() / len(blocks)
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
        found += [column] * bool(len(values) >= _TIME_BLOCKS and is_even and (values % 1 == 0).all())
    return found if found and not _is_grid(inputs) else []


def _sorted_columns(values: Tensor) -> list[int]:
    """Those that vary, and never rise or never fall. A sample of the rows rules most out."""

    def is_sorted(part: Tensor) -> Tensor:
        steps = part.double().diff(dim=0).nan_to_num()
        return (steps >= 0).all(0) ^ (steps <= 0).all(0)

    likely = is_sorted(values[:: math.ceil(len(values) / 256)]).nonzero()[:, 0]
    return likely[is_sorted(values[:, likely])].tolist()


def _numbers(targets: Tensor) -> Tensor:
    """Up to a few standardised outputs, with long tails drawn in. Classes are one-hot."""
    y = functional.one_hot(targets) if targets.ndim == 1 else targets
    y = y[:, :: math.ceil(y.shape[1] / _MAX_OUTPUTS)].double()
    y = y - y.nanmean(0)
    return (y / y.square().nanmean(0).sqrt().clamp_min(1e-300)).clamp(-10, 10)


def _plain_residuals(x: Tensor, y: Tensor, curved: Sequence[int] = (), knots: int = 0) -> Tensor:
    basis = hinges(x[:, curved], knots) if curved and knots else None
    pilot = Pilot.of(x, basis and (lambda rows: basis(rows[:, curved])))
    return pilot.residuals(y, share=_PILOT_SHARE + len(curved) * knots / len(pilot.rows)).nan_to_num()


def _scores(residuals: Tensor, groups: Tensor | None) -> Tensor:
    """Centred within a few named groups, which new rows will share, and of unit size without outliers."""
    for _ in range(2):
        residuals = residuals - (residuals.mean(0) if groups is None else _means(residuals, groups)[groups])
        residuals = (residuals / residuals.square().mean(0).sqrt().clamp_min(1e-6)).clamp(-3, 3)
    return residuals


def _means(values: Tensor, labels: Tensor) -> Tensor:
    counts = labels.bincount()[:, None]
    return values.new_zeros(len(counts), values.shape[1]).index_add_(0, labels, values) / counts


def _is_serial(scores: Tensor, labels: Tensor | None = None) -> bool:
    """Whether any output correlates with its last value. With labels, only steps between two count."""
    products = (scores[1:] * scores[:-1])[slice(None) if labels is None else labels.diff() != 0]
    correlations = products.mean(0) / scores.square().mean(0).clamp_min(0.5)
    return bool(correlations.max() > max(_MIN_CORRELATION, _MIN_Z / len(products) ** 0.5))


def _time_order(
    x: Tensor, y: Tensor, groups: Tensor | None, times: Sequence[int]
) -> tuple[Tensor, tuple[int, ...]] | None:
    """Each row's time and the column that gives it, if the residuals correlate along it."""
    residuals = _plain_residuals(x, y)

    def is_serial(found: Tensor, order: Tensor) -> bool:
        rows = order.argsort(stable=True)
        rows = rows if groups is None else rows[groups[rows].argsort(stable=True)]
        return _is_serial(_scores(found, groups)[rows])

    # Within one date, the rows of a table that is sorted by its target would follow each other too.
    ties = torch.rand(len(x), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for column in times:
        dates, ranks = x[:, column].unique(return_inverse=True)
        if len(dates) >= _TIME_BLOCKS and is_serial(residuals, ranks + ties):
            return x[:, column], (column,)
    positions = _positions(len(x), groups)
    if not is_serial(residuals, positions) or _is_sorted_by_target(y) or _is_grid(x):
        return None
    clocks = step_columns(x)
    # In a table that is sorted by an input, a curve in that input leaves runs of residuals too.
    if curved := [k for k in _sorted_columns(x) if k not in clocks][:_KEY_COLUMNS]:
        rest = _plain_residuals(x, y, curved, min(_SORTED_KNOTS, len(x) // 10))
        matters = rest.square().mean(0) > _MIN_LEFT * residuals.square().mean(0)
        if not is_serial(rest * matters, positions):
            return None
    return positions, tuple(clocks[:1])


def _is_sorted_by_target(y: Tensor) -> bool:
    """Also if each class comes in one run, whatever their order."""
    is_binary = (y == y.amax(0)).logical_or(y == y.amin(0)).all()
    return bool(_sorted_columns(y)) or bool(is_binary and (y.diff(dim=0) != 0).sum(0).max() <= 2)


def _is_grid(x: Tensor) -> bool:
    """Whether the rows are all combinations of several columns' values, as in a designed experiment."""
    cells = 1
    for column in x.T:
        if (cells := cells * len(column.unique())) > 1.5 * len(x):
            return False
    return x.shape[1] > 1


def _positions(count: int, groups: Tensor | None) -> Tensor:
    """How far each row is down the table, or down its group's rows, from 0 to 1."""
    if groups is None:
        return torch.arange(count, dtype=torch.float64) / count
    sizes = groups.bincount()
    ranks = groups.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[groups]
    return ranks.double() / sizes[groups]


def _stretches(times: Tensor) -> Tensor:
    """Blocks of about equal size. Rows of one time stay together."""
    _, places, counts = times.unique(return_inverse=True, return_counts=True)
    return ((counts.cumsum(0) - counts) * _TIME_BLOCKS // len(times)).unique(return_inverse=True)[1][places]


def _shuffled(labels: Tensor) -> Tensor:
    """Folds take neighbouring numbers, and the groups' own order may follow their targets."""
    return torch.randperm(int(labels.max()) + 1, generator=torch.Generator().manual_seed(0))[labels]


def _follow_each_other(labels: Tensor, residuals: Tensor, times: Tensor) -> bool:
    """Whether residuals correlate from one cluster to the next, as those of days do."""
    order = times.argsort(stable=True)
    return _is_serial(_scores(residuals, None)[order], labels[order])


def _clusters(
    x: Tensor, y: Tensor, groups: Tensor | None, times: Sequence[int]
) -> tuple[Tensor, tuple[int, ...], Tensor] | None:
    """Each row's cluster, the columns that are constant in them, and the residuals that show them."""
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:_SEARCH_ROWS]
    # A row that stands twice is no cluster. Sums with irregular factors tell rows apart.
    both = torch.cat([x[rows].double(), y[rows].nan_to_num()], 1)
    rows = rows[_one_of_each(_codes((both * torch.arange(2, both.shape[1] + 2).sqrt()).sum(1, keepdim=True)))]
    sample, own_groups = x[rows], None if groups is None else groups[rows].unique(return_inverse=True)[1]
    ordered = sample.T.contiguous().sort().values
    distinct = 1 + (ordered.diff() != 0).sum(1)
    repeats = (distinct > 1) & (distinct <= 0.9 * len(rows))
    repeats[list(times)] = False
    if not (repeats & (distinct >= Dependence.MANY_GROUPS)).any():
        return None
    # A column of the subjects' names would take their offsets out of the residuals.
    is_rare = (distinct == 2) & (ordered[:, len(rows) // 10] == ordered[:, -1 - len(rows) // 10])
    plain = (~is_rare).nonzero()[:, 0]
    scores = _scores(_plain_residuals(sample[:, plain], y[rows]), own_groups)
    candidates = (repeats & ~is_rare).nonzero()[:, 0]
    candidates = candidates[distinct[candidates].argsort(descending=True, stable=True)[: 4 * _SEARCH_COLUMNS]]
    if not (key := _best_key({k: _codes(sample[:, [k]]) for k in candidates.tolist()}, scores)):
        return None

    labels = _codes(sample[:, key])
    shared = [k for k in plain.tolist() if distinct[k] > 1 and is_constant_within(sample[:, [k]], labels)]
    sizes = labels.bincount()
    is_sparse = chance_of_repeat(sample[_one_of_each(labels)][:, shared]) <= _MAX_FILL
    # Most rows have company, and no few values stand for most, as a 0 or a filled-in median does.
    is_spread = sizes.sum() ** 2 >= _MIN_EVEN_CLUSTERS * sizes.square().sum() and sizes[labels].median() > 1
    if not (len(sizes) >= Dependence.MANY_GROUPS and is_sparse and is_spread):
        return None
    used = ~(is_rare & is_constant_within(sample, labels))
    residuals = _plain_residuals(x[:, used], y)
    scores = _scores(residuals[rows], own_groups)
    # What a cluster shares with its nearest neighbour is a function of the inputs, and holds for new ones.
    means, places = _means(scores, labels), _means(sample[:, shared].double(), labels)
    smooth = (means * means[_nearest(places)])[labels].mean(0).clamp_min(0)
    correlation, z = _within(scores, labels, smooth)
    if correlation < _MIN_CORRELATION or z < _MIN_SEARCHED_Z:
        return None
    return _codes(x[:, key]), tuple(shared), residuals


def _nearest(points: Tensor) -> Tensor:
    from scipy.spatial import KDTree

    values = Scaler.of(points).apply(points, torch.float64)[:, :_SEARCH_COLUMNS].numpy()
    return torch.from_numpy(KDTree(values).query(values, [2])[1][:, 0])


def _best_key(codes: dict[int, Tensor], scores: Tensor) -> list[int]:
    """Add columns one by one, for as long as rows that agree in them get more alike."""
    evidence = {k: _within(scores, own)[1] for k, own in codes.items()}
    ranked = sorted(codes, key=lambda k: -evidence[k])[:_SEARCH_COLUMNS]
    if not ranked or evidence[ranked[0]] < _MIN_Z:
        return []
    key, labels = ranked[:1], codes[ranked[0]]
    while len(key) < _KEY_COLUMNS:
        correlation, z = _within(scores, labels)
        finer = {k: _codes(torch.stack([labels, codes[k]], 1)) for k in ranked if k not in key}
        found = {k: _within(scores, own) for k, own in finer.items()}
        # A subject's visits are more alike still, but give far less evidence.
        better = [k for k in found if found[k][0] > 1.05 * correlation and found[k][1] > 0.85 * z]
        if not better:
            break
        key.append(max(better, key=lambda k: found[k][1]))
        labels = finer[key[-1]]
    return key


def _within(scores: Tensor, labels: Tensor, less: Tensor | float = 0.0) -> tuple[float, float]:
    """The correlation between two rows with one label, and its z score, for the output with the highest.

    No label counts for much more than the median one, so that a single common value cannot decide.
    """
    counts = labels.bincount().double()
    if not (is_shared := counts > 1).any():
        return 0.0, 0.0
    sums, squares = (_means(each, labels)[is_shared] for each in (scores, scores.square()))
    sizes = counts[is_shared, None]
    weights = sizes.clamp_max(2 * sizes.median())
    products = (weights * (sizes * sums.square() - squares) / (sizes - 1)).sum(0)
    correlation = (products / (weights * squares).sum(0).maximum(weights.sum() / 2) - less).max()
    error = (2 * weights.square() / (sizes * (sizes - 1))).sum().sqrt() / weights.sum()
    return correlation.item(), (correlation / error).item()


def _codes(values: Tensor) -> Tensor:
    """A number from 0 up for each distinct row. `unique` along a dimension is far slower."""
    codes = values.new_zeros(len(values), dtype=torch.long)
    for column in values.T:
        codes = (codes * len(values) + column.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
    return codes


def is_constant_within(values: Tensor, labels: Tensor) -> Tensor:
    """(columns,), for (n, columns) values and (n,) labels from 0 up."""
    return (values == values[_one_of_each(labels)[labels]]).all(0)


def _one_of_each(labels: Tensor) -> Tensor:
    first = labels.new_full((int(labels.max()) + 1,), len(labels))
    return first.scatter_reduce_(0, labels, torch.arange(len(labels)), "amin")


def chance_of_repeat(subjects: Tensor) -> float:
    """The share that these (n, columns) rows take of all combinations that their columns' steps allow."""
    steps = subjects.double().sort(0).values.diff(dim=0)
    if not len(steps):
        return 1.0
    return len(subjects) / (1 + steps.sum(0) / steps.where(steps > 0, torch.inf).amin(0)).prod().item()


def _errors(rows: Split) -> Tensor:
    """(n,), each row's squared error under a pilot, or for images about the mean."""
    y = _numbers(rows.targets)
    is_table = rows.inputs.ndim == 2 and rows.inputs.shape[1] > 0
    return (_plain_residuals(rows.inputs, y) if is_table else y.nan_to_num()).square().mean(1)


def _outputs_lost(targets: Tensor, blocks: Tensor, draws: Tensor) -> Tensor:
    """For each draw, the classes or outputs of which training would keep no row."""
    seen = functional.one_hot(targets) if targets.ndim == 1 else ~targets.isnan()
    shares = _means(seen.double(), blocks) > 0
    return torch.stack([(shares[draw].sum(0) == shares.sum(0)).sum() for draw in draws])
