"""Finds knots with which a baseline can follow its events, where the first ones cannot.

It is a stepwise search on a life table, in the manner of hazard regression (Kooperberg, Stone and
Truong, 1995), but it moves whole stretches of knots, so that their gaps change gradually.

1. Look for a window of time whose events the baseline clearly misses. If there is none, stop.
2. Start from the best of the present knots and those at quantiles of the hazard's own events.
3. Narrow the gaps in the worst window, and repeat for as long as the evidence rises.
4. Widen all gaps for as long as it rises.
5. Take the result if its evidence is clearly above the first baseline's, and it moves a risk.

Misplaced knots may also follow the events under strain, with coefficients so far apart that NUTS
diverges. Those are replaced even though no risk moves.

The constants were chosen on 14 shapes of hazard, with 100 to 20,000 subjects, so that the risks are
as close to the truth as the Nelson-Aalen estimate's, with few knots.
"""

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

_FEWEST_EVENTS = 10
_LEAST_MISS = 2.5  # standard errors of a window's events, for other knots to be tried
_LEAST_MOVE = 1.5  # standard errors, by which other knots must move a window's expected events
_COST_OF_A_KNOT = 0.5  # in log evidence, since smoothing hides most of what a spare one costs
_QUANTILES = (3, 6)  # counts of knots to start from
_GROWTH = 0.9  # of a gap with the distance, so that it is at most 2.5 times its neighbour
_NARROWER, _WIDER = 1.5, 1.2  # factors, in one step
_PATIENCE = 3  # steps in a row that may gain nothing, since a peak can need knots on both sides


class Demands(NamedTuple):
    """What other knots must achieve."""

    log_evidence: float  # gained
    risk: float  # moved in some window, as a share of the hazard's risk over all of follow-up
    added_knots: int
    strained_scale: float  # of the smoothing, past which any knots with more evidence will do


class _Trial(NamedTuple):
    gaps: Floats  # (bins,): the distance between knots that was aimed for
    fit: PoissonFit

    @property
    def score(self) -> float:
        return self.fit.log_evidence - _COST_OF_A_KNOT * len(self.fit.baseline.knots)


def better_knots(
    records: Records, hazard: int, log_ratio: LogRatio | None, demands: Demands
) -> list[float] | None:
    """Return other knots for a hazard, with the baseline's two ends, if it needs them."""
    (cause,) = records.design.select([hazard])
    if cause.state["count"] < _FEWEST_EVENTS or cause.state["problems"]:
        return None
    table = life_table(records, hazard, log_ratio)
    first = _Trial(_gaps(cause.baseline.edges, table), fit_baseline(cause.baseline, table))
    search = _Search(
        replace(cause.baseline, ties=cause.state.get("exposed_ties", cause.baseline.ties)),
        table,
        demands.risk,
        fewest_knots=len(cause.baseline.knots) + demands.added_knots,
        may_move_ends=not (cause.spec.boundary or cause.baseline.has_jumps),
    )
    is_strained = first.fit.scale > demands.strained_scale
    if not (is_strained or search.worst_window(first)):
        return None
    starts = [first, *map(search.at_quantiles, _QUANTILES)]
    best = search.thinned(search.refined(max(starts, key=lambda trial: trial.score)))
    if len(best.fit.baseline.knots) < search.fewest_knots:
        return None
    is_relieved = is_strained and best.fit.log_evidence > first.fit.log_evidence
    if is_relieved or (
        search.moves_a_risk(first, best) and search.gain(first, best) > demands.log_evidence
    ):
        return list(best.fit.baseline.edges.tolist())
    return None


