"""Changes of variables between the sampler and the parameters, with their derivatives.

They run at every gradient, so they are compiled.
"""

import math

import numpy as np

from .._typing import Floats, Ints
from .compilation import routine, short_entry_point

# Columns of the table of coordinates, and its kinds of prior.
LOWER, UPPER, CENTRE, SCALE, PRIOR, A, B, PARENT, COUNTS, SOFTPLUS = range(10)
ELSEWHERE, NORMAL, LOG_NORMAL, BETA = range(4)


@routine
def _multiply(matrix: Floats, vector: Floats, out: Floats, transpose: float) -> None:
    """Overwrite the start of `out` with a square matrix times the start of `vector`."""
    for i in range(len(matrix)):
        total = 0.0
        for j in range(len(matrix)):
            total += (matrix[j, i] if transpose else matrix[i, j]) * vector[j]
        out[i] = total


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
        if not table[i, COUNTS]:
            continue
        value, a, b, parent = out[0, i], table[i, A], table[i, B], int(table[i, PARENT])
        term, slope = math.log(abs(out[2, i])), 0.0
        if table[i, PRIOR] == NORMAL:
            b = out[0, parent] if parent >= 0 else b
            z = (value - a) / b
            term, slope = term - 0.5 * z * z - math.log(b), -z / b
            if parent >= 0:
                out[3, parent] += table[i, COUNTS] * (z * z - 1.0) / b
        elif table[i, PRIOR] == LOG_NORMAL:
            z = (math.log(value) - a) / b
            term, slope = term - 0.5 * z * z - math.log(value), -(z / b + 1.0) / value
        elif table[i, PRIOR] == BETA:
            below, above = value - table[i, LOWER], table[i, UPPER] - value
            term += (a - 1.0) * math.log(below) + (b - 1.0) * math.log(above)
            slope = (a - 1.0) / below - (b - 1.0) / above
        total += table[i, COUNTS] * term
        out[3, i] += table[i, COUNTS] * slope
    _multiply(unmix, out[0], out[1], 0.0)
    return total, out


@short_entry_point
def constrain_gradient(rows: Floats, unmix: Floats, bar: Floats) -> Floats:
    """Return the gradient by x of the log prior, plus `bar` times the second of the `rows`."""
    out = np.empty(rows.shape[1])
    _multiply(unmix, bar, out, 1.0)
    for i in range(len(out)):
        out[i] = ((out[i] if i < len(unmix) else bar[i]) + rows[3, i]) * rows[2, i] + rows[4, i]
    return out


@short_entry_point
def correlate(values: Floats, q: int, bar: Floats) -> Floats:
    """Turn the partial correlations that end `values` into correlations, in a copy.

    If `bar` is not empty, turn those derivatives by the result into ones by `values` instead.
    """
    start = len(values) - q * (q - 1) // 2
    out, root, left = np.empty(len(values)), np.empty((q, q)), np.empty((q, q))
    for i in range(len(values)):
        out[i] = bar[i] if len(bar) else values[i]
    pair = start
    for i in range(q):
        for j in range(i, q):
            # left[j, i] is the length of row j of the Cholesky factor from column i on.
            left[j, i] = math.sqrt(abs(left[j, i - 1] ** 2 - root[j, i - 1] ** 2)) if i else 1.0
            root[j, i] = left[j, i] * (values[pair] if j > i else 1.0)
            if j > i:
                if not len(bar):
                    out[pair] = 0.0
                    for k in range(i + 1):
                        out[pair] += root[i, k] * root[j, k]
                pair += 1
    if len(bar):
        for j in range(q):
            by_left = 0.0
            for i in range(j, -1, -1):
                by_root = 0.0
                for k in range(i, q):
                    if k != j:
                        by_root += bar[start - q + _pair(j, k, q)] * root[k, i]
                if i == j:
                    by_left = by_root
                    continue
                pair = start - q + _pair(i, j, q)
                partial, rest = values[pair], math.sqrt(1.0 - values[pair] ** 2)
                out[pair] = left[j, i] * (by_root - by_left * partial / rest)
                by_left = by_root * partial + by_left * rest
    return out


