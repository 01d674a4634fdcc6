"""Tables of risks, states and counts after a landmark."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._data import columns as col
from .._data.times import read_subject_times, read_time_list
from .._errors import SpecificationError
from .._model.records import Records
from .._report.table import Table, summarise, with_keys
from .._threads import spread
from .._typing import Floats, Ints
from . import competing, histories, landmarks

_PICTURES = {"risk": "plot_risks", "state": "plot_states", "count": "plot_counts"}
_MANY_DRAWS, _FEW_DRAWS = 2000, 200
_MOST_SIMPLE, _MOST_OTHER = 500, 10  # subjects who get many draws
_MOST_IN_A_RUN = 256  # subjects with event histories, whose rows are many


def default_draws(records: Records) -> int:
    """Take enough for steady limits, unless the subjects are too many to wait for."""
    is_simple = records.design.graph.is_competing and not records.design.has_curved_hazards
    most = _MOST_SIMPLE if is_simple else _MOST_OTHER
    return _MANY_DRAWS if len(records.cohort) <= most else _FEW_DRAWS


def forecast[T](
    records: Records,
    draws: Floats,
    times: Floats,
    what: str,
    reduce: Callable[[Ints, Floats], T],
    is_rough: bool = False,
) -> list[T]:
    """Apply `reduce` to each run of subjects and its results (draws, subjects, columns, times).

    `times` has shape (subjects, times), and rises along each row. See `histories.columns`.
    A rough result has a cheap rule, unchecked.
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
        forecasters = [
            competing.forecaster(each, draws, times, is_rough) for each in records.classes
        ]
    else:
        forecasters = [
            histories.forecaster(each, draws, times, what, is_rough) for each in records.classes
        ]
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
        return reduce(run, np.roll(found, 1, axis=2) if is_simple and what == "state" else found)

    return spread(results, runs)


def _table(
    records: Records, keys: pd.DataFrame, draws: Floats, times: Floats, what: str, ci_prob: float
) -> Table:
    """Tabulate the results. `keys` has a row for each subject, which says who it is."""
    parts = forecast(records, draws, times, what, lambda _, x: pd.DataFrame(summarise(x, ci_prob)))
    names = pd.Index(list(histories.columns(records.design, what)))
    each = names.repeat(times.shape[1])
    frame = pd.concat(parts, ignore_index=True)
    frame.insert(0, _dimension(what), each.take(np.tile(np.arange(len(each)), len(keys))))
    frame.insert(1, "time", np.repeat(times, len(names), axis=0).ravel())
    table = with_keys(keys, np.repeat(np.arange(len(keys)), len(each)), frame)
    return Table.of(
        table, _PICTURES[what], keys=list(table.columns[: keys.shape[1]]), ci_prob=ci_prob
    )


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
    keys: pd.DataFrame | None = None,
) -> Any:
    """`keys` has a row for each subject, which says who it is: by default, its id."""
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
        keys = records.cohort.ids.to_frame() if keys is None else keys
        return _table(records, keys, draws, grid, what, ci_prob)
    names, dimension = list(histories.columns(records.design, what)), _dimension(what)
    landmarks.refuse_too_many_draws(len(draws) * grid.size * len(names))
    coords: dict[str, Any] = {"subject": records.cohort.ids.to_numpy(), dimension: names}
    coords |= {"time": grid[0]} if horizon is None else {"horizon": ("subject", grid[:, 0])}
    values = np.concatenate(forecast(records, draws, grid, what, lambda _, found: found), axis=1)
    return xr.DataArray(values, coords, ("draw", "subject", dimension, "time"), what)
