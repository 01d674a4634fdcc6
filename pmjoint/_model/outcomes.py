"""Reads a cohort's events for a graph of states, and refuses a history that cannot happen."""

from collections.abc import Mapping
from itertools import permutations

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.events import Listed, among, end_of_follow_up, gaps, list_events
from .._data.outcomes import Events, Outcomes, Pauses
from .._data.outside import ROUNDING, is_late
from .._data.periods import advice_on_gaps
from .._errors import SpecificationError, few
from .._ragged import sort_keys, split_keys
from .._typing import Bools, Floats, Ints
from .courses import states_before
from .graph import Graph

type Measured = tuple[Ints, Floats]  # the subject and time of each value of a marker

_MOST_TIED = 6  # transitions of one subject at one time, whose order is found


def read_outcomes(
    cohort: Cohort,
    graph: Graph,
    entry: Floats,
    end: Floats,
    visits: Mapping[int, Measured],
    stays: Bools | None = None,
) -> Outcomes:
    """Read what happened until `end`. `visits` give the events of the kinds that are visits.

    At a landmark, `stays` marks the kinds that begin a stay, and one with no end still goes on.
    """
    if not graph.hazards:
        return Outcomes.uneventful(entry, end)
    if not cohort.names.has_outcomes:
        raise SpecificationError(
            f"The hazards {few(graph.hazards)} need to know how follow-up ended, and this study "
            "does not say. Give Study `follow_up=`, `status=` and `censored=`, or give the model "
            "hazards={}."
        )
    listed = list_events(cohort)
    listed = listed.where(listed.time <= end[listed.subject])
    kind = _kinds(cohort, graph, listed)
    parts = [Events(listed.subject, listed.after, listed.time, kind)]
    for e, (subject, time) in visits.items():
        kept = (time > 0) & ~is_late(time, end[subject])
        who, when = split_keys(np.unique(sort_keys(subject, np.minimum(time, end[subject]))[kept]))
        parts.append(Events(who, when, when, np.full(len(who), e)))
    events = _in_order(graph, Events.join(parts))
    resume = listed.resume
    if stays is not None:
        # With no `resume` to come, or no row after the event's own, the stay has not ended.
        may_go_on = listed.is_last & (cohort.names.start is not None)
        may_go_on |= cohort.names.resume is not None and cohort.events is not None
        # Nor has one that lasts until the end of follow-up.
        is_cut = resume * (1 + ROUNDING) >= end_of_follow_up(cohort)[listed.subject]
        resume = np.where(stays[kind] & (is_cut | (np.isnan(resume) & may_go_on)), np.inf, resume)
    pauses = _pauses(cohort, graph, listed._replace(resume=resume), kind, end)
    cause = np.full(len(end), -1)
    ends = graph.is_absorbing[kind] & listed.is_last
    cause[listed.subject[ends]] = kind[ends]
    outcomes = Outcomes(entry, end, end, cause, events, pauses)
    _refuse_impossible(cohort, graph, outcomes)
    return outcomes


def _kinds(cohort: Cohort, graph: Graph, listed: Listed) -> Ints:
    names, kind = cohort.names, np.full(len(listed.time), -1)
    meanings = [*graph.statuses, names.unknown]
    for e, labels in enumerate(meanings):
        kind[among(listed.status, labels)] = e
    known = (label for labels in (names.censored, *meanings) for label in labels)
    col.refuse(
        kind < 0,
        cohort.ids[listed.subject],
        f"Column {names.status!r} holds {few(listed.status[kind < 0])}, which no cause claims,",
        f"The known labels are {few(known, 20)}. Correct "
        "the spelling, or list it in `censored=`, `unknown=` or `Hazard(status=)`.",
    )
    return kind


