"""Finds the times at which functions of time change sign, for many functions at once."""

from collections.abc import Callable

import numpy as np

from .._typing import Floats, Ints

type Curves = Callable[[Ints, Floats], Floats]  # the values of these curves at these times

# In units of the horizon. Predictions may go far past it, and a log of time is quick near 0.
_GRID = np.r_[
    0, np.geomspace(1e-9, 1e-2, 8), np.linspace(0, 1, 65)[1:], np.geomspace(1, 1e6, 49)[1:]
]
_STEPS = 100  # enough to shrink any step of the grid to rounding error


def crossings(
    curves: Curves, count: int, horizon: float, jumps: tuple[Ints, Floats]
) -> tuple[Ints, Floats]:
    """Return the curve and the time of each change of sign, to machine precision.

    Changes are bracketed on a grid. Two within one step of it are found if the curve turns
    between them, or if one of its known `jumps`, by curve and time, lies between them.
    """
    curve, time = np.repeat(np.arange(count), len(_GRID)), np.tile(horizon * _GRID, count)
    for side in (1 - 1e-12, 1 + 1e-12):
        curve, time = _insert(curve, time, jumps[0], jumps[1] * side)
    values = curves(curve, time)
    turns = _turning_points(curves, curve, time, values)
    if len(turns[0]):
        curve, time = _insert(curve, time, *turns)
        values = curves(curve, time)
    signs = _sign(values)
    at = np.flatnonzero((np.diff(signs) != 0) & (np.diff(curve) == 0))
    return curve[at], _bisect(curves, curve[at], time[at], time[at + 1], signs[at])


def _sign(values: Floats) -> Floats:
    """Return -1, 0 or 1, and 2 where a curve has no value."""
    return np.where(np.isnan(values), 2.0, np.sign(values))


def _insert(curve: Ints, time: Floats, new_curve: Ints, new_time: Floats) -> tuple[Ints, Floats]:
    if not len(new_curve):
        return curve, time
    curve, time = np.r_[curve, new_curve], np.r_[time, new_time]
    order = np.lexsort((time, curve))
    return curve[order], time[order]


def _turning_points(
    curves: Curves, curve: Ints, time: Floats, values: Floats
) -> tuple[Ints, Floats]:
    """Where a curve nears 0 and turns back, find its turning point by ternary search."""
    sign = np.sign(values[1:-1])
    before, here, after = sign * values[:-2], sign * values[1:-1], sign * values[2:]
    at = np.flatnonzero((here < before) & (here <= after) & (curve[:-2] == curve[2:]))
    curve, low, high, sign = curve[at], time[at], time[at + 2], sign[at]
    for _ in range(_STEPS if len(at) else 0):
        left, right = low + (high - low) / 3, high - (high - low) / 3
        is_left = sign * curves(curve, left) <= sign * curves(curve, right)
        low, high = np.where(is_left, low, left), np.where(is_left, right, high)
    return curve, low


def _bisect(curves: Curves, curve: Ints, low: Floats, high: Floats, sign: Floats) -> Floats:
    """Find where each curve leaves the `sign` that it has at `low`."""
    for _ in range(_STEPS):
        middle = (low + high) / 2
        if ((middle == low) | (middle == high)).all():
            break
        is_same = _sign(curves(curve, middle)) == sign
        low, high = np.where(is_same, middle, low), np.where(is_same, high, middle)
    return np.where(sign == 0, low, high)
