import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kernwerk import load, read_table

LINEAR = "compare data.path=t.csv data.target=y model=linear solver=least_squares losses=[] trainer.devices=1"
LINEAR += " seeds=1"  # Least squares gives the same with any seed.
ALONE = f"{LINEAR} baselines=[]"


def rows(count, seed, mean=0.0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"heat": random.normal(20 + mean, 4, count), "wind": random.normal(size=count)})
    return frame.assign(y=((frame["heat"] - 20) / 4) ** 2 / 2 + frame["wind"] + random.normal(0, 0.3, count))


def verdict(finished):
    lines = finished.out[finished.out.index("Recommended: ") : finished.out.index("Run folder")].splitlines()
    assert len(lines) <= 6
    assert max(map(len, lines)) <= 120
    return lines


def report(finished):
    return html.unescape((finished.folder / "report.html").read_text())


def sites(offsets, count=100):
    parts = [rows(count, k).assign(site=k, y=lambda part, c=c: part["y"] + c) for k, c in enumerate(offsets)]
    pd.concat(parts).to_csv("t.csv", index=False)
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize(
    ("kind", "new", "words"),
    [
        ("offset", rows(400, 1).eval("y = y + 2"), "too low on average"),
        ("inputs", rows(400, 1, -6), "heat fell by 6."),
        ("relation", rows(400, 1).eval("y = y - 2 * wind"), "a column that the table lacks"),
    ],
)
def test_the_verdict_says_why_the_error_rose(kind, new, words, kernwerk):
    old = rows(1200, 0)
    if kind == "offset":  # That the new rows are all later must not hide it.
        hours = pd.date_range("2025-01-01", periods=1600, freq="h")
        old, new = old.assign(hour=hours[:1200]), new.assign(hour=hours[1200:])
    old.to_csv("t.csv", index=False)
    new.to_csv("new.csv", index=False)
    finished = kernwerk(ALONE, "data.test_path=new.csv")
    rise = pd.read_csv(finished.folder / "rise.csv").iloc[0]
    assert rise[kind] > 0.8 * rise["rise"]
    assert rise["cause"].startswith(kind)
    assert words in report(finished)
    assert ("What moved" in report(finished)) == (kind == "inputs")
    lines = verdict(finished)
    assert kind in lines[1]
    assert lines[-1].startswith("What to do")


@pytest.mark.slow
def test_one_relation_all_year_is_given_no_cause(kernwerk):
    power = Path(__file__).parents[3] / "examples/tables/power.csv"
    finished = kernwerk(ALONE, f"data.path={power} data.target=load data.group=date")
    rise = pd.read_csv(finished.folder / "rise.csv")
    assert rise["relation"].max() > finished.metrics["recommended/error"] / 2
    assert rise["cause"].isna().all()
    assert "Why the error rose" not in report(finished)


@pytest.mark.slow
def test_a_saved_row_number_does_not_make_a_model_impossibly_good(kernwerk):
    frame = rows(300, 0).assign(y=np.random.default_rng(1).normal(size=300), site=np.arange(300) % 3)
    frame.sort_values("y", ignore_index=True).to_csv("t.csv")
    finished = kernwerk(ALONE, "data.group=site")
    assert finished.metrics["recommended/error"] > 0.8 * frame["y"].var()
    assert "Do not rely on it" in verdict(finished)[0]


@pytest.mark.slow
def test_a_mistyped_target_does_not_decide_the_comparison(kernwerk):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=300), "site": np.arange(300) % 3})
    frame["y"] = (30 + 2 * frame["x"] + random.normal(size=300)) * np.where(frame.index == 5, 100, 1)
    frame.to_csv("t.csv", index=False)
    finished = kernwerk(ALONE, "data.group=site")
    assert "typing mistake" in finished.err
    assert finished.metrics["recommended/error"] == pytest.approx(1, abs=0.25)


