"""A study: a cohort, and how each subject's follow-up ended."""

from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from .._errors import DataError, SpecificationError, few
from .._typing import Bools, Ints
from . import columns as col
from .cohort import Cohort
from .names import Names
from .outside import ROUNDING
from .tables import SOURCE


def as_labels(labels: Any) -> tuple[Any, ...]:
    """Read one status label, or a list of them."""
    if labels is None:
        return ()
    listed = labels if pd.api.types.is_list_like(labels) else [labels]
    return tuple(v.item() if isinstance(v, np.generic) else v for v in listed)


class Study:
    """Checked data: repeated visits, and how each subject's follow-up ended.

    Parameters
    ----------
    visits : DataFrame or list of DataFrame
        One row a visit. An empty marker cell is a missed value. A list has a table for each
        marker, or group of markers. Tables may be from pandas, polars or Arrow.
    subjects : DataFrame, optional
        One row a subject. Without it, `visits` holds those columns too.
    id, time : str
        The columns with the subject's id and the visit's time.
    follow_up, status : str
        The columns with the time at which follow-up ended, and why.
    censored, unknown : label or list of labels
        The statuses that mean no event, and an event of unknown cause.
    entry : str, optional
        The column with the time at which a subject entered the study.
    event_after : str, optional
        For events known only to lie in (event_after, follow_up], the column with that lower
        end. It is empty for exact events and censored subjects.
    start : str, optional
        If `subjects` has (start, follow_up] rows, the column with their starts.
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
        follow_up: str,
        status: str,
        censored: Any,
        unknown: Any = None,
        entry: str | None = None,
        event_after: str | None = None,
        start: str | None = None,
        origin: str | None = None,
        unit: str | None = None,
        early_visits: str | None = None,
        late_visits: str | None = None,
    ) -> None:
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
        )
        if time == follow_up:
            raise SpecificationError("`time` and `follow_up` must name different columns.")
        if isinstance(visits, list | tuple) and subjects is None:
            raise SpecificationError("A list of visits tables needs a subjects table too.")
        if start is not None and subjects is None:
            raise SpecificationError("`start=` needs a subjects table with (start, stop] rows.")
        self._cohort = cohort = Cohort.read(visits, subjects, names)
        self._one_table = subjects is None
        self._status = col.plain(cohort.per_subject(status, is_time=False, last=True))
        self._end = cohort.per_subject(follow_up, last=True).to_numpy()
        self._entry = np.zeros(len(cohort))
        if start is not None:
            self._check_periods(start)
            self._entry = cohort.subjects.time[cohort.subjects.bounds[:-1]]
        if entry is not None:
            self._entry = np.maximum(self._entry, cohort.per_subject(entry).to_numpy())
        self._after = self._end
        if event_after is not None:
            after = cohort.per_subject(event_after, last=True, optional=True).to_numpy()
            self._after = np.where(np.isnan(after), self._end, after)
        self._cohort = replace(cohort, end=self._end)
        self._check_times()

    def _check_periods(self, start: str) -> None:
        periods, names = self._cohort.subjects, self._cohort.names
        col.require(periods.frame, start, "subjects")
        ids = self.ids[periods.subject]
        stop = col.require(periods.frame, names.follow_up, "subjects").to_numpy()
        col.refuse(stop <= periods.time, ids, f"{names.follow_up!r} is not after {start!r}")
        continued = np.diff(periods.subject, append=-1) == 0
        col.refuse(
            continued & ~np.isclose(stop, np.roll(periods.time, -1), rtol=ROUNDING, atol=0),
            ids,
            f"The rows from {start!r} to {names.follow_up!r} overlap or leave a gap",
        )
        status = col.require(periods.frame, names.status, "subjects")
        col.refuse(
            continued & ~among(status, names.censored),
            ids,
            f"Column {names.status!r} has an event before the last row",
            "Recurrent events are not supported.",
        )

    def _check_times(self) -> None:
        names, ids = self._cohort.names, self.ids
        col.refuse(self._end == 0, ids, f"Column {names.follow_up!r} is 0")
        problem = f"Column {names.follow_up!r} is not after {names.entry!r}"
        col.refuse(self._end <= self._entry, ids, problem)
        self._cohort.outside.refuse_measurements()
        col.refuse(
            (self._after > self._end) | (self._after < self._entry),
            ids,
            f"Column {names.event_after!r} is not between entry and {names.follow_up!r}",
        )
        col.refuse(
            (self._after < self._end) & self._has_status(names.censored),
            ids,
            f"Column {names.event_after!r} gives an interval, but there is no event,",
            "Leave it empty for censored subjects.",
        )

    def _has_status(self, labels: tuple[Any, ...]) -> Bools:
        return among(self._status, labels)

    def _causes(self, claims: dict[str, tuple[Any, ...]]) -> Ints:
        """Number each subject's cause: -1 if censored, and len(claims) if unknown."""
        names = self._cohort.names
        meanings = [names.censored, *claims.values(), names.unknown]
        cause = np.full(len(self), -2)
        for code, labels in enumerate(meanings, -1):
            cause[self._has_status(labels)] = code
        stray = cause == -2
        col.refuse(
            stray,
            self.ids,
            f"Column {names.status!r} holds {few(self._status[stray])}, which no cause claims,",
            f"The known labels are {few((v for labels in meanings for v in labels), 20)}. Correct "
            "the spelling, or list it in `censored=`, `unknown=` or `Hazard(status=)`.",
        )
        return cause

    @property
    def ids(self) -> pd.Index:
        """The subjects' ids, sorted. Every result by subject comes in this order."""
        return self._cohort.ids

    @property
    def visits(self) -> pd.DataFrame:
        """The visits whose marker values are read, sorted by subject and time."""
        return self._cohort.visits.frame.copy(deep=False)

    @property
    def subjects(self) -> pd.DataFrame:
        """The subjects. From one long table, these are the columns that never change."""
        if not self._one_table:
            return self._cohort.subjects.frame.copy(deep=False)
        visits, time = self._cohort.recorded, self._cohort.names.time
        frame = visits.frame.drop(columns=[time, SOURCE], errors="ignore")
        constant = [name for name in frame if not visits.changed(frame[name]).any()]
        return frame[constant].take(visits.bounds[:-1]).reset_index(drop=True)

    def select(self, ids: Any) -> Self:
        """Return the study of the subjects with these ids."""
        ids = pd.Index(ids)
        if len(strangers := ids.difference(self.ids)):
            raise DataError(f"The study has no subjects {few(strangers)}.")
        chosen = self.ids.isin(ids)
        tables = self._cohort.recorded, self._cohort.subjects
        visits, subjects = (table.frame[chosen[table.subject]] for table in tables)
        options = asdict(self._cohort.names)
        return type(self)(visits, None if self._one_table else subjects, **options)

    def plot(self, marker: str, max_subjects: int = 200) -> Any:
        """Plot trajectories by outcome, and return the matplotlib figure.

        `marker` is a column, or an expression such as "log(bili)". A panel draws at most
        `max_subjects`, and the median of them all.
        """
        from .._results.plots import plot_study

        return plot_study(self, marker, max_subjects)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        counts = ", ".join(f"{k!r}: {n:,}" for k, n in self._status.value_counts().items())
        text = f"Study of {len(self):,} subjects and {len(self.visits):,} visits ({counts})"
        unread = np.count_nonzero(~self._cohort.outside.is_read)
        return f"{text}, leaving out {unread:,} rows outside follow-up" if unread else text


def among(status: pd.Series, labels: tuple[Any, ...]) -> Bools:
    # Python's own equality, by which True, 1 and 1.0 are one label.
    codes, found = pd.factorize(status)
    return np.array([label in labels for label in found.tolist()], bool)[codes]
