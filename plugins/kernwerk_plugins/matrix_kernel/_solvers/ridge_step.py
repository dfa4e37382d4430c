"""The block C: which Sylvester solver to use, and when a preconditioner is worth building."""

from typing import Any

import torch
from torch import Tensor

from kernwerk_plugins.linalg import conjugate_gradients
from kernwerk_plugins.matrix_kernel._grams.sharded import AnyCombinedGram, AnyGramStack
from kernwerk_plugins.matrix_kernel._grams.stack import ProjectedTargets
from kernwerk_plugins.matrix_kernel._solvers.sylvester import Operator, Spectrum

# Up to this size, an eigendecomposition costs no more than a few iterations.
_MAX_DIRECT_RANK = 128
# The preconditioner's rank doubles from the first to the second, which bounds its memory.
_FIRST_RANK, _MAX_RANK = 64, 2048
# A safeguard against conjugate gradients that stall.
_MAX_STEPS = 1000


def max_eigenvectors(method: str, rows: int, outputs: int) -> int:
    """How many eigenvectors of K the step may come to hold."""
    if method == "cg":
        return 0
    return rows if method == "eigen" or rows <= max(3 * _MAX_RANK, 2 * outputs) else _MAX_RANK


class RidgeStep:
    """Solves for C. The preconditioner is reused, because K changes little between outer iterations."""

    def __init__(self, stack: AnyGramStack, targets: ProjectedTargets, method: str) -> None:
        self._stack, self._targets, self._method = stack, targets, method
        self._spectrum: Spectrum | None = None
        self._built_for: Tensor | None = None
        self._rank = _FIRST_RANK

    @property
    def max_entries(self) -> int:
        """How large the preconditioner may grow."""
        rows, outputs = self._targets.values.shape
        return rows * max_eigenvectors(self._method, rows, outputs)

    def solve(
        self,
        gram: AnyCombinedGram,
        weights: Tensor,
        output_kernel: Tensor,
        ridge: float,
        start: Tensor,
        accuracy: float,
    ) -> Tensor:
        """Solve KCL + ridge·C = Y, to a residual of at most `accuracy` times |ridge·C|."""
        y, project = self._targets.values, self._targets.project
        limit = 10 * torch.finfo(y.dtype).eps * y.norm()

        def iterate(start: Tensor, steps: int, spectrum: Spectrum | None) -> tuple[Tensor, bool]:
            inverse: Operator = spectrum.inverse(output_kernel, ridge) if spectrum else lambda r: r
            return conjugate_gradients(
                lambda c: project(gram @ c @ output_kernel).add_(c, alpha=ridge),
                y,
                start,
                lambda c, residual: bool(residual.norm() <= accuracy * ridge * c.norm() + limit),
                steps,
                lambda residual: project(inverse(residual)),
            )

        if self._method == "cg":
            return iterate(start, _MAX_STEPS, None)[0]
        if self._method == "eigen" or (
            self._method == "auto" and gram.rank_bound <= max(_MAX_DIRECT_RANK, 2 * y.shape[1])
        ):
            spectrum = self._whole_spectrum(gram)
            if self._targets.observed is None:
                return project(spectrum.inverse(output_kernel, ridge)(y))
            return iterate(start, _MAX_STEPS, spectrum)[0]  # A mask breaks the Kronecker form.
        # Iterate for about as long as a new preconditioner would take; if that is not enough, build one.
        fresh = False
        while True:
            at_limit = fresh and self._rank >= min(_MAX_RANK, gram.rank_bound / 3)
            steps = _MAX_STEPS if at_limit else 8 + 2 * self._rank // max(y.shape[1], 16)
            start, converged = iterate(start, steps, self._spectrum)
            if converged or at_limit:
                return start
            self._rank *= 2 if fresh else 1
            self._build(gram, weights)
            fresh = True

    def _build(self, gram: AnyCombinedGram, weights: Tensor) -> None:
        self._built_for = weights
        if self._rank >= gram.rank_bound / 3:
            self._spectrum = self._whole_spectrum(gram)
        else:
            centre = self._centre
            self._spectrum = Spectrum.from_sketch(
                lambda v: centre(gram @ centre(v)), self._targets.values, self._rank
            )

    def _whole_spectrum(self, gram: AnyCombinedGram) -> Spectrum:
        if gram.rank_bound < len(self._targets.values):
            return Spectrum.from_factor(self._centre(gram.factor.T).T)
        return Spectrum.from_matrix(self._centre(self._centre(gram.matrix()).T))

    def _centre(self, v: Tensor) -> Tensor:
        return v - v.mean(0) if self._targets.intercept else v

    def state(self) -> dict[str, Any]:
        return {"built_for": self._built_for, "rank": self._rank}

    def restore(self, state: dict[str, Any]) -> None:
        self._rank = state["rank"]
        if state["built_for"] is not None:
            self._build(self._stack.combine(state["built_for"]), state["built_for"])
