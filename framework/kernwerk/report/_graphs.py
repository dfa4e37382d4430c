"""Lays out and draws a graph. Positions are in inches, and limits are matters of legibility."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyArrowPatch, FancyBboxPatch, Patch

from kernwerk.report._blocks import Graph

# For each sign its name, its colour (Okabe and Ito's), and its head, which tells it in grey print too.
_SIGNS = {
    1: ("raises", "#0072b2", "-|>"),
    -1: ("lowers", "#d55e00", "-[,widthB=0.4,lengthB=0"),
    0: ("not monotone", "#7b3f98", "->"),
}
_LINK: dict[str, Any] = {"color": "0.65", "linestyle": (0, (3, 2))}
_NODE: dict[str, Any] = {"facecolor": "0.96", "edgecolor": "0.35", "lw": 0.8, "zorder": 3}
_LAG: dict[str, Any] = {"size": 7.5, "ha": "center", "va": "center", "zorder": 4}
_LAG_BOX = {"boxstyle": "round,pad=0.12", "facecolor": "white", "lw": 0}
# With more edges, only the unusual lags are written.
_MAX_LABELLED_EDGES = 60
# Inches.
_CHARACTER, _BOX_HEIGHT, _DOT, _RING_STEP = 0.075, 0.24, 0.045, 0.24
# A connected part with more nodes, or with more edges for each beyond the first few, is a tangle in layers.
_MAX_LAYERED_NODES, _MAX_EDGES_PER_NODE, _FREE_EDGES = 40, 1.5, 8
# Between layers, between the nodes of one, and between connected parts.
_ARROW, _ROW, _MARGIN = 0.75, 0.62, 0.3
_MIN_WIDTH = 6.0

Edges = Sequence[tuple[str, str, float]]


def draw_graph(figure: Figure, axes: Axes, block: Graph, shorten: Callable[[str], str]) -> None:
    drawing = _Drawing(axes, block, {name: " ".join(shorten(name).split()) for name in block.nodes})
    for (a, b, _), share in zip(block.links, _shares(block.links), strict=True):
        drawing.connect(a, b, share / 6, True, arrowstyle="-", **_LINK)
    usual = Counter(block.lags).most_common(1)[0][0] if len(block.lags) > _MAX_LABELLED_EDGES else None
    shares = _shares(block.edges)
    for index in shares.argsort(kind="stable"):
        _, colour, head = _SIGNS[block.signs[index] if block.signs else 1]
        a, b, _ = block.edges[index]
        x, y = drawing.connect(a, b, shares[index], False, arrowstyle=head, color=colour)
        if block.lags and block.lags[index] != usual:
            axes.text(x, y, str(block.lags[index]), color=colour, bbox=_LAG_BOX, **_LAG)
    low, high = np.min(drawing.extent, 0) - 0.12, np.max(drawing.extent, 0) + 0.12
    figure.set_size_inches(*(high - low))
    axes.set(position=(0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_axis_off()
    # On a circle the labels stand outside the axes, and the legend goes below them.
    drop = max(drawing.widths.values(), default=0) / (high - low)[1] if drawing.is_ring else 0.0
    _draw_legend(axes, block, usual, drop)


def _shares(edges: Edges) -> np.ndarray:
    weights = np.array([max(weight, 0) for *_, weight in edges], float)
    return weights / (weights.max(initial=0) or 1)


class _Drawing:
    """Draws the nodes when it is made, and then an edge for each call of `connect`."""

    def __init__(self, axes: Axes, block: Graph, labels: dict[str, str]) -> None:
        self._axes, self._pairs = axes, {(a, b) for a, b, _ in block.edges}
        # Chinese, Japanese and Korean letters are twice as wide.
        lengths = {name: sum(2 if c > "\u2e80" else 1 for c in label) for name, label in labels.items()}
        self.widths = {name: 0.2 + _CHARACTER * length for name, length in lengths.items()}
        points = _lay_out_in_layers(self.widths, block.edges, block.links)
        self.is_ring = points is None
        if points is None:
            self._points, self._shapes = _draw_ring(axes, block, labels)
        else:
            self._points = points
            self._shapes = {
                name: _draw_box(axes, points[name], self.widths[name], labels[name]) for name in labels
            }
        #: Points that the figure must hold.
        self.extent = [
            point + side * np.array([0 if self.is_ring else self.widths[name] / 2, 0.15])
            for name, point in self._points.items()
            for side in (-1, 1)
        ] or [np.zeros(2)]

    def connect(self, a: str, b: str, share: float, is_link: bool, **style: Any) -> np.ndarray:
        """Return the point for a label, which is off the middle so that crossing edges keep theirs apart."""
        start, end, bend = self._points[a], self._points[b], self._bend(a, b, is_link)
        style |= {"patchA": self._shapes[a], "patchB": self._shapes[b], "connectionstyle": f"arc3,rad={bend}"}
        style |= {"lw": 0.6 + 1.6 * share**0.5, "alpha": 0.35 + 0.6 * share**0.5 if self.is_ring else 1}
        self._axes.add_patch(FancyArrowPatch(tuple(start), tuple(end), mutation_scale=10, **style))
        (across, up), t = end - start, 0.44
        if not self.is_ring and abs(across) > _BOX_HEIGHT:  # The boxes cover the ends.
            t += (self.widths[a] - self.widths[b]) / (4 * abs(across))
        self.extent.append(start + t * (end - start) + 2 * t * (1 - t) * bend * np.array([up, -across]))
        return self.extent[-1]

    def _bend(self, a: str, b: str, is_link: bool) -> float:
        """As a share of the chord. A straight line would hide its twin, or run through another node."""
        start, end = self._points[a], self._points[b]
        if self.is_ring:
            return (0.22 if is_link else 0.1) * np.sign(start[1] * end[0] - start[0] * end[1]) + 0.04
        line = np.linspace(start, end, 40)
        is_blocked = any(
            (np.abs(line - point) < [self.widths[name] / 2, _BOX_HEIGHT * 0.7]).all(1).any()
            for name, point in self._points.items()
            if name not in (a, b)
        )
        has_twin = (b, a) in self._pairs or (is_link and (a, b) in self._pairs)
        height = 0.0
        if is_blocked:
            height += 0.3 if start[0] != end[0] else 0.25 + max(self.widths[a], self.widths[b]) / 2
        if has_twin:
            height += 0.24 if is_link else 0.12
        return 2 * height * (-1 if is_link else 1) / (np.linalg.norm(end - start) or 1)


def _draw_box(axes: Axes, point: np.ndarray, width: float, label: str) -> Patch:
    axes.text(point[0], point[1], label, ha="center", va="center", zorder=4)
    corner = point[0] - width / 2, point[1] - _BOX_HEIGHT / 2
    return axes.add_patch(
        FancyBboxPatch(corner, width, _BOX_HEIGHT, "round,pad=0,rounding_size=0.08", **_NODE)
    )


def _draw_ring(
    axes: Axes, block: Graph, labels: dict[str, str]
) -> tuple[dict[str, np.ndarray], dict[str, Patch]]:
    """The circle grows with the number of nodes, so that their labels never overlap."""
    # An order in which most edges are short.
    nodes = list(nx.utils.reverse_cuthill_mckee_ordering(_undirected(block.nodes, block.edges)))
    radius = max(2.2, _RING_STEP * len(nodes) / (2 * np.pi))
    points, shapes = {}, {}
    for name, angle in zip(nodes, np.pi / 2 - 2 * np.pi * np.arange(len(nodes)) / len(nodes), strict=True):
        outwards = np.array([np.cos(angle), np.sin(angle)])
        points[name] = radius * outwards
        shapes[name] = axes.add_patch(Circle(tuple(points[name]), _DOT, **_NODE))
        (x, y), left = (radius + 0.12) * outwards, outwards[0] < -1e-9
        turn, align = (np.degrees(angle) + 180, "right") if left else (np.degrees(angle), "left")
        axes.text(x, y, labels[name], rotation=turn, rotation_mode="anchor", ha=align, va="center")
    return points, shapes


def _draw_legend(axes: Axes, block: Graph, usual_lag: int | None, drop: float) -> None:
    entries = {
        name: Line2D(
            [], [], color=colour, marker="|" if sign < 0 else ">", fillstyle="full" if sign else "none"
        )
        for sign, (name, colour, _) in _SIGNS.items()
        if sign in block.signs
    }
    if block.links:
        entries["same step"] = Line2D([], [], **_LINK)
    if block.lags:
        text = "numbers: lag in steps" + ("" if usual_lag is None else f", where it is not {usual_lag}")
        entries[text] = Line2D([], [], lw=0)
    if entries:
        place: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -drop), "ncols": 5}
        axes.legend([*entries.values()], [*entries], frameon=False, fontsize=8, columnspacing=1.2, **place)


def _lay_out_in_layers(
    widths: Mapping[str, float], edges: Edges, links: Edges
) -> dict[str, np.ndarray] | None:
    """Causes to the left of their effects, and the connected parts in rows. None if a part is too dense."""
    whole = _undirected(list(widths), [*edges, *links])
    order = {name: index for index, name in enumerate(widths)}
    parts = sorted(
        (sorted(part, key=order.__getitem__) for part in nx.connected_components(whole)),
        key=len,
        reverse=True,
    )
    for part in parts:
        if (
            len(part) > _MAX_LAYERED_NODES
            or whole.subgraph(part).size() > _MAX_EDGES_PER_NODE * len(part) + _FREE_EDGES
        ):
            return None
    acyclic = _break_cycles(list(widths), edges)
    for part in parts:  # A node that has only links stands next to one of its partners.
        root = next((name for name in part if acyclic.degree(name)), None)
        for a, b in nx.bfs_edges(whole, max(part, key=whole.degree) if root is None else root):
            if not acyclic.degree(b):
                acyclic.add_edge(a, b)
    placed = [
        _lay_out_part(acyclic.subgraph(part), whole, {name: widths[name] for name in part}) for part in parts
    ]
    limit = max(_MIN_WIDTH, sum((size + _MARGIN).prod() for _, size in placed) ** 0.5)
    positions: dict[str, np.ndarray] = {}
    x = top = height = 0.0
    for own, size in placed:
        if x and x + size[0] > limit:
            x, top, height = 0.0, top + height, 0.0
        positions |= {name: (point + np.array([x, top])) * [1, -1] for name, point in own.items()}
        x, height = x + size[0] + _MARGIN, max(height, size[1])
    return positions


def _undirected(nodes: Sequence[str], edges: Edges) -> nx.Graph:
    graph = nx.empty_graph(nodes)
    graph.add_edges_from(edge[:2] for edge in edges)
    return graph


def _break_cycles(nodes: Sequence[str], edges: Edges) -> nx.DiGraph:
    """Each cycle loses its weakest edge."""
    graph = nx.empty_graph(nodes, nx.DiGraph)
    for source, destination, _ in sorted(edges, key=lambda edge: -edge[2]):
        if not nx.has_path(graph, destination, source):
            graph.add_edge(source, destination)
    return graph


def _lay_out_part(
    part: nx.DiGraph, whole: nx.Graph, widths: Mapping[str, float]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The positions in one connected part, and its size."""
    depth = {name: index for index, layer in enumerate(nx.topological_generations(part)) for name in layer}
    for name in widths:  # A source stands right before its nearest effect.
        if not part.in_degree(name) and part.out_degree(name):
            depth[name] = min(depth[effect] for effect in part[name]) - 1
    layers = [[name for name in widths if depth[name] == index] for index in range(max(depth.values()) + 1)]
    row = {name: index - (len(layer) - 1) / 2 for layer in layers for index, name in enumerate(layer)}
    for layer in (*layers[1:], *layers[::-1], *layers):  # Next to its neighbours, for fewer crossings.
        layer.sort(key=lambda name: np.mean([row[other] for other in whole[name]] or [0]))
        row |= {name: index - (len(layer) - 1) / 2 for index, name in enumerate(layer)}
    room = max(1, whole.subgraph(part).size() / len(widths)) ** 0.7  # Crossing edges need more.
    arrow, pitch = _ARROW * room**1.5, _ROW * room
    spans = np.array([max(widths[name] for name in layer) for layer in layers])
    centres, rows = (spans + arrow).cumsum() - arrow - spans / 2, max(map(len, layers))
    positions = {name: np.array([centres[depth[name]], pitch * (row[name] + rows / 2)]) for name in widths}
    return positions, np.array([centres[-1] + spans[-1] / 2, pitch * rows])
