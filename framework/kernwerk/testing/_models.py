"""The contracts of a model, on which training, evaluation and `load` rely."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model
from kernwerk._registry.discovery import error_text
from kernwerk.testing._assertions import (
    ContractViolation,
    finite_gradients,
    reload_into,
    require,
    require_close,
    require_tensor,
)
from kernwerk.testing._fitting import TrialFit, find_accepted_loss, predict
from kernwerk.testing._samples import FIELD, SHAPES, cast, make_split, random_rows
from kernwerk.testing._subject import Subject


def _model_cases(subject: Subject, dtype: torch.dtype = torch.float64) -> Iterator[tuple[Model, Tensor]]:
    """The model, ready to predict, and new inputs, for each shape of data that it accepts."""
    errors: list[KernwerkError] = []
    for data in (*SHAPES.values(), FIELD):
        if data is FIELD and len(errors) < len(SHAPES):
            return
        try:
            model = cast(subject.make(data), dtype)
        except KernwerkError as error:
            errors.append(error)
            continue
        with suppress(KernwerkError):  # It may reject gradient steps, and need its own solver.
            model.prepare(make_split(data, dtype))
        with torch.no_grad():
            for parameter in model.parameters():  # Weights of zero would hide every fault.
                if parameter.requires_grad:
                    parameter.add_(0.05 * torch.randn_like(parameter))
        # A model without weights, or with tensors that are still empty, may need its own solver.
        needs_solver = not any(p.numel() for p in model.parameters()) or not _can_predict(model, dtype)
        solved = _fit_with_any_solver(subject, data, dtype) if needs_solver else None
        yield model if solved is None else solved, random_rows(9, *data.inputs, seed=4).to(dtype)
    if len(errors) > len(SHAPES):
        raise errors[0]


def _can_predict(model: Model, dtype: torch.dtype) -> bool:
    try:
        predict(model, make_split(model.shape, dtype).inputs)
    except Exception:  # If no solver helps, the contract meets the same error and reports it.
        return False
    return True


def _fit_with_any_solver(subject: Subject, data: Shape, dtype: torch.dtype) -> Model | None:
    for solver in subject.partners("solver").values():
        try:
            if loss := find_accepted_loss(solver, subject, data):
                fit = TrialFit(solver, subject, loss, data, dtype).run(2)
                fit.outputs()
                return fit.model
        except Exception:  # That is for the solver's own contracts to report.
            continue
    return None


def model_shape(subject: Subject) -> None:
    """forward must take (rows, *shape.inputs) to (rows, shape.n_outputs), and leave its argument alone.

    Images need inputs.flatten(1), or a KernwerkError in the constructor that refuses them.
    """
    for model, inputs in _model_cases(subject):
        before = inputs.clone()
        for part in (inputs, inputs[:1]):
            given = f"Inputs of shape {tuple(part.shape)}"
            try:
                outputs = predict(model, part)
            except Exception as error:
                raise ContractViolation(f"{given} gave {error_text(error)}") from error
            require_tensor(outputs, (len(part), model.shape.n_outputs), given)
        require(torch.equal(inputs, before), "It changed the rows in place.")


def model_independent_rows(subject: Subject) -> None:
    """In evaluation mode, an output may depend on its own sample only. Use self.training for the rest."""
    for model, inputs in _model_cases(subject):
        whole, pieced = predict(model, inputs), torch.cat([predict(model, part) for part in inputs.split(4)])
        require_close(pieced, whole, "Predicting in slices changes the outputs")


def model_gradients(subject: Subject) -> None:
    """Clamp before a root or a logarithm."""
    for model, _ in _model_cases(subject):
        seen = make_split(model.shape).inputs
        finite_gradients(model(torch.cat([seen, seen])).sum(), model.parameters(), "on the training rows")


def model_dtypes(subject: Subject) -> None:
    """Compute in the dtype of the inputs, and keep your own tensors in parameters or buffers."""
    for dtype in (torch.float32, torch.float64):
        for model, inputs in _model_cases(subject, dtype):
            found = predict(model, inputs).dtype
            require(found == dtype, f"Rows in {dtype} gave outputs in {found}.")


def model_reload(subject: Subject) -> None:
    """Keep what prepare finds, and anything random, in buffers. One that the data sizes starts empty."""
    for model, inputs in _model_cases(subject):
        again = reload_into(model, subject.make(model.shape).double())
        require_close(predict(again, inputs), predict(model, inputs), "The reloaded model differs")


MODEL_CONTRACTS = [model_shape, model_independent_rows, model_gradients, model_dtypes, model_reload]
