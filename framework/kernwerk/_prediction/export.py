"""The task `export`: it traces a run's model, writes it, and checks the file against `predict`."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from kernwerk._data.images import RESIZE_OVER_CROP
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Inputs
from kernwerk._interfaces.model import has_embedding
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._prediction.predictor import Predictor, load, pipeline_of
from kernwerk._prediction.task import require_no_model
from kernwerk._prediction.tracing import arguments_of, first_line, quietly, trace
from kernwerk._storage.writing import atomic_write, write_text
from kernwerk._tables.encoding import encoding_to_dict
from kernwerk.report import Table
from kernwerk.utils import list_some, validate_settings, warn

SIGNATURE = "signature.json"
# The example's rows, and those of the checks: to either side of it, and of the 25 at which cdist changes.
_TRACED_ROWS, _CHECKED_ROWS = 3, (1, 32)
# Of a probability, or of a target's standard deviation. This leaves room for deep networks in float32.
_TOLERANCE = 1e-3
_LEAST_PROBABILITY = 1e-12
# One made-up row in a thousand passes for a known subject's.
_CANDIDATE_ROWS = 8192
_MAX_LISTED = 12

_Batch = dict[str, Tensor]
#: For each input, the size of each axis, or a name if that may be any.
_Shapes = dict[str, list[int | str]]


class Export(Task):
    """Write a run's model as a file that runs without Kernwerk, for any number of rows.

    Args:
        run: A run folder, or a checkpoint file.
        format: "pt2" for `torch.export`, or "onnx".
        trust: Whether to import and call the stored config's `_target_`s, which can run any code.
    """

    written_files = ("model.pt2", "model.onnx", SIGNATURE)
    lists_all_files = True
    identity_keys = ("run", "format")

    @validate_settings
    def __init__(self, run: str, format: Literal["pt2", "onnx"] = "pt2", trust: bool = False) -> None:
        if format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
            raise KernwerkError("format=onnx needs onnx, onnxscript and onnxruntime. Install kernwerk[onnx].")
        self._run, self._format, self._trust = Path(run).expanduser(), format, trust

    def run(self, run: Run) -> Result:
        require_no_model(run)
        predictor, file = load(self._run, trust=self._trust), run.folder / f"model.{self._format}"
        output = "probabilities" if predictor.shape.has_probabilities else "predictions"
        module = predictor.to_module(probabilities=predictor.shape.has_probabilities)
        with atomic_write(file) as partial, _refusing(self._run):  # A wrong file never gets its name.
            rows = _MadeUpRows(predictor)
            example = rows.make(_TRACED_ROWS)
            rows.expected(example)  # A model that fails on these would be blamed on the trace.
            lengths = rows.free_axes() if predictor.shape.parts else set()
            program = trace(module, example, lengths)
            shapes = _shapes_of(program, example)
            self._write(program, partial, shapes, output)
            difference = _check(self._read, partial, rows, shapes)
        for size in {shapes[name][axis] for name, axis in lengths if isinstance(shapes[name][axis], int)}:
            warn(
                f"The file takes only the length {size}, which the first training batch had. The model takes "
                "others, but a trace cannot follow a loop over the positions."
            )

        inputs = [_entry(name, example[name], shape) for name, shape in shapes.items()]
        result = _entry(output, module(*example.values()), ["rows", predictor.shape.n_outputs])
        signature = json.dumps(_signature(predictor, inputs, result), indent=2, ensure_ascii=False)
        write_text(run.folder / SIGNATURE, f"{signature}\n")
        lines = [
            [each["name"], each["dtype"], " × ".join(map(str, each["shape"]))] for each in (*inputs, result)
        ]
        holds_rows = _holds_rows(predictor)
        return Result(
            f"Export of {self._run}",
            {"export/bytes": file.stat().st_size, "export/difference": difference},
            Table("The inputs and, in the last row, the output", ["name", "dtype", "shape"], lines),
            notes=[
                *_describe(predictor),
                f"On made-up rows, the file differs from predict by at most {difference:.1g}"
                + ("." if predictor.shape.has_probabilities else " standard deviations of a target."),
                *["The file holds training rows, so share it only where you would share those."] * holds_rows,
                f"Model: {file}",
            ],
            row_files=[file.name] * holds_rows,
        )

    def _write(self, program: ExportedProgram, path: Path, shapes: _Shapes, output: str) -> None:
        if self._format == "onnx":
            from kernwerk._prediction.to_onnx import write_onnx

            write_onnx(program, path, shapes, output)
            return
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has local paths.
        with quietly(), path.open("wb") as file:
            torch.export.save(program, file)

    def _read(self, path: Path) -> Callable[[_Batch], Tensor]:
        if self._format == "onnx":
            from kernwerk._prediction.to_onnx import read_onnx

            return read_onnx(path)
        with path.open("rb") as file:
            module = torch.export.load(file).module()

        def call(batch: _Batch) -> Tensor:
            positional, named = arguments_of(batch)
            return module(*positional, **named)

        return call


@contextmanager
def _refusing(run: Path) -> Iterator[None]:
    try:
        yield
    except KernwerkError as error:
        raise KernwerkError(f"The model in {run} cannot be exported. {error}") from error


class _MadeUpRows:
    """Rows that the model can take, by the names of its inputs, and what `predict` gives for them."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._pipeline = predictor, pipeline_of(predictor)
        self._generator = torch.Generator().manual_seed(0)
        self._keys = self._pipeline.reader.keywords
        parts = dict(zip(self._keys, predictor.shape.parts, strict=True))
        self._dtypes = {name: getattr(torch, dtype) for name, (_, dtype, _) in parts.items()}
        #: The shape of one row of each input, as in training.
        self.samples = {name: sample for name, (_, _, sample) in parts.items()}
        self._vocabularies: dict[str, int] = {}
        if parts:
            self._find_vocabularies()
        else:
            self.samples = {"inputs": predictor.shape.inputs}

    def make(self, count: int, samples: Mapping[str, Sequence[int]] | None = None) -> _Batch:
        if not self._keys:
            return {"inputs": self._like_training(count)}
        # Each row but the first ends early, as padding makes it.
        filled = torch.rand(count, 1, generator=self._generator).index_fill_(0, torch.tensor(0), 1)
        return {
            name: self._part(name, (count, *sample), filled)
            for name, sample in (samples or self.samples).items()
        }

    def expected(self, batch: _Batch) -> Tensor:
        predictor, parts = self._predictor, {key: batch[name] for name, key in self._keys.items()}
        predict = predictor.probabilities if predictor.shape.has_probabilities else predictor.scores
        try:
            with quietly():  # `to_module` has given the warnings.
                found = predict(Inputs(parts) if parts else batch["inputs"])
        except Exception as error:
            raise KernwerkError(
                f"It fails on made-up rows with {first_line(error)}. Export load(run).to_module() with rows "
                "of your own."
            ) from error
        return torch.from_numpy(found)

    def free_axes(self) -> set[tuple[str, int]]:
        """The inputs and axes at which the model takes other sizes too, such as a text's length."""

        def takes(axes: set[tuple[str, int]], size: int) -> bool:
            samples = {
                name: [size if (name, axis) in axes else each for axis, each in enumerate(sample, 1)]
                for name, sample in self.samples.items()
            }
            with suppress(KernwerkError):
                self.expected(self.make(2, samples))
                return True
            return False

        sizes = {(name, k): size for name, sample in self.samples.items() for k, size in enumerate(sample, 1)}
        free: set[tuple[str, int]] = set()
        for size in {*sizes.values()} - {1}:
            alike = {axis for axis in sizes if sizes[axis] == size}
            # Other axes may be as long by chance. Pooling would hide a small change.
            first = {axis for axis in alike if axis[1] == 1}
            for axes in (
                alike,
                first,
                {axis for axis in first if not self._dtypes[axis[0]].is_floating_point},
            ):
                if axes and (takes(axes, size // 2) or takes(axes, 2 * size)):
                    free |= axes
                    break
        return free

    def difference(self, found: Tensor, expected: Tensor) -> float:
        """The largest, in probabilities or in the targets' standard deviations."""
        if found.shape != expected.shape:
            return torch.inf
        gaps = (found - expected).abs()
        if self._predictor.shape.has_probabilities:
            # The model may be sure of all these rows, so small probabilities must agree too: within 10%.
            ratios = (found + _LEAST_PROBABILITY) / (expected + _LEAST_PROBABILITY)
            gaps = gaps.maximum(ratios.log().abs() * 10 * _TOLERANCE)
        else:  # Under a large mean, the output's own rounding may exceed the tolerance.
            gaps = (gaps - torch.finfo(found.dtype).eps * expected.abs()) / self._pipeline.target_scaler.scale
        return gaps.nan_to_num(torch.inf).clamp_min(0).max().item()

    def _like_training(self, count: int) -> Tensor:
        shape, scaler = self._predictor.shape, self._pipeline.input_scaler
        if shape.input_dtype:
            end = 2 if shape.input_dtype == "bool" or has_embedding(self._predictor.model) else 128
            values = torch.randint(end, (count, *shape.inputs), generator=self._generator)
            return values.to(getattr(torch, shape.input_dtype))
        recogniser = self._pipeline.router.recogniser if self._predictor.known else None
        drawn = count if recogniser is None else _CANDIDATE_ROWS
        noise = torch.randn(drawn, *shape.inputs, dtype=torch.float64, generator=self._generator)
        if has_embedding(self._predictor.model):  # Some of the floats may be indices.
            noise = (noise > 0).double()
        else:  # Some lie near the mean, since a kernel of many columns is zero at all others.
            noise *= torch.rand(drawn, *[1] * len(shape.inputs), generator=self._generator) * 1.5
        rows = scaler.mean + scaler.scale.nan_to_num(posinf=0) * noise
        if recogniser is not None:  # Half are for the second model, if so many are found.
            known = recogniser(rows).argsort(descending=True, stable=True)
            rows = rows[known.roll(count // 2)[:count]]
        # A table's columns may have more digits than float32 holds.
        is_table = shape.columns or (shape.is_flat and scaler.mean.ndim)
        return rows if is_table else rows.to(self._pipeline.dtype)

    def _part(self, name: str, size: tuple[int, ...], filled: Tensor) -> Tensor:
        """Normal numbers, tokens of the embedding that it goes to, or else a mask."""
        if self._dtypes[name].is_floating_point:
            return torch.randn(size, dtype=self._pipeline.dtype, generator=self._generator)
        words = self._vocabularies.get(name, 2)
        values = torch.randint(min(1, words - 1), words, size, generator=self._generator)
        if len(size) > 1:
            is_filled = torch.arange(size[1]) <= filled * size[1]
            values *= is_filled.reshape(*size[:2], *[1] * (len(size) - 2))
        return values.to(self._dtypes[name])

    def _find_vocabularies(self) -> None:
        """Run the model, and see which inputs reach an embedding."""
        batch, layers = self.make(2), self._predictor.model.modules()

        def note(layer: Any, arguments: tuple[Any, ...]) -> None:
            for name, each in batch.items():
                if arguments and arguments[0].data_ptr() == each.data_ptr():
                    self._vocabularies[name] = min(layer.num_embeddings, self._vocabularies.get(name, 2**62))

        with ExitStack() as hooks:
            for layer in layers:
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    hooks.enter_context(layer.register_forward_pre_hook(note))
            self.expected(batch)


def _shapes_of(program: ExportedProgram, example: _Batch) -> _Shapes:
    nodes = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    sizes = [[*map(str, node.meta["val"].shape[1:])] for node in nodes]
    free = dict.fromkeys(size for shape in sizes for size in shape if not size.isdigit())
    names = {symbol: "length" if len(free) == 1 else f"length_{k}" for k, symbol in enumerate(free, 1)}
    return {
        name: ["rows", *(names.get(size) or int(size) for size in shape)]
        for name, shape in zip(example, sizes, strict=True)
    }


def _check(
    read: Callable[[Path], Callable[[_Batch], Tensor]], file: Path, rows: _MadeUpRows, shapes: _Shapes
) -> float:
    """The file's largest difference from `predict`, for other numbers of rows and other lengths."""
    cases = [*_cases(rows, shapes)]
    try:
        with quietly():
            function = read(file)
            differences = [rows.difference(function(batch), expected) for batch, expected in cases]
    except Exception as error:
        raise KernwerkError(f"The written file fails with {first_line(error)}.") from error
    if max(differences) > _TOLERANCE:
        raise KernwerkError(
            f"On made-up rows the written file differs from predict by {max(differences):.2g}, so it was "
            "not kept. The model may draw random numbers, or depend on something that a trace does not see."
        )
    return max(differences)


def _cases(rows: _MadeUpRows, shapes: _Shapes) -> Iterator[tuple[_Batch, Tensor]]:
    for count in _CHECKED_ROWS:
        batch = rows.make(count)
        yield batch, rows.expected(batch)
    lengths = {axis for shape in shapes.values() for axis in shape[1:] if isinstance(axis, str)}
    for change in (-1, 5) if lengths else ():
        with suppress(KernwerkError):  # The model itself may have a least or a greatest length.
            batch = rows.make(2, _resized(rows, shapes, lengths, change))
            yield batch, rows.expected(batch)


def _resized(rows: _MadeUpRows, shapes: _Shapes, axes: set[Any], change: int) -> dict[str, list[int]]:
    return {
        name: [size + change * (axis in axes) for size, axis in zip(sample, shapes[name][1:], strict=True)]
        for name, sample in rows.samples.items()
    }


def _holds_rows(predictor: Predictor) -> bool:
    own = any(getattr(part, "holds_rows", False) for part in predictor.model.modules())
    return own or (predictor.known is not None and _holds_rows(predictor.known))


def _entry(name: str, tensor: Tensor, shape: Sequence[int | str]) -> dict[str, Any]:
    return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}


def _signature(predictor: Predictor, inputs: list[dict[str, Any]], output: dict[str, Any]) -> dict[str, Any]:
    """What a program needs to know to feed the file and to read its output."""
    preparation = {
        "column_names": predictor.shape.columns,
        "encoding": predictor.encoding and encoding_to_dict(predictor.encoding)["features"],
        "images": predictor.images and asdict(predictor.images),
    }
    first = inputs[0] | {key: value for key, value in preparation.items() if value}
    return {"inputs": [first, *inputs[1:]], "output": output | {"column_names": predictor.shape.outputs}}


def _describe(predictor: Predictor) -> Iterator[str]:
    """What the inputs and the output are, in words."""
    shape, images = predictor.shape, predictor.images
    if shape.columns:
        yield f"The input's columns, in the data's own units: {list_some(shape.columns, _MAX_LISTED)}."
    if predictor.encoding:
        yield "load(run).encoding.apply(frame) computes these from a table, and fills its empty cells."
    if images:
        custom = "goes through data.transform. Unless that gives a tensor, it " if images.transform else ""
        side = round(images.size * RESIZE_OVER_CROP)
        yield (
            f"An RGB image {custom}is resized to a shorter side of {side}, and cropped to its central "
            f"{images.size}×{images.size} pixels. On a scale from 0 to 1, the means {tuple(images.mean)} are "
            f"then subtracted from its channels, which are divided by {tuple(images.std)}."
        )
    if not (shape.columns or images):
        yield "The inputs are as in a training batch, after any collate_fn and batch hooks."
    if predictor.known and pipeline_of(predictor).router.column:
        yield (
            f"The file does not get the column {pipeline_of(predictor).router.column!r}, so it can tell the "
            "rows of a known group only by their inputs, and may differ from predict on those."
        )
    yield f"The output's columns: {list_some(shape.outputs, _MAX_LISTED)}. {SIGNATURE} has the details."
