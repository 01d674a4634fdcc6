"""Adds knots to a baseline wherever the events show that it is too stiff.

It is a stepwise search, as in the hazard regression of Kooperberg, Stone and Truong (1995):

1. Fit the baseline to a life table.
2. Find the window of time whose events it misses most clearly, among those where a risk would move.
3. Narrow the gaps between knots there, and let them widen gradually on either side.
4. Keep the new knots if the evidence for them is clearly higher, and go on from step 2.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from .._spec.hazard import MAX_KNOTS
from .._terms.baselines import Baseline
from .._typing import Bools, Floats
from .life_table import LifeTable, LogRatio, life_table
from .poisson import PoissonFit, fit_baseline
from .records import Records

type Knots = Mapping[str, list[float]]  # by hazard

_FEWEST_EVENTS = 10
_LEAST_Z = 2.5  # of a window's events, for more knots to be tried
_COST_OF_A_KNOT = 0.5
_QUANTILES = (3, 6)
_LEAST_MOVE = 1.5
_WIDER = 1.2
_GROWTH = 0.9  # of the gap with the distance, so that neighbours differ by a factor of 1.65 at most
_NARROWER = 1.5  # the least factor by which a step narrows the gaps in its window
_PATIENCE = 3  # steps in a row that may gain too little, since a peak can need knots on both sides
_STEPS_A_GAP = 1.5  # of the recording; with fewer, a spline could peak at each tied time


class Demands(NamedTuple):
    """What more knots must achieve."""

    log_evidence: float  # gained
    risk: float  # moved, as a share of the hazard's risk over the whole of follow-up
    added_knots: int


class _Trial(NamedTuple):
    gaps: Floats  # that were asked for, around each bin
    fit: PoissonFit

    @property
    def knots(self) -> tuple[float, ...]:
        return self.fit.baseline.knots

    @property
    def score(self) -> float:
        return self.fit.log_evidence - _COST_OF_A_KNOT * len(self.knots)


def better_knots(
    records: Records, hazard: int, log_ratio: LogRatio | None, demands: Demands
) -> list[float] | None:
    """Return other knots for a hazard, if its own cannot follow its events."""
    (cause,) = records.design.select([hazard])
    if cause.state["count"] < _FEWEST_EVENTS or cause.state["problems"]:
        return None
    table = life_table(records, hazard, log_ratio)
    first = _Trial(_gaps(cause.baseline, table), fit_baseline(cause.baseline, table))
    # The new knots are too far apart for a spike at most tied times, so the prior can relax.
    baseline = replace(cause.baseline, ties=cause.state.get("exposed_ties", cause.baseline.ties))
    fewest = len(first.knots) + demands.added_knots
    search = _Search(baseline, table, demands.risk, fewest)
    if search.worst_window(first) is None:
        return None
    starts = [first, *map(search.at_quantiles, _QUANTILES)]
    best = search.thinned(search.refined(max(starts, key=lambda trial: trial.score)))
    is_better = best.score > first.score + demands.log_evidence and len(best.knots) >= fewest
    return list(best.knots) if is_better and search.moves_a_risk(first, best) else None


@dataclass(frozen=True, eq=False)
class _Search:
    baseline: Baseline
    table: LifeTable
    least_risk: float
    fewest: int  # knots

    @cached_property
    def least_gaps(self) -> Floats:
        steps = 1.0 if self.baseline.has_jumps else _STEPS_A_GAP
        return np.maximum(steps * self.table.resolution, np.diff(self.table.edges))

    def trial(self, gaps: Floats) -> _Trial:
        gaps = np.maximum(_graded(gaps, self.table.middles), self.least_gaps)
        knots = _place(gaps, self.baseline, self.table, self.fewest)
        return _Trial(gaps, fit_baseline(replace(self.baseline, knots=knots), self.table))

    def at_quantiles(self, count: int) -> _Trial:
        """Try knots at quantiles of the hazard's own events."""
        passed = np.r_[0, self.table.events.sum(axis=0).cumsum()]
        shares = np.arange(1, count + 1) / (count + 1)
        knots = tuple(np.interp(shares * passed[-1], passed, self.table.edges))
        return self.trial(_gaps(replace(self.baseline, knots=knots), self.table))

    def refined(self, best: _Trial) -> _Trial:
        """Narrow the gaps in one window after another, for as long as that pays."""
        latest, failures = best, 0
        while failures < _PATIENCE and (window := self.worst_window(latest)):
            gaps, edges = latest.gaps.copy(), self.table.edges
            width = edges[window.stop] - edges[window.start]
            gaps[window] = np.minimum(gaps[window] / _NARROWER, width)
            latest, failures = self.trial(gaps), failures + 1
            if latest.score > best.score + 1:
                best, failures = latest, 0
        return best

    def thinned(self, best: _Trial) -> _Trial:
        """Widen all gaps alike, for as long as that pays."""
        while (wider := self.trial(best.gaps * _WIDER)).score > best.score:
            best = wider
        return best

    def worst_window(self, trial: _Trial) -> slice | None:
        has_room = trial.gaps > _WIDER * self.least_gaps
        window, z = _scan(self.table, trial.fit.expected, has_room, self.least_risk)
        return window if z > _LEAST_Z else None

    def moves_a_risk(self, old: _Trial, new: _Trial) -> bool:
        table = self.table._replace(events=new.fit.expected)
        everywhere = np.ones(len(old.gaps), bool)
        return _scan(table, old.fit.expected, everywhere, self.least_risk)[1] > _LEAST_MOVE


