import logging
import warnings
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from kernwerk import (
    KernwerkError,
    KernwerkWarning,
    Reading,
    class_indices,
    find_columns,
    numeric_columns,
    read_table,
)

pytestmark = pytest.mark.filterwarnings("error")

NO_HEADER = {"column_1": [1, 3], "column_2": [2, 4]}
AB = {"a": [1, 3], "b": [2, 4]}


def read(content, *codes, **how):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table("t.csv", *codes, **how)


def cells(frame):
    return {name: [None if pd.isna(cell) else cell for cell in column] for name, column in frame.items()}


def test_names_dates_and_missing_codes():
    frame = read("\ufeff day ,CO(GT),note\n2024-01-31,-200,2024-99-99\n2024-02-01,1.5,\n", [-200])
    days = [pd.Timestamp(2024, 1, 31), pd.Timestamp(2024, 2, 1)]
    assert cells(frame) == {"day": days, "CO(GT)": [None, 1.5], "note": ["2024-99-99", None]}


@pytest.mark.parametrize(
    ("content", "expected", "note"),
    [
        ("1,2\n3,4\n", NO_HEADER, "data.header=true"),
        ("# made by x\n# a b\n1 2\n3 4\n", AB, "Skipped 1 row (line 1)"),
        ("Station,Ulm\nOwner,DWD\n\na,b\n1,2\n3,4\n", AB, "Skipped 3 rows"),
        (",,\n,a,b\n,1,2\n,3,4\n", AB, "blank"),
        ("a,b\nkg,m\n1,2\na,b\nkg,m\n3,4\n", AB, "Skipped 2 rows (lines 4, 5): the header again"),
        ("a,b,c\n,-,-\n1,2,\n3,4,\n", {**AB, "c": [None, None]}, "data.units=0"),
        (
            '"Source","WDI",\n\n"Updated","2024-01-01",\n\n"Name","Code","1960","1961",\n"A","ABW","","",\n'
            '"B","BEL","1","2",\n"C","CAN","3","4",\n',
            {
                "Name": ["A", "B", "C"],
                "Code": ["ABW", "BEL", "CAN"],
                "1960": [None, 1, 3],
                "1961": [None, 2, 4],
            },
            "Skipped 4 rows",
        ),
        ("a,b\n1,2\n# checked\n3,4\n", AB, "comments"),
        ("a,b\n1,2\n3,4\nTotal,6\n\nSource: X, Y, and Z\n", AB, "Skipped 1 row (line 4): summaries"),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |\n", AB, "pipes"),
        ("a b\nr1 1 2\nr2 3 4\n", {"Unnamed: 0": ["r1", "r2"], **AB}, "one cell short"),
        (
            "GDP, yearly\nland,2019,2020\nDE,1,2\nNA,3,4\n",
            {"land": ["DE", "NA"], "2019": [1, 3], "2020": [2, 4]},
            "data.header=false",
        ),
        (",0,1\n0,1.5,2\n1,2.5,3\n", {"Unnamed: 0": [0, 1], "0": [1.5, 2.5], "1": [2, 3]}, "header"),
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}, "decimal commas"),
        ("a;b\n1.234;1,5\n2.000;2\n", {"a": [1234, 2000], "b": [1.5, 2]}, "Thousands"),
        ('a,b\n5%,"$1,200"\n6.5 %,($2)\n', {"a": [5, 6.5], "b": [1200, -2]}, "without rescaling"),
        ("a,b\n1,2\nNA,NA\n,\n3,4\n", {"a": [1, None, 3], "b": [2, None, 4]}, "Skipped 1 row (line 4)"),
        ("a,b,c\n1,2,3\n4,5\n", {"a": [1, 4], "b": [2, 5], "c": [3, None]}, "fewer cells"),
        ("a,b\nNone,1\nNA,None\nred,3\n", {"a": ["None", None, "red"], "b": [1, None, 3]}, "'NA', 'None'"),
    ],
)
def test_what_is_inferred_is_told(content, expected, note, caplog):
    with (
        caplog.at_level(logging.INFO, "kernwerk"),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        frame = read(content)
    dropped = [note for note in frame.attrs["notes"] if note.startswith("Skipped") and ": blank" not in note]
    assert [str(each.message) for each in caught] == [f"t.csv: {note}" for note in dropped]
    assert cells(frame) == expected
    assert note in " ".join(frame.attrs["notes"])
    assert note in caplog.text + "".join(dropped)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("city\nNew York\nLos Angeles\n", {"city": ["New York", "Los Angeles"]}),
        (",Unnamed: 0\n0,0\n1,1\n", {"Unnamed: 0.1": [0, 1], "Unnamed: 0": [0, 1]}),
        ("id,tags\n1,1|2|3\n2,4|5|6\n", {"id": [1, 2], "tags": ["1|2|3", "4|5|6"]}),
        ("a,b\nx,\ny,2\nz,\n", {"a": ["x", "y", "z"], "b": [None, 2, None]}),
        ("#,b\n#1,\n#2,3\n#3,4\n", {"#": ["#1", "#2", "#3"], "b": [None, 3, 4]}),
        ("a,b\nTRUE,1.234\n,2.345\nfalse,3\n", {"a": [True, None, False], "b": [1.234, 2.345, 3]}),
        ("a,b\n9007199254740993,1\n2,2\n", {"a": [2**53 + 1, 2], "b": [1, 2]}),
    ],
)
def test_a_clean_file_needs_no_word(content, expected):
    frame = read(content)
    assert (cells(frame), frame.attrs["notes"]) == (expected, [])


