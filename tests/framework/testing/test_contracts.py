"""The built-in components keep the contracts, and each contract catches a component that does not."""

import re
from dataclasses import make_dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import yaml
from torch import nn

from kernwerk import (
    ClosedForm,
    Data,
    Dataset,
    Kernel,
    KernwerkError,
    Loss,
    Model,
    Shape,
    Solver,
    Split,
    Step,
    Task,
    hookimpl,
    register,
)
from kernwerk.testing import check
from kernwerk_plugins.datasets import Digits, Synthetic, Table
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.kernels import RBF, Linear, Product
from kernwerk_plugins.losses import WeightedSum


def test_the_built_in_components_pass(kernwerk):
    listed = re.findall(r"^\W*(\w+) +(\w+) +kernwerk ", kernwerk("plugins").out, re.MULTILINE)
    kinds = {"task", "data", "model", "loss", "kernel", "solver", "experiment"}
    assert {kind for kind, _ in listed} == kinds
    finished = kernwerk("plugins check kernwerk")
    assert finished.code == 0, finished.out
    for kind, name in listed:
        assert f"ok      {kind} {name} (kernwerk)" in finished.out
    assert {*re.findall(r"^ok +(\w+) .*\n +not loaded", finished.out, re.MULTILINE)} == {"data"}


@pytest.mark.parametrize(
    ("cls", "settings", "last"),
    [
        (RBF, {"learnable": True}, "shift_free"),
        (RBF, {"momentum": 0.5}, "shift_free"),
        (WeightedSum, {"losses": ["feature_hsic", "group_hsic"]}, "is_squared_error"),
        (Product, {"kernels": [RBF(), {"_name_": "rbf", "sigma": 2}]}, "shift_free"),
        (HSICLoss, {"estimator": "unbiased", "input_kernel": Linear()}, "is_squared_error"),
        (WeightedSum, {"losses": ["hsic", "cross_entropy"]}, "is_squared_error"),
        (Synthetic, {"test_rows": 10}, "repeatability"),
        (Digits, {"max_angle": 10}, "repeatability"),
        (Table, {"path": "train.csv", "target": "kind"}, "repeatability"),
    ],
)
def test_other_settings_pass_too(table, cls, settings, last):
    assert check(cls, **settings)[-1] == last


class Dot(Kernel):
    def forward(self, x, z):
        return x @ z.T


class Square(Loss):
    def forward(self, prediction, target, inputs):
        return (prediction - target).square().mean()


class Affine(Model):
    def __init__(self, shape):
        super().__init__(shape)
        self.linear = nn.Linear(shape.n_features, shape.n_outputs)

    def forward(self, inputs):
        return self.linear(inputs.flatten(1))


class Momentum(Solver):
    velocity = 0

    def epochs(self, steps_per_epoch):
        return 20

    def objection(self, model, loss):
        return None if hasattr(model, "set_coefficients") else "it fits linear models only"

    @torch.no_grad()
    def step(self, batch):
        residuals = batch.targets - self.problem.model(batch.inputs)
        self.velocity = self.velocity / 2 + residuals.T @ batch.inputs.flatten(1) / len(batch)
        self.problem.model.linear.weight += self.velocity / 5
        return Step(residuals.square().mean())

    def state_dict(self):
        return {"velocity": self.velocity}

    def load_state_dict(self, state):
        self.velocity = state["velocity"]


class Zeros(Dataset):
    example_settings = ({},)

    def load(self, seed):
        return Data(Shape((2,), ("y",)), Split(torch.zeros(5, 2), torch.zeros(5, 1)))


class Idle(Task):
    def run(self, run):
        raise NotImplementedError


def needs_table(self, table: dict):
    Kernel.__init__(self)


def misannotated(self, degree: int = 0.5):
    Kernel.__init__(self)


def solved_aside(self, batch):
    weight = torch.linalg.lstsq(batch.inputs, batch.targets).solution
    self.problem.model.forward = lambda inputs: inputs @ weight
    return Step(torch.zeros(()), done=True)


