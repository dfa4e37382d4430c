"""A third party's package, installed as far as entry points can tell."""

import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from kernwerk import (
    Data,
    KernwerkError,
    KernwerkWarning,
    Shape,
    Split,
    build,
    fit,
    load,
    read_table,
    read_tensors,
)
from kernwerk_plugins.kernels import Linear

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
        return self.y[torch.cdist(inputs.flatten(1), self.x.flatten(1)).argmin(1)]

class Memorise(Solver):
    def epochs(self, steps_per_epoch):
        return 5
    def step(self, batch):
        self.problem.model.x, self.problem.model.y = batch.inputs, batch.targets
        return Step(torch.tensor(0.0), done=True)

class Probe(Task):
    """Evaluate a kernel."""
    identity_keys = ("kernel",)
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
def install(tmp_path, add_site, monkeypatch):
    """A function (name, source, {path under conf: text}). With the last, the module is a package."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would miss an edit within one second.

    def add(name, source, conf=None):
        files = {f"{name}/conf/{path}": text for path, text in (conf or {}).items()}
        files[f"{name}/__init__.py" if conf else f"{name}.py"] = source
        files[f"{name}-1.0.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        files[f"{name}-1.0.dist-info/entry_points.txt"] = f"[kernwerk]\n{name} = {name}\n"
        for path, text in files.items():
            (tmp_path / "site" / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "site" / path).write_text(text)
        sys.modules.pop(name, None)  # An earlier version.
        add_site(tmp_path / "site")

    return add


def test_a_kernel_and_a_loss_need_only_forward(install, kernwerk, table):
    install("extras", PLUGIN)
    assert "kernel cauchy extras A heavy-tailed kernel." in " ".join(kernwerk("plugins").out.split())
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


SCALE, HOOK = "scale: float = 1.0", 'return {"cauchy": Cauchy}'
BREAKAGES = {
    "ModuleNotFoundError": "import not_installed",
    "SyntaxError": "def (",
    "SystemExit: 3": "import sys; sys.exit(3)",
    "first second": PLUGIN.replace(HOOK, 'raise OSError("first\\nsecond")'),
    "must return {name: class}, not [": PLUGIN.replace(HOOK, "return [Cauchy]"),
    "must return {name: class}, not {1": PLUGIN.replace(HOOK, "return {1: Cauchy}"),
    "not a subclass of kernwerk.Kernel": PLUGIN.replace(HOOK, 'return {"cauchy": Cauchy()}'),
    "unknown hook 'register_kernel'": PLUGIN.replace("register_kernels", "register_kernel"),
    "no function marked with @hookimpl": PLUGIN.replace("@hookimpl", ""),
    "Forward reference": PLUGIN.replace(SCALE, "scale: 'a number' = 1.0"),
    "by position only": PLUGIN.replace(SCALE, "scale, /"),
    "KeyValidationError": PLUGIN.replace(SCALE, "scale: dict = {(1, 2): 3}"),
    "Unknown kernel 'gone'": PLUGIN.replace(SCALE, "scale: Annotated[Kernel, {'_name_': 'gone'}]"),
}


@pytest.mark.parametrize("cause", BREAKAGES)
def test_a_broken_plugin_gives_one_warning_and_fails_only_its_check(install, kernwerk, cause):
    install("broken", BREAKAGES[cause])
    helped = kernwerk("--help")
    assert helped.code == 0
    assert "rbf" in helped.out
    assert "cauchy" not in helped.out
    (warning,) = helped.err.splitlines()
    assert "broken" in warning
    assert cause in warning
    checked = kernwerk("plugins check broken mae")
    assert "1 failed" in checked.error
    assert "ok      loss mae" in checked.out
    assert "FAILED  package broken" in checked.out


def test_training_goes_on_beside_a_broken_plugin(install, kernwerk, table):
    install("broken", "raise SystemExit")
    finished = kernwerk(TABLE, "model=linear solver=least_squares")
    assert finished.metrics["source/relative_rmse"] < 0.2
    assert finished.err.count("warning:") == 1
    assert kernwerk("plugins check mae").code == 0


def test_a_task_whose_defaults_make_no_config_is_refused_alone(install, kernwerk):
    install("extras", PLUGIN.replace("distance: float = 1.0", "distance: dict = {(1, 2): 3}"))
    assert "The task 'probe' of extras cannot be used" in kernwerk("probe").error
    assert kernwerk("--help").code == 0


def test_check_passes_a_model_that_only_its_own_solver_can_fill(install, kernwerk):
    install("My_Extras", PLUGIN)
    finished = kernwerk("plugins check my-extras")
    assert finished.code == 0, finished.out
    assert finished.out.endswith("5 passed.\n")
    assert "Did you mean 'cauchy'?" in kernwerk("plugins check couchy").error


def test_check_names_the_component_the_contract_and_the_cure(install, kernwerk):
    install("extras", PLUGIN.replace("torch.cdist(x, z)", "torch.cdist(x, 2 * z)"))
    finished = kernwerk("plugins check cauchy quartic")
    assert "1 failed and 1 passed" in finished.error
    assert "FAILED  kernel cauchy (extras)\n          symmetry: k(x, z) differs" in finished.out
    assert "Treat x and z alike." in finished.out


EXPERIMENT = "# @package _global_\n# Far apart. More words.\ndistance: 8\n"
PRIMARY = "defaults: [run, {kernel: cauchy}, _self_, {experiment: null}]\ndistance: 3\n"


def test_a_plugin_brings_its_experiments_and_its_tasks_config(install, kernwerk):
    install("extras", PLUGIN, {"experiment/far.yaml": EXPERIMENT, "probe.yaml": PRIMARY})
    assert kernwerk("probe").metrics == {"value": pytest.approx(1 / 10)}
    assert kernwerk("probe experiment=far kernel.scale=4").metrics == {"value": pytest.approx(1 / 5)}
    assert "bike, far, leaves" in kernwerk("--help").out
    assert "experiment far extras Far apart. experiment" in " ".join(kernwerk("plugins").out.split())
    assert "experiment far (extras): config for probe" in kernwerk("plugins check far").out


def test_check_composes_the_yaml_files(install, kernwerk):
    install("extras", PLUGIN, {"experiment/torn.yaml": "a: [", "probe.yaml": PRIMARY + "distanse: 1"})
    finished = kernwerk("plugins check torn probe")
    assert "2 failed" in finished.error
    assert "Did you mean 'distance'?" in finished.out
    assert "Fix experiment/torn.yaml" in finished.out


def test_a_taken_experiment_name_names_both_owners(install, kernwerk):
    install("first", "", {"experiment/mine.yaml": "# @package _global_\nseed: 1"})
    install(
        "second", "", {"experiment/mine.yaml": "# @package _global_\nseed: 2", "experiment/bike.yaml": ""}
    )
    finished = kernwerk("experiment=mine --cfg job")
    assert "seed: 1" in finished.out
    bike, mine = finished.err.splitlines()
    assert "Both kernwerk and second register the experiment 'bike'" in bike
    assert "Both first and second register the experiment 'mine'" in mine
    assert "_name_: bike" in kernwerk("experiment=bike --cfg job").out
    assert kernwerk("plugins check second").code == 1


def test_a_yaml_file_cannot_replace_a_component(install, kernwerk):
    install("extras", "", {"kernel/rbf.yaml": "_name_: linear"})
    finished = kernwerk("--cfg job")
    assert "_name_: linear" not in finished.out
    assert "kernel/rbf.yaml would replace the kernel 'rbf' of kernwerk" in finished.err


def test_a_lone_module_does_not_claim_its_neighbour_conf(install, kernwerk):
    Path("site/conf/experiment").mkdir(parents=True)
    Path("site/conf/experiment/stray.yaml").touch()
    install("extras", PLUGIN)
    assert "stray" not in kernwerk("plugins").out


def save_fit(path, model, solver):
    """Fit and save a model. Returns some inputs, and its predictions for them."""
    x = torch.randn(30, 2)
    predictor = fit(Data(Shape((2,), ("y",)), Split(x, x[:, :1].sin())), model, "mse", solver)
    predictor.save(path)
    return x, predictor.predict(x)


def with_kernel(name):
    return {"_name_": "matrix_kernel", "kernels": [name]}, {"_name_": "block_descent", "lam": 0.1}


@pytest.mark.parametrize("choice", [("nearest", "memorise"), with_kernel("cauchy")])
def test_a_checkpoint_names_its_missing_plugin(install, add_site, choice):
    install("extras", PLUGIN)
    save_fit("model.ckpt", *choice)
    shutil.rmtree("site/extras-1.0.dist-info")
    add_site("site")
    with pytest.raises(KernwerkError, match=r"install.*extras"):
        load("model.ckpt")


def test_a_stored_run_keeps_its_plugins_kernel_when_the_name_becomes_built_in(install):
    # Like the built-in `linear` it has no settings, so that only the packages tell the two apart.
    plugin = PLUGIN.replace(f", {SCALE}", "").replace("self.scale = scale", "self.scale = 1")
    install("extras", plugin)
    x, expected = save_fit("theirs.ckpt", *with_kernel("cauchy"))
    content = read_tensors("theirs.ckpt")
    content["config"]["model"]["kernels"] = [{"_name_": "linear"}]
    torch.save(content, "theirs.ckpt")
    with pytest.raises(KernwerkError, match=r"extras.*no longer registers"):
        load("theirs.ckpt")

    install("extras", plugin.replace(HOOK, 'return {"linear": Cauchy}'))
    with pytest.warns(KernwerkWarning, match="Both kernwerk and extras"):
        assert (load("theirs.ckpt").predict(x) == expected).all()

    install("extras", plugin.replace(HOOK, 'return {"cauchy": Cauchy, "linear": Cauchy}'))
    with warnings.catch_warnings(action="error", category=KernwerkWarning):
        assert (load("theirs.ckpt").predict(x) == expected).all()
    assert type(build("kernel", "linear")) is Linear
    x, expected = save_fit("ours.ckpt", *with_kernel("linear"))
    assert (load("ours.ckpt").predict(x) == expected).all()


@pytest.fixture
def earlier_sweep():
    """A sweep of format 3 over a plugin's `delta` and `matern`, whose settings the built-in ones take too.

    Returns the plugin's source, and the command without the kernel.
    """
    shutil.copytree(Path(__file__).parents[2] / "stored/format_3_plugin", ".", dirs_exist_ok=True)
    return Path("plugin.txt").read_text(), Path("command.txt").read_text()


@pytest.mark.parametrize(("job", "name", "new_name"), [(0, "delta", "extras:delta"), (1, "matern", "wide")])
def test_a_run_resumes_only_with_its_plugins_kernel_when_the_name_has_become_built_in(
    install, kernwerk, earlier_sweep, job, name, new_name
):
    def resume(kernel):
        return kernwerk(command, f"loss.input_kernel={kernel} trainer.max_steps=40 resume=true", out=folder)

    (plugin, command), folder = earlier_sweep, f"sweep/{job}"
    assert f"kernel {name!r} came from a plugin" in resume(name).error
    install("extras", plugin.replace('"matern": Wide', '"matern": Wide, "wide": Wide'))
    assert f"had loss.input_kernel={new_name}, not {name}" in resume(name).error
    assert f"_name_: {new_name}" in kernwerk(f"--config-path {folder} --config-name config --cfg job").out
    assert resume(new_name).metrics == resume(new_name).metrics
    scores = load(folder).scores(read_table("table.csv")[:20])
    np.testing.assert_allclose(scores, np.loadtxt(f"{folder}/scores.txt", ndmin=2), atol=1e-6)


def test_a_sweep_tells_its_jobs_with_a_plugins_kernel_from_those_with_the_built_in_one(
    install, kernwerk, earlier_sweep
):
    plugin, command = earlier_sweep
    install("extras", plugin)
    for kernels, skipped in ("delta", 0), ("extras:delta,extras:matern,delta", 3):
        finished = kernwerk("-m", command, f"loss.input_kernel={kernels} trainer.max_steps=20", out="sweep")
        assert (finished.code, finished.out.count("; skipped")) == (0, skipped)
    assert (
        kernwerk(command, "loss.input_kernel=delta resume=true trainer.max_steps=21", out="sweep/2").code == 0
    )


def test_a_task_without_a_checkpoint_resumes_with_the_kernel_that_its_format_meant(install, kernwerk):
    plugin = PLUGIN.replace(f", {SCALE}", "").replace("self.scale = scale", "self.scale = 1")
    install("extras", plugin.replace(HOOK, 'return {"cauchy": Cauchy, "delta": Cauchy}'))
    kernwerk("probe kernel=delta", out="a")
    assert kernwerk("probe kernel=delta resume=true", out="a").metrics == {"value": 0}
    Path("a/config.yaml").write_text(Path("a/config.yaml").read_text().removeprefix("# format_version: 4"))
    Path("a/.kernwerk-run.json").unlink()
    assert "had kernel=cauchy, not delta" in kernwerk("probe kernel=delta resume=true", out="a").error
    assert kernwerk("probe kernel=cauchy resume=true", out="a").metrics == {"value": 0.5}


def test_loading_a_checkpoint_runs_no_code_from_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"format_version": 1, "config": Payload()}, "model.ckpt")
    with pytest.raises(KernwerkError, match="not a Kernwerk checkpoint"):
        load("model.ckpt")
    assert not (tmp_path / "ran").exists()
    torch.load("model.ckpt", weights_only=False)["config"].close()  # The control: the payload does work.
    assert (tmp_path / "ran").exists()
