import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from sklearn.metrics import roc_auc_score

from kernwerk import Kernel, KernwerkError, KernwerkWarning, read_table
from kernwerk_plugins.granger import granger
from reference.series import CHAIN, best, chain, selected, significant

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")


def noise(rows=400, columns=4, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, columns))


def as_frame(trials):
    parts = [
        pd.DataFrame(x).add_prefix("x").assign(t=0.5 * np.arange(len(x)), who=f"s{k}")
        for k, x in enumerate(trials)
    ]
    return pd.concat(parts, ignore_index=True)


def test_it_finds_the_quadratic_edge_that_the_linear_model_misses():
    result = granger(chain(0))
    assert " ".join(result.edges) == (
        "cause effect score p_value q_value selected significant lag sign combined_score size slope "
        "slope_low slope_high gain statistic df df_residual explained_by"
    )
    assert len(result.edges) == 12
    assert selected(result.edges) == best(result.edges, 2) == set(result.to_networkx().edges) == CHAIN
    assert selected(result.linear_edges) == {("x0", "x1")}
    gains = result.nodes.set_index("node")["gain"]
    assert gains[["x0", "x3"]].abs().max() < 0.02 < 0.1 < gains[["x1", "x2"]].min()
    assert (result.choices["lags"], result.notes, result.warnings) == (1, [], [])


def test_causes_that_act_only_as_a_product_need_the_joint_kernel():
    x = noise(columns=6)
    x[1:, 4] += 1.5 * x[:-1, 1] * x[:-1, 2]
    result = granger(x)
    assert best(result.edges, 2) == {("x1", "x4"), ("x2", "x4")}
    assert result.edges["q_value"][:2].max() < 1e-4 < result.edges["q_value"][2:].min()
    assert result.nodes["form"].tolist() == ["additive"] * 4 + ["joint", "additive"]
    assert granger(x, form="additive").nodes["gain"][4] < 0.1 < 0.5 < result.nodes["gain"][4]


@pytest.mark.parametrize("memory", [0, 0.9])
def test_a_long_record_gets_the_joint_form_only_where_it_pays(memory):
    x = np.random.default_rng(0).normal(size=(1200, 4))
    for t in range(1, len(x)):
        x[t] += memory * x[t - 1] + 0.5 * np.array([0, 0, x[t - 1, 0] * x[t - 1, 1], 0])
    result = granger(x, lags=1)
    assert best(result.edges, 2) == {("x0", "x2"), ("x1", "x2")}
    forced, additive = (granger(x, lags=1, form=form).nodes["error"] for form in ("joint", "additive"))
    assert result.nodes["error"][2] == pytest.approx(min(forced[2], additive[2]), rel=1e-6)


@pytest.mark.parametrize("control", ["shift", "covariate", "rare level"])
def test_a_control_that_varies_in_one_fold_alone_does_not_spoil_the_joint_form(control):
    x, early = np.random.default_rng(0).normal(size=(450, 3)), np.arange(450) < 100
    for t in range(1, len(x)):
        x[t] += 0.5 * x[t - 1] + 3 * early[t]
    frame, settings = pd.DataFrame(x), {}
    if control != "shift":
        frame["phase"] = early * 1.0 if control == "covariate" else np.where(early, "a", ["b", "c"] * 225)
        settings = {"covariates": "phase", "trends": False}
    joint, additive = (granger(frame, lags=1, form=form, **settings).nodes for form in ("joint", "additive"))
    assert (joint["form"] == "joint").all()
    assert (joint["error"] < 1.15 * additive["error"]).all()


def test_a_product_among_many_series_gets_the_joint_form():
    x = np.random.default_rng(0).normal(size=(1200, 25))
    x[1:, 2] += 0.5 * x[:-1, 0] * x[:-1, 1]
    result = granger(x, lags=1)
    assert result.nodes.query("form == 'joint'")["node"].tolist() == ["x2"]
    assert best(result.edges, 2) == {("x0", "x2"), ("x1", "x2")}


