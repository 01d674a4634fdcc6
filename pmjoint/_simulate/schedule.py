"""What a simulated study takes as given: its subjects, their planned visits, and censoring."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.outcomes import Outcomes
from .._data.outside import is_late
from .._data.study import StudyData
from .._data.tables import SOURCE
from .._data.timeline import Timeline
from .._data.times import read_time_list
from .._errors import SpecificationError, check_count
from .._model.design import Design
from .._model.records import Records
from .._ragged import ragged
from .._typing import Bools, Floats, Ints
from .donors import MAX_VISITS, Copies, HotDeck
from .recording import Recording
from .tables import covariates_in_visits

MAX_SUBJECTS = 10_000_000


class Schedule(NamedTuple):
    cohort: Cohort  # with every visit that would happen if there were no event
    outcomes: Outcomes  # with the events up to entry, and an end at the time of censoring
    measured: dict[str, Bools]  # for each marker, by visit
    closing: Floats  # by subject: no check comes later
    recording: Recording


class _Visits(NamedTuple):
    subject: Ints
    time: Floats
    frame: pd.DataFrame  # the columns that the model reads
    measured: dict[str, Bools]


def plan(
    records: Records,
    study: StudyData,
    rng: np.random.Generator,
    subjects: Any = None,
    visits: Any = None,
    censoring: Any = None,
) -> Schedule:
    """Model each new subject on one of the study's. See `JointModel.simulate`."""
    design, outcomes = records.design, records.outcomes
    _refuse_event_driven(design)
    recording = Recording.learn(records)
    source, names = study.cohort, replace(study.cohort.names, origin=None)
    model, ids = np.arange(len(study)), study.ids
    if col.is_table(subjects) and not isinstance(subjects, pd.DataFrame):
        subjects = col.tidy(subjects, "subjects")
    if subjects is not None:
        count = len(subjects) if isinstance(subjects, pd.DataFrame) else subjects
        check_count("subjects", count, 1, MAX_SUBJECTS)
        model, ids = rng.integers(len(study), size=count), pd.RangeIndex(1, count + 1)
    responses = [c for marker in design.markers.values() for c in marker.response.columns]
    table, entry = study.subjects, outcomes.entry[model]
    if study.is_one_table:
        table = table.drop(columns=responses, errors="ignore")
    owner, rows = _copies(source.subjects.bounds, model)
    table = table.take(rows).assign(**{names.id: ids[owner]})
    if isinstance(subjects, pd.DataFrame):
        table, names = subjects.reset_index(drop=True), replace(names, start=None)
        table = table if names.id in table else table.assign(**{names.id: ids})
        ids = pd.Index(table[names.id])
        entry = (
            col.read_times(table[names.entry], ids, None, None)
            if names.entry in table
            else 0 * entry
        )

    deck = HotDeck(records, recording, _planned_rows(records, recording)[0], model, rng)
    end = deck.censoring() if censoring is None else _read_censoring(censoring, len(model), rng)
    col.refuse(
        ~(end > entry) | np.isinf(end), ids, "The censoring time is not finite and after entry"
    )
    periods = deck.later_periods()
    if names.start is not None and len(periods.row):
        rows = _later_rows(source.subjects.frame, source.subjects, model, periods)
        rows = rows.assign(**{names.id: ids[periods.subject], names.start: periods.time})
        table = pd.concat([table, rows], ignore_index=True)
    if visits is None:
        planned_visits = _usual_visits(records, recording, deck, model, end)
    else:
        planned_visits = _given_visits(records, read_time_list(visits), model)
    owner, time, frame, measured = planned_visits
    outcome = [names.follow_up, names.status, names.entry, names.event_after, names.last_seen]
    outcome.append(source.names.origin)
    kept = [c for c in frame if c not in [*table, *outcome] or c in responses]
    if isinstance(subjects, pd.DataFrame):
        kept = [c for c in kept if c in responses]
    frame = frame[kept].assign(
        **{names.id: ids[owner], names.time: time}, **{f"_{k}": v for k, v in measured.items()}
    )
    cohort = Cohort.read(frame, table.drop(columns=outcome, errors="ignore"), names)
    order = ids.get_indexer(cohort.ids)
    flags = {name: cohort.visits.frame.pop(f"_{name}").to_numpy() for name in measured}
    planned = Outcomes.uneventful(entry[order], end[order])
    if not isinstance(subjects, pd.DataFrame):
        planned = planned._replace(events=outcomes.take(model[order]).until(planned.entry).events)
    # A subject's own censoring time is only a draw, and the study's intervals already reflect it.
    closing = np.full(len(end), end.max()) if censoring is None else planned.end
    return Schedule(cohort, planned, flags, closing, recording)


def _refuse_event_driven(design: Design) -> None:
    for column, hazard in design.column_summary.event_driven.items():
        if design.graph.is_recurrent[design.graph.kind_of(hazard)]:
            advice = f"Write count({hazard}) in its place, as in C(minimum(count({hazard}), 3))."
        else:
            advice = (
                f"Leave it out, and give the new state hazards of its own, with after={hazard!r}."
            )
        raise SpecificationError(
            f"Column {column!r} changes with the events of {hazard!r}, so it records what happened "
            f"to the real subjects, and cannot follow simulated ones. {advice}"
        )


