"""Two ranks give what one process gives on the CPU. With gloo they may share a GPU; NCCL needs two."""

import warnings

import pytest
import torch

from kernwerk import Problem, Ranks, Shape, Split
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.losses import SquaredError
from kernwerk_plugins.matrix_kernel import BlockDescent, MatrixKernelModel
from reference.devices import DEVICE, REHEARSAL, assert_near, needs_two_gpus, sample, value_and_gradients
from reference.matrix_kernel import additive_problem
from reference.ranks import on_ranks


def divided_hsic(ranks, device, m, **options):
    loss = HSICLoss(RBF(1.0), RBF(1.0), **options).to(device)
    loss.divide_among(ranks)
    return value_and_gradients(lambda x, y: loss(torch.zeros_like(y), y, x), *sample(m), device)


def divided_fit(ranks, device):
    x, y = (torch.tensor(each, device=device) for each in additive_problem(61, 2, columns=3))
    model, solver = MatrixKernelModel(Shape((3,), ("a", "b")), by="input").to(device), BlockDescent(lam=0.05)
    solver.start(Problem(model, SquaredError(), Split(x, y), 0, ranks))
    for _ in range(4):
        if solver.step(solver.problem.train).done:
            break
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        solver.finish()
        return [model(x)]


def everything(ranks, device, fused=True):
    results = {
        "tiles": divided_hsic(ranks, device, 300),
        "fused": divided_hsic(ranks, device, 129 if REHEARSAL else 3001, fused=fused),
        "fused, with one rank idle": divided_hsic(ranks, device, 40, fused=fused),
        "matrix kernels": divided_fit(ranks, device),
    }
    return {name: [tensor.cpu() for tensor in tensors] for name, tensors in results.items()}


def with_gloo(ranks):
    return everything(ranks, DEVICE)


def with_nccl(ranks):
    torch.cuda.set_device(ranks.index)
    return everything(Ranks.current(torch.distributed.new_group(backend="nccl")), f"cuda:{ranks.index}")


@pytest.mark.parametrize("work", [with_gloo, pytest.param(with_nccl, marks=needs_two_gpus)])
def test_two_ranks(work, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    first, second = on_ranks(work)
    for name, expected in everything(Ranks(), "cpu", fused=False).items():
        assert_near(first[name], expected, 1e-3)
        assert_near(second[name], first[name], 1e-12)
