"""However a table is saved, it reads as the same frame."""

import csv
import gzip
import io
import re
import zipfile
from datetime import date
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kernwerk import KernwerkError, read_table

FRAME = pd.DataFrame(
    {
        "day": pd.to_datetime(["2024-01-02", "2024-03-04", "2024-05-06"]),
        "site": ["Köln", None, "a, b"],
        "x": [1.234, float("nan"), 5.678],
        "n": [1, 2000, 3],
        "ok": [True, False, True],
    }
)
ROW = st.tuples(
    st.dates(date(1970, 1, 1), date(2060, 1, 1)),
    st.sampled_from(["Köln", "São Paulo", "None", 'the "old" mill', "a, b; c", None]),
    st.none() | st.integers(-(10**9), 10**9).map(lambda cents: cents / 100),
    # Numbers such as 9999 and -200 may be codes for missing values.
    st.integers(-(10**7), 10**7).filter(lambda n: not re.fullmatch(r"-?9+|-8+|-200|-3276[78]", str(n))),
    st.booleans(),
)
# This row shows the order of day and month, and the decimal mark.
TELLING = (date(2024, 12, 31), "Ulm", 0.25, 7, True)
STYLE = st.fixed_dictionaries(
    {
        name: st.sampled_from(choices)
        for name, choices in {
            "sep": ",;\t| ",
            "marks": [(".", ""), (",", ""), (".", ","), (",", "."), (",", " "), (",", "\u00a0"), (".", "'")],
            "minus": "-−",
            "sign": ["{}", "{} €", "${}", "{}%"],
            "date": [
                "%Y-%m-%d",
                "%d/%m/%Y",
                "%m/%d/%y",
                "%d.%m.%Y",
                "%d %b %Y",
                "%B %d, %Y",
                "%Y/%m/%d 00:00",
            ],
            "missing": ["NA", "", "n/a", "#N/A", "?"],
            "encoding": [
                "utf-8",
                "utf-8-sig",
                "utf-16",
                "utf-16-le",
                "utf-16-be",
                "utf-32",
                "utf-32-le",
                "cp1252",
            ],
            "end": ["\n", "\r\n", "\r"],
            "quoting": [csv.QUOTE_MINIMAL, csv.QUOTE_ALL],
            "pad": ["{}", " {} "],
            "above": [[], [["Sales report"], []], [["# made by hand"]], [["Exported", "2024-01-01"], []]],
            "head": ["names", "units", "none", "twice"],
            "below": [[], [[], []], [[""] * 5], [[], ["Source: our own survey"]]],
            "trailing": [[], [""], ["", ""]],
        }.items()
    }
)


def assert_same(frame, expected):
    assert [dtype.kind for dtype in frame.dtypes] == [dtype.kind for dtype in expected.dtypes]
    pd.testing.assert_frame_equal(
        frame, expected.fillna({"site": float("nan")}), check_dtype=False, check_exact=True
    )


def saved(rows, style):
    def number(text):
        minus = "-" if style["encoding"] == "cp1252" else style["minus"]
        return text.translate(str.maketrans({".": style["marks"][0], ",": style["marks"][1], "-": minus}))

    spaced = style["sep"] == " "  # There, an empty cell cannot be seen.
    missing = style["missing"] or ("NA" if spaced else "")
    body = [
        [
            day.strftime(style["date"]),
            site or missing,
            missing if x is None else style["sign"].format(number(f"{x:,.2f}")),
            number(f"{n:,}"),
            str(ok).upper(),
        ]
        for day, site, x, n, ok in rows
    ]
    names = list(FRAME)
    table = {
        "names": [names, *body],
        "units": [names, ["-", "-", "[kg]", "[1/s]", "-"], *body],
        "none": body,
        "twice": [names, *body[:1], [], names, *body[1:]],
    }[style["head"]]
    if not spaced:
        table = [[style["pad"].format(cell) for cell in row] + style["trailing"] for row in table]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=style["sep"], lineterminator=style["end"], quoting=style["quoting"])
    writer.writerows(style["above"] + table + [row for row in style["below"] if any(row) or not spaced])
    return text.getvalue().encode(style["encoding"])


