"""`GrangerResult`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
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
            p_value, q_value, selected, lag, sign, combined_score, size, slope and gain; and stability, if it
            was asked for.
        nodes: A row for each node, with the columns node, channels, form, the held-out error, own_past_error
            and linear_error, and gain, which is 1 − error / own_past_error.
        linear_edges: The first six columns of `edges`, from a linear model and the linear test.
        output_kernels: For each node of several channels, its (channels, channels) output kernel.
        choices: The settings that were given or chosen, such as "lags" and "penalty".
        notes: What was done to the data.
        warnings: What may make the graph wrong.
        same_step: A row for each unordered pair, best score first, with the columns a, b, score, p_value,
            q_value and selected. It tests for a link within one step, and claims no direction.
        shapes: For each edge of `to_networkx`, up to 20 rows with the columns cause, effect, value and
            contribution: what that value of the cause, at the edge's lag, adds to the effect.
    """

    edges: pd.DataFrame
    nodes: pd.DataFrame
    linear_edges: pd.DataFrame
    output_kernels: dict[str, pd.DataFrame]
    choices: dict[str, Any]
    notes: list[str]
    warnings: list[str]
    same_step: pd.DataFrame = field(default_factory=lambda: _empty("a b score p_value q_value selected"))
    shapes: pd.DataFrame = field(default_factory=lambda: _empty("cause effect value contribution"))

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

        graph = nx.DiGraph(tested=self.tested)
        graph.add_nodes_from(self.nodes["node"])
        for edge in shown_edges(self.edges).dropna(axis=1).to_dict("records"):
            graph.add_edge(edge.pop("cause"), edge.pop("effect"), **edge)
        return graph

    def save(self, folder: str | Path) -> None:
        """Write edges.csv, same_step.csv, shapes.csv, nodes.csv, graph.svg and graph.graphml.

        Args:
            folder: Where to write them. It is created if needed, and such files in it are replaced.
        """
        import networkx as nx

        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("edges", "same_step", "shapes", "nodes"):
            write_csv(getattr(self, name), folder / f"{name}.csv")
        graph = self.to_networkx()
        nx.write_graphml(nx.relabel_nodes(graph, _xml_names(list(graph))), folder / "graph.graphml")
        (folder / "graph.svg").write_text(to_svg(graph_block(self)), encoding="utf-8")

    def __repr__(self) -> str:
        found = f"{self.edges['selected'].sum()} edges selected" if self.tested else "ranked but not tested"
        return "\n".join([f"GrangerResult: {len(self.nodes)} nodes, {found}", *self.notes, *self.warnings])


def _empty(columns: str) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(columns=columns.split())


def shown_edges(edges: pd.DataFrame) -> pd.DataFrame:
    """The selected ones, or without a test each node's best-ranked cause."""
    if edges["p_value"].notna().all():
        return edges[edges["selected"]]
    return edges[edges["score"] > 0].drop_duplicates("effect")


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
    edges, links = shown_edges(result.edges), result.same_step.query("selected == True")
    return Graph(
        "Selected edges" if result.tested else "The best-ranked cause of each node, not tested",
        list(result.nodes["node"]),
        [*edges[["cause", "effect", "score"]].itertuples(index=False, name=None)],
        signs=list(edges.get("sign", ())),
        lags=list(edges.get("lag", ())),
        links=[*links[["a", "b", "score"]].itertuples(index=False, name=None)],
    )
