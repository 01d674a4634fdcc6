"""Subjects with their visits and covariates, but no outcomes: what a prediction starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from .._errors import DataError, few
from .._ragged import sort_keys
from .._typing import Bools, Floats, Ints
from . import columns as col
from . import tables
from .names import Names
from .outside import Outside
from .timeline import Timeline

LATENT_CLASS = "latent_class"
# Stands for an infinite time. Unlike infinity it gives 0 when multiplied by 0, as the time since a
# switch is in I((t - switch) * (t > switch)).
NEVER = 1e30


@dataclass(frozen=True, eq=False)
class Covariate:
    timeline: Timeline
    values: Any  # floats or a pd.Categorical, by row of the timeline
    changes: Ints  # the rows at which a subject's value changes
    in_periods: bool  # it comes from (start, stop] rows, so a row holds only after its time
    is_planned: bool = False  # its rows after the landmark are assumed, and so may be read


@dataclass(frozen=True, eq=False)
class Cohort:
    """Subjects in order of id. Nothing recorded after `landmark`, if given, is ever read."""

    names: Names
    ids: pd.Index
    subjects: Timeline
    recorded: Timeline  # every row of the visits table, read or not
    landmark: Floats | None = None
    end: Floats | None = None  # of follow-up, where visits after it are treated apart
    events: Timeline | None = None  # those that do not end follow-up
    for_markers: Cohort | None = None  # the same subjects, if markers see other covariates
    planned: Mapping[str, Covariate] = field(default_factory=dict)  # these replace the tables'
    held_from: float = np.inf  # the time from which trajectories stay where they are
    _covariates: dict[Any, Covariate] = field(default_factory=dict, init=False, repr=False)
    _groups: dict[str, pd.Series] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, visits: Any, subjects: Any, names: Names, events: Any = None) -> Self:
        if visits is None and subjects is None:
            raise DataError("Give the visits, the subjects or both.")
        if visits is None:
            visits = pd.DataFrame({names.id: [], names.time: []})
        visits = tables.read_visits(visits, [names.id, names.time])
        visit_ids = col.read_ids(visits, names.id, "visits")
        if subjects is None:
            subjects = visit_ids.drop_duplicates().to_frame(names.id).reset_index(drop=True)
            one_table = True
        else:
            subjects, one_table = col.tidy(subjects, "subjects"), False
        subject_ids = col.read_ids(subjects, names.id, "subjects")
        if subject_ids.empty:
            raise DataError("There are no subjects.")
        ids = pd.Index(subject_ids.unique(), name=names.id).sort_values()
        owner, visitor = ids.get_indexer(pd.Index(subject_ids)), _match(visit_ids, ids, "visits")
        visits[visit_ids.name], subjects[subject_ids.name] = visit_ids, subject_ids

        def origins(column: pd.Series) -> pd.Series | None:
            table, rows = (visits, visitor) if one_table else (subjects, owner)
            if names.origin is None or (col.is_elapsed(column) and names.origin not in table):
                return None
            dates = col.require(table, names.origin, "visits" if one_table else "subjects")
            return _one_each(dates, rows, ids)

        def times(table: pd.DataFrame, name: str, what: str, subject: Ints) -> Floats:
            column = col.require(table, name, what)
            origin = origins(column)
            dates = None if origin is None else origin.take(subject)
            table[column.name] = values = col.read_times(
                column, ids[subject], dates, names.unit, signed=table is not subjects
            )
            return values

        time = times(visits, names.time, "visits", visitor)
        start = np.zeros(len(subjects))
        if names.start is not None and col.find(names.start, subjects.columns) is not None:
            start = times(subjects, names.start, "subjects", owner)
            col.refuse(np.isnan(start), subject_ids, f"Column {names.start!r} is missing")
        col.refuse(
            pd.Index(sort_keys(owner, start)).duplicated(),
            subject_ids,
            f"Column {names.id!r} of the subjects table lists an id twice,",
            "It takes one row a subject, or (start, stop] rows with `start=`.",
        )
        listed = None
        if events is not None and len(events := col.tidy(events, "events")):
            event_ids = col.read_ids(events, names.id, "events")
            events[event_ids.name], who = event_ids, _match(event_ids, ids, "events")
            when = times(events, names.time, "events", who)
            bounds = {
                name: times(events, name, "events", who)
                for name in (names.event_after, names.resume)
                if name and (name == names.resume or col.find(name, events.columns))
            }
            tables.check_events(events, event_ids, when, bounds, names)
            listed = Timeline.sort(events, who, when, len(ids))
        cohort = cls(
            names,
            ids,
            Timeline.sort(subjects, owner, start, len(ids)),
            Timeline.sort(visits, visitor, np.nan_to_num(time), len(ids)),
            events=listed,
        )
        if names.late_visits == "drop" and cohort.has(names.follow_up):
            end = cohort.per_subject(names.follow_up, last=True, optional=True)
            cohort = replace(cohort, end=end.to_numpy())
        return cohort

    @cached_property
    def outside(self) -> Outside:
        return Outside(self.names, self.ids, self.recorded, self.end)

    @cached_property
    def visits(self) -> Timeline:
        """The visits whose marker values are read."""
        return self.recorded.where(self.outside.is_read)

    @cached_property
    def history(self) -> tuple[Timeline, Bools]:
        """The visits that give covariates, and a mark on those that give nothing else."""
        return self.outside.with_covariates(self.visits)

    def in_classes(self, classes: Ints, k: int) -> Self:
        """Give each subject a level of the factor `latent_class`."""
        levels = pd.Categorical.from_codes(classes[self.subjects.subject], pd.RangeIndex(k))
        frame = self.subjects.frame.assign(**{LATENT_CLASS: levels})
        recorded = self.recorded.frame.drop(columns=LATENT_CLASS, errors="ignore")
        return replace(
            self,
            subjects=replace(self.subjects, frame=frame),
            recorded=replace(self.recorded, frame=recorded),
            for_markers=self.for_markers and self.for_markers.in_classes(classes, k),
        )

    def group(self, name: str) -> pd.Series:
        """Read a label for each subject, such as a centre's."""
        if name not in self._groups:
            self._groups[name] = self.per_subject(name, is_time=False)
        return self._groups[name]

    def __len__(self) -> int:
        return len(self.ids)

    def sources(self, name: str) -> list[tuple[Timeline, pd.Series]]:
        """Find a column in the subjects, the visits or both, in that order."""
        return self._find(name, self.visits)

    def covariate_sources(self, name: str) -> list[tuple[Timeline, pd.Series]]:
        """Find a covariate, in just those visits that give it or ought to."""
        history, is_added = self.history
        frame = history.frame
        if (key := col.find(name, frame.columns)) is not None:
            is_expected = ~is_added
            if tables.SOURCE in frame:
                is_expected &= tables.holding(frame, key).to_numpy(bool)
            history = history.where(is_expected | frame[key].notna().to_numpy())
        return self._find(name, history)

    def _find(self, name: str, visits: Timeline) -> list[tuple[Timeline, pd.Series]]:
        both = (self.subjects, visits)
        found = [(t, col.find(name, t.frame.columns)) for t in both]
        if all(key is None for _, key in found):
            raise col.no_such_column(name, [c for t in both for c in t.frame], "the tables")
        return [(t, t.frame[key]) for t, key in found if key is not None]

    def check_marker(self, name: str) -> None:
        """Raise if reading a marker's column from `visits` would lose values, or mix two up."""
        self.outside.refuse_values(name)
        tables.refuse_shared_marker(self.visits.frame, name)

    def has(self, name: str) -> bool:
        return any(
            col.find(name, t.frame.columns) is not None for t in (self.subjects, self.recorded)
        )

    def per_subject(
        self, name: str, is_time: bool = True, last: bool = False, optional: bool = False
    ) -> pd.Series:
        """Read one value a subject. `last` takes it from the last (start, stop] row."""
        names, read = self.names, []
        for timeline, column in self._find(name, self.recorded):
            ids = self.ids[timeline.subject]
            if is_time:
                origin = None
                if names.origin is not None and not col.is_elapsed(column):
                    table, dates = self._find(names.origin, self.recorded)[0]
                    origin = dates.take(table.bounds[timeline.subject])
                times = col.read_times(column, ids, origin, names.unit)
                timeline.frame[column.name] = times
                column = timeline.frame[column.name]
            if not optional:
                col.refuse(column.isna().to_numpy(), ids, f"Column {name!r} is missing")
            rows = timeline.bounds[1:] - 1 if last and timeline is self.subjects else slice(None)
            read.append((col.plain(column).iloc[rows], timeline.subject[rows]))
        subject = np.concatenate([subject for _, subject in read])
        absent = np.bincount(subject, minlength=len(self)) == 0
        col.refuse(absent, self.ids, f"Column {name!r} is missing")
        values = _one_each(pd.concat([values for values, _ in read]), subject, self.ids)
        return values.astype(float) if is_time else values

    def known(self, timeline: Timeline) -> Bools:
        """Mark the rows that may be read."""
        if self.landmark is None:
            return np.ones(len(timeline.time), bool)
        return timeline.time <= self.landmark[timeline.subject]

    def covariate(self, name: str, levels: list[Any] | None, if_missing: str = "") -> Covariate:
        """Read a covariate. `if_missing` is added to the error for a subject who lacks it."""
        if name in self.planned:
            return self.planned[name]
        key = (name, None if levels is None else tuple(levels))
        if key not in self._covariates:
            covariate = self._read_covariate(name, levels)
            self._refuse_gaps(name, covariate, if_missing)
            self._covariates[key] = covariate
        return self._covariates[key]

    def with_course(
        self, name: str, levels: list[Any] | None, subject: Ints, time: Floats, values: Any
    ) -> Self:
        """Give a covariate these `values` from these times on, after those that may be read.

        A subject's own values stand until its first row here. `values` are encoded as the
        covariate's are.
        """
        own = self.covariate(name, levels)
        first = np.full(len(self), np.inf)
        np.minimum.at(first, subject, time)
        is_first = np.diff(own.timeline.subject, prepend=-1) != 0
        is_kept = self.known(own.timeline) & (own.timeline.time < first[own.timeline.subject])
        is_kept |= is_first & (first[own.timeline.subject] > 0)
        both = pd.concat([pd.Series(own.values[is_kept]), pd.Series(values)], ignore_index=True)
        # A first row also covers all earlier times.
        own_times = np.where(is_first, np.minimum(own.timeline.time, 0), own.timeline.time)
        timeline = Timeline.sort(
            both.to_frame(name),
            np.r_[own.timeline.subject[is_kept], subject],
            np.r_[own_times[is_kept], time],
            len(self),
        )
        column = timeline.frame[name]
        merged = column.to_numpy() if levels is None else column.array
        changes = np.flatnonzero(timeline.changed(merged))
        covariate = Covariate(timeline, merged, changes, own.in_periods, is_planned=True)
        return replace(self, planned={**self.planned, name: covariate})

    def _read_covariate(self, name: str, levels: list[Any] | None) -> Covariate:
        self.outside.refuse_untimed_changes(name)
        read = []
        for timeline, column in self.covariate_sources(name):
            known = self.known(timeline)
            column = column.where(known | (np.diff(timeline.subject, prepend=-1) != 0))
            ids = self.ids[timeline.subject]
            values = read_covariate_values(column, levels, ids)
            changes = np.flatnonzero(timeline.changed(values) & known)
            read.append(Covariate(timeline, values, changes, timeline is self.subjects))
        if len(read) == 2:
            given, repeated = read[0].values, read[1].values
            visits = read[1].timeline
            # A visit on the border of two (start, stop] rows may repeat either.
            sides = [self.subjects.rows_at(visits.subject, visits.time, s) for s in (True, False)]
            differs = np.all([given[rows] != repeated for rows in sides], axis=0)
            col.refuse(
                differs & ~pd.isna(repeated),
                self.ids[visits.subject],
                f"Column {name!r} is in both tables, and they disagree",
                "Rename or drop one of the two.",
            )
        timeline, changes = read[0].timeline, read[0].changes
        col.refuse(
            (timeline.time[changes] == timeline.time[changes - 1])
            & ~pd.isna(read[0].values[changes])
            & ~pd.isna(read[0].values[changes - 1]),
            self.ids[timeline.subject[changes]],
            f"Column {name!r} has two values at the same time",
        )
        return read[0]

    def _refuse_gaps(self, name: str, covariate: Covariate, advice: str) -> None:
        timeline = covariate.timeline
        missing = np.diff(timeline.bounds) == 0
        used = self.known(timeline) | (np.diff(timeline.subject, prepend=-1) != 0)
        missing[timeline.subject[pd.isna(covariate.values) & used]] = True
        col.refuse(
            missing,
            self.ids,
            f"Column {name!r} is missing",
            f"Covariates are never imputed: fill it in, or remove those subjects. {advice}",
        )

    def values_at(self, covariate: Covariate, subject: Ints, time: Floats, is_hazard: bool) -> Any:
        """Carry a covariate forward to each time.

        A hazard sees the value just before its time, so a visit cannot explain an event that
        happens at that moment. A marker sees the value recorded at its own visit.
        """
        timeline = covariate.timeline
        if not len(covariate.changes):
            return covariate.values[timeline.bounds[subject]]
        if self.landmark is not None and not covariate.is_planned:
            time = np.minimum(time, np.nextafter(self.landmark[subject], np.inf))
        just_before = is_hazard or covariate.in_periods
        return covariate.values[timeline.rows_at(subject, time, just_before)]