@pytest.mark.parametrize("typo", ["12x", "abc", "1,2,3"])
@pytest.mark.parametrize("row", range(4))
def test_a_typo_is_kept_and_named(row, typo):
    numbers = ["1,5", "1.200,5", "3", "4,25"]
    numbers[row] = typo
    frame = read("site;x\n" + "".join(f"s{i};{number}\n" for i, number in enumerate(numbers)))
    with pytest.raises(KernwerkError, match=f"'{typo}' in data row {row + 1}"):
        numeric_columns(frame, ["x"])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["01/02/2024", "13/02/2024"], ["2024-02-01", "2024-02-13"]),
        (["1/2/99", "1/13/00"], ["1999-01-02", "2000-01-13"]),
        (["01.02.2024", "03.04.2024"], ["2024-02-01", "2024-04-03"]),
        (
            ["11/1/1959", "12/1/1959", "1/1/1960", "2/1/1960"],
            ["1959-11-01", "1959-12-01", "1960-01-01", "1960-02-01"],
        ),
        (["1 Jan 2024 3:05 PM", "2. März 2024 12:00 am"], ["2024-01-01 15:05", "2024-03-02 00:00"]),
        (["March 3rd, 2024", "21-Aug-24"], ["2024-03-03", "2024-08-21"]),
        (["2024-01-01T00:00+01:00", "2024-07-01T00:00+02:00"], ["2023-12-31 23:00Z", "2024-06-30 22:00Z"]),
        (["2024/1/31 18.00.05 UTC"], ["2024-01-31 18:00:05Z"]),
    ],
)
def test_dates(written, meant):
    frame = read("day\tx\n" + "".join(f"{day}\t1\n" for day in written))
    assert frame["day"].tolist() == [pd.Timestamp(day) for day in meant]


def test_what_is_ambiguous_names_its_override():
    with pytest.raises(KernwerkError, match=r"1,234 in column 'b'.*data\.decimal=comma"):
        read(numbers := "a;b\nx;1,234\ny;2,345\n")
    assert read(numbers, decimal="comma")["b"][0] == 1.234
    assert read(numbers, thousands=",")["b"][0] == 1234
    with pytest.raises(KernwerkError, match=r"01/02/2024 in column 'd'.*Set data\.dayfirst"):
        read(days := "d,x\n01/02/2024,1\n03/04/2024,2\n")
    assert read(days, dayfirst=True)["d"][0].month == 2
    assert read("d,e\n01/02/2024,13/02/2024\n03/04/2024,13/02/2024\n")["d"][0].month == 2
    with pytest.warns(KernwerkWarning, match=r"data\.footer=1"):
        assert len(read("firm,x\nShell,2\nBP,4\nTotal,7\n")) == 3
    with pytest.warns(KernwerkWarning, match=r"data\.encoding"):
        read(russian := "город,x\nМосква,1\n".encode("cp1251"))
    assert read(russian, encoding="cp1251")["город"][0] == "Москва"
    with pytest.warns(KernwerkWarning, match="line 2 runs over several lines"):
        read('a,b\n1,"x\n2,y\n3,z"\n4,w\n')


