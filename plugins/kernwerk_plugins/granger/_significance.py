"""A p-value for each ordered pair, given the past of all other nodes.

It is a score test in the nested regression without the cause. Its variance is summed row by row from
that regression's own residuals, so heavy tails and noise of changing size cost power and not validity.
The features do not depend on any effect, so nothing that was fitted or selected biases it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk_plugins.granger._cleaning import Cleaned
from kernwerk_plugins.granger._design import Design, Node
from kernwerk_plugins.granger._products import Products, residualised, span

_LEAST_SPARE_ROWS = 30
_ROWS_A_DEGREE = 10
# The share of the level for the first kernel's features, and again for all features. Products get the rest.
_MAIN_SHARE = 0.45
_HARMLESS_CROWDING, _FULL_CROWDING = 0.02, 0.15
_ENTRIES_AT_ONCE = 5_000_000


@dataclass(frozen=True)
class Significance:
    #: (causes, effects), or None where the series are too short.
    p_values: Tensor | None
    #: The effects in which causes were found to act in products.
    interacting: list[int]
    #: The nodes whose own features had to be cut short to fit the rows.
    abridged: list[int]


def significance(
    nodes: Sequence[Node], design: Design, cleaned: Cleaned, nonlinear: bool, tick: Callable[[str], None]
) -> Significance:
    trial = torch.from_numpy(cleaned.panel.trial)[design.rows].unique(return_inverse=True)[1]
    level = trial if cleaned.offsets_removed else torch.zeros_like(trial)
    counts = level.bincount().double()[level, None]
    spent = torch.from_numpy(cleaned.leverage)[design.rows, None] + 1 / counts
    free = len(level) - spent.sum().item()
    kept = _columns_to_keep(design, free)
    if kept is None:
        return Significance(None, [], [])

    def centred(v: Tensor) -> Tensor:
        return v - v.new_zeros(int(level.max()) + 1, v.shape[1]).index_add_(0, level, v)[level] / counts

    x, y = centred(design.x[:, kept]), centred(design.y)
    x = x / x.norm(dim=0).clamp_min(1e-12)
    cause, first = design.cause[design.block[kept]], design.kernel[design.block[kept]] == 0
    # The small ridge gives columns that two nodes share a residual of 0, where they would be singular.
    inverse = torch.linalg.inv(x.T @ x + 1e-9 * torch.eye(x.shape[1]))
    hat = x @ inverse

    def rest(v: Tensor) -> Tensor:
        return v - hat @ (x.T @ v)

    unexplained, spent = rest(y), spent + (hat * x).sum(1, keepdim=True)
    instruments = centred(_less_persistent(x, design.rows))
    beyond = rest(instruments)
    products = Products(nodes, design, lambda v: rest(centred(v)), unexplained, spent, nonlinear)
    columns = [(design.effect == effect).nonzero()[:, 0] for effect in range(design.nodes)]
    # Effects of one size are tested together, unless they have products of their own to control for.
    kinds: dict[tuple[int, int | None], list[int]] = {}
    for i, own in enumerate(columns):
        kinds.setdefault((len(own), i if products.has_terms(i) else None), []).append(i)
    at_once = max(1, _ENTRIES_AT_ONCE // (x.numel() // design.nodes * max(map(len, columns))))
    batches = [
        kind[start : start + at_once] for kind in kinds.values() for start in range(0, len(kind), at_once)
    ]
    p_values = torch.ones(design.nodes, design.nodes, dtype=torch.float64)
    for j in range(design.nodes):
        tick(f"testing node {j + 1} as a cause")
        own = (cause == j).nonzero()[:, 0]
        # What the cause's features have that the other nodes' do not.
        whole = span(hat[:, own] @ torch.linalg.inv(inverse[own][:, own]))
        if whole.shape[1] == 0:
            continue
        null_residuals = unexplained + whole @ (whole.T @ y)
        inflation = (1 - spent + whole.square().sum(1, keepdim=True)).clamp_min(0.05).rsqrt()
        tested = beyond[:, own] + whole @ (whole.T @ instruments[:, own])
        bases = [span(tested[:, first[own]]), span(tested)] if nonlinear else [span(tested)]
        if cleaned.offsets_removed:
            bases = [_with_offset_correction(basis, level, counts) for basis in bases]
        for effects in batches:
            residuals, directions = null_residuals.T[torch.stack([columns[i] for i in effects])].mT, bases
            if (controls := products.controls(effects[0], j, whole, centred)) is not None:
                residuals, *directions = (residualised(v, controls) for v in (residuals, *bases))
            found = torch.stack([_score_test(basis, residuals, inflation) for basis in directions]).amin(0)
            if nonlinear:
                found = (found / _MAIN_SHARE).clamp_max(
                    products.p_value(effects[0], j) / (1 - 2 * _MAIN_SHARE)
                )
            p_values[j, effects] = found.clamp_max(1)
    cut = design.cause[design.block[~kept & (design.kernel[design.block] == 0)]].unique().tolist()
    return Significance(p_values, products.interacting(), cut)


def _columns_to_keep(design: Design, free: float) -> Tensor | None:
    """The leading features of each node and lag: the first kernel's in half the rows, more in a third."""
    slot = torch.arange(len(design.cause)).div(len(design.kernel.unique()), rounding_mode="floor")[
        design.block
    ]
    position = torch.arange(len(slot)) - torch.searchsorted(slot, slot)
    first = design.kernel[design.block] == 0
    options = [first & (position < most) for most in range(1, int(position.max()) + 2)] if len(slot) else []
    fitting = [kept for kept in options if kept.sum() <= min(free / 2, free - _LEAST_SPARE_ROWS)]
    if not fitting:
        return None
    richer = [fitting[-1] | (position < most) for most in range(1, len(options) + 1)]
    return [fitting[-1], *(kept for kept in richer if kept.sum() <= free / 3)][-1]


