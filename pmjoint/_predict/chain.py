"""The future of an event history, given b, as a Markov chain.

What a hazard can depend on is the state, whether a stay goes on, the counts so far, and when each
gap clock last restarted. With the future cut into cells, a restart is known by its cell, and those
four make a *situation*. Cell 0 stands for a restart before the chain begins, whose time is known.

The chain begins before the landmark if the recurrences until then were not observed. Whoever
changes state in that time does not reach the landmark, and moves to a state of its own.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._errors import SpecificationError
from .._model.design import Design
from .._model.graph import STATE_CLOCK, STUDY_CLOCK, Graph
from .._typing import Ints
from .quantities import Process
from .solvers.forward import (
    AFTER_LANDMARK,
    ALWAYS,
    BEFORE_LANDMARK,
    HAZARD,
    ORIGIN,
    PHASE,
    RATE,
    RESUME,
    SHARE,
    SOURCE,
    STRIDE,
    TARGET,
    Moves,
)

MAX_MOVES = 3_000_000


def stopped_state(graph: Graph) -> int:
    """Number the state of those whose event ended the process."""
    return len(graph.at_risk)


def excluded_state(graph: Graph) -> int:
    """Number the state of those who did not reach the landmark. It is the last."""
    return len(graph.at_risk) + 1


class Rate(NamedTuple):
    """A hazard, after some further events."""

    hazard: int
    added: tuple[int, ...]  # to each count that it reads, since the chain began
    is_restarted: bool  # its gap clock has, so its baseline is left out


class _Node(NamedTuple):
    """A situation without its clocks."""

    state: int
    paused: int  # the kind of event whose stay goes on, or -1
    added: tuple[int, ...]


class _Edge(NamedTuple):
    source: _Node
    target: _Node
    hazard: int
    restarts: int | None = None  # a clock
    share: int = 0  # see `Chain`
    phase: int = ALWAYS


class Chain:
    """The situations and moves of a process.

    The count of each kind of event is held once it has risen by `most_added` of that kind. An
    event that can begin a stay makes two moves. For the ith of the `stays`, share 1 + 2 i begins
    one, and share 2 + 2 i is over at once. Share 0 is the whole.
    """

    def __init__(
        self,
        design: Design,
        process: Process,
        cells: int,
        most_added: Mapping[int, int],
        starts_early: bool,
    ) -> None:
        graph = self._graph = design.graph
        self.cells, self._process, self._starts_early = cells, process, starts_early
        self._sets = {k: graph.risk_set(k) for k in sorted(process.hazards)}
        self._counted = sorted({graph.kind_of(n) for s in self._sets.values() for n in s.counted})
        self._most_added = most_added
        self.stays = sorted({int(graph.kind[k]) for k in self._sets} & set(design.stay_lengths))
        self._first_nodes = [
            _Node(state, paused, (0,) * len(self._counted))
            for state in np.flatnonzero(graph.at_risk.any(axis=1)).tolist()
            for paused in (-1, *self.stays)
        ]
        nodes, self._all_edges = self._explore()
        self._clocks = {node: self._clocks_of(node) for node in nodes}
        self.size = sum((cells + 1) ** len(self._clocks[e.source]) for e in self._all_edges)

    def tabulate(self) -> tuple[Moves, list[Rate], Ints]:
        """Return the moves, the rates that they read, and the first situations.

        Those have the shape (states, kinds + 1), by the kind of stay that goes on, or -1.
        """
        if self.size > MAX_MOVES:
            raise SpecificationError(
                f"This prediction needs {self.size:,} moves among gap clocks and counts, and the "
                f"limit is {MAX_MOVES:,}. Use fewer of those, or cap the counts."
            )
        graph, size = self._graph, self.cells + 1
        # Each node has a block of situations: one for each cell of each of its clocks.
        grids = {
            node: np.indices((size,) * len(clocks)).reshape(len(clocks), size ** len(clocks))
            for node, clocks in self._clocks.items()
        }
        sizes = [grid.shape[1] for grid in grids.values()]
        base = dict(zip(grids, np.cumsum([0, *sizes]).tolist(), strict=False))
        first_cell = np.concatenate([grid.max(axis=0, initial=0) for grid in grids.values()])
        order = np.argsort(first_cell, kind="stable")
        number = np.argsort(order)
        starts = np.zeros((len(graph.at_risk), len(graph.statuses) + 1), np.intp)
        for node in self._first_nodes:
            # A stay that none of these hazards notices is as good as none.
            stay = slice(None) if node.paused < 0 else node.paused
            starts[node.state, stay] = number[base[node]]

        rates: dict[Rate, int] = {}
        tables = [np.empty((8, 0), np.intp)]
        for edge in self._all_edges:
            table = self._moves_of(edge, grids[edge.source], rates)
            table[SOURCE] = number[base[edge.source] + np.arange(table.shape[1])]
            table[TARGET] += base[edge.target]
            tables.append(table)
        every = np.hstack(tables).T
        every = np.ascontiguousarray(every[np.argsort(every[:, SOURCE], kind="stable")])
        situations_by = np.searchsorted(first_cell[order], np.arange(size), "right")
        moves = Moves(
            every,
            number,
            np.repeat([node.state for node in grids], sizes)[order],
            situations_by,
            np.searchsorted(every[:, SOURCE], situations_by),
            np.r_[graph.at_risk.any(axis=1), 0, 0].astype(np.intp),
        )
        return moves, list(rates), starts

    def _moves_of(self, edge: _Edge, grid: Ints, rates: dict[Rate, int]) -> Ints:
        """Return an edge's move from each situation of its source, and add to the `rates`."""
        origins = dict(zip(self._clocks[edge.source], grid, strict=True))
        table = np.zeros((8, grid.shape[1]), np.intp)
        table[HAZARD], table[SHARE], table[PHASE] = edge.hazard, edge.share, edge.phase
        for place, clock in enumerate(reversed(self._clocks[edge.target])):
            if clock == edge.restarts:
                table[STRIDE] = (self.cells + 1) ** place
            else:
                table[TARGET] += origins[clock] * (self.cells + 1) ** place
        if edge.hazard == RESUME:
            table[ORIGIN] = origins[1 + edge.source.paused]
            table[RATE] = self.stays.index(edge.source.paused)
            return table
        risk_set = self._sets[edge.hazard]
        table[ORIGIN] = origins.get(risk_set.clock, 0)
        kinds = map(self._graph.kind_of, risk_set.counted)
        added = tuple(edge.source.added[self._counted.index(kind)] for kind in kinds)
        for is_restarted in np.unique(table[ORIGIN] > 0).tolist():
            index = rates.setdefault(Rate(edge.hazard, added, is_restarted), len(rates))
            table[RATE, (table[ORIGIN] > 0) == is_restarted] = index
        return table

    def _explore(self) -> tuple[list[_Node], list[_Edge]]:
        nodes, known, edges = list(self._first_nodes), set(self._first_nodes), []
        for node in nodes:  # which grows
            for edge in self._edges(node):
                edges.append(edge)
                if edge.target not in known:
                    known.add(edge.target)
                    nodes.append(edge.target)
        return nodes, edges

    def _hazards(self, node: _Node) -> list[int]:
        return [k for k in self._ahead(node.state) if self._graph.at_risk[node.state, k]]

    def _ahead(self, state: int) -> list[int]:
        """List the hazards that matter in this state, or in one that can follow it."""
        from_state = self._process.from_state
        return sorted(from_state[state]) if state < len(from_state) else []

    def _edges(self, node: _Node) -> list[_Edge]:
        graph, edges = self._graph, []
        if node.paused >= 0:
            edges.append(_Edge(node, node._replace(paused=-1), RESUME, 1 + node.paused))
        for k in self._hazards(node):
            if node.paused >= 0 and self._sets[k].pauses:
                continue
            before = after = self._after_event(node, k)
            if k in self._process.stops:
                after = [_Edge(node, _Node(stopped_state(graph), -1, ()), k)]
            if graph.changes_state[graph.kind[k]]:
                before = [_Edge(node, _Node(excluded_state(graph), -1, ()), k)]
            if before is after or not self._starts_early:
                edges += after
            else:
                edges += [edge._replace(phase=BEFORE_LANDMARK) for edge in before]
                edges += [edge._replace(phase=AFTER_LANDMARK) for edge in after]
        return edges

    def _after_event(self, node: _Node, k: int) -> list[_Edge]:
        graph, kind = self._graph, int(self._graph.kind[k])
        if graph.is_absorbing[kind]:
            return [_Edge(node, _Node(1 + kind, -1, ()), k)]
        added = tuple(
            min(count + (counted == kind), self._most_added[counted])
            for count, counted in zip(node.added, self._counted, strict=True)
        )
        after = node._replace(added=added)
        if not graph.is_recurrent[kind]:
            # Situations merge if they differ only in a count that no later hazard reads.
            read = {graph.kind_of(n) for j in self._ahead(1 + kind) for n in self._sets[j].counted}
            added = tuple(n * (each in read) for n, each in zip(added, self._counted, strict=True))
            return [_Edge(node, _Node(1 + kind, node.paused, added), k, STATE_CLOCK)]
        if kind not in self.stays:
            return [_Edge(node, after, k, 1 + kind)]
        share = 1 + 2 * self.stays.index(kind)
        return [
            _Edge(node, after._replace(paused=kind), k, 1 + kind, share),
            _Edge(node, after, k, 1 + kind, share + 1),
        ]

    def _clocks_of(self, node: _Node) -> list[int]:
        """List the gap clocks that matter from here on. A stay is timed by its event's clock."""
        if not self._graph.at_risk[node.state : node.state + 1].any():
            return []
        clocks = {self._sets[k].clock for k in self._ahead(node.state)} - {STATE_CLOCK}
        clocks |= {self._sets[k].clock for k in self._hazards(node)}
        if node.paused >= 0:
            clocks.add(1 + node.paused)
        return sorted(clocks - {STUDY_CLOCK})
