"""The histories that subjects may have had, where an event's time or cause is not known.

Most subjects have one. An event of unknown cause gives one for each cause, an event in an interval
one for each time node, and a transition that may have gone unseen one with it and one without.
The subject's likelihood is their weighted sum, and each is one unit of the kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from .._data import columns as col
from .._data.outcomes import Events, Outcomes
from .._ragged import ragged
from .._typing import Bools, Floats, Ints
from .courses import states_before
from .graph import Graph

MAX_INEXACT = 3  # events of one subject; each multiplies its histories by the time nodes

# From subjects and intervals (start, end] to each node's interval, time and weight.
type TimeRule = Callable[[Ints, Floats, Floats], tuple[Ints, Floats, Floats]]


class Histories(NamedTuple):
    """Sorted by subject. The `outcomes` are numbered by history."""

    subject: Ints
    log_weight: Floats
    outcomes: Outcomes

    @classmethod
    def recorded(cls, outcomes: Outcomes, subject: Ints) -> Self:
        """Take each subject's events as they stand, at the times at which they were found."""
        return cls(subject, np.zeros(len(subject)), outcomes.take(subject))

    def take(self, index: Ints) -> Self:
        return type(self)(self.subject[index], self.log_weight[index], self.outcomes.take(index))

    def with_events(self, events: Events) -> Self:
        return self._replace(outcomes=self.outcomes._replace(events=events))


def possible_histories(
    graph: Graph, hidden: list[int], histories: Histories, rule: TimeRule, ids: Any
) -> Histories:
    """Turn each subject's recorded history into all that fit the record."""
    recorded = histories
    if hidden:
        histories = _with_unseen(graph, hidden, histories)
    if (histories.outcomes.cause == len(graph.statuses)).any():
        histories = _with_causes(graph, histories)
    inexact = histories.outcomes.events.where(_is_inexact(histories))
    counts = np.bincount(inexact.subject, minlength=len(histories.subject))
    col.refuse(
        counts > MAX_INEXACT,
        ids[histories.subject],
        f"More than {MAX_INEXACT} transitions, the limit, lie in intervals or may have gone unseen",
    )
    for _ in range(counts.max(initial=0)):
        histories = _with_next_time(graph, histories, rule)
    if histories is recorded or graph.is_competing:
        return histories
    events = histories.outcomes.events
    events = events.where(np.lexsort([events.time, events.subject]))
    is_stray = graph.hazard_of[states_before(graph, events), events.kind] < 0
    is_stray &= events.time > histories.outcomes.entry[events.subject]
    kept = np.setdiff1d(np.arange(len(histories.subject)), events.subject[is_stray])
    histories = histories.with_events(events).take(kept)
    problem = "An event that ends follow-up lies in an interval, but another comes at its end"
    col.refuse(~np.isin(recorded.subject, histories.subject), ids[recorded.subject], problem)
    return histories


def _is_inexact(histories: Histories) -> Bools:
    events = histories.outcomes.events
    return (events.after < events.time) & (events.time > histories.outcomes.entry[events.subject])


def _with_unseen(graph: Graph, hidden: list[int], histories: Histories) -> Histories:
    """Add a history for each path that may have been taken after the subject was last seen."""

    def paths(state: int) -> list[list[int]]:
        onward = [e for e in hidden if graph.hazard_of[state, e] >= 0]
        return [[], *([e, *rest] for e in onward for rest in paths(1 + e))]

    outcomes, events = histories.outcomes, histories.outcomes.events
    moves = events.where((graph.changes_state & ~graph.is_absorbing)[events.kind])
    state = np.zeros(len(outcomes.end), np.intp)
    state[moves.subject] = 1 + moves.kind  # the last stands
    options = [paths(each) for each in range(len(graph.at_risk))]
    counts = np.where(outcomes.seen < outcomes.end, np.array(list(map(len, options)))[state], 1)
    index, choice = ragged(counts)
    histories, added = histories.take(index), []
    outcomes, events = histories.outcomes, histories.outcomes.events
    for each, own in enumerate(options):
        for number, path in enumerate(own):
            who = np.flatnonzero((state[index] == each) & (choice == number))
            interval = outcomes.seen[who], outcomes.end[who]
            added += [Events(who, *interval, np.full(len(who), e)) for e in path]
    ends = graph.is_absorbing[events.kind]
    return histories.with_events(Events.join([events.where(~ends), *added, events.where(ends)]))


def _with_causes(graph: Graph, histories: Histories) -> Histories:
    causes, unknown = np.flatnonzero(graph.is_absorbing[:-1]), len(graph.statuses)
    index, choice = ragged(np.where(histories.outcomes.cause == unknown, len(causes), 1))
    histories = histories.take(index)
    events = histories.outcomes.events
    kind = np.where(events.kind == unknown, causes[choice[events.subject]], events.kind)
    return histories.with_events(events._replace(kind=kind))


def _with_next_time(graph: Graph, histories: Histories, rule: TimeRule) -> Histories:
    """Put each history's first inexact event at each node, after the transition before it."""
    events, size = histories.outcomes.events, len(histories.subject)
    inexact = np.flatnonzero(_is_inexact(histories))
    first = inexact[np.diff(events.subject[inexact], prepend=-1) != 0]
    who, place = events.subject[first], np.full(size, -1)
    place[who] = first
    earlier = events.where(
        graph.changes_state[events.kind] & (np.arange(len(events.time)) < place[events.subject])
    )
    start = np.full(size, -np.inf)
    start[who] = events.after[first]
    np.maximum.at(start, earlier.subject, earlier.time)
    interval, time, weight = rule(histories.subject[who], start[who], events.time[first])
    counts = np.ones(size, np.intp)
    counts[who] = np.bincount(interval, minlength=len(who))
    index = ragged(counts)[0]
    steps = first - np.searchsorted(events.subject, who)
    histories, copies = histories.take(index), np.flatnonzero(place[index] >= 0)
    events = histories.outcomes.events
    rows = np.searchsorted(events.subject, copies) + steps[interval]
    events.after[rows] = events.time[rows] = time
    histories.log_weight[copies] += np.log(weight)
    return histories
