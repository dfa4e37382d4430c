"""`GrangerResult`, its files and its report."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk import Result, write_csv
from kernwerk.report import Bars, Block, Graph, HeatMap, Lines, Note, Rounded, Table, to_html, to_svg
from kernwerk_plugins.granger._messages import format_count

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd


_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

_EDGES_SHOWN, _EDGES_IN_REPORT, _MAX_BARS, _MAX_OUTPUT_KERNELS, _MAX_SHAPES = 10, 200, 30, 4, 24
# The columns that are shares or in units of the noise, and the q-values.
_FORMS = {
    **dict.fromkeys(["gain", "stability"], "z.1%"),
    "score": "z.2f",
    **dict.fromkeys(["q_value", "linear q"], ".2g"),
}
_COLUMNS = (
    "The lag is the delay in time steps. The sign says whether the effect rises (+) or falls (−) with the "
    "cause, or does neither throughout (±). The gain is the share of the effect's held-out error that the "
    "cause removes, and the score ranks the edges. q is the p-value corrected for the number of pairs, and "
    "linear q is that of a linear test. A doubtful edge is significant, but may have another explanation."
)
_STATISTICS = (
    "The size is the standard deviation of what the cause adds to the prediction, and the slope is the "
    "effect's mean change for one unit of the cause. F is from the best of up to three tests: linear, "
    "non-linear, and of interactions. q allows for that choice."
)
_CAVEAT = (
    "A selected edge means that the cause's past helps to predict the effect, given the past of all other "
    "nodes, and by more than an indirect path through them could explain. It does not prove that changing "
    "the cause would change the effect: an unmeasured driver of just these two makes an edge too."
)


@dataclass(frozen=True, eq=False)
class GrangerResult:
    """The result of `granger`.

    Attributes:
        edges: A row for each ordered pair of nodes, best score first, with the columns cause, effect, score,
            p_value, q_value, selected, significant, lag, sign, combined_score, size, slope, slope_low,
            slope_high, gain, statistic, df, df_residual and explained_by; and stability, if it was asked
            for. A significant cause helps to predict. A selected one does so by more than a leak could.
        nodes: A row for each node, with the columns node, channels, form, the held-out error, own_past_error
            and linear_error, and gain, which is 1 − error / own_past_error.
        linear_edges: The first seven columns of `edges` and its last, from the linear model and test.
        output_kernels: For each node of several channels, its (channels, channels) output kernel.
        choices: The settings that were given or chosen, such as "lags" and "penalty".
        notes: What was done to the data.
        warnings: What may make the graph wrong.
        same_step: A row for each unordered pair, best score first, with the columns a, b, score, p_value,
            q_value, selected, significant and explained_by. It tests for a link within one step, and claims
            no direction.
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
    same_step: pd.DataFrame = field(
        default_factory=lambda: _empty("a b score p_value q_value selected significant")
    )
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
        for edge in shown_edges(self.edges).drop(columns="explained_by").dropna(axis=1).to_dict("records"):
            graph.add_edge(edge.pop("cause"), edge.pop("effect"), **edge)
        return graph

    def save(self, folder: str | Path) -> None:
        """Write edges.csv, same_step.csv, shapes.csv, nodes.csv, graph.svg, graph.graphml and report.html.

        Args:
            folder: Where to write them. It is created if needed, and such files in it are replaced.
        """
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        write_files(self, folder)
        report = make_report(self, "Granger graph")
        page = to_html(
            report.title, [*map(Note, report.notes), report.summary, *report.blocks], self.warnings
        )
        (folder / "report.html").write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        selected, significant = self.edges[["selected", "significant"]].sum()
        found = (
            f"{selected} edges selected of {significant} significant"
            if self.tested
            else "ranked but not tested"
        )
        return "\n".join([f"GrangerResult: {len(self.nodes)} nodes, {found}", *self.notes, *self.warnings])


def write_files(result: GrangerResult, folder: Path) -> None:
    """All but the report, which a run writes itself."""
    import networkx as nx

    for name in ("edges", "same_step", "shapes", "nodes"):
        write_csv(getattr(result, name), folder / f"{name}.csv")
    graph = result.to_networkx()
    nx.write_graphml(nx.relabel_nodes(graph, _xml_names(list(graph))), folder / "graph.graphml")
    (folder / "graph.svg").write_text(to_svg(_graph_block(result)), encoding="utf-8")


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


