"""The quick reproductions of the slides, and the parts that they are made of."""

import re
import sys

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from kernwerk import KernwerkError
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier
from pages import SCRIPTS, Page
from reproductions import caltech, caltech_kernels, drosophila, stocks, stocks_methods
from reproductions.kept import folder_for, kept
from reproductions.mrce import MRCE

PAGE = SCRIPTS / "reproductions/matrix-kernels.md"


@pytest.fixture
def reproduce(tmp_path):
    """Runs a quick reproduction into an emptied copy of its page, and gives that page's table rows."""
    page = tmp_path / PAGE.name
    markers = re.findall(r"<!-- \S+ -->\n", PAGE.read_text(encoding="utf-8"))
    page.write_text("".join(markers), encoding="utf-8")

    def run(module):
        module.run(Page(page), tmp_path / "work", quick=True)
        text = page.read_text(encoding="utf-8")
        figures = re.findall(r"\]\((figures/.*?)\)", text)
        assert figures
        assert all((tmp_path / name).exists() and (PAGE.parent / name).exists() for name in figures)
        return {
            name: {row[0]: row[1:] for row in (line[2:-2].split(" | ") for line in body.splitlines())}
            for name, body in re.findall(r"<!-- ([a-z-]+) -->\n(.*?)<!--", text, re.DOTALL)
        }

    return run


@pytest.mark.slow
def test_stocks_match_the_slides_where_nothing_is_tuned(real_data, reproduce):
    real_data("stock04/stock04.csv")
    tables = reproduce(stocks)
    rows = list(tables["stocks-table"].values())[2:]
    assert [float(row[0]) for row in rows] == pytest.approx(stocks.SLIDES["lasso"], abs=0.011)
    assert [float(row[1].split()[0]) for row in rows] == pytest.approx(stocks.SLIDES["OLS"], abs=0.011)
    for name in ("lasso", "MRCE", "FES", "IKL", "OKL", "IOKL", "IOKL, unscaled"):
        assert 0.55 < float(tables["stocks-averages"][name][1]) < 0.85
    assert tables["stocks-output-kernel"]["IOKL, unscaled"][0] == "GM and Ford"


def test_caltech_solvers_agree_and_a_second_run_computes_nothing(real_data, reproduce, capsys):
    real_data("caltech101/caltech101.zip")
    tables = reproduce(caltech)
    exact, inexact, default = (float(tables["caltech-solvers"][name][5]) for name in caltech.SOLVERS)
    assert inexact == pytest.approx(exact, rel=0.01)
    assert 0.8 * exact < default <= exact
    assert float(tables["caltech-accuracy"]["plain average"][1].rstrip("%")) > 50  # Of four classes.
    assert "Computing" in capsys.readouterr().out
    assert reproduce(caltech) == tables
    assert "Computing" not in capsys.readouterr().out


@pytest.mark.slow
def test_drosophila_models_differ_and_beat_the_mean(real_data, reproduce):
    real_data("drosophila/expression.csv")
    real_data("drosophila/groups35.csv")
    rows = reproduce(drosophila)["drosophila-errors"]
    errors = [float(rows[name][0]) for name in ("linear", "non-linear, output kernel")]
    assert max(errors) < 1
    assert errors[0] != errors[1]


@pytest.mark.parametrize("module", [stocks, caltech, drosophila])
def test_a_missing_file_gives_one_line(module, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNWERK_DATA", str(tmp_path))
    with pytest.raises(KernwerkError, match=r"\A\S+ was not found\. Get it from .* KERNWERK_DATA=DIR\.\Z"):
        module.run(Page(), tmp_path, quick=True)


def test_what_caltech_lacks_is_named(tmp_path, monkeypatch):
    (tmp_path / "images.zip").write_text("no archive")
    with pytest.raises(KernwerkError, match="must be a zip file that holds train/"):
        caltech_kernels.images_of(tmp_path / "images.zip", "train")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(KernwerkError, match=r"huggingface_hub is missing.*reproduce"):
        caltech_kernels.pretrained()


def test_a_course_ends_where_the_estimator_does():
    labels = np.arange(90) % 3
    views = np.random.default_rng(0).normal(labels[:, None], 1, (2, 90, 2))
    grams = np.array([np.exp(-(cdist(view, view[:45]) ** 2)) for view in views])
    kernels = caltech_kernels.Kernels(grams[:, :45], grams[:, 45:], labels[:45], labels[45:])
    found = caltech.course(kernels, {})
    model = MatrixKernelClassifier(kernels="precomputed", standardize=False, lam=caltech.LAM, p=caltech.P)
    model.fit(kernels.train, kernels.train_labels)
    assert found["objective"] == pytest.approx(model.history_["objective"])
    assert found["accuracy"][-1] == model.score(kernels.test, kernels.test_labels)


@pytest.fixture
def regression():
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 5))
    y = x[:, :2] @ random.normal(size=(2, 3)) + random.normal(size=(60, 3)) + random.normal(size=(60, 1))
    return x - x.mean(0), y - y.mean(0)


def test_mrce_meets_its_optimality_conditions(regression):
    x, y = regression
    model = MRCE(alpha=0.1, beta=0.2).fit(x, y + 5)
    residuals, used = y + 5 - model.predict(x), model.coef_ != 0
    pull = x.T @ residuals @ model.precision_ / len(x)
    assert 0 < used.sum() < used.size
    assert pull[used] == pytest.approx(0.1 * np.sign(model.coef_[used]), abs=0.005)
    assert np.abs(pull[~used]).max() <= 0.1
    slack = np.linalg.inv(model.precision_) - residuals.T @ residuals / len(x)
    assert slack == pytest.approx(0.2 * (np.sign(model.precision_) - np.eye(3)), abs=0.005)


def test_fes_is_trace_norm_regression(regression):
    x, y = regression
    model = stocks_methods.searched()["FES"][0].set_params(lam=1.0, tol=1e-8).fit(x, y)
    coefficients = model.predict(np.eye(5))
    trace_norm = np.linalg.norm(coefficients, "nuc")
    # Optimal under (λ/τ)·|B|²: the loss's gradient is that multiple of a subgradient of the norm.
    pull = x.T @ (y - x @ coefficients) / len(x) / (trace_norm / 3)
    assert np.linalg.norm(pull, 2) == pytest.approx(1, abs=1e-3)
    assert np.sum(pull * coefficients) == pytest.approx(trace_norm, rel=1e-3)


def test_kept_work_belongs_to_its_data(tmp_path):
    data, found = tmp_path / "data", []
    for content, value in (("a", 1), ("a", 2), ("b", 3)):
        data.write_text(content)
        found.append(kept(folder_for(tmp_path, data), "work", dict, {"value": value})["value"])
    assert found == [1, 1, 3]
