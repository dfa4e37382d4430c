"""The contracts of kernels, losses, models, solvers, data sets and tasks.

Each is a function of a `Subject`, named KIND_NAME. Its docstring tells the user how to fix a failure.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from kernwerk._data.dataset import Data
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape, Split
from kernwerk._interfaces.kernel import Kernel
from kernwerk._interfaces.loss import Loss, fit_loss, loss_on
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import check_held_out_residuals
from kernwerk._prediction.modules import ScaledModel
from kernwerk._prediction.tracing import trace
from kernwerk._registry.discovery import error_text, lookup
from kernwerk._registry.hooks import settings
from kernwerk.testing._subject import (
    ATOL,
    FIELD,
    RTOL,
    SHAPES,
    ContractViolation,
    Subject,
    TrialFit,
    cast,
    find_accepted_loss,
    finite_gradients,
    make_split,
    predict,
    random_rows,
    reload_into,
    require,
    require_close,
    require_tensor,
)

# Above 25, where torch.cdist switches to a matrix product, so that both of its paths are tested.
_N_SAMPLES = 48
# For comparisons with float32 or a finite difference, which are far less exact than float64.
_LOOSE_RTOL = 1e-3
# The error must fall below this fraction of the baseline's: a lenient test of any progress.
_MAX_ERROR_RATIO = 0.95

_SPLITS = ("train", "validation", "source", "target")
_RESERVED_KEYS = {"seed", "out", "resume", "overwrite", "logger", "sweep", "experiment", "recipe", "hydra"}


def any_settings(subject: Subject) -> None:
    """The class must be buildable from its defaults. Where it needs values, give it some to be checked
    with: example_settings = [{"key": value}].
    """
    missing = sorted(getattr(subject.cls, "__abstractmethods__", ()))
    require(not missing, f"It does not define {' and '.join(missing)}.")
    known = settings(subject.cls)
    require("defaults" not in known, "Hydra reserves the name defaults, so rename that parameter.")
    if subject.kind == "model":  # Its other contracts build it, for each shape of data.
        inspect.signature(subject.cls).bind(None, **subject.arguments())
    elif subject.kind != "task":  # A task's values may stand in its YAML file.
        subject.make()


def _fit_kernel(subject: Subject, dtype: torch.dtype = torch.float64) -> tuple[Kernel, Tensor]:
    x = random_rows(_N_SAMPLES).to(dtype)
    return cast(subject.make(), dtype).fit(x), x


def kernel_shape(subject: Subject) -> None:
    """forward must take (a, d) and (b, d) to (a, b), for any a and b, and leave its arguments alone."""
    kernel, x = _fit_kernel(subject)
    for a, b in ((7, 3), (1, 5), (5, 1), (1, 1)):
        require_tensor(kernel(x[:a], x[-b:]), (a, b), f"A block of {a} by {b} rows")
    require(torch.equal(x, random_rows(_N_SAMPLES)), "It changed the rows in place.")


def kernel_symmetry(subject: Subject) -> None:
    """Treat x and z alike."""
    kernel, x = _fit_kernel(subject)
    require_close(kernel(x[:9], x[9:]), kernel(x[9:], x[:9]).T, "k(x, z) differs from k(z, x)")


def kernel_positive_semi_definiteness(subject: Subject) -> None:
    """Use a formula that is an inner product of features; sums and products of kernels are."""
    kernel, x = _fit_kernel(subject)
    for spread in (0.1, 0.3, 1, 3):
        gram = kernel(spread * x, spread * x).detach().double()
        values = torch.linalg.eigvalsh((gram + gram.T) / 2)
        require(values[0] >= -RTOL * values.abs().max(), f"A Gram matrix has the eigenvalue {values[0]:.2g}.")


def kernel_blocks(subject: Subject) -> None:
    """An entry may depend on its own two rows only. Take anything else from the data in adapt."""
    kernel, x = _fit_kernel(subject)
    whole = kernel(x, x)
    pieced = torch.cat([torch.cat([kernel(a, b) for b in x.split(11)], 1) for a in x.split(20)])
    require_close(pieced, whole, "The blocks differ from the whole Gram matrix")


def kernel_gradients(subject: Subject) -> None:
    """Clamp before a root, whose slope at 0 is infinite, or use torch.cdist. Do not detach the rows."""
    for dtype in (torch.float32, torch.float64):
        kernel, x = _fit_kernel(subject, dtype)
        for duplicated in (torch.cat([x[:3], x[:3]]), torch.cat([x, x]), torch.zeros_like(x)):
            gram = kernel(duplicated.requires_grad_(), duplicated)
            finite_gradients(gram.sum(), [duplicated, *kernel.parameters()], "on duplicate rows")
    weights, direction, step = random_rows(5, _N_SAMPLES - 5, seed=1), random_rows(_N_SAMPLES, seed=2), 1e-6

    def total(points: Tensor) -> Tensor:
        return (weights * kernel(points[:5], points[5:])).sum()

    finite_difference = (total(x + step * direction) - total(x - step * direction)) / (2 * step)
    found = finite_gradients(total(x.requires_grad_()), [x], "on distinct rows")
    slope = (found[0] * direction).sum() if found else x.new_zeros(())
    require_close(slope, finite_difference, "The gradient differs from a finite difference", _LOOSE_RTOL)


def kernel_dtypes(subject: Subject) -> None:
    """Compute in the dtype of x, and bring your own tensors to it with .to(x)."""
    grams = []
    for dtype in (torch.float32, torch.float64):
        torch.default_generator.manual_seed(0)
        x = random_rows(_N_SAMPLES).to(dtype)
        # Not cast: the matrix-kernel learner hands float64 rows to the kernel as it was built.
        grams.append(subject.make().fit(x)(x[:9], x[9:]))
        require(grams[-1].dtype == dtype, f"Rows in {dtype} gave a block in {grams[-1].dtype}.")
    require_close(grams[0].double(), grams[1], "float32 differs from float64", _LOOSE_RTOL)


def kernel_reload(subject: Subject) -> None:
    """Keep what adapt finds, and anything random, in buffers. One that the data sizes starts empty."""
    kernel, x = subject.make().double().fit(3 * random_rows(_N_SAMPLES, seed=1)), random_rows(_N_SAMPLES)
    again = reload_into(kernel, subject.make().double()).fit(x)
    require_close(again(x, x), kernel(x, x), "The reloaded kernel differs from the stored one")


def kernel_update(subject: Subject) -> None:
    """With a momentum, keep what update finds in buffers, and leave the rows alone."""
    kernel, x = _fit_kernel(subject)
    if any(getattr(part, "momentum", 0) for part in kernel.modules() if isinstance(part, Kernel)):
        drifted = 3 * x
        with torch.no_grad():
            kernel.update(drifted)
        require(torch.equal(drifted, 3 * x), "It changed the rows in place.")
        again = reload_into(kernel, subject.make().double())
        require_close(again(x, x), kernel(x, x), "After update, the reloaded kernel differs")


def kernel_export(subject: Subject) -> None:
    """Compute the block with torch's operations on whole tensors, so that a model with it can be exported."""
    _require_export(_Expansion(*_fit_kernel(subject)))


