"""Each subject's chance of having a known outcome, for inverse probability weights.

The chance of staying uncensored comes from a Cox model of the time of censoring (Robins and
Finkelstein, 2000), which reads what was known of each subject at each moment, and nothing of the
model that is being scored. The hazards of censoring are seldom proportional, as when some centres
opened late. So subjects are also put in strata, each with its own baseline, by how likely they are
to be censored.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from .._formula.breaks import time_of_switch
from .._model.measurement import Values
from .._model.records import Records
from .._predict.assumed import covariates_of, switch_columns
from .._ragged import sort_keys, split_keys, unit_rows
from .._typing import Bools, Floats, Ints

_PRIOR_SD = 1.0  # of a standardised log hazard ratio; it steadies a fit to few censorings
_MOST_STRATA = 6
_CENSORED_IN_A_STRATUM, _FOLLOWED_IN_A_STRATUM = 40, 10  # subjects, at the least
_UNKNOWN_IN_A_STRATUM = 10  # events of unknown cause, on average
_RESCALED_AT = np.linspace(0, 1, 51)  # quantiles of the times at which outcomes become known
_MOST_LOG_WEIGHT = 50.0  # against overflow
_TREND_POINTS = 20  # times, between which a marker's trend is taken to be straight


class FollowUp(NamedTuple):
    """What became of those who are scored. Times count from each one's landmark."""

    subject: Ints  # in the study's records
    landmark: Floats
    time: Floats  # of the event or the censoring, or else just after the horizon
    has_event: Bools
    is_censored: Bools


class _Spells(NamedTuple):
    """Stretches of time [start, stop) in which all that is known of a subject stays the same."""

    owner: Ints
    start: Floats
    stop: Floats
    x: Floats  # (spells, predictors), standardised


class _Cox(NamedTuple):
    coef: Floats
    hazard: Callable[[float], Floats]  # each subject's total before a time, or before its own


def chance_uncensored(records: Records, seen: FollowUp) -> Floats:
    """Return each subject's chance of not being censored before its `time`."""
    spells, strata = _spells(records, seen), np.zeros(len(seen.time), np.intp)
    cox = _cox(spells, seen, strata)
    at_landmark = spells.x[np.diff(spells.owner, prepend=-1) != 0] @ cox.coef
    if (strata := _strata(at_landmark, seen)).any():
        cox = _cox(spells, seen, strata)
    return 1 / _conserved_weights(cox, seen, strata)


def _conserved_weights(cox: _Cox, seen: FollowUp, strata: Ints) -> Floats:
    """Rescale the Cox weights over time, so that each stratum's always add up to its size.

    This is the weighted product-limit estimate. Without it, a group whose follow-up all ends early
    would keep its cases and lose its controls, since nobody would be weighted up in their place.
    """
    is_known, left = ~seen.is_censored, np.bincount(strata).astype(float)
    weights = np.exp(np.minimum(cox.hazard(np.inf), _MOST_LOG_WEIGHT))
    edges = np.unique(np.quantile(seen.time[is_known], _RESCALED_AT, method="lower"))
    for start, stop in pairwise([*edges, np.inf]):
        is_present = seen.time >= start
        present = np.exp(np.minimum(cox.hazard(start), _MOST_LOG_WEIGHT)) * is_present
        left = np.maximum(left, np.bincount(strata, is_present))
        factors = left / (np.bincount(strata, present) + 1e-300)
        is_ending = is_present & (seen.time < stop)
        weights[is_ending] *= factors[strata[is_ending]]
        left -= np.bincount(strata, weights * (is_ending & is_known))
    return weights


