"""False edges of `granger` with its defaults."""

import multiprocessing
import warnings
from itertools import permutations

import numpy as np
import torch
from scipy.signal import lfilter
from scipy.stats import false_discovery_control

from kernwerk import KernwerkWarning
from kernwerk_plugins.granger import granger
from pages import Page, table

VARIANTS = {
    "plain": "plain",
    "heavy tails": "Student-t(4) noise",
    "changing noise": "noise that follows the last value",
    "offsets": "an offset for each trial and channel",
    "shared bump": "a shared bump, two steps later at each node",
    "no edges": "independent AR(0.9), no edges",
}
GROUPS = {node: [2 * index, 2 * index + 1] for index, node in enumerate("ABCD")}
PAIRS = list(permutations(GROUPS, 2))


def simulate(variant: str, seed: int, trials: int = 10, steps: int = 50) -> np.ndarray:
    """Four nodes of two channels. A drives B linearly, and B drives C by its square."""
    random, burn_in = np.random.default_rng([seed, [*VARIANTS].index(variant)]), 50
    shape = (trials, burn_in + steps, 8)
    noise = random.standard_t(4, shape) if variant == "heavy tails" else random.normal(size=shape)
    if variant == "no edges":
        return lfilter([1], [1, -0.9], noise, axis=1)[:, burn_in:]
    x = np.zeros(shape)
    for t in range(1, shape[1]):
        last = x[:, t - 1]
        x[:, t] = 0.4 * last + noise[:, t] * (
            np.sqrt(0.5 + 0.3 * last**2) if variant == "changing noise" else 1
        )
        x[:, t, 2:4] += 0.5 * last[:, 0:2]
        x[:, t, 4:6] += 0.4 * (last[:, 2:4] ** 2 - 1.6)
    x = x[:, burn_in:]
    if variant == "offsets":
        x = x + random.normal(size=(trials, 1, 8))
    if variant == "shared bump":
        x = x + 2 * np.exp(-((np.arange(steps)[:, None] - 20 - 2 * (np.arange(8) // 2)) ** 2) / 18)
    return x


def statsmodels_edges(x: np.ndarray) -> set[tuple[str, str]]:
    """The F-test of a VAR(1) on rows that stay within their trial."""
    import statsmodels.api as sm
    from statsmodels.multivariate.multivariate_ols import MultivariateLS

    past, now = sm.add_constant(x[:, :-1].reshape(-1, 8), prepend=False), x[:, 1:].reshape(-1, 8)
    hypotheses = [(f"{a}{b}", np.eye(9)[GROUPS[a]], np.eye(8)[:, GROUPS[b]]) for a, b in PAIRS]
    tests = MultivariateLS(now, past).fit().mv_test(hypotheses).results
    return selected([float(tests[a + b]["stat"].loc["Wilks' lambda", "Pr > F"]) for a, b in PAIRS])


def tigramite_edges(x: np.ndarray) -> set[tuple[str, str]]:
    """PCMCI with partial correlation on the channels; a pair of nodes gets its best of four, corrected."""
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    pcmci = PCMCI(DataFrame(x, analysis_mode="multiple"), ParCorr())
    p_values = pcmci.run_pcmci(tau_min=1, tau_max=1, pc_alpha=0.05)["p_matrix"][:, :, 1]
    return selected([min(1, 4 * p_values[np.ix_(GROUPS[a], GROUPS[b])].min()) for a, b in PAIRS])


def kernwerk_edges(x: np.ndarray) -> set[tuple[str, str]]:
    edges = granger(x, groups=GROUPS).edges
    return set(edges.loc[edges["selected"], ["cause", "effect"]].itertuples(index=False, name=None))


def selected(p_values: list[float]) -> set[tuple[str, str]]:
    return {pair for pair, q in zip(PAIRS, false_discovery_control(p_values), strict=True) if q <= 0.05}


METHODS = {"Kernwerk": kernwerk_edges, "statsmodels": statsmodels_edges, "tigramite": tigramite_edges}


def one_run(variant: str, seed: int) -> list[tuple[float, bool, bool]]:
    """For each method: the share of false edges, and whether it found A → B and B → C."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    x, true = simulate(variant, seed), set() if variant == "no edges" else {("A", "B"), ("B", "C")}
    graphs = (method(x) for method in METHODS.values())
    return [
        (len(found - true) / max(len(found), 1), ("A", "B") in found, ("B", "C") in found) for found in graphs
    ]


def false_edges(runs: int) -> str:
    rows, linear = [], []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for variant, name in VARIANTS.items():
            rates, first, second = np.mean(
                pool.starmap(one_run, [(variant, seed) for seed in range(runs)]), 0
            ).T
            has_edges = variant != "no edges"
            rows.append([name, *(f"{rate:.3f}" for rate in rates), *(f"{s:.0%}" * has_edges for s in second)])
            linear += [*first] * has_edges
    columns = [
        "Variant",
        "False discovery rate: Kernwerk",
        *[*METHODS][1:],
        "B → C found: Kernwerk",
        *[*METHODS][1:],
    ]
    return f"{table(columns, rows)}\n\nAt worst, a method finds A → B in {min(linear):.0%} of the runs."


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore", KernwerkWarning)
    runs = 2 if quick else 200
    page.put("granger-false-edges", false_edges(runs))
