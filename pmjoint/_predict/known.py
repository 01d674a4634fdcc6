"""What is known of some subjects at their landmarks, which is all that any answer reads."""

import difflib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS, Cohort
from .._data.events import among
from .._data.outcomes import Outcomes
from .._data.outside import is_late
from .._data.times import read_subject_times
from .._errors import DataError, few
from .._model.courses import Courses
from .._model.design import Design
from .._model.marker import MarkerModel
from .._model.measurement import Values
from .._model.records import Records
from .._spec.assume import Assume
from .._typing import Bools, Floats
from . import assumed

_NEW = "(a new group)"


@dataclass(frozen=True, eq=False)
class Known:
    """Subjects' values, covariates and events as they stood at a landmark.

    The `records` hold nothing that was recorded later. Their covariates go on as `assume` says.

    Events were observed until the end of the records' outcomes, which may be before the landmark.
    That a subject had no recurrence by then is evidence. Of the time from then to the landmark, it
    is known only that the subject stayed in one state, and recurrences are averaged over.
    """

    records: Records
    landmark: Floats
    assume: Assume

    @property
    def design(self) -> Design:
        return self.records.design

    @classmethod
    def at_risk(cls, design: Design, cohort: Cohort, landmark: Any, assume: Assume) -> Self:
        """Read subjects who are under observation, or are supposed to be, at their landmarks."""
        landmark = read_subject_times(cohort, landmark, "landmark")
        follow_up, is_censored, has_ended = _outcome(design, cohort)
        col.refuse(
            has_ended & ~(follow_up > landmark),
            cohort.ids,
            "Risks need survival to the landmark, but "
            f"{cohort.names.status!r} shows an event by then",
        )
        observed = landmark
        if design.graph.is_recurrent.any():
            observed = np.where(is_censored, np.fmin(follow_up, landmark), landmark)
        known = cls._of(design, cohort, landmark, observed, assume)
        _refuse_unknown_states(known.records, is_censored & is_late(landmark, follow_up))
        return known

    @classmethod
    def so_far(cls, design: Design, cohort: Cohort, landmark: Any, assume: Assume) -> Self:
        """Read subjects who may have left by their landmarks, which is evidence too.

        Without a landmark, each subject's is the last time that the tables say anything about.
        """
        follow_up, is_censored, has_ended = _outcome(design, cohort)
        col.refuse(
            has_ended & np.isnan(follow_up),
            cohort.ids,
            f"Column {cohort.names.status!r} shows an event, but its time is not given,",
            f"Add the column {cohort.names.follow_up!r}, or drop the status.",
        )
        if landmark is None:
            landmark = np.fmax(_last_entries(design, cohort), follow_up)
        else:
            landmark = read_subject_times(cohort, landmark, "landmark")
        observed = np.where(has_ended | is_censored, np.fmin(follow_up, landmark), landmark)
        return cls._of(design, cohort, landmark, observed, assume)

    @classmethod
    def in_study(cls, design: Design, cohort: Cohort, landmark: Floats, assume: Assume) -> Self:
        """Read a study's subjects who are at risk, from tables that were completed afterwards."""
        assumed.ask_if_known_ahead(design, replace(cohort, landmark=landmark), assume)
        return cls._of(design, cohort, landmark, landmark, assume)

    @classmethod
    def of_whole(cls, records: Records) -> Self:
        """Take all that a study recorded, with each subject's landmark at the end of follow-up."""
        return cls(records, records.outcomes.end, Assume())

    @classmethod
    def of_profiles(
        cls,
        design: Design,
        frame: pd.DataFrame,
        landmark: Any,
        assume: Assume,
        are_from_study: bool = False,
    ) -> Self:
        """Take each row as a subject who is in the first state at a landmark, with no more known.

        For the population "entrants", it enters then, unless it has a time of entry.
        """
        cohort = Cohort.read(None, _as_subjects(design, frame, assume), design.names)
        landmark = read_subject_times(cohort, landmark, "landmark")
        design, cohort = design.for_cohort(cohort), replace(cohort, landmark=landmark)
        if are_from_study:
            assumed.ask_if_known_ahead(design, cohort, assume)
        cohort = design.labelled(assumed.apply(design, cohort, assume, 0 * landmark))
        if not assume.outside_range:
            assumed.refuse_implausible(design, cohort, [])
        values = dict.fromkeys(design.markers, _no_values())
        entry = _entry(design, cohort, values, landmark)
        observed = entry if design.graph.is_recurrent.any() else landmark
        records = Records(design, cohort, Outcomes.uneventful(entry, observed), values)
        if design.membership is not None and LATENT_CLASS in frame:
            classes = col.read_factor(frame[LATENT_CLASS], list(range(design.membership.k))).codes
            col.refuse(classes < 0, frame.index, f"Column {LATENT_CLASS!r} is missing")
            records = records.in_classes(classes.astype(np.intp))
        return cls(records, landmark, assume)

    @classmethod
    def _of(
        cls, design: Design, cohort: Cohort, landmark: Floats, observed: Floats, assume: Assume
    ) -> Self:
        design, cohort = design.for_cohort(cohort), replace(cohort, landmark=landmark)
        after = np.nextafter(landmark, np.inf)
        cohort = design.labelled(assumed.apply(design, cohort, assume, after))
        present = {k: m for k, m in design.markers.items() if _is_measured(m, cohort, design)}
        values = dict.fromkeys(design.markers, _no_values())
        values |= {name: marker.read(cohort) for name, marker in present.items()}
        if not assume.outside_range:
            columns = [name for marker in present.values() for name in marker.response.columns]
            assumed.refuse_implausible(design, cohort, columns)
        entry = np.minimum(_entry(design, cohort, values, landmark), observed)
        _refuse_unlisted_visits(design, cohort, present, observed > entry)
        outcomes = design.outcomes(cohort, entry, observed, values)
        return cls(Records(design, cohort, outcomes, values), landmark, assume)


