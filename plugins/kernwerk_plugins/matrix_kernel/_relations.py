"""How transformed outputs relate: their likeliest shifts, bandwidths and output kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk import Scaler
from kernwerk_plugins.kernels import Matern
from kernwerk_plugins.matrix_kernel._dictionary import two_valued
from kernwerk_plugins.matrix_kernel._problem import RowWeights, TrainingData

# The likelihood is a sum over blocks, each of so many targets of so many outputs at most.
_BLOCK_TARGETS, _BLOCK_OUTPUTS, _BLOCKS = 256, 8, 4
# In bandwidths. Within so small a cell, a function is nearly linear.
_CELL = 0.1
# The search for an output's shift tries so many, on each of at most so many columns.
_TRIED_SHIFTS, _SEARCHED_COLUMNS = 128, 4
# It compares the output with so many of a group, in so many of the largest groups, on blocks of this size.
_REFERENCES, _SEARCH_TARGETS = 3, 160
# There it takes two outputs' functions to have one of these correlations, or with this chance its negative.
_CORRELATIONS, _NEGATIVE = (0.8, 0.98), 0.05
# The odds against an unrelated output at which it joins a group.
_LEAST_ODDS = 10.0
# A shift's prior deviation is its column's, but at most so many bandwidths.
_REACH = 6.0
# With fewer targets for each column, some columns are left out. They get a bandwidth of so many deviations.
_TARGETS_PER_COLUMN, _UNUSED_BANDWIDTH = 20, 1e3
# A column whose bandwidth is so many times the shortest says too little to be shifted.
_IRRELEVANT = 10.0
# The prior deviations of the columns' log bandwidths, and of the outputs' log noise, about their means.
_BANDWIDTH_SPREAD, _NOISE_SPREAD = 2.0, 1.0
# Of an output's variance. It keeps the covariance well conditioned.
_LEAST_NOISE = 1e-4
# A descent ends after so many steps, or one that gains less than this share. No parameter moves further.
_MAX_STEPS, _LEAST_GAIN, _LONGEST_MOVE = 40, 1e-4, 4.0
# Further shared functions are tried while some output's own has more than this share of its noise.
_FURTHER_FACTORS, _NEGLIGIBLE = 3, 0.01


class Relations(NamedTuple):
    """All on the CPU, and in the units of the given rows and targets."""

    #: (outputs, columns) and (columns,)
    shifts: Tensor
    bandwidths: Tensor
    #: (outputs, outputs), the covariance of the outputs' functions.
    output_kernel: Tensor
    #: (outputs,), standard deviations.
    noise: Tensor
    #: Whether some outputs repeat each other; and whether all differ in nothing else, in the user's units.
    is_shared: bool
    is_one_function: bool


@torch.inference_mode(False)
def find_relations(moved: Tensor, data: TrainingData, learns_shifts: bool) -> Relations:
    """Of the data's outputs at their own (outputs, rows, columns) inputs.

    It fits unrelated outputs first. It then groups those that repeat each other at some shift, and refines
    all together, with one shared function for each group and further ones while Schwarz's criterion falls.
    """
    inputs, targets = Scaler.of(moved.cpu().flatten(0, 1)), Scaler.of(data.y.cpu())
    x, y = (moved.cpu() - inputs.mean) / inputs.scale, targets.apply(data.y.cpu(), torch.float64)
    weights = RowWeights.from_given(data.weights, y).values[:, 0]
    used = _choose_columns(x, y, weights)
    pilot = _Pilot(x[..., used], y, weights)
    at, _ = _minimise(*pilot.start_unrelated())
    pilot.merge_neighbours(at)
    is_shifted = ~two_valued(x[0][:, used]) & learns_shifts
    if is_shifted.any():
        is_shifted &= at.log_scales > at.log_scales[is_shifted].max() - math.log(_IRRELEVANT)
    at, deviance, blocks = pilot.fit_related(at, is_shifted)

    units, is_shared = data.target_scaler, at.loadings.numel() > 0
    common = common_units(Scaler(units.undo(targets.mean), units.scale * targets.scale), y.shape[1])
    shifts, bandwidths = torch.zeros_like(x[:, 0]), torch.full_like(x[0, 0], _UNUSED_BANDWIDTH)
    shifts[:, used], bandwidths[used] = at.shifts, (-at.log_scales).exp()
    return Relations(
        shifts * inputs.scale,
        bandwidths * inputs.scale,
        at.output_kernel() * targets.scale * targets.scale[:, None],
        at.noise().sqrt() * targets.scale,
        is_shared,
        is_shared and _one_function_deviance(at, blocks, common) < deviance + y.shape[1],
    )


def common_units(own: Scaler, outputs: int) -> Scaler:
    """What takes targets that were standardised one by one to a mean and a scale that all share."""
    mean, scale = own.mean.expand(outputs), own.scale.expand(outputs)
    return Scaler((mean.mean() - mean) / scale, scale.mean() / scale)


def _choose_columns(x: Tensor, y: Tensor, weights: Tensor) -> list[int]:
    """All, unless their bandwidths would fit the noise. Then those that alone explain the most."""
    most, columns = max(int((~y.isnan()).sum()) // _TARGETS_PER_COLUMN, 2), list(range(x.shape[2]))
    if len(columns) > most:
        columns.sort(key=lambda j: _deviance(*_Pilot(x[..., [j]], y, weights).start_unrelated()).item())
    return sorted(columns[:most])


class _Parameters(NamedTuple):
    """Of the pilot. Its L is loadings·loadingsᵀ + diag(own²)."""

    #: (columns,), the logarithms of one over the bandwidths.
    log_scales: Tensor
    #: (outputs, columns) and (outputs, shared functions)
    shifts: Tensor
    loadings: Tensor
    #: Both (outputs,).
    own: Tensor
    log_noise: Tensor

    def output_kernel(self) -> Tensor:
        return self.loadings @ self.loadings.T + (self.own.square() + 1e-12).diag()

    def noise(self) -> Tensor:
        return self.log_noise.exp() + _LEAST_NOISE

    def reach(self) -> Tensor:
        return (_REACH / self.log_scales.detach().exp()).clamp_max(1)


class _Block(NamedTuple):
    """Some stacked rows, each with its output, its target and its weight."""

    x: Tensor
    outputs: Tensor
    y: Tensor
    weights: Tensor

    def take(self, rows: Tensor) -> _Block:
        return _Block(*(each[rows] for each in self))

    def points(self, at: _Parameters) -> Tensor:
        return (self.x - at.shifts[self.outputs]) * at.log_scales.exp()

    def covariance(self, at: _Parameters) -> Tensor:
        """Each output's intercept has the variance 1."""
        points, members = self.points(at), nn.functional.one_hot(self.outputs, len(at.own)).to(self.x)
        gram = Matern(1.0)(points, points) * (members @ at.output_kernel() @ members.T)
        return gram.addmm(members, members.T) + (at.noise()[self.outputs] / self.weights).diag()