def _graph_block(result: GrangerResult) -> Graph:
    edges, links = shown_edges(result.edges), result.same_step.query("selected == True")
    return Graph(
        ("Selected edges" + (" and same-step links" if len(links) else ""))
        if result.tested
        else "The best-ranked cause of each node, not tested",
        list(result.nodes["node"]),
        [*edges[["cause", "effect", "score"]].itertuples(index=False, name=None)],
        signs=list(edges.get("sign", ())),
        lags=list(edges.get("lag", ())),
        links=[*links[["a", "b", "score"]].itertuples(index=False, name=None)],
    )


def make_report(found: GrangerResult, title: str) -> Result:
    """The metrics, the printed summary and the report page."""
    linear = found.linear_edges.rename(columns={"q_value": "linear q"})
    edges = found.edges.merge(linear[["cause", "effect", "linear q"]], how="left")
    nodes, names = found.nodes, list(found.nodes["node"])
    gains = nodes.nlargest(_MAX_BARS, "gain")
    which = f", for the best {_MAX_BARS}" if len(nodes) > _MAX_BARS else ""

    blocks: list[Block] = [Note(_COLUMNS), _graph_block(found), Note(_CAVEAT)]
    blocks += _edge_tables(edges, found.same_step, found.choices["fdr"])
    blocks += _shapes(found)
    heading = f"Held-out gain of each node over its own past{which}"
    blocks.append(Bars(heading, "share of error removed", dict(gains[["node", "gain"]].values)))
    blocks.append(_heat_map("Scores", found.edges, names))
    blocks.append(_heat_map("Scores of the linear model", found.linear_edges, names))
    for name, kernel in list(found.output_kernels.items())[:_MAX_OUTPUT_KERNELS]:
        blocks.append(
            HeatMap(f"Output kernel of {name}", list(kernel), list(kernel), kernel.to_numpy().tolist())
        )
    blocks.append(_table("Held-out squared error, standardised", nodes, list(nodes), len(nodes)))
    choices: list[Any] = [
        [key.replace("_", " "), _format_choice(value)] for key, value in found.choices.items()
    ]
    blocks.append(Table("Choices", ["setting", "value"], choices))

    first = edges.sort_values(["selected", "significant"], ascending=False, kind="stable")
    columns = [
        "cause",
        "effect",
        "lag",
        "sign",
        "gain",
        "stability",
        "score",
        "q_value",
        "linear q",
        "selected",
    ]
    # The tables below give the reasons, which would not fit a terminal.
    first["selected"] = (
        first["selected"].astype(object).where(first["selected"] | ~first["significant"], "doubtful")
    )
    summary = _table("Edges", first, columns, _EDGES_SHOWN)
    return Result(title, _metrics(found), summary, blocks, [*_verdict(found), *found.notes])


def _verdict(found: GrangerResult) -> list[str]:
    if not found.tested:
        return ["The series are too short for a valid test, so the edges are only ranked."]
    edges, links = found.edges, found.same_step
    lines = [
        f"{edges['selected'].sum()} of {len(edges)} edges are selected at a false discovery rate of "
        f"{found.choices['fdr']:g}, with lags up to {found.choices['lags']}. "
        f"A linear test selects {found.linear_edges['selected'].sum()}."
    ]
    if others := (edges["significant"] & ~edges["selected"]).sum():
        lines.append(
            f"Significant but not selected: {format_count(others, 'edge')} that an indirect path, a hidden "
            "driver or noise could explain. See explained_by in edges.csv."
        )
    if links["p_value"].isna().any():
        lines.append("Links within one time step were not tested.")
    elif linked := links["selected"].sum():
        lines.append(
            f"Linked within one time step, so without a direction: {format_count(linked, 'pair')}. See "
            "same_step.csv. Data with shorter steps may show the direction."
        )
    return lines


def _metrics(found: GrangerResult) -> dict[str, float]:
    numbers = {key: value for key, value in found.choices.items() if isinstance(value, int | float)}
    numbers |= {key: int(value) for key, value in numbers.items() if isinstance(value, bool)}
    errors = found.nodes[["error", "own_past_error", "linear_error", "gain"]].mean()
    return {
        "graph/nodes": len(found.nodes),
        "graph/tested": int(found.tested),
        "graph/selected": int(found.edges["selected"].sum()),
        "graph/significant": int(found.edges["significant"].sum()),
        "graph/linear_selected": int(found.linear_edges["selected"].sum()),
        "graph/same_step_selected": int(found.same_step["selected"].sum()),
        "graph/joint_nodes": int((found.nodes["form"] == "joint").sum()),
        **{f"validation/{name}": float(value) for name, value in errors.items()},
        **{f"choices/{name}": value for name, value in numbers.items()},
    }


