import numpy as np
import pandas as pd
import pytest

from kernwerk import read_table
from kernwerk_plugins.granger import granger
from reference.series import CHAIN, chain, pair, selected, significant, slow

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")

STEPS = np.arange(500)[:, None]


def said(result, text):
    return any(text in line for line in (*result.notes, *result.warnings))


@pytest.mark.parametrize(
    ("switch", "extra", "text"),
    [
        ("seasons", 2 * np.sin(2 * np.pi * (STEPS / 12 + np.arange(4) / 5)), "a season of 12 steps"),
        ("seasons", 5 * ((STEPS + np.arange(4)) % 7 == 0), "a season of 7 steps"),
        ("trends", STEPS / 50 + np.zeros(4), "a linear trend"),
        ("trends", 4 * (STEPS >= 200) + np.zeros(4), "a level shift at row 201"),
    ],
)
def test_terms_of_time_are_controlled_for_unless_switched_off(switch, extra, text):
    x = chain(0, 1, 500)[0] + extra
    result = granger(x, lags=1)
    assert selected(result.edges) == CHAIN
    assert [text in note and f"{switch}=false" in note for note in result.notes] == [True]
    assert significant(granger(x, lags=1, seasons=False, trends=False).edges) - CHAIN


@pytest.mark.parametrize("kind", ["number", "square", "category"])
def test_a_covariate_takes_away_the_edge_that_it_made(kind):
    x, z = slow(0, 600, 3, 0), slow(1, 600, 1, 0)[:, 0]
    driver = {"number": z, "square": z**2, "category": 2.0 * (z > 0)}[kind]
    frame = pd.DataFrame({"a": x[:, 0] + driver, "b": x[:, 1] + np.roll(driver, 1), "c": x[:, 2]})
    assert selected(granger(frame, lags=1).edges) == {("a", "b")}
    result = granger(
        frame.assign(z=np.where(z > 0, "wet", "dry") if kind == "category" else z), covariates=["z"]
    )
    assert (selected(result.edges), list(result.nodes["node"])) == (set(), ["a", "b", "c"])


def test_transforms_give_what_transforming_first_gives():
    frame = pair(200)
    raw = frame.assign(a=np.exp(frame["a"].cumsum() / 30), b=frame["b"].cumsum())
    found = granger(raw, lags=1, transform={"*": ["log", "diff"], "b": "diff", "c": None})
    expected = granger(frame[1:].assign(a=frame["a"] / 30), lags=1)
    pd.testing.assert_frame_equal(found.edges, expected.edges, rtol=1e-5)
    assert (found.notes[0], found.warnings) == ("Transformed by log, then diff: 'a'.", [])
    ranked = (granger(each, lags=1, transform="rank").edges for each in (frame, np.exp(5 * frame)))
    pd.testing.assert_frame_equal(*ranked)


@pytest.mark.slow
def test_no_node_is_modelled_worse_than_by_its_last_value():
    frame = pd.DataFrame(np.exp((0.01 + 0.003 * slow(0, 400, 4)).cumsum(0)))
    unchanged = (frame.diff() ** 2).mean() / frame.var(ddof=0)
    for form in ("auto", "joint"):
        nodes = granger(frame, lags=1, form=form, trends=False, seasons=False).nodes
        assert (nodes[["error", "own_past_error"]].max(axis=1) <= unchanged).all()


@pytest.mark.parametrize(("size", "walks"), [(30, False), (30, True), (1e12, False), (1e12, True)])
def test_a_few_outliers_are_named_and_do_not_erase_the_graph(size, walks):
    frame = (pair().cumsum() if walks else pair()).set_axis(pd.date_range("2020", periods=300))
    frame.iloc[[40, 120, 200]] += size * np.array([[1, -1, 1], [1, 1, -1], [-1, 1, 1]])
    result = granger(frame, lags=2)
    assert ("a", "b") in selected(result.edges)
    assert all(said(result, day) for day in ("2020-02-10", "2020-04-30", "2020-07-19"))
    kept = granger(frame, lags=2, remove_outliers=False)
    assert (kept.choices["rows"], said(kept, "They were kept")) == (298, True)
    assert 9 <= result.choices["rows_lost_to_outliers"] <= 12


