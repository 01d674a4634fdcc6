"""Small dense matrices, one in each lane."""

import numpy as np

from .._typing import Floats
from .compilation import routine, summing_routine
from .lanes import Lanes, Table, lanes, log, row_length, sqrt

# Flags of `product`. They are NumPy's integers, as numba would compile anew for each of Python's.
PLAIN, A_TRANSPOSED, B_TRANSPOSED, B_UPPER, ADD, LOWER_ONLY = np.array([0, 1, 2, 4, 8, 16], np.intp)


@routine
def fill(cells: Table, size: int, value: float) -> None:
    for i in range(size):
        cells[i] = value


@routine
def cholesky(a: Table, q: int) -> None:
    """Overwrite the lower triangle of `a` with its factor L, with 1 / L[i, i] on the diagonal."""
    for i in range(q):
        for j in range(i + 1):
            total = a[i, j]
            for k in range(j):
                total -= a[i, k] * a[j, k]
            a[i, j] = total * a[j, j] if j < i else 1.0 / sqrt(total)


@routine
def solve(factor: Table, x: Table, q: int) -> Lanes:
    """Overwrite x with (L L')^-1 x, and return x' (L L')^-1 x."""
    norm = 0.0
    for i in range(q):
        total = x[i]
        for k in range(i):
            total -= factor[i, k] * x[k]
        x[i] = total * factor[i, i]
        norm += x[i] * x[i]
    for i in range(q - 1, -1, -1):
        total = x[i]
        for k in range(i + 1, q):
            total -= factor[k, i] * x[k]
        x[i] = total * factor[i, i]
    return norm


@routine
def inverse_root(factor: Table, out: Table, q: int) -> Lanes:
    """Write the upper-triangular B = L^-T, so that B B' = (L L')^-1, and return log |B|."""
    determinant = 1.0
    for j in range(q):
        determinant *= factor[j, j]
        for i in range(q - 1, -1, -1):
            total = 1.0 if i == j else 0.0
            for k in range(i + 1, j + 1):
                total -= factor[k, i] * out[k, j]
            out[i, j] = total * factor[i, i]
    return log(determinant)


@routine
def product(a: Table, b: Table, out: Table, rows: int, columns: int, depth: int, form: int) -> None:
    """Write A B, of shape (rows, columns), where the sums run over `depth`.

    `form` holds flags. B_UPPER says that `b` is upper triangular before it is transposed.
    """
    a_down, a_across = (1, row_length(a)) if form & A_TRANSPOSED else (row_length(a), 1)
    b_down, b_across = (1, row_length(b)) if form & B_TRANSPOSED else (row_length(b), 1)
    # Two rows by two columns at a time, which halves the loads, and no sum waits for another.
    for i in range(0, rows, 2):
        h = min(i + 1, rows - 1)
        for j in range(0, i + 1 if form & LOWER_ONLY else columns, 2):
            m, start, end = min(j + 1, columns - 1), 0, depth
            if form & B_UPPER:
                start, end = (j, depth) if form & B_TRANSPOSED else (0, min(m + 1, depth))
            ij = im = hj = hm = lanes(0.0)
            if form & ADD:
                ij, im, hj, hm = out[i, j], out[i, m], out[h, j], out[h, m]
            for k in range(start, end):
                upper, lower = a[i * a_down + k * a_across], a[h * a_down + k * a_across]
                left, right = b[k * b_down + j * b_across], b[k * b_down + m * b_across]
                ij += upper * left
                im += upper * right
                hj += lower * left
                hm += lower * right
            out[i, j], out[i, m], out[h, j], out[h, m] = ij, im, hj, hm


@routine
def mirror(a: Table, q: int) -> None:
    """Copy the lower triangle to the upper."""
    for i in range(q):
        for j in range(i):
            a[j, i] = a[i, j]


@routine
def sandwich(b: Table, a: Table, out: Table, spare: Table, q: int, form: int) -> None:
    """Write B' A B, or B A B' if B_TRANSPOSED, for a symmetric A. `out` may be `a`."""
    product(a, b, spare, q, q, q, form)
    product(spare, b, out, q, q, q, form | A_TRANSPOSED | LOWER_ONLY)
    mirror(out, q)


@summing_routine
def multiply(matrix: Floats, vector: Floats, out: Floats, transpose: float) -> None:
    """Overwrite the start of `out` with a square matrix times the start of `vector`."""
    size = len(matrix)
    for i in range(size):
        out[i] = 0.0
    # Either way it goes along the rows, which is what vectorises.
    for i in range(size):
        total, weight = 0.0, vector[i]
        for j in range(size if transpose else 0):
            out[j] += matrix[i, j] * weight
        for j in range(0 if transpose else size):
            total += matrix[i, j] * vector[j]
        out[i] += total
