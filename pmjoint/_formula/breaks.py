"""Finds the times at which a formula's columns jump or bend, where a time rule must break."""

import ast
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import Cohort
from .._quadrature.time import Breaks
from .._ragged import ragged, sort_keys, split_keys
from .._typing import Floats, Ints
from .crossings import crossings
from .expressions import is_visit_factor, learned_state
from .formula import Formula
from .language import called, columns_in

_ROWS = 4096  # distinct rows of covariates whose grids are held at once


class Switch(NamedTuple):
    """Two expressions. A column jumps or bends at the times when one passes the other."""

    left: ast.expr
    right: ast.expr
    is_knot: bool = False  # a spline's, where the column stays smooth

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(columns_in(self.left) + columns_in(self.right)))


class _Times(NamedTuple):
    common: list[float]
    own: list[tuple[Ints, Floats]]


# An area asks again for each run of subjects. What was found lasts as long as its cohort.
_FOUND: WeakKeyDictionary[Cohort, WeakKeyDictionary[Formula, dict[Any, _Times]]]
_FOUND = WeakKeyDictionary()


def find_breaks(
    cohort: Cohort,
    lagged: list[tuple[Formula, float]],
    horizon: float,
    at_knots: bool,
    own: list[tuple[Ints, Floats]],
) -> Breaks:
    """Add the breaks of formulas, each read at a lag, to subjects' `own`.

    `horizon` is the study's longest follow-up. Predictions and simulations may go past it.
    """
    common: list[float] = []
    own = list(own)
    for formula, lag in dict.fromkeys(lagged):
        found = _FOUND.setdefault(cohort, WeakKeyDictionary()).setdefault(formula, {})
        if (horizon, at_knots) not in found:
            found[horizon, at_knots] = _switching_times(formula, cohort, horizon, at_knots)
        times = found[horizon, at_knots]
        common += [lag + t for t in [0.0, *times.common] if t >= 0]
        own += [(subject, lag + t) for subject, t in [*formula.changes(cohort), *times.own]]
    keys = np.unique(np.concatenate([np.empty(0), *(sort_keys(subject, t) for subject, t in own)]))
    return Breaks(np.unique([t for t in common if t > 0]), *split_keys(keys))


def time_of_switch(formulas: list[Formula], cohort: Cohort, name: str, horizon: float) -> Floats:
    """Return the time at which each subject reaches a column that formulas compare with the time.

    In I(t > switch + 1), that is the column's own value. Where the column may be in other units,
    it is the first time at which a comparison changes, or 0 if none ever does.
    """
    time, first = cohort.names.time, np.full(len(cohort), np.inf)
    for formula in formulas:
        switches = _switches(formula, formula.covariate_trees, time)
        switches += [Switch(node.left, node.right) for node in formula.differences(time)]
        switches = [each for each in switches if not each.is_knot and name in each.columns]
        differences = [ast.BinOp(each.left, ast.Sub(), each.right) for each in switches]
        if any(_coefficient(node, name) * _coefficient(node, time) == -1 for node in differences):
            covariate = cohort.covariate(name, None)
            return covariate.values[covariate.timeline.bounds[:-1]]
        for switch in switches:
            np.minimum.at(first, *_by_subject(formula, switch, cohort, horizon))
    return np.where(np.isinf(first), 0.0, first)


def _coefficient(node: ast.expr, name: str) -> float:
    """Return a column's coefficient in a sum, or NaN if it is also in a product or a function."""
    match node:
        case ast.Name(id=own):
            return float(own == name)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
            sign = 1 if isinstance(op, ast.Add) else -1
            return _coefficient(left, name) + sign * _coefficient(right, name)
    return np.nan if name in columns_in(node) else 0.0


