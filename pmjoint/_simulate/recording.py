"""Records simulated events as the study recorded its own: some without a cause, some at visits."""

from typing import Any, NamedTuple, Self

import numpy as np

from .._data.outcomes import Outcomes
from .._model.courses import states_before
from .._model.graph import Graph
from .._model.outcomes import is_seen_at_visits
from .._model.records import Records
from .._ragged import ragged, sort_keys, split_keys
from .._typing import Floats, Ints


class Recording(NamedTuple):
    graph: Graph
    hidden: list[int]
    unknown: float  # the share of last events without a cause
    interval_censored: float  # the share of those that are found at a visit
    unwatched: float  # the share of subjects whose hidden transitions are
    check_gaps: Floats  # the times between checks for those, unless the checks are the visits

    @classmethod
    def of(cls, records: Records) -> Self:
        graph, hidden, outcomes = records.design.graph, records.design.hidden, records.outcomes
        events = outcomes.events.where(
            outcomes.events.time > outcomes.entry[outcomes.events.subject]
        )
        is_last, is_hidden = graph.is_absorbing[events.kind], np.isin(events.kind, hidden)
        is_inexact, is_unknown = events.after < events.time, events.kind == len(graph.statuses)
        pairs = (is_unknown, is_last), (is_inexact, is_last), (is_inexact, is_hidden)
        unknown, last, unwatched = ((some & of).sum() / (of.sum() or 1) for some, of in pairs)
        gaps = (events.time - events.after)[is_inexact & is_hidden]
        if not hidden or is_seen_at_visits(records.cohort, outcomes.entry):
            gaps = np.empty(0)
        return cls(graph, hidden, unknown, last, unwatched, gaps)

    def apply(
        self, true: Outcomes, visits: Any, censoring: Floats, rng: np.random.Generator
    ) -> Outcomes:
        """`visits` are sorted keys of those that would happen if follow-up went on."""
        checks = self._checks(true.entry, censoring, rng) if len(self.check_gaps) else visits
        outcomes = self._at_visits(true, checks, rng) if self.hidden and len(checks) else true
        events, cause, end = outcomes.events, outcomes.cause.copy(), outcomes.end.copy()
        after, time, kind = events.after.copy(), events.time.copy(), events.kind.copy()
        last = np.flatnonzero(self.graph.is_absorbing[kind])
        hidden = last[rng.random(len(last)) < self.unknown]
        kind[hidden] = cause[events.subject[hidden]] = len(self.graph.statuses)
        moved = last[rng.random(len(last)) < self.interval_censored]
        who = events.subject[moved]
        before, later = _around(visits, who, time[moved])
        # It is known to follow the subject's other events.
        previous = np.where(np.r_[-1, events.subject][moved] == who, time[moved - 1], -np.inf)
        after[moved] = np.max([before, previous, outcomes.entry[who]], axis=0)
        time[moved] = end[who] = np.minimum(later, censoring[who])
        seen = np.where(outcomes.seen < outcomes.end, outcomes.seen, end)
        events = events._replace(after=after, time=time, kind=kind)
        return outcomes._replace(end=end, seen=seen, cause=cause, events=events)

    def _checks(self, entry: Floats, censoring: Floats, rng: np.random.Generator) -> Any:
        """Check each subject at even gaps. A long one is likelier to have held a transition."""
        chances = 1 / self.check_gaps
        gap = rng.choice(self.check_gaps, len(entry), p=chances / chances.sum())
        subject, step = ragged(((censoring - entry) // gap).astype(np.intp))
        return sort_keys(subject, entry[subject] + (step + 1) * gap[subject])

    def _at_visits(self, true: Outcomes, visits: Any, rng: np.random.Generator) -> Outcomes:
        """Find hidden transitions at the next visit, and lose those that no visit follows."""
        graph, events, everyone = self.graph, true.events, np.arange(len(true.end))
        is_unwatched = rng.random(len(everyone)) < self.unwatched
        is_hidden = np.isin(events.kind, self.hidden) & is_unwatched[events.subject]
        is_hidden &= events.time > true.entry[events.subject]
        # Any other transition shows the state too.
        shown = events.where((graph.changes_state & ~graph.is_absorbing)[events.kind] & ~is_hidden)
        looks = np.unique(
            np.r_[visits, sort_keys(shown.subject, shown.time), sort_keys(everyone, true.entry)]
        )
        before, later = _around(looks, events.subject, events.time)
        is_lost = is_hidden & (later > true.end[events.subject])
        # So does a last event that could not have come without it.
        first = np.flatnonzero(is_lost)
        first = first[np.diff(events.subject[first], prepend=-1) != 0]
        cause = true.cause[events.subject[first]]
        needs = (cause >= 0) & (graph.hazard_of[states_before(graph, events)[first], cause] < 0)
        is_lost &= ~np.isin(events.subject, events.subject[first[needs]])
        found = events._replace(
            after=np.where(is_hidden, before, events.after),
            time=np.where(is_hidden, np.minimum(later, true.end[events.subject]), events.time),
        ).where(~is_lost)
        seen = _around(looks, everyone, np.nextafter(true.end, np.inf))[0]
        events = found.where(np.lexsort([found.time, found.subject]))
        return true._replace(seen=np.where(is_unwatched, seen, true.end), events=events)


def _around(visits: Any, subject: Ints, time: Floats) -> tuple[Floats, Floats]:
    """Return the visit before each time, or 0, and the one at or after it, or infinity."""
    owner, when = split_keys(np.r_[-1, visits, -1])
    following = np.searchsorted(visits, sort_keys(subject, time)) + 1
    before = np.where(owner[following - 1] == subject, when[following - 1], 0)
    return before, np.where(owner[following] == subject, when[following], np.inf)