@pytest.mark.slow
def test_intervals_from_groups_cover_new_groups_and_labels_mend_their_offsets(kernwerk):
    random = np.random.default_rng(0)
    # A tag lets a model learn each site's offset, which says nothing of the next site's.
    frame = sites(random.normal(0, 2, 10), 60).assign(tag=lambda part: "t" + part["site"].astype(str))
    idle = pd.DataFrame(random.normal(size=(600, 40))).add_prefix("idle")  # They hide how far a new site is.
    frame.join(idle).to_csv("t.csv", index=False)
    finished = kernwerk(ALONE, "data.group=site")
    metrics = finished.metrics
    assert metrics["recommended/random_coverage"] < 0.75 < 0.85 < metrics["recommended/coverage"]
    assert metrics["recommended/change_with_20_labelled"] < -0.5
    assert pd.read_csv(finished.folder / "coverage.csv")["group"].tolist() == [*range(10)]
    new = rows(600, 99).assign(tag="t0").join(idle[::-1].reset_index(drop=True) + 0.5)
    lower, upper = load(finished.folder).predict_interval(new)
    assert np.mean(upper - lower) > 1.5 * metrics["recommended/random_width"]


@pytest.mark.slow
def test_no_target_reaches_its_own_prediction_and_the_stack_falls_back_on_the_linear_model(kernwerk):
    random = np.random.default_rng(0)
    site = np.repeat(range(3), 40)
    frame = pd.DataFrame({"site": site, "x": random.normal(4 * site, 1)})
    frame["y"] = frame["x"] + random.normal(0, 0.1, 120)
    frame.to_csv("t.csv", index=False)
    finished = kernwerk(LINEAR, "data.group=site baselines=[ridge,anchor,boosting]")
    assert finished.metrics["stack/weight/boosting"] == 0
    model = load(finished.folder)
    assert model.predict(pd.DataFrame({"x": [30]})) == pytest.approx(30, abs=0.2)

    frame.assign(y=frame["y"] - 50 * (site == 2)).to_csv("t.csv", index=False)
    moved = kernwerk(LINEAR, "data.group=site baselines=[ridge,anchor,boosting]")
    before, after = (
        pd.read_csv(each.folder / "comparison.csv").query("scope == 'group' and group == 2")
        for each in (finished, moved)
    )
    assert after["method"].tolist() == ["mse", "ridge", "anchor", "boosting", "stack"]
    assert after["setting"].tolist() == before["setting"].tolist()
    np.testing.assert_allclose(after["bias"], before["bias"] - 50)
    np.testing.assert_allclose(after["spread"], before["spread"])


@pytest.mark.slow
def test_a_large_table_needs_no_further_fits_to_explain_a_rise(kernwerk):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"site": np.arange(16_000) // 4000, "x": random.normal(size=16_000)})
    frame["y"] = frame["x"] + 2 * (frame["site"] == 3) + random.normal(size=16_000)
    frame.to_csv("t.csv", index=False)
    finished = kernwerk(LINEAR, "data.group=site baselines=[ridge]")
    # The control's and three ridges' on two inner folds, both methods' on four outer ones, and one refit.
    assert finished.metrics["compare/fits"] == 4 * 2 + 2 * 4 + 1
    rise = pd.read_csv(finished.folder / "rise.csv")
    assert rise["group"].tolist() == [3]
    assert rise.loc[0, ["error_without_shift", "offset", "rise"]].tolist() == pytest.approx(
        [1, 4, 4], abs=0.3
    )
    # The third site's offset is in three fits of four, where it adds 4 · ⅓ · ⅔ to the error.
    assert finished.metrics["stack/random_cv_error"] == pytest.approx(1 + 3 / 4 * 8 / 9, abs=0.1)


@pytest.mark.slow
def test_spare_rows_leave_the_coverage_as_it_is(kernwerk):
    def coverage(count):
        parts = [rows(3334, k, 8 * k).assign(site=k)[:count] for k in range(4)]
        pd.concat(parts).eval("y = heat + wind * (1 + site)").to_csv("t.csv", index=False)
        finished = kernwerk(ALONE, "data.group=site")
        return pd.read_csv(finished.folder / "coverage.csv"), finished.metrics["compare/fits"]

    # A fold spares rows if it trains on 10,000, and then needs no random folds.
    (spared, fewer_fits), (plain, fits) = coverage(3334), coverage(3333)
    assert fewer_fits < fits
    np.testing.assert_allclose(spared[["coverage", "width"]], plain[["coverage", "width"]], rtol=0.05)