def _less_persistent(x: Tensor, rows: Tensor) -> Tensor:
    """What to test in place of the features, which have mean 0 and norm 1.

    Slow series carry few independent values, and a regression on many of them finds links by chance. So the
    more of the rows their slowness uses up, the more each feature is replaced by its innovations.
    """
    follows = (rows.diff() == 1).nonzero()[:, 0] + 1
    now, before = x[follows], x[follows - 1]
    memory = ((now * before).sum(0) / (now.norm(dim=0) * before.norm(dim=0)).clamp_min(1e-12)).clamp(
        -0.99, 0.99
    )
    crowding = (memory.square() / (1 - memory.square())).sum() / len(x)
    shares = memory * ((crowding - _HARMLESS_CROWDING) / _FULL_CROWDING).clamp(0, 1).sqrt()
    filtered = x * (1 - shares.square()).sqrt()  # For rows that have none before them.
    filtered[follows] = now - shares * before
    return filtered


def _with_offset_correction(basis: Tensor, trial: Tensor, counts: Tensor) -> Tensor:
    """A trial's mean holds its future, which biases the score by O(1/length). This undoes most of it."""
    corrected = basis.clone()
    for lead in range(1, min(int(counts.median()) // 3, 12) + 1):
        corrected[:-lead] += basis[lead:] * (trial[lead:] == trial[:-lead])[:, None] / counts[:-lead]
    return corrected


def _score_test(basis: Tensor, residuals: Tensor, inflation: Tensor) -> Tensor:
    """A p-value for each effect, from residuals of (effects, rows, outputs)."""
    outputs = residuals.shape[2]
    if basis.shape[1] == 0:
        return residuals.new_ones(len(residuals))
    if basis.shape[1] * outputs > len(basis) / _ROWS_A_DEGREE and outputs > 1:
        # One test of so many products would have no power, so each output gets its own.
        return outputs * torch.stack([_score_test(basis, r, inflation) for r in residuals.split(1, 2)]).amin(
            0
        )
    terms = (basis[:, :, None] * residuals[:, :, None]).flatten(2)
    inflated = terms * inflation
    values, vectors = torch.linalg.eigh(inflated.mT @ inflated)
    real = values > (1e-9 * values[:, -1:]).clamp_min(1e-14)
    statistics = torch.where(real, (terms.sum(1, keepdim=True) @ vectors)[:, 0].square() / values, 0).sum(1)
    return torch.special.gammaincc(real.sum(1).clamp_min(1).double() / 2, statistics / 2)
