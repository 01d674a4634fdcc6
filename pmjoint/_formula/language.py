"""What a factor of a formula may say.

Formulas are read from saved fits, so every factor is checked against a short list of syntax and
functions.
"""

import ast
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from .._errors import SpecificationError, few, suggest
from .functions import ELEMENTWISE, FUNCTIONS

COUNT = "`count` "  # begins the name of a count's column, which no formula can write
_KEYWORDS = {
    *("df", "knots", "boundary", "degree", "reference"),
    *("lag", "window", "half_life", "effect"),
}
# What R's formulas hold, and ours take as an argument.
_ARGUMENTS = {
    "offset": "an offset is an argument of a Hazard or a Marker, as in offset='log(days)'.",
    "strata": "strata are an argument of a Hazard, as in strata='sex' or strata=['sex', 'site'].",
}
_SYNTAX = (
    *(ast.Name, ast.Load, ast.Constant, ast.Call, ast.keyword, ast.List, ast.Tuple),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.BitAnd, ast.BitOr),
    *(ast.UnaryOp, ast.USub, ast.UAdd),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


def check(text: str, tree: ast.expr, more: Collection[str] = ()) -> None:
    """Check the syntax tree of the factor `text`. `more` are further functions to allow."""
    if re.search(r"\bBoundary\.knots`?\s*=", text):
        raise SpecificationError(
            f"Cannot use {text!r} in a formula: for R's Boundary.knots, write boundary=[low, high]."
        )
    for node in ast.walk(tree):
        if problem := _problem(node, [*FUNCTIONS, *more]):
            raise SpecificationError(f"Cannot use {text!r} in a formula: {problem}")


def _problem(node: ast.AST, functions: list[str]) -> str:
    match node:
        case ast.Call(func=ast.Attribute(attr=name)) if name in functions:
            return f"write {name}(...), with nothing before it."
        case ast.Call(func=ast.Name(id=name)) if name in _ARGUMENTS:
            return _ARGUMENTS[name]
        case ast.Call(func=ast.Name(id=name)) if name not in functions:
            return f"there is no function {name!r}. {suggest(name, functions)}"
        case ast.Call(func=function) if not isinstance(function, ast.Name):
            return f"the functions are {few(functions, 30)}."
        case ast.Call(func=ast.Name(id=name), args=arguments) if name in ELEMENTWISE:
            return "" if len(arguments) == 1 else f"{name} takes one argument."
        case ast.keyword(arg=name) if name not in _KEYWORDS:
            return f"there is no argument {name!r}. {suggest(name, _KEYWORDS)}"
        case ast.Compare(left=left, comparators=others) if any(
            _joins_values(side) for side in (left, *others)
        ):
            return "put each comparison in brackets, as in (a > 1) & (b < 2)."
        case ast.Constant(value=value) if not isinstance(value, int | float | str):
            return "the only literals are numbers and text."
        case ast.BinOp(left=left, right=right, op=operator):
            # Python's own numbers, text and lists can grow without limit.
            if _is_sequence(left) or _is_sequence(right):
                return "arithmetic needs numbers."
            if isinstance(operator, ast.Pow) and not columns_in(node):
                return "write a power of two numbers as one number."
        case ast.BitXor():
            return "write ** for a power."
    if not isinstance(node, _SYNTAX):
        return "formulas allow columns, literals, arithmetic, comparisons and listed functions."
    return ""


def _is_sequence(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    if isinstance(node, ast.Call):
        return any(map(_is_sequence, node.args))
    return isinstance(node, ast.List | ast.Tuple)


def _joins_values(node: ast.AST) -> bool:
    """Spot the `1 & b` of `a > 1 & b < 2`: unlike R, Python takes & before a comparison."""
    is_join = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)
    return is_join and not any(isinstance(part, ast.Compare) for part in ast.walk(node))


def called(node: ast.AST) -> str | None:
    """Return the function's name, if this is a call."""
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


class _Counts(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(func=ast.Name(id="count"), args=[ast.Name(id=name)], keywords=[]):
                return ast.Name(COUNT + name)
            case ast.Call(func=ast.Name(id="count")):
                raise SpecificationError("count() takes a hazard's name, its key in `hazards`.")
        return self.generic_visit(node)


def reads_counts(text: str) -> bool:
    """Say if text that may also be a column's name, such as "cell count(high)", calls count()."""
    return bool(re.search(r"(^|[^\w\s])\s*count\(", text))


def with_counts(tree: ast.expr) -> ast.expr:
    """Turn each count(hazard) into a column, which any function can then take."""
    return _Counts().visit(tree)


def column_nodes(tree: ast.AST) -> list[ast.Name]:
    functions = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return [n for n in ast.walk(tree) if isinstance(n, ast.Name) and id(n) not in functions]


def columns_in(tree: ast.AST) -> list[str]:
    return [node.id for node in column_nodes(tree)]


def invert(tree: ast.expr, values: Any) -> Any:
    """Solve `tree` = `values` for its one column. The result is NaN where that is impossible."""
    match tree:
        case ast.Name():
            return values
        case ast.Call(func=ast.Name(id=name), args=[x]) if ELEMENTWISE.get(name, (0, 0))[1]:
            return invert(x, ELEMENTWISE[name][1](values))
        case ast.UnaryOp(op=ast.USub(), operand=x):
            return invert(x, -values)
        case ast.BinOp(left=x, op=operator, right=ast.Constant(value=int() | float() as c)):
            solved = {ast.Add: values - c, ast.Sub: values + c, ast.Mult: values / c}
            return invert(x, (solved | {ast.Div: values * c}).get(type(operator), values * np.nan))
        case ast.BinOp(left=ast.Constant() as c, op=ast.Add() | ast.Mult() as operator, right=x):
            return invert(ast.BinOp(x, operator, c), values)
    return values * np.nan
