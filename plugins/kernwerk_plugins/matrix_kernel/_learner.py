"""One fit from start to end. The estimators and the solver both drive `Learner`."""

import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from kernwerk import KernwerkError, KernwerkWarning, Ranks
from kernwerk.utils import warn
from kernwerk_plugins.kernels import Linear
from kernwerk_plugins.matrix_kernel._averaging import Average, fit_average, should_average
from kernwerk_plugins.matrix_kernel._blocks import (
    check_output_kernel,
    graph_output_kernel,
    make_penalty,
    uniform_weights,
)
from kernwerk_plugins.matrix_kernel._descent import Descent, Iterate, SolverOptions
from kernwerk_plugins.matrix_kernel._dictionary import DEFAULT_RANK, WHOLE, WHOLE_INPUT, rough_ranks
from kernwerk_plugins.matrix_kernel._expansion import Solution
from kernwerk_plugins.matrix_kernel._grams import Shard
from kernwerk_plugins.matrix_kernel._problem import (
    FitSettings,
    RowWeights,
    TrainingData,
    memory_budgets,
    require_memory_for_outputs,
)
from kernwerk_plugins.matrix_kernel._routes import AUTO_EXACT_BYTES, ExactRoute, LowRankRoute, choose_route
from kernwerk_plugins.matrix_kernel._selection import (
    PathHint,
    PenaltyChoice,
    StartingPoint,
    Validation,
    choose_penalty,
    leave_one_out_problem,
    make_validation,
)
from kernwerk_plugins.matrix_kernel._targets import OutputKernel, Targets, prepare_targets

# The closed form needs eigenvalues of outputs × outputs matrices.
_MAX_CLOSED_FORM_OUTPUTS = 2000
# On wide tables the kernel weights can overfit, so subsets of the default dictionary are cross-validated too.
# They say less about the columns, so they must win by this factor.
_SUBSET_MARGIN = 1.02
# Tall tables overfit less. To save time, only the linear subset is tried there, and only if its error on the
# first fold is within this margin.
_TALL_ROWS_PER_COLUMN, _SCREENING_MARGIN = 50, 1.1
# In simulations, further features divided the error by about this power of 1 + missed signal / noise. They
# must promise an error below the second share of the best, and go to the kernels that miss over the third.
_RECOVERED, _WORTH_REFINING, _MISSED_SHARE = 0.25, 0.75, 0.05
# Rows × the share of the variance that is explained. In simulations, about 1% of noise outputs exceeded the
# first on held-out rows. Those that exceeded the second in a fit had been given functions of their own.
_HELD_OUT_EVIDENCE, _FITTED_EVIDENCE = 6, 10
# In that evidence, no row's squared error counts for more variances than this.
_MAX_SQUARED_ERROR = 25
# Well above the share of a curve's points that pass by chance.
_SHARE_OF_A_CURVE = 0.1


class HeldOutResiduals(NamedTuple):
    """Of the whole model, in the given targets. The field names are checkpoint keys."""

    rows: Tensor
    residuals: Tensor


