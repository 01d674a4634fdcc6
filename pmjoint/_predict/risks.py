"""Tables of risks, states and counts after a landmark."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._data import columns as col
from .._data.times import read_subject_times, read_time_list
from .._errors import SpecificationError
from .._inference.sampling import MAX_VALUES
from .._model.design import Design
from .._model.records import Records
from .._report.table import Table, summarise, with_keys
from .._threads import spread
from .._typing import Floats, Ints
from . import competing, histories, landmarks

_PICTURES = {"risk": "plot_risks", "state": "plot_states", "count": "plot_counts"}
_MOST_IN_A_RUN = 256  # subjects with event histories, whose rows are many


def forecast[T](
    records: Records, draws: Floats, times: Floats, what: str, reduce: Callable[[Floats], T]
) -> list[T]:
    """Apply `reduce` to each run of subjects' results, shape (draws, subjects, columns, times).

    `times` has shape (subjects, times), and rises along each row. See `histories.columns`.
    """
    design, ids, count = (
        records.design,
        records.cohort.ids,
        len(histories.columns(records.design, what)),
    )
    col.refuse(
        times[:, 0] < records.outcomes.end,
        ids,
        "A time comes before the landmark",
        "Times are on the study's clock, not counted from the landmark.",
    )
    landmarks.refuse_unobserved(design, records.outcomes.end, times)
    landmarks.refuse_stopped_clocks(design, records.outcomes.end, times)
    runs = landmarks.runs(len(ids), len(draws), count * times.shape[1])
    is_simple = design.graph.is_competing and not design.has_curved_hazards
    if is_simple:
        forecasters = [competing.forecaster(each, draws, times) for each in records.classes]
    else:
        forecasters = [histories.forecaster(each, draws, times, what) for each in records.classes]
        runs = [
            part for run in runs for part in np.array_split(run, -(-len(run) // _MOST_IN_A_RUN))
        ]

    def results(run: Ints) -> T:
        found = forecasters[0](run)
        if records.is_mixture:
            shares = landmarks.class_shares(records, run, draws)[..., None, None]
            found = found * shares[:, :, 0]
            for c, each in enumerate(forecasters[1:], 1):
                found += each(run) * shares[:, :, c]
        # The causes come first, and then event-free, which is the first state.
        return reduce(np.roll(found, 1, axis=2) if is_simple and what == "state" else found)

    return spread(results, runs)


def _table(
    records: Records, keys: pd.DataFrame, draws: Floats, times: Floats, what: str, ci_prob: float
) -> Table:
    """Tabulate the results. `keys` has a row for each subject, which says who it is."""
    parts = forecast(records, draws, times, what, lambda x: pd.DataFrame(summarise(x, ci_prob)))
    names = pd.Index(list(histories.columns(records.design, what)))
    each = names.repeat(times.shape[1])
    frame = pd.concat(parts, ignore_index=True)
    frame.insert(0, _dimension(what), each.take(np.tile(np.arange(len(each)), len(keys))))
    frame.insert(1, "time", np.repeat(times, len(names), axis=0).ravel())
    table = with_keys(keys, np.repeat(np.arange(len(keys)), len(each)), frame)
    return Table.of(table, _PICTURES[what], keys=list(table.columns[: keys.shape[1]]))


def _dimension(what: str) -> str:
    return "state" if what == "state" else "cause"


def _for_everyone(records: Records, times: Any) -> Floats:
    values = read_time_list(times)
    return np.broadcast_to(values, (len(records.cohort), len(values)))


def predict(
    records: Records,
    draws: Floats,
    what: str,
    times: Any,
    horizon: Any,
    ci_prob: float,
    return_draws: bool,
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
        return _table(records, records.cohort.ids.to_frame(), draws, grid, what, ci_prob)
    names, dimension = list(histories.columns(records.design, what)), _dimension(what)
    if len(draws) * grid.size * len(names) > MAX_VALUES:
        raise SpecificationError(
            f"That is over {MAX_VALUES:,} numbers, the limit. Ask for fewer draws."
        )
    coords: dict[str, Any] = {"subject": records.cohort.ids.to_numpy(), dimension: names}
    coords |= {"time": grid[0]} if horizon is None else {"horizon": ("subject", grid[:, 0])}
    values = np.concatenate(forecast(records, draws, grid, what, lambda found: found), axis=1)
    return xr.DataArray(values, coords, ("draw", "subject", dimension, "time"), what)


def population(
    design: Design, covariates: Any, draws: Floats, landmark: Any, times: Any, ci_prob: float
) -> Table:
    records, profiles = landmarks.profiles(design, covariates, landmark)
    return _table(records, profiles, draws, _for_everyone(records, times), "risk", ci_prob)
