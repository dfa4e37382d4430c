"""What the training loop takes for granted of a solver."""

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
from kernwerk._registry.discovery import lookup, one_line
from kernwerk.testing._assertions import Breach, reloaded, require, require_close, require_tensor
from kernwerk.testing._fitting import Fit, accepted_loss, predict
from kernwerk.testing._samples import SHAPES
from kernwerk.testing._subject import Subject

_GAIN = 0.95


@lru_cache(maxsize=1)
def _workable(subject: Subject) -> tuple[Fit, Callable[..., Fit], Subject]:
    """The first problem that the solver accepts and fits: that fit, what starts it anew, and its model."""
    faults = []
    for shape, (name, model) in product(SHAPES.values(), subject.partners("model").items()):
        try:
            model.make(shape)
        except (KernwerkError, Breach):
            continue
        if loss := accepted_loss(subject, model, shape):
            start = partial(Fit, subject, model, loss, shape)
            try:
                _require_progress(fit := start())
                return fit, start, model
            except Exception as error:
                faults.append(f"With model={name}: {error if isinstance(error, Breach) else one_line(error)}")
    raise Breach(faults[0] if faults else "It objects to every model and loss, its own package's included.")


def _require_progress(fit: Fit) -> None:
    def error(outputs: Tensor) -> float:
        return (outputs - fit.train.targets).var(0).sum().item()

    bar = error(torch.zeros_like(fit.train.targets))
    with suppress(Exception):  # A model may be unable to predict before the first step.
        bar = min(bar, error(fit.outputs()))

    def has_progressed() -> bool:
        return error(fit.outputs()) < _GAIN * bar

    steps = fit.run(until=has_progressed).figures["steps"]
    require(
        has_progressed(), f"After step {steps} it predicts a nearly linear target no better than a constant."
    )


def fitting(subject: Subject) -> None:
    """step must return a Step, and update problem.model or leave that to an optimiser.

    Refuse in objection what the solver cannot fit.
    """
    if default_loss := subject.make().default_loss:
        lookup("loss", default_loss)
    _workable(subject)


def dtypes(subject: Subject) -> None:
    """Leave the model in the dtype of the training rows."""
    _, start, _ = _workable(subject)
    fit = start(torch.float32).run(2)
    require_tensor(fit.outputs(), tuple(fit.train.targets.shape), "In float32, the model")


def reload(subject: Subject) -> None:
    """Put the whole solution into the model's parameters and buffers."""
    fit, _, model = _workable(subject)
    again = reloaded(fit.model, model.make(fit.model.shape).double())
    require_close(predict(again, fit.train.inputs), fit.outputs(), "The reloaded model differs")


def resuming(subject: Subject) -> None:
    """Return all that step carries over from state_dict, as tensors and primitives, and take it back in
    load_state_dict.
    """
    _, start, _ = _workable(subject)
    whole = start().run(5)
    with TemporaryDirectory() as folder:
        start().run(2, file=Path(folder, "model.ckpt"))
        resumed = start().run(5, file=Path(folder, "model.ckpt"))
    ends = resumed.figures["steps"], whole.figures["steps"]
    require(ends[0] == ends[1], "The resumed fit ends at step {}, not {}.".format(*ends))
    require_close(resumed.outputs(), whole.outputs(), "The resumed fit differs from the uninterrupted one")


def figures(subject: Subject) -> None:
    """finish must return a dictionary of Python numbers, and report a list of blocks."""
    fit, _, _ = _workable(subject)
    found = fit.solver.finish()
    require(all(isinstance(value, Real) for value in found.values()), f"finish gave {found}.")
    require(isinstance(fit.solver.report(), list), "report gave no list.")


CONTRACTS = [fitting, dtypes, reload, resuming, figures]
