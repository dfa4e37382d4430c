"""The door for users' arrays and frames."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from kernwerk import KernwerkError, Split, as_plain, as_tensor, pair_rows

CELLS = {
    "day": [datetime.date(2024, 2, 29), None],
    "town": ["Ulm", None],
    "price": [Decimal("1.25"), Decimal("2.50")],
    "count": [None, 7],
}
GRID = np.arange(6.0).reshape(3, 2)
GAP = np.where(GRID == 3, np.nan, GRID)


@pytest.mark.parametrize("make", [pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch])
def test_other_frames_keep_their_names_dates_and_text(make):
    frame = as_plain(make(CELLS))
    assert [*frame] == [*CELLS]
    assert [dtype.kind for dtype in frame.dtypes] == [*"MOff"]
    assert frame.iloc[0, :3].tolist() == [pd.Timestamp("2024-02-29"), "Ulm", 1.25]
    assert frame.isna().to_numpy().tolist() == [[False, False, False, True], [True, True, False, False]]


def test_an_arrow_table_keeps_a_column_that_was_an_index():
    table = pa.table(pd.DataFrame({"a": [1, 2]}, pd.Index([*"uv"], name="key")))
    assert as_plain(table).to_dict("list") == table.to_pydict()


def test_other_series_keep_their_name_and_categories():
    series = as_plain(pl.Series("size", ["S", "L"], pl.Enum(["S", "L"])))
    assert (series.name, series.dtype.name, series.tolist()) == ("size", "category", ["S", "L"])
    assert as_plain(pa.chunked_array([[1], [2]])).name is None


@pytest.mark.parametrize("cells", [["a", "b"], [True, False], np.array(["2020", "2021"], "datetime64[D]")])
def test_masked_cells_of_any_type_are_missing(cells):
    found = as_plain(np.ma.array(cells, mask=[False, True]))
    assert found[0] == cells[0]
    assert pd.isna(found).tolist() == [False, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (GRID[::-1], [[4, 5], [2, 3], [0, 1]]),
        (GRID[:1][::-1], [[0, 1]]),
        (np.broadcast_to(GRID, GRID.shape), GRID),
        (GRID.astype(">f4"), GRID),
        (GRID.astype(np.uint16), GRID),
        (np.ma.masked_equal(GRID.astype(int), 3), GAP),
        ([*np.ma.masked_equal(GRID, 3)], GAP),
        ([*torch.tensor(GRID, dtype=torch.bfloat16, requires_grad=True)], GRID),
        (pd.DataFrame(GAP).astype("Int64"), GAP),
        (pl.DataFrame({"a": [0, 2, 4], "b": [1, None, 5]}), GAP),
    ],
)
def test_numbers_of_any_kind_become_a_tensor(given, expected):
    np.testing.assert_array_equal(as_tensor(given) + 0, expected)


def test_a_tensor_passes_untouched_and_an_array_keeps_its_type():
    tensor = torch.ones(2, device="meta", requires_grad=True)
    assert as_tensor(pair_rows(x=tensor, y=None)[0]) is tensor
    found = [as_tensor(np.ones(2, dtype)).dtype for dtype in (bool, np.int64, np.float32, np.float64)]
    assert found == [torch.bool, torch.int64, torch.float32, torch.float64]


@pytest.mark.parametrize(
    "given",
    [["a"], [[1], [1, 2]], None, [1j], np.array(["2020"], "M8[D]"), pd.Series([3, 5], dtype="category")],
)
def test_what_is_no_number_is_refused_by_name(given):
    with pytest.raises(KernwerkError, match="weights must be real numbers"):
        as_tensor(given, "weights")


def test_columns_are_matched_by_name():
    assert as_plain(pl.DataFrame({"b": [2], "a": [1]}), "ab").to_numpy().tolist() == [[1, 2]]
    assert as_plain(pd.DataFrame({"v": [2], "u": [1]}), "ab").to_numpy().tolist() == [[2, 1]]
    with pytest.raises(KernwerkError, match="'b' belongs"):
        as_plain(pd.DataFrame({"b": [2], "c": [1]}), "ab")


@pytest.mark.filterwarnings("error")
def test_the_same_labels_in_another_order_are_paired_by_label():
    index = pd.MultiIndex.from_product([[1, 2], [*"ab"]], names=["year", "firm"])
    x = pd.Series([1, 2, 3, 4], index)
    _, _, y, z = pair_rows(array=GRID, x=x, y=x[::-1], z=x.swaplevel().sort_index().to_frame())
    assert y.tolist() == z[0].tolist() == [1, 2, 3, 4]


def test_other_labels_are_paired_by_position():
    x = pd.Series([5, 6, 7, 8])
    assert pair_rows(x=x[:-1], y=x[1:])[1].tolist() == [6, 7, 8]
    assert pair_rows(x=x[::-1], y=pl.Series(x.to_numpy()))[1].to_list() == [5, 6, 7, 8]


LABELS = {
    "counts": pd.RangeIndex(40),
    "days": pd.date_range("2024-01-01", periods=40),
    "panel": pd.MultiIndex.from_product([range(10), [*"abcd"]]),
    "repeated": pd.Index(np.arange(40) // 4),
}
SHUFFLED = np.random.default_rng(0).permutation(40)


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("order", [SHUFFLED, np.arange(40)[::-1]], ids=["sorted", "reversed"])
@pytest.mark.parametrize("fold", [slice(8, None), slice(32)], ids=["first", "last"])
def test_a_fold_of_misaligned_rows_is_refused(labels, order, fold):
    y = pd.Series(range(40), LABELS[labels])
    with pytest.raises(KernwerkError, match=r"some index labels of x .* y\.loc\[x\.index\]"):
        pair_rows(x=y.iloc[order].iloc[fold], y=y.iloc[fold])


def test_inputs_that_were_made_anew_are_paired_by_position_with_a_sample_of_the_targets():
    y = pd.Series(range(40)).iloc[SHUFFLED[:30]]
    x, y = pair_rows(x=pd.DataFrame(y.to_numpy()), y=y)
    assert x[0].tolist() == y.tolist()


@pytest.mark.parametrize("labels", LABELS)
def test_a_lag_is_accepted_however_it_is_split(labels):
    series = pd.Series(range(40), LABELS[labels])
    for rows in (np.arange(36), np.r_[:10, 20:36], SHUFFLED[SHUFFLED < 36][:30]):
        x, y = pair_rows(x=series.iloc[:-4].iloc[rows], y=series.iloc[4:].iloc[rows])
        assert (y.to_numpy() - x.to_numpy() == 4).all()


def test_a_lag_under_unsorted_labels_is_accepted():
    series = pd.Series(range(40), SHUFFLED)
    assert pair_rows(x=series.iloc[:-1], y=series.iloc[1:])[1].tolist() == [*range(1, 40)]


def test_labels_that_may_mean_nothing_are_never_followed_in_silence():
    x = pd.Series([5, 6, 7])
    with pytest.raises(KernwerkError, match=r"y's may have been reset.* x\.sort_index"):
        pair_rows(x=x[::-1], y=x)
    with pytest.raises(KernwerkError, match=r"x's may have been reset.* y\.sort_index"):
        pair_rows(x=x, y=x[::-1])
    with pytest.raises(KernwerkError, match="some repeat"):
        pair_rows(x=x.set_axis([*"aab"]), y=x.set_axis([*"aba"]))


def test_a_split_takes_a_series_as_one_input_and_categories_as_groups():
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0], "site": pd.Categorical([*"bab"])}, index=[7, 5, 6])
    split = Split(frame.x, frame.x, frame.site[::-1])
    assert (split.inputs.shape, split.groups.tolist()) == ((3, 1), [1, 0, 1])
