"""From parameters and data columns to a block's rows, and derivatives back.

Each slot of a row is a sum of terms, a coefficient times a column of data.
"""

from .._model.slots import LOADING, OFFSET, WEIGHT
from .._simd.compilation import routine
from .._simd.lanes import Table, exp, lanes, part, where
from .._typing import Ints
from .layout import COLUMNS, END, HIGH, LOW, POOLED, STATIC, TABLE, VARYING


@routine
def expand(
    rows: Table,
    q: int,
    first: Ints,
    groups: Ints,
    terms: Ints,
    coefficients: Table,
    data: Table,
    extent: Ints,
    pooled: Table,
) -> None:
    """Fill `rows`. Group g takes those from first[g] to first[g + 1].

    Only its first row has the loadings of 0 outside LOW to HIGH.

    `extent` holds the start and the row count of each of the block's tables in `data`. The
    last table has one row: the columns that are constant within a subject. `pooled`, shape
    (groups, rows), takes what each row of a pooled group adds to the one that stands for them.
    """
    static = part(data, extent[-1, 0], 1)
    for g in range(len(groups)):
        top, count = first[g], first[g + 1] - first[g]
        if count == 0:
            continue
        for slot in range(LOADING + q):
            rows[top, slot] = 0.0
        for t in range(groups[g, STATIC], groups[g, VARYING]):
            rows[top, terms[t, 0]] += coefficients[t] * static[terms[t, 1]]
        for j in range(top + 1, top + count):
            for slot in range(LOADING):
                rows[j, slot] = rows[top, slot]
            for slot in range(LOADING + groups[g, LOW], LOADING + groups[g, HIGH]):
                rows[j, slot] = rows[top, slot]
        columns = part(data, extent[groups[g, TABLE], 0], groups[g, COLUMNS])
        if groups[g, POOLED]:
            largest = lanes(-1e300)  # taken out of each row, lest exp overflow
            weight_column = 0
            for j in range(extent[groups[g, TABLE], 1]):
                u = weight = lanes(0.0)
                for t in range(groups[g, VARYING], groups[g, END]):
                    if terms[t, 0] == WEIGHT:
                        weight_column = terms[t, 1]
                        weight = columns[j, weight_column]
                    else:
                        u += coefficients[t] * columns[j, terms[t, 1]]
                pooled[g, j] = u
                largest = max(largest, where(weight, u, -1e300))
            largest = where(largest > -1e300, largest, 0.0)
            for j in range(extent[groups[g, TABLE], 1]):
                pooled[g, j] = columns[j, weight_column] * exp(min(pooled[g, j] - largest, 0.0))
                rows[top, WEIGHT] += pooled[g, j]
            rows[top, OFFSET] += largest
            continue
        for t in range(groups[g, VARYING], groups[g, END]):
            slot, column, coefficient = terms[t, 0], terms[t, 1], coefficients[t]
            for j in range(count):
                rows[top + j, slot] += coefficient * columns[j, column]


@routine
def clear(rows_bar: Table, first: Ints, groups: Ints) -> None:
    """Zero the slots that `contract` reads."""
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1]):
            for slot in range(LOADING):
                rows_bar[j, slot] = 0.0
            for slot in range(LOADING + groups[g, LOW], LOADING + groups[g, HIGH]):
                rows_bar[j, slot] = 0.0


@routine
def contract(
    rows_bar: Table,
    first: Ints,
    groups: Ints,
    terms: Ints,
    coefficients_bar: Table,
    data: Table,
    extent: Ints,
    pooled: Table,
    rows: Table,
) -> None:
    """Write the derivative by each term's coefficient: the adjoint of `expand`.

    Term t adds its coefficient k_t times a column x_t to one slot of each row j, so

        dL/dk_t = sum_j rows_bar[j, slot] x_jt

    A static column comes out of the sum, so `rows_bar` is summed, in place, into each top row.

    A pooled row depends on its varying terms only through WEIGHT exp(OFFSET), which is
    exp(OFFSET) sum_j pooled_j. As pooled_j is proportional to exp(k_t x_jt), those terms have

        dL/dk_t = dL/dOFFSET sum_j pooled_j x_jt / WEIGHT
    """
    static = part(data, extent[-1, 0], 1)
    for g in range(len(groups)):
        top, count = first[g], first[g + 1] - first[g]
        if count == 0:
            for t in range(groups[g, STATIC], groups[g, END]):
                coefficients_bar[t] = 0.0
            continue
        columns = part(data, extent[groups[g, TABLE], 0], groups[g, COLUMNS])
        scale = lanes(1.0)
        if groups[g, POOLED]:
            scale = rows_bar[top, OFFSET] / (rows[top, WEIGHT] + 1e-300)
        for t in range(groups[g, VARYING], groups[g, END]):
            slot, column, total = terms[t, 0], terms[t, 1], 0.0
            if groups[g, POOLED]:
                for j in range(extent[groups[g, TABLE], 1]):
                    total += pooled[g, j] * columns[j, column]
            else:
                for j in range(count):
                    total += rows_bar[top + j, slot] * columns[j, column]
            coefficients_bar[t] = scale * total
        for j in range(top + 1, top + count):
            for slot in range(LOADING):
                rows_bar[top, slot] += rows_bar[j, slot]
            for slot in range(LOADING + groups[g, LOW], LOADING + groups[g, HIGH]):
                rows_bar[top, slot] += rows_bar[j, slot]
        for t in range(groups[g, STATIC], groups[g, VARYING]):
            coefficients_bar[t] = rows_bar[top, terms[t, 0]] * static[terms[t, 1]]
