"""Applies what a user assumes about the future, and asks wherever it is open how it goes on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .._data import columns as col
from .._data.cohort import LATENT_CLASS, NEVER, Cohort, read_covariate_values
from .._errors import DataError, SpecificationError, few, suggest
from .._formula.breaks import time_of_switch
from .._formula.formula import Formula
from .._model.covariates import numeric_values
from .._model.design import Design
from .._model.records import Records
from .._ragged import sort_keys
from .._spec.assume import Assume
from .._typing import Floats
from .quantities import Quantity

PROFILE_ID = "(id)"  # the column that keeps a profile's own id, by which a course may go
_FAR_AHEAD = 2  # times the span of the study


def covariates_of(design: Design) -> dict[str, Any]:
    """Map each column that a formula reads to its levels, if it has any."""
    levels = {name: each for f in design.predictors for name, each in f.state["levels"].items()}
    return {name: each for name, each in levels.items() if name != LATENT_CLASS}


def changing_covariates(design: Design) -> list[str]:
    """List those that changed over time in the study."""
    return list(dict.fromkeys(name for f in design.predictors for name in f.state["changing"]))


def switch_columns(design: Design) -> list[str]:
    """List the fixed covariates that a formula compares with the time, other than the entry."""
    compared = (name for f in design.predictors for name in f.compared_with(design.names.time))
    numeric = {name for name, levels in covariates_of(design).items() if levels is None}
    numeric -= {design.names.entry, *changing_covariates(design)}
    return [name for name in dict.fromkeys(compared) if name in numeric]


def refuse_unread(designs: Sequence[Design], assume: Assume) -> None:
    """Refuse an assumption that would have no effect, as when its column is misspelt."""
    for option, given, allowed, what in (
        ("courses", assume.courses, covariates_of, "reads"),
        ("known_ahead", assume.known_ahead, switch_columns, "compares with the time"),
    ):
        known = [name for design in designs for name in allowed(design)]
        if strangers := [name for name in given if name not in known]:
            advice = suggest(strangers[0], known) if known else ""
            raise SpecificationError(
                f"`{option}=` names {strangers[0]!r}, which no formula {what}. {advice}".strip()
            )


def as_read_by(design: Design, assume: Assume) -> Assume:
    """Keep only the assumptions about this design's own columns."""
    return replace(
        assume,
        courses={k: v for k, v in assume.courses.items() if k in covariates_of(design)},
        known_ahead={k: v for k, v in assume.known_ahead.items() if k in switch_columns(design)},
    )


def apply(design: Design, cohort: Cohort, assume: Assume, since: Floats) -> Cohort:
    """Return a cohort whose covariates and trajectories go on as assumed, from `since` on."""
    for name in switch_columns(design):
        if not assume.known_ahead.get(name, True):
            unseen = np.flatnonzero(_is_still_to_come(design, cohort, name))
            never = np.full(len(unseen), NEVER)
            cohort = cohort.with_course(name, None, unseen, 0 * never, never)
    for name in covariates_of(design):
        if not isinstance(assume.courses.get(name, "hold"), str):
            cohort = _with_course(design, cohort, name, assume, since)
    return replace(cohort, held_from=design.horizon) if assume.trajectories == "hold" else cohort


def _is_still_to_come(design: Design, cohort: Cohort, name: str) -> Any:
    time = time_of_switch(design.predictors, cohort, name, design.horizon)
    return (time > np.asarray(cohort.landmark)) & (time < NEVER)


def _owners(design: Design, cohort: Cohort, key: pd.Series, what: str) -> pd.Series:
    """Return each subject's value of a column that says whose rows of a course they are.

    A row may be for nobody who is here. But one with a slip in that column must not be passed over.
    """
    name = str(key.name)
    own = PROFILE_ID if name == cohort.names.id and cohort.has(PROFILE_ID) else name
    if not cohort.has(own):
        raise DataError(
            f"The {what} has a column {name!r}, which the subjects do not. Any column besides the "
            "time and the covariate must say whose rows they are, so drop it if it does not."
        )
    if key.isna().any():
        raise DataError(f"The {what} has an empty cell in column {name!r}.")
    owners = cohort.per_subject(own, is_time=False).astype(object)
    if (levels := covariates_of(design).get(name)) is not None:
        col.read_factor(key, levels)
    elif name == cohort.names.id:
        col.refuse_lookalikes(name, pd.unique(np.r_[owners, key.astype(object)]))
    else:
        col.refuse_misspellings(name, key.unique().tolist(), owners.unique().tolist())
    return owners


