"""Each node's low-rank kernel features, and the lagged regression on them that all effects share."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Ranks
from kernwerk.utils import as_list
from kernwerk_plugins.granger._cleaning import CleanedPanel
from kernwerk_plugins.granger._panel import Panel, match_columns, normal_scores
from kernwerk_plugins.granger._seasons import term_columns
from kernwerk_plugins.kernels import Linear
from kernwerk_plugins.linalg import NystromFeatures

#: A node with more channels than this is predicted in its leading principal components.
MAX_OUTPUTS = 12
# A kernel on one channel has a low effective rank, and each further feature costs the test power.
_FEATURES_PER_CHANNEL, _MAX_FEATURES = 4, 12
# Four times the features that are kept, so that the leading components are accurate.
_LANDMARKS = 48
# Enough for a median bandwidth to within a tenth.
_FITTED_ROWS = 256


def make_series(
    cleaned: CleanedPanel,
    allowed: np.ndarray,
    kernels: Sequence[Kernel],
    learn_outputs: bool,
    device: torch.device,
    ranks: Ranks,
) -> Series:
    """Make the features of all nodes and covariates. They take many small calls, so the CPU makes them."""
    panel, values, inputs = cleaned.panel, torch.from_numpy(cleaned.panel.values), cleaned.inputs
    # A node that is all redundant causes no other, but keeps its features, which are its own past.
    has_inputs = np.array([bool(own) for own in inputs.values()])
    allowed = (allowed & has_inputs[:, None]) | np.eye(len(allowed), dtype=bool)

    covariates = [values[:, :0]]
    for name, own in panel.covariates.items():
        further = _kernel_features(name, values[:, own], kernels) if len(own) == 1 else []
        covariates += [values[:, own].nan_to_num(), *further]
    nodes = ranks.map(lambda name: _make_node(name, cleaned, kernels), [*panel.nodes])
    edges = torch.from_numpy(allowed).to(device)
    return Series(cleaned, nodes, torch.cat(covariates, 1), edges, kernels, learn_outputs, device, ranks)


@dataclass(frozen=True)
class Series:
    """All that a design is made from, and how it is to be fitted."""

    cleaned: CleanedPanel
    nodes: Sequence[NodeFeatures]
    #: (rows, features), of all covariates.
    covariates: Tensor
    #: (causes, effects): the edges that may exist.
    allowed: Tensor
    kernels: Sequence[Kernel]
    #: Whether to learn how the channels of a node relate.
    learn_outputs: bool
    device: torch.device
    ranks: Ranks
    #: Whether some series were replaced by their normal scores.
    has_normal_scores: bool = False

    @property
    def is_nonlinear(self) -> bool:
        return not all(isinstance(kernel, Linear) for kernel in self.kernels)

    @property
    def starts_linear(self) -> bool:
        """Whether the first kernel is the linear one, so that the others add only what is not linear."""
        return type(self.kernels[0]) is Linear

    def linear(self) -> Series:
        """With the linear kernel alone. If that was the first, its features are at hand."""
        if not self.starts_linear or self.covariates.numel():
            allowed = self.allowed.cpu().numpy()
            made = make_series(self.cleaned, allowed, [Linear()], self.learn_outputs, self.device, self.ranks)
            return replace(made, has_normal_scores=self.has_normal_scores)
        nodes = [replace(node, features=node.features[:1]) for node in self.nodes]
        return replace(self, nodes=nodes, kernels=self.kernels[:1])

    def with_normal_scores(self, channels: Sequence[int]) -> Series:
        """With the normal scores of these channels in place of their values."""
        values = self.cleaned.panel.values.copy()
        scores = normal_scores(values[:, channels])
        values[:, channels] = (scores - np.nanmean(scores, 0)) / np.nanstd(scores, 0)
        cleaned = replace(self.cleaned, panel=replace(self.cleaned.panel, values=values))
        nodes = [*self.nodes]
        changed = [i for i, own in enumerate(cleaned.panel.nodes.values()) if {*own} & {*channels}]
        names = [[*cleaned.panel.nodes][index] for index in changed]
        made = self.ranks.map(lambda name: _make_node(name, cleaned, self.kernels), names)
        for index, node in zip(changed, made, strict=True):
            nodes[index] = node
        return replace(self, cleaned=cleaned, nodes=nodes, has_normal_scores=True)

    @cached_property
    def values(self) -> Tensor:
        """(rows, outputs), of all nodes."""
        return torch.cat([node.values for node in self.nodes], 1).to(self.device)

    @cached_property
    def features(self) -> Tensor:
        """(rows, features), by node and then by kernel."""
        return torch.cat([block for node in self.nodes for block in node.features], 1).to(self.device)

    def design(self, lags: Sequence[int], rows: np.ndarray | None = None) -> Design:
        panel, device = self.cleaned.panel, self.device
        rows = panel.rows(lags) if rows is None else rows
        at, controls = torch.from_numpy(rows).to(device), Controls(self, rows, lags)
        sizes = torch.tensor([[block.shape[1] for block in node.features] for node in self.nodes])
        cause, kernel = torch.from_numpy(np.indices((len(lags), *sizes.shape))[1:]).flatten(1).to(device)
        trains, tests = _folds(rows, panel.trial[rows], max(lags))
        earlier = torch.from_numpy(np.stack([panel.before(rows, lag) for lag in lags], 1)).to(device)
        outputs = torch.tensor([node.values.shape[1] for node in self.nodes])
        return Design(
            series=self,
            rows=at,
            lags=list(lags),
            controls=controls,
            x=controls.project_out(self.features.index_select(0, earlier.flatten()).view(len(at), -1)),
            y=controls.project_out(self.values[at]),
            block=torch.repeat_interleave(sizes.flatten().repeat(len(lags))).to(device),
            effect=torch.repeat_interleave(outputs).to(device),
            cause=cause,
            kernel=kernel,
            trains=trains.to(device),
            tests=tests.to(device),
            allowed=self.allowed,
            ranks=self.ranks,
        )


@dataclass(frozen=True)
class Design:
    """The regression of y on x, which has a block of features for each lag, node and kernel.

    The controls have been projected out of both.
    """

    series: Series
    rows: Tensor
    #: In rising order: 1, 2 and so on, and then perhaps a few long delays.
    lags: list[int]
    controls: Controls
    x: Tensor
    y: Tensor
    #: The block of each column of x, and the node of each column of y.
    block: Tensor
    effect: Tensor
    #: The node and the kernel of each block.
    cause: Tensor
    kernel: Tensor
    #: (folds, rows): which rows each fold trains on, and which it holds out. Those are consecutive.
    trains: Tensor
    tests: Tensor
    #: (causes, the nodes of y)
    allowed: Tensor
    ranks: Ranks

    @property
    def nodes(self) -> int:
        """How many nodes y has."""
        return self.allowed.shape[1]

    @property
    def panel(self) -> Panel:
        return self.series.cleaned.panel

    @property
    def share(self) -> slice:
        """The effects that this rank works on."""
        return self.ranks.share(self.nodes)

    @property
    def own_outputs(self) -> Tensor:
        """Which columns of y belong to this rank's effects."""
        return (self.effect >= self.share.start) & (self.effect < self.share.stop)

    @cached_property
    def local(self) -> Design:
        """The regression of this rank's effects alone, which are numbered from 0 in it."""
        own, share = self.own_outputs, self.share
        effect, allowed = self.effect[own] - share.start, self.allowed[:, share]
        return replace(self, y=self.y[:, own], effect=effect, allowed=allowed, ranks=Ranks())

    @cached_property
    def fold_sizes(self) -> list[int]:
        return self.tests.sum(1).tolist()

    @property
    def is_candidate(self) -> Tensor:
        """Which nodes may cause another."""
        return self.allowed.sum(1) > 1

    @property
    def has_features(self) -> Tensor:
        """Which columns of y belong to a node that has columns in x."""
        return torch.isin(self.effect, self.cause[self.block])

    @property
    def is_own(self) -> Tensor:
        """(causes, this rank's effects)"""
        nodes = torch.arange(len(self.allowed), device=self.x.device)
        return nodes[:, None] == nodes[self.share]

    @cached_property
    def last(self) -> Tensor:
        """This rank's outputs one step before y, without the controls."""
        return self.controls.project_out(self.series.values[self.rows - 1])[:, self.own_outputs]

    def gather(self, values: Tensor) -> Tensor:
        """Concatenate all ranks' values along the last dimension, which is their effects or outputs."""
        if self.ranks.count == 1:
            return values
        return torch.cat(self.ranks.collect(values.cpu()), -1).to(values.device)

    def by_effect(self, values: Tensor) -> Tensor:
        """Sums over each node's outputs, which are the last dimension."""
        if len(self.effect) == self.nodes:
            return values
        return values.new_zeros(*values.shape[:-1], self.nodes).index_add_(-1, self.effect, values)


