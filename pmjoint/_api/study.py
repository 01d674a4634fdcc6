"""A study, as users see it."""

from typing import Any, Self

import numpy as np
import pandas as pd

from .._data.events import among
from .._data.names import NO_FOLLOW_UP, NO_STATUS, Names
from .._data.study import EVERYONE, StudyData, as_labels
from .._errors import SpecificationError


class Study:
    """Checked data: repeated visits, and how each subject's follow-up ended.

    Parameters
    ----------
    visits : DataFrame or list of DataFrame
        One row a visit. An empty marker cell is a missed value. A list has a table for each
        marker, or group of markers. Tables may be from pandas, polars or Arrow. A model with no
        markers needs none.
    subjects : DataFrame, optional
        One row a subject. Without it, `visits` holds those columns too.
    events : DataFrame, optional
        One row for each event that does not end follow-up, with the `id`, `time` and `status`
        columns. Those up to a subject's entry give its state, clocks and counts on entering.
    id, time : str
        The columns with the subject's id and the visit's time.
    follow_up, status : str, optional
        The columns with the time at which follow-up ended, and why. A model without hazards
        needs neither. Each subject is then followed until its last visit.
    censored, unknown : label or list of labels, optional
        The statuses that mean no event, and an event of unknown cause.
    entry : str, optional
        The column with the time at which a subject entered the study.
    event_after : str, optional
        For events known only to lie in (event_after, follow_up], the column with that lower
        end. It is empty for exact events and censored subjects. In `events`, the interval is
        (event_after, time].
    last_seen : str, optional
        For transitions that are found only at visits, the column with the last time at which a
        subject's state was known. The default is the time of the last marker value.
    resume : str, optional
        The column of `events` with the end of a stay, until which no event can recur.
    start : str, optional
        If `subjects` has (start, follow_up] rows, the column with their starts. Any row may end
        in an event. No event can recur in a gap between rows.
    origin, unit : str, optional
        If times are dates, the column with each subject's date of time 0, and one of "hours",
        "days", "weeks", "months" and "years".
    early_visits, late_visits : {"keep", "drop"}, optional
        What to do with marker values before time 0, and after follow-up. Left unset, such values
        are an error. Either way, hazards run from 0 to the end of follow-up.

    Raises
    ------
    DataError
        If a table is wrong or ambiguous. Covariates and markers are checked by `JointModel`.
    """

    def __init__(
        self,
        visits: Any,
        subjects: Any = None,
        *,
        id: str,
        time: str,
        follow_up: str | None = None,
        status: str | None = None,
        censored: Any = None,
        events: Any = None,
        unknown: Any = None,
        entry: str | None = None,
        event_after: str | None = None,
        last_seen: str | None = None,
        resume: str | None = None,
        start: str | None = None,
        origin: str | None = None,
        unit: str | None = None,
        early_visits: str | None = None,
        late_visits: str | None = None,
    ) -> None:
        if follow_up is None or status is None:
            _refuse_part_of_outcomes(
                follow_up=follow_up,
                status=status,
                censored=censored,
                events=events,
                unknown=unknown,
                entry=entry,
                event_after=event_after,
                last_seen=last_seen,
                resume=resume,
                start=start,
                late_visits=late_visits,
            )
            follow_up, status, censored = NO_FOLLOW_UP, NO_STATUS, EVERYONE
        labels = as_labels(censored), as_labels(unknown)
        names = Names(
            id,
            time,
            follow_up,
            status,
            *labels,
            entry,
            event_after,
            start,
            origin,
            unit,
            early_visits,
            late_visits,
            resume,
            last_seen,
        )
        self._data = StudyData(visits, subjects, names, events)

    @classmethod
    def _of(cls, data: StudyData) -> Self:
        study = cls.__new__(cls)
        study._data = data
        return study

    @property
    def ids(self) -> pd.Index:
        """The subjects' ids, sorted. Every result by subject comes in this order."""
        return self._data.ids

    @property
    def visits(self) -> pd.DataFrame:
        """The visits whose marker values are read, sorted by subject and time."""
        return self._data.visits

    @property
    def subjects(self) -> pd.DataFrame:
        """The subjects. From one long table, these are the columns that never change."""
        return self._data.subjects

    @property
    def events(self) -> pd.DataFrame:
        """The events table, sorted by subject and time. It is empty if none was given."""
        return self._data.events

    def select(self, ids: Any) -> Self:
        """Return the study of the subjects with these ids."""
        return self._of(self._data.select(ids))

    def plot(self, marker: str, max_subjects: int = 200, ax: Any = None) -> Any:
        """Plot trajectories by outcome, and return the matplotlib figure.

        `marker` is a column, or an expression such as "log(bili)". A panel draws at most
        `max_subjects`, and the median of them all.
        """
        from .._report.plots import axes, checks

        with axes.drawing_on(ax):
            return checks.study(self._data, marker, max_subjects)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        data, names = self._data, self._data.cohort.names
        text = f"Study of {_counted(len(self), 'subject')}"
        text += f" and {_counted(len(self.visits), 'visit')}"
        if names.has_outcomes:
            counts, before_entry = data.count_events()
            text += f", with {_counted(sum(counts.values()), 'event')}"
            if counts:
                text += f" ({', '.join(f'{label!r}: {n:,}' for label, n in counts.items())})"
            text += f" and {among(data.status, names.censored).sum():,} censored"
            if before_entry:
                text += f", besides {_counted(before_entry, 'event')} up to entry"
        if unread := np.count_nonzero(~data.cohort.outside.is_read):
            text += f", leaving out {_counted(int(unread), 'row')} outside follow-up"
        return text


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _refuse_part_of_outcomes(**options: Any) -> None:
    """Raise if a study that lacks `follow_up` or `status` has any other option about outcomes."""
    if given := [f"`{name}=`" for name, value in options.items() if value is not None]:
        absent = [f"`{name}=`" for name in ("follow_up", "status") if options[name] is None]
        raise SpecificationError(
            f"A study with {', '.join(given)} needs {' and '.join(absent)} too. For a model "
            "without hazards, leave them all out."
        )


def study_data(study: Any, need: str) -> StudyData:
    if not isinstance(study, Study):
        raise SpecificationError(f"{need}: wrap the tables in a pmjoint.Study.")
    return study._data
