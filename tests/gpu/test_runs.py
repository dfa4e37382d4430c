"""Every solver trains, resumes and predicts on a GPU as on the CPU. This needs an installed Kernwerk."""

import os
import warnings
from importlib.metadata import entry_points

import numpy as np
import pandas as pd
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kernwerk import Data, KernwerkError, Shape, Split, fit_many
from kernwerk_plugins.hsic import hsic
from kernwerk_plugins.kernels import RBF
from reference import hsic as reference
from reference.devices import DEVICE, assert_near, needs_gpu, needs_two_gpus, sample, value_and_gradients
from reference.plots import blank_plots

if not entry_points(group="kernwerk"):
    pytest.skip("needs an installed Kernwerk", allow_module_level=True)

NETWORK = "model.width=8 model.dropout=0 solver=gradient solver.schedule=constant"
KERNEL = "model=matrix_kernel solver=block_descent solver.lam=0.01"
DEFAULT_KERNEL = "data.target=[y,z] model=matrix_kernel solver=block_descent"
RUNS = {
    "network": f"data.target=y {NETWORK} metrics.r2._target_=torchmetrics.R2Score",
    "classes": f"data.target=sign {NETWORK} loss=group_hsic callbacks=[weight_averaging,checkpoint]",
    "from ridge": "data.target=y model=linear solver=gradient solver.schedule=constant",
    "least squares": "data.target=y model=linear solver=least_squares",
    "anchor": "data.target=y model=linear solver=anchor",
    "boosting": "data.target=y model=trees solver=boosting",
    "exact kernel": f"data.target=[y,z] {KERNEL}",
    "low-rank kernel": f"data.target=[y,z] {KERNEL} model.rank=8",
    "vector field": "data.features=[a,b] data.target=[y,z] model=vector_field model.bandwidths=2 "
    "model.kind=curl_free solver=vector_field",
}
TABLE = "data=table data.path=rows.csv data.features=[a,b,c,d] data.group=site trainer.precision=64"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = sample(120, y_width=2)
    frame = pd.DataFrame(np.c_[x, y], columns=[*"abcdyz"])
    frame.assign(sign=np.where(frame.y > 0, "up", "down"), site=frame.index % 3).to_csv(
        "rows.csv", index=False
    )


@pytest.fixture
def quick_ranks(request):
    if "PRETEND_GPUS" in os.environ:  # On real GPUs the ranks start as a user's do.
        request.getfixturevalue("forked")


def kernwerk(command):
    from kernwerk.__main__ import main

    with blank_plots():
        assert main(command.split()) == 0, command


def predictions(name, folder, *attempts):
    """Each attempt takes three more steps, on its own `trainer` keys."""
    for count, keys in enumerate(attempts, 1):
        steps = 3 * count if len(attempts) > 1 else 9
        kernwerk(f"{TABLE} {RUNS[name]} {keys} trainer.max_steps={steps} resume={count > 1} out={folder}")
    device = "cpu" if attempts[-1].endswith("cpu") else DEVICE
    kernwerk(f"predict run={folder} data.path=rows.csv device={device} out={folder}_predicted")
    return pd.read_csv(f"{folder}_predicted/predictions.csv").filter(regex="^(pr)")


def assert_as_on_the_cpu(name, *attempts):
    wanted = predictions(name, "whole", "trainer.accelerator=cpu")
    pd.testing.assert_frame_equal(predictions(name, "resumed", *attempts), wanted, rtol=1e-5, atol=1e-6)


def test_no_solver_is_left_out():
    plugins = [point.load() for point in entry_points(group="kernwerk") if point.dist.name == "kernwerk"]
    built_in = [name for plugin in plugins for name in getattr(plugin, "register_solvers", dict)()]
    assert "gradient" in built_in
    assert [name for name in built_in if not any(f"solver={name}" in run for run in RUNS.values())] == []


