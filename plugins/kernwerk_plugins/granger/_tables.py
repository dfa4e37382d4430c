"""The tables of a result, from the matrices of an analysis."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from kernwerk_plugins.granger._design import Design, possible_edges
from kernwerk_plugins.granger._effects import Effects, edge_shape
from kernwerk_plugins.granger._inference import Graph, Inference
from kernwerk_plugins.granger._leaks import Verdicts
from kernwerk_plugins.granger._significance import q_values

if TYPE_CHECKING:
    import pandas as pd


def edge_table(design: Design, scores: Tensor, graph: Graph, more: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """`more` has further columns, each as (causes, effects)."""
    columns = _test_columns(scores, graph.tests.p_values, possible_edges(design), graph.edges, more)
    return _pair_table(design, ("cause", "effect"), ~np.eye(design.nodes, dtype=bool), columns)


def edge_columns(inference: Inference, combined_scores: Tensor) -> dict[str, np.ndarray]:
    """Those that the main table of edges has, and the linear one has not."""
    effects, evidence = inference.effects, inference.graph.tests.evidence
    columns = {
        "lag": effects.lag.long().numpy(),
        "sign": effects.sign.long().numpy(),
        "combined_score": combined_scores.numpy() * possible_edges(effects.design),
        "size": effects.size.numpy(),
        "slope": effects.slope.numpy(),
        "slope_low": (effects.slope - effects.margin).numpy(),
        "slope_high": (effects.slope + effects.margin).numpy(),
        "gain": effects.gain.numpy(),
        "statistic": evidence.statistics.numpy(),
        "df": evidence.degrees.numpy(),
        "df_residual": evidence.spare.round().numpy(),
    }
    return columns if inference.stability is None else columns | {"stability": inference.stability}


def same_step_table(design: Design, scores: Tensor, graph: Graph) -> pd.DataFrame:
    is_pair = np.triu(np.ones((design.nodes,) * 2, bool), 1)
    columns = _test_columns(scores, graph.same_step.p_values, is_pair, graph.links, {})
    return _pair_table(design, ("a", "b"), is_pair, columns)


def _test_columns(
    scores: Tensor, p_values: Tensor, tested: np.ndarray, verdicts: Verdicts, more: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return {
        "score": scores.numpy(),
        "p_value": p_values.numpy(),
        "q_value": q_values(p_values.numpy(), tested),
        "selected": verdicts.selected,
        "significant": verdicts.significant,
        **more,
        "explained_by": verdicts.reasons,
    }


def _pair_table(
    design: Design, ends: tuple[str, str], is_row: np.ndarray, columns: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    import pandas as pd

    names, pairs = np.array([*design.panel.nodes], object), is_row.nonzero()
    order = np.argsort(-columns["score"][pairs], kind="stable")
    pairs = tuple(own[order] for own in pairs)
    return pd.DataFrame(
        {end: names[own].tolist() for end, own in zip(ends, pairs, strict=True)}
        | {name: values[pairs] for name, values in columns.items()}
    )


def shape_table(effects: Effects, edges: pd.DataFrame) -> pd.DataFrame:
    import pandas as pd

    place = {name: index for index, name in enumerate(effects.design.panel.nodes)}
    rows = [
        (cause, effect, value, change)
        for cause, effect in edges[["cause", "effect"]].values
        for value, change in zip(*edge_shape(effects, place[cause], place[effect]), strict=True)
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
