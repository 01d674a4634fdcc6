"""The one integral, for every block of units.

    I = integral of exp(h'b - b'Pb / 2 + sum over rows j of g_j(c_j + a_j'b)) db

It serves the likelihood, its gradient, subjects' effects and risk predictions. It takes the model
as data, so it compiles once for every model.
"""

import math

import numpy as np

from .._model.slots import FORECAST
from .._simd.compilation import entry_point, routine
from .._simd.lanes import WIDTH, Lanes, Table, lane_sum, lanes, part, table, where
from .._simd.matrices import fill
from .._simd.turns import wait_for_turn
from .._typing import Floats, Ints
from .adjoint import differentiate
from .curved import mark_directions
from .expansion import clear, contract, expand
from .gaussian import collapse, collapse_gradient, prior_gradient, prior_precision
from .layout import (
    DRAW,
    GRADIENT,
    IS_EXPOSURE,
    KIND,
    LENGTH,
    MEAN,
    NODES,
    POINTS_GRADIENT,
    POOLED,
    POSTERIOR,
    REWEIGH,
    ROBUST,
    SHARES,
    TABLE,
    General,
    carve,
    work_size,
)
from .mixture import MODES, find_other_modes, has_one_mode, mixture_size, place_nodes
from .nested import nest_nodes
from .nodes import (
    change_variables,
    choose_effects,
    sum_nodes,
    write_nodes,
    write_posterior,
)
from .placement import ascend, rotate, standardise, start_search


def memory_size(
    rows: int, q: int, groups: int, terms: int, operations: int, nodes: int, modes: int
) -> int:
    """Count the cells of work space that `integrate` needs."""
    own = 2 * terms + (2 * q + 1) * q + groups * rows + nodes * (modes + 1) * (q + 1)
    return own + work_size(rows, q, operations) + mixture_size(q)


@routine
def _add_block(
    by_block: Table,
    weight: Lanes,
    terms: Ints,
    static: Floats,
    factors: Floats,
    totals: Table,
    factors_bar: Floats,
    q: int,
    spare: Floats,
) -> None:
    """Add `weight` times a block's derivatives, by its terms' coefficients and by P, to `totals`.

    A coefficient that differs between lanes adds to `factors_bar` instead.
    """
    for i in range(len(terms), len(terms) + q * q):
        totals[i] += weight * by_block[i]
    for t in range(len(terms)):
        if terms[t, 4] < 0:
            totals[t] += weight * by_block[t]
            continue
        table(spare)[0] = weight * by_block[t]
        for lane in range(WIDTH):
            second = terms[t, 3] + int(static[terms[t, 4], lane])
            factors_bar[terms[t, 2]] += spare[lane] * factors[second]
            factors_bar[second] += spare[lane] * factors[terms[t, 2]]


