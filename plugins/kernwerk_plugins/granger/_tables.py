"""The tables of a result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design, possible_edges
from kernwerk_plugins.granger._inference.effects import Effects, edge_shape
from kernwerk_plugins.granger._inference.stability import q_values

if TYPE_CHECKING:
    import pandas as pd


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

    names = np.array([*design.series.cleaned.panel.nodes], object)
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

    place = {name: index for index, name in enumerate(design.series.cleaned.panel.nodes)}
    rows = [
        (cause, effect, value, change)
        for cause, effect in edges[["cause", "effect"]].values
        for value, change in zip(*edge_shape(design, effects, place[cause], place[effect]), strict=True)
    ]
    return pd.DataFrame(rows, columns=["cause", "effect", "value", "contribution"])


def node_table(design: Design, forms: list[str], held_out: dict[str, Tensor]) -> pd.DataFrame:
    import pandas as pd

    panel, nodes, rows = design.series.cleaned.panel, design.series.nodes, design.rows.cpu()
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

    panel, nodes, found = design.series.cleaned.panel, design.series.nodes, {}
    for index, ((name, channels), node) in enumerate(zip(panel.nodes.items(), nodes, strict=True)):
        if len(channels) > 1:
            own, labels = design.effect.cpu() == index, [panel.channels[i] for i in channels]
            found[name] = pd.DataFrame(
                (node.basis @ whole[own][:, own] @ node.basis.T).numpy(), labels, labels
            )
    return found
