"""Every kind of array and frame gives the same series."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from kernwerk import KernwerkError
from kernwerk_plugins.granger import granger
from kernwerk_plugins.granger._data.panel import ColumnRoles, read_panel
from kernwerk_plugins.granger._messages import Messages
from reference.series import pair, selected

SERIES, DAYS = pair(120), pd.date_range("2022-03-01", periods=120)


def read(data, **roles):
    return read_panel(data, ColumnRoles(**roles), Messages())


def indexed(names, first, second):
    return SERIES.set_axis(pd.MultiIndex.from_product([first, second], names=names))


@pytest.mark.parametrize("make", [pl.from_pandas, pa.table])
def test_a_newest_first_frame_keeps_its_names_and_its_arrow(make):
    frame = make(SERIES.assign(day=DAYS.date)[::-1])
    assert selected(granger(frame, lags=1, kernels="linear").edges) == {("a", "b")}


def test_masked_cells_are_missing_and_tensors_are_arrays():
    masked = np.ma.masked_greater(SERIES.to_numpy(), 2)
    for data in masked, masked.reshape(2, 60, 3), [masked[:50], masked[50:]]:
        np.testing.assert_array_equal(read(data).values, SERIES.mask(SERIES > 2))
    np.testing.assert_array_equal(read(torch.tensor(masked.data, requires_grad=True)).values, SERIES)


def test_frames_in_a_list_are_matched_by_name_and_sorted_by_time():
    dated = SERIES.assign(day=DAYS)
    panel = read([dated[:70][::-1], pl.from_pandas(dated[70:].iloc[::-1, ::-1])])
    np.testing.assert_array_equal(panel.values, SERIES)
    assert np.bincount(panel.trial).tolist() == [70, 50]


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
    panel = read(frame.swaplevel() if swap else frame, **roles)
    np.testing.assert_array_equal(panel.values, SERIES)
    assert panel.trial_labels.tolist() == [str(each) for each in subjects for _ in times]


def test_several_levels_may_name_the_subject_or_the_time():
    index = pd.MultiIndex.from_product([[*"pq"], [*"xyz"], range(2000, 2005), range(1, 5)])
    panel = read(SERIES.set_axis(index.set_names(["land", "firm", "year", "quarter"])))
    assert np.flatnonzero(panel.run_length == 0).tolist() == [*range(0, 120, 20)]


def test_times_that_do_not_repeat_are_one_series():
    assert read(SERIES.set_index([DAYS, DAYS.day_name()])).trials == 1


@pytest.mark.parametrize("names", [["year", "monat"], ["jahr", "monat"]])
def test_an_index_with_two_readings_is_refused(names):
    frame = indexed(names, range(2000, 2010), range(1, 13))
    with pytest.raises(KernwerkError, match="which levels of the index"):
        read(frame)
    assert (read(frame, time=names).trials, read(frame, time=names[0]).trials) == (1, 12)


def test_a_categorical_of_numbers_is_no_series():
    frame = SERIES.assign(site=pd.Categorical(np.arange(120) % 3))
    with pytest.raises(KernwerkError, match="'site' holds categories"):
        read(frame)
    assert len(read(frame, covariates="site").covariates["site"]) == 3
