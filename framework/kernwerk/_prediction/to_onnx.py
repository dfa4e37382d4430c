"""From a `torch.export` program to an ONNX file that onnxruntime can run. It needs the extra `onnx`."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from onnxscript import ir
from onnxscript import opset18 as op
from torch import Tensor
from torch.export import ExportedProgram

from kernwerk._errors import KernwerkError
from kernwerk._prediction.tracing import first_line, quietly, recurrent_at_any_length

_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
# onnxruntime has these in float32 only.
_FLOAT32_OPERATORS = {
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Erf", "Sinh", "Tan"),
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Selu", "Softplus"),
    *("Softsign", "AveragePool", "Conv", "ConvTranspose", "InstanceNormalization", "Resize"),
}
# The limit of a protocol buffer.
_MAX_BYTES = 2**31
_SUBGRAPHS = itertools.count()


def write_onnx(
    program: ExportedProgram, path: Path, inputs: Mapping[str, Sequence[int | str]], output: str
) -> None:
    """`inputs` has the names of the program's inputs, and their shapes with a name for each dynamic axis."""
    if sum(each.nbytes for each in program.state_dict.values()) >= _MAX_BYTES:
        raise KernwerkError("Its weights exceed the 2 GB of one ONNX file. Use format=pt2.")
    aten = torch.ops.aten
    table: dict[Any, Any] = {
        aten._cdist_forward.default: _cdist,
        aten.searchsorted.Tensor: _searchsorted,
        aten.view.dtype: _view_as_integers,
    }
    try:
        with quietly(), recurrent_at_any_length():
            converted = torch.onnx.export(
                program, input_names=[*inputs], output_names=[output], custom_translation_table=table
            )
    except Exception as error:
        raise KernwerkError(f"{_explain(error)}. Use format=pt2.") from error
    assert converted is not None
    graph = converted.model.graph
    for value, shape in zip(graph.inputs, inputs.values(), strict=True):
        value.shape = ir.Shape(shape)
    graph.outputs[0].shape = ir.Shape(["rows", *(graph.outputs[0].shape or ())[1:]])
    for node in [*graph.all_nodes()]:
        node.metadata_props.clear()  # Tracebacks, with local paths.
        if node.op_type in _FLOAT32_OPERATORS and getattr(node.inputs[0], "dtype", None) == _DOUBLE:
            _compute_in_float32(node)
    path.write_bytes(converted.model_proto.SerializeToString())


def read_onnx(path: Path) -> Callable[[Mapping[str, Tensor]], Tensor]:
    """The file as a function of its named inputs, which onnxruntime computes."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


def _explain(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    missing = re.search(r"No ONNX function found for .*?op='([\w.]+)'", str(error))
    if missing:
        return f"ONNX has no operator for {missing[1]}"
    return f"torch.onnx fails with {first_line(error)}"


def _compute_in_float32(node: Any) -> None:
    for place, value in enumerate(node.inputs):
        if value is not None and value.dtype == _DOUBLE:
            node.prepend(narrowed := ir.node("Cast", [value], {"to": _FLOAT}))
            node.replace_input_with(place, narrowed.outputs[0])
    result = node.outputs[0]
    node.append(widened := ir.node("Cast", [None], {"to": _DOUBLE}))
    wide = widened.outputs[0]
    result.replace_all_uses_with(wide, replace_graph_outputs=True)
    widened.replace_input_with(0, result)
    wide.name, result.name = result.name, wide.name  # The graph's output may be this one.
    wide.type, wide.shape, result.type = ir.TensorType(_DOUBLE), result.shape, ir.TensorType(_FLOAT)


# The operators that torch's exporter lacks. They take and return ONNX values.


def _constant(number: float, like: Any) -> Any:
    """A Python number in a formula would be rounded to float32."""
    return op.CastLike(op.Constant(value=ir.tensor(number, _DOUBLE)), like)


def _cdist(x1: Any, x2: Any, p: float, compute_mode: int | None = None) -> Any:
    """A row of `x1` at a time, since all at once would take a number for each pair and column."""
    if len(x1.shape) != 2 or len(x2.shape) != 2 or p not in (1, 2):
        raise NotImplementedError("cdist is exported for two matrices, with p=1 or p=2")
    # A name in a subgraph must differ from all others.
    name = f"distances_{next(_SUBGRAPHS)}"
    row = ir.Value(name=f"{name}_row", type=x1.type)
    gaps = ir.node("Sub", [x2, row])
    axes = op.Constant(value_ints=[1])
    norms = ir.node(f"ReduceL{int(p)}", [gaps.outputs[0], axes], {"keepdims": 0})
    gaps.outputs[0].name, norms.outputs[0].name, norms.outputs[0].type = f"{name}_gaps", name, x1.type
    body = ir.Graph([row], norms.outputs, nodes=[gaps, norms], name=name)
    return op.Scan(x1, body=body, num_scan_inputs=1)


def _searchsorted(ordered: Any, values: Any, out_int32: bool = False, right: bool = False) -> Any:
    if len(ordered.shape) != 1 or out_int32:
        raise NotImplementedError("searchsorted is exported for one sorted vector, with int64 results")
    is_before = (op.LessOrEqual if right else op.Less)(ordered, op.Unsqueeze(values, [-1]))
    return op.ReduceSum(op.Cast(is_before, to=_INT64), [-1], keepdims=0)


def _view_as_integers(values: Any, dtype: int) -> Any:
    """The bits of float32 numbers, by which `KnownRows` recognises subjects."""
    if (values.dtype, dtype) != (_FLOAT, ir.DataType.INT32):
        raise NotImplementedError("view(dtype) is exported from float32 to int32 only")
    x = op.Cast(values, to=_DOUBLE)
    size, zero, two, log_two, least, bias, unit, sign = (
        op.Abs(x),
        *(_constant(each, x) for each in (0, 2, math.log(2), 2**-126, 126, 2**23, 2**31)),
    )
    # At a power of two the exponent may come out one too low, which gives the same bits.
    exponent = op.Floor(op.Div(op.Log(op.Max(size, least)), log_two))
    bits = op.Round(op.Mul(op.Add(op.Add(exponent, bias), op.Div(size, op.Pow(two, exponent))), unit))
    return op.Cast(op.Where(op.Less(x, zero), op.Sub(bits, sign), bits), to=dtype)
