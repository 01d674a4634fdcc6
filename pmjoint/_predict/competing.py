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
from .._simd.lanes import WIDTH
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
        self._steps = np.bincount(interval, minlength=len(subject)).reshape(-1, count).cumsum(1)

    def risks(self, draws: Floats, integration: Integration) -> Floats:
        """Return the causes' risks, shape (draws, subjects, causes, times)."""
        design, (size, count), most = self._design, self._steps.shape, int(self._steps.max())
        causes, rule = len(design.causes), design.effects.rule(integration, design.directions)
        risks, blocks = np.zeros((len(draws), size, causes, count)), self._blocks
        # Marks the steps that count by each time, in the kernel's order.
        is_taken = np.arange(most)[:, None] < self._steps[:, None]
        taken = blocks.scatter(is_taken.reshape(size, -1).astype(float))
        taken = taken.reshape(blocks.count, most, count, WIDTH)
        for i, params in enumerate(draws if most else ()):
            nodes = shared_by_lanes(rule.nodes(params))
            increments = blocks.run(params, nodes, SHARES, extra=most * causes)[2]
            increments = increments.reshape(blocks.count, most, causes, WIDTH)
            totals = np.einsum("bscl,bstl->bctl", increments, taken)
            risks[i] = blocks.gather(totals.reshape(blocks.count, -1, WIDTH)).reshape(
                risks[i].shape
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
