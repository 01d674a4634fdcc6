"""What a simulated study takes as given: its subjects, their planned visits, and censoring."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.incidence import product_limit
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._data.tables import SOURCE
from .._data.timeline import Timeline
from .._data.times import read_time_list
from .._errors import SpecificationError, check_count
from .._model.design import Design
from .._ragged import ragged
from .._typing import Bools, Floats, Ints

MAX_SUBJECTS, MAX_VISITS = 10_000_000, 100_000_000


class Schedule(NamedTuple):
    cohort: Cohort  # with every visit that would happen if there were no event
    outcomes: Outcomes  # with the events up to entry, and an end at the time of censoring
    measured: dict[str, Bools]  # for each marker, by visit


def plan(
    design: Design,
    study: StudyData,
    outcomes: Outcomes,
    rng: np.random.Generator,
    subjects: Any = None,
    visits: Any = None,
    censoring: Any = None,
) -> Schedule:
    """Model each new subject on one of the study's. See `JointModel.simulate`."""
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

    end = _censoring(outcomes, model, censoring, rng)
    col.refuse(
        ~(end > entry) | np.isinf(end), ids, "The censoring time is not finite and after entry"
    )
    history, is_added = source.history
    frame = history.frame
    is_stacked = SOURCE in frame
    if is_stacked or is_added.any():
        frame = history.filled()
    if not len(frame):
        frame = frame.reindex(range(1))
    if visits is None:
        owner, time, rows = _usual_visits(history, outcomes.end, model, end, rng)
        # A visit added to stacked tables stands for a row of each.
        copies_all = is_stacked & (time != history.time[rows])
        measured = {}
        for name, marker in design.markers.items():
            own, filled = (
                f[marker.response.columns].notna().all(axis=1).to_numpy() & ~is_added
                for f in (history.frame, frame)
            )
            measured[name] = np.where(copies_all, filled[rows], own[rows])
    else:
        times = read_time_list(visits)
        check_count("Subjects times visits", len(ids) * len(times), 1, MAX_VISITS)
        owner, time = np.repeat(np.arange(len(ids)), len(times)), np.tile(times, len(ids))
        rows = history.rows_at(model[owner], time, False)
        # On a new schedule every marker is measured, so trials and offsets are carried into gaps.
        frame, rows = frame.ffill().bfill(), np.minimum(rows, len(frame) - 1)
        measured = {name: np.ones(len(rows), bool) for name in design.markers}
    frame = frame.reindex(rows).reset_index(drop=True)
    outcome = [names.follow_up, names.status, names.entry, names.event_after, names.last_seen]
    outcome.append(source.names.origin)
    # Other columns of the visits would be real values at made-up times.
    used = {col.find(name, frame.columns) for name in design.columns}
    kept = [c for c in frame if (c in used and c not in [*table, *outcome]) or c in responses]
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
    return Schedule(cohort, planned, flags)


def _copies(bounds: Ints, model: Ints) -> tuple[Ints, Ints]:
    """Give each new subject its model's rows: each copy's owner, and the row that it copies."""
    owner, step = ragged(np.diff(bounds)[model])
    return owner, bounds[model][owner] + step


def _censoring(outcomes: Outcomes, model: Ints, given: Any, rng: np.random.Generator) -> Floats:
    if isinstance(given, tuple) and len(given) == 2:
        return rng.uniform(*given, len(model))
    if given is not None:
        if np.shape(given) not in ((), (len(model),)):
            raise SpecificationError(
                "`censoring` is a time, a (low, high) tuple, or a time for each subject."
            )
        return np.full(len(model), given, float)
    # An event hid its subject's censoring time, so draw a later one from the Kaplan-Meier curve.
    steps = product_limit(outcomes.end, (outcomes.cause < 0)[None].astype(float), outcomes.entry)
    end = outcomes.end[model]
    level = steps.survival[np.searchsorted(steps.times, end)] * rng.random(len(model))
    drawn = steps.times[
        np.minimum(np.searchsorted(-steps.survival[1:], -level), len(steps.times) - 1)
    ]
    return np.where(outcomes.cause[model] < 0, end, np.maximum(drawn, end))


def _usual_visits(
    visits: Timeline, ended: Floats, model: Ints, until: Floats, rng: np.random.Generator
) -> tuple[Ints, Floats, Ints]:
    """Keep each model's visits, and go on past its follow-up with gaps drawn from the study's.

    Return each visit's subject and time, and the row that it copies.
    """
    last = visits.bounds[model + 1] - 1
    owner, rows = _copies(visits.bounds, model)
    gaps = np.diff(visits.time)[np.diff(visits.subject) == 0]
    gaps, parts = gaps[gaps > 0], [(owner, visits.time[rows], rows)]
    going = np.flatnonzero(
        (until > ended[model]) & (last >= visits.bounds[model]) & bool(len(gaps))
    )
    now = visits.time[last[going]]
    if len(going):
        check_count(
            "The number of visits", int((until[going] - now).sum() / gaps.mean()), 0, MAX_VISITS
        )
    while len(going):
        now = now + rng.choice(gaps, len(going))
        going, now = going[now <= until[going]], now[now <= until[going]]
        is_new = now > ended[model[going]]
        parts.append((going[is_new], now[is_new], last[going[is_new]]))
    owner, time, rows = map(np.concatenate, zip(*parts, strict=True))
    return owner, time, rows
