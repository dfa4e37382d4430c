"""Distances, the median rule for bandwidths, and a check of a kernel's arguments."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkError
from kernwerk.utils import permutation

#: Pairwise distances take quadratic time, so the median is taken on a subsample. A conventional size.
MEDIAN_ROWS = 1000
# SciPy's pdist is faster than torch's only on few columns.
_MAX_SCIPY_COLUMNS = 64
# As many as a GPU's tile has: 134 MB in float64.
_MAX_BACKWARD_ENTRIES = 2**24


def check_block(x: Tensor, z: Tensor, takes_codes: bool = False) -> None:
    if x.ndim != 2 or z.ndim != 2 or x.shape[1] != z.shape[1]:
        raise KernwerkError(
            f"A kernel takes (a, d) and (b, d) tensors, not {tuple(x.shape)} and {tuple(z.shape)}."
        )
    if not (takes_codes or (x.is_floating_point() and z.is_floating_point())):
        raise KernwerkError("A kernel takes floating-point tensors. Convert them with .float().")


def l1_distances(x: Tensor, z: Tensor) -> Tensor:
    """On CUDA, cdist's backward holds a number for each pair and column, so it gets the rows in parts."""
    if x.is_cpu or not (torch.is_grad_enabled() and (x.requires_grad or z.requires_grad)):
        return torch.cdist(x, z, p=1)
    rows = max(_MAX_BACKWARD_ENTRIES // max(z.numel(), 1), 1)
    return torch.cat([torch.cdist(part, z, p=1) for part in x.split(rows)])


def l2_distances(x: Tensor, z: Tensor, exact: bool) -> Tensor:
    """In float64. Unless `exact`, by a matrix product, which halves the digits of a distance near 0."""
    centre = z.detach().double().mean(0)
    x, z = x.double() - centre, z.double() - centre
    if exact:
        return torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist")
    squares = torch.addmm(x.square().sum(1, keepdim=True) + z.square().sum(1), x, z.T, alpha=-2)
    return squares.clamp_min(1e-30).sqrt()  # The root of 0 has no gradient.


def median_distance(x: Tensor, p: Literal[1, 2], max_rows: int) -> float | None:
    """The median non-zero l_p distance within a seeded subsample, or None if all rows are equal."""
    x = x.reshape(len(x), -1)
    sample = _subsample(x, max_rows)
    if (sample == sample[:1]).all():  # The subsample may have missed the few rows that differ.
        sample = _subsample(x.unique(dim=0), max_rows)
    if not sample.isfinite().all():
        raise KernwerkError(
            "A bandwidth cannot be fitted to NaN or infinity. Remove or fill the missing or masked cells."
        )
    # These are the distances to the power p, which have the same order and cost no roots.
    distances = _pairwise_powers((sample.cpu() if sample.is_mps else sample).detach().double(), p)
    zeros = np.count_nonzero(distances == 0)
    if zeros == len(distances):
        return None
    # One partition is five times as fast as np.median, which makes several.
    upper, odd = divmod(len(distances) + zeros, 2)
    distances.partition(upper)
    lower = distances[upper] if odd else distances[:upper].max()
    return float(lower ** (1 / p) + distances[upper] ** (1 / p)) / 2


def _pairwise_powers(x: Tensor, p: int) -> np.ndarray:
    if x.shape[1] > _MAX_SCIPY_COLUMNS or len(x) < MEDIAN_ROWS // 2:
        return torch.pdist(x, p).pow_(p).cpu().numpy()
    from scipy.spatial.distance import pdist  # On a few columns, torch takes ten times as long.

    return pdist(x.cpu().numpy(), "sqeuclidean" if p == 2 else "cityblock")


def _subsample(x: Tensor, max_rows: int) -> Tensor:
    if len(x) <= max_rows:
        return x
    return x[permutation(len(x))[:max_rows]]
