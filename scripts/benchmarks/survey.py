"""Every feature, small and large, through Python and the command line, beside a peer or a plain baseline."""

import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from copy import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.spatial.distance import pdist, squareform
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.granger import simulate
from benchmarks.timing import median_seconds
from kernwerk import load, read_table
from kernwerk_plugins.granger import granger
from kernwerk_plugins.hsic import cka, hsic_test
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor, VectorFieldRegressor
from pages import Page, table

_LEVELS = [0.1, 0.5, 0.9]
_PLAIN_SCRIPTS = Path(__file__).with_name("plain_scripts.py")


class Race(NamedTuple):
    work: str
    peer: str
    ours: Callable[[], object]
    theirs: Callable[[], object]


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    rows, kinds = [], [statistics, estimators, predictions, graphs, files, commands]
    with TemporaryDirectory() as folder, chdir(folder):
        for race in (race for kind in kinds[: 1 if quick else None] for race in kind(quick)):
            work = {"ours": race.ours, "theirs": race.theirs}
            ours, theirs = median_seconds(work, 0, least=1 if quick else 3).values()
            rows.append([race.work, race.peer, ours, theirs, f"{theirs / ours:.2g}×"])
            print(*rows[-1], flush=True)
    page.put("survey", table(["Work", "Beside", "Kernwerk, s", "Peer, s", "Speed"], rows))


