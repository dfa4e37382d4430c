"""Test whether a model's residuals still depend on the past."""

import math
import warnings
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from kernwerk import KernwerkWarning
from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.hsic import cka, hsic_test
from kernwerk_plugins.kernels import RBF

# Divided among the nodes. It is strict, because a rejection costs a joint fit and may give a warning.
_RESIDUAL_LEVEL = 0.001
# So strict a level needs over three standard errors.
_SCREENING_ERRORS = 2
# Fewer rows give the test little power, and its cost grows with their square.
_MIN_TESTED_ROWS, _MAX_TESTED_ROWS = 30, 500
# Only the strongest causes and a few more lags are tested, because HSIC loses power in high dimensions.
_CAUSES, _EXTRA_LAGS = 3, 2
# The bandwidths come from every so many rows, as their median would cost more than the test.
_MEDIAN_STRIDE = 5


def dependent_effects(design: Design, residuals: Tensor, scores: Tensor, effects: Sequence[int]) -> list[int]:
    """The effects whose residuals depend on the longer past of themselves or their strongest causes.

    Under the null the residuals are independent over time, so the gamma null applies. Permutations could
    not resolve so strict a level. The tensors are on the CPU, where so small a test is quickest.
    """
    lags, nodes, effect_of = design.lags + _EXTRA_LAGS, design.series.nodes, design.effect.cpu()
    rows = design.rows.cpu().numpy()
    usable = np.flatnonzero(np.isin(rows, design.series.cleaned.panel.rows(lags)))
    if len(usable) < _MIN_TESTED_ROWS:
        return []
    usable = usable[:: math.ceil(len(usable) / _MAX_TESTED_ROWS)]
    before, residuals = torch.from_numpy(rows[usable, None] - np.arange(1, lags + 1)), residuals[usable]

    def depends(effect: int) -> bool:
        causes = {effect, *scores[:, effect].topk(min(_CAUSES, len(nodes))).indices.tolist()}
        past = torch.cat([nodes[j].values[before].flatten(1) for j in sorted(causes)], 1)
        sides = [(v / v.std(0).clamp_min(1e-6)).float() for v in (past, residuals[:, effect_of == effect])]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KernwerkWarning)  # Constant columns have had their own warning.
            # One bandwidth: a few rows dominate a narrow one, which so strict a level cannot afford.
            x_kernel, y_kernel = (RBF().fit(side[::_MEDIAN_STRIDE]) for side in sides)
            # The unbiased CKA is a correlation over the pairs of rows, and takes a fifth of the test's time.
            pairs = len(past) * (len(past) - 3) / 2
            if cka(sides[0], sides[1], x_kernel, y_kernel, "unbiased") * pairs**0.5 < _SCREENING_ERRORS:
                return False
            test = hsic_test(sides[0], sides[1], x_kernel, y_kernel, null="gamma")
        return test.p_value < _RESIDUAL_LEVEL / len(nodes)

    return list(compress(effects, design.ranks.map(depends, effects)))
