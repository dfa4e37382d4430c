"""The tables of a result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design, NodeFeatures
from kernwerk_plugins.granger._data.panel import Panel

if TYPE_CHECKING:
    import pandas as pd


def edge_table(names: list[str], scores: Tensor, p_values: Tensor | None, fdr: float) -> pd.DataFrame:
    import pandas as pd
    from scipy.stats import false_discovery_control

    cause, effect = np.nonzero(~np.eye(len(names), dtype=bool))
    p = np.full(len(cause), np.nan) if p_values is None else p_values.numpy()[cause, effect]
    q = p if p_values is None else false_discovery_control(p)
    columns = {
        "cause": [names[i] for i in cause],
        "effect": [names[i] for i in effect],
        "score": scores.numpy()[cause, effect],
        "p_value": p,
        "q_value": q,
        "selected": q <= fdr,
    }
    return pd.DataFrame(columns).sort_values("score", ascending=False, kind="stable", ignore_index=True)


def node_table(
    panel: Panel, nodes: Sequence[NodeFeatures], design: Design, forms: list[str], held_out: dict[str, Tensor]
) -> pd.DataFrame:
    import pandas as pd

    channels = np.array([len(node.basis) for node in nodes])
    remainder = np.array([node.remainder[design.rows].mean().item() for node in nodes])
    errors = {name: (values.mean(0).numpy() + remainder) / channels for name, values in held_out.items()}
    own = errors["own_past_error"]
    gain = np.where(own > 1e-12, 1 - errors["error"] / np.maximum(own, 1e-12), 0)
    return pd.DataFrame(
        {"node": list(panel.nodes), "channels": channels, "form": forms, **errors, "gain": gain}
    )


def output_kernels(
    panel: Panel, nodes: Sequence[NodeFeatures], design: Design, whole: Tensor
) -> dict[str, pd.DataFrame]:
    import pandas as pd

    found = {}
    for index, ((name, channels), node) in enumerate(zip(panel.nodes.items(), nodes, strict=True)):
        if len(channels) > 1:
            own, labels = design.effect == index, [panel.channels[i] for i in channels]
            found[name] = pd.DataFrame(
                (node.basis @ whole[own][:, own] @ node.basis.T).numpy(), labels, labels
            )
    return found
