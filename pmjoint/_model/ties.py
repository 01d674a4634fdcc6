"""How finely the times of events were recorded, as far as their ties show."""

import numpy as np

from .._typing import Bools, Floats

_SAME_TIME = 1e-9  # of the longest time; a gap between two whole days in years is this inexact
_ALIKE = 4  # times fewer events than its own, that a tied time's neighbours on a grid may have
_FEWEST_ON_GRID = 3
_LONE_HEAP = 0.05  # of its time: the width that is given to a heap of events that is on no grid


def rounding_widths(times: Floats) -> Floats:
    """Return the step of the grid to which each time seems rounded, or 0 if it is not tied.

    That is the distance to the nearest time with about as many events. So yearly heaps among
    times in days have a step of a year, and the other times one of a day.
    """
    return _grid_steps(times)[0]


def heavy_ties(times: Floats) -> int:
    """Count the repeats of each time that holds over a twentieth of the events."""
    counts = np.unique(times, return_counts=True)[1]
    return int((counts[counts > len(times) / 20] - 1).sum())


def exposed_ties(times: Floats, start: float, horizon: float) -> int:
    """Count the `heavy_ties` at which a spline can spike, however far apart its knots are.

    On a grid, a spike would cost the events on either side. A lone heap has no such neighbours,
    and nor has one at either end of the spline.
    """
    _, index, counts = np.unique(times, return_inverse=True, return_counts=True)
    is_exposed = ~_grid_steps(times)[1] | (times <= start) | (times >= horizon)
    chosen = times[is_exposed & (counts[index] > len(times) / 20)]
    return len(chosen) - len(np.unique(chosen))


def _grid_steps(times: Floats) -> tuple[Floats, Bools]:
    """Return the `rounding_widths`, and mark the tied times that are on a grid."""
    if not len(times) or not times.max() > 0:
        return np.zeros(len(times)), np.zeros(len(times), bool)
    keys = np.round(times / (_SAME_TIME * times.max()))
    _, first, index, counts = np.unique(keys, True, True, True)
    distinct, widths = times[first], np.zeros(len(first))
    is_on_grid = np.zeros(len(first), bool)
    for count in np.unique(counts[counts > 1]):
        tied, grid = distinct[counts == count], distinct[counts * _ALIKE >= count]
        if len(grid) >= _FEWEST_ON_GRID:
            widths[counts == count] = _nearest(tied, grid)
            is_on_grid[counts == count] = True
        else:
            widths[counts == count] = np.maximum(_nearest(tied, distinct), _LONE_HEAP * tied)
    return widths[index], is_on_grid[index]


def _nearest(times: Floats, grid: Floats) -> Floats:
    """Return the distance from each of these times to the next one in `grid`, or to 0."""
    gaps = np.diff(grid, prepend=0.0 if grid[0] > 0 else -np.inf, append=np.inf)
    place = np.searchsorted(grid, times)
    return np.minimum(gaps[place], gaps[place + 1])
