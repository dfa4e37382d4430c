"""The methods of the nine-stock study. Each gives a `Fits`."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso
from sklearn.model_selection import GridSearchCV, KFold, ParameterGrid
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from kernwerk import Data, load
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from reproductions.mrce import MRCE
from reproductions.sweeps import sweep

Grid = Mapping[str, Any]

LEARNED: dict[str, dict[str, Any]] = {
    "IKL": {"output_kernel": "identity"},
    "OKL": {"learn_weights": False},
    "IOKL": {},
}
_DICTIONARY: dict[str, Any] = {"kernels": RBF(1.0), "by": "column", "bandwidths": np.geomspace(1, 64, 13)}


class Fits(NamedTuple):
    """A method's fits: one for each seed of the folds, or one for each penalty."""

    #: (fits, test weeks, stocks)
    predictions: np.ndarray
    #: (fits, kernels) and (fits, stocks, stocks), or empty for a method without them.
    weights: np.ndarray
    output_kernels: np.ndarray


def swept(data: Data, folder: Path, *overrides: str, seeds: int = 1) -> Fits:
    """`kernwerk train -m`, in which a matrix kernel chooses λ on folds that the seed draws."""
    jobs = sweep(folder, *overrides, f"seed=range({seeds})").query(f"seed < {seeds}").sort_values("seed")
    runs = [load(folder / str(job)) for job in jobs["job"]]
    structures = [run.model.structure() for run in runs if hasattr(run.model, "structure")]
    return Fits(
        np.array([run.predict(pd.DataFrame(_rows(data)[2], columns=data.shape.columns)) for run in runs]),
        np.array([list(weights.values()) for weights, _ in structures]),
        np.array([output_kernel.numpy() for _, output_kernel in structures]),
    )


def searched() -> dict[str, tuple[Any, Grid]]:
    """The methods that no config covers, each with its penalties. They see the returns in percent."""
    unscaled = {**_DICTIONARY, "standardize": False}
    return {
        "lasso": (Lasso(), {"alpha": np.geomspace(3, 0.03, 13)}),
        "MRCE": (MRCE(), {"alpha": np.geomspace(0.8, 0.025, 6), "beta": [3, 1, 0.3]}),
        # With a linear kernel, learning the output kernel penalises the coefficients' trace norm.
        "FES": (
            MatrixKernelRegressor(kernels="linear", by="input", standardize=False),
            {"lam": np.geomspace(1000, 0.1, 9)},
        ),
        **{
            f"{name}, unscaled": (
                MatrixKernelRegressor(**unscaled, **own),
                {"lam": np.geomspace(10, 0.003, 8)},
            )
            for name, own in LEARNED.items()
        },
    }


def standardised(name: str) -> tuple[Any, Grid]:
    """The model of experiment=stocks as an estimator, whose λ can be varied more quickly."""
    return MatrixKernelRegressor(**_DICTIONARY, **LEARNED[name]), {"lam": np.geomspace(100, 0.1, 13)}


def cross_validated(data: Data, model: Any, grid: Grid, seeds: int) -> Fits:
    whole, grid = _prepared(model, grid)
    folds = (KFold(5, shuffle=True, random_state=seed) for seed in range(seeds))
    searches = [
        GridSearchCV(whole, grid, scoring="neg_mean_squared_error", cv=cv, error_score="raise")
        for cv in folds
    ]
    return _fits(data, searches)


def at_each_penalty(data: Data, model: Any, grid: Grid) -> Fits:
    whole, grid = _prepared(model, grid)
    return _fits(data, [clone(whole).set_params(**point) for point in ParameterGrid(grid)])


def _prepared(model: Any, grid: Grid) -> tuple[Any, Grid]:
    """Inputs are standardised and targets centred within each fold."""
    percent = FunctionTransformer(lambda y: 100 * y, lambda y: y / 100)
    targets = Pipeline([("percent", percent), ("centre", StandardScaler(with_std=False))])
    steps = Pipeline([("scale", StandardScaler()), ("model", model)])
    whole = TransformedTargetRegressor(steps, transformer=targets, check_inverse=False)
    return whole, {f"regressor__model__{key}": values for key, values in grid.items()}


def _fits(data: Data, models: list[Any]) -> Fits:
    x, y, x_test = _rows(data)
    with warnings.catch_warnings():
        # The graphical lasso's inner tolerance is tighter than it can always meet.
        warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn.covariance")
        predictions = [model.fit(x, y).predict(x_test) for model in models]
    inner = [getattr(model, "best_estimator_", model).regressor_["model"] for model in models]
    learners = [model for model in inner if isinstance(model, MatrixKernelRegressor)]
    return Fits(
        np.array(predictions),
        np.array([model.kernel_weights_ for model in learners]),
        np.array([model.output_kernel_ for model in learners]),
    )


def _rows(data: Data) -> list[np.ndarray]:
    return [part.double().numpy() for part in (data.train.inputs, data.train.targets, data.target.inputs)]
