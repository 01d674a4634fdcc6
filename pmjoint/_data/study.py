"""A study: a cohort, and how each subject's follow-up ended."""

from collections import Counter
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from .._errors import DataError, SpecificationError, few
from . import columns as col
from .cohort import Cohort
from .events import among, list_events, refuse_impossible_times
from .names import Names
from .outside import ROUNDING, is_late
from .periods import advice_on_gaps, refuse_other_layouts
from .tables import SOURCE

EVERYONE = "all subjects"  # the status of each subject in a study without outcomes


def as_labels(labels: Any) -> tuple[Any, ...]:
    """Read one status label, or a list of them."""
    if labels is None:
        return ()
    listed = labels if pd.api.types.is_list_like(labels) else [labels]
    return tuple(v.item() if isinstance(v, np.generic) else v for v in listed)


class StudyData:
    """Checked tables. `pmjoint.Study` describes them."""

    def __init__(self, visits: Any, subjects: Any, names: Names, events: Any = None) -> None:
        if names.time == names.follow_up:
            raise SpecificationError("`time` and `follow_up` must name different columns.")
        if isinstance(visits, list | tuple) and subjects is None:
            raise SpecificationError("A list of visits tables needs a subjects table too.")
        if names.start is not None and subjects is None:
            raise SpecificationError("`start=` needs a subjects table with (start, stop] rows.")
        try:
            self.cohort = Cohort.read(visits, subjects, names, events)
        except DataError:
            refuse_other_layouts(subjects, names)
            raise
        self.is_one_table = subjects is None
        if names.has_outcomes:
            self._read_outcomes()
        else:
            self._follow_to_last_visits()

    def _read_outcomes(self) -> None:
        cohort, names = self.cohort, self.cohort.names
        follow_up, status, start = names.follow_up, names.status, names.start
        entry, event_after = names.entry, names.event_after
        self.status = col.plain(cohort.per_subject(status, is_time=False, last=True))
        self.end = cohort.per_subject(follow_up, last=True).to_numpy()
        self.entry = np.zeros(len(cohort))
        if start is not None:
            self._check_periods(start)
            self.entry = cohort.subjects.time[cohort.subjects.bounds[:-1]]
        if entry is not None:
            self.entry = np.maximum(self.entry, cohort.per_subject(entry).to_numpy())
        self.after = self.end
        in_events = cohort.events is not None and event_after in cohort.events.frame
        if event_after is not None and (cohort.has(event_after) or not in_events):
            after = cohort.per_subject(event_after, last=True, optional=True).to_numpy()
            self.after = np.where(np.isnan(after), self.end, after)
        if names.last_seen is not None:
            cohort.per_subject(names.last_seen)
        self.cohort = replace(cohort, end=self.end)
        self._check_times()
        refuse_impossible_times(self.cohort, self.end)

    def _follow_to_last_visits(self) -> None:
        """Take each subject of a study without outcomes to be censored at its last visit."""
        cohort, visits = self.cohort, self.cohort.visits
        cohort.outside.refuse_measurements()
        # Follow-up must have a length, even if the only visit is at time 0.
        shortest = ROUNDING * (visits.time.max(initial=0.0) or 1.0)
        self.entry, self.end = np.zeros(len(cohort)), np.full(len(cohort), shortest)
        np.maximum.at(self.end, visits.subject, visits.time)
        self.after = self.end
        self.status = pd.Series(EVERYONE, range(len(cohort)))
        # A simulation writes outcomes under the stand-in names.
        outcomes = [cohort.names.follow_up, cohort.names.status]
        frame = cohort.subjects.frame.drop(columns=outcomes, errors="ignore")
        self.cohort = replace(cohort, subjects=replace(cohort.subjects, frame=frame))

    def _check_periods(self, start: str) -> None:
        periods, names = self.cohort.subjects, self.cohort.names
        col.require(periods.frame, start, "subjects")
        ids = self.ids[periods.subject]
        stop = col.require(periods.frame, names.follow_up, "subjects").to_numpy()
        col.refuse(stop <= periods.time, ids, f"{names.follow_up!r} is not after {start!r}")
        continued = np.diff(periods.subject, append=-1) == 0
        status, following = (
            col.require(periods.frame, names.status, "subjects"),
            np.roll(periods.time, -1),
        )
        rows = f"The rows from {start!r} to {names.follow_up!r}"
        col.refuse(continued & is_late(stop, following), ids, f"{rows} overlap")
        # Only a recurrent hazard can pause, and there is none without events before the last.
        may_pause = (
            self.cohort.events is not None or (continued & ~among(status, names.censored)).any()
        )
        if not may_pause:
            is_gap = continued & is_late(following, stop)
            col.refuse(is_gap, ids, f"{rows} leave a gap", advice_on_gaps(names))

    def _check_times(self) -> None:
        names, ids = self.cohort.names, self.ids
        col.refuse(self.end == 0, ids, f"Column {names.follow_up!r} is 0")
        problem = f"Column {names.follow_up!r} is not after {names.entry!r}"
        col.refuse(self.end <= self.entry, ids, problem)
        self.cohort.outside.refuse_measurements()
        col.refuse(
            (self.after > self.end) | (self.after < self.entry),
            ids,
            f"Column {names.event_after!r} is not between entry and {names.follow_up!r}",
        )
        col.refuse(
            (self.after < self.end) & among(self.status, names.censored),
            ids,
            f"Column {names.event_after!r} gives an interval, but there is no event,",
            "Leave it empty for censored subjects.",
        )

    @property
    def ids(self) -> pd.Index:
        """The subjects' ids, sorted. Every result by subject comes in this order."""
        return self.cohort.ids

    @property
    def visits(self) -> pd.DataFrame:
        """The visits whose marker values are read, sorted by subject and time."""
        return self.cohort.visits.frame.copy(deep=False)

    @property
    def subjects(self) -> pd.DataFrame:
        """The subjects. From one long table, these are the columns that never change."""
        if not self.is_one_table:
            return self.cohort.subjects.frame.copy(deep=False)
        visits, time = self.cohort.recorded, self.cohort.names.time
        frame = visits.frame.drop(columns=[time, SOURCE], errors="ignore")
        constant = [name for name in frame if not visits.changed(frame[name]).any()]
        return frame[constant].take(visits.bounds[:-1]).reset_index(drop=True)

    @property
    def events(self) -> pd.DataFrame:
        """The events table, sorted by subject and time."""
        names, listed = self.cohort.names, self.cohort.events
        if listed is None:
            columns = [names.id, names.time, names.status, *filter(None, [names.resume])]
            return pd.DataFrame(columns=columns)
        return listed.frame.copy(deep=False)

    def count_events(self) -> tuple[dict[Any, int], int]:
        """Count each status's events after entry, commonest first, and all those up to entry."""
        listed = list_events(self.cohort)
        is_observed = listed.time > self.entry[listed.subject]
        counts = Counter(listed.status[is_observed].tolist())
        ranked = sorted(counts.items(), key=lambda item: (-item[1], str(item[0])))
        return dict(ranked), int((~is_observed).sum())

    def select(self, ids: Any) -> Self:
        """Return the study of the subjects with these ids."""
        ids = pd.Index(ids)
        if len(strangers := ids.difference(self.ids)):
            raise DataError(f"The study has no subjects {few(strangers)}.")
        chosen = self.ids.isin(ids)
        tables = self.cohort.recorded, self.cohort.subjects
        visits, subjects = (table.frame[chosen[table.subject]] for table in tables)
        listed = self.cohort.events
        events = listed and listed.frame[chosen[listed.subject]]
        return type(self)(
            visits, None if self.is_one_table else subjects, self.cohort.names, events
        )

    def __len__(self) -> int:
        return len(self.ids)
