"""Coordinates in which the posterior is nearly standard normal, so that NUTS has it easy."""

import numpy as np

from .._typing import Floats, Ints
from .mode import LogDensity, Mode
from .transforms import unwhiten

_NO_GRADIENT = np.empty(0)


class Whitening:
    """The map from nearly standard normal z to x. Any further z pass through unchanged.

    `smoothed` holds the coordinates that each smoothing scale shrinks. `transforms.unwhiten` says
    what the attributes mean.
    """

    def __init__(self, mode: Mode, smoothed: dict[int, Ints]) -> None:
        size, covariance = len(mode.x), mode.covariance
        shrunk = np.concatenate([np.empty(0, np.intp), *smoothed.values()])
        rest = np.setdiff1d(mode.free, shrunk)
        self.origin, self.matrix = mode.x.copy(), np.zeros((size, size))
        # The rest are regressed on the shrunk coefficients, and so follow them as the scale moves.
        slopes = np.linalg.solve(
            covariance[np.ix_(shrunk, shrunk)], covariance[np.ix_(shrunk, rest)]
        ).T
        residual = covariance[np.ix_(rest, rest)] - slopes @ covariance[np.ix_(shrunk, rest)]
        variances, axes = np.linalg.eigh(residual)
        self.matrix[np.ix_(rest, rest)] = axes * np.sqrt(np.abs(variances)) @ axes.T
        pairs, evidence = [], []
        for parent, children in smoothed.items():
            each = mode.smoothing[parent]
            # `unwhiten` takes the scale to be exp(x), so the coefficients are measured to match.
            unit = np.exp(each.origin)
            self.origin[parent], self.matrix[parent, parent] = each.mean, each.sd
            self.matrix[np.ix_(children, children)] = each.axes * unit
            pairs += [(child, parent) for child in children]
            evidence += list(zip(each.precision * unit**2, each.score * unit, strict=True))
        self.matrix[np.ix_(rest, shrunk)] = slopes @ self.matrix[np.ix_(shrunk, shrunk)]
        self.origin[rest] -= slopes @ mode.x[shrunk]
        self.origin[shrunk] = 0
        self.pairs = np.array(pairs, np.intp).reshape(-1, 2)
        self.evidence = np.array(evidence, float).reshape(-1, 2)

    def transform(self, z: Floats) -> tuple[float, Floats]:
        """Return the log Jacobian, and x."""
        return unwhiten(z, self.origin, self.matrix, self.pairs, self.evidence, _NO_GRADIENT)

    def x(self, z: Floats) -> Floats:
        return self.transform(z)[1]

    def wrap(self, density: LogDensity) -> LogDensity:
        """Restate a log density of x as one of z."""
        fixed = self.origin, self.matrix, self.pairs, self.evidence

        def whitened(z: Floats) -> tuple[float, Floats]:
            log_jacobian, x = unwhiten(z, *fixed, _NO_GRADIENT)
            value, gradient = density(x)
            return value + log_jacobian, unwhiten(z, *fixed, gradient)[1]

        return whitened
