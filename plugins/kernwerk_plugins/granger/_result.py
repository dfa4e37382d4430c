"""`GrangerResult`, and its tables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from kernwerk import write_csv
from kernwerk.report import Graph, to_svg
from kernwerk_plugins.granger._design import Design, possible_edges
from kernwerk_plugins.granger._effects import Effects, edge_shape
from kernwerk_plugins.granger._significance import q_values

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


def edge_table(
    design: Design, scores: Tensor, p_values: Tensor | None, fdr: float, more: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """`more` has further columns, each as (causes, effects)."""
    pairs = np.nonzero(~np.eye(design.nodes, dtype=bool))
    return _pair_table(
        design, ("cause", "effect"), pairs, possible_edges(design), scores, p_values, fdr, more
    )


def same_step_table(design: Design, scores: Tensor, p_values: Tensor | None, fdr: float) -> pd.DataFrame:
    is_pair = np.triu(np.ones((design.nodes,) * 2, bool), 1)
    return _pair_table(design, ("a", "b"), is_pair.nonzero(), is_pair, scores, p_values, fdr, {})


def _pair_table(
    design: Design,
    ends: tuple[str, str],
    pairs: tuple[np.ndarray, ...],
    tested: np.ndarray,
    scores: Tensor,
    p_values: Tensor | None,
    fdr: float,
    more: Mapping[str, np.ndarray],
) -> pd.DataFrame:
    import pandas as pd

    names = np.array([*design.panel.nodes], object)
    p = np.full(tested.shape, np.nan) if p_values is None else p_values.numpy()
    q = p if p_values is None else q_values(p, tested)
    columns = {"score": scores.numpy(), "p_value": p, "q_value": q, "selected": q <= fdr, **more}
    table = pd.DataFrame(
        {end: names[own].tolist() for end, own in zip(ends, pairs, strict=True)}
        | {name: values[pairs] for name, values in columns.items()}
    )
    return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def shape_table(design: Design, effects: Effects, edges: pd.DataFrame) -> pd.DataFrame:
    import pandas as pd

    place = {name: index for index, name in enumerate(design.panel.nodes)}
    rows = [
        (cause, effect, value, change)
        for cause, effect in edges[["cause", "effect"]].values
        for value, change in zip(*edge_shape(design, effects, place[cause], place[effect]), strict=True)
    ]
    return pd.DataFrame(rows, columns=["cause", "effect", "value", "contribution"])


def node_table(design: Design, forms: list[str], held_out: dict[str, Tensor]) -> pd.DataFrame:
    import pandas as pd

    panel, nodes, rows = design.panel, design.series.nodes, design.rows.cpu()
    channels = np.array([len(node.basis) for node in nodes])
    remainder = np.array([node.remainder[rows].mean().item() for node in nodes])
    errors = {name: (values.mean(0).numpy() + remainder) / channels for name, values in held_out.items()}
    own = errors["own_past_error"]
    gain = np.where(own > 1e-12, 1 - errors["error"] / np.maximum(own, 1e-12), 0)
    return pd.DataFrame(
        {"node": list(panel.nodes), "channels": channels, "form": forms, **errors, "gain": gain}
    )


def output_kernel_tables(design: Design, whole: Tensor) -> dict[str, pd.DataFrame]:
    import pandas as pd

    panel, nodes, found = design.panel, design.series.nodes, {}
    for index, ((name, channels), node) in enumerate(zip(panel.nodes.items(), nodes, strict=True)):
        if len(channels) > 1:
            own, labels = design.effect.cpu() == index, [panel.channels[i] for i in channels]
            found[name] = pd.DataFrame(
                (node.basis @ whole[own][:, own] @ node.basis.T).numpy(), labels, labels
            )
    return found
