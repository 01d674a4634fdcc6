"""The gauntlet's study designs: the clock, the subjects, and when they are seen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

# For each covariate, its columns in a model, with their means and sds in the population.
COVARIATES = {
    "arm": {"arm": (0.5, 1.0)},  # an sd of 1 makes an effect the contrast between two groups
    "weight": {"weight": (80.0, 15.0)},
    "calendar": {"calendar": (2005.0, 6.0)},
    "site": {"site[T.b]": (0.3, 1.0), "site[T.c]": (0.3, 1.0)},
}


def choose(rng, weights):
    """One key of `weights`, with probability proportional to its value."""
    p = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(p), p=p / p.sum())]


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def covariate_column(subjects, name):
    if name.startswith("site"):
        return (subjects["site"] == name[-2]).to_numpy(float)
    return subjects[name].to_numpy(float)


@dataclass(frozen=True)
class Design:
    size: int
    clock: str  # "years", "days" or "hours" since entry; "age"; or years since "diagnosis"
    length: float  # of the longest follow-up
    first_entry: float
    last_entry: float
    centre: float  # trajectories are polynomials in t - centre
    ties: str  # "none", "rounded" or "intervals"
    grid: float  # to which follow-up is rounded up, if there are ties
    staggered: bool  # if not, administrative censoring is at one time since entry
    dropout: float  # the cumulative hazard of dropout over the longest follow-up
    schedule: str  # "common", "irregular" or "sparse"
    visits: int  # planned for each subject

    @property
    def width(self):
        """The span of the clock over which anyone is observed."""
        return self.last_entry + self.length - self.first_entry

    @property
    def is_selected(self):
        """Whether hazards run from 0, so that those who survive to enter are a selected group."""
        return self.clock == "diagnosis"

    @property
    def has_common_start(self):
        return not self.last_entry

    @property
    def time_term(self):
        return f"I(t - {self.centre:g})" if self.centre else "t"

    def times(self, fractions):
        return self.first_entry + self.width * np.asarray(fractions)


def draw_design(rng):
    is_large = rng.random() < 0.03
    size = round(log_uniform(rng, 3000, 10000) if is_large else log_uniform(rng, 100, 3000))

    clock = choose(rng, {"years": 42, "days": 24, "hours": 10, "age": 18, "diagnosis": 6})
    years = int(rng.integers(3, 16))
    length, day = {"days": (365 * years, 1), "hours": (48 * years, 0.1)}.get(
        clock, (years, 1 / 365.25)
    )
    first_entry = last_entry = centre = 0
    if clock == "age":
        first_entry = int(rng.integers(40, 66))
        last_entry = first_entry + int(rng.integers(5, 26))
        centre = choose(rng, {0: 1, last_entry: 1})
    elif clock == "diagnosis":
        last_entry = length / 2

    ties = choose(rng, {"none": 55, "rounded": 30, "intervals": 15})
    if ties == "intervals":
        grid = length / int(rng.integers(4, 13))
    elif clock != "hours" and years >= 8 and size <= 1000:
        # The model ignores rounding, so weeks are used only where their bias is far below an sd.
        grid = 7 * day
    else:
        grid = day

    schedule = choose(rng, {"common": 45, "irregular": 43, "sparse": 12})
    return Design(
        size=size,
        clock=clock,
        length=length,
        first_entry=first_entry,
        last_entry=last_entry,
        centre=centre,
        ties=ties,
        grid=grid,
        staggered=rng.random() < 0.5,
        dropout=choose(rng, {0: 3, 0.2: 4, 0.7: 3}),
        schedule=schedule,
        visits=2 if schedule == "sparse" else round(log_uniform(rng, 4, 30)),
    )


def study_keywords(design):
    study = {"id": "id", "time": "t", "follow_up": "follow_up", "status": "status"}
    return study | {"censored": "censored"} | ({"entry": "entry"} if design.last_entry else {})


def round_up(design, duration):
    if design.ties == "none":
        return duration
    return np.ceil(duration / design.grid) * design.grid


def draw_subjects(rng, design, size):
    """Covariates, the time of entry, and the time of censoring unless an event comes first."""
    duration = np.full(size, float(design.length))
    if design.staggered:
        duration *= rng.uniform(0.5, 1, size)
    if design.dropout:
        duration = np.minimum(duration, rng.exponential(design.length / design.dropout, size))
    entry = rng.uniform(design.first_entry, design.last_entry, size)
    return pd.DataFrame(
        {
            "id": np.arange(size),
            "arm": rng.integers(0, 2, size),
            "weight": rng.normal(80, 15, size).round(1),
            "calendar": rng.integers(1995, 2016, size),
            "site": rng.choice(["a", "b", "c"], size, p=[0.4, 0.3, 0.3]),
            "entry": entry,
            "censoring": entry + round_up(design, duration),
        }
    )


def draw_visit_times(rng, design, entry):
    """Planned visits, (subjects, visits), in order and starting at entry."""
    shape = len(entry), design.visits
    if design.schedule == "common":
        fractions = np.broadcast_to(np.arange(design.visits) / design.visits, shape)
    else:
        fractions = np.sort(rng.random(shape), axis=1)
        fractions[:, 0] = 0
    return entry[:, None] + design.length * fractions
