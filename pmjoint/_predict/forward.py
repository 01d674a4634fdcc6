"""Carries the probabilities of a `Chain` forward in time, for sixteen values of b at once.

Hazards are constant within a step, which is then exact by uniformisation. With Q the matrix of the
step's integrated hazards, any L at least each situation's total, and N ~ Poisson(L), the mean
probabilities over the step are

    occupancy = sum over n of P(N > n) p (I + Q / L)^n / L

and a move's expected number is its source's occupancy times its hazard.

A restart is anywhere in its cell. Far from it, a gap baseline is its mean over those places. Near
it, that would miss clusters of events, and that the survivors are a selection. So there the hazard
is whatever gives the exact mean survival over those places, S_l after l more cells:

    H_l = log(S_(l-1) / S_l),    H_0 = (1 / S_0 - 1) / f

where f is the mean share of its cell that is left after an event. A renewal process then has its
true long-run rate, however wide the cells.
"""

import numpy as np
from scipy.special import roots_sh_legendre

from .._simd.compilation import entry_point, routine
from .._simd.lanes import Lanes, Table, any_lane, exp, lane_sum, lanes, log, part, table, where
from .._simd.matrices import fill
from .._typing import Floats, Ints
from .chain import HAZARD, ORIGIN, RATE, SOURCE, STRIDE, TARGET

# A situation's hazards are scaled down to this total. It then empties in a twentieth of the step.
_STIFFEST = 20.0
_NEGLIGIBLE = 1e-8  # of the whole answer, in one step
_MOST_IN_A_CELL = 1000.0  # events that follow one; the rule below cannot see a shorter gap

NEAR = 12  # cells, from that of the restart, whose hazards are matched to the survival
_FIRST, _LATER = roots_sh_legendre(10), roots_sh_legendre(2)
# Gaps in cells, at which to take the survival. They crowd towards 0, where it may fall at once.
GAPS = np.concatenate([_FIRST[0] ** 4, *(lag + _LATER[0] for lag in range(1, NEAR))])
_WEIGHTS = np.concatenate([4 * _FIRST[0] ** 3 * _FIRST[1], *[_LATER[1]] * (NEAR - 1)])
_BOUNDS = np.searchsorted(GAPS, np.arange(NEAR + 1))


def memory_size(situations: int, moves: int, rates: int) -> int:
    """Count the cells of work space that `propagate` needs."""
    return 5 * situations + moves + rates * (1 + NEAR)


@routine
def _left(hazard: Lanes) -> Lanes:
    """Return the mean share of a cell that is left after an event in it, at this hazard."""
    hazard = max(hazard, 1e-3)
    return 1.0 / (1.0 - exp(-hazard)) - 1.0 / hazard


@routine
def _match(rate: Lanes, totals: Floats, lags: int, repeats: bool, out: Table) -> None:
    """Write H_l, shape (lags,), for `rate` times a baseline with these `totals`."""
    before = first = left = lanes(0.0)
    for lag in range(lags):
        mean = lanes(0.0)
        for j in range(_BOUNDS[lag], _BOUNDS[lag + 1]):
            mean += _WEIGHTS[j] * exp(-rate * totals[j])
        if lag:
            out[lag] = max(log(before / mean), 0.0)
            # The chance of ending in this cell, times `_left`.
            left += where(out[lag] > 1e-4, before - (before - mean) / out[lag], (before - mean) / 2)
        else:
            first = mean
        before = mean
    following = min(max(1.0 / first - 1.0, 0.0), _MOST_IN_A_CELL)
    if repeats:
        out[0] = following * first / (left + before * _left(out[lags - 1]))
    else:
        # It leaves its own share of the cell, so H_0 = following / f(H_0).
        out[0] = following / _left(following / _left(1.5 * following))


@routine
def _occupy(
    situations: int, count: int, moves: Ints, targets: Ints, weight: Lanes, p: Table, size: int
) -> None:
    """Write the occupancy after the probabilities `p`, and cap the hazards of `count` moves."""
    occupancy, term, following = part(p, size, 1), part(p, 2 * size, 1), part(p, 3 * size, 1)
    staying, hazards = part(p, 4 * size, 1), part(p, 5 * size, 1)
    fill(staying, situations, 0.0)
    for t in range(count):
        if targets[t] != moves[t, SOURCE]:
            staying[moves[t, SOURCE]] += hazards[t]
    top = lanes(0.01)
    for c in range(situations):
        top = max(top, staying[c])
    if any_lane(top > _STIFFEST):
        for t in range(count):
            hazards[t] *= _STIFFEST / max(staying[moves[t, SOURCE]], _STIFFEST)
        top = min(top, _STIFFEST)
    scale = 1.0 / top
    chance = exp(-top)
    tail, n = 1.0 - chance, 0
    for c in range(situations):
        staying[c], term[c] = 1.0 - min(staying[c], _STIFFEST) * scale, p[c] * scale
        occupancy[c] = term[c] * tail
    while True:
        n += 1
        chance *= top / n
        tail -= chance
        if not any_lane(tail * scale * weight > _NEGLIGIBLE):
            return
        for c in range(situations):
            following[c] = term[c] * staying[c]
        for t in range(count):
            if targets[t] != moves[t, SOURCE]:
                following[targets[t]] += term[moves[t, SOURCE]] * hazards[t] * scale
        term, following = following, term
        for c in range(situations):
            occupancy[c] += term[c] * tail