def read_cohort(design: Design, visits: Any, subjects: Any, events: Any) -> Cohort:
    """Read the tables of a prediction, which need no outcomes."""
    if isinstance(visits, pd.DataFrame) and visits.empty and subjects is not None:
        visits = None
    cohort = Cohort.read(visits, subjects, design.names, events)
    _refuse_rows_without_outcomes(design, cohort)
    return cohort


def read_profiles(covariates: Any) -> pd.DataFrame:
    return (
        pd.DataFrame(index=range(1)) if covariates is None else col.tidy(covariates, "covariates")
    )


def _as_subjects(design: Design, frame: pd.DataFrame, assume: Assume) -> pd.DataFrame:
    names = design.names
    unused = [names.status, names.start] + [LATENT_CLASS] * bool(design.membership)
    subjects = frame.drop(columns=unused, errors="ignore").rename(
        columns={names.id: assumed.PROFILE_ID}
    )
    subjects[names.id] = range(len(frame))
    for group in design.groups:
        if group.column not in subjects:
            subjects[group.column] = _NEW
    for name, course in assume.courses.items():
        if name not in subjects and not isinstance(course, str):
            table = col.tidy(course, f"course of {name!r}")
            earliest = table.sort_values(col.require(table, names.time, "course").name)
            subjects[name] = col.require(earliest, name, "course").iloc[0]
    return subjects


def _no_values() -> Values:
    return Values(np.empty(0, np.intp), *np.empty((5, 0)))


def _outcome(design: Design, cohort: Cohort) -> tuple[Floats, Bools, Bools]:
    """Return each subject's follow-up or NaN, and mark who was censored and who had an event."""
    names, graph = cohort.names, design.graph
    follow_up, nobody = np.full(len(cohort), np.nan), np.zeros(len(cohort), bool)
    if not design.causes or not cohort.has(names.status):
        return follow_up, nobody, nobody
    if cohort.has(names.follow_up):
        follow_up = cohort.per_subject(names.follow_up, last=True, optional=True).to_numpy()
    status = cohort.per_subject(names.status, is_time=False, last=True, optional=True)
    is_censored = among(status, names.censored)
    passing = tuple(x for e in np.flatnonzero(~graph.is_absorbing) for x in graph.statuses[e])
    goes_on = is_censored | (among(status, passing) & ~np.isnan(follow_up))
    return follow_up, is_censored, status.notna().to_numpy() & ~goes_on


