"""Real packages, installed by pip into a temporary folder: the example, and what `plugins new` writes."""

import os
import re
import site
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler

from kernwerk import Data, Shape, Split, build, fit, load

pytestmark = pytest.mark.usefixtures("undrawn")

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "kernwerk-robust"
TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"


def python(*words, **options):
    finished = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def pip_install(target, *what):
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", target, *what)
    return target


@pytest.fixture(scope="session")
def example_site(tmp_path_factory):
    return pip_install(tmp_path_factory.mktemp("site"), EXAMPLE)


@pytest.fixture
def example(example_site, add_site):
    add_site(example_site)


def test_the_example_passes_the_check(example, kernwerk):
    finished = kernwerk("plugins check kernwerk-robust")
    assert finished.code == 0, finished.out
    checked = [line.split()[2] for line in finished.out.splitlines()[:-1]]
    assert {*checked} == {"nystrom", "huber", "matern32", "reweighted", "spoiled", "breakdown", "robust"}


def test_the_experiment_chooses_all_four_components(example, kernwerk, table):
    finished = kernwerk("experiment=robust", TABLE)
    assert finished.metrics["source/relative_rmse"] < 0.2
    predictor = load(finished.folder)
    config = predictor.config
    assert [config[kind]["_name_"] for kind in ("model", "loss", "solver")] == [
        "nystrom",
        "huber",
        "reweighted",
    ]
    assert config["model"]["kernel"] == {"_name_": "matern32", "scale": 2}
    assert np.std(predictor.predict(table[0]) - table[0]["y"]) < 0.2 * table[0]["y"].std()
    assert "of fixed features only" in kernwerk("model=mlp solver=reweighted").error

    stored = torch.load(finished.folder / "model.ckpt")
    stored["config"]["model"]["kernel"]["_name_"] = "matern"  # As the example once named it.
    torch.save(stored, "earlier.ckpt")
    assert (load("earlier.ckpt").predict(table[1]) == predictor.predict(table[1])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [
        "model=linear loss=hsic loss.input_kernel=matern32 loss.residual_kernel=matern32 solver.lr=0.03",
        "model=matrix_kernel model.kernels=[matern32] solver=block_descent solver.lam=0.0001",
        "model=nystrom model.landmarks=20 loss=huber solver.lr=0.05",
    ],
)
def test_the_components_work_with_the_built_in_ones(example, kernwerk, table, choice):
    finished = kernwerk(TABLE, choice, "trainer.max_epochs=15")
    assert finished.metrics["source/relative_rmse"] < 0.25


def test_the_task_shows_that_outliers_move_only_the_control(example, kernwerk):
    finished = kernwerk("breakdown shares=[0,0.2] logger=csv")
    # A fifth of the targets are 10 too high, which lifts a least-squares fit by 2.
    assert finished.metrics["squared/worst_mae"] == pytest.approx(2, abs=0.2)
    assert finished.metrics["huber/worst_mae"] < 0.2
    assert len(pd.read_csv(finished.folder / "csv/metrics.csv")["huber"].dropna()) == 2


def test_the_kernel_finds_a_granger_edge(example, kernwerk):
    series = np.random.default_rng(0).normal(size=(200, 3))
    series[1:, 2] += series[:-1, 0] ** 2
    pd.DataFrame(series, columns=list("abc")).to_csv("series.csv", index=False)
    finished = kernwerk("granger data.path=series.csv lags=1 kernels=[matern32]")
    assert finished.code == 0, finished.err
    edges = pd.read_csv(finished.folder / "edges.csv").query("selected")
    assert edges[["cause", "effect"]].to_numpy().tolist() == [["a", "c"]]


def commands_of(page):
    return re.findall(r"^kernwerk (?!plugins new)(.*)", page.read_text(encoding="utf-8"), re.MULTILINE)


def test_the_commands_of_the_example_have_valid_keys(example, kernwerk):
    commands = [line for line in commands_of(EXAMPLE / "README.md") if not line.startswith("plugins")]
    assert len(commands) == 8
    for command in commands:
        finished = kernwerk(command, "--cfg job")
        assert finished.code == 0, finished.err


def test_the_manual_builds_a_plugin_with_a_solver(kernwerk, add_site, tmp_path):
    assert kernwerk("plugins new kernwerk-lasso").code == 0
    target = pip_install(tmp_path / "site", "-e", "./kernwerk-lasso")
    page = ROOT / "docs/plugins.md"
    with Path("kernwerk-lasso/src/kernwerk_lasso/__init__.py").open("a", encoding="utf-8") as module:
        module.writelines(re.findall(r"```python(\n.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
    add_site(tmp_path)
    site.addsitedir(str(target))
    check, train = map(kernwerk, commands_of(page))
    assert check.code == 0, check.out
    assert 0 < train.metrics["solver/nonzero"] < 100

    x = torch.randn(200, 5, dtype=torch.float64)
    y = x[:, :1] + x[:, 1:2] / 2 + torch.randn(200, 1)
    solver = build("solver", {"_name_": "lasso", "alpha": 0.1})
    solver.validation_fraction = 0
    found = fit(Data(Shape((5,), ("y",)), Split(x, y)), "linear", "mse", solver, intervals=False).predict(x)
    scaled = StandardScaler().fit_transform(x)
    expected = Lasso(0.1 * y.std(correction=0).item()).fit(scaled, y[:, 0]).predict(scaled)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_new_package_and_the_example_pass_their_own_tests(kernwerk, tmp_path, example_site):
    # The folder has the module's name and lies in the working directory, where it must not hide it.
    assert 'pip install -e "./heavy_tail[test]"' in kernwerk("plugins new heavy_tail").out
    sites = [str(pip_install(tmp_path / "site", "-e", "./heavy_tail")), str(example_site)]
    arguments = ["heavy_tail", str(EXAMPLE), "-c", os.devnull, "--rootdir", ".", "-p", "no:cacheprovider"]
    code = (
        f"import site, pytest; [*map(site.addsitedir, {sites})]; raise SystemExit(pytest.main({arguments}))"
    )
    # Two tests of the new package, and eight of the example.
    assert "10 passed" in python("-c", code, env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})


def test_hyphens_and_capitals_become_a_module_name(kernwerk):
    assert "loss.input_kernel=my_kernel" in kernwerk("plugins new Kernwerk-My-Kernel").out
    assert "class MyKernel(" in Path("Kernwerk-My-Kernel/src/kernwerk_my_kernel/__init__.py").read_text()


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        *(([name], "cannot name a package") for name in ("3d", "a b", "../up", "a.b", "é", "a-", "")),
        (["taken"], "exists already"),
        ([], "Give one name"),
        (["a", "b"], "Give one name"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(kernwerk, tmp_path, names, cause):
    Path("taken").mkdir()
    assert cause in kernwerk("plugins new", names).error
    assert list(tmp_path.rglob("*")) == [tmp_path / "taken"]
