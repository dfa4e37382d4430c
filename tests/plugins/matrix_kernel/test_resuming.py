"""A fit that goes on where other landmarks, or another route, would be chosen."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from kernwerk import load, read_table
from kernwerk_plugins.linalg import _cholesky
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from kernwerk_plugins.matrix_kernel._routes import choice
from kernwerk_plugins.matrix_kernel._solvers import spectral
from kernwerk_plugins.matrix_kernel._solvers.sylvester import Spectrum
from reference.matrix_kernel import additive_problem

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
    frame = pd.DataFrame(np.hstack(additive_problem(300, 2, columns=3)), columns=[*"pqrAB"])
    frame.to_csv("t.csv", index=False)
    return frame


def draw_other_landmarks(monkeypatch):
    """As a GPU did in the releases that drew on it."""
    usual = _cholesky.pivoted_cholesky

    def backwards(block, diagonal, *limits):
        order = torch.arange(len(diagonal)).flip(0)
        found = usual(lambda i, j: block(order[i], order[j]), diagonal[order], *limits)
        return found._replace(rows=found.rows[:, order], pivots=order[found.pivots])

    monkeypatch.setattr(_cholesky, "pivoted_cholesky", backwards)


def begin(kernwerk, command):
    """Leaves the start of a fit in the folder `cut`, and returns the folder of the whole fit."""
    whole, cut = kernwerk(command), kernwerk(command, "trainer.max_epochs=2", out="cut")
    assert cut.metrics["solver/steps"] < whole.metrics["solver/steps"]
    return whole.folder


def assert_same_model(finished, folder, frame):
    assert finished.code == 0, finished.err
    np.testing.assert_allclose(load(finished.folder).predict(frame), load(folder).predict(frame), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_the_stored_landmarks_are_kept(name, kernwerk, frame, monkeypatch):
    whole = begin(kernwerk, f"{FITS[name]} trainer.accelerator=cpu")
    draw_other_landmarks(monkeypatch)
    assert_same_model(kernwerk(FITS[name], "trainer.accelerator=cpu resume=true", out="cut"), whole, frame)
    other = kernwerk(FITS[name], "trainer.accelerator=cpu trainer.max_epochs=1").folder
    assert not torch.equal(*(load(run).model.expansion.terms[-1].landmarks for run in (whole, other)))


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0, 1e12), (1e12, 0)])
def test_the_stored_route_is_kept_where_the_memory_differs(before, after, kernwerk, frame, monkeypatch):
    monkeypatch.setattr(choice, "AUTO_EXACT_BYTES", before)
    whole = begin(kernwerk, f"{DESCENT} trainer.accelerator=cpu")
    monkeypatch.setattr(choice, "AUTO_EXACT_BYTES", after)
    resumed = kernwerk(DESCENT, "trainer.accelerator=cpu resume=true", out="cut")
    assert resumed.metrics["solver/low_rank"] == (before == 0)
    assert_same_model(resumed, whole, frame)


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
    matrix = torch.linspace(1, 2, 50, dtype=torch.float64).diag()
    usual = Spectrum.sketched(matrix.matmul, matrix, 5)
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(Spectrum.sketched(matrix.matmul, matrix, 5).values, usual.values)
    finally:
        torch.set_default_dtype(torch.float32)


@needs_gpu
def test_every_draw_is_the_same_on_a_gpu():
    x, y = additive_problem(300, 2, columns=3)
    on_cpu, on_gpu = (MatrixKernelRegressor(rank=8, lam=0.01, device=d).fit(x, y) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu.predict(x), on_cpu.predict(x), atol=1e-3)

    def draws(matrix):
        # Both are far from exact on this matrix, so they show their random start.
        sketch = Spectrum.sketched(matrix.matmul, matrix, 5)
        return sketch.values.cpu(), spectral.top_eigenpair(matrix)[1].abs().cpu()

    matrix = torch.linspace(1, 2, 2000, dtype=torch.float64).diag()
    torch.testing.assert_close(draws(matrix.cuda()), draws(matrix), atol=1e-4, rtol=0)
