"""The hazards of some units after what is known of them, packed for a solver."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._model import slots
from .._model.courses import Situation
from .._model.design import Design
from .._model.graph import RiskSet
from .._model.program import Operation
from .._model.records import Records
from .._model.rows import Rows, Term
from .._quadrature.rules import FINE_TIME_NODES
from .._ragged import unit_rows
from .._simd.lanes import aligned
from .._typing import Floats, Ints
from . import stays
from .chain import Chain, Rate, stopped_state
from .panels import Panels, make_panels
from .quantities import Process
from .solvers import competing, forward
from .solvers.rates import RateTable
from .solvers.results import Nodes, Results


class Units(NamedTuple):
    """Subjects in one latent class, each with one of the histories that it may have had."""

    records: Records
    subject: Ints
    now: Situation  # at the `start`
    start: Floats  # the time until which its events were observed
    times: Floats  # (units, 1 + times): the landmark, and then the times asked for

    @property
    def design(self) -> Design:
        return self.records.design


def ends_at_first_event(design: Design, process: Process, starts_early: bool) -> bool:
    """Say if the process is one of competing risks, which needs no chain."""
    kinds = {k: int(design.graph.kind[k]) for k in process.hazards}
    return all(
        design.graph.is_absorbing[kind]
        or (k in process.stops and not starts_early and kind not in design.stay_lengths)
        for k, kind in kinds.items()
    )


class CompetingFuture:
    """A process that ends at its first event. Each `level` has twice the panels of the last."""

    def __init__(self, units: Units, process: Process, level: int) -> None:
        graph, hazards = units.design.graph, sorted(process.hazards)
        self._start, self._ends = units.now.state, units.times - units.start[:, None]
        self.panels = _panels(units, hazards, self._ends, level, 2**level)
        rates = [Rate(k, (0,) * len(graph.risk_set(k).counted), False) for k in hazards]
        self.rows = _hazard_rows(units, rates, self.panels)
        weights = _weights(units, rates, process, self.panels)
        weights *= graph.at_risk[np.ix_(self._start, hazards)][self.panels.unit]
        self._rates = _pack(self.rows, weights, self.panels.bounds, units.design.effects.q)
        states = [
            stopped_state(graph) if k in process.stops else 1 + graph.kind[k] for k in hazards
        ]
        self._outcomes = np.array([*zip(hazards, states, strict=True)], np.intp).reshape(-1, 2)

    def solve(self, nodes: Nodes, results: Results) -> None:
        memory = aligned(self._rates.memory_size)
        times = self.panels.time, self._ends
        competing.compete(nodes, self._rates, self._outcomes, self._start, *times, memory, results)


class ChainFuture:
    """A process that goes on after its events, under the cells of a `Chain`."""

    def __init__(self, units: Units, process: Process, chain: Chain, level: int) -> None:
        self._moves, rates, starts = chain.tabulate()
        asked = units.times - units.start[:, None]
        widths = np.where(asked[:, -1] > 0, asked[:, -1], 1.0) / chain.cells
        edges = asked[:, -1:] * np.arange(1, chain.cells) / chain.cells
        order = np.argsort(np.c_[asked, edges], axis=1, kind="stable")
        ends = np.take_along_axis(np.c_[asked, edges], order, axis=1)
        lengths, is_edge = np.diff(ends, axis=1, prepend=0), 1 * (order >= asked.shape[1])
        self._steps = forward.Steps(
            starts[units.now.state, units.now.paused],
            1 + np.cumsum(is_edge, axis=1) - is_edge,
            lengths,
            widths,
            1 - is_edge,
            *_stay_hazards(units, chain, lengths, widths),
        )
        self.panels = _panels(units, sorted(process.hazards), ends, level, 1)
        self.rows = _hazard_rows(units, rates, self.panels)
        weights = _weights(units, rates, process, self.panels)
        self._rates = _pack(self.rows, weights, self.panels.bounds, units.design.effects.q)
        self._gaps = _gap_baselines(units, rates, widths, chain.cells, level)

    def solve(self, nodes: Nodes, results: Results) -> None:
        chain, rates, gaps = self._moves, self._rates, self._gaps
        size = forward.memory_size(chain, rates, gaps, results.values.shape[2])
        memories = [aligned(each) for each in (size, rates.memory_size, gaps.table.memory_size)]
        targets = np.empty(len(chain.moves), np.intp)
        forward.propagate(nodes, chain, self._steps, rates, gaps, targets, *memories, results)


def _panels(units: Units, hazards: list[int], ends: Floats, level: int, splits: int) -> Panels:
    """Make panels that break wherever one of these hazards may jump or bend."""
    design, everyone = units.design, np.arange(len(units.subject))
    owners, times, poles = [everyone[:0]], [np.empty(0)], []
    for risk_set in dict.fromkeys(map(design.graph.risk_set, hazards)):
        breaks, origin = units.records.breaks(FINE_TIME_NODES, risk_set), units.now.origin(risk_set)
        owner, row = unit_rows(breaks.subject, units.subject)
        shared = np.c_[np.tile(breaks.common, (len(origin), 1)), origin[:, None] + breaks.knots]
        owners += [owner, np.repeat(everyone, shared.shape[1])]
        times += [breaks.time[row], shared.ravel()]
        if any(cause.baseline.is_singular for cause in design.select(risk_set.hazards)):
            poles.append(units.start - origin)
    owner = np.concatenate(owners)
    cuts = owner, np.concatenate(times) - units.start[owner]
    return make_panels(ends, cuts, np.min(poles, axis=0) if poles else None, level, splits)


def _counts(units: Units, risk_set: RiskSet, unit: Ints, added: Floats) -> dict[str, Floats]:
    """Return the counts that these hazards read, by row, once `added` more events have come."""
    so_far = units.now.counted(units.design.graph, risk_set)[unit] + added
    return dict(zip(risk_set.counted, so_far.T, strict=True))


def _hazard_rows(units: Units, rates: list[Rate], panels: Panels) -> list[Rows]:
    """Return each rate's log hazard at the nodes. Rates that are alike share one evaluation."""
    design, size, found = units.design, len(panels.unit), {}
    alike: dict[tuple[RiskSet, bool], list[Rate]] = {}
    for rate in rates:
        alike.setdefault((design.graph.risk_set(rate.hazard), rate.is_restarted), []).append(rate)
    for (risk_set, is_restarted), own in alike.items():
        hazards = list(dict.fromkeys(rate.hazard for rate in own))
        variants = list(dict.fromkeys(rate.added for rate in own))
        unit, elapsed = np.tile(panels.unit, len(variants)), np.tile(panels.time, len(variants))
        added = np.repeat(np.reshape(variants, (len(variants), len(risk_set.counted))), size, 0)
        clock = (units.start - units.now.origin(risk_set))[unit] + elapsed
        rows = design.hazards(
            units.records.cohort,
            units.subject[unit],
            units.start[unit] + elapsed,
            hazards,
            False if is_restarted else clock,
            _counts(units, risk_set, unit, added),
        )
        for rate in own:
            first = variants.index(rate.added) * size
            each = rows[hazards.index(rate.hazard)]
            found[rate] = each = each.take(slice(first, first + size), panels.unit)
            if is_restarted:
                level = _baseline_terms(units, rate, panels.unit)
                found[rate] = replace(each, terms=(*each.terms, *level))
    return [found[rate] for rate in rates]