@pytest.mark.parametrize(("name", "between"), [*((name, "cpu") for name in RUNS), ("network", DEVICE)])
def test_a_run_starts_and_resumes_on_a_gpu(name, between):
    assert_as_on_the_cpu(name, *(f"trainer.accelerator={each}" for each in (DEVICE, between, DEVICE)))


@needs_two_gpus
@pytest.mark.usefixtures("quick_ranks")
@pytest.mark.parametrize("name", ["classes", "low-rank kernel"])
def test_a_run_resumes_on_two_gpus(name):
    one = "trainer.accelerator=cuda"
    assert_as_on_the_cpu(name, one, f"{one} trainer.devices=2", one)


@needs_two_gpus
@pytest.mark.usefixtures("quick_ranks")
def test_the_default_matrix_kernel_with_weights_is_the_same_on_two_gpus():
    frame = pd.read_csv("rows.csv")[:60]
    frame.assign(w=np.exp(frame.a)).to_csv("rows.csv", index=False)
    found = []
    for k, keys in enumerate(["trainer.accelerator=cpu", "trainer.accelerator=cuda trainer.devices=2"]):
        kernwerk(f"{TABLE} {DEFAULT_KERNEL} data.weight=w {keys} out=r{k}")
        kernwerk(f"predict run=r{k} data.path=rows.csv out=p{k}")
        found.append(pd.read_csv(f"p{k}/predictions.csv"))
    pd.testing.assert_frame_equal(*found, rtol=1e-3, atol=1e-4)


SMALL = f"{TABLE} data.target=y model.width=8"


def trains_on_the_gpu(command, steps=2):
    kernwerk(f"{command} trainer.max_steps={steps} out=run")
    return torch.load("run/model.ckpt")["training"]["cuda_random"] is not None


@needs_gpu
@pytest.mark.parametrize(
    ("command", "line", "is_on_gpu"),
    [
        # 32 rows × 121 weights, and 32² × 5 for HSIC.
        (SMALL, "Training on the CPU, as a step has only 8,992 multiply-adds.", False),
        (f"{TABLE} data.target=y model.width=600", "Training on the GPU.", True),
        ("model=cnn model.width=2", "Training on the GPU.", True),
        (f"{SMALL} trainer.accelerator=gpu", None, True),
        (f"{SMALL} trainer.devices=[0]", None, True),
    ],
)
def test_auto_keeps_only_small_steps_on_the_cpu_and_says_so(command, line, is_on_gpu, capsys):
    assert trains_on_the_gpu(command) == is_on_gpu
    said = [each for each in capsys.readouterr().out.splitlines() if each.startswith("Training on")]
    assert [each[: len(line or "")] for each in said] == ([line] if line else [])


@needs_gpu
@pytest.mark.parametrize("first", ["auto", "gpu"])
def test_a_resumed_run_stays_on_its_device(first):
    began_on_gpu = trains_on_the_gpu(f"{SMALL} trainer.accelerator={first}")
    assert trains_on_the_gpu(f"{SMALL} resume=true", 4) == began_on_gpu == (first == "gpu")


@needs_gpu
@pytest.mark.usefixtures("quick_ranks")
def test_compare_stays_on_the_cpu_and_says_so(capsys):
    kernwerk(f"compare {SMALL} trainer.devices=2 trainer.max_steps=1 baselines=[] losses=[] seeds=1")
    assert capsys.readouterr().out.count("on the CPU") == 1


def test_stacked_fits():
    x, y = sample(120)
    data = Data(Shape((4,), ("y",)), Split(x, y, torch.arange(120) % 3))
    losses = "mse", {"_name_": "sum", "losses": ["hsic", "mae"]}, "group_dro"
    fits = [{"data": data, "model": "linear", "loss": loss} for loss in losses]
    found = (
        fit_many(fits, trainer={"accelerator": device, "precision": 64, "max_steps": 9}, intervals=False)
        for device in (DEVICE, "cpu")
    )
    assert_near(*([torch.from_numpy(model.scores(x)) for model in each] for each in found), 1e-7)


