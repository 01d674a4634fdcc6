"""Follows subjects through their events: their state, clocks and counts, and their episodes."""

from typing import NamedTuple

import numpy as np

from .._data.episodes import Episodes
from .._data.outcomes import Events, Outcomes
from .._ragged import sort_keys
from .._typing import Bools, Floats, Ints
from .graph import STUDY_CLOCK, Graph, RiskSet

_BEGIN, _RESUME, _EVENT, _PAUSE, _END = range(5)  # at one time, they come in this order
_LONG_AGO = -1e300


class Situation(NamedTuple):
    """All of a subject's past that a hazard can depend on."""

    state: Ints
    origins: Floats  # (subjects, 1 + kinds): the start of each clock but the study's
    counts: Floats  # (subjects, kinds)
    paused: Ints  # the kind of event whose stay goes on, or -1

    def origin(self, risk_set: RiskSet) -> Floats:
        if risk_set.clock == STUDY_CLOCK:
            return np.zeros(len(self.state))
        return self.origins[:, risk_set.clock]

    def counted(self, graph: Graph, risk_set: RiskSet) -> Floats:
        """Return the counts that these hazards read, shape (subjects, any)."""
        return self.counts[:, [graph.kind_of(name) for name in risk_set.counted]]


def _latest(marked: Bools) -> Ints:
    """Find the last marked position at or before each."""
    return np.maximum.accumulate(np.where(marked, np.arange(len(marked)), 0))


def states_before(graph: Graph, events: Events) -> Ints:
    """Return the state in which each event happened."""
    is_first = np.diff(events.subject, prepend=-1) != 0
    began = np.roll(graph.changes_state[events.kind], 1) & ~is_first
    return np.where(began, 1 + np.roll(events.kind, 1), 0)[_latest(is_first | began)]


class Courses:
    """Each subject's points in time, in order. A stretch runs from one point to the next.

    Every event counts as exact, at its `time`.
    """

    def __init__(self, graph: Graph, outcomes: Outcomes) -> None:
        self.graph, self.entry = graph, outcomes.entry
        events, pauses, everyone = outcomes.events, outcomes.pauses, np.arange(len(outcomes.end))
        is_over, nothing = pauses.stop <= outcomes.end[pauses.subject], np.full(len(everyone), -1)
        parts = {
            _BEGIN: (everyone, np.full(len(everyone), _LONG_AGO), nothing),
            _RESUME: (pauses.subject[is_over], pauses.stop[is_over], pauses.kind[is_over]),
            _EVENT: (events.subject, events.time, events.kind),
            _PAUSE: (pauses.subject, pauses.start, pauses.kind),
            _END: (everyone, outcomes.end, nothing),
        }
        subject, time, kind = map(np.concatenate, zip(*parts.values(), strict=True))
        order = np.argsort(sort_keys(subject, time), kind="stable")
        self._subject, self._time, self._kind = subject[order], time[order], kind[order]
        self._role = np.repeat(list(parts), [len(part[0]) for part in parts.values()])[order]
        self._begins, self._is_event = self._role == _BEGIN, self._role == _EVENT
        self._moved = _latest(self._begins | (self._is_event & graph.changes_state[self._kind]))
        self._state = 1 + self._kind[self._moved]
        self._is_paused = self._so_far(1 * (self._role == _PAUSE) - (self._role == _RESUME)) > 0

    def _so_far(self, steps: Ints | Bools) -> Ints:
        total = np.cumsum(steps)
        return total - total[self._begins][self._subject]

    def _count(self, kind: int) -> Ints:
        return self._so_far(self._is_event & (self._kind == kind))

    def _origin(self, clock: int) -> Floats:
        if clock == STUDY_CLOCK:
            return np.zeros(len(self._time))
        restarts = _latest(self._begins | (self._kind == clock - 1)) if clock else self._moved
        return np.where(self._begins, 0.0, self._time)[restarts]

    def episodes(self, risk_set: RiskSet, start: Floats) -> Episodes:
        """Return the time at risk. It counts from `start`, or from entry if it is recurrent."""
        graph, since = self.graph, self.entry if risk_set.is_recurrent else start
        # The stretch of interest ends at point i + 1, under what held after point i.
        i = np.flatnonzero(self._role[:-1] != _END)
        history, stop = self._subject[i], self._time[i + 1]
        begin = np.maximum(self._time[i], since[history])
        hazard = graph.hazard_of[self._state[i], self._kind[i + 1]]
        is_own = self._is_event[i + 1] & np.isin(hazard, risk_set.hazards)
        kept = graph.at_risk[self._state[i], risk_set.hazards[0]] & (stop > since[history])
        kept &= ((stop > begin) | is_own) & ~(self._is_paused[i] & risk_set.pauses)
        # An event is no part of the count that another at the same time sees.
        earlier = _latest(self._begins | (np.diff(self._time, append=np.inf) != 0))[i]
        counts = [self._count(graph.kind_of(name))[earlier] for name in risk_set.counted]
        counts_by_episode = np.reshape(np.array(counts, float), (len(counts), len(i))).T
        origin, event = self._origin(risk_set.clock)[i], np.where(is_own, hazard, -1)
        episodes = Episodes(history, begin, stop, origin, counts_by_episode, event)
        return episodes.where(kept).joined()

    def at(self, subject: Ints, time: Floats, just_before: bool) -> Situation:
        keys, side = sort_keys(self._subject, self._time), "left" if just_before else "right"
        i = np.searchsorted(keys, sort_keys(subject, time), side) - 1  # type: ignore[call-overload]
        kinds = range(len(self.graph.statuses))
        origins = np.array([self._origin(clock)[i] for clock in range(1 + len(kinds))]).T
        counts = np.reshape(
            np.array([self._count(e)[i] for e in kinds], float), (len(kinds), len(i))
        ).T
        pause = self._kind[_latest(self._role == _PAUSE)[i]]
        return Situation(self._state[i], origins, counts, np.where(self._is_paused[i], pause, -1))
