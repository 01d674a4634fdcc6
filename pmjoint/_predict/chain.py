"""The future of an event history, given b, as a Markov chain.

What a hazard can depend on is the state, whether a stay goes on, the counts so far, and when each
gap clock last restarted. With the future cut into cells, a restart is known by its cell, and those
four make a *situation*. Cell 0 stands for a restart before the landmark, whose time is known.
"""

from typing import NamedTuple

import numpy as np

from .._errors import SpecificationError
from .._model.graph import STATE_CLOCK, STUDY_CLOCK, Graph
from .._typing import Floats, Ints

MAX_MOVES = 3_000_000
RESUME = -1  # in place of a hazard: the end of a stay

# Columns of the table of moves. A move in cell m leads to number[TARGET + m STRIDE]. Its hazard is
# rates[RATE], times a gap baseline m - ORIGIN cells after its restart if ORIGIN is not 0.
SOURCE, TARGET, STRIDE, RATE, ORIGIN, HAZARD = range(6)


class Rate(NamedTuple):
    """The part of a hazard that runs on the study's clock."""

    hazard: int
    added: tuple[
        int, ...
    ]  # events since the landmark that it counts, or for RESUME the stay's kind
    is_restarted: bool  # so its baseline is left out


class _Node(NamedTuple):
    """A situation without its clocks."""

    state: int
    paused: int
    added: tuple[int, ...]


class _Edge(NamedTuple):
    source: _Node
    target: _Node
    hazard: int
    restarts: int | None  # a clock


def needed_hazards(graph: Graph, stays: Floats, wanted: set[int]) -> frozenset[int]:
    """Add the transitions to the `wanted` hazards, and every recurrence that bears on them."""
    found = wanted | set(np.flatnonzero(~graph.is_recurrent[graph.kind]).tolist())
    while True:
        sets = [graph.risk_set(k) for k in found]
        kinds = {graph.kind_of(name) for each in sets for name in each.counted}
        kinds |= {int(graph.kind[k]) for k in found}
        if any(each.pauses for each in sets):
            kinds |= set(np.flatnonzero(stays).tolist())
        more = {k for k, kind in enumerate(graph.kind) if kind in kinds}
        if more <= found:
            return frozenset(found)
        found |= more


