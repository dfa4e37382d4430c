"""A large file is read block by block, and what comes late counts as much as its first rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyarrow import csv
from pyarrow.csv import ReadOptions

from kernwerk import KernwerkError, read_table

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*taken to be cp1252")

ROWS = "n;note\n" + "7;plain\n" * 4000


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv, "ReadOptions", lambda **given: ReadOptions(**given | {"block_size": 8192}))


def read(content, **how):
    Path("t.csv").write_bytes(content)
    return read_table("t.csv", **how)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.usefixtures("small_blocks")
def test_letters_and_cells_may_straddle_blocks(encoding, end):
    text = ROWS + '8;"€\n€"\n9\n1; é \n' * 1000 + "7;plain\n" * 1000
    frame = read(text.replace("\n", end).encode(encoding))
    assert frame["n"].tolist() == [7] * 4000 + [8, 9, 1] * 1000 + [7] * 1000
    assert frame["note"][4000:7000].fillna("").tolist() == ["€\n€", "", "é"] * 1000


@pytest.mark.parametrize(
    ("content", "how", "message"),
    [
        (ROWS.encode() + b"1;\xe9\n", {"encoding": "utf-8"}, "not a table in utf-8"),
        (ROWS.encode("utf-16")[:-1], {}, "not a table.*data.encoding"),
        (f'{ROWS}1;"open\n{ROWS}'.encode(), {}, "never closed"),
        (f'{ROWS}1;"open\n2;x\n\n'.encode(), {}, "never closed"),
    ],
    ids=["encoding", "cut off", "long quote", "short quote"],
)
@pytest.mark.usefixtures("small_blocks")
def test_a_late_fault_is_named(content, how, message):
    with pytest.raises(KernwerkError, match=message):
        read(content, **how)


@pytest.mark.parametrize(("cell", "meant"), [("7", 7), ("7,5", 7.5), (2**60 + 1, 2**60 + 1)])
def test_a_late_gap_leaves_the_numbers_as_they_are(cell, meant):
    frame = read(("k;v\n" + f"a;{cell}\n" * 80 + "b;NA\nc;-\n").encode())
    assert frame["v"].dropna().tolist() == [meant] * 80
    assert "Read as missing: '-', 'NA'." in frame.attrs["notes"]


def test_a_wide_file_comes_back_exactly_and_can_be_changed():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 600))).add_prefix("x")
    for part in (frame, frame.iloc[:, :3]):
        found = read(part.to_csv(index=False).encode())
        assert found.equals(part)
        found.iloc[0, 0] = 0


def test_late_gaps_codes_and_forms_among_plain_dates_are_read():
    start = "at\n" + "2024-01-31 12:30\n" * 80
    times = read(f"{start}NA\n9999-12-31\n2024-02-01\n".encode(), missing="9999-12-31")["at"]
    assert times[79:].isna().tolist() == [False, True, True, False]
    assert times.dropna().unique().tolist() == [pd.Timestamp(2024, 1, 31, 12, 30), pd.Timestamp(2024, 2, 1)]
    assert read(f"{start}2 March 2024\n".encode())["at"].iloc[-1] == pd.Timestamp(2024, 3, 2)


def test_a_long_column_of_names_keeps_its_repeats_and_gaps():
    names = [*(f"name {number}" for number in range(25_000)), "name 7", "N/A", "name 7"]
    frame = read(("name,n\n" + "".join(f"{name},1\n" for name in names)).encode())
    assert frame["name"].fillna("N/A").tolist() == names
    assert frame["name"].isna().sum() == 1


def test_the_unit_of_a_sparse_column_is_no_data():
    rows = "".join(f"site {number},{'7.5' if number == 500 else ''}\n" for number in range(900))
    with pytest.warns(UserWarning, match="units"):
        frame = read(f"site,rain\n,[mm]\n{rows}".encode())
    assert frame["rain"].dropna().to_dict() == {500: 7.5}
