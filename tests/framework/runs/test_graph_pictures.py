from itertools import combinations, pairwise
from xml.etree import ElementTree

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kernwerk.report import Graph, HeatMap, to_svg
from kernwerk.report._layout import layered


def texts(block):
    return [
        element.text
        for element in ElementTree.fromstring(to_svg(block)).iter()
        if element.tag.endswith("text")
    ]


@given(st.permutations("abcdef"))
def test_a_chain_is_laid_out_as_a_chain(order):
    points = layered(dict.fromkeys("abcdef", 0.5), [(a, b, 1.0) for a, b in pairwise(order)], [])
    x, y = np.array([points[name] for name in order]).T
    assert (np.diff(x) > 0.5).all()
    assert np.ptp(y) == 0


@given(
    widths=st.lists(st.floats(0.3, 3), min_size=12, max_size=12),
    edges=st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11), st.floats(0, 1)), max_size=12),
)
def test_no_two_nodes_overlap(widths, edges):
    points = layered(dict(enumerate(widths)), edges[::2], edges[1::2])
    for a, b in combinations(points, 2):
        assert (np.abs(points[a] - points[b]) > [(widths[a] + widths[b]) / 2, 0.3]).any()


def test_the_picture_has_lags_and_a_legend_of_what_it_shows():
    edges = [("a", "b", 1.0), ("b", "c", 0.5)]
    shown = texts(Graph("", list("abc"), edges, signs=[1, -1], lags=[1, 7], links=[("a", "c", 0.2)]))
    assert {*shown} == {*"abc17", "raises", "lowers", "same step", "numbers: lag in steps"}
    assert texts(Graph("", list("abc"), edges)) == list("abc")


def test_a_dense_graph_names_only_its_unusual_lags():
    nodes = [f"n{i}" for i in range(12)]
    edges = [(a, b, 1.0) for a, b in combinations(nodes, 2)]
    shown = texts(Graph("", nodes, edges, signs=[1] * 66, lags=[3] + [1] * 65))
    assert {*shown} == {*nodes, "3", "raises", "numbers: lag in steps, where it is not 1"}


def test_a_heat_map_leaves_missing_cells_empty_and_frames_marked_ones():
    plain = HeatMap("", ["a", "b"], ["a", "b"], [[np.nan, 0.25], [0.75, np.nan]])
    assert "nan" not in texts(plain)
    assert {"0.25", "0.75"} <= {*texts(plain)}
    assert "PolyCollection" not in to_svg(plain)
    assert "PolyCollection" in to_svg(HeatMap(**vars(plain) | {"marked": [(1, 0)]}))
