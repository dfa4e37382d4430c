from functools import cache

import numpy as np
import pandas as pd
import pytest

from kernwerk import KernwerkError, read_table
from kernwerk_plugins.granger import granger
from reference.series import assert_same_rows, pair, quickly, selected

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")

ROWS = 400
DAYS, MONTHS, QUARTERS, WEEKS = (
    pd.date_range("1999-11-01", periods=ROWS, freq=f) for f in ("D", "MS", "QS", "W")
)
HOURS = pd.date_range("2021-10-25", periods=ROWS, freq="h")
WORKING_DAYS = pd.bdate_range("2021", periods=ROWS + 6).delete([20, 60, 61, 250, 251, 252])


def local(start, zone, freq="h"):
    return pd.date_range(start, periods=ROWS, freq=freq, tz=zone)


CLOCKS = {
    "days as text": {"when": DAYS.strftime("%Y-%m-%d")},
    "days first": {"when": DAYS.strftime("%d/%m/%Y")},
    "days as digits": {"when": DAYS.strftime("%Y%m%d").astype(int)},
    "days over a clock change": {"when": local("2021", "Europe/Berlin", "D")},
    "working days and holidays": {"when": WORKING_DAYS},
    "Sunday to Thursday": {
        "when": pd.bdate_range("2021", periods=ROWS, freq="C", weekmask="Sun Mon Tue Wed Thu")
    },
    "ends of months": {"when": MONTHS - pd.Timedelta(days=1)},
    "last working days of months": {"when": pd.date_range("2000", periods=ROWS, freq="BME")},
    "months as digits": {"when": MONTHS.strftime("%Y%m").astype(int)},
    "months as in Stata": {"when": [f"{day.year}m{day.month}" for day in MONTHS]},
    "quarters as periods": {"when": QUARTERS.to_period("Q")},
    "quarters as text": {"when": QUARTERS.to_period("Q").astype(str)},
    "zoned hours": {"when": local("2021-10-25", "Europe/Berlin")},
    "an hour that comes twice": {"when": local("2021-10-25", "Europe/Berlin").tz_localize(None)},
    "an hour that is skipped": {"when": local("2021-03-12", "America/Chicago", "15min").tz_localize(None)},
    "year and month": {"Month": MONTHS.month, "Year": MONTHS.year},
    "year and the month's name": {"jahr": MONTHS.year, "monat": MONTHS.strftime("%b")},
    "year and quarter": {"year": QUARTERS.year, "quarter": "Q" + QUARTERS.quarter.astype(str)},
    "year and week": {"year": WEEKS.isocalendar().year.tolist(), "week": WEEKS.isocalendar().week.tolist()},
    "year and its day": {"year": DAYS.year, "doy": DAYS.day_of_year},
    "year, month, day and hour": {"y": HOURS.year, "m": HOURS.month, "d": HOURS.day, "h": HOURS.hour},
    "twelve hours": {"Date": HOURS.normalize(), "Time": HOURS.strftime("%I:%M %p")},
    "date and time": {"Date": HOURS.normalize(), "Time": HOURS.strftime("%H.%M.%S")},
    "date and a spreadsheet's time": {
        "date": HOURS.normalize(),
        "time": pd.Timestamp("1899-12-30") + (HOURS - HOURS.normalize()),
    },
    "date and half hour": {"date": DAYS[np.arange(ROWS) // 48], "slot": np.arange(ROWS) % 48 + 1},
    "working days and one Saturday": {
        "when": pd.bdate_range("2021", periods=ROWS - 1).union(pd.to_datetime(["2021-02-06"]))
    },
    "date and hour": {"dteday": HOURS.strftime("%Y-%m-%d"), "hr": HOURS.hour},
}


@cache
def expected(rows=ROWS, *stretches):
    """The result for rows that are in order and need no clock. Each stretch is a trial."""
    values = pair(rows).to_numpy()
    return quickly([values[start:stop] for start, stop in stretches or [(0, rows)]])


@pytest.mark.parametrize(
    ("clock", "step"), [*((name, -1) for name in CLOCKS), ("an hour that comes twice", 1)]
)
def test_every_clock_gives_one_unbroken_series_in_order(clock, step):
    result = quickly(pair(ROWS).assign(**CLOCKS[clock])[::step], time=[*CLOCKS[clock]])
    assert_same_rows(result, expected())
    assert result.warnings == []


@pytest.mark.parametrize("clock", [name for name in CLOCKS if "twice" not in name])
def test_a_stretch_that_is_missing_stays_a_gap(clock):
    frame = pair(ROWS).assign(**CLOCKS[clock]).drop(index=range(105, 111))
    assert_same_rows(quickly(frame, time=[*CLOCKS[clock]]), expected(ROWS, (0, 105), (111, ROWS)))


@pytest.mark.parametrize("as_index", [False, True])
@pytest.mark.parametrize(
    "clock", [*(CLOCKS[n] for n in ("days as text", "year and month", "date and time")), {"t": range(ROWS)}]
)
def test_rows_in_any_order_are_sorted_by_an_index_or_a_column_that_is_plainly_the_time(clock, as_index):
    frame = pair(ROWS).assign(**clock).sample(frac=1, random_state=0)
    result = quickly(frame.set_index([*clock]) if as_index else frame)
    assert_same_rows(result, expected())
    assert result.notes[0].startswith("The time is taken from")


def test_a_series_that_is_called_time_stays_a_series():
    result = quickly(pair().rename(columns={"a": "time", "b": "T"}))
    assert (list(result.nodes["node"]), result.notes, result.warnings) == (["time", "T", "c"], [], [])


def test_a_falling_index_of_row_numbers_could_mean_either_order():
    result = quickly(pair()[::-1])
    assert_same_rows(result, quickly(pair()[::-1].to_numpy()))
    assert "sort_index" in result.warnings[0]


def test_a_delay_of_five_trading_days_is_found():
    result = granger(pair(ROWS, lag=5).assign(date=WORKING_DAYS), time="date")
    assert (selected(result.edges), result.edges["lag"][0]) == ({("a", "b")}, 5)
    assert "3 breaks" in result.notes[0]


def test_a_file_with_the_newest_row_first_keeps_the_arrow():
    pair(ROWS).set_axis(DAYS.rename("date"))[::-1].to_csv("f.csv")
    for frame in (pd.read_csv("f.csv", index_col=0), pd.read_csv("f.csv"), read_table("f.csv")):
        assert selected(quickly(frame).edges) == {("a", "b")}


def test_a_time_that_repeats_is_named():
    with pytest.raises(KernwerkError, match=r"repeats a value, 2021-10-25\..*several columns"):
        granger(pair(ROWS).assign(day=HOURS.normalize()), time="day")


def test_dates_that_do_not_show_their_order_are_refused():
    days = np.random.default_rng(0).permutation(
        [f"{a:02}/{b:02}/2020" for a in range(1, 11) for b in range(1, 11)]
    )
    with pytest.raises(KernwerkError, match="whether the day or the month comes first"):
        granger(pair(100).assign(when=days))


@pytest.mark.parametrize(("name", "values"), [("monat", [6, 7, 8, 9]), ("month", [1, 2, 3, 4])])
def test_months_that_never_occur_are_gaps(name, values):
    frame = pair(80).assign(year=2000 + np.arange(80) // 4, **{name: values * 20})
    years = ((start, start + 4) for start in range(0, 80, 4))
    assert_same_rows(quickly(frame, time=["year", name]), expected(80, *years))


def test_the_week_alone_is_not_the_time_if_there_is_a_year():
    frame = pair(50).assign(**{name: values[:50] for name, values in CLOCKS["year and week"].items()})
    assert_same_rows(quickly(frame), expected(50))


@pytest.mark.parametrize("fault", [DAYS[4], pd.NaT])
def test_dates_that_cannot_order_the_rows_get_a_warning(fault):
    frame = pair(ROWS).assign(date=DAYS.where(np.arange(ROWS) != 5, fault))
    assert "'date' cannot order them" in quickly(frame, features=["a", "b"]).warnings[0]


def test_a_text_covariate_does_not_hide_a_time_in_two_columns():
    frame = pair(ROWS).assign(rule=["old", "new"] * (ROWS // 2))
    found = quickly(frame.assign(**CLOCKS["year and month"])[::-1], covariates="rule")
    assert_same_rows(found, quickly(frame, covariates="rule"))


def test_positions_in_groups_count_a_time_column_that_was_not_named():
    frame = pair(ROWS).assign(t=range(ROWS))[["t", "a", "b", "c"]]
    result = quickly(frame, groups={"one": [1], "two": [2, 3]})
    assert (list(result.output_kernels["two"]), selected(result.edges)) == (["b", "c"], {("one", "two")})


def test_a_weekly_season_is_found_in_trials_that_start_on_different_days():
    days = np.arange(ROWS) + 2 * (np.arange(ROWS) // 25)
    frame = pair(ROWS) + 4 * ((days[:, None] + np.arange(3)) % 7 == 0)
    frame = frame.assign(date=DAYS[0] + pd.to_timedelta(days, "D"), stay=np.arange(ROWS) // 25)
    result = granger(frame, lags=1, trial="stay")
    assert (result.choices["seasons"], selected(result.edges)) == ([7], {("a", "b")})
