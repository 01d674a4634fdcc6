"""Cumulative incidences, where any event ends what is being predicted.

Time is cut into panels, each with two Gauss-Legendre nodes. With r_kj the hazard of cause k at
node j times that node's weight, and R the sum of all r_kj, a share 1 - exp(-R) of those at risk
have an event in the panel. That share is divided among causes and nodes in proportion to

    r_k1    and    r_k2 exp(-R / sqrt(3))

where the factor is the chance of surviving from the first node to the second. This is Gauss
collocation, whose error falls with the fourth power of the panel's width. Risks never fall, and
with the chance of having no event they add up to 1.
"""

import math

from ..._simd.compilation import entry_point
from ..._simd.lanes import any_lane, exp, lanes, part
from ..._typing import Floats, Ints
from .rates import RateTable, evaluate, expand, values_of
from .results import NEGLIGIBLE_SHARE, Nodes, Results, add_alive, at

_BETWEEN_NODES = 1 / math.sqrt(3)  # of a panel


@entry_point
def compete(
    nodes: Nodes,
    rates: RateTable,
    outcomes: Ints,
    start: Ints,
    row_times: Floats,
    times: Floats,
    memory: Floats,
    results: Results,
) -> None:
    """Add each block's results. Step i of the `rates` ends at time i, of which 0 is the landmark.

    Parameters
    ----------
    outcomes : (rates, 2)
        Each rate's hazard, and the state to which its event leads.
    start : (units,)
        The state from which each unit starts.
    row_times, times : (rows,) and (units, times)
        The times of the rows and of the results, counted from any one origin for each unit.
    """
    values, count = values_of(rates, memory), len(rates.rates)
    for block in range(len(nodes.units)):
        unit = nodes.units[block]
        first, staying = rates.bounds[unit, 0], results.hazards + start[unit]
        expand(rates, unit, nodes.draws, nodes.lane_draws[block], memory)
        for node in range(nodes.posterior.shape[1]):
            surviving = at(nodes.posterior, block, node)[0]
            if not any_lane(surviving > NEGLIGIBLE_SHARE):
                continue
            effects = part(at(nodes.posterior, block, node), 1, 1)
            evaluate(rates, unit, effects, memory)
            for time in range(times.shape[1]):
                # For now these take each step's events, and their time until the step's end.
                events, lost = at(results.values, block, time), at(results.areas, block, time)
                for j in range(rates.bounds[unit, time], rates.bounds[unit, time + 1], 2):
                    early, late = lanes(1e-300), lanes(0.0)
                    for a in range(count):
                        early += values[j - first, a]
                        late += values[j - first + 1, a]
                    between = exp(-_BETWEEN_NODES * (early + late))
                    left = surviving * exp(-(early + late))
                    scale = (surviving - left) / (early + between * late)
                    surviving = left
                    for a in range(count if time else 0):
                        at_first = scale * values[j - first, a]
                        at_second = scale * between * values[j - first + 1, a]
                        events[outcomes[a, 0]] += at_first + at_second
                        lost[outcomes[a, 0]] += at_first * (times[unit, time] - row_times[j])
                        lost[outcomes[a, 0]] += at_second * (times[unit, time] - row_times[j + 1])
                events[staying] += surviving
                add_alive(results, block, time, node, surviving, effects)

        reached = at(results.values, block, 0)[staying]
        for time in range(1, times.shape[1]):
            events, lost = at(results.values, block, time), at(results.areas, block, time)
            before, lost_before = (
                at(results.values, block, time - 1),
                at(results.areas, block, time - 1),
            )
            width = times[unit, time] - times[unit, time - 1]
            lost[staying] = reached * (times[unit, time] - times[unit, 0])
            for a in range(count):
                hazard, state = outcomes[a, 0], results.hazards + outcomes[a, 1]
                events[hazard] += before[hazard]
                lost[hazard] += lost_before[hazard] + width * before[hazard]
                events[state] += events[hazard]
                lost[state] += lost[hazard]
                lost[staying] -= lost[hazard]
