import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernwerk import load
from kernwerk_plugins.shift._compare.methods import Method
from kernwerk_plugins.shift._compare.outcome import MethodOutcome
from kernwerk_plugins.shift._diagnosis import verdict
from kernwerk_plugins.shift._diagnosis.choice import recommended
from kernwerk_plugins.shift._diagnosis.findings import Finding
from kernwerk_plugins.shift._statistics import Interval
from reference.processes import output_of, started

QUICK = "compare data.path=sites.csv data.target=y model=linear trainer.max_steps=5 trainer.devices=1 seeds=2"
HOSTILE = "=<script>$a^$"


@pytest.fixture
def sites():
    random = np.random.default_rng(0)
    site = np.repeat([0, 1, 2], 120)
    x, idle = random.normal(site, 1), random.normal(size=360)
    y = x + 0.5 * x**2 + random.normal(0, 0.3, 360)
    frame = pd.DataFrame({"site": np.array(["+a", "<b>", "c"])[site], HOSTILE: x, "idle": idle, "y": y})
    frame.to_csv("sites.csv", index=False)
    return frame


def test_a_whole_comparison(kernwerk, sites):
    finished = kernwerk(QUICK, "data.group=site")
    metrics, table = finished.metrics, pd.read_csv(finished.folder / "comparison.csv")
    methods = ["mse", "hsic", "hsic+mse", "group_dro", "ridge", "anchor", "boosting", "kernel", "stack"]
    assert table["method"].unique().tolist() == methods
    groups = table[table["scope"] == "group"]
    assert groups["group"].tolist() == ["'+a", "<b>", "c"] * 9
    np.testing.assert_allclose(groups["bias"] ** 2 + groups["spread"] ** 2, groups["error"])
    for name, rows in groups.groupby("method"):
        assert metrics[f"{name}/error"] == pytest.approx(rows["error"].mean())
        assert metrics[f"{name}/worst_group_error"] == pytest.approx(rows["error"].max())
    features = sites[[HOSTILE, "idle"]]
    for (_, row), site in zip(
        groups[groups["method"] == "ridge"].iterrows(), ["+a", "<b>", "c"], strict=True
    ):
        out, alpha = sites["site"] == site, float(row["setting"].removeprefix("alpha="))
        peer = make_pipeline(StandardScaler(), Ridge(alpha)).fit(features[~out], sites["y"][~out])
        assert row["error"] == pytest.approx(
            np.mean((peer.predict(features[out]) - sites["y"][out]) ** 2), rel=1e-3
        )
    assert metrics["ridge/error"] > 1.5 * metrics["ridge/random_cv_error"]
    dependence = pd.read_csv(finished.folder / "dependence.csv").query("method == 'mse'").set_index("feature")
    assert dependence["q_value"][f"'{HOSTILE}"] < 0.05 < dependence["q_value"]["idle"]

    assert "\nHSIC " in finished.out
    assert "HSIC helped" not in finished.out
    assert metrics["compare/hsic_helped"] == 0
    assert "Recommended: kernel" in finished.out
    assert metrics["recommended/error"] == pytest.approx(min(metrics[f"{m}/error"] for m in methods))
    assert metrics["stack/weight/kernel"] + metrics["stack/weight/boosting"] > 0.9  # The rest are linear.
    predicted = kernwerk(f"predict run={finished.folder} data.path=sites.csv interval=0.9")
    answers = pd.read_csv(predicted.folder / "predictions.csv").iloc[:, -1]
    assert np.mean((answers - sites["y"]) ** 2) < metrics["kernel/random_cv_error"]

    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed((finished.folder / "report.html").read_text())
    assert tags.count("svg") == 4  # The kernel's residuals depend on no column, so that plot is left out.
    assert not {"script", "b", "link", "img"} & set(tags)

    coverage = predicted.metrics["predict/coverage"]  # On rows that it was fitted to.
    assert coverage == pytest.approx(0.9, abs=0.032)
    assert coverage > 0.9


