import re
from itertools import combinations, pairwise
from xml.etree import ElementTree

import numpy as np
import pytest

from kernwerk.report import Graph, HeatMap, to_svg


def texts(block):
    return [
        element.text
        for element in ElementTree.fromstring(to_svg(block)).iter()
        if element.tag.endswith("text")
    ]


def boxes(block):
    """The centre and the size of each node's box, in inches, in the order of the nodes."""
    outlines = re.findall(r'<path d="([^"]*)"[^>]*fill: #f5f5f5', to_svg(block))
    corners = [np.array(re.findall(r"-?[\d.]+", path), float).reshape(-1, 2) / 72 for path in outlines]
    assert len(corners) == len(block.nodes)
    low, high = np.array([[each.min(0), each.max(0)] for each in corners]).transpose(1, 0, 2)
    return (low + high) / 2, high - low


def test_a_chain_is_laid_out_as_a_chain():
    random = np.random.default_rng(0)
    chains = [6 * index + random.permutation(6) for index in range(5)]
    edges = [(f"n{a}", f"n{b}", 1.0) for chain in chains for a, b in pairwise(chain)]
    centres, _ = boxes(Graph("", [f"n{i}" for i in range(30)], edges))
    for chain in chains:
        x, y = centres[chain].T
        assert (np.diff(x) > 0.5).all()
        assert np.ptp(y) == 0


def test_nodes_with_only_links_stand_next_to_their_partners():
    order = np.random.default_rng(0).permutation(8)
    links = [(f"n{a}", f"n{b}", 1.0) for a, b in pairwise(order)]
    centres, _ = boxes(Graph("", [f"n{i}" for i in range(8)], [], links=links))
    assert np.linalg.norm(np.diff(centres[order], axis=0), axis=1).max() < 1.3


@pytest.mark.parametrize("seed", range(6))
def test_no_two_nodes_overlap(seed):
    random = np.random.default_rng(seed)
    nodes = [letter * random.integers(2, 38) for letter in "abcdefghijkl"]  # 0.35 to 3 inches wide.
    pairs = [
        (*map(str, random.choice(nodes, 2, replace=False)), random.random()) for _ in range(2 * seed + 2)
    ]
    centres, sizes = boxes(Graph("", nodes, pairs[::2], links=pairs[1::2]))
    for a, b in combinations(range(len(nodes)), 2):
        assert (np.abs(centres[a] - centres[b]) > [(sizes[a, 0] + sizes[b, 0]) / 2, 0.3]).any()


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
