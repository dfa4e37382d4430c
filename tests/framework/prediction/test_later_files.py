"""A later file is read as the training file was."""

import warnings
from contextlib import chdir
from decimal import Decimal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernwerk import KernwerkError, KernwerkWarning, fit, load, read_table
from kernwerk_plugins.datasets import Table

pytestmark = pytest.mark.filterwarnings("error::kernwerk.KernwerkWarning")

LINE = "data=table data.path=train.csv data.target=y model=linear solver=least_squares"
DAYS = pd.date_range("2021-01-01", periods=730)
HOURS = pd.date_range("2022-01-01", "2023-01-01", freq="17h", tz="Europe/Madrid")
AMOUNTS = np.random.default_rng(0).integers(1000, 9000, 730)


def season(times):
    return 10 * np.cos(2 * np.pi * pd.DatetimeIndex(times).day_of_year.to_numpy() / 365.25)


def daily(hours):
    return 10 * np.sin(2 * np.pi * np.asarray(hours) / 24)


def trained(columns, sep=",", **settings):
    pd.DataFrame(columns).to_csv("train.csv", index=False, sep=sep)
    return fit(Table("train.csv", "y", **settings), "linear", "mse", "least_squares", intervals=False)


def later(text):
    Path("new.csv").write_text(text, "utf-8")
    return "new.csv"


def workbook(values, number_format, name="new.xlsx", names=("share",)):
    book = openpyxl.Workbook()
    for row in (names, *values):
        book.active.append(row)
    for cell in book.active["A"][1:]:
        cell.number_format = number_format
    book.save(name)
    return name


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, atol=0.05)


def test_hours_follow_the_training_files_clock():
    model = trained({"at": HOURS, "y": daily(HOURS.hour)})
    summer, winter = "2024-07-01 06:00+02:00\n", "2024-01-05 18:00+01:00\n"
    for rows, hours in [
        (summer, [6]),
        (winter, [18]),
        (summer + winter, [6, 18]),
        ("2024-07-01T04:00Z\n", [6]),
    ]:
        assert_near(model.predict(later(f"at\n{rows}")), daily(hours))
        assert_near(model.predict(read_table("new.csv")), daily(hours))
        assert_near(model.predict(pd.read_csv("new.csv")), daily(hours))
    with pytest.warns(KernwerkWarning, match=r"'at' has times without a zone.*data\.timezone"):
        assert_near(model.predict(later("at\n2024-07-01 06:00\n")), daily([6]))
    assert_near(model.predict(model.read("new.csv", timezone="UTC")), daily([8]))


@pytest.mark.parametrize(
    ("hours", "hour", "warning"),
    [(HOURS.tz_localize(None), 6, "has time zones, unlike"), (HOURS[:100], 5, "an hour away")],
)
def test_a_zone_that_training_did_not_show_needs_the_user(hours, hour, warning):
    model = trained({"at": hours, "y": daily(hours.hour)})
    with pytest.warns(KernwerkWarning, match=rf"{warning}.*data\.timezone"):
        assert_near(model.predict(later("at\n2024-07-01 06:00+02:00\n")), daily([hour]))
    assert_near(
        model.predict(model.read(later("at\n2024-07-01 04:00Z\n"), timezone="Europe/Madrid")), daily([6])
    )


def test_day_and_month_keep_their_order():
    model = trained({"day": DAYS.strftime("%d/%m/%Y"), "y": season(DAYS)})
    firsts = ["2024-02-01", "2024-03-01", "2024-05-01", "2024-06-01"]
    assert_near(model.predict(later("day\n01/02/2024\n01/03/2024\n01/05/2024\n01/06/2024\n")), season(firsts))
    assert_near(model.predict(pd.read_csv("new.csv")), season(firsts))
    with pytest.warns(KernwerkWarning, match="another date order"):
        model.predict(read_table("new.csv"))
    with pytest.warns(KernwerkWarning, match="no date in 1 rows"):
        assert_near(model.predict(later("day\n01/02/2024\nsoon\n2024-03-01\n"))[::2], season(firsts[:2]))
    assert_near(model.predict(later("day\n05/20/2024\n")), season(["2024-05-20"]))
    with pytest.raises(KernwerkError, match=r"02/01/2024 in column 'day'.*data\.dayfirst"):
        model.predict(later("day\n05/20/2024\n02/01/2024\n"))
    assert_near(model.predict(model.read("new.csv", dayfirst=False)), season(["2024-05-20", firsts[0]]))
    with pytest.raises(KernwerkError, match="45296 among the dates in 'day'"):
        model.predict(later("day\n45296\n"))


