"""Reads one column of a user's table as ids, numbers, times or a factor."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from .._errors import DataError, few, suggest
from .._typing import Bools, Floats
from .spelling import find_misspelling, visible

MAX_LEVELS = 200
DAYS = {"hours": 1 / 24, "days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}

_NUMBER = re.compile(r"[-+\u2212(]?[$€£]?\d*[\d.,'\u2019\s]*\d([eE][-+]?\d+)?\s*[%$€£)]?")
_ZONE = r"\d[T ]\d.*(?:Z|[-+]\d[\d:]*)\s*$"  # after the time of day
_MISSING = {"na", "n/a", "#n/a", "n.a.", "nan", "null", ".", "?", "-", "--", ""}


def is_table(value: Any) -> bool:
    """Say if this is a table of pandas, polars, Arrow or another library that speaks Arrow."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def _from_arrow(table: pa.Table) -> pd.DataFrame:
    frame = pd.DataFrame.from_arrow(table)
    if table.schema.pandas_metadata is None:
        # Elsewhere than in pandas, unordered categories come in whatever order the rows did.
        for name, column in frame.select_dtypes("category").items():
            if not column.cat.ordered:
                frame[name] = column.cat.reorder_categories(column.cat.categories.sort_values())
    return frame


def tidy(table: Any, what: str) -> pd.DataFrame:
    """Return a pandas copy without its wholly empty rows, with blank cells as missing."""
    if not is_table(table):
        raise DataError(
            f"The {what} must be a pandas, polars or Arrow table, not {type(table).__name__}."
        )
    if not isinstance(table, pd.DataFrame):
        try:
            table = _from_arrow(pa.table(table))
        except pa.ArrowException as error:
            raise DataError(
                f"The {what} table has a column that Arrow cannot read ({error}). Cast it to text."
            ) from error
    if table.columns.has_duplicates:
        names = table.columns[table.columns.duplicated()]
        raise DataError(f"The {what} table has more than one column named {few(names)}.")
    table = table.reset_index(drop=True)
    for name in table:
        column = table[name]
        if column.dtype.kind not in "biufmM":
            blank = [v for v in column.dropna().unique() if isinstance(v, str) and not v.strip()]
            table[name] = column.mask(column.isin(blank)) if blank else column
    return table.dropna(how="all").reset_index(drop=True).infer_objects()


def find(name: str, columns: Iterable[Any]) -> Any:
    """Return the column called `name`, or None. Python rewrites some letters in formulas."""
    columns = list(columns)
    if name in columns:
        return name
    same = (c for c in columns if _normalised(c) == _normalised(name))
    return next(same, None)


def _normalised(name: Any) -> str:
    return unicodedata.normalize("NFKC", str(name))


def no_such_column(name: str, columns: Iterable[Any], where: str) -> DataError:
    columns = list(columns)
    if any(name in re.split(r"[;\t|,]\s*", str(c).replace('"', "")) for c in columns):
        advice = "It is part of a longer name, so read the file again with the right `sep=`."
    elif sum(str(c).startswith("Unnamed:") for c in columns) > len(columns) / 2:
        advice = "Most columns have no name: is there a title above the header (`skiprows=`)?"
    else:
        advice = suggest(name, columns)
    return DataError(f"There is no column {name!r} in {where}. {advice}")


def require(table: pd.DataFrame, name: str, what: str) -> pd.Series:
    found = find(name, table.columns)
    if found is None:
        raise no_such_column(name, table.columns, f"the {what} table")
    return table[found]


def refuse(bad: Bools, ids: Any, problem: str, advice: str = "") -> None:
    """Raise if any row is `bad`, naming the subjects. `ids` holds each row's id."""
    if bad.any():
        raise DataError(f"{problem} for subjects {few(np.asarray(ids)[bad])}. {advice}".strip())


def widen(column: pd.Series) -> pd.Series:
    """Turn float32 into the decimals that were typed: 0.1, and not 0.100000001."""
    dtype = column.cat.categories.dtype if column.dtype == "category" else column.dtype
    if getattr(dtype, "numpy_dtype", dtype) != np.float32:
        return column
    # Arrow prints the shortest decimal that rounds to each value, at millions a second.
    text = pa.array(column.astype(np.float32).to_numpy()).cast(pa.large_string())
    return pd.Series(text.cast(pa.float64()).to_numpy(), column.index, name=column.name)