class Learner:
    """Fits the matrix kernel. Call `fit`; or `start` or `resume`, and then `step` until it has converged.

    With several ranks only rank 0 has a learner, and uses it within `shard.coordinate`.
    """

    targets: Targets
    route: ExactRoute | LowRankRoute
    lam: float
    _descent: Descent

    def __init__(self, settings: FitSettings, data: TrainingData, shard: Shard | None = None) -> None:
        _check_settings_suit_data(settings, data)
        self.settings, self._data = settings, data
        self._shard = shard or Shard(Ranks(), data.terms or (), data.x)
        self._weights = RowWeights.from_given(data.weights, data.y.double())
        #: Both are None where nothing is left to choose. A resumed fit has only the residuals.
        self.validation: Validation | None = None
        self.held_out: HeldOutResiduals | None = None
        #: The part of the dictionary that is fitted.
        self.part = WHOLE
        #: Each λ that was tried, with its held-out error.
        self.path: list[tuple[float, float]] = []
        #: The objective, the gaps and the seconds of descent so far, for each outer iteration.
        self.history: list[dict[str, float]] = []

    def fit(self) -> None:
        self.start()
        while not self.converged and len(self.history) < self.settings.max_iter:
            self.step()

    @torch.no_grad()
    def start(self) -> None:
        """Do all that comes before the final descent: fit the average's candidates, and choose λ."""
        settings, data, given = self.settings, self._data, self.settings._given_penalties()
        self._check_memory()
        self.targets = prepare_targets(settings, data)

        average, is_averaged = None, should_average(settings, data, self.targets.y)
        if is_averaged:
            self._require_memory(is_averaged=True)
        if is_averaged or given is None or len(given) > 1:
            self.validation = make_validation(settings.cv, data, self.targets.y, is_averaged)
            if is_averaged:
                average = fit_average(settings, data, self.targets.y, self.validation, self._allowed)
        hint = self._set_noise_levels(average)

        is_rough = hint is not None and _may_start_rough(settings, data)
        self._build_route(limits=rough_ranks(self._shard.terms, data.x) if is_rough else None)
        if self.validation is None:
            assert given is not None
            self._start_descent(given[0], self._cold_start(WHOLE))
            return
        choice, residuals = self._cross_validate(self.validation, is_averaged, hint)
        if hint and is_rough and (refined := self._terms_to_refine(choice, hint)):
            hint = hint._replace(first=hint.first / 10)
            self._build_route(limits=rough_ranks(self._shard.terms, data.x, refined))
            choice, residuals = self._cross_validate(self.validation, is_averaged, hint)
        self.held_out = self._complete_average(average, self.validation.rows, residuals)
        self._shard.broadcast_terms()
        self._start_descent(choice.lam, choice.start)

    @torch.no_grad()
    def step(self) -> Iterate:
        """One outer iteration of block descent."""
        started = time.perf_counter()
        iterate = self._descent.step()
        if self._descent.converged:
            iterate = self._descent.refine()
        seconds = time.perf_counter() - started + (self.history[-1]["seconds"] if self.history else 0)
        gaps = {f"gap/{name}": value for name, value in iterate.gaps.items()}
        self.history.append({"seconds": seconds, "objective": iterate.objective, **gaps})
        return iterate

    def chosen_settings(self) -> dict[str, Any]:
        """What the settings came to, once the fit has started."""
        is_averaged = should_average(self.settings, self._data, self.targets.y)
        return {
            "route": self.route.name,
            "ridge_step": self._descent.ridge_step,
            "average": is_averaged,
            "output_step": self._descent.options.output_step,
        }

    def _check_memory(self) -> None:
        self._allowed, self._allowed_each = self._shard.dispatch(_memory_budgets, self.settings.memory_gb)
        self._require_memory(is_averaged=False)

    def _require_memory(self, is_averaged: bool) -> None:
        y = self._data.y
        is_factored = self._fits_in_span(y) and not self._data.stores_output_kernel
        size = len(y) if is_factored else None
        require_memory_for_outputs(len(y), y.shape[1], self._allowed, size, is_averaged)

    def _fits_in_span(self, y: Tensor) -> bool:
        """A learned L lies in the span of the rows of Y, so more outputs than rows can be cut to that."""
        return self.settings._learns_outputs() and y.shape[1] > len(y) and not y.isnan().any()

    def _set_noise_levels(self, average: Average | None) -> PathHint | None:
        """Choose what each target is divided by. Return what the candidates say about λ."""
        data, targets = self._data, self.targets
        variances = self._weights.variance(targets.y)
        # Classes, and the coefficients of curves, are in one unit. A given L relates standardised targets.
        has_units = data.labels is None and targets.curves is None and data.standardize
        if has_units and self.settings.robust:
            targets.noise = torch.where(variances > 1e-20, variances, 1).sqrt()
        if average is None:
            return None
        noise = average.noise(variances)
        if has_units and self.settings._learns_outputs():
            targets.noise = noise * (variances / noise.square()).mean().clamp_min(1e-12).sqrt()
        units = 1 if targets.noise is None else targets.noise.square()
        unexplained = (noise.square().minimum(variances) / units).sum() / (variances / units).sum()
        variance = (variances / units).mean().item()
        return PathHint.of(unexplained.nan_to_num(1).item(), variance, len(targets.y))

    def _build_route(self, state: dict[str, Any] | None = None, limits: list[int] | None = None) -> None:
        """Compute the Gram matrices or the features, and settle how each block is solved."""
        settings, targets = self.settings, self.targets
        y = targets.y if targets.noise is None else targets.y / targets.noise
        y, outputs = y.to(getattr(torch, settings.dtype)), y.shape[1]
        fixed = _fixed_output_kernel(settings, outputs)
        self._span = None
        if self._fits_in_span(y):
            self._span = torch.linalg.qr(y.T).Q
            y = y @ self._span
        keeps_rows = True if self.validation and self.validation.leaves_one_out else None
        budgets = self._allowed, self._allowed_each
        self.route = choose_route(settings, self._data, y, self._shard, *budgets, state, keeps_rows, limits)
        self._options = _choose_solvers(settings, fixed is not None, outputs, y.shape[1])
        even = torch.eye(y.shape[1], dtype=torch.float64) * self._options.tau / y.shape[1]
        self._cold_output_kernel = (even if fixed is None else fixed).to(y)

    def _cross_validate(
        self, validation: Validation, is_averaged: bool, hint: PathHint | None
    ) -> tuple[PenaltyChoice, Tensor]:
        """Choose the part of the dictionary and λ. Also return the weighted held-out residuals."""
        route, given = self.route, self.settings._given_penalties()
        if validation.leaves_one_out:
            rows = self._weights.roots, validation.copies
            folds = [leave_one_out_problem(route.stack, route.targets, *rows, self._options.learn_weights)]
            order: Tensor | slice = validation.rows
        else:
            folds, order = [route.fold(*pair) for pair in validation.pairs], slice(None)
        variances = route.stack.variances(route.targets.rows, route.targets.intercept)
        max_bytes = min(self._allowed_each / 4, AUTO_EXACT_BYTES / 2)

        def validate(part: str, count: int | None = None) -> PenaltyChoice:
            weights, output_kernel = cold = self._cold_start(part)
            lam_scale = (weights @ variances * output_kernel.diagonal().mean()).item() or 1.0
            return choose_penalty(folds[:count], self._options, cold, given, lam_scale, max_bytes, hint)

        choices = {WHOLE: validate(WHOLE)}
        is_wide = len(self._data.y) < _TALL_ROWS_PER_COLUMN * self._data.x.shape[1]
        # The candidates of an average stand in for the smaller parts.
        for part in [] if is_averaged else self._smaller_parts():
            threshold = _SCREENING_MARGIN * choices[WHOLE].first_error
            if is_wide or (part != WHOLE_INPUT and validate(part, 1).error <= threshold):
                choices[part] = validate(part)
        self.part = min(
            choices, key=lambda part: choices[part].error * (1 if part == WHOLE else _SUBSET_MARGIN)
        )
        choice = choices[self.part]
        self.path = choice.path
        return choice, self._leave_span(choice.residuals[order])

    def _terms_to_refine(self, choice: PenaltyChoice, hint: PathHint) -> list[int]:
        """The rough kernels whose further features could make block descent clearly the best fit so far.

        The signal that they miss counts against the noise, which is the ridge, as in a Gaussian process.
        """
        route, terms = self.route, self._shard.terms
        assert isinstance(route, LowRankRoute)
        is_gaussian = choice.start[0].new_tensor([not isinstance(term.kernel, Linear) for term in terms])
        missed = choice.start[0] * is_gaussian * route.missed_variances() / (choice.lam * len(self._data.y))
        # The path's error is a mean over the span, if the outputs were cut to one.
        error = choice.error * len(choice.start[1]) / self.targets.y.shape[1]
        if error * (1 + missed.sum().item()) ** -_RECOVERED > _WORTH_REFINING * min(error, hint.error):
            return []
        return (missed > _MISSED_SHARE * missed.sum()).nonzero()[:, 0].tolist()

    def _complete_average(self, average: Average | None, rows: Tensor, residuals: Tensor) -> HeldOutResiduals:
        """Choose the shares of any average, given block descent's weighted residuals on the held-out rows."""
        targets = self.targets
        if targets.noise is not None:
            residuals = residuals * targets.noise
        residuals = residuals / self._weights.roots[rows]
        if average is not None:
            classifies = self._data.labels is not None
            targets.shares, residuals = average.combine(residuals, classifies, targets.curve_basis)
        return HeldOutResiduals(rows, self._data.y[rows] - targets.to_outputs(targets.y[rows] - residuals))

    def _start_descent(self, lam: float, start: StartingPoint) -> None:
        self.lam = float(lam)
        stack, tol = self.route.stack.restrict(self._kernels_in(self.part)), self.settings.tol
        self._descent = Descent(stack, self.route.targets, self._options, self.lam, tol, start)

    def _kernels_in(self, part: str) -> Tensor:
        """A mask of the kernels in this part of the dictionary, without those that are constant."""
        usable, terms = self.route.stack.scales > 0, self._data.terms
        return usable & usable.new_tensor([part in term.parts for term in terms] if terms else True)

    def _smaller_parts(self) -> list[str]:
        parts = dict.fromkeys(part for term in self._data.terms or () for part in term.parts)
        return [part for part in parts if not torch.equal(self._kernels_in(part), self._kernels_in(WHOLE))]

    def _cold_start(self, part: str) -> StartingPoint:
        kept = self._kernels_in(part).to(self._cold_output_kernel.dtype)
        return uniform_weights(self._options.penalty, kept), self._cold_output_kernel

    def _leave_span(self, v: Tensor) -> Tensor:
        return v if self._span is None else v @ self._span.T.to(v)

    @property
    def iterate(self) -> Iterate:
        assert self._descent.iterate is not None, "no step has been taken"
        return self._descent.iterate

    @property
    def converged(self) -> bool:
        return self._descent.converged

    def solution(self) -> Solution:
        """Block descent's part of the prediction."""
        coefficients, intercept, weights = self.route.solution(self.iterate)
        coefficients = self.targets.to_prediction(self._leave_span(coefficients))
        return Solution(coefficients, self.targets.to_prediction(self._leave_span(intercept)), weights)

    def output_kernel(self) -> OutputKernel:
        return self.targets.to_output_kernel(self.iterate.output_kernel, self._span)

    @torch.no_grad()
    def find_outputs_with_signal(self, predict_sample: Callable[[], Tensor]) -> Tensor:
        """(outputs,), on the CPU: whether the fit explains more of an output than it would of noise.

        Without held-out rows, it judges by the predictions for a sample of the training rows.
        """
        variances, y = self.targets.variances.cpu(), self._data.y
        if self.held_out is None:
            found = len(y) * predict_sample().cpu().var(0, correction=0) > _FITTED_EVIDENCE * variances
        else:
            rows, residuals, y = self.held_out.rows.cpu(), self.held_out.residuals.cpu(), y.cpu()
            deviations = (y[rows] - y.nanmean(0)).where(~residuals.isnan(), torch.nan)
            before = deviations.square().minimum(_MAX_SQUARED_ERROR * variances).nansum(0)
            after = residuals.square().minimum(_MAX_SQUARED_ERROR * variances).nansum(0)
            found = (~residuals.isnan()).sum(0) * (before / after).log() > _HELD_OUT_EVIDENCE
        if self.targets.curves is None:
            return found
        # A curve's points borrow their functions from their neighbours, so they stand or fall together.
        return (found.double().mean() > _SHARE_OF_A_CURVE).expand_as(found)

    def warn_unless_converged(self, category: type[Warning] = KernwerkWarning) -> None:
        if not self.converged:
            block = max(self.iterate.gaps, key=self.iterate.gaps.__getitem__)
            message = (
                f"Block descent did not converge in {len(self.history)} iterations: the gap of the "
                f"{block.replace('_', ' ')} is {self.iterate.gap:.2g}, above tol={self.settings.tol:g}. "
                "Raise max_iter or tol."
            )
            warn(message, category)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "lam": self.lam,
            "part": self.part,
            "path": self.path,
            "history": self.history,
        }
        state["descent"] = self._descent.state()
        state["targets"] = self.targets.state() | (self.held_out._asdict() if self.held_out else {})
        if isinstance(self.route, LowRankRoute):
            state["loadings"] = self.route.stack.factors @ self.iterate.coefficients
        return state

    @torch.no_grad()
    def resume(self, state: dict[str, Any]) -> None:
        """Go on from an earlier fit's `state`, with the landmarks and candidates that the model holds."""
        stored = state.get("targets", {})  # Formats 1 and 2 have none.
        self._check_memory()
        self.targets = prepare_targets(self.settings, self._data, stored)
        if stored.get("rows") is not None:
            device = self._data.y.device
            self.held_out = HeldOutResiduals(stored["rows"].to(device), stored["residuals"].to(device))
        self._build_route(state)
        self.part, self.path, self.history = state["part"], state["path"], state["history"]

        point = dict(state["descent"]["point"])
        if isinstance(self.route, LowRankRoute) and "loadings" in state:
            point["coefficients"] = self.route.restore_coefficients(point["coefficients"], state["loadings"])
        self._start_descent(state["lam"], self._cold_start(self.part))
        self._descent.restore({**state["descent"], "point": point})


