import json
import os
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
@pytest.mark.usefixtures("forked")
def test_two_processes_share_the_fits_of_a_module_that_cannot_be_pickled(kernwerk, sites, monkeypatch):
    Path("own_line.py").write_text(
        "import torch\n"
        "class Line(torch.nn.Linear):\n"
        "    def __init__(self):\n"
        "        super().__init__(2, 1)\n"
        "        self.helper = lambda: None\n"
    )
    few = f"{QUICK.replace('model=linear', 'model._target_=own_line.Line')} data.group=site"
    few += " losses=[mae] baselines=[] stack=false seeds=1"
    paths = os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])
    with started(
        f"kernwerk {few} trainer.devices=all out=shared", OMP_NUM_THREADS="2", PYTHONPATH=paths
    ) as job:
        output = output_of(job)
    assert "Recommended: m" in output
    assert "Warning" not in output
    monkeypatch.syspath_prepend(Path.cwd())
    shared = json.loads(Path("shared/metrics.json").read_text())
    assert shared == pytest.approx(kernwerk(few).metrics, rel=1e-4)
    assert load("shared", model=torch.nn.Linear(2, 1)).predict(sites).shape == (360,)


@pytest.mark.usefixtures("undrawn")
def test_stacked_fits_resume_to_the_same_numbers_in_other_company(kernwerk, sites, count_fits):
    command = f"{QUICK} data.group=site losses=[mae] baselines=[] seeds=1"
    with count_fits() as every:
        whole = kernwerk(command).metrics
    with count_fits(stop=len(every) - 1):
        assert kernwerk(command, out="cut").code != 0
    stored = sorted(Path("cut/.fits").iterdir())
    for file in stored[::2]:
        file.unlink()
    with count_fits() as rest:
        assert kernwerk(command, "resume=true", out="cut").metrics == whole
    assert 2 < len(rest) < len(every) - len(stored) // 2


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


LINEAR = f"{QUICK} solver=least_squares losses=[] baselines=[] seeds=1"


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
    assert "loss is the plain loss" in kernwerk(QUICK, f"data.group=site loss={loss}").error


def test_a_loss_that_the_solver_cannot_fit_is_left_out_and_a_tiny_test_file_is_no_crash(kernwerk, sites):
    sites[:3].to_csv("new.csv", index=False)
    finished = kernwerk(LINEAR, "data.group=site data.test_path=new.csv losses=[hsic]")
    assert "has only 3 rows" in finished.err
    assert "hsic/error" not in finished.metrics
    assert "hsic is left out: solver=least_squares cannot fit" in finished.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "data.group=COLUMN"),
        ("data.group=sit", "Did you mean 'site'"),
        ("data.group=idle", "too many for groups"),
        ("data.group=y", "the target and the group"),
        ("data.group=site losses=[hsci]", "Did you mean 'hsic'"),
        ("data.group=site baselines=[rigde]", "ridge"),
        ("data.group=site model=cnn", "needs images"),
        ("data.group=site solver=least_squares loss=mae", "it minimises the squared error only"),
        ("data.group=site loss=hsic", "loss is the plain loss"),
        ("data.group=site seeds=0", "seeds is 0"),
        ("data.group=site max_folds=1", "max_folds is 1"),
    ],
)
def test_mistakes(overrides, message, kernwerk, sites):
    finished = kernwerk(QUICK, overrides)
    assert message in finished.error
    assert not finished.folder.exists()