class Controls:
    """What every model has for free: a mean or one for each trial, the terms of time, and the covariates."""

    def __init__(self, series: Series, rows: np.ndarray, lags: Sequence[int]) -> None:
        cleaned, device = series.cleaned, series.device
        trial = np.unique(cleaned.panel.trial[rows] * cleaned.offsets_removed, return_inverse=True)[1]
        #: For each row, which mean it has, and how many rows share that.
        self.level, self.counts = (
            torch.from_numpy(v).to(device) for v in (trial, np.bincount(trial)[trial, None])
        )
        self._levels = int(trial.max()) + 1
        # A shift is blurred by the lags, so it comes at each. The other terms are their own lags.
        shifts = [term for term in cleaned.terms if term.kind == "shift"]
        lagged = torch.cat([torch.from_numpy(term_columns(shifts, cleaned.panel)), series.covariates], 1)
        columns = torch.from_numpy(cleaned.term_columns[rows])
        earlier = [lagged[cleaned.panel.before(rows, lag)] for lag in (0, *lags)]
        columns = torch.cat([columns, *earlier], 1).to(device)
        #: (rows, k), of all but the means.
        self.basis = orthonormal_basis(self._centre(columns / columns.norm(dim=0).clamp_min(1e-12)))
        fitted = self.basis.square().sum(1, keepdim=True)
        #: (rows, 1), of these and of the evoked response.
        self.leverage = (
            torch.from_numpy(cleaned.leverage[rows, None]).to(device) + 1 / self.counts.double() + fitted
        )
        #: What errors are multiplied by, as these were fitted on the held-out rows too (Craven and Wahba).
        self.optimism = (1 - fitted.mean()).clamp_min(0.1) ** -2

    def project_out(self, v: Tensor) -> Tensor:
        v = self._centre(v)
        return v.addmm_(self.basis, inner(self.basis, v), alpha=-1) if self.basis.shape[1] else v

    def _centre(self, v: Tensor) -> Tensor:
        if self._levels == 1:
            return v - v.mean(0)
        return (
            v - v.new_zeros(self._levels, v.shape[1]).index_add_(0, self.level, v)[self.level] / self.counts
        )


