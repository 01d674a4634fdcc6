"""Some subjects' rows for the time after their landmarks, and a `Chain`'s results under them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._kernel.blocks import Blocks
from .._kernel.shard import Shard
from .._model import slots
from .._model.courses import Courses
from .._model.records import Records
from .._model.rows import Rows, Term, factors, for_units
from .._quadrature.nodes import Nodes
from .._quadrature.time import Breaks, time_rule
from .._simd.lanes import WIDTH, aligned
from .._typing import Floats, Ints
from .chain import RESUME, Chain, Rate
from .forward import GAPS, NEAR, memory_size, propagate

_LEAST_NODES = 9  # for a hazard over the longest follow-up, which leaves two in a short step


class Result(NamedTuple):
    events: Floats  # (units, times, hazards): expected since the landmark
    states: Floats  # (units, times, states + 1): the last is for those whom the chain stopped


class Past:
    """What subjects' values and events say of their b, and the situations that they are in."""

    def __init__(self, records: Records, subjects: Ints, last: Floats, time_nodes: int) -> None:
        design, histories = records.design, records.histories(subjects, time_nodes)
        self.records, self.subject = records, histories.subject
        self.owner, self.landmark = np.searchsorted(subjects, self.subject), histories.outcomes.end
        units = np.arange(len(self.subject))
        self.now = Courses(design.graph, histories.outcomes).at(units, self.landmark, False)
        rows = records.event_rows(histories, time_nodes) + self._ahead(last)
        rows += [for_units(each, self.subject) for each in records.marker_rows(subjects)]
        blocks = Blocks(rows, len(units), design)
        self._shard = Shard(len(subjects), blocks, self.owner, histories.log_weight)

    def _ahead(self, last: Floats) -> list[Rows]:
        """Return a few rows of the future, which turn the nodes to the directions that it reads."""
        design, one = self.records.design, self.records.design.layout.one
        unit, span = np.repeat(np.arange(len(self.subject)), 2), last[self.subject] - self.landmark
        time = self.landmark[unit] + np.tile([0.2, 0.8], len(span)) * span[unit]
        rows = self.records.hazards_at(self.subject[unit], time)[0]
        # A curve's inputs give directions too, whatever their levels.
        for each in (each for own in list(rows) for each in own.inputs):
            rows.append(
                replace(each, terms=tuple(t for t in each.terms if t.slot >= slots.LOADING))
            )
        rows = [replace(each, curve=None) for each in rows]
        rows = design.weighted(rows, span[unit] / 2, unit, slots.FORECAST)
        return [each.plus(Term(slots.EXTRA, span[unit], one, one)) for each in rows]

    def nodes(self, params: Floats, nodes: Nodes) -> tuple[Floats, Floats]:
        """Return the nodes' weights and b, in blocks of lanes, as `propagate` takes them."""
        weights, effects = self._shard.posterior(params, nodes)
        spare = (0, -weights.shape[1] % WIDTH)
        weights = np.pad(weights, ((0, 0), spare)).reshape(len(weights), -1, WIDTH)
        effects = np.pad(effects, ((0, 0), spare, (0, 0)), "edge").reshape(*weights.shape, -1)
        return weights, np.ascontiguousarray(effects.swapaxes(2, 3))


