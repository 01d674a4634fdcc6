"""Cuts each unit's future into panels, with two Gauss-Legendre nodes in each."""

from typing import NamedTuple

import numpy as np

from .._ragged import ragged, sort_keys
from .._typing import Floats, Ints

_NODES = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)
_LEAST_PANELS = 2  # over a unit's whole future, at the first level
# Towards a time at which a hazard may be infinite, panels shrink by this ratio, and nodes are even
# in this root of the time since then. A Weibull hazard is then smooth in every panel.
_RATIO, _ROOT = 4.0, 4
_SHRINKING = 5  # panels at the first level, and two more at each other


class Panels(NamedTuple):
    """The nodes, in order of unit and time. Times count from each unit's own start."""

    unit: Ints
    time: Floats
    weight: Floats
    bounds: Ints  # (units, steps + 1): the first node of each step


def make_panels(
    ends: Floats, cuts: tuple[Ints, Floats], since_pole: Floats | None, level: int, splits: int
) -> Panels:
    """Cover steps that run from 0 to the first of the `ends`, and then from each to the next.

    Parameters
    ----------
    ends : (units, steps)
    cuts
        The units and times at which a hazard may jump or bend. No panel goes across one.
    since_pole : (units,), optional
        How long before its start a unit's hazard may be infinite.
    level
        How closely panels crowd towards such a time.
    splits
        The number of panels that replace each of the widest that are allowed.
    """
    units, steps = ends.shape
    everyone, span = np.arange(units), ends[:, -1]
    owner, time = cuts
    if since_pole is not None:
        shares = _RATIO ** -np.arange(1.0, 1 + _SHRINKING + 2 * level)
        crowded = np.outer(since_pole + span, shares) - since_pole[:, None]
        owner, time = np.r_[owner, np.repeat(everyone, len(shares))], np.r_[time, crowded.ravel()]
    is_inside = (time > 0) & (time < span[owner])
    owner = np.r_[everyone, np.repeat(everyone, steps), owner[is_inside]]
    time = np.r_[np.zeros(units), ends.ravel(), time[is_inside]]
    is_end = np.zeros(len(time), bool)
    is_end[units : units + ends.size] = True
    order = np.argsort(sort_keys(owner, time), kind="stable")
    owner, time, steps_done = owner[order], time[order], np.cumsum(is_end[order])

    first = np.flatnonzero((np.diff(owner) == 0) & (np.diff(time) > 0))
    owner, low, high, step = owner[first], time[first], time[first + 1], steps_done[first]
    counts = splits * np.ceil(_LEAST_PANELS * (high - low) / span[owner] - 1e-9).astype(np.intp)
    counts = np.maximum(counts, splits)
    stretch, position = ragged(counts)
    root, shift = (1, np.zeros(units)) if since_pole is None else (_ROOT, since_pole)
    low, high = ((each + shift[owner]) ** (1 / root) for each in (low, high))
    width = ((high - low) / counts)[stretch, None]
    nodes = low[stretch, None] + width * (position[:, None] + _NODES)
    weight = width / 2 * root * nodes ** (root - 1)
    unit = np.repeat(owner[stretch], 2)
    totals = np.r_[0, np.cumsum(2 * np.bincount(step[stretch], minlength=units * steps))]
    bounds = totals[everyone[:, None] * steps + np.arange(steps + 1)]
    return Panels(unit, np.maximum(nodes.ravel() ** root - shift[unit], 0), weight.ravel(), bounds)
