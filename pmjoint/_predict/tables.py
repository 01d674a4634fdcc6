"""Labels subjects' results, as a table of means and intervals or as an array of draws."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from .._data.cohort import Cohort
from .._data.times import read_subject_times, read_time_list
from .._errors import SpecificationError
from .._inference.sampling import MAX_VALUES
from .._report.table import Table, summarise, tails, with_keys
from .._typing import Floats, Ints
from .evaluator import Evaluator, evaluate_together


class Times(NamedTuple):
    """The times asked for, shape (subjects, times)."""

    values: Floats
    is_by_subject: bool

    @classmethod
    def read(cls, cohort: Cohort, times: Any, horizon: Any = None) -> Times:
        if (times is None) == (horizon is None):
            raise SpecificationError(
                "Give `times` for everyone, or one `horizon` for each subject."
            )
        is_by_id = isinstance(times, pd.Series) and times.index.name == cohort.ids.name
        if isinstance(times, str) or is_by_id:
            times, horizon = None, times
        if horizon is not None:
            return cls(read_subject_times(cohort, horizon, "horizon")[:, None], True)
        values = read_time_list(times)
        return cls(np.broadcast_to(values, (len(cohort), len(values))), False)


def refuse_too_many_draws(values: int) -> None:
    if values > MAX_VALUES:
        raise SpecificationError(
            f"That is over {MAX_VALUES:,} numbers, the limit. Ask for fewer draws."
        )


def _dimension(what: str) -> str:
    return "state" if what == "state" else "cause"


def as_table(
    evaluators: Sequence[Evaluator], keys: pd.DataFrame, times: Times, what: str, ci_prob: float
) -> Table:
    """Tabulate a "risk", "state" or "count". `keys` has a row that says who each subject is."""
    tails(ci_prob)

    def reduce(_: Ints, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(summarise(values, ci_prob, axis=-1))

    frame = pd.concat(evaluate_together(evaluators, reduce), ignore_index=True)
    names = pd.Index([each.name for each in evaluators[0].quantities])
    each = names.repeat(times.values.shape[1])
    frame.insert(0, _dimension(what), each.take(np.tile(np.arange(len(each)), len(keys))))
    frame.insert(1, "time", np.repeat(times.values, len(names), axis=0).ravel())
    table = with_keys(keys, np.repeat(np.arange(len(keys)), len(each)), frame)
    clock = evaluators[0].known.design.names.time
    extras = {"keys": list(table.columns[: keys.shape[1]]), "clock": clock}
    return Table.of(table, f"predictions.{what}s", ci_prob=ci_prob, **extras)


def as_draws(evaluators: Sequence[Evaluator], times: Times, what: str) -> xr.DataArray:
    """Return every draw's results, with the dims draw, subject, cause or state, and time."""
    names = [each.name for each in evaluators[0].quantities]
    draws = sum(len(each.repeats) for each in evaluators)
    refuse_too_many_draws(draws * times.values.size * len(names))
    values = np.concatenate(evaluate_together(evaluators, lambda _, found: found))
    ids = evaluators[0].known.records.cohort.ids.to_numpy()
    coords: dict[str, Any] = {"subject": ids, _dimension(what): names}
    if times.is_by_subject:
        coords["horizon"] = "subject", times.values[:, 0]
    else:
        coords["time"] = times.values[0]
    dims = "draw", "subject", _dimension(what), "time"
    return xr.DataArray(np.moveaxis(values, -1, 0), coords, dims, what)


def at_each_landmark(
    predict: Callable[[Any, Any, Any], Any], landmark: Any, times: Any, horizon: Any
) -> Any:
    """Call `predict` with a landmark, times and a horizon. Join its results for a list of them."""
    if not _is_list(landmark):
        return predict(landmark, times, horizon)
    starts = read_time_list(landmark).tolist()
    stops = dict.fromkeys(starts, horizon)
    if _is_list(horizon):
        if not len(horizon) == len(landmark) == len(starts):
            raise SpecificationError("Give one horizon for each landmark, and no landmark twice.")
        stops = dict(zip(starts, np.take(horizon, np.argsort(landmark)), strict=True))
    found = []
    for start in starts:
        later = times
        if _is_list(times) and (grid := read_time_list(times))[-1] >= start:
            later = grid[grid >= start]
        found.append(predict(start, later, stops[start]))
    if isinstance(found[0], xr.DataArray):
        dimension = pd.Index(starts, name="landmark")
        joined = xr.concat(found, dimension, join="outer", coords="different", compat="equals")
        return joined.transpose("draw", "subject", ...)
    return Table.stacked(found, "landmark", starts)


def _is_list(given: Any) -> bool:
    return isinstance(given, list | tuple | range | np.ndarray) and np.size(given) > 1
