"""Carries results from some of the draws to all, as they are nearly linear in the parameters."""

from functools import cached_property
from typing import Any

import numpy as np

from .._inference.diagnostics import evenly_spaced, standardised
from .._report.table import tails
from .._typing import Floats

_DRAWS_A_PARAMETER, _LEAST_DRAWS = 2, 30  # these are added
_FLOOR = 1e-6  # below which a result is mostly the error of its integral
_UNEXPLAINED = 0.02  # of the variance, past which the limits were no better than from 200 draws
_NARROW = 1e-4  # an interval that is within the error of the integrals
_AT_ONCE = 256  # results, whose draws then stay in the cache


class Regression:
    """A regression on the parameters, to be fitted at the `chosen` positions among the `draws`."""

    def __init__(self, draws: Floats) -> None:
        count = _LEAST_DRAWS + _DRAWS_A_PARAMETER * draws.shape[1]
        self.chosen, self.is_worth_it = evenly_spaced(len(draws), count), len(draws) > 2 * count
        self._columns = np.c_[np.ones(len(draws)), standardised(draws)]
        self._solve = np.linalg.pinv(self._columns[self.chosen], 1e-6)

    def adjust(self, rough: Floats, fine: Floats) -> Floats:
        """Predict one result from a `rough` one, known at every draw. `fine` is at the chosen."""
        columns = np.c_[self._columns, standardised(rough)]
        gaps = fine - rough[self.chosen]
        return rough + columns @ np.linalg.lstsq(columns[self.chosen], gaps, rcond=1e-6)[0]

    def summarise(self, values: Floats, ci_prob: float, is_count: bool) -> dict[str, Any]:
        """As `table.summarise` at every draw, for probabilities or counts at the chosen ones.

        `is_off` marks the results that are too far from linear.
        """
        values = values.reshape(len(values), -1)
        if is_count:
            y = np.log(values + _FLOOR)
        else:
            # A cumulative hazard is nearly log-linear, and a probability is its risk or survival.
            shares = (values + _FLOOR) / (1 + 2 * _FLOOR)
            as_risk, as_survival = np.log(-np.log1p(-shares)), -np.log(-np.log(shares))
            is_risk = self._unexplained(as_risk) <= self._unexplained(as_survival)
            y = np.where(is_risk, as_risk, as_survival)
        slopes = self._solve @ y
        residuals = (y - self._columns[self.chosen] @ slopes).T.astype(np.float32)
        columns = self._columns.T.astype(np.float32)
        count, whole = len(self._columns), len(self._columns) // len(y) * len(y)
        ranks = np.round(np.multiply(tails(ci_prob), count - 1)).astype(np.intp)
        limits = np.empty((y.shape[1], 2))
        for start in range(0, y.shape[1], _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            every = slopes[:, part].T.astype(np.float32) @ columns
            every[:, :whole] += np.tile(residuals[part], count // len(y))
            every.sort()
            limits[part] = every[:, ranks]
        if is_count:
            limits = np.exp(limits) - _FLOOR
        else:
            both = -np.expm1(-np.exp(limits)), np.exp(-np.exp(-limits))
            limits = np.where(is_risk[:, None], *both) * (1 + 2 * _FLOOR) - _FLOOR
        lower, upper = np.where(np.ptp(values, axis=0) > 0, limits.T, values[0])
        # One weighting for all results keeps their sums, and their order in time.
        mean = self._weights @ values
        top = np.inf if is_count else 1.0
        lower, upper = np.clip(lower, 0, top), np.clip(upper, 0, top)
        is_off = (self._unexplained(y) > _UNEXPLAINED) & (upper - lower > _NARROW)
        return {"mean": mean, "lower": lower, "upper": upper, "is_off": is_off}

    def _unexplained(self, y: Floats) -> Floats:
        """Return the share of each column's variance that is not linear."""
        residuals = y - self._columns[self.chosen] @ (self._solve @ y)
        return (residuals**2).mean(axis=0) / (y.var(axis=0) + 1e-20)

    @cached_property
    def _weights(self) -> Floats:
        """Positive weights under which the chosen draws have nearly the mean of all."""
        weights = np.maximum(self._columns.mean(axis=0) @ self._solve, 0)
        return weights / weights.sum()
