"""Risks, state probabilities and expected counts after a landmark, for any event history.

Every draw is evaluated under a cheap rule. At the draws' mean, each subject's rules over b and
over time are refined until they settle, and the draws are scaled by the ratio of the two results.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from .._errors import SpecificationError
from .._inference.pointwise import refine
from .._model.design import Design
from .._model.graph import FIRST_STATE
from .._model.records import Records
from .._quadrature.nodes import shared_by_lanes
from .._quadrature.rules import Integration, finer_over_effects, history_rules
from .._typing import Floats, Ints
from .chain import Chain, needed_hazards
from .future import Future, Past, Result

_CHEAP, _SETTLED = 0.003, 5e-4  # the errors of the two rules
_LARGE_COUNT = 2.0  # past which the errors are relative
_PAST_NODES = 15
_EXTRAPOLATED = 16  # cells, from which a rule is also run with half as many


class _Column(NamedTuple):
    """One result, and the chain that gives it."""

    hazards: frozenset[int]
    stops: frozenset[int]
    hazard: int | None = None  # whose events are counted
    state: int | None = None  # or whose probability is wanted. Without either, the landmark's.

    def read(self, result: Result, start: Ints) -> Floats:
        if self.hazard is not None:
            return result.events[..., self.hazard]
        return result.states[np.arange(len(start)), :, start if self.state is None else self.state]


def columns(design: Design, what: str) -> dict[str, _Column]:
    """Name the results of a "risk", a "state", a "count", or each hazard's "first" event."""
    graph, none = design.graph, frozenset[int]()
    if not graph.hazards:
        raise SpecificationError("The model has no hazards, so it can predict only its markers.")

    def column(k: int, stops: frozenset[int]) -> _Column:
        return _Column(needed_hazards(graph, design.stays, {k}), stops, k)

    transitions, paths = needed_hazards(graph, design.stays, set()), graph.reachable()
    if what == "state":
        return {name: _Column(transitions, none, state=s) for s, name in graph.states.items()}
    is_recurrent, found = graph.is_recurrent[graph.kind], {}
    for k, name in enumerate(graph.hazards):
        can_repeat = is_recurrent[k] or (paths[1 + graph.kind[k]] & graph.at_risk[:, k]).any()
        if what == "count" and is_recurrent[k]:
            found[name] = column(k, none)
        elif what == "first" or (what == "risk" and not is_recurrent[k]):
            found[name] = column(k, frozenset([k]) if can_repeat else none)
    if not found:
        other = "predict_risk" if what == "count" else "predict_count"
        raise SpecificationError(f"The model has no such hazard. Use `{other}`.")
    if what == "risk":
        leaving = frozenset(np.flatnonzero(~is_recurrent).tolist())
        found[FIRST_STATE] = _Column(transitions, leaving if np.diag(paths).any() else none)
    return found


def forecaster(
    records: Records, draws: Floats, times: Floats, what: str
) -> Callable[[Ints], Floats]:
    """Return what gives a run of subjects' results, shape (draws, subjects, columns, times)."""
    design, wanted = records.design, list(columns(records.design, what).values())
    centre, q = draws.mean(axis=0, keepdims=True), design.effects.q
    cheap, settled = history_rules(design.directions)

    @cache
    def chain(hazards: frozenset[int], stops: frozenset[int], cells: int, most: int) -> Chain:
        return Chain(design.graph, design.stays, hazards, stops, cells, most)

    def finer(rule: Integration) -> Integration | None:
        is_integrated = design.effects.is_continuous
        return finer_over_effects(rule, q, design.directions) if is_integrated else None

    def prepare(subjects: Ints, cells: int) -> Callable[[Floats, Integration], Floats]:
        past = Past(records, subjects, times[:, -1], max(_PAST_NODES, cells // 2))
        futures = {
            key: [
                Future(past, chain(*key, each, 4 + cells // 2), times[past.subject], each)
                for each in (cells, cells // 2)[: 1 + (cells >= _EXTRAPOLATED)]
            ]
            for key in dict.fromkeys(column[:2] for column in wanted)
        }
        firsts = np.searchsorted(past.owner, np.arange(len(subjects)))

        def evaluate(draws: Floats, integration: Integration) -> Floats:
            rule = design.effects.rule(integration, design.directions)
            found = np.empty((len(draws), len(subjects), len(wanted), times.shape[1]))
            for i, params in enumerate(draws):
                nodes = past.nodes(params, shared_by_lanes(rule.nodes(params)))
                results = {k: [f.run(params, *nodes) for f in pair] for k, pair in futures.items()}
                for j, column in enumerate(wanted):
                    fine, *more = (column.read(r, past.now.state) for r in results[column[:2]])
                    # The error is of second order in the cells' width, so this removes most of it.
                    found[i, :, j] = np.add.reduceat(fine + sum(fine - x for x in more) / 3, firsts)
            return np.maximum(found, 0)

        return evaluate

    def forecast(run: Ints) -> Floats:
        @cache
        def prepared(chosen: bytes, cells: int) -> Callable[[Floats, Integration], Floats]:
            return prepare(run[np.frombuffer(chosen, np.intp)], cells)

        @cache
        def at_centre(chosen: bytes, rule: Integration) -> Floats:
            return prepared(chosen, rule.time_nodes)(centre, rule)[0]

        def measure(chosen: Ints, rule: Integration) -> Floats:
            found = at_centre(chosen.tobytes(), rule).reshape(len(chosen), -1)
            return _LARGE_COUNT * np.arcsinh(found / _LARGE_COUNT)

        ids = records.cohort.ids[run]
        found = np.empty((len(draws), len(run), len(wanted), times.shape[1]))
        for chosen, rule in refine(len(run), settled, measure, _SETTLED, finer, what, ids):
            found[:, chosen] = at_centre(chosen.tobytes(), rule)
        if np.ptp(draws, axis=0).any():
            for chosen, rule in refine(len(run), cheap, measure, _CHEAP, finer, None, ids):
                each = prepared(chosen.tobytes(), rule.time_nodes)(draws, rule)
                mean = at_centre(chosen.tobytes(), rule)
                # Near 0 a ratio is noise, so there the correction is a difference.
                share = (each + 1e-6) / (mean + 1e-6)
                found[:, chosen] = each + (found[:, chosen] - mean) * share
        return _in_bounds(np.maximum(found, 0), wanted, what)

    return forecast


def _in_bounds(found: Floats, wanted: list[_Column], what: str) -> Floats:
    """Undo what extrapolation and correction did to sums and order, within their errors."""
    if what == "state":
        return found / found.sum(axis=2, keepdims=True)
    for j, column in enumerate(wanted):
        keep_order = np.minimum if column.hazard is None else np.maximum
        found[:, :, j] = keep_order.accumulate(found[:, :, j], axis=-1)
    return found if what == "count" else np.minimum(found, 1)
