"""`group_hsic` given the target, beside no penalty and the unconditional one.

The real tables are read from the folder that KERNWERK_DATA names. All losses have their default weight.
"""

from functools import partial

import numpy as np
import torch
from scipy.stats import rankdata

from benchmarks.accuracy.feature_losses import scores_of, spread
from kernwerk import Data, Shape, Split, build
from pages import Page, table
from reproductions.public_data import data_file

LOSSES = {"no penalty": {"weight": 0}, "unconditional": {}, "`given=target`": {"given": "target"}}


def simulated(kind: str, seed: int) -> Data:
    """The target depends on a 0/1 and a continuous attribute. Of 8 inputs, 4 measure it and 2 those."""
    generator = torch.Generator().manual_seed(seed)
    x, noise, attributes = torch.randn(12_000, 12, generator=generator).split([8, 2, 2], 1)
    attributes[:, 0] = attributes[:, 0] > 0
    levels = torch.stack([2 * attributes[:, 0] - 1, attributes[:, 1]], 1)
    latent = noise + 0.6 * levels.sum(1, keepdim=True)
    targets = {"classes": latent[:, 0] > 0, "labels": latent > 0, "numbers": latent[:, :1]}[kind].float()
    columns = targets.reshape(len(x), -1)
    x[:, :4] += 0.5 * columns / columns.std(0).mean() if columns.shape[1] == 1 else 1.4 * columns.repeat(1, 2)
    x[:, 4:6] += 2 * levels
    shape = {
        "classes": Shape((8,), (0, 1), classification=True),
        "labels": Shape((8,), ("a", "b"), multilabel=True),
        "numbers": Shape((8,), ("y",)),
    }[kind]
    rows = Split(x, targets.long() if kind == "classes" else targets, attributes)
    return Data(shape, rows[:2000], source=rows[2000:], cv="rows", continuous_groups=(False, True))


def real_table(name: str, sensitive: list[str], seed: int) -> Data:
    path = str(data_file(f"{name}.csv.gz"))
    settings = {"path": path, "target": "target", "sensitive": sensitive, "holdout": 0.3, "cv": "rows"}
    return build("data", {"_name_": "table", **settings}).load(seed)


def measure(data: Data, settings: dict, seed: int) -> tuple[float, float, float]:
    """Accuracy or R², the equalised-odds gap, and the partial correlation."""
    scores, test = scores_of(data, {"_name_": "group_hsic", **settings}, seed), data.source
    scores = scores[:, 1:] - scores[:, :1] if data.shape.classification else scores.reshape(len(test), -1)
    targets = test.targets.numpy().reshape(scores.shape)
    columns = zip(test.groups.numpy().T, data.continuous_groups, strict=True)
    attributes = [
        rankdata(own)[:, None] / len(own) if is_continuous else 1.0 * (own[:, None] == np.unique(own))
        for own, is_continuous in columns
    ]
    correlation = partial_correlation(scores, targets, np.hstack(attributes))
    if not data.shape.has_probabilities:
        return 1 - np.mean((scores - targets) ** 2) / targets.var(), np.nan, correlation
    decisions, gaps = scores > 0, []
    for members in np.hstack(attributes).T > 0.5:
        for target in np.unique(targets, axis=0):
            rows = (targets == target).all(1)
            if min(np.sum(rows & members), np.sum(rows & ~members)) >= 30:
                gaps.append(
                    np.abs(decisions[rows & members].mean(0) - decisions[rows & ~members].mean(0)).max()
                )
    return np.mean(decisions == targets), max(gaps), correlation


def partial_correlation(scores: np.ndarray, targets: np.ndarray, attributes: np.ndarray) -> float:
    """The root of the share that the attributes explain of what a polynomial in the targets leaves."""
    ranks = rankdata(targets, axis=0) / len(targets) - 0.5
    curves = np.hstack([targets, ranks.prod(1, keepdims=True), *(ranks**power for power in range(4))])
    before, after = (
        np.square(scores - design @ np.linalg.lstsq(design, scores, rcond=None)[0]).sum()
        for design in (curves, np.hstack([curves, attributes]))
    )
    return np.sqrt(1 - after / before)


def run(page: Page, quick: bool) -> None:
    cases = {f"simulated {kind}": partial(simulated, kind) for kind in ("classes", "labels", "numbers")}
    cases["credit, by age"] = partial(real_table, "mixed/credit", ["Age"])
    cases["house prices, by group"] = partial(real_table, "shifts/house_prices", ["group"])
    seeds, rows = range(2 if quick else 3), []
    for name, load in [*cases.items()][:: 4 if quick else 1]:
        sets = [load(seed) for seed in seeds]
        for place, (loss, settings) in enumerate(LOSSES.items()):
            found = np.array([measure(sets[seed], settings, seed) for seed in seeds]).T
            cells = (None if np.isnan(each).any() else spread(each) for each in found)
            rows.append([None if place else name, loss, *cells])
    columns = ["Table", "Penalty", "Accuracy or R²", "Equalised-odds gap", "Partial correlation"]
    page.put("equalised-odds", table(columns, rows))
