"""Cells, headers and containers as particular programs write them."""

import bz2
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from kernwerk import KernwerkError, KernwerkWarning, read_table

pytestmark = pytest.mark.filterwarnings("error")


def read(content, **how):
    Path("t.csv").write_text(content, "utf-8")
    return read_table("t.csv", **how)


def column(*cells, **how):
    return read("v;n\n" + "".join(f"{cell};k{i}\n" for i, cell in enumerate(cells)), **how)["v"].tolist()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            ["2023-11", "2024/02", "2024M03", "1960m1", "7/2024"],
            ["2023-11", "2024-02", "2024-03", "1960-01", "2024-07"],
        ),
        (["2023-Q4", "2024Q1", "Q2 2024", "2024q3"], ["2023-10", "2024-01", "2024-04", "2024-07"]),
        (["2020-W53", "2021W01"], ["2020-12-28", "2021-01-04"]),
        (["2023-12-31 23:00", "2023-12-31 24:00"], ["2023-12-31 23:00", "2024-01-01 00:00"]),
        (["2023-11-05 01:30 EDT", "2023-11-05 01:30 EST"], ["2023-11-05 05:30Z", "2023-11-05 06:30Z"]),
        (
            ["2023-05-05T10:00:00.25+05:30", "2023-05-05 10:00 GMT-3"],
            ["2023-05-05 04:30:00.25Z", "2023-05-05 13:00Z"],
        ),
    ],
)
def test_periods_and_times(written, meant):
    assert column(*written) == [pd.Timestamp(each) for each in meant]


def test_a_short_year_may_come_first():
    days = ["23-06-02", "23-06-17", "23-07-09"]
    assert column(*days)[0] == pd.Timestamp(2023, 6, 2)
    with pytest.raises(KernwerkError, match=r"data\.yearfirst=true"):
        column(*days[:2])
    assert column(*days[:2], yearfirst=True)[0] == pd.Timestamp(2023, 6, 2)
    assert column(*days, dayfirst=True)[0] == pd.Timestamp(2002, 6, 23)


def test_numbers_that_are_easily_spoilt():
    assert column("€ 7.50", "€ -  ", "- €") == [7.5, 0, 0]
    assert column(2**60 + 1, "", 2**60 + 2)[::2] == [2**60 + 1, 2**60 + 2]
    assert column(10**22 + 1, 10**22 + 2) == [10**22 + 1, 10**22 + 2]
    assert column("12.3%", "5", percent="fraction") == [0.123, 5]


@pytest.mark.parametrize("flagged", ["<0.05", "3.5 p", ": c"])
def test_flagged_values_stay_and_are_named(flagged):
    with pytest.warns(KernwerkWarning, match=f"holds '{flagged}'. Remove the flags, or .*data.missing"):
        frame = read(f"u\tv\n{flagged}\t{flagged}\n0.4\t0.1\n0.7\t0.2\n0.2\t0.9\n")
    assert len(frame) == 4


def test_a_header_of_several_rows_is_joined():
    names = pd.MultiIndex.from_product([["Open", "Low"], ["X", "Y"]], names=["Field", "Share"])
    days = pd.date_range("2024-05-01", periods=3, name="Date")
    frame = read(pd.DataFrame([[1.5, 9, 4, 2], [7.5, 1, 8, 3], [2.5, 3, 1, 9]], days, names).to_csv())
    assert list(frame) == ["Date", "Open X", "Open Y", "Low X", "Low Y"]
    assert (frame["Date"].tolist(), frame["Low Y"].tolist()) == (days.tolist(), [2, 3, 9])


def test_the_types_of_an_rdb_file_are_no_data():
    rows = "".join(f"GS\t2021-03-0{day}\t{day**2 + 50}\n" for day in range(1, 6))
    with pytest.warns(KernwerkWarning, match="units or remarks"):
        frame = read(f"agency\tday\tflow\n5s\t20d\t14n\n{rows}")
    assert [dtype.kind for dtype in frame.dtypes] == ["O", "M", "i"]


def test_missing_codes_for_each_column():
    wind = pd.DataFrame({"angle": [*range(0, 360, 9), 999, 999, 999], "speed": [99.0] * 3 + [*range(20)] * 2})
    with pytest.warns(KernwerkWarning, match="99 in 'speed'; 999 in 'angle'"):
        inferred = read(wind.to_csv(index=False))
    frame = read_table("t.csv", {"angle": 999, "SPEED": [99]})
    assert frame.equals(inferred)
    for none in ({"angle": [], "speed": []}, "{angle:[],speed:[]}", {"*": []}):
        assert read_table("t.csv", none).equals(wind)
    assert (frame.isna().sum().tolist(), frame["angle"][11]) == ([3, 3], 99)
    assert read_table("t.csv", "{angle:999,speed:[99,-1]}").equals(frame)
    with pytest.raises(KernwerkError, match=r"no column 'sped'.*Did you mean 'speed'"):
        read_table("t.csv", {"sped": 99})