def _edge_tables(edges: pd.DataFrame, same_step: pd.DataFrame, fdr: float) -> list[Block]:
    """Those that have any rows."""
    degrees = [f"{first:.0f}, {second:.0f}" for first, second in edges[["df", "df_residual"]].values]
    slopes = [
        "{} ({} to {})".format(*(Rounded(value, (high - low) / 2) for value in (slope, low, high)))
        for slope, low, high in edges[["slope", "slope_low", "slope_high"]].values
    ]
    edges = edges.assign(**{"slope (95% interval)": slopes, "F": edges["statistic"], "df": degrees})
    edge, link = ["cause", "effect", "lag", "sign"], ["a", "b", "score", "q_value"]
    parts = {
        "Effects and tests of the selected edges": (
            edges[edges["selected"]],
            [*edge, "size", "slope (95% interval)", "gain", "stability", "F", "df", "q_value"],
        ),
        "Links within one step, which have no direction": (same_step.query("selected"), link),
        "Edges that are significant, but may have another explanation": (
            edges.query("significant and not selected"),
            [*edge, "gain", "q_value", "explained_by"],
        ),
        "Pairs that are correlated within one step, but may have another explanation": (
            same_step.query("significant and not selected"),
            [*link, "explained_by"],
        ),
        "Edges that are significant only by the linear test": (
            edges[~edges["significant"] & (edges["linear q"] <= fdr)],
            [*edge, "gain", "q_value", "linear q"],
        ),
    }
    blocks: list[Block] = [
        _table(title, *part, _EDGES_IN_REPORT) for title, part in parts.items() if len(part[0])
    ]
    if edges["selected"].any():
        blocks.insert(1, Note(_STATISTICS))
    return blocks


def _table(title: str, rows: pd.DataFrame, columns: list[str], most: int) -> Table:
    shown = rows.head(most)[[name for name in columns if name in rows]]
    words: dict[str, dict[Any, str]] = {
        "sign": {1: "+", -1: "−", 0: "±"},
        "selected": {True: "yes", False: "no", "doubtful": "doubtful"},
    }
    shown = shown.assign(**{name: shown[name].map(each) for name, each in words.items() if name in shown})

    def cell(value: Any, name: str) -> str | float | None:
        if not isinstance(value, float):
            return value
        return None if math.isnan(value) else Rounded(value, form=_FORMS.get(name))

    cells = [[cell(value, name) for name, value in row.items()] for row in shown.to_dict("records")]
    headings = [name.removesuffix("_value").replace("_", " ") for name in shown]
    title += f": the first {len(shown)} of {len(rows)}" if len(rows) > len(shown) else ""
    marked = [index for index, word in enumerate(shown.get("selected", ())) if word == "yes"]
    return Table(title, headings, cells, marked=marked)


def _shapes(found: GrangerResult) -> list[Block]:
    edges, shapes = shown_edges(found.edges), found.shapes.groupby(["cause", "effect"])
    is_group = dict(zip(found.nodes["node"], found.nodes["channels"] > 1, strict=True))
    named = {name: f"mean of {name}, standardised" if grouped else name for name, grouped in is_group.items()}
    blocks: list[Block] = []
    for cause, effect, lag in edges[["cause", "effect", "lag"]].head(_MAX_SHAPES).values:
        own, before = shapes.get_group((cause, effect)), f"{format_count(lag, 'step')} before"
        curve = {"": (own["value"].tolist(), own["contribution"].tolist())}
        blocks.append(
            Lines(
                f"Shape of {cause} → {effect}",
                f"{named[cause]}, {before}",
                f"added to {named[effect]}",
                curve,
            )
        )
    if len(edges) > _MAX_SHAPES:
        blocks.append(Note(f"shapes.csv also has the shapes of the other {len(edges) - _MAX_SHAPES} edges."))
    return blocks


def _heat_map(title: str, edges: pd.DataFrame, names: list[str]) -> HeatMap:
    scores = edges.pivot(index="cause", columns="effect", values="score").loc[names, names]
    place = {name: index for index, name in enumerate(names)}
    marked = [
        (place[cause], place[effect]) for cause, effect in edges.query("selected")[["cause", "effect"]].values
    ]
    title += ", with the selected edges framed" if marked else ""
    return HeatMap(title, names, names, scores.to_numpy().tolist(), "cause", "effect", marked)


def _format_choice(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {each:.4g}" for key, each in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(f"{each:.4g}" for each in value) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()
