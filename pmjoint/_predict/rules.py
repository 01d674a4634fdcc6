"""The ladders of quadrature rules from which each subject's predictions take theirs."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from .._quadrature.nodes import Nodes, gauss_hermite, in_every_lane, sobol
from .._simd.lanes import aligned
from .._typing import Floats

# Nodes along the direction of b that matters most, in which a risk can be as steep as a step.
_ALONG_FIRST = (5, 8, 13, 21, 35, 61, 111, 201, 401)
# Past this many, evenly spaced nodes follow a step better than Gauss-Hermite's, which spread out.
_MOST_GAUSS_HERMITE = 21
_REACH = 7.0  # sds, of evenly spaced nodes
# A Student-t marker leaves b tails that fall as a power, which Gauss-Hermite nodes do not reach.
# From this many nodes, they are then evenly spaced and `_stretched`. Their spacing is a power of
# their number. It was the cheapest that matched dense grids, for values with many slips.
_FEWEST_STRETCHED = 8
_SPACING, _SPACING_POWER, _WIDEST = 2.2, -0.38, 10.7  # the last is 60 sds once stretched
_STRETCH = 0.35
# Nodes along each of the next directions.
_ALONG_OTHERS = ((2, 2, 2), (4, 3, 3), (8, 5, 4), (13, 7, 5), (21, 11, 7), (41, 15, 8))
_GRID_DIRECTIONS = 1 + len(_ALONG_OTHERS[0])
# With more directions than a grid can have, these are the Sobol' points in all.
_SOBOL_POINTS = (256, 1024, 4096, 16384)
_LEAST_LOG_WEIGHT = -28.0  # the corners of a grid below this are left out
MOST_NODES = 20_000
DIRECTIONS = ("first", "others", "time")


class Rule(NamedTuple):
    """A step on each of three ladders, for a subject whose b needs nodes in `rank` directions."""

    rank: int
    first: int = 0
    others: int = 0
    time: int = 0
    has_heavy_tails: bool = False

    @classmethod
    def coarsest(cls, rank: int, has_heavy_tails: bool) -> Self:
        """With heavy tails, start where the rule that checks this one reaches into them."""
        step = int(has_heavy_tails)
        return cls(rank, step, step * (rank > 1), 0, has_heavy_tails)

    @property
    def is_random(self) -> bool:
        """Whether the nodes are Sobol' points, which differ from one draw to the next."""
        return self.rank > _GRID_DIRECTIONS

    def finer(self, directions: tuple[str, ...], finest_time: int) -> Self:
        """Go one step up each of these ladders, as far as they go."""
        others = _SOBOL_POINTS if self.is_random else _ALONG_OTHERS
        tops = {
            "first": len(_ALONG_FIRST) - 1 if self.rank and not self.is_random else 0,
            "others": len(others) - 1 if self.rank > 1 else 0,
            "time": finest_time,
        }
        rule = self
        for name in directions:
            if getattr(rule, name) < tops[name]:
                finer = rule._replace(**{name: getattr(rule, name) + 1})
                rule = finer if finer.is_random or len(finer._grid()[1]) <= MOST_NODES else rule
        return rule

    def nodes(self, tolerance: float) -> Nodes:
        """Return the nodes, to go around a mode that is found to this `tolerance`."""
        if self.is_random:
            points, corrections = _stretched_sobol(_SOBOL_POINTS[self.others], self.rank)
            log_weights = np.full(len(points), -np.log(len(points)))
            return Nodes(points, log_weights, tolerance, True, corrections=corrections)
        points, log_weights = self._grid()
        return Nodes(in_every_lane(points), log_weights, tolerance, True)

    def _grid(self) -> tuple[Floats, Floats]:
        return _grid(max(self.rank, 1), self.first, self.others, bool(self.has_heavy_tails))


def _stretched(z: Floats) -> tuple[Floats, Floats]:
    """Move standard normal nodes out to sinh(a z) / a, and give the log ratios of their weights."""
    points = np.sinh(_STRETCH * z) / _STRETCH
    return points, np.log(np.cosh(_STRETCH * z)) + (z**2 - points**2) / 2


def _line(count: int, has_heavy_tails: bool) -> tuple[Floats, Floats]:
    if has_heavy_tails and count >= _FEWEST_STRETCHED:
        reach = min(_SPACING * count**_SPACING_POWER * (count - 1) / 2, _WIDEST)
        even = np.linspace(-reach, reach, count)
        points, log_ratios = _stretched(even)
        log_weights = log_ratios - even**2 / 2
        return points[:, None], log_weights - logsumexp(log_weights)
    if count <= _MOST_GAUSS_HERMITE:
        return gauss_hermite((count,))
    points = np.linspace(-_REACH, _REACH, count)
    return points[:, None], -(points**2) / 2 - logsumexp(-(points**2) / 2)


@lru_cache(maxsize=128)
def _grid(rank: int, first: int, others: int, has_heavy_tails: bool) -> tuple[Floats, Floats]:
    """Return standard normal nodes, shape (nodes, rank), and their log weights."""
    points, log_weights = _line(_ALONG_FIRST[first], has_heavy_tails)
    for count in _ALONG_OTHERS[others][: rank - 1]:
        more, their_weights = _line(count, has_heavy_tails)
        points = np.c_[np.repeat(points, len(more), axis=0), np.tile(more, (len(points), 1))]
        log_weights = np.add.outer(log_weights, their_weights).ravel()
    is_kept = (log_weights > _LEAST_LOG_WEIGHT) | has_heavy_tails
    return points[is_kept], log_weights[is_kept]


@lru_cache(maxsize=8)
def _stretched_sobol(count: int, rank: int) -> tuple[Floats, Floats]:
    """Return points (count, rank, WIDTH), and the logs of their importance weights.

    The least normal directions are stretched. Otherwise a point far out in a long tail, such as a
    binary marker leaves, can get most of the weight.
    """
    z = sobol(count, rank, 0)
    points, corrections = aligned(count * rank).reshape(z.shape), aligned(count)
    points[:] = z
    points[:, :_GRID_DIRECTIONS], log_ratios = _stretched(z[:, :_GRID_DIRECTIONS])
    corrections[:] = log_ratios.sum(axis=1)
    return points, corrections
