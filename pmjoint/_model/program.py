"""A smooth function of several predictors, as a list of operations that each back end can run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from . import slots

_MOST_MULTIPLIED = 10  # the highest power that is a product, and so holds for negative numbers


class Operation(NamedTuple):
    """See `slots`."""

    code: int
    x: int = 0
    y: int = 0
    k: float = 0.0
    m: float = 0.0


def run(xp: Any, program: Sequence[Operation], inputs: Sequence[Any]) -> Any:
    """Return the last operation's result, with NumPy or PyTensor."""
    found: list[Any] = []
    for code, x, y, k, m in program:
        match code:
            case slots.INPUT:
                value = inputs[x]
            case slots.AFFINE:
                value = k * found[x] + m
            case slots.ADD:
                value = found[x] + found[y]
            case slots.MULTIPLY:
                value = found[x] * found[y]
            case slots.RECIPROCAL:
                value = 1 / found[x]
            case slots.EXP:
                value = xp.exp(xp.minimum(found[x], 400 * np.log(2)))
            case slots.LOG:
                value = xp.log(xp.maximum(found[x], 1e-100))
            case slots.SOFTPLUS:
                value = xp.logaddexp(0.0, found[x])
            case _:
                value = xp.maximum(found[x], 0.0)
        found.append(value)
    return found[-1]


@dataclass
class Program:
    """Collects operations. One that is repeated is kept once."""

    operations: dict[Operation, int] = field(default_factory=dict)
    inputs: list[Any] = field(default_factory=list)

    def add(self, operation: Operation) -> Value:
        return Value(self, self.operations.setdefault(operation, len(self.operations)))

    def input(self, source: Any) -> Value:
        self.inputs.append(source)
        return self.add(Operation(slots.INPUT, len(self.inputs) - 1))

    def ending_in(self, result: Value) -> tuple[Operation, ...]:
        return tuple(self.operations)[: result.index + 1]


@dataclass(frozen=True)
class Value:
    """The result of an operation. Arithmetic on it adds to its program."""

    program: Program
    index: int

    __array_ufunc__ = None  # so that NumPy's scalars defer to these methods

    def _apply(self, code: int, k: float = 0.0, m: float = 0.0) -> Value:
        return self.program.add(Operation(code, self.index, 0, float(k), float(m)))

    def __add__(self, other: Self | float) -> Value:
        if isinstance(other, Value):
            return self.program.add(Operation(slots.ADD, self.index, other.index))
        return self._apply(slots.AFFINE, 1.0, other) if other else self

    def __mul__(self, other: Self | float) -> Value:
        if isinstance(other, Value):
            return self.program.add(Operation(slots.MULTIPLY, self.index, other.index))
        return self if other == 1 else self._apply(slots.AFFINE, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self * -1.0

    def __sub__(self, other: Self | float) -> Value:
        return self + -other

    def __rsub__(self, other: float) -> Value:
        return self._apply(slots.AFFINE, -1.0, other)

    def __truediv__(self, other: Self | float) -> Value:
        return self * (1 / other)

    def __rtruediv__(self, other: float) -> Value:
        return self._apply(slots.RECIPROCAL) * other

    def __pow__(self, power: Self | float) -> Value:
        if isinstance(power, Value) or power % 1 or not 0 < abs(power) <= _MOST_MULTIPLIED:
            return (self.log() * power).exp()
        if power < 0:
            return 1 / self**-power
        return self if power == 1 else self ** (power - 1) * self

    def __rpow__(self, base: float) -> Value:
        return (self * np.log(base)).exp()

    def exp(self) -> Value:
        return self._apply(slots.EXP)

    def log(self) -> Value:
        return self._apply(slots.LOG)

    def softplus(self) -> Value:
        return self._apply(slots.SOFTPLUS)

    def ramp(self, width: float) -> Value:
        return self._apply(slots.RAMP, width)
