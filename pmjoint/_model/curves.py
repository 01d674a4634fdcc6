"""Functions of associations, such as I(value(y) ** 2) or ns(value(y), 3), as programs."""

import ast
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._errors import SpecificationError
from .._formula.expressions import OPERATORS, Evaluator, learned_state, state_key
from .._formula.functions import FUNCTIONS, STATEFUL
from .._formula.language import called, columns_in
from .._typing import Floats
from .program import Value

ASSOCIATION = "`association` "  # begins the name of one as a column, which no formula can write
_ROUNDED = 0.3  # sds of a corner's argument, over which it is rounded to place the nodes
_SMOOTH: dict[str | None, Callable[[Value], Value]] = {
    "I": lambda x: x,
    "log": Value.log,
    "log2": lambda x: x.log() / np.log(2),
    "log10": lambda x: x.log() / np.log(10),
    "log1p": lambda x: (x + 1).log(),
    "exp": Value.exp,
    "sqrt": lambda x: x**0.5,
    "expit": lambda x: (-(-x).softplus()).exp(),
}


def as_columns(tree: ast.expr, special: Collection[str]) -> tuple[ast.expr, dict[str, ast.Call]]:
    """Put a column in place of each call of a `special` function, and return the calls by name."""
    calls: dict[str, ast.Call] = {}

    class Replace(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            if called(node) not in special:
                return self.generic_visit(node)
            calls[name := ASSOCIATION + ast.unparse(node)] = node
            return ast.Name(name)

    return Replace().visit(deepcopy(tree)), calls


def _has_association(node: ast.AST) -> bool:
    return any(name.startswith(ASSOCIATION) for name in columns_in(node))


def columns_of(value: Any) -> dict[Any, Floats]:
    """Name the columns of a factor's value. A single one has the key None."""
    if isinstance(value, dict):
        return {key: np.asarray(column, float) for key, column in value.items()}
    values = np.asarray(value, float)
    if values.ndim == 1:
        return {None: values}
    names = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None)
    return dict(zip(names or range(values.shape[1]), values.T, strict=True))


def _corner(node: ast.AST) -> ast.expr | None:
    """Return the expression whose sign changes where this one has a corner."""
    match node:
        case ast.Call(func=ast.Name(id="abs"), args=[x]):
            return x
        case ast.Call(func=ast.Name(id="minimum" | "maximum"), args=[x, y]):
            return ast.BinOp(x, ast.Sub(), y)
    return None


def learn_curve(text: str, tree: ast.expr, evaluator: Evaluator) -> dict[str, Any]:
    """Fix a factor's knots and columns, from a frame with plausible values of its associations."""
    for node in filter(_has_association, ast.walk(tree)):
        is_logical = isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr)
        if isinstance(node, ast.Compare) or is_logical or called(node) == "C":
            raise SpecificationError(
                f"Cannot use {text!r}: a hazard must not jump with an association. For a bend, "
                "write maximum(value(y) - 2, 0), and for a steep step expit((value(y) - 2) / 0.2)."
            )
        has_columns = called(node) in ("ns", "cr", "bs", "poly")
        if has_columns and node is not tree:
            raise SpecificationError(f"Cannot use {text!r}: a spline must be a term of its own.")
    with np.errstate(all="ignore"):
        columns = columns_of(evaluator.value(tree))
        corners = {
            state_key(node): _ROUNDED * float(np.std(evaluator.value(corner)))
            for node in ast.walk(tree)
            if (corner := _corner(node)) is not None
        }
        divisors = [n.right for n in ast.walk(tree) if isinstance(getattr(n, "op", 0), ast.Div)]  # type: ignore[attr-defined]
        has_pole = any(np.ptp(np.sign(evaluator.value(x))) for x in divisors if _has_association(x))
    if has_pole or not np.isfinite(list(columns.values())).all():
        raise SpecificationError(
            f"Cannot use {text!r}: it is not finite for all the values that its associations take "
            "in this study. For the log of a marker, model log(y), and use its value()."
        )
    return {"keys": list(columns), "corners": corners}


