"""Takes in a user's table, or a list of them, as one pandas frame."""

from typing import Any

import numpy as np
import pandas as pd

from .._errors import DataError
from .._typing import Floats
from . import columns as col
from .names import Names

SOURCE = "(table)"  # the column that numbers the table of each row, where a list was given


def read_visits(visits: Any, keys: list[str]) -> pd.DataFrame:
    """Tidy a table of visits, or stack a list of them. Each must have the columns `keys`."""
    if not isinstance(visits, list | tuple):
        return col.tidy(visits, "visits")
    if not visits:
        raise DataError("The list of visits tables is empty.")
    frames = []
    for number, table in enumerate(visits):
        frame = col.tidy(table, f"visits[{number}]")
        for key in keys:
            column = col.require(frame, key, f"visits[{number}]")
            frame[column.name] = col.plain(column)
        frames.append(frame.assign(**{SOURCE: number}))
    # Stacking widens a float32 by its bits, and an empty table's dtypes would spoil the others'.
    stacked = pd.concat(
        [frame.apply(col.widen) for frame in frames if len(frame)] or frames, ignore_index=True
    )
    return stacked.reindex(columns=list(dict.fromkeys(c for frame in frames for c in frame)))


def check_events(
    table: pd.DataFrame, ids: pd.Series, time: Floats, bounds: dict[str, Floats], names: Names
) -> None:
    """Check an events table on its own. `bounds` has its `event_after` and `resume` times."""
    status = col.plain(col.require(table, names.status, "events"))
    for name, missing in ((names.time, np.isnan(time)), (names.status, status.isna().to_numpy())):
        col.refuse(missing, ids, f"Column {name!r} of the events table is missing")
    col.refuse(
        pd.DataFrame({"id": ids, "time": time, "status": status}).duplicated().to_numpy(),
        ids,
        "The events table lists the same event twice",
        "Drop the copy or, if there were two, give them their own times.",
    )
    for name, values in bounds.items():
        side, wrong = (
            ("before", values < time) if name == names.resume else ("after", values > time)
        )
        col.refuse(wrong, ids, f"Column {name!r} of the events table is {side} {names.time!r}")


def holding(frame: pd.DataFrame, name: Any) -> pd.Series:
    """Mark the rows of a stacked frame that come from a table with values in this column."""
    return frame[name].notna().groupby(frame[SOURCE]).transform("any")


def refuse_shared_marker(frame: pd.DataFrame, name: str) -> None:
    """Raise if two stacked tables hold a marker's column: it may be two things, such as "value"."""
    if SOURCE in frame and frame[SOURCE][col.require(frame, name, "visits").notna()].nunique() > 1:
        raise DataError(
            f"Column {name!r} is in more than one of the visits tables. Give each marker a name "
            "of its own or, if it is one marker, join its tables with `pd.concat`."
        )
