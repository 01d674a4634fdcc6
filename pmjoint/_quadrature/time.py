"""Nodes and weights for integrals over time."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import roots_jacobi, roots_sh_legendre

from .._ragged import ragged, sort_keys, split_keys
from .._typing import Bools, Floats, Ints


@cache
def _unit_rule(count: int, closed: bool) -> tuple[Floats, Floats]:
    """Return Gauss-Legendre nodes and weights on (0, 1), or if `closed`, Gauss-Radau on (0, 1]."""
    if not closed:
        return roots_sh_legendre(count)
    x, w = roots_jacobi(count - 1, 1, 0)
    # Just short of 1, so that rounding cannot put the node past a jump at the end.
    return np.r_[(1 + x) / 2, 1 - 1e-10], np.r_[w / (1 - x) / 2, count**-2]


class Breaks(NamedTuple):
    """Times at which an integrand may jump: for everyone, and by subject in sorted order."""

    common: Floats
    subject: Ints
    time: Floats
    knots: Floats = np.empty(0)  # on the baselines' clock

    def mirrored(self) -> Breaks:
        """Return those of the function of minus the time, for knots on the study's clock."""
        return Breaks(-np.r_[self.common, self.knots], self.subject, -self.time)


def shared_knots(splines: list[Floats]) -> Floats:
    """Return times as close together as the closest knots of any of these splines, and no closer.

    Each spline's knots include its ends. A rule that breaks at these times sees all of their
    peaks, with far fewer nodes than one that breaks at every knot.
    """
    every = np.unique(np.concatenate(splines))
    # How many of its own gaps each spline passes between one knot of any spline and the next.
    steps = [np.diff(np.interp(every, knots, np.arange(len(knots)))) for knots in splines]
    passed = np.r_[0, np.max(steps, axis=0).cumsum()]
    return np.interp(np.linspace(0, passed[-1], round(passed[-1]) + 1), passed, every)


def time_rule(
    subject: Ints,
    start: Floats,
    end: Floats,
    breaks: Breaks,
    nodes: int,
    horizon: float,
    singular: bool = False,
    closed: Bools | None = None,
    origin: Floats | None = None,
) -> tuple[Ints, Floats, Floats]:
    """Return each node's interval, time and weight, for the intervals (start, end].

    An interval as long as `horizon` gets `nodes` Gauss-Legendre nodes, and a shorter one fewer.
    They are shared among the stretches between its breaks, with some in each. If the integrand
    may be `singular` at 0, they are placed on a root of time, which makes it smooth.

    A `closed` interval has a node at its end. An event there needs one: otherwise a hazard could
    spike at the event unseen by the rule, and the computed likelihood would have no maximum.

    With an `origin` for each interval, that is the 0 above, and the nodes' times count from it.
    """
    low, high = (np.searchsorted(breaks.subject, subject, side) for side in ("left", "right"))
    own, step = ragged(high - low)
    every = np.arange(len(subject))
    owner = np.r_[own, np.repeat(every, len(breaks.common))]
    cuts = np.r_[breaks.time[low[own] + step], np.tile(breaks.common, len(subject))]
    if origin is not None:
        start, end, cuts = start - origin, end - origin, cuts - origin[owner]
    owner = np.r_[owner, np.repeat(every, len(breaks.knots))]
    cuts = np.r_[cuts, np.tile(breaks.knots, len(subject))]
    inside = (cuts > start[owner]) & (cuts < end[owner])
    keys = sort_keys(np.r_[every, every, owner[inside]], np.r_[start, end, cuts[inside]])
    interval, edge = split_keys(np.sort(keys))
    is_stretch = (np.diff(interval) == 0) & (np.diff(edge) > 0)
    interval, a, b = interval[:-1][is_stretch], edge[:-1][is_stretch], edge[1:][is_stretch]

    power = 2 + nodes // 10 if singular else 1
    a, b = (a / horizon) ** (1 / power), (b / horizon) ** (1 / power)
    whole = np.bincount(interval, b - a)[interval]
    counts = np.ceil(nodes * (b - a) / np.sqrt(whole + 1e-300) - 1e-9).astype(np.intp)
    counts = np.clip(counts, max(2, 1 + nodes // 5), 4 * nodes)
    if singular:
        counts[a == 0] = np.maximum(counts[a == 0], nodes)
    stretch, step = ragged(counts)
    is_closed = np.zeros(len(counts), np.intp)
    if closed is not None:
        is_closed[closed[interval] & (np.diff(interval, append=-1) != 0)] = 1
    distinct, kind = np.unique(2 * counts + is_closed, return_inverse=True)
    rules = np.zeros((2, len(distinct), counts.max(initial=0)))
    for i, key in enumerate(distinct.tolist()):
        rules[:, i, : key // 2] = _unit_rule(key // 2, bool(key % 2))
    x, w = rules[:, kind[stretch], step]
    s, width = a[stretch] + (b - a)[stretch] * x, (b - a)[stretch]
    return interval[stretch], horizon * s**power, horizon * w * width * power * s ** (power - 1)
