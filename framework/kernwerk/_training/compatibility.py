"""Refuses a model, loss and solver that cannot work together."""

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Solver
from kernwerk._registry.discovery import components


def check_compatible(model: type[Model], loss: Loss, solver: Solver) -> None:
    objection = solver.objection(model, loss)
    if objection is not None:
        raise KernwerkError(
            f"{_override_for('solver', type(solver))} cannot fit {_override_for('model', model)} under "
            f"{_override_for('loss', type(loss))}: {objection}. Change one of the three."
        )


def _override_for(kind: str, cls: type) -> str:
    name = next((name for name, entry in components(kind).items() if entry.cls is cls), cls.__name__)
    return f"{kind}={name}"