class _Expansion(Model):
    def __init__(self, kernel: Kernel, landmarks: Tensor) -> None:
        super().__init__(Shape(tuple(landmarks.shape[1:]), tuple(range(len(landmarks)))))
        self.kernel, self.landmarks = kernel, nn.Parameter(landmarks)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.kernel(inputs, self.landmarks)


def _require_export(model: Model) -> None:
    if torch.__version__ < "2.10":  # It cannot export even the built-in kernels.
        return
    inputs, unit = random_rows(_N_SAMPLES, *model.shape.inputs, seed=4), Scaler.identity()
    module = ScaledModel(model, inputs.dtype, unit, unit, unit.mean, None)
    try:
        exported = trace(module, {"inputs": inputs[:3].clone()}).module()
    except KernwerkError as error:
        raise ContractViolation(error) from error
    for part in (inputs[:1], inputs):
        require_close(exported(part.clone()), predict(model, part.clone()), "The exported program differs")


def kernel_gaussian_features(subject: Subject) -> None:
    """Return u(x) with k(x, z) = exp(-|u(x) - u(z)|^2 / 2), or remove the method."""
    kernel, x = _fit_kernel(subject)
    left, right = kernel.gaussian_features(x[:9]), kernel.gaussian_features(x[9:])
    if left is not None and right is not None:
        fast = (-(left[:, None] - right).square().sum(2) / 2).exp()
        require_close(fast, kernel(x[:9], x[9:]), "The fast path differs from forward")
    sigma = kernel.gaussian_bandwidth()
    if sigma is not None:
        fast = (-torch.cdist(x, x).square() / (2 * sigma**2)).exp()
        require_close(fast, kernel(x, x), "gaussian_bandwidth does not describe forward")


