"""What a file means without spelling it out, in training and in later files."""

import _pyio
import zipfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from kernwerk import KernwerkError, KernwerkWarning, fit, read_table
from kernwerk_plugins.datasets import Table

pytestmark = pytest.mark.filterwarnings("error::kernwerk.KernwerkWarning")


def saved(content, name="t.csv"):
    Path(name).write_text(content, "utf-8")
    return name


def column(*cells, **how):
    rows = "".join(f"{cell};k{i}\n" for i, cell in enumerate(cells))
    return read_table(saved(f"v;n\n{rows}"), **how)["v"].tolist()


def workbook(rows, *merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    return "t.xlsx"


def trained(path):
    return fit(Table(path, "y", holdout=0, cv="rows"), "linear", "mse", "least_squares", intervals=False)


def test_an_inferred_code_holds_in_later_files_and_other_columns():
    a, b = np.random.default_rng(0).uniform(1, 9, (2, 60)).round(2)
    pd.DataFrame({"a": np.r_[[-999] * 6, a[6:]], "b": b, "y": a + b}).to_csv("t.csv", index=False)
    with pytest.warns(KernwerkWarning, match="-999 in 'a'"):
        model = trained("t.csv")
    with pytest.warns(KernwerkWarning, match="'b' is empty in 1 rows"):
        coded, empty = (model.predict(saved(f"a,b\n{gap},3\n4,{gap}\n")) for gap in ("-999", ""))
    np.testing.assert_array_equal(coded, empty)


def test_the_command_line_can_keep_a_number_that_looks_like_a_code(kernwerk):
    y = np.r_[[-999] * 4, np.arange(20) % 7]
    pd.DataFrame({"x": np.arange(24) / 7, "y (m)": y}).to_csv("t.csv", index=False)
    line = "data=table data.path=t.csv data.holdout=0 data.cv=rows model=linear solver=least_squares"
    assert kernwerk(line, ["data.target=y (m)", "data.missing={y (m):[]}"]).metrics["train/rows"] == 24


def test_two_codes_in_a_column_are_found_and_prices_are_none():
    with pytest.warns(KernwerkWarning, match="-888 in 'v'; -999 in 'v'"):
        assert np.isnan(column(3, -888, 7, -999, 5)).tolist() == [False, True, False, True, False]
    assert column(9.99, 99.99, 19.99, 99.99) == [9.99, 99.99, 19.99, 99.99]


@pytest.mark.parametrize("cells", [(9.99, -999, 19.99, 49.99), (29.92, 9999.9, 29.71, 29.85)])
def test_a_code_is_found_among_numbers_that_end_in_nine(cells):
    with pytest.warns(KernwerkWarning, match="read as missing"):
        assert np.isnan(column(*cells)).tolist() == [False, True, False, False]


def test_a_column_may_hold_nothing_but_the_tables_code():
    with pytest.warns(KernwerkWarning, match="-999 in 'a', 'b'"):
        assert read_table(saved("a,b\n1.5,-999\n-999,-999\n7.25,-999\n4,-999\n"))["b"].isna().all()


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y"])
@pytest.mark.parametrize("rows", [[*range(8)], [3, 2, 1, 0], [*range(8)] * 2])
def test_dates_take_the_order_that_sorts_them(form, rows):
    days = pd.DatetimeIndex([f"2022-{month}-{day}" for month in (1, 4, 6, 9) for day in (3, 10)])[rows]
    assert column(*days.strftime(form)) == days.tolist()


def test_the_order_that_sorted_training_holds_in_later_files():
    days = pd.DatetimeIndex([f"2022-{month}-{day}" for month in range(1, 9) for day in (3, 10)])
    pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "y": days.day_of_year}).to_csv("t.csv", index=False)
    np.testing.assert_allclose(trained("t.csv").predict(saved("day\n01/02/2022\n")), [32], atol=0.1)


def test_a_twelve_hour_clock_in_any_spelling():
    times = column("2022-05-01 12:10\u202fAM", "2022-05-01 1:00 p.m.", "2022-05-01 12 pm")
    assert [time.hour for time in times] == [0, 13, 12]


def test_merged_cells_hold_their_value_but_a_title_stays_one():
    head = [["Trial"], ["site", "dry", None, "wet"], [None, "low", "high", "low", "high"]]
    rows = [["north", 4, 8, 1, 7], [None, 9, 2, 6, None], ["south", 2, 3, 5, 4]]
    with pytest.warns(KernwerkWarning, match="above the table"):
        frame = read_table(workbook(head + rows, "A1:E1", "A2:A3", "B2:C2", "D2:E2", "A4:A5", "D5:E5"))
    assert list(frame) == ["site", "dry low", "dry high", "wet low", "wet high"]
    assert frame.iloc[1].tolist() == ["north", 9, 2, 6, 6]


