"""Carries the probabilities of a `Chain` forward in time.

Hazards are constant within a step, which is then exact by uniformisation (Jensen, 1953). With Q
the matrix of the step's integrated hazards, any L at least each situation's total, and
N ~ Poisson(L), the mean probabilities over the step are

    occupancy = sum over n of P(N > n) p (I + Q / L)^n / L

and a move's expected number is its source's occupancy times its hazard.

A restart is anywhere in its cell. Far from it, a gap baseline is its mean over those places. Near
it, that would miss clusters of events, and that the survivors are a selection. So there the hazard
is whatever gives the exact mean survival over those places, S_l after l more cells:

    H_l = log(S_(l-1) / S_l),    H_0 = (1 / S_0 - 1) / f

where f is the mean share of its cell that is left after an event. A renewal process then has its
true long-run rate, however wide the cells.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import roots_sh_legendre

from ..._simd.compilation import entry_point, routine
from ..._simd.lanes import Lanes, Table, any_lane, exp, lanes, log, part, table, where
from ..._simd.matrices import fill
from ..._typing import Floats, Ints
from .rates import RateTable, evaluate, expand, values_of
from .results import NEGLIGIBLE_SHARE, Nodes, Results, add_alive, at

# Columns of the table of moves. A move in cell m leads to number[TARGET + m STRIDE]. Its hazard is
# rates[RATE], times a gap baseline m - ORIGIN cells after its restart if ORIGIN is not 0, times
# shares[SHARE]. It is possible in one PHASE, or always.
SOURCE, TARGET, STRIDE, RATE, ORIGIN, HAZARD, SHARE, PHASE = range(8)
ALWAYS, BEFORE_LANDMARK, AFTER_LANDMARK = range(3)
RESUME = -1  # in place of a hazard: the end of a stay. RATE then says which kind of stay.

# A situation's hazards are scaled down to this total. It then empties in a twentieth of the step.
STIFFEST = 20.0
_NEGLIGIBLE = 1e-8  # of the whole answer, in one step
_MOST_IN_A_CELL = 1000.0  # events that follow one; the rule below cannot see a shorter gap

NEAR = 12  # cells, from that of the restart, whose hazards are matched to the survival
_FIRST, _LATER = roots_sh_legendre(10), roots_sh_legendre(2)
# Gaps in cells, at which to take the survival. They crowd towards 0, where it may fall at once.
GAPS = np.concatenate([_FIRST[0] ** 4, *(lag + _LATER[0] for lag in range(1, NEAR))])
_WEIGHTS = np.concatenate([4 * _FIRST[0] ** 3 * _FIRST[1], *[_LATER[1]] * (NEAR - 1)])
_BOUNDS = np.searchsorted(GAPS, np.arange(NEAR + 1))


class Moves(NamedTuple):
    """A chain's situations and moves, each sorted by the first cell in which it can occur."""

    moves: Ints  # (moves, 8)
    number: Ints  # (situations,)
    states: Ints  # (situations,)
    situations_by: Ints  # (cells + 1,): how many can occur by each cell
    moves_by: Ints
    is_alive: Ints  # (states,)


class Steps(NamedTuple):
    """Each unit's steps in time. They end at the edges of cells, and at the times asked for."""

    start: Ints  # (units,): the first situation
    cells: Ints  # (units, steps): counted from 1
    lengths: Floats  # (units, steps)
    cell_widths: Floats  # (units,)
    is_reported: Ints  # (units, steps): 1 if it ends at the landmark or at a time asked for
    shares: Floats  # (units, any): of the events that do, and that do not, begin each stay
    present_stay: Floats  # (units, steps): the hazard of ending a stay that goes on at the start
    later_stays: Floats  # (units, stays, cells): that of others, by cell since they began


class GapBaselines(NamedTuple):
    """The baselines of hazards whose clocks have restarted, at nodes in the time since then."""

    table: RateTable  # its steps end at each of the `GAPS` and at each whole cell
    lags: Ints  # (steps,): the whole cells before each step
    rising: Floats  # (rows,): how far into its cell each node is
    gap_steps: Ints  # (len(GAPS),): the step that ends at each
    of_rates: Ints  # (rates, 2): a rate's baseline or -1, and 1 if its event can repeat at once


