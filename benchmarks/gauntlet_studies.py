"""Random studies, each with a correctly specified model and its true parameters.

The simulator follows docs/likelihood.md and docs/models.md, and imports nothing from pmjoint.
To add a kind of model, write a function from a generator to a `Case` and list it in `KINDS`.
"""

from dataclasses import dataclass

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


def draw_visits(rng, design, markers, subjects, effects, last_seen, missing):
    """The table of visits, and the keywords of each marker."""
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

    study = {
        "id": "id",
        "time": "t",
        "follow_up": "follow_up",
        "status": "status",
        "censored": "censored",
    }
    if design.last_entry:
        study["entry"] = "entry"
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


KINDS = {competing_risks: 1}  # with their weights


def draw(seed):
    """The study of this seed."""
    # The kind has its own stream, so a new kind changes only the seeds that it takes over.
    kind = choose(np.random.default_rng([seed, 0]), KINDS)
    return kind(np.random.default_rng([seed, 1]))
