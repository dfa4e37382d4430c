"""Rows that depend on each other: how they are found and held out, and what known and new rows then get."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from sklearn.metrics import adjusted_rand_score, log_loss

from kernwerk import Data, Dependence, KernwerkWarning, Shape, Split, centroids, fit, load
from kernwerk_plugins.datasets import Table
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor

KERNEL = "model=matrix_kernel solver=block_descent"
# Dependent rows take up to twenty fits, so these trees are few.
BOOSTING = {"_name_": "boosting", "trees": 20, "lr": 0.3}
TREES = "model=trees solver=boosting solver.trees=20 solver.lr=0.3"
COLUMNS = ["height", "weight", "dose"]
# In `patients`: the variance of the patients' own levels, and of the noise.
BETWEEN, WITHIN = 4.0, 0.16


def patients(count=40, visits=8, seed=0, first=0):
    random, own = np.random.default_rng(seed), np.repeat(np.arange(count), visits)
    frame = pd.DataFrame(random.normal(size=(count, 2))[own].round(3), columns=["height", "weight"])
    frame["dose"] = random.normal(size=len(own)).round(3)
    noise = BETWEEN**0.5 * random.normal(size=count)[own] + WITHIN**0.5 * random.normal(size=len(own))
    return frame.assign(y=frame.height + 2 * frame.dose + noise, patient=[f"P{k + first}" for k in own])


def known_and_new(seed=0):
    """Training rows, further visits of the same patients, and other patients."""
    frame = patients(visits=12, seed=seed)
    is_later = np.arange(len(frame)) % 12 >= 8
    return frame[~is_later], frame[is_later], patients(300, 2, seed + 100, first=1000)


def series(random, rows, columns):
    return lfilter([0.3], [1, -0.95], random.normal(size=(rows + 100, columns)), axis=0)[100:]


def split_of(x, y, groups=None):
    x, y = (torch.tensor(np.asarray(each, float)).reshape(len(x), -1) for each in (x, y))
    return Split(x, y, None if groups is None else torch.tensor(groups))


def judged(model, rows, y):
    """The mean squared error, and the coverage and width of the 90% intervals."""
    lower, upper = model.predict_interval(rows)
    return (
        np.mean((model.predict(rows) - y) ** 2),
        np.mean((lower <= y) & (y <= upper)),
        np.mean(upper - lower),
    )


def test_shuffled_clusters_are_found_as_they_were_made():
    frame = patients().sample(frac=1, random_state=0)
    found = Dependence.of(split_of(frame[COLUMNS], frame.y))
    assert (found.kind, found.columns) == ("clusters", (0, 1))
    assert (pd.crosstab(found.blocks.numpy(), frame.patient.to_numpy()) > 0).sum().eq(1).all()


def named_rows(column, label, subjects, seed=0):
    """Shuffled rows that share only a name and a level. Subjects from 40 on are not in `TRAINED`."""
    random, levels = np.random.default_rng(seed), BETWEEN**0.5 * np.random.default_rng(9).normal(size=400)
    own, (x, noise) = random.permutation(subjects), random.normal(size=(2, len(subjects)))
    return pd.DataFrame({column: [*map(label, own)], "x": x, "y": x + levels[own] + WITHIN**0.5 * noise})


TRAINED = np.arange(40).repeat(8)


def word(number):
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}")


@pytest.mark.parametrize(
    ("column", "label", "are_subjects"),
    [
        ("patient", int, True),
        ("CustomerName", word, True),
        ("code", "p{}".format, True),
        ("plate", int, True),
        ("region", "R{}".format, False),
        ("product_type_id", int, False),
        ("week", int, False),
        ("neighbourhood", word, False),
    ],
)
def test_subjects_that_share_only_a_name_are_held_out_and_categories_are_not(column, label, are_subjects):
    named_rows(column, label, TRAINED).to_csv("t.csv", index=False)
    data = Table("t.csv", "y").load(0)
    span = data.encoding.spans[column]
    train, test = ({*map(tuple, split.inputs[:, span].tolist())} for split in (data.train, data.source))
    assert train.isdisjoint(test) == are_subjects


@pytest.mark.parametrize(("column", "are_subjects"), [("a", False), ("patient", True)])
def test_among_several_coded_categories_only_a_name_shows_subjects(column, are_subjects):
    frame, random = named_rows(column, int, TRAINED), np.random.default_rng(1)
    inputs = frame[[column, "x"]].assign(b=random.permutation(TRAINED), c=random.permutation(TRAINED))
    assert (Dependence.of(split_of(inputs, frame.y), names=[*inputs]) is not None) == are_subjects


def test_a_curve_in_a_whole_number_names_no_subjects():
    frame = named_rows("dose", int, TRAINED)
    assert (
        Dependence.of(split_of(frame[["dose"]], frame.x + 3 * np.sin(frame.dose / 3)), names=["dose"]) is None
    )


@pytest.mark.parametrize("how", ["linear", "estimator"])
def test_new_names_get_wide_intervals_and_all_known_ones_the_narrow(how):
    train, known, new = (
        named_rows("patient", "p{}".format, subjects, seed)
        for seed, subjects in enumerate([[*TRAINED, 399], TRAINED, np.arange(40, 399)])
    )
    train.to_csv("t.csv", index=False)
    if how == "linear":
        model = fit(Table("t.csv", "y"), "linear", "mse", "least_squares")
    else:
        model = MatrixKernelRegressor().fit(train.drop(columns="y"), train.y)
    (error, coverage, width), found = (judged(model, rows.drop(columns="y"), rows.y) for rows in (known, new))
    control = judged(fit(Table("t.csv", "y", cv="rows"), "linear", "mse", "least_squares"), known, known.y)
    assert error < 1.3 * control[0]
    assert coverage > control[1] - 0.05
    assert found[1] > 0.8
    assert width < found[2] / 2


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_copies_and_near_copies_of_a_row_are_a_cluster(jitter):
    random = np.random.default_rng(0)
    x, y, own = random.normal(size=(100, 5)), random.normal(size=100), random.permutation(400) % 100
    rows = split_of(x[own] + jitter * random.normal(size=(400, 5)), (x[:, 0] + y)[own])
    assert adjusted_rand_score(own, Dependence.of(rows).blocks) > 0.98


def test_time_is_found_in_the_order_of_the_rows_or_of_a_date():
    random = np.random.default_rng(0)
    x = series(random, 300, 3)
    y, order = x[:, 0] + series(random, 300, 1)[:, 0], random.permutation(300)
    assert Dependence.of(split_of(x, y)).blocks.tolist() == [*np.arange(300) // 30]
    assert Dependence.of(split_of(x[order], y[order])) is None
    dated = Dependence.of(split_of(np.c_[x[order], order], y[order]), times=[3])
    assert dated.blocks.tolist() == [*order // 30]


@pytest.mark.parametrize(
    "form", ["plain", "by input", "by target", "rounded", "grid", "by site", "in sections", "appended"]
)
def test_independent_rows_are_left_alone_however_they_are_laid_out(form):
    for random in map(np.random.default_rng, range(5)):
        x, sites = random.normal(size=(400, 2)), None
        if form in ("rounded", "grid"):
            x = x.round(1) if form == "rounded" else np.mgrid[-2:2:20j, -2:2:20j].reshape(2, -1).T
        y = np.sin(2 * x[:, 0]) + x[:, 0] * x[:, 1] + 0.3 * random.normal(size=400)
        if form == "by site":
            y = y + 3 * (sites := np.arange(400) // 100) % 2
        if form == "in sections":
            x = np.c_[x, np.eye(4)[sections := np.arange(400) // 100]]
            y = y + 3 * np.cos(2 * sections) * x[:, 0]
            x, y = (each[np.lexsort([x[:, 0], sections])] for each in (x, y))
        rows = {
            "appended": np.r_[y[1:].argsort() + 1, 0],
            "by input": x[:, 0].argsort(),
            "by target": y.argsort(),
        }
        rows = rows.get(form, slice(None))
        assert Dependence.of(split_of(x[rows], y[rows], sites)) is None


@given(st.lists(st.integers(0, 30), min_size=20, max_size=80), st.integers(2, 6))
def test_no_block_is_ever_divided(labels, count):
    blocks = torch.tensor([*labels, 40, 41])
    rows = Split(torch.randn(len(blocks), 2), torch.randn(len(blocks), 1), blocks=blocks)
    folds = rows.folds(count)
    assert all(len(folds[blocks == block].unique()) == 1 for block in blocks)
    assert folds.unique().tolist() == [*range(folds.max() + 1)]
    kept, held = Dependence("groups", blocks).hold_out(rows, 1 / count, seed=count)
    assert sorted([*kept.tolist(), *held.tolist()]) == [*range(len(blocks))]
    assert len(kept) and len(held) and not {*blocks[kept].tolist()} & {*blocks[held].tolist()}  # noqa: PT018


@given(st.integers(0, 200), st.integers(1, 50), st.integers(2, 7))
def test_a_centroid_is_the_mean_of_enough_rows(rows, most, least):
    found = centroids(torch.eye(rows, 200), most, least)  # Each then shows its rows.
    assert len(found) <= most
    assert ((found > 0).sum(1) >= least).all()
    assert (found > 0).sum(0)[:rows].eq(int(rows >= least)).all()


def train_on_patients(kernwerk, *more):
    known_and_new()[0].to_csv("t.csv", index=False)
    return kernwerk("train data=table data.path=t.csv data.target=y data.group=patient", *more)


def check_known_and_new_patients(run):
    """The run reports and covers new patients, and keeps the accuracy of a random split for known ones."""
    _, known, new = known_and_new()
    assert "40 groups are held out whole" in run.out + run.err
    assert run.metrics["source/rows"] % 8 == run.metrics.get("validation/rows", 0) % 8 == 0

    error, coverage, width = judged(load(run.folder), new, new.y)
    assert 0.5 < run.metrics["source/mse"] / error < 2
    assert 0.5 < run.metrics["folds/mse"] / error < 2
    assert coverage > 0.8

    config = load(run.folder).config
    parts, epochs = (config[key] for key in ("model", "loss", "solver")), config["trainer"]["max_epochs"]
    control = fit(Table("t.csv", "y", group="patient", cv="rows"), *parts, trainer={"max_epochs": epochs})
    found, before = (judged(each, known, known.y) for each in (load(run.folder), control))
    assert found[0] < 1.3 * before[0]
    assert 0.5 < run.metrics["known/mse"] / found[0] < 2
    assert found[1] > 0.8
    assert found[2] < min(width, 1.3 * before[2])


@pytest.mark.parametrize(
    "model",
    [TREES, "loss=mse model.width=32 solver.lr=0.02 trainer.max_epochs=10 solver.validation_fraction=0.25"],
)
def test_a_run_serves_known_and_new_patients(kernwerk, model):
    check_known_and_new_patients(train_on_patients(kernwerk, model))


def test_a_kernel_run_serves_both_and_tells_a_known_patient_by_name_or_by_the_constant_columns(kernwerk):
    _, known, new = known_and_new()
    strangers = known.assign(patient="x" + known.patient)
    strangers.to_csv("strangers.csv", index=False)
    run = train_on_patients(kernwerk, KERNEL, "data.test_path=strangers.csv")
    check_known_and_new_patients(run)
    model = load(run.folder)
    near = model.known.predict(known)
    for rows in (known, known.assign(patient=known.patient.str.lower()), known.drop(columns="patient")):
        np.testing.assert_allclose(model.predict(rows), near)
    error = judged(model, strangers, known.y)[0]
    assert error > 5 * np.mean((near - known.y) ** 2)
    assert run.metrics["target/mse"] == pytest.approx(error)

    mixed = pd.concat([known[:5], new[:5]]).sample(frac=1, random_state=0)
    alone = np.concatenate([model.predict_quantiles(mixed[k : k + 1], [0.1, 0.9]) for k in range(10)])
    np.testing.assert_allclose(model.predict_quantiles(mixed, [0.1, 0.9]), alone, rtol=1e-5)
    inputs = model.encoding.apply(mixed)
    program = torch.export.export(model.to_module(), (inputs,), dynamic_shapes=({0: torch.export.Dim("n")},))
    np.testing.assert_allclose(program.module()(inputs[:7]), model.scores(mixed[:7]), rtol=1e-5)
    assert b"P17" not in (run.folder / "model.ckpt").read_bytes()
    assert model.set_target_mean(3.0, known).predict(known).mean() == pytest.approx(3)


@pytest.mark.slow
def test_the_reported_coverage_of_known_rows_is_that_of_the_intervals_they_get(kernwerk):
    frame = patients(visits=24)
    frame[["height", "weight"]] = (4 * frame[["height", "weight"]]).round()  # New patients may share these.
    frame.drop(columns="patient")[::2].to_csv("t.csv", index=False)
    run = kernwerk(f"train data=table data.path=t.csv data.target=y {TREES}")
    assert judged(load(run.folder), frame[1::2], frame.y[1::2])[1] > 0.98
    table = (
        (run.folder / "report.html").read_text("utf-8").partition("Each output")[2].partition("</table>")[0]
    )
    cells = dict(zip(*(re.findall(f"<{tag}(?: [^>]*)?>([^<]*)", table) for tag in ("th", "td")), strict=True))
    assert float(cells["known coverage"]) > 0.97


def test_a_patients_measurements_tell_them_from_a_stranger_of_the_same_height_and_weight():
    def visits(count, seed):
        random, frame = np.random.default_rng(seed), patients(count, 16, seed)
        frame[["height", "weight"]] = (4 * frame[["height", "weight"]]).round()
        voices = random.normal(size=(count, 4)).repeat(16, 0) + 0.5 * random.normal(size=(len(frame), 4))
        return frame.drop(columns="patient").join(pd.DataFrame(voices, columns=[*"abcd"]))

    frame, new = visits(40, 0), visits(300, 1)[::8]
    frame[::2].to_csv("t.csv", index=False)
    model, known = fit(Table("t.csv", "y"), "trees", "mse", BOOSTING), frame[1::2]
    is_narrow = [
        np.isclose(model.predict_interval(rows), model.known.predict_interval(rows)).all(0)
        for rows in (known, new)
    ]
    has_twin = new.set_index(["height", "weight"]).index.isin(frame.set_index(["height", "weight"]).index)
    assert is_narrow[0].mean() > 0.8
    assert is_narrow[1].mean() < 0.08 < 0.15 < has_twin.mean()
    assert judged(model, new, new.y)[1] > 0.8
    inputs = model.encoding.apply(new[:9])
    np.testing.assert_allclose(
        torch.export.export(model.to_module(), (inputs,)).module()(inputs), model.scores(new[:9]), rtol=1e-5
    )


def test_a_measurement_as_the_group_is_not_stored_as_names_are():
    patients().assign(bmi=lambda frame: 25 + frame.weight).drop(columns="patient").to_csv(
        "t.csv", index=False
    )
    assert Table("t.csv", "y", group="bmi").load(0).group_names is None


def test_a_linear_model_stays_linear_and_a_few_groups_are_said_to_be_all_there_is(kernwerk):
    frame = patients().assign(site=lambda frame: np.arange(len(frame)) % 3)
    frame.to_csv("t.csv", index=False)
    command = "train data=table data.path=t.csv data.target=y model=linear solver=least_squares"
    run = kernwerk(command, "data.group=site data.drop=patient")
    assert "describe these groups only" in run.out + run.err
    assert "height, weight form 40 clusters" in run.out + run.err
    assert {"known/mse", "folds/mse"} <= run.metrics.keys()
    assert load(run.folder).known is None


def test_the_latest_rows_are_the_test_rows_of_a_series():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": series(random, 300, 1)[:, 0], "day": pd.date_range("2020", periods=300)})
    frame.assign(y=frame.x + series(random, 300, 1)[:, 0]).sample(frac=1).to_csv("t.csv", index=False)
    data = Table("t.csv", "y").load(0)
    (time,) = data.encoding.times
    assert 30 <= len(data.source) <= 120
    assert data.source.inputs[:, time].min() > data.train.inputs[:, time].max()


def test_a_birth_date_and_classes_in_runs_are_no_series():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 2))
    assert Dependence.of(split_of(x, x[:, 0] ** 2 + 0.3 * random.normal(size=400)), times=[0]) is None
    assert Dependence.of(Split(torch.tensor(x), torch.arange(400) // 100 % 2)) is None


def test_the_stored_model_of_a_series_knows_its_latest_rows_and_their_test_does_not(kernwerk):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=400), "x": random.normal(size=400)})
    frame["offer"] = (frame.index > 370) * (frame.index % 2)
    frame.assign(y=frame.x + 20 * frame.offer + series(random, 400, 1)[:, 0]).to_csv("t.csv", index=False)
    run = kernwerk("train data=table data.path=t.csv data.target=y model=linear solver=least_squares")
    effect = np.diff(load(run.folder).predict(frame[-1:].loc[[399, 399]].assign(offer=[0, 1])))
    assert effect == pytest.approx(20, abs=1)
    missed = frame.offer.sum() * 20**2 / run.metrics["source/rows"]
    assert min(run.metrics["source/mse"], run.metrics["source/baseline_mse"]) > 0.8 * missed
    assert run.metrics["source/mse_se"] > 0
    assert run.metrics["expected/mse"] == (run.metrics["source/mse"] + run.metrics["folds/mse"]) / 2
    assert "best guess for later rows" in run.out


@pytest.mark.slow
def test_later_rows_of_known_groups_that_drift_are_covered_and_earlier_ones_stay_accurate():
    columns, found = [*COLUMNS, "week"], []
    for seed in range(3):  # The coverage of twelve walks has a standard deviation of 0.06.
        random, frame = np.random.default_rng(seed), patients(12, 50, seed)
        frame["week"] = np.arange(len(frame)) % 50
        frame["y"] += 0.5 * random.normal(size=(12, 50)).cumsum(1).ravel()
        is_left_out, later = random.random(len(frame)) < 0.15, frame[frame.week >= 40]
        train, between = (frame[(frame.week < 40) & rows] for rows in (~is_left_out, is_left_out))
        train.to_csv("t.csv", index=False)
        models = [
            fit(Table("t.csv", "y", group="patient"), "trees", "mse", BOOSTING),
            MatrixKernelRegressor().fit(train[columns], train.y, train.patient),
        ]
        found.append([[judged(m, rows[columns], rows.y) for rows in (later, between)] for m in models])
    for (error, coverage, _), near in np.mean(found, 0):
        assert coverage > 0.8
        assert near[0] < error / 2


def test_a_module_that_cannot_be_copied_is_trained_all_the_same():
    patients().to_csv("t.csv", index=False)
    own = torch.nn.Linear(3, 1)
    own.twice = 2 * own.weight
    with pytest.warns(KernwerkWarning, match="cannot be copied"):
        assert fit(Table("t.csv", "y", group="patient"), own, "mse", trainer={"max_epochs": 1}).known is None


@pytest.mark.slow
def test_fit_and_the_estimator_cover_later_rows_where_a_random_split_does_not():
    found = []
    for random in map(np.random.default_rng, range(6)):
        x = series(random, 600, 3)
        y = x[:, 0] + series(random, 600, 1)[:, 0]
        with pytest.warns(KernwerkWarning, match="held out in blocks"):
            models = [MatrixKernelRegressor().fit(x[:300], y[:300])]
        data = Data(Shape((3,), ("y",)), split_of(x[:300], y[:300]))
        models += [
            fit(data, "trees", "mse", BOOSTING),
            MatrixKernelRegressor(kernels="rbf", cv=5).fit(x[:300], y[:300]),
        ]
        found.append([judged(model, x[300:], y[300:])[1] for model in models])
    estimator, trees, shuffled = np.mean(found, 0)
    assert min(estimator, trees) > 0.8 > shuffled


def test_the_estimator_serves_known_and_new_patients_whether_or_not_they_are_named():
    train, known, new = known_and_new(1)
    shuffled = MatrixKernelRegressor(cv=5).fit(train[COLUMNS], train.y)
    for groups, action in [(None, "ignore"), (train.patient, "error")]:
        with warnings.catch_warnings(action=action, category=KernwerkWarning):
            model = MatrixKernelRegressor().fit(train[COLUMNS], train.y, groups)
        error, coverage, width = judged(model, known[COLUMNS], known.y)
        assert error < 2 * WITHIN
        assert coverage > 0.8
        error, coverage, new_width = judged(model, new[COLUMNS], new.y)
        assert error < judged(shuffled, new[COLUMNS], new.y)[0]
        assert coverage > 0.8
        assert width < new_width / 3


@pytest.mark.slow
def test_classifiers_are_not_sure_of_new_patients_for_having_learned_the_known():
    train, known, new = (
        frame.assign(y=np.where(frame.y > 2 * frame.dose, "a", "b")) for frame in known_and_new()
    )
    train.to_csv("t.csv", index=False)
    model = fit(Table("t.csv", "y", group="patient"), "matrix_kernel", "mse", "block_descent")
    estimator = MatrixKernelClassifier().fit(train[COLUMNS], train.y, train.patient)
    shuffled = MatrixKernelClassifier(cv=5).fit(train[COLUMNS], train.y)

    def loss(model, rows):
        found = model.probabilities(rows) if hasattr(model, "known") else model.predict_proba(rows[COLUMNS])
        return log_loss(rows.y, found)

    for found in (model, estimator):
        assert loss(found, known) < 1.3 * loss(shuffled, known)
        assert loss(found, new) < 0.8 < loss(shuffled, new)  # A coin has 0.69.
    assert model.predict_set(new)[range(len(new)), (new.y == "b").astype(int)].mean() > 0.8


def test_a_module_of_ones_own_is_trained_once_and_loads_for_both_kinds_of_row():
    train, known, _ = known_and_new()
    train.to_csv("t.csv", index=False)

    def network():
        return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    own = network()
    model = fit(Table("t.csv", "y", group="patient"), own, "mse", trainer={"max_epochs": 2})
    assert {id(p) for p in own.parameters()} == {id(p) for p in model.model.parameters()}
    assert not {id(p) for p in own.parameters()} & {id(p) for p in model.known.model.parameters()}
    model.save("run")
    np.testing.assert_allclose(load("run", model=network()).predict(known), model.predict(known))
