"""Every kind of array and frame gives the same series."""

import re
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from kernwerk import KernwerkError
from kernwerk_plugins.granger import granger
from reference.series import assert_same_rows, chain, pair, quickly, selected

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")

SERIES, DAYS = pair(120), pd.date_range("2022-03-01", periods=120)


@cache
def in_trials(count):
    """The result for `SERIES`, cut into so many trials."""
    return quickly(SERIES.to_numpy().reshape(count, -1, 3))


def indexed(names, first, second):
    return SERIES.set_axis(pd.MultiIndex.from_product([first, second], names=names))


@pytest.mark.parametrize("make", [pl.from_pandas, pa.table])
def test_a_newest_first_frame_keeps_its_names_and_its_arrow(make):
    frame = make(SERIES.assign(day=DAYS.date)[::-1])
    assert selected(quickly(frame).edges) == {("a", "b")}


def test_masked_cells_are_missing_and_tensors_are_arrays():
    masked = np.ma.masked_greater(SERIES.to_numpy(), 2)
    with_nan = masked.filled(np.nan)
    assert_same_rows(quickly(masked), quickly(with_nan))
    expected = quickly(with_nan.reshape(2, 60, 3))
    for data in masked.reshape(2, 60, 3), [masked[:60], masked[60:]]:
        assert_same_rows(quickly(data), expected)
    assert_same_rows(quickly(torch.tensor(masked.data, requires_grad=True)), in_trials(1))


def test_frames_in_a_list_are_matched_by_name_and_sorted_by_time():
    dated = SERIES.assign(day=DAYS)
    result = quickly([dated[:70][::-1], pl.from_pandas(dated[70:].iloc[::-1, ::-1])])
    assert_same_rows(result, quickly([SERIES.to_numpy()[:70], SERIES.to_numpy()[70:]]))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("names", "subjects", "times", "roles"),
    [
        (["firm", "year"], range(5), range(1990, 2014), {}),
        ([None, None], [*"vwxyz"], DAYS[:24], {}),
        (["site", "wave"], [*"vwxyz"], range(24), {}),
        (["site", "wave"], range(5), range(24), {"time": "wave"}),
    ],
)
def test_an_index_of_subjects_and_times_is_a_panel(names, subjects, times, roles, swap):
    frame = indexed(names, subjects, times).sort_index(level=[1, 0], ascending=[False, True])
    assert_same_rows(quickly(frame.swaplevel() if swap else frame, **roles), in_trials(5))