def _in_order(graph: Graph, events: Events) -> Events:
    """Sort events. At one time, recurrences come first, and transitions in an order that can be."""
    rank = np.where(graph.is_absorbing, 2, 1 * graph.changes_state)[events.kind]
    if graph.is_competing and not (np.diff(events.subject) == 0).any():
        return events
    events = events.where(
        np.lexsort([events.kind, events.after, rank, events.time, events.subject])
    )
    moves = np.flatnonzero(graph.changes_state[events.kind] & ~graph.is_absorbing[events.kind])
    keys = sort_keys(events.subject, events.time)[moves]
    _, starts, counts = np.unique(keys, return_index=True, return_counts=True)
    order = np.arange(len(events.time))
    for start, count in zip(starts[counts > 1], counts[counts > 1], strict=True):
        tied, before = moves[start : start + count], order[moves[start - 1]]
        is_first = start == 0 or events.subject[before] != events.subject[tied[0]]
        state = 0 if is_first else 1 + events.kind[before]
        for each in permutations(tied) if count <= _MOST_TIED else ():
            kinds = events.kind[list(each)]
            if (graph.hazard_of[np.r_[state, 1 + kinds[:-1]], kinds] >= 0).all():
                order[tied] = each
                break
    return events.where(order)


def _pauses(cohort: Cohort, graph: Graph, listed: Listed, kind: Ints, end: Floats) -> Pauses:
    subject, start, stop = gaps(cohort)
    # A gap that follows a recurrent event is that event's stay.
    recurrences = np.flatnonzero(np.r_[graph.is_recurrent, False][kind])
    began = pd.Series(kind[recurrences], sort_keys(listed.subject, listed.time)[recurrences])
    own = began[~began.index.duplicated()].reindex(sort_keys(subject, start), fill_value=-1)
    stays = listed.resume > listed.time
    in_table = (
        listed.subject,
        listed.time,
        listed.resume,
        np.where(graph.changes_state[kind], -1, kind),
    )
    parts = zip((subject, start, stop, own.to_numpy(np.intp)), in_table, strict=True)
    pauses = Pauses(*(np.r_[in_rows, column[stays]] for in_rows, column in parts))
    pauses = pauses.where(pauses.start <= end[pauses.subject])
    of_stays = (
        "Only a recurrent hazard can pause, and the model has none. Leave `resume=` out, or make "
        "the stay a state of its own."
    )
    col.refuse(
        np.full(len(pauses.start), not any(each.pauses for each in graph.risk_sets)),
        cohort.ids[pauses.subject],
        "The time at risk has a gap",
        advice_on_gaps(cohort.names) if len(subject) else of_stays,
    )
    return pauses.where(np.argsort(sort_keys(pauses.subject, pauses.start), kind="stable"))


def _refuse_impossible(cohort: Cohort, graph: Graph, outcomes: Outcomes) -> None:
    names, events, pauses = cohort.names, outcomes.events, outcomes.pauses
    ids, state = cohort.ids[events.subject], states_before(graph, events)
    labels = [statuses[0] if statuses else "visit" for statuses in graph.statuses]
    label = np.array([*labels, names.unknown[0] if names.unknown else None], object)[events.kind]
    is_observed = events.time > outcomes.entry[events.subject]
    is_last = np.diff(events.subject, append=-1) != 0

    is_early = graph.is_absorbing[events.kind] & ~(
        is_last & (events.kind == outcomes.cause[events.subject])
    )
    col.refuse(
        is_early,
        ids,
        f"Follow-up goes on after {few(label[is_early])}",
        f"No hazard runs after that event, so it must be the last, and the subject's "
        f"{names.status!r}. If it can repeat, give its hazard recurrent=True. If others can "
        "follow, give those `after=`.",
    )
    stray = np.flatnonzero((graph.hazard_of[state, events.kind] < 0) & is_observed)
    if len(stray):
        i, is_same = stray[0], (state == state[stray[0]]) & (events.kind == events.kind[stray[0]])
        name, status = graph.states[int(state[i])], few(label[[i]])
        after = f", after={name!r}" if state[i] else ""
        col.refuse(
            is_same & is_observed,
            ids,
            f"No hazard claims {status} in the state {name!r}, where it happens",
            f"Correct those events, or add Hazard(..., status={status}{after}).",
        )
    is_inexact = events.after < events.time
    col.refuse(
        is_inexact & np.r_[graph.is_recurrent, False][events.kind],
        ids,
        f"Column {names.event_after!r} gives an interval for a recurrent event",
        "Those need their times.",
    )
    col.refuse(
        is_inexact & is_observed & (events.after < outcomes.entry[events.subject]),
        ids,
        f"Column {names.event_after!r} is before entry",
    )
    pausing = [graph.kind[k] for each in graph.risk_sets if each.pauses for k in each.hazards]
    recurrences = events.where(np.isin(events.kind, pausing))
    # A stay begins with an event, so each event's nearest earlier stay is the one to look at.
    keys = sort_keys(pauses.subject, pauses.start)
    latest = np.searchsorted(keys, sort_keys(recurrences.subject, recurrences.time)) - 1
    owner, stop = np.r_[pauses.subject, -1][latest], np.r_[pauses.stop, 0.0][latest]
    col.refuse(
        (owner == recurrences.subject) & (recurrences.time < stop),
        cohort.ids[recurrences.subject],
        "A recurrent event falls in a stay or a gap, when none is at risk,",
        "Join overlapping stays into one.",
    )


