"""`_target_`, callbacks, metrics, lists of loggers and trainer keys, as far as the settled config."""

from pathlib import Path

import pytest
import yaml
from hydra.utils import instantiate

NET = {"_target_": "my.Net", "width": 256, "heads": 2}
FILES = {
    "experiment/net": {"model": NET},
    "experiment/other_net": {"model": {"_target_": "my.Other"}},
    "experiment/kernel": {"loss": {"input_kernel": {"_target_": "my.Kernel", "sigma": "median"}}},
    "experiment/sgd": {"solver": {"optimizer": {"_target_": "torch.optim.SGD"}}},
    "experiment/in_recipe": {"recipe": {"loss": {"hsic": {"input_kernel": {"_target_": "my.K", "a": 1}}}}},
    "experiment/logged": {"logger": {"_target_": "my.Logger", "url": None}},
    "experiment/listed": {
        "defaults": [{"override /logger": ["sheet", "wandb"]}, {"override /callbacks": ["checkpoint"]}],
        "logger": {"project": "p"},
    },
    "logger/sheet": {"_name_": "sheet", "name": None, "every": 1},
    "model/net": NET,
}


@pytest.fixture
def show(kernwerk):
    for name, content in FILES.items():
        path = Path(f"conf/{name}.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        header = "# @package _global_\n" if name.startswith("experiment") else ""
        path.write_text(header + yaml.safe_dump(content))
    return lambda command: kernwerk(command, "--config-dir conf --cfg job")


@pytest.fixture
def config_of(show):
    def settled(command):
        finished = show(command)
        assert finished.code == 0, finished.err
        return yaml.safe_load(finished.out)

    return settled


@pytest.mark.parametrize("key", ["model", "data", "loss", "solver", "logger"])
def test_a_target_replaces_the_default_component(key, config_of):
    config = config_of(
        f"{key}.width=3 {key}._target_=my.Thing +{key}.part._target_=my.Part {key}.part.a=None"
    )
    assert config[key] == {"_target_": "my.Thing", "width": 3, "part": {"_target_": "my.Part", "a": None}}


@pytest.mark.parametrize(
    ("command", "path", "expected"),
    [
        ("+model._target_=my.Net +model.width=256 ++model.heads=2", "model", NET),
        ("model={_target_:my.Net,width:256,heads:2}", "model", NET),
        ("experiment=net", "model", NET),  # Its width is also the default of mlp.
        ("experiment=net model.heads=4 model.more=1", "model", NET | {"heads": 4, "more": 1}),
        ("experiment=net model=linear model.init=zeros", "model", {"_name_": "linear", "init": "zeros"}),
        ("-m experiment=net,other_net", "model", NET),
        ("model=net model.more=1", "model", NET | {"more": 1}),
        ("experiment=bike model._target_=my.Net", "model", {"_target_": "my.Net"}),
        ("data._target_=my.Data data.target=3", "data", {"_target_": "my.Data", "target": 3}),
        ("loss._target_=my.L loss.input_kernel=mine", "loss", {"_target_": "my.L", "input_kernel": "mine"}),
        ("solver=least_squares loss._target_=my.L", "loss", {"_target_": "my.L"}),
        ("experiment=bike loss.input_kernel._target_=my.K", "loss.input_kernel", {"_target_": "my.K"}),
        ("experiment=kernel", "loss.input_kernel", {"_target_": "my.Kernel", "sigma": "median"}),
        ("experiment=kernel loss.input_kernel=linear", "loss.input_kernel", {"_name_": "linear"}),
        (
            "experiment=in_recipe loss.input_kernel.b=2",
            "loss.input_kernel",
            {"_target_": "my.K", "a": 1, "b": 2},
        ),
        ("experiment=in_recipe loss.input_kernel=linear", "loss.input_kernel", {"_name_": "linear"}),
        (
            "loss.input_kernel=columns loss.input_kernel.kernel._target_=my.K",
            "loss.input_kernel.kernel",
            {"_target_": "my.K"},
        ),
        (
            "loss=sum loss.losses=[{_target_:my.L},mse]",
            "loss.losses",
            [{"_target_": "my.L"}, {"_name_": "mse"}],
        ),
        (
            "experiment=bike solver.optimizer.momentum=0.9 solver.optimizer._target_=torch.optim.SGD",
            "solver.optimizer",
            {"_target_": "torch.optim.SGD", "momentum": 0.9},
        ),
        (
            "experiment=sgd solver.optimizer.lr=1",
            "solver.optimizer",
            {"_target_": "torch.optim.SGD", "lr": 1},
        ),
        ("experiment=sgd solver.optimizer=adam", "solver.optimizer", "adam"),
        ("loss.rank._target_=my.Rank", "loss.rank", {"_target_": "my.Rank"}),  # Its default is null.
        ("experiment=logged", "logger", {"_target_": "my.Logger", "url": None}),
        ("experiment=logged logger=none", "logger", {"_name_": "none"}),
        ("experiment=listed logger._target_=my.L", "logger", {"_target_": "my.L", "project": "p"}),
        ("logger=[sheet]", "logger", FILES["logger/sheet"]),
        ("logger=[]", "logger", {"_name_": "none"}),
        (
            "+callbacks.mine._target_=my.C callbacks.mine.a=1",
            "callbacks",
            {"mine": {"_target_": "my.C", "a": 1}},
        ),
        (
            "metrics.f1._target_=torchmetrics.F1Score metrics.f1.task=multiclass",
            "metrics",
            {"f1": {"_target_": "torchmetrics.F1Score", "task": "multiclass"}},
        ),
        ("trainer.min_steps=2", "trainer.min_steps", 2),
        ("+trainer.devices=2", "trainer.devices", 2),
        (
            "trainer.profiler._target_=my.P trainer.profiler.a=1",
            "trainer.profiler",
            {"_target_": "my.P", "a": 1},
        ),
    ],
)
def test_overrides_and_files_settle(command, path, expected, config_of):
    node = config_of(command)
    for key in path.split("."):
        node = node[key]
    assert node == expected


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("callbacks=lr_monitor", ["lr_monitor"]),
        ("+callbacks=lr_monitor", ["lr_monitor"]),
        ("experiment=listed +callbacks=lr_monitor", ["checkpoint", "lr_monitor"]),
        ("experiment=listed callbacks=null", []),
        ("callbacks=[lr_monitor,checkpoint] ~callbacks.checkpoint", ["lr_monitor"]),
        ("callbacks=[lr_monitor,checkpoint] callbacks.checkpoint=null", ["lr_monitor"]),
    ],
)
def test_callbacks_are_chosen_added_and_dropped(command, names, config_of):
    assert list(config_of(command)["callbacks"]) == names


