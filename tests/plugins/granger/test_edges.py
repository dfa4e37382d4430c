import numpy as np
import pytest
import torch

from kernwerk import Kernel
from kernwerk_plugins.granger import granger
from kernwerk_plugins.kernels import Laplacian, Polynomial
from reference.series import CHAIN, best, chain, pair, selected, slow

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")


def test_each_edge_has_its_lag_sign_size_and_shape_in_the_units_of_the_data():
    x = slow(0, 2000, 5, 0)
    links = {1: (1, lambda v: 0.5 * v), 2: (3, lambda v: -np.tanh(2 * v)), 3: (2, lambda v: 0.5 * v**2)}
    for effect, (lag, function) in links.items():
        x[lag:, effect] += function(x[:-lag, 0])
    result = granger(x * [10, 2, 3, 4, 1] + 100)
    edges = result.edges.query("selected").set_index("effect")
    assert edges[["lag", "sign"]].T.to_dict("list") == {"x1": [1, 1], "x2": [3, -1], "x3": [2, 0]}
    assert edges.loc["x1", "slope"] == pytest.approx(0.5 * 2 / 10, rel=0.1)
    for effect, (_, function) in links.items():
        added, edge = (effect + 1) * function(x[:, 0]), edges.loc[f"x{effect}"]
        assert edge["size"] == pytest.approx(added.std(), rel=0.1)
        assert edge["gain"] == pytest.approx(added.var() / ((effect + 1) * x[:, effect]).var(), abs=0.04)
        shape = result.shapes.query(f"effect == 'x{effect}'")
        expected = (effect + 1) * function((shape["value"] - 100) / 10) - added.mean()
        assert np.abs(shape["contribution"] - expected).mean() < 0.15 * added.std()


def test_a_node_of_several_channels_has_the_sign_of_their_mean():
    x = slow(0, 500, 6, 0)
    x[2:, 2:4] -= 0.5 * x[:-2, :2]
    x[1:, 4:] += 0.5 * x[:-1, :1] * [1, -1]
    edges = (
        granger(x, groups={"A": [0, 1], "B": [2, 3], "C": [4, 5]}).edges.query("selected").set_index("effect")
    )
    assert edges[["lag", "sign"]].T.to_dict("list") == {"B": [2, -1], "C": [1, 0]}


def test_a_factor_of_a_product_has_its_own_lag_and_no_sign():
    x = slow(0, 500, 4, 0)
    x[2:, 3] += x[1:-1, 0] * x[:-2, 1]
    edges = granger(x, lags=2, form="additive").edges.query("selected").set_index("cause")
    assert edges[["lag", "sign"]].T.to_dict("list") == {"x0": [1, 0], "x1": [2, 0]}
    np.testing.assert_allclose(edges[["size", "gain"]], [[1, 0.5]] * 2, atol=0.15)


def test_a_product_of_one_cause_at_two_lags_has_a_size_and_no_sign():
    x = np.random.default_rng(0).normal(size=(500, 3))
    x[2:, 1] += x[1:-1, 0] * x[:-2, 0]
    edge = granger(x, lags=2).edges.iloc[0]
    assert (edge["cause"], edge["effect"], edge["sign"]) == ("x0", "x1", 0)
    assert (edge["size"], edge["gain"]) == pytest.approx((1, 0.5), abs=0.15)


def test_settings_may_be_iterators_and_numpys_numbers():
    result = granger(
        pair(), lags=np.int64(1), forbidden=zip("a", "b", strict=True), seasons=iter([7]), trends=0
    )
    assert (selected(result.edges), result.choices["seasons"]) == (set(), [7])


def test_a_strong_own_past_takes_nothing_from_a_joint_score():
    def score(memory):
        x = np.random.default_rng(0).normal(size=(400, 3))
        for t in range(1, 400):
            x[t, 2] += memory * x[t - 1, 2] + x[t - 1, 0] * x[t - 1, 1]
        return granger(x, lags=1, form="joint").edges["score"][0]

    assert score(0.8) == pytest.approx(score(0), rel=0.25)


@pytest.mark.slow
def test_a_link_within_a_step_is_no_edge_and_raises_the_combined_score_both_ways():
    mixing = np.eye(5)
    mixing[0, 1:3], mixing[1, 2] = (0.6, 0.36), 0.6
    results = [granger(slow(seed, 500) @ mixing, lags=1) for seed in range(10)]
    links = [{*map(tuple, each.same_step.query("selected")[["a", "b"]].values)} for each in results]
    assert all(each >= CHAIN for each in links)
    assert np.mean([1 - 2 / len(each) for each in links]) <= 0.1  # The false share, which is 0.04 on average.
    result = results[0]
    assert " ".join(result.same_step) == "a b score p_value q_value selected significant explained_by"
    assert (len(result.same_step), selected(result.edges)) == (10, set())
    ranked = result.edges.sort_values("combined_score", ascending=False)
    assert best(ranked, 4) == CHAIN | {(b, a) for a, b in CHAIN}


