"""Random questions about a study, each with its true answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..simulator.cases import Cohort
from . import averages, evidence
from .scores import states_and_next_events

VALIDATION_SIZE = 1000
SUBJECTS = 3  # whose risks are asked for, one at a time
TRAJECTORIES = 20  # subjects whose markers are asked for, in one call
# The first of these columns that the model reads is contrasted.
SETTINGS = {
    "arm": [0, 1],
    "x": [0, 1],
    "site": ["a", "b"],
    "weight": [70.0, 90.0],
    "calendar": [2000, 2010],
}


class Row(NamedTuple):
    """Names one number of an answer."""

    quantity: str
    name: str  # of a cause, a state or a marker
    time: float
    who: str = ""  # a subject's id or a setting, if the answer has several


class Truth(NamedTuple):
    value: float
    error: float  # its own standard error


@dataclass(frozen=True)
class Question:
    """A call of a fit's `method`. The answer must have every row of `truths`."""

    kind: str
    method: str
    keywords: dict
    about: str
    truths: dict[Row, Truth]
    optional: dict[Row, Truth] = field(default_factory=dict)  # judged if the answer has them


@dataclass(frozen=True)
class Validation:
    """New subjects on whom to score the fit, with their true outcomes."""

    cohort: Cohort
    landmark: float
    horizon: float
    outcomes: pd.DataFrame  # from `states_and_next_events`


def draw_window(rng, design):
    """A landmark after the start, and a horizon until which many at risk then are followed."""
    landmark = float(design.times(rng.uniform(0.1, 0.5)))
    return landmark, landmark + design.length * rng.uniform(0.15, 0.4)


def two_times(landmark, horizon):
    return np.array([landmark + 0.4 * (horizon - landmark), horizon])


def common_checks(population):
    """The times at which everyone's events are looked for, or None if there are no such times."""
    design = population.design
    if not design.has_common_start:
        return None
    if design.ties != "none":
        return np.arange(round(design.length / design.grid)) * design.grid
    if population.graph.kind == "unseen illness" and design.schedule == "common":
        return design.length * (np.arange(design.visits) / design.visits)
    return None


def draw_validation(rng, population):
    landmark, horizon = draw_window(rng, population.design)
    if (checks := common_checks(population)) is not None:
        first = np.argmin(abs(checks - landmark))
        last = max(np.argmin(abs(checks - horizon)), first + 1)
        landmark, horizon = float(checks[first]), float(checks[last])
    cohort = population.draw_cohort(rng, VALIDATION_SIZE, horizon)
    outcomes = states_and_next_events(population.graph, cohort, landmark, horizon)
    return Validation(cohort, landmark, horizon, outcomes)


def tables_until(cohort, ids, landmark):
    """The keywords that give a prediction these subjects, with nothing from after the landmark."""

    def until(table):
        # A visit that is planned for the landmark may differ from it by a rounding error.
        return table[table["id"].isin(ids) & (table["t"] <= landmark * (1 + 1e-12))]

    subjects = cohort.subjects[cohort.subjects["id"].isin(ids)]
    subjects = subjects.drop(columns=["follow_up", "status", "event_after"], errors="ignore")
    tables = {"visits": until(cohort.visits), "subjects": subjects, "landmark": landmark}
    return tables if cohort.events is None else tables | {"events": until(cohort.events)}


def draw_survivors(rng, population, cohort, landmark, size):
    ids = states_and_next_events(population.graph, cohort, landmark, landmark).index
    return np.sort(rng.permutation(ids)[:size])


def rows(estimates, quantities, times, who=""):
    return {
        Row(quantity, name, float(time), who): Truth(float(value), float(error))
        for (quantity, name), estimate in estimates.items()
        if quantity in quantities
        for time, value, error in zip(times, *estimate.value_and_error(), strict=True)
    }


def about_subject(rng, population, cohort):
    landmark, horizon = draw_window(rng, population.design)
    times, ids = two_times(landmark, horizon), draw_survivors(rng, population, cohort, landmark, 1)
    tables = tables_until(cohort, ids, landmark)
    subject, visits = tables["subjects"], tables["visits"]
    entry = subject["entry"].item() if "entry" in subject else 0.0
    known = evidence.of_subject(population, entry, visits, tables.get("events"), landmark)
    estimates = averages.of_subject(rng, population, subject, visits, known, times)
    about = f"subject {ids[0]} at {landmark:.4g}, with {len(visits)} visits"
    quantities = ["risk"] if population.graph.kind == "competing" else ["risk", "state", "count"]
    for quantity in quantities:
        if truths := rows(estimates, [quantity], times):
            yield Question(
                "subject", f"predict_{quantity}", tables | {"times": times}, about, truths
            )