@short_entry_point
def rebase(values: Floats, basis: Floats, bar: Floats) -> Floats:
    """Turn the sds and correlations of b* that end `values` into those of b = basis b*, in a copy.

    If `bar` is not empty, turn those derivatives by the result into ones by `values` instead.
    With S the covariance of b* and A the basis, D = A S A' and dL/dS = A' (dL/dD) A.
    """
    q = len(basis)
    sd = len(values) - q * (q + 1) // 2
    out = np.empty(len(values))
    for i in range(len(values)):
        out[i] = bar[i] if len(bar) else values[i]
    old, new, by_old, by_new = (
        np.empty((q, q)),
        np.empty((q, q)),
        np.empty((q, q)),
        np.empty((q, q)),
    )
    for i in range(q):
        for j in range(q):
            correlation = values[sd + _pair(i, j, q)] if i != j else 1.0
            old[i, j] = values[sd + i] * values[sd + j] * correlation
    _congruent(basis, old, new, 0.0)
    for i in range(q):
        size = math.sqrt(new[i, i])
        by_new[i, i] = out[sd + i] / (2.0 * size)
        for j in range(q):
            if j != i:
                scale = 1.0 / (size * math.sqrt(new[j, j]))
                if len(bar):
                    by_new[i, j] = 0.5 * bar[sd + _pair(i, j, q)] * scale
                    by_new[i, i] -= by_new[i, j] * new[i, j] / new[i, i]
                else:
                    out[sd + _pair(i, j, q)] = new[i, j] * scale
        out[sd + i] = 0.0 if len(bar) else size
    if len(bar):
        _congruent(basis, by_new, by_old, 1.0)
        for i in range(q):
            for j in range(q):
                out[sd + i] += 2.0 * by_old[i, j] * old[i, j] / values[sd + i]
                if j != i:
                    out[sd + _pair(i, j, q)] = 2.0 * by_old[i, j] * values[sd + i] * values[sd + j]
    return out


@routine
def _pair(i: int, j: int, q: int) -> int:
    """Return the position of a correlation among q sds and the upper triangle that follows."""
    low, high = min(i, j), max(i, j)
    return q + low * (2 * q - low - 3) // 2 + high - 1


@routine
def _congruent(a: Floats, s: Floats, out: Floats, transpose: float) -> None:
    """Write A S A', or A' S A if `transpose`, for a symmetric S."""
    half = np.empty(s.shape)
    for i in range(len(s)):
        _multiply(a, s[i], half[i], transpose)
    for i in range(len(s)):
        for j in range(len(s)):
            out[i, j] = 0.0
            for k in range(len(s)):
                out[i, j] += (a[k, i] if transpose else a[i, k]) * half[k, j]


@short_entry_point
def unwhiten(
    z: Floats, origin: Floats, matrix: Floats, smoothed: Ints, evidence: Floats, bar: Floats
) -> tuple[float, Floats]:
    """Map nearly standard normal z to x, and return the log Jacobian too.

    Each row of `smoothed` is a coefficient and its log smoothing scale, and the same row of
    `evidence` is the data's precision and precision times estimate for it. Such a coefficient
    is standardised given the scale, which removes the funnel between the two.

    If `bar` is not empty, return the gradient by z of the log Jacobian plus bar'x instead of x.
    """
    size, log_jacobian = len(origin), 0.0
    inner, out = np.empty(size), np.empty(len(z))
    for i in range(size):
        inner[i] = z[i]
    for i in range(size, len(z)):
        out[i] = bar[i] if len(bar) else z[i]
    if len(bar):
        _multiply(matrix, bar, out, 1.0)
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
        _multiply(matrix, inner, out, 0.0)
        for i in range(size):
            out[i] += origin[i]
    return log_jacobian, out