def solved_in_float64(self, batch):
    self.problem.model.double()
    return Momentum.step(self, Split(batch.inputs.double(), batch.targets.double()))


def remember(self, *tensors):
    self.spread = getattr(tensors[0], "inputs", tensors[0]).std()


def spread(self):
    return getattr(self, "spread", 1)


def squares(x, z):
    return (x[:, None] - z).square().sum(2)


FAULTS = [
    (Dot, "settings", {"__init__": needs_table}),
    (Dot, "settings", {"__init__": misannotated}),
    (Dot, "settings", {"example_settings": [{}, {"unknown": 1}]}),
    (Dot, "shape", {"forward": lambda _, x, z: z @ x.T}),
    (Dot, "shape", {"forward": lambda _, x, z: (x @ z.T).squeeze()}),
    (Dot, "shape", {"forward": lambda _, x, z: x.mul_(2) @ z.T}),
    (Dot, "symmetry", {"forward": lambda _, x, z: x @ z.tanh().T}),
    (Dot, "positive_semi_definiteness", {"forward": lambda _, x, z: (x @ z.T).tanh()}),
    (Dot, "positive_semi_definiteness", {"forward": lambda _, x, z: (1 - squares(x, z)).clamp_min(0)}),
    (Dot, "blocks", {"forward": lambda _, x, z: (-squares(x, z) / squares(x, z).mean()).exp()}),
    (Dot, "gradients", {"forward": lambda _, x, z: (-squares(x, z).sqrt()).exp()}),
    (Dot, "gradients", {"forward": lambda _, x, z: x @ z.T.detach()}),
    (Dot, "dtypes", {"forward": lambda _, x, z: x.double() @ z.double().T}),
    (Dot, "reload", {"adapt": remember, "forward": lambda k, x, z: x @ z.T / spread(k)}),
    (Dot, "reload", {"get_extra_state": lambda _: np.zeros(2)}),
    (Dot, "update", {"momentum": 1, "update": remember, "forward": lambda k, x, z: x @ z.T / spread(k)}),
    (Dot, "export", {"forward": lambda _, x, z: x @ z.T if x.isfinite().all() else x.new_ones(1) @ z.T}),
    (Dot, "export", {"forward": lambda _, x, z: torch.stack([z @ row for row in x])}),
    (Dot, "gaussian_features", {"gaussian_features": lambda _, x: x}),
    (Dot, "closed_form", {"closed_form": lambda _, x: ClosedForm("dot", x, 2.0, (0, 1))}),
    (Dot, "closed_form", {"closed_form": lambda _, x: ClosedForm("dot", x.detach(), 1.0, (0, 1))}),
    (Dot, "shift_free", {"shift_free": True, "forward": lambda _, x, z: (x @ z.T).square()}),
    (Square, "scalar", {"forward": lambda _, p, t, x: (p - t).square().mean(0)}),
    (Square, "scalar", {"forward": lambda _, p, t, x: p.sub_(t).square().mean()}),
    (Square, "gradients", {"forward": lambda _, p, t, x: (p.detach() - t).square().mean()}),
    (Square, "gradients", {"forward": lambda _, p, t, x: (p - t).square().sqrt().mean()}),
    (Square, "dtypes", {"forward": lambda _, p, t, x: (p - t).square().mean().float()}),
    (Square, "reload", {"fit": remember, "forward": lambda k, p, t, x: (p - t).abs().mean() / spread(k)}),
    (Square, "offset_free", {"offset_free": True}),
    (Square, "offset_free", {"spans_batch": True, "forward": lambda _, p, t, x: (p - t).var(0, False).sum()}),
    (Square, "spans_batch", {"forward": lambda _, p, t, x: (p - t).square().sum()}),
    (Square, "min_batch_size", {"forward": lambda _, p, t, x: (p - t).square().sum() / (len(p) - 1)}),
    (
        Square,
        "is_squared_error",
        {"is_squared_error": True, "forward": lambda _, p, t, x: (p - t).abs().mean()},
    ),
    (Square, "stack", {"stack": lambda *_: lambda p, t, *_: (p - t).square().mean((1, 2))}),
    (Affine, "stacked_layers", {"stacked_layers": lambda m: [m.linear, nn.Tanh()]}),
    (Affine, "shape", {"forward": lambda m, x: m.linear(x.flatten(1)).squeeze(1)}),
    (Affine, "independent_rows", {"forward": lambda m, x: m.linear((x - x.mean(0)).flatten(1))}),
    (Affine, "gradients", {"forward": lambda m, x: (0 * m.linear(x.flatten(1))).sqrt()}),
    (Affine, "dtypes", {"forward": lambda m, x: m.linear(x.flatten(1)).double()}),
    (Affine, "reload", {"prepare": remember, "forward": lambda m, x: m.linear(x.flatten(1)) / spread(m)}),
    (Affine, "reload", {"prepare": lambda m, train: m.register_buffer("rows", train.inputs)}),
    (Affine, "export", {"forward": lambda m, x: torch.cat([m.linear(p.flatten(1)) for p in x.split(4)])}),
    (Affine, "export", {"for_export": lambda m: nn.Sequential(m, nn.Tanh())}),
    (Momentum, "fitting", {"step": lambda _, batch: Step(torch.zeros(()))}),
    (Momentum, "fitting", {"step": lambda _, batch: torch.zeros(())}),
    (Momentum, "fitting", {"objection": lambda *_: "it fits nothing"}),
    (Momentum, "fitting", {"default_loss": "gone"}),
    (Momentum, "dtypes", {"step": solved_in_float64}),
    (Momentum, "reload", {"step": solved_aside}),
    (Momentum, "resuming", {"load_state_dict": lambda *_: None}),
    (Momentum, "resuming", {"state_dict": lambda s: {"velocity": s.velocity, "file": Path("a")}}),
    (Momentum, "residuals", {"held_out_residuals": lambda _: (torch.arange(3), torch.zeros(3))}),
    (Momentum, "metrics", {"finish": lambda _: {"gap": torch.zeros(())}}),
    (Zeros, "layout", {"load": lambda *_: Data(Shape((2,), ("y",)), Split(torch.ones(5, 2), torch.ones(5)))}),
    (Zeros, "repeatability", {"load": lambda *_: Data(Shape((1,), ("y",)), Split(*torch.rand(2, 5, 1)))}),
    (Task, "settings", {}),
    (Idle, "keys", {"__init__": lambda self, seed=0: None}),
    (Idle, "divisible", {"divisible": True}),
]