def _switches(formula: Formula, trees: list[ast.expr], time: str) -> list[Switch]:
    """List the switches in these parts of a formula that involve the time."""
    found = []
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Compare(left=left, comparators=others):
                found += [Switch(*sides) for sides in pairwise([left, *others])]
            case ast.Call(func=ast.Name(id="minimum" | "maximum"), args=[left, right]):
                found.append(Switch(left, right))
            case ast.Call(func=ast.Name(id="abs"), args=[x]):
                found.append(Switch(x, ast.Constant(0.0)))
            case ast.Call(args=[x, *_]) if called(node) in ("ns", "cr", "bs"):
                knots = learned_state(formula.state["transforms"], node).get("knots", ())
                found += [Switch(x, ast.Constant(float(knot)), True) for knot in set(knots)]
            case ast.Call(args=[x, *_]) if is_visit_factor(node, time):
                visits = learned_state(formula.state["transforms"], node)["levels"]
                found += [Switch(x, ast.Constant(visit)) for visit in visits]
    return [switch for switch in found if time in switch.columns]


def _switching_times(formula: Formula, cohort: Cohort, horizon: float, at_knots: bool) -> _Times:
    time, found = cohort.names.time, _Times([], [])
    if time in formula.columns and np.isfinite(cohort.held_from):
        found.common.append(cohort.held_from)
    for switch in _switches(formula, formula.covariate_trees, time):
        match switch:
            case Switch(is_knot=True) if not at_knots:
                pass
            case Switch(ast.Name(), ast.Constant(value=int() | float() as when)):
                found.common.append(float(when))
            case _ if switch.columns == [time]:
                one_row = pd.DataFrame(index=range(1))
                found.common.extend(_solve(formula, switch, one_row, time, horizon)[1])
            case _:
                found.own.append(_by_subject(formula, switch, cohort, horizon))
    return found


def _by_subject(
    formula: Formula, switch: Switch, cohort: Cohort, horizon: float
) -> tuple[Ints, Floats]:
    """Solve once for each distinct row of covariates, and keep the times at which it holds."""
    spells = [(np.arange(len(cohort)), np.zeros(len(cohort))), *formula.changes(cohort)]
    subject, start = map(np.concatenate, zip(*spells, strict=True))
    order = np.lexsort((start, subject))
    subject, start = subject[order], start[order]
    stop = np.where(np.diff(subject, append=-1) == 0, np.roll(start, -1), np.inf)

    time, frame = cohort.names.time, formula.frame(cohort, subject, np.nextafter(start, np.inf))
    frame = frame[[col.find(name, frame.columns) for name in switch.columns if name != time]]
    row = frame.groupby(list(frame), observed=True, sort=False).ngroup().to_numpy()
    distinct = frame.iloc[np.unique(row, return_index=True)[1]]
    solved, times = [], []
    for first in range(0, len(distinct), _ROWS):
        index, when = _solve(formula, switch, distinct.iloc[first : first + _ROWS], time, horizon)
        solved.append(first + index)
        times.append(when)

    bounds = np.searchsorted(np.concatenate(solved), np.arange(len(distinct) + 1))
    spell, step = ragged(np.diff(bounds)[row])
    when = np.concatenate(times)[bounds[row[spell]] + step]
    holds = (when > start[spell]) & (when < stop[spell])
    return subject[spell[holds]], when[holds]


def _solve(
    formula: Formula, switch: Switch, rows: pd.DataFrame, time: str, horizon: float
) -> tuple[Ints, Floats]:
    """Return the row of covariates and the time of each crossing, in order of row."""
    columns = {name: rows[name].array for name in rows}

    def difference(sides: Switch, row: Ints, when: Floats) -> Floats:
        values = {name: column[row] for name, column in columns.items()} | {time: when}
        evaluator = formula.evaluator(pd.DataFrame(values, copy=False))
        left, right = (np.asarray(evaluator.value(x), float) for x in (sides.left, sides.right))
        # A product changes sign when any of its factors does, as for the columns of a poly().
        return np.reshape(left - right, (len(row), -1)).prod(axis=1)

    # The switches inside this one come first, innermost first: its sides jump where they do.
    inner = [s for s in _switches(formula, [switch.left, switch.right], time) if not s.is_knot]
    jumps = found = np.empty(0, np.intp), np.empty(0)
    for each in [*reversed(inner), switch]:
        with np.errstate(all="ignore"):
            found = crossings(partial(difference, each), len(rows), horizon, jumps)
        jumps = np.r_[jumps[0], found[0]], np.r_[jumps[1], found[1]]
    return found
