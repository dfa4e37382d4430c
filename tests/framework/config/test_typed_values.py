"""Paths and column names reach the config as they were typed."""

from types import ModuleType
from typing import Annotated

import pytest
from omegaconf import OmegaConf

from kernwerk import Dataset, Result, Solver, Task, hookimpl, register
from kernwerk.report import Table

NAMES = [
    "CO(GT)", "tempe\u0301rature", "Price ($)", "a=b", "temp [C]", "[C] temp [K]", "%", "${a b}",
    "true", "1e3", "007", "1.50", "2024_01", "nan", "C:\\new\\data.csv", "\\\\server\\share", "it's",
    '5" disk', "range(km)", "range(3)", "sort(x)", "f(x, y)", "{a}", "a:b", "#", "温度", "None", "NULL",
]  # fmt: skip


def read(text):
    """A printed or stored config, in which a literal ${ is escaped."""
    return OmegaConf.to_container(OmegaConf.create(text), resolve=True)


@pytest.fixture
def config_of(kernwerk):
    def printed(*words):
        finished = kernwerk(list(words), "--cfg job")
        assert finished.code == 0, finished.err
        return read(finished.out)

    return printed


@pytest.mark.parametrize("name", NAMES)
def test_a_name_alone_and_in_a_list(name, config_of):
    data = config_of("granger", f"data.path={name}", f"data.time={name}", f"data.drop=[{name}, y]")["data"]
    assert (data["path"], data["time"], data["drop"]) == (name, name, [name, "y"])


def test_the_table_data_set_takes_them_too(config_of):
    words = ["data.path=a, b.csv", "data.target=null", "data.features=[CO(GT),T,NOx (ppb),null,1e3]"]
    data = config_of("train", "data=table", *words, "data.test_path=null")["data"]
    assert (data["path"], data["target"], data["test_path"]) == ("a, b.csv", "null", None)
    assert data["features"] == ["CO(GT)", "T", "NOx (ppb)", "null", "1e3"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("sep=;", ";"),
        ("sep=,", ","),
        ("sep= ", " "),
        ("sep=tab", "tab"),
        ("decimal=,", ","),
        ("thousands='", "'"),
        ("missing=-200", -200),
        ("missing=[-200,?,n.a.,null,***,-99.9]", [-200, "?", "n.a.", "null", "***", -99.9]),
        ("time=cost ${", "cost ${"),
        ("path=dir\\", "dir\\"),
        ("sheet=2024", "2024"),
        ("trial=[C]", "[C]"),
        ("time=Sales, net", "Sales, net"),
        # Hydra's own spellings
        ("time='a,b'", "a,b"),
        ("time=a\\,b\\(c\\)", "a,b(c)"),
        ("time=${seed}", 0),
        ("time=\\${x}", "${x}"),
        ("time=null", None),
        ("drop=[]", []),
        ("groups={a:[x,y],b:[z]}", {"a": ["x", "y"], "b": ["z"]}),
        # and those of `wandb agent`
        ("drop=['CO(GT)', \"it's, too\", 'b']", ["CO(GT)", "it's, too", "b"]),
        ("skip=None", None),
        ("dayfirst=True", True),
    ],
)
def test_spellings(typed, meant, config_of):
    assert config_of("granger", f"data.{typed}")["data"][typed.partition("=")[0]] == meant


def test_none_is_null_at_any_depth(config_of):
    config = config_of(
        "train", "loss.input_kernel=polynomial", "loss.input_kernel.gamma=None", "solver.patience=None"
    )
    assert config["loss"]["input_kernel"]["gamma"] is config["solver"]["patience"] is None


class Idle(Task):
    def __init__(self, data: Annotated[Dataset, "table"], solver: Annotated[Solver, "gradient"]):
        pass

    def run(self, run):
        return Result("Idle", {"value": 0.0}, Table("Nothing", ["value"], [[0.0]]), [])


@pytest.mark.parametrize(
    ("typed", "jobs"),
    [
        ("data.target=CO(GT),NO2(GT)", ["CO(GT)", "NO2(GT)"]),
        ("data.target=1.50,f(x, y),'a,b'", ["1.50", "f(x, y)", "a,b"]),
        ("data.target=choice(a,b)", ["a", "b"]),
        ("data.drop=[CO(GT),T],[]", [["CO(GT)", "T"], []]),
        ("solver.patience=None,3", [None, 3]),
        ("seed=range(2)", [0, 1]),
    ],
)
def test_sweeps(typed, jobs, kernwerk, add_site):
    module = ModuleType("cell")
    module.register_tasks = hookimpl(lambda: {"idle": Idle})
    register(module)
    key = typed.partition("=")[0]
    finished = kernwerk("idle -m data.path=t.csv", [] if key == "data.target" else "data.target=y", [typed])
    assert finished.code == 0, finished.err
    configs = map(OmegaConf.load, sorted(finished.folder.glob("*/config.yaml")))
    assert [OmegaConf.select(config, key) for config in configs] == jobs


def test_a_lone_comma_is_no_sweep(config_of):
    assert config_of("granger", "-m", "data.decimal=,")["data"]["decimal"] == ","
