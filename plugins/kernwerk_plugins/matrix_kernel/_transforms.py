"""Transformable kernels, K(x, z)ᵢⱼ = Lᵢⱼ·k(Tᵢx, Tⱼz).

That is a separable kernel on the stacked rows Tᵢx, of which each has only its target i. So block descent fits
it as a problem with missing targets. It is given L and any shifts, from the likelihood of a Gaussian process:
the bound on L's trace would shrink a shared function as much as the noise, and so rarely reach rank one.
Outputs that prove to be one function, in the same units and at the same level, are stacked into one target.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk import KernwerkError, Scaler
from kernwerk.report import Block, Note, Table
from kernwerk_plugins.kernels import RBF, Linear, Matern
from kernwerk_plugins.matrix_kernel._averaging import choose_shares, is_clear_gain, should_average
from kernwerk_plugins.matrix_kernel._descent import Iterate
from kernwerk_plugins.matrix_kernel._dictionary import DEFAULT_RANK, Term, is_default, make_terms, two_valued
from kernwerk_plugins.matrix_kernel._expansion import Expansion, Solution, TraceableExpansion
from kernwerk_plugins.matrix_kernel._grams import Shard
from kernwerk_plugins.matrix_kernel._learner import HeldOutResiduals, Learner
from kernwerk_plugins.matrix_kernel._problem import FitSettings, RowWeights, TrainingData
from kernwerk_plugins.matrix_kernel._selection import MAX_JUDGED_ROWS, Validation, make_validation
from kernwerk_plugins.matrix_kernel._targets import OutputKernel, Targets, prepare_targets

TransformsSetting = Sequence[Callable[..., Any]] | Literal["shift"]

#: The fits of an average with transforms, in the order of its shares.
MEMBER_NAMES = ("with transforms", "without transforms")
# How `Encoding` names the inputs that hold a date's place in a day, a week or a year.
_PHASE = re.compile(r" \((sin|cos)\)$")

# Up to so many columns each get a kernel of their own.
_MAX_COLUMN_TERMS = 50
_FEATURES_PER_BANDWIDTH, _LEAST_RANK = 10, 64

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


# The model.


class Transforms(nn.Module):
    """The maps Tᵢ from standardised rows to the kernels' inputs: the user's functions, or else x − shiftᵢ."""

    #: (outputs, columns), standardised.
    shifts: Tensor
    #: The means and the scales by which the rows were standardised, and by which the results are.
    before: Tensor
    after: Tensor
    #: (columns,). A date's phases would not move with its time, so they are left to the plain fit.
    is_phase: Tensor

    def __init__(self, given: Any, columns: Sequence[str], outputs: int) -> None:
        super().__init__()
        is_list = isinstance(given, list | tuple) and all(map(callable, given))
        if not (is_list or (isinstance(given, str) and given == "shift")):
            raise KernwerkError(f"transforms must be 'shift' or a list of functions, not {given!r}.")
        if is_list and len(given) != outputs:
            raise KernwerkError(
                f"transforms has {len(given)} functions, but there are {outputs} outputs. Give one for each."
            )
        self.functions, self.columns, self._outputs = tuple(given) if is_list else (), columns, outputs
        self._width = len(columns)
        is_phase = torch.tensor([bool(_PHASE.search(name)) for name in columns])
        self.register_buffer("is_phase", is_phase, persistent=False)
        self.register_buffer("before", _as_rows(Scaler.identity(), len(columns)))
        for name in ("shifts", "after"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def set_scaling(self, scaler: Scaler) -> None:
        self.before = _as_rows(scaler, len(self.columns)).to(self.before)

    def fit(self, x: Tensor, standardize: bool) -> None:
        """Start without shifts, or standardise the functions' results together."""
        self.shifts = x.new_zeros(self._outputs, x.shape[1], dtype=torch.float64)
        scaler = Scaler.identity()
        if self.functions:
            results = self._call(x).flatten(0, 1)
            if results.shape[1] != self._width:
                raise KernwerkError(
                    f"The transforms must give {self._width} columns, not {results.shape[1]}."
                )
            scaler = Scaler.of(results) if standardize else scaler
        self.after = _as_rows(scaler, self._width).to(x.device)

    def forward(self, x: Tensor) -> Tensor:
        """(outputs, rows, inputs of the kernels)"""
        moved = self._call(x).to(x.device) if self.functions else x * ~self.is_phase - self.shifts[:, None]
        return (moved - self.after[0]) / self.after[1]

    def name_results(self, x: Tensor) -> Sequence[str]:
        """Let the functions change the number of columns. If they keep it, the columns keep their names."""
        self._width = self._call(x).shape[2] if self.functions else x.shape[1]
        return self.columns if self._width == x.shape[1] else [f"t{j}" for j in range(self._width)]

    def raw_shifts(self) -> Tensor | None:
        """(outputs, columns), in the columns' own units."""
        return None if self.functions or not self.shifts.numel() else (self.shifts * self.before[1]).cpu()

    def report(self, outputs: Sequence[str]) -> list[Block]:
        if (shifts := self.raw_shifts()) is None:
            return []
        used = shifts.any(0).nonzero()[:, 0].tolist()
        if not used:
            return [Note("No output was found to repeat another at a shift of the inputs.")]
        rows = [[name, *own] for name, own in zip(outputs, shifts[:, used].tolist(), strict=True)]
        note = "Each output is fitted at the inputs less its shifts, so a later output has a greater shift."
        return [Note(note), Table("Shifts", ["output", *(self.columns[j] for j in used)], rows)]

    def _call(self, x: Tensor) -> Tensor:
        raw = _restore_units(x.detach().cpu(), *self.before.cpu()).numpy()
        results = [_call_function(i, function, raw) for i, function in enumerate(self.functions)]
        if len(widths := {each.shape[1] for each in results}) > 1:
            raise KernwerkError(f"The transforms give {sorted(widths)} columns. Make all give as many.")
        return torch.from_numpy(np.stack(results))


