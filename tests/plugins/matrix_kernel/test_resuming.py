"""A fit that goes on where other landmarks, or another route, would be chosen."""

import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import load, read_table
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.linalg import NystromFeatures
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from kernwerk_plugins.matrix_kernel._blocks import Spectrum, top_eigenpair
from reference.matrix_kernel import additive_problem, start_descent, take_steps

pytestmark = pytest.mark.usefixtures("undrawn")

MODEL = "data=table data.path=t.csv data.target=[A,B] model=matrix_kernel trainer.precision=64"
DESCENT = f"{MODEL} solver=block_descent solver.lam=0.001"
FITS = {
    "given rank": f"{DESCENT} model.rank=8",
    "rank by tolerance": f"{DESCENT} solver.route=low_rank model.by=column",
    "more features than rows": f"{DESCENT} solver.route=low_rank model.by=input",
    "gradient steps": f"{MODEL} loss=mse model.by=column solver.schedule=constant trainer.max_epochs=6",
}
UNFINISHED = Path(__file__).parents[2] / "stored/format_2_unfinished"

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def frame():
    frame = pd.DataFrame(np.hstack(additive_problem(150, 2, columns=3)), columns=[*"pqrAB"])
    frame.to_csv("t.csv", index=False)
    return frame


def draw_other_landmarks(monkeypatch):
    """As a GPU did in the releases that drew on it."""

    def landmarks():
        x = torch.linspace(0, 9, 150, dtype=torch.float64)[:, None]
        return NystromFeatures.by_pivoting(RBF(1.0), x, 8, "rbf").landmarks

    before, usual = landmarks(), torch.Tensor.exponential_
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda self, **given: usual(self, **given).flip(0))
    assert not torch.equal(landmarks(), before)


def begin(kernwerk, command):
    """Leaves the start of a fit in the folder `cut`, and returns the folder of the whole fit."""
    whole, cut = kernwerk(command), kernwerk(command, "trainer.max_epochs=2", out="cut")
    assert cut.metrics["solver/steps"] < whole.metrics["solver/steps"]
    return whole.folder


def assert_same_model(finished, folder, frame):
    assert finished.code == 0, finished.err
    np.testing.assert_allclose(load(finished.folder).predict(frame), load(folder).predict(frame), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rank by tolerance", "more features than rows", "gradient steps"])
def test_the_stored_landmarks_are_kept(name, kernwerk, frame, monkeypatch):
    command = f"{FITS[name]} trainer.accelerator=cpu trainer.max_epochs=6"
    whole = begin(kernwerk, command)
    draw_other_landmarks(monkeypatch)
    assert_same_model(kernwerk(command, "resume=true", out="cut"), whole, frame)


@pytest.mark.parametrize(("before", "after"), [("low_rank", "exact"), ("exact", "low_rank")])
def test_the_stored_route_is_kept_where_another_would_be_chosen(before, after):
    x, y = map(torch.tensor, additive_problem(100, 2, columns=3))
    whole, first = (start_descent(x, y, lam=0.001, route=before) for _ in range(2))
    take_steps(first, 2)
    second = start_descent(x, y, first.problem.model, lam=0.001, route=after)
    second.load_state_dict(first.state_dict())
    for solver in (whole, second):
        take_steps(solver, 500)
    assert second.finish()["low_rank"] == (before == "low_rank")
    torch.testing.assert_close(second.problem.model(x), whole.problem.model(x), atol=1e-6, rtol=0)


@pytest.mark.parametrize("rows", [300, 1100])
def test_an_average_goes_on_exactly_whether_it_holds_rows_or_moments(rows):
    x, y = map(torch.tensor, additive_problem(rows, 2, columns=3))
    x[:, 2] = x[:, 2] > 0
    first = start_descent(x, y, tol=1e-5)
    take_steps(first, 2)
    second = start_descent(x, y, deepcopy(first.problem.model), tol=1e-5)
    second.load_state_dict(deepcopy(first.state_dict()))
    for solver in (first, second):
        take_steps(solver, 5)
    torch.testing.assert_close(second.problem.model(x), first.problem.model(x), atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_run_of_format_2_keeps_its_landmarks(device, kernwerk, monkeypatch):
    shutil.copytree(UNFINISHED, ".", dirs_exist_ok=True)
    if device == "cpu":
        draw_other_landmarks(monkeypatch)
    command = Path("low_rank/command.txt").read_text()
    assert kernwerk(command, f"resume=true trainer.accelerator={device}", out="low_rank").code == 0
    scores = load("low_rank").scores(read_table("table.csv")[:20])
    np.testing.assert_allclose(scores, np.loadtxt("low_rank/scores.txt", ndmin=2), atol=1e-6)


@needs_gpu
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")], ids="-".join)
@pytest.mark.parametrize("name", ["given rank", "rank by tolerance", "gradient steps"])
def test_a_fit_changes_its_device(name, devices, kernwerk, frame):
    command = FITS[name].replace("solver.lam", "solver.tol=1e-4 solver.lam")
    first, second = (f"{command} trainer.accelerator={device} trainer.devices=1" for device in devices)
    whole = begin(kernwerk, first)
    resumed = kernwerk(second, "resume=true", out="cut")
    assert resumed.code == 0, resumed.err
    # A GPU finds its eigenvectors by other methods, so the two fits agree as far as solver.tol asks.
    np.testing.assert_allclose(load(resumed.folder).predict(frame), load(whole).predict(frame), atol=1e-3)


def test_probes_do_not_depend_on_the_default_dtype():
    """Under trainer.precision=64 Lightning changes it for a step, but not while a fit is restored."""
    x, y = additive_problem(300, 2, columns=3)
    model = MatrixKernelRegressor(kernels="laplacian", lam=1e-4, ridge_step="preconditioned_cg", cv=2)
    usual = model.fit(x, y).history_["objective"]
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(model.fit(x, y).history_["objective"], usual)
    finally:
        torch.set_default_dtype(torch.float32)


@needs_gpu
def test_every_draw_is_the_same_on_a_gpu():
    x, y = additive_problem(300, 2, columns=3)
    on_cpu, on_gpu = (MatrixKernelRegressor(rank=8, lam=0.01, device=d).fit(x, y) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu.predict(x), on_cpu.predict(x), atol=1e-3)

    # A whole fit cannot show these draws, since its loops stop at other steps on a GPU.
    def draws(matrix):
        # Both are far from exact on this matrix, so they show their random start.
        sketch = Spectrum.from_sketch(matrix.matmul, matrix, 5)
        return sketch.values.cpu(), top_eigenpair(matrix)[1].abs().cpu()

    matrix = torch.linspace(1, 2, 2000, dtype=torch.float64).diag()
    torch.testing.assert_close(draws(matrix.cuda()), draws(matrix), atol=1e-4, rtol=0)