@pytest.mark.parametrize("kind", ["shared volatility", "rare events", "groups"])
def test_the_same_step_test_keeps_its_level(kind):
    x = slow(0, 600, 24, 0)
    x = {"shared volatility": x * np.exp(0.5 * slow(1, 600, 1, 0)), "rare events": x > 1.9, "groups": x}[kind]
    groups = {f"g{i}": [i, i + 12] for i in range(12)} if kind == "groups" else None
    links = granger(x, lags=1, kernels="linear", groups=groups).same_step
    assert (links["p_value"] < 0.05).mean() < 0.1
    assert not links["selected"].any()


def test_an_edge_that_holds_for_part_of_the_time_is_marked():
    x = slow(0, 900, 4, 0)
    x[1:, 1] += 0.5 * x[:-1, 0]
    x[1:, 3] += np.where(np.arange(899) < 280, 1.2, -0.1) * x[:-1, 2]
    result = granger(x, lags=1, stability=8)
    steady, passing = (result.edges.query(f"selected and cause == 'x{i}'").iloc[0] for i in (0, 2))
    assert (steady["stability"], passing["stability"] < 0.7, passing["gain"] < 0) == (1, True, True)
    assert any("add nothing on held-out rows" in text and "'x2' → 'x3'" in text for text in result.warnings)
    assert selected(granger(x, lags=1, min_gain=0).edges) == {("x0", "x1")}


def test_a_least_gain_leaves_out_small_edges_and_says_so():
    x = slow(0, 3000, 4, 0)
    x[1:, 1::2] += [0.6, 0.15] * x[:-1, ::2]
    edges = granger(x, lags=1, kernels="linear", min_gain=0.1).edges
    assert selected(edges) == {("x0", "x1")}
    assert edges.set_index(["cause", "effect"]).loc[("x2", "x3"), "explained_by"] == "a gain below min_gain"


def test_a_dense_graph_gets_a_warning():
    x = slow(0, 1000, 6, 0)
    x[1:, 3:] += 0.5 * x[:-1, :3].sum(1, keepdims=True)
    assert any("The graph is dense" in text for text in granger(x, lags=1, kernels="linear").warnings)


@pytest.mark.parametrize("form", ["additive", "joint"])
def test_a_forbidden_edge_has_no_score_and_is_not_counted(form):
    result = granger(chain(0, 5), lags=1, form=form, forbidden=[("x0", "x1"), ("x3", "*")])
    is_forbidden = result.edges.eval("cause == 'x3' or (cause == 'x0' and effect == 'x1')")
    assert selected(result.edges) == {("x1", "x2")}
    assert selected(result.linear_edges) <= {("x1", "x2")}
    assert (
        result.edges.loc[is_forbidden, ["score", "combined_score", "size", "q_value"]] == [0, 0, 0, 1]
    ).all(axis=None)
    assert result.edges["q_value"].min() == pytest.approx(8 * result.edges["p_value"].min(), rel=1e-6, abs=0)


def test_candidate_causes_make_a_test_possible_with_more_nodes_than_rows():
    x = slow(0, 120, 130)
    x[1:, 7] += 0.8 * x[:-1, 0]
    assert selected(granger(x, lags=1, causes=["x0", "x1"]).edges) == {("x0", "x7")}


class Stepped(Kernel):
    """It has no gradient."""

    def forward(self, x, z):
        return torch.exp(-(torch.cdist(x.detach(), z.detach()) ** 2) / 4)


class Scaled(Kernel):
    def fit(self, x):
        self.register_buffer("scale", 2 * x.std())
        return self

    def forward(self, x, z):
        return torch.exp(-(torch.cdist(x / self.scale, z / self.scale) ** 2) / 8)


@pytest.mark.parametrize(
    ("kernel", "least", "most"),
    [
        ("linear", -1, 0.05),
        (Laplacian(), 0.3, 0.65),
        (Polynomial(2), 0.6, 1),
        (Stepped(), 0.5, 1),
        (Scaled(), 0.5, 1),
    ],
)
def test_the_joint_form_uses_the_given_kernel(kernel, least, most):
    x = slow(0, 300, 3, 0)
    x[1:, 2] += 1.5 * x[:-1, 0] * x[:-1, 1]
    result = granger(x, lags=1, kernels=kernel, form="joint")
    assert least < result.nodes["gain"][2] < most
    assert least < 0 or best(result.edges, 2) == {("x0", "x2"), ("x1", "x2")}


def test_a_kernel_that_cannot_take_all_causes_leaves_the_additive_form():
    class OneColumn(Kernel):
        def forward(self, x, z):
            return torch.exp(-((x.view(len(x))[:, None] - z.view(len(z))) ** 2))

    result = granger(pair(), lags=1, kernels=OneColumn(), form="joint")
    assert (selected(result.edges), {*result.nodes["form"]}) == ({("a", "b")}, {"additive"})
    assert result.warnings[0].startswith("The joint form was left out")
