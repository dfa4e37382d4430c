"""The time of `hsic_test(given=)` beside causal-learn's KCI, which is slow enough to run only once."""

import time
from functools import partial

from benchmarks.conditional_independence import draw, kci, kernwerk
from benchmarks.timing import median_seconds
from pages import Page, table

CASES = ("post-non-linear, 1 column", "post-non-linear, 4 columns", "a random network, 8 columns")


def run(page: Page, quick: bool) -> None:
    rows: list[list[str | float | None]] = []
    for name in CASES:
        sample = draw(name, 300 if quick else 4000, 0)
        own, start = median_seconds({"": partial(kernwerk, *sample)}, 0)[""], time.perf_counter()
        kci(*sample)
        peer = time.perf_counter() - start
        rows.append([name, own, peer, f"{peer / own:.0f}×"])
    page.put("conditional-time", table(["Data", "Kernwerk, s", "KCI, s", "Ratio"], rows))
