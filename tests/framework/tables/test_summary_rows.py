import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kernwerk import KernwerkWarning, read_table

pytestmark = pytest.mark.filterwarnings("error")


def measurements(rows=60, seed=0):
    random = np.random.default_rng(seed)
    values = {"load": random.gamma(4, 10, rows).round(1), "heat": random.normal(15, 6, rows).round(2)}
    return pd.DataFrame({"site": np.repeat([*"PQR"], rows // 3), **values})


def summary(frame, label, statistic="sum"):
    return pd.DataFrame([{"site": label, **frame[["load", "heat"]].agg(statistic).round(2)}])


def saved(*parts, **how):
    pd.concat(parts).to_csv("t.csv", index=False, **how)
    return "t.csv"


def assert_skipped(path, frame, count):
    with pytest.warns(KernwerkWarning, match=f"Skipped {count} rows? .* summaries of other rows"):
        found = read_table(path)
    assert found.to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize("label", ["Total", "合计", "", "P"])
@pytest.mark.parametrize("statistic", ["sum", "mean"])
@pytest.mark.parametrize("step", [1, -1], ids=["below", "above"])
def test_a_total_is_known_whatever_its_label(label, statistic, step):
    frame = measurements()
    assert_skipped(saved(*[frame, summary(frame, label, statistic)][::step], sep=";", decimal=","), frame, 1)


@pytest.mark.parametrize("label", ["{} Total", "{}", "Σ"])
def test_subtotals(label):
    frame = measurements()
    parts = [
        each for site, part in frame.groupby("site") for each in (part, summary(part, label.format(site)))
    ]
    assert_skipped(saved(*parts, summary(frame, "all")), frame, 4)


def test_a_block_of_statistics():
    frame = measurements()
    rows = [
        summary(frame, label, name) for label, name in zip("wxyz", ["mean", "std", "min", "max"], strict=True)
    ]
    assert_skipped(saved(frame, *rows), frame, 4)
    assert len(read_table("t.csv", footer=0)) == 64


def test_in_a_small_table_a_name_decides_and_without_one_the_row_stays():
    Path("t.csv").write_text("plot,u,v\np,2,10\nq,4,20\nr,6,30\nAverage,4,20\nStd,2,10\n")
    assert_skipped("t.csv", pd.DataFrame({"plot": [*"pqr"], "u": [2, 4, 6], "v": [10, 20, 30]}), 2)
    Path("t.csv").write_text("u\n120\n340\n95\n555\n")
    with pytest.warns(KernwerkWarning, match=r"Line 5 may be a total.*data\.footer=1"):
        assert len(read_table("t.csv")) == 4


def test_in_parquet_too():
    frame = measurements()
    pd.concat([frame, summary(frame, None)]).to_parquet("t.parquet", index=False)
    assert_skipped("t.parquet", frame, 1)


DRAWS = {
    "counts": lambda random, shape: random.poisson(3, shape),
    "sparse": lambda random, shape: random.poisson(0.05, shape) * random.integers(1, 900, shape),
    "returns": lambda random, shape: random.normal(size=shape).round(1),
    "wild": lambda random, shape: np.abs(random.standard_cauchy(shape) ** 3).round(),
    "walk": lambda random, shape: random.normal(size=shape).cumsum(0).round(2),
    "ramp": lambda random, shape: np.arange(shape[0])[:, None] * random.integers(1, 4, shape[1]),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_data_is_not_taken_for_a_summary(kind):
    random = np.random.default_rng(0)
    for shape in product([3, 6, 20, 70, 400], [1, 2, 4]):
        frame = pd.DataFrame(DRAWS[kind](random, shape)).add_prefix("c")
        with warnings.catch_warnings(action="ignore"):
            assert len(read_table(saved(frame))) == len(frame), shape


@pytest.mark.parametrize(
    "text",
    [
        "state,rate,n\nAL,3.1,5\nCA,4.5,9\nNY,4.1,7\nOH,3.9,4\nSD,2.1,2\n",
        "name,age,kids\nAnn,31,1\nBob,45,3\nEve,28,0\nJoe,52,2\nMax,39,4\n",
        "n,bytes,ms\n" + "".join(f"{2**k},{8 * 2**k},{0.37 * 2**k:.2f}\n" for k in range(16)),
    ],
    ids=["South Dakota", "Max", "doubling"],
)
def test_what_only_looks_like_a_summary_needs_no_word(text):
    Path("t.csv").write_text(text)
    assert len(read_table("t.csv")) == text.count("\n") - 1


def test_statistics_beside_a_total():
    frame = measurements()
    assert_skipped(saved(frame, summary(frame, "Sum"), summary(frame, "Max", "max")), frame, 2)


def test_a_last_total_need_not_add_up_but_a_firm_of_that_name_stays():
    frame = pd.DataFrame({"firm": [*"abcd"], "sales": [10, 20, 31, 12]})
    for total in (80, 70, 400):
        assert_skipped(saved(frame, pd.DataFrame([{"firm": "Total", "sales": total}])), frame, 1)
    with pytest.warns(KernwerkWarning, match="may be a total"):
        assert len(read_table(saved(frame, pd.DataFrame([{"firm": "Total", "sales": 35}])))) == 5
