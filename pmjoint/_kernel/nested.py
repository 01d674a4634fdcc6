"""Nodes for an integrand with effects on log sigma, which is a funnel around its mode.

Given those outer effects, it is nearly normal in the inner ones, with a mean and a width that
depend on them. So the outer nodes follow their own marginal, by Laplace's approximation over the
inner effects, and each has its own inner rule. See `placement.rotate` for the axes of z.
"""

from .._simd.compilation import routine
from .._simd.lanes import Lanes, Table, any_lane, lanes, log, part, sqrt
from .._simd.matrices import PLAIN, cholesky, fill, inverse_root, mirror, sandwich, solve
from .._typing import Ints
from .curved import mark_directions
from .layout import GENERAL, Work
from .placement import expand_at_mode

_SPAN = 1.5  # sds, between the three points whose parabola places the outer nodes
_FURTHEST, _MOST_CURVED = 4.0, 4.0  # that parabola's peak in sds, and its curvature or flatness


@routine
def _given_outer(
    work: Work, q: int, r: int, outer: int, first: Ints, groups: Ints, z: Table, space: Table
) -> tuple[Lanes, Lanes]:
    """Put the inner z at their mode, given the outer. Return the log marginal, and log |B|.

    `space` begins with the joint mode, and then takes B, the root of their covariance.
    """
    inner = r - outer
    root, hessian = part(space, q, inner), part(space, q + q * q, q)
    gradient, factor, step = (
        part(hessian, q * q, 1),
        part(work.scratch, 0, inner),
        part(z, outer, 1),
    )
    for a in range(q):
        work.mode[a] = space[a]
        for d in range(outer):
            work.mode[a] += work.basis[a, d] * z[d]
    value = expand_at_mode(work, q, first, groups, gradient, hessian, GENERAL)
    mirror(hessian, q)
    sandwich(work.basis, hessian, hessian, work.scratch, q, PLAIN)
    for i in range(inner):
        step[i] = 0.0
        for a in range(q):
            step[i] += work.basis[a, outer + i] * gradient[a]
        for j in range(i + 1):
            factor[i, j] = hessian[outer + i, outer + j]
    cholesky(factor, inner)
    value += 0.5 * solve(factor, step, inner)
    log_volume = inverse_root(factor, root, inner)
    return value + log_volume, log_volume


@routine
def nest_nodes(
    work: Work,
    q: int,
    outer: int,
    first: Ints,
    groups: Ints,
    points: Table,
    r: int,
    nodes: int,
    placed: Table,
    log_weights: Table,
    space: Table,
) -> None:
    """Move a rule's `points` to `placed`, and change its `log_weights` to match."""
    inner = r - outer
    root, z = part(space, q, inner), part(space, 2 * q + 2 * q * q, 1)
    centre, width = part(z, q, 1), part(z, 2 * q, 1)
    for a in range(q):
        space[a] = work.mode[a]
    fill(z, r, 0.0)
    middle, log_volume = _given_outer(work, q, r, outer, first, groups, z, space)
    log_width = lanes(0.0)
    for d in range(outer):
        z[d] = _SPAN
        above = _given_outer(work, q, r, outer, first, groups, z, space)[0]
        z[d] = -_SPAN
        below = _given_outer(work, q, r, outer, first, groups, z, space)[0]
        z[d] = 0.0
        curvature = (2.0 * middle - above - below) / _SPAN**2
        curvature = min(max(curvature, 1.0 / _MOST_CURVED), _MOST_CURVED)
        centre[d] = min(max((above - below) / (2.0 * _SPAN * curvature), -_FURTHEST), _FURTHEST)
        width[d] = 1.0 / sqrt(curvature)
        log_width += log(width[d])
    for k in range(nodes):
        is_new = k == 0
        for d in range(outer):
            z[d] = placed[k, d] = centre[d] + width[d] * points[k, d]
            is_new = is_new or any_lane(abs(points[k, d] - points[k - 1, d]) > 0.0)
        if is_new:
            log_volume = _given_outer(work, q, r, outer, first, groups, z, space)[1]
        for i in range(inner):
            placed[k, outer + i] = z[outer + i]
            for j in range(i, inner):
                placed[k, outer + i] += root[i, j] * points[k, outer + j]
        log_weights[k] += log_width + log_volume
        for d in range(r):
            log_weights[k] += 0.5 * (points[k, d] * points[k, d] - placed[k, d] * placed[k, d])
    # The adjoint reads the rows' derivatives at the joint mode.
    fill(z, r, 0.0)
    _given_outer(work, q, r, outer, first, groups, z, space)
    mark_directions(work, q, first, groups, 0.0)
