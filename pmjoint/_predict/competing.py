"""Each cause's cumulative incidence after a landmark, where a subject can have just one event."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._kernel.blocks import Blocks
from .._kernel.layout import SHARES
from .._model import slots
from .._model.records import Records
from .._model.rows import Term, for_units
from .._quadrature.nodes import shared_by_lanes
from .._quadrature.rules import (
    Integration,
    risk_rule,
)
from .._typing import Floats, Ints
from . import landmarks
from .rules import Evaluate, evaluate_draws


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


def forecaster(
    records: Records, draws: Floats, times: Floats, is_rough: bool
) -> Callable[[Ints], Floats]:
    """Return what gives a run of subjects' risks, shape (draws, subjects, causes + 1, times)."""
    design, ids = records.design, records.cohort.ids
    first = replace(risk_rule(design.directions), time_nodes=landmarks.TIME_NODES)

    def forecast(run: Ints) -> Floats:
        def prepare(chosen: Ints, time_nodes: int) -> Evaluate:
            return _Forecast(records, run[chosen], times, time_nodes).risks

        risks = evaluate_draws(
            design, ids[run], prepare, draws, None if is_rough else first, "risk"
        )
        # Undo what the correction did to order and sums, within its error.
        steps = np.diff(np.maximum.accumulate(risks, axis=3), axis=3, prepend=0)
        together = steps.sum(axis=2, keepdims=True)
        total = np.minimum(together.cumsum(axis=3), 1)
        steps *= np.diff(total, axis=3, prepend=0) / (together + 1e-300)
        return np.concatenate([steps.cumsum(axis=3), 1 - total], axis=2)

    return forecast
