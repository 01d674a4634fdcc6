"""A hazard's events and time at risk in narrow bins, from which its baseline can be judged."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._data.episodes import Episodes
from .._formula.formula import Counts
from .._ragged import ragged, sort_keys
from .._terms.parameters import WIDE
from .._typing import Bools, Floats, Ints
from .courses import Courses
from .records import Records
from .ties import Rounding

_MOST_BINS, _FEWEST_EVENTS = 200, 3  # at quantiles of the events, and the events in each
_WIDEST_BIN = 1 / 48  # of the whole time
_UNEVEN = 2.5  # times as wide as its neighbour, past which a bin is halved
# Points for each event, at which relative hazards are read. Their noise adds about a tenth to the
# variance of a bin's events. The limit on their total keeps a large study quick.
_POINTS, _FEWEST_POINTS, _MOST_POINTS = 16, 4, 200_000
_GOLDEN = (5**0.5 - 1) / 2  # its multiples fill (0, 1) evenly
_NEWTON_STEPS = 2

# From subjects, the study's times and the counts so far, to the log of a relative hazard and to its
# derivatives by the associations' coefficients, shape (rows, associations).
type LogRatio = Callable[[Ints, Floats, Counts], tuple[Floats, Floats]]


class LifeTable(NamedTuple):
    """Its times are on the baseline's clock."""

    edges: Floats  # (bins + 1,)
    events: Floats  # (strata, bins)
    time_at_risk: Floats  # (strata, bins)
    exposure: Floats  # (strata, bins): the time at risk, weighted by relative hazards
    # (strata, bins, associations): the change in log exposure for a standard error along each axis
    association_errors: Floats
    resolution: Floats  # (bins,): the median width of the intervals that its events lie in
    recorded: Floats  # the distinct times of the events, as they were recorded

    @property
    def middles(self) -> Floats:
        return (self.edges[:-1] + self.edges[1:]) / 2


class _Cells(NamedTuple):
    """The place of each of some rows in a life table."""

    cell: Ints  # stratum * bins + bin
    strata: int
    bins: int

    def totals(self, values: Floats) -> Floats:
        """Add up the rows' values, shape (strata, bins)."""
        return np.bincount(self.cell, values, self.strata * self.bins).reshape(-1, self.bins)


class _Spells(NamedTuple):
    """Episodes at risk of one hazard, in which each inexact time has a plausible value."""

    episodes: Episodes
    has_event: Bools
    width: Floats  # of the interval in which the event's time on the clock lies
    recorded: Floats  # the end, on the clock
    is_lone: Bools  # it ends in a lone heap of events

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

    def where(row: Ints, clock: Floats) -> tuple[Ints, Floats, Counts]:
        counts = dict(zip(counted, episodes.counts[row].T, strict=True))
        return episodes.history[row], episodes.origin[row] + clock, counts

    def cells(row: Ints, clock: Floats) -> _Cells:
        stratum = cause.strata_at(records.cohort, *where(row, clock)).argmax(axis=1)
        return _Cells(stratum * size + np.searchsorted(edges[1:-1], clock), len(cause.strata), size)

    ended = np.flatnonzero(has_event)
    of_events = cells(ended, spells.stop[ended])
    events = of_events.totals(np.ones(len(ended)))
    whole = np.diff(_time_before(spells.stop, edges) - _time_before(spells.start, edges))
    time_at_risk = exposure = np.maximum(whole, 0)[None]
    errors = np.empty((*events.shape, 0))
    if log_ratio is not None or len(cause.strata) > 1:
        row, clock, weight = _points(spells, edges)
        of_points, weighted = cells(row, clock), weight
        if log_ratio is not None:
            logs, columns = log_ratio(*where(row, clock))
            weighted = weight * np.exp(logs - logs.max())
            if columns.size:
                at_events = log_ratio(*where(ended, spells.stop[ended]))[1]
                weighted, errors = _within_bins(of_points, columns, weighted, of_events, at_events)
        sampled = of_points.totals(weight)
        exposure = time_at_risk * _shares(of_points.totals(weighted), sampled.sum(axis=0))
        time_at_risk = time_at_risk * _shares(sampled, sampled.sum(axis=0))
    resolution, recorded = _resolution(spells, edges), np.unique(spells.recorded[ended])
    return LifeTable(edges, events, time_at_risk, exposure, errors, resolution, recorded)


