"""The part of the log integrand that is exactly quadratic: constant + h'b - b'Pb / 2.

The prior of b, normal markers, observed events and families' normalisers all fold into it.
"""

from .._model.slots import (
    EVENT,
    EXTRA,
    FIRST,
    LOADING,
    NORMAL,
    OFFSET,
    SECOND,
    SERIAL,
    VALUE,
    WEIGHT,
)
from .._simd.compilation import routine
from .._simd.lanes import Lanes, Table, call_density, exp, lane_sum, log, part, sqrt
from .._simd.matrices import B_TRANSPOSED, B_UPPER, cholesky, inverse_root, product, sandwich
from .._simd.special import LOG_ROOT_TWO_PI
from .._typing import Floats, Ints
from .layout import HIGH, KIND, LOW, NORMALISER, Work


@routine
def _prior_root(spread: Floats, q: int, root: Table, scratch: Table) -> Lanes:
    """Write R, for which R R' = D^-1, and return -log |D| / 2."""
    pair = q
    for i in range(q):
        scratch[i, i] = spread[i] * spread[i]
        for j in range(i + 1, q):
            scratch[j, i] = spread[i] * spread[j] * spread[pair]
            pair += 1
    cholesky(scratch, q)
    return inverse_root(scratch, root, q)


@routine
def prior_precision(spread: Floats, q: int, out: Table, scratch: Table) -> Lanes:
    """Write D^-1, from the sds and correlations in `spread`, and return -log |D| / 2."""
    root = part(scratch, q * q, q)
    log_determinant = _prior_root(spread, q, root, scratch)
    product(root, root, out, q, q, q, B_TRANSPOSED)
    return log_determinant


@routine
def prior_gradient(
    spread: Floats, q: int, root: Table, bar: Table, weight: Lanes, scratch: Table, out: Floats
) -> None:
    """Add the derivatives by the sds and correlations, given `bar`, those by D^-1 = R R'.

    L also holds -log |D| / 2, `weight` times. As d(D^-1) = -D^-1 dD D^-1,

        G = dL/dD = -R (R' bar R + weight I / 2) R'

    and `by_covariance` is 2 G_ij. With D_ij = sd_i sd_j r_ij and r_ii = 1,

        dL/dsd_i = sum_j 2 G_ij sd_j r_ij,    dL/dr_ij = 2 G_ij sd_i sd_j

    Products with D^-1 itself would square the rounding error of a nearly singular D.
    `bar` and `root` are overwritten.
    """
    _prior_root(spread, q, root, scratch)
    sandwich(root, bar, bar, scratch, q, B_UPPER)
    for i in range(q):
        bar[i, i] += 0.5 * weight
    sandwich(root, bar, bar, scratch, q, B_UPPER | B_TRANSPOSED)
    pair = q
    for i in range(q):
        for j in range(i, q):
            by_covariance = -2.0 * lane_sum(bar[i, j])
            if i == j:
                out[i] += by_covariance * spread[i]
            else:
                out[i] += by_covariance * spread[j] * spread[pair]
                out[j] += by_covariance * spread[i] * spread[pair]
                out[pair] += by_covariance * spread[i] * spread[j]
                pair += 1


@routine
def _decorrelate(rows: Table, top: int, end: int, low: int, high: int) -> None:
    """Replace each serially correlated row by its innovation given the row before."""
    for j in range(end - 1, top, -1):
        rho = exp(-rows[j, VALUE] / rows[j, SECOND])
        rows[j, FIRST] *= sqrt(1.0 - rho * rho)
        rows[j, OFFSET] -= rho * rows[j - 1, OFFSET]
        for d in range(LOADING + low, LOADING + high):
            rows[j, d] -= rho * rows[j - 1, d]


@routine
def _decorrelate_gradient(rows: Table, bar: Table, top: int, end: int, low: int, high: int) -> None:
    """Turn derivatives by the innovations into those by the rows, and restore each c and a.

    With x = (c, a) and rho = exp(-VALUE / range), `_decorrelate` makes y_j = x_j - rho x_(j-1),
    whose sd is s = sd sqrt(1 - rho^2). With rho_j for the rho of row j,

        dL/drho = -dL/ds s rho / (1 - rho^2) - x_(j-1)' dL/dy_j
        dL/drange = dL/drho rho VALUE / range^2
        dL/dsd = dL/ds sqrt(1 - rho^2)
        dL/dx_j = dL/dy_j - rho_(j+1) dL/dy_(j+1)

    The last is taken for c alone, since a marker's loadings are data.
    """
    for j in range(top + 1, end):
        gap = rows[j, VALUE] / rows[j, SECOND]
        rho = exp(-gap)
        by_rho = -bar[j, FIRST] * rows[j, FIRST] * rho / (1.0 - rho * rho)
        bar[j, FIRST] *= sqrt(1.0 - rho * rho)
        # Going up the rows restores each one before the next needs it.
        for d in range(low - 1, high):
            slot = OFFSET if d < low else LOADING + d
            by_rho -= bar[j, slot] * rows[j - 1, slot]
            rows[j, slot] += rho * rows[j - 1, slot]
        bar[j - 1, OFFSET] -= rho * bar[j, OFFSET]
        bar[j, SECOND] = by_rho * rho * gap / rows[j, SECOND]


