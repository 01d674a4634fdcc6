"""A linear map, learned from earlier draws, under which later ones mix faster.

The whitening comes from the curvature at the mode. In a funnel or a long tail, most of the
posterior lies elsewhere, and has other scales and correlations.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .._threads import spread
from .._typing import Floats
from .diagnostics import thinned
from .mode import LogDensity

_POINTS = 500
_LEAST_POINTS = 4  # for each dimension


def _power(matrix: Floats, exponent: float) -> Floats:
    sizes, axes = np.linalg.eigh(matrix)
    return axes * sizes**exponent @ axes.T


@dataclass(frozen=True, eq=False)
class Rescaling:
    """z = centre + matrix u, where the matrix is symmetric."""

    centre: Floats
    matrix: Floats

    @classmethod
    def learn(cls, density: LogDensity, draws: Floats, cores: int) -> Self | None:
        """Give u and its gradient one covariance, as in a standard normal, if the draws suffice.

        `draws` of z have shape (chains, draws, size).
        """
        z = np.ascontiguousarray(thinned(draws, _POINTS))
        count, size = z.shape
        if count < _LEAST_POINTS * size:
            return None
        gradients = np.array([gradient for _, gradient in spread(density, z, cores)])
        if not np.isfinite(gradients).all():
            return None
        # Directions that the draws hardly explored stay as they are.
        of_z, of_gradient = (
            np.cov(each.T) + np.eye(size) * size / count for each in (z, gradients)
        )
        root, inverse = _power(of_gradient, 0.5), _power(of_gradient, -0.5)
        return cls(z.mean(axis=0), _power(inverse @ _power(root @ of_z @ root, 0.5) @ inverse, 0.5))

    def z(self, u: Floats) -> Floats:
        return self.centre + u @ self.matrix

    def wrap(self, density: LogDensity) -> LogDensity:
        """Restate a log density of z as one of u, with the same values."""

        def rescaled(u: Floats) -> tuple[float, Floats]:
            value, gradient = density(self.z(u))
            return value, gradient @ self.matrix

        return rescaled
