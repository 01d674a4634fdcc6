"""The ladders of quadrature rules from which each subject's predictions take theirs."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from .._quadrature.nodes import gauss_hermite, sobol
from .._typing import Floats

# Nodes along the direction of b that matters most, in which a risk can be as steep as a step.
_ALONG_FIRST = (5, 8, 13, 21, 35, 61, 111, 201, 401)
# Past this many, evenly spaced nodes follow a step better than Gauss-Hermite's, which spread out.
_MOST_GAUSS_HERMITE = 21
_REACH = 7.0  # sds, of evenly spaced nodes
# Nodes along each of the next directions, and for more directions than that, Sobol' points in all.
_ALONG_OTHERS = ((3, 2, 2), (5, 3, 3), (8, 5, 4), (13, 7, 5), (21, 11, 7), (41, 15, 8))
_SOBOL_POINTS = (32, 128, 512, 2048)
_LEAST_LOG_WEIGHT = -28.0  # the corners of a grid below this are left out
MOST_NODES = 20_000
DIRECTIONS = ("first", "others", "time")


class Rule(NamedTuple):
    """A step on each of three ladders, for a subject whose b needs nodes in `rank` directions."""

    rank: int
    first: int = 0
    others: int = 0
    time: int = 0

    def finer(self, directions: tuple[str, ...], finest_time: int) -> Self:
        """Go one step up each of these ladders, as far as they go."""
        others = _SOBOL_POINTS if self.rank > 1 + len(_ALONG_OTHERS[0]) else _ALONG_OTHERS
        tops = {
            "first": len(_ALONG_FIRST) - 1 if self.rank else 0,
            "others": len(others) - 1 if self.rank > 1 else 0,
            "time": finest_time,
        }
        rule = self
        for name in directions:
            if getattr(rule, name) < tops[name]:
                finer = rule._replace(**{name: getattr(rule, name) + 1})
                rule = finer if len(finer.nodes()[1]) <= MOST_NODES else rule
        return rule

    def nodes(self) -> tuple[Floats, Floats]:
        """Return standard normal nodes, shape (nodes, rank), and their log weights."""
        return _nodes(max(self.rank, 1), self.first, self.others)


def _line(count: int) -> tuple[Floats, Floats]:
    if count <= _MOST_GAUSS_HERMITE:
        return gauss_hermite((count,))
    points = np.linspace(-_REACH, _REACH, count)
    return points[:, None], -(points**2) / 2 - logsumexp(-(points**2) / 2)


@lru_cache(maxsize=128)
def _nodes(rank: int, first: int, others: int) -> tuple[Floats, Floats]:
    if rank > 1 + len(_ALONG_OTHERS[0]):
        count = _SOBOL_POINTS[others]
        count = max(count, 2 ** int(np.ceil(np.log2(4 * rank))))  # or they would not span b
        factors = [(sobol(count, rank - 1, 0)[..., 0], np.full(count, -np.log(count)))]
    else:
        factors = [_line(count) for count in _ALONG_OTHERS[others][: rank - 1]]
    points, log_weights = _line(_ALONG_FIRST[first])
    for more, their_weights in factors:
        points = np.c_[np.repeat(points, len(more), axis=0), np.tile(more, (len(points), 1))]
        log_weights = np.add.outer(log_weights, their_weights).ravel()
    is_kept = log_weights > _LEAST_LOG_WEIGHT
    return points[is_kept], log_weights[is_kept]