def test_each_guess_can_be_overruled():
    assert cells(read("1,2\n3,4\n", header=True)) == {"1": [3], "2": [4]}
    assert cells(read("2019,2020\n3,4\n", header=False)) == {"column_1": [2019, 3], "column_2": [2020, 4]}
    assert cells(read("x,y\nu,v\na,b\n0,0\n1,2\n3,4\n9,9\n", skip=2, units=1, footer=1)) == AB
    assert len(read("a,b\nkg,m\n1,2\n3,4\nTotal,6\n", units=0, footer=0)) == 4
    assert cells(read("a:b\n1:2\n3:4\n", sep=":")) == AB
    frame = read("Label,x\n01,-200.0\nNA,tbd\n-200,1\n1.0,2\n", [-200, "tbd"], text=["label", "absent"])
    assert cells(frame) == {"Label": ["01", None, None, "1.0"], "x": [None, None, 1, 2]}


@pytest.mark.parametrize(
    ("late", "meant"),
    [
        (b"K\xf6ln;1;2", ["Köln", 1, 2]),
        (b"x;1,5;1.234", ["x", 1.5, 1234]),
        (b"x;***;n.a.", ["x", None, None]),
        (b"x;1 200;2;;;", ["x", 1200, 2]),
    ],
)
def test_a_surprise_after_the_sample(late, meant):
    frame = read(b"a;b;c\n" + b"x;1;2\n" * 3000 + late)
    assert [column[-1] for column in cells(frame).values()] == meant
    assert frame["b"].iloc[:-1].tolist() == [1] * 3000


def test_floats_come_back_exactly():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        random.normal(size=(1500, 2)) * 10.0 ** random.integers(-30, 30, (1500, 2)), columns=["a", "b"]
    )
    for how in ({}, {"sep": ";", "decimal": ","}):
        assert read(frame.to_csv(index=False, **how)).equals(frame)


def test_suspected_codes_get_one_warning_and_ordinary_numbers_none():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"count": np.arange(1000), "balance": np.arange(-200, 800), "x": random.normal(size=1000)}
    )
    frame["price"] = random.choice([49, 99, 499, 999], 1000)
    read(frame.to_csv(index=False))
    frame.loc[:5, ["count", "x"]] = -200, 9999
    del frame["balance"]
    with pytest.warns(KernwerkWarning, match=r"-200 in 'count'; 9999 in 'x'.*read as missing") as caught:
        assert read(frame.to_csv(index=False)).isna().sum().tolist() == [6, 6, 0]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("content", "how", "message"),
    [
        (b"", {}, "is empty"),
        (b"a,b\n", {}, "no rows"),
        (b"a,a\n1,2\n", {}, "more than one column named 'a'"),
        (b"a,b\n1,2,3\n4,5,6\n", {}, "more cells than its header"),
        (b"a,b\n1,2\n4,5,6\n", {}, "line 3"),
        pytest.param(b"a,b\n" + b"1,2\n" * 2000 + b"4,5,6\n", {}, "line 2002", id="late surplus"),
        (b'a,b\n1,"x\n2,y\n', {}, "never closed"),
        pytest.param(np.random.default_rng(0).bytes(5000), {}, "not a table", id="junk"),
        (b"<!DOCTYPE html>\n<p>a,b</p>", {}, "not a table"),
        (b"\x1f\x8b\x08 cut off", {}, "could not be unpacked"),
        (b"PAR1\x15 cut off", {}, "damaged Parquet"),
        (b"\xd0\xcf\x11\xe0 cut off", {}, "workbook"),
        (b"a,\xe9\n1,2\n", {"encoding": "utf8"}, "data.encoding"),
        (b"a\n1\n", {"encoding": "klingon"}, "data.encoding is .klingon."),
        (b"a\n1\n", {"sep": "::"}, "data.sep"),
        (b"a\n1\n", {"skip": 5}, "data.skip"),
        (b"a\n1\n", {"skip": -1}, "skip is -1, but must be greater"),
        (b"a\n1\n", {"footer": True}, "footer is True, but must be"),
        (b"a\n1\n", {"percent": "hole"}, "Did you mean 'whole'"),
        (b"a\n1\n", {"header": "no"}, "true or false"),
        (b"a\n1/31/2024\n", {"dayfirst": True}, "data.dayfirst"),
    ],
)
def test_bad_files(content, how, message):
    with pytest.raises(KernwerkError, match=message) as caught:
        read(content, **how)
    assert "\n" not in str(caught.value)


