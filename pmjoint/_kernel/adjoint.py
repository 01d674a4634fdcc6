"""Derivatives of the computed log integral L by the rows, h and P.

Row j has the predictor u_j = c_j + a_j'b. With nodes z_i and weights w_i,

    F(b) = h'b - b'Pb / 2 + sum_j g_j(u_j)
    L = log |B| + log sum_i w_i exp F(m + B z_i)

where m is the mode of F, and B B' is the inverse of the curvature there, H = P + sum_j k_j a_j a_j'
with k_j = -g_j''. Let s_j = B'a_j, and let E be the mean under the nodes' shares of the sum.

1. With m and B held still, the derivatives are means:

       dL/dc_j = E g_j'    dL/da_j = E g_j' b    dL/dh = E b    dL/dP = -E b b' / 2

2. The nodes move with m and B. `_node_movement` gives v = B' dL/dm, and S, for which
   dL/dH = -B S B' / 2. So dL/dP gains that, dL/da_j gains -k_j B S s_j, and
   dL/dk_j = -s_j'S s_j / 2. As k_j depends on c_j + a_j'm, t_j = dL/dk_j dk_j/du is added to
   dL/dc_j, t_j m to dL/da_j, and t_j s_j to v.

3. The mode solves G = h - P m + sum_j g_j' a_j = 0. By the implicit function theorem,
   dm = B B' dG, where dG is taken with m held still. So L gains (B v)'dG, with

       dG = dh - dP m + sum_j (g_j' da_j + a_j dg_j'),    dg_j' = -k_j (dc_j + m'da_j)

In all, with g_j' and k_j at the mode unless under E, and e = B (E z + v):

    dL/dc_j = E g_j' + t_j - k_j s_j'v
    dL/da_j = m dL/dc_j + B (E g_j' z - k_j S s_j + g_j' v)
    dL/dh = m + e
    dL/dP = -(B (E z z' + S) B' + m m' + m e' + e m') / 2

A family's own parameter p has dL/dp = E dg_j/dp + dL/dk_j dk_j/dp + s_j'v dg_j'/dp.

Rows with curves have g_j' = k_j = 0 at the mode, and `curved.stencils` adds their steps 2 and 3.

Steps 2 and 3 vanish for an exact rule, but keep value and gradient in step for a coarse one, and
for the single node of the sampled formulation. Fixed nodes have m = 0 and B = I, and skip them.
The z_i count as constants, so neither the turning of the axes in `rotate` nor the placing of
nodes around further modes is differentiated.
"""

from .._model.slots import CURVED, EXPOSURE, FIRST, FORECAST, LOADING, OFFSET, SECOND
from .._simd.compilation import routine
from .._simd.lanes import Table, any_lane, corner, part, sqrt
from .._simd.matrices import (
    A_TRANSPOSED,
    ADD,
    B_TRANSPOSED,
    B_UPPER,
    LOWER_ONLY,
    PLAIN,
    fill,
    mirror,
    product,
    sandwich,
)
from .._typing import Ints
from .curved import stencils
from .layout import GUIDE, HIGH, KIND, LOW, General, Work
from .placement import density


@routine
def _node_movement(
    work: Work,
    q: int,
    r: int,
    count: int,
    nodes: int,
    rotated: bool,
    by_mode: Table,
    by_scale: Table,
) -> None:
    """Write v in `by_mode`, shape (q,), and S in `by_scale`, shape (q, q), which starts at 0.

    The gradient of F in z is f = linear - quadratic z + sum_j g_j' s_j, and v = E f.

    A change dB = B X changes L by the sum of X * M, with M = I + E f z', whose I is from log |B|.
    Since B'H B = I, X + X' = -B' dH B. So dL = -tr(S B' dH B) / 2, where S mirrors the upper
    triangle of M if X is upper triangular, and is (M + M') / 2 if X is symmetric, as it is taken
    to be after a rotation. Past the first r axes z is 0, and the I in S supplies its variance.
    """
    moments, expected = work.moments, work.expected
    if nodes > 1:
        product(work.s, corner(expected, 0, 3), by_scale, q, r, count, A_TRANSPOSED)
    for a in range(q):
        total = work.linear[a]
        for d in range(r):
            total -= work.quadratic[a, d] * moments[q, d]
        for j in range(count):
            total += work.s[j, a] * expected[j, 0]
        by_mode[a] = total
        for c in range(r):
            if nodes == 1:
                by_scale[a, c] = by_mode[a] * moments[q, c]
                continue
            total = by_scale[a, c] + work.linear[a] * moments[q, c]
            for d in range(r):
                total -= work.quadratic[a, d] * moments[c, d]
            by_scale[a, c] = total
        by_scale[a, a] += 1.0
    for a in range(q):
        for c in range(a):
            # Unrotated, the basis is upper triangular, and only that triangle can move.
            if rotated:
                by_scale[c, a] = 0.5 * (by_scale[c, a] + by_scale[a, c])
            by_scale[a, c] = by_scale[c, a]


@routine
def _turn_back(
    basis: Table, matrix: Table, out: Table, spare: Table, q: int, r: int, rotated: bool
) -> None:
    """Write B M B', for an M that is I outside its first r rows and columns.

    That is B B' + C B_r' + B_r C', where B_r is the first r columns of B, and C = B W. W is those
    of M - I, with the top r rows halved.
    """
    for a in range(q):
        for d in range(r):
            total = -0.5 * basis[a, d]
            for c in range(q):
                total += basis[a, c] * matrix[c, d] * (0.5 if c < r else 1.0)
            spare[a, d] = total
    form = B_TRANSPOSED | LOWER_ONLY
    product(basis, basis, out, q, q, q, form if rotated else form | B_UPPER)
    product(spare, basis, out, q, q, r, form | ADD)
    product(basis, spare, out, q, q, r, form | ADD)
    mirror(out, q)


