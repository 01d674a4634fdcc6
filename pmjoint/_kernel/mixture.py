"""Integrands with several modes, as when the values of a Student-t marker disagree.

Nodes around one mode miss the others, and a finer rule there does not reveal them. So each mode m
gets its own copy of the rule, and a partition of unity shares the integrand f among the copies:

    integral of f = sum over m of the integral of f p_m / (p_1 + p_2 + ...)

That holds for any positive p_m, so a mode found twice does no harm. Here p_m is a bump with the
height and curvature of f at mode m. Its tails fall as a power, which keeps the shares smooth.
"""

from numba.extending import register_jitable

from .._model.slots import CURVED, FIRST, LOADING, OFFSET, VALUE, WEIGHT
from .._simd.compilation import routine
from .._simd.lanes import Lanes, Table, any_lane, exp, lanes, log, part, sqrt, where
from .._simd.matrices import PLAIN, cholesky, fill, inverse_root, mirror, sandwich, solve
from .._typing import Ints
from .layout import GENERAL, HIGH, KIND, LOW, ROBUST, Work
from .placement import ascend, expand_at_mode

MODES = 6  # the most that are kept for a unit
_NONE = -1e300  # the height of a mode that is not there
_NEGLIGIBLE = 12.0  # a mode this far below the highest adds under 1e-3, even if 100 times as wide
_SHOULDER = 6.0
_REACH = 2.5  # sds
_TOLERANCE = 1e-3


@routine
def record_size(q: int) -> int:
    """Count the cells that describe a mode: its height, b, and the negative Hessian."""
    return 1 + q + q * q


@routine
def _record(work: Work, q: int, first: Ints, groups: Ints, out: Table) -> None:
    """Describe the point `work.mode`."""
    hessian = part(out, 1 + q, q)
    out[0] = expand_at_mode(work, q, first, groups, work.scratch, hessian, GENERAL)
    for a in range(q):
        out[1 + a] = work.mode[a]
    mirror(hessian, q)


@routine
def _squared_distance(mode: Table, point: Table, q: int) -> Lanes:
    total = 0.0
    for a in range(q):
        for c in range(q):
            total += (point[a] - mode[1 + a]) * mode[1 + q + a * q + c] * (point[c] - mode[1 + c])
    return total


@routine
def _is_apart(point: Table, modes: Table, q: int, least: float) -> Lanes:
    """Say if a point's squared distance from every mode, in the sds of either, is over `least`."""
    result = lanes(1.0)
    for m in range(MODES):
        mode = part(modes, m * record_size(q), 1)
        apart = max(
            _squared_distance(mode, part(point, 1, 1), q),
            _squared_distance(point, part(mode, 1, 1), q),
        )
        result *= max(apart > least, mode[0] < 0.5 * _NONE)
    return result


@routine
def _try_start(
    work: Work,
    q: int,
    first: Ints,
    groups: Ints,
    wanted: Lanes,
    slack: Lanes,
    modes: Table,
    drop: float,
) -> None:
    """Climb from `work.mode`, and file a new mode among `modes`, which are highest first.

    A shoulder counts as one if it is less than `drop` below the highest.
    """
    size = record_size(q)
    found, start = part(modes, MODES * size, 1), part(modes, (MODES + 1) * size, 1)
    _record(work, q, first, groups, start)
    wanted *= start[0] > modes[0] - slack
    if not any_lane(wanted):
        return
    for a in range(q):
        work.mode[a] = where(wanted, work.mode[a], modes[1 + a])
    ascend(work, q, first, groups, _TOLERANCE, GENERAL)
    _record(work, q, first, groups, found)
    is_new = _is_apart(found, modes, q, 1.0)
    # A start that leads back to a known mode may still lie on a shoulder beyond its nodes' reach.
    is_shoulder = _is_apart(start, modes, q, 25.0) * (start[0] > modes[0] - drop)
    for i in range(size):
        found[i] = where(is_new, found[i], start[i])
    found[0] = where(wanted * (is_new + is_shoulder), found[0], _NONE)
    for m in range(MODES):
        known = part(modes, m * size, 1)
        is_higher = found[0] > known[0]
        for i in range(size):
            known[i], found[i] = (
                where(is_higher, found[i], known[i]),
                where(is_higher, known[i], found[i]),
            )


