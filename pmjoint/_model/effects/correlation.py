"""From partial correlations to the sds and correlations of b, with derivatives. It is compiled."""

import math

import numpy as np

from ..._simd.compilation import routine, short_entry_point
from ..._simd.matrices import multiply
from ..._typing import Floats


@short_entry_point
def correlate(values: Floats, q: int, bar: Floats) -> Floats:
    """Turn the partial correlations that end `values` into correlations, in a copy.

    If `bar` is not empty, turn those derivatives by the result into ones by `values` instead.

    The correlations are R = C C', where C is `root`. With l for `left`, p_ij for the partial
    correlation of i < j, and rest = sqrt(1 - p_ij^2), row j of C uses up a length of 1:

        l_j0 = 1,    C_ji = p_ij l_ji,    l_j(i+1) = rest l_ji,    C_jj = l_jj

    The gradient goes back along each row, from dL/dl_jj = dL/dC_jj:

        by_root = dL/dC_ji = sum over k != j of dL/dR_jk C_ki
        dL/dp_ij = l_ji (dL/dC_ji - dL/dl_j(i+1) p_ij / rest)
        by_left = dL/dl_ji = dL/dC_ji p_ij + dL/dl_j(i+1) rest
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
    old, new, spare = np.empty((q, q)), np.empty((q, q)), np.empty((q, q))
    by_old, by_new = np.empty((q, q)), np.empty((q, q))
    for i in range(q):
        for j in range(q):
            correlation = values[sd + _pair(i, j, q)] if i != j else 1.0
            old[i, j] = values[sd + i] * values[sd + j] * correlation
    _congruent(basis, old, new, spare, 0.0)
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
        _congruent(basis, by_new, by_old, spare, 1.0)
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
def _congruent(a: Floats, s: Floats, out: Floats, half: Floats, transpose: float) -> None:
    """Write A S A', or A' S A if `transpose`, for a symmetric S."""
    for i in range(len(s)):
        multiply(a, s[i], half[i], transpose)
    for i in range(len(s)):
        for j in range(len(s)):
            out[i, j] = 0.0
            for k in range(len(s)):
                out[i, j] += (a[k, i] if transpose else a[i, k]) * half[k, j]
