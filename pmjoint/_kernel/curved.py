"""Rows with curves. Their part of the log integrand, R, is a function of several predictors.

A curve's program gives only R and its first derivatives. So its curvature is a difference of
those, and `stencils` gets the third derivatives that the adjoint needs in the same way.
"""

from .._model import slots
from .._model.slots import CURVED, LOADING, OFFSET, WEIGHT
from .._simd.compilation import routine
from .._simd.lanes import Lanes, Table, any_lane, exp, lanes, log, part, sqrt, where
from .._simd.matrices import cholesky, fill
from .._simd.special import logistic
from .._typing import Ints
from .layout import CONSTANTS, HIGH, INPUTS, IS_EXPOSURE, KIND, LENGTH, LOW, PROGRAM, STEEP, Work

_STEP, _WIDE_STEP = 1e-5, 1e-3  # sds, of first and of second differences
_LEAST_PIVOT = 0.1  # of that without the curves, where they make the integrand flat or convex


@routine
def curved_terms(work: Work, first: Ints, groups: Ints, rounded: float) -> Lanes:
    """Return R, and replace each curved row's predictor in `work.at_node` by dR/du.

    Nodes are placed by a `rounded` R, which has no corners and no steep exponential.
    """
    total, at_node, registers = lanes(0.0), work.at_node, work.registers
    for g in range(len(groups)):
        length, constants = groups[g, LENGTH], part(work.constants, groups[g, CONSTANTS], 2)
        for j in range(first[g], first[g + 1] if length else 0):
            # Each register holds a result, its derivatives by x and y, and dR by the result.
            for i in range(length):
                code, a = groups[g, PROGRAM + 3 * i], groups[g, PROGRAM + 3 * i + 1]
                by_x = by_y = lanes(0.0)
                if code == slots.INPUT:
                    value = at_node[first[g + 1 + a] + j - first[g], 0]
                else:
                    x, y = registers[a, 0], registers[groups[g, PROGRAM + 3 * i + 2], 0]
                    value, by_x, by_y = operate(
                        code, x, y, constants[i, 0], constants[i, 1], rounded
                    )
                registers[i, 0], registers[i, 1], registers[i, 2], registers[i, 3] = (
                    value,
                    by_x,
                    by_y,
                    0.0,
                )
            u, weight = at_node[j, 0] + registers[length - 1, 0], work.rows[j, WEIGHT]
            term, slope = weight * u, weight
            if groups[g, IS_EXPOSURE]:
                term = slope = -weight * exp(u)
                if rounded:
                    past = max(u + log(weight / STEEP + 1e-300), 0.0)
                    slope = max(slope, -STEEP)
                    term, slope = slope * (1.0 + past + 0.5 * past * past), slope * (1.0 + past)
            total += term
            at_node[j, 0] = registers[length - 1, 3] = slope
            for a in range(groups[g, INPUTS]):
                at_node[first[g + 1 + a] + j - first[g], 0] = 0.0
            for i in range(length - 1, -1, -1):
                a, bar = groups[g, PROGRAM + 3 * i + 1], registers[i, 3]
                if groups[g, PROGRAM + 3 * i] == slots.INPUT:
                    at_node[first[g + 1 + a] + j - first[g], 0] = bar
                else:
                    registers[a, 3] += bar * registers[i, 1]
                    registers[groups[g, PROGRAM + 3 * i + 2], 3] += bar * registers[i, 2]
    return total


@routine
def operate(
    code: int, x: Lanes, y: Lanes, k: Lanes, m: Lanes, rounded: float
) -> tuple[Lanes, Lanes, Lanes]:
    """Return an operation's result, and its derivatives by x and y."""
    zero = lanes(0.0)
    if code == slots.AFFINE:
        return k * x + m, k, zero
    if code == slots.ADD:
        return x + y, zero + 1.0, zero + 1.0
    if code == slots.MULTIPLY:
        return x * y, y, x
    if code == slots.RECIPROCAL:
        return 1.0 / x, -1.0 / (x * x), zero
    if code == slots.EXP:
        value = exp(x)
        return value, value, zero
    if code == slots.LOG:
        return log(max(x, 1e-100)), where(x > 1e-100, 1.0 / x, 0.0), zero
    if code == slots.SOFTPLUS:
        slope, value = logistic(x)
        return value, slope, zero
    root = sqrt(x * x + rounded * k * k + 1e-300)
    return 0.5 * (x + root), 0.5 * (1.0 + x / root), zero


@routine
def _at_effects(work: Work, q: int, first: Ints, groups: Ints, b: Table, gradient: Table) -> Lanes:
    """Return the rounded R at b, and write its gradient."""
    rows = work.rows
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1] if groups[g, KIND] == CURVED else 0):
            u = rows[j, OFFSET]
            for a in range(groups[g, LOW], groups[g, HIGH]):
                u += rows[j, LOADING + a] * b[a]
            work.at_node[j, 0] = u
    value = curved_terms(work, first, groups, 1.0)
    fill(gradient, q, 0.0)
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1] if groups[g, KIND] == CURVED else 0):
            for a in range(groups[g, LOW], groups[g, HIGH]):
                gradient[a] += work.at_node[j, 0] * rows[j, LOADING + a]
    return value


