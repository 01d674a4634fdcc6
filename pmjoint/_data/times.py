"""Reads the times that a call is asked about."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd

from .._errors import SpecificationError
from .._typing import Floats
from . import columns as col
from .cohort import Cohort

MAX_TIMES = 1_000
_DATES = date, timedelta, np.datetime64, np.timedelta64


def refuse_dates(times: Any) -> None:
    """Refuse dates and durations, which NumPy would turn into nanoseconds."""
    listed = times if isinstance(times, list | tuple) else np.ravel(times)
    if any(isinstance(each, _DATES) for each in listed):
        raise SpecificationError(
            "Give times as numbers on the study's clock, in its `unit=`, and not as dates or "
            "durations. Only a landmark or a horizon that is a column of the tables may hold those."
        )


def read_subject_times(cohort: Cohort, given: Any, what: str) -> Floats:
    """Read a time for each subject from a number, a column's name, or a Series by id."""
    if isinstance(given, str):
        return cohort.per_subject(given).to_numpy()
    if isinstance(given, Mapping | pd.Series):
        refuse_dates(series := pd.Series(given))
        if series.index.name != cohort.names.id and isinstance(series.index, pd.RangeIndex):
            raise SpecificationError(f"Index the {what} by id, or pass the name of its column.")
        values = col.widen(series).reindex(cohort.ids).to_numpy(float, na_value=np.nan)
        col.refuse(
            np.isnan(values), cohort.ids, f"The {what}, which is looked up by id, is missing"
        )
    elif np.size(given) == 1:
        refuse_dates(given)
        values = np.full(len(cohort), _as_typed(given)[0])
    else:
        raise SpecificationError(f"The {what} is one number, a column's name, or a Series by id.")
    return _checked(values, what)


def read_time_list(times: Any) -> Floats:
    refuse_dates(times)
    try:
        values = np.unique(_as_typed(times))
    except TypeError, ValueError:
        raise SpecificationError("`times` is a number or a list of them.") from None
    if not 1 <= len(values) <= MAX_TIMES:
        raise SpecificationError(f"Give 1 to {MAX_TIMES:,} times, not {len(values):,}.")
    return _checked(values, "times")


def _as_typed(times: Any) -> Floats:
    return col.widen(pd.Series(np.ravel(times))).to_numpy(float)


def _checked(values: Floats, what: str) -> Floats:
    if not (np.isfinite(values) & (values >= 0)).all():
        raise SpecificationError(f"The {what} must be finite, and 0 or more.")
    return values
