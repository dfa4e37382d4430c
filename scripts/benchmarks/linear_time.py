"""HSIC with a `rank`: how near it is to exact, how its cost grows, and what it trains."""

import copy
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.timing import cost_of, rates
from kernwerk_plugins.hsic import HSICLoss, hsic
from kernwerk_plugins.hsic._backends.low_rank import BoundKernel, nystrom_features, seeded_permutation
from kernwerk_plugins.kernels import RBF
from pages import Page, table

RANK = 256
SIGNALS: dict[str, Callable[[Tensor], Tensor]] = {
    "2 sin x₁": lambda x: 2 * x.sin(),
    "0.2 x₁": lambda x: 0.2 * x,
    "x₁²": lambda x: x**2,
}


def run(page: Page, quick: bool) -> None:
    page.put("linear-accuracy", _accuracy(600 if quick else 16_384, seeds=1 if quick else 3))
    page.put("linear-growth", _growth(*((500, [5]) if quick else (100_000, [1, 32]))))
    page.put("linear-training", _training(*((600, 3) if quick else (4096, 150))))


def _sample(m: int, columns: int, signal: str, seed: int = 0) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    x, noise = (torch.randn(m, width, generator=generator) for width in (columns, 1))
    return x, (SIGNALS[signal](x[:, :1]) + noise).requires_grad_()


def _value_and_gradient(x: Tensor, y: Tensor, kernels: tuple[RBF, RBF], rank: int | None) -> list[Tensor]:
    value = hsic(x, y, *kernels, rank=rank)
    return [value.detach(), *torch.autograd.grad(value, y)]


def _accuracy(m: int, seeds: int) -> str:
    rows: list[list[str | float | None]] = []
    for columns in (1, 5, 32):
        for signal in SIGNALS:
            errors = []
            for seed in range(seeds):
                (x, y), kernels = _sample(m, columns, signal, seed), (RBF(), RBF())
                found, exact = (_value_and_gradient(x, y, kernels, rank) for rank in (RANK, None))
                for results, rank in ((found, RANK), (exact, None)):
                    results.insert(1, hsic(x, y.detach(), *kernels, "unbiased", rank=rank))
                errors.append([float((a - b).norm() / b.norm()) for a, b in zip(found, exact, strict=True)])
            rows.append([signal, columns, *(f"{max(each):.2%}" for each in zip(*errors, strict=True))])
    return table(["Signal", "Columns", "Biased", "Unbiased", "Gradient in y"], rows)


def _prepared(m: int, columns: int) -> Callable[[], float]:
    (x, y), kernels = _sample(m, columns, "2 sin x₁"), (RBF(), RBF())
    _value_and_gradient(x[:2000], y[:2000], kernels, RANK)

    def mean_seconds() -> float:
        times: list[float] = []
        while sum(times) < (3 if m > 2000 else 1e-3):
            start = time.perf_counter()
            _value_and_gradient(x, y, kernels, RANK)
            times.append(time.perf_counter() - start)
        return sum(times) / len(times)

    return mean_seconds


def _floor(m: int, columns: int) -> float:
    """The products and exponentials of two passes over the rows, for the features that are in use."""
    x, y = _sample(m, columns, "2 sin x₁")
    r, s = (
        len(nystrom_features(bound, RANK, seeded_permutation(bound.rows)).projection)
        for bound in (BoundKernel(RBF().fit(rows), rows, "") for rows in (x, y))
    )
    block = RANK if r == RANK else 0  # Where fewer features hold the kernel, no block is needed.
    products = 2 * r * (columns + r) + 3 * s * (1 + s) + 2 * r * s + block * (columns + r + 2 * s)
    limits = rates(torch.float64)
    return m * (2 * products / limits.flops + (2 * r + 2 * s + block) / limits.exponentials)


def _growth(m: int, widths: list[int]) -> str:
    rows: list[list[str | float | None]] = []
    for columns in widths:
        costs = {size: cost_of(_prepared, size, columns) for size in (m, 10 * m)}
        for size, (seconds, _, megabytes) in costs.items():
            floor, growth = _floor(size, columns), f"{seconds / costs[m].result:.1f}×" if size > m else None
            rows.append([columns, size, seconds, growth, megabytes, floor, f"{seconds / floor:.1f}×"])
    return table(["Columns", "Rows", "Seconds", "Growth", "MB", "Floor, s", "Over the floor"], rows)


def _training(m: int, steps: int) -> str:
    rows: list[list[str | float | None]] = []
    for columns in (5, 32):
        torch.manual_seed(0)
        x, unseen = torch.randn(2, m, columns)
        y, truth = (each[:, :1].sin() + 0.5 * each[:, 1:2] * each[:, 2:3] for each in (x, unseen))
        y += 0.3 * torch.empty_like(y).exponential_()
        start = nn.Sequential(nn.Linear(columns, 32), nn.SiLU(), nn.Linear(32, 1))
        exact, near = map(partial(_trained, start, x, y, steps), (None, RANK))
        with torch.no_grad():
            pairs = (start(unseen), truth), (exact(unseen), truth), (near(unseen), truth)
            rows.append(
                [columns, *(float((a - b).var()) for a, b in (*pairs, (near(unseen), exact(unseen))))]
            )
    return table(["Columns", "Untrained", "Exact", f"Rank {RANK}", "Between the two"], rows)


def _trained(start: nn.Module, x: Tensor, y: Tensor, steps: int, rank: int | None) -> nn.Module:
    model, loss, generator = copy.deepcopy(start), HSICLoss(rank=rank), torch.Generator().manual_seed(0)
    optimiser = torch.optim.Adam(model.parameters(), 0.02, eps=1e-12)
    for _ in range(steps):
        batch = torch.randperm(len(x), generator=generator)[: len(x) // 2]
        optimiser.zero_grad()
        loss(model(x[batch]), y[batch], x[batch]).backward()
        optimiser.step()
    return model
