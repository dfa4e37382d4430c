"""Trends beyond the training period, and mistyped targets."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import KernwerkWarning, Trend, clip_mistyped, fit, load
from kernwerk_plugins.datasets import Table
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor

MODELS = {"trees": "boosting", "matrix_kernel": "block_descent", "mlp": "gradient", "linear": "least_squares"}


def daily(curve):
    """400 days of training, and 100 more. The noise is 1."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"day": pd.date_range("2021-03-01", periods=500), "price": random.normal(size=500)})
    frame["y"] = curve(np.arange(500)) - 3 * frame.price + random.normal(size=500)
    frame[:400].to_csv("t.csv", index=False)
    return frame[:400], frame[400:]


def rmse(model, rows, y):
    return np.mean((model.predict(rows) - y) ** 2) ** 0.5


@pytest.mark.parametrize("name", MODELS)
def test_every_model_goes_on_with_a_plain_trend(name):
    _, later = daily(lambda t: 0.2 * t)
    model = fit(Table("t.csv", "y"), name, "mse", MODELS[name], intervals=False)
    assert rmse(model, later, later.y) < 3  # To level off would give 11.
    exported = model.to_module()(model.encoding.apply(later))[:, 0]
    np.testing.assert_allclose(exported, model.predict(later), rtol=1e-4)


@pytest.mark.parametrize(
    "curve", [lambda t: 0.2 * t, lambda t: 30 * np.tanh(t / 100)], ids=["line", "plateau"]
)
@pytest.mark.parametrize("as_number", [False, True])
@pytest.mark.filterwarnings("ignore:The rows are a series")
def test_the_estimator_continues_a_line_and_no_plateau(curve, as_number):
    known, later = (frame.assign(day=frame.index) if as_number else frame for frame in daily(curve))
    known = known[1::3]
    model = MatrixKernelRegressor().fit(known[["day", "price"]], known.y)
    # A line through the plateau's past would be off by 9, and the kernels' own course beyond it by 8.
    assert rmse(model, later[["day", "price"]], later.y) < 4


@pytest.mark.parametrize("peak", [200, 280])
def test_a_plain_number_whose_curve_still_bends_is_left_to_the_model(peak):
    known = daily(lambda t: -(((t - peak) / 50) ** 2))[0]
    x = np.c_[known.index, known.price]
    assert Trend.of(x, known.y.to_numpy()[:, None], [], raw=x) is None


def test_a_mistyped_year_does_not_bend_the_trend():
    known, later = daily(lambda t: 0.2 * t)
    known.assign(day=known.day.where(known.index != 50, pd.Timestamp("2202-04-20"))).to_csv(
        "t.csv", index=False
    )
    data = Table("t.csv", "y").load(0)
    assert any("far from all others" in note for note in data.notes)
    assert rmse(fit(data, "linear", "mse", "least_squares"), later, later.y) < 2


def curved(seed, noise):
    random = np.random.default_rng(seed)
    x = random.normal(size=(300, 4))
    return x, 50 + 4 * x[:, 0] + 2 * np.abs(x[:, 1]) + noise(random)


@pytest.mark.parametrize("wrong", [[11], [11, 200]])
def test_only_the_mistyped_cells_change(wrong):
    x, y = map(torch.tensor, curved(0, lambda random: random.normal(size=300)))
    clean = torch.stack([y, x[:, 2].exp()], 1)
    clean[5, 0] = torch.nan
    typed = clean.clone()
    typed[wrong, 0] *= 10
    with pytest.warns(KernwerkWarning, match=f"{typed[11, 0]:.6g} in 'y'"):
        found = clip_mistyped(x, typed, ["y", "z"])
    assert (found - typed).nan_to_num().nonzero().tolist() == [[row, 0] for row in wrong]
    assert (found - clean)[wrong, 0].abs().max() < 4


@pytest.mark.parametrize(
    "noise",
    [
        lambda random: random.standard_t(2, 300),
        lambda random: 10 * random.lognormal(0, 1.5, 300),
        lambda random: 10 * random.pareto(2, 300),
    ],
    ids=["student", "lognormal", "pareto"],
)
def test_a_true_long_tail_is_left_alone(noise):
    tables = [[torch.tensor(each).reshape(300, -1) for each in curved(seed, noise)] for seed in range(40)]
    with warnings.catch_warnings(action="ignore"):
        assert sum(not torch.equal(clip_mistyped(x, y, ["y"]), y) for x, y in tables) <= 1


def test_a_rare_event_and_the_target_of_an_extreme_row_are_left_alone():
    x, y = (torch.tensor(each).reshape(300, -1) for each in curved(0, lambda random: random.normal(size=300)))
    x[7, 1], y[7] = 40, 3000
    events = torch.zeros(300, 1).index_fill_(0, torch.tensor([3]), 1)
    assert torch.equal(clip_mistyped(x, torch.cat([y, events], 1), ["y", "z"]), torch.cat([y, events], 1))