def _entry(design: Design, cohort: Cohort, values: dict[str, Values], landmark: Floats) -> Floats:
    """Read when subjects entered. Those with no earlier values may enter at the landmark."""
    names, given = cohort.names, []
    if names.entry is not None and cohort.has(names.entry):
        given.append(cohort.per_subject(names.entry).to_numpy())
    if names.start is not None and cohort.has(names.start):
        given.append(cohort.subjects.time[cohort.subjects.bounds[:-1]])
    if given or not design.clock.is_delayed or design.clock.population == "origin":
        return np.minimum(np.max([np.zeros(len(cohort)), *given], axis=0), landmark)
    for each in values.values():
        col.refuse(
            each.time < landmark[each.subject],
            cohort.ids[each.subject],
            f"Survival counts from entry, but there is no column {names.entry or names.start!r}",
            "Add it, with the time at which each came under observation.",
        )
    return landmark


def _last_entries(design: Design, cohort: Cohort) -> Floats:
    """Return the time of each subject's last value or event, or else the start of the study."""
    last = np.full(len(cohort), design.clock.start)
    for marker in design.markers.values():
        if _is_measured(marker, cohort, design):
            values = marker.read(replace(cohort, landmark=last + np.inf))
            np.maximum.at(last, values.subject, values.time)
    if cohort.events is not None:
        np.maximum.at(last, cohort.events.subject, cohort.events.time)
    return last


def _refuse_unknown_states(records: Records, has_left: Bools) -> None:
    """Ask about subjects who left before their landmarks, and may have changed state since."""
    design, graph = records.design, records.design.graph
    is_passing = graph.changes_state[:-1] & ~graph.is_absorbing[:-1]
    if not graph.is_recurrent.any():  # then a transition that can go unseen is averaged over
        is_passing[design.hidden] = False
    if not (has_left.any() and is_passing.any()):
        return
    outcomes, names = records.outcomes, design.names
    state = Courses(graph, outcomes).at(np.arange(len(has_left)), outcomes.end, False).state
    can_move = graph.hazards_ahead()[:, is_passing[graph.kind]].any(axis=1)
    col.refuse(
        has_left & can_move[state],
        records.cohort.ids,
        "Follow-up ended before the landmark, so the state at the landmark is not known,",
        f"To predict from the end of their follow-up, give landmark={names.follow_up!r}. To "
        f"suppose that they stayed in their state, set {names.follow_up!r} to the landmark.",
    )


def _refuse_unlisted_visits(
    design: Design, cohort: Cohort, present: dict[str, MarkerModel], was_followed: Bools
) -> None:
    """A marker may be left out of the visits, unless its visits are themselves evidence."""
    for name, spec in design.specification.hazards.items():
        if spec.visits and spec.visits not in present and present:
            col.refuse(
                was_followed,
                cohort.ids,
                f"Hazard {name!r} counts the visits of {spec.visits!r}, but that column is absent",
                "If they had no such visits, add the column and leave it empty. If nothing is "
                "known of their visits or values, use `population_risk`.",
            )


def _is_measured(marker: MarkerModel, cohort: Cohort, design: Design) -> bool:
    """Say if the visits hold a marker. One may be left out, but not misspelt."""
    columns = cohort.visits.frame.columns
    absent = [name for name in marker.response.columns if col.find(name, columns) is None]
    spare = [str(c) for c in columns if c not in design.columns]
    expected = [name for other in design.markers.values() for name in other.response.columns]
    has_none = not any(col.find(name, columns) for name in expected)
    for name in absent:
        alike = difflib.get_close_matches(
            name.casefold(), [c.strip().casefold() for c in spare], cutoff=0.75
        )
        if alike or (has_none and spare):
            raise col.no_such_column(name, spare, "the visits table")
    return not absent


def _refuse_rows_without_outcomes(design: Design, cohort: Cohort) -> None:
    names = cohort.names
    absent = [name for name in (names.status, names.follow_up) if not cohort.has(name)]
    has_rows = names.start is not None and cohort.has(names.start)
    if absent and has_rows and cohort.events is None and not design.graph.is_competing:
        raise DataError(
            f"The (start, stop] rows have no column {few(absent)}, so their events cannot be read. "
            "Add it, or give the events so far as `events=`, which may have no rows."
        )
