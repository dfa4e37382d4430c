"""How often `hsic_test` rejects independent data that is hard for an approximate null."""

import warnings
from collections.abc import Callable

import numpy as np

from kernwerk import KernwerkWarning
from kernwerk_plugins.hsic import hsic_test
from pages import Page, table

Draw = Callable[[np.random.Generator, int], np.ndarray]


def normal(columns: int) -> Draw:
    return lambda random, n: random.normal(size=(n, columns))


def cauchy(columns: int) -> Draw:
    return lambda random, n: random.standard_cauchy((n, columns))


def events(share: float) -> Draw:
    return lambda random, n: 1.0 * (random.random((n, 1)) < share)


def sparse(columns: int, share: float) -> Draw:
    return lambda random, n: random.normal(size=(n, columns)) * (random.random((n, columns)) < share)


#: Each with its rows, rank, and how x and y are drawn.
CASES: list[tuple[str, int, int | None, Draw, Draw]] = [
    ("normal", 10, None, normal(1), normal(1)),
    ("5 normal columns", 200, None, normal(5), normal(5)),
    ("10 Cauchy columns", 100, None, cauchy(10), cauchy(10)),
    ("10 Cauchy columns", 400, None, cauchy(10), cauchy(10)),
    ("10 Cauchy columns", 100, 16, cauchy(10), cauchy(10)),
    ("3 columns, 97% zeros", 100, None, sparse(3, 0.03), sparse(3, 0.03)),
    ("2% events, and normal", 100, None, events(0.02), normal(1)),
    ("50% events", 80, None, events(0.5), events(0.5)),
    ("0.5% events", 3000, 8, events(0.005), events(0.005)),
]


def run(page: Page, quick: bool) -> None:
    runs = 5 if quick else 1000
    rows: list[list[str | float | None]] = []
    for case, (name, n, rank, x, y) in enumerate(CASES):
        random = np.random.default_rng(case)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernwerkWarning)  # Rare events make a kernel nearly constant.
            results = [hsic_test(x(random, n), y(random, n), rank=rank) for _ in range(runs)]
        shares = [np.mean([each.p_value <= level for each in results]) for level in (0.05, 0.01)]
        permuted = np.mean([each.null == "permutation" for each in results])
        rows.append([name, n, rank, *(f"{share:.1%}" for share in shares), f"{permuted:.0%}"])
    page.put("independence-level", table(["x and y", "Rows", "Rank", "At 5%", "At 1%", "Permuted"], rows))
