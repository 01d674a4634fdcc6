"""Carries results from some of the draws to all, as they are nearly linear in the parameters."""

from functools import cached_property
from typing import Any

import numpy as np

from .._inference.diagnostics import evenly_spaced, standardised
from .._report.table import tails
from .._typing import Floats, Ints

_DRAWS_A_PARAMETER, _LEAST_DRAWS = 2, 30  # these are added
_FLOOR = 1e-6  # below which a result is mostly the error of its integral
_NARROW = 1e-4  # an interval that is within the error of the integrals
_SUMMARISED, _AT_ONCE = 2048, 128  # results, whose chosen draws or all then stay in the cache


def _on_scales(values: Floats, is_count: bool) -> Any:
    """Return the values on each rising scale on which they may be linear, in single precision.

    A cumulative hazard is nearly log-linear, and a probability is its risk or its survival.
    """
    if is_count:
        return np.log(values + _FLOOR, dtype=np.float32)[None]
    shares = (values + _FLOOR) / (1 + 2 * _FLOOR)
    as_risk, as_survival = (
        np.log(-h, dtype=np.float32) for h in (np.log1p(-shares), np.log(shares))
    )
    return np.array([as_risk, -as_survival])


def _off_scale(values: Floats, scale: Ints, is_count: bool) -> Floats:
    """Undo `_on_scales`, where each result is on one `scale`."""
    if is_count:
        return np.maximum(np.exp(values) - _FLOOR, 0)
    shares = np.where(scale == 0, -np.expm1(-np.exp(values)), np.exp(-np.exp(-values)))
    return np.clip(shares * (1 + 2 * _FLOOR) - _FLOOR, 0, 1)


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

    def _fit(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the slopes and residuals of `values` (..., chosen, results), as precisely."""
        slopes = self._solve.astype(values.dtype) @ values
        return slopes, values - self._columns[self.chosen].astype(values.dtype) @ slopes

    def predict(self, values: Floats) -> tuple[Floats, Floats]:
        """Carry `values` (chosen, results) to every draw. Also return the residuals' sds."""
        slopes, residuals = self._fit(values)
        return self._columns @ slopes, residuals.std(axis=0)

    def adjust(self, rough: Floats, fine: Floats) -> Floats:
        """Predict one result from a `rough` one, known at every draw. `fine` is at the chosen."""
        columns = np.c_[self._columns, standardised(rough)]
        gaps = fine - rough[self.chosen]
        return rough + columns @ np.linalg.lstsq(columns[self.chosen], gaps, rcond=1e-6)[0]

    def summarise(self, values: Floats, ci_prob: float, is_count: bool) -> dict[str, Any]:
        """As `table.summarise` at every draw, for probabilities or counts at the chosen ones.

        `unexplained` is the share of each result's variance that is not linear.
        """
        values = values.reshape(len(values), -1)
        parts = [
            self._summarise(values[:, start : start + _SUMMARISED], ci_prob, is_count)
            for start in range(0, values.shape[1], _SUMMARISED)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _summarise(self, values: Floats, ci_prob: float, is_count: bool) -> dict[str, Any]:
        options = _on_scales(values, is_count)
        centres = options.mean(axis=1)
        options -= centres[:, None]
        slopes, residuals = self._fit(options)
        left, whole = (np.einsum("sdr,sdr->sr", each, each) for each in (residuals, options))
        unexplained = left / (whole + 1e-10)
        best, result = unexplained.argmin(axis=0), np.arange(values.shape[1])
        fitted, slopes, residuals = (
            np.where(best, each[-1], each[0]) for each in (options - residuals, slopes, residuals)
        )
        limits = self._bent_limits(fitted, slopes, residuals, ci_prob)
        limits = _off_scale(limits + centres[best, result], best, is_count)
        lower, upper = np.where(np.ptp(values, axis=0) > 0, limits, values[0])
        # One weighting for all results keeps their sums, and their order in time.
        return {
            "mean": self._weights @ values,
            "lower": lower,
            "upper": upper,
            "unexplained": unexplained.min(axis=0) * (upper - lower > _NARROW),
        }

    def _bent_limits(
        self, fitted: Floats, slopes: Floats, residuals: Floats, ci_prob: float
    ) -> Floats:
        """Add the square of each centred fit to its regression, as a bend moves both limits."""
        variance = np.mean(fitted**2, axis=0) + 1e-20
        their_slopes, theirs = self._fit(fitted**2 / variance - 1)
        bend = np.sum(residuals * theirs, axis=0) / (np.sum(theirs**2, axis=0) + 1e-10)
        slopes, residuals = slopes - bend * their_slopes, residuals - bend * theirs
        limits = self._limits(slopes.T.copy(), residuals.T.copy(), ci_prob)
        return np.sort(limits + bend * (limits**2 / variance - 1), axis=0)

    def _limits(self, slopes: Floats, residuals: Floats, ci_prob: float) -> Floats:
        """Return the limits (2, results), with each result's residuals repeated over the draws."""
        columns, size = self._columns.T.astype(slopes.dtype), len(self.chosen)
        count = len(self._columns)
        low, high = np.round(np.multiply(tails(ci_prob), count - 1)).astype(np.intp)
        limits = np.empty((2, len(slopes)))
        for start in range(0, len(slopes), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            every = slopes[part] @ columns
            repeats = every[:, : count // size * size].reshape(len(every), -1, size, copy=False)
            repeats += residuals[part, None]
            for limit, rank in zip(limits, (low, high), strict=True):
                every.partition(rank)  # NumPy has SIMD for only one rank at a time
                limit[part] = every[:, rank]
        return limits

    @cached_property
    def _weights(self) -> Floats:
        """Positive weights under which the chosen draws have nearly the mean of all."""
        weights = np.maximum(self._columns.mean(axis=0) @ self._solve, 0)
        return weights / weights.sum()