@routine
def add_curves(
    work: Work, q: int, first: Ints, groups: Ints, gradient: Table, hessian: Table
) -> Lanes:
    """Return R at `work.mode`, and add to the gradient and the negative Hessian's lower triangle.

    That is kept positive definite: a pivot that is too small is raised, to at least its own size.
    """
    plain, factor = work.spare, part(work.spare, q * q, q)
    point, here, there = (
        part(factor, q * q, 1),
        part(factor, q * q + q, 1),
        part(factor, q * q + 2 * q, 1),
    )
    for i in range(q * q):
        plain[i] = hessian[i]
    cholesky(plain, q)
    value = _at_effects(work, q, first, groups, work.mode, here)
    for c in range(q):
        gradient[c] += here[c]
        if not _is_read(groups, c):
            continue
        for a in range(q):
            point[a] = work.mode[a]
        step = _STEP * plain[c, c]
        point[c] += step
        _at_effects(work, q, first, groups, point, there)
        for a in range(c, q):
            hessian[a, c] -= (there[a] - here[a]) / step
    for i in range(q):
        for j in range(i + 1):
            total = hessian[i, j]
            for k in range(j):
                total -= factor[i, k] * factor[j, k]
            if j < i:
                factor[i, j] = total * factor[j, j]
                continue
            pivot = max(abs(total), _LEAST_PIVOT / (plain[i, i] * plain[i, i]))
            hessian[i, i] += pivot - total
            factor[i, i] = 1.0 / sqrt(pivot)
    return value


@routine
def _is_read(groups: Ints, effect: int) -> bool:
    is_read = False
    for g in range(len(groups)):
        is_read |= groups[g, KIND] == CURVED and groups[g, LOW] <= effect < groups[g, HIGH]
    return is_read


@routine
def _at_point(work: Work, q: int, first: Ints, groups: Ints, z: Table) -> None:
    """Write each curved row's dR/du at a point z, for the rounded R."""
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1] if groups[g, KIND] == CURVED else 0):
            u = work.u[j, 0]
            for a in range(q):
                u += work.s[j, a] * z[a]
            work.at_node[j, 0] = u
    curved_terms(work, first, groups, 1.0)


@routine
def mark_directions(work: Work, q: int, first: Ints, groups: Ints, scale: float) -> None:
    """Give curved rows a stand-in for -g'' by which to turn the axes. A `scale` of 0 clears it."""
    if scale:
        fill(work.spare, q, 0.0)
        _at_point(work, q, first, groups, work.spare)
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1] if groups[g, KIND] == CURVED else 0):
            work.u[j, 1] = 0.0
            work.u[j, 2] = min(abs(work.at_node[j, 0]), 10.0) + 1e-4 if scale else lanes(0.0)


@routine
def _add_point(
    work: Work, q: int, first: Ints, groups: Ints, z: Table, weight: Lanes, by_mode: Table
) -> None:
    """Add the derivatives of `weight` times R at z: by each row as for a node, and by the mode."""
    _at_point(work, q, first, groups, z)
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1] if groups[g, KIND] == CURVED else 0):
            slope = weight * work.at_node[j, 0]
            work.expected[j, 0] += slope
            for a in range(q):
                work.expected[j, 3 + a] += slope * z[a]
                by_mode[a] += slope * work.s[j, a]


@routine
def stencils(
    work: Work, q: int, first: Ints, groups: Ints, by_scale: Table, by_mode: Table, is_last: float
) -> None:
    """Add what R does by moving the nodes. See steps 2 and 3 of `adjoint`, for S and v.

    In z, L changes as tr(S R'') / 2 + v'R' does. Each is a weighted sum of R at points near 0:

        tr(S R'') = sum over a and signs i, k of k R(i e (1_a + k S_a)) / (4 e^2)
        v'R' = (R(e v) - R(-e v)) / (2 e)

    The first adds to v, so the second `is_last`.
    """
    z, spare = work.spare, part(work.spare, q, 1)
    size = lanes(1e-100)
    for a in range(q):
        size += by_mode[a] * by_mode[a]
    step = _WIDE_STEP / sqrt(size)
    # Under one node S is I, and the points with k = -1 all fall on 0.
    distance = lanes(0.0)
    for a in range(q * q):
        distance += abs(by_scale[a] - (0.0 if a % (q + 1) else 1.0))
    is_identity = not any_lane(distance)
    for point in range(2 if is_last else 4 * q):
        i, k, axis = 1.0 - 2.0 * (point % 2), 1.0 - 2.0 * (point // 2 % 2), point // 4
        copies = 1
        if is_identity and k < 0:
            if point > 2:
                continue
            copies = 2 * q
        for a in range(q):
            z[a] = i * (
                step * by_mode[a]
                if is_last
                else _WIDE_STEP * ((1.0 if a == axis else 0.0) + k * by_scale[axis, a])
            )
        weight = 0.5 * i / step if is_last else lanes(copies * k / (8.0 * _WIDE_STEP**2))
        _add_point(work, q, first, groups, z, weight, spare if is_last else by_mode)