def _as_rows(scaler: Scaler, columns: int) -> Tensor:
    return torch.stack([scaler.mean.expand(columns), scaler.scale.expand(columns)])


def _restore_units(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Without the digits that standardising has spoilt, or a 0 could come back negative, and a 7 as 6.999."""
    errors = torch.finfo(x.dtype).eps * (x.abs() * scale + scale) + np.finfo(float).eps * mean.abs()
    factors = 10 ** -(4 * errors).log10().ceil()
    return ((x.double() * scale + mean) * factors).round() / factors


def _call_function(index: int, function: Callable[..., Any], raw: np.ndarray) -> np.ndarray:
    name = f"transforms[{index}]"
    try:
        with np.errstate(all="ignore"):  # The error below says more.
            result = np.asarray(function(raw.copy()), dtype=float)
    except Exception as error:
        raise KernwerkError(
            f"{name} must map a NumPy array of shape {raw.shape} to numbers, but failed with "
            f"{type(error).__name__}: {error}"
        ) from error
    if result.ndim not in (1, 2) or len(result) != len(raw) or 0 in result.shape[1:]:
        raise KernwerkError(f"{name} gave shape {result.shape} for {len(raw)} rows. Return a row for each.")
    for row, *_ in np.argwhere(~np.isfinite(result))[:1]:
        raise KernwerkError(f"{name} gave NaN or infinity for the row {raw[row]}. Define it there too.")
    return result if result.ndim == 2 else result[:, None]


class TransformedExpansion(Expansion):
    """Output i of an expansion at Tᵢx. The rest of its average is a whole fit without the transforms.

    `names` are those of the transforms' results, and the other arguments are as for `make_terms`.
    """

    #: (outputs,), or empty without an average.
    plain_shares: Tensor

    def __init__(
        self,
        transforms: Transforms,
        names: Sequence[str],
        kernels: Any,
        by: Any,
        groups: Any,
        bandwidths: Any,
    ) -> None:
        self.learns_metric = is_default(kernels, by, bandwidths) and not groups
        given = kernels, by, groups, bandwidths
        super().__init__(_terms_for_a_metric(names) if self.learns_metric else make_terms(names, *given))
        self.transforms, self.plain = transforms, Expansion(make_terms(transforms.columns, *given))
        self.register_buffer("plain_shares", torch.empty(0, dtype=torch.float64))

    def predict_terms(self, x: Tensor, terms: Sequence[int]) -> Tensor:
        return _own_outputs(lambda rows: Expansion.predict_terms(self, rows, terms), self.transforms(x))

    def predict_candidates(self, x: Tensor) -> Tensor | float:
        return self.plain(x) * self.plain_shares if self.plain_shares.numel() else 0.0

    def scopes(self, columns: int) -> list[set[int]]:
        if not self.transforms.functions:
            return super().scopes(columns)
        return [set(range(columns))] * len(self.terms)

    def traceable(self) -> nn.Module:
        if self.transforms.functions:
            raise KernwerkError(
                "Functions in model.transforms run in NumPy, and cannot be exported. Use load(run) or "
                "`kernwerk predict`, or train with model.transforms=shift."
            )
        return _TraceableShifts(self)


def _terms_for_a_metric(names: Sequence[str]) -> list[Term]:
    """The default dictionary, for inputs in their likeliest bandwidths. Stored models depend on it."""
    whole = make_terms(names, [Linear(), Matern(1.0)], "input", None, None)
    whole += make_terms(names, RBF(1.0), "input", None, [0.5, 1.0])
    return whole + (
        make_terms(names, RBF(0.7), "column", None, None) if 1 < len(names) <= _MAX_COLUMN_TERMS else []
    )


class _TraceableShifts(nn.Module):
    plain_shares: Tensor

    def __init__(self, expansion: TransformedExpansion) -> None:
        super().__init__()
        self.transforms, self.stacked = expansion.transforms, TraceableExpansion(expansion)
        self.plain = expansion.plain.traceable() if expansion.plain_shares.numel() else None
        self.register_buffer("plain_shares", expansion.plain_shares)

    def forward(self, x: Tensor) -> Tensor:
        outputs = _own_outputs(self.stacked, self.transforms(x))
        return outputs if self.plain is None else outputs + self.plain(x) * self.plain_shares


def _own_outputs(function: Callable[[Tensor], Tensor], moved: Tensor) -> Tensor:
    """(rows, outputs): each output at its own rows."""
    return torch.stack([function(rows)[:, i] for i, rows in enumerate(moved)], 1)


# The fit.


def make_learner(settings: FitSettings, data: TrainingData, shard: Shard, expansion: Expansion) -> Learner:
    """The learner that fits this expansion, whose `assign` then takes the rows `shard.x`."""
    if isinstance(expansion, TransformedExpansion):
        return TransformedLearner(settings, data, shard, expansion)
    return Learner(settings, data, shard)


class TransformedLearner(Learner):
    """The learner on the stacked rows, which become `shard.x`. Its results are told in the given rows."""

    #: Whether some outputs repeat each other, as far as is known.
    _is_shared = True

    def __init__(
        self, settings: FitSettings, data: TrainingData, shard: Shard, expansion: TransformedExpansion
    ) -> None:
        if data.labels is not None or settings.output_coordinates is not None:
            raise KernwerkError(
                "transforms are for numeric targets without output_coordinates. Leave one of them out."
            )
        if data.on_centroids:
            raise KernwerkError(
                "With transforms, a centroid could be made of one row's copies. Leave centroids out."
            )
        super().__init__(settings, data, shard)
        shard.candidates = cast(Any, [expansion])  # So all ranks get the transforms and the plain fit.
        self._given, self._expansion, self._is_known = (settings, data), expansion, ~data.y.isnan()
        #: The stacked rows for each given one, by weight. The learner's objective is a mean over the former.
        self._copies = (self._is_known * self._weights.values).sum().item() / len(data.y)

    @torch.no_grad()
    def start(self) -> None:
        (settings, data), transforms = self._given, self._expansion.transforms
        targets, given = prepare_targets(settings, data), settings._given_penalties()
        transforms.fit(data.x, data.standardize)
        plain = self._fit_plain(targets.y) if should_average(settings, data, targets.y) else None
        self._learned = self._learn_relations(targets, has_noise_levels=plain is not None)
        validation = plain.validation if plain else None
        if validation is None and (given is None or len(given) > 1):
            validation = make_validation(settings.cv, data, targets.y, False)
        folds, judged = self._stack_folds(validation) if validation else (None, None)

        self._enter_stack(targets, folds)
        super().start()
        found = self.held_out
        self._leave_stack(targets)

        self.validation = validation
        if validation and found:
            rows = validation.rows[judged]
            residuals = torch.full_like(targets.y[rows], torch.nan)
            residuals[self._is_known[rows]] = found.residuals.nansum(1)
            residuals = residuals if targets.noise is None else residuals * targets.noise
            if plain and plain.held_out:
                residuals = self._average(rows, torch.stack([residuals, plain.held_out.residuals[judged]]))
            self.held_out = HeldOutResiduals(rows, data.y[rows] - targets.y[rows] + residuals)
        self._shard.broadcast_terms()

    def _fit_plain(self, y: Tensor) -> Learner:
        (settings, data), plain = self._given, self._expansion.plain
        learner = Learner(
            settings, replace(data, terms=plain.terms, candidates=plain.candidates, y=y, is_screened=True)
        )
        learner.fit()
        plain.assign(learner.solution(), data.x)
        return learner

    def _learn_relations(self, targets: Targets, has_noise_levels: bool) -> Tensor | None:
        """Set any shifts, metric and noise. Return L, unless the settings give it or another way to it."""
        (settings, data), transforms = self._given, self._expansion.transforms
        learns_outputs = settings._learns_outputs() and settings.output_kernel == "learn"
        if transforms.functions and not (learns_outputs or self._expansion.learns_metric):
            return None
        found = find_relations(transforms(data.x), replace(data, y=targets.y), not transforms.functions)
        self._is_shared = found.is_shared
        if not transforms.functions:
            transforms.shifts = found.shifts.to(data.x.device)
        if self._expansion.learns_metric:
            transforms.after[1] *= found.bandwidths.to(data.x.device)
        if not learns_outputs:
            return None
        levels = torch.ones_like(found.noise)
        tau = settings.tau or len(levels)
        if found.is_one_function:
            levels = _common_units(data.target_scaler, len(levels)).scale
            targets.noise = levels.to(data.x.device)
            return tau / levels.square().sum().view(1, 1)
        if has_noise_levels:
            levels = found.noise / found.noise.log().mean().exp()
            targets.noise = levels.to(data.x.device)
        output_kernel = found.output_kernel / levels / levels[:, None]
        return output_kernel * tau / output_kernel.trace()

    def _stack_folds(self, validation: Validation) -> tuple[list[tuple[np.ndarray, np.ndarray]], Tensor]:
        """Folds that keep a row's copies together; and the places in `validation.rows` that they hold out."""
        numbers = self._is_known.flatten().cumsum(0).view_as(self._is_known) - 1
        sizes = [len(test) for _, test in validation.pairs]
        places = torch.arange(sum(sizes), device=numbers.device).split(sizes)
        counts = self._is_known[validation.rows].sum(1)
        step = 1  # The learner would thin more rows than this, and so split them.
        while step < max(sizes) and sum(counts[own[::step]].sum() for own in places) > MAX_JUDGED_ROWS:
            step += 1
        pairs = [
            tuple(numbers[rows][self._is_known[rows]].cpu().numpy() for rows in (train, test[::step]))
            for train, test in validation.pairs
        ]
        usable = [k for k, pair in enumerate(pairs) if all(map(len, pair))]
        if not usable:
            raise KernwerkError("No fold has targets on both sides. Give other folds in cv.")
        return [(pairs[k][0], pairs[k][1]) for k in usable], torch.cat([places[k][::step] for k in usable])

    def _enter_stack(self, targets: Targets, folds: Any) -> None:
        """Become a learner of the stacked rows, in which each given row's copies follow each other."""
        (settings, data), (rows, outputs) = self._given, self._is_known.nonzero().T
        x = self._expansion.transforms(data.x)[outputs, rows]
        y = (targets.y - self._offsets()) / (1 if targets.noise is None else targets.noise)
        if self._is_one_function:
            y = y[rows, outputs, None]
        else:
            y = y[rows].where(outputs[:, None] == torch.arange(y.shape[1], device=y.device), torch.nan)
        weights = None if data.weights is None else data.weights.to(y)[rows]
        weights = None if weights is None else weights / weights.mean()
        given = settings._given_penalties()
        settings = replace(
            settings,
            lam="auto" if given is None else [lam / self._copies for lam in given],
            cv=folds,
            output_kernel=settings.output_kernel if self._learned is None else self._learned,
            average=False,
            robust=False,
        )
        data = replace(data, x=x, y=y, weights=weights, cv_groups=None, dependence=None, is_screened=True)
        if self._expansion.learns_metric and data.rank is None and settings.route != "exact":
            cells = len((x * _FEATURES_PER_BANDWIDTH).round().unique(dim=0))
            if cells < min(len(x) / 4, DEFAULT_RANK):  # So dense rows need no more features than that.
                data = replace(data, rank=max(cells, _LEAST_RANK))
        self._shard.dispatch(_take_rows, x)
        super().__init__(settings, data, self._shard)

    def _leave_stack(self, targets: Targets) -> None:
        """The descent keeps its stacked problem. All else is again told in the given rows."""
        (self.settings, self._data), self.targets, self._stacked_lam = self._given, targets, self.lam
        given, lam = self.settings._given_penalties(), self.lam * self._copies
        self.lam = min(given or [lam], key=lambda each: abs(each - lam))
        self._stacked_path = self.path
        self.path = [(lam * self._copies, error) for lam, error in self.path]

    def _average(self, rows: Tensor, residuals: Tensor) -> Tensor:
        """Share each output between the (2, rows, outputs) residuals' fits. Return the average's."""

        def mix(shares: Tensor, residuals: Tensor) -> Tensor:
            return (residuals * shares[:, None]).where(shares[:, None] > 0, 0).sum(0)

        weighted = residuals * self._weights.roots[rows]
        weighted = weighted / weighted.square().nanmean((0, 1)).sqrt().clamp_min(1e-12)
        pooled = weighted.flatten(1)[..., None]

        def beats(first: Tensor, second: Tensor, residuals: Tensor) -> Tensor:
            gains = mix(second, residuals).square() - mix(first, residuals).square()
            return is_clear_gain(gains.nan_to_num())

        # Shares are drawn to a half, and noise hides what that costs. So the favourite stands alone unless it
        # clearly loses, and an output leaves the common shares only where its own are clearly better.
        (alone, plain), common = torch.eye(2).to(pooled).split(1, 1), choose_shares(pooled, False)
        if not self._is_shared or beats(alone, plain, pooled):
            favourite = alone if self._is_shared else plain
            common = common.where(beats(common, favourite, pooled), favourite)
        own = choose_shares(weighted, False)
        shares = self.targets.shares = own.where(beats(own, common, weighted), common)
        self._expansion.plain_shares = shares[1].clone()
        return mix(shares, residuals)

    @property
    def _is_one_function(self) -> bool:
        return self._learned is not None and len(self._learned) < self._is_known.shape[1]

    def _offsets(self) -> Tensor | float:
        """(outputs,): where a target that all outputs share has its zero."""
        data = self._given[1]
        units = _common_units(data.target_scaler, data.y.shape[1])
        return units.mean.to(data.y.device) if self._is_one_function else 0.0

    def solution(self) -> Solution:
        found, shares = super().solution(), self.targets.shares
        return found._replace(
            intercept=found.intercept + self._offsets() * (1 if shares is None else shares[0])
        )

    def output_kernel(self) -> OutputKernel:
        found, units = super().output_kernel(), self.targets.noise
        if units is None or not self._is_one_function:
            return found
        return found._replace(core=found.core * units.square().sum())  # It had the one target's trace.

    def step(self) -> Iterate:
        super().step()
        self.history[-1]["objective"] *= self._copies
        return self.iterate

    @property
    def iterate(self) -> Iterate:
        stacked = super().iterate
        return replace(stacked, objective=stacked.objective * self._copies)

    def state(self) -> dict[str, Any]:
        stacked = {"lam": self._stacked_lam, "path": self._stacked_path, "learned": self._learned}
        return super().state() | stacked

    @torch.no_grad()
    def resume(self, state: dict[str, Any]) -> None:
        """The model holds the transforms and the plain fit."""
        targets, self._learned = prepare_targets(*self._given, state["targets"]), state["learned"]
        self._enter_stack(targets, None)
        super().resume(state | {"targets": state["targets"] | {"noise": None}})  # The stack is divided by it.
        self._leave_stack(targets)


def _common_units(own: Scaler, outputs: int) -> Scaler:
    """What takes targets that were standardised one by one to a mean and a scale that all share."""
    mean, scale = own.mean.expand(outputs), own.scale.expand(outputs)
    return Scaler((mean.mean() - mean) / scale, scale.mean() / scale)


def _take_rows(shard: Shard, x: Tensor) -> None:
    shard.x = x


# The shifts and the output kernel under which the targets are likeliest.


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
    common = _common_units(Scaler(units.undo(targets.mean), units.scale * targets.scale), y.shape[1])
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
