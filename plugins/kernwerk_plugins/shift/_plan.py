"""What a comparison fits: the methods with their settings, and the rows of each fold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernwerk import KernwerkError, Loss, build
from kernwerk.utils import warn
from kernwerk_plugins.hsic import FeatureHSICLoss, GroupHSICLoss, HSICLoss

Config = str | dict[str, Any]

_NAME = "_name_"
#: The number of settings that each method may try. It is the same for all, to keep the comparison fair.
TUNING_BUDGET = 3

# Coarse grids that span each method's range within that budget.
_WEIGHT_DECAYS = (0.1, 1.0)
_RIDGES_PER_ROW = (1e-4, 0.03, 0.5)
_GAMMAS = (0.0, 0.5, 4.0)
_LEAVES = (31, 10, 4)
_WEIGHT_FACTORS = (1, 0.1, 10)
# With more training rows, the kernel learner takes so many Nyström features, to cost about a network's fit.
_FEW_ROWS, _KERNEL_RANK = 1500, 256

_MIN_TRAINING_ROWS = 10
# Each fold costs a fit for every method, so those that only inform or tune are few.
_MAX_RANDOM_FOLDS, _MAX_INNER_FOLDS = 4, 4
# Random folds stop at so many held-out rows, which give the error to within a few percent.
_ENOUGH_RANDOM_ROWS = 4000
# A fold's spare rows are at least so many, to split its rise, and at most this share of its training rows.
_MIN_SPARE_ROWS, _MAX_SPARE_FRACTION = 1000, 0.1
# A fit that lacks more of the table than this says little of random cross-validation, which sees all groups.
_MAX_LACKING_FRACTION = 0.3
# Where each group has so many rows, one neighbour is enough to tune on.
_ENOUGH_TUNING_ROWS = 2000
# As much as one of four inner folds holds out.
_LAST_ROWS_FRACTION = 0.25


@dataclass(frozen=True)
class Method:
    name: str
    model: Config
    loss: Config
    #: The solvers to choose from, by a short description. The first is the default.
    solvers: dict[str, dict[str, Any]]
    #: "control", "loss", "baseline" or "stack".
    role: str
    uses_hsic: bool = False
    #: Its result depends on the seed.
    random: bool = True
    #: If it trains on importance weights, the name of the same method without them.
    unweighted_name: str | None = None
    #: A regression's offset is moved to the middle of the training groups, as in a stack.
    is_centred: bool = False
    #: If the settings differ in the weight of the loss's penalty, the loss of each.
    losses: dict[str, Config] = field(default_factory=dict)
    #: It gets all seeds, even if it loses to the control with its first.
    is_repeated: bool = False

    @property
    def is_weighted(self) -> bool:
        return self.unweighted_name is not None

    def loss_of(self, setting: str) -> Config:
        return self.losses.get(setting, self.loss)


STACK = Method("stack", "", "", {}, "stack", random=False)


def loss_methods(config: dict[str, Any], classes: bool, grouped: bool, tunes_on_groups: bool) -> list[Method]:
    """The user's model under each loss. The control comes first, whether it was listed or not.

    The flags say whether the outer folds, and the inner ones, leave two groups to train on.
    """
    ordinary = "cross_entropy" if classes else "mse"
    losses = config["losses"]
    if losses is None:
        losses = [{_NAME: "hsic"}, {_NAME: "sum", "losses": ["hsic", "mse"]}]
        if grouped:
            losses.append({_NAME: "group_dro", "base": ordinary})
        if classes:  # Under a shift, HSIC's gain over cross-entropy is often the squared error's gain too.
            losses.append({_NAME: "mse"})
    solver = config["solver"]
    solvers = {"as given": solver}
    if "weight_decay" in solver:
        solvers = {
            f"weight_decay={v}": solver | {"weight_decay": v}
            for v in (solver["weight_decay"], *_WEIGHT_DECAYS)
        }
    methods: dict[str, Method] = {}
    control = config["loss"] or {_NAME: ordinary}
    for loss in [control, *(loss for loss in losses if loss != control)]:
        name = _loss_name(loss)
        if name in methods:
            name += f" #{len(methods) + 1}"
        role, built = "loss" if methods else "control", build("loss", loss)
        method = Method(name, config["model"], loss, solvers, role, uses_hsic(built))
        if role == "loss" and built.needs_groups:
            if not grouped:
                warn(f"{name} is left out: it needs two groups to train on, besides those that are held out.")
                continue
            if isinstance(loss.get("weight"), int | float):
                method = _with_penalty_weights(method, loss, solver, tunes_on_groups)
        methods[name] = replace(method, is_repeated=config["losses"] is not None)
    return list(methods.values())


def _with_penalty_weights(
    method: Method, loss: dict[str, Any], solver: dict[str, Any], tunes: bool
) -> Method:
    """A penalty's weight takes the place of the weight decay. On one group, all weights would fit alike."""
    weights = (factor * loss["weight"] for factor in (_WEIGHT_FACTORS if tunes else [1]))
    losses: dict[str, Config] = {f"weight={weight:g}": loss | {"weight": weight} for weight in weights}
    return replace(method, solvers=dict.fromkeys(losses, solver), losses=losses)


