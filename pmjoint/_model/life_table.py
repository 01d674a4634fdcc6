"""A hazard's events and time at risk in narrow bins, from which its baseline can be judged."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._data.episodes import Episodes
from .._formula.formula import Counts
from .._ragged import ragged, sort_keys
from .._typing import Bools, Floats, Ints
from .courses import Courses
from .records import Records
from .ties import rounding_widths

_MOST_BINS, _FEWEST_EVENTS = 200, 3  # at quantiles of the events, and the events in each
_WIDEST_BIN = 1 / 48  # of the whole time
_UNEVEN = 2.5  # times as wide as its neighbour, past which a bin is halved
# Points for each event, at which relative hazards are read. Their noise adds about a tenth to the
# variance of a bin's events. The limit on their total keeps a large study quick.
_POINTS, _FEWEST_POINTS, _MOST_POINTS = 16, 4, 200_000
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill (0, 1) evenly

# From subjects, the study's times and the counts so far, to the log of a relative hazard.
type LogRatio = Callable[[Ints, Floats, Counts], Floats]


class LifeTable(NamedTuple):
    """Its times are on the baseline's clock."""

    edges: Floats  # (bins + 1,)
    events: Floats  # (strata, bins)
    time_at_risk: Floats  # (strata, bins)
    exposure: Floats  # (strata, bins): the time at risk, weighted by relative hazards
    resolution: Floats  # (bins,): the median width of the intervals that its events lie in
    recorded: Floats  # the distinct times of the events, as they were recorded

    @property
    def middles(self) -> Floats:
        return (self.edges[:-1] + self.edges[1:]) / 2


class _Spells(NamedTuple):
    """Episodes at risk of one hazard, in which each inexact time has a plausible value."""

    episodes: Episodes
    has_event: Bools
    width: Floats  # of the interval in which the event's time on the clock lies
    recorded: Floats  # the end, on the clock

    @property
    def start(self) -> Floats:
        return self.episodes.start - self.episodes.origin

    @property
    def stop(self) -> Floats:
        return self.episodes.stop - self.episodes.origin


def life_table(records: Records, hazard: int, log_ratio: LogRatio | None) -> LifeTable:
    """Tabulate a hazard. Without a `log_ratio`, all subjects' hazards are taken to be equal."""
    (cause,) = records.design.select([hazard])
    counted = records.design.graph.risk_set(hazard).counted
    spells = _spells(records, hazard)
    episodes, has_event = spells.episodes, spells.has_event
    low = min(cause.baseline.start, spells.start.min())
    high = max(cause.baseline.horizon, spells.recorded.max(), spells.stop.max())
    edges = _edges(spells.stop[has_event], low, high)
    size = len(edges) - 1

    def bin_of(clock: Floats) -> Ints:
        return np.searchsorted(edges[1:-1], clock)

    def where(row: Ints, time: Floats) -> tuple[Ints, Floats, Counts]:
        return episodes.history[row], time, dict(zip(counted, episodes.counts[row].T, strict=True))

    def by_stratum(row: Ints, clock: Floats) -> Ints:
        """Number the cells of the table."""
        strata = cause.strata_at(records.cohort, *where(row, episodes.origin[row] + clock))
        return strata.argmax(axis=1) * size + bin_of(clock)

    def totals(cell: Ints, weights: Floats | None) -> Floats:
        return np.bincount(cell, weights, len(cause.strata) * size).reshape(-1, size).astype(float)

    ended = np.flatnonzero(has_event)
    events = totals(by_stratum(ended, spells.stop[ended]), None)
    whole = np.diff(_time_before(spells.stop, edges) - _time_before(spells.start, edges))
    time_at_risk = exposure = np.maximum(whole, 0)[None]
    if log_ratio is not None or len(cause.strata) > 1:
        row, clock, weight = _points(spells, edges)
        cell, ratio = by_stratum(row, clock), np.ones(len(row))
        if log_ratio is not None:
            logs = log_ratio(*where(row, episodes.origin[row] + clock))
            ratio = np.exp(logs - logs.max())
        sampled = totals(cell, weight)
        exposure = time_at_risk * _shares(totals(cell, weight * ratio), sampled.sum(axis=0))
        time_at_risk = time_at_risk * _shares(sampled, sampled.sum(axis=0))
    widths = pd.Series(spells.width[ended]).groupby(bin_of(spells.stop[ended])).median()
    resolution = np.interp(np.arange(size), widths.index, widths)
    recorded = np.unique(spells.recorded[ended])
    return LifeTable(edges, events, time_at_risk, exposure, resolution, recorded)


