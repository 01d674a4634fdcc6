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
_AT_ONCE = 64  # results, whose draws then stay in the cache


class Regression:
    """A regression on the parameters, to be fitted at the `chosen` positions among the `draws`."""

    def __init__(self, draws: Floats, with_distance: bool = False) -> None:
        """`with_distance` adds the squared distance from the mean, as a log-likelihood needs."""
        count = _LEAST_DRAWS + _DRAWS_A_PARAMETER * draws.shape[1]
        self.chosen, self.is_worth_it = evenly_spaced(len(draws), count), len(draws) > 2 * count
        self._columns = np.c_[np.ones(len(draws)), standardised(draws)]
        if with_distance:
            leverages = (self._columns * np.linalg.pinv(self._columns, 1e-6).T).sum(axis=1)
            self._columns = np.c_[self._columns, standardised(leverages)]
        self._solve = np.linalg.pinv(self._columns[self.chosen], 1e-6)

    def predict(self, values: Floats) -> tuple[Floats, Floats]:
        """Carry `values` (chosen, results) to every draw. Also return the residuals' sds."""
        slopes = self._solve @ values
        return self._columns @ slopes, (values - self._columns[self.chosen] @ slopes).std(axis=0)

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
        # A cumulative hazard is nearly log-linear, and a probability is its risk or survival.
        if is_count:
            options = np.log(values + _FLOOR)[None].astype(np.float32)
        else:
            shares = (values + _FLOOR) / (1 + 2 * _FLOOR)
            hazards = -np.array([np.log1p(-shares), np.log(shares)], np.float32)
            options = np.log(hazards) * np.array([1, -1], np.float32)[:, None, None]
        centres = options.mean(axis=1, keepdims=True)
        options -= centres
        fits = self._solve.astype(np.float32) @ options
        errors = options - self._columns[self.chosen].astype(np.float32) @ fits
        unexplained = (errors**2).sum(axis=1) / ((options**2).sum(axis=1) + 1e-10)
        best, every_result = unexplained.argmin(axis=0), np.arange(values.shape[1])
        slopes, residuals = fits[best, :, every_result], errors[best, :, every_result]
        columns = self._columns.T.astype(np.float32)
        count, size = len(self._columns), len(values)
        ranks = np.round(np.multiply(tails(ci_prob), count - 1)).astype(np.intp)
        limits = np.empty((len(best), 2))
        for start in range(0, len(best), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            every = slopes[part] @ columns
            every[:, : count // size * size] += np.tile(residuals[part], count // size)
            every.sort()
            limits[part] = every[:, ranks]
        limits += centres[best, 0, every_result, None]
        if is_count:
            limits = np.exp(limits) - _FLOOR
        else:
            both = -np.expm1(-np.exp(limits)), np.exp(-np.exp(-limits))
            limits = np.where(best[:, None] == 0, *both) * (1 + 2 * _FLOOR) - _FLOOR
        lower, upper = np.where(np.ptp(values, axis=0) > 0, limits.T, values[0])
        # One weighting for all results keeps their sums, and their order in time.
        mean = self._weights @ values
        top = np.inf if is_count else 1.0
        lower, upper = np.clip(lower, 0, top), np.clip(upper, 0, top)
        is_off = (unexplained.min(axis=0) > _UNEXPLAINED) & (upper - lower > _NARROW)
        return {"mean": mean, "lower": lower, "upper": upper, "is_off": is_off}

    @cached_property
    def _weights(self) -> Floats:
        """Positive weights under which the chosen draws have nearly the mean of all."""
        weights = np.maximum(self._columns.mean(axis=0) @ self._solve, 0)
        return weights / weights.sum()