def _baseline_terms(units: Units, rate: Rate, unit: Ints, gap: Floats | None = None) -> list[Term]:
    """Describe a restarted rate's log baseline at a `gap`, or by default its level.

    The rest of the hazard is exponentiated apart from the baseline. Under an uncentred marker the
    two can be exp(1000) and exp(-1000), so the baseline's level goes with the rest.
    """
    design, everyone = units.design, np.arange(len(units.subject))
    (cause,), risk_set = design.select([rate.hazard]), design.graph.risk_set(rate.hazard)
    counts = _counts(units, risk_set, everyone, np.array(rate.added))
    soon = np.nextafter(units.start, np.inf)
    strata = cause.strata_at(units.records.cohort, units.subject, soon, counts)[unit]
    level = cause.baseline_terms(np.full(len(unit), cause.baseline.typical), strata)
    if gap is None:
        return level
    pairs = zip(cause.baseline_terms(gap, strata), level, strict=True)
    return [term._replace(column=term.column - own.column) for term, own in pairs]


def _weights(units: Units, rates: list[Rate], process: Process, panels: Panels) -> Floats:
    is_after = panels.time > (units.times[:, 0] - units.start)[panels.unit]
    is_ignored = np.array([rate.hazard in process.ignored for rate in rates], bool)
    return panels.weight[:, None] * ~(is_after[:, None] & is_ignored)


