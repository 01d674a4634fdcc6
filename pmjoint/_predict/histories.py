"""Risks, state probabilities and expected counts after a landmark, for any event history."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from .._errors import SpecificationError
from .._model.design import Design
from .._model.graph import FIRST_STATE
from .._model.records import Records
from .._quadrature.nodes import shared_by_lanes
from .._quadrature.rules import Integration, history_rules
from .._typing import Floats, Ints
from .chain import Chain, needed_hazards
from .future import Future, Past, Result
from .rules import Evaluate, evaluate_draws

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
        return _Column(needed_hazards(graph, _means(design), {k}), stops, k)

    transitions, paths = needed_hazards(graph, _means(design), set()), graph.reachable()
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
    records: Records, draws: Floats, times: Floats, what: str, is_rough: bool
) -> Callable[[Ints], Floats]:
    """Return what gives a run of subjects' results, shape (draws, subjects, columns, times)."""
    design, wanted = records.design, list(columns(records.design, what).values())
    first = None if is_rough else history_rules(design.directions)[1]

    @cache
    def chain(hazards: frozenset[int], stops: frozenset[int], cells: int, most: int) -> Chain:
        return Chain(design.graph, _means(design), hazards, stops, cells, most)

    def prepare(subjects: Ints, cells: int) -> Evaluate:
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
        def for_some(chosen: Ints, cells: int) -> Evaluate:
            return prepare(run[chosen], cells)

        found = evaluate_draws(design, records.cohort.ids[run], for_some, draws, first, what)
        return _in_bounds(found, wanted, what)

    return forecast


def _in_bounds(found: Floats, wanted: list[_Column], what: str) -> Floats:
    """Undo what extrapolation and correction did to sums and order, within their errors."""
    if what == "state":
        return found / found.sum(axis=2, keepdims=True)
    for j, column in enumerate(wanted):
        keep_order = np.minimum if column.hazard is None else np.maximum
        found[:, :, j] = keep_order.accumulate(found[:, :, j], axis=-1)
    return found if what == "count" else np.minimum(found, 1)


def _means(design):  # type: ignore[no-untyped-def]
    means = np.zeros(len(design.begins_stay))
    means[list(design.stay_lengths)] = [each.mean for each in design.stay_lengths.values()]
    return means
