from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk import write_csv
from kernwerk.report import Graph, to_svg

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


@dataclass(frozen=True, eq=False)
class GrangerResult:
    """What `granger` found."""

    #: A row for each ordered pair, best score first: cause, effect, score, p_value, q_value, selected.
    edges: pd.DataFrame
    #: A row for each node: its kernel form, and its held-out error beside that from its own past alone.
    nodes: pd.DataFrame
    #: `edges` as a linear dictionary and the linear test give them, with the same lags.
    linear_edges: pd.DataFrame
    #: For each node of several channels, how they relate.
    output_kernels: dict[str, pd.DataFrame]
    #: The settings that were given or chose themselves.
    choices: dict[str, Any]
    #: What was done to the data, and what may make the graph wrong.
    notes: list[str]
    warnings: list[str]

    @property
    def tested(self) -> bool:
        """False where the series were too short: the edges are then ranked, but have no p-values."""
        return bool(self.edges["p_value"].notna().all())

    def to_networkx(self) -> nx.DiGraph:
        """All nodes and the selected edges. Untested, the best-ranked cause of each node instead."""
        import networkx as nx

        shown = self.edges[self.edges["selected"]] if self.tested else self.edges.drop_duplicates("effect")
        graph = nx.DiGraph(tested=self.tested)
        graph.add_nodes_from(self.nodes["node"])
        for edge in shown.dropna(axis=1).to_dict("records"):
            graph.add_edge(edge.pop("cause"), edge.pop("effect"), **edge)
        return graph

    def save(self, folder: str | Path) -> None:
        """Write edges.csv, nodes.csv, graph.svg and graph.graphml into a folder, replacing any there."""
        import networkx as nx

        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in (("edges", self.edges), ("nodes", self.nodes)):
            write_csv(table, folder / f"{name}.csv")
        nx.write_graphml(self.to_networkx(), folder / "graph.graphml")
        (folder / "graph.svg").write_text(to_svg(graph_block(self)), encoding="utf-8")

    def __repr__(self) -> str:
        found = f"{self.edges['selected'].sum()} edges selected" if self.tested else "ranked but not tested"
        return "\n".join([f"GrangerResult: {len(self.nodes)} nodes, {found}", *self.notes, *self.warnings])


def graph_block(result: GrangerResult) -> Graph:
    graph = result.to_networkx()
    title = "Selected edges" if result.tested else "The best-ranked cause of each node, not tested"
    return Graph(title, list(graph), list(graph.edges(data="score")))
