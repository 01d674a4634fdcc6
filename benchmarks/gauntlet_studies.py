"""Random studies, each with a correctly specified model and its true parameters.

The simulator follows docs/likelihood.md and docs/models.md, and imports nothing from pmjoint.
To add a kind of model, write a function from a generator to a `Case` and list it in `KINDS`.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from gauntlet_design import (
    choose,
    draw_design,
    draw_subjects,
    draw_visit_times,
    log_uniform,
    round_up,
)
from gauntlet_hazards import (
    draw_event_times,
    draw_hazard,
    hazard_keywords,
    hazard_truth,
    set_rates,
)
from gauntlet_histories import (
    draw_events,
    draw_graph,
    find_at_visits,
    graph_truth,
    process_keywords,
)
from gauntlet_markers import (
    draw_covariance_factor,
    draw_marker,
    draw_random_effects,
    draw_values,
    linear_predictor,
    marker_keywords,
    marker_truth,
    random_effects_truth,
    record_values,
)
from gauntlet_structures import draw_structure

FEWEST_EVENTS = 20  # expected of a cause
PILOT_SIZE = 1000


@dataclass(frozen=True)
class Case:
    visits: pd.DataFrame
    subjects: pd.DataFrame
    study: dict  # keywords of Study
    markers: dict[str, dict]  # keywords of each Marker
    hazards: dict[str, dict]  # keywords of each Hazard
    model: dict  # other keywords of JointModel
    truth: dict[str, float]  # keyed like the rows of fit.summary()
    traits: str
    events: pd.DataFrame | None = None


def draw_event_shares(rng, design, n_causes):
    # Selection from time 0 under a higher hazard would leave few to enter.
    most = 0.5 if design.clock == "diagnosis" else 0.85
    total = rng.uniform(0.15, most) if rng.random() < 0.85 else log_uniform(rng, 0.005, 0.15)
    shares = np.maximum(total * rng.dirichlet(np.full(n_causes, 2)), FEWEST_EVENTS / design.size)
    return shares * min(1, 0.9 / shares.sum())


def draw_cohort(rng, design, markers, factor, hazards):
    """The entrants, with the exact `end` of follow-up and its status, and their random effects."""
    is_selected = design.clock == "diagnosis"
    size = 2 * design.size if is_selected else design.size
    subjects = draw_subjects(rng, design, size)
    effects = draw_random_effects(rng, markers, factor, size)
    start = np.zeros(size) if is_selected else subjects["entry"].to_numpy()
    times = [draw_event_times(rng, design, each, subjects, effects, start) for each in hazards]
    times = np.array([subjects["censoring"], *times])
    statuses = np.array(["censored", *(hazard.name for hazard in hazards)])
    subjects = subjects.assign(end=times.min(axis=0), status=statuses[times.argmin(axis=0)])
    entrants = np.flatnonzero(subjects["end"] > subjects["entry"])[: design.size]
    return subjects.iloc[entrants], {name: b[entrants] for name, b in effects.items()}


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


def draw_visits(rng, design, markers, subjects, effects, last_seen, missing, t=None):
    """The table of visits, and the keywords of each marker. `t` replaces the planned times."""
    if t is None:
        t = draw_visit_times(rng, design, subjects["entry"].to_numpy())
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
    keywords = {}
    for marker in markers:
        eta = linear_predictor(design, marker, subjects, effects[marker.name], t)
        values = draw_values(rng, marker, eta, t, trials, exposure)[attended]
        visits[marker.name], limits = record_values(rng, marker, values, missing)
        keywords[marker.name] = marker_keywords(design, marker) | limits
    return visits, keywords


def describe(design, markers, hazards, subjects, visits, missing):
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
    for hazard in hazards:
        terms = " + ".join(dict.fromkeys(each.term for each in hazard.associations))
        baseline = f"{hazard.baseline.kind} as {hazard.baseline.fitted}"
        parts.append(f"{hazard.name}: {events.get(hazard.name, 0)} events, {baseline}, {terms}")
    return "; ".join(parts)


def study_keywords(design):
    study = {"id": "id", "time": "t", "follow_up": "follow_up", "status": "status"}
    return study | {"censored": "censored"} | ({"entry": "entry"} if design.last_entry else {})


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
    subjects, effects = draw_cohort(rng, design, markers, factor, hazards)
    subjects, last_seen = record_follow_up(rng, design, subjects, unknown)
    visits, keywords = draw_visits(rng, design, markers, subjects, effects, last_seen, missing)

    study = study_keywords(design)
    if design.ties == "intervals":
        study["event_after"] = "event_after"
    if (subjects["status"] == "unknown").any():
        study["unknown"] = "unknown"

    truth = {}
    for marker in markers:
        truth |= marker_truth(design, marker)
    for hazard in hazards:
        truth |= hazard_truth(design, hazard)
    truth |= random_effects_truth(design, markers, factor)
    return Case(
        visits=visits,
        subjects=subjects,
        study=study,
        markers=keywords,
        hazards={hazard.name: hazard_keywords(hazard) for hazard in hazards},
        model={"population": "origin"} if design.clock == "diagnosis" else {},
        truth={row: float(value) for row, value in truth.items()},
        traits=describe(design, markers, hazards, subjects, visits, missing),
    )


def event_histories(rng):
    """One marker, with recurrences, states or informative visits."""
    while (design := replace(draw_design(rng), ties="none")).clock == "diagnosis":
        pass
    markers = [draw_marker(rng, design, "y", True)]
    factor = draw_covariance_factor(rng, markers)
    pilot = draw_subjects(rng, design, PILOT_SIZE)
    graph = draw_graph(
        rng, design, markers, pilot, draw_random_effects(rng, markers, factor, PILOT_SIZE)
    )

    subjects = draw_subjects(rng, design, design.size)
    effects = draw_random_effects(rng, markers, factor, design.size)
    events = draw_events(rng, design, graph, subjects, effects)
    death = events[events["status"] == "death"].set_index("id")["t"].reindex(subjects["id"])
    subjects["follow_up"] = death.fillna(subjects.pop("censoring"))
    subjects["status"] = np.where(death.isna(), "censored", "death")
    counts, t = events["status"].value_counts().to_dict(), None
    if graph.kind == "visits":
        seen = events[events["status"] == "visit"]
        t = np.full((design.size, 1 + seen["id"].value_counts().max()), design.times(2.0))
        t[:, 0], t[seen["id"], 1 + seen.groupby("id").cumcount()] = subjects["entry"], seen["t"]
    end = subjects["follow_up"].to_numpy()
    visits, keywords = draw_visits(rng, design, markers, subjects, effects, end, 0, t)
    events, study = events[~events["status"].isin(["death", "visit"])], study_keywords(design)
    if graph.kind == "unseen illness":
        events, study["event_after"] = find_at_visits(events, visits), "event_after"

    truth = marker_truth(design, markers[0]) | random_effects_truth(design, markers, factor)
    hazards = [each.hazard for each in graph.processes]
    gaps = [each.hazard.name for each in graph.processes if each.gap]
    return Case(
        visits=visits,
        subjects=subjects,
        events=events,
        study=study,
        markers=keywords,
        hazards={each.hazard.name: process_keywords(each) for each in graph.processes},
        model={},
        truth={row: float(value) for row, value in (truth | graph_truth(design, graph)).items()},
        traits=f"{graph.kind} {counts}, gap clocks {gaps}, frailty sd {graph.frailty_sd:.1f}; "
        + describe(design, markers, hazards, subjects, visits, 0),
    )


def structures(rng):
    return Case(*draw_structure(rng))


KINDS = {competing_risks: 3, event_histories: 1, structures: 1}  # with their weights


def kind_of(seed):
    # The kind has its own stream, so a new kind changes only the seeds that it takes over.
    return choose(np.random.default_rng([seed, 0]), KINDS)


def draw(seed):
    """The study of this seed."""
    return kind_of(seed)(np.random.default_rng([seed, 1]))
