"""What both solvers take and give."""

from typing import NamedTuple

from ..._simd.compilation import routine
from ..._simd.lanes import Lanes, Table, part, table
from ..._typing import Floats, Ints

NEGLIGIBLE_SHARE = 1e-13  # of a subject's posterior, below which a node is passed over


class Nodes(NamedTuple):
    """Values of b with their posterior shares. Each block is one unit at sixteen draws."""

    units: Ints  # (blocks,)
    lane_draws: Ints  # (blocks, WIDTH)
    draws: Floats  # each begins with [params, 1, log params]
    posterior: Floats  # (blocks, nodes, 1 + q, WIDTH): a node's share, and then its b


class Results(NamedTuple):
    """Sums over the nodes, at the landmark and then at each time asked for.

    Each counts only the share of the unit that reaches the landmark in its starting state.
    """

    # (blocks, times, hazards + states, WIDTH): each hazard's expected events since the landmark,
    # and then each state's probability.
    values: Floats
    areas: Floats  # the integrals of the `values` from the landmark
    alive: Floats  # (blocks, times, 1 + q, WIDTH): the chance of being alive, and that times b
    alive_by_node: Floats  # (blocks, times, nodes, WIDTH), or empty if it is not wanted
    hazards: int


@routine
def at(array: Floats, block: int, row: int) -> Table:
    """View one row of a block, in an array of shape (blocks, rows, any, WIDTH)."""
    return part(table(array), (block * array.shape[1] + row) * array.shape[2], 1)


@routine
def add_alive(
    results: Results, block: int, time: int, node: int, chance: Lanes, effects: Table
) -> None:
    """Record one node's share of the `chance` of being alive."""
    totals = at(results.alive, block, time)
    totals[0] += chance
    for d in range(results.alive.shape[2] - 1):
        totals[1 + d] += chance * effects[d]
    if len(results.alive_by_node):
        at(results.alive_by_node, block, time)[node] = chance
