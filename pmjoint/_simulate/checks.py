"""The checks at which a study found its events, when those are not its visits.

The tables show few of them: the two around each event, and each subject's last. So a simulated
subject borrows those from the study's subjects, as in a hot deck.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from .._data.outcomes import Events, Outcomes
from .._model.graph import Graph
from .._ragged import ragged, sort_keys, split_keys
from .._typing import Floats, Ints
from .intervals import RoughHazard
from .times import Keys, around, counts_from_entry, in_turn, is_among, tolerance

_NEARLY_ALL = 0.9  # leaves room for slips in a table
_WIDER = 1.5  # halfway between a check at every visit and one at every second
_MOST_INTERVALS = 1000  # it bounds the table of chances, which grows with their square
_MOST_DONORS = 2000  # of a last check; it bounds the work of weighting them in each simulation
_FEWEST_NEIGHBOURS, _SIMULATED_NEIGHBOURS = 5, 15  # on each side


def are_visits(visits: Keys, found: Events, outcomes: Outcomes) -> bool:
    """Say if the intervals of the `found` events are the gaps between their subjects' visits."""
    entry, within = outcomes.entry[found.subject], tolerance(outcomes)
    before = np.maximum(around(visits, found.subject, found.time - within)[0], entry)
    if (np.abs(before - found.after) <= within).mean() < _NEARLY_ALL:
        return False
    if is_among(visits, found.subject, found.time, within).mean() > 0.5:
        return True
    # The visits stop before the finding, so only the intervals' widths show if any were skipped.
    subject, time = split_keys(visits)
    is_gap = np.diff(subject) == 0
    since_entry = time - outcomes.entry[subject]
    start, stop = since_entry[:-1][is_gap], since_entry[1:][is_gap]
    middle = (found.after + found.time) / 2 - entry

    def total_over_gaps(values: Floats) -> Floats:
        """Add up the values of the gaps that hold each interval's middle."""
        order = np.argsort(np.r_[start, stop])
        totals = np.r_[0, np.cumsum(np.r_[values, -values][order])]
        return totals[np.searchsorted(np.r_[start, stop][order], middle)]

    count, widths = total_over_gaps(np.ones(len(start))), total_over_gaps(stop - start)
    usual = widths[count > 0] / count[count > 0]
    return bool((found.time - found.after)[count > 0].sum() < _WIDER * usual.sum())


