"""How a study's visits depend on its events: which events stop them, and which bring one about."""

from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from .._data.outcomes import Events, Outcomes
from .._model.records import Records
from .._ragged import sort_keys, split_keys
from .._typing import Bools, Floats, Ints
from .times import Keys, count_until, counts_from_entry, is_among, tolerance

# After an event, values stop at its true time, at the check before it, at its finding, or never.
TRUE_TIME, CHECK_BEFORE, FINDING, NEVER = range(4)

_FEWEST_EXPECTED = 5  # visits; that none of them came about has a chance of under 1%
_HARDLY_ANY = 0.1


def row_keys(records: Records) -> Keys:
    """Return the times of the rows of the visits table."""
    return np.unique(sort_keys(records.cohort.visits.subject, records.cohort.visits.time))


def value_keys(records: Records) -> Keys:
    """Return the times of the visits with a marker's value, or of all if there are no markers."""
    keys = [sort_keys(values.subject, values.time) for values in records.values.values()]
    return np.unique(np.concatenate(keys)) if keys else row_keys(records)


class _VisitRate:
    """The Nelson-Aalen estimate of the number of visits, from the time before any transition."""

    def __init__(self, visits: Keys, entry: Floats, until: Floats, origin: Floats, within: float):
        subject, time = split_keys(visits)
        is_counted = (time > entry[subject] + within) & (time <= until[subject] + within)
        self._origin, self._within = origin, within
        self._times = times = np.sort((time - origin[subject])[is_counted])
        entered = np.searchsorted(np.sort(entry - origin), times - within)
        left = np.searchsorted(np.sort(until - origin), times - within)
        steps = 1 / np.maximum(entered - left, 1)
        self._totals = np.pad(np.cumsum([steps, steps * times], axis=1), ((0, 0), (1, 0)))

    def _sums(self, subject: Ints, start: Floats, stop: Floats) -> Floats:
        ends = np.array([start, stop]) - self._origin[subject] + self._within
        low, high = np.searchsorted(self._times, ends)
        return self._totals[:, high] - self._totals[:, low]

    def between(self, subject: Ints, start: Floats, stop: Floats) -> float:
        """Return the number of visits to expect in all the intervals (start, stop]."""
        return float(self._sums(subject, start, stop)[0].sum())

    def before_events(self, events: Events) -> float:
        """The same, up to a time that is uniform in each event's interval."""
        count, time = self._sums(events.subject, events.after, events.time)
        stop = events.time - self._origin[events.subject]
        return float(((stop * count - time) / (events.time - events.after)).sum())


class Attendance(NamedTuple):
    from_entry: bool  # the visits' schedule counts from entry
    stops: Ints  # by kind of event: where it stops the values, as one of the constants above
    brings: dict[str, Floats]  # for each marker, by kind: the chance of a value at the event

    @classmethod
    def learn(cls, records: Records, found_at_visits: Collection[int]) -> Self:
        """The checks for the kinds of event that are `found_at_visits` are the visits."""
        graph, outcomes, visits = records.design.graph, records.outcomes, value_keys(records)
        entry, within = outcomes.entry, tolerance(outcomes)
        subject, time = split_keys(visits)
        is_later = time > entry[subject] + within
        from_entry = counts_from_entry(time[is_later], entry[subject[is_later]])
        events = outcomes.events.where(outcomes.events.time > entry[outcomes.events.subject])
        moves = events.where(~np.r_[graph.is_recurrent, False][events.kind])
        until = outcomes.end.copy()
        np.minimum.at(until, moves.subject, np.minimum(moves.after, moves.time - 3 * within))
        rate = _VisitRate(visits, entry, np.maximum(until, entry), from_entry * entry, within)

        is_at_visit = np.isin(events.kind, list(found_at_visits)) & (events.after < events.time)
        brings = _learn_brings(records, events.where(~is_at_visit), rate)
        stops = np.where(graph.is_absorbing, TRUE_TIME, NEVER)
        has_visit_hazard = not all(graph.statuses)
        for kind in [] if has_visit_hazard else np.unique(moves.kind):
            own = moves.where(moves.kind == kind)
            if not graph.is_absorbing[kind] and _visits_go_on(visits, own, outcomes, rate):
                continue
            found = own.where(own.after < own.time)
            if kind in found_at_visits:
                stops[kind] = _stop_at_visits(visits, found, outcomes)
            else:
                is_brought = any(chances[kind] for chances in brings.values())
                stops[kind] = _stop_between_visits(visits, found, rate, within, is_brought)
        return cls(from_entry, stops, brings)

    def is_brought(self, name: str, outcomes: Outcomes, subject: Ints, time: Floats) -> Bools:
        """Mark the study's values of a marker that an event brought about."""
        events = outcomes.events.where(self.brings[name][outcomes.events.kind] > 0)
        keys, within = np.sort(sort_keys(events.subject, events.time)), tolerance(outcomes)
        return is_among(keys, subject, time, within) & (time > outcomes.entry[subject] + within)

    def values_until(self, events: Events, true_time: Floats, recorded: Outcomes) -> Floats:
        """Return the time after which each subject has no values, given its recorded `events`."""
        never = np.full(len(true_time), np.inf)
        options = np.array([np.minimum(true_time, events.time), events.after, events.time, never])
        stop, until = options[self.stops[events.kind], np.arange(len(never))], recorded.end.copy()
        is_new = events.time > recorded.entry[events.subject]
        np.minimum.at(until, events.subject[is_new], stop[is_new])
        return np.maximum(until, recorded.entry)