def test_a_merged_cell_beside_one_from_above_is_no_title():
    rows = [["site", "low", "high"], ["north", 4, 8], [None, 6, None], ["south", 1, 3]]
    assert read_table(workbook(rows, "B3:C3", "A2:A3"))["high"].tolist() == [8, 6, 3]


def test_merged_rows_of_an_ods_file_are_refused():
    with zipfile.ZipFile("t.ods", "w") as archive:
        archive.writestr("content.xml", '<table:table-cell table:number-rows-spanned="12"/>')
    with pytest.raises(KernwerkError, match="merged over several rows"):
        read_table("t.ods")


@pytest.mark.parametrize("sep", ",;\t ")
@pytest.mark.parametrize("mark", ['"', '""""', "〃"])
def test_a_ditto_mark_is_the_cell_above(sep, mark):
    rows = [
        ["site", "x", "dose"],
        ['"Ulm"', "4", "5"],
        [mark, "9", mark],
        [mark, "1", "7"],
        ["Bonn", "3", mark],
    ]
    with pytest.warns(KernwerkWarning, match="ditto marks"):
        frame = read_table(saved("".join(sep.join(row) + "\n" for row in rows)))
    assert frame.to_dict("list") == {"site": ["Ulm"] * 3 + ["Bonn"], "x": [4, 9, 1, 3], "dose": [5, 5, 7, 7]}


def test_a_ditto_mark_may_end_the_file():
    with pytest.warns(KernwerkWarning, match="ditto marks"):
        assert read_table(saved('x,z\n1,2\n7,5\n3,"\n'))["z"].tolist() == [2, 5, 5]


def test_other_quotation_marks_are_no_dittos():
    frame = read_table(saved('sign,x\n",",1\n"""",7\n"a,",2\n'))
    assert frame["sign"].tolist() == [",", '"', "a,"]
    assert read_table(saved('x,note\n1,"\nfirst"\n7,"last\n"\n'))["note"].tolist() == ["first", "last"]


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("above", [3, 1200])
def test_a_ditto_mark_never_swallows_rows(above, count):
    with pytest.warns(KernwerkWarning, match="ditto marks"):
        frame = read_table(saved("s,x,z\n" + 'pipe 5",1,2\n' * above + '",3,4\n' * count), footer=0)
    assert frame["s"].tolist() == ['pipe 5"'] * (above + count)


@pytest.mark.parametrize(
    "rows", ["  1.5   20  300\n        21  310\n 12.5       320\n", "1.5 20 300\n 21 310\n12.5  320\n"]
)
def test_a_blank_between_spaces_stays_in_its_column(rows):
    expected = [[1.5, 20, 300], [np.nan, 21, 310], [12.5, np.nan, 320]] + [[1.5, 20, 300]] * 2
    text = "    a    b    c\n" + rows + rows.splitlines(True)[0] * 2
    np.testing.assert_array_equal(read_table(saved(text)), expected)


def test_a_short_row_that_is_not_aligned_is_refused():
    with pytest.raises(KernwerkError, match="fewer cells in line 3"):
        read_table(saved("a b c\n1.25 20 300\n7 310\n12 5.125 320\n"))


def test_padding_between_cells_is_no_empty_cell():
    with pytest.raises(KernwerkError, match="fewer cells in line 3"):
        read_table(saved("a  b  c\n1.25  20  300\n7  21\n12  5.125  320\n"))


def test_durations_are_read_and_trained_on_as_seconds():
    assert column("26:00:30", "-0:01:00", "-1 days +23:00:00", "2 days, 0:00:01.5", "-1 day, 23:59:00") == [
        timedelta(seconds=seconds) for seconds in (93630, -60, -3600, 172801.5, -60)
    ]
    assert column("08:00:00", "17:30:00") == ["08:00:00", "17:30:00"]
    model = trained(workbook([["took", "y"], *([timedelta(minutes=n * n), n * n] for n in range(3, 30))]))
    for rows in (saved("took\n1:30:00\n"), pd.DataFrame({"took": [timedelta(minutes=90)]})):
        np.testing.assert_allclose(model.predict(rows), [90], atol=0.1)
    with pytest.raises(KernwerkError, match="90 among the durations"):
        model.predict(saved("took\n90\n"))