def test_a_step_at_the_edge_and_rare_claims_that_bear_each_other_out_are_left_alone():
    random = np.random.default_rng(0)
    x = torch.tensor(random.normal(size=(300, 2)))
    step = x[:, 0] + 0.1 * torch.randn(300) + 37 * (x[:, 1] >= x[:, 1].topk(2).values[1])
    claims = torch.tensor(np.r_[5200, 7900, random.gamma(2, 50, 298)])
    targets = torch.stack([step, claims], 1)
    assert torch.equal(clip_mistyped(x, targets, ["step", "claims"]), targets)


@pytest.mark.parametrize("seed", range(5))
def test_one_large_claim_stays_and_one_with_a_moved_point_does_not(seed):
    random = np.random.default_rng(seed)
    x = torch.tensor(random.normal(size=(300, 2))).index_fill_(0, torch.tensor([7]), 0)
    claims = torch.tensor(random.gamma(2, 50, (300, 1)).round(2)).float()
    claims[7] = 14327.41
    with pytest.warns(KernwerkWarning, match="Kept as a rare event: 14327.4 in 'y'"):
        assert torch.equal(clip_mistyped(x, claims, ["y"]), claims)
    claims[7] = 14327
    with pytest.warns(KernwerkWarning, match="typing mistake"):
        assert clip_mistyped(x, claims, ["y"])[7] < 200


@pytest.mark.parametrize(
    ("scale", "decimals", "given", "replaced"),
    [
        (50, 2, [9999.99], [True]),
        (10_000, 2, [2143571.0], [True]),
        (10_000, 2, [2143571.38], [False]),
        (50, 20, [14327.414213562372], [True]),
        (50, 2, [99999.0, 41234.56], [True, False]),
    ],
)
def test_the_digits_decide_among_erratic_amounts_and_each_suspect_is_named(scale, decimals, given, replaced):
    random = np.random.default_rng(0)
    x, y = (
        torch.tensor(random.normal(size=(300, 2))),
        torch.tensor(random.gamma(2, scale, (300, 1)).round(decimals)),
    )
    x[: len(given)], y[: len(given), 0] = 0, torch.tensor(given, dtype=torch.float64)
    with pytest.warns(KernwerkWarning) as caught:
        changed = (clip_mistyped(x, y, ["y"]) != y)[:, 0]
    assert changed.tolist() == replaced + [False] * (300 - len(given))
    assert all(f"{value:.6g}" in " ".join(str(each.message) for each in caught) for value in given)


def test_among_copies_of_rows_only_the_mistake_changes():
    random = np.random.default_rng(0)
    x, y = (
        torch.tensor(random.integers(0, 2, (300, 2))).double(),
        torch.tensor(random.poisson(1.0, (300, 3))).double(),
    )
    y[:, 0], y[::5, 1] = torch.tensor(1.7e9 + random.integers(0, 40, 300)), torch.nan
    y[7, 0] *= 10
    with pytest.warns(KernwerkWarning, match="typing mistake"):
        found = clip_mistyped(x, y, [*"abc"])
    assert (found.nan_to_num(-1) != y.nan_to_num(-1)).nonzero().tolist() == [[7, 0]]


def test_one_busy_day_stays():
    x, sales = torch.randn(200, 2), 100 + 10 * torch.randn(200, 1)
    x[7], sales[7] = 0, 385
    with pytest.warns(KernwerkWarning, match="rare event"):
        assert torch.equal(clip_mistyped(x, sales, ["y"]), sales)


def test_one_mistyped_target_costs_a_run_and_an_estimator_nothing_unless_it_is_to_stay(kernwerk):
    x, y = curved(1, lambda random: random.normal(size=300))
    frame = pd.DataFrame(x, columns=[*"abcd"]).assign(y=y)
    typed = frame[:150].assign(y=lambda rows: rows.y.where(rows.index != 9, 100 * rows.y))
    typed.to_csv("t.csv", index=False)
    command = (
        "train data=table data.path=t.csv data.target=y data.holdout=0 model=linear solver=least_squares"
    )
    run = kernwerk(command)
    kept = fit(Table("t.csv", "y", holdout=0, fix_typos=False), "linear", "mse", "least_squares")
    assert "typing mistake" in run.err
    assert rmse(load(run.folder), frame[150:], y[150:]) < 1.8 < 10 < rmse(kept, frame[150:], y[150:])
    with pytest.warns(KernwerkWarning, match="typing mistake"):
        model = MatrixKernelRegressor(kernels="rbf").fit(x[:150], typed.y)
    assert rmse(model, x[150:], y[150:]) < 1.1 * rmse(
        MatrixKernelRegressor(kernels="rbf").fit(x[:150], y[:150]), x[150:], y[150:]
    )
