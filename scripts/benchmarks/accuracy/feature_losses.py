"""The losses on learned features beside their controls.

The real tables are read from shifts/ in the folder that KERNWERK_DATA names. Each has the columns `target`
and `group`. Every setting is reported, so none is chosen on the rows that measure it.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np
import torch
from scipy.stats import ks_2samp, spearmanr

from kernwerk import Data, Shape, Split, build, fit
from pages import Page, table
from reproductions.public_data import data_file

MODEL = {"_name_": "mlp", "width": 64}
# The last epoch's model, so that every loss has had the same steps.
SOLVER = {"_name_": "gradient", "patience": None}
WEIGHTS = (0, 30, 100, 300)
TABLES = ("salaries", "house_prices", "computer_prices")


def simulated(count: int, seed: int) -> Data:
    """Two classes, from a signal, the group's level and noise. Two of 8 inputs are proxies of the group."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.randint(count, (12_000,), generator=generator)
    x, noise = torch.randn(len(groups), 9, generator=generator).split([8, 1], 1)
    angle = 2 * torch.pi * groups / count
    x[:, 2:4] += 1.5 * torch.stack([angle.cos(), angle.sin()], 1)
    score = x[:, 0] + x[:, 1].abs() - 0.8 + 0.7 * angle.cos() + 0.5 * noise[:, 0]
    rows = Split(x, (score > 0).long(), groups)
    return Data(Shape((8,), (0, 1), classification=True), rows[:2000], source=rows[2000:])


def real_table(name: str, seed: int) -> tuple[Shape, Split]:
    """The shape and all rows. The group is not among the inputs."""
    path = str(data_file(f"shifts/{name}.csv.gz"))
    settings = {"_name_": "table", "path": path, "target": "target", "group": "group", "holdout": 0}
    data = build("data", settings).load(seed)
    return data.shape, data.train


def random_split(name: str, seed: int) -> Data:
    shape, rows = real_table(name, seed)
    train, test = rows.hold_out(0.3, 1000 + seed)
    return Data(shape, train, source=test)


def group_held_out(name: str, seed: int) -> Data:
    """The seed also says which group is held out."""
    shape, rows = real_table(name, seed)
    held_out = rows.groups == seed % len(rows.groups.unique())
    return Data(shape, rows[~held_out], source=rows[held_out])


def scores_of(data: Data, loss: object, seed: int) -> np.ndarray:
    return np.asarray(fit(data, MODEL, loss, SOLVER, seed=seed).scores(data.source.inputs.numpy()))


def quality_and_gap(data: Data, weight: float, seed: int) -> tuple[float, float]:
    """Accuracy or R², and the largest Kolmogorov-Smirnov distance between two groups' predictions."""
    scores, test = scores_of(data, {"_name_": "group_hsic", "weight": weight}, seed), data.source
    targets, groups = test.targets.numpy(), test.groups.numpy()
    if data.shape.classification:
        quality, scores = np.mean(scores.argmax(1) == targets), scores[:, 1] - scores[:, 0]
    else:
        quality = 1 - np.mean((scores - targets) ** 2) / targets.var()
    parts = [scores[groups == group].ravel() for group in np.unique(groups)]
    return quality, max(ks_2samp(a, b, method="asymp").statistic for a, b in combinations(parts, 2))


def spread(values: np.ndarray) -> str:
    return f"{values.mean():.3f} ± {values.std(ddof=1):.3f}"


def fairness(tables: tuple[str, ...], seeds: range) -> str:
    cases: dict[str, Callable[[int], Data]] = {
        f"simulated, {n} groups": partial(simulated, n) for n in (2, 4)
    }
    cases |= {name.replace("_", " "): partial(random_split, name) for name in tables}
    rows = []
    for name, load in cases.items():
        sets = [load(seed) for seed in seeds]
        found = np.array([[quality_and_gap(sets[seed], w, seed) for seed in seeds] for w in WEIGHTS])
        rows.append([name, "accuracy" if sets[0].shape.classification else "R²", *map(spread, found[..., 0])])
        rows.append(["", "gap", *map(spread, found[..., 1])])
    return table(["Table", "Metric", *(f"Weight {weight}" for weight in WEIGHTS)], rows)


def with_attribute(seed: int) -> Data:
    """A target that rises with a continuous attribute, of which two of the 8 inputs are proxies."""
    generator = torch.Generator().manual_seed(seed)
    x, noise, attribute = torch.randn(6000, 10, generator=generator).split([8, 1, 1], 1)
    x[:, 2:4] += 1.5 * attribute
    y = x[:, :1] + x[:, 1:2].abs() + attribute + 0.5 * noise
    rows = Split(x, y, attribute[:, 0].argsort().argsort())
    return Data(Shape((8,), ("y",)), rows[:1000], source=rows[1000:], cv="rows", continuous_groups=True)


def continuous(seeds: range) -> str:
    losses: dict[str, dict[str, object]] = {
        "`weight=0`": {"weight": 0},
        "`attribute=categorical`": {"attribute": "categorical"},
        "the defaults": {},
    }
    rows = []
    for name, settings in losses.items():
        found = []
        for seed in seeds:
            test = (data := with_attribute(seed)).source
            scores = scores_of(data, {"_name_": "group_hsic", **settings}, seed).ravel()
            error = np.mean((scores - (targets := test.targets.numpy().ravel())) ** 2)
            found.append([1 - error / targets.var(), abs(spearmanr(scores, test.groups).statistic)])
        rows.append([name, *map(spread, np.array(found).T)])
    return table(["`group_hsic` with", "R²", "Rank correlation with the attribute"], rows)


def shift(tables: tuple[str, ...], seeds: range) -> str:
    losses, rows = ("hsic", "feature_hsic", "group_hsic"), []
    for name in tables:
        errors = []
        for seed in seeds:
            data = group_held_out(name, seed)
            targets = data.source.targets.numpy()
            errors.append(
                [np.mean((scores_of(data, loss, seed) - targets) ** 2) for loss in ("mse", *losses)]
            )
        control, *others = np.array(errors).T
        rows.append([name.replace("_", " "), *(spread(own / control) for own in others)])
    return table(["Table", *(f"`{loss}`" for loss in losses)], rows)


def run(page: Page, quick: bool) -> None:
    tables, seeds = (TABLES[:1], range(2)) if quick else (TABLES, range(3))
    page.put("feature-shift", shift(tables, seeds))
    page.put("feature-continuous", continuous(seeds))
    if not quick:
        page.put("feature-fairness", fairness(tables, seeds))
