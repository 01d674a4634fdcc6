"""What the simulator hands over: a study, its model, and the population behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from .design import Design
from .histories import Graph, Process


@dataclass(frozen=True)
class Cohort:
    """Simulated subjects: the tables that a study would hold, and what it would not show."""

    visits: pd.DataFrame
    subjects: pd.DataFrame
    events: pd.DataFrame | None
    study: dict  # keywords of Study
    true_events: pd.DataFrame  # `id`, exact `t` and true `status`, also after censoring
    censoring: np.ndarray  # when each would have left, had no event come first
    marker_means: Callable  # as in `People`, for these subjects


class People(Protocol):
    """People whose covariates, random effects and latent class are all known."""

    log_class_probability: np.ndarray | float  # given the covariates

    def relative_hazard(self, process: Process, times: np.ndarray) -> np.ndarray:
        """What multiplies the baseline, at (people, times), apart from any count of events."""

    def marker_means(self, times: np.ndarray) -> dict[str, np.ndarray]:
        """Each marker's mean at (people, times), on the scale of `predict_marker`."""

    def log_density(self, visits: pd.DataFrame) -> np.ndarray:
        """For each person, the log density of one subject's values."""


class Population(Protocol):
    """The true model, with its true parameters."""

    design: Design
    graph: Graph
    covariates: list[str]  # the columns that the model reads
    dimension: int  # the number of standard normal variables that make a person's effects
    classes: int

    def people(self, subjects: pd.DataFrame, normals: np.ndarray, classes: np.ndarray) -> People:
        """One person for each row of `subjects`, `normals` and `classes`."""

    def draw_cohort(self, rng: np.random.Generator, size: int, until: float) -> Cohort:
        """New subjects, whose true events are known at least `until` this time."""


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
    population: Population
    events: pd.DataFrame | None = None
    has_typos: bool = False  # if so, the model is not quite the true one