def baseline_methods(names: Sequence[str], classes: bool, grouped: bool, rows: int) -> list[Method]:
    """The named baselines that apply to this data. `rows` is the size of a fold's training set."""
    validation = {"validation_fraction": 0.15 if classes else 0.0}  # To calibrate the probabilities on.
    ridges = {
        f"alpha={r * rows:.3g}": {_NAME: "least_squares", "alpha": r * rows, **validation}
        for r in _RIDGES_PER_ROW
    }
    anchors = {
        f"gamma={g:g}": {_NAME: "anchor", "gamma": g, "alpha": _RIDGES_PER_ROW[0] * rows} for g in _GAMMAS
    }
    boosters = {f"leaves={n}": {_NAME: "boosting", "leaves": n, **validation} for n in _LEAVES}
    kernel = {_NAME: "matrix_kernel", "rank": None if rows <= _FEW_ROWS else _KERNEL_RANK, "centroids": True}
    # It chooses its penalties and its mix of kernels itself, on held-out groups of its training rows.
    descent = {"cv=groups": {_NAME: "block_descent", "cv": "groups", **validation}}
    methods = [
        Method("ridge", "linear", "mse", ridges, "baseline", random=False),
        Method("anchor", "linear", "mse", anchors, "baseline", random=False),
        Method("boosting", "trees", "cross_entropy" if classes else "mse", boosters, "baseline"),
        Method("kernel", kernel, "mse", descent, "baseline", random=False),
    ]
    if classes or not grouped:
        names = [name for name in names if name != "anchor"]
    return [method for method in methods if method.name in names]


def with_weights(methods: Sequence[Method]) -> list[Method]:
    """Those of the baselines that can train on importance weights, in that form."""
    able = (
        method for method in methods if build("solver", next(iter(method.solvers.values()))).takes_weights
    )
    return [replace(method, name=f"{method.name}+weights", unweighted_name=method.name) for method in able]


def _loss_name(loss: Config) -> str:
    if isinstance(loss, str):
        return loss
    return "+".join(map(_loss_name, loss["losses"])) if loss.get(_NAME) == "sum" else name_of(loss)


def name_of(component: dict[str, Any]) -> str:
    return component.get(_NAME) or component["_target_"].rpartition(".")[2]


def uses_hsic(loss: Loss) -> bool:
    return any(isinstance(part, HSICLoss | FeatureHSICLoss | GroupHSICLoss) for part in loss.modules())


@dataclass(frozen=True, eq=False)
class Fold:
    train: np.ndarray
    test: np.ndarray
    #: Random rows of the training groups, which are held out too. They show the error without a shift.
    spare: np.ndarray = field(default_factory=lambda: np.empty(0, int))


@dataclass(frozen=True)
class FoldPlan:
    #: For each row a position in `labels`. The test file's rows are one group more.
    groups: np.ndarray
    labels: list[str]
    #: The folds on which methods are evaluated.
    outer: list[Fold]
    #: The folds for tuning, and for each outer fold the indices of those that it may use.
    inner: list[Fold]
    inner_of: list[list[int]]
    #: There are none if the outer folds have spare rows.
    random: list[Fold]
    #: For each row, a number that the rows which are held out together share.
    sets: np.ndarray

    def tuning_rows(self, outer: int) -> np.ndarray:
        """The training rows of an outer fold that its inner folds hold out."""
        held_out = np.concatenate([self.inner[index].test for index in self.inner_of[outer]])
        return np.intersect1d(held_out, self.outer[outer].train)

    def random_rows(self) -> np.ndarray:
        return np.concatenate([fold.test for fold in self.random] + [fold.spare for fold in self.outer])

    def leaves_groups(self, folds: list[Fold]) -> bool:
        """Whether each of these folds trains on two groups or more, without which groups are of no use."""
        return min(len(np.unique(self.groups[fold.train])) for fold in folds) > 1

    def name(self, outer: int) -> str:
        first, last = (self.labels[f(self.groups[self.outer[outer].test])] for f in (np.min, np.max))
        return first if first == last else f"{first} to {last}"