def _check_settings_suit_data(settings: FitSettings, data: TrainingData) -> None:
    must_average = settings.average not in ("auto", False)
    if data.terms is None and (settings.robust or must_average):
        raise KernwerkError(
            "robust and average need the columns. Give those in place of precomputed kernels."
        )
    if must_average and not data.standardize:
        raise KernwerkError("average needs standardize=True. Leave one of them out.")
    if data.labels is not None and (settings.robust or settings.output_coordinates is not None):
        raise KernwerkError("robust and output_coordinates are for numeric targets. Leave them out.")


def _may_start_rough(settings: FitSettings, data: TrainingData) -> bool:
    """Whether the dictionary is the default one without groups, and no setting asks for more features."""
    is_default = data.is_default and any(WHOLE_INPUT in term.parts for term in data.terms or ())
    return is_default and (data.rank or 0) <= DEFAULT_RANK and settings.route != "exact"


def _fixed_output_kernel(settings: FitSettings, outputs: int) -> Tensor | None:
    if settings.output_graph is not None:
        return graph_output_kernel(settings.output_graph, outputs)
    if not isinstance(settings.output_kernel, str):
        return check_output_kernel(settings.output_kernel, outputs)
    return torch.eye(outputs) if settings.output_kernel == "identity" else None


def _choose_solvers(settings: FitSettings, is_fixed: bool, outputs: int, size: int) -> SolverOptions:
    """`size` is that of L during the descent, which may be below the number of `outputs`."""
    step: Literal["fixed", "closed_form", "hazan", "frobenius"]
    ridge_step = settings.ridge_step
    if is_fixed:
        step = "fixed"
    elif settings.output_kernel == "frobenius":
        step = "frobenius"
    elif settings.output_step != "auto":
        step = settings.output_step
    elif size > _MAX_CLOSED_FORM_OUTPUTS:
        step, ridge_step = "hazan", "cg" if ridge_step == "auto" else ridge_step
    else:
        step = "closed_form" if size > 1 else "fixed"
    return SolverOptions(
        penalty=make_penalty(settings.p, settings.elastic_net),
        learn_weights=settings.learn_weights,
        output_step=step,
        tau=float(settings.tau or outputs),
        rho=settings.rho,
        ridge_step=ridge_step,
        hazan_steps=settings.hazan_steps,
        accelerate=settings.accelerate,
        prune=settings.prune,
    )


def _memory_budgets(shard: Shard, memory_gb: float | None) -> tuple[float, float]:
    return memory_budgets(memory_gb, shard.x.device, shard.ranks)