@pytest.mark.parametrize("cls", [Dot, Square, Affine, Momentum, Zeros, Idle])
def test_a_control_passes_each_contract_that_has_a_fault_and_leaves_the_random_numbers_alone(cls):
    before = torch.get_rng_state()
    assert {*check(cls)} == {"settings", *(name for base, name, _ in FAULTS if base is cls)}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("base", "contract", "fault"), FAULTS)
def test_a_contract_catches_its_fault_and_names_the_fix(base, contract, fault):
    with pytest.raises(AssertionError, match="Faulty breaks") as caught:
        check(type("Faulty", (base,), fault))
    failures = dict(re.findall(r"^  (\w+): (.*)", str(caught.value), re.MULTILINE))
    assert failures[contract].endswith("."), "What was observed must be followed by the fix."


def test_the_contract_knows_every_key_of_the_framework(kernwerk, add_site):
    module = ModuleType("cell")
    module.register_tasks = hookimpl(lambda: {"idle": Idle})
    register(module)
    keys = yaml.safe_load(kernwerk("idle --cfg job").out).keys() - {"_name_"}
    assert "seed" in keys
    for key in keys:
        with pytest.raises(AssertionError, match=f"Kernwerk reserves {key}"):
            check(make_dataclass("Greedy", [(key, int, 0)], bases=(Idle,)))


def test_an_instance_is_refused():
    with pytest.raises(KernwerkError, match=r"check\(RBF, sigma=2\)"):
        check(RBF())
