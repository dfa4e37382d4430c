"""The slides' Table 1 and Figure 1: nine stocks' weekly returns, each predicted from the week before."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernwerk import Data
from kernwerk.report import HeatMap
from kernwerk_plugins.datasets import Stocks
from pages import Page, table
from reproductions import stocks_methods as methods
from reproductions.kept import folder_for, kept
from reproductions.public_data import data_file
from reproductions.stocks_methods import LEARNED, Fits

# Test MSE × 1000 for each stock, and then the average.
SLIDES = {
    "OLS": [0.98, 0.39, 1.68, 2.15, 0.58, 0.98, 0.65, 0.62, 1.93, 1.11],
    "lasso": [0.42, 0.31, 0.71, 0.77, 0.45, 0.79, 0.66, 0.49, 1.88, 0.72],
    "MRCE": [0.41, 0.31, 0.71, 0.77, 0.45, 0.79, 0.62, 0.49, 1.88, 0.71],
    "FES": [0.40, 0.29, 0.62, 0.69, 0.41, 0.79, 0.59, 0.51, 1.74, 0.67],
    "IKL": [0.43, 0.32, 0.62, 0.56, 0.41, 0.81, 0.66, 0.47, 1.94, 0.69],
    "OKL": [0.43, 0.31, 0.59, 0.48, 0.40, 0.80, 0.62, 0.50, 1.87, 0.67],
    "IOKL": [0.44, 0.29, 0.47, 0.36, 0.37, 0.76, 0.58, 0.42, 1.79, 0.61],
}
SLIDES_OUTPUT_KERNEL = np.array(
    [
        [0.26, 0.11, 0.60, 0.76, 0.26, 0.17, 0.25, 0.22, 0.27],
        [0.11, 0.27, 0.19, 0.24, 0.23, 0.31, 0.16, 0.17, 0.31],
        [0.60, 0.19, 2.22, 2.67, 0.82, 0.35, 0.79, 0.68, 0.76],
        [0.76, 0.24, 2.67, 3.72, 0.99, 0.52, 0.75, 0.63, 0.96],
        [0.26, 0.23, 0.82, 0.99, 0.46, 0.36, 0.38, 0.35, 0.48],
        [0.17, 0.31, 0.35, 0.52, 0.36, 0.55, 0.18, 0.21, 0.46],
        [0.25, 0.16, 0.79, 0.75, 0.38, 0.18, 0.48, 0.42, 0.37],
        [0.22, 0.17, 0.68, 0.63, 0.35, 0.21, 0.42, 0.46, 0.36],
        [0.27, 0.31, 0.76, 0.96, 0.48, 0.46, 0.37, 0.36, 0.59],
    ]
)
_MEAN, _UNSCALED = "training mean", "IOKL, unscaled"


def run(page: Page, folder: Path, quick: bool) -> None:
    folder = folder_for(folder, data_file("stock04/stock04.csv"))
    data = Stocks().load(0)
    results, paths = _measure(data, folder, quick)
    stocks, truth = data.shape.columns, data.target.targets.numpy()
    errors, oracles = (
        {name: 1000 * (fits.predictions - truth) ** 2 for name, fits in each.items()}
        for each in (results, paths)
    )
    page.put("stocks-table", _by_stock(stocks, errors))
    page.put("stocks-averages", _averages(results, errors, oracles))
    page.put("stocks-output-kernel", _output_kernels(page, data, results))


def _measure(data: Data, folder: Path, quick: bool) -> tuple[dict[str, Fits], dict[str, Fits]]:
    """Each method's cross-validated fits, and its fits at each penalty."""
    seeds = 1 if quick else 10

    def keep(name: str, compute: Any, model: Any, grid: methods.Grid, *more: int) -> Fits:
        grid = {key: values[2:8:5] if quick else values for key, values in grid.items()}
        name = f"{name} {compute.__name__}"
        return Fits(**kept(folder, name, lambda: compute(data, model, grid, *more)._asdict()))

    mean = np.broadcast_to(data.train.targets.mean(0).numpy(), (1, *data.target.targets.shape))
    results, paths = {_MEAN: Fits(mean, np.empty(0), np.empty(0))}, {}
    results["OLS"] = methods.swept(
        data, folder / "OLS", "data=stocks", "model=linear", "solver=least_squares"
    )
    for name, settings in LEARNED.items():
        overrides = [f"solver.{key}={value}" for key, value in settings.items()]
        overrides += ["solver.lam=3"] if quick else []
        results[name] = methods.swept(data, folder / name, "experiment=stocks", *overrides, seeds=seeds)
        paths[name] = keep(name, methods.at_each_penalty, *methods.standardised(name))
    for name, method in methods.searched().items():
        if quick and name not in (*SLIDES, _UNSCALED):
            continue
        results[name] = keep(name, methods.cross_validated, *method, seeds)
        paths[name] = keep(name, methods.at_each_penalty, *method)
    return {name: results[name] for name in (_MEAN, *SLIDES)} | results, paths