def about_trajectories(rng, population, cohort):
    """Here the truth is each subject's own mean, so it is itself a draw from the prediction."""
    landmark, horizon = draw_window(rng, population.design)
    ids = draw_survivors(rng, population, cohort, landmark, TRAJECTORIES)
    times = np.array([landmark, horizon])
    positions = pd.Index(cohort.subjects["id"]).get_indexer(ids)
    truths = {
        Row("marker", name, float(time), str(subject)): Truth(float(value), 0.0)
        for name, means in cohort.marker_means(times).items()
        for subject, own in zip(ids, means[positions], strict=True)
        for time, value in zip(times, own, strict=True)
    }
    keywords = tables_until(cohort, ids, landmark) | {"times": times}
    return Question("subject", "predict_marker", keywords, f"at {landmark:.4g}", truths)


def contrast_quantities(graph):
    """Those that a contrast must give, and those that it may."""
    always = ["risk", "rmst", "marker"]
    if graph.kind != "competing":
        required = [*always, "state", "time in state", "count"]
        return required, ["marker among survivors", "marker among event-free"]
    if len(graph.processes) == 1:
        return [*always, "marker among survivors"], ["marker among event-free"]
    return [*always, "marker among event-free"], []


def contrasted_column(population):
    return next((name for name in SETTINGS if name in population.covariates), None)


def about_profile(rng, case):
    """One subject's covariates make a profile, of whom nothing else is known."""
    population, design = case.population, case.population.design
    landmark, horizon = draw_window(rng, design)
    times, about = two_times(landmark, horizon), f"a profile at {landmark:.4g}"
    profile, entry = case.subjects.iloc[[rng.integers(len(case.subjects))]], None
    profile = profile[population.covariates].reset_index(drop=True)
    if design.clock == "age" and rng.random() < 0.5:
        entry = max(landmark - design.length * rng.uniform(0, 0.5), case.subjects["entry"].min())
        profile, about = profile.assign(entry=entry), f"{about}, who entered at {entry:.4g}"
    if "centre" in profile and rng.random() < 0.5:
        profile, about = profile.drop(columns="centre"), f"{about}, in a new centre"

    column = contrasted_column(population)
    settings = [{column: value} for value in SETTINGS[column]] if column else [{}]
    known = evidence.of_profile(design, landmark, entry)
    levels = averages.of_population(rng, population, profile, settings, known, times)
    profile, when = profile.assign(**settings[0]), {"landmark": landmark, "times": times}
    keywords = when | {"covariates": profile if profile.shape[1] else None}
    yield Question(
        "population", "population_risk", keywords, about, rows(levels[0], ["risk"], times)
    )
    if column:
        truths, optional = {}, {}
        required, allowed = contrast_quantities(population.graph)
        for value, estimates in zip(SETTINGS[column], levels, strict=True):
            truths |= rows(estimates, required, times, str(value))
            optional |= rows(estimates, allowed, times, str(value))
        keywords = when | {"settings": {column: SETTINGS[column]}, "subjects": profile}
        yield Question("levels", "contrast", keywords | {"kind": "levels"}, about, truths, optional)


def about_contrast(rng, case, column):
    population, design = case.population, case.population.design
    landmark, horizon = draw_window(rng, design)
    if design.clock != "age" and rng.random() < 0.5:
        landmark = 0.0
    times, settings = two_times(landmark, horizon), [{column: value} for value in SETTINGS[column]]
    known = evidence.of_profile(design, landmark)
    first, second = averages.of_population(rng, population, case.subjects, settings, known, times)
    differences = {key: second[key] - first[key] for key in first}
    truths, optional = (
        rows(differences, quantities, times) for quantities in contrast_quantities(population.graph)
    )
    keywords = {"settings": {column: SETTINGS[column]}, "landmark": landmark, "times": times}
    return Question(
        "contrast", "contrast", keywords, f"{column} at {landmark:.4g}", truths, optional
    )


def draw_questions(case, seed):
    """This seed's questions, and the validation study from which their subjects come."""
    rng, population = np.random.default_rng([seed, 2]), case.population
    validation = draw_validation(rng, population)
    questions = []
    for _ in range(SUBJECTS):
        questions += about_subject(rng, population, validation.cohort)
    questions.append(about_trajectories(rng, population, validation.cohort))
    questions += about_profile(rng, case)
    if column := contrasted_column(population):
        questions.append(about_contrast(rng, case, column))
    return questions, validation
