"""Changes of variables between the sampler and the parameters, with their derivatives.

They run at every gradient, so they are compiled.
"""

import math

import numpy as np

from .._simd.compilation import short_entry_point
from .._simd.matrices import multiply
from .._typing import Floats, Ints

# Columns of the table of coordinates, and its kinds of prior.
LOWER, UPPER, CENTRE, SCALE, PRIOR, A, B, PARENT, COUNTS, SOFTPLUS, SLAB = range(11)
ELSEWHERE, NORMAL, LOG_NORMAL, BETA, FIXED, HALF_CAUCHY = range(6)


@short_entry_point
def constrain(x: Floats, table: Floats, unmix: Floats) -> tuple[float, Floats]:
    """Map x into each coordinate's bounds, and return the log prior of x and five rows.

    The rows are the coordinates; the same with `unmix` applied to the first of them; their
    derivatives by x; the log prior's derivatives by them; and the log Jacobian's by x.
    A coordinate's prior and Jacobian are multiplied by its COUNTS.
    """
    out, total = np.empty((5, len(x))), 0.0
    for i in range(len(x)):
        lower, upper, scale = table[i, LOWER], table[i, UPPER], table[i, SCALE]
        if lower > -np.inf and upper < np.inf:
            share = 1.0 / (1.0 + math.exp(-x[i] - table[i, CENTRE]))
            value, slope = lower + (upper - lower) * share, (upper - lower) * share * (1 - share)
            bend = 1.0 - 2.0 * share
        elif table[i, SOFTPLUS]:
            share = 1.0 / (1.0 + math.exp(-x[i]))
            value = lower + scale * (max(x[i], 0.0) + math.log1p(math.exp(-abs(x[i]))))
            slope, bend = scale * share, 1.0 - share
        elif lower > -np.inf or upper < np.inf:
            slope, bend = scale * math.exp(x[i]) * (1.0 if lower > -np.inf else -1.0), 1.0
            value = slope + (lower if lower > -np.inf else upper)
        else:
            value, slope, bend = table[i, CENTRE] + scale * x[i], scale, 0.0
        out[0, i], out[1, i], out[2, i], out[3, i] = value, value, slope, 0.0
        out[4, i] = bend * table[i, COUNTS]
    for i in range(len(x)):
        if table[i, PRIOR] == FIXED:
            # Its x is a standard normal that nothing reads, so no later step needs to know.
            total, out[4, i] = total - 0.5 * x[i] * x[i], -x[i]
            continue
        if not table[i, COUNTS]:
            continue
        value, a, b, parent = out[0, i], table[i, A], table[i, B], int(table[i, PARENT])
        term, slope = math.log(abs(out[2, i])), 0.0
        b, share = out[0, parent] if parent >= 0 else b, 1.0
        if table[i, SLAB]:
            share = 1.0 / (1.0 + (b / table[i, SLAB]) ** 2)  # d log(sigma) / d log(parent)
            b *= math.sqrt(share)
        if table[i, PRIOR] == HALF_CAUCHY:
            total_square = b * b + value * value
            term, slope = term + math.log(b / total_square), -2.0 * value / total_square
            if parent >= 0:
                out[3, parent] += table[i, COUNTS] * (1.0 / b - 2.0 * b / total_square)
        elif table[i, PRIOR] == NORMAL:
            z = (value - a) / b
            term, slope = term - 0.5 * z * z - math.log(b), -z / b
            if parent >= 0:
                out[3, parent] += table[i, COUNTS] * (z * z - 1.0) * share / out[0, parent]
        elif table[i, PRIOR] == LOG_NORMAL:
            z = (math.log(value) - a) / b
            term, slope = term - 0.5 * z * z - math.log(value), -(z / b + 1.0) / value
        elif table[i, PRIOR] == BETA:
            below, above = value - table[i, LOWER], table[i, UPPER] - value
            term += (a - 1.0) * math.log(below) + (b - 1.0) * math.log(above)
            slope = (a - 1.0) / below - (b - 1.0) / above
        total += table[i, COUNTS] * term
        out[3, i] += table[i, COUNTS] * slope
    multiply(unmix, out[0], out[1], 0.0)
    return total, out


@short_entry_point
def constrain_gradient(rows: Floats, unmix: Floats, bar: Floats) -> Floats:
    """Return the gradient by x of the log prior, plus `bar` times the second of the `rows`."""
    out = np.empty(rows.shape[1])
    multiply(unmix, bar, out, 1.0)
    for i in range(len(out)):
        out[i] = ((out[i] if i < len(unmix) else bar[i]) + rows[3, i]) * rows[2, i] + rows[4, i]
    return out


@short_entry_point
def unwhiten(
    z: Floats, origin: Floats, matrix: Floats, smoothed: Ints, evidence: Floats, bar: Floats
) -> tuple[float, Floats]:
    """Map nearly standard normal z to x, and return the log Jacobian too.

    Each row of `smoothed` is a coefficient and its log smoothing scale, and the same row of
    `evidence` is the data's precision and precision times estimate for it. Such a coefficient
    is standardised given the scale, which removes the funnel between the two.

    If `bar` is not empty, return the gradient by z of the log Jacobian plus bar'x instead of x.

    Here x = origin + matrix y, and y = z but for the smoothed coefficients. One with evidence
    (d, e) and log scale s = origin[parent] + matrix[parent, parent] z[parent] has

        prior = exp(-2 s),    sd^2 = 1 / (d + prior),    y = e sd^2 + z sd

    and adds log sd to the log Jacobian, which omits the constant log |matrix|. With L for the
    log Jacobian plus bar'x, dL/dy = matrix' bar, and

        dL/dz = sd dL/dy
        by_log_sd = 1 + (2 e sd^2 + z sd) dL/dy

    Since d(log sd)/ds = prior sd^2, z[parent] gains by_log_sd prior sd^2 matrix[parent, parent].
    """
    size, log_jacobian = len(origin), 0.0
    inner, out = np.empty(size), np.empty(len(z))
    for i in range(size):
        inner[i] = z[i]
    for i in range(size, len(z)):
        out[i] = bar[i] if len(bar) else z[i]
    if len(bar):
        multiply(matrix, bar, out, 1.0)
    for k in range(len(smoothed)):
        i, parent = smoothed[k, 0], smoothed[k, 1]
        prior = math.exp(-2.0 * (origin[parent] + matrix[parent, parent] * z[parent]))
        variance = 1.0 / (evidence[k, 0] + prior)
        sd = math.sqrt(variance)
        inner[i] = evidence[k, 1] * variance + z[i] * sd
        log_jacobian += math.log(sd)
        if len(bar):
            by_log_sd = 1.0 + out[i] * (2.0 * evidence[k, 1] * variance + z[i] * sd)
            out[parent] += by_log_sd * prior * variance * matrix[parent, parent]
            out[i] *= sd
    if not len(bar):
        multiply(matrix, inner, out, 0.0)
        for i in range(size):
            out[i] += origin[i]
    return log_jacobian, out