@pytest.mark.parametrize(
    ("names", "firms"),
    [
        (["year", "firm"], [*"wxyz"]),
        (["year", "firm"], range(1, 13)),
        (["Year", "FirmID"], range(1, 5)),
        (["year", "firm_code"], range(200001, 200005)),  # They could be months.
        (["fyear", "gvkey"], range(1, 7)),
        (["year", "issuer"], [1004, 1013, 1045, 2285]),
        ([None, None], [f"firm {number}" for number in range(4)]),
    ],
)
def test_a_panel_that_goes_year_by_year_needs_no_setting(names, firms):
    frame = indexed(names[::-1], firms, range(1990, 1990 + 120 // len(firms))).swaplevel().sort_index()
    for roles in {}, {"time": names[0] or "level_0"}:
        assert_same_rows(quickly(frame, **roles), in_trials(len(firms)))


def test_a_panels_trials_keep_their_names():
    frame = indexed(["firm", "year"], [*"vwxyz"], range(1990, 2014))
    frame.loc[("x", 2001), "c"] = 500
    assert "2001 in trial x" in quickly(frame).warnings[0]


def test_several_levels_may_name_the_subject_or_the_time():
    index = pd.MultiIndex.from_product([[*"pq"], [*"xyz"], range(2000, 2005), range(1, 5)])
    assert_same_rows(
        quickly(SERIES.set_axis(index.set_names(["land", "firm", "year", "quarter"]))), in_trials(6)
    )


def test_times_that_do_not_repeat_are_one_series():
    assert_same_rows(quickly(SERIES.set_index([DAYS, DAYS.day_name()])), in_trials(1))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("names", "coarse", "fine"),
    [
        (["date", "hour"], DAYS[:5], range(24)),
        (["date", "hr"], DAYS[:15], range(9, 17)),
        (["date", "period"], DAYS[:5], range(24)),
        (["yr", "mon"], range(2000, 2020), range(4, 10)),
        (["jahr", "monat"], range(2000, 2010), pd.date_range("2000", periods=12, freq="MS").month_name()),
        ([None, None], DAYS[:5], [f"{hour}:00" for hour in range(24)]),
    ],
)
def test_an_index_that_is_a_clock_in_two_parts_is_one_series(names, coarse, fine, swap):
    frame = indexed(names, coarse, fine).sample(frac=1, random_state=0)
    # Nights and winters that were not recorded are gaps.
    stretches = 1 if len(fine) in (12, 24) else len(coarse)
    assert_same_rows(quickly(frame.swaplevel() if swap else frame), in_trials(stretches))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    ("names", "coarse", "fine"),
    [
        (["year", "monat"], range(2000, 2010), range(1, 13)),
        (["year", "monat"], range(2000, 2020), range(4, 10)),
        (["date", "h"], DAYS[:15], range(9, 17)),
        (["date", "slot_id"], DAYS[:15], range(9, 17)),
        (["date", "hhmm"], DAYS[:30], [900, 930, 1000, 1030]),
        (["date", "h"], DAYS[:15], [f"{hour:02}" for hour in range(9, 17)]),
        (["year", "part"], range(2000, 2030), ["winter", "spring", "summer", "autumn"]),
        (["year", "part"], range(2000, 2030), ["talvi", "kevät", "kesä", "syksy"]),
    ],
)
def test_an_index_with_two_readings_is_refused_with_the_settings_for_both(names, coarse, fine, swap):
    frame = indexed(names, coarse, fine)
    frame = frame.swaplevel() if swap else frame
    for roles in {}, {"time": names[0]}:
        with pytest.raises(
            KernwerkError, match=re.escape(f"time={names} for the first, or trial={names[1]!r}")
        ):
            granger(frame, **roles)


def test_either_setting_settles_an_index_with_two_readings():
    frame = indexed(["year", "monat"], range(2000, 2010), range(1, 13))
    assert_same_rows(quickly(frame, time=["year", "monat"]), in_trials(1))
    assert_same_rows(
        quickly(frame, trial="monat"), quickly(SERIES.to_numpy().reshape(10, 12, 3).swapaxes(0, 1))
    )


def test_an_index_with_no_sign_of_a_time_is_refused():
    with pytest.raises(KernwerkError, match="which levels of the index"):
        granger(indexed(["jahr", "monat"], range(2000, 2010), range(1, 13)))


def test_numbers_name_subjects_where_the_rows_go_subject_by_subject():
    assert_same_rows(quickly(indexed(["gvkey", "year"], range(5), range(1990, 2014))), in_trials(5))


def test_labels_in_an_unknown_language_are_told_from_subjects_by_the_series():
    index = pd.MultiIndex.from_product([range(1972, 2020), [f"kuu {c}" for c in "abcdefghij"]])
    with pytest.raises(KernwerkError, match="may be a part of the time"):
        granger(pair(480).set_axis(index))
    subjects = chain(0, trials=10, steps=48) + np.random.default_rng(0).normal(
        size=(48, 1)
    )  # A common shock.
    assert_same_rows(quickly(pd.DataFrame(subjects.swapaxes(0, 1).reshape(480, 4), index)), quickly(subjects))


def test_a_categorical_of_numbers_is_no_series():
    frame = SERIES.assign(site=pd.Categorical(np.random.default_rng(0).integers(3, size=120)))
    with pytest.raises(KernwerkError, match="'site' holds categories"):
        granger(frame)
    as_text = frame.assign(site=frame["site"].cat.rename_categories([*"uvw"]).astype(str))
    assert_same_rows(quickly(frame, covariates="site"), quickly(as_text, covariates="site"))