@entry_point
def propagate(
    weights: Floats,
    effects: Floats,
    offsets: Floats,
    loadings: Floats,
    bends: Floats,
    bounds: Ints,
    baselines: Floats,
    totals: Floats,
    restarted: Ints,
    cells: Ints,
    widths: Floats,
    reported: Ints,
    start: Ints,
    moves: Ints,
    number: Ints,
    states: Ints,
    situations_by: Ints,
    moves_by: Ints,
    targets: Ints,
    memory: Floats,
    events: Floats,
    occupied: Floats,
) -> None:
    """Add each unit's expected events and state probabilities, weighted over its nodes.

    Parameters
    ----------
    weights, effects : (units, blocks, WIDTH) and (units, blocks, q, WIDTH)
    offsets, loadings : (rows,) and (q, rows)
        A rate in a step is the sum of exp(offset + loading'b) over its rows.
    bends : (blocks, rows, WIDTH)
        What curves add to that, or with no rows, nothing.
    bounds : (units, steps, rates, 2)
        Where those rows begin and end.
    baselines : (units, hazards, cells)
        A gap baseline's mean, that many cells after its restart.
    totals : (units, hazards, len(GAPS))
        Its integral at the `GAPS`.
    restarted : (rates, 2)
        The hazard of a rate that lacks its baseline, or -1, and 1 if its event repeats at once.
    widths : (units, steps, 2)
        Each step's length, and its share of its cell.
    cells, reported : (units, steps)
        Each step's cell, from 1, and 1 if it ends at one of the times.
    start : (units,)
    moves, number, states, situations_by, moves_by
        See `Chain`.
    targets, memory
        Work space: an integer for each move, and `memory_size` cells.
    events, occupied : (units, times, hazards) and (units, times, states + 1)
        `events` takes the increments.
    """
    size, blocks, q = len(states), weights.shape[1], effects.shape[2]
    p, lags = table(memory), min(NEAR, baselines.shape[2])
    occupancy, hazards = part(p, size, 1), part(p, 5 * size, 1)
    rates = part(hazards, len(moves), 1 + NEAR)  # each, and then its H_l in the step
    for node in range(len(weights) * blocks):
        unit, weight, b = node // blocks, table(weights)[node], part(table(effects), node * q, 1)
        if not any_lane(weight):
            continue
        fill(p, size, 0.0)
        p[start[unit]], time = 1.0, 0
        for step in range(cells.shape[1]):
            for a in range(bounds.shape[2]):
                total = lanes(0.0)
                for j in range(bounds[unit, step, a, 0], bounds[unit, step, a, 1]):
                    u = lanes(offsets[j])
                    if bends.shape[1]:
                        u += table(bends)[node % blocks * bends.shape[1] + j]
                    for d in range(q):
                        u += loadings[d, j] * b[d]
                    total += exp(u)
                rates[a, 0] = total
                if restarted[a, 0] >= 0:
                    near, rate = part(rates, a * (1 + NEAR) + 1, 1), total / widths[unit, step, 0]
                    _match(rate, totals[unit, restarted[a, 0]], lags, restarted[a, 1] > 0, near)
                    for lag in range(lags):
                        near[lag] *= widths[unit, step, 1]
            cell = cells[unit, step]
            situations, count = situations_by[cell], moves_by[cell]
            for t in range(count):
                targets[t] = number[moves[t, TARGET] + cell * moves[t, STRIDE]]
                a, lag = moves[t, RATE], cell - moves[t, ORIGIN]
                if not moves[t, ORIGIN]:
                    hazards[t] = rates[a, 0]
                elif lag < NEAR:
                    hazards[t] = rates[a, 1 + lag]
                else:
                    hazards[t] = rates[a, 0] * baselines[unit, moves[t, HAZARD], lag]
            _occupy(situations, count, moves, targets, weight, p, size)
            for t in range(count):
                hazards[t] *= occupancy[moves[t, SOURCE]]
                if targets[t] != moves[t, SOURCE]:
                    p[moves[t, SOURCE]] -= hazards[t]
                    p[targets[t]] += hazards[t]
            for k in range(events.shape[2]):
                total = lanes(0.0)
                for t in range(count):
                    if moves[t, HAZARD] == k:
                        total += hazards[t]
                events[unit, time, k] += lane_sum(weight * total)
            if reported[unit, step]:
                for c in range(situations):
                    occupied[unit, time, states[c]] += lane_sum(weight * p[c])
                time += 1
                if time == events.shape[1]:
                    break
