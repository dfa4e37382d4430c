"""The penalty on what learned features tell of groups or sensitive attributes, perhaps given the target.

`GroupHSICLoss` and `HSICPenalty` both make a `GroupPenalty` of each batch, and call it with their features.
Given the target, it is HSCIC with a partition in place of a kernel regression, so it needs no held-out rows.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, as_plain
from kernwerk.utils import is_one_hot, warn
from kernwerk_plugins.hsic._autograd import MIN_ROWS, HSICOptions
from kernwerk_plugins.hsic._backends.common import not_finite_error
from kernwerk_plugins.hsic._statistic import as_rows, check_paired, estimate, resolve_kernels
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.losses import kernel_on_features

# On one-hot rows this Gaussian kernel is a constant, which HSIC ignores, plus a multiple of the delta kernel.
_ONE_HOT_SIGMA = 0.5
_DELTA_MULTIPLE = 1 - math.exp(-1 / _ONE_HOT_SIGMA**2)
# The median rule's bandwidth for ranks that are spread evenly from 0 to 1.
_RANK_SIGMA = (1 - math.sqrt(0.5)) / math.sqrt(2)
# A fraction of the mean variance. It keeps standardisation from amplifying a nearly dead unit.
_VARIANCE_FLOOR = 0.01
# Strata are halved down to about √n rows, but no fewer than this. Smaller ones make a noisy estimate.
_STRATUM_ROWS = 12

Attribute = Literal["auto", "categorical", "continuous"]


def penalty_kernels(feature_kernel: Kernel | None) -> tuple[Kernel, Kernel]:
    """The kernel on the features, and the one that `GroupPenalty` takes for a single attribute."""
    return resolve_kernels(kernel_on_features(feature_kernel), RBF(_ONE_HOT_SIGMA))


def checked_groups(groups: Any, rows: int) -> Tensor:
    """A caller's groups, in a dtype that all ranks can gather."""
    if (
        not isinstance(groups, Tensor)
        or groups.ndim not in (1, 2)
        or len(groups) != rows
        or 0 in groups.shape[1:]
    ):
        raise KernwerkError(
            f"The group penalty needs a tensor of shape ({rows},) or ({rows}, attributes), as groups=."
        )
    if groups.is_floating_point() and not groups.isfinite().all():
        raise not_finite_error("the groups")
    return groups.detach() if groups.is_floating_point() else groups.long()


def continuous_columns(
    groups: Tensor, attribute: Attribute | Sequence[Attribute], found: bool | Sequence[bool]
) -> list[bool]:
    """Whether each attribute is continuous: as the setting says, and where it says "auto" as was `found`."""
    count = as_rows(groups).shape[1]
    kinds = [attribute] * count if isinstance(attribute, str) else attribute
    if len(kinds) != count:
        raise KernwerkError(
            f"attribute has {len(kinds)} entries for {count} attributes. Give one each, or one."
        )
    defaults = found if isinstance(found, Sequence) else [found] * count
    return [kind == "continuous" or (kind == "auto" and d) for kind, d in zip(kinds, defaults, strict=True)]


class GroupPenalty:
    """HSIC between standardised features and one batch's attributes.

    Args:
        groups: (n,) or (n, k), the attributes.
        continuous: Whether each of them is continuous.
        given: (n, ...), the targets within whose strata HSIC is taken; or None.
        kernel: The second of `penalty_kernels`.
        options: How each estimate is computed.
    """

    def __init__(
        self,
        groups: Tensor,
        continuous: Sequence[bool],
        given: Tensor | None,
        kernel: Kernel,
        options: HSICOptions,
    ) -> None:
        groups, self._options = as_rows(groups), options
        self._kernel, self._scale, self._multiple = kernel, 1.0, 1.0
        if len(continuous) > 1:
            columns = [
                _ranks(column)[:, 0] if is_continuous else column.unique(return_inverse=True)[1].float()
                for column, is_continuous in zip(groups.T, continuous, strict=True)
            ]
            self._points, self._kernel = torch.stack(columns, 1), _AttributeKernel(continuous)
        elif continuous[0]:
            self._points, self._scale = _ranks(groups[:, 0]), _ONE_HOT_SIGMA / _RANK_SIGMA
        else:
            self._points, self._multiple = _one_hot(groups[:, 0]), _DELTA_MULTIPLE
        self._strata = None if given is None else _strata(given.detach(), groups, continuous)
        self._is_zero = bool((groups == groups[:1]).all()) if given is None else not self._strata

    def __call__(self, features: Tensor, feature_kernel: Kernel) -> Tensor:
        features = standardise(features)
        if self._is_zero:
            return 0 * features.sum()  # DDP expects a gradient for every layer.
        points = self._points.to(features) * self._scale
        return (
            estimate(features, points, feature_kernel, self._kernel, self._options, self._strata)
            / self._multiple
        )


