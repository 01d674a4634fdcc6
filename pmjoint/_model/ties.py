"""What tied times of events show about how they were recorded."""

from typing import NamedTuple, Self

import numpy as np

from .._typing import Bools, Floats

_SAME_TIME = 1e-9  # of the longest time, since differences of days in years are not exactly equal
_HEAVY = 1 / 20  # of the events
_ALIKE = 4  # a tied time's neighbours on a grid have at least a quarter as many events
_FEWEST_ON_GRID = 3
_LONE_WIDTH = 0.05  # of a lone heap's time, so that risks are right a tenth of it later


class Rounding(NamedTuple):
    """For each time, the step of the grid to which it seems rounded, or 0 if it is not tied.

    The step is the distance to the nearest time with about as many events. So yearly heaps among
    times in days have a step of a year, and the other times one of a day. A heap with too few such
    neighbours is lone, as when many events are put at day 100, and is given a narrow step.
    """

    step: Floats
    is_lone: Bools

    @classmethod
    def of(cls, times: Floats) -> Self:
        if not times.any():
            return cls(np.zeros(len(times)), np.ones(len(times), bool))
        keys = np.round(times / (_SAME_TIME * times.max()))
        _, first, index, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        distinct, steps, is_lone = times[first], np.zeros(len(first)), np.zeros(len(first), bool)
        for count in np.unique(counts[counts > 1]):
            tied, grid = distinct[counts == count], distinct[counts * _ALIKE >= count]
            if len(grid) >= _FEWEST_ON_GRID:
                steps[counts == count] = _nearest(tied, grid)
            else:
                steps[counts == count] = np.maximum(_nearest(tied, distinct), _LONE_WIDTH * tied)
                is_lone[counts == count] = True
        return cls(steps[index], is_lone[index])


def _nearest(times: Floats, grid: Floats) -> Floats:
    """Return the distance from each of these times to its nearest neighbour in `grid`, or to 0."""
    gaps = np.diff(grid, prepend=0.0 if grid[0] > 0 else -np.inf, append=np.inf)
    place = np.searchsorted(grid, times)
    return np.minimum(gaps[place], gaps[place + 1])


def heavy_ties(times: Floats, among: Bools | None = None) -> int:
    """Count the repeats of each time that holds over a twentieth of the events."""
    counts = np.unique(times if among is None else times[among], return_counts=True)[1]
    return int((counts[counts > _HEAVY * len(times)] - 1).sum())


def exposed_ties(times: Floats, start: float, horizon: float) -> int:
    """Count the `heavy_ties` at which a spline can spike, however far apart its knots are.

    On a grid, a spike would cost the events on either side. A lone heap has no such neighbours,
    and nor has one at either end of the spline.
    """
    if not heavy_ties(times):
        return 0
    return heavy_ties(times, Rounding.of(times).is_lone | (times <= start) | (times >= horizon))