def kernel_closed_form(subject: Subject) -> None:
    """Return the formula of forward, with all that is learned in its rows or sigma, or remove the method."""
    kernel, x = _fit_kernel(subject)
    x[1, :2] = x[0, :2]  # For kernels that count equal cells.
    form = kernel.closed_form(x.requires_grad_())
    if form is None:
        return
    grams, weights = (form.gram(), kernel(x, x)), random_rows(_N_SAMPLES, _N_SAMPLES, seed=1)
    require_close(*grams, "The closed form differs from forward")
    leaves = [x, *(parameter for parameter in kernel.parameters() if parameter.requires_grad)]
    totals = ((weights * gram).sum() + 0 * x.sum() for gram in grams)
    gradients = (torch.autograd.grad(total, leaves, materialize_grads=True) for total in totals)
    for found, expected in zip(*gradients, strict=True):
        require_close(found, expected, "The closed form's gradient differs from forward's", _LOOSE_RTOL)


def kernel_shift_free(subject: Subject) -> None:
    """Set shift_free = False."""
    kernel, x = _fit_kernel(subject)
    if kernel.shift_free:
        centring, shifted = torch.eye(_N_SAMPLES, dtype=x.dtype) - 1 / _N_SAMPLES, x + random_rows(1, seed=1)
        before, after = (centring @ kernel(part, part).double() @ centring for part in (x, shifted))
        require_close(after, before, "Shifting the rows changes the centred Gram matrix")


KERNEL_CONTRACTS = [
    kernel_shape,
    kernel_symmetry,
    kernel_positive_semi_definiteness,
    kernel_blocks,
    kernel_gradients,
    kernel_dtypes,
    kernel_reload,
    kernel_update,
    kernel_export,
    kernel_gaussian_features,
    kernel_closed_form,
    kernel_shift_free,
]