@routine
def _fit_value(work: Work, q: int, row: Table, centre: Table, precision: Table) -> None:
    """Set `work.mode` to the mean of N(centre, precision^-1) given a row's value alone."""
    factor, gain = work.scratch, part(work.scratch, q * q, 1)
    residual = row[VALUE] - row[OFFSET]
    for i in range(q * q):
        factor[i] = precision[i]
    for a in range(q):
        gain[a] = row[LOADING + a]
        residual -= gain[a] * centre[a]
    cholesky(factor, q)
    # Half the scale, so that the start is well inside the value's own peak.
    residual /= solve(factor, gain, q) + 0.25 * row[FIRST] * row[FIRST] + 1e-300
    for a in range(q):
        work.mode[a] = centre[a] + gain[a] * residual


@routine
def _step_along(work: Work, q: int, row: Table, peak: Table, sds: float) -> None:
    """Set `work.mode` to where a row's predictor is some sds from the Gaussian part's `peak`."""
    factor, gain = work.scratch, part(work.scratch, q * q, 1)
    for i in range(q * q):
        factor[i] = work.precision[i]
    for a in range(q):
        gain[a] = row[LOADING + a]
    cholesky(factor, q)
    scale = sds / sqrt(solve(factor, gain, q) + 1e-300)
    for a in range(q):
        work.mode[a] = peak[a] + scale * gain[a]


@routine
def find_other_modes(
    work: Work, q: int, first: Ints, groups: Ints, modes: Table, is_nested: bool
) -> int:
    """Search on from the mode in `work`, and return the most modes that any lane has.

    The starts are the peak without the robust values, and for each value that the first mode
    takes for an outlier, its own fit: alone, and beside the other values. A curve adds a start on
    each side of that peak, along each of its predictors. `work.mode` is left at the highest mode.
    """
    size, slots = record_size(q), LOADING + q
    drop = -1e300 if is_nested else _SHOULDER  # nested nodes follow a funnel's shoulders
    local = part(modes, (MODES + 2) * size, 1)
    peak, row = part(local, size, 1), part(local, size + q, 1)
    _record(work, q, first, groups, local)
    for m in range(MODES):
        for i in range(size):
            modes[m * size + i] = local[i] if i or not m else _NONE
    # A start far below the mode leads nowhere new. One value's fit suits the others only roughly.
    slack, outliers = lanes(_NEGLIGIBLE), lanes(0.0)
    for g in range(len(groups)):
        for j in range(first[g], first[g + 1] if groups[g, ROBUST] else 0):
            is_outlier = work.rows[j, WEIGHT] * (work.u[j, 2] < 1e-300)
            slack += work.rows[j, WEIGHT]
            outliers += is_outlier
            work.at_node[j, 0] = is_outlier * outliers  # its number among the lane's outliers

    for i in range(q * q):
        work.scratch[i] = work.precision[i]
    for a in range(q):
        peak[a] = work.shift[a]
    cholesky(work.scratch, q)
    solve(work.scratch, peak, q)
    for a in range(q):
        work.mode[a] = peak[a]
    if any_lane(slack > _NEGLIGIBLE):
        _try_start(work, q, first, groups, lanes(1.0), slack, modes, drop)

    number = 1.0
    while any_lane(outliers > number - 0.5):
        fill(row, slots, 0.0)
        for g in range(len(groups)):
            for j in range(first[g], first[g + 1] if groups[g, ROBUST] else 0):
                is_chosen = abs(work.at_node[j, 0] - number) < 0.5
                for slot in (OFFSET, VALUE, FIRST):
                    row[slot] += is_chosen * work.rows[j, slot]
                for slot in range(LOADING + groups[g, LOW], LOADING + groups[g, HIGH]):
                    row[slot] += is_chosen * work.rows[j, slot]
        _fit_value(work, q, row, peak, work.precision)
        _try_start(work, q, first, groups, outliers > number - 0.5, slack, modes, drop)
        _fit_value(work, q, row, part(local, 1, 1), part(local, 1 + q, q))
        _try_start(work, q, first, groups, outliers > number - 0.5, slack, modes, drop)
        number += 1.0

    for g in range(len(groups)):
        if groups[g, KIND] == CURVED and groups[g, HIGH] and first[g + 1] > first[g]:
            for side in (-_REACH, _REACH):
                _step_along(work, q, part(work.rows, first[g] * slots, 1), peak, side)
                # Only a start that is well above the first mode's normal can lead to another.
                fall = 0.5 * _squared_distance(local, work.mode, q)
                _try_start(
                    work,
                    q,
                    first,
                    groups,
                    lanes(1.0),
                    min(0.7 * fall - 0.5, _NEGLIGIBLE),
                    modes,
                    drop,
                )

    count = 1
    for m in range(1, MODES):
        matters = modes[m * size] > modes[0] - _NEGLIGIBLE
        modes[m * size] = where(matters, modes[m * size], _NONE)
        count += any_lane(matters)
    for a in range(q):
        work.mode[a] = modes[1 + a]
    return count