def make_plan(
    groups: np.ndarray | None, labels: list[str], own: int, total: int, max_folds: int, seed: int
) -> FoldPlan:
    """The first `own` rows are the table's, and the rest the test file's."""
    if groups is None:
        groups, labels = np.zeros(own, dtype=int), ["all rows"]
    # With more groups than folds, neighbours are held out together.
    count = min(len(labels), max_folds if own == total else _MAX_INNER_FOLDS)
    fold_of_row = groups * count // len(labels)

    def without(*held_out_folds: int) -> Fold:
        held_out = np.isin(fold_of_row, held_out_folds)
        return Fold(np.flatnonzero(~held_out), np.flatnonzero(held_out))

    if own < total:
        outer = [Fold(np.arange(own), np.arange(own, total))]
        inner = (
            [without(index) for index in range(count)] if count > 1 else [_hold_out_last_rows(outer[0].train)]
        )
        inner_of = [list(range(len(inner)))]
        groups, labels = np.r_[groups, np.full(total - own, len(labels))], [*labels, "test file"]
    elif count < 2:
        raise KernwerkError(
            f"Every row is in the group {labels[0]!r}. Give two groups or more, or a test set."
        )
    elif count == 2:
        outer = [without(0), without(1)]
        inner, inner_of = [_hold_out_last_rows(fold.train) for fold in outer], [[0], [1]]
    else:
        # A fit without two neighbours serves both: each is scored on the other, and never sees its own rows.
        outer = [without(index) for index in range(count)]
        if min(len(fold.test) for fold in outer) >= _ENOUGH_TUNING_ROWS:
            inner = [without(index, (index + 1) % count) for index in range(0, count, 2)]
            inner_of = [[index // 2] for index in range(count)]
        else:
            inner = [without(index, (index + 1) % count) for index in range(count)]
            inner_of = [[index, (index - 1) % count] for index in range(count)]
    if min(len(fold.train) for fold in (*outer, *inner)) < _MIN_TRAINING_ROWS:
        raise KernwerkError(
            f"With groups held out, fewer than {_MIN_TRAINING_ROWS} rows are left to train on. Add rows, "
            "or choose groups of more even size."
        )
    folds = min(count, _MAX_RANDOM_FOLDS) if own == total else _MAX_RANDOM_FOLDS
    random_fold = np.random.default_rng(seed).permutation(own) % folds
    used = min(folds, math.ceil(_ENOUGH_RANDOM_ROWS * folds / own))
    random = [Fold(np.flatnonzero(random_fold != k), np.flatnonzero(random_fold == k)) for k in range(used)]
    with_spare_rows = _with_spare_rows(outer, own, seed)
    if with_spare_rows is not None:
        outer, random = with_spare_rows, []
    sets = np.r_[fold_of_row, np.full(total - own, count)]
    if count == 1:
        sets[inner[0].test] = -1
    return FoldPlan(groups, labels, outer, inner, inner_of, random, sets)


def sample(numbers: np.ndarray, most: int, seed: int) -> np.ndarray:
    """So many of these rows at random, in their order."""
    return numbers[np.sort(np.random.default_rng(seed).permutation(len(numbers))[:most])]


def _with_spare_rows(outer: list[Fold], rows: int, seed: int) -> list[Fold] | None:
    """A fit that hardly misses some rows can stand in for random cross-validation. None is spare twice."""
    count = max(_MIN_SPARE_ROWS, _ENOUGH_RANDOM_ROWS // len(outer))
    left, found = np.random.default_rng(seed).permutation(rows), []
    for fold in outer:
        places = np.flatnonzero(np.isin(left, fold.train))[:count]
        least = max(count / _MAX_SPARE_FRACTION, (1 - _MAX_LACKING_FRACTION) * rows)
        if len(places) < count or len(fold.train) < least:
            return None
        found.append(Fold(np.setdiff1d(fold.train, left[places]), fold.test, np.sort(left[places])))
        left = left[places[-1] + 1 :]  # What was passed over would tilt the next fold towards this group.
    return found


def _hold_out_last_rows(rows: np.ndarray) -> Fold:
    """With one group to train on, its last rows are the nearest thing to a shift."""
    cut = round((1 - _LAST_ROWS_FRACTION) * len(rows))
    return Fold(rows[:cut], rows[cut:])
