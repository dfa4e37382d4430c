"""What each edge is: its lag, sign, size and shape, and what it gains on held-out rows.

All come from least squares on the cause's features at all lags, given the other causes. A node of several
channels has the shape and the sign of their mean, each in standard deviations.
"""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.granger._design import Design, inner, pick, product, sum_of_squares
from kernwerk_plugins.granger._regression import Causes, NullFit, Regression, variance_inflation

# A shape is the mean prediction in each of this many equally full bins of the cause.
_BINS = 20
# A shape is monotone if its net change is at least this share of all its rises and falls.
_MONOTONE_SHARE = 0.6
# Between nodes of several channels, the means must carry this share of the effect to give it a sign.
_MEAN_SHARE = 0.1
# The level at which features beyond the first kernel's are used. Otherwise noise would bend a straight line.
_LEVEL = 0.01
_RIDGE = 1e-8


@dataclass
class Effects:
    """Each tensor is (causes, effects), on the CPU."""

    design: Design
    lag: Tensor
    sign: Tensor
    size: Tensor
    slope: Tensor
    #: Half the width of the slope's 95% interval.
    margin: Tensor
    gain: Tensor
    #: (causes, features, effects): the coefficients at that lag, for the effect's mean in its own units.
    coefficients: Tensor


def estimate_effects(regression: Regression) -> Effects:
    from scipy.special import stdtrit

    design, local = regression.design, regression.design.local
    width = max(sum(block.shape[1] for block in node.features) for node in design.series.nodes)
    blank = local.y.new_zeros(6 + width, *local.allowed.shape)
    found = Effects(
        design, blank[0] + 1, blank[1], blank[2], blank[3], blank[4], blank[5], blank[6:].transpose(0, 1)
    )
    rest, units = regression.rest_of(regression.columns), _Units(regression)
    for causes in regression.batches():
        _estimate_additive(regression, causes, causes.given_others(regression.columns, rest), units, found)
    _estimate_products(regression, units, found)
    found.margin *= stdtrit(max(regression.degrees.item(), 1), 0.975)
    is_edge = local.allowed & ~design.is_own
    parts = {field.name: getattr(found, field.name) for field in fields(found)[1:]}
    return Effects(
        design,
        **{
            name: design.gather(part * (is_edge if part.ndim == 2 else is_edge[:, None]) + 0.0).cpu()
            for name, part in parts.items()
        },
    )


def edge_shape(effects: Effects, cause: int, effect: int) -> tuple[np.ndarray, np.ndarray]:
    """The cause's values, and what each adds to the effect's prediction."""
    values, features = _bin_means(*_values(effects.design, cause))
    curve = features @ effects.coefficients[cause, : features.shape[1], effect]
    distinct, first = np.unique(values.numpy(), return_index=True)
    return distinct, curve.numpy()[first]


class _Units:
    """From whitened outputs back to those of the data."""

    def __init__(self, regression: Regression) -> None:
        design, self._colouring = regression.design, regression.colouring
        nodes, self._local = range(len(design.allowed))[design.share], design.local
        empty = [torch.empty(0, dtype=torch.float64)]
        self._channels = torch.tensor([len(design.series.nodes[i].basis) for i in nodes]).to(design.y)
        self._scales = torch.tensor([_unit(design, i)[1] for i in nodes], dtype=torch.float64).to(design.y)
        self._means = torch.cat(empty + [design.series.nodes[i].basis.mean(0) for i in nodes]).to(design.y)
        residuals = self.mean(self.unwhiten(regression.residuals))[:, self._local.effect]
        #: (rows, outputs): the squared residuals of the mean of each output's node.
        self.noise = residuals.square() * variance_inflation(regression.leverage)

    def unwhiten(self, values: Tensor) -> Tensor:
        """Outputs are the last dimension."""
        is_diagonal = len(self._colouring) == self._local.nodes
        return values * self._colouring.diagonal() if is_diagonal else values @ self._colouring

    def mean(self, values: Tensor) -> Tensor:
        return self._local.by_effect(values * self._means) * self._scales

    def root_mean(self, squares: Tensor) -> Tensor:
        return (self._local.by_effect(squares).clamp_min(0) / self._channels).sqrt() * self._scales


def _unit(design: Design, node: int) -> tuple[float, float]:
    """The mean and the scale of a single series. Several channels stay standardised."""
    cleaned = design.series.cleaned
    channels = [*cleaned.panel.nodes.values()][node]
    return (cleaned.means[channels[0]], cleaned.scales[channels[0]]) if len(channels) == 1 else (0.0, 1.0)


def _values(design: Design, node: int) -> tuple[Tensor, Tensor]:
    """A node's values in its units, and its features, on the CPU."""
    own, rows = design.series.nodes[node], design.rows.cpu() - 1
    mean, scale = _unit(design, node)
    values, features = (own.values * own.basis.mean(0)).sum(1), torch.cat(own.features, 1)
    return mean + scale * values.index_select(0, rows), features.index_select(0, rows)