class _AttributeKernel(Kernel):
    """The sum of each attribute's kernel, plus their product, on (n, k) codes and ranks.

    The product sees dependence on combinations. Alone, it would hardly see one attribute beside a finer one.
    """

    def __init__(self, continuous: Sequence[bool]) -> None:
        super().__init__()
        self._continuous = continuous

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        grams = [
            (gaps.square() * (-0.5 / _RANK_SIGMA**2)).exp() if is_continuous else (gaps == 0).to(gaps)
            for gaps, is_continuous in zip(x.T[:, :, None] - z.T[:, None], self._continuous, strict=True)
        ]
        return sum(grams[1:], grams[0]) + math.prod(grams)


def standardise(features: Tensor) -> Tensor:
    """Standardise each feature, with gradients through the scale.

    Otherwise the network shrinks the features that tell the group, and the next layer enlarges them again.
    """
    features = features if features.dtype == torch.float64 else features.float()
    centred = features - features.mean(0)
    variances = centred.square().mean(0)
    variances = variances + _VARIANCE_FLOOR * variances.mean()
    return centred / torch.where(variances > 0, variances, 1).sqrt()


def _ranks(values: Tensor) -> Tensor:
    """(n, 1), from 0 to 1. They need no units and ignore outliers, and a table's group indices give them."""
    ordered, values = values.sort().values.contiguous(), values.contiguous()
    places = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return places[:, None] / (2 * len(values))


def _one_hot(groups: Tensor) -> Tensor:
    """(n, groups present), ordered by first appearance, so that relabelling changes not even the rounding."""
    members = (groups[:, None] == groups.unique()).int()
    return members[:, members.argmax(0).argsort()]


def _strata(target: Tensor, groups: Tensor, continuous: Sequence[bool]) -> list[Tensor]:
    """The row numbers of each set of like targets in which the groups differ."""
    target, groups = as_rows(target).cpu(), groups.cpu()
    check_paired(len(groups), len(target), ("the groups", "the target"))
    if not target.isfinite().all():
        raise not_finite_error("the target")
    if is_one_hot(target):
        target = target.long().argmax(1, keepdim=True)
    if target.shape[1] == 1 and not target.is_floating_point():
        labels = target[:, 0].numpy()
        strata = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        strata = [rows for rows in strata if len(rows) >= MIN_ROWS["unbiased"]]
        if 2 * sum(map(len, strata)) < len(labels) and len(labels) >= 2 * _STRATUM_ROWS:
            warn(
                "Most rows of a batch are in classes of fewer than 4 rows, which the conditional penalty "
                "ignores. Use a larger batch. If the targets are amounts, give them as floats."
            )
    else:
        columns = zip(groups.T, continuous, strict=True)
        scores = torch.cat(
            [2 * _ranks(each) if is_ranked else _one_hot(each) for each, is_ranked in columns], 1
        )
        least = max(_STRATUM_ROWS, math.sqrt(len(target)))
        strata = _halves(np.arange(len(target)), as_plain(target.double()), scores.double().numpy(), least)
    values = as_plain(groups)
    return [
        torch.from_numpy(rows)
        for rows in strata
        if len(rows) >= MIN_ROWS["unbiased"] and (values[rows] != values[rows[0]]).any()
    ]


def _halves(rows: np.ndarray, target: np.ndarray, scores: np.ndarray, least: float) -> list[np.ndarray]:
    """Cut the rows at a target's median, again and again, as a regression tree does.

    Of several targets it takes the one that best separates the attributes' `scores`, since those that say
    nothing of the attributes need not be held fixed.
    """
    if len(rows) < 2 * least:
        return [rows]
    values = target[rows]
    medians = np.median(values, 0)
    # Ties stay together, on the side that leaves the more even cut.
    below, above = values < medians, values > medians
    sides = np.where(below.sum(0) >= above.sum(0), below, above)
    sizes = sides.sum(0)
    usable = np.flatnonzero(sizes >= MIN_ROWS["unbiased"])
    if not len(usable):
        return [rows]
    sums = sides[:, usable].T @ (scores[rows] - scores[rows].mean(0))
    side = sides[:, usable[(np.square(sums).sum(1) / (sizes * (len(rows) - sizes))[usable]).argmax()]]
    return [*_halves(rows[side], target, scores, least), *_halves(rows[~side], target, scores, least)]
