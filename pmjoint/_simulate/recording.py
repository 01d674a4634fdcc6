"""Records simulated events as the study recorded its own: rounded, at checks, or with no cause."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from .._data.outcomes import Events, Outcomes
from .._model.courses import states_before
from .._model.graph import Graph
from .._model.outcomes import is_seen_at_visits
from .._model.records import Records
from .._ragged import sort_keys, split_keys
from .._typing import Bools, Floats
from .attendance import NEVER, Attendance, row_keys, value_keys
from .checks import CheckIntervals, LastChecks, are_visits
from .intervals import hazard_at_checks, spread_by_hazard
from .rounding import Rounding
from .times import Keys, around

_FEWEST_INTERVALS = 20  # a cause with fewer is taken to share the other causes' checks


class Planned(NamedTuple):
    """What would happen to a run of subjects if they had no event."""

    rows: Keys  # of the visits table
    values: Keys  # the visits with a marker's value
    censoring: Floats
    closing: Floats  # no check comes later


class Recorded(NamedTuple):
    outcomes: Outcomes
    values_until: Floats  # by subject


@dataclass(frozen=True, eq=False)
class Recording:
    """All that is learned from a study about how it recorded its events."""

    graph: Graph
    hidden: list[int]
    unknown: float  # the share of last events without a cause
    inexact: Floats  # by kind: the share of last events that are found at a check
    watched: float  # the share of subjects whose hidden transitions have exact times
    intervals: dict[int, CheckIntervals]  # for the kinds whose checks are not the visits
    last_checks: LastChecks | None
    every_row_is_check: bool  # and not just those with a value
    rounding: Rounding
    attendance: Attendance
    # For each of the study's subjects, how far its record shows what was planned for it:
    uncensored_until: Floats
    visits_until: Floats

    @classmethod
    def learn(cls, records: Records) -> Self:
        graph, hidden, outcomes = records.design.graph, records.design.hidden, records.outcomes
        is_new = outcomes.events.time > outcomes.entry[outcomes.events.subject]
        events, exact = outcomes.events.where(is_new), spread_by_hazard(graph, outcomes)
        last = events.where(graph.is_absorbing[events.kind])
        kinds, is_inexact = range(len(graph.statuses) + 1), last.after < last.time
        overall = _share(is_inexact)
        inexact = np.array([_share(is_inexact[last.kind == kind], overall) for kind in kinds])
        moves = events.where(np.isin(events.kind, hidden))
        # Exact transitions are never lost, so their share alone would be too high.
        watched = min(_share(moves.after == moves.time), _share(outcomes.seen == outcomes.end))

        intervals, every_row_is_check = _learn_checks(records, events, inexact, watched)
        last_checks = None
        if hidden and hidden[0] in intervals and records.cohort.names.last_seen is not None:
            last_checks = LastChecks.learn(graph, hidden, outcomes, exact.end, watched)
        at_visits = set(events.kind[events.after < events.time].tolist()) - set(intervals)
        attendance = Attendance.learn(records, at_visits)
        rounding = Rounding.learn(graph, outcomes)

        # Visits may be missing from the last check before an event, or within its rounding.
        shown = np.where(events.after < events.time, 0, -rounding.units[events.kind]) + events.after
        shown = np.where(np.isin(events.kind, list(at_visits)), exact.events.time[is_new], shown)
        stops, visits_until = attendance.stops[events.kind] != NEVER, outcomes.end.copy()
        np.minimum.at(visits_until, events.subject[stops], shown[stops])
        return cls(
            graph=graph,
            hidden=hidden,
            unknown=_share(last.kind == len(graph.statuses)),
            inexact=inexact * graph.is_absorbing,
            watched=watched,
            intervals=intervals,
            last_checks=last_checks,
            every_row_is_check=every_row_is_check,
            rounding=rounding,
            attendance=attendance,
            uncensored_until=exact.end,
            visits_until=np.maximum(visits_until, outcomes.entry),
        )

    def apply(
        self, true: Outcomes, planned: Planned, direction: float, rng: np.random.Generator
    ) -> Recorded:
        """Record a run of subjects' events. Times are rounded in the given `direction`."""
        graph, events = self.graph, true.events
        is_watched = rng.random(len(true.end)) < self.watched
        at_check = rng.random(len(events.time)) < self.inexact[events.kind]
        at_check |= np.isin(events.kind, self.hidden) & ~is_watched[events.subject]
        at_check &= events.time > true.entry[events.subject]
        timed, is_kept = self.rounding.apply(graph, true, planned.censoring, ~at_check, direction)
        at_check, true_time = at_check[is_kept], events.time[is_kept]
        ends = graph.is_absorbing[timed.events.kind]

        outcomes, is_lost = timed, np.zeros(len(ends), bool)
        if self.hidden:
            outcomes, is_lost = self._find_hidden(timed, at_check & ~ends, planned, rng)
        if (at_check & ends).any():
            outcomes = self._find_last(outcomes, at_check & ends, is_lost, planned, rng)
        seen = np.where(is_watched | (not self.hidden), outcomes.end, outcomes.seen)
        events = outcomes.events.where(~is_lost)
        until = self.attendance.values_until(events, true_time[~is_lost], outcomes)

        cause, ends = outcomes.cause.copy(), graph.is_absorbing[events.kind]
        is_unknown = ends & (rng.random(len(ends)) < self.unknown)
        cause[events.subject[is_unknown]] = len(graph.statuses)
        events = events._replace(kind=np.where(is_unknown, len(graph.statuses), events.kind))
        events = events.where(np.lexsort([ends, events.time, events.subject]))
        return Recorded(outcomes._replace(seen=seen, cause=cause, events=events), until)

    def _visits(self, planned: Planned, events: Events) -> Keys:
        """Return the visits that are checks: those planned, and those that a hazard gave."""
        if all(self.graph.statuses):
            return planned.rows if self.every_row_is_check else planned.values
        is_visit = np.array([not labels for labels in self.graph.statuses])[events.kind]
        return np.union1d(planned.values, sort_keys(events.subject, events.time)[is_visit])

    def _find_hidden(
        self, true: Outcomes, at_check: Bools, planned: Planned, rng: np.random.Generator
    ) -> tuple[Outcomes, Bools]:
        """Find the marked transitions at the next check. Also mark those that no check follows."""
        graph, events, everyone = self.graph, true.events, np.arange(len(true.end))
        checks = visits = self._visits(planned, events)
        seen = around(visits, everyone, np.nextafter(true.end, np.inf))[0]
        if intervals := self.intervals.get(self.hidden[0]):
            checks = intervals.draw_checks(events.where(at_check), true.entry, rng)
        if self.last_checks is not None:
            seen = self.last_checks.draw(true, rng)
            subject, time = split_keys(checks)
            checks = np.r_[checks[time < seen[subject]], sort_keys(everyone, seen)]
        # Any other transition shows the state too.
        moves = (graph.changes_state & ~graph.is_absorbing)[events.kind]
        shown = sort_keys(events.subject, events.time)[moves & ~at_check]
        checks = np.unique(np.r_[checks, shown, sort_keys(everyone, true.entry)])
        before, later = around(checks, events.subject, events.time)
        is_lost = at_check & (later > true.end[events.subject])
        # So does a last event that could not have come without it.
        first = np.flatnonzero(is_lost)
        first = first[np.diff(events.subject[first], prepend=-1) != 0]
        cause = true.cause[events.subject[first]]
        needs = (cause >= 0) & (graph.hazard_of[states_before(graph, events)[first], cause] < 0)
        is_lost &= ~np.isin(events.subject, events.subject[first[needs]])
        found = events._replace(
            after=np.where(at_check, before, events.after),
            time=np.where(at_check, np.minimum(later, true.end[events.subject]), events.time),
        )
        if self.last_checks is not None:
            seen[found.subject[np.isin(found.kind, self.last_checks.stops) & ~is_lost]] = -np.inf
        np.maximum.at(seen, found.subject[moves & ~is_lost], found.time[moves & ~is_lost])
        return true._replace(seen=np.maximum(seen, true.entry), events=found), is_lost

    def _find_last(
        self,
        outcomes: Outcomes,
        at_check: Bools,
        is_lost: Bools,
        planned: Planned,
        rng: np.random.Generator,
    ) -> Outcomes:
        """Find the marked events, which end follow-up, at the next check or at censoring."""
        events, last = outcomes.events, outcomes.events.where(at_check)
        before, later = around(self._visits(planned, events), last.subject, last.time)
        later = np.minimum(later, planned.censoring[last.subject])
        for kind, intervals in self.intervals.items():
            own = last.kind == kind
            entry = outcomes.entry[last.subject[own]]
            before[own], later[own] = intervals.draw(last.time[own], entry, rng)
        end, seen = outcomes.end.copy(), outcomes.seen
        end[last.subject] = np.minimum(later, planned.closing[last.subject])

        # A transition that only the last event revealed is found with it.
        is_revealed = (events.after < events.time) & (events.time == outcomes.end[events.subject])
        time = np.where(at_check | is_revealed, end[events.subject], events.time)
        # The last event is known to follow the subject's others, and its last check.
        others = events.where(~at_check & ~is_lost)
        alive = np.where(seen < outcomes.end, seen, outcomes.entry)
        known = np.where(is_revealed[~at_check & ~is_lost], others.after, others.time)
        np.maximum.at(alive, others.subject, known)
        after = events.after.copy()
        after[at_check] = np.maximum(before, alive[last.subject])
        seen = np.where(seen < outcomes.end, seen, end)
        return outcomes._replace(end=end, seen=seen, events=events._replace(after=after, time=time))