def _bin_means(values: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The means of `_values` in each bin. Equal values share one, so the last is repeated as needed."""
    _, places, ties = np.unique(values.numpy(), return_inverse=True, return_counts=True)
    bins = (2 * ties.cumsum() - ties) * _BINS // (2 * len(values))
    bins = np.cumsum(np.diff(bins, prepend=bins[0]) > 0)[places]
    sums = np.array([np.bincount(bins, column) for column in (values.numpy(), *features.numpy().T)])
    means = torch.from_numpy((sums / np.bincount(bins))[:, np.arange(_BINS).clip(max=sums.shape[1] - 1)])
    return means[0], means[1:].T


def _estimate_additive(
    regression: Regression, causes: Causes, columns: Tensor, units: _Units, found: Effects
) -> None:
    design, local, lags = regression.design, regression.design.local, len(regression.design.lags)
    # Fit the first kernel's features and all features, and keep the second fit where it is clearly better.
    first, width = regression.is_first[causes.columns[0]], columns.shape[2]
    masks = torch.stack([first, torch.ones_like(first)]).double()
    norms, raw = regression.norms[causes.columns], pick(regression.columns, causes.columns)
    of_nodes = [_values(design, i) for i in causes.nodes.tolist()]
    values, features = (torch.stack(each).to(raw) for each in zip(*of_nodes, strict=True))
    values = (values - values.mean(1, keepdim=True))[:, None]
    # (causes, 1, features): each feature's slope in the cause's values.
    slopes = values @ features / values.square().sum(2, keepdim=True).clamp_min(1e-300)
    at_each_lag = (slopes / norms.unflatten(1, (lags, -1))).flatten(1)
    parts = columns.new_empty(len(columns), 2, 3 + 2 * lags + width, len(local.effect))
    for fit in regression.null_fits(causes):
        own = fit.residualise(columns)
        variances = _slope_variances(own, at_each_lag, masks, units.noise[:, fit.outputs], lags)
        parts[..., fit.outputs] = fit.by_output(
            torch.cat([_fit_subsets(own, fit, masks, design), variances], 3)
        )
    explained, reduction, total = local.by_effect(parts[:, :, :3]).unbind(2)
    is_curved = _is_significant(explained[:, 1] - explained[:, 0], (~first).sum() * local.effect.bincount())
    chosen = torch.where(is_curved[:, None, local.effect], parts[:, 1], parts[:, 0])
    lag = local.by_effect(chosen[:, 3 : 3 + lags]).argmax(1)

    # The size, over all lags.
    weights = units.unwhiten(chosen[:, 3 + lags : -lags])
    size = units.root_mean((weights * (raw.mT @ raw @ weights)).sum(1) / raw.shape[1])

    # The slope and the sign, at the edge's lag.
    at_lag = lag[:, None, None, local.effect].expand(-1, 1, width // lags, -1)
    weights = (weights / norms[..., None]).unflatten(1, (lags, -1)).gather(1, at_lag)[:, 0]
    coefficients = units.mean(weights)
    slope = (slopes @ coefficients)[:, 0]
    variances = local.by_effect(chosen[:, -lags:]) / local.effect.bincount(minlength=local.nodes)
    found.margin[causes.nodes] = variances.gather(1, lag[:, None])[:, 0].sqrt()
    curves = torch.stack([_bin_means(*each)[1] for each in of_nodes]).to(raw) @ coefficients
    net = curves[:, -1] - curves[:, 0]
    whole = units.root_mean((weights * (features.mT @ features @ weights)).sum(1) / raw.shape[1])
    is_monotone = net.abs() > _MONOTONE_SHARE * curves.diff(dim=1).abs().sum(1)
    is_monotone &= (curves - curves.mean(1, keepdim=True)).square().mean(1) > _MEAN_SHARE * whole.square()

    gain = (reduction.amax(1) / total[:, 0].clamp_min(0.1 * raw.shape[1])).clamp_min(-1)
    found.lag[causes.nodes] = gain.new_tensor(design.lags)[lag]
    found.sign[causes.nodes] = net.sign() * is_monotone
    found.size[causes.nodes], found.slope[causes.nodes], found.gain[causes.nodes] = size, slope, gain
    found.coefficients[causes.nodes, : width // lags] = coefficients


def _slope_variances(columns: Tensor, slopes: Tensor, masks: Tensor, noise: Tensor, lags: int) -> Tensor:
    """(causes, sets, masks, lags, outputs): the larger of the robust variance and the constant one.

    `slopes` turns the columns' coefficients into a slope, and `noise` is (rows, outputs), squared.
    """
    inverse = _inverse((columns.mT @ columns)[:, :, None] * masks[:, None] * masks[..., None])
    of_lag = torch.eye(lags).to(slopes).repeat_interleave(slopes.shape[1] // lags, 0)
    weights = inverse @ ((slopes[:, None] * masks)[:, None, :, :, None] * of_lag)
    # What each row's value adds to each slope, squared.
    squares = product(columns, weights.movedim(2, 3).flatten(3)).square_()
    noise = noise[None] if columns.shape[1] == 1 else noise.T[:, :, None]
    variances = inner(squares, noise).maximum(squares.sum(2)[..., None] * noise.mean(1, keepdim=True))
    return variances.unflatten(2, (len(masks), lags))


def _is_significant(squares: Tensor, degrees: Tensor) -> Tensor:
    """For whitened residuals."""
    return torch.special.gammaincc(degrees.clamp_min(1).double() / 2, squares.clamp_min(0) / 2) < _LEVEL


def _fit_subsets(columns: Tensor, fit: NullFit, masks: Tensor, design: Design) -> Tensor:
    """(causes, sets, masks, k, outputs), for the regression on each subset of the columns.

    Along k: the squares that are explained, those that are removed from held-out rows, those that there were,
    the evidence for each lag, and the coefficients.
    """
    grams, crosses = _by_fold(columns, fit.residuals, design)
    grams, crosses = (
        grams[..., None, :, :] * masks[:, None] * masks[..., None],
        crosses[..., None, :, :] * masks[..., None],
    )
    gram, cross = grams.sum(0), crosses.sum(0)
    inverse = _inverse(gram)
    weights = inverse @ cross
    # A lag counts by what it explains alone, and by what it adds to the others. The first is steadier for a
    # slow cause, and the second sees a cause that acts by its change.
    evidence = _by_lag(gram, cross, len(design.lags)) + _by_lag(inverse, weights, len(design.lags))
    explained = (weights * cross).sum(-2)
    total = sum_of_squares(fit.residuals)[:, :, None].expand_as(explained)
    return torch.cat([torch.stack([explained, _reduction(grams, crosses), total], -2), evidence, weights], -2)


def _by_fold(columns: Tensor, residuals: Tensor, design: Design) -> tuple[Tensor, Tensor]:
    sizes = design.fold_sizes
    parts = [*zip(columns.split(sizes, -2), residuals.split(sizes, -2), strict=True)]
    return torch.stack([x.mT @ x for x, _ in parts]), torch.stack([inner(x, y) for x, y in parts])


def _reduction(grams: Tensor, crosses: Tensor) -> Tensor:
    """Of the squared residuals of each fold, by a fit on the other folds."""
    weights = _inverse(grams.sum(0) - grams) @ (crosses.sum(0) - crosses)
    return (weights * (2 * crosses - grams @ weights)).sum((0, -2))


def _inverse(gram: Tensor) -> Tensor:
    return torch.linalg.inv_ex(gram + _RIDGE * torch.eye(gram.shape[-1], device=gram.device)).inverse


def _by_lag(matrix: Tensor, vectors: Tensor, lags: int) -> Tensor:
    """vᵀM⁻¹v within each lag's block."""
    blocks = matrix.unflatten(-1, (lags, -1)).unflatten(-3, (lags, -1)).diagonal(0, -4, -2).movedim(-1, -3)
    vectors = vectors.unflatten(-2, (lags, -1))
    return (vectors * (_inverse(blocks) @ vectors)).sum(-2)


def _estimate_products(regression: Regression, units: _Units, found: Effects) -> None:
    """A cause that mainly acts together with another has no sign, and its lag is that of the product."""
    design, products = regression.design, regression.products
    for pairs in regression.product_pairs():
        edge, is_mixed = (pairs.cause, pairs.effect), products.is_mixed[pairs.effect]
        columns = pairs.columns * is_mixed[:, None]
        grams, crosses = _by_fold(columns, pairs.residuals, design)
        gain = _reduction(grams, crosses).sum(1) / pairs.residuals.square().sum((1, 2)).clamp_min(1e-9)
        gain, before = gain.clamp_min(0) * is_mixed.any(1), found.gain[edge]
        weights = _inverse(grams.sum(0)) @ crosses.sum(0)
        term = (weights * crosses.sum(0)).sum(2).argmax(1)
        is_factor = products.owners[pairs.effect, term] == pairs.cause[:, None]
        lag = products.lags[pairs.effect, term].gather(1, is_factor.long().argmax(1, keepdim=True))[:, 0]
        # The size of the products themselves, and not of what the additive model has left of them.
        root = torch.linalg.qr(products.columns[pairs.effect] * is_mixed[:, None], mode="r").R @ weights
        spread = root.new_zeros(*root.shape[:2], len(design.local.effect))
        spread.scatter_add_(2, pairs.outputs[:, None].expand_as(root), root * pairs.is_output[:, None])
        size = units.root_mean(units.unwhiten(spread).square().sum(1) / len(design.rows))
        size, leads = size.gather(1, pairs.effect[:, None])[:, 0], gain > before.clamp_min(0)
        found.lag[edge] = torch.where(leads, lag, found.lag[edge])
        found.sign[edge] *= ~leads
        found.size[edge] = found.size[edge].hypot(size)
        found.gain[edge] = torch.where(gain > 0, 1 - (1 - gain) * (1 - before.clamp_min(0)), before)