def test_paths_and_names_get_the_near_match():
    Path("cafe\u0301s.csv").write_text("Tempe\u0301rature,b\n1,2\n")
    frame = read_table("caf\u00e9s.csv")
    assert find_columns(frame, [" temp\u00e9rature"]) == ["Tempe\u0301rature"]
    for name, advice in (("temperatur", "Did you mean 'Tempe"), ("b,B", r"\[b,B\]")):
        with pytest.raises(KernwerkError, match=advice):
            find_columns(frame, [name])
    for path, advice in (("cafes.csv", "Did you mean 'cafe"), (".", "is a folder")):
        with pytest.raises(KernwerkError, match=advice):
            read_table(path)


def test_the_wild_files(real_data):
    with pytest.warns(KernwerkWarning, match=r"-200 in 'CO.*read as missing"):
        air = read_table(real_data("wild/AirQualityUCI.csv"))
    assert air.equals(read_table(real_data("wild/AirQualityUCI.csv"), -200))
    with pytest.warns(KernwerkWarning, match="Skipped 1 row"):
        fred, giss = (read_table(real_data(f"wild/{name}.csv")) for name in ("fred_md_current", "giss_GLB"))
    assert (air.shape, fred.shape, giss.shape) == ((9357, 15), (782, 127), (139, 19))
    assert (round(air["CO(GT)"].mean(), 4), fred["INDPRO"][0], giss["Jan"][0]) == (2.1527, 21.9665, -0.3)
    assert air["Date"].is_monotonic_increasing
    assert (fred.isna().sum().sum(), set(fred["sasdate"].dt.day)) == (945, {1})


def test_the_config_file_has_the_fields_of_reading():
    listed = yaml.safe_load(files("kernwerk_conf").joinpath("reading.yaml").read_text())["data"]
    assert listed == {**asdict(Reading()), "missing": []}


@pytest.mark.parametrize(
    ("cells", "classes", "expected"),
    [
        ([2.0, None, 1.0], (1, 2), [1, -1, 0]),
        (["1.000000000000000056e-01", "Infinity"], (0.1, float("inf")), [0, 1]),
        ([], ("a", "b"), []),
        ([10, None, 2, 0.5], ("0.5", "2", "10", "11+"), [2, -1, 1, 0]),
        (["TRUE", "false", "1"], (False, True), [1, 0, 1]),
        (["a", "A", "b"], ("A", "B", "a"), [2, 0, 1]),
        (["01", "1", "NaN"], ("01", "1", "nan"), [0, 1, 2]),
        (pd.to_datetime(["2020-01-02"]), ("2020-01-01", "2020-01-02"), [1]),
    ],
)
def test_a_class_is_found_however_it_is_spelled(cells, classes, expected):
    assert class_indices(pd.Series(cells), classes).tolist() == expected


@pytest.mark.parametrize(
    ("cell", "known"), [("7", "007"), ("1.10", "1.1"), ("1.0", "1"), ("true", "1"), (2**60 + 1, 2**60)]
)
def test_codes_that_only_look_alike_are_other_classes(cell, known):
    with pytest.raises(KernwerkError, match=f"The class {cell!r} is not in the training file"):
        class_indices(pd.Series([cell]), (known,))


@pytest.mark.parametrize("sep", ["\t", "|", ","])
def test_a_point_that_may_mark_thousands_is_refused_and_three_decimals_are_not(sep):
    def column(*numbers, **how):
        return read("".join(f"{number}{sep}x\n" for number in ("n", *numbers)), **how)["n"].tolist()

    with pytest.raises(KernwerkError, match=r"1\.234 in column 'n'.*data\.decimal=comma for 1234"):
        column("1.234", "980", "12.500", "45")
    assert column("1.234", "980", "12.500", decimal="comma") == [1234, 980, 12500]
    for numbers in (["1.234", "12.500"], ["11.234", "12", "0"], ["1.234", "980", "0.125"], ["1.234", "100"]):
        assert column(*numbers) == [*map(float, numbers)]