def find_hidden(cohort: Cohort, graph: Graph, outcomes: Outcomes) -> list[int]:
    """List the kinds of transition that are found only at visits, and so can go unseen."""
    events, names = outcomes.events, cohort.names
    events = events.where(events.time > outcomes.entry[events.subject])
    is_inexact = events.after < events.time
    hidden = np.isin(np.arange(len(graph.statuses)), events.kind[is_inexact])
    hidden &= ~graph.is_absorbing[:-1]
    if np.diag(graph.reachable(hidden)).any():
        raise SpecificationError(
            f"With {names.event_after!r}, a subject could go round a cycle of states unseen "
            "between any two visits. One transition of each cycle needs exact times."
        )
    if names.last_seen is None:
        is_exact = np.r_[hidden, False][events.kind] & ~is_inexact
        col.refuse(
            is_exact,
            cohort.ids[events.subject],
            f"Column {names.event_after!r} is empty for a transition that has it in others,",
            "So it is not clear whose could have gone unseen. Give `last_seen=`, the column with "
            "the last time at which each subject's state was known.",
        )
    return np.flatnonzero(hidden).tolist()


def is_seen_at_visits(cohort: Cohort, entry: Floats) -> bool:
    """Say if the visits are the checks of the state, as far as `last_seen=` shows."""
    name = cohort.names.last_seen
    if name is None or not cohort.has(name):
        return True
    last, listed = entry.copy(), list_events(cohort)
    np.maximum.at(last, cohort.visits.subject, cohort.visits.time)
    given = np.maximum(cohort.per_subject(name).to_numpy(), entry)
    differs = is_late(given, last) | is_late(last, given)
    # Checks may stop once they have found something.
    differs[listed.subject[listed.after < listed.time]] = False
    return not differs.any()


def with_last_seen(
    cohort: Cohort, graph: Graph, outcomes: Outcomes, values: list[Measured]
) -> Outcomes:
    """Add the last time at which each state was known: by default, the last marker value's."""
    names, end, seen = cohort.names, outcomes.end, outcomes.entry.copy()
    given = np.full(len(end), np.inf)
    if names.last_seen is not None and cohort.has(names.last_seen):
        given = cohort.per_subject(names.last_seen).to_numpy()
        late = is_late(given, end)
        if cohort.landmark is None:
            col.refuse(late, cohort.ids, f"Column {names.last_seen!r} is after {names.follow_up!r}")
        elif not is_seen_at_visits(cohort, outcomes.entry):
            col.refuse(
                late,
                cohort.ids,
                f"Column {names.last_seen!r} is after the landmark",
                "So the last check before it is not known. List every check in the visits table, "
                "with or without values. Or, for one landmark, give the last check until then.",
            )
        values = []
    elif not values and not len(cohort.visits.time) and cohort.landmark is None:
        raise SpecificationError(
            "A transition that is found only at visits can go unseen after the last. Give the "
            "visits, or `last_seen=`, the column with the time of each subject's last."
        )
    for subject, time in values or [(cohort.visits.subject, cohort.visits.time)]:
        kept = ~is_late(time, end[subject])
        np.maximum.at(seen, subject[kept], time[kept])
    # At a landmark, a later `last_seen` is not yet known.
    seen = np.where(is_late(given, end), seen, np.maximum(given, outcomes.entry))
    found = outcomes.events.where((graph.changes_state & ~graph.is_absorbing)[outcomes.events.kind])
    np.maximum.at(seen, found.subject, found.time)
    return outcomes._replace(seen=np.where(is_late(end, seen), seen, end))
