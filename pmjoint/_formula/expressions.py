"""Computes the value of one factor of a formula, such as log(age) or I(year > 2).

formulaic would run it as Python, where a column can hide a function, TRUE + TRUE is TRUE, and
columns with similar names share a mean. So the checked syntax tree is walked here instead.
"""

import ast
import copy
import operator
import unicodedata
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from .._data import columns as col
from .._errors import SpecificationError, few
from .._typing import Floats
from .functions import FUNCTIONS, STATEFUL, visit_factor
from .language import called, column_nodes

# The frame's column with the time at which covariates were read. No formula can name it.
HELD_TIME = "`held time`"

OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def state_key(call: ast.AST) -> str:
    """Name a call's learned state: its text, with every column in backticks."""
    call = copy.deepcopy(call)
    for node in column_nodes(call):
        node.id = f"`{node.id}`"
    return ast.unparse(call)


def learned_state(transforms: dict[str, Any], call: ast.AST) -> dict[str, Any]:
    key = state_key(call)
    # Format 1 saved names as Python rewrites them.
    return dict(transforms[key if key in transforms else unicodedata.normalize("NFKC", key)])


def is_visit_factor(node: ast.AST, time: str | None) -> bool:
    """Whether this is C() of the time itself, and not of a comparison with it."""

    def follows_time(part: ast.AST) -> bool:
        if isinstance(part, ast.Name):
            return part.id == time
        inner = part.args if isinstance(part, ast.Call) else ast.iter_child_nodes(part)
        return not isinstance(part, ast.Compare) and any(map(follows_time, inner))

    return called(node) == "C" and follows_time(node)


def undo_single_precision(values: Any, target: Any) -> Floats:
    """Set `values` to `target` where one is the other as a float32 holds it, as with 0.1."""
    values, target = np.asarray(values), np.asarray(target)
    with np.errstate(over="ignore"):
        same = (values == target.astype(np.float32)) | (values.astype(np.float32) == target)
    return np.where(same, target, values)


def _kind(value: Any) -> str:
    """Return NumPy's letter for the type: "b" for truth values, "f" for floats, and so on."""
    return str(value.dtype.kind if hasattr(value, "dtype") else np.dtype(type(value)).kind)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates checked syntax trees on the rows of `frame`."""

    frame: pd.DataFrame
    transforms: dict[str, Any]  # each stateful call's state, which grows if `is_learning`
    time: str | None
    is_learning: bool
    is_format_1: bool  # there, + of comparisons is "or", and a float32 0.1 is above 0.1

    def value(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name):
                return self.frame[col.find(name, self.frame.columns)]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.value(item) for item in items]
            case ast.UnaryOp(op=op, operand=operand):
                return OPERATORS[type(op)](self._number(operand))
            case ast.BinOp(left=left, op=ast.BitAnd() | ast.BitOr() as op, right=right):
                return OPERATORS[type(op)](self._truth(left), self._truth(right))
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                return self.value(left) * self.value(right)
            case ast.BinOp(left=left, op=op, right=right):
                return OPERATORS[type(op)](self._number(left), self._number(right))
            case ast.Compare():
                return self._held()._compare(node)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(name, node)
        raise AssertionError(f"Unchecked syntax: {ast.dump(node)}")

    def _number(self, node: ast.AST) -> Any:
        value = self.value(node)
        return 1.0 * value if _kind(value) == "b" and not self.is_format_1 else value

    def _truth(self, node: ast.AST) -> Any:
        value = self.value(node)
        if _kind(value) == "b" or self.is_format_1:
            return value
        if len(other := np.asarray(value)[~np.isin(value, (0, 1))]):
            raise SpecificationError(
                f"& and | join comparisons, or columns of 0 and 1, but {ast.unparse(node)} is "
                f"{few(other[:100])}. Put each comparison in brackets: (a > 1) & (b < 2)."
            )
        return value == 1

    def _held(self) -> Evaluator:
        """Hold comparisons with the covariates, so that a step in time is no infinite slope."""
        if HELD_TIME not in self.frame or self.time is None:
            return self
        frame = self.frame.drop(columns=self.time).rename(columns={HELD_TIME: self.time})
        return replace(self, frame=frame)

    def _compare(self, node: ast.Compare) -> Any:
        sides, results = [self.value(side) for side in (node.left, *node.comparators)], []
        for op, (left, right) in zip(node.ops, pairwise(sides), strict=True):
            kinds = {_kind(left), _kind(right)}
            if kinds == {"f", "U"} and not self.is_format_1:
                raise SpecificationError("it compares numbers with text. Drop the quotes.")
            if kinds == {"f"} and not self.is_format_1:
                left = undo_single_precision(left, right)
            results.append(OPERATORS[type(op)](left, right))
        return reduce(operator.and_, results)

    def _call(self, name: str, call: ast.Call) -> Any:
        read = self.value if name in ("I", "C") else self._number
        arguments = [read(argument) for argument in call.args]
        options = {str(keyword.arg): self.value(keyword.value) for keyword in call.keywords}
        if name in STATEFUL and self.is_learning:
            options["_state"] = self.transforms.setdefault(state_key(call), {})
        elif name in STATEFUL:
            options["_state"] = learned_state(self.transforms, call)
        function = visit_factor if is_visit_factor(call, self.time) else FUNCTIONS[name]
        return function(*arguments, **options)