def test_an_order_that_training_left_open_is_never_guessed():
    model = trained({"day": DAYS, "y": season(DAYS)})
    assert_near(model.predict(later("day\n01/02/2024\n20/02/2024\n"))[0], season(["2024-02-01"]))
    assert_near(model.predict(later("day\n01.02.2024\n")), season(["2024-02-01"]))
    with pytest.raises(KernwerkError, match=r"data\.dayfirst"):
        model.predict(later("day\n01/02/2024\n"))


@pytest.mark.parametrize(("frequency", "new"), [("M", "2031-04"), ("Q", "2031-Q2")])
def test_a_later_period_has_its_season(frequency, new):
    periods = pd.period_range("2001", "2030", freq=frequency)
    model = trained({"period": periods, "y": season(periods.to_timestamp())})
    assert_near(model.predict(later(f"period\n{new}\n")), season(["2031-04-01"]))


def test_percentages_keep_their_scale():
    model = trained({"share": [f"{n / 100}%" for n in AMOUNTS], "y": AMOUNTS / 100})
    for path in (workbook([[0.35], [0.7]], "0.0%"), later("share\n35 %\n70\n")):
        assert_near(model.predict(path), [35, 70])
    with pytest.raises(KernwerkError, match=r"'share' had percentages.*look like fractions.*percent=whole"):
        model.predict(pd.read_excel("new.xlsx", engine="openpyxl"))
    with pytest.warns(KernwerkWarning, match="look like fractions"):
        assert_near(model.predict(model.read(later("share\n0.5\n"), percent="whole")), [0.5])
    assert_near(model.predict(read_table("new.xlsx")), [35, 70])
    assert_near(model.predict(workbook([[0.35], ["70%"]], "0%", "mixed.xlsx")), [35, 70])
    path = workbook([[n / 10000, n / 100] for n in AMOUNTS], "0%", "train.xlsx", ("share", "y"))
    model = fit(Table(path, "y"), "linear", "mse", "least_squares", intervals=False)
    for path in ("new.xlsx", later("share\n35%\n70%\n")):
        assert_near(model.predict(path), [35, 70])
    model = trained({"share": AMOUNTS / 10000, "y": AMOUNTS / 100})
    with pytest.warns(KernwerkWarning, match=r"data\.percent=fraction"):
        assert_near(model.predict("new.csv"), [35, 70])
    assert_near(model.predict(model.read("new.csv", percent="fraction")), [35, 70])
    with pytest.raises(KernwerkError, match=r"nothing shows their scale.*data\.percent=whole"):
        model.predict(later("share\n0.5%\n"))
    model = trained({"share": AMOUNTS / 100, "y": AMOUNTS / 100})
    with pytest.warns(KernwerkWarning, match="80% is read as 80"):
        assert_near(model.predict(workbook([[0.35], [1.5]], "0%")), [35, 150])


def test_another_currency_is_refused_and_another_spelling_is_not():
    model = trained({"price": [f"€{n}" for n in AMOUNTS], "y": AMOUNTS})
    assert_near(model.predict(later("price\n2000 EUR\n")), [2000])
    with pytest.raises(KernwerkError, match=r"'price' has the sign '\$', but had '€'"):
        model.predict(later("price\n$2000\n"))


def test_a_code_that_training_did_not_have_is_missing_and_other_far_numbers_are_not():
    t = AMOUNTS / 300
    model, usual = trained({"t": t, "y": t}), np.median(t)
    for rows in (later("t\n-999\n"), pd.DataFrame({"t": [9999.0]})):
        with pytest.warns(KernwerkWarning, match="taken as a code|get the training median") as caught:
            assert model.predict(rows) == pytest.approx([usual], abs=0.5)
        assert len(caught) == 2
    assert_near(model.predict(later("t\n-998\n99\n1500\n")), [-998, 99, 1500])
    assert_near(model.predict(model.read(later("t\n-999\n"), missing={"t": []})), [-999])


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d/%m/%Y"])
def test_a_later_year_of_two_digits_is_in_training_s_century(form):
    days = pd.date_range("1950", "1990", freq="29D")
    model = trained({"built": days.strftime(form), "y": (days - days[0]).days / 365.25}, cv="rows")
    for year, meant in (("48", -2), ("60", 10), ("05", 55)):
        assert_near(model.predict(later(f"built\n01/01/{year}\n")), [meant])