def test_there_are_no_callbacks_or_metrics_by_default(config_of):
    config = config_of("")
    assert config["callbacks"] == config["metrics"] == {}


def test_the_shipped_callbacks_are_lightnings(config_of):
    callbacks = config_of(
        "callbacks=[lr_monitor,checkpoint,weight_averaging,early_stopping] callbacks.checkpoint.save_top_k=3 "
        "callbacks.checkpoint.filename={epoch}"
    )["callbacks"]
    built = {type(each).__name__: each for each in map(instantiate, callbacks.values())}
    assert list(built) == ["LearningRateMonitor", "ModelCheckpoint", "EMAWeightAveraging", "EarlyStopping"]
    checkpoint = built["ModelCheckpoint"]
    assert (checkpoint.save_top_k, checkpoint.filename, checkpoint.dirpath) == (3, "{epoch}", None)
    assert checkpoint.monitor == built["EarlyStopping"].monitor == "validation_error"


@pytest.mark.parametrize(
    "choice",
    [
        "logger=[sheet,wandb] logger.project=p",
        "logger=sheet +logger=wandb logger.project=p",
        "experiment=listed",
    ],
)
def test_a_key_goes_to_the_listed_loggers_that_have_it(choice, config_of):
    sheet, wandb = config_of(f"{choice} logger.name=n logger.wandb.notes=x")["logger"]
    assert sheet == {"_name_": "sheet", "name": "n", "every": 1}
    assert wandb == config_of("logger=wandb logger.project=p logger.name=n +logger.notes=x")["logger"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("model=linear model._target_=my.Net", "Give one of them"),
        ("callbacks=[lr_monitor,checkpiont]", "Did you mean 'checkpoint'"),
        ("callbacks=checkpiont", "Did you mean 'checkpoint'"),
        ("callbacks.checkpoint.save_top_k=3", "Add +callbacks=checkpoint"),
        ("callbacks._target_=my.Callback", "callbacks.NAME._target_"),
        ("metrics.f1.task=binary", "Add metrics.f1._target_="),
        ("metrics=[f1]", "metrics.NAME._target_"),
        ("logger=[sheet,wanb]", "Did you mean 'wandb'"),
        ("logger=[sheet,wandb] logger.projetc=p", "Did you mean 'project'"),
        ("solver.optimizer.momentum=0.9", "solver.optimizer._target_"),
        ("model=[mlp,linear]", "takes one"),
        ("model=3", "Unknown model '3'"),
        ("granger callbacks=checkpoint", "callbacks"),
    ],
)
def test_mistakes_name_the_way_out(command, message, show):
    assert message in show(command).error
