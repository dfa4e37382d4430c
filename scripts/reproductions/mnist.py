"""Greenfeld and Shalit's Figure 3: networks that see upright digits, and are tested on rotated ones."""

from itertools import product
from pathlib import Path

import pandas as pd

from kernwerk.report import Intervals
from pages import Page, table
from reproductions.spread import with_spread
from reproductions.sweeps import sweep

#: Seeds for each network and loss. The paper has 20.
REPEATS = 1

_LOSSES = {"cross_entropy": "Cross-entropy", "hsic": "HSIC", "mse": "Squared error"}
_SPLITS = {"source/accuracy": "upright", "target/accuracy": "rotated"}
# Each network's folder, and its overrides.
_NETWORKS = {
    **{
        f"MLP {depth}×{width}": (f"mlp-{depth}x{width}", f"model=mlp model.depth={depth} model.width={width}")
        for depth, width in product([2, 4], [256, 524, 1024])
    },
    "CNN": ("cnn", "model=cnn"),
}
_QUICK = {"MLP 2×64": ("mlp-2x64", "model=mlp model.width=64 data.n=2000 trainer.max_epochs=3")}


def run(page: Page, folder: Path, quick: bool) -> pd.DataFrame:
    scores = _measure(folder, quick)
    wide = scores.unstack("loss")
    networks = {name: wide.loc[name] for name in scores.index.unique("network")}
    columns = [*product(_SPLITS, _LOSSES)]
    rows = [[name, *(with_spread(each[c], 1) for c in columns)] for name, each in networks.items()]
    names = [f"{_LOSSES[loss]}: {_SPLITS[split]}" for split, loss in columns]
    page.put("mnist-table", table(["Network", *names], rows))
    gains = {}
    for (name, each), loss in product([*networks.items(), ("All", wide)], ["hsic", "mse"]):
        gain = each["target/accuracy", loss] - each["target/accuracy", "cross_entropy"]
        gains[f"{name}: {_LOSSES[loss]}"] = (gain.mean(), gain.min(), gain.max())
    figure = Intervals("Gain on rotated digits", "points of accuracy above cross-entropy", gains)
    page.put("mnist-figure", page.figure("mnist", figure))
    return scores


def _measure(folder: Path, quick: bool) -> pd.DataFrame:
    """Accuracies in percent, by network, seed and loss."""
    repeats = 1 if quick else REPEATS
    shared = ["experiment=rotated_mnist", f"seed=range({repeats})", f"loss={','.join(_LOSSES)}"]
    scores = {}
    for network, (name, overrides) in (_QUICK if quick else _NETWORKS).items():
        jobs = sweep(folder / name, *shared, *overrides.split()).query(f"seed < {repeats}")
        scores[network] = 100 * jobs.set_index(["seed", "loss"])[[*_SPLITS]]
    return pd.concat(scores, names=["network"])
