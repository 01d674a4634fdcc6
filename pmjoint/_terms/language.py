"""What a formula may say.

formulaic evaluates each factor as Python, and formulas are read from saved fits. So every factor
is checked here first, against a short list of syntax and functions.
"""

import ast
import re
import unicodedata
from collections.abc import Callable
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor
from formulaic.transforms import (
    basis_spline,
    center,
    natural_cubic_spline,
    poly,
    scale,
    stateful_transform,
)

from .._data.columns import MAX_LEVELS, plain, read_factor
from .._errors import SpecificationError, check_count, few, suggest

MAX_LENGTH, MAX_TERMS, MAX_DF = 20_000, 5_000, 30


@stateful_transform
def _factor(x: Any, reference: Any = None, _state: Any = None) -> pd.Series:
    if "levels" not in _state:
        is_factor = isinstance(x.dtype, pd.CategoricalDtype)
        levels = x.cat.categories.tolist() if is_factor else sorted(plain(x).unique().tolist())
        check_count("The number of levels", len(levels), 1, MAX_LEVELS)
        if reference is not None and reference not in levels:
            raise SpecificationError(f"No level is {reference!r}. {suggest(reference, levels)}")
        _state["levels"] = sorted(levels, key=lambda level: level != reference)
    return pd.Series(read_factor(x, _state["levels"]), index=x.index)


@stateful_transform
def _natural_spline(x: Any, df: int | None = None, knots: Any = None, _state: Any = None) -> Any:
    check_count("df", df if knots is None else len(knots) + 1, 1, MAX_DF)
    return natural_cubic_spline(x, df=df, knots=knots, constraints="center", _state=_state)


@stateful_transform
def _b_spline(
    x: Any, df: int | None = None, knots: Any = None, degree: int = 3, _state: Any = None
) -> Any:
    check_count("degree", degree, 1, 5)
    check_count("df", df or len(knots or ()) + degree, degree, MAX_DF)
    return basis_spline(x, df=df, knots=knots, degree=degree, extrapolation="clip", _state=_state)


@stateful_transform
def _polynomial(x: Any, degree: int = 1, _state: Any = None) -> Any:
    check_count("degree", degree, 1, 10)
    return poly(x, degree=degree, _state=_state)


# Functions of one number, each with its inverse if it has one.
ELEMENTWISE: dict[str, tuple[Any, Any]] = {
    "I": (lambda x: x, lambda y: y),
    "log": (np.log, np.exp),
    "log2": (np.log2, np.exp2),
    "log10": (np.log10, lambda y: 10**y),
    "log1p": (np.log1p, np.expm1),
    "exp": (np.exp, np.log),
    "sqrt": (np.sqrt, lambda y: np.where(y < 0, np.nan, y**2)),
    "abs": (np.abs, None),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: function for name, (function, _) in ELEMENTWISE.items()},
    "minimum": lambda x, y: np.minimum(x, y),
    "maximum": lambda x, y: np.maximum(x, y),
    "center": center,
    "scale": scale,
    "poly": _polynomial,
    "ns": _natural_spline,
    "cr": _natural_spline,
    "bs": _b_spline,
    "C": _factor,
}
_QUOTED = re.compile(r"""'[^'"`\\\n\r]*'|`([^'"`\\\n\r]*)`""")  # harmless text, or a name
_NAME = re.compile(
    r"""'[^']*'|"[^"]*"|`(?P<quoted>[^`]*)`|(?<![\w.])(?P<dotted>[^\W\d]\w*(\.\w+)+)(?![\w.(])"""
)
_KEYWORDS = {"df", "knots", "degree", "reference", "lag"}
_SYNTAX = (
    *(ast.Name, ast.Load, ast.Constant, ast.Call, ast.keyword, ast.List, ast.Tuple),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.BitAnd, ast.BitOr),
    *(ast.UnaryOp, ast.USub, ast.UAdd),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