def test_marks_are_training_s_unless_the_file_shows_others():
    model = trained({"n": AMOUNTS, "x": AMOUNTS[::-1] / 16, "y": AMOUNTS + AMOUNTS[::-1] / 16})
    assert_near(model.predict(later("n;x\n2.500;100,5\n")), [2600.5])
    assert_near(model.predict(later("n,x\n2500,100.125\n")), [2600.125])
    with pytest.raises(KernwerkError, match=r"2\.500 in column 'n'.*data\.decimal=comma for 2500"):
        model.predict(later("n;x\n2.500;100\n"))
    model = trained({"n": [f"{n:,}".replace(",", ".") for n in AMOUNTS], "y": AMOUNTS}, ";", decimal=",")
    assert_near(model.predict(later("n;note\n2.500;x\n")), [2500])
    assert_near(model.predict(later("n\n2.500\n")), [2500])
    assert_near(model.predict(pd.DataFrame({"n": [Decimal("2.500")]})), [2.5])
    assert_near(model.predict(workbook([[2.125]], "General", names=["n"])), [2.125])
    with pytest.raises(KernwerkError, match="differs from the training file's"):
        model.predict(later("n;note\n2.500;x\n0.5;y\n"))


def test_labels_stay_labels():
    release, area = np.resize(["2.1", "2.10", "2.2"], 60), np.resize(["EU", "NA"], 60)
    columns = {"release": release, "area": area, "y": 5 * (release == "2.10") + 20 * (area == "NA")}
    model = trained(columns, categorical="release")
    assert_near(model.predict(later("release,area\n2.10,NA\n2.1,NA\n")), [25, 20])
    with pytest.raises(KernwerkError, match=r"'2\.1' or '2\.10'\. Read the column as text"):
        model.predict(pd.read_csv("new.csv"))


def test_spaces_and_wide_letters_make_no_new_category():
    places = np.resize(["New York", "Ulm", "New York", "New\u00a0York"], 40)
    model = trained({"place": places, "y": 3.0 * (places == "Ulm")})
    assert model.encoding.names == ("place=New York", "place=Ulm")
    assert_near(model.predict(later("place\nNew  York\nＵｌｍ\n")), [0, 3])


def test_a_number_that_may_be_another_level_is_named():
    model = trained({"size": np.resize([1, 2, 1000], 30), "y": np.resize([0, 0, 9], 30)}, categorical="size")
    with pytest.warns(KernwerkWarning, match="'1,000', which is taken for '1'"):
        model.predict(later('size\n"1,000"\n'))


@pytest.mark.parametrize("truths", [[True, False], [1, 0]])
def test_each_truth_value_is_read_on_its_own(truths):
    model = trained({"on": truths * 15, "y": [4.5, 0] * 15})
    assert_near(model.predict(later("on\nWAHR\n0\n1.0\nfalse\n")), [4.5, 0, 4.5, 0])


def test_a_columns_codes_apply_to_arrays_too():
    model = trained({"x": AMOUNTS, "y": AMOUNTS}, missing={"x": -200})
    with pytest.warns(KernwerkWarning, match="'x' is empty in 1 rows"):
        assert model.predict(np.array([[-200.0]])) > 1000


def test_a_header_of_numbers_is_known_by_its_names():
    model = trained({"700": AMOUNTS, "710": AMOUNTS[::-1], "y": AMOUNTS})
    assert_near(model.predict(later("710,700\n2000,3000\n")), [3000])


def test_a_row_that_adds_up_by_chance_keeps_its_prediction():
    model = trained({"u": AMOUNTS, "v": AMOUNTS[::-1], "y": AMOUNTS})
    with pytest.warns(KernwerkWarning, match="may be a total"):
        assert_near(model.predict(later("u,v\n1201,2303\n3405,1107\n4606,3410\n")), [1201, 3405, 4606])