@pytest.mark.slow
def test_weights_have_no_part_in_the_error_on_spare_rows(kernwerk):
    pd.concat([rows(3334, k, 3 * k).assign(site=k) for k in range(4)]).to_csv("t.csv", index=False)
    rows(200, 9, 12).drop(columns="y").to_csv("new.csv", index=False)
    found = kernwerk(LINEAR, "data.group=site data.test_path=new.csv baselines=[ridge] stack=false")
    assert found.metrics["ridge+weights/random_cv_error"] == found.metrics["ridge/random_cv_error"]


@pytest.mark.slow
def test_a_large_group_does_not_set_the_stacks_level(kernwerk):
    random = np.random.default_rng(0)
    site = np.repeat(range(4), [600, 40, 40, 40])
    frame = pd.DataFrame({"site": site, "x": random.normal(size=len(site))})
    frame["y"] = frame["x"] + np.array([12, 0, 1, -1])[site] + random.normal(0, 0.1, len(site))
    frame.to_csv("t.csv", index=False)
    finished = kernwerk(LINEAR, "data.group=site baselines=[ridge]")
    assert load(finished.folder).predict(pd.DataFrame({"x": [0]})) == pytest.approx(3, abs=0.1)
    table = pd.read_csv(finished.folder / "comparison.csv").query("scope == 'group' and group == 1")
    assert table["bias"].tolist() == pytest.approx([-10.6, -10.6, -4], abs=0.1)


@pytest.mark.slow
def test_unlabelled_rows_are_described_and_weights_are_advised_only_if_they_help(kernwerk):
    frame = rows(900, 0)
    frame.to_csv("t.csv", index=False)
    new = rows(200, 1, 9)
    new.drop(columns="y").to_csv("new.csv", index=False)
    command = f"{LINEAR} data.test_path=new.csv baselines=[ridge] stack=false"
    finished = kernwerk(command)
    low, high = frame["heat"].min(), frame["heat"].max()
    assert finished.metrics["unlabelled/outside_range"] == (new["heat"] > high + (high - low) / 20).sum() > 0
    weights = pd.read_csv(finished.folder / "weights.csv")
    assert weights["data_row"].tolist() == [*range(1, 901)]
    assert np.average(frame["heat"], weights=weights["weight"]) > 27
    assert "heat rose by 8." in report(finished)
    assert "Recommended: ridge+weights" in finished.out
    plain = np.polyval(np.polyfit(frame["heat"], frame["y"] - frame["wind"], 1), new["heat"]) + new["wind"]
    errors = [np.mean((each - new["y"]) ** 2) for each in (load(finished.folder).predict(new), plain)]
    assert errors[0] < errors[1] / 3

    frame.assign(y=frame["heat"] + np.random.default_rng(5).normal(size=900)).to_csv("t.csv", index=False)
    assert "They are not recommended" in report(kernwerk(command))
    assert (
        "compare` shows how far"
        in kernwerk("data=table data.path=t.csv data.target=y data.test_path=new.csv").error
    )


@pytest.mark.slow
def test_a_comparison_that_is_cut_short_goes_on_with_the_fits_of_the_same_rows(kernwerk, count_fits):
    command = f"{LINEAR} data.group=site baselines=[ridge]"
    sites([0, 1, 3])
    with count_fits(stop=7):
        assert kernwerk(command, out="cut").code != 0
    assert Path("cut/.fits").exists()

    sites([0, 1, 2])  # What is stored so far is of other rows.
    with count_fits() as every:
        whole = kernwerk(command).metrics
    with count_fits(stop=15):
        assert kernwerk(command, "resume=true", out="cut").code != 0
    with count_fits() as rest:
        assert kernwerk(command, "resume=true", out="cut").metrics == whole
    assert len(rest) == len(every) - 12
    assert not Path("cut/.fits").exists()


