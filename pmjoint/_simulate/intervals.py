"""Gives a time to each event that is known only to lie in an interval."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from .._data.outcomes import Outcomes
from .._model.graph import Graph
from .._typing import Bools, Floats

_PIECES = 8  # enough for the curve's rough shape, which is all that its users need
_ITERATIONS = 30
_GOLDEN = (np.sqrt(5) - 1) / 2


def _fractions(after: Floats, time: Floats) -> Floats:
    """Return a number in (0, 1) for each interval. Those of like intervals are evenly spread."""
    rank = np.argsort(np.lexsort([time, after]))
    return (0.5 + _GOLDEN * rank) % 1


class RoughHazard(NamedTuple):
    """A piecewise constant hazard, estimated from the study alone and not from the model."""

    edges: Floats
    totals: Floats  # the cumulative hazard at the edges

    @classmethod
    def until_first(cls, outcomes: Outcomes, chosen: Bools, end: Floats) -> Self:
        """Estimate the hazard of each subject's first chosen event, with censoring at `end`.

        This is the EM algorithm: place the events in their intervals, count, and repeat.
        """
        entry, events = outcomes.entry, outcomes.events
        events = events.where(chosen & (events.time > entry[events.subject]))
        events = events.where(np.diff(events.subject, prepend=-1) != 0)
        span = np.array([entry.min(), outcomes.end.max()])
        if not len(events.time):
            return cls(span, np.array([0.0, 1e-6]))
        cuts = np.quantile((events.after + events.time) / 2, np.arange(1, _PIECES) / _PIECES)
        edges, stop = np.union1d(span, cuts), end.copy()
        stop[events.subject] = events.time
        overall = len(events.time) / (stop - entry).sum()
        hazard = cls(edges, overall * (edges - edges[0]))
        fractions = _fractions(events.after, events.time)
        for _ in range(_ITERATIONS if (events.after < events.time).any() else 1):
            stop[events.subject] = times = hazard.quantile(events.after, events.time, fractions)
            exposure = np.diff([np.clip(edge, entry, stop).sum() for edge in edges])
            # Half an event at the overall rate keeps every piece's rate above 0.
            rates = (np.histogram(times, edges)[0] + 0.5) / (exposure + 0.5 / overall)
            hazard = cls(edges, np.r_[0, np.cumsum(rates * np.diff(edges))])
        return hazard

    def survival(self, start: Floats, stop: Floats) -> Floats:
        """Return the chance of no event by `stop`, given none by `start`."""
        return np.exp(self._total(start) - self._total(stop))

    def quantile(self, after: Floats, time: Floats, fraction: Floats) -> Floats:
        """Return a quantile of the time of an event that lies in (after, time]."""
        total = self._total(after) - np.log1p(-fraction * (1 - self.survival(after, time)))
        return np.clip(np.interp(total, self.totals, self.edges), after, time)

    def _total(self, time: Floats) -> Floats:
        return np.interp(time, self.edges, self.totals)


def spread_evenly(graph: Graph, outcomes: Outcomes) -> Outcomes:
    """Make every event exact, by spreading those of each kind evenly over their intervals."""
    events, time = outcomes.events, outcomes.events.time.copy()
    is_inexact = (events.after < events.time) & (events.time > outcomes.entry[events.subject])
    if not is_inexact.any():
        return outcomes
    for kind in np.unique(events.kind[is_inexact]):
        own = is_inexact & (events.kind == kind)
        after = events.after[own]
        time[own] = after + _fractions(after, time[own]) * (time[own] - after)
    return _with_times(graph, outcomes, time)


def spread_by_hazard(graph: Graph, outcomes: Outcomes) -> Outcomes:
    """Make every event exact, at a time as likely as the study's `RoughHazard` says."""
    events, time = outcomes.events, outcomes.events.time.copy()
    is_inexact = (events.after < events.time) & (events.time > outcomes.entry[events.subject])
    if not is_inexact.any():
        return outcomes
    for is_last in np.unique(graph.is_absorbing[events.kind[is_inexact]]):
        own = is_inexact & (graph.is_absorbing[events.kind] == is_last)
        after, hazard = events.after[own], hazard_at_checks(graph, outcomes, is_last)
        time[own] = hazard.quantile(after, time[own], _fractions(after, time[own]))
    return _with_times(graph, outcomes, time)


def hazard_at_checks(graph: Graph, outcomes: Outcomes, is_last: bool) -> RoughHazard:
    """Return the hazard of the event that ends follow-up, or else of a hidden transition."""
    events = outcomes.events
    ends = graph.is_absorbing[events.kind]
    if is_last:
        return RoughHazard.until_first(outcomes, ends, outcomes.end)
    return RoughHazard.until_first(outcomes, ~ends & (events.after < events.time), outcomes.seen)


def _with_times(graph: Graph, outcomes: Outcomes, time: Floats) -> Outcomes:
    """Move the events to these times, but keep transitions in order and the last event last."""
    events, end = outcomes.events, outcomes.end.copy()
    latest = pd.Series(time).groupby(events.subject).cummax().to_numpy()
    moves, ends = graph.changes_state[events.kind], graph.is_absorbing[events.kind]
    time[moves] = pd.Series(time[moves]).groupby(events.subject[moves]).cummax()
    time[ends] = end[events.subject[ends]] = latest[ends]
    return outcomes._replace(
        end=end,
        seen=np.minimum(outcomes.seen, end),
        events=events._replace(after=time, time=time),
        pauses=outcomes.pauses.where(outcomes.pauses.start <= end[outcomes.pauses.subject]),
    )
