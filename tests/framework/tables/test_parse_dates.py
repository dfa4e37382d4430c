from datetime import date

import pandas as pd
import pytest

from kernwerk import KernwerkError, parse_dates

pytestmark = pytest.mark.filterwarnings("error")

DAYS = pd.to_datetime(["2024-01-01", None, "2024-02-01"])


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-01", None, "2024-02-01"],
        ["1.1.2024", "n/a", " 1.2.2024"],
        ["Jan 2024", "", "Feb 2024"],
        [date(2024, 1, 1), None, date(2024, 2, 1)],
        pd.Categorical(["1 Jan 24", None, "1 Feb 24"]),
        pd.array(["2024-01", None, "2024-02"], "string"),
        DAYS.to_period("M"),
        DAYS,
    ],
)
def test_dates_keep_their_index_and_name(cells):
    dates = parse_dates(pd.Series(cells, index=[7, 3, 3], name="day"))
    assert (dates.name, dates.index.tolist()) == ("day", [7, 3, 3])
    assert dates.tolist() == DAYS.tolist()


@pytest.mark.parametrize(
    "cells", [["a", "b"], ["1", "2"], [20240101, 20240102], ["2024-01-31", "soon"], ["10:30"], [None], []]
)
def test_other_cells_are_not_dates(cells):
    assert parse_dates(pd.Series(cells)) is None


def test_ambiguous_dates_need_an_order_which_earlier_rows_can_give():
    ambiguous = pd.Series(["01/02/2024"], name="day")
    with pytest.raises(KernwerkError, match=r"'day' do not show whether the day or the month"):
        parse_dates(ambiguous)
    for earlier, month in (("31/01/2024", 2), ("01/31/2024", 1)):
        assert parse_dates(ambiguous, **parse_dates(pd.Series([earlier])).attrs)[0].month == month
    with pytest.raises(KernwerkError, match="contradict the order"):
        parse_dates(pd.Series(["01/31/2024"]), dayfirst=True)


@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("day", [1955, 1972, 1961, 1999]),
        ("day", [1925, 1950, 1975]),
        ("day", [1998, 2003, 2024]),
        ("due", [2025, 2040, 2055]),
        ("date of birth", [1935, 1950, 2005]),
    ],
)
def test_years_of_two_digits_stay_together_and_later_ones_follow_them(name, years):
    cells = pd.Series([f"28 Feb {year % 100:02}" for year in years], name=name)
    dates = parse_dates(cells)
    assert dates.tolist() == [pd.Timestamp(year, 2, 28) for year in years]
    assert [parse_dates(cells[[row]], **dates.attrs)[row] for row in cells.index] == dates.tolist()