class Chain:
    """The situations and moves of some `hazards`. An event of one of the `stops` ends it all.

    Situations are numbered, and moves are sorted, by the first cell in which they can occur. A
    count is held once it has risen by `most_added`.
    """

    def __init__(
        self,
        graph: Graph,
        stays: Floats,
        hazards: frozenset[int],
        stops: frozenset[int],
        cells: int,
        most_added: int,
    ) -> None:
        self._graph, self._stays, self._stops, self._most_added = graph, stays, stops, most_added
        self._sets = {k: graph.risk_set(k) for k in sorted(hazards)}
        self._counted = sorted({graph.kind_of(n) for s in self._sets.values() for n in s.counted})
        self._pausing = sorted({int(graph.kind[k]) for k in hazards if stays[graph.kind[k]]})
        zeros, size = (0,) * len(self._counted), cells + 1
        starts = [
            _Node(state, paused, zeros)
            for state in np.flatnonzero(graph.at_risk.any(axis=1)).tolist()
            for paused in (-1, *self._pausing)
        ]
        nodes, edges = self._explore(starts)
        clocks = {node: self._clocks(node) for node in nodes}
        if (moves := sum(size ** len(clocks[edge.source]) for edge in edges)) > MAX_MOVES:
            raise SpecificationError(
                f"This prediction needs {moves:,} moves among gap clocks and counts, and the "
                f"limit is {MAX_MOVES:,}. Ask for earlier times, or use fewer of those."
            )
        # Each node has a block of situations: one for each cell of each of its clocks.
        grids = {
            n: np.indices((size,) * len(c)).reshape(len(c), size ** len(c))
            for n, c in clocks.items()
        }
        sizes = [grid.shape[1] for grid in grids.values()]
        base = dict(zip(nodes, np.cumsum([0, *sizes]).tolist(), strict=False))
        born = np.concatenate([grid.max(axis=0, initial=0) for grid in grids.values()])
        order = np.argsort(born, kind="stable")
        self.number = np.argsort(order)
        self.states = np.repeat([node.state for node in nodes], sizes)[order]
        self.situations_by = np.searchsorted(born[order], np.arange(size), "right")
        self._starts = np.zeros((len(graph.at_risk), len(stays)), np.intp)
        for node in (node for node in starts if node.paused < 0):
            self._starts[node.state] = self.number[base[node]]
        for node in starts:
            self._starts[node.state, node.paused] = self.number[base[node]]

        rates: dict[Rate, int] = {}
        tables = [np.empty((6, 0), np.intp)]
        for source, target, k, restarts in edges:
            origins = dict(zip(clocks[source], grids[source], strict=True))
            table = np.zeros((6, grids[source].shape[1]), np.intp)
            table[SOURCE] = self.number[base[source] + np.arange(table.shape[1])]
            table[TARGET], table[HAZARD] = base[target], k
            for place, clock in enumerate(reversed(clocks[target])):
                if clock == restarts:
                    table[STRIDE] = size**place
                else:
                    table[TARGET] += origins[clock] * size**place
            added: tuple[int, ...] = (source.paused,)
            if k != RESUME:
                table[ORIGIN] = origins.get(self._sets[k].clock, 0)
                kinds = map(graph.kind_of, self._sets[k].counted)
                added = tuple(source.added[self._counted.index(kind)] for kind in kinds)
            for is_restarted in np.unique(table[ORIGIN] > 0).tolist():
                index = rates.setdefault(Rate(k, added, is_restarted), len(rates))
                table[RATE, (table[ORIGIN] > 0) == is_restarted] = index
            tables.append(table)
        every = np.hstack(tables).T
        self.moves, self.rates = every[np.argsort(every[:, SOURCE], kind="stable")], list(rates)
        self.moves_by = np.searchsorted(self.moves[:, SOURCE], self.situations_by)

    def start(self, state: Ints, paused: Ints) -> Ints:
        """Return the situations at the landmark."""
        return self._starts[state, paused]

    def _explore(self, starts: list[_Node]) -> tuple[list[_Node], list[_Edge]]:
        nodes, known, edges = list(starts), set(starts), []
        for node in nodes:  # which grows
            for edge in self._edges(node):
                edges.append(edge)
                if edge.target not in known:
                    known.add(edge.target)
                    nodes.append(edge.target)
        return nodes, edges

    def _hazards(self, node: _Node) -> list[int]:
        at_risk = self._graph.at_risk
        return [k for k in self._sets if node.state < len(at_risk) and at_risk[node.state, k]]

    def _edges(self, node: _Node) -> list[_Edge]:
        graph, edges = self._graph, []
        if node.paused >= 0:
            edges.append(_Edge(node, node._replace(paused=-1), RESUME, 1 + node.paused))
        for k in self._hazards(node):
            if node.paused >= 0 and self._sets[k].pauses:
                continue
            kind = int(graph.kind[k])
            added = zip(node.added, self._counted, strict=True)
            after = node._replace(
                added=tuple(min(n + (e == kind), self._most_added) for n, e in added)
            )
            if k in self._stops or graph.is_absorbing[kind]:
                state = len(graph.at_risk) if k in self._stops else 1 + kind
                edges.append(_Edge(node, _Node(state, -1, ()), k, None))
            elif not graph.is_recurrent[kind]:
                edges.append(_Edge(node, after._replace(state=1 + kind), k, STATE_CLOCK))
            elif kind in self._pausing:
                edges.append(_Edge(node, after._replace(paused=kind), k, None))
            else:
                edges.append(_Edge(node, after, k, 1 + kind))
        return edges

    def _clocks(self, node: _Node) -> list[int]:
        """List the gap clocks that matter from here on."""
        if not self._graph.at_risk[node.state : node.state + 1].any():
            return []
        clocks = {each.clock for each in self._sets.values()} - {STUDY_CLOCK, STATE_CLOCK}
        return sorted(clocks | {self._sets[k].clock for k in self._hazards(node)} - {STUDY_CLOCK})
