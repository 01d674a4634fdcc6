"""Each cause's cumulative incidence after a landmark."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._core import layout as slots
from .._core.blocks import Blocks
from .._core.rules import Breaks
from .._core.terms import Rows, Term
from .._data import columns as col
from .._design import Design
from .._errors import SpecificationError
from .._inference.sampling import MAX_VALUES
from .._integration import FINE_TIME_NODES
from .._likelihood import Records, for_units
from .._threads import spread
from .._typing import Floats
from . import questions
from .questions import TIME_NODES
from .table import Table, summarise

EVENT_FREE = "event-free"


def history(records: Records, run: range, breaks: Breaks) -> list[Rows]:
    """Return the rows of what is known at the landmark: the values, and survival."""
    subject = np.array(run)
    landmark = records.outcomes.end[subject]
    groups = [for_units(rows, subject) for rows in records.marker_rows(run)]
    return groups + records.design.exposure(
        records.cohort, subject, records.start[subject], landmark, breaks, TIME_NODES
    )


def incidence[T](
    records: Records, draws: Floats, times: Floats, reduce: Callable[[Floats], T]
) -> list[T]:
    """Apply `reduce` to each run of subjects' risks, shape (draws, subjects, causes + 1, times).

    `times` has shape (subjects, times), and rises along each row.
    """
    design, cohort, landmark = records.design, records.cohort, records.outcomes.end
    col.refuse(
        times[:, 0] < landmark,
        cohort.ids,
        "A time comes before the landmark",
        "Times are on the study's clock, not counted from the landmark.",
    )
    rule, breaks = questions.rule(design), records.breaks(FINE_TIME_NODES)
    causes, count, one = len(design.causes), times.shape[1], design.layout.one

    def forecast(run: range) -> T:
        subject = np.repeat(run, count)
        edges = np.c_[landmark[run], times[run]]
        interval, time, weight = design.time_nodes(
            subject, edges[:, :-1].ravel(), edges[:, 1:].ravel(), breaks, TIME_NODES
        )
        unit = interval // count
        span = Term(slots.EXTRA, (edges[:, -1] - edges[:, 0])[unit], one, one)
        future = design.weighted(
            design.hazards(cohort, subject[interval], time), weight, unit, slots.FORECAST
        )
        blocks = Blocks(
            history(records, run, breaks) + [rows.plus(span) for rows in future],
            len(run),
            design.effects.q,
        )
        # The number of steps that each subject has taken by each time.
        steps = np.bincount(interval, minlength=len(subject)).reshape(-1, count).cumsum(axis=1)
        risks = np.zeros((len(draws), len(run), causes + 1, count))
        totals = np.zeros((len(run), steps.max() + 1, causes))
        for i, params in enumerate(draws if len(time) else ()):
            increments = blocks.run(
                params, rule.nodes(params), slots.SHARES, extra=int(steps.max()) * causes
            )[2]
            np.cumsum(
                blocks.gather(increments).reshape(len(run), -1, causes), axis=1, out=totals[:, 1:]
            )
            risks[i, :, :-1] = totals[np.arange(len(run))[:, None], steps].swapaxes(1, 2)
        risks[:, :, -1] = 1 - risks.sum(axis=2)
        return reduce(np.clip(risks, 0, 1, out=risks))

    return spread(forecast, questions.runs(len(cohort), len(draws), (causes + 1) * count))


def _table(records: Records, draws: Floats, times: Floats, ci_prob: float) -> pd.DataFrame:
    parts = incidence(records, draws, times, lambda risks: pd.DataFrame(summarise(risks, ci_prob)))
    causes, ids = [*records.design.causes, EVENT_FREE], records.cohort.ids
    keys = {
        ids.name: ids.repeat(len(causes) * times.shape[1]),
        "cause": pd.Index(causes)
        .repeat(times.shape[1])
        .take(np.tile(np.arange(len(causes) * times.shape[1]), len(ids))),
        "time": np.repeat(times, len(causes), axis=0).ravel(),
    }
    return pd.concat([pd.DataFrame(keys), pd.concat(parts, ignore_index=True)], axis=1)


def _for_everyone(records: Records, times: Any) -> Floats:
    values = questions.read_times(times)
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
        grid = questions.by_subject(records.cohort, horizon, "horizon")[:, None]
    if not return_draws:
        return Table.of(
            _table(records, draws, grid, ci_prob), "plot_risks", keys=[records.cohort.ids.name]
        )
    causes = [*records.design.causes, EVENT_FREE]
    if len(draws) * grid.size * len(causes) > MAX_VALUES:
        raise SpecificationError(
            f"That is over {MAX_VALUES:,} numbers, the limit. Ask for fewer draws."
        )
    coords: dict[str, Any] = {"subject": records.cohort.ids.to_numpy(), "cause": causes}
    coords |= {"time": grid[0]} if horizon is None else {"horizon": ("subject", grid[:, 0])}
    values = np.concatenate(incidence(records, draws, grid, lambda risks: risks), axis=1)
    return xr.DataArray(values, coords, ("draw", "subject", "cause", "time"), "risk")


def with_covariates(frame: pd.DataFrame, covariates: pd.DataFrame, id: str) -> pd.DataFrame:
    """Replace the ids of `questions.profiles` by the covariates that they stand for."""
    return pd.concat(
        [covariates.take(frame[id]).reset_index(drop=True), frame.drop(columns=id)], axis=1
    )


def population(design: Design, covariates: Any, draws: Floats, times: Any, ci_prob: float) -> Table:
    records, profiles = questions.profiles(design, covariates)
    frame = _table(records, draws, _for_everyone(records, times), ci_prob)
    return Table.of(
        with_covariates(frame, profiles, design.names.id), "plot_risks", keys=list(profiles)
    )
