"""Turns a module into a `torch.export` program that takes any number of rows, or says why it cannot."""

import io
import logging
import traceback
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.kernel import Kernel
from kernwerk._interfaces.model import Model, untap_features

# Above this, `torch.cdist` takes a matrix product.
_CDIST_ROWS = 25
_MAX_REASON_LENGTH = 200


def traceable(model: Model) -> nn.Module:
    """A copy in evaluation mode, after its `for_export`."""
    copy = deepcopy(model)
    untap_features(copy)
    module = copy.eval().for_export()
    for tensor in (*module.parameters(), *module.buffers()):  # `torch.export.save` wants whole storages.
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    for kernel in module.modules():
        if isinstance(kernel, Kernel) and kernel.fitted:  # A trace cannot branch on a tensor.
            del kernel.fitted
            kernel.fitted = True  # type: ignore[assignment]
    return module


def call_for_any_rows(module: nn.Module, *inputs: Any) -> Tensor:
    """Call a module. Under export, torch's functions then do not choose a method by the number of rows."""
    if not torch.compiler.is_exporting():
        return module(*inputs)
    with _AnyRows():
        return module(*inputs)


class _AnyRows(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_cdist if func is torch.cdist else func)(*args, **(kwargs or {}))


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "if_necessary") -> Tensor:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if compute_mode.endswith("if_necessary"):
        is_large = any(statically_known_true(each.shape[-2] > _CDIST_ROWS) for each in (x1, x2))
        compute_mode = f"{'use' if is_large else 'donot_use'}_mm_for_euclid_dist"
    return torch.cdist(x1, x2, p, compute_mode)


def trace(
    module: nn.Module, example: Mapping[str, Tensor], free_axes: Collection[tuple[str, int]] = ()
) -> ExportedProgram:
    """Export with a dynamic first axis. One input is passed by position, and several by keyword.

    The `free_axes`, each an input's name and an axis, are dynamic too, as far as the trace allows.
    """
    rows, sizes = Dim("rows"), torch.export.ShapesCollection()
    for name, each in example.items():
        sizes[each] = {0: rows} | {axis: Dim.AUTO for owner, axis in free_axes if owner == name}
    failures = []
    # Only the slower, strict tracer reads len(x) as the number of rows, whatever that is.
    for strict in (False, True):
        try:
            with quietly(), recurrent_at_any_length():
                return torch.export.export(
                    module, *arguments_of(example), dynamic_shapes=sizes, strict=strict
                )
        except Exception as error:
            failures.append(error)
    raise KernwerkError(_explain(failures[0])) from failures[0]


def arguments_of(inputs: Mapping[str, Tensor]) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    return ((*inputs.values(),), {}) if len(inputs) == 1 else ((), dict(inputs))


def _explain(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    libraries = Path(torch.__file__).parent, Path(__file__).parents[1]
    own = [
        each for each in frames if each.line and not any(map(Path(each.filename).is_relative_to, libraries))
    ]
    place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    if "DataDependent" in type(error).__name__:
        return f"Its code depends on a tensor's value{place}, as with if, while or item(). Use torch.where."
    if "Constraints violated" in str(error):
        return "Its code depends on the number of rows, as with a loop, split() or an if. Take all at once."
    return f"torch.export fails{place} with {first_line(error)}."


def first_line(error: BaseException) -> str:
    reason = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {reason[:_MAX_REASON_LENGTH].rstrip('. ')}"


@contextmanager
def recurrent_at_any_length() -> Iterator[None]:
    """Otherwise torch unrolls an LSTM or a GRU to find its outputs' shapes, which fixes the length."""
    with ExitStack() as patches:
        with suppress(ImportError):  # torch.onnx uses these itself, but they are private.
            from torch.export._patches import (
                register_gru_while_loop_decomposition,
                register_lstm_while_loop_decomposition,
            )

            patches.enter_context(register_gru_while_loop_decomposition())
            patches.enter_context(register_lstm_while_loop_decomposition())
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Exporters log, warn and print whole graphs. What matters of that is in their error."""
    before, ignored = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(ignored), redirect_stderr(ignored):
            yield
    finally:
        logging.disable(before)
