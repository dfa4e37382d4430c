"""What the nodes' innovations share within one step: links, near copies, and a further control for edges."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.granger._design import Design, pad_positions
from kernwerk_plugins.granger._regression import (
    Regression,
    blend,
    heavy_tails,
    robust_share,
    two_sided_p_value,
)

# A rule of thumb: the residual degrees of freedom that the same-step test needs.
_MIN_SAME_STEP_DEGREES = 10
# It keeps a covariance invertible where groups overlap.
_RIDGE = 1e-6
# The correlation of two sensors' innovations, if each has noise of 0.4 times their common part.
_TWIN_CORRELATION = 0.85
# The chance that an output is tied to another although their innovations are unrelated.
_TIE_LEVEL = 0.05


def same_step_scores(design: Design, residuals: Tensor) -> Tensor:
    """(nodes, nodes) on the CPU: the size of the partial correlation, of residuals from all ranks.

    The correlations are shrunk by the share of the rows that their number uses up.
    """
    residuals = _normalise(design, residuals)
    rows, outputs = residuals.shape
    partial = _partial_correlations(design, residuals, outputs / (rows + outputs))[0]
    return _by_pair(design, partial.square()).sqrt().cpu()


class SameStepTests(NamedTuple):
    """Each is (nodes, nodes) on the CPU, and NaN where the rows are too few."""

    #: Given the other nodes' present, and without it.
    p_values: Tensor
    plain_p_values: Tensor
    #: The smaller of the two correlations, and the second alone.
    strengths: Tensor
    plain_strengths: Tensor


def same_step_tests(regression: Regression) -> SameStepTests:
    """By the test of the edges, on the residuals' partial correlations."""
    from scipy.special import fdtrc

    design = regression.design
    residuals = _normalise(design, design.gather(regression.residuals))
    rows, outputs = residuals.shape
    spare = design.ranks.first(regression.degrees.item()) - outputs + 1
    if not regression.is_complete or spare < _MIN_SAME_STEP_DEGREES:
        return SameStepTests(*torch.full((4, design.nodes, design.nodes), torch.nan, dtype=torch.float64))
    r, u = _partial_correlations(design, residuals, _RIDGE)
    r = r.clamp(-1 + 1e-9, 1 - 1e-9)
    # Given the rest, a is uₐ + r·uᵦ and b is uᵦ + r·uₐ, up to scale. So the sums are moments of u.
    m22, m31, m40 = u.square().T @ u.square(), u.pow(3).T @ u, u.pow(4).sum(0)[:, None]
    both = m22 + r * (2 * m31 + r * m40)  # Σ (uᵦ + r·uₐ)²·uₐ²
    products = r**2 * (m40 + m40.T) + 2 * r * (1 + r**2) * (m31 + m31.T) + (1 + 4 * r**2 + r**4) * m22
    rest = 1 - r.square()
    # In units of the variance that is left of one node once the other is known.
    excess = rows * (both + both.T) / (2 * rest) - 1
    error = (2 * m40.maximum(m40.T)).sqrt()
    tails = heavy_tails(u)
    share = robust_share(excess, error).maximum(tails.minimum(tails[:, None]))
    constant = spare * r.square() / rest
    robust = constant / (rows * products / rest**3).clamp_min(1)
    total = _by_pair(design, blend(constant, robust, share)).cpu()
    tested = _by_pair(design, torch.ones_like(r)).cpu()
    plain = _by_pair(design, (residuals.T @ residuals).square()).cpu().clamp_max(1 - 1e-9)
    ratios = torch.stack([total, (spare + outputs - 2) * plain / (1 - plain)]) / tested
    p_values, plain_p_values = torch.from_numpy(fdtrc(tested.numpy(), spare, ratios.numpy()))
    least = plain.minimum(_by_pair(design, r.square()).cpu())
    return SameStepTests(p_values, plain_p_values, least.sqrt(), plain.sqrt())


def _normalise(design: Design, residuals: Tensor) -> Tensor:
    """To norm 1. A constant becomes 0, and so does a combination of others, which would hide their links."""
    residuals = residuals - residuals.mean(0)
    norms = residuals.square().sum(0).sqrt()
    has_inputs = torch.tensor([*map(bool, design.series.cleaned.inputs.values())], device=norms.device)
    return residuals / norms.clamp_min(1e-4) * (has_inputs[design.effect] & (norms > 1e-4))


