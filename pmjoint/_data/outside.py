"""Visits outside follow-up: before time 0, after its end, or at no stated time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._typing import Bools, Floats
from . import columns as col
from .names import Names
from .timeline import Timeline

ROUNDING = 1e-6  # a visit this close to the end of follow-up, relatively, is at the end


def is_late(time: Floats, end: Floats) -> Bools:
    return time > end * (1 + ROUNDING)


@dataclass(frozen=True, eq=False)
class Outside:
    """Sorts the `recorded` visits into those whose marker values are read, and the rest."""

    names: Names
    ids: pd.Index
    recorded: Timeline
    end: Floats | None  # by subject. Without it no visit is late.

    @cached_property
    def _early(self) -> Bools:
        return self.recorded.time < 0

    @cached_property
    def _late(self) -> Bools:
        if self.end is None:
            return np.zeros(len(self.recorded.time), bool)
        return is_late(self.recorded.time, self.end[self.recorded.subject])

    @cached_property
    def _untimed(self) -> Bools:
        return col.require(self.recorded.frame, self.names.time, "visits").isna().to_numpy()

    @cached_property
    def is_read(self) -> Bools:
        """Mark the recorded visits whose marker values are read."""
        early = self._early & (self.names.early_visits != "keep")
        late = self._late & (self.names.late_visits != "keep")
        return ~(early | late | self._untimed)

    @cached_property
    def _undecided(self) -> Bools:
        """Mark the visits that are not read, though no one asked to drop them."""
        early = self._early & (self.names.early_visits is None)
        late = self._late & (self.names.late_visits is None)
        return early | late | self._untimed

    def refuse_values(self, name: str) -> None:
        """Raise if a marker's column has values that would be passed over unasked."""
        if not self._undecided.any():
            return
        names, ids = self.names, self.ids[self.recorded.subject]
        lost = self._undecided & col.require(self.recorded.frame, name, "visits").notna().to_numpy()
        col.refuse(
            lost & self._untimed,
            ids,
            f"Column {names.time!r} is missing",
            f"Those rows hold values of {name!r}.",
        )
        choice = "Correct the times, or say what to do with their values of {!r}: "
        choice += "`{}='keep'` or `'drop'`."
        col.refuse(
            lost & self._early,
            ids,
            f"Column {names.time!r} is negative",
            choice.format(name, "early_visits"),
        )
        mostly = self._late.sum() > np.count_nonzero(self.recorded.time) / 2
        units = "Most visits are late: are the two in the same units? " if mostly else ""
        col.refuse(
            lost & self._late,
            ids,
            f"Column {names.time!r} has visits after {names.follow_up!r}",
            units + choice.format(name, "late_visits"),
        )

    def refuse_untimed_changes(self, name: str) -> None:
        """Raise if a covariate that changes has a value at no stated time."""
        frame, subject = self.recorded.frame, self.recorded.subject
        if not self._untimed.any() or (key := col.find(name, frame.columns)) is None:
            return
        changes = frame[key].groupby(subject).transform("nunique") > 1
        col.refuse(
            self._untimed & (changes & frame[key].notna()).to_numpy(),
            self.ids[subject],
            f"Column {self.names.time!r} is missing",
            f"Those rows hold values of {name!r}, which changes over time.",
        )

    def refuse_measurements(self) -> None:
        """Raise before the markers are known, for any column that was evidently measured."""
        if not self._undecided.any():
            return
        frame = self.recorded.frame
        roles = {col.find(name, frame.columns) for name in self.names.columns}
        for name in frame.columns[frame[self._undecided].notna().any()]:
            if name not in roles and self._is_measured(frame[name]):
                self.refuse_values(name)

    def _is_measured(self, column: pd.Series) -> bool:
        """Tell a measurement from what melting repeats: a subject's covariate, a visit's label."""
        changes = column.groupby(self.recorded.subject).nunique().max() > 1
        return bool(changes and column.nunique() > np.diff(self.recorded.bounds).max())

    def with_covariates(self, visits: Timeline) -> tuple[Timeline, Bools]:
        """Add a row to the `visits` that are read, where a subject's covariates need one.

        The last values before time 0 are those in force at 0. A subject with no other visit has
        only the rows that are not read to give covariates. Also mark the added rows.
        """
        recorded = self.recorded
        if self.is_read.all():
            return visits, np.zeros(len(visits.time), bool)
        first = np.full(recorded.size, np.inf)
        np.minimum.at(first, visits.subject, visits.time)
        before = self._early & (first[recorded.subject] > 0)
        only = np.isinf(first[recorded.subject]) & ~np.isin(
            recorded.subject, recorded.subject[before]
        )
        added: Any = pd.concat(
            [
                recorded.frame[before].groupby(recorded.subject[before]).last(),
                recorded.frame[only].groupby(recorded.subject[only]).first(),
            ]
        )
        owner = added.index.to_numpy(np.intp)
        subject = np.r_[visits.subject, owner]
        time = np.r_[visits.time, np.maximum(recorded.time[recorded.bounds[owner]], 0)]
        frame = pd.concat([visits.frame, added], ignore_index=True)
        history = Timeline.sort(frame, subject, time, recorded.size)
        is_added = np.zeros(len(time), bool)
        is_added[history.bounds[owner]] = True
        return history, is_added
