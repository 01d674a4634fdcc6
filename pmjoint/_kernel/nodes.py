"""The sum over the nodes, and the means taken under it."""

from .._model.slots import CURVED, EXPOSURE, FIRST, FORECAST, SECOND, WEIGHT
from .._simd.compilation import routine
from .._simd.lanes import Lanes, Table, exp, lanes, log, part, where
from .._simd.matrices import A_TRANSPOSED, B_UPPER, PLAIN, fill, product, sandwich
from .._simd.special import LOG_ROOT_TWO_PI
from .._typing import Ints
from .curved import curved_terms
from .layout import DENSITY, GRADIENT, KIND, POINTS_GRADIENT, General, Work
from .placement import density


@routine
def change_variables(work: Work, q: int, r: int, rotated: bool) -> Lanes:
    """Write the Gaussian part in terms of z, and return its value at z = 0.

    Only the first `r` axes vary, so the precision needs only those columns.
    """
    value = 0.0
    fill(work.linear, q, 0.0)
    for a in range(q):
        total = work.shift[a]
        for c in range(q):
            total -= work.precision[a, c] * work.mode[c]
        value += 0.5 * work.mode[a] * (total + work.shift[a])
        for d in range(q):
            work.linear[d] += total * work.basis[a, d]
    form = PLAIN if rotated else B_UPPER
    if r == q:
        sandwich(work.basis, work.precision, work.quadratic, work.scratch, q, form)
    else:
        product(work.precision, work.basis, work.scratch, q, r, q, form)
        product(work.basis, work.scratch, work.quadratic, q, r, q, A_TRANSPOSED)
    return value


@routine
def sum_nodes(
    work: Work,
    q: int,
    first: Ints,
    groups: Ints,
    points: Table,
    r: int,
    nodes: int,
    adaptive: bool,
    task: int,
    shares: Table,
    slopes: Table,
    general: General,
) -> Lanes:
    """Return the log of the weighted sum over `points`, which vary the first `r` axes of z.

    `shares` holds the nodes' log weights, which are replaced by their shares of the sum. If `task`
    asks, it writes the means in `work`, and the log integrand's gradient at each node in `slopes`.
    """
    rows = work.rows
    s = work.s
    at_node = work.at_node
    expected = work.expected
    moments = work.moments
    exposures = families = count = last = 0
    while last < len(groups) and groups[last, KIND] < FORECAST:
        if groups[last, KIND] == EXPOSURE:
            exposures = first[last + 1]
        if groups[last, KIND] < CURVED:
            families = first[last + 1]
        last += 1
        count = first[last]
    fill(expected, count * (3 + q), 0.0)
    fill(moments, (q + 1) * q, 0.0)
    largest, total, next_axis = lanes(-1e300), lanes(0.0), min(r - 1, 1)
    for k in range(nodes):
        z = part(points, k * r, 1)
        value = shares[k]
        for a in range(r):
            slope = work.linear[a]
            for c in range(r):
                slope -= work.quadratic[a, c] * z[c]
            # An adaptive rule's weights are for a standard normal, whose density is divided out.
            value += 0.5 * z[a] * (slope + work.linear[a] + (z[a] if adaptive else 0.0))
            if task & POINTS_GRADIENT:
                slopes[k, a] = slope
        # The first two axes are written out, since most rules have no more.
        z0, z1 = z[0], z[next_axis] * next_axis
        for j in range(count):
            u = work.u[j, 0] + s[j, 0] * z0 + s[j, next_axis] * z1
            for a in range(2, r):
                u += s[j, a] * z[a]
            if j < exposures:
                u = -rows[j, WEIGHT] * exp(u)
                value += u
            at_node[j, 0] = u
        for g in range(last):
            for j in range(max(first[g], exposures), min(first[g + 1], families)):
                term, at_node[j, 0], _, at_node[j, 1], at_node[j, 2] = density(
                    rows, j, groups[g, DENSITY], at_node[j, 0], rows[j, FIRST], rows[j, SECOND]
                )
                value += term
        if general is not None and work.operations:
            value += curved_terms(work, first, groups, 0.0)
        shares[k] = value
        # The sums are kept relative to the largest node so far.
        ratio = exp(-abs(value - largest))
        keep, share = where(value > largest, ratio, 1.0), where(value > largest, 1.0, ratio)
        largest = max(value, largest)
        total = keep * total + share
        if not task & GRADIENT:
            continue
        for j in range(count):
            weighted = share * at_node[j, 0]
            expected[j, 0] = keep * expected[j, 0] + weighted
            expected[j, 3] = keep * expected[j, 3] + weighted * z0
            if r > 1:
                expected[j, 4] = keep * expected[j, 4] + weighted * z1
        for j in range(exposures, families):
            for c in range(1, 3):
                expected[j, c] = keep * expected[j, c] + share * at_node[j, c]
        for a in range(r):
            weighted = share * z[a]
            moments[q, a] = keep * moments[q, a] + weighted
            for c in range(r):
                moments[a, c] = keep * moments[a, c] + weighted * z[c]
            for j in range(count if a > 1 else 0):
                expected[j, 3 + a] = keep * expected[j, 3 + a] + weighted * at_node[j, 0]
            if task & POINTS_GRADIENT:
                for j in range(count):
                    slopes[k, a] += s[j, a] * at_node[j, 0]
    result = largest + log(total)
    if task:
        for k in range(nodes):
            shares[k] = exp(shares[k] - result)
        scale = 1.0 / total
        for i in range(count * (3 + q)):
            expected[i] *= scale
        for i in range((q + 1) * q):
            moments[i] *= scale
    return result


@routine
def choose_effects(
    work: Work,
    q: int,
    points: Table,
    r: int,
    count: int,
    shares: Table,
    uniform: Lanes,
    draw: bool,
    out: Table,
) -> None:
    """Write the mean of b, or if `draw`, the node at which the shares add up to `uniform`."""
    z = work.scratch
    fill(z, r, 0.0)
    for k in range(count):
        for a in range(r):
            point = points[k, a]
            z[a] = where(uniform < 0.0, z[a], point) if draw else z[a] + shares[k] * point
        uniform -= shares[k]
    for a in range(q):
        total = work.mode[a]
        for d in range(r):
            total += work.basis[a, d] * z[d]
        out[a] = total


@routine
def write_nodes(
    work: Work, q: int, points: Table, count: int, log_weights: Table, log_volume: Lanes, out: Table
) -> None:
    """Write each node's weight for an integral over b, and then b. The points span every axis."""
    for k in range(count):
        total = log_weights[k] + log_volume + q * LOG_ROOT_TWO_PI
        for a in range(q):
            total += 0.5 * points[k, a] * points[k, a]
            out[k, 1 + a] = work.mode[a]
            for d in range(q):
                out[k, 1 + a] += work.basis[a, d] * points[k, d]
        out[k, 0] = exp(total)


@routine
def write_posterior(
    work: Work, q: int, points: Table, r: int, count: int, shares: Table, out: Table
) -> None:
    """Write each node's share of the integral, and then its b."""
    for k in range(count):
        out[k, 0] = shares[k]
        for a in range(q):
            out[k, 1 + a] = work.mode[a]
            for d in range(r):
                out[k, 1 + a] += work.basis[a, d] * points[k, d]