def _partial_correlations(design: Design, residuals: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """Between outputs; and what is left of each given the other nodes, orthonormal within a node."""
    identity = torch.eye(residuals.shape[1]).to(residuals)
    precision = torch.linalg.inv((1 - shrinkage) * residuals.T @ residuals + shrinkage * identity)
    factor = torch.linalg.cholesky(precision * (design.effect == design.effect[:, None]))
    whitened = torch.linalg.solve_triangular(factor, precision, upper=False)
    partial = -torch.linalg.solve_triangular(factor, whitened.T, upper=False)
    return partial * (design.effect != design.effect[:, None]), residuals @ whitened.T


def _by_pair(design: Design, values: Tensor) -> Tensor:
    return design.by_effect(design.by_effect(values).T)


def find_twins(regression: Regression) -> list[list[int]]:
    """Sets of single series, all candidate causes, whose innovations are nearly the same."""
    design = regression.design
    is_single = (design.effect.bincount() == 1) & design.is_candidate
    nodes = is_single.nonzero()[:, 0].cpu().numpy()
    residuals = _normalise(design, design.gather(regression.residuals))[:, is_single[design.effect]]
    distances = (
        (1 - (residuals.T @ residuals).abs()).clamp_min(0).cpu().numpy()[np.triu_indices(len(nodes), 1)]
    )
    if not design.ranks.first(bool((distances <= 1 - _TWIN_CORRELATION).any())):
        return []
    from scipy.cluster.hierarchy import fcluster, linkage

    labels = design.ranks.first(fcluster(linkage(distances, "complete"), 1 - _TWIN_CORRELATION, "distance"))
    return sorted(nodes[labels == label].tolist() for label in np.flatnonzero(np.bincount(labels) > 1))


class Present:
    """Controls for the other nodes' present, through the precision matrix of all residuals.

    A mediator that acts within the step is then controlled for, and so is a hidden driver, as far as the
    other nodes show it.
    """

    def __init__(self, regression: Regression) -> None:
        from scipy.sparse.csgraph import connected_components

        design = self._design = regression.design
        residuals = _normalise(design, design.gather(regression.residuals))
        correlations = residuals.T @ residuals
        # Chance correlations would only add noise, so they count only among outputs that clear ones tie.
        is_tied = two_sided_p_value(correlations.square() * regression.degrees) <= _TIE_LEVEL / len(
            correlations
        )
        labels = design.ranks.first(connected_components(is_tied.cpu().numpy())[1])
        correlations *= torch.from_numpy(labels == labels[:, None]).to(correlations.device)
        correlations.diagonal().fill_(1 + _RIDGE)
        self._precision = torch.linalg.inv(correlations)
        self._targets = design.gather(regression.targets())

    def direct_shares(self, basis: Tensor, left_out: Tensor) -> Tensor:
        """(causes, this rank's effects): the coefficients with that control, projected on those without.

        `basis` is (causes, rows, k), of what each adds to the others. `left_out` is (causes, nodes): the
        cause itself and its twins, whose present is no control.
        """
        design, precision, own = self._design, self._precision, self._design.own_outputs
        scores = basis.mT @ self._targets
        # A Schur complement takes the nodes that are left out from the precision matrix.
        outputs, is_real = pad_positions((design.effect == left_out[..., None]).any(1))
        rows = precision[outputs] * is_real[..., None]
        block = rows.gather(2, outputs[:, None].expand(-1, outputs.shape[1], -1)) * is_real[:, None]
        weights = torch.linalg.solve(block + (~is_real).diag_embed(), rows[..., own])
        diagonal = (precision.diagonal()[own] - (rows[..., own] * weights).sum(1)).clamp_min(1e-9)
        controlled = (scores @ precision[:, own] - scores @ rows.mT @ weights) / diagonal[:, None]
        # Each tested feature adds about 1 to both sums by chance.
        scores, chance = scores[..., own], basis.square().sum((1, 2))[:, None]
        kept, whole = (
            design.local.by_effect((scores * each).sum(1) - chance) for each in (controlled, scores)
        )
        return torch.where(whole > 1e-6, kept / whole, 1).clamp(0, 1)
