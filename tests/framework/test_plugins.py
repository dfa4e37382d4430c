"""A third party's package, installed as far as entry points can tell."""

import sys
from copy import deepcopy

import pytest
import torch
from hydra.core.config_store import ConfigStore

from kernwerk import _registry, load

PLUGIN = '''
from typing import Annotated
import torch
from kernwerk import Kernel, Loss, Model, Result, Solver, Step, Task, hookimpl
from kernwerk.report import HeatMap, Table

class Cauchy(Kernel):
    """A heavy-tailed kernel."""
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.scale = scale
    def forward(self, x, z):
        return 1 / (1 + torch.cdist(x, z) ** 2 / self.scale**2)

class Quartic(Loss):
    def forward(self, prediction, target, inputs):
        return (prediction - target).pow(4).mean()

class Nearest(Model):
    def __init__(self, shape):
        super().__init__(shape)
        self.register_buffer("x", torch.empty(0))
        self.register_buffer("y", torch.empty(0))
    def forward(self, inputs):
        return self.y[torch.cdist(inputs, self.x).argmin(1)]

class Memorise(Solver):
    def epochs(self, steps_per_epoch):
        return 5
    def step(self, batch):
        self.problem.model.x, self.problem.model.y = batch.inputs, batch.targets
        return Step(torch.tensor(0.0), done=True)

class Probe(Task):
    """Evaluate a kernel."""
    def __init__(self, kernel: Annotated[Kernel, "rbf"], distance: float = 1.0):
        self.value = kernel(torch.zeros(1, 1), torch.full((1, 1), distance)).item()
    def run(self, run):
        blocks = [HeatMap("Gram", ["$a^$"], ["<b>"], [[self.value]])]
        return Result("Probe", {"value": self.value}, Table("Value", ["k"], [[self.value]]), blocks)

@hookimpl
def register_kernels(): return {"cauchy": Cauchy}
@hookimpl
def register_losses(): return {"quartic": Quartic}
@hookimpl
def register_models(): return {"nearest": Nearest}
@hookimpl
def register_solvers(): return {"memorise": Memorise}
@hookimpl
def register_tasks(): return {"probe": Probe}
'''
TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"


@pytest.fixture
def install(tmp_path, monkeypatch, kernwerk):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ConfigStore.instance(), "repo", deepcopy(ConfigStore.instance().repo))
    names = []

    def add(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        (metadata := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[kernwerk]\n{name} = {name}\n")
        names.append(name)
        _registry._installed.cache_clear()

    yield add
    _registry._installed.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


def test_a_kernel_and_a_loss_need_only_forward(install, kernwerk, table):
    install("extras", PLUGIN)
    assert "extras     A heavy-tailed kernel." in kernwerk("plugins").out
    for choice in ("kernel@loss.input_kernel=cauchy loss.input_kernel.scale=2", "loss=quartic"):
        metrics = kernwerk(TABLE, "model=linear solver.lr=0.03 trainer.max_epochs=15", choice).metrics
        assert metrics["source/relative_rmse"] < 0.2


def test_a_solver_without_gradients_and_a_model_sized_by_the_data(install, kernwerk, table):
    install("extras", PLUGIN)
    finished = kernwerk(TABLE, "data.holdout=0 model=nearest solver=memorise loss=mse")
    assert finished.metrics["solver/steps"] == 1
    predictions = torch.tensor(load(finished.folder).predict(table[0]))
    torch.testing.assert_close(predictions, torch.tensor(table[0]["y"]))


def test_a_task_needs_no_yaml(install, kernwerk):
    install("extras", PLUGIN)
    finished = kernwerk("probe kernel=cauchy kernel.scale=3 distance=6")
    assert finished.metrics == {"value": pytest.approx(0.2)}
    page = (finished.folder / "report.html").read_text()
    assert "$a^$" in page
    assert "&lt;b&gt;" in page


def test_a_broken_plugin_and_a_taken_name_get_a_warning_each(install, kernwerk):
    install("broken", "import not_installed")
    install("aardvark", PLUGIN.replace('"cauchy"', '"rbf"'))
    finished = kernwerk("plugins")
    assert finished.code == 0
    assert "The Gaussian kernel" in finished.out
    taken, broken = finished.err.splitlines()
    assert "Both kernwerk and aardvark register the kernel 'rbf'" in taken
    assert "not_installed" in broken