def _spells(records: Records, hazard: int) -> _Spells:
    """Spread events evenly over their intervals, and tied ones over the step before them."""
    design, outcomes = records.design, records.outcomes
    graph = design.graph
    episodes = Courses(graph, outcomes).episodes(graph.risk_set(hazard), outcomes.entry)
    # In this order, nothing below depends on the subjects' ids.
    order = np.lexsort([episodes.start, episodes.event, episodes.stop - episodes.origin])
    uniform = (np.argsort(order) + 0.5) * _GOLDEN % 1
    has_event = (episodes.event == hazard) | _is_dealt_to(records, hazard, episodes, uniform)
    recorded = episodes.stop - episodes.origin

    own = _interval_widths(records, episodes.history, episodes.stop)
    of_origin = _interval_widths(records, episodes.history, episodes.origin)
    is_exact = has_event & (own + of_origin == 0)
    own[is_exact] = rounding_widths(recorded[is_exact])
    stop = episodes.stop - uniform * np.minimum(own, episodes.stop - episodes.start)
    origin = episodes.origin - (1 - uniform) * of_origin
    width = own + of_origin
    if graph.at_risk[np.ix_(graph.at_risk[:, hazard], np.isin(graph.kind, design.hidden))].any():
        # Since a subject was last seen, it may have left this state.
        unseen = np.maximum(episodes.stop - outcomes.seen[episodes.history], 0)
        width = np.maximum(width, unseen)
    return _Spells(episodes._replace(stop=stop, origin=origin), has_event, width, recorded)


def _is_dealt_to(records: Records, hazard: int, episodes: Episodes, uniform: Floats) -> Bools:
    """Give a hazard its share of the events of unknown cause."""
    graph, outcomes = records.design.graph, records.outcomes
    cause, unknown = outcomes.cause, len(graph.statuses)
    share = (cause == graph.kind[hazard]).sum() / max(((cause >= 0) & (cause < unknown)).sum(), 1)
    is_last = episodes.stop == outcomes.end[episodes.history]
    return is_last & (cause[episodes.history] == unknown) & (uniform * 1000 % 1 < share)


def _interval_widths(records: Records, subject: Ints, time: Floats) -> Floats:
    """Return the width of the interval of any event that was found at each subject's time."""
    events = records.outcomes.events
    events = events.where(events.after < events.time)
    keys, first = np.unique(sort_keys(events.subject, events.time), return_index=True)
    wanted, widths = sort_keys(subject, time), (events.time - events.after)[first]
    place = np.searchsorted(keys, wanted)
    return np.where(np.r_[keys, np.nan][place] == wanted, np.r_[widths, 0.0][place], 0.0)


def _edges(times: Floats, low: float, high: float) -> Floats:
    """Cut at quantiles of the events' times, and halve each bin that is much wider than another."""
    count = int(np.clip(len(times) // _FEWEST_EVENTS, 1, _MOST_BINS))
    inner = np.quantile(times, np.arange(1, count) / count, method="midpoint")
    edges = np.unique(np.r_[low, inner, high])
    while True:
        widths = np.diff(edges)
        neighbours = np.minimum(np.r_[np.inf, widths[:-1]], np.r_[widths[1:], np.inf])
        widest = np.clip(_UNEVEN * neighbours, 1e-6 * (high - low), _WIDEST_BIN * (high - low))
        if not (is_wide := widths > widest).any():
            return edges
        edges = np.union1d(edges, (edges[:-1] + widths / 2)[is_wide])


def _time_before(times: Floats, edges: Floats) -> Floats:
    """Return the sum of min(time, edge) over the times, for each edge."""
    times = np.sort(times)
    earlier = np.searchsorted(times, edges)
    return np.r_[0, np.cumsum(times)][earlier] + edges * (len(times) - earlier)


def _points(spells: _Spells, edges: Floats) -> tuple[Ints, Floats, Floats]:
    """Sample each spell at even steps in bins. Return each point's spell, time and weight.

    The spells with events have the highest hazards, so they get at least half of the points.
    """
    events, others = spells.has_event.sum(), (~spells.has_event).sum()
    each = np.clip(_MOST_POINTS / (2 * events), _FEWEST_POINTS, _POINTS)
    density = np.where(spells.has_event, each, each * min(events / max(others, 1), 1))
    order = np.lexsort([spells.start, spells.stop, spells.has_event])
    shift = (np.argsort(order) + 0.5) * _GOLDEN % 1
    row, step = ragged(np.ceil(density - shift).astype(np.intp))
    numbers = np.arange(len(edges))
    first, last = np.interp(spells.start, edges, numbers), np.interp(spells.stop, edges, numbers)
    weight = ((last - first) / density)[row]
    clock = np.interp(first[row] + (step + shift[row]) * weight, numbers, edges)
    return row[weight > 0], clock[weight > 0], weight[weight > 0]


def _shares(parts: Floats, whole: Floats) -> Floats:
    """Divide, shape (strata, bins). A bin without any point takes its neighbours' values."""
    known = np.flatnonzero(whole > 0)
    return np.array([np.interp(range(len(whole)), known, x[known] / whole[known]) for x in parts])
