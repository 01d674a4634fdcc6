"""Each cause's cumulative incidence after a landmark, where a subject can have just one event."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from .._inference.pointwise import refine
from .._kernel.blocks import Blocks
from .._kernel.layout import SHARES
from .._model import slots
from .._model.records import Records
from .._model.rows import Term, for_units
from .._quadrature.nodes import shared_by_lanes
from .._quadrature.rules import (
    Integration,
    finer_over_effects,
    risk_rule,
)
from .._typing import Floats, Ints
from . import landmarks

_TOLERANCE = 3e-4


class _Forecast:
    """Some subjects' rows under one time rule: their values, their survival, and the future."""

    def __init__(self, records: Records, subjects: Ints, times: Floats, time_nodes: int) -> None:
        design, cohort, landmark = records.design, records.cohort, records.outcomes.end[subjects]
        count, one = times.shape[1], design.layout.one
        rows = [for_units(each, subjects) for each in records.marker_rows(subjects)]
        rows += records.event_rows(records.histories(subjects, time_nodes), time_nodes)
        subject, edges = np.repeat(subjects, count), np.c_[landmark, times[subjects]]
        interval, time, weight = design.time_nodes(
            subject,
            edges[:, :-1].ravel(),
            edges[:, 1:].ravel(),
            records.breaks(time_nodes),
            time_nodes,
        )
        unit = interval // count
        span = Term(slots.EXTRA, (edges[:, -1] - edges[:, 0])[unit], one, one)
        future = design.hazards(cohort, subject[interval], time)
        rows += [each.plus(span) for each in design.weighted(future, weight, unit, slots.FORECAST)]
        self._design, self._blocks = design, Blocks(rows, len(subjects), design)
        # The number of steps that each subject has taken by each time.
        self._steps = np.bincount(interval, minlength=len(subject)).reshape(-1, count).cumsum(1)

    def risks(self, draws: Floats, integration: Integration) -> Floats:
        """Return the causes' risks, shape (draws, subjects, causes, times)."""
        design, (size, count), most = self._design, self._steps.shape, int(self._steps.max())
        causes, rule = len(design.causes), design.effects.rule(integration, design.directions)
        risks = np.zeros((len(draws), size, causes, count))
        totals = np.zeros((size, most + 1, causes))
        for i, params in enumerate(draws if most else ()):
            nodes = shared_by_lanes(rule.nodes(params))
            increments = self._blocks.run(params, nodes, SHARES, extra=most * causes)[2]
            increments = self._blocks.gather(increments).reshape(size, -1, causes)
            np.cumsum(increments, axis=1, out=totals[:, 1:])
            risks[i] = totals[np.arange(size)[:, None], self._steps].swapaxes(1, 2)
        return risks


def forecaster(records: Records, draws: Floats, times: Floats) -> Callable[[Ints], Floats]:
    """Return what gives a run of subjects' risks, shape (draws, subjects, causes + 1, times).

    Each subject's rule is checked at the mean of the draws.
    """
    design, ids = records.design, records.cohort.ids
    causes, centre = len(design.causes), draws.mean(axis=0, keepdims=True)
    first = replace(risk_rule(design.directions), time_nodes=landmarks.TIME_NODES)

    def finer(rule: Integration) -> Integration | None:
        if not design.effects.is_continuous:
            return None
        return finer_over_effects(rule, design.effects.q, design.directions)

    def forecast(run: Ints) -> Floats:
        @cache
        def rows(chosen: bytes, time_nodes: int) -> _Forecast:
            return _Forecast(records, run[np.frombuffer(chosen, np.intp)], times, time_nodes)

        def evaluate(chosen: Ints, rule: Integration) -> Floats:
            found = rows(chosen.tobytes(), rule.time_nodes).risks(centre, rule)
            return found.reshape(len(chosen), -1)

        risks = np.zeros((len(draws), len(run), causes + 1, times.shape[1]))
        for chosen, rule in refine(len(run), first, evaluate, _TOLERANCE, finer, "risk", ids[run]):
            risks[:, chosen, :-1] = rows(chosen.tobytes(), rule.time_nodes).risks(draws, rule)
        risks[:, :, -1] = 1 - risks.sum(axis=2)
        return np.clip(risks, 0, 1, out=risks)

    return forecast