@routine
def _normaliser(rows: Table, j: int, address: int) -> tuple[Lanes, ...]:
    given = rows[j, VALUE], rows[j, EXTRA], rows[j, FIRST], rows[j, SECOND]
    return call_density(address, rows[j, OFFSET], *given)


@routine
def collapse(work: Work, q: int, first: Ints, groups: Ints) -> Lanes:
    """Add the normal and event rows to P and h, and return their constant."""
    rows, precision, shift = work.rows, work.precision, work.shift
    constant = 0.0
    for g in range(len(groups)):
        kind, low, high = groups[g, KIND], groups[g, LOW], groups[g, HIGH]
        if kind < EVENT:
            for j in range(first[g], first[g + 1] if groups[g, NORMALISER] else 0):
                constant += rows[j, WEIGHT] * _normaliser(rows, j, groups[g, NORMALISER])[0]
            continue
        if kind == SERIAL:
            _decorrelate(rows, first[g], first[g + 1], low, high)
        for j in range(first[g], first[g + 1]):
            weight, offset = rows[j, WEIGHT], rows[j, OFFSET]
            if kind == EVENT:
                constant += weight * offset
                for a in range(low, high):
                    shift[a] += weight * rows[j, LOADING + a]
                continue
            sd = rows[j, FIRST]
            tau = weight / (sd * sd)
            constant -= 0.5 * tau * offset * offset
            constant -= weight * rows[j, EXTRA] * (log(sd) + LOG_ROOT_TWO_PI)
            for a in range(low, high):
                scaled = tau * rows[j, LOADING + a]
                shift[a] -= scaled * offset
                for b in range(low, high):
                    precision[a, b] += scaled * rows[j, LOADING + b]
    return constant


@routine
def collapse_gradient(
    work: Work, first: Ints, groups: Ints, shift_bar: Table, precision_bar: Table
) -> None:
    """Write the derivatives by the normal and event rows, given those by h and P.

    An event of weight w adds w c to the constant and w a to h, so dL/dc = w and dL/da = w dL/dh.

    A normal row for n values, with tau = w / sd^2, adds -tau c^2 / 2 - w n log(sd) to the
    constant, -tau c a to h, and tau a a' to P. With fitted = a' dL/dh and spread = a' dL/dP a,

        dL/dc = -tau (c + fitted)
        dL/da = tau (2 dL/dP a - c dL/dh)
        dL/dsd = (tau (c^2 + 2 c fitted - 2 spread) - w n) / sd

    For an exact rule, the inner bracket of the last is the mean squared residual, E (c + a'b)^2.
    A family's normaliser is in the constant, so its derivatives are added as they are.
    """
    rows, bar = work.rows, work.rows_bar
    for g in range(len(groups)):
        kind, low, high = groups[g, KIND], groups[g, LOW], groups[g, HIGH]
        for j in range(first[g], first[g + 1]):
            weight, offset = rows[j, WEIGHT], rows[j, OFFSET]
            if kind == EVENT:
                bar[j, OFFSET] = weight
                for a in range(low, high):
                    bar[j, LOADING + a] = weight * shift_bar[a]
            elif groups[g, NORMALISER]:
                _, _, _, by_first, by_second = _normaliser(rows, j, groups[g, NORMALISER])
                bar[j, FIRST] += weight * by_first
                bar[j, SECOND] += weight * by_second
            elif kind >= NORMAL:
                root = 1.0 / rows[j, FIRST]
                tau = weight * root * root
                fitted, spread = 0.0, 0.0
                for a in range(low, high):
                    total = 0.0
                    for b in range(low, high):
                        total += precision_bar[a, b] * rows[j, LOADING + b]
                    fitted += shift_bar[a] * rows[j, LOADING + a]
                    spread += total * rows[j, LOADING + a]
                    bar[j, LOADING + a] = tau * (2.0 * total - offset * shift_bar[a])
                bar[j, OFFSET] = -tau * (offset + fitted)
                square = offset * (offset + 2.0 * fitted) - 2.0 * spread
                bar[j, FIRST] = root * (tau * square - weight * rows[j, EXTRA])
        if kind == SERIAL:
            _decorrelate_gradient(rows, bar, first[g], first[g + 1], low, high)
