"""Populations whose markers follow polynomials in time, and cohorts that are drawn from them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .cases import Cohort
from .design import COVARIATES, Design, draw_subjects, draw_visit_times, round_up, study_keywords
from .hazards import draw_event_times, relative_hazard
from .histories import Graph, draw_events, find_at_visits
from .markers import (
    Marker,
    draw_limits,
    draw_random_effects,
    draw_values,
    linear_predictor,
    log_density,
    mean_value,
    random_effects,
    record_values,
)

# A new cohort leaves out subjects with this many events. With a frailty and a falling hazard on a
# gap clock, one in a thousand can have tens of thousands, which take a minute to draw.
MOST_EVENTS = 300


@dataclass(frozen=True)
class PolynomialPopulation:
    """A `Population` with competing risks or an event history."""

    design: Design
    markers: list[Marker]
    factor: np.ndarray  # of the covariance of the markers' effects
    graph: Graph
    missing: float = 0.0  # the share of values
    unknown: float = 0.0  # the share of causes
    limits: dict | None = None  # each marker's detection limits, once the study has set them
    classes = 1

    @property
    def covariates(self):
        parts = [*self.markers, *(process.hazard for process in self.graph.processes)]
        return [name for name in COVARIATES if any(name in part.covariates for part in parts)]

    @property
    def dimension(self):
        return self.factor.shape[0] + bool(self.graph.frailty_sd)

    def people(self, subjects, normals, classes):
        size = self.factor.shape[0]
        # The factor has more columns than rows, and its triangular form needs fewer variables.
        triangle = np.linalg.qr(self.factor.T, mode="r").T
        effects = random_effects(self.markers, triangle, normals[:, :size])
        frailty = self.graph.frailty_sd * normals[:, -1:]
        return PolynomialPeople(self, subjects, effects, frailty)

    def draw_cohort(self, rng, size, until):
        return self.draw_with_limits(rng, size, until, MOST_EVENTS)[0]

    def draw_with_limits(self, rng, size, until=0.0, most_events=np.inf):
        """A cohort, and the detection limits with which its values were recorded."""
        if self.graph.kind == "competing":
            return draw_competing_risks(rng, self, size, until)
        return draw_event_histories(rng, self, size, until, most_events)


@dataclass(frozen=True)
class PolynomialPeople:
    population: PolynomialPopulation
    subjects: pd.DataFrame
    effects: dict[str, np.ndarray]
    frailty: np.ndarray | float = 0.0
    log_class_probability = 0.0

    def relative_hazard(self, process, times):
        t = np.broadcast_to(times, (len(self.subjects), len(times)))
        design = self.population.design
        relative = relative_hazard(design, process.hazard, self.subjects, self.effects, t)
        return relative * np.exp(process.frailty * self.frailty)

    def linear_predictor(self, marker, times):
        b = self.effects[marker.name]
        return linear_predictor(self.population.design, marker, self.subjects, b, times)

    def marker_means(self, times):
        return {
            marker.name: mean_value(marker, self.linear_predictor(marker, times))
            for marker in self.population.markers
        }

    def log_density(self, visits):
        total = np.zeros(len(self.subjects))
        for marker in self.population.markers:
            measured = visits[visits[marker.name].notna()]
            eta = self.linear_predictor(marker, measured["t"].to_numpy())
            limits = self.population.limits[marker.name]
            total += log_density(marker, eta, measured, limits).sum(axis=1)
        return total


def followed_until(subjects, until):
    return subjects.assign(censoring=np.maximum(subjects["censoring"], until))


def draw_competing_risks(rng, population, size, until):
    design = population.design
    hazards = [process.hazard for process in population.graph.processes]
    candidates = 2 * size if design.is_selected else size
    subjects = draw_subjects(rng, design, candidates)
    effects = draw_random_effects(rng, population.markers, population.factor, candidates)
    start = np.zeros(candidates) if design.is_selected else subjects["entry"].to_numpy()
    followed = followed_until(subjects, until)
    times = np.array(
        [draw_event_times(rng, design, hazard, followed, effects, start) for hazard in hazards]
    )
    causes = np.array([hazard.name for hazard in hazards])[times.argmin(axis=0)]
    true_events = subjects[["id"]].assign(t=times.min(axis=0), status=causes)
    subjects["end"] = np.minimum(subjects["censoring"], true_events["t"])
    subjects["status"] = np.where(true_events["t"] < subjects["censoring"], causes, "censored")

    entrants = np.flatnonzero(subjects["end"] > subjects["entry"])[:size]
    subjects, true_events = subjects.iloc[entrants], true_events.iloc[entrants]
    people = PolynomialPeople(population, subjects, {k: b[entrants] for k, b in effects.items()})
    recorded, last_seen = record_follow_up(rng, design, subjects, population.unknown)
    visits, limits = draw_visits(rng, people, last_seen)

    study = study_keywords(design)
    if design.ties == "intervals":
        study["event_after"] = "event_after"
    if (recorded["status"] == "unknown").any():
        study["unknown"] = "unknown"
    true_events = true_events[np.isfinite(true_events["t"])]
    censoring = subjects["censoring"].to_numpy()
    cohort = Cohort(visits, recorded, None, study, true_events, censoring, people.marker_means)
    return cohort, limits


def draw_event_histories(rng, population, size, until, most_events):
    design, graph = population.design, population.graph
    subjects = draw_subjects(rng, design, size)
    effects = draw_random_effects(rng, population.markers, population.factor, size)
    followed = followed_until(subjects, until)
    true_events = draw_events(rng, design, graph, followed, effects, most_events)
    kept = np.bincount(true_events["id"], minlength=size) < most_events
    subjects = subjects[kept].reset_index(drop=True).assign(id=np.arange(kept.sum()))
    effects = {name: b[kept] for name, b in effects.items()}
    true_events = true_events[kept[true_events["id"]]]
    true_events = true_events.assign(id=kept.cumsum()[true_events["id"]] - 1)

    censoring = subjects.pop("censoring")
    events = true_events[true_events["t"] <= true_events["id"].map(censoring)]
    death = events[events["status"] == "death"].set_index("id")["t"].reindex(subjects["id"])
    subjects["follow_up"] = death.fillna(censoring)
    subjects["status"] = np.where(death.isna(), "censored", "death")

    t = None
    if graph.kind == "visits":
        seen = events[events["status"] == "visit"]
        t = np.full((len(subjects), 1 + seen["id"].value_counts().max()), design.times(2.0))
        t[:, 0], t[seen["id"], 1 + seen.groupby("id").cumcount()] = subjects["entry"], seen["t"]
    people = PolynomialPeople(population, subjects, effects)
    visits, limits = draw_visits(rng, people, subjects["follow_up"].to_numpy(), t)

    events, study = events[~events["status"].isin(["death", "visit"])], study_keywords(design)
    if graph.kind == "unseen illness":
        events, study["event_after"] = find_at_visits(events, visits), "event_after"
    censoring = censoring.to_numpy()
    cohort = Cohort(visits, subjects, events, study, true_events, censoring, people.marker_means)
    return cohort, limits


def record_follow_up(rng, design, subjects, unknown):
    """The subjects with their recorded follow-up, and the last time at which each can be seen."""
    has_event = subjects["status"] != "censored"
    duration = round_up(design, subjects["end"] - subjects["entry"])
    recorded = subjects.drop(columns=["end", "censoring"]).assign(
        follow_up=(subjects["entry"] + duration).where(has_event, subjects["end"]),
        status=subjects["status"].mask(
            has_event & (rng.random(len(subjects)) < unknown), "unknown"
        ),
    )
    last_seen = np.minimum(subjects["end"], recorded["follow_up"])
    if design.ties == "intervals":
        recorded["event_after"] = (subjects["entry"] + (duration - design.grid)).where(has_event)
        # A visit inside the interval would show that the event came later than the table says.
        last_seen = recorded["event_after"].fillna(last_seen)
    return recorded, last_seen.to_numpy()


def draw_visits(rng, people, last_seen, t=None):
    """The table of visits, and each marker's detection limits. `t` replaces the planned times."""
    population, subjects = people.population, people.subjects
    if t is None:
        t = draw_visit_times(rng, population.design, subjects["entry"].to_numpy())
    attended = t <= last_seen[:, None]
    trials = rng.integers(5, 21, t.shape)
    exposure = rng.uniform(0.5, 2, t.shape)
    visits = pd.DataFrame(
        {
            "id": np.repeat(subjects["id"].to_numpy(), attended.sum(axis=1)),
            "t": t[attended],
            "trials": trials[attended],
            "exposure": exposure[attended],
        }
    )
    limits = {}
    for marker in population.markers:
        eta = people.linear_predictor(marker, t)
        values = draw_values(rng, marker, eta, t, trials, exposure)[attended].astype(float)
        if population.limits is None:
            limits[marker.name] = draw_limits(rng, marker, values)
        else:
            limits[marker.name] = population.limits[marker.name]
        visits[marker.name] = record_values(
            rng, marker, values, limits[marker.name], population.missing
        )
    return visits, limits