@dataclass(frozen=True)
class _LossCase:
    name: str
    loss: Loss
    prediction: Tensor
    batch: Split

    def value(self, prediction: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
        torch.default_generator.manual_seed(1)  # A loss may draw random numbers.
        return loss_on(self.loss, prediction[chosen], self.batch[chosen])


def _needs_zeros_and_ones(loss: Loss) -> bool:
    return loss.needs_classes or loss.needs_labels


def _loss_cases(subject: Subject, dtype: torch.dtype = torch.float64) -> Iterator[_LossCase]:
    """The fitted loss on each kind of data that it does not refuse."""
    errors = []
    shapes = {
        n: s for n, s in SHAPES.items() if s.classification or not _needs_zeros_and_ones(subject.make())
    }
    for name, shape in shapes.items():
        loss = cast(subject.make(), dtype)
        batch = make_split(shape, dtype, max(64, 2 * loss.min_batch_size))
        if loss.needs_features:
            batch = replace(batch, features=random_rows(len(batch), 5, seed=4).relu().to(dtype))
        sample = batch[torch.arange(len(batch))]  # A copy.
        if batch.features is not None:
            batch.features.requires_grad_()
        case = _LossCase(name, loss, random_rows(len(batch), shape.n_outputs, seed=3).to(dtype), batch)
        try:
            fit_loss(loss, case.prediction.clone(), sample)
            case.value(case.prediction.clone(), torch.arange(len(batch)))
        except KernwerkError as error:
            errors.append(error)
        else:
            yield case
    if len(errors) == len(shapes):
        raise errors[0]


def loss_scalar(subject: Subject) -> None:
    """forward must give one finite number, as a tensor, and leave its arguments alone.

    It gets one or several outputs, and inputs that may be images; a KernwerkError refuses any of these.
    """
    for case in _loss_cases(subject):
        given = [case.prediction, *(part for part in vars(case.batch).values() if part is not None)]
        before = [tensor.clone() for tensor in given]
        require_tensor(case.value(case.prediction), (), f"With {case.name}, it")
        require(all(map(torch.equal, given, before)), "It changed an argument in place.")


def loss_gradients(subject: Subject) -> None:
    """Do not detach the prediction, and clamp before a root or a logarithm."""
    for case in _loss_cases(subject):
        duplicated = torch.arange(len(case.batch)) // 2
        prediction, exact = case.prediction.requires_grad_(), case.batch.targets.clone().requires_grad_()
        found = finite_gradients(case.value(prediction), [prediction], f"with {case.name}")
        require(found and found[0].any(), "No gradient reaches the prediction.")
        sources = [prediction, exact, *case.loss.parameters()]
        if case.batch.features is not None:
            sources.append(case.batch.features)
        finite_gradients(case.value(prediction, duplicated), sources, "on duplicate rows")
        finite_gradients(case.value(exact), sources, "where the prediction is exact")


def loss_dtypes(subject: Subject) -> None:
    """Compute in the dtype of the prediction, and bring your own tensors to it with .to(prediction)."""
    for dtype in (torch.float32, torch.float64):
        for case in _loss_cases(subject, dtype):
            value = case.value(case.prediction)
            require(value.dtype in (dtype, torch.float64), f"Rows in {dtype} gave a value in {value.dtype}.")
            require(value.isfinite(), f"Rows in {dtype} gave NaN or infinity.")


def loss_reload(subject: Subject) -> None:
    """Keep what fit finds, and anything random, in buffers. One that the data sizes starts empty."""
    for case in _loss_cases(subject):
        again = replace(case, loss=reload_into(case.loss, subject.make().double()))
        other = 2 * case.prediction
        require_close(again.value(other), case.value(other), "The reloaded loss differs from the stored one")


def loss_offset_free(subject: Subject) -> None:
    """Set offset_free = True if, and only if, the loss cannot see a constant added to each output."""
    invariant = []
    for case in _loss_cases(subject):
        shift = 1 + torch.arange(case.prediction.shape[1])
        before, after = case.value(case.prediction), case.value(case.prediction + shift)
        invariant.append(torch.isclose(after, before, rtol=RTOL, atol=ATOL))
    if subject.make().offset_free:
        require(all(invariant), "A constant added to the predictions changes the value.")
    else:
        require(not all(invariant), "It is blind to a constant, so a run's predictions would be off by one.")


def loss_spans_batch(subject: Subject) -> None:
    """Take the mean over the samples, or set spans_batch = True."""
    for case in _loss_cases(subject):
        if not case.loss.spans_batch:
            count, cut = len(case.batch), max(20, case.loss.min_batch_size)
            first, second = (case.value(case.prediction, part) for part in (slice(cut), slice(cut, None)))
            mean = (cut * first + (count - cut) * second) / count
            require_close(mean, case.value(case.prediction), "The mean over two parts differs from the whole")


def loss_min_batch_size(subject: Subject) -> None:
    """Set min_batch_size to the fewest samples on which the loss is defined."""
    for case in _loss_cases(subject):
        fewest = case.loss.min_batch_size
        require_tensor(case.value(case.prediction, slice(fewest)), (), f"A batch of {fewest}")


def loss_stack(subject: Subject) -> None:
    """The function from stack must give each fit what forward gives on the rows that its mask leaves."""
    for case in _loss_cases(subject):
        stacked, batch = case.loss.stack([deepcopy(case.loss) for _ in range(2)]), case.batch
        if stacked is None:
            continue
        sizes, prediction = torch.tensor([len(batch), len(batch) - 9]), case.prediction.requires_grad_()
        parts = prediction, batch.targets, batch.inputs.flatten(1), batch.groups
        mask = (torch.arange(len(batch)) < sizes[:, None]).to(prediction)
        found = stacked(*(torch.stack([part, part]) for part in parts if part is not None), mask)
        alone = (replace(case, loss=deepcopy(case.loss)).value(prediction, slice(size)) for size in sizes)
        expected = torch.stack([*alone])
        require_close(found, expected, "The stacked values differ")
        gradients = (torch.autograd.grad(values.sum(), prediction)[0] for values in (found, expected))
        require_close(next(gradients), next(gradients), "The stacked gradients differ")


def loss_is_squared_error(subject: Subject) -> None:
    """Set is_squared_error = False."""
    for case in _loss_cases(subject):
        if case.loss.is_squared_error:
            predictions = [factor * case.prediction for factor in (0.1, 1, 100)]
            ratios = torch.stack(
                [case.value(p) / (p - case.batch.targets).square().mean() for p in predictions]
            )
            constant = ratios.min() > 0 and ratios.max() <= (1 + RTOL) * ratios.min()
            require(constant, "It is no positive multiple of the squared error.")


LOSS_CONTRACTS = [
    loss_scalar,
    loss_gradients,
    loss_dtypes,
    loss_reload,
    loss_offset_free,
    loss_spans_batch,
    loss_min_batch_size,
    loss_stack,
    loss_is_squared_error,
]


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
            loss = find_accepted_loss(solver, subject, data)
            if loss:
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


def model_stacked_layers(subject: Subject) -> None:
    """stacked_layers must give the layers that forward applies in turn, or None."""
    for model, inputs in _model_cases(subject):
        layers = model.stacked_layers()
        if layers is not None and inputs.ndim == 2:
            expected = predict(model, inputs)
            found = nn.Sequential(*layers).eval()(inputs).reshape(len(inputs), -1)
            require_close(found, expected, "The layers' outputs differ")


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


def model_export(subject: Subject) -> None:
    """Compute with torch's operations on whole tensors, or return a module that does from for_export."""
    _require_export(next(_model_cases(subject))[0])  # One shape of data, since a trace is slow.


MODEL_CONTRACTS = [
    model_shape,
    model_independent_rows,
    model_stacked_layers,
    model_gradients,
    model_dtypes,
    model_reload,
    model_export,
]


@lru_cache(maxsize=1)
def _find_solvable_problem(subject: Subject) -> tuple[TrialFit, Callable[..., TrialFit], Subject]:
    """The first problem that the solver can fit: the fit, a function that starts it anew, and the model."""
    problems = []
    for shape, (name, model) in product([*SHAPES.values(), FIELD], subject.partners("model").items()):
        try:
            model.make(shape)
        except (KernwerkError, ContractViolation):
            continue
        loss = find_accepted_loss(subject, model, shape)
        if loss:
            start = partial(TrialFit, subject, model, loss, shape)
            try:
                fit = start()
                _require_progress(fit)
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
    default_loss = subject.make().default_loss
    if default_loss:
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
    found = None if fit.model.shape.classification else fit.solver.held_out_residuals()
    if found is not None:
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


def data_layout(subject: Subject) -> None:
    """load must return a Data whose splits match its shape, with finite inputs and classes as indices."""
    data = subject.make().load(0)
    require(isinstance(data, Data), f"load gave {type(data).__name__}.")
    shape = data.shape
    named = shape.columns is None or len(shape.columns) == shape.n_features
    require(named, "shape.columns does not name each input.")
    for name in _SPLITS:
        split = _in_memory(data, name)
        if split is None:
            continue
        found = tuple(split.inputs.shape[1:]), tuple(split.targets.shape[1:])
        expected = tuple(shape.inputs), () if shape.classification else (shape.n_outputs,)
        require(
            len(split) and found == expected, f"The {len(split)} {name} rows are {found}, not {expected}."
        )
        require(split.inputs.isfinite().all(), f"The {name} inputs hold NaN or infinity.")
        if shape.classification:
            labels = split.targets
            valid = labels.dtype == torch.long and 0 <= labels.min() <= labels.max() < shape.n_outputs
            require(valid, f"The {name} classes are not int64 from 0 to {shape.n_outputs - 1}.")


def data_repeatability(subject: Subject) -> None:
    """Draw all random numbers from a generator that starts from the seed."""
    first, second = subject.make().load(1), subject.make().load(1)
    for name in _SPLITS:
        splits = _in_memory(first, name), _in_memory(second, name)
        for part in ("inputs", "targets"):
            a, b = (getattr(split, part, torch.empty(0)) for split in splits)
            require(torch.equal(a.nan_to_num(), b.nan_to_num()), f"One seed gave two sets of {name} {part}.")


def _in_memory(data: Data, name: str) -> Split | None:
    split = getattr(data, name)
    return None if split is None else split.sample(0)


DATA_CONTRACTS = [data_layout, data_repeatability]


def task_keys(subject: Subject) -> None:
    """Rename the parameter. The seed and the folder come with the Run."""
    taken = sorted(_RESERVED_KEYS & settings(subject.cls).keys())
    require(not taken, f"Kernwerk reserves {' and '.join(taken)}.")


def task_divisible(subject: Subject) -> None:
    """Add the parameter trainer: dict[str, Any], or set divisible = False."""
    if getattr(subject.cls, "divisible", False):
        require("trainer" in settings(subject.cls), "It has no setting that gives the devices.")


TASK_CONTRACTS = [task_keys, task_divisible]