@pytest.mark.parametrize(("lag", "change"), [(2, lambda x: 0.2 * x), (3, lambda x: 0.2 * x**2)])
def test_a_long_record_shows_a_weak_edge_at_a_later_lag(lag, change):
    x = np.random.default_rng(1).normal(size=(1000, 4))
    assert granger(x).choices["lags_used"] == [1]
    x[lag:, 1] += change(x[:-lag, 0])
    result = granger(x)
    assert (result.choices["lags"], selected(result.edges)) == (lag, {("x0", "x1")})


def test_lags_choose_themselves_and_too_few_leave_a_warning():
    x = noise()
    x[3:, 1] += 1.5 * x[:-3, 0]
    result = granger(x)
    assert (result.choices["lags"], selected(result.edges)) == (3, {("x0", "x1")})
    with pytest.warns(KernwerkWarning, match="residuals of 'x1' still depend"):
        granger(x, lags=1)


def test_a_hub_is_helped_by_sharing():
    x = noise(300, 30)
    x[1:, 1:20] += 0.17 * x[:-1, :1]
    result = granger(x, lags=1, kernels="linear")
    assert result.choices["sharing"] > 0
    assert len(best(result.edges, 19) & {("x0", f"x{i}") for i in range(1, 20)}) >= 16


def test_every_spelling_of_the_same_trials_gives_the_same_graph():
    trials = [x[: 50 - 3 * k] for k, x in enumerate(chain(0, trials=6))]
    expected = granger(trials, lags=2)
    frame = as_frame(trials)
    assert expected.choices["rows"] == len(frame) - 6 * 2
    shuffled = frame.sample(frac=1, random_state=0).sort_values("who", kind="stable")
    dated = frame.assign(
        t=pd.Timestamp("2024-01-01") + pd.to_timedelta(2 * frame["t"], "D"), x1=frame["x1"] * 1e3 + 5
    )
    for spelling in (shuffled, dated.set_index(["who", "t"])):
        found = granger(spelling, lags=2, time="t", trial="who").edges
        unitless = (
            edges.drop(columns=["size", "slope", "slope_low", "slope_high"])
            for edges in (found, expected.edges)
        )
        pd.testing.assert_frame_equal(*unitless, rtol=1e-3, atol=1e-6)


def test_gaps_and_missing_values_cost_only_the_rows_they_touch():
    frame = as_frame(chain(0, trials=1, steps=300)).drop(columns="who").drop(index=range(100, 110))
    frame.loc[[50, 200], "x3"] = np.nan
    result = granger(frame, lags=2, time="t")
    assert (result.choices["rows"], result.choices["rows_lost_to_missing"]) == (290 - 2 * 2 - 2 * 3, 6)
    assert result.warnings == ["2 missing values in 'x3' cost 6 of 286 rows."]
    assert selected(result.edges) == CHAIN


@pytest.mark.parametrize(
    ("switch", "extra"),
    [
        ("remove_offsets", 3 * noise(10, 1, seed=5)[:, :, None] * np.ones(4)),
        ("remove_evoked", 4 * np.exp(-((np.arange(50)[:, None] - 20 - 2 * np.arange(4)) ** 2) / 18)),
    ],
)
def test_offsets_and_a_shared_response_are_removed_unless_switched_off(switch, extra):
    result = granger(chain(0) + extra, lags=1)
    assert selected(result.edges) == CHAIN
    assert [switch in note for note in result.notes] == [True]
    assert significant(granger(chain(0) + extra, lags=1, **{switch: False}).edges) - CHAIN


def test_groups_may_overlap_and_show_their_inner_structure():
    x = noise(columns=5)
    x[1:, 2:4] += np.sin(2 * x[:-1, :1]) * [1, -1]
    frame = pd.DataFrame(x, columns=list("abcde"))
    result = granger(frame, groups={"in": ["a", "b"], "out": "[cd]", "other": ["b", "e"]})
    assert selected(result.edges) == {("in", "out")}
    assert result.warnings[0].startswith("These columns are shared by several groups: 'b'.")
    assert result.output_kernels["out"].loc["c", "d"] < -0.5


def test_a_third_party_kernel():
    class Cauchy(Kernel):
        def forward(self, x, z):
            return 1 / (1 + torch.cdist(x, z) ** 2 / 4)

    assert selected(granger(chain(0), kernels=Cauchy(), lags=1).edges) == CHAIN


