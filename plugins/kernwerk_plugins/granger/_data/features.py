"""Low-rank features of every node, which are made once and serve all lags and effects."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk import Kernel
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


def make_node(name: str, channels: Tensor, inputs: Tensor, kernels: Sequence[Kernel]) -> NodeFeatures:
    """`inputs` are those of the channels that may be causes."""
    complete = ~channels.isnan().any(1)
    channels = channels.nan_to_num()
    basis = torch.eye(channels.shape[1], dtype=torch.float64)
    if channels.shape[1] > MAX_OUTPUTS:
        basis = torch.linalg.svd(channels[complete], full_matrices=False).Vh[:MAX_OUTPUTS].T
    values = channels @ basis
    features = kernel_features(name, inputs, kernels)
    return NodeFeatures(values, basis, features, (channels - values @ basis.T).square().sum(1))


def kernel_features(name: str, inputs: Tensor, kernels: Sequence[Kernel]) -> list[Tensor]:
    """Each kernel's features are orthogonal to earlier ones, so that none repeats the linear part."""
    if inputs.shape[1] == 0:
        return [inputs] * len(kernels)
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