@pytest.mark.slow
def test_spikes_that_are_the_signal_stay():
    random = np.random.default_rng(0)
    x = 0.01 * random.normal(size=(1500, 3)) + (random.uniform(size=(1500, 3)) < 0.025)
    x[1:, 1] += x[:-1, 0]
    result = granger(x, lags=1)
    assert (selected(result.edges), result.choices["rows_lost_to_outliers"]) == ({("x0", "x1")}, 0)


@pytest.mark.parametrize("first", [False, True])
def test_a_column_that_is_a_combination_of_others_is_named_and_erases_nothing(first):
    frame = pair().assign(spread=lambda f: (f["a"] - f["c"]).round(3))
    result = granger(frame.iloc[:, ::-1] if first else frame, lags=1)
    assert selected(result.edges) == {("a", "b")}
    assert said(result, "'spread' (of 'c', 'a')" if first else "'spread' (of 'a', 'c')")
    assert not result.same_step["selected"].any()


def test_a_redundant_column_keeps_its_own_past():
    frame = pd.DataFrame(slow(0, 500, 3, 0.7), columns=list("abc")).assign(total=lambda f: f["a"] + f["b"])
    assert selected(granger(frame, lags=1).edges) == set()


def test_only_candidate_causes_can_make_a_column_redundant():
    result = granger(pair().assign(twin=lambda f: f["a"]), lags=1, causes=["twin", "c"])
    assert selected(result.edges) == {("twin", "b")}


def test_a_text_covariate_is_not_transformed_and_its_empty_cell_counts_once():
    frame = np.exp(pair()).assign(shift=[None, *["day", "night", "late"] * 99, "day", "day"])
    result = granger(frame, lags=1, covariates="shift", transform={"*": "log"})
    assert selected(result.edges) == {("a", "b")}
    assert said(result, "1 missing value in 'shift'")


def test_an_outlier_is_placed_by_the_name_of_its_trial():
    frame = pair().assign(t=np.arange(300) % 100, who=np.repeat(["zoe", "al", "mo"], 100))
    frame.loc[107, "c"] = 500
    assert said(granger(frame, lags=1, time="t", trial="who"), "7 in trial al")


def test_a_lagged_copy_is_named():
    result = granger(pair().assign(copy=lambda f: f["a"].shift())[1:], lags=2)
    assert said(result, "The past of 'a', 'copy' follows in part")
    assert result.edges.notna().all(axis=None)


@pytest.mark.slow
def test_fred_md(real_data):
    frame = read_table(real_data("wild/fred_md_current.csv"))
    names = [
        "INDPRO",
        "PAYEMS",
        "UNRATE",
        "RPI",
        "CPIAUCSL",
        "M2SL",
        "FEDFUNDS",
        "GS10",
        "HOUST",
        "OILPRICEx",
    ]
    levels = granger(frame, features=names, trends=False)
    assert levels.nodes.set_index("node").loc["M2SL", "own_past_error"] < 2e-4
    settings = {"features": names, "transform": {"*": ["log", "diff"], "[UFG]*": "diff"}}
    result, before_2020 = granger(frame, **settings), granger(frame[frame["sasdate"] < "2020"], **settings)
    assert selected(result.edges) >= selected(before_2020.edges)
    kept = granger(frame, remove_outliers=False, **settings)
    early, with_outliers = (each.linear_edges.query("significant") for each in (before_2020, kept))
    assert len(early) > len(with_outliers)
    # Jobs lower unemployment, and oil raises prices.
    signs = result.edges.query("selected").set_index(["cause", "effect"])["sign"]
    assert (signs["PAYEMS", "UNRATE"], signs["OILPRICEx", "CPIAUCSL"]) == (-1, 1)
    assert said(result, "the largest first: 2020-04-01")
