"""One fit from start to end. The estimators and the Lightning solver both drive this class."""

import time
import warnings
from typing import Any, Literal

import torch
from torch import Tensor

from kernwerk import KernwerkWarning, Ranks
from kernwerk_plugins.matrix_kernel._dictionary.terms import WHOLE, WHOLE_INPUT
from kernwerk_plugins.matrix_kernel._expansion import Solution
from kernwerk_plugins.matrix_kernel._grams.shard import Shard
from kernwerk_plugins.matrix_kernel._routes.choice import AUTO_EXACT_BYTES, choose_route
from kernwerk_plugins.matrix_kernel._routes.exact import (
    ExactRoute,
)
from kernwerk_plugins.matrix_kernel._routes.low_rank import LowRankRoute
from kernwerk_plugins.matrix_kernel._routes.memory import memory_budgets, require_memory_for_outputs
from kernwerk_plugins.matrix_kernel._selection.fold_path import StartingPoint
from kernwerk_plugins.matrix_kernel._selection.path import PenaltyChoice, choose_penalty
from kernwerk_plugins.matrix_kernel._settings import FitSettings
from kernwerk_plugins.matrix_kernel._solvers.descent import Descent
from kernwerk_plugins.matrix_kernel._solvers.objective import Iterate, SolverOptions
from kernwerk_plugins.matrix_kernel._solvers.output_step import given_output_kernel, graph_output_kernel
from kernwerk_plugins.matrix_kernel._solvers.weights import penalty_for, uniform_weights
from kernwerk_plugins.matrix_kernel._targets.targets import Targets
from kernwerk_plugins.matrix_kernel._training_data import TrainingData

# The closed form needs eigenvalues of outputs × outputs matrices.
_MAX_CLOSED_FORM_OUTPUTS = 2000
# On wide tables the kernel weights can overfit, so subsets of the default dictionary are cross-validated too.
# They say less about the columns, so they must win by this factor, a round guess.
_SUBSET_MARGIN = 1.02
# Tall tables overfit less. To save time, only the linear subset is tried there, and only if its error on the
# first fold is within this margin. Both are round guesses.
_TALL_ROWS_PER_COLUMN, _SCREENING_MARGIN = 50, 1.1

State = dict[str, Any]