def test_hidden_sheets_and_formulas_without_values():
    book = openpyxl.Workbook()
    hidden, shown = book.active, book.create_sheet("shown")
    for row in (["k", "l"], [1, 5], [7, 2]):
        hidden.append(row)
    for row in (["a", "b"], [4, "=A2+1"], [9, 3]):
        shown.append(row)
    hidden.sheet_state, book.active = "hidden", 1
    book.save("t.xlsx")
    with pytest.warns(KernwerkWarning, match="formulas in 'B2' were never computed"):
        assert list(read_table("t.xlsx")) == ["a", "b"]
    assert list(read_table("t.xlsx", sheet=1)) == ["k", "l"]


def test_parquet_keeps_an_index_of_dates_and_periods():
    months = pd.period_range("2022-11", periods=3, freq="M")
    pd.DataFrame({"month": months, "x": [4, 1, 7]}, months.to_timestamp()).to_parquet("t.parquet")
    frame = read_table("t.parquet")
    assert frame["month"].tolist() == frame["index"].tolist() == months.to_timestamp().tolist()


def test_bzip2_of_any_level():
    Path("t.csv").write_bytes(bz2.compress(b"a,b\n1,2\n", 1))
    assert read_table("t.csv").to_dict("list") == {"a": [1], "b": [2]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["°C", "µg/m³", "€", "Größe", "é"])
def test_symbols_in_a_tiny_file(name, encoding):
    Path("t.csv").write_text(f"{name},b\n1,2\n", encoding)
    with warnings.catch_warnings():
        if (name, encoding) == ("€", "cp1252"):  # So much of the text is a symbol that it looks garbled.
            warnings.filterwarnings("ignore", ".*taken to be cp1252")
        assert list(read_table("t.csv")) == [name, "b"]


def test_cp1252_is_never_taken_for_utf16_however_little_it_looks_like_prose():
    Path("t.csv").write_text("day;site;x\n" + "01.02.2024;é;1,5\n" * 900, "cp1252", newline="\r\n")
    with warnings.catch_warnings(action="ignore"):
        assert read_table("t.csv")["site"].tolist() == ["é"] * 900


@pytest.mark.parametrize("site", ["Köln", "São Paulo", "“Mühle” – Süd", "12 € / m²"])
def test_a_file_as_excel_on_windows_saves_it_needs_no_warning(site):
    text = "day;site;x\n" + f"01.02.2024;{site};1,5\n" * 900
    Path("excel.csv").write_text(text, "cp1252", newline="\r\n")
    frame = read_table("excel.csv")
    assert frame.equals(read(text))
    assert "taken to be cp1252" in frame.attrs["notes"][0]


def test_rows_may_leave_out_an_empty_last_column():
    assert read("a,b,note\n1,2\n5,3\n").isna().sum().to_dict() == {"a": 0, "b": 0, "note": 2}


@pytest.mark.parametrize(
    "cells", [[*map(str, range(7, 90, 1)), "0x1F"], ["2020-01-01 10:00+25:00"], ["2009-10", "2010-11"]]
)
def test_what_is_no_number_or_date_stays_text(cells):
    assert column(*cells) == cells


def test_parquet_keeps_its_time_zone():
    times = pd.date_range("2020-01-01", periods=3, freq="100D", tz="Europe/Berlin")
    pd.DataFrame({"t": times, "none": times.where([False] * 3)}).to_parquet("t.parquet")
    assert read_table("t.parquet")["t"].dt.hour.tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", ["Order_Date", "orderDate", "day", "Tag"])
def test_a_spreadsheets_day_numbers_stay_and_are_named(name):
    with pytest.warns(KernwerkWarning, match=f"'{name}' seems to hold .* 45296.*format them as such"):
        assert read(f"{name},n\n45296,1\n,2\n45301.5,7\n")[name][0] == 45296


@pytest.mark.parametrize("frequency", ["5h", "D", "B", "W", "MS", "QS"])
def test_day_numbers_under_any_name_are_known_by_their_steps(frequency):
    days = pd.date_range("2021-03-01", periods=60, freq=frequency) - pd.Timestamp("1899-12-30")
    table = pd.DataFrame({"when": days / pd.Timedelta(days=1), "n": 1})
    with pytest.warns(KernwerkWarning, match="'when' seems to hold a spreadsheet's day numbers"):
        read(table.sample(frac=1, random_state=0).to_csv(index=False))


def test_amounts_of_that_size_are_not_taken_for_days():
    salaries = np.random.default_rng(0).integers(35_000, 54_000, 500)
    table = pd.DataFrame({"salary": salaries, "candidates": salaries // 100 * 100, "date": 20240105})
    assert read(table.to_csv(index=False))["salary"].tolist() == salaries.tolist()