def sample(rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(rows)
    x = random.normal(size=(rows, 12))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + np.abs(x[:, 3]) * random.normal(0, 0.5, rows)
    return pd.DataFrame(x.round(4)).add_prefix("x"), y.round(4)


def statistics(quick: bool) -> Iterator[Race]:
    from causallearn.utils.KCI.KCI import KCI_UInd

    for rows in (200,) if quick else (200, 3000):
        x, y = sample(rows)
        ours, theirs = partial(hsic_test, x, y), partial(dense_test_moments, x.to_numpy(), y[:, None])
        yield Race(f"`hsic_test`, {rows:,} rows", "one dense test in NumPy", ours, theirs)
        theirs = partial(KCI_UInd().compute_pvalue, x.to_numpy(), y[:, None])
        yield Race(f"`hsic_test`, {rows:,} rows", "causal-learn's KCI", ours, theirs)
    for rows in (128,) if quick else (128, 8000):
        a, b = torch.randn(2, rows, 512)
        yield Race(
            f"`cka`, {rows:,} × 512", "its linear formula", partial(cka, a, b), partial(plain_cka, a, b)
        )


def dense_test_moments(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The statistic and its variance under the null, with one median bandwidth for each side."""
    product = 1.0
    for side in (x, y):
        squares = pdist(side, "sqeuclidean")
        gram = np.exp(-squareform(squares / np.median(squares)))
        product = product * (gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean())
    return np.mean(product), np.square(product).mean()


def plain_cka(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a, b = a - a.mean(0), b - b.mean(0)
    if len(a) < a.shape[1]:
        return torch.cosine_similarity((a @ a.T).flatten(), (b @ b.T).flatten(), 0)
    return (a.T @ b).square().sum() / ((a.T @ a).norm() * (b.T @ b).norm())


def estimators(quick: bool) -> Iterator[Race]:
    for rows in (300, 3000, 30_000):
        x, y = sample(rows)
        for name, ours, trees, target in (
            ("regressor", MatrixKernelRegressor(), ExtraTreesRegressor(n_jobs=-1), y),
            ("classifier", MatrixKernelClassifier(), ExtraTreesClassifier(n_jobs=-1), y > 0),
        ):
            fits = (partial(each.fit, x, target) for each in (ours, trees))
            yield Race(f"{name}'s `fit`, {rows:,} rows", "extra trees", *fits)
    for rows in (100, 1000):
        random = np.random.default_rng(0)
        x = random.uniform(-3, 3, (rows, 2))
        y = np.c_[-x[:, 1], x[:, 0]] * np.exp(-(x**2).sum(1, keepdims=True) / 2) + random.normal(
            0, 0.05, x.shape
        )
        # On targets in their own small units, the process would take everything for noise.
        process = GaussianProcessRegressor(RBF() + WhiteKernel(), normalize_y=True)
        fits = VectorFieldRegressor().fit, process.fit
        yield Race(f"a vector field, {rows:,} rows", "a Gaussian process", *(partial(f, x, y) for f in fits))


def predictions(quick: bool) -> Iterator[Race]:
    from quantile_forest import RandomForestQuantileRegressor

    x, y = sample(3000)
    kernel, trees = MatrixKernelRegressor().fit(x, y), ExtraTreesRegressor().fit(x, y)
    forest = RandomForestQuantileRegressor().fit(x, y)
    x.assign(y=y).to_csv("train.csv", index=False)
    kernwerk("train data=table data.path=train.csv data.target=y model=mlp trainer.max_epochs=2 out=mlp")
    network = load("mlp")
    widths = [len(each.weight) for each in network.model.modules() if isinstance(each, torch.nn.Linear)]
    pipeline = make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=widths[:-1], max_iter=2))
    pipeline.fit(x, y)
    for count in (1, 30_000):
        new, size = sample(count)[0], "one row" if count == 1 else f"{count:,} rows"
        quantiles = partial(forest.predict, quantiles=_LEVELS)
        for work, peer, ours, theirs in (
            ("regressor's `predict`", "extra trees", kernel.predict, trees.predict),
            ("its intervals", "a quantile forest", kernel.predict_interval, quantiles),
            ("its quantiles", "a quantile forest", lambda x: kernel.predict_quantiles(x, _LEVELS), quantiles),
            ("a run's MLP, `predict`", "scikit-learn's MLP", network.predict, pipeline.predict),
            ("its intervals", "a quantile forest", network.predict_interval, quantiles),
        ):
            yield Race(f"{work}, {size}", peer, partial(ours, new), partial(theirs, new))
    for count in (20, 1000):
        new, target = sample(count)
        process = GaussianProcessRegressor(RBF() + WhiteKernel())
        theirs = partial(process.fit, new, target - pipeline.predict(new))
        # A copy, or each repeat would build on the corrections of all earlier ones.
        ours = partial(lambda *rows: copy(network).adapt(*rows), new, target)
        yield Race(f"`adapt`, {count:,} rows", "a Gaussian process", ours, theirs)


def graphs(quick: bool) -> Iterator[Race]:
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    def linear_pcmci(x: np.ndarray) -> None:
        PCMCI(DataFrame(x), ParCorr()).run_pcmci(tau_min=1, tau_max=3)

    for nodes, rows in ((4, 100), (30, 2000)):
        x = simulate(nodes, rows)
        yield Race(
            f"`granger`, {nodes} × {rows:,}", "linear PCMCI", partial(granger, x), partial(linear_pcmci, x)
        )


def files(quick: bool) -> Iterator[Race]:
    for rows in (1000, 300_000):
        sample(rows)[0].to_csv(path := f"{rows}.csv", index=False)
        reads = partial(read_table, path), partial(pd.read_csv, path)
        yield Race(f"`read_table`, {rows:,} rows", "`pandas.read_csv`", *reads)
    x, y = sample(300_000)
    x.iloc[:, :3].assign(
        name=[f"customer {number}" for number in range(len(x))],
        city=np.array(["Ulm", "New York", "Rio de Janeiro"])[x["x3"].rank().astype(int) % 3],
        at=pd.date_range("2024", periods=len(x), freq="61s"),
        amount=np.where(y > -2, y, np.nan),
    ).to_csv("mixed.csv", index=False)
    reads = partial(read_table, "mixed.csv"), partial(pd.read_csv, "mixed.csv", parse_dates=["at"])
    yield Race("`read_table`, 300,000 rows with text and dates", "pandas, told the dates", *reads)


def commands(quick: bool) -> Iterator[Race]:
    """Each in a new process. `predictions` and `files` have left a run and the tables."""
    pixels = np.random.default_rng(0).integers(0, 256, (600, 64, 64, 3), np.uint8)
    for index, image in enumerate(pixels):
        Path(f"images/{index % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"images/{index % 3}/{index}.jpg")
    pd.DataFrame(simulate(8, 500)).add_prefix("x").to_csv("series.csv", index=False)
    images = "data=image_folder data.path=images data.size=64 model=torchvision model.name=resnet18"
    images += " model.weights=null"
    training = "trainer.max_epochs=2 solver.batch_size=32 overwrite=true out=run"
    for work, words, peer, script in (
        ("`--help`", "--help", "a Hydra app", "helps"),
        ("a mistyped key", "solver.lrr=1", "a Hydra app", "helps"),
        (
            "`train`, 3,000 rows",
            f"train data=table data.path=train.csv data.target=y model=mlp loss=mse {training}",
            "a Lightning script",
            "trains_table",
        ),
        (
            "`train`, 600 images",
            f"train {images} loss=cross_entropy {training}",
            "a Lightning script",
            "trains_images",
        ),
        (
            "`predict`, 1,000 rows",
            "predict run=mlp data.path=1000.csv",
            "a PyTorch script",
            "predicts 1000.csv",
        ),
        (
            "`predict`, 300,000 rows",
            "predict run=mlp data.path=300000.csv",
            "a PyTorch script",
            "predicts 300000.csv",
        ),
        ("`granger`, 8 × 500", "granger data.path=series.csv", "linear PCMCI, with its plot", "finds_graph"),
    ):
        plain = [sys.executable, _PLAIN_SCRIPTS, *script.split()]
        ours = partial(kernwerk, words, code=int("lrr" in words))
        yield Race(
            f"command: {work}", peer, ours, partial(subprocess.run, plain, capture_output=True, check=True)
        )


def kernwerk(words: str, code: int = 0) -> None:
    finished = subprocess.run(
        [sys.executable, "-m", "kernwerk", *words.split()], capture_output=True, text=True
    )
    if finished.returncode != code:
        raise SystemExit(finished.stderr)
