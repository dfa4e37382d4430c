"""Test whether a model's residuals still depend on the past."""

import warnings
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkWarning, Scaler
from kernwerk_plugins.granger._data.design import Design, NodeFeatures
from kernwerk_plugins.granger._data.panel import Panel
from kernwerk_plugins.hsic import hsic_test
from kernwerk_plugins.kernels import RBF

# Divided among the nodes. It is strict, because a rejection costs a joint fit and may give a warning.
_LEVEL = 0.001
# Round limits: fewer rows give the test little power, and its cost grows with their square.
_MIN_ROWS, _MAX_ROWS = 30, 500
# Only the strongest causes and a few more lags are tested, because HSIC loses power in high dimensions.
_CAUSES, _EXTRA_LAGS = 3, 2


def still_dependent(
    nodes: Sequence[NodeFeatures],
    panel: Panel,
    design: Design,
    residuals: Tensor,
    scores: Tensor,
    effects: Sequence[int],
) -> list[int]:
    """The effects whose residuals depend on the longer past of themselves or their strongest causes.

    Under the null the residuals are independent over time, so the gamma null applies. Permutations could
    not resolve so strict a level.
    """
    lags = design.lags + _EXTRA_LAGS
    usable = torch.from_numpy(np.flatnonzero(np.isin(design.rows.numpy(), panel.rows(lags))))
    if len(usable) < _MIN_ROWS:
        return []
    usable = usable[:: -(-len(usable) // _MAX_ROWS)]
    rows = design.rows[usable]

    def depends(effect: int) -> bool:
        causes = {effect, *scores[:, effect].topk(min(_CAUSES, len(nodes))).indices.tolist()}
        past = torch.cat(
            [nodes[j].values[rows - lag] for j in sorted(causes) for lag in range(1, lags + 1)], 1
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernwerkWarning)  # Constant columns have had their own warning.
            own = residuals[usable][:, design.effect == effect]
            # One bandwidth: fewer rows carry a narrow one, which so strict a level cannot afford.
            x, y = (Scaler.of(each).apply(each, torch.float32) for each in (past.float(), own.float()))
            p_value = hsic_test(x, y, RBF(), RBF(), null="gamma").p_value
        return p_value < _LEVEL / len(nodes)

    return list(compress(effects, design.ranks.map(depends, effects)))
