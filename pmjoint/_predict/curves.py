"""Evaluates some subjects' curves under given rules: b from their past, and then their future."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .._kernel.blocks import DrawLanes
from .._kernel.layout import POSTERIOR
from .._model import slots
from .._model.marker import MarkerModel
from .._model.rows import Rows
from .._quadrature import nodes as kernel_nodes
from .._simd.lanes import WIDTH
from .._threads import CORES, split, spread
from .._typing import Floats, Ints
from .chain import Chain, excluded_state
from .future import ChainFuture, CompetingFuture, Units, ends_at_first_event
from .known import Known
from .past import Draws, Past, directions_read, integrate, mode_tolerance
from .quantities import Process, Quantity
from .rules import Rule
from .solvers.results import Nodes, Results

# Each level of the rule over time has twice the nodes and the cells of the level before.
_PAST_NODES, _CELLS = 6, 8
_MOST_PAST_NODES = 48  # each also makes a history, for each event that lies in an interval
_FINEST_TIME = 7
_MOST_CHAIN_WORK = 2_000_000  # moves times cells
_CELLS_AT_ONCE = 40_000  # of WIDTH numbers, which stay in the processor's cache
_WORTH_A_THREAD = 20_000  # blocks times nodes times rows, about a millisecond


@dataclass(frozen=True, eq=False)
class Question:
    """What an `Evaluator` is asked, with what all its batches of subjects share."""

    known: Known
    quantities: Sequence[Quantity]
    times: Floats
    draws: Draws
    _chains: dict[tuple[Process, int, bool], list[Chain]] = field(default_factory=dict)

    @cached_property
    def processes(self) -> list[Process]:
        return list(dict.fromkeys(q.process for q in self.quantities if q.kind != "class"))

    @cached_property
    def markers(self) -> dict[int, MarkerModel]:
        """Those whose means are wanted, by their position in the model."""
        every = list(self.known.design.markers.values())
        return {q.which: every[q.which] for q in self.quantities if q.kind == "marker"}

    def starts_early(self, subjects: Ints) -> bool:
        """Say if the events of subjects who are `alike` were not observed until the landmark."""
        return bool(self.known.records.outcomes.end[subjects[0]] < self.known.landmark[subjects[0]])

    def alike(self, subjects: Ints) -> list[Ints]:
        """Group the subjects whom the same code evaluates, so that none changes how another is."""
        records = self.known.records
        traits = [records.outcomes.end[subjects] < self.known.landmark[subjects]]
        for name, marker in records.design.markers.items():
            if marker.has_scale:  # its values change how the kernel places nodes
                traits.append(np.isin(subjects, records.values_of(name, subjects).subject))
        kinds = np.unique(traits, axis=1, return_inverse=True)[1]
        return [subjects[kinds == kind] for kind in range(kinds.max() + 1)]

    def chains(self, process: Process, level: int, starts_early: bool) -> list[Chain]:
        """Return a process's chain and one with half as many cells, or none if it needs none."""
        design, key = self.known.design, (process, level, starts_early)
        if ends_at_first_event(design, process, starts_early):
            return []
        if key not in self._chains:
            cells, most_added = _CELLS * 2**level, dict[int, int]()
            for cause in design.select(sorted(process.hazards)):
                for formula in cause.formulas.values():
                    for name in formula.counted:
                        kind, last = (
                            design.graph.kind_of(name),
                            formula.last_count_that_matters(name),
                        )
                        most = int(min(last, 6 + cells // 2))
                        most_added[kind] = max(most_added.get(kind, 0), most)
            self._chains[key] = [
                Chain(design, process, each, most_added, starts_early)
                for each in (cells, cells // 2)
            ]
        return self._chains[key]

    def finest_time(self, subjects: Ints) -> int:
        """Return the highest level of the rule over time that can be afforded."""
        starts_early = self.starts_early(subjects)
        for level in range(2, _FINEST_TIME + 1):
            chains = [c for p in self.processes for c in self.chains(p, level, starts_early)]
            if any(chain.size * chain.cells > _MOST_CHAIN_WORK for chain in chains):
                return level - 1
        return _FINEST_TIME

    def marker_size(self, index: int, means: Floats) -> Floats:
        """Return a typical difference between two subjects' means of a marker."""
        marker = self.markers[index]
        if marker.is_linear:
            return np.full(means.shape, marker.scales.residual)
        return np.abs(means) + (0.0 if marker.scores is None else 0.1 * np.ptp(marker.scores))


class Curves:
    """The rows of sorted `subjects` who are alike, under one `level` of the rule over time."""

    def __init__(self, question: Question, subjects: Ints, level: int) -> None:
        self._question, self.subjects, self._design = question, subjects, question.known.design
        nodes = min(_PAST_NODES * 2**level, _MOST_PAST_NODES)
        self._past = past = Past(question.known.records, subjects, nodes)
        self._starts_early = question.starts_early(subjects)
        times = np.c_[question.known.landmark[past.subject], question.times[past.subject]]
        units = [Units(own, past.subject, past.now, past.start, times) for own in past.classes]
        self._futures = [
            {p: self._futures_of(u, p, level) for p in question.processes} for u in units
        ]
        self._marker_rows = [self._rows_of_markers(each) for each in units]
        self._read_later = [self._directions(c, times) for c in range(len(units))]
        self._blocks = [past.pack(c, rows) for c, rows in enumerate(self._read_later)]

    def _futures_of(
        self, units: Units, process: Process, level: int
    ) -> list[CompetingFuture | ChainFuture]:
        if chains := self._question.chains(process, level, self._starts_early):
            return [ChainFuture(units, process, chain, level) for chain in chains]
        return [CompetingFuture(units, process, level)]

    def _rows_of_markers(self, units: Units) -> dict[int, list[Rows]]:
        """Return the predictors that each wanted marker's mean reads, by unit and time."""
        times = units.times[:, 1:]
        unit = np.repeat(np.arange(len(times)), times.shape[1])
        at = units.records.cohort, units.subject[unit], times.ravel(), unit
        markers = self._question.markers
        return {j: m.trajectories(*at)[: 1 if m.has_scale else None] for j, m in markers.items()}

    def _directions(self, c: int, times: Floats) -> list[Rows]:
        one, span, found = self._design.layout.one, times[:, -1] - self._past.start, []
        for future, *_ in self._futures[c].values():
            weight = future.panels.weight / span[future.panels.unit]
            found += directions_read(future.rows, weight, one)
        for j, rows in self._marker_rows[c].items():
            if not self._question.markers[j].is_linear:  # or the mean of b is all that it needs
                found += directions_read(rows, np.full(len(rows[0].unit), 1 / times.shape[1]), one)
        return found

    def ranks(self) -> Ints:
        return self._past.ranks(self.subjects, self._read_later)

    def evaluate(self, subjects: Ints, rule: Rule, index: Ints) -> Floats:
        """Return results (subjects, quantities, times, draws), each at its own draws `index`."""
        lanes, nodes, count = self._past.lanes(subjects, index), *self._nodes(rule)
        blocks, table = len(lanes.histories), self._question.draws.table
        parts = max(blocks * self._cells_in_a_block(count) // _CELLS_AT_ONCE, 1)
        if blocks * count * self._rows_in_a_unit > CORES * _WORTH_A_THREAD:
            parts = max(parts, CORES)
        slices = [slice(each.start, each.stop) for each in split(blocks, parts)]
        log_integrals, values = [], []
        for c in range(len(self._blocks)):

            def solve(part: slice, c: int = c) -> tuple[Floats, Floats]:
                own = DrawLanes(lanes.histories[part], lanes.lane_draws[part], table)
                return self._solve(c, own, nodes, count)

            solved = spread(solve, slices)
            log_integrals.append(np.concatenate([each for each, _ in solved]))
            values.append(lanes.by_history(np.concatenate([each for _, each in solved])))
        total = values[0]
        if len(values) > 1 or len(lanes.owner) > len(subjects):
            shares = self._past.shares(lanes, log_integrals)[:, :, None, None]
            firsts = np.flatnonzero(np.diff(lanes.owner, prepend=-1))
            total = np.add.reduceat((shares * values).sum(axis=0), firsts)
        numerators, denominators = np.split(total, 2, axis=1)
        return self._in_bounds(numerators / (denominators + 1e-300))

    @cached_property
    def _rows_in_a_unit(self) -> int:
        futures = [future for each in self._futures[0].values() for future in each]
        return 1 + sum(len(f.panels.unit) * len(f.rows) for f in futures) // len(self._past.subject)

    def _nodes(self, rule: Rule) -> tuple[kernel_nodes.Nodes | None, int]:
        """Return the rule as the kernel takes it, and the most nodes that a unit can get."""
        design = self._design
        if not design.effects.is_continuous:
            return None, self._question.draws.support[1].shape[1]
        nodes = rule.nodes(mode_tolerance(design))
        return nodes, len(nodes.points) * max(each.most_modes for each in self._blocks)

    def _cells_in_a_block(self, nodes: int) -> int:
        graph, times = self._design.graph, 1 + self._question.times.shape[1]
        by_node = 2 + self._design.effects.q + 4 * times * self._needs_each_node
        return nodes * by_node + 2 * times * (len(graph.hazards) + len(graph.at_risk) + 2)

    @property
    def _needs_each_node(self) -> bool:
        return not all(marker.is_linear for marker in self._question.markers.values())

    def _solve(
        self, c: int, lanes: DrawLanes, rule: kernel_nodes.Nodes | None, count: int
    ) -> tuple[Floats, Floats]:
        """Return the blocks' log integrals, and results of shape (blocks, any, times, WIDTH).

        Those are each quantity, and then what to divide each by: the chance of reaching the
        landmark, or for a marker's mean, that of being alive.
        """
        question, blocks = self._question, self._blocks[c]
        extra = count * (1 + blocks.q)
        log_integrals, posterior = integrate(blocks, question.draws, lanes, rule, POSTERIOR, extra)
        posterior = posterior.reshape(len(posterior), count, -1, WIDTH)
        nodes = Nodes(lanes.units, lanes.lane_draws, lanes.draws, posterior)
        results = {p: self._follow(futures, nodes) for p, futures in self._futures[c].items()}
        size = len(question.quantities)
        found = np.empty((len(posterior), 2 * size, question.times.shape[1], WIDTH))
        for j, quantity in enumerate(question.quantities):
            if quantity.kind == "class":
                is_mixture = question.known.records.is_mixture
                found[:, j, 0] = (
                    c == quantity.which if is_mixture else posterior[:, quantity.which, 0]
                )
                found[:, size + j] = 1
                continue
            own = results[quantity.process]
            found[:, j] = self._read(quantity, own, nodes, c)
            found[:, size + j] = own.alive[
                :, slice(1, None) if quantity.kind == "marker" else [0], 0
            ]
        return log_integrals, found

    def _follow(self, futures: list[CompetingFuture | ChainFuture], nodes: Nodes) -> Results:
        graph, (blocks, count, *_) = self._design.graph, nodes.posterior.shape
        times, hazards = 1 + self._question.times.shape[1], len(graph.hazards)
        found = []
        for future in futures:
            values, areas = np.zeros((2, blocks, times, hazards + 1 + excluded_state(graph), WIDTH))
            alive = np.zeros((blocks, times, 1 + self._design.effects.q, WIDTH))
            by_node = np.zeros((blocks * self._needs_each_node, times, count, WIDTH))
            found.append(Results(values, areas, alive, by_node, hazards))
            future.solve(nodes, found[-1])
        if len(found) == 2:
            # A chain's error is of second order in the width of a cell, so Richardson's
            # extrapolation from half as many cells removes most of it.
            for fine, coarse in zip(found[0][:4], found[1][:4], strict=True):
                fine += (fine - coarse) / 3
        return found[0]

    def _read(self, quantity: Quantity, results: Results, nodes: Nodes, c: int) -> Floats:
        """Return a quantity's sum over the nodes, shape (blocks, times, WIDTH)."""
        source = (results.areas if quantity.is_area else results.values)[:, 1:]
        match quantity.kind:
            case "alive":
                return results.alive[:, 1:, 0]
            case "marker":
                return self._marker_total(quantity.which, results, nodes, c)
            case "unchanged":
                own = results.hazards + self._past.now.state[nodes.units]
                return source[np.arange(len(own)), :, own]
            case "state":
                return source[:, :, results.hazards + quantity.which]
        return source[:, :, quantity.which]

    def _marker_total(self, index: int, results: Results, nodes: Nodes, c: int) -> Floats:
        """Sum a marker's mean times the chance of being alive."""
        marker, q = self._question.markers[index], self._design.effects.q
        each = [_linear_parts(rows, nodes, q) for rows in self._marker_rows[c][index]]
        if marker.is_linear:
            return (each[0] * results.alive[:, 1:]).sum(axis=2)
        effects = nodes.posterior[:, :, 1 : 1 + q].transpose(0, 3, 2, 1)
        # Each predictor has the shape (blocks, WIDTH, times and nodes).
        predictors = [
            (own[..., :1] + own[..., 1:] @ effects).reshape(len(own), WIDTH, -1)
            for own in (parts.transpose(0, 3, 1, 2) for parts in each)
        ]
        means = marker.mean(self._question.draws.params[nodes.lane_draws], *predictors)
        alive = results.alive_by_node[:, 1:].transpose(0, 3, 1, 2)
        return (means.reshape(alive.shape) * alive).sum(axis=3).swapaxes(1, 2)

    def _in_bounds(self, values: Floats) -> Floats:
        """Undo what rounding and extrapolation did to bounds and order, within their errors."""
        for j, quantity in enumerate(self._question.quantities):
            own = values[:, j]
            if quantity.kind != "marker":
                is_bounded = quantity.kind != "count" and not quantity.is_area
                np.clip(own, 0, 1 if is_bounded else None, out=own)
            if quantity.kind in ("risk", "count"):
                for time in range(1, own.shape[1]):  # several times faster than `accumulate`
                    np.maximum(own[:, time], own[:, time - 1], out=own[:, time])
        return values


def _linear_parts(rows: Rows, nodes: Nodes, q: int) -> Floats:
    """Return a predictor's offset and loadings, shape (blocks, times, 1 + q, WIDTH)."""
    units = rows.unit[-1] + 1
    found = np.zeros((len(nodes.units), len(rows.unit) // units, 1 + q, WIDTH))
    for slot, column, first, second, level in rows.terms:
        shift = 0 if level is None else level.reshape(units, -1)[nodes.units, :1]
        coefficient = (
            nodes.draws[nodes.lane_draws, first] * nodes.draws[nodes.lane_draws, second + shift]
        )
        place = 0 if slot == slots.OFFSET else 1 + slot - slots.LOADING
        found[:, :, place] += column.reshape(units, -1)[nodes.units, :, None] * coefficient[:, None]
    return found