def plain(column: pd.Series) -> pd.Series:
    """Drop a categorical, nullable or Arrow wrapper, and turn whole floats back into integers."""
    column = widen(column)
    if not isinstance(column.dtype, np.dtype | pd.DatetimeTZDtype):
        column = column.astype(object).where(column.notna(), np.nan)
    column = column.infer_objects()
    if column.dtype.kind == "f" and ((column % 1 == 0) & (column.abs() <= 2**53)).all():
        return column.astype(np.int64)
    return column


def read_ids(table: pd.DataFrame, name: str, what: str) -> pd.Series:
    ids = plain(require(table, name, what))
    if ids.isna().any():
        raise DataError(
            f"Column {name!r} of the {what} table is empty in {ids.isna().sum()} rows, such as "
            f"{table[ids.isna()].iloc[0].dropna().head(4).to_dict()}. Every row needs its id."
        )
    if ids.dtype.kind == "O":
        distinct = ids.unique()
        if len({isinstance(v, str) for v in distinct}) > 1:
            numbers = [v for v in distinct if not isinstance(v, str)]
            raise DataError(f"Column {name!r} mixes text ids with numbers such as {few(numbers)}.")
        refuse_lookalikes(name, (v for v in distinct if isinstance(v, str)))
    return ids


def refuse_lookalikes(name: str, values: Iterable[Any]) -> None:
    seen: dict[str, Any] = {}
    for value in values:
        key = " ".join(_normalised(value).split()).casefold()
        if seen.setdefault(key, value) != value:
            raise DataError(
                f"Column {name!r} holds both {seen[key]!r} and {value!r}, which differ only in "
                "case, spaces or type. Spell them the same, or clearly apart."
            )


def refuse_misspellings(name: str, levels: list[Any], known: list[Any] | None = None) -> None:
    """Raise if two levels are spellings of one. Ids are held only to `refuse_lookalikes`.

    With the `known` levels of a fit, raise only if a new level is a spelling of one of those.
    """
    if not (pair := find_misspelling(levels, known)):
        return
    first, second = pair
    found = f"holds both {first!r} and {second!r}"
    if known is not None:
        found = f"holds {second!r} and the model has {first!r}"
    raise DataError(
        f"Column {name!r} {found}, which differ only in case, spaces, punctuation or type. "
        "Spell them the same, or clearly apart."
    )


def read_numbers(column: pd.Series, ids: Any) -> Floats:
    """Read numbers, with NaN where one is missing."""
    if column.dtype.kind in "mM":
        raise DataError(f"Column {column.name!r} holds dates or durations. Convert it to numbers.")
    column = widen(column)
    if column.dtype.kind not in "biuf":
        text = column.astype(object).where(column.notna(), np.nan)
        column = pd.to_numeric(text, errors="coerce")
        bad = (column.isna() & text.notna()).to_numpy()
        refuse(
            bad,
            ids,
            f"Column {column.name!r} must hold numbers, but has the text {few(text[bad])}",
            "Correct it, or read the file with the right `decimal=`, `thousands=` or `na_values=`.",
        )
    values = column.to_numpy(dtype=float, na_value=np.nan)
    refuse(np.isinf(values), ids, f"Column {column.name!r} is infinite")
    return values


def is_elapsed(column: pd.Series) -> bool:
    """Say if times are numbers or durations, which need no origin."""
    return column.dtype.kind in "iufm"


def read_times(
    column: pd.Series, ids: Any, origin: pd.Series | None, unit: str | None, signed: bool = False
) -> Floats:
    """Read times as numbers, converting dates and durations.

    `origin` is by row. Only `signed` times may come before it.
    """
    if origin is not None and origin.dtype.kind in "biuf" and origin.notna().any():
        raise DataError(
            f"Column {origin.name!r} holds numbers, such as {few(origin.dropna()[:1])}, but "
            "`origin=` takes dates. Convert all the times with `pd.to_datetime` (a spreadsheet's "
            "need unit='D', origin='1899-12-30'), or subtract it yourself and leave `origin=` out."
        )
    if origin is not None and not is_elapsed(column):
        column = _elapsed(column, origin, ids)
    if column.dtype.kind == "M" or (column.dtype.kind == "m" and unit is None):
        raise DataError(
            f"Column {column.name!r} holds dates or durations. Give `unit=`, such as 'years', and "
            "for dates `origin=`, the column with each subject's date of time 0."
        )
    if column.dtype.kind == "m" and unit is not None:
        column = column.astype("timedelta64[us]") / pd.Timedelta(days=1) / DAYS[unit]
    times = read_numbers(column, ids)
    if not signed:
        refuse(times < 0, ids, f"Column {column.name!r} is negative", "The clock starts at 0.")
    return times


