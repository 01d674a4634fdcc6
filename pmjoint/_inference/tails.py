"""Looks for the long tails and funnels that long steps would miss, or stick in.

The limits told apart some thirty trial models, in which short steps gave the reference.
"""

import numpy as np

from .._threads import spread
from .._typing import Floats
from .mode import LogDensity

_POINTS, _MOST_GAP = 16, 2.5  # the mean gap from a normal's gradient, along the worst axis
_NEAR, _LEAST_NEAR_FALL = 4.0, 4.8  # sds along an axis, where a normal falls by 8
_FAR, _LEAST_FAR_FALL = 6.0, 7.3  # sds in the worst direction, where a normal falls by 18
_STARTS, _STEPS = 4, 12  # of the search for that direction


def has_long_tail(density: LogDensity, size: int, axes: int, cores: int = 1) -> bool:
    """Say if the log density of z is too far from a standard normal's, in its first `axes`."""

    def evaluate(z: Floats) -> tuple[float, Floats]:
        with np.errstate(all="ignore"):
            value, gradient = density(z)
        return value, gradient * (np.arange(size) < axes)

    ordinary = np.random.default_rng(0).standard_normal((_POINTS, size))
    gaps = np.array([each for _, each in spread(evaluate, ordinary, cores)]) + ordinary
    if not np.abs(gaps[:, :axes]).mean(axis=0).max() < _MOST_GAP:
        return True
    peak = evaluate(np.zeros(size))[0]
    near = _NEAR * np.r_[np.eye(axes, size), -np.eye(axes, size)]
    falls = peak - np.array([value for value, _ in spread(evaluate, near, cores)])
    if (falls < _LEAST_NEAR_FALL).any():
        return True
    starts = near[np.argsort(falls)[:_STARTS]] * _FAR / _NEAR
    heights = spread(lambda start: _highest_on_sphere(evaluate, start), starts, cores)
    return any(peak - height < _LEAST_FAR_FALL for height in heights)


def _highest_on_sphere(density: LogDensity, z: Floats) -> float:
    """Climb without moving further out, since a tail may curve away from every axis."""
    (value, gradient), radius, length = density(z), np.linalg.norm(z), 1.0
    for _ in range(_STEPS):
        if not np.isfinite(gradient).all():
            break
        new = z + length * (gradient - z * (gradient @ z) / radius**2)
        new *= radius / np.linalg.norm(new)
        if (found := density(new))[0] > value:
            z, (value, gradient) = new, found
        else:
            length /= 2
    return value
