"""Collects a cohort's events: from the events table, (start, stop] rows and the last status."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._typing import Bools, Floats, Ints
from . import columns as col
from .cohort import Cohort
from .outside import ROUNDING, is_late


class Listed(NamedTuple):
    """Events as the tables list them, in no order."""

    subject: Ints
    after: Floats  # see `Events`
    time: Floats
    resume: Floats  # the end of a stay that it began, or NaN
    status: Any  # an array of labels
    is_last: Bools  # it is the subject's own status

    def where(self, chosen: Bools | Ints) -> Listed:
        return type(self)._make(column[chosen] for column in self)


def among(status: Any, labels: tuple[Any, ...]) -> Bools:
    # Python's own equality, by which True, 1 and 1.0 are one label.
    codes, found = pd.factorize(status)
    return np.array([*(label in labels for label in found.tolist()), False])[codes]


def list_events(cohort: Cohort) -> Listed:
    """List every event once. New subjects may have no outcome, and then have no last event."""
    names, parts = cohort.names, [_in_table(cohort)]
    if cohort.has(names.status) and cohort.has(names.follow_up):
        parts = [_last(cohort), _in_rows(cohort), *parts]
    listed = Listed(*map(np.concatenate, zip(*parts, strict=True)))
    listed = listed.where(~(pd.isna(listed.status) | among(listed.status, names.censored)))
    if cohort.events is None:
        return listed
    # The events table may repeat what the subjects table has, and tell more about it.
    columns = {"subject": listed.subject, "time": listed.time}
    same = pd.DataFrame(columns | {"status": pd.factorize(listed.status)[0]})
    more = pd.DataFrame({"after": listed.after, "resume": listed.resume})
    least = more.groupby([same[key] for key in same], dropna=False).transform("min")
    listed = listed._replace(after=least["after"].to_numpy(), resume=least["resume"].to_numpy())
    return listed.where(~same.duplicated().to_numpy())


def gaps(cohort: Cohort) -> tuple[Ints, Floats, Floats]:
    """Return the subject, start and stop of each gap between (start, stop] rows."""
    rows = cohort.subjects
    continued = np.flatnonzero(np.diff(rows.subject) == 0)
    if not len(continued) or not cohort.has(cohort.names.follow_up):
        return np.empty(0, np.intp), np.empty(0), np.empty(0)
    stop, resume = _by_row(cohort, cohort.names.follow_up)[continued], rows.time[continued + 1]
    is_gap = is_late(resume, stop)
    return rows.subject[continued][is_gap], stop[is_gap], resume[is_gap]


def refuse_impossible_times(cohort: Cohort, end: Floats) -> None:
    """Check the events table against each subject's `end` of follow-up."""
    names, listed = cohort.names, _in_table(cohort)
    col.refuse(
        is_late(listed.time, end[listed.subject]),
        cohort.ids[listed.subject],
        f"The events table has an event after {names.follow_up!r}",
        "Nothing can follow the end of follow-up. Correct one of the two times.",
    )
    has_stay = pd.Series(~np.isnan(listed.resume)).groupby(pd.factorize(listed.status)[0])
    col.refuse(
        np.isnan(listed.resume) & has_stay.transform("any").to_numpy(bool),
        cohort.ids[listed.subject],
        f"Column {names.resume!r} is missing, though other such events have it,",
        "Give the end of follow-up for a stay that never ended, and the event's time for none.",
    )


def _by_row(cohort: Cohort, name: str | None) -> Floats:
    """Read a column of times in the subjects table. It is NaN where there is none."""
    frame = cohort.subjects.frame
    if name is None or (key := col.find(name, frame.columns)) is None:
        return np.full(len(frame), np.nan)
    cohort.per_subject(name, last=True, optional=True)  # turns dates into times
    return frame[key].to_numpy(float)


def end_of_follow_up(cohort: Cohort) -> Floats:
    """Read it for each subject. It is NaN where new subjects have none."""
    if not cohort.has(cohort.names.follow_up):
        return np.full(len(cohort), np.nan)
    return cohort.per_subject(cohort.names.follow_up, last=True, optional=True).to_numpy()


def _listed(subject: Ints, after: Floats, time: Floats, status: Any, is_last: bool) -> Listed:
    after, none = np.where(np.isnan(after), time, after), np.full(len(time), np.nan)
    return Listed(subject, after, time, none, np.array(status, object), np.full(len(time), is_last))


def _last(cohort: Cohort) -> Listed:
    names, after = cohort.names, np.full(len(cohort), np.nan)
    status = cohort.per_subject(names.status, is_time=False, last=True, optional=True)
    if names.event_after is not None and cohort.has(names.event_after):
        after = cohort.per_subject(names.event_after, last=True, optional=True).to_numpy()
    return _listed(np.arange(len(cohort)), after, end_of_follow_up(cohort), col.plain(status), True)


def _in_rows(cohort: Cohort) -> Listed:
    """List the statuses of all (start, stop] rows but each subject's last."""
    names, rows = cohort.names, cohort.subjects
    continued = np.flatnonzero(np.diff(rows.subject) == 0)
    if not len(continued):
        return _listed(continued, np.empty(0), np.empty(0), [], False)
    status = col.plain(col.require(rows.frame, names.status, "subjects")).take(continued)
    after, stop = (
        _by_row(cohort, name)[continued] for name in (names.event_after, names.follow_up)
    )
    return _listed(rows.subject[continued], after, stop, status, False)


def _in_table(cohort: Cohort) -> Listed:
    names, table = cohort.names, cohort.events
    if table is None:
        return _listed(np.empty(0, np.intp), np.empty(0), np.empty(0), [], False)

    def times(name: str | None) -> Floats:
        key = name and col.find(name, table.frame.columns)
        return np.full(len(table.time), np.nan) if key is None else table.frame[key].to_numpy(float)

    # An event within rounding of the end of follow-up, or of a row's stop, is at that time.
    time, end = table.time, end_of_follow_up(cohort)
    stops = [end[table.subject]]
    if len(cohort.subjects.time) > len(cohort) and names.start is not None:
        by_row = _by_row(cohort, names.follow_up)
        nearest = cohort.subjects.rows_at(table.subject, time, False)
        stops += [
            by_row[nearest],
            by_row[np.maximum(nearest - 1, cohort.subjects.bounds[table.subject])],
        ]
    for stop in stops:
        time = np.where(np.isclose(time, stop, rtol=ROUNDING, atol=0), stop, time)
    after, resume = times(names.event_after), times(names.resume)
    status = col.plain(col.require(table.frame, names.status, "events"))
    listed = _listed(table.subject, np.where(after == table.time, time, after), time, status, False)
    return listed._replace(resume=resume)