def test_the_command_line_takes_the_same_road(kernwerk):
    gusts = np.where(np.arange(len(HOURS)) % 9, AMOUNTS[: len(HOURS)] % 50, 99)
    y = daily(HOURS.hour) + np.where(gusts == 99, -7, gusts)
    pd.DataFrame({"at": HOURS, "gust": gusts, "y": y}).to_csv("train.csv", index=False)
    later("at;gust;y\n2024-07-01T04:00Z;99;3\n2024-01-01T17:00Z;20,5;10,5\n")
    with warnings.catch_warnings(action="default"):
        run = kernwerk(LINE, "data.missing={gust:99} data.test_path=new.csv")
        predicted = kernwerk(f"predict run={run.folder} data.path=new.csv")
    assert predicted.err == ""
    found = pd.read_csv(predicted.folder / "predictions.csv")
    assert run.metrics["target/mse"] < 1e-3
    assert_near(found["predicted_y"], [3, 10.5])
    np.testing.assert_allclose(load(run.folder).predict(Path("new.csv")), found["predicted_y"])


CELLS = {
    "day": ["01/02/2024", "20/02/2024", "02/20/2024", "03.04.2024", "2024-05-06", "5/6/24", "soon", ""],
    "at": ["2024-07-01 06:00+02:00", "2024-01-01 06:00+01:00", "2024-01-01 06:00Z", "2024-01-01 06:00"],
    "n": ["1.234", "1,234", "12", "1.234,5", "2 000", "NA", "-"],
    "x": ["1.234", "1,234", "0.5", "0,5", "7", "40%", ""],
    "area": ["NA", "EU", "Asia", "None", "Average"],
}


@cache
def model_of_all_kinds(sep):
    rows = len(HOURS)
    columns = {
        "day": DAYS[:rows].strftime("%d/%m/%Y" if sep == ";" else "%Y-%m-%d"),
        "at": HOURS,
        "n": [f"{n:,}".replace(",", "." if sep == ";" else "") for n in AMOUNTS[:rows]],
        "x": [str(n / 20).replace(".", "," if sep == ";" else ".") for n in AMOUNTS[-rows:]],
        "area": np.resize(["EU", "NA", "Average"], rows),
    }
    with TemporaryDirectory() as folder, chdir(folder):
        return trained({**columns, "y": np.random.default_rng(1).integers(0, 50, rows)}, sep)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(*map(st.sampled_from, CELLS.values())), min_size=2, max_size=3),
    st.sampled_from(",;"),
    st.sampled_from(",;\t"),
)
def test_a_prediction_never_depends_on_the_other_rows(rows, training_sep, sep):
    """They may only make the difference between an answer and a refusal."""

    def predictions(rows):
        pd.DataFrame(rows, columns=[*CELLS]).to_csv("new.csv", index=False, sep=sep)
        try:
            with warnings.catch_warnings(action="ignore"):
                return model_of_all_kinds(training_sep).predict("new.csv")
        except KernwerkError:
            return None

    answers = [predictions(each) for each in (rows, rows[:1], [rows[0], rows[-1]])]
    assert all(found is None or len(found) == n for found, n in zip(answers, (len(rows), 1, 2), strict=True))
    firsts = [found[0] for found in answers if found is not None]
    np.testing.assert_allclose(firsts, firsts[:1] * len(firsts), rtol=1e-5)


def test_a_resumed_run_of_format_2_gets_the_inputs_that_it_began_with():
    pd.DataFrame({"at": HOURS, "month": HOURS.strftime("%Y-%m"), "y": daily(HOURS.hour)}).to_csv(
        "train.csv", index=False
    )
    given = {"path": "train.csv", "target": "y", "holdout": 0}
    data = Table(**Table.resumed_settings(given, given)).load(0)
    assert data.encoding.categorical == ("month",)
    assert_near(10 * data.train.inputs[:, 0], daily(HOURS.tz_convert("UTC").hour))


def test_a_row_of_units_has_no_category():
    model = trained({"x": AMOUNTS, "w": AMOUNTS[::-1], "kind": np.resize(["a", "b"], 730), "y": AMOUNTS})
    with pytest.warns(KernwerkWarning, match="units or remarks"):
        assert_near(model.predict(later("x,w,kind\n$,,\n2000,3000,a\n")), [2000])
    with pytest.raises(KernwerkError, match="'open/due' in data row 1"):
        model.predict(later("x,w,kind\nopen/due,,b\n2000,3000,a\n"))
