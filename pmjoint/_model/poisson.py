"""Fits a baseline to a life table in milliseconds, under the baseline's own prior.

This is the penalised Poisson regression of Eilers and Marx (1996). A bin's events are Poisson with
the mean exposure * exp(B theta). The evidence integrates theta out by Laplace's method, at the
most probable smoothing scale.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from .._terms.baselines import Baseline
from .._terms.parameters import WIDE, Coordinate
from .._typing import Floats
from .life_table import LifeTable
from .priors import mixing

_SCALES = (0.01, 10.0)  # between which the smoothing scale is sought
_CLOSE = 1e-3  # in the log density, to its maximum
_MOST_STEPS = 50


class PoissonFit(NamedTuple):
    baseline: Baseline
    expected: Floats  # (strata, bins): events
    log_evidence: float
    scale: float  # of the smoothing; the largest among the strata


def fit_baseline(
    baseline: Baseline, table: LifeTable, with_associations: bool = False
) -> PoissonFit:
    """Fit each stratum on its own. `with_associations`, those may move within their errors."""
    basis = baseline.basis(table.middles)
    expected, log_evidence, scale = np.zeros_like(table.events), 0.0, 0.0
    for s in np.flatnonzero(table.events.any(axis=1) & table.exposure.any(axis=1)):
        others = table.association_errors[s, :, : None if with_associations else 0]
        regression = _Regression(baseline, basis, others, table.events[s], table.exposure[s])
        best = minimize_scalar(regression.cost, bounds=np.log(_SCALES), options={"xatol": 0.05})
        log_evidence -= regression.cost(best.x)
        expected[s] = regression.expected(regression.theta)
        scale = max(scale, float(np.exp(best.x)))
    return PoissonFit(baseline, expected, log_evidence, scale)


class _Regression:
    """One stratum. Each search for the mode of theta starts from the last one's.

    The coefficients of the `others`, shape (bins, any), have standard normal priors.
    """

    def __init__(
        self, baseline: Baseline, basis: Floats, others: Floats, events: Floats, exposure: Floats
    ) -> None:
        # At this scale of the exposure, theta = 0 is the crude rate, where every prior is centred.
        self._exposure = exposure * events.sum() / exposure.sum()
        self._basis, self._events = np.c_[basis, others], events
        self.theta = np.zeros(self._basis.shape[1])
        index = np.arange(basis.shape[1] + 1)
        level = Coordinate("Normal", 0.0, 2 * WIDE, combination=baseline.level(index))
        *priors, self._scale_prior = level, *baseline.shape_priors(index)
        priors += [Coordinate("Normal", 0.0, 1.0)] * others.shape[1]
        self._mixing = mixing(priors)
        self._log_jacobian = np.linalg.slogdet(self._mixing)[1]
        self._sds = np.array([prior.b for prior in priors])
        self._is_smoothed = np.array([prior.smoothed_by >= 0 for prior in priors])

    def expected(self, theta: Floats) -> Floats:
        return self._exposure * np.exp(np.minimum(self._basis @ theta, 100))

    def cost(self, log_scale: float) -> float:
        """Return minus the log of the evidence times the prior, at this smoothing scale."""
        sds = np.where(self._is_smoothed, np.exp(log_scale), self._sds)
        height, curvature = self._climb(self._mixing.T / sds**2 @ self._mixing)
        volume = self._log_jacobian - np.log(sds).sum() - np.linalg.slogdet(curvature)[1] / 2
        return -float(height + volume + self._scale_prior.log_kernel(np.exp(log_scale)))

    def _climb(self, precision: Floats) -> tuple[float, Floats]:
        """Move theta to its mode by Newton's method. Return the log density and curvature there."""
        basis, sums = self._basis, self._events @ self._basis

        def height(theta: Floats) -> float:
            return sums @ theta - self.expected(theta).sum() - theta @ precision @ theta / 2

        for _ in range(_MOST_STEPS):
            expected, here = self.expected(self.theta), height(self.theta)
            gradient = sums - expected @ basis - precision @ self.theta
            curvature = basis.T * expected @ basis + precision
            step = np.linalg.solve(curvature, gradient)
            if gradient @ step < _CLOSE:
                break
            while height(self.theta + step) < here:
                step /= 2
            self.theta = self.theta + step
        return here, curvature
