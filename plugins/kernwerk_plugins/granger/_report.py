"""What the run folder of a Granger analysis says."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kernwerk import Result
from kernwerk.report import Bars, Block, HeatMap, Note, Table
from kernwerk_plugins.granger._result import GrangerResult, graph_block

if TYPE_CHECKING:
    import pandas as pd

_EDGES_SHOWN, _EDGES_IN_REPORT, _MAX_BARS, _MAX_OUTPUT_KERNELS = 10, 200, 30, 4
_CAVEAT = (
    "An edge means that the cause's past helps to predict the effect, given the past of all other nodes. "
    "It does not prove that changing the cause would change the effect: a series that was not measured, "
    "noise in the measurements, or steps that are too long all make edges too."
)


def as_result(found: GrangerResult, path: str) -> Result:
    linear = found.linear_edges.rename(columns={"q_value": "linear q", "selected": "by the linear test"})
    edges = found.edges.merge(linear[["cause", "effect", "linear q", "by the linear test"]], how="left")
    either = edges[edges["selected"] | edges["by the linear test"]]
    nodes, names = found.nodes, list(found.nodes["node"])
    gains = nodes.nlargest(_MAX_BARS, "gain")
    which = f"the best {_MAX_BARS} nodes" if len(nodes) > _MAX_BARS else "each node"
    blocks: list[Block] = [
        Note(_CAVEAT),
        graph_block(found),
        Bars(
            f"Held-out gain of {which} over its own past",
            "share of error removed",
            dict(gains[["node", "gain"]].values),
        ),
        _heat_map("Scores", found.edges, names),
        _heat_map("Scores of the linear model", found.linear_edges, names),
        *(
            HeatMap(f"Output kernel of {name}", list(kernel), list(kernel), kernel.to_numpy().tolist())
            for name, kernel in list(found.output_kernels.items())[:_MAX_OUTPUT_KERNELS]
        ),
        *([_edge_table("Edges that either test selects", either, _EDGES_IN_REPORT)] if len(either) else []),
        Table(
            "Held-out squared error, standardised",
            [c.replace("_", " ") for c in nodes],
            nodes.to_numpy().tolist(),
        ),
        Table(
            "Choices",
            ["setting", "value"],
            [[k.replace("_", " "), _text(v)] for k, v in found.choices.items()],
        ),
    ]
    summary = _edge_table(
        "Edges", edges.sort_values("selected", ascending=False, kind="stable"), _EDGES_SHOWN
    )
    title = f"Granger graph of {Path(path).name}"
    return Result(title, _metrics(found), summary, blocks, [_verdict(found), *found.notes])


def _verdict(found: GrangerResult) -> str:
    if not found.tested:
        return "The series are too short for a valid test, so the edges are only ranked."
    return (
        f"{found.edges['selected'].sum()} of {len(found.edges)} edges are selected at a false discovery "
        f"rate of {found.choices['fdr']:g}, with lags up to {found.choices['lags']}. The linear test selects "
        f"{found.linear_edges['selected'].sum()}."
    )


def _metrics(found: GrangerResult) -> dict[str, float]:
    numbers = {key: value + 0 for key, value in found.choices.items() if isinstance(value, int | float)}
    errors = found.nodes[["error", "own_past_error", "linear_error", "gain"]].mean()
    return {
        "graph/nodes": len(found.nodes),
        "graph/tested": int(found.tested),
        "graph/selected": int(found.edges["selected"].sum()),
        "graph/linear_selected": int(found.linear_edges["selected"].sum()),
        "graph/joint_nodes": int((found.nodes["form"] == "joint").sum()),
        **{f"validation/{name}": float(value) for name, value in errors.items()},
        **{f"choices/{name}": value for name, value in numbers.items()},
    }


def _edge_table(title: str, edges: pd.DataFrame, most: int) -> Table:
    shown = edges.head(most)[["cause", "effect", "score", "q_value", "linear q", "selected"]]
    shown = shown.assign(selected=shown["selected"].map({True: "yes", False: "no"}))
    cells = shown.astype(object).where(shown.notna(), None).to_numpy().tolist()
    title += f": the first {most} of {len(edges)}" if len(edges) > most else ""
    return Table(title, ["cause", "effect", "score", "q", "linear q", "selected"], cells)


def _heat_map(title: str, edges: pd.DataFrame, names: list[str]) -> HeatMap:
    scores = edges.pivot(index="cause", columns="effect", values="score").loc[names, names]
    return HeatMap(title, names, names, scores.to_numpy().tolist(), row_title="cause", column_title="effect")


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {each:.4g}" for key, each in value.items()) or "none"
    return str(value).lower()
