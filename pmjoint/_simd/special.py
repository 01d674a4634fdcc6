"""Special functions on lanes, for the families' densities."""

import math

from .compilation import routine
from .lanes import Lanes, erfc, exp, log, where

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@routine
def logistic(u: Lanes) -> tuple[Lanes, Lanes]:
    """Return 1 / (1 + exp(-u)) and log(1 + exp(u))."""
    small = exp(-abs(u))
    return where(u > 0.0, 1.0, small) / (1.0 + small), max(u, 0.0) + log(1.0 + small)


@routine
def log_gamma(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return log Gamma(x) and its first two derivatives, by Stirling's series at x + 8."""
    product, first, second = x, 1.0, 0.0  # x (x + 1) ... (x + 7), and its derivatives
    for i in range(1, 8):
        second = second * (x + i) + 2.0 * first
        first = first * (x + i) + product
        product *= x + i
    first /= product
    second = first * first - second / product
    z = x + 8.0
    r, log_z = 1.0 / z, log(z)
    s = r * r
    series = r * (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s * (1 / 1680 - s / 1188))))
    return (
        (z - 0.5) * log_z - z + LOG_ROOT_TWO_PI + series - log(product),
        log_z - 0.5 * r - s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s / 240))) - first,
        r + 0.5 * s + r * s * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s / 30))) + second,
    )


@routine
def log_cdf(z: Lanes) -> tuple[Lanes, Lanes]:
    """Return the log of the standard normal distribution function, and its derivative."""
    log_density = -0.5 * z * z - LOG_ROOT_TWO_PI
    far, s = z < -30.0, 1.0 / max(z * z, 900.0)
    tail = -z / (1.0 - s * (1.0 - s * (3.0 - s * (15.0 - s * 105.0))))
    value = where(far, log_density - log(abs(tail)), log(0.5 * erfc(-z / math.sqrt(2.0))))
    return value, where(far, tail, exp(log_density - value))
