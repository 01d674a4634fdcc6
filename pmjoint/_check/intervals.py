"""Scores events that were found at a check, where the landmark or the horizon lies between checks.

Such an event may have come before that time or after it, so it counts for a share on each side.
The shares follow from a piecewise-constant hazard that is fitted to the study's intervals, with a
level for each fifth of the predicted risks. The size of those risks plays no part.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import bdtr

from .._data.outcomes import Outcomes
from .._errors import DataError
from .._typing import Floats

_PIECES, _LEVELS = 20, 5
# Evenly spaced checks cannot tell a steady hazard from one that swings between them. So the log
# hazard has a random walk prior, whose steps from piece to piece have this sd.
_STEP_SD = 0.25
# The checks can tell what happened by a time if some of them fall near it. Under staggered checks,
# 30% of the intervals that hold a time would have an end within this share of their width.
_NEAR, _LEAST_SHARE_NEAR = 0.15, 0.1
_BY_CHANCE = 0.002  # how often staggered checks may be taken for common ones
_SMALL_SHARE = 0.01  # of the subjects: with fewer events in doubt, it hardly matters
_FEW = 13  # events found at one time, below which it is not listed as a common check


def last_time_free(outcomes: Outcomes) -> Floats:
    """Return the start of the interval of the event that ended follow-up, or else that end."""
    events, after = outcomes.events, outcomes.end.copy()
    is_last = (np.diff(events.subject, append=-1) != 0) & (outcomes.cause[events.subject] >= 0)
    after[events.subject[is_last]] = events.after[is_last]
    return after


def split_events(
    study: Outcomes, after: Floats, end: Floats, start: Floats, stop: Floats, risk: Floats
) -> tuple[Floats, Floats]:
    """Return each subject's chance of having reached `start`, and then of an event by `stop`.

    Its event, if it had one, lies in (after, end]. The second chance is given the first, and is 1
    for an event that was found by then.
    """
    reached, by_stop = np.ones(len(end)), (end <= stop).astype(float)
    holds = [(after < time) & (time < end) for time in (start, stop)]
    if not np.any(holds):
        return reached, by_stop
    for what, time, own in zip(("landmark", "horizon"), (start, stop), holds, strict=True):
        _refuse_between_checks(what, after[own], end[own], time[own], len(end), study)
    edges, rates = _pooled_hazard(study)

    def total(low: Floats, high: Floats) -> Floats:
        return _exposures(edges, low, high) @ rates

    level = np.searchsorted(np.quantile(risk, np.arange(1, _LEVELS) / _LEVELS), risk)
    expected = total(start, np.maximum((after + end) / 2, start))
    # Only the ratios between the levels are wanted, and one event is added to steady each.
    events = np.bincount(level, after < end) + 1
    ratios = events / (np.bincount(level, expected) * (after < end).sum() / expected.sum() + 1)
    by_start, by_horizon, by_end = (
        -np.expm1(-ratios[level] * total(after, np.clip(time, after, end)) - 1e-300)
        for time in (start, stop, end)
    )
    reached[holds[0]] = (1 - by_start / by_end)[holds[0]]
    by_stop[holds[1]] = (by_horizon - by_start)[holds[1]] / (by_end - by_start + 1e-300)[holds[1]]
    return reached, by_stop


def _refuse_between_checks(
    what: str, after: Floats, end: Floats, time: Floats, subjects: int, study: Outcomes
) -> None:
    is_near = np.minimum(time - after, end - time) < _NEAR * (end - after)
    if len(time) <= _SMALL_SHARE * subjects or is_near.mean() >= _LEAST_SHARE_NEAR:
        return
    if bdtr(is_near.sum(), len(time), 2 * _NEAR) > _BY_CHANCE:
        return
    found, counts = np.unique(study.end[last_time_free(study) < study.end], return_counts=True)
    checks = np.union1d(found[counts >= _FEW], [np.median(after), np.median(end)])
    raise DataError(
        f"{len(time):,} events were found at checks on either side of the {what}, and hardly any "
        f"check falls near it, so it is not known which came before it. Take a {what} at which "
        f"subjects were checked, such as {', '.join(f'{each:.4g}' for each in checks[:12])}."
    )


def _exposures(edges: Floats, low: Floats, high: Floats) -> Floats:
    """Return the time from `low` to `high` that lies in each piece, shape (any, pieces)."""
    return np.diff(np.clip(edges, low[:, None], high[:, None]), axis=1)


def _pooled_hazard(study: Outcomes) -> tuple[Floats, Floats]:
    """Return the edges and the rates of the hazard of any event, at the posterior mode."""
    after, has_event = last_time_free(study), study.cause >= 0
    ends = np.r_[after[has_event], study.end[has_event]]
    inner = np.quantile(ends[ends > 0], np.arange(1, _PIECES) / _PIECES, method="lower")
    edges, is_inexact = np.unique([0, *inner, np.inf]), after < study.end
    free = _exposures(edges, study.entry, after).sum(axis=0)
    inside = _exposures(edges, after[is_inexact], study.end[is_inexact])
    exact = np.histogram(np.nextafter(study.end[has_event & ~is_inexact], 0), edges)[0]
    crude = np.log(has_event.sum() / (study.end - study.entry).sum())

    def objective(log_rates: Floats) -> tuple[float, Floats]:
        rates, steps = np.exp(log_rates), np.diff(log_rates) / _STEP_SD
        totals = inside @ rates
        value = free @ rates - exact @ log_rates - np.log(-np.expm1(-totals)).sum()
        odds = np.exp(-totals) / -np.expm1(-totals)
        pull = np.diff(steps, prepend=0, append=0) / _STEP_SD
        return value + steps @ steps / 2, rates * (free - odds @ inside) - exact - pull

    start, bounds = np.full(len(free), crude), [(crude - 15, crude + 15)] * len(free)
    return edges, np.exp(minimize(objective, start, jac=True, bounds=bounds).x)