@pytest.mark.slow
def test_a_groups_targets_do_not_reach_its_own_predictions(kernwerk, sites):
    def held_out():
        folder = kernwerk(QUICK, "data.group=site losses=[] baselines=[ridge,anchor] seeds=1").folder
        return pd.read_csv(folder / "comparison.csv").query("scope == 'group' and group == 'c'")

    before = held_out()
    sites.assign(y=sites["y"] - 50 * (sites["site"] == "c")).to_csv("sites.csv", index=False)
    after = held_out()
    assert after["setting"].tolist() == before["setting"].tolist()
    np.testing.assert_allclose(after["bias"], before["bias"] - 50)
    np.testing.assert_allclose(after["spread"], before["spread"])


@pytest.mark.slow
def test_two_processes_share_the_fits_and_find_the_same(kernwerk, sites):
    few = f"{QUICK} data.group=site losses=[] baselines=[ridge] seeds=1"
    with started(f"kernwerk {few} trainer.devices=all out=shared", OMP_NUM_THREADS="2") as job:
        assert "Warning" not in output_of(job)
    shared = json.loads(Path("shared/metrics.json").read_text())
    assert shared == pytest.approx(kernwerk(few).metrics, rel=1e-4)


@pytest.mark.slow
def test_two_processes_refit_a_module_that_cannot_be_pickled(sites):
    Path("own.py").write_text(
        "import torch\n"
        "class Line(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(2, 1)\n"
        "        self.helper = lambda: None\n"
    )
    few = f"{QUICK.replace('model=linear', 'model._target_=own.Line')} data.group=site losses=[] baselines=[]"
    with started(f"kernwerk {few} seeds=1 trainer.devices=2 out=shared", PYTHONPATH=".") as job:
        assert "Recommended: mse" in output_of(job)
    assert load("shared", model=torch.nn.Linear(2, 1)).predict(sites).shape == (360,)


def test_classes_against_a_test_file(kernwerk, sites):
    sites["y"] = np.where(sites["idle"] > 0, "up", "down")
    sites[:240].to_csv("sites.csv", index=False)
    sites[240:].iloc[:, ::-1].to_csv("new.csv", index=False)
    finished = kernwerk(QUICK, "data.test_path=new.csv losses=[mae] baselines=[ridge,anchor] seeds=1")
    table = pd.read_csv(finished.folder / "comparison.csv").query("scope == 'group'")
    assert table[["method", "rows"]].to_numpy().tolist() == [
        [m, 120] for m in ("cross_entropy", "mae", "ridge", "stack")
    ]
    assert finished.metrics["recommended/error"] < 0.2 < finished.metrics["compare/guess_error"]
    assert "HSIC" not in finished.out
    assert load(finished.folder).probabilities(sites).shape == (360, 2)
    assert load(finished.folder).predict_set(sites)[range(360), 1 * (sites["y"] == "up")].mean() > 0.85


LINEAR = f"{QUICK} solver=least_squares losses=[] baselines=[]"


@pytest.mark.slow
def test_noise_is_not_recommended_and_a_tiny_test_file_is_no_crash(kernwerk, sites):
    sites[:3].to_csv("new.csv", index=False)
    assert "has only 3 rows" in kernwerk(LINEAR, "data.test_path=new.csv data.group=site").err
    assert "Do not rely on it" in kernwerk(LINEAR, "data.group=site data.target=idle").out


@pytest.mark.slow
def test_a_site_in_two_spellings_is_one_group_and_units_do_not_weigh_targets(kernwerk, sites):
    both = "data.group=site data.target=[y,idle]"
    before = kernwerk(LINEAR, both).metrics
    sites.loc[::3, "site"] = sites["site"].str.upper()
    sites.assign(idle=1000 * sites["idle"]).to_csv("sites.csv", index=False)
    assert kernwerk(LINEAR, both).metrics == pytest.approx(before, rel=1e-4)


def test_resume_does_not_replace_another_run(kernwerk, sites):
    kernwerk("data=table data.path=sites.csv data.target=y model=linear solver=least_squares", out="kept")
    assert "had task=train" in kernwerk(LINEAR, "data.group=site resume=true", out="kept").error


@pytest.mark.parametrize("loss", ["feature_hsic", "group_hsic"])
def test_every_hsic_loss_counts_as_one(loss, kernwerk, sites):
    assert "loss is the control" in kernwerk(QUICK, f"data.group=site loss={loss}").error


