"""Where the nodes of a graph go. Positions are in inches."""

from collections.abc import Mapping, Sequence

import networkx as nx
import numpy as np

Edges = Sequence[tuple[str, str, float]]

# A connected part with more nodes, or with more edges for each beyond the first few, is a tangle in layers.
_MAX_LAYERED_NODES, _MAX_EDGES_PER_NODE, _FREE_EDGES = 40, 1.5, 8
# Between layers, between the nodes of one, and between connected parts.
_ARROW, _ROW, _MARGIN = 0.75, 0.62, 0.3
_MIN_WIDTH = 6.0


def lay_out_in_layers(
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
    placed = [
        _lay_out_part(acyclic.subgraph(part), whole, {name: widths[name] for name in part}) for part in parts
    ]
    limit = max(_MIN_WIDTH, sum((size + _MARGIN).prod() for _, size in placed) ** 0.5)
    positions, x, top, height = dict[str, np.ndarray](), 0.0, 0.0, 0.0
    for own, size in placed:
        if x and x + size[0] > limit:
            x, top, height = 0.0, top + height, 0.0
        positions |= {name: (point + np.array([x, top])) * [1, -1] for name, point in own.items()}
        x, height = x + size[0] + _MARGIN, max(height, size[1])
    return positions


def ring_order(nodes: Sequence[str], edges: Edges) -> list[str]:
    """An order on the circle in which most edges are short."""
    return list(nx.utils.reverse_cuthill_mckee_ordering(_undirected(nodes, edges)))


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