class Future:
    """A chain's steps until each unit's `times`. They end at those, and at the edges of `cells`."""

    def __init__(self, past: Past, chain: Chain, times: Floats, cells: int) -> None:
        self._past, self._chain, self._design = past, chain, past.records.design
        self._times, self._cell_count = times.shape[1], cells
        span = times[:, -1] - past.landmark
        edges = past.landmark[:, None] + span[:, None] * np.arange(1, cells) / cells
        ends = np.c_[times, edges]
        order = np.argsort(ends, axis=1, kind="stable")
        self._reported = 1 * (order < self._times)
        self._cells = 1 + np.cumsum(1 - self._reported, axis=1) - (1 - self._reported)
        self._ends = np.take_along_axis(ends, order, axis=1)
        self._starts = np.c_[past.landmark, self._ends[:, :-1]]
        lengths = self._ends - self._starts
        shares = lengths * cells / (span[:, None] + 1e-300)
        self._widths = np.stack([lengths + 1e-300, shares], axis=2)
        graph = self._design.graph
        repeats = (graph.is_recurrent & (_means(self._design)[:-1] == 0))[graph.kind]
        restarted = [
            (r.hazard, repeats[r.hazard]) if r.is_restarted else (-1, 0) for r in chain.rates
        ]
        self._restarted = np.array(restarted, np.intp).reshape(-1, 2)
        self._nodes = max(_LEAST_NODES, cells // 3)

        self._rows: list[Rows] = []
        self._bounds = np.zeros((*ends.shape, len(chain.rates), 2), np.intp)
        self._baselines: dict[int, Callable[[Floats], tuple[Floats, Floats]]] = {}
        for k, is_restarted in dict.fromkeys((r.hazard, r.is_restarted) for r in chain.rates):
            self._add_rates(
                [r for r in chain.rates if (r.hazard, r.is_restarted) == (k, is_restarted)]
            )
            if is_restarted:
                self._baselines[k] = self._gap_baseline(k, span / cells)
        self._log_weights = np.log(
            np.concatenate([[], *(r.terms[-1].column for r in self._rows)]) + 1e-300
        )
        self._start = chain.start(past.now.state, past.now.paused)
        self._targets = np.empty(len(chain.moves), np.intp)
        self._memory = aligned(memory_size(len(chain.states), len(chain.moves), len(chain.rates)))

    def _add_rates(self, rates: list[Rate]) -> None:
        """Add the rows of one hazard at several counts, or those of the ends of stays."""
        past, design, (k, _, is_restarted) = self._past, self._design, rates[0]
        steps, start, end = self._ends.shape[1], self._starts.ravel(), self._ends.ravel()
        added = np.reshape([rate.added for rate in rates], (len(rates), len(rates[0].added)))
        if k == RESUME:
            step = np.arange(len(start))
            weight = ((end - start) / _means(design)[added]).ravel()
            rows = Rows(slots.EXPOSURE, step, ())
        else:
            risk_set, unit = design.graph.risk_set(k), np.arange(len(start)) // steps
            origin, breaks = (
                past.now.origin(risk_set)[unit],
                past.records.breaks(self._nodes, risk_set),
            )
            step, clock, weight = design.time_nodes(
                past.subject[unit], start, end, breaks, self._nodes, risk_set, origin=origin
            )
            counts = past.now.counted(design.graph, risk_set)[unit[step]] + added[:, None]
            subject, clock = (
                np.tile(past.subject[unit[step]], len(rates)),
                np.tile(clock, len(rates)),
            )
            time, weight = np.tile(origin[step], len(rates)) + clock, np.tile(weight, len(rates))
            so_far = {name: counts[..., j].ravel() for j, name in enumerate(risk_set.counted)}
            (rows,) = design.hazards(
                past.records.cohort, subject, time, [k], False if is_restarted else clock, so_far
            )
        first = sum(len(each.unit) for each in self._rows)
        bounds = np.searchsorted(step, np.arange(len(start) + 1))
        for j, rate in enumerate(rates):
            own = np.c_[bounds[:-1], bounds[1:]] + first + j * len(step)
            self._bounds[:, :, self._chain.rates.index(rate)] = own.reshape(-1, steps, 2)
        self._rows += design.weighted(
            [rows], weight, np.tile(step // steps, len(rates)), slots.EXPOSURE
        )

    def _gap_baseline(self, k: int, width: Floats) -> Callable[[Floats], tuple[Floats, Floats]]:
        """Return what gives a gap baseline's means (units, cells) and totals, from the parameters.

        The restart is anywhere in its cell, and the time anywhere in a later one. So the gap
        between them has a triangular density.
        """
        past, (cause,), cells = self._past, self._design.select([k]), self._cell_count
        strata = cause.strata_at(past.records.cohort, past.subject, past.landmark + width)
        stratum, baseline = strata.argmax(axis=1), cause.baseline
        widths, which = np.unique(np.where(width > 0, width, 1.0), return_inverse=True)
        edges = np.union1d(GAPS, np.arange(max(cells, NEAR) + 1))
        low, high = (np.outer(widths, each).ravel() for each in (edges[:-1], edges[1:]))
        breaks = Breaks(
            np.array([*baseline.knots, baseline.horizon]), np.empty(0, np.intp), np.empty(0)
        )
        piece, gap, weight = time_rule(
            np.zeros(len(low), np.intp),
            low,
            high,
            breaks,
            10,
            self._design.horizon,
            baseline.is_singular,
        )
        rows, owner = cause.baseline_rows(gap), piece // (len(edges) - 1)
        lag = edges[piece % (len(edges) - 1)].astype(np.intp)
        cell, rising = owner * len(edges) + lag, gap / widths[owner] - lag
        size, at_gaps = len(widths) * len(edges), np.searchsorted(edges, GAPS) - 1

        def evaluate(values: Floats) -> tuple[Floats, Floats]:
            means, totals = [], []
            for mass in np.exp(rows.slot(slots.OFFSET, values)).reshape(-1, len(gap)) * weight:
                both = np.bincount(cell, mass * (1 - rising), size) + np.bincount(
                    cell + 1, mass * rising, size
                )
                means.append(both.reshape(len(widths), -1)[:, :cells] / widths[:, None])
                pieces = np.bincount(piece, mass, len(low)).reshape(len(widths), -1)
                totals.append(pieces.cumsum(axis=1)[:, at_gaps])
            return np.array(means)[stratum, which], np.array(totals)[stratum, which]

        return evaluate

    def run(self, params: Floats, weights: Floats, effects: Floats) -> Result:
        """`weights` and `effects` are from `Past.nodes`."""
        values, chain, graph = factors(params), self._chain, self._design.graph

        def slot(which: int) -> Floats:
            return np.concatenate([[], *(rows.slot(which, values) for rows in self._rows)])

        loadings = np.array([slot(slots.LOADING + d) for d in range(effects.shape[2])])
        baselines = np.zeros((len(weights), len(graph.hazards), self._cell_count))
        totals = np.zeros((len(weights), len(graph.hazards), len(GAPS)))
        for k, evaluate in self._baselines.items():
            baselines[:, k], totals[:, k] = evaluate(values)
        events = np.zeros((len(weights), self._times, len(graph.hazards)))
        states = np.zeros((len(weights), self._times, len(graph.at_risk) + 1))
        bends = np.zeros(
            (effects.shape[1], len(self._log_weights) * self._design.has_curved_hazards, WIDTH)
        )
        for rows, end in zip(self._rows, np.cumsum([len(r.unit) for r in self._rows]), strict=True):
            if rows.curve is not None:
                bend = rows.bend(values, effects.transpose(1, 3, 0, 2))
                bends[:, end - len(rows.unit) : end] = np.atleast_2d(bend).swapaxes(-1, -2)
        propagate(
            weights,
            effects,
            slot(slots.OFFSET) + self._log_weights,
            loadings,
            bends,
            self._bounds,
            baselines,
            totals,
            self._restarted,
            self._cells,
            self._widths,
            self._reported,
            self._start,
            chain.moves,
            chain.number,
            chain.states,
            chain.situations_by,
            chain.moves_by,
            self._targets,
            self._memory,
            events,
            states,
        )
        return Result(np.cumsum(events, axis=1), states)


def _means(design):  # type: ignore[no-untyped-def]
    means = np.zeros(len(design.begins_stay))
    means[list(design.stay_lengths)] = [each.mean for each in design.stay_lengths.values()]
    return means