def _by_stock(stocks: Sequence[str], errors: Mapping[str, np.ndarray]) -> str:
    ours = {name: [*errors[name].mean((0, 1)), errors[name].mean()] for name in (_MEAN, *SLIDES)}
    rows = [
        [stock, f"{ours[_MEAN][i]:.2f}", *(f"{ours[name][i]:.2f} ({SLIDES[name][i]:.2f})" for name in SLIDES)]
        for i, stock in enumerate([*stocks, "average"])
    ]
    return table(["Stock", "Training mean", *(name[0].upper() + name[1:] for name in SLIDES)], rows)


def _averages(
    results: Mapping[str, Fits], errors: Mapping[str, np.ndarray], oracles: Mapping[str, np.ndarray]
) -> str:
    rows = []
    for name, squares in errors.items():
        by_seed, published = squares.mean((1, 2)), SLIDES.get(name.split(",")[0])
        # The stocks move together, so it is the weeks that count as observations.
        weekly = squares.mean((0, 2)) - errors[_MEAN].mean((0, 2))
        difference = f"{weekly.mean():+.3f} ± {weekly.std(ddof=1) / len(weekly) ** 0.5:.3f}"
        used = (results[name].weights > 0).sum(-1)
        rows.append(
            [
                name,
                published and f"{published[-1]:.2f}",
                f"{by_seed.mean():.3f}",
                f"{by_seed.min():.3f} to {by_seed.max():.3f}" if name in oracles else None,
                None if name == _MEAN else difference,
                f"{np.median(used):.0f} ({used.min()} to {used.max()})" if name.startswith("I") else None,
                f"{oracles[name].mean((1, 2)).min():.3f}" if name in oracles else None,
            ]
        )
    columns = ["Method", "Slides", "Ours", "Over the seeds", "Less the training mean", "Kernels", "Oracle"]
    return table(columns, rows)


def _output_kernels(page: Page, data: Data, results: Mapping[str, Fits]) -> str:
    stocks, pairs = data.shape.columns, np.triu_indices(len(SLIDES_OUTPUT_KERNEL), 1)
    drawn = {"slides": SLIDES_OUTPUT_KERNEL, "ours": results[_UNSCALED].output_kernels.mean(0)}
    figures = [
        page.figure(f"stocks-{name}", HeatMap(f"Output kernel: {name}", stocks, stocks, matrix.tolist()))
        for name, matrix in drawn.items()
    ]
    matrices = {
        "slides": SLIDES_OUTPUT_KERNEL[None],
        **{name: results[name].output_kernels for name in (_UNSCALED, "IOKL")},
        "control: covariance of the training returns": np.cov(data.train.targets.numpy().T)[None],
    }
    rows = []
    for name, each in matrices.items():
        agreements = [np.corrcoef(matrix[pairs], SLIDES_OUTPUT_KERNEL[pairs])[0, 1] for matrix in each]
        spread = f" ({min(agreements):.2f} to {max(agreements):.2f})" if len(each) > 1 else ""
        largest = " and ".join(stocks[side[each.mean(0)[pairs].argmax()]] for side in pairs)
        rows.append([name, largest, None if name == "slides" else f"{np.mean(agreements):.2f}{spread}"])
    columns = ["Matrix", "Largest pair", "Correlation with the slides' 36 pairs"]
    return "\n\n".join([table(["Slides", "IOKL, unscaled"], [figures]), table(columns, rows)])
