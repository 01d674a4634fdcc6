"""A numba number type that holds one value for each of `WIDTH` subjects.

A subject's matrices are too small to vectorise, but every subject takes the same steps. So the
kernel is written as if for one subject, and each operation on `Lanes` is one SIMD instruction
over a block of them. LLVM splits the vectors to suit the processor. A comparison gives 1.0 or
0.0 in each lane, and `where` stands in for `if`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typeconv import Conversion
from numba.extending import (
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from .._typing import Floats

WIDTH = 16

type Lanes = Any
type Table = Any  # rows by columns of Lanes, in memory that a NumPy array owns

_DOUBLE, _INT32, _INT64 = ir.DoubleType(), ir.IntType(32), ir.IntType(64)
_VECTOR, _BITS = ir.VectorType(_DOUBLE, WIDTH), ir.VectorType(_INT64, WIDTH)
_TABLE = ir.LiteralStructType([_VECTOR.as_pointer(), _INT64])


class _LanesType(types.Type):
    def can_convert_from(self, typingctx: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float | types.Integer) else None

    def unify(self, typingctx: Any, other: Any) -> Any:
        return self if self.can_convert_from(typingctx, other) else None


class _TableType(types.Type):
    mutable = True


LANES, TABLE_TYPE = _LanesType("Lanes"), _TableType("Table")
DENSITY_SIGNATURE = types.UniTuple(LANES, 5)(*[LANES] * 5)
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
register_model(_TableType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _TABLE))


def aligned(size: int) -> Floats:
    """Allocate `size` uninitialised Lanes, shape (size, WIDTH), on a cache-line boundary."""
    memory = np.empty(size * WIDTH + 8)
    start = -memory.__array_interface__["data"][0] // 8 % 8
    return memory[start : start + size * WIDTH].reshape(size, WIDTH)


def _constant(value: float, kind: Any = _VECTOR) -> Any:
    return ir.Constant(kind, [value] * WIDTH)


@lower_cast(types.Float, _LanesType)
@lower_cast(types.Integer, _LanesType)
@lower_cast(types.IntegerLiteral, _LanesType)
def _broadcast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    value = context.cast(builder, value, source, types.float64)
    first = builder.insert_element(_constant(0.0), value, _INT32(0))
    return builder.shuffle_vector(first, first, _constant(0, ir.VectorType(_INT32, WIDTH)))


def _define(function: Any, arguments: tuple[Any, ...], result: Any, emit: Any) -> Any:
    """Teach numba to compile `function` as the instructions that `emit` writes."""
    kinds = [_LanesType if kind is LANES else kind for kind in arguments]

    def match(*given: Any) -> Any:
        if function.__module__ != __name__ and not {LANES, TABLE_TYPE} & set(given):
            return None  # an operator on plain numbers is not ours to redefine
        fits = all(map(_accepts, arguments, given, strict=False))
        return result(*arguments) if fits else None

    # numba reads the number of arguments from the typer's signature.
    typers: dict[int, Any] = {
        1: lambda a: match(a),
        2: lambda a, b: match(a, b),
        3: lambda a, b, c: match(a, b, c),
        6: lambda a, b, c, d, e, f: match(a, b, c, d, e, f),
    }
    type_callable(function)(lambda context: typers[len(arguments)])
    lower_builtin(function, *kinds)(lambda context, builder, _, args: emit(builder, *args))
    return function


def _accepts(wanted: Any, given: Any) -> bool:
    if wanted is LANES:
        return given == LANES or isinstance(given, types.Float | types.Integer)
    if isinstance(wanted, types.UniTuple):
        return isinstance(given, types.BaseTuple) and len(given) == len(wanted)
    return isinstance(given, type(wanted))


def _primitive(arguments: tuple[Any, ...], result: Any = LANES) -> Callable[[Any], Any]:
    """Make a function that writes LLVM instructions callable from compiled code."""
    return lambda emit: _define(emit, arguments, result, emit)


def _call(builder: Any, name: str, *args: Any) -> Any:
    kind = ir.FunctionType(args[0].type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _arithmetic(name: str) -> Any:
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])


def _comparison(sign: str) -> Any:
    return lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(sign, a, b), _VECTOR)


def _extreme(sign: str) -> Any:
    # A NaN in the first argument comes through, so that a failure is never hidden.
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, b, a), b, a)


_BINARY = {
    (operator.add, operator.iadd): _arithmetic("fadd"),
    (operator.sub, operator.isub): _arithmetic("fsub"),
    (operator.mul, operator.imul): _arithmetic("fmul"),
    (operator.truediv, operator.itruediv): _arithmetic("fdiv"),
    (operator.lt,): _comparison("<"),
    (operator.gt,): _comparison(">"),
    (max,): _extreme(">"),
    (min,): _extreme("<"),
}
for _functions, _emit in _BINARY.items():
    for _function in _functions:
        _define(_function, (LANES, LANES), LANES, _emit)
_define(operator.neg, (LANES,), LANES, lambda builder, x: builder.fneg(x))
_define(abs, (LANES,), LANES, lambda builder, x: _call(builder, f"llvm.fabs.v{WIDTH}f64", x))


def _cell(builder: Any, cells: Any, index: Any) -> Any:
    if index.type != _INT64:
        row, column = cgutils.unpack_tuple(builder, index, 2)
        index = builder.add(builder.mul(row, builder.extract_value(cells, 1)), column)
    return builder.gep(builder.extract_value(cells, 0), [index])


def _load(builder: Any, cells: Any, index: Any) -> Any:
    return builder.load(_cell(builder, cells, index), align=8)


def _store(builder: Any, cells: Any, index: Any, value: Any) -> None:
    builder.store(value, _cell(builder, cells, index), align=8)


for _index in (types.intp, types.UniTuple(types.intp, 2)):
    _define(operator.getitem, (TABLE_TYPE, _index), LANES, _load)
    _define(operator.setitem, (TABLE_TYPE, _index, LANES), types.none, _store)


def _table(typingctx: Any, array: Any) -> Any:
    """View a C-ordered array whose last axis is the lanes as a one-column `Table`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        start = builder.bitcast(data, _VECTOR.as_pointer())
        return cgutils.make_anonymous_struct(builder, [start, _INT64(1)])

    return TABLE_TYPE(array), emit