def memory_size(chain: Moves, rates: RateTable, gaps: GapBaselines, columns: int) -> int:
    """Count the cells of work space that `propagate` needs, for results with so many `columns`."""
    for_gaps = len(gaps.table.rates) * (len(GAPS) + 2 + int(gaps.lags[-1]))
    for_steps = len(chain.moves) + len(rates.rates) * (1 + NEAR)
    return 5 * len(chain.states) + for_steps + for_gaps + 3 * columns


@routine
def _left(hazard: Lanes) -> Lanes:
    """Return the mean share of a cell that is left after an event in it, at this hazard."""
    hazard = max(hazard, 1e-3)
    return 1.0 / (1.0 - exp(-hazard)) - 1.0 / hazard


@routine
def _match(rate: Lanes, totals: Table, lags: int, repeats: bool, out: Table) -> None:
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
    if any_lane(top > STIFFEST):
        for t in range(count):
            hazards[t] *= STIFFEST / max(staying[moves[t, SOURCE]], STIFFEST)
        top = min(top, STIFFEST)
    scale = 1.0 / top
    chance = exp(-top)
    tail, n = 1.0 - chance, 0
    for c in range(situations):
        staying[c], term[c] = 1.0 - min(staying[c], STIFFEST) * scale, p[c] * scale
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


@routine
def _integrate_gaps(
    gaps: GapBaselines, unit: int, width: float, memory: Floats, out: Table
) -> None:
    """Write each baseline's integral at the `GAPS`, and then its mean at each lag in cells.

    The restart is anywhere in its cell, and the time anywhere in a later one. So the gap between
    them has a triangular density.
    """
    values, bounds = values_of(gaps.table, memory), gaps.table.bounds
    for a in range(len(gaps.table.rates)):
        for i in range(len(GAPS) + 2 + gaps.lags[-1]):
            out[a, i] = 0.0
        total, gap = lanes(0.0), 0
        for step in range(len(gaps.lags)):
            lag = len(GAPS) + gaps.lags[step]
            for j in range(bounds[unit, step], bounds[unit, step + 1]):
                mass = values[j - bounds[unit, 0], a]
                total += mass
                out[a, lag] += mass * ((1.0 - gaps.rising[j]) / width)
                out[a, lag + 1] += mass * (gaps.rising[j] / width)
            if gap < len(GAPS) and gaps.gap_steps[gap] == step:
                out[a, gap] = total
                gap += 1


@routine
def _step_rates(
    rates: RateTable,
    gaps: GapBaselines,
    steps: Steps,
    unit: int,
    step: int,
    lags: int,
    values: Table,
    baselines: Table,
    out: Table,
) -> None:
    """Write each rate's integral over a step, and for a restarted one its H_l in that step."""
    first, length = rates.bounds[unit, 0], steps.lengths[unit, step]
    for a in range(len(rates.rates)):
        total = lanes(0.0)
        for j in range(rates.bounds[unit, step], rates.bounds[unit, step + 1]):
            total += values[j - first, a]
        out[a, 0] = total
        if gaps.of_rates[a, 0] >= 0:
            near = part(out, a * (1 + NEAR) + 1, 1)
            totals = part(baselines, gaps.of_rates[a, 0] * (len(GAPS) + 2 + gaps.lags[-1]), 1)
            _match(total / length, totals, lags, gaps.of_rates[a, 1] > 0, near)
            for lag in range(lags):
                near[lag] *= length / steps.cell_widths[unit]


@routine
def _step_hazards(
    chain: Moves,
    gaps: GapBaselines,
    steps: Steps,
    unit: int,
    step: int,
    phase: int,
    rates: Table,
    baselines: Table,
    targets: Ints,
    out: Table,
) -> None:
    """Write each move's target, and its hazard integrated over a step."""
    moves, cell = chain.moves, steps.cells[unit, step]
    share_of_cell = steps.lengths[unit, step] / steps.cell_widths[unit]
    for t in range(chain.moves_by[cell]):
        targets[t] = chain.number[moves[t, TARGET] + cell * moves[t, STRIDE]]
        a, lag = moves[t, RATE], cell - moves[t, ORIGIN]
        if moves[t, PHASE] != ALWAYS and moves[t, PHASE] != phase:
            hazard = lanes(0.0)
        elif moves[t, HAZARD] == RESUME and moves[t, ORIGIN]:
            hazard = lanes(steps.later_stays[unit, a, lag] * share_of_cell)
        elif moves[t, HAZARD] == RESUME:
            hazard = lanes(steps.present_stay[unit, step])
        elif not moves[t, ORIGIN]:
            hazard = rates[a, 0]
        elif lag < NEAR:
            hazard = rates[a, 1 + lag]
        else:
            hazard = rates[a, 0] * baselines[gaps.of_rates[a, 0], len(GAPS) + lag]
        out[t] = hazard * steps.shares[unit, moves[t, SHARE]]