def test_a_loss_that_the_solver_cannot_fit_is_left_out_with_a_warning(kernwerk, sites):
    finished = kernwerk(QUICK, "data.group=site solver=least_squares losses=[hsic] baselines=[]")
    assert "hsic/error" not in finished.metrics
    assert "hsic is left out: solver=least_squares cannot fit" in finished.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "data.group=COLUMN"),
        ("data.group=sit", "Did you mean 'site'"),
        ("data.group=idle", "no column of groups"),
        ("data.group=y", "the target and the group"),
        ("data.group=site losses=[hsci]", "Did you mean 'hsic'"),
        ("data.group=site baselines=[rigde]", "ridge"),
        ("data.group=site model=cnn", "needs images"),
        ("data.group=site solver=least_squares loss=mae", "solver=gradient"),
        ("data.group=site loss=hsic", "loss is the control"),
    ],
)
def test_mistakes(overrides, message, kernwerk, sites):
    finished = kernwerk(QUICK, overrides)
    assert message in finished.error
    assert not finished.folder.exists()


@pytest.mark.parametrize(
    ("interval", "by_group", "opening", "choice"),
    [
        ((-0.2, -0.3, -0.1), [-1, -1, 1], "HSIC helped: hsic has 20.0% less", "hsic"),
        ((-0.2, -0.3, -0.1), [-1, 1, 1], "HSIC may have helped", "hsic"),
        ((-0.2, -0.5, 0.1), [-1, -1, -1], "HSIC may have helped", "hsic"),
        ((-0.002, -0.003, -0.001), [-1, -1, -1], "HSIC did not help: it made no clear", "mse"),
        ((0.2, 0.1, 0.3), [1, 1, 1], "HSIC did not help: it made the model worse", "mse"),
    ],
)
def test_the_verdict(interval, by_group, opening, choice):
    plain = MethodOutcome(Method("mse", "", "", {}, "control"), None, None, [], "")
    control = Finding(plain, None, 1.0, None, Interval(0, 0, 0), 1.0, pd.DataFrame({"difference": by_group}))
    other = replace(plain, method=Method("hsic", "", "", {}, "loss", uses_hsic=True))
    findings = [
        control,
        replace(control, outcome=other, error=1 + interval[0], difference=Interval(*interval)),
    ]
    assert verdict.describe_hsic(findings, None).line.startswith(opening)
    assert recommended(findings, None).name == choice
    findings[1] = replace(findings[1], outcome=replace(other, fallbacks=1.0))
    assert verdict.describe_hsic(findings, None).line.startswith("HSIC did not help: its fits mostly ended")
    assert recommended(findings, None).name == "mse"


@pytest.mark.parametrize(
    ("control", "ridge", "stack", "members", "choice"),
    [
        (1, 1.1, 0.999, 2, "stack"),
        (1, 1.1, 1.001, 2, "mse"),
        (1, 0.95, 0.96, 2, "ridge"),
        (2, 1, 0.9, 1, "stack"),
        (2, 1, 0.995, 1, "ridge"),  # It is all that is left of the stack.
        (1, 1.005, 0.999, 1, "mse"),
        (1, [0.8, 1.0, 0.9], [0.9, 0.9, 0.93], 2, "stack"),  # Ridge's lead is within its standard error.
        (1, [0.8, 0.9, 0.9], [0.9, 0.9, 0.95], 2, "ridge"),
        (0.905, [0.8, 1.0, 0.9], [0.9, 0.9, 0.93], 2, "ridge"),  # The stack lost to the control.
    ],
)
def test_the_choice_follows_the_table(control, ridge, stack, members, choice):
    def finding(name, error, members=()):
        method = Method(name, "", "", {}, "baseline", is_centred=True)
        outcome = MethodOutcome(method, None, None, [], "", members=members)
        groups = pd.DataFrame({"error": np.broadcast_to(error, 3)})
        return Finding(outcome, None, np.mean(error), None, Interval(0, 0, 0), 0, groups)

    findings = [finding("mse", control), finding("ridge", ridge)]
    findings.append(finding("stack", stack, [(each.outcome, np.ones(1)) for each in findings[-members:]]))
    assert recommended(findings, None).name == choice