@routine
def place_nodes(
    work: Work,
    q: int,
    modes: Table,
    count: int,
    points: Table,
    r: int,
    nodes: int,
    placed: Table,
    log_weights: Table,
) -> None:
    """Write a copy of the rule around each of `count` modes, in the z of the first.

    `log_weights` starts with the rule's, and takes those of all the `placed` nodes.
    """
    size, small = record_size(q), record_size(r)
    in_z = part(modes, MODES * size, 1)  # the modes again, on the first r axes of z
    root, hessian = part(work.scratch, q * q, r), part(work.scratch, 2 * q * q, q)
    for m in range(count):
        mode, out = part(modes, m * size, 1), part(in_z, m * small, 1)
        sandwich(work.basis, part(mode, 1 + q, q), hessian, work.scratch, q, PLAIN)
        out[0] = where(mode[0] > 0.5 * _NONE, exp(mode[0] - modes[0]), 0.0)
        for d in range(r):
            # B' H B = I at the first mode, so B' H inverts B.
            total = 0.0
            for a in range(q):
                for c in range(q):
                    total += (
                        work.basis[a, d] * modes[1 + q + a * q + c] * (mode[1 + c] - modes[1 + c])
                    )
            out[1 + d] = total
            for c in range(r):
                out[1 + r + d * r + c] = hessian[d, c] if m else 1.0 * (c == d)
    for m in range(count - 1, -1, -1):  # the first copy overwrites the rule's own weights
        mode, factor = part(in_z, m * small, 1), part(work.scratch, 0, r)
        for i in range(r * r):
            factor[i] = mode[1 + r + i]
        cholesky(factor, r)
        log_volume = inverse_root(factor, root, r)
        for k in range(nodes):
            z, change = part(placed, (m * nodes + k) * r, 1), log_volume
            for a in range(r):
                z[a] = mode[1 + a]
                for c in range(a, r):
                    z[a] += root[a, c] * points[k, c]
                change += 0.5 * (points[k, a] * points[k, a] - z[a] * z[a])
            own, total = lanes(0.0), lanes(0.0)
            for other in range(count):
                bump = part(in_z, other * small, 1)
                height = 1.0 / (1.0 + _squared_distance(bump, z, r) / 16.0)
                for _ in range(2):
                    height *= height
                total += bump[0] * height
                own = bump[0] * height if other == m else own
            weight = log_weights[k] + change + log(own / total + 1e-300)
            log_weights[m * nodes + k] = where(mode[0], weight, _NONE)


@routine
def has_one_mode(modes: Table, q: int) -> Lanes:
    return modes[record_size(q)] < 0.5 * _NONE


@register_jitable
def mixture_size(q: int) -> int:
    """Count the cells that `find_other_modes` and `place_nodes` need for their modes."""
    return 2 * MODES * (1 + q + q * q) + LOADING + 2 * q