class _Match(NamedTuple):
    """The evidence that an output repeats the group of this member, with its likeliest sign and shift."""

    log_odds: float
    member: int
    sign: int
    shift: Tensor


class _Pilot:
    """A Gaussian process with a Matérn kernel, on standardised rows and targets."""

    def __init__(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        self._outputs, self._stacks = y.shape[1], list[_Block]()
        for i, (inputs, targets) in enumerate(zip(x, y.T, strict=True)):
            whole = _Block(inputs, torch.full((len(y),), i), targets, weights).take(~targets.isnan())
            # Duplicates would pass for targets without noise.
            first = np.unique(torch.column_stack([whole.x, whole.y]).numpy(), return_index=True, axis=0)[1]
            self._stacks.append(whole.take(torch.from_numpy(first)))

    def _blocks(self, at: _Parameters, outputs: Sequence[int], targets: int = _BLOCK_TARGETS) -> list[_Block]:
        """All their targets if one block holds them. Else blocks about some centres, from dense to wide."""
        width = min(len(outputs), _BLOCK_OUTPUTS)
        size, longest = targets // width, max(len(self._stacks[i].y) for i in outputs)
        count = math.ceil(len(outputs) / width * min(_BLOCKS, 2 * longest / size - 1))
        count = max(count, math.ceil(len(outputs) / width))
        generator, blocks = torch.Generator().manual_seed(0), []
        order = cycle(outputs)
        for k, spread in enumerate(np.geomspace(longest / size, 1, count).clip(1).tolist()):
            if len(outputs) > width and k * width % len(outputs) < width:
                order = cycle(outputs[i] for i in torch.randperm(len(outputs), generator=generator).tolist())
            stacks = [self._stacks[i] for i in islice(order, width)]
            points = [stack.points(at) for stack in stacks]
            centre, parts = points[0][torch.randint(len(points[0]), (), generator=generator)], []
            for stack, own in zip(stacks, points, strict=True):
                nearest = (own - centre).norm(dim=1).argsort(stable=True)[: round(size * spread)]
                parts.append(stack.take(nearest[torch.randperm(len(nearest), generator=generator)[:size]]))
            blocks.append(_Block(*map(torch.cat, zip(*parts, strict=True))))
        return blocks

    def start_unrelated(self) -> tuple[_Parameters, list[_Block]]:
        """The likeliest of some bandwidths, since there may be an optimum for each scale; and its blocks."""
        x, ones = self._stacks[0].x, self._stacks[0].y.new_ones(self._outputs)
        zeros = x.new_zeros(self._outputs, x.shape[1])
        rows, columns = max(len(stack.y) for stack in self._stacks), x.shape[1]
        even = np.geomspace(0.5, max(rows ** (1 / columns) / 4, 2), 6) / math.sqrt(columns)
        scales = [zeros[0] + scale for scale in even]
        if columns > 1:  # One column may hold fine detail that all together would blur.
            scales += [*scales[0] / 2 + 4 * torch.eye(columns).to(x)]
        starts = [_Parameters(each.log(), zeros, zeros[:, :0], ones, math.log(0.2) * ones) for each in scales]
        blocks = self._blocks(starts[0], range(self._outputs))
        blocks = [block.take(block.outputs == i) for block in blocks for i in block.outputs.unique()]
        return min(starts, key=lambda at: _deviance(at, blocks).item()), blocks

    def merge_neighbours(self, at: _Parameters) -> None:
        """Where a block cannot hold all rows, close ones become their mean. So more rows still tell more."""
        if max(len(stack.y) for stack in self._stacks) * min(self._outputs, _BLOCK_OUTPUTS) <= _BLOCK_TARGETS:
            return
        for i, stack in enumerate(self._stacks):
            cells = np.unique((stack.points(at) / _CELL).round().numpy(), return_inverse=True, axis=0)[1]
            weighted = (
                torch.column_stack([stack.x, stack.y, torch.ones_like(stack.y)]) * stack.weights[:, None]
            )
            sums = torch.zeros_like(weighted[: cells.max() + 1])
            sums.index_add_(0, torch.from_numpy(cells.ravel()), weighted)
            means = sums / sums[:, -1:]
            self._stacks[i] = _Block(means[:, :-2], stack.outputs[: len(sums)], means[:, -2], sums[:, -1])

    def group(self, at: _Parameters, labels: Tensor, is_shifted: Tensor) -> tuple[_Parameters, Tensor]:
        """Move each output in turn to the group and the shift that fit it best. Return a start and labels.

        An output with a negative label has no group yet. The first of each group ends without a shift.
        """
        at, labels = at._replace(shifts=at.shifts.clone()), labels.clone()
        sizes = at.output_kernel().diagonal().sqrt().copysign(at.loadings.sum(1))

        def grouped(correlation: float) -> _Parameters:
            loadings = (labels[:, None] == labels.unique()) * sizes[:, None]
            return at._replace(loadings=loadings * correlation**0.5, own=sizes * (1 - correlation) ** 0.5)

        for i in range(self._outputs):
            labels[i], sizes[i], at.shifts[i] = labels.max() + 1, sizes[i].abs(), 0
            groups = [(labels == label).nonzero()[:, 0] for label in labels.unique()[:-1] if label >= 0]
            groups.sort(key=lambda members: (-len(members), int((members - i).abs().min())))
            models = [grouped(correlation) for correlation in _CORRELATIONS]
            matches = [self._match(models, i, members, is_shifted) for members in groups[:_REFERENCES]]
            best = max(matches, key=lambda match: match.log_odds, default=None)
            if best and best.log_odds > math.log(_LEAST_ODDS):
                labels[i], sizes[i], at.shifts[i] = labels[best.member], best.sign * sizes[i], best.shift
        start = grouped(max(_CORRELATIONS))
        loadings = start.loadings[:, start.loadings.count_nonzero(0) > 1]
        shifts, own = at.shifts - at.shifts[_firsts(labels)], start.own.where(loadings.any(1), sizes)
        return start._replace(shifts=shifts, loadings=loadings, own=own), labels

    def _match(
        self, models: Sequence[_Parameters], output: int, members: Tensor, is_shifted: Tensor
    ) -> _Match:
        """Compare an output with a group's nearest members, and its first, lest a chain slip a period."""
        at, distances = models[0], (members - output).abs() * (members != members[0])
        references = members[distances.argsort(stable=True)[:_REFERENCES]].tolist()
        shifts = _shifts_to_try(at, is_shifted) + at.shifts[members].mean(0)
        blocks = self._blocks(at, [output, *references], _SEARCH_TARGETS)
        odds = torch.stack([_log_odds(models, block, output, shifts) for block in blocks]).sum(0).logsumexp(0)
        odds += (odds.new_tensor([[1 - _NEGATIVE], [_NEGATIVE]]) / len(shifts) / len(models)).log()
        is_negative, place = divmod(int(odds.argmax()), len(shifts))
        return _Match(odds.logsumexp((0, 1)).item(), references[0], 1 - 2 * is_negative, shifts[place])

    def fit_related(self, at: _Parameters, is_shifted: Tensor) -> tuple[_Parameters, float, list[_Block]]:
        """Also return the deviance and its blocks.

        Outputs together show finer detail than one alone, so they are grouped again after a first fit.
        """
        labels = torch.full((self._outputs,), -1)
        for _ in range(2):
            start, labels = self.group(at, labels, is_shifted)
            is_free = (_firsts(labels) != torch.arange(self._outputs))[:, None] & is_shifted
            blocks = self._blocks(start, range(self._outputs))
            at, deviance = _minimise(start, blocks, is_free)
        price = self._outputs * math.log(sum(len(block.y) for block in blocks) / self._outputs)
        generator = torch.Generator().manual_seed(0)
        for _ in range(min(_FURTHER_FACTORS, self._outputs - 1 - at.loadings.shape[1])):
            if (at.own.square() < _NEGLIGIBLE * at.noise()).all():
                break
            further = 0.3 * at.own * torch.randn(self._outputs, generator=generator, dtype=at.own.dtype)
            wider = at._replace(loadings=torch.column_stack([at.loadings, further]))
            wider, lower = _minimise(wider, blocks, is_free)
            if lower > deviance - price:
                break
            at, deviance = wider, lower
        return at, deviance, blocks


def _firsts(labels: Tensor) -> Tensor:
    """For each output, the first of its group."""
    return (labels[:, None] == labels).long().argmax(1)


def _one_function_deviance(at: _Parameters, blocks: Sequence[_Block], units: Scaler) -> float:
    """If all outputs have one function, level and noise in these units."""
    stacks, jacobian = [], 0.0
    for block in blocks:
        mean, scale = units.mean[block.outputs], units.scale[block.outputs]
        x, y = block.x - at.shifts[block.outputs], (block.y - mean) / scale
        stacks.append(_Block(x, torch.zeros_like(block.outputs), y, block.weights))
        jacobian += 2 * scale.log().sum().item()
    size = (at.output_kernel().diagonal().sqrt() / units.scale).mean(0, keepdim=True)
    noise = (at.log_noise.exp() / units.scale.square()).mean(0, keepdim=True)
    one = _Parameters(at.log_scales, 0 * at.shifts[:1], at.loadings[:1, :0], size, noise.log())
    return _deviance(one, stacks).item() + jacobian + at.shifts.square().sum().item()


def _shifts_to_try(at: _Parameters, is_shifted: Tensor) -> Tensor:
    """(shifts, columns): evenly spread draws from the prior, on the columns that matter most."""
    order = at.log_scales.argsort(descending=True)
    columns = order[is_shifted[order]][:_SEARCHED_COLUMNS]
    tried = at.shifts.new_zeros(max(_TRIED_SHIFTS * len(columns) - 1, 1), len(order))
    if len(columns):
        draws = torch.quasirandom.SobolEngine(len(columns)).draw(len(tried) + 1, dtype=tried.dtype)
        tried[:, columns] = torch.special.ndtri(draws[1:])
    return tried * at.reach()


def _log_odds(models: Sequence[_Parameters], block: _Block, output: int, shifts: Tensor) -> Tensor:
    """(models, 2 signs, shifts): how much likelier the block's other outputs make this one, if it joins them.

    In the models it is a group of its own. They differ only in L.
    """
    own, others = block.take(block.outputs == output), block.take(block.outputs != output)
    points, found = (own.x - shifts[:, None]) * models[0].log_scales.exp(), []
    gram = Matern(1.0)(points.flatten(0, 1), others.points(models[0]))
    for at in models:
        loadings = at.loadings.sum(1)
        cross = gram * (loadings[output] * loadings[others.outputs])
        lower, alone = torch.linalg.cholesky(others.covariance(at)), own.covariance(at)
        whitened = torch.linalg.solve_triangular(lower, torch.cat([others.y[None], cross]).T, upper=False).T
        images = whitened[1:].unflatten(0, points.shape[:2])
        means = images @ whitened[0]
        joined = _normal_deviance(alone - images @ images.mT, torch.stack([own.y - means, own.y + means], 2))
        found.append((_normal_deviance(alone, own.y[:, None]) - joined).T / 2)
    return torch.stack(found)


def _normal_deviance(covariance: Tensor, residuals: Tensor) -> Tensor:
    """−2 times the log density, less a constant, of each column of (..., rows, k) residuals."""
    lower = torch.linalg.cholesky(covariance)
    squares = torch.linalg.solve_triangular(lower, residuals, upper=False).square().sum(-2)
    return squares + 2 * lower.diagonal(0, -2, -1).log().sum(-1, keepdim=True)


def _deviance(at: _Parameters, blocks: Sequence[_Block]) -> Tensor:
    """−2 times the log posterior."""
    total = ((at.log_scales - at.log_scales.mean()) / _BANDWIDTH_SPREAD).square().sum()
    total = total + ((at.log_noise - at.log_noise.mean()) / _NOISE_SPREAD).square().sum()
    total = total + at.shifts.square().sum()
    return sum((_normal_deviance(block.covariance(at), block.y[:, None])[0] for block in blocks), total)


def _minimise(
    start: _Parameters, blocks: Sequence[_Block], is_free: Tensor | bool = False
) -> tuple[_Parameters, float]:
    """The nearest optimum and its deviance."""
    from scipy.optimize import minimize  # Torch's optimisers take seconds to import.

    # A shift moves in bandwidths, and the noise in long steps, so that all curvatures are alike.
    units = 1, is_free * (-start.log_scales).exp().clamp_max(1), 1, 1, 2
    sizes = [each.numel() for each in start]

    def moved(steps: Tensor) -> _Parameters:
        parts = zip(start, units, steps.split(sizes), strict=True)
        return _Parameters(*(first + unit * step.view_as(first) for first, unit, step in parts))

    @torch.enable_grad()
    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        steps = torch.tensor(values, requires_grad=True)
        deviance = _deviance(moved(steps), blocks)
        return deviance.item(), torch.autograd.grad(deviance, steps)[0].numpy()

    zeros, bounds = np.zeros(sum(sizes)), [(-_LONGEST_MOVE, _LONGEST_MOVE)] * sum(sizes)
    options = {"maxiter": _MAX_STEPS, "ftol": _LEAST_GAIN}
    found = minimize(objective, zeros, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return moved(torch.from_numpy(found.x)), found.fun
