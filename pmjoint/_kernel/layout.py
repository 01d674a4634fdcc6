"""How rows and work space are laid out for the kernel."""

from typing import NamedTuple

import numpy as np

from .._model.slots import LOADING
from .._simd.compilation import routine
from .._simd.lanes import Table, part

# Columns of the table of groups. A group is the rows of one marker or one cause. Its terms from
# STATIC to VARYING are constant within a subject, and those from VARYING to END are not.
# Exposure rows whose loadings are all static are POOLED: they add up to one row.
KIND, TABLE, COLUMNS, LOW, HIGH, STATIC, VARYING, END = range(8)
# The rows of a ROBUST family can give the integrand several modes.
DENSITY, GUIDE, NORMALISER, POOLED, ROBUST = range(8, 13)  # three addresses, and two flags
# A curve's group is followed by one for each of its INPUTS. Its program has LENGTH operations, in
# threes from the column PROGRAM on, and pairs of constants from CONSTANTS on in their own table.
LENGTH, INPUTS, IS_EXPOSURE, CONSTANTS, PROGRAM = range(13, 18)
STEEP = 1e4  # expected events at one time node, which no plausible b comes near

# What a call computes beside the log integral, as bit flags.
GRADIENT, POINTS_GRADIENT, MEAN, DRAW, SHARES, NODES, POSTERIOR = 1, 2, 4, 8, 16, 32, 64
REWEIGH = 128  # nothing new: the gradient from what a call for it kept, under other weights

# None where no row is curved or robust. numba then drops the code for those, which is half of it.
type General = int | None
GENERAL = np.intp(1)


class Work(NamedTuple):
    """One block's intermediate values. b = mode + basis z, and rows are indexed by j."""

    rows: Table  # (rows, slots)
    rows_bar: Table  # derivatives of the log integral by `rows`
    u: Table  # (rows, 3): the predictor, g' and -g'' at the mode
    s: Table  # (rows, q): loadings on z
    spare_rows: Table  # (rows, q)
    at_node: Table  # (rows, 3): g' and the derivatives by FIRST and SECOND at one node
    expected: Table  # (rows, 3 + q): the means of those, and of g' z
    precision: Table  # (q, q): P
    shift: Table  # (q,): h
    mode: Table  # (q,)
    basis: Table  # (q, q)
    linear: Table  # (q,): the Gaussian part's gradient in z
    quadratic: Table  # (q, q): the Gaussian part's precision in z
    moments: Table  # (q + 1, q): the mean of z z', and then of z
    scratch: Table  # (3 q + 4, q)
    spare: Table  # (2 q + 3, q), for curves
    constants: Table  # (operations, 2), of all curves
    registers: Table  # (operations, 4)
    operations: int


@routine
def carve(memory: Table, rows: int, q: int, operations: int) -> tuple[Work, Table]:
    """Divide the first `work_size` cells of `memory`, and return the rest too."""
    slots = LOADING + q
    by_row = part(memory, 2 * rows * slots, 1)
    square = part(by_row, rows * (9 + 3 * q), 1)
    vector = part(square, (7 * q + 5) * q, 1)
    spare = part(vector, 3 * q, q)
    constants = part(spare, (2 * q + 3) * q, 2)
    work = Work(
        part(memory, 0, slots),
        part(memory, rows * slots, slots),
        part(by_row, 0, 3),
        part(by_row, 3 * rows, q),
        part(by_row, (9 + 2 * q) * rows, q),
        part(by_row, (3 + q) * rows, 3),
        part(by_row, (6 + q) * rows, 3 + q),
        part(square, 0, q),
        part(vector, 0, 1),
        part(vector, q, 1),
        part(square, q * q, q),
        part(vector, 2 * q, 1),
        part(square, 2 * q * q, q),
        part(square, 3 * q * q, q),
        part(square, (4 * q + 1) * q, q),
        spare,
        constants,
        part(constants, 2 * operations, 4),
        operations,
    )
    return work, part(constants, 6 * operations, 1)


def work_size(rows: int, q: int, operations: int) -> int:
    return rows * (2 * LOADING + 9 + 5 * q) + (9 * q + 11) * q + 6 * operations
