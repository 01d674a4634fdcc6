"""Where the nodes go: the integrand's mode, its curvature, and the directions that need nodes."""

from .._model.slots import (
    CURVED,
    EVENT,
    EXPOSURE,
    EXTRA,
    FIRST,
    FORECAST,
    LOADING,
    OFFSET,
    SECOND,
    VALUE,
    WEIGHT,
)
from .._simd.compilation import routine
from .._simd.lanes import (
    Lanes,
    Table,
    any_lane,
    call_density,
    corner,
    exp,
    lanes,
    log,
    part,
    sqrt,
    where,
)
from .._simd.matrices import (
    A_TRANSPOSED,
    ADD,
    B_UPPER,
    LOWER_ONLY,
    cholesky,
    fill,
    inverse_root,
    product,
    solve,
)
from .._typing import Ints
from .curved import add_curves
from .layout import GUIDE, HIGH, KIND, LOW, STEEP, General, Work

MAX_NEWTON_STEPS = 200


@routine
def density(
    rows: Table, j: int, address: int, u: Lanes, first: Lanes, second: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes, Lanes]:
    """Return a family row's g, g', -g'' (at least 0) and derivatives by FIRST and SECOND."""
    g, slope, curve, by_first, by_second = call_density(
        address, u, rows[j, VALUE], rows[j, EXTRA], first, second
    )
    weight = rows[j, WEIGHT]
    return (
        weight * g,
        weight * slope,
        weight * max(curve, 0.0),
        weight * by_first,
        weight * by_second,
    )


@routine
def expand_at_mode(
    work: Work, q: int, first: Ints, groups: Ints, gradient: Table, hessian: Table, general: General
) -> Lanes:
    """Return the log integrand at `work.mode`, and write its gradient.

    `hessian` takes the lower triangle of the negative Hessian.
    """
    rows, b, scaled = work.rows, work.mode, work.spare_rows
    value = 0.0
    for a in range(q):
        total = work.shift[a]
        for c in range(q):
            total -= work.precision[a, c] * b[c]
        for c in range(a + 1):
            hessian[a, c] = work.precision[a, c]
        gradient[a] = total
        value += 0.5 * b[a] * (total + work.shift[a])
    for g in range(len(groups)):
        kind, low, high = groups[g, KIND], groups[g, LOW], groups[g, HIGH]
        if kind >= CURVED:
            break
        for j in range(first[g], first[g + 1]):
            u = rows[j, OFFSET]
            for a in range(low, high):
                u += rows[j, LOADING + a] * b[a]
            if kind == EXPOSURE:
                curve = rows[j, WEIGHT] * exp(u)
                term = slope = -curve
                if any_lane(curve > STEEP):
                    # Go on as a parabola, lest Newton crawl down the exponential or lose P in it.
                    past = where(curve > STEEP, u + log(rows[j, WEIGHT] / STEEP + 1e-300), 0.0)
                    curve = min(curve, STEEP)
                    term, slope = -curve * (1.0 + past + 0.5 * past * past), -curve * (1.0 + past)
            else:
                term, slope, curve, _, _ = density(
                    rows, j, groups[g, GUIDE], u, rows[j, FIRST], rows[j, SECOND]
                )
            value += term
            work.u[j, 1], work.u[j, 2] = slope, curve
            for a in range(low, high):
                gradient[a] += slope * rows[j, LOADING + a]
                scaled[j - first[g], a - low] = curve * rows[j, LOADING + a]
        loadings, count = corner(rows, first[g], LOADING + low), first[g + 1] - first[g]
        own, form = corner(hessian, low, low), A_TRANSPOSED | ADD | LOWER_ONLY
        product(scaled, loadings, own, high - low, high - low, count, form)
    if general is not None and work.operations:
        value += add_curves(work, q, first, groups, gradient, hessian)
    return value


@routine
def start_search(work: Work, q: int, first: Ints, groups: Ints) -> None:
    """Put `work.mode` at the mean of b given the normal markers."""
    b, hessian = work.mode, work.scratch
    for a in range(q):
        b[a] = work.shift[a]
        for c in range(a + 1):
            hessian[a, c] = work.precision[a, c]
    # An event pulls b far out until its exposure pulls back, so the start leaves out both.
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1] if groups[g, KIND] == EVENT else 0):
            for a in range(groups[g, LOW], groups[g, HIGH]):
                b[a] -= work.rows[j, WEIGHT] * work.rows[j, LOADING + a]
    cholesky(hessian, q)
    solve(hessian, b, q)


