"""Derivatives of the computed log integral by the rows, h and P.

With the nodes held still, they are means under the rule. Adaptive nodes also move with the mode
and the curvature, and those terms are included. They vanish for an exact rule, but keep value
and gradient in step for a coarse one, and for the single node of the sampled formulation. Only
the turning of the axes in `rotate` is not differentiated.
"""

from .._model.slots import EXPOSURE, FIRST, FORECAST, LOADING, OFFSET, SECOND
from .._simd.compilation import routine
from .._simd.lanes import Table, part, sqrt
from .._simd.matrices import fill, sandwich
from .._typing import Ints
from .layout import GUIDE, HIGH, KIND, LOW, Work
from .placement import density


@routine
def _node_movement(
    work: Work, q: int, r: int, count: int, rotated: bool, by_mode: Table, by_scale: Table
) -> None:
    """Write the derivative by the mode (in z), and S: that by the curvature is -B S B' / 2."""
    moments, expected = work.moments, work.expected
    for a in range(q):
        total = work.linear[a]
        for d in range(r):
            total -= work.quadratic[a, d] * moments[q, d]
        for j in range(count):
            total += work.s[j, a] * expected[j, 0]
        by_mode[a] = total
        for c in range(q):
            total = 1.0 if a == c else 0.0
            if c < r:
                total += work.linear[a] * moments[q, c]
                for d in range(r):
                    total -= work.quadratic[a, d] * moments[c, d]
                for j in range(count):
                    total += work.s[j, a] * expected[j, 3 + c]
            by_scale[a, c] = total
    for a in range(q):
        for c in range(a):
            # Unrotated, the basis is upper triangular, and only that triangle can move.
            if rotated:
                by_scale[c, a] = 0.5 * (by_scale[c, a] + by_scale[a, c])
            by_scale[a, c] = by_scale[c, a]


@routine
def differentiate(
    work: Work,
    q: int,
    r: int,
    first: Ints,
    groups: Ints,
    count: int,
    adaptive: bool,
    rotated: bool,
    shift_bar: Table,
    precision_bar: Table,
) -> None:
    """Write the derivatives by the first `count` rows, by h and by P."""
    rows, bar, u, s, expected = work.rows, work.rows_bar, work.u, work.s, work.expected
    by_scale = part(work.scratch, q * q, q)
    by_mode, in_z = part(by_scale, q * q, 1), part(by_scale, q * q + q, 1)
    fill(by_scale, q * q + q, 0.0)
    if adaptive:
        _node_movement(work, q, r, count, rotated, by_mode, by_scale)
    for g in range(len(groups)):
        if groups[g, KIND] >= FORECAST:
            break
        for j in range(first[g], first[g + 1]):
            by_curve, size = 0.0, 1e-100
            for a in range(q):
                total = 0.0
                for c in range(q):
                    total += by_scale[a, c] * s[j, c]
                by_curve -= 0.5 * total * s[j, a]
                size += s[j, a] * s[j, a]
                expected[j, 3 + a] -= u[j, 2] * total
            third = u[j, 2]
            if groups[g, KIND] != EXPOSURE:
                # Newton's last step came after its last look at the rows.
                _, u[j, 1], u[j, 2], _, _ = density(
                    rows, j, groups[g, GUIDE], u[j, 0], rows[j, FIRST], rows[j, SECOND]
                )
                step = 1e-6 * sqrt(size)
                moved = density(
                    rows, j, groups[g, GUIDE], u[j, 0] + step, rows[j, FIRST], rows[j, SECOND]
                )
                third = (moved[2] - u[j, 2]) / step
            work.at_node[j, 0] = by_curve
            expected[j, 0] += by_curve * third
            for a in range(q):
                by_mode[a] += by_curve * third * s[j, a]
    for g in range(len(groups)):
        if groups[g, KIND] >= FORECAST:
            break
        for j in range(first[g], first[g + 1]):
            by_slope = 0.0
            for a in range(q):
                by_slope += s[j, a] * by_mode[a]
                in_z[a] = expected[j, 3 + a] + u[j, 1] * by_mode[a]
            bar[j, OFFSET] = by_offset = expected[j, 0] - u[j, 2] * by_slope
            if groups[g, KIND] == EXPOSURE:
                for a in range(groups[g, LOW], groups[g, HIGH]):
                    total = by_offset * work.mode[a]
                    for d in range(q):
                        total += work.basis[a, d] * in_z[d]
                    bar[j, LOADING + a] = total
                continue
            # Differences spare each family its third and mixed derivatives.
            for slot in range(FIRST, SECOND + 1):
                step = 1e-7 * abs(rows[j, slot]) + 1e-13
                one = rows[j, FIRST] + (step if slot == FIRST else 0.0)
                two = rows[j, SECOND] + (step if slot == SECOND else 0.0)
                moved = density(rows, j, groups[g, GUIDE], u[j, 0], one, two)
                change = by_slope * (moved[1] - u[j, 1]) + work.at_node[j, 0] * (moved[2] - u[j, 2])
                bar[j, slot] = expected[j, 1 + slot - FIRST] + change / step
    for a in range(q):
        total = 0.0
        for d in range(q):
            total += work.basis[a, d] * (work.moments[q, d] + by_mode[d])
            by_scale[a, d] += work.moments[a, d]
        in_z[a] = total
        shift_bar[a] = work.mode[a] + total
    sandwich(work.basis, by_scale, precision_bar, work.scratch, q, 0.0)
    for a in range(q):
        for c in range(q):
            total = work.mode[a] * shift_bar[c] + in_z[a] * work.mode[c]
            precision_bar[a, c] = -0.5 * (precision_bar[a, c] + total)