@entry_point
def propagate(
    nodes: Nodes,
    chain: Moves,
    steps: Steps,
    rates: RateTable,
    gaps: GapBaselines,
    targets: Ints,
    memory: Floats,
    rates_memory: Floats,
    gaps_memory: Floats,
    results: Results,
) -> None:
    """Add each block's results. The first step that is reported ends at the landmark.

    `targets` is work space with an integer for each move. The three `memory` arrays have
    `memory_size` cells, and those of the two tables of rates.
    """
    size, moves, columns = len(chain.states), chain.moves, results.values.shape[2]
    lags = min(NEAR, len(chain.moves_by) - 1)
    p, values = table(memory), values_of(rates, rates_memory)
    occupancy, hazards = part(p, size, 1), part(p, 5 * size, 1)
    by_rate = part(hazards, len(moves), 1 + NEAR)
    now = part(by_rate, len(rates.rates) * (1 + NEAR), 1)
    before, area = part(now, columns, 1), part(now, 2 * columns, 1)
    baselines = part(now, 3 * columns, len(GAPS) + 2 + gaps.lags[-1])
    for block in range(len(nodes.units)):
        unit = nodes.units[block]
        expand(rates, unit, nodes.draws, nodes.lane_draws[block], rates_memory)
        expand(gaps.table, unit, nodes.draws, nodes.lane_draws[block], gaps_memory)
        evaluate(gaps.table, unit, p, gaps_memory)  # no baseline reads any effect
        _integrate_gaps(gaps, unit, steps.cell_widths[unit], gaps_memory, baselines)
        for node in range(nodes.posterior.shape[1]):
            weight = at(nodes.posterior, block, node)[0]
            if not any_lane(weight > NEGLIGIBLE_SHARE):
                continue
            effects = part(at(nodes.posterior, block, node), 1, 1)
            evaluate(rates, unit, effects, rates_memory)
            fill(p, size, 0.0)
            fill(now, 3 * columns, 0.0)
            p[steps.start[unit]], time = 1.0, 0
            for step in range(steps.cells.shape[1]):
                cell, length = steps.cells[unit, step], steps.lengths[unit, step]
                situations, count = chain.situations_by[cell], chain.moves_by[cell]
                if length > 0:
                    phase = AFTER_LANDMARK if time else BEFORE_LANDMARK
                    _step_rates(rates, gaps, steps, unit, step, lags, values, baselines, by_rate)
                    _step_hazards(
                        chain, gaps, steps, unit, step, phase, by_rate, baselines, targets, hazards
                    )
                    _occupy(situations, count, moves, targets, weight, p, size)
                    for t in range(count):
                        flow = hazards[t] * occupancy[moves[t, SOURCE]]
                        if targets[t] != moves[t, SOURCE]:
                            p[moves[t, SOURCE]] -= flow
                            p[targets[t]] += flow
                        if time and moves[t, HAZARD] != RESUME:
                            now[moves[t, HAZARD]] += flow
                fill(part(now, results.hazards, 1), columns - results.hazards, 0.0)
                for c in range(situations):
                    now[results.hazards + chain.states[c]] += p[c]
                for m in range(columns):
                    if time:
                        area[m] += 0.5 * length * (before[m] + now[m])
                    before[m] = now[m]
                if not steps.is_reported[unit, step]:
                    continue
                alive = lanes(0.0)
                for m in range(columns):
                    at(results.values, block, time)[m] += weight * now[m]
                    at(results.areas, block, time)[m] += weight * area[m]
                    if m >= results.hazards and chain.is_alive[m - results.hazards]:
                        alive += weight * now[m]
                add_alive(results, block, time, node, alive, effects)
                time += 1
                if time == results.values.shape[1]:
                    break
