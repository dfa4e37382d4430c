from dataclasses import asdict
from importlib.resources import files

import pandas as pd
import pytest
import yaml

from kernwerk import KernwerkError, Reading, read_table


def test_names_dates_and_missing_codes(tmp_path):
    (tmp_path / "t.csv").write_text("\ufeff day ,CO(GT),note\n2024-01-31,-200,2024-99-99\n2024-02-01,1.5,\n")
    frame = read_table("t.csv", missing=[-200])
    assert list(frame.columns) == ["day", "CO(GT)", "note"]
    assert frame["day"][1] == pd.Timestamp(2024, 2, 1)
    assert frame["CO(GT)"].isna().tolist() == [True, False]
    assert frame["note"][0] == "2024-99-99"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "could not be read"),
        (b"a,b\n", "no rows"),
        (b"a;b\n1;2\n", "semicolons"),
        (b"a,a\n1,2\n", "more than one column named 'a'"),
        (b"a,b\n1,2,3\n4,5,6\n", "more cells than its header"),
        (b"a,b\n1,2\n4,5,6\n", "line 3"),
        (b"a,\xe9\n1,2\n", "UTF-8"),
    ],
)
def test_bad_files(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(KernwerkError, match=message):
        read_table("t.csv")


def test_a_wrong_path_gets_the_near_match(tmp_path):
    (tmp_path / "sales.csv").touch()
    with pytest.raises(KernwerkError, match=r"Did you mean 'sales\.csv'"):
        read_table("sale.csv")


def test_the_config_file_has_the_fields_of_reading():
    listed = yaml.safe_load(files("kernwerk_conf").joinpath("reading.yaml").read_text())["data"]
    assert listed == {**asdict(Reading()), "missing": []}