def test_short_series_are_ranked_but_not_tested():
    x = noise(30, 20)
    x[1:, 7] = x[:-1, 3] + 0.2 * x[1:, 7]
    with pytest.warns(KernwerkWarning, match="too short for a valid test"):
        result = granger(x)
    assert (result.tested, selected(result.edges), best(result.edges, 1)) == (False, set(), {("x3", "x7")})
    assert result.edges["p_value"].isna().all()


def test_troublesome_columns_are_named():
    frame = pd.DataFrame(noise(200), columns=list("abcd"))
    frame = frame.assign(flat=0.1, twin=2 * frame["a"], rising=frame.pop("d") + np.arange(200) / 20)
    frame["t"] = np.arange(200) + 0.3 * (np.arange(200) % 2)
    result = granger(frame, time="t", lags=1, trends=False)
    for text in (
        "constant, and can have no edges: 'flat'",
        "'twin' (of 'a')",
        "false edges: 'rising'",
        "'t' are uneven",
    ):
        assert any(text in warning for warning in result.warnings)
    assert result.edges.notna().all(axis=None)
    assert (result.edges.query("cause == 'flat' or effect == 'flat'")["p_value"] == 1).all()


def test_the_drift_of_slow_series_is_not_taken_for_offsets():
    result = granger(
        lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(10, 100, 6)), axis=1)[:, 50:]
    )
    assert result.notes == []


def test_a_noisy_relaxation_is_no_offset_and_its_first_step_counts_at_any_lag():
    random = np.random.default_rng(0)
    x = np.zeros((40, 20, 6))
    x[:, 0] = random.normal(size=(40, 6))
    for t in range(1, 20):
        x[:, t] = 0.8 * x[:, t - 1] + 0.05 * random.normal(size=(40, 6))
    x += 0.3 * random.normal(size=x.shape)
    x[:, 0, 2] += (kick := 2 * random.normal(size=40))
    x[:, 1, 3] += 0.5 * kick
    result = granger(x, lags=3, remove_outliers=False)
    assert (result.choices["offsets_removed"], best(result.edges, 1)) == (False, {("x2", "x3")})


def test_weak_non_linear_edges_rank_above_the_linear_noise():
    ranks = []
    for seed in range(4):
        x = noise(300, 12, seed=seed)
        x[1:, 1::4] += 0.15 * x[:-1, ::4] ** 2
        edges = granger(x, lags=1).edges.reset_index(drop=True)
        cause, effect = (edges[name].str[1:].astype(int) for name in ("cause", "effect"))
        ranks += [*edges.index[(cause % 4 == 0) & (effect == cause + 1)]]
    assert np.median(ranks) < 5  # Of 132 pairs.


def test_an_index_of_weekdays_is_the_clock_in_either_order_and_leaves_room_for_lags():
    x = noise(1000, 3)
    x[1:, 1] += x[:-1, 0]
    x[2:, 2] += x[:-2, 0]
    result = granger(pd.DataFrame(x, pd.bdate_range("2020", periods=1000)).add_prefix("x")[::-1], fdr=0.001)
    assert (result.choices["lags"], selected(result.edges)) == (2, {("x0", "x1"), ("x0", "x2")})


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (noise().cumsum(0), "Try their differences"),
        (noise() + 2 * np.sin(np.arange(400) / 4)[:, None], "cycle"),
    ],
)
def test_random_walks_and_seasons_that_stay_are_warned_of(data, text):
    assert any(text in warning for warning in granger(data, lags=1, kernels="linear", seasons=False).warnings)