def _folds(rows: np.ndarray, trial: np.ndarray, lags: int) -> tuple[Tensor, Tensor]:
    """Hold out whole trials if there are enough, or else blocks of time, with a gap of `lags` rows."""
    count = fold_count(len(rows))
    fold = np.arange(len(rows)) * count // len(rows)
    starts = np.r_[True, np.diff(trial) != 0]
    by_trial = fold[starts][starts.cumsum() - 1]
    if np.bincount(by_trial, minlength=count).min() >= len(rows) / (2 * count):
        fold = by_trial
    tests = fold == np.arange(count)[:, None]
    trains = [(rows < rows[test].min() - lags) | (rows > rows[test].max() + lags) for test in tests]
    return torch.from_numpy(np.array(trains)), torch.from_numpy(tests)


def fold_count(rows: int) -> int:
    return 3 if rows >= 300 else 5


@dataclass(frozen=True)
class NodeFeatures:
    #: (rows, outputs): the channels, or their leading components.
    values: Tensor
    #: (channels, outputs), with orthonormal columns.
    basis: Tensor
    #: For each kernel, (rows, features) that are uncorrelated and have variance 1 in total.
    features: list[Tensor]
    #: For each row, the squared part of the channels that `values` leaves out.
    remainder: Tensor


def _make_node(name: str, cleaned: CleanedPanel, kernels: Sequence[Kernel]) -> NodeFeatures:
    """Its features are made of the channels that are not redundant, if it has any."""
    everything, own = torch.from_numpy(cleaned.panel.values), cleaned.panel.nodes[name]
    channels = everything[:, own]
    inputs = everything[:, [channel for channel in own if channel not in cleaned.redundant] or own]
    complete = ~channels.isnan().any(1)
    channels = channels.nan_to_num()
    basis = torch.eye(channels.shape[1], dtype=torch.float64)
    if channels.shape[1] > MAX_OUTPUTS:
        basis = torch.linalg.svd(channels[complete], full_matrices=False).Vh[:MAX_OUTPUTS].T
    values = channels @ basis
    features = _kernel_features(name, inputs, kernels)
    return NodeFeatures(values, basis, features, (channels - values @ basis.T).square().sum(1))


