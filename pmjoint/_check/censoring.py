"""The chance of staying uncensored, by a Cox model of covariates and markers' values so far."""

import numpy as np
from scipy.optimize import minimize

from .._model.records import Records
from .._predict.standardised import covariates_of
from .._ragged import sort_keys
from .._typing import Bools, Floats, Ints

_UPDATES = 24  # times at which the markers' values are read again
_PRIOR_SD = 1.0  # of a standardised log hazard ratio; it steadies a fit to few censorings


def predictors(records: Records, subject: Ints, landmark: Floats, elapsed: Floats) -> Floats:
    """Return what is known an `elapsed` time (periods, subjects) after the landmark, by column.

    That is the formulas' covariates, and each marker's last value and mean so far.
    """
    design, cohort, fixed = records.design, records.cohort, []
    for name, levels in covariates_of(design).items():
        values = cohort.values_at(cohort.covariate(name, levels), subject, landmark, False)
        fixed += [values] if levels is None else [values.codes == j for j in range(1, len(levels))]
    columns = [np.broadcast_to(each, (len(elapsed), len(subject))) for each in fixed]
    now = sort_keys(np.tile(subject, len(elapsed)), (landmark + elapsed).ravel())
    for values in (each for each in records.values.values() if len(each.y)):
        # By rank as well, for a skewed marker.
        ranks = np.searchsorted(np.sort(values.y), values.y) / len(values.y) - 0.5
        first = np.searchsorted(values.subject, subject)
        stop = np.searchsorted(sort_keys(values.subject, values.time), now, "right")
        stop, centred = stop.reshape(len(elapsed), -1), values.y - values.y.mean()
        columns += [np.where(stop > first, each[stop - 1], 0) for each in (centred, ranks)]
        totals = np.r_[0, centred.cumsum()]
        columns.append((totals[stop] - totals[first]) / np.maximum(stop - first, 1))
    return np.stack([np.zeros((len(elapsed), len(subject))), *columns], axis=2)


def update_times(time: Floats, is_censored: Bools) -> Floats:
    """Return 0, and times just before which a share of the censorings have happened."""
    if not is_censored.any():
        return np.zeros(1)
    later = np.quantile(time[is_censored], np.arange(_UPDATES) / _UPDATES, method="lower")
    return np.unique(np.r_[0, later[later > 0] * (1 - 1e-9)])


def uncensored(time: Floats, is_censored: Bools, updates: Floats, x: Floats) -> Floats:
    """Return each subject's chance of not being censored before its `time`.

    x[k] holds from updates[k] on. With no effect of x, this is the Kaplan-Meier curve.
    """
    # At a tie, events come first, so they are not at risk of being censored.
    order = np.lexsort([is_censored, time])
    time, is_censored, x = time[order], is_censored[order], x[:, order]
    x = (x - x[0].mean(axis=0)) / (x.std(axis=(0, 1)) + 1e-12)
    moments, tops, counts = np.unique(time[is_censored], return_index=True, return_counts=True)
    tops, period = np.flatnonzero(is_censored)[tops], np.searchsorted(updates, moments, "right") - 1
    passed = np.searchsorted(tops, np.arange(len(time)), "right")  # moments at which it was at risk
    own = x[np.repeat(period, counts), is_censored].sum(axis=0)

    def at_risk(rates: Floats) -> Floats:
        return rates[:, ::-1].cumsum(axis=1)[:, ::-1][period, tops]

    def exposure(steps: Floats, reached: Ints) -> Floats:
        """Add up the baseline's steps for each period and subject."""
        totals, edges = np.r_[0, steps.cumsum()], np.searchsorted(period, range(len(updates) + 1))
        return np.diff(totals[np.minimum(edges[:, None], reached)], axis=0)

    def objective(coef: Floats) -> tuple[float, Floats]:
        rates = np.exp(np.clip(x @ coef, -30, 30))
        totals = at_risk(rates)
        expected = np.tensordot(rates * exposure(counts / totals, passed), x, 2)
        value = counts @ np.log(totals) - own @ coef + coef @ coef / (2 * _PRIOR_SD**2)
        return value, expected - own + coef / _PRIOR_SD**2

    coef = minimize(objective, np.zeros(x.shape[2]), jac=True, method="L-BFGS-B").x
    rates, sizes = np.exp(np.clip(x @ coef, -30, 30)), len(time) - tops
    steps = -np.log1p(-np.minimum(counts / sizes, 1 - 1e-12)) * sizes / at_risk(rates)
    hazard = (rates * exposure(steps, np.searchsorted(moments, time))).sum(axis=0)
    return np.exp(-hazard)[np.argsort(order)]
