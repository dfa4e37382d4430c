"""Refuses a model, loss and solver that cannot work together, and names the changes that would."""

from collections.abc import Iterator
from typing import Any

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Solver
from kernwerk._registry.components import build
from kernwerk._registry.discovery import components


def check_compatible(model: type[Model], loss: Loss, solver: Solver) -> None:
    objection = solver.objection(model, loss)
    if objection is None:
        return
    alternatives = [
        *(f"model={n}" for n, e in components("model").items() if not solver.objection(e.cls, loss)),
        *(f"loss={n}" for n, other in _with_defaults("loss") if not solver.objection(model, other)),
        *(
            f"solver={n}"
            for n, other in _with_defaults("solver")
            if type(other) is not type(solver) and not other.objection(model, loss)
        ),
    ]
    chosen = [
        f"{kind}={_name(kind, cls)}"
        for kind, cls in (("solver", type(solver)), ("model", model), ("loss", type(loss)))
    ]
    advice = f" It would work with {' or '.join(alternatives)}." if alternatives else ""
    raise KernwerkError("{} cannot fit {} under {}: ".format(*chosen) + f"{objection}.{advice}")


def _with_defaults(kind: str) -> Iterator[tuple[str, Any]]:
    for name in components(kind):
        try:
            yield name, build(kind, name)
        except Exception:  # It needs settings or is broken, so it is not suggested.
            continue


def _name(kind: str, cls: type) -> str:
    return next((name for name, entry in components(kind).items() if entry.cls is cls), cls.__name__)