FRAME = as_frame(chain(0, trials=2))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (FRAME, {}, "'who' holds 's0'.*name it as such"),
        (FRAME, {"trial": "whoo"}, "Did you mean 'who'"),
        (FRAME.drop(columns="who"), {"time": "t"}, "repeats a value"),
        (FRAME, {"time": "who"}, "numbers or dates"),
        (FRAME, {"trial": "who", "groups": {"A": ["x0"], "B": ["x11"]}}, "Did you mean 'x1'"),
        (FRAME.assign(x1=np.nan), {"trial": "who"}, "These columns are empty: 'x1'"),
        (FRAME.assign(x1=FRAME["x1"][::2]), {"trial": "who"}, "such as 'x1'"),
        (noise(), {"groups": {"A": None, "B": 1}}, "is empty"),
        (noise(columns=1), {}, "at least two nodes"),
        (noise(24, 10_000), {"lags": 3}, "need about .* GB"),
        (noise(8), {}, "longer series"),
        (noise(), {"lags": 300}, "longer series"),
        (np.ones((50, 2)), {}, "No column varies"),
        (np.ones(50), {}, "Give a DataFrame"),
        (noise(), {"time": "t"}, "columns of a DataFrame"),
        (noise(), {"fdr": 5}, "fdr is 5, but must be less than 1"),
        (noise(), {"fdr": np.nan}, "fdr is nan"),
        (noise(), {"lags": 0}, "lags is 0, but must be greater than 0 or 'auto'"),
        (noise(), {"seasons": 1}, "seasons is 1, but .* periods of 2 steps or more"),
        (noise(), {"seasons": [7, np.inf]}, "periods of 2 steps or more"),
        (noise(), {"seasons": "yearly"}, "must be a valid boolean or 'auto' or a valid number"),
        (noise(), {"transform": {"x0": "lgo"}}, "Did you mean 'log'"),
        (noise(), {"transform": {"x00": "log"}}, "column in transform: 'x00'. Did you mean 'x0'"),
        (noise(), {"transform": "log"}, "'x1' is -0.132105 at row 1, which has no logarithm"),
        (noise(), {"forbidden": ("x0", "x1")}, "list of pairs"),
        (noise(), {"forbidden": [("x0", "y")]}, "in forbidden: 'y'"),
        (noise(), {"forbidden": [("*", "*")]}, "no edge to look for"),
        (noise(), {"causes": []}, "causes is empty"),
        (noise(), {"covariates": "x[123]"}, "at least two nodes"),
        (
            FRAME.assign(id=FRAME["x0"].astype(str) + "!"),
            {"trial": "who", "covariates": "id"},
            "100 categories",
        ),
        (noise(), {"min_gain": 5}, "min_gain is 5, but must be less than 1"),
        (noise(), {"stability": True}, "a valid integer"),
        (noise(), {"trends": "yes"}, "trends is 'yes'"),
        (noise(), {"device": "gpu"}, "Use device='cpu'"),
        (noise(), {"form": "jont"}, "Did you mean 'joint'"),
    ],
)
def test_bad_input(data, settings, message):
    with pytest.raises(KernwerkError, match=message):
        granger(data, **settings)


def test_lorenz96(real_data):
    truth = read_table(real_data("lorenz96/truth.csv"))
    edges = granger(read_table(real_data("lorenz96/F40_T500_seed0.csv"))).edges
    true = [
        truth[cause][truth.columns.get_loc(effect)] for cause, effect in edges[["cause", "effect"]].values
    ]
    assert roc_auc_score(true, edges["score"]) > 0.995


@pytest.mark.slow
def test_links_within_a_step_rank_a_brain_network_that_lags_cannot(real_data):
    edges = granger(read_table(real_data("graphs/netsim.csv.gz"))).edges
    truth = {*map(tuple, read_table(real_data("graphs/netsim_truth.csv")).values)}
    true = [(cause, effect) in truth for cause, effect in edges[["cause", "effect"]].values]
    lagged, combined = (roc_auc_score(true, edges[name]) for name in ("score", "combined_score"))
    assert 1 - combined < (1 - lagged) / 3
    assert combined > 0.9


@pytest.mark.slow
def test_drosophila_is_said_to_be_a_weak_ranking(real_data, kernwerk):
    warnings.simplefilter("default", KernwerkWarning)  # This file ignores them otherwise.
    files = [
        f"data.path={real_data('drosophila/expression.csv')}",
        f"data.groups={real_data('drosophila/groups35.csv')}",
    ]
    finished = kernwerk(
        "granger", files, "data.transpose=true lags=1 kernels=[linear] output_kernel=identity"
    )
    assert (finished.metrics["graph/nodes"], finished.metrics["graph/tested"]) == (35, 0)
    assert "the ranking is weak." in " ".join(finished.err.split())
    # Its dense model fits the training rows exactly.
    assert pd.read_csv(finished.folder / "edges.csv")["score"].max() < 3
