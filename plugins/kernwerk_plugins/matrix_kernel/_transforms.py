"""Transformable kernels, K(x, z)ᵢⱼ = Lᵢⱼ·k(Tᵢx, Tⱼz).

That is a separable kernel on the stacked rows Tᵢx, of which each has only its target i. So block descent fits
it as a problem with missing targets. It is given L and any shifts, from the likelihood of a Gaussian process:
the bound on L's trace would shrink a shared function as much as the noise, and so rarely reach rank one.
Outputs that prove to be one function, in the same units and at the same level, are stacked into one target.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk import KernwerkError, Scaler
from kernwerk.report import Block, Note, Table
from kernwerk_plugins.kernels import RBF, Linear, Matern
from kernwerk_plugins.matrix_kernel._averaging import choose_shares, is_clear_gain, should_average
from kernwerk_plugins.matrix_kernel._descent import Iterate
from kernwerk_plugins.matrix_kernel._dictionary import DEFAULT_RANK, Term, is_default, make_terms
from kernwerk_plugins.matrix_kernel._expansion import Expansion, Solution, TraceableExpansion
from kernwerk_plugins.matrix_kernel._grams import Shard
from kernwerk_plugins.matrix_kernel._learner import HeldOutResiduals, Learner
from kernwerk_plugins.matrix_kernel._problem import FitSettings, TrainingData
from kernwerk_plugins.matrix_kernel._relations import common_units, find_relations
from kernwerk_plugins.matrix_kernel._selection import MAX_JUDGED_ROWS, Validation, make_validation
from kernwerk_plugins.matrix_kernel._targets import OutputKernel, Targets, prepare_targets

TransformsSetting = Sequence[Callable[..., Any]] | Literal["shift"]

# How `Encoding` names the inputs that hold a date's place in a day, a week or a year.
_PHASE = re.compile(r" \((sin|cos)\)$")

# Up to so many columns each get a kernel of their own.
_MAX_COLUMN_TERMS = 50
_FEATURES_PER_BANDWIDTH, _LEAST_RANK = 10, 64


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

    member_names = ("with transforms", "without transforms")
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
            levels = common_units(data.target_scaler, len(levels)).scale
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
        units = common_units(data.target_scaler, data.y.shape[1])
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


def _take_rows(shard: Shard, x: Tensor) -> None:
    shard.x = x
