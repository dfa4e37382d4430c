"""The score that ranks the edges, from the sparse and the dense model."""

from torch import Tensor

from kernwerk_plugins.granger._scores.dense import DenseModel
from kernwerk_plugins.granger._scores.forms import SparseModel

# Times the rows, about what fitting one non-linear edge costs in held-out error. A gain is that much too low.
_FITTING_COST = 10
# In standard errors, the typical penalty: what it has taken from the size of a cause that has a weight.
_PENALTY = 2.0
_TINY = 1e-12


def edge_scores(sparse: SparseModel, dense: DenseModel, p_values: Tensor | None) -> Tensor:
    """(causes, effects) on the CPU, in units of the effect's noise.

    Sizes overstate what correlated causes add. So the sparse model's are scaled down until, for each effect,
    their squares sum to no more than it gains over the dense one on held-out rows.
    """
    rows = len(sparse.errors)
    gain = (dense.errors.mean(0) / sparse.errors.mean(0).clamp_min(_TINY) - 1).clamp_min(0)
    share = (gain + _FITTING_COST / rows) / sparse.sizes.square().sum(0).clamp_min(_TINY)
    taken = _PENALTY / rows**0.5 * sparse.nearness.square()
    if p_values is not None:
        taken *= _beyond_chance(p_values, dense.scores)
    return (sparse.sizes * share.clamp_max(1).sqrt() + taken).hypot(dense.scores)


def _beyond_chance(p_values: Tensor, scores: Tensor) -> Tensor:
    """The probability that no irrelevant cause of the effect would look as good (Šidák).

    Chance alone brings many causes near to a weight, and they would drown a dense model that is much shrunk.
    Hubs get more credit.
    """
    relevance = scores.square().mean(1, keepdim=True)
    weight = (relevance / relevance.mean().clamp_min(_TINY)).clamp_min(1)
    return (1 - p_values) ** (max(len(p_values) - 1, 1) / weight)