@pytest.mark.filterwarnings("ignore:.*(code for missing values|Skipped|cp1252)")
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(ROW, min_size=3, max_size=8), STYLE)
def test_any_style_of_text_file(rows, style):
    rows = [*rows, TELLING]
    Path("t.csv").write_bytes(saved(rows, style))
    expected = pd.DataFrame(rows, columns=list(FRAME)).astype({"day": "datetime64[us]", "x": float})
    frame = read_table("t.csv")
    if style["head"] == "none":
        assert list(frame) == [f"column_{number}" for number in range(1, 6)]
        frame.columns = list(FRAME)
    assert_same(frame, expected)


def test_the_content_decides_the_format():
    FRAME.to_parquet("parquet.csv")
    FRAME.to_excel("book.xlsx", index=False)
    Path("book.xlsx").rename("book.csv")
    FRAME.to_csv("text.xls", index=False, sep="\t")
    for packing in ("gzip", "bz2", "xz", "zip"):
        FRAME.to_csv(f"{packing}.csv", index=False, compression=packing)
    paths = [path for path in Path().iterdir() if path.is_file()]
    assert len(paths) == 7
    for path in paths:
        assert_same(read_table(path), FRAME)


def test_sheets():
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame(["About"]).to_excel(book, sheet_name="Cover", header=False, index=False)
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "A title"
        pd.DataFrame({"a": ["1,5", "2,5"], "b": [1.234, 2]}).to_excel(book, sheet_name="2024", index=False)
    frame = read_table("book.xlsx")
    assert_same(frame, FRAME)
    assert "the sheet 'Data'" in frame.attrs["notes"][0]
    for how in ({"sheet": "2024"}, {"sheet": 3, "decimal": ","}):
        assert read_table("book.xlsx", **how).to_dict("list") == {"a": [1.5, 2.5], "b": [1.234, 2]}
    with pytest.raises(KernwerkError, match="Did you mean 'Data'"):
        read_table("book.xlsx", sheet="Dtaa")


def test_parquet_types_become_those_of_a_text_file():
    typed = {"n": pd.array([1, None], "Int64"), "kind": pd.Categorical(["a", "b"]), "d": [Decimal("1.5"), 2]}
    pd.DataFrame({**typed, "label": pd.array([7, None], "Int64")}, index=[5, 3]).to_parquet("t.parquet")
    Path("t.csv").write_text("n,kind,d,label\n1,a,1.5,7\n,b,2,\n")
    pd.testing.assert_frame_equal(*(read_table(name, text=["label"]) for name in ("t.parquet", "t.csv")))


def test_an_archive_of_several_tables_is_refused():
    with zipfile.ZipFile("both.zip", "w") as archive:
        for name in ("a.csv", "b.csv", "README.txt"):
            archive.writestr(name, "x\n1\n")
    with pytest.raises(KernwerkError, match=r"'a\.csv', 'b\.csv'\. Unpack"):
        read_table("both.zip")


@pytest.mark.parametrize("name", ["t.csv", "t.gz", "t.parquet"])
def test_what_would_not_fit_in_memory_is_refused(name, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=8_000_000))
    Path("t.csv").write_text("x\n" + "1\n" * 300_000)
    Path("t.gz").write_bytes(gzip.compress(Path("t.csv").read_bytes()))
    pd.DataFrame({"x": [1] * 300_000}).to_parquet("t.parquet")
    with pytest.raises(KernwerkError, match="a quarter of the memory that is free"):
        read_table(name)


@pytest.mark.parametrize("rows", [2, 60])
@pytest.mark.parametrize("sign", ["−", "°", "€", "±", "µ"])
def test_valid_utf8_is_read_as_such_however_little_it_looks_like_prose(sign, rows, tmp_path):
    (path := tmp_path / "f.csv").write_text(
        "when,level\n" + f"2025-01-03,A{sign}1\n" * rows, encoding="utf-8"
    )
    assert read_table(path)["level"].tolist() == [f"A{sign}1"] * rows
