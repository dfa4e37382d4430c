"""What compare stores holds no training row, and its kernel baseline loses little by that."""

import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import Data, KernwerkError, Shape, Split, fit, read_tensors

COMPARE = "compare data.path=t.csv data.target=y data.group=site model=linear solver=least_squares losses=[]"


def tensors(stored):
    if isinstance(stored, torch.Tensor):
        yield stored.double()
    elif isinstance(stored, dict | list | tuple):
        for part in stored.values() if isinstance(stored, dict) else stored:
            yield from tensors(part)


def rows_in(path, x):
    """How many rows some tensor gives back, whole or as the landmarks of a kernel on one column."""
    stored, x = [*tensors(read_tensors(path))], torch.tensor(x)
    unit = (x - x.mean(0)) / x.std(0, correction=0)
    centres = unit.median(0).values
    views = [x, unit, unit.asinh(), ((unit - centres) / (unit - centres).abs().mean(0)).asinh()]
    stretches = [0.125, 0.25, 0.5, 1, 2, 3]
    scales = [1 / each for each in stretches] + [each for each in stored if each.shape == x.shape[1:]]
    every = torch.stack([view * scale for view in views for scale in scales if (scale * x).abs().min() > 0])
    found = torch.zeros(len(x), dtype=torch.bool)
    for points in (each for each in stored if each.ndim == 2 and len(each) > 2):
        if points.shape[1] == x.shape[1]:
            found |= (torch.cdist(every, points[None], p=torch.inf) < 1e-5).any(2).any(0)
        elif points.shape[1] == 1:
            for values in (column / each for column in unit.T for each in stretches):
                same = (values[:, None] - points.T).abs() < 1e-6
                found |= same.any(1) & same.any(0).all()
    return int(found.sum())


def sample(rows, columns=3, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + random.normal(0, 0.3, rows)


def kernel_model(x, y, solver="block_descent", **settings):
    rows = Split(torch.tensor(x), torch.tensor(y)[:, None])
    model = {"_name_": "matrix_kernel", **settings}
    return fit(Data(Shape(x.shape[1:], ("y",)), rows), model, "mse", solver, intervals=False)


@pytest.mark.parametrize(
    ("task", "words", "choice"),
    [
        ("regression", "baselines=[kernel]", "stack of kernel"),
        ("classes", "baselines=[kernel] stack=false", "kernel"),
    ],
)
def test_the_stored_model_holds_no_row(task, words, choice, kernwerk):
    x, y = sample(200)
    site = np.minimum(np.arange(200) % 6, 2)  # A large site with its own level favours the centred stack.
    y = y + 3 * (site == 2) if task == "regression" else np.where(y > 0, "high", "low")
    pd.DataFrame(x, columns=[*"abc"]).assign(y=y, site=site).to_csv("t.csv", index=False)
    finished = kernwerk(COMPARE, words, "seeds=1 trainer.devices=1")
    assert f"Recommended: {choice}" in finished.out
    assert rows_in(finished.folder / "model.ckpt", x) == 0


@pytest.mark.parametrize(("shape", "settings"), [((80, 3), {}), ((80, 3), {"rank": 12}), ((20, 24), {})])
def test_the_search_finds_a_kernel_models_rows_unless_it_has_centroids(shape, settings):
    x, y = sample(*shape)
    for centroids in (False, True):
        kernel_model(x, y + 3 * x[:, 2], centroids=centroids, **settings).save(f"{centroids}.ckpt")
    assert rows_in("False.ckpt", x) >= 12
    assert rows_in("True.ckpt", x) == 0


def test_centroids_cost_little_and_let_a_trend_go_on_along_a_long_tail():
    x, y = sample(2400)
    y = y + (tail := np.exp(np.random.default_rng(1).normal(size=2400)))
    x = np.c_[x, tail]
    on_rows, on_centroids = (kernel_model(x[:400], y[:400], centroids=each) for each in (False, True))
    errors = [np.mean((each.predict(x[400:]) - y[400:]) ** 2) for each in (on_rows, on_centroids)]
    assert errors[1] < 1.05 * errors[0]
    assert on_centroids.predict([[0, 0, 0, 100]]) == pytest.approx(100, rel=0.1)
    np.testing.assert_allclose(
        on_centroids.to_module()(torch.tensor(x[:5])).detach(), on_centroids.scores(x[:5]), atol=1e-5
    )


def test_centroids_refuse_the_exact_route():
    with pytest.raises(KernwerkError, match="keeps the training rows"):
        kernel_model(*sample(30), {"_name_": "block_descent", "route": "exact"}, centroids=True)