class DeterministicCuda(TorchFunctionMode):
    """What CUDA refuses under deterministic algorithms, and a stand-in for it would let pass."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("median", "nanmedian", "bincount") and len(args) + len(kwargs or {}) > 1:
            is_plain_count = func.__name__ == "bincount" and len(args) == 1 and "weights" not in kwargs
            assert is_plain_count or not args[0].is_cuda, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("keys", ["", "model.centroids=true solver.robust=true"])
def test_the_matrix_kernel_takes_deterministic_algorithms(keys):
    pd.read_csv("rows.csv")[:60].to_csv("rows.csv", index=False)
    with DeterministicCuda():
        device = f"trainer.accelerator={DEVICE} trainer.devices=1 trainer.deterministic=true"
        kernwerk(f"{TABLE} {DEFAULT_KERNEL} {keys} {device} trainer.max_steps=2 out=run")


BY_GROUP, IN_TIME = "data.group=patient", "data.cv=time data.features=[a,b,day]"


@pytest.mark.parametrize(
    ("name", "dependence"),
    [
        ("network", IN_TIME),
        ("least squares", IN_TIME),
        ("boosting", BY_GROUP),
        ("exact kernel", BY_GROUP),
        ("exact kernel", IN_TIME),
    ],
)
def test_dependent_rows_and_a_trend_give_the_quantiles_of_the_cpu(name, dependence):
    frame = pd.read_csv("rows.csv")
    frame = frame.assign(patient=frame.index % 12, day=pd.date_range("2020", periods=len(frame)))
    frame = frame.assign(y=frame.y + frame.patient + frame.index / 5)
    frame.to_csv("all.csv", index=False)
    frame[(frame.patient > 0) & (frame.index < 110)].to_csv("rows.csv", index=False)
    found = []
    for k, device in enumerate(["cpu", DEVICE]):
        kernwerk(
            f"{TABLE} {RUNS[name]} {dependence} trainer.max_steps=9 trainer.accelerator={device} out=r{k}"
        )
        kernwerk(f"predict run=r{k} data.path=all.csv quantiles=[0.2,0.8] device={device} out=p{k}")
        found.append(pd.read_csv(f"p{k}/predictions.csv"))
    pd.testing.assert_frame_equal(*found, rtol=1e-5, atol=1e-6)


def test_a_default_step_does_not_wait_for_the_gpu(monkeypatch):
    from pytorch_lightning.loops import _TrainingEpochLoop

    waits = pytest.importorskip("pretend_cuda", reason="needs the stand-in for CUDA, which counts").WAITS
    advance, counts = _TrainingEpochLoop.advance, []

    def counted(*arguments):
        waits.clear()
        advance(*arguments)
        # Those of Lightning itself are booked on the line that starts it.
        counts.append(sum(n for line, n in waits.items() if not line.startswith("kernwerk._training.loop:")))

    monkeypatch.setattr(_TrainingEpochLoop, "advance", counted)
    kernwerk("train trainer.accelerator=cuda trainer.devices=1 trainer.max_steps=30 solver.warm_start=false")
    assert counts[1:29] == [0] * 28


@needs_gpu
@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@pytest.mark.parametrize("estimator", ["biased", "unbiased"])
@pytest.mark.parametrize(("sigma", "offset", "fill"), [(1, 1e4, 0), (1, 0, 1e30), (100, 0, 0), (0.03, 0, 0)])
def test_a_small_batch_is_accurate_in_float32_and_takes_few_operations(estimator, sigma, offset, fill):
    matrices = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            assert function.overloadpacket.__name__ != "sort"
            if isinstance(result, torch.Tensor) and result.ndim and not function.is_view:
                matrices.append(result.dtype)
            return result

    (x, y), kernels = sample(200, 2, 2), [RBF(sigma).to(DEVICE) for _ in range(2)]
    x, y[:3] = x + offset, y[:3] + fill
    with Watch():
        found = value_and_gradients(lambda x, y: hsic(x, y, *kernels, estimator), x, y, wanted=(False, True))
    expected = reference.value_and_gradients(x, y, *[reference.gaussian(sigma)] * 2, estimator)
    assert_near(found[::2], expected[::2], 1e-3)
    assert torch.float64 not in matrices
    assert len(matrices) < 45


@needs_gpu
def test_nan_is_refused_in_every_hundredth_step_and_shows_in_the_others():
    (x, y), kernels = (rows.to(DEVICE) for rows in sample(20)), (RBF(1.0), RBF(1.0))
    y.requires_grad_()
    hsic(x, y, *kernels)
    x[3] = torch.inf
    assert all(hsic(x, y, *kernels, "unbiased").isnan() for _ in range(99))
    for rows in (y, y.detach()):
        with pytest.raises(KernwerkError, match="NaN or infinity in x"):
            hsic(x, rows, *kernels)


@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        (4, "form=joint stability=2 data.covariates=x3"),
        (4, "lags=1 data.groups={A:[x0,x3],B:x1,C:x2} causes=[A,B] kernels=[linear,laplacian] form=joint"),
        (4, "lags=1 data.trial=trial remove_offsets=true"),
        (48, "lags=1 form=additive"),
    ],
)
def test_a_granger_graph_is_that_of_the_cpu(columns, settings):
    x = np.random.default_rng(0).normal(size=(200, columns)) + 3 * (np.arange(200)[:, None] >= 90)
    x[1:, 1] += 0.6 * x[:-1, 0]
    x[1:, 2] += (x[:-1, 0] - x[:, 0].mean()) * (x[:-1, 1] - x[:, 1].mean())
    pd.DataFrame(x).add_prefix("x").assign(trial=np.arange(200) // 50).to_csv("series.csv", index=False)
    for folder, where in (("cpu", "device=cpu"), ("gpu", f"device={DEVICE}")):
        kernwerk(f"granger data.path=series.csv data.features=x* {settings} {where} out={folder}")
    for name in ("edges", "same_step"):
        tables = (
            pd.read_csv(f"{folder}/{name}.csv", index_col=[0, 1]).sort_index() for folder in ("cpu", "gpu")
        )
        pd.testing.assert_frame_equal(*tables, rtol=1e-3, atol=1e-4)


def test_ranks_twins_feedback_and_delays_give_the_graph_of_the_cpu():
    from kernwerk_plugins.granger import granger
    from reference.series import path, slow, var

    weights = path(4, 2, 0.3)
    weights[1, 0] = 0.3
    x = var(0, weights, 400)
    x[12:, 2] += x[:-12, 0]
    x = np.c_[x[:, :3], np.exp(x[:, 3]), x[:, 1] + 0.1 * slow(1, 400, 1)[:, 0]]
    with warnings.catch_warnings(action="ignore"):
        found = [granger(x, form="additive", device=device).edges for device in ("cpu", DEVICE)]
    tables = (edges.set_index(["cause", "effect"]).sort_index() for edges in found)
    pd.testing.assert_frame_equal(*tables, rtol=1e-3, atol=1e-4)


def test_tensors_on_the_gpu_are_taken_wherever_rows_are():
    from kernwerk import Data, Shape, Split, fit
    from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor

    found = []
    for x, y in (sample(40), [each.to(DEVICE) for each in sample(40)]):
        data = Data(Shape((4,), ("y",)), Split(x[:30], y[:30]))
        model = fit(data, "linear", "mse", "least_squares", trainer={"accelerator": "cpu"})
        estimator = MatrixKernelRegressor(lam=0.1).fit(x, y[:, 0])
        found.append([model.adapt(x[30:], y[30:]).predict(x), estimator.predict(x)])
    np.testing.assert_array_equal(*found)