@routine
def _scale_rows(
    work: Work, q: int, r: int, top: int, count: int, start: int, by_scale: Table
) -> None:
    """Write S s_j in `work.spare_rows`, from column `start` on, before which s_j is 0.

    This leaves out the I that S is past its first r rows and columns.
    """
    s, out, edge = corner(work.s, top, start), work.spare_rows, max(r, start)
    early, late = corner(by_scale, start, start), corner(by_scale, start, edge)
    product(s, early, corner(out, 0, start), count, edge - start, q - start, PLAIN)
    if edge < q:
        product(s, late, corner(out, 0, edge), count, q - edge, edge - start, PLAIN)


@routine
def differentiate(
    work: Work,
    q: int,
    r: int,
    first: Ints,
    groups: Ints,
    count: int,
    nodes: int,
    adaptive: bool,
    rotated: bool,
    shift_bar: Table,
    precision_bar: Table,
    general: General,
) -> None:
    """Write the derivatives by the first `count` rows, by h and by P.

    They go in `work.rows_bar`, `shift_bar` (q,) and `precision_bar` (q, q). A family's loadings
    are data, and get none. `work.expected` is overwritten. In the module's notation:

    by_mode : v, the derivative by the mode in units of z
    by_scale : S, and at the end S + E z z'
    by_curve : dL/dk_j, kept in `work.at_node` between the two passes over the rows
    third : dk_j/du, which for an exposure is k_j
    by_slope : s_j'v, the derivative by g_j' at the mode
    by_offset : dL/dc_j
    in_z : e
    """
    rows, bar, u, s, expected = work.rows, work.rows_bar, work.u, work.s, work.expected
    by_scale = part(work.scratch, q * q, q)
    by_mode, in_z = part(by_scale, q * q, 1), part(by_scale, q * q + q, 1)
    triangular = PLAIN if rotated else B_UPPER
    fill(by_scale, q * q + q, 0.0)
    if adaptive:
        _node_movement(work, q, r, count, nodes, rotated, by_mode, by_scale)
    if general is not None and adaptive and work.operations:
        stencils(work, q, first, groups, by_scale, by_mode, 0.0)
    for g in range(len(groups)):
        if groups[g, KIND] >= CURVED:
            break
        top, start = first[g], 0 if rotated else groups[g, LOW]
        _scale_rows(work, q, r, top, first[g + 1] - top, start, by_scale)
        for j in range(top, first[g + 1]):
            by_curve, size = 0.0, 1e-100
            for a in range(start, q):
                total = work.spare_rows[j - top, a]
                if a >= r and adaptive:
                    total += s[j, a]  # past the first r axes, S is I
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
            for a in range(start, q):
                by_mode[a] += by_curve * third * s[j, a]
    if general is not None and adaptive and work.operations:
        stencils(work, q, first, groups, by_scale, by_mode, 1.0)
    for g in range(len(groups)):
        if groups[g, KIND] >= FORECAST:
            break
        top, low, high = first[g], groups[g, LOW], groups[g, HIGH]
        is_family = groups[g, KIND] != EXPOSURE and groups[g, KIND] != CURVED
        start = 0 if rotated else low
        for j in range(top, first[g + 1]):
            by_slope = 0.0
            for a in range(start, q):
                by_slope += s[j, a] * by_mode[a]
            bar[j, OFFSET] = by_offset = expected[j, 0] - u[j, 2] * by_slope
            if not is_family:
                for a in range(start, q):
                    expected[j, 3 + a] += u[j, 1] * by_mode[a]  # now what B multiplies
                for a in range(low, high):
                    bar[j, LOADING + a] = by_offset * work.mode[a]
                continue
            # Differences spare each family its third and mixed derivatives.
            for slot in range(FIRST, SECOND + 1):
                if not any_lane(abs(rows[j, slot])):  # the family has no such parameter
                    bar[j, slot] = expected[j, 1 + slot - FIRST]
                    continue
                step = 1e-7 * abs(rows[j, slot]) + 1e-13
                one = rows[j, FIRST] + (step if slot == FIRST else 0.0)
                two = rows[j, SECOND] + (step if slot == SECOND else 0.0)
                moved = density(rows, j, groups[g, GUIDE], u[j, 0], one, two)
                change = by_slope * (moved[1] - u[j, 1]) + work.at_node[j, 0] * (moved[2] - u[j, 2])
                bar[j, slot] = expected[j, 1 + slot - FIRST] + change / step
        if not is_family:
            along, basis = corner(expected, top, 3 + start), corner(work.basis, low, start)
            out, form = corner(bar, top, LOADING + low), B_TRANSPOSED | ADD | triangular
            product(along, basis, out, first[g + 1] - top, high - low, q - start, form)
    for a in range(q):
        total = 0.0
        for d in range(q):
            total += work.basis[a, d] * (work.moments[q, d] + by_mode[d])
            by_scale[a, d] += work.moments[a, d]
        in_z[a] = total
        shift_bar[a] = work.mode[a] + total
    if adaptive and 2 * r <= q:
        _turn_back(work.basis, by_scale, precision_bar, work.scratch, q, r, rotated)
    else:
        sandwich(work.basis, by_scale, precision_bar, work.scratch, q, B_TRANSPOSED | triangular)
    for a in range(q):
        for c in range(q):
            total = work.mode[a] * shift_bar[c] + in_z[a] * work.mode[c]
            precision_bar[a, c] = -0.5 * (precision_bar[a, c] + total)
