"""`hsic_test(given=)` beside causal-learn's KCI: level and power.

The cases named "unseen" had no part in the test's design. In those named "hard", the common cause is large
beside the noise, and no smooth function of one or two directions.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from causallearn.utils.KCI.KCI import KCI_CInd
from scipy.stats import norm, poisson

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import hsic_test
from pages import Page, table

Triple = tuple[np.ndarray, np.ndarray, Any]
#: x, y and z, from a generator and the two sides' standard normal noise.
Case = Callable[[np.random.Generator, np.ndarray, np.ndarray], Triple]
#: y's noise, from x's noise, fresh noise, and a strength.
Link = Callable[[np.ndarray, np.ndarray, float], np.ndarray]

CURVES = (np.sin, np.arctan, np.exp, np.abs, np.sinh)


def post_nonlinear(columns: int, random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = random.uniform(-2, 2, (len(a), columns))
    inner = np.tanh(z @ random.uniform(0.2, 1, columns))
    f, g = (CURVES[k] for k in random.integers(len(CURVES), size=2))
    return f(inner + 0.5 * a), g(inner + 0.5 * b), z


def heteroscedastic(columns: int, random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = random.normal(size=(len(a), columns))
    scale = 0.3 + z[:, 0] ** 2
    return np.cos(z[:, -1]) + scale * a, z[:, -1] + scale * b, z


def network(columns: int, random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = random.normal(size=(len(a), columns))
    hidden = np.maximum(z @ random.normal(size=(columns, 8)) / np.sqrt(columns), 0)
    shared = hidden @ random.normal(size=8)
    return shared / shared.std() + a, shared / shared.std() + b, z


def categories(random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    first, second, amount = (
        random.integers(3, size=len(a)),
        random.integers(4, size=len(a)),
        random.random(len(a)),
    )
    shared = random.normal(size=(3, 4))[first, second] + 2 * np.sqrt(amount) * (first - 1)
    return shared + a, np.exp((shared + b) / 2), pd.DataFrame({"a": amount, "b": first, "c": second})


def heavy_tails(random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = np.c_[random.standard_cauchy(len(a)), random.lognormal(size=len(a))]
    shared = np.cbrt(z[:, 0]) + z[:, 1]
    x_scale, y_scale = np.sqrt(3 / random.chisquare(3, (2, len(a))))
    return shared + x_scale * a, shared + y_scale * b, z


def events(random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = random.normal(size=(len(a), 2))
    return (z[:, 0] ** 2 + a > 2).astype(int), (np.abs(z).sum(1) + b > 2.5).astype(int), z


def skewed(random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = random.exponential(size=(len(a), 3))
    level = 1 + z[:, 0] * np.sqrt(z[:, 1])
    return level * np.exp(a / 2), level + np.exp(b / 2) * (0.5 + z[:, 2]), z


def counts(random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = np.c_[random.integers(18, 80, len(a)), random.normal(size=len(a))]
    rate = np.exp(z[:, 0] / 40 + np.tanh(z[:, 1]) / 2)
    return poisson.ppf(norm.cdf(a), rate), poisson.ppf(norm.cdf(b), 2 * rate), z


def ripples(random: np.random.Generator, a: np.ndarray, b: np.ndarray) -> Triple:
    z = random.uniform(-1, 1, (len(a), 2))
    height = np.cos(6 * np.hypot(*z.T))
    return height + 0.7 * a, np.logaddexp(0, 2 * height + b), z


def hard(
    columns: int,
    cause: Callable[[np.ndarray], np.ndarray],
    random: np.random.Generator,
    a: np.ndarray,
    b: np.ndarray,
) -> Triple:
    z = random.normal(size=(len(a), columns))
    return cause(z.T) + a / 2, cause(z.T) + b / 2, z


def tariff(z: np.ndarray) -> np.ndarray:
    return np.digitize(z[0], [-0.7, 0.2, 1]) * np.where(z[1] > 0.4, 0.4, 1) + np.tanh(z[2])


CASES: dict[str, Case] = {
    "post-non-linear, 1 column": partial(post_nonlinear, 1),
    "post-non-linear, 4 columns": partial(post_nonlinear, 4),
    "heteroscedastic, 2 columns": partial(heteroscedastic, 2),
    "a random network, 3 columns": partial(network, 3),
    "a random network, 8 columns": partial(network, 8),
    "two categories and a number": categories,
    "heavy tails, 2 columns": heavy_tails,
    "0/1 events, 2 columns": events,
    "unseen: skewed products, 3 columns": skewed,
    "unseen: counts, 2 columns": counts,
    "unseen: ripples on a map": ripples,
    "hard: two products, 5 columns": partial(hard, 5, lambda z: z[0] * z[1] + np.sin(2 * z[0] + z[4])),
    "hard: a threefold product, 4 columns": partial(hard, 4, lambda z: z[0] * z[1] * z[2]),
    "hard: a slanted jump, 3 columns": partial(hard, 3, lambda z: 2.0 * (z[0] + z[1] > 0)),
    "hard, unseen: a tariff, 4 columns": partial(hard, 4, tariff),
    "hard: a jump at a circle, 3 columns": partial(
        hard, 3, lambda z: 2.0 * (np.hypot(*z[:2]) > 1.2) + z[2] / 2
    ),
}
LINKS: dict[str, Link] = {
    "Linear": lambda a, e, strength: e + strength * a,
    "Non-linear": lambda a, e, strength: e * np.exp(strength * a / 2) + strength * np.cos(2 * a),
}


def run(page: Page, quick: bool) -> None:
    page.put("conditional-level", _level({100: 2} if quick else {100: 200, 500: 100, 4000: 20}))
    page.put("conditional-power", _power(*((60, 2) if quick else (200, 100))))


def draw(name: str, n: int, seed: int, link: Link = LINKS["Linear"], strength: float = 0.0) -> Triple:
    random = np.random.default_rng([[*CASES].index(name), n, seed])
    a, e = random.normal(size=(2, n))
    return CASES[name](random, a, link(a, e, strength))


def kernwerk(x: np.ndarray, y: np.ndarray, z: Any) -> float:
    """NaN for a refusal."""
    with warnings.catch_warnings(action="ignore", category=KernwerkWarning):
        try:
            return hsic_test(x, y, given=z).p_value
        except KernwerkError:
            return np.nan


def kci(x: np.ndarray, y: np.ndarray, z: Any) -> float:
    z = pd.get_dummies(z, columns=["b", "c"]).to_numpy(float) if isinstance(z, pd.DataFrame) else z
    return KCI_CInd().compute_pvalue(1.0 * x[:, None], 1.0 * y[:, None], z)[0]


def _level(runs: dict[int, int]) -> str:
    rows, refused = [], 0
    for name in CASES:
        found = [np.array([kernwerk(*draw(name, n, seed)) for seed in range(runs[n])]) for n in runs]
        refused += sum(np.isnan(each).sum() for each in found)
        rows.append([name, *(f"{np.mean(each <= 0.05):.1%}" for each in found)])
    text = table(["Data", *(f"{n:,} rows, {count} runs" for n, count in runs.items())], rows)
    return f"{text}\n\nOf these tests, {refused} were refused as series."


def _power(n: int, runs: int) -> str:
    rows = []
    for name in CASES:
        null = np.array([kci(*draw(name, n, seed)) for seed in range(runs)])
        rows.append([name, f"{np.mean(null <= 0.05):.0%}"])
        for link, strength in zip(LINKS.values(), (3 / np.sqrt(n), 5 / np.sqrt(n)), strict=True):
            samples = [draw(name, n, runs + seed, link, strength) for seed in range(runs)]
            own, peer = (np.array([test(*sample) for sample in samples]) for test in (kernwerk, kci))
            fair = np.mean(peer <= min(np.quantile(null, 0.05), 0.05))
            rows[-1] += [f"{np.mean(own <= 0.05):.0%}", f"{np.mean(peer <= 0.05):.0%} ({fair:.0%})"]
    columns = [f"{link}: {test}" for link in LINKS for test in ("Kernwerk", "KCI")]
    return table(["Data", "No link: KCI", *columns], rows)
