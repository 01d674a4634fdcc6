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
from .._quadrature.rules import Integration, risk_rule
from .._typing import Floats, Ints
from .rules import Evaluate, evaluate_draws

_TIME_NODES = 8  # of the first fine rule, whose check with twice as many gives the result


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
        steps = np.bincount(interval, minlength=len(subject)).reshape(-1, 1, count).cumsum(2)
        causes = len(design.causes)
        self._has_future, self._extra = bool(steps.any()), int(steps.max() + 1) * causes
        self._cells = self._blocks.cells(steps * causes + np.arange(causes)[:, None], self._extra)

    def risks(self, draws: Floats, integration: Integration) -> Floats:
        """Return the causes' risks, shape (draws, subjects, causes, times)."""
        rule = self._design.effects.rule(integration, self._design.directions)
        risks = np.zeros((len(draws), *self._cells.shape))
        if self._has_future:
            for out, params in zip(risks, draws, strict=True):
                nodes = shared_by_lanes(rule.nodes(params))
                out[:] = self._blocks.run(params, nodes, SHARES, extra=self._extra)[2].take(
                    self._cells
                )
        return risks


def forecaster(
    records: Records, draws: Floats, times: Floats, is_rough: bool
) -> Callable[[Ints], Floats]:
    """Return what gives a run of subjects' risks, shape (draws, subjects, causes + 1, times)."""
    design, ids = records.design, records.cohort.ids
    first = replace(risk_rule(design.directions), time_nodes=_TIME_NODES)

    def forecast(run: Ints) -> Floats:
        def prepare(chosen: Ints, time_nodes: int) -> Evaluate:
            return _Forecast(records, run[chosen], times, time_nodes).risks

        risks = evaluate_draws(
            design, ids[run], prepare, draws, None if is_rough else first, "risk"
        )
        return _in_bounds(risks)

    return forecast


def _in_bounds(risks: Floats) -> Floats:
    """Undo what the correction did to order and sums, within its error, and add the event-free."""
    draws, subjects, causes, times = risks.shape
    # NumPy is slow along a short last axis, so the subjects go last.
    found, free = np.empty((draws, causes + 1, times, subjects)), np.ones((draws, subjects))
    highest, so_far = np.zeros((2, draws, causes, subjects))
    for t in range(times):
        steps = np.maximum(risks[..., t].swapaxes(1, 2) - highest, 0, order="C")
        highest += steps
        together = steps.sum(axis=1)
        failing = np.minimum(together, free)
        so_far += steps * (failing / (together + 1e-300))[:, None]
        free -= failing
        found[:, :-1, t], found[:, -1, t] = so_far, free
    return np.ascontiguousarray(np.moveaxis(found, 3, 1))