@dataclass(frozen=True, eq=False)
class _Search:
    baseline: Baseline  # whose knots each trial replaces
    table: LifeTable
    least_risk: float
    fewest_knots: int
    may_move_ends: bool

    def worst_window(self, trial: _Trial) -> slice | None:
        """Return the bins whose events a trial misses most clearly, if closer knots could help."""
        has_room = trial.gaps > _WIDER * self._least_gaps
        window, miss = _scan(self.table, trial.fit.expected, has_room, self.least_risk)
        return window if miss > _LEAST_MISS else None

    def moves_a_risk(self, old: _Trial, new: _Trial) -> bool:
        table, everywhere = self.table._replace(events=new.fit.expected), old.gaps > 0
        return _scan(table, old.fit.expected, everywhere, self.least_risk)[1] > _LEAST_MOVE

    def gain(self, old: _Trial, new: _Trial) -> float:
        """Compare the scores, given that a stiff baseline can gain by biasing the associations."""
        old, new = (
            each._replace(fit=fit_baseline(each.fit.baseline, self.table, with_associations=True))
            for each in (old, new)
        )
        return new.score - old.score

    def at_quantiles(self, count: int) -> _Trial:
        edges, passed = self.table.edges, np.r_[0, self.table.events.sum(axis=0).cumsum()]
        knots = np.interp(passed[-1] * np.arange(1, count + 1) / (count + 1), passed, edges)
        return self._trial(_gaps(np.r_[edges[0], knots, edges[-1]], self.table))

    def refined(self, best: _Trial) -> _Trial:
        latest, failures, edges = best, 0, self.table.edges
        while failures < _PATIENCE and (window := self.worst_window(latest)):
            gaps, width = latest.gaps.copy(), edges[window.stop] - edges[window.start]
            gaps[window] = np.minimum(gaps[window] / _NARROWER, width)
            latest = self._trial(gaps)
            failures += 1
            if latest.score > best.score + _COST_OF_A_KNOT:
                best, failures = latest, 0
        return best

    def thinned(self, best: _Trial) -> _Trial:
        while (wider := self._trial(best.gaps * _WIDER)).score > best.score:
            best = wider
        return best

    @cached_property
    def _least_gaps(self) -> Floats:
        """Only knots that are closer than the times' rounding let a spline peak at each tie."""
        return np.maximum(self.table.resolution, np.diff(self.table.edges))

    def _trial(self, gaps: Floats) -> _Trial:
        """Fit knots with about these gaps, or with closer ones if those would be too few."""
        gaps = _graded(gaps, self.table.middles)
        while True:
            gaps = np.maximum(gaps, self._least_gaps)
            baseline = self._with_gaps(gaps)
            if len(baseline.knots) >= self.fewest_knots or (gaps == self._least_gaps).all():
                return _Trial(gaps, fit_baseline(baseline, self.table))
            gaps = gaps / _WIDER**0.5

    def _with_gaps(self, gaps: Floats) -> Baseline:
        """Put knots at even steps in the integral of 1 / gap."""
        edges, baseline = self.table.edges, self.baseline
        passed = np.r_[0, np.cumsum(np.diff(edges) / gaps)]
        if self.may_move_ends:
            # Over a long time without events, coefficients are bounded only from above, and NUTS
            # diverges at those walls. So the spline ends a gap from the events, and then is flat.
            first, last = np.flatnonzero(self.table.events.any(axis=0))[[0, -1]]
            ends = np.interp([passed[first] - 1, passed[last + 1] + 1], passed, edges)
            baseline = replace(baseline, start=float(ends[0]), horizon=float(ends[1]))
        low, high = np.interp([baseline.start, baseline.horizon], edges, passed)
        count = np.clip(round(high - low) - 1, 1, MAX_KNOTS)
        knots = np.interp(np.linspace(low, high, count + 2)[1:-1], passed, edges)
        if baseline.has_jumps:
            knots = _at_events(knots, self.table.recorded)
        return replace(baseline, knots=tuple(knots[knots > baseline.start].tolist()))


def _gaps(knots: Floats, table: LifeTable) -> Floats:
    """Return the gap around each bin, between `knots` that include both ends."""
    return np.diff(knots)[np.searchsorted(knots[1:-1], table.middles)]


def _graded(gaps: Floats, times: Floats) -> Floats:
    """Return the least of gap(s) + growth * |t - s| over all s, so that gaps widen gradually."""
    rise = _GROWTH * times
    gaps = np.minimum.accumulate(gaps - rise) + rise
    return np.minimum.accumulate((gaps + rise)[::-1])[::-1] - rise


def _at_events(knots: Floats, times: Floats) -> Floats:
    """Move a step function's knots to the nearest of the events' `times`.

    Then each step has an event, which maximum likelihood needs, and a step of two days does not
    hold the ties of three.
    """
    knots = np.unique(times[np.searchsorted((times[:-1] + times[1:]) / 2, knots)])
    return knots[knots < times[-1]]


def _scan(
    table: LifeTable, expected: Floats, allowed: Bools, least_risk: float
) -> tuple[slice, float]:
    """Find the run of 1, 2, 4, ... bins whose events are the most standard errors from `expected`.

    That is the root of their Poisson deviance, in one stratum or in all together. A run counts if
    half of it is `allowed`, and if the miss would move the risk within it by `least_risk`.
    """
    parts = [table.events, expected, table.time_at_risk]
    if len(expected) > 1:
        parts = [np.vstack([each, each.sum(axis=0)]) for each in parts]
    events, expected, time_at_risk = parts
    size = events.shape[1]
    lengths = 2 ** np.arange(size.bit_length())
    first = np.concatenate([np.arange(size - length + 1) for length in lengths])
    after = first + np.repeat(lengths, size - lengths + 1)

    def in_runs(values: Floats) -> Floats:
        sums = np.cumsum(np.insert(values, 0, 0, axis=-1), axis=-1)
        return sums[..., after] - sums[..., first]

    observed, fitted = in_runs(events), np.maximum(in_runs(expected), 0.01)
    deviance = 2 * (xlogy(observed, observed / fitted) - observed + fitted)
    hazard = expected * np.diff(table.edges) / np.where(time_at_risk > 0, time_at_risk, np.inf)
    cumulative = in_runs(hazard)
    moved = np.abs(np.exp(-cumulative) - np.exp(-cumulative * observed / fitted))
    counts = moved > least_risk * -np.expm1(-hazard.sum(axis=1, keepdims=True))
    counts &= in_runs(allowed.astype(float)) >= (after - first) / 2
    misses = np.sqrt(np.abs(deviance) * counts).max(axis=0)
    worst = misses.argmax()
    return slice(first[worst], after[worst]), float(misses[worst])
