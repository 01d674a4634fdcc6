"""Writes simulated values and events as the tables of a study."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import Cohort
from .._data.names import Names
from .._data.outcomes import Outcomes
from .._data.study import StudyData
from .._errors import SpecificationError
from .._formula.language import invert
from .._model.design import Design
from .._model.marker import MarkerModel
from .._ragged import sort_keys, split_keys
from .._typing import Floats, Ints


class Measured(NamedTuple):
    """A marker's simulated values, in order of subject and time."""

    subject: Ints
    time: Floats
    visit: Ints  # the planned one that it is, or whose covariates it takes
    y: Floats


def covariates_in_visits(design: Design, cohort: Cohort) -> bool:
    """Say if the model reads anything from the visits table but the markers' values."""
    responses = {c for marker in design.markers.values() for c in marker.response.columns}
    columns = cohort.visits.frame.columns
    used = design.columns - cohort.names.columns - responses
    return any(col.find(name, columns) is not None for name in used)


def to_study(
    design: Design,
    cohort: Cohort,
    outcomes: Outcomes,
    values: dict[str, Measured],
    values_until: Floats,
) -> StudyData:
    names = cohort.names
    if not names.censored:
        names = replace(names, censored=("censored",))
    if len(outcomes.pauses.start) and names.resume is None:
        names = replace(names, resume="resume")
    labels = [statuses[0] if statuses else None for statuses in design.graph.statuses]
    status = np.array([*labels, (*names.unknown, None)[0], names.censored[0]], object)
    visits = _visits(design, cohort, outcomes.end, values, values_until)
    subjects = _subjects(design, cohort, names, outcomes, status)
    return StudyData(visits, subjects, names, _events(design, cohort, names, outcomes, status))


def _visits(
    design: Design, cohort: Cohort, end: Floats, values: dict[str, Measured], values_until: Floats
) -> pd.DataFrame:
    names, planned = cohort.names, cohort.visits
    targets = [c for marker in design.markers.values() for c in marker.response.columns]
    if len(set(targets)) != len(design.markers) or len(targets) != len(design.markers):
        raise SpecificationError("To simulate, each marker's response must be a column of its own.")
    # Values at a time that was not planned share a copy of a planned row.
    is_new = {
        name: (at.time != planned.time[at.visit]) | (at.subject != planned.subject[at.visit])
        for name, at in values.items()
    }
    keys = {name: sort_keys(at.subject, at.time) for name, at in values.items()}
    new, first = np.unique(
        np.concatenate([np.empty(0, complex), *(keys[k][is_new[k]] for k in values)]), True
    )
    copied = np.concatenate([np.empty(0, np.intp), *(values[k].visit[is_new[k]] for k in values)])
    source = np.r_[np.arange(len(planned.time)), copied[first]]
    owner, time = split_keys(np.r_[sort_keys(planned.subject, planned.time), new])
    frame = planned.frame.take(source).reset_index(drop=True)
    frame[names.id], frame[names.time] = cohort.ids[owner], np.minimum(time, end[owner])
    for (name, marker), target in zip(design.markers.items(), targets, strict=True):
        at = values[name]
        own = np.where(is_new[name], len(planned.time) + np.searchsorted(new, keys[name]), at.visit)
        frame[target] = pd.Series(_raw(marker, at.y, *marker.limits(cohort, at.visit)), own)
    has_value = frame[targets].notna().any(axis=1).to_numpy()
    if covariates_in_visits(design, cohort):
        kept = time <= end[owner]
        # A subject with covariates in the visits needs one row, however early the event.
        kept[: len(planned.time)] |= np.diff(planned.subject, prepend=-1) != 0
    elif any(spec.visits for spec in design.specification.hazards.values()):
        kept = has_value
    else:
        kept = has_value | (time <= values_until[owner])
    return frame[kept]


def _subjects(
    design: Design, cohort: Cohort, names: Names, outcomes: Outcomes, status: Any
) -> pd.DataFrame:
    table, owner, start = cohort.subjects.frame, cohort.subjects.subject, cohort.subjects.time
    end = outcomes.end[owner]
    stop = np.minimum(np.where(np.diff(owner, append=-1) == 0, np.roll(start, -1), np.inf), end)
    columns = {
        names.follow_up: stop,
        names.status: status[np.where(stop < end, -1, outcomes.cause[owner])],
    }
    if names.entry is not None:
        columns[names.entry] = outcomes.entry[owner]
    if names.last_seen is not None:
        columns[names.last_seen] = outcomes.seen[owner]
    if names.event_after is not None:
        last, after = (
            outcomes.events.where(design.graph.is_absorbing[outcomes.events.kind]),
            np.full(len(cohort), np.nan),
        )
        after[last.subject] = np.where(last.after < last.time, last.after, np.nan)
        columns[names.event_after] = after[owner]
    return table.assign(**columns)[start < end]


def _events(
    design: Design, cohort: Cohort, names: Names, outcomes: Outcomes, status: Any
) -> pd.DataFrame:
    events, pauses = outcomes.events, outcomes.pauses
    events = events.where(~design.graph.is_absorbing[events.kind] & pd.notna(status[events.kind]))
    columns = {
        names.id: cohort.ids[events.subject],
        names.time: events.time,
        names.status: status[events.kind],
    }
    if names.event_after is not None:
        columns[names.event_after] = np.where(events.after < events.time, events.after, np.nan)
    if names.resume is not None:
        stops = pd.Series(
            np.minimum(pauses.stop, outcomes.end[pauses.subject]),
            sort_keys(pauses.subject, pauses.start),
        )
        resume = stops.reindex(sort_keys(events.subject, events.time)).to_numpy()
        columns[names.resume] = np.where(np.isnan(resume), events.time, resume)
    return pd.DataFrame(columns)


def _raw(marker: MarkerModel, y: Floats, lower: Floats, upper: Floats) -> Any:
    """Turn values of the response into values of its column."""
    if marker.categories is not None:
        return pd.Categorical.from_codes(y.astype(int), pd.Index(marker.categories), ordered=True)
    (tree,) = marker.response.trees.values()
    raw = invert(tree, y)
    if not np.isfinite(raw).all():
        raise SpecificationError(
            f"Cannot work out the column from simulated values of '{marker.response}'. "
            "Compute that response as a column of its own, and name it in the formula."
        )
    return np.clip(raw, lower, upper)