def _stay_hazards(
    units: Units, chain: Chain, lengths: Floats, widths: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the last three fields of `forward.Steps`."""
    shares = np.ones((len(widths), 1 + 2 * len(chain.stays)))
    present = np.zeros(lengths.shape)
    later = np.zeros((len(widths), len(chain.stays), chain.cells))
    for i, kind in enumerate(chain.stays):
        own, is_in = units.design.stay_lengths[kind], units.now.paused == kind
        shares[:, 1 + 2 * i], later[:, i] = stays.later_stays(own, widths, chain.cells)
        shares[:, 2 + 2 * i] -= shares[:, 1 + 2 * i]
        elapsed = units.start - units.now.origins[:, 1 + kind]
        present[is_in] = stays.present_stay(own, elapsed[is_in], lengths[is_in])
    return shares, present, later


def _gap_baselines(
    units: Units, rates: list[Rate], widths: Floats, cells: int, level: int
) -> forward.GapBaselines:
    design, graph = units.design, units.design.graph
    restarted = [rate for rate in rates if rate.is_restarted]
    causes, everyone = design.select([rate.hazard for rate in restarted]), np.arange(len(widths))
    ends = np.union1d(forward.GAPS, np.arange(1, max(cells, forward.NEAR) + 1))
    knots = np.unique([x for cause in causes for x in cause.baseline.edges])
    cuts = np.repeat(everyone, len(knots)), np.tile(knots, len(widths))
    since_pole = 0 * widths if any(c.baseline.is_singular for c in causes) else None
    panels = make_panels(np.outer(widths, ends) * bool(restarted), cuts, since_pole, level + 4, 1)
    terms = [_baseline_terms(units, rate, panels.unit, panels.time) for rate in restarted]
    rows = [Rows(slots.EXPOSURE, panels.unit, tuple(each)) for each in terms]
    weights = np.repeat(panels.weight[:, None], len(rows), axis=1)
    lags = np.floor(np.r_[0, ends[:-1]]).astype(np.intp)
    lag_of_row = np.repeat(np.tile(lags, len(widths)), np.diff(panels.bounds).ravel())
    repeats = (graph.is_recurrent & ~design.begins_stay[:-1])[graph.kind]
    of_rates = [
        (restarted.index(r), repeats[r.hazard]) if r.is_restarted else (-1, 0) for r in rates
    ]
    return forward.GapBaselines(
        _pack(rows, weights, panels.bounds, 0),
        lags,
        panels.time / widths[panels.unit] - lag_of_row,
        np.searchsorted(ends, forward.GAPS),
        np.array(of_rates, np.intp).reshape(-1, 2),
    )


def _pack(rows: Sequence[Rows], weights: Floats, bounds: Ints, q: int) -> RateTable:
    """Lay out each rate's rows, and the inputs of any curve, as the solvers read them."""
    predictors: list[Rows] = []
    rates, operations = [], list[Operation]()
    for each in rows:
        program = each.curve.program if each.curve else ()
        rates.append((len(predictors), len(operations), len(operations) + len(program)))
        predictors += [replace(each, curve=None), *each.inputs]
        operations += program
    first_rows = np.minimum(bounds[:, 0], len(weights) - 1)
    terms, columns, levels = [], [], [np.zeros(len(bounds), np.intp)]
    for i, each in enumerate(predictors if len(weights) else ()):
        for slot, column, first, second, level in each.terms:
            place = i * (1 + q) + (0 if slot == slots.OFFSET else 1 + slot - slots.LOADING)
            terms.append((place, first, second, -1 if level is None else len(levels)))
            columns.append(column)
            if level is not None:
                levels.append(level[first_rows])
    return RateTable(
        np.ascontiguousarray(np.reshape(columns, (len(columns), len(weights))).T, float),
        np.array(terms, np.intp).reshape(-1, 4),
        np.ascontiguousarray(np.transpose(levels), np.intp),
        np.ascontiguousarray(weights),
        np.array(rates, np.intp).reshape(-1, 3),
        np.array([op[:3] for op in operations], np.intp).reshape(-1, 3),
        np.array([op[3:] for op in operations], np.float64).reshape(-1, 2),
        np.ascontiguousarray(bounds),
        q,
        len(predictors) * (1 + q),
        int((bounds[:, -1] - bounds[:, 0]).max()),
    )