table: Any = numba.extending.intrinsic(_table)


@_primitive((TABLE_TYPE, types.intp, types.intp), TABLE_TYPE)
def part(builder: Any, cells: Any, start: Any, columns: Any) -> Any:
    """View the cells from `start` on, `columns` to a row."""
    return cgutils.make_anonymous_struct(builder, [_cell(builder, cells, start), columns])


@_primitive((TABLE_TYPE, types.intp, types.intp), TABLE_TYPE)
def corner(builder: Any, cells: Any, row: Any, column: Any) -> Any:
    """View the same table from a row and a column on."""
    start = _cell(builder, cells, cgutils.pack_array(builder, [row, column]))
    return cgutils.make_anonymous_struct(builder, [start, builder.extract_value(cells, 1)])


@_primitive((TABLE_TYPE,), types.intp)
def row_length(builder: Any, cells: Any) -> Any:
    return builder.extract_value(cells, 1)


@_primitive((LANES,))
def lanes(builder: Any, x: Any) -> Any:
    """Put a number in every lane. Arithmetic does so by itself."""
    return x


@_primitive((LANES, LANES, LANES))
def where(builder: Any, condition: Any, yes: Any, no: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", condition, _constant(0.0)), yes, no)


@_primitive((LANES,), types.boolean)
def any_lane(builder: Any, condition: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered(">", condition, _constant(0.0)), ir.IntType(WIDTH))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


@_primitive((LANES,), types.float64)
def lane_sum(builder: Any, x: Any) -> Any:
    total = _call(builder, f"llvm.vector.reduce.fadd.v{WIDTH}f64", _DOUBLE(0.0), x)
    total.fastmath.add("reassoc")
    return total


@_primitive((LANES,))
def sqrt(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{WIDTH}f64", x)


@_primitive((LANES,))
def erfc(builder: Any, x: Any) -> Any:
    for lane in map(_INT32, range(WIDTH)):
        value = _call(builder, "erfc", builder.extract_element(x, lane))
        x = builder.insert_element(x, value, lane)
    return x


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    total = _constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = _call(builder, f"llvm.fmuladd.v{WIDTH}f64", total, x, _constant(coefficient))
    return total


# 2^f on [-1/2, 1/2] to 1e-12. The odd count of points puts one at 0, so that exp(0) is 1.
_POWER_OF_TWO = np.polynomial.polynomial.polyfit(
    _f := np.polynomial.chebyshev.chebpts1(9) / 2, 2**_f, 8
).tolist()
_ROUNDER = 1.5 * 2**52 + 1023  # adding this leaves a biased, rounded exponent in the low bits


@_primitive((LANES,))
def exp(builder: Any, x: Any) -> Any:
    """exp(x), held within 2^-1000 and 2^400 so that sums and products of it stay finite."""
    x = builder.fmul(x, _constant(1 / np.log(2)))
    x = _extreme("<")(builder, _extreme(">")(builder, x, _constant(-1000.0)), _constant(400.0))
    rounded = builder.fadd(x, _constant(_ROUNDER))
    fraction = builder.fsub(x, builder.fsub(rounded, _constant(_ROUNDER)))
    power = builder.shl(builder.bitcast(rounded, _BITS), _constant(52, _BITS))
    series = _polynomial(builder, fraction, [1.0, *_POWER_OF_TWO[1:]])
    return builder.fmul(series, builder.bitcast(power, _VECTOR))


@_primitive((LANES,))
def log(builder: Any, x: Any) -> Any:
    """log(x) for x > 0, as e log 2 + 2 atanh((m - 1) / (m + 1)) where x = m 2^e."""
    bits, shift = builder.bitcast(x, _BITS), _constant(52, _BITS)
    lowest = _constant(int(np.sqrt(0.5).view(np.int64)), _BITS)
    exponent = builder.ashr(builder.sub(bits, lowest), shift)
    m = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), _VECTOR)
    s = builder.fdiv(builder.fsub(m, _constant(1.0)), builder.fadd(m, _constant(1.0)))
    series = _polynomial(builder, builder.fmul(s, s), [2 / k for k in range(1, 20, 2)])
    whole = builder.fmul(builder.sitofp(exponent, _VECTOR), _constant(np.log(2)))
    # x - x is 0, or NaN for an infinite or NaN x.
    return builder.fadd(builder.fadd(whole, builder.fmul(s, series)), builder.fsub(x, x))


@_primitive((types.intp, *DENSITY_SIGNATURE.args), DENSITY_SIGNATURE.return_type)
def call_density(builder: Any, address: Any, *args: Any) -> Any:
    """Call a family's density by its address, so that each compiles only when it is used."""
    kind = ir.FunctionType(ir.ArrayType(_VECTOR, 5), [_VECTOR] * 5)
    return builder.call(builder.inttoptr(address, kind.as_pointer()), args)
