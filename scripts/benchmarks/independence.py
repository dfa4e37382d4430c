"""`hsic_test` beside hyppo and causal-learn: time, level and power."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from causallearn.utils.KCI.KCI import KCI_UInd
from causallearn.utils.RCIT.RCIT import RIT
from hyppo.independence import Dcorr, Hsic

from benchmarks.timing import agree, median_seconds, rates
from kernwerk_plugins.hsic import hsic_test
from kernwerk_plugins.kernels import RBF
from pages import Page, table

Pair = tuple[np.ndarray, np.ndarray]
Rows = list[list[str | float | None]]

TESTS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "Kernwerk": lambda x, y: hsic_test(x, y).p_value,
    "causal-learn KCI": lambda x, y: KCI_UInd(approx=True).compute_pvalue(x, y)[0],
    "KCI, median width": lambda x, y: KCI_UInd(approx=True, est_width="median").compute_pvalue(x, y)[0],
    "hyppo Hsic": lambda x, y: Hsic().test(x, y, auto=True)[1],
    "hyppo Dcorr": lambda x, y: Dcorr().test(x, y, auto=True)[1],
    "causal-learn RIT": lambda x, y: RIT().compute_pvalue(x, y)[0],
}
#: Each with its number of columns, and y from x and standard normal noise of the same shape.
CASES: dict[str, tuple[int, Callable[[np.ndarray, np.ndarray], Pair]]] = {
    "independent, normal": (1, lambda x, e: (x, e)),
    "independent, log-normal": (1, lambda x, e: (np.exp(x), np.exp(e))),
    "independent, normal, wide": (5, lambda x, e: (x, e)),
    "y = 0.15x + e": (1, lambda x, e: (x, 0.15 * x + e)),
    "y = 0.15x² + e": (1, lambda x, e: (x, 0.15 * x**2 + e)),
    "y = 0.4 sin 4x + e": (1, lambda x, e: (x, 0.4 * np.sin(4 * x) + e)),
    "y = 0.1x + e": (5, lambda x, e: (x, 0.1 * x + e)),
    "y = (1 + 0.4|x|)e": (5, lambda x, e: (x, (1 + 0.4 * np.abs(x)) * e)),
}


def run(page: Page, quick: bool) -> None:
    np.random.seed(0)  # RIT draws its features from there.
    page.put("independence-time", _times(*((200, [5], 1) if quick else (4000, [1, 5], 3))))
    page.put("independence-power", _rejections(*((50, 2) if quick else (300, 200))))
    page.put("independence-nulls", _nulls(*((300, 600, 9) if quick else (4000, 40_000, 199))))


def _sample(n: int, columns: int, seed: int = 0) -> Pair:
    x, noise = np.random.default_rng(seed).normal(size=(2, n, columns))
    return x, noise


def _times(n: int, widths: list[int], turns: int) -> str:
    rows: Rows = []
    for columns in widths:
        x, y = ((each - each.mean(0)) / each.std(0, ddof=1) for each in _sample(n, columns))
        theirs = KCI_UInd(est_width="manual", kwidthx=2.0, kwidthy=2.0).compute_pvalue(x, y)
        ours = hsic_test(x, y, RBF(2.0), RBF(2.0))
        agree("The statistic", ours.statistic * (n - 1) ** 2, theirs[1], 1e-5)
        hsic_test(x, y)
        for test in TESTS.values():  # hyppo compiles on first use too.
            test(x[:100], y[:100])
        seconds = median_seconds({name: partial(test, x, y) for name, test in TESTS.items()}, 0, turns)
        own, floor = seconds.pop("Kernwerk"), _floor(n, columns)
        peers = [f"{1000 * each:,.0f} ({each / own:.1f}×)" for each in seconds.values()]
        rows.append([columns, 1000 * own, *peers, 1000 * floor, f"{own / floor:.1f}×"])
    return table(["Columns", *TESTS, "Floor", "Over the floor"], rows)


def _floor(n: int, columns: int) -> float:
    """Two medians' distances; then 16 nodes for each value of a single column, or two triangles of tiles."""
    wide, narrow = rates(torch.float64), rates(torch.float32)
    medians = min(n, 1000) ** 2 * 3 * columns / wide.flops
    if columns == 1:
        return medians + n * (2 * 3 * 16**2 / wide.flops + 2 * 16 / wide.exponentials)
    # For each entry of a triangle: two distances, two ladders of powers, twelve sums and eleven products.
    return medians + n**2 / 2 * ((4 * (columns + 1) + 10 + 12 + 22) / narrow.flops + 2 / narrow.exponentials)


def _rejections(n: int, runs: int) -> str:
    rows: Rows = []
    for case, (name, (columns, make)) in enumerate(CASES.items()):
        pairs = [make(*_sample(n, columns, case * runs + seed)) for seed in range(runs)]
        shares = [np.mean([test(*pair) <= 0.05 for pair in pairs]) for test in TESTS.values()]
        rows.append([name.replace("|", "\\|"), columns, *(f"{share:.1%}" for share in shares)])
    return table(["Data", "Columns", *TESTS], rows)


def _nulls(n: int, many: int, permutations: int) -> str:
    nulls: dict[str, dict] = {
        "Gamma, s": {},
        f"{permutations} permutations, s": {"null": "permutation", "permutations": permutations},
        "Shifts, s": {"time_series": True},
    }
    rows: Rows = []
    for size, columns, rank in ((n, 1, None), (n, 5, None), (n, 5, 256), (many, 5, 256)):
        x, y = _sample(size, columns)
        work = {name: partial(hsic_test, x, y[:, :1], rank=rank, **null) for name, null in nulls.items()}
        rows.append([size, columns, rank, *median_seconds(work, 0, 1).values()])
    return table(["Rows", "Columns of x", "Rank", *nulls], rows)
