"""How often `hsic_test` rejects on data that is hard for an approximate null, and on ordered rows."""

import warnings
from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import hsic_test
from kernwerk_plugins.kernels import RBF
from pages import Page, table

Draw = Callable[[np.random.Generator, int], np.ndarray]
Pair = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]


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


def ar(phi: float, columns: int = 1, lag: int = 1) -> Draw:
    weights = [1, *[0] * (lag - 1), -phi]
    return lambda random, n: lfilter([1], weights, random.normal(size=(n + 200, columns)), axis=0)[200:]


def walk(random: np.random.Generator, n: int) -> np.ndarray:
    return random.normal(size=(n, 1)).cumsum(0)


def trend(random: np.random.Generator, n: int) -> np.ndarray:
    return np.linspace(0, 3, n)[:, None] + random.normal(size=(n, 1))


def prices(random: np.random.Generator, n: int) -> np.ndarray:
    return np.exp(random.normal(0.01, 0.05, (n, 1)).cumsum(0))


def volatile(random: np.random.Generator, n: int) -> np.ndarray:
    return np.exp(0.3 * ar(0.95)(random, n)) * random.normal(size=(n, 1))


def clusters(random: np.random.Generator, n: int) -> np.ndarray:
    return random.normal(size=(n // 10, 1)).repeat(10, 0) + random.normal(size=(n, 1))


def apart(x: Draw, y: Draw | None = None) -> Pair:
    return lambda random, n: (x(random, n), (y or x)(random, n))


def linked(x: Draw, signal: Callable[[np.ndarray], np.ndarray], noise: Draw) -> Pair:
    return lambda random, n: (own := x(random, n), signal(own[:, :1]) + noise(random, n))


def in_order(random: np.random.Generator, n: int) -> np.ndarray:
    return np.sort(random.normal(size=(n, 1)), 0)


def wild_cell(random: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = linked(normal(3), lambda x: 0.4 * x, normal(1))(random, n)
    x[random.integers(n), 0] = 9999
    return x, y


def uneven_clusters(random: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    means, noise = random.normal(size=(2, 2, n))
    x, y = means[:, (random.random(n) < 0.1).cumsum() - 1] + 0.7 * noise
    return x, y


def arms(random: np.random.Generator, n: int) -> np.ndarray:
    return random.integers(2, size=(n // 10, 1)).repeat(10, 0)


def group_effects(random: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    codes = random.integers(20, size=n)
    return codes, 0.4 * random.normal(size=20)[codes] + random.normal(size=n)


#: Each with its rows, and how a pair is drawn.
INDEPENDENT: list[tuple[str, int, Pair]] = [
    ("AR(0.9)", 50, apart(ar(0.9))),
    ("AR(0.9)", 200, apart(ar(0.9))),
    ("AR(0.5)", 50, apart(ar(0.5))),
    ("AR(0.3)", 200, apart(ar(0.3))),
    ("AR(−0.7)", 200, apart(ar(-0.7))),
    ("AR(0.95) and AR(0.2)", 200, apart(ar(0.95), ar(0.2))),
    ("5 columns of AR(0.5)", 200, apart(ar(0.5, 5))),
    ("AR(0.8) at lag 12", 200, apart(ar(0.8, lag=12))),
    ("persistent volatility", 200, apart(volatile)),
    ("clusters of 10 rows", 200, apart(clusters)),
    ("random walks", 200, apart(walk)),
    ("walks under noise", 200, apart(lambda random, n: walk(random, n) + 3 * normal(1)(random, n))),
    ("growing prices", 200, apart(prices)),
    ("trends under noise", 200, apart(trend)),
    ("tighter clusters of uneven size", 200, uneven_clusters),
    ("two arms of clusters, and clusters", 200, apart(arms, clusters)),
    ("steady growth", 40, apart(lambda random, n: np.exp(random.normal(0.02, 0.008, (n, 1)).cumsum(0)))),
    ("running totals", 40, apart(lambda random, n: random.exponential(size=(n, 1)).cumsum(0))),
    ("random walks", 15, apart(walk)),
]
DEPENDENT: list[tuple[str, int, Pair]] = [
    ("y = 0.15x + e", 300, linked(normal(1), lambda x: 0.15 * x, normal(1))),
    ("y = 0.4 sin 4x + e", 300, linked(normal(1), lambda x: 0.4 * np.sin(4 * x), normal(1))),
    ("y = 0.2x₁ + e, 5 columns", 300, linked(normal(5), lambda x: 0.2 * x, normal(1))),
    ("y = 0.3x² + e, sorted by x", 300, linked(in_order, lambda x: 0.3 * x**2, normal(1))),
    ("y = 0.3 tanh x₁ + e, 3 Cauchy columns", 300, linked(cauchy(3), lambda x: 0.3 * np.tanh(x), normal(1))),
    ("y = 0.4x₁ + e, 3 columns, one cell of 9999", 300, wild_cell),
    ("20 integer codes with effects of 0.4e", 300, group_effects),
    ("y = 0.5x + AR(0.9), x is AR(0.9)", 300, linked(ar(0.9), lambda x: 0.5 * x, ar(0.9))),
    ("y = 0.2x + a walk, x is a walk", 300, linked(walk, lambda x: 0.2 * x, walk)),
    ("y = 0.5x + e, both in clusters of 10", 300, linked(clusters, lambda x: 0.5 * x, clusters)),
]


def control(x: np.ndarray, y: np.ndarray) -> float:
    """The textbook test: standardised columns, the median bandwidths and independent rows."""
    x, y = ((each - each.mean(0)) / each.std(0) for each in (x, y))
    return hsic_test(x, y, RBF(), RBF(), null="gamma").p_value


def choices(cases: list[tuple[str, int, Pair]], runs: int) -> str:
    rows: list[list[str | float | None]] = []
    for case, (name, n, pair) in enumerate(cases):
        random, outcomes = np.random.default_rng([1, case]), []
        for _ in range(runs):
            x, y = pair(random, n)
            try:
                found, is_refused = hsic_test(x, y, permutations=199), False
            except KernwerkError:
                found, is_refused = hsic_test(x, y, time_series=True), True
            p_values = found.p_value, hsic_test(x, y, null="gamma").p_value, control(x, y)
            rejected = [p_value <= 0.05 for p_value in p_values]
            chosen = [found.null == "shift", found.differences > 0, found.clusters > 0]
            outcomes.append([*rejected, *chosen, is_refused])
        rows.append([name, n, *(f"{share:.1%}" for share in np.mean(outcomes, 0))])
    tests = ["Default", '`null="gamma"`', "Textbook"]
    return table(["x and y", "Rows", *tests, "Shifted", "Differenced", "Clustered", "Refused"], rows)


def levels(runs: int) -> str:
    rows: list[list[str | float | None]] = []
    for case, (name, n, rank, x, y) in enumerate(CASES):
        random = np.random.default_rng(case)
        results = [hsic_test(x(random, n), y(random, n), rank=rank) for _ in range(runs)]
        shares = [np.mean([each.p_value <= level for each in results]) for level in (0.05, 0.01)]
        permuted = np.mean([each.null == "permutation" for each in results])
        rows.append([name, n, rank, *(f"{share:.1%}" for share in shares), f"{permuted:.0%}"])
    return table(["x and y", "Rows", "Rank", "At 5%", "At 1%", "Permuted"], rows)


def run(page: Page, quick: bool) -> None:
    runs = 5 if quick else 1000
    # Rare events make a kernel nearly constant, and the controls force a null that does not suit the data.
    warnings.simplefilter("ignore", KernwerkWarning)
    page.put("independence-series", choices(INDEPENDENT, runs))
    page.put("independence-choices", choices(DEPENDENT, runs // 2))
    page.put("independence-level", levels(runs))
