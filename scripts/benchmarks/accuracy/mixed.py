"""The default regressor and classifier beside CatBoost and other peers, on nine tables of mixed types."""

import warnings
from typing import Any

import numpy as np
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy.multi_output import ridge
from kernwerk import Encoding, read_table
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor
from pages import Page, table
from reproductions.public_data import data_file

NUMBERS = ("diamonds", "check_times", "houses", "visits", "deliveries", "ames")
CLASSES = ("churn", "credit", "jobs")


def errors(name: str, rows: int) -> dict[str, float]:
    """Each model's mean squared error or log loss on the rows after so many."""
    x = read_table(data_file(f"mixed/{name}.csv.gz"))
    y, classifies = x.pop("target").to_numpy(), name in CLASSES
    encoded = Encoding.of(x[:rows]).apply(x).numpy()
    encoded = StandardScaler().fit(encoded[:rows]).transform(encoded)
    text = list(x.select_dtypes(exclude="number"))
    filled = x.assign(**{column: x[column].astype(object).fillna("").astype(str) for column in text})
    boosting = {"cat_features": text, "thread_count": 1, "verbose": False, "allow_writing_files": False}
    forest = {"n_estimators": 150, "max_features": 0.5, "random_state": 0}

    def error(model: Any, inputs: Any) -> float:
        model.fit(inputs[:rows], y[:rows])
        if classifies:
            return log_loss(y[rows:], model.predict_proba(inputs[rows:]), labels=model.classes_)
        return mean_squared_error(y[rows:], model.predict(inputs[rows:]))

    return {
        "CatBoost": error(
            CatBoostClassifier(300, **boosting) if classifies else CatBoostRegressor(500, **boosting), filled
        ),
        "linear": error(LogisticRegression(max_iter=1000) if classifies else ridge(), encoded),
        "extra trees": error(
            (ExtraTreesClassifier if classifies else ExtraTreesRegressor)(**forest), encoded
        ),
        "Kernwerk": error(MatrixKernelClassifier() if classifies else MatrixKernelRegressor(), x),
    }


def over_catboost(names: tuple[str, ...], rows: int) -> str:
    found = [errors(name, rows) for name in names]
    ratios = {label: np.array([own[label] / own["CatBoost"] for own in found]) for label in [*found[0]][1:]}
    cells = [
        [label, *(f"{r:.3f}" for r in (*own, np.exp(np.log(own).mean())))] for label, own in ratios.items()
    ]
    return table(["", *names, "geometric mean"], cells)


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    count, rows = (1, 100) if quick else (None, 1000)
    page.put("mixed-numbers", over_catboost(NUMBERS[:count], rows))
    page.put("mixed-classes", over_catboost(CLASSES[:count], rows))
