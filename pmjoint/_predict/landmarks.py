"""Reads what a prediction is asked about: new subjects, their landmarks, and times."""

import difflib
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS, Cohort
from .._data.events import among
from .._data.times import read_subject_times
from .._errors import DataError, SpecificationError, few
from .._inference.sampling import MAX_VALUES
from .._kernel.likelihood import Likelihood
from .._kernel.shard import Shard
from .._model.design import Design
from .._model.marker import MarkerModel
from .._model.measurement import Values
from .._model.records import Records
from .._quadrature.rules import FINE_TIME_NODES, risk_rule
from .._threads import CORES
from .._typing import Floats, Ints

MAX_ROWS = 100_000_000  # of a result
TIME_NODES = 15
_NEW = "(a new group)"
_CELLS = 4_000_000  # results held at once by each thread


def read_landmark_data(
    design: Design, visits: Any, subjects: Any, landmark: Any, events: Any = None
) -> Records:
    """Read new subjects as they stood at their landmarks: by default, their last values."""
    names = design.names
    if isinstance(visits, pd.DataFrame) and visits.empty and subjects is not None:
        visits = None
    cohort = Cohort.read(visits, subjects, names, events)
    _refuse_rows_without_outcomes(design, cohort)
    if landmark is None:
        landmark = _last_values(design, cohort)
    else:
        landmark = read_subject_times(cohort, landmark, "landmark")
        _refuse_earlier_events(design, cohort, landmark)
    return at_landmark(design, cohort, landmark)


def at_landmark(design: Design, cohort: Cohort, landmark: Floats) -> Records:
    design, cohort = design.for_cohort(cohort), design.labelled(replace(cohort, landmark=landmark))
    present = {k: m for k, m in design.markers.items() if _is_measured(m, cohort, design)}
    nothing = Values(np.empty(0, np.intp), *np.empty((5, 0)))
    values = {k: m.read(cohort) if k in present else nothing for k, m in design.markers.items()}
    entry = np.zeros(len(cohort))
    if design.clock.population == "entrants":
        entry = np.minimum(_entry(design, cohort, values, landmark), landmark)
    return Records(design, cohort, design.outcomes(cohort, entry, landmark, values), values)


def _entry(design: Design, cohort: Cohort, values: dict[str, Values], landmark: Floats) -> Floats:
    """Read when subjects entered. Those with no earlier values may enter at the landmark."""
    names, given = cohort.names, []
    if names.entry is not None and cohort.has(names.entry):
        given.append(cohort.per_subject(names.entry).to_numpy())
    if names.start is not None and cohort.has(names.start):
        given.append(cohort.subjects.time[cohort.subjects.bounds[:-1]])
    if given or not design.clock.is_delayed:
        return np.max([np.zeros(len(cohort)), *given], axis=0)
    for each in values.values():
        col.refuse(
            each.time < landmark[each.subject],
            cohort.ids[each.subject],
            f"Survival counts from entry, but there is no column {names.entry or names.start!r}",
            "Add it, with the time at which each came under observation.",
        )
    return landmark


def _last_values(design: Design, cohort: Cohort) -> Floats:
    """Return the time of each subject's last marker value, or else the start of the study."""
    last = np.full(len(cohort), design.clock.start)
    for marker in design.markers.values():
        if _is_measured(marker, cohort, design):
            values = marker.read(replace(cohort, landmark=last + np.inf))
            np.maximum.at(last, values.subject, values.time)
    return last


def refuse_stopped_clocks(design: Design, landmark: Floats, times: Floats) -> None:
    """Refuse to hold a covariate at its last value if it only counts the time."""
    if design.state["clocks"] and (times > landmark[:, None]).any():
        raise SpecificationError(
            f"Column {few(design.state['clocks'])} moves with time, but a prediction holds each "
            f"covariate at its last value. Write it through the column {design.names.time!r}, "
            "or make it the study's `time=`."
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


def _refuse_earlier_events(design: Design, cohort: Cohort, landmark: Floats) -> None:
    names = cohort.names
    if not cohort.has(names.status) or not design.causes:
        return
    status = cohort.per_subject(names.status, is_time=False, last=True, optional=True)
    ended = status.notna().to_numpy() & ~among(status, names.censored)
    if cohort.has(names.follow_up):
        end, graph = (
            cohort.per_subject(names.follow_up, last=True, optional=True).to_numpy(),
            design.graph,
        )
        passing = [x for e in np.flatnonzero(~graph.is_absorbing) for x in graph.statuses[e]]
        ended &= ~((end > landmark) | (among(status, tuple(passing)) & (end <= landmark)))
    problem = f"Risks need survival to the landmark, but {names.status!r} shows an event by then"
    col.refuse(ended, cohort.ids, problem)


def profiles(design: Design, covariates: Any, landmark: Any) -> tuple[Records, pd.DataFrame]:
    """Treat each row of `covariates` as a subject who is event-free at a landmark, with no values.

    For the population "entrants", it enters then, unless it has a time of entry.
    """
    frame = (
        pd.DataFrame(index=range(1)) if covariates is None else col.tidy(covariates, "covariates")
    )
    unused = [design.names.status, design.names.start] + [LATENT_CLASS] * bool(design.membership)
    subjects = frame.drop(columns=unused, errors="ignore").assign(
        **{design.names.id: range(len(frame))}
    )
    # Without its column, a profile is of a group that the fit has not seen.
    subjects = subjects.assign(
        **{g.column: _NEW for g in design.groups if g.column not in subjects}
    )
    records = read_landmark_data(design, None, subjects, landmark)
    if design.membership is not None and LATENT_CLASS in frame:
        classes = col.read_factor(frame[LATENT_CLASS], list(range(design.membership.k))).codes
        col.refuse(classes < 0, frame.index, f"Column {LATENT_CLASS!r} is missing")
        records = records.in_classes(classes.astype(np.intp))
    return records, frame


def class_shares(records: Records, run: Ints, draws: Floats) -> Floats:
    """Return latent classes' probabilities at the landmark, shape (draws, subjects, classes)."""
    if not records.is_mixture:
        return np.ones((len(draws), len(run), 1))
    likelihood, design = Likelihood(records, FINE_TIME_NODES, subjects=run, cores=1), records.design
    rule = design.effects.rule(risk_rule(design.directions), design.directions)
    return np.array([likelihood.by_subject(Shard.class_shares, p, rule, 1) for p in draws])


def refuse_unobserved(design: Design, landmark: Floats, times: Floats) -> None:
    """Refuse a risk over a time in which nobody was under observation."""
    clock = design.clock
    for what, earliest, least in (
        ("landmark", landmark.min(), clock.start),
        ("time", times.min(), clock.first_entry),
    ):
        if earliest < least:
            raise SpecificationError(
                f"Nobody was observed before {design.names.time} = {least:.6g}, so the {what} "
                f"cannot be {earliest:g}. Give a `landmark=`, and times, from then on."
            )


def refuse_too_many_draws(values: int) -> None:
    if values > MAX_VALUES:
        raise SpecificationError(
            f"That is over {MAX_VALUES:,} numbers, the limit. Ask for fewer draws."
        )


def runs(subjects: int, draws: int, each: int) -> list[Ints]:
    """Split subjects so that `draws` of `each` results for a run stay small."""
    if subjects * each > MAX_ROWS:
        raise SpecificationError(
            f"That is over {MAX_ROWS:,} rows, the limit. Ask for fewer times or subjects."
        )
    size = int(np.clip(_CELLS // (draws * each), 16, 4096))
    parts = max(-(-subjects // size), min(CORES, subjects // 32))
    return np.array_split(np.arange(subjects), parts)