def _learn_brings(records: Records, events: Events, rate: _VisitRate) -> dict[str, Floats]:
    """Find the kinds of event that have a value at their time far more often than by chance."""
    design, within = records.design, tolerance(records.outcomes)
    hazards, brings = design.specification.hazards, {}
    visit_kinds = {h.visits: design.graph.kind_of(k) for k, h in hazards.items() if h.visits}
    for name, values in records.values.items():
        brings[name] = chances = np.zeros(len(design.graph.statuses) + 1)
        if name in visit_kinds:
            chances[visit_kinds[name]] = 1
            continue
        keys = sort_keys(values.subject, values.time)
        for kind in np.unique(events.kind):
            subject, _, time, _ = events.where(events.kind == kind)
            count = is_among(keys, subject, time, within).sum()
            by_chance = rate.between(subject, time - 2 * within, time)
            # Twice as many, and by over three standard deviations of a Poisson count.
            if count > max(2 * by_chance, by_chance + 3 * np.sqrt(by_chance + 1)):
                chances[kind] = (count - by_chance) / (len(time) - by_chance)
    return brings


def _count(visits: Keys, subject: Ints, start: Floats, stop: Floats) -> int:
    return int((count_until(visits, subject, stop) - count_until(visits, subject, start)).sum())


def _visits_go_on(visits: Keys, events: Events, outcomes: Outcomes, rate: _VisitRate) -> bool:
    end, within = outcomes.end[events.subject], tolerance(outcomes)
    expected = rate.between(events.subject, events.time, end)
    count = _count(visits, events.subject, events.time + within, end + within)
    return expected < _FEWEST_EXPECTED or count > _HARDLY_ANY * expected


def _stop_at_visits(visits: Keys, found: Events, outcomes: Outcomes) -> int:
    """Say if the visit that finds an event has values about as often as the one before it."""
    within = tolerance(outcomes)
    at_finding = is_among(visits, found.subject, found.time, within).sum()
    before = is_among(visits, found.subject, found.after, within).sum()
    return FINDING if at_finding > before / 2 else TRUE_TIME


def _stop_between_visits(
    visits: Keys, found: Events, rate: _VisitRate, within: float, is_brought: bool
) -> int:
    """Choose the rule that best predicts how many visits lie inside the events' intervals."""
    if is_brought:
        return FINDING if len(found.time) else TRUE_TIME
    count = _count(visits, found.subject, found.after + within, found.time + within)
    expected = {
        TRUE_TIME: rate.before_events(found),
        CHECK_BEFORE: 0.0,
        FINDING: rate.between(found.subject, found.after, found.time),
    }
    # The square root of a Poisson count has about the same variance whatever its mean.
    return min(expected, key=lambda rule: abs(np.sqrt(max(expected[rule], 0)) - np.sqrt(count)))
