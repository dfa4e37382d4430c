"""Explicit vectors and atomics for Numba, and a cache of compiled code that is safe to damage.

LLVM's own vectoriser neither keeps a block of a matrix product in registers nor inlines an exponential. A
`Vector` is two of the processor's registers wide, and LLVM lowers it to whatever instructions there are.
"""

import math
import operator
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps
from numba.extending import intrinsic, models, overload, register_jitable, register_model

_FEATURES = binding.get_host_cpu_features()
VECTOR_BYTES = 128 if _FEATURES.get("avx512f") else 64 if _FEATURES.get("avx") else 32

# For each width of float: the bits of its mantissa, the degree at which the series of 2ˣ on ±½ is exact to
# rounding, and the lowest exponent. Products of two entries below that would be subnormal, and slow.
_FORMATS = {32: (23, 6, -60.0), 64: (52, 12, -500.0)}
_HERE = Path(__file__).parent
_COMPILED_FILES = [*sorted(_HERE.glob("*.py")), _HERE.parent / "common.py"]
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in _COMPILED_FILES))


def cache_on_disk(dispatcher: Any) -> Any:
    """Do what `cache=True` does, with checked files. Numba has no public hook for that."""
    with suppress(RuntimeError):  # No folder is writable.
        dispatcher._cache = _Cache(dispatcher.py_func)
    return dispatcher


class _Cache(FunctionCache):
    """A failure only costs a compilation. Unpickling damaged bytes can raise any exception."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with suppress(OSError):
                self.flush()  # Saving reads the index, which may be the damaged file.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


class _CheckedFiles:
    """An entry carries a checksum, and its key: after a failed write, the index can name another's file."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((key, data))
        self._files.save(key, (zlib.crc32(payload), payload))

    def load(self, key: Any) -> Any:
        entry = self._files.load(key)
        if entry is None or entry[0] != zlib.crc32(entry[1]):
            return None
        stored_key, data = pickle.loads(entry[1])
        return data if stored_key == key else None


def compiled(function: Callable[..., Any]) -> Any:
    """Compile an entry point at its first call, to run without the GIL, and cache it on disk."""
    # Numba checks only the function's own file for changes. The name puts its neighbours in the cache's key.
    function.__qualname__ += f"_{_SOURCES:x}_{VECTOR_BYTES}"
    return cache_on_disk(numba.njit(function, nogil=True, error_model="numpy"))


def helper(function: Callable[..., Any], **options: bool) -> Any:
    """Compile a function that only compiled code calls. It allocates nothing, so it counts no references."""
    return register_jitable(_nrt=False, error_model="numpy", no_cfunc_wrapper=True, **options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that is copied into its callers, so that branches on their constants cost nothing."""
    return helper(function, forceinline=True)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lanes = dtype, 8 * VECTOR_BYTES // dtype.bitwidth
        self.llvm = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)
        self.integers = ir.VectorType(ir.IntType(dtype.bitwidth), self.lanes)
        super().__init__(f"Vector({dtype})")

    def constant(self, value: float) -> Any:
        return self.llvm([value] * self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _instruction(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """What `intrinsic` expects, from `emit(context, builder, *values)`."""
    return result(*arguments), lambda context, builder, _, values: emit(context, builder, *values)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    """The vector at this index into the flattened array."""
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), Vector(kind.dtype).llvm.as_pointer())


def _broadcast(context: Any, builder: Any, vector: Vector, kind: Any, value: Any) -> Any:
    if kind == vector:
        return value
    index = ir.IntType(32)
    first = builder.insert_element(
        vector.llvm(ir.Undefined), context.cast(builder, value, kind, vector.dtype), index(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(index, vector.lanes)(None))


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """How many of this array's elements make a vector."""
    return _instruction(
        types.intp, (array,), lambda c, *_: c.get_constant(types.intp, Vector(array.dtype).lanes)
    )


@intrinsic
def zero(_: Any, array: Any) -> Any:
    return _instruction(vector := Vector(array.dtype), (array,), lambda *_: vector.llvm(None))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, *place: Any) -> Any:
        return builder.load(_address(context, builder, array, *place), align=4)

    return _instruction(Vector(array.dtype), (array, types.intp), emit)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, values: Any, at: Any, value: Any) -> None:
        builder.store(value, _address(context, builder, array, values, at), align=4)

    return _instruction(types.void, (array, types.intp, vector), emit)


@intrinsic
def at(_: Any, array: Any, index: Any) -> Any:
    """An element of the flattened array in all lanes."""

    def emit(context: Any, builder: Any, values: Any, place: Any) -> Any:
        value = builder.load(builder.gep(context.make_array(array)(context, builder, values).data, [place]))
        return _broadcast(context, builder, Vector(array.dtype), array.dtype, value)

    return _instruction(Vector(array.dtype), (array, types.intp), emit)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, as a tree."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        index, count = ir.IntType(32), vector.lanes
        while count := count // 2:
            halves = (ir.VectorType(index, count)([*range(start, start + count)]) for start in (0, count))
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in halves))
        return builder.extract_element(value, index(0))

    return _instruction(vector.dtype, (vector,), emit)


