from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk import write_csv
from kernwerk.report import Graph, to_svg

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True, eq=False)
class GrangerResult:
    """The result of `granger`.

    Attributes:
        edges: A row for each ordered pair of nodes, best score first, with the columns cause, effect, score,
            p_value, q_value and selected.
        nodes: A row for each node, with the columns node, channels, form, the held-out error, own_past_error
            and linear_error, and gain, which is 1 − error / own_past_error.
        linear_edges: `edges` from a linear model and the linear test, with the same lags.
        output_kernels: For each node of several channels, its (channels, channels) output kernel.
        choices: The settings that were given or chosen, such as "lags" and "penalty".
        notes: What was done to the data.
        warnings: What may make the graph wrong.
    """

    edges: pd.DataFrame
    nodes: pd.DataFrame
    linear_edges: pd.DataFrame
    output_kernels: dict[str, pd.DataFrame]
    choices: dict[str, Any]
    notes: list[str]
    warnings: list[str]

    @property
    def tested(self) -> bool:
        """False where the series were too short: the edges are then ranked, but have no p-values."""
        return bool(self.edges["p_value"].notna().all())

    def to_networkx(self) -> nx.DiGraph:
        """Convert the result to a directed graph.

        Returns:
            All nodes and the selected edges, with the columns of `edges` as attributes. Unless `tested`, the
                edges are those from each node's best-ranked cause.
        """
        import networkx as nx

        shown = self.edges[self.edges["selected"]] if self.tested else self.edges.drop_duplicates("effect")
        graph = nx.DiGraph(tested=self.tested)
        graph.add_nodes_from(self.nodes["node"])
        for edge in shown.dropna(axis=1).to_dict("records"):
            graph.add_edge(edge.pop("cause"), edge.pop("effect"), **edge)
        return graph

    def save(self, folder: str | Path) -> None:
        """Write edges.csv, nodes.csv, graph.svg and graph.graphml, replacing any that exist.

        Args:
            folder: Where to write them. It is created if needed.
        """
        import networkx as nx

        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in (("edges", self.edges), ("nodes", self.nodes)):
            write_csv(table, folder / f"{name}.csv")
        graph = self.to_networkx()
        nx.write_graphml(nx.relabel_nodes(graph, _xml_names(list(graph))), folder / "graph.graphml")
        (folder / "graph.svg").write_text(to_svg(graph_block(self)), encoding="utf-8")

    def __repr__(self) -> str:
        found = f"{self.edges['selected'].sum()} edges selected" if self.tested else "ranked but not tested"
        return "\n".join([f"GrangerResult: {len(self.nodes)} nodes, {found}", *self.notes, *self.warnings])


def _xml_names(nodes: list[Any]) -> dict[Any, str]:
    """New names for the nodes with characters that XML forbids, which are spelt out, as in `\\x0b`."""
    names: dict[Any, str] = {}
    for node in (node for node in nodes if _NOT_IN_XML.search(str(node))):
        name = _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], str(node))
        while name in nodes or name in names.values():  # Or two nodes would become one.
            name += "_"
        names[node] = name
    return names


def graph_block(result: GrangerResult) -> Graph:
    graph = result.to_networkx()
    title = "Selected edges" if result.tested else "The best-ranked cause of each node, not tested"
    return Graph(title, list(graph), list(graph.edges(data="score")))