@entry_point
def integrate(
    params: Floats,
    groups: Ints,
    terms: Ints,
    constants: Floats,
    data: Floats,
    extents: Ints,
    most_rows: int,
    q: int,
    covariance: Ints,
    outer: Ints,
    points: Floats,
    offsets: Ints,
    log_weights: Floats,
    corrections: Floats,
    tolerance: float,
    rotated: bool,
    starts: Floats,
    draws: Floats,
    lane_draws: Ints,
    task: int,
    unit_weights: Floats,
    memory: Floats,
    log_integrals: Floats,
    extra: Floats,
    kept: Floats,
    general: General,
    in_python: Ints,
) -> Floats:
    """Write each unit's log integral, and return the gradient of their weighted sum.

    Parameters
    ----------
    params : (parameters,)
    groups : (groups, any)
        See `layout`.
    terms : (terms, 5)
        Slot, column, and two indices into [params, 1, log params]. Their product is the
        term's coefficient. If the fifth is not -1, that static column is added to the second.
    constants : (operations, 2)
        Those of the curves.
    data, extents : (cells, WIDTH) and (blocks, tables + 1, 2)
        See `expansion.expand`.
    covariance : (q (q + 1) / 2,)
        The positions of D's sds and correlations in `params`, or -1 for 0.
    outer : (any,)
        The effects on log sigma. See `nested`.
    points, offsets, log_weights : (any, r, WIDTH), (blocks,) and (nodes,)
        A block's nodes start at its offset in `points`.
    corrections : (any, WIDTH)
        Empty, or a term of the log weight for each of the `points`.
    tolerance
        If positive, the points are standard normal nodes, and go around the mode, which is found
        to this tolerance. If 0, they are values of b, and their weights are its prior.
    starts : (blocks, q, WIDTH)
        If not empty, each search for a mode starts here, and no other modes are sought.
    draws, lane_draws : (draws, 2 parameters + 1 + q q) and (blocks, WIDTH)
        If not empty, each lane has its own draw of the parameters in place of `params`. A draw is
        [params, 1, log params] and then D^-1. The log integrals then lack the term -log |D| / 2,
        and there is no gradient.
    unit_weights : (blocks, WIDTH)
        Weights for the gradient, or for DRAW, uniform random numbers.
    log_integrals : (blocks, WIDTH)
    extra : (blocks, any, WIDTH)
        Takes b (MEAN, DRAW), the nodes' shares (SHARES), the gradient by each node's log weight
        and coordinates (POINTS_GRADIENT), each node's weight and b (NODES), or its share and b
        (POSTERIOR).
    kept : (blocks or 1, terms + q q, WIDTH)
        Takes each unit's own derivatives, which REWEIGH reads.
    in_python : (1,)
        See `turns`.
    """
    in_python[0] = 0
    size, nodes, r, adaptive = len(params), len(log_weights), points.shape[1], tolerance > 0
    factors, factors_bar = np.empty(2 * size + 1), np.empty(2 * size + 1)
    gradient, spare = np.empty(size), np.empty(WIDTH)
    coefficients, totals = table(memory), part(table(memory), len(terms), 1)
    first = np.empty(len(groups) + 1, np.intp)
    factors[size] = 1.0
    for i in range(size):
        factors[i], factors[size + 1 + i] = params[i], math.log(abs(params[i]) + 1e-300)
        factors_bar[i] = factors_bar[size + 1 + i] = 0.0
    for t in range(len(terms)):
        coefficients[t] = factors[terms[t, 2]] * factors[terms[t, 3]]
    fill(totals, len(terms) + q * q, 0.0)

    work, rest = carve(part(totals, len(terms) + q * q, 1), most_rows, q, len(constants))
    for i in range(len(constants)):
        work.constants[i, 0], work.constants[i, 1] = constants[i, 0], constants[i, 1]
    prior, shift_bar = part(rest, 0, q), part(rest, q * q, 1)
    pooled = part(shift_bar, q, most_rows)
    modes = part(pooled, len(groups) * most_rows, 1)
    most_modes, is_nested = 1, adaptive and nodes > 1 and 0 < len(outer) <= r
    rotated = rotated or is_nested
    for g in range(len(groups)):
        is_curved = groups[g, LENGTH] and (groups[g, IS_EXPOSURE] or not is_nested)
        if (groups[g, ROBUST] or is_curved) and adaptive and nodes > 1 and not len(starts):
            most_modes = MODES
    shares = part(modes, mixture_size(q), 1)
    slopes = part(
        shares, nodes * (most_modes + 1), r
    )  # or, with several modes, the nodes around them
    fill(prior, q * q, 0.0)
    spread, spread_bar = np.empty(len(covariance)), np.empty(len(covariance))
    for i in range(len(covariance)):
        spread[i], spread_bar[i] = params[covariance[i]] if covariance[i] >= 0 else 0.0, 0.0
    by_draw, prior_constant = len(lane_draws) > 0, lanes(0.0)
    if adaptive and not by_draw:
        prior_constant = prior_precision(spread, q, prior, work.scratch)
    cells, weights, results = table(data), table(unit_weights), table(log_integrals)

    total_weight = lanes(0.0)
    for block in range(len(extents)):
        extent, weight = extents[block], weights[block]
        static, own = data[extent[-1, 0] :], part(table(kept), block % len(kept) * kept.shape[1], 1)
        total_weight += weight
        if task == REWEIGH:
            _add_block(own, weight, terms, static, factors, totals, factors_bar, q, spare)
            continue
        first[0] = 0
        active = placed = first[0]  # with a literal 0, numba compiles their users twice
        for g in range(len(groups)):
            count = extent[groups[g, TABLE], 1]
            first[g + 1] = first[g] + (min(count, 1) if groups[g, POOLED] else count)
            active = first[g + 1] if groups[g, KIND] < FORECAST else active
            placed = first[g + 1] if groups[g, KIND] <= FORECAST else placed
        for t in range(len(terms)):
            for lane in range(WIDTH if terms[t, 4] >= 0 or by_draw else 0):
                second = terms[t, 3] + (int(static[terms[t, 4], lane]) if terms[t, 4] >= 0 else 0)
                if by_draw:
                    draw = lane_draws[block, lane]
                    memory[t, lane] = draws[draw, terms[t, 2]] * draws[draw, second]
                else:
                    memory[t, lane] = factors[terms[t, 2]] * factors[second]
        for i in range(q * q if by_draw else 0):
            for lane in range(WIDTH):
                spare[lane] = draws[lane_draws[block, lane], len(factors) + i]
            prior[i] = table(spare)[0]
        expand(work.rows, q, first, groups, terms, coefficients, cells, extent, pooled)
        for i in range(q * q):
            work.precision[i] = prior[i]
        fill(work.shift, q, 0.0)
        value = prior_constant + collapse(work, q, first, groups)
        found, log_volume = 1, lanes(0.0)
        if adaptive:
            for a in range(q if len(starts) else 0):
                work.mode[a] = table(starts)[block * q + a]
            if not len(starts):
                start_search(work, q, first, groups)
            if general is not None and most_modes > 1:
                ascend(work, q, first, groups, tolerance, general)
                found = find_other_modes(work, q, first, groups, modes, is_nested)
            log_volume = ascend(work, q, first, groups, tolerance, general)
            value += log_volume
        else:
            fill(work.mode, q, 0.0)
            fill(work.u, 3 * placed, 0.0)
            for i in range(q * q):
                work.basis[i] = 0.0 if i % (q + 1) else 1.0
        standardise(work, q, first, groups)
        if rotated:
            if general is not None and work.operations:
                mark_directions(work, q, first, groups, 1.0)
            rotate(work, q, placed, r, outer)
        if general is not None and work.operations:
            mark_directions(work, q, first, groups, 0.0)
        z = part(table(points), offsets[block] * r, r)
        value += change_variables(work, q, r, rotated)
        for k in range(nodes):
            shares[k] = log_weights[k]
        for k in range(nodes if len(corrections) else 0):
            shares[k] += table(corrections)[offsets[block] + k]
        # Nested nodes go after any copies of the rule, and replace the first where it is alone.
        last = found * nodes if found > 1 else 0
        for k in range(nodes if is_nested else 0):
            shares[last + k] = shares[k]
        is_alone = has_one_mode(modes, q)
        if general is not None and found > 1:
            place_nodes(work, q, modes, found, z, r, nodes, slopes, shares)
        if general is not None and is_nested:
            nested, weighed = part(slopes, last * r, r), part(shares, last, 1)
            nest_nodes(work, q, len(outer), first, groups, z, r, nodes, nested, weighed, modes)
            for k in range(nodes if last else 0):
                shares[k] = where(is_alone, weighed[k], shares[k])
                for a in range(r):
                    slopes[k, a] = where(is_alone, nested[k, a], slopes[k, a])
        z = slopes if found > 1 or is_nested else z
        used = nodes * found
        if task & NODES:
            write_nodes(
                work,
                q,
                z,
                used,
                shares,
                log_volume,
                part(table(extra), block * extra.shape[1], q + 1),
            )
            continue
        value += sum_nodes(
            work, q, first, groups, z, r, used, adaptive, task, shares, slopes, general
        )
        results[block] = value

        out = part(table(extra), block * extra.shape[1], 1)
        if task & POSTERIOR:
            write_posterior(work, q, z, r, used, shares, part(out, 0, q + 1))
        elif task & (MEAN | DRAW):
            choose_effects(work, q, z, r, used, shares, weight, task == DRAW, out)
        elif task & SHARES:
            for k in range(nodes):
                out[k] = shares[k]
        elif task & GRADIENT:
            precision_bar = part(own, len(terms), q)
            clear(work.rows_bar, first, groups)
            differentiate(
                work,
                q,
                r,
                first,
                groups,
                active,
                used,
                adaptive,
                rotated,
                shift_bar,
                precision_bar,
                general,
            )
            collapse_gradient(work, first, groups, shift_bar, precision_bar)
            contract(work.rows_bar, first, groups, terms, own, cells, extent, pooled, work.rows)
            _add_block(own, weight, terms, static, factors, totals, factors_bar, q, spare)
            for k in range(nodes if task & POINTS_GRADIENT else 0):
                out[k * (r + 1)] = weight * shares[k]
                for a in range(r):
                    out[k * (r + 1) + 1 + a] = weight * shares[k] * slopes[k, a]

    for t in range(len(terms)):
        by_coefficient = lane_sum(totals[t])
        factors_bar[terms[t, 2]] += by_coefficient * factors[terms[t, 3]]
        factors_bar[terms[t, 3]] += by_coefficient * factors[terms[t, 2]]
    for i in range(size):
        gradient[i] = factors_bar[i] + factors_bar[size + 1 + i] / (abs(params[i]) + 1e-300)
    if adaptive and not by_draw:
        prior_gradient(
            spread, q, prior, part(totals, len(terms), q), total_weight, work.scratch, spread_bar
        )
        for i in range(len(covariance)):
            if covariance[i] >= 0:
                gradient[covariance[i]] += spread_bar[i]
    wait_for_turn(in_python)
    return gradient