@pytest.mark.slow
def test_the_air_in_winter(kernwerk, real_data):
    air = read_table(real_data("wild/AirQualityUCI.csv"), missing=-200).dropna(subset=["NOx(GT)", "T"])
    columns = ["NOx(GT)", "T", "RH", "PT08.S1(CO)", "PT08.S3(NOx)", "PT08.S5(O3)"]
    air[air["Date"].dt.month.isin([6, 7, 8])][columns].to_csv("t.csv", index=False)
    air[air["Date"].dt.month.isin([12, 1, 2])][columns].to_csv("new.csv", index=False)
    text = report(kernwerk(ALONE, "data.test_path=new.csv data.target='NOx(GT)'"))
    assert "too low on average" in text
    assert "T fell by 1" in text


def test_what_fails_in_the_test_file_is_not_recommended(kernwerk):
    random = np.random.default_rng(0)
    for name, x in {"t": random.normal(size=300), "new": random.normal(6, 1, 150)}.items():
        y = 2 * x + random.normal(0, 0.4, len(x))
        pd.DataFrame({"x": x, "constant": 1.0, "y": y}).to_csv(f"{name}.csv", index=False)
    finished = kernwerk(LINEAR, "data.test_path=new.csv baselines=[boosting]")
    assert finished.metrics["boosting/error"] > 3 * finished.metrics["recommended/error"]
    assert "Recommended: mse" in finished.out
    printed = re.findall(r"^ +(mse|boosting|stack)\b.*?  (\d\S*)", finished.out, re.MULTILINE)
    errors = {name: finished.metrics[f"{name}/error"] for name in ("boosting", "stack", "mse")}
    assert [float(cell) for _, cell in printed] == sorted(float(f"{e:.3g}") for e in errors.values())
    (marked,) = re.findall('<tr class="marked">.*', report(finished))
    assert "mse (control, recommended)" in marked
    assert "`" not in report(finished)
    assert finished.metrics["recommended/coverage"] > 0.85


def test_extrapolation_is_not_called_an_offset_and_rounding_is_no_rise(kernwerk):
    for name, x in {"t": np.random.default_rng(0).random(200), "new": np.linspace(2, 2.3, 50)}.items():
        pd.DataFrame({"x": x, "y": x**2, "exact": 3 * x}).to_csv(f"{name}.csv", index=False)
    finished = kernwerk(ALONE, "data.test_path=new.csv data.features=x")
    assert "extrapolation cannot be told" in report(finished)
    assert "add training rows" in verdict(finished)[-1]
    assert "costs little" in kernwerk(ALONE, "data.test_path=new.csv data.features=x data.target=exact").out


def test_new_levels_new_gaps_and_a_misnamed_target_are_named(kernwerk):
    rows(200, 0).assign(kind=["a", "b"] * 100).to_csv("t.csv", index=False)
    new = rows(60, 1).assign(kind=["a", "b", "c", "c"] * 15, wind=np.nan)
    new.rename(columns={"y": "y_kw"}).to_csv("new.csv", index=False)
    finished = kernwerk(ALONE, "data.test_path=new.csv")
    assert "If its column 'y_kw' is the target, rename it" in finished.err
    assert "kind is c in 50% of the rows (0% in training)" in report(finished)
    assert "wind is empty in 100% of the rows (0% in training)" in report(finished)
    assert "no targets" in verdict(finished)[-2]


@pytest.mark.slow
def test_a_baselines_warning_names_no_setting_that_compare_would_refuse(kernwerk):
    frame = sites([0, 0, 0], 200)  # Enough for the kernel to be the stored model, in spite of the outlier.
    frame.loc[7, "y"] = 14
    frame.to_csv("t.csv", index=False)
    finished = kernwerk(LINEAR, "data.group=site baselines=[kernel] stack=false data.fix_typos=false")
    for text in (finished.err, report(finished)):
        assert "lie far from what the other rows predict: 14 in" in text
        assert "robust=" not in text


def test_the_plots_show_a_constant_and_only_clear_dependence(kernwerk):
    sites([0, 0, 0]).rename(columns={"heat": "heat$a^$"}).to_csv("t.csv", index=False)  # Not a formula.
    text = report(kernwerk(ALONE, "data.group=site"))

    def plot(title):
        return text.partition(title)[2].partition("</svg>")[0]

    assert "a constant" in plot("Held-out error")
    assert "heat$a^$" in plot("What the residuals of mse depend on")
    assert "wind" not in plot("What the residuals of mse depend on")