def test_bare_numbers_among_percentages_take_the_scale_that_fits():
    assert column("45%", "0.5", "0", "90%") == [0.45, 0.5, 0, 0.9]
    assert column("45%", "50", "90%") == [45, 50, 90]
    for cells in (["0.4%", "0.6", "75%"], ["45%", "0.5", "50"]):
        with pytest.raises(KernwerkError, match=r"data\.percent=whole"):
            column(*cells)
    first = read_table(saved("v\n45%\n90%\n"))
    with pytest.raises(KernwerkError, match="Write them all with %"):
        Table("t.csv", "y").read(saved("v\n45%\n0.5\n"), like=first.attrs["habits"])


def test_letter_case_makes_no_new_label_unless_it_has_a_meaning():
    assert column("ULM", "Ulm", "Bonn", "ulm", "Ulm") == ["Ulm", "Ulm", "Bonn", "Ulm", "Ulm"]
    assert column("Ulm", "Ulm.", "Ｕｌｍ", "Ulm") == ["Ulm"] * 4
    assert column("ULM", "Ulm", text=["v"]) == ["ULM", "Ulm"]
    for labels in (["AA", "Aa", "aa"], ["mW", "MW"]):
        assert column(*labels) == labels
    pd.DataFrame({"x": np.arange(20) / 7, "y": ["yes", "no", "YES", "no", "yes"] * 4}).to_csv(
        "t.csv", index=False
    )
    assert Table("t.csv", "y", task="classification").rows().outputs == ("no", "yes")


@pytest.mark.parametrize("keys", [["0015000000Gv7qJ", "0015000000Gv7qj"], ["C1CCCCC1", "c1ccccc1"]])
def test_keys_that_differ_in_case_stay_apart(keys):
    assert column(*keys) == keys
    assert column("Site1a", "SITE1A", "Site1a") == ["Site1a"] * 3


def test_a_hash_that_means_number_stays_in_its_name():
    assert list(read_table(saved("# of beds;rent\n2;7,5\n3;9\n"))) == ["# of beds", "rent"]
    assert list(read_table(saved("# beds,rent\n2,7\n3,9\n"))) == ["beds", "rent"]


def test_a_resumed_run_of_format_3_reads_its_table_as_it_began():
    head = ["# of beds", "site", "day", "took", "y"]
    rows = [
        [2, "Ulm", "01/02/2024", timedelta(hours=2), 1.5],
        [-999, None, "03/04/2024", timedelta(hours=2), 4.0],
        [5, "ULM", "05/06/2024", timedelta(hours=1), 2.25],
    ]
    given = {"path": workbook([head, *rows], "B2:B3"), "target": "y"}
    with pytest.warns(KernwerkWarning, match="-999 in 'of beds'. If so"):
        frame = Table(**Table.resumed_settings({**given, "timezone": None}, given)).rows().frame
    assert frame.fillna({"site": ""}).to_dict("list") == {
        "of beds": [2, -999, 5],
        "site": ["Ulm", "", "ULM"],
        "day": pd.to_datetime(["2024-01-02", "2024-03-04", "2024-05-06"]).tolist(),
        "took": ["2:00:00", "2:00:00", "1:00:00"],
    }


def test_thousands_of_digits_are_text():
    assert column("7" * 5000, "5", "8")[0] == "7" * 5000


def test_an_error_in_a_foreign_encoding_names_it():
    Path("t.csv").write_bytes(("品名,気圧\n" + "東京、港,120\n蜜柑,80\n" * 40).encode("cp932"))
    with pytest.raises(KernwerkError, match=r"data\.encoding"):
        read_table("t.csv")
    assert len(read_table("t.csv", encoding="cp932")) == 80


def test_a_workbook_has_no_blank_rows_where_lines_end_as_on_windows(monkeypatch):
    path = workbook([["a", "b"], [1, 5], [7, 2]])
    # Unlike the built-in wrapper, this one asks os.linesep.
    monkeypatch.setattr("io.TextIOWrapper", _pyio.TextIOWrapper)
    monkeypatch.setattr("os.linesep", "\r\n")
    assert read_table(path).attrs["notes"] == []


def test_dates_are_read_where_int_has_32_bits(monkeypatch):
    class Int32(int):
        dtype = np.dtype(np.int32)

    monkeypatch.setattr("kernwerk._tables.cells.int", Int32, raising=False)
    assert column("13/02/2024", "01/03/2024") == [pd.Timestamp(2024, 2, 13), pd.Timestamp(2024, 3, 1)]
