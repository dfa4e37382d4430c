"""Several ranks against one process. Each launch takes seconds, so each covers many cases."""

import json
import os
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kernwerk import KernwerkError, Ranks, load
from kernwerk._config.composition import compose, resolve_config
from kernwerk._config.schemas import primary_config, store_schemas
from kernwerk._registry.discovery import lookup
from kernwerk._runs.execution import execute
from kernwerk._training.sharding import sharded_forward
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.hsic._backends.cpu import statistic
from kernwerk_plugins.kernels import RBF, Laplacian, Linear, Polynomial
from reference.ranks import on_ranks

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


def framework_steps(ranks):
    """Batch statistics, and a loss that knows nothing of ranks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).double()
    found = []
    for rows in (2, 11):
        model.zero_grad()
        with sharded_forward(model, ranks):
            outputs = model(
                torch.randn(rows, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
            )
        (outputs.cumsum(0).square().sum() + model[0].weight.norm()).backward()
        for parameter in model.parameters():
            parameter.grad = ranks.sum(parameter.grad) / ranks.count  # As DDP does.
        found.append(torch.cat([gradients_of(model), model[1].running_var]))
    dropout = nn.Dropout()
    with sharded_forward(dropout, ranks):
        masks = dropout(torch.ones(3, 64))
    return found, masks, torch.rand(()).item()


def on_three(ranks):
    with pytest.raises(KernwerkError, match="differ in width"):
        ranks.gather(torch.zeros(2, 1 + ranks.index))
    pair = torch.distributed.new_group([1, 2])
    if ranks.index:
        assert deepcopy(Ranks.current(pair)).first(ranks.index) == 1
    return own_loops(ranks), framework_steps(ranks)


@pytest.mark.slow
def test_gradients_on_three_ranks_are_those_of_one_process():
    loops, steps = zip(*on_ranks(on_three, 3), strict=True)
    for alone, *together in zip(own_loops(Ranks()), *loops, strict=True):
        for value, gradient, sigma, _ in together:
            assert (value, sigma) == pytest.approx((alone[0], alone[2]), rel=1e-10)
            assert (gradient - alone[1]).norm() < 1e-9 * alone[1].norm()
    alone, *together = (found[3][3] for found in (own_loops(Ranks()), *loops))
    assert max(together) < 0.45 * alone
    expected = framework_steps(Ranks())[0]
    for found, masks, _ in steps:
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
        assert not any(torch.equal(a, b) for a, b in pairwise(masks))
    assert len({drawn for *_, drawn in steps}) == 1


TABLE = "data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
MLP = "model.width=32 model.dropout=0"
RUNS = {
    "hsic": f"{TABLE} {MLP} solver.batch_size=33 trainer.max_epochs=10",
    "tiled": f"{TABLE} {MLP} solver.batch_size=243 loss.residual_kernel.learnable=true trainer.max_epochs=10",
    "stopped": f"{TABLE} model=linear loss=mae solver.lr=0.1 solver.patience=2 trainer.gradient_clip_val=0.1",
    "sum": f"{TABLE} {MLP} loss=sum loss.losses=[hsic,mse] trainer.precision=64 trainer.max_epochs=3",
    "classes": f"{TABLE} data.target=kind data.drop=y {MLP} loss=cross_entropy trainer.max_epochs=3",
    "warm_start": f"{TABLE} {MLP} trainer.precision=64 trainer.max_steps=504",
    "from_ridge": f"{TABLE} model=linear trainer.max_epochs=5",
    "closed_form": f"{TABLE} model=linear solver=least_squares",
    "bfloat16": f"{TABLE} {MLP} trainer.precision=bf16-mixed trainer.max_epochs=10",
}


def train_all(ranks):
    store_schemas()
    for name, overrides in RUNS.items():
        overrides = [*overrides.split(), f"out={name}{ranks.count}"]
        execute(
            resolve_config("train", compose(primary_config(lookup("task", "train")), overrides), overrides),
            ranks,
        )
    if ranks.count > 1:
        other = [*TABLE.split(), f"data.path={['train', 'shifted'][ranks.index]}.csv", "out=other"]
        with pytest.raises(KernwerkError, match="read different data"):
            execute(
                resolve_config("train", compose(primary_config(lookup("task", "train")), other), other), ranks
            )


@pytest.mark.slow
def test_training_on_two_ranks_gives_the_model_of_one(table):
    on_ranks(train_all)
    train_all(Ranks())
    assert len([name for name in os.listdir() if Path(name, "model.ckpt").exists()]) == 2 * len(RUNS)
    for name in RUNS:
        one, two = (load(f"{name}{count}").scores(table[1]) for count in (1, 2))
        tolerance = {"sum": 1e-9, "bfloat16": 0.05}.get(name, 1e-3)
        assert np.abs(one - two).max() < tolerance * one.std(), name
        if name in ("sum", "closed_form"):  # Calibrated on validation rows, and by the solver.
            one, two = (np.array(load(f"{name}{count}").predict_interval(table[1])) for count in (1, 2))
            assert np.abs(one - two).max() < tolerance * one.std(), name
        one, two = (json.loads(Path(f"{name}{count}/metrics.json").read_text()) for count in (1, 2))
        if name != "bfloat16":
            assert two == pytest.approx(one, rel=1e-3, abs=1e-4), name


@pytest.mark.parametrize("kernel", [Linear(), Polynomial(), RBF(2.0), Laplacian(2.0)])
def test_a_kernel_keeps_float32_under_mixed_precision(kernel):
    x = torch.randn(20, 5).bfloat16()
    with torch.autocast("cpu"):
        gram = kernel(x, x)
    assert torch.equal(gram, kernel(x.float(), x.float()))


@pytest.mark.slow
def test_mixed_precision_leaves_a_linear_solve_alone(kernwerk, table):
    fit = TABLE, "model=matrix_kernel solver=block_descent solver.lam=0.01 solver.dtype=float32"
    assert kernwerk(*fit, "trainer.precision=bf16-mixed").metrics == kernwerk(*fit).metrics
