"""Several ranks against one process. Each launch takes seconds, so each covers many cases."""

import json
import os
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import kernwerk_plugins.hsic._backends.cpu.statistic as statistic  # Only it can count a rank's tiles.
from kernwerk import KernwerkError, KernwerkWarning, Ranks, Split, build, fit, load
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.kernels import RBF, Laplacian, Linear, Polynomial
from reference.fields import eddies
from reference.images import write_images
from reference.ranks import on_ranks, run_on

# The rows of each of three ranks, the input kernel, and the estimator.
CASES = [
    ([20, 11, 1], lambda: RBF(), "biased"),
    ([0, 25, 15], lambda: Polynomial(), "unbiased"),
    ([100, 20, 30], lambda: Laplacian(learnable=True), "biased"),
    ([1200, 601, 99], lambda: RBF(learnable=True), "unbiased"),
    ([200, 200, 133], lambda: Polynomial(), "biased"),
]


class WithLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.network, self.loss = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), loss

    def forward(self, x, y):
        return self.loss(self.network(x), y, x)


def gradients_of(module):
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None])


def own_loops(ranks):
    found = []
    for sizes, kernel, estimator in CASES:
        torch.manual_seed(0)
        x, y = torch.randn(sum(sizes), 5, dtype=torch.float64).split([3, 2], 1)
        module = WithLoss(HSICLoss(kernel(), estimator=estimator, ranks=ranks)).double()
        if ranks.count > 1:
            x, y = x.split(sizes)[ranks.index], y.split(sizes)[ranks.index]
        wrapped = DistributedDataParallel(module) if ranks.count > 1 else module
        with patch.object(statistic, "_sweep", side_effect=statistic._sweep) as sweep:
            value = wrapped(x, y + x[:, :2] ** 2)
        value.backward()
        tiles = max((call.args[0].counters[-1] for call in sweep.mock_calls), default=0)
        found.append((value.item(), gradients_of(module), module.loss.residual_kernel.sigma.item(), tiles))
    return found


def on_three(ranks):
    with pytest.raises(KernwerkError, match="differ in shape"):
        ranks.gather(torch.zeros(2, 1 + ranks.index))
    pair = torch.distributed.new_group([1, 2])
    if ranks.index:
        assert deepcopy(Ranks.current(pair)).first(ranks.index) == 1
    return own_loops(ranks)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_gradients_on_three_ranks_are_those_of_one_process():
    expected, loops = own_loops(Ranks()), on_ranks(on_three, 3)
    for alone, *together in zip(expected, *loops, strict=True):
        for value, gradient, sigma, _ in together:
            assert (value, sigma) == pytest.approx((alone[0], alone[2]), rel=1e-10)
            assert (gradient - alone[1]).norm() < 1e-9 * alone[1].norm()
    assert max(found[3][3] for found in loops) < 0.45 * expected[3][3]


