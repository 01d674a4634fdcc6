"""Each cause's cumulative incidence after a landmark."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._data import columns as col
from .._data.times import read_subject_times, read_time_list
from .._errors import SpecificationError
from .._inference.pointwise import refine
from .._inference.sampling import MAX_VALUES
from .._kernel.blocks import Blocks
from .._kernel.layout import SHARES
from .._model import slots
from .._model.design import Design
from .._model.records import Records
from .._model.rows import Term, for_units
from .._quadrature.nodes import in_every_lane
from .._quadrature.rules import (
    FINE_TIME_NODES,
    GaussHermite,
    Integration,
    finer_over_effects,
    risk_rule,
)
from .._report.table import Table, summarise, with_keys
from .._threads import spread
from .._typing import Floats, Ints
from . import landmarks

EVENT_FREE = "event-free"
_TOLERANCE = 3e-4


class _Forecast:
    """Some subjects' rows under one time rule: their values, their survival, and the future."""

    def __init__(self, records: Records, subjects: Ints, times: Floats, time_nodes: int) -> None:
        design, cohort, landmark = records.design, records.cohort, records.outcomes.end[subjects]
        breaks, count, one = records.breaks(FINE_TIME_NODES), times.shape[1], design.layout.one
        rows = [for_units(each, subjects) for each in records.marker_rows(subjects)]
        rows += design.exposure(
            cohort, subjects, records.start[subjects], landmark, breaks, time_nodes
        )
        subject, edges = np.repeat(subjects, count), np.c_[landmark, times[subjects]]
        interval, time, weight = design.time_nodes(
            subject, edges[:, :-1].ravel(), edges[:, 1:].ravel(), breaks, time_nodes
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
            nodes = rule.nodes(params)
            if not isinstance(integration, GaussHermite):
                # Each lane has its own points, and a subject's lane depends on the batch.
                nodes = nodes._replace(points=in_every_lane(nodes.points[..., 0]))
            increments = self._blocks.run(params, nodes, SHARES, extra=most * causes)[2]
            increments = self._blocks.gather(increments).reshape(size, -1, causes)
            np.cumsum(increments, axis=1, out=totals[:, 1:])
            risks[i] = totals[np.arange(size)[:, None], self._steps].swapaxes(1, 2)
        return risks


def incidence[T](
    records: Records, draws: Floats, times: Floats, reduce: Callable[[Floats], T]
) -> list[T]:
    """Apply `reduce` to each run of subjects' risks, shape (draws, subjects, causes + 1, times).

    `times` has shape (subjects, times), and rises along each row. Each subject's rule is checked
    at the mean of the draws.
    """
    design, ids = records.design, records.cohort.ids
    col.refuse(
        times[:, 0] < records.outcomes.end,
        ids,
        "A time comes before the landmark",
        "Times are on the study's clock, not counted from the landmark.",
    )
    landmarks.refuse_unobserved(design, records.outcomes.end, times)
    landmarks.refuse_stopped_clocks(design, records.outcomes.end, times)
    causes, centre = len(design.causes), draws.mean(axis=0, keepdims=True)
    first = replace(risk_rule(design.directions), time_nodes=landmarks.TIME_NODES)

    def finer(rule: Integration) -> Integration | None:
        if not design.effects.is_continuous:
            return None
        return finer_over_effects(rule, design.effects.q, design.directions)

    def forecast(run: Ints) -> T:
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
        return reduce(np.clip(risks, 0, 1, out=risks))

    return spread(forecast, landmarks.runs(len(ids), len(draws), (causes + 1) * times.shape[1]))


def _table(
    records: Records, keys: pd.DataFrame, draws: Floats, times: Floats, ci_prob: float
) -> Table:
    """Tabulate the risks. `keys` has a row for each subject, which says who it is."""
    parts = incidence(records, draws, times, lambda risks: pd.DataFrame(summarise(risks, ci_prob)))
    causes = pd.Index([*records.design.causes, EVENT_FREE])
    each = causes.repeat(times.shape[1])
    frame = pd.concat(parts, ignore_index=True)
    frame.insert(0, "cause", each.take(np.tile(np.arange(len(each)), len(keys))))
    frame.insert(1, "time", np.repeat(times, len(causes), axis=0).ravel())
    table = with_keys(keys, np.repeat(np.arange(len(keys)), len(each)), frame)
    return Table.of(table, "plot_risks", keys=list(table.columns[: keys.shape[1]]))


def _for_everyone(records: Records, times: Any) -> Floats:
    values = read_time_list(times)
    return np.broadcast_to(values, (len(records.cohort), len(values)))


def predict(
    records: Records, draws: Floats, times: Any, horizon: Any, ci_prob: float, return_draws: bool
) -> Any:
    if (times is None) == (horizon is None):
        raise SpecificationError("Give `times` for everyone, or one `horizon` for each subject.")
    if isinstance(times, str) or (
        isinstance(times, pd.Series) and times.index.name == records.cohort.ids.name
    ):
        times, horizon = None, times
    if horizon is None:
        grid = _for_everyone(records, times)
    else:
        grid = read_subject_times(records.cohort, horizon, "horizon")[:, None]
    if not return_draws:
        return _table(records, records.cohort.ids.to_frame(), draws, grid, ci_prob)
    causes = [*records.design.causes, EVENT_FREE]
    if len(draws) * grid.size * len(causes) > MAX_VALUES:
        raise SpecificationError(
            f"That is over {MAX_VALUES:,} numbers, the limit. Ask for fewer draws."
        )
    coords: dict[str, Any] = {"subject": records.cohort.ids.to_numpy(), "cause": causes}
    coords |= {"time": grid[0]} if horizon is None else {"horizon": ("subject", grid[:, 0])}
    values = np.concatenate(incidence(records, draws, grid, lambda risks: risks), axis=1)
    return xr.DataArray(values, coords, ("draw", "subject", "cause", "time"), "risk")


def population(
    design: Design, covariates: Any, draws: Floats, landmark: Any, times: Any, ci_prob: float
) -> Table:
    records, profiles = landmarks.profiles(design, covariates, landmark)
    return _table(records, profiles, draws, _for_everyone(records, times), ci_prob)
