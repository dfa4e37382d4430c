"""Groups and standardisation behave alike for tensors, arrays, series, data sets and tables."""

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from sklearn.preprocessing import StandardScaler
from torch.utils.data import StackDataset, TensorDataset

from kernwerk import Data, KernwerkError, Scaler, Shape, Split, build, fit

SHAPE = Shape((2,), ("y",))
RANDOM = np.random.default_rng(0)
X, AGE = RANDOM.normal(size=(60, 2)), RANDOM.uniform(-20, 20, 60)
Y = X[:, :1] + 0.1 * AGE[:, None]
MLP = {"_name_": "mlp", "width": 4}


def fitted(data, loss, **keys):
    trainer = {"max_epochs": 2, "precision": 64, **keys}
    solver = {"_name_": "gradient", "validation_fraction": 0}
    return fit(data, MLP, loss, solver, trainer=trainer, intervals=False).scores(X)


def of_arrays(groups, **settings):
    return Data(SHAPE, Split(X, Y, groups), normalised=True, **settings)


@pytest.mark.parametrize(
    ("values", "name", "is_continuous"),
    [
        (AGE, "group_hsic", True),
        (np.arange(60) % 3 * 2.5, "group_hsic", False),
        (np.arange(60) % 12 * 1.0, "group_dro", False),
    ],
)
def test_float_groups_give_the_model_that_a_tables_column_does(values, name, is_continuous):
    pd.DataFrame({"a": X[:, 0], "y": Y[:, 0], "g": values}).to_csv("t.csv", index=False)
    table = build("data", {"_name_": "table", "path": "t.csv", "target": "y", "group": "g"}).load(0)
    assert bool(table.continuous_groups) == is_continuous
    numbered = of_arrays(np.unique(values, return_inverse=True)[1], continuous_groups=is_continuous)
    wanted, tensors = fitted(numbered, name), [*map(torch.from_numpy, (X, Y, values))]
    for data in (of_arrays(values), TensorDataset(*tensors), StackDataset(*tensors[:2], values.tolist())):
        np.testing.assert_allclose(fitted(data, loss := build("loss", name)), wanted, rtol=1e-9)
        assert loss.continuous_groups == is_continuous


def test_the_validation_error_of_a_continuous_attribute_is_not_that_of_the_worst_row():
    logged = []
    watch = LambdaCallback(
        on_validation_end=lambda t, _: logged.append(t.callback_metrics["validation_error"])
    )
    scores = fitted(of_arrays(AGE, validation=Split(X, Y, AGE)), "group_hsic", max_epochs=1, callbacks=watch)
    assert logged[0].item() == pytest.approx(np.mean((scores - Y) ** 2) / Y.var(), rel=1e-5)


def test_a_categorical_column_gives_its_codes_to_the_rows_with_its_labels():
    rows = pd.Series([1.0, 2.0, 3.0], [*"abc"])
    groups = pd.Series(pd.Categorical([30, 10, 20]), [*"cab"])
    assert Split(rows, rows, groups).groups.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "groups",
    [np.r_[AGE[1:], np.nan], torch.tensor([*AGE[1:], np.inf]), pd.Categorical([*"ab" * 29, "a", None])],
)
def test_a_missing_group_is_refused(groups):
    with pytest.raises(KernwerkError, match=r"groups .*missing"):
        fitted(of_arrays(groups), "group_hsic")


def test_the_scaler_takes_arrays_and_series():
    weights = pd.Series(np.exp(X[:, 0]))
    cells = np.ma.masked_greater(X, 1.5)[::-1]
    peer = StandardScaler().fit(cells.filled(np.nan), sample_weight=weights)
    scaler = Scaler.of(cells, weights)
    np.testing.assert_allclose(scaler.apply(X.tolist(), torch.float64), peer.transform(X))
    np.testing.assert_allclose(Scaler(peer.mean_, peer.scale_).undo(peer.transform(X)), X)
    with pytest.raises(KernwerkError, match="cannot be matched by name"):
        scaler.apply(pd.DataFrame(X, columns=["b", "a"]), torch.float64)
    with pytest.raises(KernwerkError, match="60 samples, but weights"):
        Scaler.of(X, weights[1:])