def under_a_trainer(ranks):
    """The predictions and logs of `KernwerkModule`, for each kind of loss."""
    from pytorch_lightning import Trainer
    from pytorch_lightning.callbacks import LambdaCallback
    from pytorch_lightning.plugins.environments import LightningEnvironment

    from kernwerk.lightning import KernwerkDataModule, KernwerkModule

    class Started(LightningEnvironment):
        creates_processes_externally = True

        def local_rank(self):
            return ranks.index

    x = torch.randn(45, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    split, found, seen = Split(x, 50 + x[:, :1] - x[:, 1:2].tanh(), torch.arange(45) % 3), {}, []
    for name in ("hsic", "mse", "group_dro", "feature_hsic", "coral", "mmd", "irm", "vrex"):
        loss = {"_name_": name, "base": "mae"} if name in ("irm", "vrex") else name  # Or SGD diverges.
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        module = KernwerkModule(network, build("loss", loss), partial(torch.optim.SGD, lr=0.01))
        several = {"strategy": "ddp", "devices": 2, "plugins": [Started()]} if ranks.count > 1 else {}
        count = LambdaCallback(on_train_batch_start=lambda *call: seen.append(len(call[2][0])))
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        keys = {"accelerator": "cpu", "precision": "64-true", "max_epochs": 3, "callbacks": [count]}
        trainer = Trainer(**keys, **quiet, **several)
        trainer.fit(module, KernwerkDataModule(split, split[:11], batch_size=15))
        found[name] = deepcopy((module(x).detach(), dict(trainer.callback_metrics)))
    assert max(seen) <= 8 or ranks.count == 1
    return found


TABLE = "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind data.cv=rows"
MLP = "model.width=32 model.dropout=0"
OWN = "reference.own_parts"
WARM = f"solver._target_={OWN}.BriefWarmStart"
LAZY = "trainer.max_epochs=6 trainer.precision=64 model.width=8 model.dropout=0"
SYNTHETIC = "data=synthetic data.n=89 data.features=3 data.test_rows=16"
FSDP = f"{SYNTHETIC} model.width=8 model.dropout=0 {WARM} solver.optimizer=sgd"
RUNS = {
    "hsic": f"{TABLE} {MLP} solver.batch_size=33 trainer.max_epochs=10",
    "tiled": f"{TABLE} {MLP} solver.batch_size=243 loss.residual_kernel.learnable=true trainer.max_epochs=10",
    # Its last batch has one row, which the ranks cannot share.
    "stopped": f"{TABLE} model=linear loss=mae solver.lr=0.1 solver.patience=2 solver.batch_size=22 "
    "trainer.gradient_clip_val=0.1",
    "sum": f"{TABLE} {MLP} loss=sum loss.losses=[hsic,mse] trainer.precision=64 trainer.max_epochs=3",
    "classes": f"{TABLE} data.target=kind data.drop=y {MLP} loss=cross_entropy trainer.max_epochs=3",
    "warm_start": f"{TABLE} {MLP} {WARM} trainer.precision=64 trainer.max_epochs=6",
    "from_ridge": f"{TABLE} model=linear trainer.max_epochs=5",
    "closed_form": f"{TABLE} model=linear solver=least_squares",
    "bfloat16": f"{TABLE} {MLP} trainer.precision=bf16-mixed trainer.max_epochs=10",
    "normalised": f"{TABLE} model._target_={OWN}.Normalised +callbacks.draw._target_={OWN}.DrawAtTheEnd "
    "solver.optimizer=sgd solver.batch_size=33 trainer.precision=64 trainer.max_epochs=2",
    "field": "data=table data.path=field.csv data.target=[u,v] model=vector_field model.kind=helmholtz "
    "model.bandwidths=2 solver=vector_field trainer.precision=64",
    "data_set": f"data._target_={OWN}.Noisy data.rows=530 {LAZY}",
    "data_module": f"data._target_={OWN}.NoisyModule data.rows=531 {LAZY}",
}


def commands(count):
    strategy = "trainer.strategy._target_=reference.fsdp.OnTheCPU" if count > 1 else ""
    for name, overrides in RUNS.items():
        yield f"{overrides} trainer.accelerator=cpu out={name}{count}"
    for limit in ("trainer.max_steps=30", "trainer.max_steps=40 resume=true"):
        yield f"{FSDP} {strategy} solver.schedule=constant trainer.accelerator=cpu {limit} out=fsdp{count}"


def on_two(ranks):
    from reference.own_parts import DRAWN, READS

    modules = under_a_trainer(ranks)
    for command in commands(2):
        code, printed = run_on(ranks, command)
        assert code == 0, printed

    Path(f"node{ranks.index}").mkdir()
    os.chdir(f"node{ranks.index}")
    Path("own.csv").write_bytes(Path("..", ["train.csv", "shifted.csv"][ranks.index]).read_bytes())
    different = run_on(ranks, "data=table data.path=own.csv data.target=y trainer.accelerator=cpu out=other")
    os.chdir("..")
    images = "data=image_folder data.path=images data.size=8 model=mlp solver.batch_size=8"
    broken = run_on(ranks, f"{images} trainer.accelerator=cpu out=broken")
    return {"modules": modules, "drawn": DRAWN, "reads": READS, "different": different, "broken": broken}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(LeafSpec|nearly constant)")
@pytest.mark.usefixtures("forked")
def test_training_on_two_ranks_gives_what_one_process_does(kernwerk, table):
    from reference.own_parts import READS

    places = table[0][["a", "b"]][:50]
    u, v = eddies((places - places.mean()).to_numpy()).T + np.random.default_rng(0).normal(0, 0.05, (2, 50))
    places.assign(u=u, v=v).to_csv("field.csv", index=False)
    write_images("images", 5)
    Path("images/red/1.png").write_bytes(Path("images/red/1.png").read_bytes()[:500])
    first, second = on_ranks(on_two, seconds=100 * len(RUNS))  # Only a hang takes that long.
    READS.clear()
    for command in commands(1):
        overrides, _, folder = command.rpartition(" out=")
        assert kernwerk(overrides, out=folder).code == 0

    for name, (outputs, logged) in under_a_trainer(Ranks()).items():
        for found in (first, second):
            torch.testing.assert_close(found["modules"][name][0], outputs, rtol=1e-9, atol=1e-9)
            torch.testing.assert_close(found["modules"][name][1], logged)  # Lightning logs in float32.
    for name in RUNS:
        assert_same_run(name, table[1])

    sharded, whole = load("fsdp2"), load("fsdp1")
    np.testing.assert_allclose(sharded.scores(np.eye(3)), whole.scores(np.eye(3)), rtol=1e-3)  # float32
    assert sharded.solver_figures == whole.solver_figures
    assert "kept_warm_start" in sharded.solver_figures.keys() & load("warm_start2").solver_figures.keys()

    assert first["drawn"]["mask"] != second["drawn"]["mask"]
    assert first["drawn"]["last"] == second["drawn"]["last"]
    for found in (first, second):
        assert all(0 < found["reads"][rows] < 0.6 * READS[rows] for rows in (530, 531))
        assert (found["different"][0], found["broken"][0]) == (1, 1)
    assert "read different data" in first["different"][1]
    assert "images/red/1.png cannot be read" in first["broken"][1]


def assert_same_run(name, rows):
    one, two = (json.loads(Path(f"{name}{count}/metrics.json").read_text()) for count in (1, 2))
    if name in ("data_set", "data_module"):
        assert two == pytest.approx(one, rel=1e-8, abs=1e-10), name
        return
    if name != "bfloat16":
        assert two == pytest.approx(one, rel=1e-3, abs=1e-4), name
    models = [load(f"{name}{count}", trust=True) for count in (1, 2)]
    tolerance = {"sum": 1e-9, "normalised": 1e-9, "bfloat16": 0.05}.get(name, 1e-3)
    one, two = (model.scores(rows) for model in models)
    assert np.abs(one - two).max() < tolerance * one.std(), name
    if name in ("sum", "closed_form"):  # Calibrated on validation rows, and by the solver.
        one, two = (np.array(model.predict_interval(rows)) for model in models)
        assert np.abs(one - two).max() < tolerance * one.std(), name


@pytest.mark.parametrize("kernel", [Linear(), Polynomial(), RBF(2.0), Laplacian(2.0)])
def test_a_kernel_keeps_float32_under_mixed_precision(kernel):
    x = torch.randn(20, 5).bfloat16()
    with torch.autocast("cpu"):
        gram = kernel(x, x)
    assert torch.equal(gram, kernel(x.float(), x.float()))


def test_mixed_precision_leaves_a_linear_solve_alone(table):
    data = build("data", {"_name_": "table", "path": "train.csv", "target": "y", "drop": "kind"}).load(0)
    parts = data, "matrix_kernel", "mse", {"_name_": "block_descent", "lam": 0.01, "dtype": "float32"}
    with pytest.warns(KernwerkWarning, match="precision=bf16-mixed has no effect"):
        mixed = fit(*parts, trainer={"precision": "bf16-mixed"}, intervals=False)
    np.testing.assert_array_equal(mixed.scores(table[1]), fit(*parts, intervals=False).scores(table[1]))