def _kernel_features(name: str, inputs: Tensor, kernels: Sequence[Kernel]) -> list[Tensor]:
    """Each kernel's features are orthogonal to earlier ones, so that none repeats the linear part."""
    complete = ~inputs.isnan().any(1)
    inputs, weights, features = inputs.nan_to_num(), complete.double() / complete.sum(), list[Tensor]()
    for kernel in kernels:
        block = inputs if type(kernel) is Linear else _nystrom(name, kernel, inputs[complete])(inputs)
        size = (weights @ block.square()).sum()
        block = block - weights @ block
        for earlier in features:
            block = block - earlier @ ((earlier.T * weights) @ block / (weights @ earlier.square())[:, None])
        squares, axes = (part.flip(-1) for part in torch.linalg.eigh((block.T * weights) @ block))
        nonzero = (squares > 1e-8 * size) & (squares > 1e-4 * squares[:1])
        kept = nonzero.nonzero()[: max_features(inputs.shape[1]), 0]
        features.append(block @ axes[:, kept] / squares[kept].sum().sqrt())
    return features


def _nystrom(name: str, kernel: Kernel, rows: Tensor) -> NystromFeatures:
    candidates = NystromFeatures.candidates(rows)
    fitted = deepcopy(kernel).to("cpu", torch.float64).fit(candidates[:_FITTED_ROWS])
    return NystromFeatures.by_pivoting(fitted, candidates, _LANDMARKS, f"{name}: {type(kernel).__name__}")


def max_features(channels: int) -> int:
    """Of one kernel on one node."""
    return min(_FEATURES_PER_CHANNEL * channels, _MAX_FEATURES)


def allowed_edges(nodes: Sequence[str], causes: Any, forbidden: Any) -> np.ndarray:
    """(causes, effects): the edges that may exist. A node's own past always may."""
    allowed = np.full((len(nodes), len(nodes)), causes is None)
    if causes is not None:
        allowed[match_columns("causes", causes, nodes)] = True
    for pair in map(as_list, as_list(forbidden)):
        if len(pair) != 2:
            raise KernwerkError("forbidden must be a list of pairs, as in [[cause, effect]].")
        allowed[np.ix_(*(match_columns("forbidden", end, nodes) for end in pair))] = False
    np.fill_diagonal(allowed, True)
    if allowed.sum() == len(nodes):
        raise KernwerkError("causes and forbidden leave no edge to look for. Allow at least one.")
    return allowed


def possible_edges(design: Design) -> np.ndarray:
    """(causes, effects): the allowed edges between two different nodes."""
    return design.allowed.cpu().numpy() & ~np.eye(design.nodes, dtype=bool)


def orthonormal_basis(columns: Tensor, gram: Tensor | None = None) -> Tensor:
    """Of (..., rows, k), whose columns had norms of about 1. A direction that is rounding becomes zeros."""
    values, vectors = torch.linalg.eigh(columns.mT @ columns if gram is None else gram)
    return product(columns, vectors * torch.where(values > 1e-7, values.rsqrt(), 0)[..., None, :])


def residualise(v: Tensor, basis: Tensor) -> Tensor:
    return v - product(basis, inner(basis, v)) if basis.shape[-1] else v


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for a tall a, with contiguous columns. That and sums over its rows are several times as fast."""
    return (b.mT * a.mT if a.shape[-1] == 1 else b.mT @ a.mT).mT


def inner(a: Tensor, b: Tensor) -> Tensor:
    """aᵀb for tall matrices. BLAS is up to six times as fast with the narrower one on the left."""
    return a.mT @ b if a.shape[-1] <= b.shape[-1] else (b.mT @ a).mT


def sum_of_squares(v: Tensor) -> Tensor:
    """Over the rows of (..., rows, k). A norm needs no temporary, but is quick only in contiguous columns."""
    return torch.linalg.vector_norm(v, dim=-2).square_() if v.stride(-2) == 1 else v.square().sum(-2)


def pick(matrix: Tensor, columns: Tensor) -> Tensor:
    """From (rows, all columns) and a mask or (..., k) places to (..., rows, k), with contiguous columns."""
    if columns.dtype == torch.bool:
        columns = columns.nonzero()[:, 0]
    return matrix.T.index_select(0, columns.flatten()).unflatten(0, columns.shape).mT


def pad_positions(mask: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of a mask, the positions of its true entries, and which of those are no padding."""
    counts = mask.sum(-1, keepdim=True)
    width = int(counts.max()) if counts.numel() else 0
    positions = (~mask).to(torch.int8).argsort(dim=-1, stable=True)[..., :width]
    return positions, torch.arange(width, device=mask.device) < counts