def read_covariate_values(column: pd.Series, levels: list[Any] | None, ids: Any) -> Any:
    """Read a factor with these levels, or else numbers. A formula decides if one may be NEVER."""
    if levels is not None:
        return col.read_factor(column, levels)
    if column.dtype.kind not in "fO":
        return col.read_numbers(column, ids)
    is_never = column.isin([np.inf]).to_numpy(bool)
    return np.where(is_never, NEVER, col.read_numbers(column.mask(is_never), ids))


def _kind(label: Any) -> str:
    if isinstance(label, str):
        return "text"
    return "numbers" if pd.api.types.is_number(label) else type(label).__name__


def _match(visit_ids: pd.Series, ids: pd.Index, what: str) -> Ints:
    """Find the subject of each row of the visits or the events."""
    kinds = [_kind(v) for v in (*visit_ids[:1], ids[0])]
    if len(set(kinds)) > 1:
        raise DataError(
            f"Column {ids.name!r} holds {kinds[0]} in the {what} table ({few(visit_ids, 3)}) but "
            f"{kinds[1]} in the subjects table ({few(ids, 3)}). Convert one to match the other."
        )
    subject = ids.get_indexer(pd.Index(visit_ids))
    problem = f"Column {ids.name!r} has {what} but no row in the subjects table"
    col.refuse(subject < 0, visit_ids, problem)
    return subject


def _one_each(column: pd.Series, subject: Ints, ids: pd.Index) -> pd.Series:
    """Reduce a column to one value a subject, in order, refusing any that has two."""
    codes = pd.factorize(column)[0]
    first = np.unique(subject, return_index=True)[1]
    problem = f"Column {column.name!r} must be the same in all of a subject's rows, but changes"
    differs = codes != codes[first][subject]
    if differs.any():
        found = few(column[subject == subject[differs.argmax()]])
        col.refuse(differs, ids[subject], problem, f"The first of them has {found}.")
    return column.take(first).reset_index(drop=True)