def parse(text: str) -> Any:
    """Parse a formula into formulaic's terms. Nothing is evaluated."""
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise SpecificationError(f"A formula is text of at most {MAX_LENGTH:,} characters.")
    if bar := re.search(r"\+?\s*(?<![\w.])\(([^|~]*?)\|+\s*[\w.`]+\s*\)", text):
        rest = (text[: bar.start()] + text[bar.end() :]).strip()
        raise SpecificationError(
            f"Random effects have their own argument, and Study names the id. In place of "
            f"{text!r}, write Marker({rest!r}, random={bar[1].strip()!r})."
        )
    try:
        quoted = _NAME.sub(_quote, text)
        _count_terms(DefaultFormulaParser().get_ast(quoted))
        return formulaic.Formula(quoted)
    except (FormulaicError, SyntaxError, RecursionError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise SpecificationError(f"Cannot read the formula {text!r}: {reason}") from None


def _quote(match: re.Match[str]) -> str:
    """Quote a name with dots, as R has them, so that it is a column and never an attribute."""
    name = match["quoted"] or match["dotted"]
    # Python rewrites letters such as the micro sign, and formulaic then loses the name.
    return f"`{unicodedata.normalize('NFKC', name)}`" if name else match[0]


def _count_terms(node: Any) -> float:
    """Bound the number of terms, and refuse too many before the parser tries to list them."""
    if not isinstance(node, ASTNode):
        return 1.0
    counts, symbol = [_count_terms(part) for part in node.args], node.operator.symbol
    count = sum(counts)
    if symbol in ("**", "^"):
        count = max(counts[0], 2) ** min(float(str(node.args[1])), 30)
    elif symbol in ("*", ":"):
        count = counts[0] * counts[1] + (count if symbol == "*" else 0)
    if count > MAX_TERMS:
        raise ValueError(f"it expands to more than {MAX_TERMS:,} terms.")
    return count


def syntax(factor: Factor, more: Any = ()) -> ast.expr:
    """Check a factor and return its syntax tree. `more` are further functions to allow."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return ast.Name(factor.expr)
    quoted: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        quoted[name := f"_quoted_{len(quoted)}"] = match[1]
        return name

    def refuse(reason: str) -> SpecificationError:
        return SpecificationError(f"Cannot use {factor.expr!r} in a formula: {reason}")

    # formulaic pastes a call's text into code, so nothing in it may end a string early.
    if re.search(r"""['"`\\\n\r#]""", _QUOTED.sub("", factor.expr)):
        raise refuse("text and names inside a function cannot hold quotes or backslashes.")
    try:
        tree = ast.parse(_QUOTED.sub(alias, factor.expr), mode="eval").body
    except (SyntaxError, RecursionError, ValueError):
        raise refuse("it is not an expression.") from None
    for node in ast.walk(tree):
        if problem := _problem(node, [*FUNCTIONS, *more]):
            raise refuse(problem)
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
    return tree


def _problem(node: ast.AST, functions: list[str]) -> str:
    match node:
        case ast.Call(func=ast.Attribute(attr=name)) if name in functions:
            return f"write {name}(...), with nothing before it."
        case ast.Call(func=ast.Name(id=name)) if name not in functions:
            return f"there is no function {name!r}. {suggest(name, functions)}"
        case ast.Call(func=function) if not isinstance(function, ast.Name):
            return f"the functions are {few(functions, 30)}."
        case ast.Call(func=ast.Name(id=name), args=arguments) if name in ELEMENTWISE:
            return "" if len(arguments) == 1 else f"{name} takes one argument."
        case ast.keyword(arg=name) if name not in _KEYWORDS:
            return f"there is no argument {name!r}. {suggest(name, _KEYWORDS)}"
        case ast.Name(id=name) if name.startswith("__"):
            return "a name cannot start with two underscores."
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


def columns_in(tree: ast.AST) -> list[str]:
    called = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and id(n) not in called]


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
