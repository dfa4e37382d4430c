"""Gaussian Gram matrices of a single column, in time linear in the rows.

A Gaussian is a convolution of narrower ones, and a sum over a grid gives that integral up to rounding. So a
Gram matrix is Φ·T·Φᵀ, where each row of Φ is a short bump around one value, and T is small.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernwerk_plugins.hsic._backends.cpu.simd import at, compiled, exp2, lanes, load, store, total, zero

# The grid's step, in standard deviations of a bump, and the nodes under one. Both leave errors of 10⁻⁸.
_STEP, _SPAN = 0.76, 16
# The place of a value that is more steps than this from zero is too coarse.
_FARTHEST = 1e6


class Bumps(NamedTuple):
    #: (m, 16): each row of Φ, from the node in `starts` on.
    heights: np.ndarray
    starts: np.ndarray
    #: T for each bandwidth, (bandwidths, nodes, nodes).
    middles: np.ndarray


def bumps(values: np.ndarray, sigmas: Sequence[float], most_nodes: float) -> Bumps | None:
    """None if the values are spread over too many nodes. Stretches that hold no value get none."""
    width = min(sigmas) / math.sqrt(2)
    places = values / (width * _STEP)
    firsts = np.floor(places) - (_SPAN // 2 - 1)
    used = np.unique(firsts)
    if len(used) > most_nodes or max(-used[0], used[-1]) > _FARTHEST:
        return None
    if len(nodes := np.unique(used[:, None] + np.arange(_SPAN))) > most_nodes:
        return None
    squares = np.square((nodes[:, None] - nodes) * _STEP)
    middles = np.stack([_middle(squares, sigma / width) for sigma in sigmas])
    return Bumps(_heights(places - firsts, np.arange(float(_SPAN))), nodes.searchsorted(firsts), middles)


def _middle(squares: np.ndarray, sigma: float) -> np.ndarray:
    """T for a kernel of this bandwidth, of which two bumps already make √2."""
    if (rest := sigma**2 - 2) < 1e-9:
        return np.eye(len(squares)) * (_STEP / math.sqrt(math.pi))
    scale = _STEP**2 * sigma / (2 * math.pi * math.sqrt(rest))
    return np.exp(np.maximum(squares / (-2 * rest), -140)) * scale


@compiled
def _heights(places: np.ndarray, steps: np.ndarray) -> np.ndarray:
    heights = np.empty((len(places), _SPAN))
    for i in range(len(places)):
        for j in range(0, _SPAN, lanes(steps)):
            distance = load(steps, j) - places[i]
            store(heights, i * _SPAN + j, exp2(distance * distance * (_STEP**2 / -2 / math.log(2))))
    return heights


@compiled
def moments(x: Bumps, y: Bumps, order: np.ndarray) -> np.ndarray:
    """ΦₓᵀΦᵧ, with y's rows in this order."""
    width = y.middles.shape[1]
    sums = np.zeros((x.middles.shape[1], width))
    for i in range(len(order)):
        corner = x.starts[i] * width + y.starts[order[i]]
        for j in range(0, _SPAN, lanes(sums)):
            heights = load(y.heights, order[i] * _SPAN + j)
            for r in range(_SPAN):
                place = corner + r * width + j
                store(sums, place, load(sums, place) + heights * at(x.heights, i * _SPAN + r))
    return sums


@compiled
def row_sums(side: Bumps) -> np.ndarray:
    """Φ·T·Φᵀ·1 for each bandwidth, without the diagonal."""
    heights, starts, middles = side
    count, width, _ = middles.shape
    masses, weights, sums = np.zeros(width), np.zeros((count, width)), np.empty((count, len(starts)))
    for i in range(len(starts)):
        for j in range(0, _SPAN, lanes(masses)):
            store(masses, starts[i] + j, load(masses, starts[i] + j) + load(heights, i * _SPAN + j))
    for b in range(count):
        for r in range(width):
            for c in range(width):
                weights[b, c] += middles[b, r, c] * masses[r]
        for i in range(len(starts)):
            parts = zero(masses)
            for j in range(0, _SPAN, lanes(masses)):
                parts += load(heights, i * _SPAN + j) * load(weights, b * width + starts[i] + j)
            sums[b, i] = total(parts) - 1
    return sums