def _with_course(
    design: Design, cohort: Cohort, name: str, assume: Assume, since: Floats
) -> Cohort:
    names, levels, what = cohort.names, covariates_of(design)[name], f"course of {name!r}"
    table = col.tidy(assume.courses[name], what)
    time, column = (col.require(table, each, what) for each in (names.time, name))
    keys = [key for key in table if key not in (time.name, *assume.courses)]
    owners = pd.DataFrame(index=range(len(cohort)))
    for key in keys:
        owners[key] = _owners(design, cohort, col.plain(table[key]), what)
    rows = table[keys].apply(col.plain).astype(object).assign(_row=table.index)
    how: Any = {"on": keys} if keys else {"how": "cross"}
    pairs = owners.assign(_subject=owners.index).merge(rows, **how)
    subject, row = pairs["_subject"].to_numpy(), pairs["_row"].to_numpy()
    shown = owners[keys[0]] if keys else cohort.ids
    if (is_absent := np.bincount(subject, minlength=len(cohort)) == 0).any():
        raise DataError(
            f"The {what} has no rows for {few(keys)} {few(np.asarray(shown)[is_absent])}."
        )
    ids = cohort.ids[subject]
    times = col.read_times(time.take(row), ids, None, names.unit)
    values = read_covariate_values(column.take(row), levels, ids)
    for is_bad, problem in (
        (np.isnan(times) | pd.isna(values), "has an empty cell"),
        (pd.Index(sort_keys(subject, times)).duplicated(), "lists a time twice for one subject"),
    ):
        if is_bad.any():
            raise DataError(f"The {what} {problem}, in rows {few(row[is_bad] + 1)}.")
    # Of the rows that begin by `since`, only the last is in force then.
    latest = np.full(len(cohort), -np.inf)
    np.maximum.at(latest, subject, np.where(times <= since[subject], times, -np.inf))
    kept = times >= latest[subject]
    # Beginning just early, a row holds at its own time for a marker as well.
    begins = np.maximum(np.nextafter(times, -np.inf), since[subject])
    return cohort.with_course(name, levels, subject[kept], begins[kept], values[kept])


def ask_if_known_ahead(design: Design, cohort: Cohort, assume: Assume) -> None:
    """Ask about each time in a study's tables that may not have been known at the landmark."""
    for name in switch_columns(design):
        if name not in assume.known_ahead and _is_still_to_come(design, cohort, name).any():
            raise SpecificationError(
                f"Column {name!r} is compared with the time, and for some subjects it comes after "
                "the landmark. Was it known by then? If it is known only once it happens, as a "
                f"relapse is, give assume=pj.Assume(known_ahead={{{name!r}: False}}). If it is "
                "known in advance, as a planned date or a birthday is, give "
                f"assume=pj.Assume(known_ahead={{{name!r}: True}})."
            )


def ask_for_courses(design: Design, assume: Assume, given: Iterable[str]) -> None:
    """Ask how each covariate that changes over time goes on, unless it is among those `given`."""
    for name in changing_covariates(design):
        if name not in assume.courses and name not in given:
            _refuse_recorded_events(design, name)
            raise SpecificationError(
                f"Column {name!r} changes over time, so it needs a course. "
                + _on_courses(design, name)
            )


def _on_courses(design: Design, name: str) -> str:
    return (
        "To keep it at its last known value, which in a contrast is the one at entry, give "
        f"assume=pj.Assume(courses={{{name!r}: 'hold'}}). To say how it goes on, give "
        f"assume=pj.Assume(courses={{{name!r}: table}}), where the table has the columns "
        f"{design.names.time!r} and {name!r}, and any others, such as the arm or the id, that say "
        "whose rows they are."
    )


def _refuse_recorded_events(design: Design, name: str) -> None:
    if hazard := design.column_summary.event_driven.get(name):
        is_recurrent = design.causes[hazard].spec.recurrent
        term = f"minimum(count({hazard}), 3), in the formula or as `strata=`"
        raise SpecificationError(
            f"Column {name!r} changes with the events of {hazard!r}, so its future depends on the "
            f"events that are being predicted. In its place, write "
            f"{term if is_recurrent else f'count({hazard}), or a hazard with `after=`'}, and fit "
            f"again. Or treat it as unrelated to them. {_on_courses(design, name)}"
        )


