"""The contracts of a solver, on which the training loop relies."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.solver import check_held_out_residuals
from kernwerk._registry.discovery import error_text, lookup
from kernwerk.testing._assertions import (
    ContractViolation,
    reload_into,
    require,
    require_close,
    require_tensor,
)
from kernwerk.testing._fitting import TrialFit, find_accepted_loss, predict
from kernwerk.testing._samples import FIELD, SHAPES
from kernwerk.testing._subject import Subject

# The error must fall below this fraction of the baseline's: a lenient test of any progress.
_MAX_ERROR_RATIO = 0.95


@lru_cache(maxsize=1)
def _find_solvable_problem(subject: Subject) -> tuple[TrialFit, Callable[..., TrialFit], Subject]:
    """The first problem that the solver can fit: the fit, a function that starts it anew, and the model."""
    problems = []
    for shape, (name, model) in product([*SHAPES.values(), FIELD], subject.partners("model").items()):
        try:
            model.make(shape)
        except (KernwerkError, ContractViolation):
            continue
        if loss := find_accepted_loss(subject, model, shape):
            start = partial(TrialFit, subject, model, loss, shape)
            try:
                _require_progress(fit := start())
                return fit, start, model
            except Exception as error:
                reason = error if isinstance(error, ContractViolation) else error_text(error)
                problems.append(f"With model={name}: {reason}")
    raise ContractViolation(
        problems[0] if problems else "It objects to every model and loss, its own package's included."
    )


def _require_progress(fit: TrialFit) -> None:
    def error(outputs: Tensor) -> float:
        return (outputs - fit.train.targets).var(0).sum().item()

    baseline = error(torch.zeros_like(fit.train.targets))
    with suppress(Exception):  # A model may be unable to predict before the first step.
        baseline = min(baseline, error(fit.outputs()))

    def has_progressed() -> bool:
        return error(fit.outputs()) < _MAX_ERROR_RATIO * baseline

    steps = fit.run(until=has_progressed).metrics["steps"]
    require(
        has_progressed(), f"After step {steps} it predicts a nearly linear target no better than a constant."
    )


def solver_fitting(subject: Subject) -> None:
    """step must return a Step, and update problem.model or leave that to an optimiser.

    Refuse in objection what the solver cannot fit.
    """
    if default_loss := subject.make().default_loss:
        lookup("loss", default_loss)
    _find_solvable_problem(subject)


def solver_dtypes(subject: Subject) -> None:
    """Leave the model in the dtype of the training data."""
    _, start, _ = _find_solvable_problem(subject)
    fit = start(torch.float32).run(2)
    require_tensor(fit.outputs(), tuple(fit.train.targets.shape), "In float32, the model")


def solver_reload(subject: Subject) -> None:
    """Put the whole solution into the model's parameters and buffers."""
    fit, _, model = _find_solvable_problem(subject)
    again = reload_into(fit.model, model.make(fit.model.shape).double())
    require_close(predict(again, fit.train.inputs), fit.outputs(), "The reloaded model differs")


def solver_resuming(subject: Subject) -> None:
    """Return all that step carries over from state_dict, as tensors and primitives, and take it back in
    load_state_dict.
    """
    _, start, _ = _find_solvable_problem(subject)
    whole = start().run(5)
    with TemporaryDirectory() as folder:
        start().run(2, file=Path(folder, "model.ckpt"))
        resumed = start().run(5, file=Path(folder, "model.ckpt"))
    ends = resumed.metrics["steps"], whole.metrics["steps"]
    require(ends[0] == ends[1], "The resumed fit ends at step {}, not {}.".format(*ends))
    require_close(resumed.outputs(), whole.outputs(), "The resumed fit differs from the uninterrupted one")


def solver_metrics(subject: Subject) -> None:
    """finish must return a dictionary of Python numbers, and report a list of blocks."""
    fit, _, _ = _find_solvable_problem(subject)
    found = fit.solver.finish()
    require(all(isinstance(value, Real) for value in found.values()), f"finish gave {found}.")
    require(isinstance(fit.solver.report(), list), "report gave no list.")


def solver_residuals(subject: Subject) -> None:
    """held_out_residuals must return None, or indices and residuals, and leave the model as it is."""
    fit, _, _ = _find_solvable_problem(subject)
    before = fit.outputs()
    if not fit.model.shape.classification and (found := fit.solver.held_out_residuals()) is not None:
        check_held_out_residuals(fit.solver, found, fit.train)
    require_close(fit.outputs(), before, "After held_out_residuals, the model differs")


SOLVER_CONTRACTS = [
    solver_fitting,
    solver_dtypes,
    solver_reload,
    solver_resuming,
    solver_metrics,
    solver_residuals,
]