def _within_bins(
    points: _Cells, columns: Floats, weights: Floats, events: _Cells, at_events: Floats
) -> tuple[Floats, Floats]:
    """Estimate the associations again by Cox's partial likelihood, which no baseline can bias.

    Return the points' new weights, and `LifeTable.association_errors`. The associations' `columns`
    at the points, and those `at_events`, have the shape (rows, associations).
    """
    counts = events.totals(np.ones(len(at_events))).ravel()
    # The default priors' precision, for what does not differ between subjects.
    prior = np.diag(columns.var(axis=0) / WIDE**2 + 1e-300)
    for _ in range(_NEWTON_STEPS):
        totals = points.totals(weights).ravel()
        shares = weights / np.maximum(totals, 1e-300)[points.cell]
        means = np.transpose([points.totals(shares * x).ravel() for x in columns.T])
        centred = columns - means[points.cell]
        information = centred.T * (shares * counts[points.cell]) @ centred + prior
        score = (totals[events.cell] > 0) @ (at_events - means[events.cell])
        logs = columns @ np.linalg.solve(information, score)
        weights = weights * np.exp(logs - logs.max())
    means = (means - columns.mean(axis=0)) * (totals > 0)[:, None]
    errors = np.linalg.solve(np.linalg.cholesky(information), means.T).T
    return weights, errors.reshape(points.strata, points.bins, -1)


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
    is_lone = np.zeros(len(own), bool)
    own[is_exact], is_lone[is_exact] = Rounding.of(recorded[is_exact])
    stop = episodes.stop - uniform * np.minimum(own, episodes.stop - episodes.start)
    origin = episodes.origin - (1 - uniform) * of_origin
    width = own + of_origin
    if graph.at_risk[np.ix_(graph.at_risk[:, hazard], np.isin(graph.kind, design.hidden))].any():
        # Since a subject was last seen, it may have left this state.
        unseen = np.maximum(episodes.stop - outcomes.seen[episodes.history], 0)
        width = np.maximum(width, unseen)
    return _Spells(episodes._replace(stop=stop, origin=origin), has_event, width, recorded, is_lone)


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


def _resolution(spells: _Spells, edges: Floats) -> Floats:
    middles, ended = (edges[:-1] + edges[1:]) / 2, spells.has_event
    bins = np.searchsorted(edges[1:-1], spells.stop[ended])
    medians = pd.Series(spells.width[ended]).groupby(bins).median()
    resolution = np.interp(middles, middles[medians.index], medians)
    # The exact times beside a lone heap would let knots crowd around it, and make a spike.
    times, first = np.unique(spells.recorded[spells.is_lone], return_index=True)
    for time, width in zip(times, spells.width[spells.is_lone][first], strict=True):
        resolution = np.maximum(resolution, np.minimum(width, 3 * width - np.abs(middles - time)))
    return resolution


def _time_before(times: Floats, edges: Floats) -> Floats:
    """Return the sum of min(time, edge) over the times, for each edge."""
    times = np.sort(times)
    earlier = np.searchsorted(times, edges)
    return np.r_[0, np.cumsum(times)][earlier] + edges * (len(times) - earlier)


def _points(spells: _Spells, edges: Floats) -> tuple[Ints, Floats, Floats]:
    """Sample each spell at even steps in bins. Return each point's spell, time and weight.

    The spells with events have the highest hazards, so they get at least half of the points.
    """
    events, others = int(spells.has_event.sum()), int((~spells.has_event).sum())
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