def _share(marked: Bools, otherwise: float = 0.0) -> float:
    return float(marked.mean()) if len(marked) else otherwise


def _learn_checks(
    records: Records, events: Events, inexact: Floats, watched: float
) -> tuple[dict[int, CheckIntervals], bool]:
    """Return the `intervals` and `every_row_is_check` of a `Recording`."""
    graph, hidden, outcomes = records.design.graph, records.design.hidden, records.outcomes
    found = events.where(events.after < events.time)
    last = found.where(graph.is_absorbing[found.kind])
    groups = [(hidden, found.where(np.isin(found.kind, hidden)))] if hidden else []
    for kind in np.flatnonzero(graph.is_absorbing & (inexact > 0)).tolist():
        own = last.where(last.kind == kind)
        groups.append(([kind], own if len(own.time) >= _FEWEST_INTERVALS else last))

    intervals: dict[int, CheckIntervals] = {}
    every_row_is_check = False
    for kinds, own in groups:
        is_last = bool(graph.is_absorbing[kinds[0]])
        if is_last:
            # A hazard of visits stops with the last event, so it gives none that could find it.
            may_be_visits = all(graph.statuses)
        else:
            may_be_visits = watched > 0 or is_seen_at_visits(records.cohort, outcomes.entry)
        if may_be_visits and are_visits(value_keys(records), own, outcomes):
            continue
        if may_be_visits and are_visits(row_keys(records), own, outcomes):
            every_row_is_check = True
            continue
        hazard = hazard_at_checks(graph, outcomes, is_last)
        intervals |= dict.fromkeys(kinds, CheckIntervals.learn(own, outcomes, hazard))
    return intervals, every_row_is_check