def _gaps(baseline: Baseline, table: LifeTable) -> Floats:
    """Return the gap between the knots around each bin."""
    ends = np.r_[baseline.start, baseline.knots, baseline.horizon]
    return np.diff(ends)[np.searchsorted(baseline.knots, table.middles)]


def _scan(
    table: LifeTable, expected: Floats, has_room: Bools, least_risk: float
) -> tuple[slice, float]:
    """Scan runs of 1, 2, 4, ... bins, in each stratum and in all together, by Poisson deviance.

    `has_room` marks the bins around which the knots could be closer.
    """
    parts = [table.events, expected, table.time_at_risk]
    if len(expected) > 1:
        parts = [np.vstack([each, each.sum(axis=0)]) for each in parts]
    events, expected, time_at_risk = parts
    size = events.shape[1]
    lengths = 2 ** np.arange(size.bit_length())
    first = np.concatenate([np.arange(size - length + 1) for length in lengths])
    after = first + np.repeat(lengths, size - lengths + 1)

    def in_windows(values: Floats) -> Floats:
        sums = np.cumsum(np.insert(values, 0, 0, axis=-1), axis=-1)
        return sums[..., after] - sums[..., first]

    observed, fitted = in_windows(events), np.maximum(in_windows(expected), 0.01)
    deviance = 2 * (xlogy(observed, observed / fitted) - observed + fitted)
    hazard = expected * np.diff(table.edges) / np.maximum(time_at_risk, 1e-300)
    cumulative = in_windows(hazard)
    moved = np.abs(np.exp(-cumulative) - np.exp(-cumulative * observed / fitted))
    matters = moved > least_risk * -np.expm1(-hazard.sum(axis=1, keepdims=True))
    can_help = in_windows(1.0 * has_room) >= (after - first) / 2
    scores = (deviance * matters * can_help).max(axis=0)
    worst = scores.argmax()
    return slice(first[worst], after[worst]), float(np.sqrt(max(scores[worst], 0)))


def _graded(gaps: Floats, times: Floats) -> Floats:
    """Return the least of gap(s) + growth * |t - s| over all s, so that gaps widen gradually."""
    rise = _GROWTH * times
    gaps = np.minimum.accumulate(gaps - rise) + rise
    return np.minimum.accumulate((gaps + rise)[::-1])[::-1] - rise


def _place(gaps: Floats, baseline: Baseline, table: LifeTable, fewest: int) -> tuple[float, ...]:
    """Return knots with about these gaps, at even steps in the integral of 1 / gap."""
    passed = np.r_[0, np.cumsum(np.diff(table.edges) / gaps)]
    count = min(max(round(passed[-1]) - 1, fewest), MAX_KNOTS)
    knots = np.interp(passed[-1] * np.arange(1, count + 1) / (count + 1), passed, table.edges)
    if baseline.has_jumps:
        # As maximum likelihood does not smooth steps, each needs an event. This also keeps a step
        # from holding more tied times than its length would suggest.
        times = table.recorded
        knots = np.unique(times[np.searchsorted((times[:-1] + times[1:]) / 2, knots)])
        knots = knots[(knots > baseline.start) & (knots < times[-1])]
    return tuple(knots.tolist())
