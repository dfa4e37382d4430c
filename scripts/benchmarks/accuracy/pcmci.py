"""tigramite's PCMCI+ with partial correlation, as a peer on known graphs."""

from typing import Any

import numpy as np
from scipy.special import stdtr

# Without these, it tries all subsets of a node's neighbours, which does not end on the denser graphs.
LIMITS = {"max_conds_dim": 3, "contemp_collider_rule": "none"}

Lagged = list[tuple[int, int]]


def pcmci_plus(trials: np.ndarray, lags: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Scores and edges from its lagged links alone, and with its oriented links within a step too."""
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    steps, nodes = trials.shape[1:]
    rows = np.concatenate([trials[:, 2 * lags - lag : steps - lag] for lag in range(2 * lags + 1)], 2)
    rows = rows.reshape(-1, rows.shape[2])
    moments = np.corrcoef(rows.T)

    def from_moments(
        X: Lagged, Y: Lagged, Z: Lagged, alpha_or_thres: Any = None, **_: Any
    ) -> tuple[Any, ...]:
        """ParCorr's own result, without its two regressions for each test, which would take hours."""
        places = [node - lag * nodes for node, lag in dict.fromkeys([*X, *Y, *Z])]
        own = moments[places][:, places]
        rest = own[:2, :2] - own[:2, 2:] @ np.linalg.solve(own[2:, 2:], own[2:, :2])
        value, degrees = rest[0, 1] / np.sqrt(rest[0, 0] * rest[1, 1]), len(rows) - len(places)
        p_value = 2 * stdtr(degrees, -abs(value) * np.sqrt(degrees / (1 - value**2)))
        return value, p_value, alpha_or_thres is not None and p_value <= alpha_or_thres

    method = PCMCI(DataFrame(trials, analysis_mode="multiple"), ParCorr())
    test = method.cond_ind_test  # Its own copy.
    probe = {"X": [(0, -1)], "Y": [(1, 0)], "Z": [(2, 0), (1, -1), (0, -lags - 1)], "alpha_or_thres": 0.01}
    np.testing.assert_allclose(from_moments(**probe), test.run_test(**probe, tau_max=lags), atol=1e-9)
    test.run_test = from_moments
    found = method.run_pcmciplus(tau_min=0, tau_max=lags, pc_alpha=0.01, **LIMITS)
    sizes, arrows = np.abs(found["val_matrix"]), found["graph"] == "-->"
    return [(sizes[:, :, 1:].max(2), arrows[:, :, 1:].any(2)), (sizes.max(2), arrows.any(2))]