@routine
def ascend(
    work: Work, q: int, first: Ints, groups: Ints, tolerance: float, general: General
) -> Lanes:
    """Move `work.mode` up to a mode, and return log |B|, where B B' is the inverse curvature there.

    Newton's method with step halving runs until a step's squared length, in sds, is below
    `tolerance`. A lane that has converged stays put, so no subject depends on its neighbours.
    """
    b, hessian = work.mode, work.scratch
    newton, step = part(hessian, q * q, 1), part(hessian, q * q + q, 1)
    fill(step, q, 0.0)
    best, moving = lanes(-1e300), lanes(1.0)
    for remaining in range(MAX_NEWTON_STEPS, -1, -1):
        value = expand_at_mode(work, q, first, groups, newton, hessian, general)
        cholesky(hessian, q)
        moving = solve(hessian, newton, q) > tolerance
        worse = value < best - 1e-10 * (1.0 + abs(best))
        if remaining == 0 or not any_lane(moving + worse):
            break
        best = where(worse, best, value)
        for a in range(q):
            step[a] = where(worse, 0.5 * step[a], where(moving, newton[a], 0.0))
            b[a] += where(worse, -step[a], step[a])
    for a in range(q):
        b[a] += where(moving, 0.0, newton[a])
    return inverse_root(hessian, work.basis, q)


@routine
def standardise(work: Work, q: int, first: Ints, groups: Ints) -> None:
    """Write each row's predictor at the mode, and its loadings on z. B is upper triangular."""
    rows = work.rows
    for g in range(len(groups)):
        low, high = groups[g, LOW], groups[g, HIGH]
        if groups[g, KIND] > FORECAST:
            break
        for j in range(first[g], first[g + 1]):
            u = rows[j, OFFSET]
            for a in range(low, high):
                u += rows[j, LOADING + a] * work.mode[a]
            work.u[j, 0] = u
            if groups[g, KIND] == FORECAST:
                work.u[j, 2] = rows[j, WEIGHT]
            for d in range(low):
                work.s[j, d] = 0.0
        loadings, count = corner(rows, first[g], LOADING + low), first[g + 1] - first[g]
        basis, s = corner(work.basis, low, low), corner(work.s, first[g], low)
        product(loadings, basis, s, count, q - low, high - low, B_UPPER)


@routine
def _reflect(matrix: Table, count: int, normal: Table, start: int, q: int) -> None:
    for j in range(count):
        total = 0.0
        for a in range(start, q):
            total += matrix[j, a] * normal[a]
        for a in range(start, q):
            matrix[j, a] -= total * normal[a]


@routine
def rotate(work: Work, q: int, count: int, directions: int, outer: Ints) -> None:
    """Turn z so that its first `directions` axes are those in which it is least normal.

    They are the leading eigenvectors of the sum of -g'' |s|^2 s s' over `count` rows, which
    measures the fourth-order term. Power iteration finds each, and a reflection moves it to its
    axis. If the rows span no more directions than that, the other axes are exactly normal.
    Before those come the axes that alone move the `outer` effects.
    """
    s, matrix = work.s, work.scratch
    vector, product = part(matrix, q * q, 1), part(matrix, q * q + q, 1)
    for d in range(min(directions, q - 1)):
        for a in range(d, q):
            vector[a] = 1.0 / (1.0 + a)
            for c in range(d, q):
                matrix[a, c] = 0.0
        for j in range(count):
            size = 0.0
            for a in range(q):
                size += s[j, a] * s[j, a]
            size *= work.u[j, 2]
            for a in range(d, q):
                for c in range(d, a + 1):
                    matrix[a, c] += size * s[j, a] * s[j, c]
        for _ in range(3):
            norm = 1e-300
            for a in range(d, q):
                total = 0.0
                for c in range(d, q):
                    total += matrix[max(a, c), min(a, c)] * vector[c]
                product[a] = total
                norm += total * total
            norm = 1.0 / sqrt(norm)
            for a in range(d, q):
                vector[a] = product[a] * norm
        if d < len(outer):
            norm = 1e-300
            for a in range(d, q):
                norm += work.basis[outer[d], a] * work.basis[outer[d], a]
            for a in range(d, q):
                vector[a] = work.basis[outer[d], a] / sqrt(norm)
        vector[d] += where(vector[d] < 0.0, -1.0, 1.0)
        norm = 0.0
        for a in range(d, q):
            norm += vector[a] * vector[a]
        norm = sqrt(2.0 / norm)
        for a in range(d, q):
            vector[a] *= norm
        _reflect(s, count, vector, d, q)
        _reflect(work.basis, q, vector, d, q)
