"""Low-rank features of every node, made once, and the lagged regression that all effects share."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kernwerk import Kernel, Ranks
from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.linalg import NystromFeatures

# A node with more channels than this is predicted in its leading principal components.
MAX_OUTPUTS = 12
# A kernel on one channel has a low effective rank, and each further feature costs the test power.
_FEATURES_PER_CHANNEL, _MAX_FEATURES = 4, 12
# Four times the features that are kept, so that the leading components are accurate.
_LANDMARKS = 48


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


def max_features(channels: int) -> int:
    """Of one kernel on one node."""
    return min(_FEATURES_PER_CHANNEL * channels, _MAX_FEATURES)


def make_node(name: str, channels: Tensor, kernels: Sequence[Kernel]) -> NodeFeatures:
    """Orthogonalise each kernel's features against earlier ones, so that none repeats the linear part."""
    complete = ~channels.isnan().any(1)
    channels = channels.nan_to_num()
    basis = torch.eye(channels.shape[1], dtype=torch.float64)
    if channels.shape[1] > MAX_OUTPUTS:
        basis = torch.linalg.svd(channels[complete], full_matrices=False).Vh[:MAX_OUTPUTS].T
    values = channels @ basis
    features, candidates = list[Tensor](), NystromFeatures.candidates(channels[complete])
    for kernel in kernels:
        fitted, label = deepcopy(kernel).double().fit(channels[complete]), f"{name}: {type(kernel).__name__}"
        block = NystromFeatures.by_pivoting(fitted, candidates, _LANDMARKS, label)(channels)
        size = block[complete].square().sum()
        block = block - block[complete].mean(0)
        for earlier in features:
            known = earlier[complete]
            block = block - earlier @ (known.T @ block[complete] / known.square().sum(0)[:, None])
        _, singular, axes = torch.linalg.svd(block[complete], full_matrices=False)
        nonzero = (singular.square() > 1e-8 * size) & (singular > 0.01 * singular[:1])
        block = block @ axes[nonzero][: max_features(len(basis))].T
        features.append(block / block[complete].square().mean(0).sum().sqrt())
    return NodeFeatures(values, basis, features, (channels - values @ basis.T).square().sum(1))


@dataclass(frozen=True)
class Design:
    """The lagged regression of y on x, where x has a block of features for each lag, node and kernel."""

    rows: Tensor
    lags: int
    x: Tensor
    y: Tensor
    #: The block of each column of x, and the node of each column of y.
    block: Tensor
    effect: Tensor
    #: The node and the kernel of each block.
    cause: Tensor
    kernel: Tensor
    #: (folds, rows): which rows each fold trains on, and which it holds out.
    trains: Tensor
    tests: Tensor
    #: How many nodes y has.
    nodes: int
    ranks: Ranks

    @property
    def share(self) -> slice:
        """The effects that this rank works on."""
        return self.ranks.share(self.nodes)

    def local(self) -> "Design":
        """The regression of this rank's effects alone, which are numbered from 0 in it."""
        if self.ranks.count == 1:
            return self
        start, stop = self.share.start, self.share.stop
        own = (self.effect >= start) & (self.effect < stop)
        return replace(
            self, y=self.y[:, own], effect=self.effect[own] - start, nodes=stop - start, ranks=Ranks()
        )

    def gather(self, values: Tensor) -> Tensor:
        """Concatenate all ranks' values along the last dimension, which is their effects or outputs."""
        return torch.cat(self.ranks.collect(values), -1)

    def by_effect(self, values: Tensor) -> Tensor:
        """Sums over each node's outputs, which are the last dimension."""
        return values.new_zeros(*values.shape[:-1], self.nodes).index_add_(-1, self.effect, values)


def make_design(
    nodes: Sequence[NodeFeatures], panel: Panel, rows: np.ndarray, lags: int, ranks: Ranks | None = None
) -> Design:
    at = torch.from_numpy(rows)
    blocks = [
        (features[at - lag], cause, kernel)
        for lag in range(1, lags + 1)
        for cause, node in enumerate(nodes)
        for kernel, features in enumerate(node.features)
    ]
    parts, causes, kernels = zip(*blocks, strict=True)
    return Design(
        at,
        lags,
        torch.cat(parts, 1),
        torch.cat([node.values[at] for node in nodes], 1),
        torch.repeat_interleave(torch.tensor([part.shape[1] for part in parts])),
        torch.repeat_interleave(torch.tensor([node.values.shape[1] for node in nodes])),
        torch.tensor(causes),
        torch.tensor(kernels),
        *_folds(rows, panel.trial[rows], lags),
        len(nodes),
        ranks or Ranks(),
    )


def fold_count(rows: int) -> int:
    return 3 if rows >= 300 else 5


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