def _copies(bounds: Ints, model: Ints) -> tuple[Ints, Ints]:
    """Give each new subject its model's rows: each copy's owner, and the row that it copies."""
    owner, step = ragged(np.diff(bounds)[model])
    return owner, bounds[model][owner] + step


def _read_censoring(given: Any, size: int, rng: np.random.Generator) -> Floats:
    if isinstance(given, tuple) and len(given) == 2:
        return rng.uniform(*given, size)
    if np.shape(given) not in ((), (size,)):
        raise SpecificationError(
            "`censoring` is a time, a (low, high) tuple, or a time for each subject."
        )
    return np.full(size, given, float)


def _used_columns(records: Records) -> pd.DataFrame:
    """Return the visits' columns that the model reads. Others would be real values, misplaced."""
    history, is_added = records.cohort.history
    frame = history.filled() if SOURCE in history.frame or is_added.any() else history.frame
    used = {col.find(name, frame.columns) for name in records.design.columns}
    frame = frame[[name for name in frame if name in used]]
    return frame if len(frame) else frame.reindex(range(1))


def _given_visits(records: Records, times: Floats, model: Ints) -> _Visits:
    check_count("Subjects times visits", len(model) * len(times), 1, MAX_VISITS)
    owner, time = np.repeat(np.arange(len(model)), len(times)), np.tile(times, len(model))
    rows, frame = (
        records.cohort.history[0].rows_at(model[owner], time, False),
        _used_columns(records),
    )
    # On a new schedule every marker is measured, so trials and offsets are carried into gaps.
    frame = frame.ffill().bfill().take(np.minimum(rows, len(frame) - 1)).reset_index(drop=True)
    measured = {name: np.ones(len(rows), bool) for name in records.design.markers}
    return _Visits(owner, time, frame, measured)


def _usual_visits(
    records: Records, recording: Recording, deck: HotDeck, model: Ints, end: Floats
) -> _Visits:
    """Keep each model's visits, and go on with those of donors."""
    is_planned, measured = _planned_rows(records, recording)
    own, later = _own_visits(records, recording, is_planned, model), deck.later_visits(end)
    owner, time, rows = Copies.join([own, later])
    # Past the study's longest follow-up, every marker is measured.
    is_beyond = deck.is_beyond_the_study(owner, time) & (np.arange(len(rows)) >= len(own.row))
    measured = {name: marked[rows] | is_beyond for name, marked in measured.items()}
    frame = _used_columns(records)
    borrowed = _later_rows(frame, records.cohort.history[0], model, later)
    frame = pd.concat([frame.take(own.row), borrowed], ignore_index=True)
    if is_beyond.any() or any(each.any() for each in recording.attendance.brings.values()):
        # Such values take their trials and limits from a visit that may have had none.
        frame = frame.groupby(owner).ffill().ffill().bfill()
    return _Visits(owner, time, frame, measured)


def _planned_rows(records: Records, recording: Recording) -> tuple[Bools, dict[str, Bools]]:
    """Mark the study's visits that owe nothing to an event, and each marker's values among them."""
    visits, is_added = records.cohort.history
    is_shown = ~is_added & ~is_late(visits.time, recording.visits_until[visits.subject])
    measured, is_brought = {}, np.zeros(len(is_shown), bool)
    for name, marker in records.design.markers.items():
        has_value = visits.frame[marker.response.columns].notna().all(axis=1).to_numpy()
        at_event = recording.attendance.is_brought(
            name, records.outcomes, visits.subject, visits.time
        )
        measured[name] = is_shown & has_value & ~at_event
        is_brought |= has_value & at_event
    return is_shown & (~is_brought | np.any([*measured.values()], axis=0)), measured


def _own_visits(records: Records, recording: Recording, is_planned: Bools, model: Ints) -> Copies:
    """Give each new subject its model's planned visits, and any others that hold covariates."""
    visits, end = records.cohort.history[0], records.outcomes.end
    is_first, kept = np.diff(visits.subject, prepend=-1) != 0, is_planned.copy()
    if covariates_in_visits(records.design, records.cohort):
        kept |= is_first | (visits.time <= recording.visits_until[visits.subject])
    elif any(each.any() for each in recording.attendance.brings.values()):
        # A value at an event needs a row to copy.
        kept |= is_first & ~np.isin(visits.subject, visits.subject[is_planned])
    owner, rows = _copies(visits.bounds, model)
    time = np.where(is_planned, np.minimum(visits.time, end[visits.subject]), visits.time)
    return Copies(owner[kept[rows]], time[rows[kept[rows]]], rows[kept[rows]])


def _later_rows(frame: pd.DataFrame, table: Timeline, model: Ints, later: Copies) -> pd.DataFrame:
    """Return borrowed rows of a table, whose columns are in `frame`.

    A subject keeps its own last values, and then follows each change in its donors'.
    """
    rows = frame.take(later.row).reset_index(drop=True)
    if not len(rows):
        return rows
    source = model[later.subject]
    has_own = np.diff(table.bounds)[source] > 0
    last = np.where(has_own, table.rows_at(source, later.time, False), later.row)
    held = frame.groupby(table.subject).ffill().take(last).reset_index(drop=True)
    for name in rows:
        changes = rows[name].where(table.changed(frame[name])[later.row])
        changes = changes.groupby(later.subject).ffill()
        own = held[name].mask(changes.notna(), changes)
        rows[name] = rows[name].mask(own.notna(), own).astype(frame[name].dtype)
    return rows
