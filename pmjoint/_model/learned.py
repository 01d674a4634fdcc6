"""Writes out the knots, centres and scales that a formula learned from its study."""

import ast
import copy
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from .._formula.expressions import learned_state
from .._formula.formula import Formula
from .._formula.language import COUNT, called, column_nodes
from .coefficients import special_functions
from .curves import ASSOCIATION, as_columns

_LEARNING = ("center", "scale", "poly", "ns", "cr", "bs")


def learned_calls(formula: Formula) -> dict[str, dict[str, str]]:
    """For each factor with calls that learned something, give what to write for each call.

    That means the same on any study, and holds every digit.
    """
    found: dict[str, dict[str, str]] = {}
    # Format 1 had other natural splines, which no call gives today.
    if "transforms" not in formula.state or "is_format_1" in formula.state:
        return found
    curves = {k: as_columns(tree, special_functions())[0] for k, tree in formula.special.items()}
    for factor, tree in (formula.trees | curves).items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and called(node) in _LEARNING:
                state = learned_state(formula.state["transforms"], node)
                if explicit := _written_out(node, state):
                    found.setdefault(factor, {})[_text(node)] = explicit
    return found


def only_shifts(formula: Formula, factor: str) -> bool:
    """Say if all that a factor learned is a number to subtract from the whole of it."""
    tree = (formula.trees | formula.special)[factor]
    return called(tree) == "center" and len(learned_calls(formula)[factor]) == 1


def _written_out(call: ast.Call, state: dict[str, Any]) -> str | None:
    """Return None for a call that was given all that it would learn."""
    name, x = called(call), _text(call.args[0])
    if name in ("ns", "cr", "bs"):
        return _spline(call, x, state)
    if name == "poly":
        return _polynomial(x, state)
    centred = _minus(x, state["center"]) if state["center"] is not None else f"({x})"
    if state["scale"] is None:
        return f"I{centred}"
    return f"I({centred} / {float(state['scale'])!r})"


def _spline(call: ast.Call, x: str, state: dict[str, Any]) -> str | None:
    knots = [float(knot) for knot in state["knots"]]
    # A B-spline repeats each end once for each degree. Tied values may put more knots on one.
    repeats = min(knots.count(knots[0]), knots.count(knots[-1]))
    inner, given = knots[repeats:-repeats], {keyword.arg for keyword in call.keywords}
    if "boundary" in given and ("knots" in given or not inner):
        return None
    degree = f", degree={repeats - 1}" if called(call) == "bs" and repeats != 4 else ""
    return f"{called(call)}({x}, knots={inner}{degree}, boundary={[knots[0], knots[-1]]})"


def _polynomial(x: str, state: dict[str, Any]) -> str:
    """Follow the recurrence of orthogonal polynomials, in powers of x less its mean."""
    alpha, norms = state["alpha"], state["norms2"]
    before, monic, columns = Polynomial([0.0]), Polynomial([1.0]), []
    for k in range(len(alpha)):
        rise = norms[k] / norms[k - 1] if k else 0.0
        before, monic = monic, Polynomial([alpha[0] - alpha[k], 1.0]) * monic - rise * before
        constant, *weights = (monic.coef / np.sqrt(norms[k + 1])).tolist()
        powers = [f"{w!r} * {_minus(x, alpha[0])} ** {p}" for p, w in enumerate(weights, 1)]
        columns.append(f"I({' + '.join([repr(constant), *powers])})".replace("+ -", "- "))
    return " + ".join(columns)


def _minus(x: str, number: Any) -> str:
    return f"({x} {'-' if number >= 0 else '+'} {abs(float(number))!r})"


def _text(tree: ast.expr) -> str:
    """Write a part of a formula as a user would."""
    tree = copy.deepcopy(tree)
    for node in column_nodes(tree):
        if node.id.startswith(COUNT):
            node.id = f"count({node.id.removeprefix(COUNT)})"
        elif node.id.startswith(ASSOCIATION):
            node.id = node.id.removeprefix(ASSOCIATION)
        elif not node.id.isidentifier():
            node.id = f"`{node.id}`"
    return ast.unparse(tree)