def refuse_open_questions(
    records: Records,
    assume: Assume,
    landmark: Floats,
    quantities: Sequence[Quantity],
    times: Floats,
) -> None:
    """Ask about all that these quantities read of the future, and that the tables leave open."""
    design = records.design
    for quantity in quantities:
        process = quantity.process
        causes = design.select(sorted(process.hazards))
        read = [cause.predictors[link.marker] for cause in causes for link in cause.links]
        if quantity.kind == "marker":
            read += list(design.markers.values())[quantity.which].predictors
        formulas = [f for cause in causes for f in cause.formulas.values()]
        ending = [design.graph.hazards[k] for k in process.stops]
        formulas += [f for predictor in read for f in predictor.parts]
        refuse_open_formulas(design, assume, landmark, formulas, times, ending)


def refuse_open_formulas(
    design: Design,
    assume: Assume,
    landmark: Floats,
    formulas: Sequence[Formula],
    times: Floats,
    ending: Sequence[str] = (),
) -> None:
    """Ask how formulas go on until the `times`, or until an event of an `ending` hazard."""
    read, time = {name for f in formulas for name in f.columns}, design.names.time
    if (times[:, -1] > landmark).any():
        for name in sorted(read - set(assume.courses)):
            last_change = design.column_summary.scheduled.get(name, -np.inf)
            if name in design.state["clocks"] or (landmark < last_change).any():
                raise SpecificationError(
                    f"Column {name!r} moves with time, but a prediction holds each covariate at "
                    f"its last value. Write it through the column {time!r}, or make it the study's "
                    "`time=`. If it counts events that the model has, write count(). Or give its "
                    f"course. {_on_courses(design, name)}"
                )
            if design.column_summary.event_driven.get(name) not in ending:
                _refuse_recorded_events(design, name)
    start = design.clock.first_entry
    farthest = start + _FAR_AHEAD * (design.horizon - start)
    if time in read and assume.trajectories is None and times.max() > farthest:
        raise SpecificationError(
            f"The study followed nobody past {time} = {design.horizon:.4g}, and {times.max():g} "
            "is over twice as far, so the answer rests on how trajectories go on. To let them "
            "follow their formulas, give assume=pj.Assume(trajectories='continue'). To keep them "
            "as they were at the end of follow-up, give assume=pj.Assume(trajectories='hold')."
        )


def refuse_impossible_times(records: Records, landmark: Floats, times: Floats) -> None:
    """Refuse a risk over a time before the landmark, or in which nobody was under observation."""
    col.refuse(
        times[:, 0] < landmark,
        records.cohort.ids,
        "A time comes before the landmark",
        "Times are on the study's clock, not counted from the landmark.",
    )
    clock, name = records.design.clock, records.design.names.time
    for what, earliest, least in (
        ("landmark", landmark.min(), clock.start),
        ("time", times.min(), clock.first_entry),
    ):
        if earliest < least:
            raise SpecificationError(
                f"Nobody was observed before {name} = {least:.6g}, so the {what} "
                f"cannot be {earliest:g}. Give a `landmark=`, and times, from then on."
            )


def refuse_implausible(design: Design, cohort: Cohort, measured: Iterable[str]) -> None:
    """Refuse values far outside the study's range. `measured` are the markers' columns at hand."""
    covariates, measured = covariates_of(design), set(measured)
    times = {design.names.entry, *switch_columns(design), *design.state["clocks"]}
    for name, (low, high) in design.column_summary.plausible.items():
        if name in measured:
            ids, values = numeric_values(cohort, name)
        elif name in covariates and name not in times and cohort.has(name):
            covariate = cohort.covariate(name, None)
            ids, values = cohort.ids[covariate.timeline.subject], covariate.values
        else:
            continue
        is_far = ((values < low) | (values > high)) & (values != NEVER)
        col.refuse(
            is_far,
            ids,
            f"Column {name!r} holds {few(values[is_far][:100], 3)}, far outside the study's range,",
            f"Values from {low:g} to {high:g} are accepted. Correct any slip, and check the units. "
            "If the values are right, give assume=pj.Assume(outside_range=True).",
        )
