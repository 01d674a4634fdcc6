"""Random studies, each with a correctly specified model and its true parameters.

The simulator follows docs/likelihood.md and docs/models.md, and imports nothing from pmjoint.
To add a kind of model, write a function from a generator to a `Case` and list it in `KINDS`.
"""

from dataclasses import replace

import numpy as np

from .cases import Case
from .cohorts import PolynomialPopulation
from .design import choose, draw_design, draw_subjects, log_uniform
from .hazards import draw_hazard, hazard_keywords, set_rates
from .histories import Graph, Process, draw_graph, graph_truth, process_keywords
from .markers import (
    draw_covariance_factor,
    draw_marker,
    draw_random_effects,
    marker_keywords,
    marker_truth,
    random_effects_truth,
)
from .structures import structures

FEWEST_EVENTS = 20  # expected of a cause
PILOT_SIZE = 1000


def draw_event_shares(rng, design, n_causes):
    # Selection from time 0 under a higher hazard would leave few to enter.
    most = 0.5 if design.is_selected else 0.85
    total = rng.uniform(0.15, most) if rng.random() < 0.85 else log_uniform(rng, 0.005, 0.15)
    shares = np.maximum(total * rng.dirichlet(np.full(n_causes, 2)), FEWEST_EVENTS / design.size)
    return shares * min(1, 0.9 / shares.sum())


def describe(population, cohort):
    design, markers, missing = population.design, population.markers, population.missing
    subjects, visits, graph = cohort.subjects, cohort.visits, population.graph
    events = subjects["status"].value_counts()
    parts = [
        f"{len(subjects)} subjects",
        f"{len(visits) / len(subjects):.1f} {design.schedule} visits",
        f"{design.clock} as {design.time_term}",
    ]
    if design.ties != "none":
        parts.append(design.ties)
    if missing:
        parts.append(f"{missing:.0%} missing")
    if "unknown" in events:
        parts.append(f"{events['unknown']} unknown causes")
    for marker in markers:
        words = [marker.family, marker.feature, marker.regime, f"{marker.n_effects} effects"]
        words.append(f"sd {marker.loadings[0, 0]:.2g}")
        parts.append(f"{marker.name}: {', '.join(filter(None, words))}")
    for hazard in (process.hazard for process in graph.processes):
        terms = " + ".join(dict.fromkeys(each.term for each in hazard.associations))
        baseline = f"{hazard.baseline.kind} as {hazard.baseline.fitted}"
        parts.append(f"{hazard.name}: {events.get(hazard.name, 0)} events, {baseline}, {terms}")
    if graph.kind != "competing":
        counts = cohort.true_events["status"].value_counts().to_dict()
        gaps = [process.hazard.name for process in graph.processes if process.gap]
        parts.insert(
            0, f"{graph.kind} {counts}, gap clocks {gaps}, frailty sd {graph.frailty_sd:.1f}"
        )
    return "; ".join(parts)


def draw_case(rng, population, hazards):
    """A study of the population. `hazards` has the keywords of each Hazard."""
    design, markers = population.design, population.markers
    cohort, limits = population.draw_with_limits(rng, design.size)
    truth = {}
    for marker in markers:
        truth |= marker_truth(design, marker)
    truth |= graph_truth(design, population.graph)
    truth |= random_effects_truth(design, markers, population.factor)
    # Later cohorts share the study's detection limits, but have no typos.
    tidy = [replace(each, feature="") if each.feature == "outliers" else each for each in markers]
    return Case(
        visits=cohort.visits,
        subjects=cohort.subjects,
        events=cohort.events,
        study=cohort.study,
        markers={each.name: marker_keywords(design, each) | limits[each.name] for each in markers},
        hazards=hazards,
        model={"population": "origin"} if design.is_selected else {},
        truth={row: float(value) for row, value in truth.items()},
        traits=describe(population, cohort),
        population=replace(population, markers=tidy, limits=limits),
        has_typos=any(marker.feature == "outliers" for marker in markers),
    )


def competing_risks(rng):
    """Markers with normal random effects, and one to three causes."""
    design = draw_design(rng)
    names = ["y", "z", "w"][: choose(rng, {1: 75, 2: 19, 3: 6})]
    markers = [draw_marker(rng, design, name, name == names[0]) for name in names]
    factor = draw_covariance_factor(rng, markers)

    # Effects and rates are set on a pilot cohort, so the truth does not depend on the study's data.
    pilot = draw_subjects(rng, design, PILOT_SIZE)
    pilot_effects = draw_random_effects(rng, markers, factor, PILOT_SIZE)
    causes = ["death", "relapse", "transplant"][: choose(rng, {1: 45, 2: 43, 3: 12})]
    hazards = [draw_hazard(rng, design, name, markers, pilot, pilot_effects) for name in causes]
    shares = draw_event_shares(rng, design, len(causes))
    hazards = set_rates(design, hazards, shares, pilot, pilot_effects)

    unknown = choose(rng, {0: 8, 0.1: 1, 0.25: 1}) if len(causes) > 1 else 0
    missing = choose(rng, {0: 5, 0.05: 3, 0.25: 2})
    graph = Graph("competing", [Process(hazard, hazard.name) for hazard in hazards])
    population = PolynomialPopulation(design, markers, factor, graph, missing, unknown)
    return draw_case(rng, population, {each.name: hazard_keywords(each) for each in hazards})


def event_histories(rng):
    """One marker, with recurrences, states or informative visits."""
    while (design := replace(draw_design(rng), ties="none")).is_selected:
        pass
    markers = [draw_marker(rng, design, "y", True)]
    factor = draw_covariance_factor(rng, markers)
    pilot = draw_subjects(rng, design, PILOT_SIZE)
    graph = draw_graph(
        rng, design, markers, pilot, draw_random_effects(rng, markers, factor, PILOT_SIZE)
    )
    hazards = {each.hazard.name: process_keywords(each) for each in graph.processes}
    return draw_case(rng, PolynomialPopulation(design, markers, factor, graph), hazards)


KINDS = {competing_risks: 3, event_histories: 1, structures: 1}  # with their weights


def kind_of(seed):
    # The kind has its own stream, so a new kind changes only the seeds that it takes over.
    return choose(np.random.default_rng([seed, 0]), KINDS)


def draw(seed):
    """The study of this seed."""
    return kind_of(seed)(np.random.default_rng([seed, 1]))