def _elapsed(column: pd.Series, origin: pd.Series, ids: Any) -> pd.Series:
    """Subtract dates. Those with a zone are instants, and those without are clock readings."""
    (dates, zoned), (starts, zoned_start) = _read_dates(column, ids), _read_dates(origin, ids)
    elapsed = (dates - starts.array).rename(column.name)
    refuse(
        (zoned != zoned_start) & elapsed.notna().to_numpy(),
        ids,
        f"Only one of {column.name!r} and {origin.name!r} has a time zone",
        "Give the other its zone with `.dt.tz_localize(zone)`, or remove it with "
        "`.dt.tz_localize(None)`.",
    )
    return elapsed


def _read_dates(column: pd.Series, ids: Any) -> tuple[pd.Series, Bools]:
    """Read dates as if those without a zone were in UTC, and mark those with one."""
    column = plain(column)
    if column.dtype.kind in "biuf" and column.notna().any():
        raise DataError(f"Column {column.name!r} holds numbers, but the other times are dates.")
    dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
    bad = (dates.isna() & column.notna()).to_numpy()
    if bad.any():
        refuse(
            bad,
            ids,
            f"Column {column.name!r} has dates that are not year-month-day, {few(column[bad], 3)},",
            "Convert it with `pd.to_datetime` and the right `format=`.",
        )
    if column.dtype.kind == "M":
        return dates, np.full(len(column), column.dt.tz is not None)
    return dates, column.astype(str).str.contains(_ZONE, na=False).to_numpy(bool)


def read_levels(column: pd.Series, declared: bool) -> list[Any] | None:
    """Return a factor's levels in order, or None for numbers. `declared` is for `C(column)`."""
    name, is_category = str(column.name), isinstance(column.dtype, pd.CategoricalDtype)
    present = plain(column.dropna().drop_duplicates())
    is_numeric = present.dtype.kind in "biufmM" or types.infer_dtype(present) == "decimal"
    if not is_category and (is_numeric or present.empty):
        return None
    levels = [v if types.is_number(v) else str(v) for v in present.tolist()]
    if not (declared or (is_category and len(levels) <= 20)):
        numbers = sum(bool(_NUMBER.fullmatch(str(v).strip())) for v in levels)
        with_digits = sum(bool(re.match(r"\W*\d", str(v))) for v in levels)
        if 2 * numbers >= len(levels) or with_digits > 20:
            odd = [v for v in levels if np.isnan(pd.to_numeric(v, errors="coerce"))]
            raise DataError(
                f"Column {name!r} looks like numbers that arrived as text: {few(odd or levels)}. "
                f"Convert it to numbers, or write C({name}) if it is a factor."
            )
    absent = [v for v in levels if visible(v) in _MISSING]
    if absent and not (declared or is_category) and "+" not in levels:
        raise DataError(
            f"Column {name!r} holds {few(absent)}, which looks like a missing value. "
            f"Fill it in, or write C({name}) if it is a level."
        )
    refuse_misspellings(name, levels)
    if is_category:
        return [levels[i] for i in np.argsort(column.dropna().drop_duplicates().cat.codes)]
    return sorted(levels, key=str)


def read_factor(column: pd.Series, levels: list[Any]) -> pd.Categorical:
    """Encode with the given levels. A missing value stays missing."""
    codes, found = pd.factorize(widen(column))
    spelt = [v if types.is_number(v) else str(v) for v in found.tolist()]
    position = {level: i for i, level in enumerate(levels)}
    unseen = [v for v in spelt if v not in position]
    if unseen:
        raise DataError(
            f"Column {column.name!r} holds {few(unseen)}, which the model has not seen. "
            f"Its levels are {few(levels, 20)}."
        )
    recoded = np.array([*(position[v] for v in spelt), -1])[codes]
    return pd.Categorical.from_codes(recoded, pd.Index(levels))
