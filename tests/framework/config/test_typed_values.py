"""Paths and column names reach the config as they were typed."""

import pytest

from kernwerk import KernwerkError
from kernwerk._config.composition import compose, resolve_config
from kernwerk._config.overrides import first_job_overrides, to_hydra_override
from kernwerk._config.schemas import primary_config, store_schemas
from kernwerk._config.values import parse
from kernwerk._registry.discovery import lookup

NAMES = [
    "CO(GT)", "tempe\u0301rature", "Price ($)", "a=b", "temp [C]", "[C] temp [K]", "%", "${a b}",
    "true", "1e3", "007", "1.50", "2024_01", "nan", "C:\\new\\data.csv", "\\\\server\\share", "it's",
    '5" disk', "range(km)", "range(3)", "sort(x)", "f(x, y)", "{a}", "a:b", "#", "温度", "None", "NULL",
]  # fmt: skip


def config_of(task, *words):
    store_schemas()
    overrides = first_job_overrides([to_hydra_override(word, False) for word in words])
    return resolve_config(task, compose(primary_config(lookup("task", task)), overrides), overrides)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_alone_and_in_a_list(name):
    data = config_of("granger", f"data.path={name}", f"data.time={name}", f"data.drop=[{name}, y]")["data"]
    assert (data["path"], data["time"], data["drop"]) == (name, name, [name, "y"])


def test_the_table_data_set_takes_them_too():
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
def test_spellings(typed, meant):
    assert config_of("granger", f"data.{typed}")["data"][typed.partition("=")[0]] == meant


def test_none_is_null_at_any_depth():
    config = config_of(
        "train", "loss.input_kernel=polynomial", "loss.input_kernel.gamma=None", "solver.patience=None"
    )
    assert config["loss"]["input_kernel"]["gamma"] is config["solver"]["patience"] is None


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
def test_sweeps(typed, jobs):
    values = parse(to_hydra_override(typed, True)).sweep_string_iterator()
    assert [parse(f"key={value}").value() for value in values] == jobs


def test_a_lone_comma_is_no_sweep_and_a_sweep_needs_its_flag():
    assert parse(to_hydra_override("data.decimal=,", True)).value() == ","
    with pytest.raises(KernwerkError, match="Add -m"):
        to_hydra_override("loss=mse,hsic", False)
