"""Small dense matrices, one in each lane."""

from .._typing import Floats
from .compilation import routine
from .lanes import Lanes, Table, log, sqrt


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
def sandwich(b: Table, a: Table, out: Table, spare: Table, q: int, transpose: float) -> None:
    """Write B A B', or B' A B if `transpose`, for a symmetric A. `out` may be `a`.

    The flag is a float because numba would compile this once for True and once for False.
    """
    down, across = (1, q) if transpose else (q, 1)
    # Two sums at a time, since each addition must wait for the one before.
    for i in range(q):
        for j in range(0, q, 2):
            one, two, other = 0.0, 0.0, min(j + 1, q - 1)
            for k in range(q):
                one += b[i * down + k * across] * a[j, k]
                two += b[i * down + k * across] * a[other, k]
            spare[i, j], spare[i, other] = one, two
    for i in range(q):
        for j in range(0, i + 1, 2):
            one, two, other = 0.0, 0.0, min(j + 1, i)
            for k in range(q):
                one += spare[i, k] * b[j * down + k * across]
                two += spare[i, k] * b[other * down + k * across]
            out[i, j] = out[j, i] = one
            out[i, other] = out[other, i] = two


@routine
def multiply(matrix: Floats, vector: Floats, out: Floats, transpose: float) -> None:
    """Overwrite the start of `out` with a square matrix times the start of `vector`."""
    for i in range(len(matrix)):
        total = 0.0
        for j in range(len(matrix)):
            total += (matrix[j, i] if transpose else matrix[i, j]) * vector[j]
        out[i] = total