@dataclass(frozen=True, eq=False)
class Compiler:
    """Writes a factor's columns in a program."""

    evaluator: Evaluator  # of the parts without an association
    state: dict[str, Any]  # from `learn_curve`
    association: Callable[[str], Value]
    data: Callable[[Floats], Value]

    def column(self, tree: ast.expr, key: Any) -> Value:
        if called(tree) in ("ns", "cr", "bs", "poly"):
            assert isinstance(tree, ast.Call)
            return self._piecewise(tree, key)
        return self._value(tree)

    def _value(self, node: ast.expr) -> Any:
        if not _has_association(node):
            value = self.evaluator.value(node)
            return float(value) if np.ndim(value) == 0 else self.data(np.asarray(value, float))
        match node:
            case ast.Name(id=name):
                return self.association(name)
            case ast.UnaryOp(op=op, operand=x):
                return -self._value(x) if isinstance(op, ast.USub) else self._value(x)
            case ast.BinOp(left=x, op=op, right=y):
                return OPERATORS[type(op)](self._value(x), self._value(y))
            case ast.Call(args=[x]) if called(node) in _SMOOTH:
                return _SMOOTH[called(node)](self._value(x))
            case ast.Call(args=[x]) if called(node) in ("center", "scale"):
                at_zero, at_one = self._apply(node, np.array([0.0, 1.0]))[None]
                return self._value(x) * (at_one - at_zero) + at_zero
        corner = _corner(node)
        assert isinstance(node, ast.Call) and corner is not None
        first, difference = self._value(node.args[0]), self._value(corner)
        ramp = difference.ramp(self.state["corners"][state_key(node)])
        if called(node) == "abs":
            return 2 * ramp - difference
        return first - ramp if called(node) == "minimum" else first - difference + ramp

    def _apply(self, call: ast.Call, x: Floats) -> dict[Any, Floats]:
        """Evaluate a function that has learned its state, at these values of its argument."""
        name = called(call)
        assert name in STATEFUL
        arguments = map(self.evaluator.value, call.args[1:])
        options = {str(k.arg): self.evaluator.value(k.value) for k in call.keywords}
        state = learned_state(self.evaluator.transforms, call)
        return columns_of(FUNCTIONS[name](pd.Series(x), *arguments, **options, _state=state))

    def _piecewise(self, call: ast.Call, key: Any) -> Value:
        """Write a column of a spline or a polynomial in powers of x and its excess over knots."""
        state, name, x = (
            learned_state(self.evaluator.transforms, call),
            called(call),
            self._value(call.args[0]),
        )
        if name == "poly":
            centre = float(state["alpha"][0])
            half, knots = float(np.sqrt(state["norms2"][1] / state["norms2"][0])), np.empty(0)
            degree = len(self.state["keys"])
        else:
            knots = np.unique(state["knots"])
            centre, half = (knots[-1] + knots[0]) / 2, (knots[-1] - knots[0]) / 2
            knots, degree = (knots - centre) / half, 3
        z, highest, reach = (x - centre) / half, degree, 2.0
        if name == "bs":  # which is constant past the data
            degree = highest = int(np.sum(np.equal(state["knots"], state["knots"][0]))) - 1
            z, knots, reach = (
                (z + 1).ramp(_ROUNDED / 2) - (z - 1).ramp(_ROUNDED / 2) - 1,
                knots[1:-1],
                1.0,
            )
        elif name != "poly":
            highest = 1  # a natural spline begins as a line
        grid = np.linspace(-reach, reach, 801)
        basis = [grid**p for p in range(highest + 1)] + [
            np.maximum(grid - k, 0) ** degree for k in knots
        ]
        weights = np.linalg.lstsq(
            np.transpose(basis), self._apply(call, centre + half * grid)[key]
        )[0]
        width = _ROUNDED / 2 * (degree == 1)
        parts = [z**p for p in range(1, highest + 1)] + [
            (z - k).ramp(width) ** degree for k in knots
        ]
        return sum(
            (w * part for w, part in zip(weights[2:], parts[1:], strict=True)),
            weights[1] * z + weights[0],
        )