class Learner:
    @torch.no_grad()
    def __init__(
        self,
        settings: FitSettings,
        data: TrainingData,
        shard: Shard | None = None,
        state: State | None = None,
    ) -> None:
        """Only rank 0 has a learner, and uses it within `shard.coordinate`.

        Given an earlier fit's `state`, it resumes from there, with the landmarks that the terms hold.
        """
        settings._check()
        self._settings, self._data = settings, data
        self._shard = shard = shard or Shard(Ranks(), data.terms or (), data.x)
        allowed, allowed_each = shard.dispatch(_budgets, settings.memory_gb)
        require_memory_for_outputs(len(data.y), data.y.shape[1], allowed)
        self.targets = targets = Targets(settings, data, allowed, state and state.get("targets", {}))
        y = targets.values.to(getattr(torch, settings.dtype))
        outputs = y.shape[1]
        fixed = _fixed_output_kernel(settings, outputs)
        # A learned L lies in the span of the rows of Y, so more outputs than rows can be cut down to that.
        self._basis = None
        if fixed is None and outputs > len(y) and not y.isnan().any():
            self._basis = torch.linalg.qr(y.T).Q
            y = y @ self._basis
        self.route = choose_route(settings, data, y, shard, allowed, allowed_each, state)
        self._fold_bytes = min(allowed_each / 4, AUTO_EXACT_BYTES / 2)
        self._options = _options(settings, fixed is not None, outputs, y.shape[1])
        even = torch.eye(y.shape[1], dtype=torch.float64) * self._options.tau / y.shape[1]
        self._cold_output_kernel = (even if fixed is None else fixed).to(y)
        #: The part of the dictionary that is fitted.
        self.part = WHOLE
        self._descent: Descent | None = None
        self.lam = 0.0
        self.path: list[tuple[float, float]] = []
        #: The objective, the gaps and the seconds of descent so far, for each outer iteration.
        self.history: list[dict[str, float]] = []
        if state is not None:
            self._restore(state)

    @property
    def iterate(self) -> Iterate:
        iterate = self._descent.iterate if self._descent else None
        assert iterate is not None, "no step has been taken"
        return iterate

    @property
    def converged(self) -> bool:
        return self._descent is not None and self._descent.converged

    @torch.no_grad()
    def step(self) -> Iterate:
        """One outer iteration. The first call chooses λ."""
        descent = self._descent or self._begin(*self._cross_validate())
        started = time.perf_counter()
        iterate = descent.step()
        if descent.converged:
            iterate = descent.refine()
        seconds = time.perf_counter() - started + (self.history[-1]["seconds"] if self.history else 0)
        gaps = {f"gap/{name}": value for name, value in iterate.gaps.items()}
        self.history.append({"seconds": seconds, "objective": iterate.objective, **gaps})
        return iterate

    def solution(self) -> Solution:
        found = self.route.solution(self.iterate)
        parts = (self.targets.in_outputs(self._unpacked(part)) for part in found[:2])
        return Solution(next(parts), next(parts), found.weights)

    def output_kernel(self) -> Tensor:
        return self.targets.output_kernel(self._unpacked(self._unpacked(self.iterate.output_kernel).T))

    def _unpacked(self, v: Tensor) -> Tensor:
        return v if self._basis is None else v @ self._basis.T.to(v)

    def warn_unless_converged(self, category: type[Warning] = KernwerkWarning) -> None:
        if not self.converged:
            block = max(self.iterate.gaps, key=self.iterate.gaps.__getitem__)
            message = (
                f"Block descent did not converge in {len(self.history)} iterations: the gap of the "
                f"{block.replace('_', ' ')} is {self.iterate.gap:.2g}, above tol={self._settings.tol:g}. "
                "Raise max_iter or tol."
            )
            warnings.warn(message, category, stacklevel=4)

    def state(self) -> State:
        assert self._descent is not None, "no step has been taken"
        chosen = {"lam": self.lam, "part": self.part, "path": self.path}
        state = {**chosen, "history": self.history, "descent": self._descent.state()}
        state["targets"] = self.targets.state()
        if isinstance(self.route, LowRankRoute):
            state["loadings"] = self.route.stack.factors @ self.iterate.coefficients
        return state

    def _restore(self, state: State) -> None:
        self.part, self.path, self.history = state["part"], state["path"], state["history"]
        iterate = dict(state["descent"]["point"])
        if isinstance(self.route, LowRankRoute) and "loadings" in state:
            iterate["coefficients"] = self.route.restored(iterate["coefficients"], state["loadings"])
        self._begin(state["lam"], self._cold_start(self.part)).restore({**state["descent"], "point": iterate})

    def _begin(self, lam: float, start: StartingPoint) -> Descent:
        self.lam = float(lam)
        stack, tol = self.route.stack.restricted(self._kept(self.part)), self._settings.tol
        self._descent = Descent(stack, self.route.targets, self._options, self.lam, tol, start)
        return self._descent

    def _kept(self, part: str) -> Tensor:
        usable, terms = self.route.stack.scales > 0, self._data.terms
        return usable & usable.new_tensor([part in term.parts for term in terms] if terms else True)

    def _cold_start(self, part: str) -> StartingPoint:
        kept = self._kept(part).to(self._cold_output_kernel.dtype)
        return uniform_weights(self._options.penalty, kept), self._cold_output_kernel

    def _cross_validate(self) -> tuple[float, StartingPoint]:
        given, data, route = self._settings._given_penalties(), self._data, self.route
        if (validation := self.targets.validation) is None:
            assert given is not None
            return given[0], self._cold_start(WHOLE)
        if validation.leaves_one_out and isinstance(route, ExactRoute):
            folds = [route.leave_one_out(validation.copies, self._options.learn_weights)]
            order: Tensor | slice = validation.rows
        else:
            folds, order = [route.fold(*pair) for pair in validation.pairs], slice(None)
        variances = route.stack.variances(route.targets.rows, route.targets.intercept)

        def validate(part: str, count: int) -> PenaltyChoice:
            weights, output_kernel = cold = self._cold_start(part)
            lam_scale = (weights @ variances * output_kernel.diagonal().mean()).item() or 1.0
            return choose_penalty(
                folds[:count],
                self._options,
                cold,
                given,
                lam_scale,
                self._fold_bytes,
                self.targets.unexplained,
            )

        choices, wide = (
            {WHOLE: validate(WHOLE, len(folds))},
            len(data.y) < _TALL_ROWS_PER_COLUMN * data.x.shape[1],
        )
        for part in dict.fromkeys(part for term in data.terms or () for part in term.parts):
            # The candidates of an average stand in for these parts.
            if self.targets.is_averaged or torch.equal(self._kept(part), self._kept(WHOLE)):
                continue
            if wide or (
                part != WHOLE_INPUT
                and validate(part, 1).error <= _SCREENING_MARGIN * choices[WHOLE].first_error
            ):
                choices[part] = validate(part, len(folds))
        self.part = min(
            choices, key=lambda part: choices[part].error * (1 if part == WHOLE else _SUBSET_MARGIN)
        )
        choice = choices[self.part]
        self.path = choice.path
        self.targets.finish(self._unpacked(choice.residuals[order]))
        self._shard.broadcast_terms()
        return choice.lam, choice.start


def _fixed_output_kernel(settings: FitSettings, outputs: int) -> Tensor | None:
    if settings.output_graph is not None:
        return graph_output_kernel(settings.output_graph, outputs)
    if not isinstance(settings.output_kernel, str):
        return given_output_kernel(settings.output_kernel, outputs)
    return torch.eye(outputs) if settings.output_kernel == "identity" else None


def _options(settings: FitSettings, fixed: bool, outputs: int, size: int) -> SolverOptions:
    step: Literal["fixed", "closed_form", "hazan", "frobenius"]
    ridge_step = settings.ridge_step
    if fixed:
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
        penalty=penalty_for(settings.p, settings.elastic_net),
        learn_weights=settings.learn_weights,
        output_step=step,
        tau=float(settings.tau or outputs),
        rho=settings.rho,
        ridge_step=ridge_step,
        hazan_steps=settings.hazan_steps,
        accelerate=settings.accelerate,
        prune=settings.prune,
    )


def _budgets(shard: Shard, memory_gb: float | None) -> tuple[float, float]:
    return memory_budgets(memory_gb, shard.x.device, shard.ranks)
