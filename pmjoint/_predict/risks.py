"""Tables of risks, states and counts after a landmark."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from .._data import columns as col
from .._data.times import read_subject_times, read_time_list
from .._errors import SpecificationError
from .._inference.diagnostics import thinned
from .._model.design import Design
from .._model.records import Records
from .._report.table import Table, summarise, with_keys
from .._threads import spread
from .._typing import Floats, Ints
from . import competing, histories, landmarks
from .regression import Regression

DRAWS, _SOME_DRAWS, _FEW_DRAWS = 2000, 500, 200
# The share of variance that a regression leaves, at which its limits are as good as those draws'.
_AS_SOME_DRAWS, _AS_FEW_DRAWS = 0.02, 0.04
_MOST_SIMPLE, _MOST_OTHER = 500, 10  # subjects who are evaluated at every draw
_MOST_IN_A_RUN = 256  # subjects with event histories, whose rows are many


def _is_simple(design: Design) -> bool:
    return design.graph.is_competing and not design.has_curved_hazards


def _most_subjects(design: Design) -> int:
    return _MOST_SIMPLE if _is_simple(design) else _MOST_OTHER


def forecast[T](
    records: Records,
    draws: Floats,
    times: Floats,
    what: str,
    reduce: Callable[[Ints, Floats], T],
    is_rough: bool = False,
    subjects: Ints | None = None,
) -> list[T]:
    """Apply `reduce` to each run of subjects and its results (draws, subjects, columns, times).

    `times` has shape (subjects, times), and rises along each row. See `histories.columns`.
    A rough result has a cheap rule, unchecked. The sorted `subjects` are by default all.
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
    chosen = np.arange(len(ids)) if subjects is None else subjects
    runs = [chosen[run] for run in landmarks.runs(len(chosen), len(draws), count * times.shape[1])]
    is_simple = _is_simple(design)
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


def _summaries(
    records: Records,
    draws: Floats,
    times: Floats,
    what: str,
    ci_prob: float,
    subjects: Ints | None = None,
) -> pd.DataFrame:
    def reduce(_: Ints, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(summarise(values, ci_prob))

    parts = forecast(records, draws, times, what, reduce, subjects=subjects)
    return pd.concat(parts, ignore_index=True)


def _regressed(
    records: Records, draws: Floats, times: Floats, what: str, ci_prob: float
) -> pd.DataFrame:
    """As `_summaries`, by regression. Subjects whom that fits badly get real draws instead."""
    regression = Regression(draws)
    if not regression.is_worth_it:
        return _summaries(records, draws, times, what, ci_prob)

    def reduce(_: Ints, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(regression.summarise(values, ci_prob, what == "count"))

    parts = forecast(records, draws[regression.chosen], times, what, reduce)
    frame = pd.concat(parts, ignore_index=True)
    unexplained = frame.pop("unexplained").to_numpy().reshape(len(times), -1).max(axis=1)
    affordable, is_off = len(draws) * _most_subjects(records.design), unexplained > _AS_FEW_DRAWS
    if (unexplained > _AS_SOME_DRAWS).sum() * _SOME_DRAWS <= affordable:
        is_off = unexplained > _AS_SOME_DRAWS
    if len(off := np.flatnonzero(is_off)):
        chosen = thinned(draws, max(affordable // len(off), _FEW_DRAWS))
        again = _summaries(records, chosen, times, what, ci_prob, off)
        frame.loc[np.repeat(is_off, len(frame) // len(times))] = again.to_numpy()
    return frame


def _table(
    records: Records,
    keys: pd.DataFrame,
    frame: pd.DataFrame,
    times: Floats,
    what: str,
    ci_prob: float,
) -> Table:
    """Label the results. `keys` has a row for each subject, which says who it is."""
    names = pd.Index(list(histories.columns(records.design, what)))
    each = names.repeat(times.shape[1])
    frame.insert(0, _dimension(what), each.take(np.tile(np.arange(len(each)), len(keys))))
    frame.insert(1, "time", np.repeat(times, len(names), axis=0).ravel())
    table = with_keys(keys, np.repeat(np.arange(len(keys)), len(each)), frame)
    extras = {"keys": list(table.columns[: keys.shape[1]]), "clock": records.design.names.time}
    return Table.of(table, f"predictions.{what}s", ci_prob=ci_prob, **extras)


def _dimension(what: str) -> str:
    return "state" if what == "state" else "cause"


def _for_everyone(records: Records, times: Any) -> Floats:
    values = read_time_list(times)
    return np.broadcast_to(values, (len(records.cohort), len(values)))


def predict(
    records: Records,
    draws: Floats,
    may_economise: bool,
    what: str,
    times: Any,
    horizon: Any,
    ci_prob: float,
    return_draws: bool,
    keys: pd.DataFrame | None = None,
) -> Any:
    """`keys` has a row for each subject, which says who it is: by default, its id.

    If it `may_economise`, a large batch is evaluated at only some of the draws.
    """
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
    is_large = may_economise and len(records.cohort) > _most_subjects(records.design)
    if not return_draws:
        keys = records.cohort.ids.to_frame() if keys is None else keys
        summaries = _regressed if is_large else _summaries
        results = summaries(records, draws, grid, what, ci_prob)
        return _table(records, keys, results, grid, what, ci_prob)
    draws = thinned(draws, _FEW_DRAWS) if is_large else draws
    names, dimension = list(histories.columns(records.design, what)), _dimension(what)
    landmarks.refuse_too_many_draws(len(draws) * grid.size * len(names))
    coords: dict[str, Any] = {"subject": records.cohort.ids.to_numpy(), dimension: names}
    coords |= {"time": grid[0]} if horizon is None else {"horizon": ("subject", grid[:, 0])}
    values = np.concatenate(forecast(records, draws, grid, what, lambda _, found: found), axis=1)
    return xr.DataArray(values, coords, ("draw", "subject", dimension, "time"), what)