def unknown_cause_strata(records: Records, seen: FollowUp, is_unknown: Bools) -> Ints:
    """Group the events by the chance that their cause is not known, as a propensity score does.

    The score is a quadratic regression on the event's time, and on all that was known by then.
    """
    spells, events = _spells(records, seen), seen.has_event
    x = np.c_[spells.x[np.isinf(spells.stop)], seen.time / seen.time.std()]
    x = np.c_[x, x**2, np.ones(len(x))]
    score = (x @ np.linalg.lstsq(x[events], is_unknown[events])[0]).astype(np.float32)
    for count in range(min(int(is_unknown.sum()) // _UNKNOWN_IN_A_STRATUM, _MOST_STRATA), 1, -1):
        cuts = np.quantile(score[events], np.arange(1, count) / count, method="lower")
        strata = np.searchsorted(cuts, score)
        known = np.bincount(strata, events & ~is_unknown)
        if known[strata[events]].min() >= _FOLLOWED_IN_A_STRATUM:
            return strata
    return np.zeros(len(events), np.intp)


def _strata(score: Floats, seen: FollowUp) -> Ints:
    """Cut a score at quantiles. Each stratum needs some who stay, to stand for those who leave."""
    count = int(np.clip(seen.is_censored.sum() // _CENSORED_IN_A_STRATUM, 1, _MOST_STRATA))
    score = score.astype(np.float32)  # so that rounding cannot part equal subjects
    cuts = np.unique(np.quantile(score, np.arange(1, count) / count, method="lower"))
    stays = ~seen.has_event & ~seen.is_censored
    while True:
        strata = np.searchsorted(cuts, score)
        followed = np.bincount(strata, stays, len(cuts) + 1)
        if not len(cuts) or followed.min() >= _FOLLOWED_IN_A_STRATUM:
            return strata
        cuts = np.delete(cuts, max(int(followed.argmin()) - 1, 0))


def _spells(records: Records, seen: FollowUp) -> _Spells:
    """Read the covariates, and the markers and events so far, wherever one of them changes."""
    design, cohort, events = records.design, records.cohort, records.outcomes.events
    switches = {
        name: time_of_switch(design.predictors, cohort, name, design.horizon)
        for name in switch_columns(design)
    }
    covariates = [
        cohort.covariate(name, levels)
        for name, levels in covariates_of(design).items()
        if name not in switches
    ]
    measured = [values for values in records.values.values() if len(values.y)]
    events = events.where(~design.graph.is_absorbing[events.kind])
    changes = [sort_keys(events.subject, events.time)]
    changes += [sort_keys(values.subject, values.time) for values in measured]
    changes += [sort_keys(np.arange(len(cohort)), time) for time in switches.values()]
    changes += [sort_keys(c.timeline.subject, c.timeline.time)[c.changes] for c in covariates]
    who, when = split_keys(np.unique(np.concatenate(changes)))
    owner, row = unit_rows(who, seen.subject)
    elapsed = when[row] - seen.landmark[owner]
    is_inside = (elapsed > 0) & (elapsed <= seen.time[owner])
    owner = np.r_[np.arange(len(seen.subject)), owner[is_inside]]
    time = np.r_[seen.landmark, when[row[is_inside]]]
    order = np.argsort(sort_keys(owner, time))
    owner, time = owner[order], time[order]
    subject, start = seen.subject[owner], time - seen.landmark[owner]

    columns = [np.zeros(len(owner))]
    for each in switches.values():
        columns += [time >= each[subject], np.where(time >= each[subject], each[subject], 0)]
    for covariate in covariates:
        values = covariate.values[covariate.timeline.rows_at(subject, time, False)]
        is_factor = isinstance(values, pd.Categorical)
        columns += list(np.eye(len(values.categories))[1:, values.codes]) if is_factor else [values]
    for values in measured:
        columns += _marker_so_far(values, subject, time)
    for own in (events.where(events.kind == kind) for kind in np.unique(events.kind)):
        keys = sort_keys(own.subject, own.time)
        count = np.searchsorted(keys, sort_keys(subject, time), "right")
        columns.append(np.log1p(count - np.searchsorted(own.subject, subject)))
    for group in design.groups:
        codes = pd.factorize(cohort.group(group.column))[0][seen.subject]
        columns.append(_group_level(codes, seen)[owner])
    x = np.transpose(columns).astype(float)
    stop = np.where(np.diff(owner, append=-1) == 0, np.roll(start, -1), np.inf)
    return _Spells(owner, start, stop, (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-12))


def _marker_so_far(values: Values, subject: Ints, time: Floats) -> list[Floats]:
    """Return the last value, its rank, and the mean so far, or 0 before the first value.

    Each is measured from the marker's trend. Otherwise whoever has just been seen, as most have
    when they are censored, would look further along than those whose last value is older.
    """
    edges = np.unique(np.quantile(values.time, np.linspace(0, 1, _TREND_POINTS + 1)))
    bins = np.searchsorted(edges, values.time)
    middles = pd.DataFrame({"time": values.time, "y": values.y}).groupby(bins).mean()
    y = values.y - np.interp(values.time, middles["time"], middles["y"])
    ranks = np.searchsorted(np.sort(y), y) / len(y) - 0.5
    first = np.searchsorted(values.subject, subject)
    stop = np.searchsorted(
        sort_keys(values.subject, values.time), sort_keys(subject, time), "right"
    )
    totals = np.r_[0, y.cumsum()]
    mean = (totals[stop] - totals[first]) / np.maximum(stop - first, 1)
    return [
        np.where(stop > first, y[stop - 1], 0),
        np.where(stop > first, ranks[stop - 1], 0),
        mean,
    ]


def _group_level(codes: Ints, seen: FollowUp) -> Floats:
    """Return the log ratio of observed to expected events among the others in a subject's group.

    A group matters to the scores only through its risk. Its own rate of censoring would do harm:
    where a centre closes before the horizon, those who left it would have nobody to stand for them.
    """
    expected = seen.time * (seen.has_event.sum() + 1) / seen.time.sum()
    others = [np.bincount(codes, each)[codes] - each for each in (seen.has_event, expected)]
    return np.log((others[0] + 1) / (others[1] + 1))


def _cox(spells: _Spells, seen: FollowUp, strata: Ints) -> _Cox:
    """Fit the hazard of censoring. With no effects, it gives each stratum's Kaplan-Meier curve."""
    moments, counts = np.unique(sort_keys(strata, seen.time)[seen.is_censored], return_counts=True)
    stratum, time, x = strata[spells.owner], seen.time[spells.owner], spells.x

    def moments_before(times: Floats) -> Ints:
        return np.searchsorted(moments, sort_keys(stratum, np.minimum(times, 1e300)))

    first, passed = moments_before(spells.start), moments_before(np.minimum(spells.stop, time))
    # At a tie events come first, so only the censored are at risk of censoring at their own time.
    is_ending = seen.is_censored[spells.owner] & np.isinf(spells.stop)
    last, own = passed + is_ending, x[is_ending].sum(axis=0)

    def at_risk(rates: Floats) -> Floats:
        entering, leaving = (np.bincount(each, rates, len(moments) + 1) for each in (first, last))
        return np.maximum(np.cumsum(entering - leaving)[:-1], 1e-12)

    def exposure(steps: Floats, until: Ints) -> Floats:
        totals = np.r_[0, steps.cumsum()]
        return totals[until] - totals[first]

    def objective(coef: Floats) -> tuple[Any, Floats]:
        rates = np.exp(np.clip(x @ coef, -15, 15))
        totals = at_risk(rates)
        value = counts @ np.log(totals) - own @ coef + coef @ coef / (2 * _PRIOR_SD**2)
        return value, (rates * exposure(counts / totals, last)) @ x - own + coef / _PRIOR_SD**2

    coef = minimize(objective, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x
    rates, sizes = np.exp(np.clip(x @ coef, -15, 15)), at_risk(np.ones(len(x)))
    steps = -np.log1p(-np.minimum(counts / sizes, 1 - 1e-12)) * sizes / at_risk(rates)

    def hazard(before: float) -> Floats:
        limits = np.full(strata.max() + 1, min(before, 1e300))
        until = np.searchsorted(moments, sort_keys(np.arange(len(limits)), limits))[stratum]
        until = np.minimum(np.maximum(until, first), passed)
        return np.bincount(spells.owner, rates * exposure(steps, until))

    return _Cox(coef, hazard)