class CheckIntervals(NamedTuple):
    """Draws the interval between two checks that holds a given time.

    It is one of the study's intervals that hold that time. The study shows an interval only if
    an event fell in it, so each is weighted by the inverse of that chance. A stretch that no
    interval holds is divided into intervals as wide as those beside it.
    """

    from_entry: bool
    start: Floats  # by interval
    stop: Floats
    edges: Floats  # of the cells into which the intervals cut time, with one more on each side
    chances: Floats  # (cells, intervals): the cell's number plus the cumulative probability
    widths: Floats  # by cell: that of the intervals that divide it, or 0 if the study's hold it

    @classmethod
    def learn(cls, found: Events, outcomes: Outcomes, hazard: RoughHazard) -> Self:
        entry, within = outcomes.entry[found.subject], tolerance(outcomes)
        is_check = np.r_[found.after, found.time] > np.r_[entry, entry]
        from_entry = counts_from_entry(
            np.r_[found.after, found.time][is_check], np.r_[entry, entry][is_check]
        )
        chance = hazard.survival(entry, found.after) - hazard.survival(entry, found.time)
        pairs = np.c_[found.after, found.time] - from_entry * entry[:, None]
        is_first = found.after <= entry + within
        if not from_entry and np.ptp(entry) > 0 and not is_first.all():
            pairs[is_first, 0] = _starts_before_entry(pairs[is_first], pairs[~is_first])
        # Subtracting the entries leaves noise in the last digits, which would hide the ties.
        _, first, same = np.unique(np.round(pairs / within), True, True, axis=0)
        weight = np.bincount(same.ravel(), 1 / np.maximum(chance, 1e-12))
        every = slice(None, None, -(-len(first) // _MOST_INTERVALS))
        (start, stop), weight = pairs[first][every].T, weight[every]

        edges = np.union1d(start, stop)
        middles = np.r_[-np.inf, (edges[:-1] + edges[1:]) / 2, np.inf][:, None]
        totals = np.cumsum(weight * ((start - within < middles) & (middles < stop + within)), 1)
        is_held = totals[:, -1] > 0
        chances = totals / np.where(is_held, totals[:, -1], 1)[:, None]

        widest = pd.Series(np.tile(stop - start, 2)).groupby(np.r_[start, stop]).max().to_numpy()
        parts = np.maximum(np.round(np.diff(edges) / ((widest[:-1] + widest[1:]) / 2)), 1)
        widths = np.where(is_held, 0, np.r_[widest[0], np.diff(edges) / parts, widest[-1]])
        return cls(
            from_entry, start, stop, edges, chances + np.arange(len(widths))[:, None], widths
        )

    def draw(self, time: Floats, entry: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return the check before each time, and the one after it."""
        origin = self.from_entry * entry
        cell = np.searchsorted(self.edges, time - origin)
        drawn = np.searchsorted(self.chances.ravel(), cell + rng.random(len(time)), "right")
        start, stop = self.start[drawn % len(self.start)], self.stop[drawn % len(self.start)]
        is_bare = self.widths[cell] > 0
        width, edge = self.widths[cell[is_bare]], self.edges[np.maximum(cell[is_bare] - 1, 0)]
        stop[is_bare] = edge + width * np.ceil(((time - origin)[is_bare] - edge) / width)
        start[is_bare] = stop[is_bare] - width
        return np.minimum(origin + start, np.nextafter(time, 0)), np.maximum(origin + stop, time)

    def draw_checks(self, events: Events, entry: Floats, rng: np.random.Generator) -> Keys:
        """Return checks around these events. One check may find several of a subject's."""
        latest, checks = entry.copy(), [np.empty(0, complex)]
        for at in in_turn(events.subject, np.ones(len(events.time), bool)):
            new = events.where(at[events.time[at] > latest[events.subject[at]]])
            before, later = self.draw(new.time, entry[new.subject], rng)
            checks.append(sort_keys(new.subject, np.maximum(before, latest[new.subject])))
            checks.append(sort_keys(new.subject, later))
            latest[new.subject] = later
        return np.unique(np.concatenate(checks))


def _starts_before_entry(cut: Floats, whole: Floats) -> Floats:
    """Widen intervals that a late entry cut short, to the whole one that ends nearest to each."""
    start, stop = whole[np.argsort(whole[:, 1])].T
    nearest = np.searchsorted((stop[:-1] + stop[1:]) / 2, cut[:, 1])
    return np.minimum(cut[:, 0], cut[:, 1] - (stop - start)[nearest])


class LastChecks(NamedTuple):
    """Draws a subject's last check, as `last_seen=` gives it.

    It comes as long before the end of follow-up as that of a subject of the study whose follow-up
    ended in the same way, at about the same time.
    """

    from_entry: bool
    within: float
    known: Floats  # the sorted times at which the study is known to have checked anyone
    stops: Ints  # the kinds of event after which nobody is checked
    ends: Keys  # by donor: whether it had an event, and when its follow-up ended
    lags: Floats  # from its last check to the last known one before its end; NaN if seen at the end
    unseen: Floats  # the time from its last check to its end
    weights: Floats

    @classmethod
    def learn(
        cls, graph: Graph, hidden: list[int], outcomes: Outcomes, end: Floats, watched: float
    ) -> Self:
        """`end` is exact. The share `watched` of the subjects needed no checks."""
        events, entry, within = outcomes.events, outcomes.entry, tolerance(outcomes)
        at_end = outcomes.seen >= end - within
        found = events.where(np.isin(events.kind, hidden) & (events.after < events.time))
        subject = np.r_[found.subject, np.flatnonzero(~at_end)]
        checks = np.r_[found.after, outcomes.seen[~at_end]]
        subject, checks = subject[checks > entry[subject]], checks[checks > entry[subject]]
        from_entry = counts_from_entry(checks, entry[subject])
        origin = from_entry * entry
        known = np.union1d(0, checks - origin[subject])

        # Checks may stop once nothing is left to find. Then only the other subjects are donors.
        can_hide = graph.reachable()[1:, 1 + np.array(hidden)].any(axis=1)
        stops = np.flatnonzero(graph.changes_state[:-1] & ~graph.is_absorbing[:-1] & ~can_hide)
        done = events.where(np.isin(events.kind, stops))
        done = done.where(np.diff(done.subject, append=-1) != 0)
        goes_on = outcomes.seen[done.subject] > np.maximum(done.time, entry[done.subject]) + within
        weight = np.where(at_end, max(1 - watched / max(at_end.mean(), 1e-9), 1e-9), 1.0)
        is_donor = np.ones(len(end), bool)
        if goes_on.sum() <= (1 - _NEARLY_ALL) * len(goes_on) and len(goes_on) < len(end):
            is_donor[done.subject] = False
        else:
            stops = stops[:0]

        lags = known[np.searchsorted(known, end - origin + within) - 1] - (outcomes.seen - origin)
        ends = sort_keys(1 * (outcomes.cause >= 0), end - origin)
        order = np.flatnonzero(is_donor)[np.argsort(ends[is_donor])]
        order = order[:: -(-len(order) // _MOST_DONORS)]
        donors = ends, np.where(at_end, np.nan, lags), end - outcomes.seen, weight
        return cls(from_entry, within, known, stops, *(column[order] for column in donors))

    def _chance_of_being_donor(self, true: Outcomes, ends: Keys) -> Floats:
        """Estimate the chance that each donor's last check would find nothing that stops them.

        That favours donors whose last check was early. It is counted among the simulated subjects
        whose follow-up ended most like the donor's, since their true times are known.
        """
        done = true.events.where(np.isin(true.events.kind, self.stops))
        time_since = np.full(len(ends), -np.inf)
        np.maximum.at(time_since, done.subject, true.end[done.subject] - done.time)
        order = np.argsort(ends)
        low, high = _neighbours(ends[order], self.ends, _SIMULATED_NEIGHBOURS, self.within)
        count = np.minimum(high - low, 2 * _SIMULATED_NEIGHBOURS)
        donor, step = ragged(count)
        others = order[low[donor] + step * (high - low)[donor] // count[donor]]
        # Counting the donor itself makes the inverse of this share nearly unbiased.
        return (1 + np.bincount(donor, time_since[others] < self.unseen[donor])) / (1 + count)

    def draw(self, true: Outcomes, rng: np.random.Generator) -> Floats:
        origin = self.from_entry * true.entry
        end, weights = true.end - origin, self.weights
        ends = sort_keys(1 * (true.cause >= 0), end)
        if len(self.stops):
            weights = weights / self._chance_of_being_donor(true, ends)
        totals = np.r_[0, np.cumsum(weights)]
        each_side = max(int(np.sqrt(len(weights)) / 2), _FEWEST_NEIGHBOURS)
        low, high = _neighbours(self.ends, ends, each_side, self.within)
        level = rng.uniform(totals[low], totals[high])
        lag = self.lags[np.clip(np.searchsorted(totals, level) - 1, low, high - 1)]

        # Going by the known checks keeps a schedule that all subjects share.
        latest = self.known[np.searchsorted(self.known, end + self.within) - 1]
        nearest = np.searchsorted((self.known[:-1] + self.known[1:]) / 2, latest - lag)
        seen = np.clip(origin + self.known[nearest], true.entry, true.end)
        return np.where(np.isnan(lag), true.end, seen)


def _neighbours(ordered: Keys, keys: Keys, each_side: int, within: float) -> tuple[Ints, Ints]:
    """Return the range of the `ordered` keys around each key, with all its ties, in its group."""
    groups = split_keys(ordered)[0]
    group, time = split_keys(keys)
    group = np.clip(group, groups[0], groups[-1])
    low = np.searchsorted(ordered, sort_keys(group, time - within))
    high = np.searchsorted(ordered, sort_keys(group, time + within))
    more = np.maximum(each_side - (high - low) // 2, 0)
    first, last = np.searchsorted(groups, group), np.searchsorted(groups, group, "right")
    return np.maximum(low - more, first), np.minimum(high + more, last)