def _call(builder: Any, name: str, *operands: Any) -> Any:
    """One of LLVM's functions on vectors."""
    kind = operands[0].type
    name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(operands))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _fma(builder: Any, *operands: Any) -> Any:
    return _call(builder, "fmuladd", *operands)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a·b + c in one instruction, also where the product is used twice."""
    return _instruction(a, (a, b, c), lambda _, builder, *operands: _fma(builder, *operands))


def _unary(emit: Callable[[Any, Any], Any]) -> Any:
    """A function of a vector, from `emit(builder, value)`."""
    return intrinsic(lambda _, a: _instruction(a, (a,), lambda _, builder, value: emit(builder, value)))


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """A function of a vector and a vector or a number, from `emit(builder, left, right)`."""

    @intrinsic
    def apply(_: Any, vector: Any, other: Any) -> Any:
        def broadcast(context: Any, builder: Any, left: Any, right: Any) -> Any:
            return emit(builder, left, _broadcast(context, builder, vector, other, right))

        return _instruction(vector, (vector, other), broadcast)

    return apply


def _at_least(builder: Any, vector: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", vector, bound), vector, bound)


def _at_most(builder: Any, vector: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", vector, bound), vector, bound)


def _differs(builder: Any, left: Any, right: Any) -> Any:
    ones = left.type([1.0] * left.type.count)
    return builder.select(builder.fcmp_ordered("!=", left, right), ones, left.type(None))


at_least, at_most, differs = _binary(_at_least), _binary(_at_most), _binary(_differs)
absolute = _unary(lambda builder, a: _call(builder, "fabs", a))
sqrt = _unary(lambda builder, a: _call(builder, "sqrt", a))
sign = _unary(lambda builder, a: _call(builder, "copysign", _differs(builder, a, a.type(None)), a))
_negative = _unary(lambda builder, a: builder.fneg(a))

overload(operator.neg)(lambda a: (lambda a: _negative(a)) if isinstance(a, Vector) else None)


@intrinsic
def exp2(_: Any, vector: Any) -> Any:
    """2ˣ for x ≤ 0: a series in x − round(x), with round(x) added to its exponent's bits."""
    mantissa, degree, lowest = _FORMATS[vector.dtype.bitwidth]
    integers, constant = vector.integers, vector.constant

    def emit(context: Any, builder: Any, x: Any) -> Any:
        x = _at_least(builder, x, constant(lowest))
        if vector.dtype.bitwidth == 64:  # Only float64 gets wild rows, whose exponents round to anything.
            x = _at_most(builder, x, constant(0.0))
        # Adding this rounds to a whole number, which then stands in the lowest bits.
        shifter = constant(1.5 * 2**mantissa)
        shifted = builder.fadd(x, shifter)
        rest = builder.fsub(x, builder.fsub(shifted, shifter))
        # Terms go in pairs, which halves the chain of operations that wait for each other.
        square, terms = (
            builder.fmul(rest, rest),
            [math.log(2) ** n / math.factorial(n) for n in range(degree + 1)],
        )
        series, *pairs = (
            _fma(builder, constant(terms[n]), rest, constant(terms[n - 1])) for n in range(degree, 0, -2)
        )
        for pair in pairs:
            series = _fma(builder, series, square, pair)
        series = _fma(builder, series, rest, constant(1.0))
        power = builder.shl(builder.bitcast(shifted, integers), integers([mantissa] * vector.lanes))
        return builder.bitcast(builder.add(builder.bitcast(series, integers), power), vector.llvm)

    return _instruction(vector, (vector,), emit)


@intrinsic
def log2(_: Any, vector: Any) -> Any:
    """For x ≥ 1: the exponent's bits, plus the series of artanh for the rest, which is from √½ to √2."""
    mantissa, terms, _ = _FORMATS[vector.dtype.bitwidth]
    integers, constant = vector.integers, vector.constant

    def emit(context: Any, builder: Any, x: Any) -> Any:
        bits, places = builder.bitcast(x, integers), integers([mantissa] * vector.lanes)
        power = builder.ashr(builder.sub(bits, builder.bitcast(constant(0.5**0.5), integers)), places)
        rest = builder.bitcast(builder.sub(bits, builder.shl(power, places)), vector.llvm)
        z = builder.fdiv(builder.fsub(rest, constant(1.0)), builder.fadd(rest, constant(1.0)))
        square, series = builder.fmul(z, z), constant(0.0)
        for n in range(2 * terms - 1, 0, -2):
            series = _fma(builder, series, square, constant(2 / n / math.log(2)))
        return _fma(builder, series, z, builder.sitofp(power, vector.llvm))

    return _instruction(vector, (vector,), emit)


def _define(instruction: str, *operators: Any) -> None:
    """A product and a sum may be contracted to one instruction."""
    apply = _binary(lambda builder, *operands: getattr(builder, instruction)(*operands, flags=["contract"]))
    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv, operator.itruediv)


def _counter(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, array), [index]
    )


@intrinsic
def atomic_read(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, *place: Any) -> Any:
        pointer = _counter(context, builder, array, *place)
        return builder.load_atomic(pointer, "acquire", 8)

    return _instruction(types.int64, (array, types.intp), emit)


@intrinsic
def atomic_advance(_: Any, array: Any, index: Any, expected: Any) -> Any:
    """Add 1 to a counter if it has the expected value, and say whether it had."""

    def emit(context: Any, builder: Any, values: Any, place: Any, old: Any) -> Any:
        pointer = _counter(context, builder, array, values, place)
        return builder.extract_value(
            builder.cmpxchg(pointer, old, builder.add(old, old.type(1)), "seq_cst"), 1
        )

    return _instruction(types.boolean, (array, types.intp, types.int64), emit)
