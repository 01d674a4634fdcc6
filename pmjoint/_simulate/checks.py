"""The checks at which a study found its events, when those are not its visits.

The tables show few of them: the two around each event, and each subject's last. So a simulated
subject borrows those from the study's subjects, as in a hot deck.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from .._data.outcomes import Events, Outcomes
from .._model.graph import Graph
from .._ragged import sort_keys, split_keys
from .._typing import Floats, Ints
from .intervals import RoughHazard
from .times import Keys, around, counts_from_entry, in_turn, is_among, tolerance

_NEARLY_ALL = 0.9  # leaves room for slips in a table
_WIDER = 1.5  # halfway between a check at every visit and one at every second
_MOST_INTERVALS = 1000  # it bounds the table of chances, which grows with their square
_NEIGHBOURS = 5  # on each side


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
    totals: Floats  # the cumulative weights of the donors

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

        # Where checks stop once nothing is left to find, only those who got no further show their
        # last check. A later check would more often have found something, so it weighs more.
        can_hide = graph.reachable()[1:, 1 + np.array(hidden)].any(axis=1)
        stops = np.flatnonzero(graph.changes_state[:-1] & ~graph.is_absorbing[:-1] & ~can_hide)
        done = events.where(np.isin(events.kind, stops))
        done = done.where(np.diff(done.subject, append=-1) != 0)
        goes_on = outcomes.seen[done.subject] > np.maximum(done.time, entry[done.subject]) + within
        weight = np.where(at_end, max(1 - watched / max(at_end.mean(), 1e-9), 1e-9), 1.0)
        is_donor = np.ones(len(end), bool)
        if goes_on.sum() <= (1 - _NEARLY_ALL) * len(goes_on) and len(goes_on) < len(end):
            hazard = RoughHazard.until_first(outcomes, np.isin(events.kind, stops), outcomes.seen)
            weight /= hazard.survival(entry, outcomes.seen)
            is_donor[done.subject] = False
        else:
            stops = stops[:0]

        lags = known[np.searchsorted(known, end - origin + within) - 1] - (outcomes.seen - origin)
        ends = sort_keys(1 * (outcomes.cause >= 0), end - origin)
        order = np.flatnonzero(is_donor)[np.argsort(ends[is_donor])]
        lags, totals = np.where(at_end, np.nan, lags)[order], np.r_[0, np.cumsum(weight[order])]
        return cls(from_entry, within, known, stops, ends[order], lags, totals)

    def draw(self, true: Outcomes, rng: np.random.Generator) -> Floats:
        origin = self.from_entry * true.entry
        end, groups = true.end - origin, self.ends.real
        group = np.clip(1 * (true.cause >= 0), groups[0], groups[-1])
        low = np.searchsorted(self.ends, sort_keys(group, end - self.within))
        high = np.searchsorted(self.ends, sort_keys(group, end + self.within))
        more = np.maximum(_NEIGHBOURS - (high - low) // 2, 0)
        low = np.maximum(low - more, np.searchsorted(groups, group))
        high = np.minimum(high + more, np.searchsorted(groups, group, "right"))
        level = rng.uniform(self.totals[low], self.totals[high])
        lag = self.lags[np.clip(np.searchsorted(self.totals, level) - 1, low, high - 1)]

        # Going by the known checks keeps a schedule that all subjects share.
        latest = self.known[np.searchsorted(self.known, end + self.within) - 1]
        nearest = np.searchsorted((self.known[:-1] + self.known[1:]) / 2, latest - lag)
        seen = np.clip(origin + self.known[nearest], true.entry, true.end)
        return np.where(np.isnan(lag), true.end, seen)
